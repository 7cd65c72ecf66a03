"""Files as R, pandas, Weka, MATLAB and clinics write them. Those in `data/awkward` are made up."""

import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet
import pytest
import scipy.io
from sklearn.datasets import dump_svmlight_file

from bkm_jax.io import DataFileError, DataFileWarning, read_bags

FILES = Path(__file__).parents[1] / "data" / "awkward"
ARFF = """@relation r
@attribute id string
@attribute bag relational
@attribute u numeric
@attribute v numeric
@end bag
@attribute class {0,1}
@data
"""


def read(path, **options):
    """Return the bags, and all the warnings as one text."""
    with warnings.catch_warnings(record=True, action="always") as caught:
        data = read_bags(path, **options)
    return data, " ".join(str(one.message) for one in caught if one.category is DataFileWarning)


@pytest.mark.parametrize(
    ("name", "bags", "shape", "labels", "warning"),
    [
        ("split_column.csv", 40, (320, 2), None, ""),
        ("r_row_names.csv", 300, (None, 3), None, "left out 'X'"),
        ("bookkeeping.csv", 6, (None, 4), None, "left out 'kfold', 'is_train', 'MRN'"),
        ("r_write_table.txt", 4, (8, 2), [0, 1, 0, 1], ""),
        ("percent_comments.txt", 6, (48, None), [0, 1] * 3, "'column3' counts the rows"),
        ("plus_minus_labels.csv", 300, (None, 4), None, ""),
        ("merged_cells.xlsx", 8, (24, 2), None, ""),
        ("several_labels.arff", 12, (36, 2), None, ""),
        ("trailing_comma.arff", 4, (8, 2), [0, 1, 0, 1], ""),
        ("prtools.mat", 4, (32, 2), [0, 1, 0, 1], ""),
        ("cell_array.mat", 4, (32, 2), [0, 1, 0, 1], "last column"),
        ("r_resampled_rows.csv", 4, (8, 2), None, "left out column 1"),
        ("slides_csv", 6, (48, 2), ["normal"] * 3 + ["tumor"] * 3, ""),
        ("slides_h5", 6, (48, 2), ["normal"] * 3 + ["tumor"] * 3, ""),
    ],
)
def test_files_that_are_read(name, bags, shape, labels, warning):
    data, said = read(FILES / name)
    found = np.concatenate(list(data)).shape
    assert len(data) == bags and found == tuple(a or b for a, b in zip(shape, found, strict=True))
    assert labels is None or data.labels.tolist() == labels
    assert warning in said and bool(said) == bool(warning)


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("r_missing_bag.csv", "line 2, column 'bag': the bag is missing"),
        ("short_header.txt", "line 1: this header has 2 cells"),
        ("classdef_object.mat", "only MATLAB can read.*plain arrays"),
    ],
)
def test_files_that_are_refused(name, words):
    with pytest.raises(DataFileError, match=words):
        read_bags(FILES / name)


def test_what_those_files_say_of_their_bags():
    assert sorted(read_bags(FILES / "split_column.csv").splits) == ["test"] * 20 + ["train"] * 20
    signs = pd.read_csv(FILES / "plus_minus_labels.csv").groupby("bag", sort=False)["label"].first()
    assert read_bags(FILES / "plus_minus_labels.csv").labels.tolist() == (signs == "+").tolist()
    several = read_bags(FILES / "several_labels.arff").labels
    assert several.shape == (12, 3) and several.iloc[0].to_dict() == {"owl": 0, "wren": 0, "jay": 1}
    one = read_bags(FILES / "several_labels.arff", label_column="owl")
    assert one.labels.tolist() == several["owl"].tolist() and one.feature_names == ["u", "v"]
    assert "'column4' looks like the instances' labels" in read(FILES / "percent_comments.txt")[1]


@pytest.fixture
def frame():
    rng, bag = np.random.default_rng(0), np.repeat(np.arange(30), 4)
    return pd.DataFrame(
        {"bag": [f"b{n}" for n in bag], "label": bag % 2, "u": rng.normal(size=120)}
    )


ROWS = np.random.default_rng(0).permutation(400)[:120] + 1
FOLDS = np.repeat(np.random.default_rng(0).permutation(30) % 5, 4)
RECORDS = np.repeat(np.random.default_rng(0).permutation(10**6)[:30] + 10**6, 4)


@pytest.mark.parametrize(
    ("names", "values", "words"),
    [
        (["X", "X.1", "...1"], ROWS, "numbers the rows"),
        (["kfold", "fold_number"], FOLDS, "like a fold"),
        (["MRN", "accession_number"], RECORDS, "like an id"),
    ],
)
def test_clerical_columns_go_only_if_name_and_values_agree(frame, tmp_path, names, values, words):
    def read_with(name, values):
        frame.assign(**{name: values}).to_csv(tmp_path / "a.csv", index=False)
        return read(tmp_path / "a.csv")

    for name in names:
        assert read_with(name, values)[0].feature_names == ["u"]
        assert read_with(name, values + 0.25)[0].feature_names == ["u", name]
    data, said = read_with("other", values)
    assert data.feature_names == ["u", "other"] and words in said


def test_a_position_is_no_row_number(frame, tmp_path):
    frame.assign(X=ROWS, Y=ROWS[::-1]).to_csv(tmp_path / "a.csv", index=False)
    assert read(tmp_path / "a.csv")[0].feature_names == ["u", "X", "Y"]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("bag,split,x\na,train,1\na,test,2\n", "line 3.*one split"),
        ("bag,split,x\na,train,1\nb,tset,2\n", "line 3.*'tset' is not a split"),
        ("bag,x\n1,0.5\nNA,1.5\n", "line 3.*the bag is missing"),
        ("case_id,slide_id,x\na,b,1\n", "`group_column` to 'case_id'"),
        ("1 1:0.5 2:1\n", "names no bag"),
        ("bag,x\na,1,5\na,2,5\n", "line 1: this header has 2 cells"),
    ],
)
def test_their_kin_that_are_refused(save, text, words):
    with pytest.raises(DataFileError, match=words):
        read_bags(save(text))


def test_a_patient_in_two_splits_is_named(save):
    path = save("bag,who,set,x\na,p,train,0.5\nb,p,test,1.5\nc,q,test,2.5\n")
    assert "the bags of 'p' are in more than one split" in read(path, group_column="who")[1]


def test_a_header_may_begin_with_a_percent_sign(save):
    assert read_bags(save("% area,bag\n0.5,a\n")).feature_names == ["% area"]


@pytest.mark.parametrize(
    ("rows", "weights"),
    [
        ("a\t'1\t2\\n3\t4'\t1\nb\t'5\t6'\t0\n", None),
        ("'a',\"1, 2\\n3, 4\",1,{2.5}\nb,'5,6',0\n", [2.5, 1]),
    ],
)
def test_weka_s_tabs_and_weights(save, rows, weights):
    data = read_bags(save(ARFF + rows))
    assert [bag.tolist() for bag in data] == [[[1, 2], [3, 4]], [[5, 6]]]
    assert data.labels.tolist() == [1, 0]
    np.testing.assert_equal(data.weights, weights)


@pytest.mark.parametrize("zero_based", [False, True])
def test_svmlight(tmp_path, zero_based):
    features, path = np.array([[1.5, 0], [0, 2], [3, 4]]), str(tmp_path / "a.svm")
    dump_svmlight_file(features, [1, 1, -1], path, query_id=[7, 7, 9], zero_based=zero_based)
    data = read_bags(path)
    assert (data.ids, data.labels.tolist()) == (["7", "9"], [1, 0])
    np.testing.assert_array_equal(np.concatenate(data.bags), features)


@pytest.mark.parametrize("kind", ["float16", "float32", "int8", "uint64", "bool"])
def test_parquet_lists_of_any_number_type(tmp_path, kind):
    lists = pa.FixedSizeListArray.from_arrays(pa.array(np.array([1, 0, 0, 1], kind)), 2)
    pyarrow.parquet.write_table(pa.table({"bag": ["a", "a"], "e": lists}), tmp_path / "a")
    assert read_bags(tmp_path / "a")[0].tolist() == [[1, 0], [0, 1]]


def test_matlab_cells_with_their_labels_apart(tmp_path):
    cells = np.empty((1, 2), object)
    cells[0] = np.ones((2, 3)), np.zeros((1, 3))
    scipy.io.savemat(tmp_path / "a.mat", {"set": {"bags": cells, "labels": [1, -1]}})
    data = read_bags(tmp_path / "a.mat")
    assert [bag.shape for bag in data] == [(2, 3), (1, 3)] and data.labels.tolist() == [1, 0]


@pytest.mark.parametrize(
    "text",
    [
        "Unnamed: 0,bag,u\n3,p,0.5\n3.1,p,1.5\n7,q,2.5\n",
        "X,bag,u\n3,p,0.5\n3.1,p,1.5\n7,q,2.5\n",
        "bag,,u\np,0,0.5\np,1,1.5\nq,0,2.5\n",
    ],
)
def test_names_of_rows_that_do_not_simply_count(save, text):
    data, said = read(save(text))
    assert data.feature_names == ["u"] and "left out" in said


def test_a_tensor_column_gives_features():
    data = read(FILES / "tensor.parquet")[0]
    stored = pyarrow.parquet.read_table(FILES / "tensor.parquet")
    [column] = (one for one in stored.columns if isinstance(one.type, pa.FixedShapeTensorType))
    assert data[0].shape[1] == 3
    np.testing.assert_array_equal(np.vstack(list(data)), column.combine_chunks().to_numpy_ndarray())
