"""The conditional random field that spreads region labels over superpixels (paper §5)."""

from bkm_jax.vision.crf.model import CRF

__all__ = ["CRF"]
