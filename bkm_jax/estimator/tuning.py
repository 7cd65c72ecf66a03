"""Chooses the settings that the user left open, from the training bags alone.

The search changes one setting at a time, and keeps a change only if held-out bags clearly
favour it. It ends before the chains start, and they all share its result, so their draws are
exact for the chosen settings.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from bkm_jax.estimator.design import Choice, Design
from bkm_jax.estimator.pooling import METHODS, Pooling
from bkm_jax.estimator.trials import Outcome, Trials, assign_folds, beats, can_calibrate, score
from bkm_jax.model.supervision import Constraints, GroupStatistics, Supervision

# Least shares of a positive bag, besides a single instance.
_SHARES = (0.0, 0.15, 0.5, 1.0)
# Kernel widths, as multiples of the median squared distance.
_WIDTHS = (0.125, 0.25, 0.5, 1.0, 3.0)
_FIRST_WIDTH = 0.5
_MAX_TRIALS = 10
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

    def methods(self, supervision: Supervision) -> tuple[str, ...]:
        """Return the pooling methods to try, with the one that suits `supervision` first."""
        if not self.is_open("pooling"):
            return (self.pooling,)
        few = isinstance(supervision, Constraints) and supervision.required_positives(100) <= 1
        return METHODS[:3] if few else METHODS[2::-1]


class _Point(NamedTuple):
    share: float
    standardize: bool
    width: float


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
    num_sweeps = int(np.clip(budget // (4 * _MAX_TRIALS), 20, 40))
    trials = Trials(design, num_parallel, num_sweeps, seed, on_sweeps)
    is_large = len(training.bags.features) > _SEARCH_INSTANCES
    searched = replace(trials, design=_sample_bags(design, seed)) if is_large else trials
    search = _Search(searched, request, design, max(budget // (trials.num_folds * num_sweeps), 1))
    if _can_hold_out(searched.design):
        search.run()
    choice = search.choice(search.best)
    too_dear = is_large and num_warmup * num_chains < 200
    if not calibrate or too_dear or not _can_hold_out(design):
        return choice, None
    if search.best in search.outcomes and not is_large:
        return choice, search.outcomes[search.best].pooling
    methods = request.methods(choice.supervision)
    return choice, score(training, trials.held_out(choice), methods).pooling


def _can_hold_out(design: Design) -> bool:
    training = design.training
    if training.has_proportions:
        return len(set(training.groups[np.isfinite(training.proportions)])) >= 4
    return can_calibrate(training, at_least=3)


def _sample_bags(design: Design, seed: int) -> Design:
    training = design.training
    parts = -(-len(training.bags.features) // _SEARCH_INSTANCES)
    # Too few bags would make every comparison a coin toss.
    parts = max(min(parts, len(training.bags) // 48), 1)
    singly = replace(training, groups=np.arange(len(training.bags)))
    chosen = assign_folds(singly, parts, np.random.default_rng(seed)) == 0
    return design if parts == 1 else replace(design, training=training.select(chosen))


class _Search:
    def __init__(self, trials: Trials, request: Request, design: Design, max_trials: int) -> None:
        self.trials, self.request, self.design = trials, request, design
        self.max_trials = min(max_trials, _MAX_TRIALS)
        standardize = True if request.is_open("standardize") else request.standardize
        self.best = _Point(0.0, standardize, _FIRST_WIDTH)
        self.outcomes: dict[_Point, Outcome] = {}

    def choice(self, point: _Point) -> Choice:
        supervision, width = self.request.supervision, self.request.kernel_width
        if self.design.free_share:
            supervision = Constraints(min_positive_fraction=point.share or None)
        elif self.request.is_open("supervision"):
            by_share = self.design.training.has_proportions
            supervision = GroupStatistics() if by_share else Constraints()
        if self.request.is_open("kernel_width"):
            is_own = callable(self.design.kernel.function)
            width = 1.0 if is_own else point.width * self.design.typical_width(point.standardize)
        return Choice(supervision, point.standardize, width)

    def run(self) -> None:
        if self.request.is_open("standardize"):
            self._try("standardize", [False])
        if self.design.free_share:
            self._try("share", _SHARES)
        if self.request.is_open("kernel_width"):
            self._try("width", _WIDTHS)

    def _try(self, name: str, values: Any) -> None:
        points = [self.best, *(self.best._replace(**{name: value}) for value in values)]
        for point in points:
            if point not in self.outcomes and len(self.outcomes) < self.max_trials:
                choice = self.choice(point)
                methods = self.request.methods(choice.supervision)
                probabilities = self.trials.held_out(choice)
                self.outcomes[point] = score(self.trials.design.training, probabilities, methods)
        tried = [point for point in points if point in self.outcomes]
        challenger = min(tried, key=lambda point: self.outcomes[point].losses.sum())
        if beats(self.outcomes[challenger].losses, self.outcomes[self.best].losses):
            self.best = challenger
