import os
from pathlib import Path

import jax
import matplotlib
import pytest
from hypothesis import settings

matplotlib.use("Agg")
jax.config.update("jax_numpy_rank_promotion", "raise")
settings.register_profile("quick", derandomize=True, database=None, deadline=None, max_examples=30)
settings.load_profile("quick")


@pytest.fixture(scope="session")
def data_dir():
    """The folder of real data named by BKM_DATA."""
    if not os.environ.get("BKM_DATA"):
        pytest.skip("needs real data: set BKM_DATA")
    return Path(os.environ["BKM_DATA"])
