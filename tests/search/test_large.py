"""Large data is fitted in parts, and slides stay on disk. Here the limits are made small."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from scipy.spatial.distance import cdist
from sklearn.metrics import average_precision_score

import bkm_jax
from bkm_jax import (
    BayesianKernelMachine,
    BayesianKernelRegressor,
    Constraints,
    NoisyThreshold,
    Prior,
)
from bkm_jax.data.bags import as_bags
from bkm_jax.data.gathering import gather
from bkm_jax.data.streamed import Streamed
from bkm_jax.io import DataFileError
from bkm_jax.search.basis import Basis
from bkm_jax.search.blocks import Blocks, partition
from bkm_jax.search.likelihood import Likelihood
from bkm_jax.search.mode import find_mode

LAPLACE = {"inference": "laplace", "progress_bar": False, "num_active": 16}


@pytest.fixture
def small_limits(monkeypatch):
    for name in (
        "search.blocks.SCRATCH_ABOVE_INSTANCES",
        "search.feature_map.SCRATCH_ABOVE_INSTANCES",
        "search.blocks._PART_INSTANCES",
    ):
        monkeypatch.setattr(f"bkm_jax.{name}", 100)
    monkeypatch.setattr("bkm_jax.data.inputs.STREAM_ABOVE_VALUES", 100)
    monkeypatch.setattr("bkm_jax.data.streamed._BLOCK", 50)
    monkeypatch.setattr("bkm_jax.search.feature_map._SUBSAMPLE_INSTANCES", 100)
    monkeypatch.setattr("bkm_jax.search.laplace._SAMPLE_INSTANCES", 40)


@pytest.fixture
def on_disk(tmp_path):
    def write(bags):
        for number, bag in enumerate(bags):
            np.save(tmp_path / f"s{number:02}.npy", np.float16(bag))
        return bkm_jax.read_bags(tmp_path)

    return write


@pytest.mark.parametrize("rule", [Constraints(), Constraints(3), NoisyThreshold(0.2)], ids=str)
def test_a_mode_in_parts_is_that_of_the_whole(make_bags, small_limits, rule):
    bags, y, _ = make_bags()
    training = gather(as_bags(bags), y, None, groups=np.arange(40) % 7)
    prior = bkm_jax.Prior(mu=100, nu=3000, epsilon=0.5)

    def mode_of(parts):
        distances = (cdist(one.bags.features, np.vstack(bags[:2]), "sqeuclidean") for one in parts)
        basis = Basis(Blocks.of((np.float32(np.exp(-d / 4)) for d in distances), len(parts)), 320)
        likelihoods = [Likelihood(one, rule) for one in parts]
        return find_mode(basis, basis.design(0.5), likelihoods, prior, True)

    parts = list(map(training.select, partition(training)))
    assert len(parts) == 3 and sum(len(set(one.groups)) for one in parts) == 7
    whole, parted = mode_of([training]), mode_of(parts)
    assert parted.log_evidence == pytest.approx(whole.log_evidence, abs=1e-3)
    np.testing.assert_allclose(parted.response, whole.response, atol=1e-3)
    np.testing.assert_allclose(parted.left_out(), whole.left_out(), atol=1e-3)


def test_blocks_on_disk_come_back_as_they_went_in_whatever_is_done_to_them():
    given = [np.arange(6, dtype=np.float32).reshape(3, 2), np.arange(5000.0).reshape(2, -1).T]
    blocks = Blocks.of(given, 2)
    for block in blocks:
        block += 1
    for block, original in zip(blocks, given, strict=True):
        np.testing.assert_array_equal(block, original, strict=True)


def test_streamed_rows_are_those_of_the_files(make_bags, on_disk, small_limits):
    bags = [np.float16(bag[: 1 + at % 8]) for at, bag in enumerate(make_bags()[0])]
    streamed, expected = as_bags(on_disk(bags)), as_bags(bags)
    for rows in slice(None, None, 7), np.array([90, 3, 3, 17]), np.arange(180) % 3 == 0:
        np.testing.assert_array_equal(streamed.features[rows], expected.features[rows], strict=True)
    chosen = np.arange(40) % 3 == 1
    some = streamed.select(chosen).loaded().features
    np.testing.assert_array_equal(some, expected.select(chosen).features)
    np.testing.assert_array_equal(streamed.fingerprints(), expected.fingerprints())


def test_a_laplace_fit_leaves_slides_on_disk(make_bags, on_disk, small_limits, monkeypatch):
    (bags, y, truth), loaded, load = make_bags(), [], Streamed.load
    bags[3][0, 1] = np.nan
    slides = replace(on_disk(bags), labels=y, groups=np.arange(40) % 10)
    monkeypatch.setattr(Streamed, "load", lambda self: loaded.append(len(self)) or load(self))
    model = BayesianKernelMachine(prior=Prior(), **LAPLACE).fit(
        slides, sample_weight=np.arange(40) != 4
    )
    assert max(loaded) <= 320 / 2.5
    assert average_precision_score(np.hstack(truth), np.hstack(model.instance_proba_)) > 0.95
    assert model.score(*make_bags(seed=1)[:2]) > 0.9 and model._count_seen(slides) == 39
    lead = model._posterior
    kept = model._encode_bags(slides[np.arange(40) != 4], None).features[lead.draws.instances]
    centres = lead.settings.scaling.points(lead.settings.rank(kept))
    np.testing.assert_allclose(centres, lead.draws.centres, atol=1e-6)


@pytest.mark.parametrize("inference", ["auto", "laplace"])
@pytest.mark.short_chains
def test_the_pooled_model_gives_the_same_from_disk(
    make_bags, on_disk, small_limits, monkeypatch, inference, tmp_path
):
    bags, y, _ = make_bags()
    slides, model = on_disk(bags), BayesianKernelMachine(**LAPLACE | {"inference": inference})
    expected = model.set_params(num_samples=20).fit(list(slides), y).predict_proba(bags)
    # The basis functions then go to a temporary file too.
    monkeypatch.setattr("bkm_jax.pooled.design.host_memory", lambda: 1000)
    found = model.fit(slides, y, checkpoint=tmp_path / "run").predict_proba(bags)
    np.testing.assert_allclose(found, expected, atol=1e-6)


def test_other_labels_stream_too(make_bags, on_disk, small_limits):
    bags, y, _ = make_bags()
    classes = y * (1 + np.arange(40) // 20)
    slides = on_disk([bag * (-1 if c == 2 else 1) for bag, c in zip(bags, classes, strict=True)])
    model = BayesianKernelMachine(Constraints(), standardize="rank", **LAPLACE)
    assert model.fit(slides, classes).score(slides, classes) > 0.9
    values = [bag[:, 0].mean() for bag in slides]
    regressor = BayesianKernelRegressor(pooling="mean", **LAPLACE).fit(slides.bags, values)
    assert regressor.score(slides.bags, values) > 0.95


def test_refusals(make_bags, on_disk, small_limits, monkeypatch):
    bags, y, _ = make_bags()
    slides = on_disk(bags)
    with monkeypatch.context() as patch:
        patch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(free=1000))
        with pytest.raises(ValueError, match="Set TMPDIR"):
            BayesianKernelMachine(prior=Prior(), **LAPLACE).fit(slides, y)
        patch.setattr("bkm_jax.data.memory.host_memory", lambda: 1000)
        with pytest.raises(ValueError, match="320 patches of 40 slides.*inference='laplace'"):
            BayesianKernelMachine(inference="gibbs").fit(slides, y)
    with pytest.raises(ValueError, match="One chain.*inference='laplace'"):
        BayesianKernelMachine(max_memory=1e5).fit(slides, y)
    bags[7][5, 0] = np.inf
    with pytest.raises(DataFileError, match="s07.npy.*infinite"):
        BayesianKernelMachine(**LAPLACE).fit(on_disk(bags), y)
