"""Names for the forms in which the estimators take bags."""

from collections.abc import Iterable
from typing import TypeAlias

import pandas as pd
from numpy.typing import ArrayLike
from scipy import sparse

from bkm_jax.io.bag_sequence import Bags

FeatureTable: TypeAlias = ArrayLike | pd.DataFrame | sparse.sparray | sparse.spmatrix
"""(instances, features), dense or sparse. NaN is a missing value."""
BagsLike: TypeAlias = Bags | Iterable[FeatureTable] | FeatureTable
"""`Bags`, a table for each bag, or one table of all instances that comes with `bag_ids`."""
