"""One of two processes that fit the exact cases together. Run by test_distributed.py."""

import json
import pickle
import sys
from pathlib import Path

import jax
import numpy as np
from sklearn.base import clone

port, process, split, output = sys.argv[1], int(sys.argv[2]), sys.argv[3], Path(sys.argv[4])
address = f"127.0.0.1:{port}"
jax.distributed.initialize(
    address, num_processes=2, process_id=process, coordinator_bind_address=address
)

from bkm_jax import BayesianKernelMachine, Constraints, Prior  # noqa: E402
from bkm_jax.sampler import problem  # noqa: E402

if split == "bags, with jumps":
    split, problem.JUMPS_ABOVE_INSTANCES = "bags", 0

cases = json.loads((Path(__file__).parents[1] / "data" / "exact_posteriors.json").read_text())
case = cases["partly_labelled"]
# With split bags, the second process has only positive ones.
own = case["bags"] if split == "chains" else [case["bags"][:2], case["bags"][2:]][process]
bags, y = [bag["x"] for bag in own], [bag["label"] for bag in own]
model = BayesianKernelMachine(
    supervision=Constraints(1, 1),
    kernel_width=case["sigma"],
    prior=Prior(**case["prior"]),
    standardize=False,
    fit_intercept=False,
    num_chains=40,
    num_warmup=20,
    num_samples=240,
    distribute=split,
    progress_bar=False,
)
try:
    model.fit(bags if process else [[[0, float("inf")]], *bags[1:]], y)
except ValueError as error:
    message = str(error)
model.fit(bags, y, instance_labels=[bag.get("known") for bag in own])

# The pooled mode, on enough bags to leave some out, with a kernel that cannot be pickled.
y = np.arange(40) % 2
bags = np.random.default_rng(0).normal(size=(40, 8, 2))
bags[1::2, :2] += 4
own = slice(None) if split == "chains" else slice(20 * process, 20 * process + 20)
searched = BayesianKernelMachine(
    kernel=lambda a, b: 1 / (1 + ((a - b) ** 2).sum()),
    inference="laplace",
    distribute=split,
    progress_bar=False,
).fit(bags[own], y[own])
found = searched.predict_proba(bags)[:, 1], np.array(searched.instance_proba_)

# The pooled model's chains, with a known label in only one process, beside those of a lone one.
known = [[1, *[np.nan] * 7] if number == 1 else None for number in range(40)]
bags[1::2, :2] -= 2
pooled = BayesianKernelMachine(distribute=split, num_samples=150, progress_bar=False)
pooled.fit(bags[own], y[own], known[own])
alone = clone(pooled).set_params(distribute=None).fit(bags, y, known)
chains = [(one.predict_proba(bags)[:, 1], one.summary()) for one in (pooled, alone)]
output.write_bytes(pickle.dumps((model, message, case, found, chains)))
