import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from bkm_jax import Constraints, GroupStatistics, Prior
from bkm_jax.model.supervision import combine


@given(st.integers(0, 100), st.integers(1, 50_000))
def test_a_share_rounds_up_exactly(percent, size):
    constraints = Constraints(min_positive=0, min_positive_fraction=percent / 100)
    assert constraints.required_positives(size) == -(-percent * size // 100)


def test_group_statistics_keep_the_normaliser():
    share = np.arange(6) / 5
    expected = stats.beta(8 * share + 1, 8 * (1 - share) + 1).logpdf(0.3)
    np.testing.assert_allclose(GroupStatistics(0.3, 8).log_weights(5), expected)


def test_known_labels_count_towards_the_constraints():
    weights = Constraints(2, 2).log_weights(5)
    evidence = combine(np.array([1, 0, -1, -1, -1]), weights)
    assert np.isfinite(evidence.log_weights).tolist() == [False, True, True, False]
    assert combine(np.array([0, 0, 0, 0, -1]), weights) is None


@pytest.mark.parametrize(
    ("kind", "name", "value"),
    [
        (Constraints, "min_positive", 0.3),
        (Constraints, "min_negative", -1),
        (Constraints, "min_positive_fraction", 30),
        (GroupStatistics, "fraction", np.nan),
        (GroupStatistics, "confidence", -1),
        (Prior, "epsilon", 0),
        (Prior, "mu_alpha", None),
    ],
)
def test_a_bad_value_is_named(kind, name, value):
    with pytest.raises(ValueError, match=name):
        kind(**{name: value})
