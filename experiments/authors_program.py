"""Times the sweeps of `ssmcmc`, the C program of the paper's authors."""

import re
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import psutil


def time_sweep(program: Path, bags: list[np.ndarray], labels: np.ndarray) -> dict[str, float]:
    """Return the seconds of its first sweep, which starts from 200 centres.

    Reading the data and the k-means start are left out: the clock runs between the program's
    own reports of sweep 0 and sweep 1. It has one thread, so this is its CPU time.
    """
    with tempfile.TemporaryDirectory() as name:
        _write_inputs(Path(name), bags, labels)
        # The program takes relative paths only.
        command = [str(program.resolve()), "-t=parameters", "-v", "-seed=1", "data", "model"]
        with subprocess.Popen(command, cwd=name, stdout=subprocess.PIPE) as process:
            assert process.stdout is not None
            text = b""
            reports: list[tuple[float, int]] = []
            while len(reports) < 2 and (byte := process.stdout.read(1)):
                text += byte
                if report := re.search(rb"\d+ \((\d+)(\|\d+)?\)$", text[-40:]):
                    reports.append(
                        (sum(psutil.Process(process.pid).cpu_times()[:2]), int(report[1]))
                    )
            process.kill()
    if len(reports) < 2:
        raise SystemExit(f"{program} stopped before its first sweep: {text[-300:]!r}")
    (start, before), (end, after) = reports
    return {"seconds": end - start, "active_before": before, "active_after": after}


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
    parameters = {"ns": 5, "metric": "fdist2", "kernel": "kgaussian", "lambda": 0.01}
    parameters |= dict.fromkeys(("mu", "nu", "mua", "nua", "epsilon"), 0.01)
    parameters |= {"a": 1, "b": len(features) / 200 - 1, "nc1": min(15, fewest), "nc2": 0}
    lines = [f"{key}: {value}\n" for key, value in parameters.items()]
    (folder / "parameters").write_text("# The paper's settings\n" + "".join(lines))
