"""Chooses the settings that the user left open, from the training bags alone.

The search mostly changes one setting at a time, and keeps a change only if held-out bags clearly
favour it. It ends before the chains start, and they all share its result, so their draws are
exact for the chosen settings.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from bkm_jax.estimator.design import Choice, Design
from bkm_jax.estimator.pooling import METHODS, Pooling
from bkm_jax.estimator.targets import Training
from bkm_jax.estimator.trials import Outcome, Trials, beats, can_calibrate, sample_bags, score
from bkm_jax.estimator.widths import learn_widths
from bkm_jax.model.supervision import Constraints, GroupStatistics, Supervision

# Least shares of a positive bag; 0 stands for a single instance.
_SHARES = (0.0, 0.15, 0.5, 1.0)
# The first width tried, in units of the mean squared distance, and the ratio between tries.
_FIRST_WIDTH, _WIDTH_STEP = 0.5, 3.0
# The ratio between tries of the ridge ε.
_SMOOTHING_STEP = 20.0
_MAX_TRIALS, _TRIAL_SWEEPS = 12, 24
# Below this mean log loss nearly every held-out bag is right. Bags then cannot tell good instance
# labels from bad, and would as soon call every instance of a positive bag positive.
_ENOUGH = 0.15
# Larger data is searched on a sample of its bags.
_SEARCH_INSTANCES = 16384


class Request(NamedTuple):
    """The user's values of the settings that can be chosen; "auto" where they are open."""

    supervision: Any
    standardize: Any
    kernel_width: Any
    pooling: str

    def is_open(self, name: str) -> bool:
        value = getattr(self, name)
        return isinstance(value, str) and value in ("auto", "per_feature")

    def check_width(self, num_features: int) -> None:
        if (shape := np.shape(self.kernel_width)) not in ((), (num_features,)):
            raise ValueError(
                f"kernel_width must be one number, or one for each of the {num_features} "
                f"features; got shape {shape}."
            )

    def first_supervision(self, training: Training) -> Supervision:
        """Return the user's supervision, or else the one that assumes least."""
        if not self.is_open("supervision"):
            return self.supervision
        return GroupStatistics() if training.has_proportions else Constraints()

    def methods(self, supervision: Supervision) -> tuple[str, ...]:
        """Return the pooling methods to try, with the one that suits `supervision` first."""
        if not self.is_open("pooling"):
            return (self.pooling,)
        few = isinstance(supervision, Constraints) and supervision.required_positives(100) <= 1
        first = "max" if few else "mean"
        return first, *(method for method in METHODS if method != first)


class _Point(NamedTuple):
    share: float
    standardize: bool
    width: int
    """Steps up from the first width."""
    smoothing: int = 0
    """Steps up from the default ridge."""


def tune(
    design: Design,
    request: Request,
    num_warmup: int,
    num_chains: int,
    num_parallel: int,
    seed: int,
    on_sweeps: Callable[[int], object],
    calibrate: bool,
) -> tuple[Choice, Pooling | None]:
    """Return the chosen settings, and their pooling if held-out bags could calibrate it."""
    training = design.training
    budget = 10 * num_warmup * num_chains
    trials = Trials(design, num_parallel, _TRIAL_SWEEPS, seed, on_sweeps)
    is_large = len(training.bags.features) > _SEARCH_INSTANCES
    searched = replace(trials, design=_sample_bags(design, seed)) if is_large else trials
    search = _Search(searched, request, budget // (trials.num_folds * _TRIAL_SWEEPS))
    if search.max_trials > 1 and _can_hold_out(searched.design):
        search.run()
    choice, outcome = search.choice(search.best), search.outcomes.get(search.best)
    if search.has_width and request.kernel_width == "per_feature":
        widths = learn_widths(searched.design, choice, num_parallel, seed, on_sweeps)
        choice, outcome = choice._replace(kernel_width=widths), None
    too_dear = is_large and num_warmup * num_chains < 200
    if not calibrate or too_dear or not _can_hold_out(design):
        return choice, None
    if outcome is None or is_large:
        outcome = score(training, trials.held_out(choice), request.methods(choice.supervision))
    return choice, outcome.pooling


def _can_hold_out(design: Design) -> bool:
    training = design.training
    if training.has_proportions:
        return len(set(training.groups[np.isfinite(training.proportions)])) >= 4
    return can_calibrate(training, at_least=3)


def _sample_bags(design: Design, seed: int) -> Design:
    return replace(design, training=sample_bags(design.training, _SEARCH_INSTANCES, 48, seed))


class _Search:
    def __init__(self, trials: Trials, request: Request, max_trials: int) -> None:
        self.trials, self.request, self.design = trials, request, trials.design
        self.max_trials = min(max_trials, _MAX_TRIALS)
        standardize = True if request.is_open("standardize") else request.standardize
        self.best = _Point(0.0, standardize, 0)
        self.outcomes: dict[_Point, Outcome] = {}
        self.typical_widths = cache(self.design.typical_widths)
        # A user's own kernel function has its own idea of distance.
        self.has_width = request.is_open("kernel_width") and not callable(
            self.design.kernel.function
        )

    def choice(self, point: _Point) -> Choice:
        supervision = self.request.first_supervision(self.design.training)
        if point.share:
            supervision = Constraints(min_positive_fraction=point.share)
        width = 1.0 if self.request.is_open("kernel_width") else self.request.kernel_width
        if self.has_width:
            unit = self.typical_widths(point.standardize)[0]
            width = unit * _FIRST_WIDTH * _WIDTH_STEP**point.width
        return Choice(supervision, point.standardize, width, _SMOOTHING_STEP**point.smoothing)

    def run(self) -> None:
        # The ridge does the width's job of smoothing f, so it is searched only along with it.
        has_ridge = self.has_width and self.design.prior.epsilon is None
        if self.design.free_share:
            self._try(self._vary("share", _SHARES))
        if self.request.is_open("standardize"):
            # Rare positives that stand out by size, as in sparse counts, show only when raw
            # features meet a smooth f. No single change leads there.
            outliers = [_Point(0.0, False, 1, 1)] if has_ridge else []
            self._try(self._vary("standardize", [False]) + outliers)
        if self.has_width:
            self._try(self._neighbours("width") + self._neighbours("smoothing") * has_ridge)
            # Fine structure is invisible until the kernel is nearly narrow enough. A few far
            # outliers inflate the mean distance, so try the median's scale too.
            mean, median = self.typical_widths(self.best.standardize)
            to_median = round(np.log(median / mean) / np.log(_WIDTH_STEP))
            if self.best.width <= 0:
                self._try(self._vary("width", [min(to_median, -2)]))
            while self._try(self._neighbours("width")):
                pass
        if self.design.free_share:
            # The share was judged under settings that may since have changed.
            nearest = sorted(_SHARES, key=lambda share: abs(share - self.best.share))
            self._try(self._vary("share", nearest))

    def _is_enough(self, outcome: Outcome) -> bool:
        return not self.design.training.has_proportions and outcome.losses.mean() < _ENOUGH

    def _vary(self, name: str, values: Sequence[Any]) -> list[_Point]:
        return [self.best._replace(**{name: value}) for value in values]

    def _neighbours(self, name: str) -> list[_Point]:
        return self._vary(name, [getattr(self.best, name) + step for step in (1, -1)])

    def _try(self, others: list[_Point]) -> bool:
        """Try other points, as far as the budget goes. Return whether one beat the best."""
        points = [self.best, *others]
        for point in points:
            if point not in self.outcomes and len(self.outcomes) < self.max_trials:
                choice = self.choice(point)
                methods = self.request.methods(choice.supervision)
                probabilities = self.trials.held_out(choice)
                self.outcomes[point] = score(self.design.training, probabilities, methods)
            if point in self.outcomes and self._is_enough(self.outcomes[point]):
                break
        tried = [point for point in points if point in self.outcomes]
        challenger = min(tried, key=lambda point: self.outcomes[point].losses.sum())
        if wins := beats(self.outcomes[challenger].losses, self.outcomes[self.best].losses):
            self.best = challenger
        return wins
