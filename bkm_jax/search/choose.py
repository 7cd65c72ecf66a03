"""The search: screen many candidates on a sample, then fit the best few to all the bags."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from bkm_jax.data.training import Training
from bkm_jax.model.products import one_blas_thread
from bkm_jax.posterior.mixture import SWAPPED, Component, Posterior
from bkm_jax.search import grid
from bkm_jax.search.bench import WHOLE_GRID, Bench, distinct, overflow
from bkm_jax.search.candidates import Candidate, Finished, Trial
from bkm_jax.search.direction import swapped_loss
from bkm_jax.search.panel import Panel
from bkm_jax.search.request import Request
from bkm_jax.search.widths import learn_widths

# While the narrowest kernel wins, one so much narrower is tried, so many times at most.
_NARROWER, _MAX_NARROWER = 0.3, 4

Report = Callable[[int], object]


class Choice(NamedTuple):
    """The candidates to keep, with the leading one first."""

    candidates: list[Candidate]
    weights: np.ndarray
    """(2, candidates) for bags and for instances."""
    num_tried: int
    left_out: dict[str, float]

    @classmethod
    def only(cls, candidate: Candidate) -> "Choice":
        return cls([candidate], np.ones((2, 1)), 1, {})

    @classmethod
    def by(cls, panel: Panel) -> "Choice":
        lead, *both = panel.weigh()
        kept = distinct([lead, *np.flatnonzero(sum(both)).tolist()])
        candidates = [panel.trials[index].candidate for index in kept]
        return cls(candidates, np.array(both)[:, kept], len(panel.trials), panel.estimate())


@contextmanager
def searching() -> Iterator[None]:
    """Set up NumPy for a search. An overflow is caught where it would matter, in `Basis`."""
    with one_blas_thread(), np.errstate(over="ignore", invalid="ignore"):
        yield


def choose(
    request: Request,
    training: Training,
    num_draws: int,
    seed: int,
    on_candidates: Report = lambda _: None,
) -> Posterior:
    """Return the best few models, each with `num_draws` from the Gaussian around its mode."""
    with searching():
        bench = Bench(request, [training], seed, on_candidates)
        [training], [sample] = bench.targets, bench.samples
        choice = Choice.only((candidates := first_candidates(bench, sample))[0])
        if len(candidates) > 1:
            choice = Choice.by(panel := screen_all(bench, sample))
            if request.doubts_direction and (loss := swapped_loss(bench, panel)) is not None:
                choice.left_out[SWAPPED] = loss
        [finished] = bench.finish([choice.candidates], num_draws)
        posterior, _ = assemble(choice, finished, training, request.pooling)
        if not request.learns_widths:
            return posterior
        lead = posterior.components[0]
        widths = learn_widths(replace(sample, bags=sample.bags.loaded()), lead, seed)
    standardize, prior = lead.settings.standardize, lead.settings.prior
    request = replace(
        request, kernel_width=widths, standardize=standardize, prior=prior, num_active=None
    )
    return choose(request, training, num_draws, seed, on_candidates)


def first_candidates(bench: Bench, sample: Training) -> list[Candidate]:
    """Return the grid that a search starts from."""
    return [one for at in bench.places for one in grid.at_width(bench.request, sample, *at)]


def screen_all(bench: Bench, sample: Training) -> Panel:
    """Try the grid, then narrower kernels while they win, then least shares at the best."""
    request, candidates, trials = bench.request, first_candidates(bench, sample), list[Trial]()

    def ranked(more: list[Candidate]) -> list[Candidate]:
        """Try some more. Return all so far, from the best to the worst."""
        trials.extend(*bench.screen(more, sample))
        if not trials:
            raise overflow()
        losses = Panel(trials, sample, request.pooling).losses()
        return [trials[index].candidate for index in np.argsort(losses)]

    if (share := WHOLE_GRID / len(sample.known)) < 1:
        # Try the start of each line of the grid, and go on along the better lines.
        starts = {one.line: one for one in reversed(candidates)}
        lines = [one.line for one in ranked([*reversed(starts.values())])]
        least_assuming = [line for line in lines if line[2] == candidates[0].supervision]
        better = lines[: round(len(lines) * max(share, 0.2))] + least_assuming[:5]
        candidates = [c for c in candidates if c.line in better and c != starts[c.line]]
    order = ranked(candidates)
    for _ in range(_MAX_NARROWER if len(grid.widths(request)) > 1 else 0):
        standardize, width = order[0][:2]
        if width > min(one.width for one in order):
            break
        order = ranked(grid.at_width(request, sample, standardize, width * _NARROWER))
    best = distinct(one[:2] for one in order)[:2]
    shares = [c for one, width in best for c in grid.at_width(request, sample, one, width, True)]
    trials.extend(*bench.screen(shares, sample))
    return Panel(trials, sample, request.pooling)


def assemble(
    choice: Choice, finished: Sequence[Finished], training: Training, pooling: str
) -> tuple[Posterior, Panel]:
    """Calibrate the kept candidates and put them together. Also return what judged them."""
    trials, settings, draws = zip(*finished, strict=True)
    panel = Panel(trials, training, pooling)
    poolings = panel.calibrate(choice.weights[0])
    first, *rest = map(Component, *choice.weights.tolist(), settings, draws, poolings)
    rest.sort(key=lambda one: (-one.weight, -one.instance_weight))
    return Posterior((first, *rest), choice.num_tried, choice.left_out or panel.estimate()), panel
