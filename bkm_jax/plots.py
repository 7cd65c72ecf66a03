"""Pictures of a fitted model. Each draws on `ax`, or on new axes, and returns them."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator
from numpy.typing import ArrayLike
from sklearn.exceptions import NotFittedError

from bkm_jax.estimator.base import BagModel
from bkm_jax.io import Bags
from bkm_jax.model.checks import check_choice
from bkm_jax.model.types import FilePath
from bkm_jax.patches import PatchMap

if TYPE_CHECKING:
    from bkm_jax.estimator.machine import BayesianKernelMachine
    from bkm_jax.vision.images import ImageSource

# Grid points along each axis of a decision surface. More give smoother contours, at quadratic cost.
_GRID_SIZE = 80
# How far the surface reaches past the data, as a share of their range, to keep points off the edge.
_MARGIN = 0.15
# Chains. With more, a legend would hide the traces.
_MAX_LEGEND_CHAINS = 8


def plot_trace(model: BagModel, name: str = "log_likelihood", *, ax: Axes | None = None) -> Axes:
    """Draw one quantity against the draw number, a line for each chain.

    Chains that have mixed overlap and show no trend.

    Parameters
    ----------
    model : BayesianKernelMachine
        A fitted model.
    name : str
        A key of `model.posterior_` with one number a draw, such as "intercept".
    ax : Axes, optional
    """
    if not hasattr(model, "posterior_"):
        raise NotFittedError("This model has no draws to plot yet. Call fit first.")
    names = [key for key, draws in model.posterior_.items() if np.ndim(draws) == 2]
    if name not in names:
        raise ValueError(f"name must be one of {names}, got {name!r}.")
    ax = _axes(ax)
    for chain, draws in enumerate(model.posterior_[name]):
        ax.plot(draws, linewidth=0.8, alpha=0.8, label=f"chain {chain}")
    ax.set(xlabel="draw", ylabel=name, yscale="log" if name == "delta2" else "linear")
    if 1 < len(model.posterior_[name]) <= _MAX_LEGEND_CHAINS:
        ax.legend(fontsize="small", ncols=2)
    return ax


def plot_decision_surface(
    model: "BayesianKernelMachine",
    bags: Sequence[ArrayLike] | np.ndarray,
    y: ArrayLike | None = None,
    *,
    uncertainty: bool = False,
    ax: Axes | None = None,
) -> Axes:
    """Draw the probability that an instance is positive, over a plane of two features.

    A solid line marks probability 0.5. Dashed lines lie one posterior standard deviation to
    either side, so the boundary is uncertain where they part.

    Parameters
    ----------
    model : BayesianKernelMachine
        Fitted on two features.
    bags : sequence of (n_j, 2) arrays
        Drawn as points; they also set the range.
    y : array of shape (bags,), optional
        Bag labels, which choose the points' markers.
    uncertainty : bool
        Shade by the posterior standard deviation in place of the probability.
    ax : Axes, optional
    """
    arrays = [np.asarray(bag, dtype=float) for bag in bags]
    nonempty = [array for array in arrays if array.size]
    if not nonempty or any(array.shape[1:] != (2,) for array in nonempty):
        raise ValueError(
            "A decision surface needs bags of shape (instances, 2). For more features, "
            "project them to two (with PCA, say) and fit a model to those."
        )
    if y is not None and np.shape(y) != (len(arrays),):
        raise ValueError(
            f"y must hold one label for each of {len(arrays)} bags: got {np.shape(y)}."
        )
    points = np.concatenate(nonempty)
    margin = _MARGIN * np.where(np.ptp(points, axis=0) > 0, np.ptp(points, axis=0), 1)
    ticks = np.linspace(points.min(axis=0) - margin, points.max(axis=0) + margin, _GRID_SIZE)
    grid = np.meshgrid(*ticks.T)
    means, stds = model.predict_instance_proba(
        [np.stack(grid, axis=-1).reshape(-1, 2)], return_std=True, context=False
    )
    mean, std = means[0].reshape(grid[0].shape), stds[0].reshape(grid[0].shape)

    ax = _axes(ax)
    if uncertainty:
        levels = MaxNLocator(10).tick_values(0, max(std.max(), 0.01))
        shading = ax.contourf(*grid, std, levels=levels, cmap="Oranges", alpha=0.8)
        ax.figure.colorbar(shading, ax=ax, label="posterior standard deviation")
    else:
        shading = ax.contourf(*grid, mean, levels=np.linspace(0, 1, 11), cmap="RdBu_r", alpha=0.8)
        ax.figure.colorbar(shading, ax=ax, label="P(instance is positive)")
    for surface, style in [(mean, "solid"), (mean - std, "dashed"), (mean + std, "dashed")]:
        if surface.min() < 0.5 < surface.max():
            ax.contour(*grid, surface, [0.5], colors="black", linestyles=style, linewidths=1)

    if y is None:
        ax.scatter(points[:, 0], points[:, 1], s=14, c="white", edgecolors="black", linewidths=0.5)
    else:
        _scatter_by_label(ax, points, np.repeat(y, [len(array) for array in arrays]))
    return ax


def plot_heatmap(
    model: BagModel,
    slide: FilePath | Bags,
    *,
    uncertainty: bool = False,
    smooth: bool = True,
    thumbnail: "ImageSource | None" = None,
    pixel_size: float | None = None,
    slide_size: tuple[float, float] | None = None,
    label: Any = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw the probability that each patch of a slide is positive.

    Parameters
    ----------
    model : BayesianKernelMachine
    slide : path, or Bags of one slide such as `bags[[0]]`
        It must have coordinates.
    uncertainty : bool
        Shade by the posterior standard deviation in place of the probability.
    smooth : bool
        Whether neighbouring patches inform one another, as far as the model learned they should.
    thumbnail : path, PIL image or array, optional
        A whole-slide file, or a picture of all of the slide, to draw over.
    pixel_size : float, optional
        In micrometres. It turns coordinates in that unit, as STAMP writes them, into pixels.
    slide_size : (width, height), optional
        In pixels. A plain picture needs it, unless the slide's files give it.
    label : optional
        The class to show, if the model has more than two.
    ax : Axes, optional
    """
    patches = PatchMap.of(model, slide, smooth, label, thumbnail, pixel_size, slide_size)
    return patches.draw(_axes(ax), uncertainty)


def plot_reliability(
    model: "BayesianKernelMachine",
    bags: Any,
    instance_labels: Sequence[ArrayLike] | None = None,
    *,
    label: Any = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw how often instances are positive, against the probabilities that they were given.

    A model whose probabilities can be believed follows the diagonal. Each point stands for a tenth
    of the scale, its area for the number of instances, and its bar for two standard errors.

    Parameters
    ----------
    model : BayesianKernelMachine
    bags
        Bags that the model has not learned from.
    instance_labels : sequence of arrays, optional
        One array a bag, of 1, 0 or NaN for unknown. By default `bags.instance_labels`.
    label : optional
        The class to which the instance labels refer, if the model has more than two.
    ax : Axes, optional
    """
    given = getattr(bags, "instance_labels", None) if instance_labels is None else instance_labels
    by_bag = model.predict_instance_proba(bags)
    if given is None or list(map(np.shape, given)) != [values.shape[:1] for values in by_bag]:
        raise ValueError(
            "Give instance_labels, with an array for each bag and a value an instance."
        )
    truth = np.concatenate(given).astype(float)
    probability = np.concatenate(by_bag)
    if probability.ndim == 2:
        classes = model.classes_.tolist()
        check_choice("label", label, classes)
        probability = probability[:, classes.index(label)]
    is_known = np.isin(truth, (0, 1))
    if not is_known.any():
        raise ValueError("No instance has the label 1 or 0. Fill some in.")
    table = pd.DataFrame({"probability": probability, "truth": truth})[is_known]
    tenths = table.groupby((10 * table["probability"]).clip(upper=9).astype(int))
    predicted, observed = tenths.mean().to_numpy().T
    counts = tenths.size().to_numpy()
    # The added variance keeps a bar from vanishing where all of a tenth's labels agree.
    errors = 2 * np.sqrt((observed * (1 - observed) + 1 / (counts + 2)) / counts)
    ax = _axes(ax)
    ax.plot([0, 1], [0, 1], color="grey", linestyle="dashed", linewidth=1)
    [line, *_] = ax.errorbar(predicted, observed, errors, linewidth=1, elinewidth=0.6)
    ax.scatter(predicted, observed, 8 + 300 * counts / counts.sum(), color=line.get_color())
    ax.set(xlim=(-0.03, 1.03), ylim=(-0.03, 1.03), aspect="equal")
    ax.set(xlabel="P(instance is positive)", ylabel="share that are positive")
    return ax


def _scatter_by_label(ax: Axes, points: np.ndarray, labels: np.ndarray) -> None:
    for index, label in enumerate(np.unique(labels)):
        marker = "o^sD"[index % 4]
        color = ("white", "gold")[index % 2]
        x, y = points[labels == label].T
        ax.scatter(
            x, y, s=16, c=color, marker=marker, edgecolors="black", lw=0.5, label=f" {label}"
        )
    # A label is the user's text: a leading space keeps "_x" in the legend, and "$" is no formula.
    for text in ax.legend(title="bag label", fontsize="small").get_texts():
        text.set_parse_math(False)


def _axes(ax: Axes | None) -> Axes:
    return plt.subplots(layout="constrained")[1] if ax is None else ax
