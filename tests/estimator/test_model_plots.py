import matplotlib.pyplot as plt
import numpy as np
import pytest
from scipy.special import expit
from sklearn.exceptions import NotFittedError

from bkm_jax.plots import plot_decision_surface, plot_trace

BAGS = [[[0, 0], [1, 5]], [], [[4, 2]]]


class KnownModel:
    """Has a boundary at x = 3, so that the pictures can be checked against it."""

    def __init__(self):
        self.posterior_ = {"delta2": np.arange(1, 7).reshape(2, 3), "centres": np.zeros((2, 3, 4))}

    def predict_instance_proba(self, bags, return_std, context):
        return [expit(bag[:, 0] - 3) for bag in bags], [np.full(len(bag), 0.1) for bag in bags]


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


def test_a_trace_has_a_line_for_each_chain():
    _, ax = plt.subplots()
    assert plot_trace(KnownModel(), "delta2", ax=ax) is ax
    assert [line.get_ydata().tolist() for line in ax.lines] == [[1, 2, 3], [4, 5, 6]]
    with pytest.raises(ValueError, match=r"one of \['delta2'\]"):
        plot_trace(KnownModel(), "centres")
    with pytest.raises(NotFittedError):
        plot_trace(object())


@pytest.mark.parametrize("uncertainty", [False, True])
def test_the_boundary_and_its_band_lie_where_the_model_puts_them(uncertainty):
    ax = plot_decision_surface(KnownModel(), BAGS, ["$^$", "b", "_c"], uncertainty=uncertainty)
    ax.figure.canvas.draw()
    for lines, x in zip(ax.collections[1:4], 3 + np.log([1, 1.5, 1 / 1.5]), strict=True):
        np.testing.assert_allclose(lines.get_paths()[0].vertices[:, 0], x, atol=0.01)
    assert [text.get_text().strip() for text in ax.get_legend().get_texts()] == ["$^$", "_c"]


def test_a_surface_needs_two_features_and_a_label_a_bag():
    with pytest.raises(ValueError, match="project them"):
        plot_decision_surface(KnownModel(), [np.eye(3)])
    with pytest.raises(ValueError, match="one label"):
        plot_decision_surface(KnownModel(), BAGS, [0, 1])
