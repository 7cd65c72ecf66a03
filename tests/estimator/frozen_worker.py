"""One of two processes whose Gibbs fit must freeze its centres. Run by test_distributed.py."""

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

from bkm_jax import BayesianKernelMachine, Constraints  # noqa: E402
from experiments.benchmarks.frozen import forced_freezing  # noqa: E402

y = np.arange(40) % 2
bags = np.random.default_rng(0).normal(size=(40, 8, 2))
bags[1::2, :2] += 2.5
own = slice(None) if split == "chains" else slice(20 * process, 20 * process + 20)
model = BayesianKernelMachine(
    Constraints(), kernel_width=3.0, standardize=False, num_active=16, progress_bar=False
)
with forced_freezing():
    shared = clone(model).set_params(distribute=split).fit(bags[own], y[own])
    alone = model.fit(bags, y)
draws = [one.predict_draws(bags, of="instance") for one in (shared, alone)]
output.write_bytes(pickle.dumps((shared.summary().attrs, *draws)))
