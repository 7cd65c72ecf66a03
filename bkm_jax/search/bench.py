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
from bkm_jax.search.blocks import Blocks, cut
from bkm_jax.search.candidates import Candidate, Finished, Fitter
from bkm_jax.search.request import Request
from bkm_jax.search.space import Space, Survey, is_held

# Chains move their centres to where they are needed. A mode cannot, and so takes more: so many
# in screening (half that on large data), and so many if it is kept beside the leading one.
_SCREENED, _KEPT = 128, 256
# And so many where several classes share them, unless the data is large.
_SHARED = 384
# Screening takes about so many instances, or a tenth if that is more, but at least so many bags of
# each class.
_SAMPLE, _MIN_BAGS = 2**15, 16
# On more instances than this, the less promising part of the grid is tried only in part.
WHOLE_GRID = 5000
_MOST_THREADS = 4

Columns = Callable[[float], Blocks]
_Value = TypeVar("_Value")


def needs(training: Training) -> tuple[int, int]:
    """Return about how many bytes the search takes, in memory and in temporary files."""
    size, width = len(training.known), training.bags.stored_width
    if is_held(training):
        return size * (20 * width + 28 * _KEPT), 0
    parts, threads = [training.bags.sizes[mask].sum() for mask in cut(training)], _count_threads()
    memory = 2**15 * 20 * width + threads * (max(parts) * 20 * _KEPT + size * 250)
    return int(memory), (len(parts) > 1) * size * 4 * _KEPT * (1 + threads)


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
        size = max(_SAMPLE, len(common.known) // 10)
        min_bags = np.clip(4 * size // common.bags.sizes.mean(), 8, _MIN_BAGS)
        sample = common.sample(size, max(int(min_bags) // len(targets), 6), seed)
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
        survey = Survey.of(common, count, seed)
        jobs = [partial(Space, request, survey, one, count, seed) for one in kinds]
        self._spaces = dict(zip(kinds, _in_threads(jobs), strict=True))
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

        for space, own in self._by_space(candidates):
            columns = self._columns(space.pairs(samples[0], self._rows, _whole(self._screened)))
            widths = distinct(one.width for one in own)
            jobs = [
                partial(at_width, space, columns, [c for c in own if c.width == w]) for w in widths
            ]
            for found in _in_threads(jobs):
                for earlier, more in zip(trials, found, strict=False):
                    earlier += more
                    self._report(len(more))
        return trials

    def finish(self, kept: Sequence[Sequence[Candidate]], num_draws: int) -> list[list[Finished]]:
        """Fit each target's kept candidates. Its first has the centres that chains would."""
        fitters = [self._fitter(self.request, one, one) for one in self.targets]
        results: dict[tuple[int, Candidate], Finished] = {}
        whole = self.targets[0], slice(None)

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
            columns = self._columns(space.pairs(*whole, _whole(self._lead_count), lead.width))
            finish(space, self._lead_count, partial(columns, 1.0), lead, True)
        others = distinct(one for own in kept for one in own[1:])
        for space, own in self._by_space(others):
            columns = self._columns(space.pairs(*whole, _whole(self._kept)))
            jobs = [
                partial(finish, space, self._kept, partial(columns, c.width), c, False) for c in own
            ]
            for _ in _in_threads(jobs):
                self._report(1)
        return [[results[target, one] for one in own] for target, own in enumerate(kept)]

    def _whole_of(self, sample: Training) -> Training:
        pairs = zip(self.samples, self.targets, strict=True)
        return next((whole for own, whole in pairs if own is sample), sample)

    def _columns(self, pairs: Blocks) -> Columns:
        return lambda width: pairs.map(partial(self.request.kernel.profile, factor=width))

    def _by_space(self, candidates: Sequence[Candidate]) -> Iterator[tuple[Space, list[Candidate]]]:
        for kind in distinct(one.standardize for one in candidates):
            yield self._spaces[kind], [one for one in candidates if one.standardize == kind]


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


def _count_threads() -> int:
    return min(cpu_count(), _MOST_THREADS)


def _in_threads(jobs: Sequence[Callable[[], Any]]) -> Iterable[Any]:
    run = Parallel(min(_count_threads(), len(jobs)), backend="threading", return_as="generator")
    return run(delayed(np.errstate(over="ignore", invalid="ignore")(job))() for job in jobs)
