"""The search for several classes, each against the rest, at the cost of a few."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from bkm_jax.data.training import Training
from bkm_jax.posterior.mixture import Posterior
from bkm_jax.search.bench import Bench, distinct
from bkm_jax.search.candidates import Candidate, can_leave_out
from bkm_jax.search.choose import (
    Choice,
    Report,
    assemble,
    choose,
    first_candidates,
    screen_all,
    searching,
)
from bkm_jax.search.panel import Panel
from bkm_jax.search.request import Request

# So many classes try the whole grid. What any of them would keep is then tried for all.
_NUM_PILOTS = 2
# The most candidates for bags, and again for instances, that a pilot lists and a class keeps.
_MOST_LISTED, _MOST_KEPT = 6, 4


def choose_each(
    request: Request, targets: Sequence[Training], num_draws: int, seed: int, report: Report
) -> tuple[list[Posterior], np.ndarray | None]:
    """Return each class's best few models, and the left-out log odds of the bags with instances.

    Those are (bags, classes), or None.
    """
    if request.learns_widths:
        # Classes that learn their own widths have no distances in common.
        fixed = replace(request, doubts_direction=False)
        return [choose(fixed, one, num_draws, seed, report) for one in targets], None
    with searching():
        bench = Bench(request, targets, seed, report)
        shortlist = _shortlist(bench)
        choices = [Choice.only(shortlist[0])] * len(targets)
        if len(shortlist) > 1:
            screened = zip(bench.screen(shortlist, *bench.samples), bench.samples, strict=True)
            choices = [Choice.by(Panel(*both, request.pooling, _MOST_KEPT)) for both in screened]
        finished = bench.finish([one.candidates for one in choices], num_draws)
        posteriors, left_out = [], []
        for choice, own, target in zip(choices, finished, bench.targets, strict=True):
            posterior, panel = assemble(choice, own, target, request.pooling)
            posteriors.append(posterior)
            left_out.append(panel.log_odds(choice.weights[0]))
    return posteriors, np.column_stack(left_out) if any(map(can_leave_out, targets)) else None


def _shortlist(bench: Bench) -> list[Candidate]:
    """Return the candidates that the commonest classes would keep, the least assuming first."""
    order = np.argsort([-one.class_counts.min() for one in bench.samples], kind="stable")
    pilots = [bench.samples[index] for index in order[:_NUM_PILOTS]]
    if len(grid := first_candidates(bench, pilots[0])) == 1:
        return grid
    kept = []
    for pilot in pilots:
        panel = Panel(screen_all(bench, pilot).trials, pilot, bench.request.pooling, _MOST_LISTED)
        lead, *both = panel.weigh()
        kept += [panel.trials[index].candidate for index in (lead, *np.flatnonzero(sum(both)))]
    if all(one.supervision != grid[0].supervision for one in kept):
        kept.append(kept[0]._replace(supervision=grid[0].supervision))
    return sorted(distinct(kept), key=lambda one: one.supervision != grid[0].supervision)
