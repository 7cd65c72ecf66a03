"""What a fit asks of JAX and its device: compilations, transfers, memory and the cache of code."""

import os
import pickle
import subprocess
import sys
from collections import Counter

import jax
import numpy as np
import pytest
from jax.errors import JaxRuntimeError

from bkm_jax import BayesianKernelMachine
from bkm_jax.chains.code_cache import code_cache
from bkm_jax.chains.devices import OneDevice
from bkm_jax.chains.run import Run


@pytest.fixture
def counts(monkeypatch):
    """Take a GPU's path on the CPU, and count compilations and trips between host and device."""
    tally = Counter()
    monkeypatch.setenv("BKM_GPU_FORMS", "1")
    for module in "gibbs_run", "hamiltonian_run", "memory":
        monkeypatch.setattr(f"bkm_jax.chains.{module}.has_accelerator", lambda: True)
    for name in "put", "get":
        method = getattr(OneDevice, name)
        monkeypatch.setattr(OneDevice, name, lambda *a, m=method: tally.update(["trips"]) or m(*a))

    def note(event, *_, **__):
        tally["compilations"] += event.endswith("jaxpr_to_mlir_module_duration")

    jax.monitoring.register_event_duration_secs_listener(note)
    yield tally
    jax.monitoring.unregister_event_duration_listener(note)


@pytest.mark.medium
@pytest.mark.parametrize("inference", ["auto", "gibbs"])
@pytest.mark.short_chains
def test_a_fit_compiles_and_transfers_little_and_a_prediction_nothing(counts, make_bags, inference):
    bags, y, _ = make_bags(num_bags=70, size=9)
    model = BayesianKernelMachine(inference=inference, num_samples=64, progress_bar=False)
    model.fit(bags, y)
    assert 1 <= counts["compilations"] <= 4 and 10 < counts["trips"] <= 40
    counts.clear()
    for size in range(1, 6):
        model.explain(make_bags(num_bags=size, size=size)[0]), model.predict_interval(bags[:size])
    model.set_params(inference="laplace").fit(bags, y)
    assert counts.total() == 0


def test_a_full_device_is_a_memory_error_with_a_remedy(make_bags, monkeypatch):
    def advance(*_):
        raise JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory while trying to allocate")

    monkeypatch.setattr(Run, "advance", advance)
    with pytest.raises(MemoryError, match="num_chains"):
        BayesianKernelMachine(progress_bar=False).fit(*make_bags()[:2])


def test_a_worker_process_is_told_that_it_reserves_the_card(make_bags, monkeypatch):
    monkeypatch.setattr("bkm_jax.chains.memory.has_accelerator", lambda: True)
    monkeypatch.setattr("multiprocessing.parent_process", object)
    monkeypatch.delenv("XLA_PYTHON_CLIENT_PREALLOCATE", raising=False)
    with pytest.warns(UserWarning, match="75%"):
        BayesianKernelMachine(progress_bar=False).fit(*make_bags()[:2])


ON_THE_SECOND = """
import jax, numpy as np
from bkm_jax import BayesianKernelMachine
from bkm_jax.chains.hamiltonian_run import PooledRun
from bkm_jax.model.xla import default_device

used, run_chunk = set(), PooledRun._run_chunk
PooledRun._run_chunk = lambda s, *a: (run_chunk(s, *a), used.add(s._carry[1].device))[0]
with jax.default_device(second := jax.devices()[1]):
    BayesianKernelMachine(num_samples=4).fit(np.random.default_rng(0).random((8, 3, 2)), [0, 1] * 4)
    assert used == {second} == {default_device()}
"""


@pytest.mark.medium
def test_jax_s_default_device_is_used():
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "2", "JAX_PLATFORMS": "cpu"}
    assert subprocess.run([sys.executable, "-c", ON_THE_SECOND], env=environment).returncode == 0


def test_a_cache_of_the_user_s_own_is_left_alone():
    before = dict(jax.config.values)
    with code_cache():
        assert dict(jax.config.values) == before


FIT = """
import pickle, sys, warnings, jax
model, bags, y = pickle.load(open(sys.argv[1], "rb"))
before, hits = dict(jax.config.values), []
jax.monitoring.register_event_listener(lambda event, **_: hits.append(event.endswith("cache_hits")))
with warnings.catch_warnings(action="error"):
    traces = model.fit(bags, y).posterior_
assert dict(jax.config.values) == before
pickle.dump((traces, any(hits)), open(sys.argv[1] + ".out", "wb"))
"""


@pytest.mark.medium
def test_the_next_process_finds_its_programs_and_gets_the_same_draws(make_bags, tmp_path):
    job, model = tmp_path / "job", BayesianKernelMachine(progress_bar=False)
    job.write_bytes(pickle.dumps((model, *make_bags()[:2])))
    plain = {name: value for name, value in os.environ.items() if "_CACHE" not in name}

    def fit(home, **more):
        environment = plain | {"XDG_CACHE_HOME": str(home)} | more
        subprocess.run([sys.executable, "-c", FIT, job], check=True, env=environment)
        return pickle.loads(job.with_suffix(".out").read_bytes())

    (first, was_kept), (again, is_kept) = fit(tmp_path), fit(tmp_path)
    np.testing.assert_equal(first, again)
    assert is_kept and not was_kept and not fit(tmp_path, BKM_NO_CACHE="1")[1]
    for path in (tmp_path / "bkm_jax/jax").glob("*-cache"):
        path.write_bytes(b"damaged")
    # Neither damaged files nor a folder that cannot be made cost more than a compilation.
    for home in tmp_path, job:
        np.testing.assert_equal(fit(home)[0], first)
