"""Whether the paper's 2,000 sweeps change what 300 find: Graz cars, Harris-Laplace regions.

python -m experiments.paper.chain_length [--quick]
"""

import numpy as np
import pandas as pd
from sklearn.metrics import roc_auc_score

from experiments.recognizers import Trial
from experiments.runner import make_parser, start


def main(arguments: list[str] | None = None) -> None:
    runner = start(make_parser(__doc__).parse_args(arguments))
    trials = {
        sweeps: Trial(runner, "graz_cars", "harris_laplace", sweeps) for sweeps in (300, 2000)
    }
    rows = {
        sweeps: {
            "accuracy": trial.result["accuracy"],
            "auc": roc_auc_score(trial.test.labels, trial.result["scores"]),
            "correlation": np.corrcoef(trial.result["scores"], trials[2000].result["scores"])[0, 1],
            "num_active": trial.result["num_active"],
            "cpu_seconds": trial.result["cpu_seconds"],
        }
        for sweeps, trial in trials.items()
    }
    runner.table("chain_length", pd.DataFrame.from_dict(rows, orient="index").rename_axis("sweeps"))


if __name__ == "__main__":
    main()
