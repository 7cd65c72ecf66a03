"""Fits many candidates at little cost, by sharing their distances and bases.

It serves one or more *targets*: the same bags under different labels, as for several classes.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
from itertools import product
from typing import Any, TypeVar

import numpy as np
from joblib import Parallel, cpu_count, delayed

from bkm_jax.data.training import Training, select_all
from bkm_jax.model.supervision import UNKNOWN
from bkm_jax.search import grid
from bkm_jax.search.basis import Basis
from bkm_jax.search.candidates import Candidate, Finished, Fitter
from bkm_jax.search.request import Request
from bkm_jax.search.space import Space

# Chains move their centres to where they are needed. A mode cannot, and so takes more: so many
# in screening (half that on large data), and so many if it is kept beside the leading one.
_SCREENED, _KEPT = 128, 256
# And so many where several classes share them, unless the data is large.
_SHARED = 384
# Screening takes about so many instances, but at least so many bags of each class.
_SAMPLE, _MIN_BAGS = 2**15, 16
# On more instances than this, the less promising part of the grid is tried only in part.
WHOLE_GRID = 5000
# Above so many instances, candidates are fitted one at a time to save memory.
_MOST_IN_PARALLEL = 2**17

Columns = Callable[[float], np.ndarray]
_Value = TypeVar("_Value")


def bytes_an_instance(num_features: int) -> int:
    """Return about how much memory the search takes for each instance that it is given."""
    return 20 * num_features + 28 * _KEPT


class Bench:
    """Screens candidates on a sample of the bags, and finishes them on all.

    Attributes
    ----------
    targets, samples
        For each target, its bags that are not empty, and those that screening takes.
    """

    def __init__(
        self,
        request: Request,
        targets: Sequence[Training],
        seed: int,
        report: Callable[[int], object],
        fitter: type[Fitter] = Fitter,
    ) -> None:
        self.request, self.seed, self._report, self._fitter = request, seed, report, fitter
        self.targets = select_all(targets, targets[0].bags.sizes > 0)
        common = _by_rarest_class(self.targets)
        # Very large bags leave room for fewer of them.
        min_bags = np.clip(4 * _SAMPLE // common.bags.sizes.mean(), 8, _MIN_BAGS)
        sample = common.sample(_SAMPLE, max(int(min_bags) // len(targets), 6), seed)
        is_sampled = np.isin(common.first, sample.first)
        self.samples = select_all(self.targets, is_sampled)
        self._rows = slice(None) if is_sampled.all() else np.repeat(is_sampled, common.bags.sizes)
        total, prior = common.num_instances, request.prior
        self._lead_count = self._screened = self._kept = request.expected_active(total)
        # A prior that the user has scaled holds only for its own number of centres.
        if request.is_open("kernel_width") and not (
            prior.a or prior.b or prior.epsilon or prior.nu
        ):
            self._screened = min(_SCREENED // (1 + (len(sample.known) > WHOLE_GRID)), 0.9 * total)
            kept = _SHARED if len(targets) > 1 and is_sampled.all() else _KEPT
            self._kept = min(max(request.num_active or kept, _SCREENED), 0.9 * total)
        count = _whole(max(self._kept, self._lead_count))
        kinds = grid.standardizations(request, common)
        jobs = [partial(Space, request, common, one, count, seed) for one in kinds]
        self._spaces = dict(zip(kinds, _in_threads(jobs, common), strict=True))
        self.places = list(product(kinds, grid.widths(request)))
        """The standardisations and widths to try first."""

    def screen(self, candidates: Sequence[Candidate], *samples: Training) -> list[list[Any]]:
        """Return the trials for each of some `samples`, less any whose kernel overflows."""
        fitters = [self._fitter(self.request, one, self._whole_of(one)) for one in samples]
        trials: list[list[Any]] = [[] for _ in samples]

        def at_width(space: Space, columns: Columns, alike: list[Candidate]) -> list[list[Any]]:
            try:
                basis = Basis(columns(alike[0].width), samples[0].num_instances)
            except FloatingPointError:
                return []
            design = cache(basis.design)
            return [[*one.screen(space, self._screened, basis, design, alike)] for one in fitters]

        for space, columns, own in self._by_space(candidates, self._rows, self._screened):
            widths = distinct(one.width for one in own)
            jobs = [
                partial(at_width, space, columns, [c for c in own if c.width == w]) for w in widths
            ]
            for found in _in_threads(jobs, samples[0]):
                for earlier, more in zip(trials, found, strict=False):
                    earlier += more
                    self._report(len(more))
        return trials

    def finish(self, kept: Sequence[Sequence[Candidate]], num_draws: int) -> list[list[Finished]]:
        """Fit each target's kept candidates. Its first has the centres that chains would."""
        fitters = [self._fitter(self.request, one, one) for one in self.targets]
        results: dict[tuple[int, Candidate], Finished] = {}

        def finish(
            space: Space, count: float, columns: Callable[[], Any], one: Candidate, is_lead: bool
        ) -> None:
            try:
                basis = Basis(columns(), self.targets[0].num_instances)
            except FloatingPointError:
                raise overflow() from None
            shared = space, count, basis, cache(basis.design), one, num_draws, self.seed
            for target, (lead, *others) in enumerate(kept):
                if one in ([lead] if is_lead else others):
                    results[target, one] = fitters[target].finish(*shared)

        # Its columns are rounded as they would be if its width were given, so that the same
        # settings start the same chains.
        for lead in distinct(own[0] for own in kept):
            space = self._spaces[lead.standardize]
            columns = self._columns(space, space.points_at(lead.width), self._lead_count)
            finish(space, self._lead_count, partial(columns, 1.0), lead, True)
        others = distinct(one for own in kept for one in own[1:])
        for space, columns, own in self._by_space(others, slice(None), self._kept):
            jobs = [
                partial(finish, space, self._kept, partial(columns, c.width), c, False) for c in own
            ]
            for _ in _in_threads(jobs, self.targets[0]):
                self._report(1)
        return [[results[target, one] for one in own] for target, own in enumerate(kept)]

    def _whole_of(self, sample: Training) -> Training:
        pairs = zip(self.samples, self.targets, strict=True)
        return next((whole for own, whole in pairs if own is sample), sample)

    def _columns(self, space: Space, points: Any, count: float, rows: Any = slice(None)) -> Columns:
        return self.request.kernel.at_widths(points[space.centres[: _whole(count)]], points[rows])

    def _by_space(
        self, candidates: Sequence[Candidate], rows: Any, count: float
    ) -> Iterator[tuple[Space, Columns, list[Candidate]]]:
        """Yield each space that is used, its columns on `count` centres, and its candidates."""
        for standardize in distinct(one.standardize for one in candidates):
            space = self._spaces[standardize]
            own = [one for one in candidates if one.standardize == standardize]
            yield space, self._columns(space, space.points, count, rows), own


def distinct(values: Iterable[_Value]) -> list[_Value]:
    """Return the values without repeats, in order."""
    return list(dict.fromkeys(values))


def overflow() -> ValueError:
    """Return the error for a kernel that is not finite."""
    return ValueError(
        "The kernel gives NaN or inf on these features. Set standardize=True, or use a larger "
        "kernel_width or a bounded kernel."
    )


def _by_rarest_class(targets: Sequence[Training]) -> Training:
    """Label each bag with its rarest class, so that samples and centres cover every one."""
    if len(targets) == 1:
        return targets[0]
    present = np.array([one.label == 1 for one in targets])
    rarity = np.where(present, 1 / present.sum(axis=1, keepdims=True), 0)
    label = np.where(present.any(axis=0), 1.0 + rarity.argmax(axis=0), 0)
    return replace(targets[0], label=label, known=np.full_like(targets[0].known, UNKNOWN))


def _whole(count: float) -> int:
    return max(round(count), 1)


def _in_threads(jobs: Sequence[Callable[[], Any]], training: Training) -> Iterable[Any]:
    threads = 1 if len(training.known) > _MOST_IN_PARALLEL else min(cpu_count(), len(jobs), 4)
    run = Parallel(threads, backend="threading", return_as="generator")
    return run(delayed(np.errstate(over="ignore", invalid="ignore")(job))() for job in jobs)
