"""The paper's three scale-invariant region detectors (§6.1).

Each has ``detect(image) -> Regions``, strongest first, and works on the image at the size given.
"""

from bkm_jax.vision.detectors.harris_laplace import HarrisLaplace
from bkm_jax.vision.detectors.kadir_brady import KadirBrady
from bkm_jax.vision.detectors.laplacian import LaplacianOfGaussian

Detector = HarrisLaplace | KadirBrady | LaplacianOfGaussian

__all__ = ["Detector", "HarrisLaplace", "KadirBrady", "LaplacianOfGaussian"]
