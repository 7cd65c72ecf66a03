"""Where the experiments find their data and keep their results."""

import os
from pathlib import Path

CACHE = Path(__file__).parent / "cache"
RESULTS = Path(__file__).parent / "results"
FIGURES = Path(__file__).parents[1] / "docs" / "figures"


def data_dir() -> Path:
    """Return the folder named by BKM_DATA, which holds `bags/` and `images/`."""
    if not os.environ.get("BKM_DATA"):
        raise SystemExit("Set BKM_DATA to the folder that holds bags/ and images/.")
    return Path(os.environ["BKM_DATA"])
