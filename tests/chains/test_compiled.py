"""The cache of compiled programs."""

import os
import pickle
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from bkm_jax.chains import compiled
from bkm_jax.chains.compiled import Program

TRACED = []


def root(matrix):
    TRACED.append(matrix.shape)
    return jnp.linalg.cholesky(matrix)


def compiles(size=2):
    """Run a program as a new process would, and say whether it was compiled."""
    TRACED.clear()

    def fresh(matrix):
        return root(matrix)

    result = Program(fresh, ())(4 * np.eye(size, dtype=np.float32))
    np.testing.assert_array_equal(result, 2 * np.eye(size))
    return bool(TRACED)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return tmp_path / "bkm_jax" / "programs"


def test_a_program_is_compiled_once_for_each_shape_and_setting(folder):
    settings = dict(jax.config.values)
    assert [compiles(), compiles(), compiles(3), compiles(3)] == [True, False, True, False]
    with jax.enable_x64():
        assert compiles()
    assert len(list(folder.iterdir())) == 3 and dict(jax.config.values) == settings


def test_the_results_of_a_loaded_program_have_ordinary_types(folder):
    matrix = jnp.eye(2)
    for _ in "compiled", "loaded":
        assert jax.typeof(Program(root, ())(matrix)) == jax.typeof(matrix)


@pytest.mark.parametrize(
    "damage",
    [
        lambda content: b"",
        lambda content: content[: len(content) // 2],
        lambda content: content[:-9] + bytes([content[-9] ^ 1]) + content[-8:],
    ],
)
def test_a_damaged_file_is_replaced(folder, damage):
    compiles()
    [path] = folder.iterdir()
    path.write_bytes(damage(path.read_bytes()))
    assert compiles() and not compiles()


def test_foreign_files_are_not_loaded(folder, monkeypatch):
    compiles(2), compiles(3)
    first, second = folder.iterdir()
    contents = first.read_bytes(), second.read_bytes()
    first.write_bytes(contents[1]), second.write_bytes(contents[0])
    assert compiles(2) and compiles(3)
    monkeypatch.setattr(compiled, "_source", lambda: "another version")
    assert compiles() and not compiles()
    monkeypatch.setattr(os, "geteuid", lambda: -1, raising=False)
    assert compiles()


def test_a_folder_that_cannot_be_written_costs_only_time(folder):
    folder.parent.touch()
    assert compiles() and compiles()


def test_it_can_be_turned_off(folder, monkeypatch):
    monkeypatch.setenv("BKM_NO_CACHE", "1")
    assert compiles() and compiles() and not folder.parent.exists()


def test_the_files_unused_for_longest_go(folder, monkeypatch):
    monkeypatch.setattr(compiled, "_MAX_FILES", 2)
    compiles(2), compiles(3)
    for path in folder.iterdir():
        os.utime(path, (0, 0))
    compiles(2), compiles(4)
    assert [compiles(2), compiles(4), compiles(3)] == [False, False, True]


FIT = """
import pickle, sys
from bkm_jax.chains import compiled

model, bags, y = pickle.load(open(sys.argv[1], "rb"))
if sys.argv[2] == "again":
    compiled._write = lambda *_: sys.exit("compiled again")
pickle.dump(model.fit(bags, y).posterior_, open(sys.argv[1] + sys.argv[2], "wb"))
"""


@pytest.mark.medium
def test_the_next_process_compiles_no_sweep_and_gets_the_same_draws(quick, make_bags, tmp_path):
    job, (bags, y, _) = tmp_path / "job", make_bags()
    job.write_bytes(pickle.dumps((quick(), bags, y)))
    for turn in "first", "again":
        subprocess.run([sys.executable, "-c", FIT, job, turn], check=True)
        found = pickle.loads((tmp_path / f"job{turn}").read_bytes())
        np.testing.assert_equal(found, quick().fit(bags, y).posterior_)
