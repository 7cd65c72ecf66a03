"""Readers for the files that users bring. Nothing here imports JAX."""

from bkm_jax.io.bag_file import BagFile
from bkm_jax.io.bag_sequence import Bags
from bkm_jax.io.bags import read_bags
from bkm_jax.io.errors import DataFileError, DataFileWarning
from bkm_jax.io.images import ImageTable, read_image_table

__all__ = [
    "BagFile",
    "Bags",
    "DataFileError",
    "DataFileWarning",
    "ImageTable",
    "read_bags",
    "read_image_table",
]
