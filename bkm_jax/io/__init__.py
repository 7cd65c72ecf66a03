"""Readers for the files that users bring. Nothing here imports JAX."""

from bkm_jax.io.atomic import atomic_write, write_csv
from bkm_jax.io.bag_file import BagFile
from bkm_jax.io.bags import read_bags
from bkm_jax.io.errors import DataFileError, DataFileWarning
from bkm_jax.io.images import ImageTable, read_image_table
from bkm_jax.io.parameters import read_parameters

__all__ = [
    "BagFile",
    "DataFileError",
    "DataFileWarning",
    "ImageTable",
    "atomic_write",
    "read_bags",
    "read_image_table",
    "read_parameters",
    "write_csv",
]
