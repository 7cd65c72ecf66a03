"""Features and labels in every accepted form, and the errors for the rest."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse

from bkm_jax import Constraints, GroupStatistics, Prior
from bkm_jax.data.alignment import per_bag
from bkm_jax.data.bags import as_bags, from_table
from bkm_jax.data.classes import encode_classes
from bkm_jax.data.gathering import gather
from bkm_jax.data.inputs import read_inputs

BAGS = [np.array([[1.0, 2], [3, 0]]), np.array([[5.0, 6]]), np.array([[0.0, 8], [9, 1], [2, 2]])]
Y = [1, 0, 1]


@pytest.mark.parametrize(
    "form",
    [
        np.ndarray.tolist,
        sparse.csr_matrix,
        sparse.coo_array,
        lambda bag: bag.astype(np.uint8),
        lambda bag: pd.DataFrame(bag, columns=["u", "v"]).convert_dtypes(),
    ],
)
@pytest.mark.parametrize("container", [list, tuple, pd.Series, iter])
def test_forms_of_features(form, container):
    bags = as_bags(container([form(bag) for bag in BAGS]))
    np.testing.assert_array_equal(sparse.coo_array(bags.features).toarray(), np.concatenate(BAGS))
    assert bags.sizes.tolist() == [2, 1, 3]


def test_columns_are_matched_by_name():
    frame = pd.DataFrame({"note": ["x"], "v": [2], "u": [1]})
    assert as_bags([frame], ["u", "v"], 2).features.tolist() == [[1, 2]]
    with pytest.raises(ValueError, match=r"\['w'\] are missing from bag 0"):
        as_bags([frame], ["u", "w"], 2)


@pytest.mark.filterwarnings("ignore:y is matched")
@given(st.lists(st.sampled_from(["b", "a", "007", "c"]), min_size=1, max_size=20))
def test_a_table_is_grouped_in_order_of_first_appearance(ids):
    table = pd.DataFrame({"id": ids, "row": range(len(ids))})
    bags = as_bags(gathered := from_table(table, "id"))
    expected = [[row for row, own in enumerate(ids) if own == id] for id in dict.fromkeys(ids)]
    assert [bag[:, 0].tolist() for bag in bags.split(bags.features)] == expected
    first_rows = [rows[0] for rows in expected]
    by_id = table.groupby("id")["row"]
    for values in by_id.min(), by_id.min().to_dict(), by_id.transform("min"), first_rows:
        assert per_bag(gathered, values, "y").tolist() == first_rows


def test_instance_labels_follow_the_rows_of_a_table():
    inputs = read_inputs(np.eye(4), None, False, [7, 3, 7, 3], [np.nan, 0, 1, 0])
    training = gather(bags := inputs.bags, None, None, **inputs.labels)
    assert [known.tolist() for known in bags.split(training.known)] == [[-1, 1], [0, 0]]
    assert training.label.tolist() == [1, 0]


@pytest.mark.parametrize(
    "pair",
    [(1, 0), (1, -1), (1.0, 0.0), (True, False), ("Yes", "no"), ("active", "inactive"),
     ("car", "no car"), ("musk", "non-musk"), ("positive", "negative"), ("1", "-1")],
)  # fmt: skip
def test_plain_labels_need_no_pos_label(pair):
    assert encode_classes(list(pair)).is_positive.tolist() == [True, False]


@pytest.mark.parametrize(
    "pair", [("cat", "dog"), (1, 2), ("benign", "malignant"), ("ble", "noble")]
)
def test_unclear_labels_ask_for_pos_label(pair):
    with pytest.raises(ValueError, match="Set pos_label="):
        encode_classes(list(pair))
    assert encode_classes(list(pair), pair[0]).is_positive.tolist() == [True, False]


def replaced(index, bag):
    return [bag if at == index else old for at, old in enumerate(BAGS)]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (
            {"bags": replaced(2, [[1, 2], [3, np.inf]])},
            "bag 2, instance 1 has inf.*NaN for missing",
        ),
        ({"bags": replaced(1, [[np.inf, -np.inf]])}, "bag 1, instance 0 has inf"),
        ({"bags": replaced(1, [[None, -np.inf]])}, "bag 1, instance 0 has -inf"),
        ({"bags": replaced(1, [[1, 2, 3]])}, "3 features in bag 1 but bag 0 has 2"),
        ({"bags": replaced(1, [1, 2])}, r"bag 1 but got shape \(2,\).*reshape"),
        ({"bags": replaced(1, [[1, "x"]])}, "Cannot read bag 1"),
        ({"bags": replaced(1, [[1, 2], [3]])}, "Cannot read bag 1"),
        ({"bags": replaced(2, [])}, "no instances in bag 2.*Drop"),
        ({"bags": np.ones((3, 2))}, "bag_ids"),
        ({"bags": []}, "no bags"),
        ({"bags": np.ones((3, 2)), "bag_ids": list("aab"), "y": [0, 1, 1]}, "rows of bag 'a'"),
        ({"y": [1, 1, 1]}, "same class.*proportions"),
        ({"y": [0, 1.5, 2]}, "BayesianKernelRegressor"),
        ({"y": [[0, 1], [2, 0], [1, 1]]}, "bag 1 has 2.*MultiLabelBinarizer"),
        ({"y": [0, 1, 2], "proportions": [0, 1, 1]}, "proportions are for two classes"),
        ({"sample_weight": [1, -1, 1]}, "-1 for bag 1"),
        ({"sample_weight": [0, 0, 0]}, "zero for every bag"),
        ({"instance_labels": pd.DataFrame({"bag": [1], "position": 1, "label": 0})}, "not among"),
        ({"y": [0, 1]}, "each of the 3 bags"),
        ({"y": [0, 1, np.nan]}, "bag 2 is missing"),
        ({"y": None}, "needs labels"),
        ({"y": None, "proportions": [0, 0, 0]}, "same class"),
        ({"y": None, "proportions": [0, 30, 0]}, "30 for bag 1"),
        ({"y": None, "proportions": [0.5, np.nan, 0]}, "bag 1 is missing"),
        ({"proportions": [0.5, 0.5, 0.5]}, "bag 1 is 0.5, against its label"),
        ({"proportions": [0.5, 0, 0.5]}, "need supervision=GroupStatistics"),
        ({"min_positive": [1, 0, 4]}, "bag 2 for 4 positive.*Lower min_positive"),
        ({"min_negative": [2, 0, 0]}, "bag 0 for 1 positive and 2 negative"),
        ({"instance_labels": [None, [1], None]}, "bag 1 must be negative"),
        ({"instance_labels": [[0, 0], None, None]}, "bag 0.*2 known negative"),
        ({"instance_labels": [[1, -1], None, None]}, "-1 for bag 0.*NaN"),
        ({"instance_labels": [[1], None, None]}, "1 values for the 2 instances of bag 0"),
    ],
)
def test_bad_data_is_named(quick, arguments, message):
    with pytest.raises(ValueError, match=message):
        quick().fit(**{"bags": BAGS, "y": Y} | arguments)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"supervision": Constraints(3)}, "bag 0 for 3 positive"),
        ({"supervision": GroupStatistics}, "supervision must be"),
        ({"kernel_width": -1}, "kernel_width"),
        ({"kernel_width": [1, 2, 3]}, "each of the 2 features"),
        ({"kernel_width": 1e-40}, "overflow|NaN"),
        ({"kernel": lambda x, y: (x - y).sum() / 0}, "kernel gives NaN"),
        ({"num_chains": 0}, "num_chains"),
        ({"num_samples": 1.5}, "num_samples"),
        ({"pooling": "median"}, "pooling must be one of"),
        ({"pos_label": "car"}, "pos_label='car' is not among"),
        ({"prior": Prior(a=1, b=3)}, "already set the number"),
        ({"class_weight": "even"}, "class_weight"),
        ({"class_weight": {"car": 2}}, "the classes are"),
        ({"random_state": "a"}, "random_state"),
    ],
)
def test_bad_settings_are_named(quick, settings, message):
    with pytest.raises(ValueError, match=message):
        quick(**settings).fit(BAGS, Y)
