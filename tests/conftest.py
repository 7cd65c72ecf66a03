import os
from functools import partial
from pathlib import Path

import jax
import matplotlib
import numpy as np
import pandas as pd
import pytest
from hypothesis import settings
from PIL import Image

# With a worker on every core, XLA's spare threads only spin. So each worker keeps to one core.
if "PYTEST_XDIST_WORKER" in os.environ and hasattr(os, "sched_setaffinity"):
    CORES = sorted(os.sched_getaffinity(0))
    if len(CORES) == int(os.environ["PYTEST_XDIST_WORKER_COUNT"]):
        os.sched_setaffinity(0, {CORES[int(os.environ["PYTEST_XDIST_WORKER"][2:]) % len(CORES)]})

matplotlib.use("Agg")
jax.config.update("jax_numpy_rank_promotion", "raise")
# Compiling a sweep takes far longer than most tests; workers and child processes share the result.
CACHE = Path(__file__).parents[1] / ".pytest_cache"
jax.config.update(
    "jax_compilation_cache_dir",
    os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(CACHE / "jax")),
)
# The pretrained weights stay where they are, though the cache folder moves.
os.environ.setdefault(
    "HF_HOME", str(Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "huggingface"))
)
os.environ["XDG_CACHE_HOME"] = str(CACHE)
# With these XLA compiles in half the time. Later versions refuse the first.
if jax.__version__.startswith("0.10."):
    FLAGS = "--xla_cpu_use_fusion_emitters=false --xla_cpu_parallel_codegen_split_count=1"
    os.environ.setdefault("XLA_FLAGS", FLAGS)
settings.register_profile("quick", derandomize=True, database=None, deadline=None, max_examples=30)
settings.load_profile("quick")


def pytest_collection_modifyitems(items):
    """Keep real data and the longest files out of the quick tier.

    Those files start first, so that the workers finish together. Chains that disagree fail a
    test, unless it is marked `short_chains`.
    """
    longest = "test_quick_modes", "test_distributed", "test_notebooks"
    for item in items:
        if item.path.stem in longest or "data_dir" in item.fixturenames:
            item.add_marker(pytest.mark.medium)
        if item.get_closest_marker("short_chains"):
            item.add_marker(pytest.mark.filterwarnings("ignore:The chains disagree"))
    items.sort(key=lambda item: item.path.stem not in (*longest, "test_checkpoint"))


@pytest.fixture(scope="session")
def data_dir():
    """The folder of real data named by BKM_DATA."""
    if not os.environ.get("BKM_DATA"):
        pytest.skip("needs real data: set BKM_DATA")
    return Path(os.environ["BKM_DATA"])


@pytest.fixture(scope="session")
def make_bags():
    """Return a maker of 2-D bags, every other one with a few positives around (3, 3)."""

    def make(num_bags=40, size=8, positives=2, seed=0):
        rng = np.random.default_rng(seed)
        y = np.arange(num_bags) % 2
        truth = [rng.permutation(size) < positives * label for label in y]
        bags = [
            np.where(
                is_positive[:, None], rng.normal(3, 0.4, (size, 2)), rng.normal(size=(size, 2))
            )
            for is_positive in truth
        ]
        return bags, y, truth

    return make


@pytest.fixture(scope="session")
def quick():
    """Return a maker of models with short chains and nothing to search for."""
    from bkm_jax import BayesianKernelMachine, Constraints

    settings = {
        "supervision": Constraints(),
        "kernel_width": 3.0,
        "standardize": False,
        "num_active": 16,
        "num_chains": 2,
        "num_warmup": 30,
        "num_samples": 64,
        "progress_bar": False,
    }
    return lambda **changes: BayesianKernelMachine(**settings | changes)


@pytest.fixture(scope="session")
def instant(quick):
    """Return a maker of such models that run no chains."""
    return partial(quick, inference="laplace", num_samples=16)


@pytest.fixture(scope="session")
def make_frame(make_bags):
    """Return a maker of `make_bags` as one table, with its rows shuffled."""

    def make(**arguments):
        bags, y, _ = make_bags(**arguments)
        numbers = np.repeat(np.arange(len(y)), len(bags[0]))
        table = pd.DataFrame(np.concatenate(bags), columns=["u", "v"])
        table = table.assign(id=[f"m{n:02}" for n in numbers], y=y[numbers], site=numbers // 4)
        return table.sample(frac=1, random_state=0)

    return make


def make_photos(monkeypatch):
    """Write the folder of release 2's README, and shorten its fit to one that is compiled."""
    from bkm_jax.cli.demo import compose_scenes
    from bkm_jax.vision import default_model
    from bkm_jax.vision.sift_features import DETECTORS

    for index, (scene, label, _) in enumerate(zip(*compose_scenes(20, range(60), 0), strict=True)):
        folder = Path("photos", "car" if label else "no_car")
        folder.mkdir(parents=True, exist_ok=True)
        Image.fromarray(scene).save(folder / f"{index}.png")
    Image.fromarray(scene).save("street.jpg")
    short = partial(default_model, num_active=16, num_chains=1, num_warmup=20, num_samples=20)
    monkeypatch.setattr("bkm_jax.vision.recognizer.default_model", short)
    monkeypatch.setitem(DETECTORS, "combo", DETECTORS["log"])


@pytest.fixture
def run_examples(tmp_path, monkeypatch):
    """Return a function that runs a page's blocks of code in an empty folder."""

    def run(page, blocks):
        monkeypatch.chdir(tmp_path)
        if page == "README" and 'list_images("photos")' in "".join(blocks):
            make_photos(monkeypatch)
        namespace = {"__name__": "__main__"}
        for block in blocks:
            exec(compile(block, page, "exec", dont_inherit=True), namespace)
        return namespace

    return run
