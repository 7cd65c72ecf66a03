"""Missing values, categories, numbers to predict, several labels, weights and sparse text."""

import numpy as np
import pytest

from bkm_jax import read_bags
from bkm_jax.io import DataFileError, DataFileWarning

TABLE = """bag;atom;x;y2;pKi;w;sweet;sour
a;C;1,5;2;7,25;2;yes;0
b;Na;3;4;-1;0;no;1
a;;5;6;7,25;2;yes;0
"""


@pytest.mark.parametrize("gap", ["", "NA", "NaN", "?", "#N/A", "null", "."])
def test_a_missing_feature_is_nan_and_is_named(save, gap):
    with pytest.warns(DataFileWarning, match="1 in all.*line 3, column 'x'"):
        data = read_bags(save(f"bag,x,z\na,1.5,2\na,{gap},4\n"))
    np.testing.assert_array_equal(data[0], [[1.5, 2], [np.nan, 4]])


def test_numbers_weights_and_categories(save):
    roles = {"target_column": "pKi", "weight_column": "w", "categorical_columns": ["atom"]}
    data = read_bags(save(TABLE), ignore_columns=["sweet", "sour"], **roles)
    assert data.labels.tolist() == [7.25, -1] and data[1:].weights.tolist() == [0]
    assert data.feature_names == ["x", "y2", "atom"] and data[0]["x"].tolist() == [1.5, 5]
    assert data[0]["atom"].isna().tolist() == [False, True] and data[1]["atom"].tolist() == ["Na"]


def test_several_labels(save):
    data = read_bags(save(TABLE), label_columns=["sweet", "sour"], feature_columns=["x"])
    assert data.labels.to_dict("list") == {"sweet": [1, 0], "sour": [0, 1]}


@pytest.mark.parametrize(
    ("roles", "message"),
    [
        ({"target_column": "x"}, "line 4.*one target"),
        ({"target_column": "atom"}, "line 2.*not a finite number"),
        ({"label_columns": ["sweet", "w"]}, "column 'w'.*0 and 1"),
        ({"label_column": "sweet", "target_column": "pKi"}, "only one of"),
    ],
)
def test_columns_that_cannot_serve(save, roles, message):
    with pytest.raises(DataFileError, match=message):
        read_bags(save(TABLE), **roles)


def test_sparse_text_can_stay_sparse(save):
    path = save("0:0:1 2:3 50000:1\n1:1:-1 7:2\n2:0:1 1:4\n")
    for kept, dense in zip(read_bags(path, keep_sparse=True), read_bags(path), strict=True):
        assert kept.nnz < 4 and (kept.toarray() == dense).all()
