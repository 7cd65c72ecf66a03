"""The formats of the multiple-instance literature, and what is refused before parsing."""

import gzip
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import scipy.io
import scipy.sparse

import bkm_jax.io
from bkm_jax.io import DataFileError, read_bags, source

ARFF = """% A comment
@RELATION demo
@attribute key string
@attribute bag relational
  @attribute 'first one' numeric
  @attribute f2 real
@end bag
@attribute kind {0,1}
@data
'a, \\'b\\'',"1.5,2\\n3,-4",1 % A remark
c,'5,6',0
"""
SPARSE = "# A comment\n0:0:1 1:1.5 2:2\n1:0:1 2:-4 1:3\n2:1:-1 1:5 2:6\n"
AUTHORS = (
    "Number of documents: 2\nNumber of features: 2\nDocuments:\n0 2\n2 1\n"
    "Data points:\n1 1.5 2\n0 3 -4\n2 5 6\n"
)
X = np.array([[1.5, 2], [3, -4], [5, 6]])


@pytest.mark.parametrize("text", [ARFF, SPARSE, AUTHORS], ids=["arff", "sparse", "authors"])
def test_text_formats_as_windows_saves_them(save, text):
    data = read_bags(save(gzip.compress(text.replace("\n", "\r\n\r\n").encode("utf-8-sig")), "x"))
    assert [bag.tolist() for bag in data.bags] == [X[:2].tolist(), X[2:].tolist()]
    assert data.labels.tolist() == [1, 0]


def test_arff_names(save):
    data = read_bags(save(ARFF))
    assert (data.ids, data.feature_names) == (["a, 'b'", "c"], ["first one", "f2"])
    flat = "@relation r\n@attribute bag string\n@attribute x real\n@attribute class {y,n}\n@data\n"
    assert read_bags(save(flat + "a,1,y\nb,2,n\na,3,y\n")).bags[0].tolist() == [[1], [3]]


def test_authors_captions(save):
    data = read_bags(save(AUTHORS))
    np.testing.assert_equal(data.instance_labels, [[1, np.nan], [0]])
    assert data.proportions is None
    data = read_bags(save(AUTHORS.replace("0 2\n", "1 2\n")))
    np.testing.assert_equal(data.instance_labels, [[1, 1], [0]])
    np.testing.assert_equal(data.proportions, [1, np.nan])


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (ARFF.replace("3,-4", "?,?"), "line 10, column 'first one': every value is missing"),
        (ARFF.replace("5,6", "5"), "line 11: found 1 values"),
        (ARFF.replace("'5,6'", "'5,6"), "line 11: the quotes"),
        (ARFF.replace("'5,6'", "?"), "line 11, column 'bag': the bag has no instances"),
        (ARFF + "c,'7,8',0\n", "line 12, column 'key': bag 'c' is on line 11"),
        (ARFF.replace("@end bag\n", ""), "line 8: '@data' is out of place"),
        (SPARSE.replace("2:-4", "2:x"), "line 3: '2:x'"),
        (SPARSE.replace("2:-4", "2:inf"), "line 3, column 'column2'"),
        (SPARSE.replace("2:-4", "0:1"), "line 3: a feature's index"),
        (SPARSE.replace("2:-4", "1:1"), "line 3: a feature's index"),
        (SPARSE.replace("2:-4", "1:1 2:-4"), "line 3: a feature's index"),
        (SPARSE.replace("2:-4", "2:-4 0:1"), "line 3: a feature's index"),
        (SPARSE.replace("2:-4", "99999999999:1"), "line 3: unpacked"),
        (SPARSE.replace("1:0:1", "1:0:-1"), "line 3, column 'label'"),
        (AUTHORS.replace("3 -4", "3 four"), "line 8, column 'column2'"),
        (AUTHORS.replace("3 -4", "3"), "line 8: found 2 values"),
        (AUTHORS.replace("0 3", "7 3"), "line 8: a data point must begin"),
        (AUTHORS.removesuffix("2 5 6\n"), "add up to 3, but there are 2"),
        (AUTHORS.replace("documents: 2", "documents: 3"), "line 6: expected one of the 3"),
        (gzip.compress(SPARSE.encode())[:-9], "not a readable gzip"),
        (b"PK\x03\x04 cut short", "not a readable xlsx or npz"),
        (b"PAR1\x15 cut short", "not a readable Parquet"),
        (b"MATLAB 5.0 MAT-file cut short", "not a readable MATLAB"),
        (b"MATLAB 7.3 MAT-file", "-v7"),
        (b"\xd0\xcf\x11\xe0", "xlsx"),
        (bytes(100), "not text"),
    ],
    ids=lambda value: value if len(value) < 50 and isinstance(value, str) else "file",
)
def test_faults_are_placed(save, text, words):
    with pytest.raises(DataFileError, match=words):
        read_bags(save(text))


def test_npz(tmp_path):
    path = tmp_path / "a.npz"
    arrays = {"X": X.astype("f4"), "bag": [1, 0, 1], "bag_label": [0, 1], "bag_fold": [7, 8]}
    np.savez(path, **arrays, instance_label=[1, -1, -1], feature_names=["u", "v"])
    data = read_bags(path, group_column="bag_fold", feature_columns=["V"])
    assert (data.ids, data.labels.tolist(), data.groups.tolist()) == (
        ["1", "0"],
        [1, 0],
        ["8", "7"],
    )
    assert (data.bags[0].tolist(), data.bags[0].dtype) == ([[2], [6]], np.float32)
    np.testing.assert_equal(data.instance_labels, [[1, np.nan], [np.nan]])

    for change, words in [
        ({"X": np.array([X, X[:1]], object)}, "pickled"),
        ({"X": X[0]}, "column 'X'"),
        ({"X": X * [[1], [np.nan], [1]]}, "row 2, column 'column1'"),
        ({"bag": [0, 1]}, "each of the 3 rows"),
        ({"bag_label": [1]}, "each of the 2 bags"),
    ]:
        np.savez(path, **arrays | change)
        with pytest.raises(DataFileError, match=words):
            read_bags(path)


def test_only_local_files_are_read(tmp_path):
    for path, words in [
        ("file:///bags.csv", "only local files"),
        (tmp_path / "absent.csv", "no such file"),
        (tmp_path, "folder"),
    ]:
        with pytest.raises(DataFileError, match=words):
            read_bags(path)


@pytest.mark.parametrize("kind", ["csv.gz", "npz", "mat", "sparse.mat", "parquet", "xlsx"])
def test_the_limit_is_on_the_unpacked_size(tmp_path, kind):
    path, zeros, bag = tmp_path / f"a.{kind}", np.zeros((2000, 4)), np.zeros(2000, "i1")
    frame = pd.DataFrame(zeros).add_prefix("f").assign(bag=bag)
    if kind == "npz":
        np.savez_compressed(path, X=zeros, bag=bag)
    elif kind.endswith("mat"):
        features = zeros if kind == "mat" else scipy.sparse.csc_array(zeros)
        scipy.io.savemat(path, {"features": features, "bag_ids": bag}, do_compression=True)
    else:
        writers = {"csv.gz": frame.to_csv, "parquet": frame.to_parquet, "xlsx": frame.to_excel}
        writers[kind](path, index=False)
    assert read_bags(path).bags[0].shape == (2000, 4)
    with pytest.raises(DataFileError, match="`max_bytes`"):
        read_bags(path, max_bytes=max(path.stat().st_size, 20_000))


def test_a_large_gzip_file_is_measured_and_then_read(save, monkeypatch):
    monkeypatch.setattr(source, "_MAX_SINGLE_PASS_BYTES", 10)
    assert source.open_source(save(gzip.compress(SPARSE.encode()))).data == SPARSE.encode()


def test_the_readers_import_nothing_else_of_the_package():
    code = (
        "import sys, types; package = sys.modules['bkm_jax'] = types.ModuleType('bkm_jax');"
        "package.__path__ = sys.argv[1:]; import bkm_jax.io;"
        "print(*[m for m in sys.modules if m.startswith(('jax', 'bkm_jax.')) and '.io' not in m])"
    )
    folder = str(Path(bkm_jax.io.__file__).parents[1])
    assert subprocess.check_output([sys.executable, "-c", code, folder], text=True).split() == []


def test_a_matlab_file_that_crashes_scipy_gets_an_error(tmp_path):
    scipy.io.savemat(path := tmp_path / "a.mat", {"features": X, "bag_ids": [1, 1, 2]})
    # The tag of the six doubles becomes a type that does not exist.
    path.write_bytes(path.read_bytes().replace(b"\x09\0\0\0\x30\0", b"\x08\0\0\0\x30\0"))
    with pytest.raises(DataFileError, match="not a readable MATLAB"):
        read_bags(path)
