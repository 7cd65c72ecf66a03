"""Times the sweeps of `ssmcmc`, the C program of the paper's authors."""

import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np

_NUM_SWEEPS = 3


def time_sweep(program: Path, bags: list[np.ndarray], labels: np.ndarray) -> dict[str, float]:
    """Return the mean seconds of its first sweeps, under a prior of 200 centres.

    Reading the data and the k-means start take minutes, and are left out: the clock starts
    when the program prints its first Gram matrix, just before it samples.
    """
    with tempfile.TemporaryDirectory() as name:
        _write_inputs(Path(name), bags, labels)
        # The program takes relative paths only.
        command = [str(program.resolve()), "-t=parameters", "-seed=1", "data", "model"]
        with subprocess.Popen(command, cwd=name, stdout=subprocess.PIPE) as process:
            assert process.stdout is not None
            process.stdout.read(100_000)
            start = time.perf_counter()
            rest = process.stdout.read()
            elapsed = time.perf_counter() - start
        if b"Training took" not in rest:
            raise SystemExit(f"{program} stopped before its last sweep: {rest[-300:]!r}")
        model = Path(name, "model").read_text()
    counts = model.split("Sums of gammas:")[1].split()[:_NUM_SWEEPS]
    return {"seconds": elapsed / _NUM_SWEEPS, "num_active": sum(map(int, counts)) / _NUM_SWEEPS}


def _write_inputs(folder: Path, bags: list[np.ndarray], labels: np.ndarray) -> None:
    kept = [(bag, label) for bag, label in zip(bags, labels, strict=True) if len(bag)]
    features = np.concatenate([bag for bag, _ in kept])
    with open(folder / "data", "w") as file:
        file.write(f"Number of documents: {len(kept)}\nNumber of features: {features.shape[1]}\n")
        file.write("Documents:\n")
        file.writelines(f"{0 if label else 2} {len(bag)}\n" for bag, label in kept)
        file.write("Data points:\n")
        np.savetxt(file, np.column_stack([np.full(len(features), 2), features]), "%.6g")
    fewest = min(len(bag) for bag, label in kept if label)
    parameters = {"ns": _NUM_SWEEPS, "metric": "fdist2", "kernel": "kgaussian", "lambda": 0.01}
    parameters |= dict.fromkeys(("mu", "nu", "mua", "nua", "epsilon"), 0.01)
    parameters |= {"a": 1, "b": len(features) / 200 - 1, "nc1": min(15, fewest), "nc2": 0}
    lines = [f"{key}: {value}\n" for key, value in parameters.items()]
    (folder / "parameters").write_text("# The paper's settings\n" + "".join(lines))
