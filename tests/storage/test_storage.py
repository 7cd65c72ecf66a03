"""The model file."""

import inspect
import json
import zipfile
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from sklearn.base import clone
from sklearn.exceptions import NotFittedError

import bkm_jax
from bkm_jax.chains import checkpoint
from bkm_jax.io import DataFileError
from bkm_jax.storage import schema
from bkm_jax.storage.archive import read_archive, write_archive
from bkm_jax.vision.recognizer import RECOGNIZER_TYPES

pytestmark = pytest.mark.short_chains

DATA = Path(__file__).parents[1] / "data"


@pytest.fixture(scope="module")
def saved(quick, make_bags, tmp_path_factory):
    bags, y, _ = make_bags()
    frames = [pd.DataFrame(bag, columns=["größe", "v"]) for bag in bags]
    model = quick(pos_label="car", kernel_width=np.array([3.0, 2.0]), prior=bkm_jax.Prior(mu=50))
    model.fit(frames, pd.Series(np.where(y, "car", "empty")))
    path = tmp_path_factory.mktemp("saved") / "model.bkm"
    model.save(path)
    return model, frames, path


def draws_of(model):
    return model._posterior.draws


def test_the_schema_covers_every_argument_of_every_stored_class():
    for name, cls in (RECOGNIZER_TYPES | checkpoint._TYPES).items():
        given = {own for key, own in schema.attributes(name).items() if not key.endswith("_")}
        assert given == set(inspect.signature(cls).parameters), name


def test_a_model_with_ranks_makes_the_round_trip(make_bags, tmp_path):
    bags, y, _ = make_bags()
    model = bkm_jax.BayesianKernelMachine(
        standardize="rank", inference="laplace", random_state=np.random.default_rng(0)
    )
    model.fit(bags, y).save(tmp_path / "model.bkm")
    loaded = bkm_jax.load(tmp_path / "model.bkm")
    for method in "predict_proba", "predict_interval", "predict_instance_proba":
        np.testing.assert_array_equal(getattr(loaded, method)(bags), getattr(model, method)(bags))
    assert str(loaded.summary()) == str(model.summary())


def test_arrays_that_several_classes_share_are_stored_once(make_bags, tmp_path):
    model = bkm_jax.BayesianKernelMachine(inference="laplace").fit(
        make_bags()[0], np.arange(40) % 3
    )
    model.save(tmp_path / "model.bkm")
    first, second, _ = (one._posterior for one in bkm_jax.load(tmp_path / "model.bkm").estimators_)
    assert first.basis.projection is second.basis.projection
    assert first.draws.coefficients.of_functions is second.draws.coefficients.of_functions


def test_a_loaded_model_is_the_same_model(saved):
    model, frames, path = saved
    loaded = bkm_jax.load(path)
    swapped = [frame[["v", "größe"]] for frame in frames]
    for method in "predict", "predict_proba", "predict_interval", "predict_instance_proba":
        np.testing.assert_array_equal(
            getattr(loaded, method)(swapped), getattr(model, method)(frames)
        )
    for name in set(vars(model)) - {"_posterior"}:
        np.testing.assert_equal(getattr(loaded, name), getattr(model, name))
    assert str(loaded.summary()) == str(model.summary())
    assert len(draws_of(loaded).centres) == np.count_nonzero(model.inclusion_proba_)
    assert clone(loaded).prior == model.prior


def test_format_1_still_opens():
    model = bkm_jax.load(DATA / "format_1_model.bkm")
    expected = json.loads((DATA / "format_1_expected.json").read_text())["model"]
    np.testing.assert_allclose(model.predict_proba(expected["bags"]), expected["proba"], atol=1e-4)
    assert model.predict(expected["bags"]).tolist() == ["car", "empty"]
    assert model.summary().shape == (4, 4) and len(model.instance_proba_) == 40


def test_an_own_kernel_is_passed_again(saved, tmp_path):
    def kernel(x, y):
        return jnp.exp(-jnp.sum((x - y) ** 2))

    model, frames, path = saved
    own = bkm_jax.load(path).set_params(kernel=kernel)
    object.__setattr__(own._posterior.settings.kernel, "function", kernel)
    own.save(tmp_path / "own.bkm")
    with pytest.raises(DataFileError, match=r"load\(path, kernel=...\)"):
        bkm_jax.load(tmp_path / "own.bkm")
    loaded = bkm_jax.load(tmp_path / "own.bkm", kernel=kernel)
    np.testing.assert_allclose(loaded.predict_proba(frames), model.predict_proba(frames), atol=1e-3)


def test_a_failed_save_keeps_the_old_file(saved, tmp_path):
    model, _, path = saved
    target = tmp_path / "model.bkm"
    target.write_bytes(b"old")
    with pytest.raises(NotFittedError):
        clone(model).save(target)
    with pytest.raises(ValueError, match="Cannot save"):
        bkm_jax.load(path).set_params(pos_label=object()).save(target)
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"old"]


def rewrite(path, target, change):
    with zipfile.ZipFile(path) as old, zipfile.ZipFile(target, "w") as new:
        for name in old.namelist():
            new.writestr(
                name, change(old.read(name)) if name == "manifest.json" else old.read(name)
            )
    return target


def test_foreign_and_newer_files_are_explained(saved, tmp_path):
    target = tmp_path / "other.npz"
    for old, new, message in (
        (b'"version": 3', b'"version": 4', "format 4.*Upgrade"),
        (b'"kind": "model"', b'"kind": "checkpoint"', "holds a checkpoint"),
        (b'"object": "Pooling"', b'"object": "os.system"', "damaged"),
        (b'"size_slope"', b'"size_bias"', "Pooling has the wrong fields"),
    ):
        with pytest.raises(DataFileError, match=message):
            bkm_jax.load(rewrite(saved[2], target, lambda text, o=old, n=new: text.replace(o, n)))
    np.savez(target, X=np.ones(3))
    with pytest.raises(DataFileError, match="not a file saved by bkm_jax"):
        bkm_jax.load(target)


@settings(max_examples=100)
@given(place=st.floats(0, 1, exclude_max=True), flip=st.integers(0, 255))
def test_damage_is_noticed_or_harmless(saved, place, flip):
    model, _, path = saved
    content = bytearray(path.read_bytes())
    at = int(place * len(content))
    content[at] ^= flip
    damaged = path.with_name("damaged.bkm")
    damaged.write_bytes(content[:at])
    with pytest.raises(DataFileError, match="truncated"):
        bkm_jax.load(damaged)
    damaged.write_bytes(content)
    try:
        loaded = bkm_jax.load(damaged)
    except DataFileError:
        return
    assert (draws_of(loaded).coefficients != draws_of(model).coefficients).nnz == 0
    np.testing.assert_array_equal(draws_of(loaded).centres, draws_of(model).centres)


LEAVES = (
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats()
    | st.text()
    | arrays.arrays(
        arrays.floating_dtypes() | arrays.integer_dtypes(), arrays.array_shapes(min_side=0)
    )
)
TREES = st.recursive(
    LEAVES,
    lambda tree: st.lists(tree) | st.tuples(tree, tree) | st.dictionaries(st.text(), tree),
    max_leaves=8,
)


@given(TREES)
def test_any_content_makes_the_round_trip(tmp_path_factory, content):
    path = tmp_path_factory.getbasetemp() / "tree.bkm"
    write_archive(path, "tree", content, {})
    loaded = read_archive(path, {"tree": dict})
    np.testing.assert_equal(loaded, content)
    assert type(loaded) is type(content)
