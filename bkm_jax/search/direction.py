"""Notices when the class taken for negative is the one whose bags hold the telling instances."""

from dataclasses import replace

import numpy as np

from bkm_jax.model.supervision import UNKNOWN, Constraints
from bkm_jax.search import grid
from bkm_jax.search.bench import Bench, distinct
from bkm_jax.search.panel import Panel

# The other direction is tried at so many of the best widths, and at these for the best scaling.
_BEST_PLACES, _WIDTHS = 2, (0.5, 2.0)
# The nats by which it must beat "at least one" in this direction, and the most by which its
# evidence may be behind that of a share, which serves either direction.
_LOSS_GAIN, _EVIDENCE_GAIN, _BEHIND = 3.0, 8.0, 3.0


def swapped_loss(bench: Bench, panel: Panel) -> float | None:
    """Return the left-out log loss with the classes swapped, if that is clearly the better way."""
    request, [sample] = bench.request, bench.samples
    has_more = sample.has_constraints or sample.has_proportions or np.any(sample.known != UNKNOWN)
    if has_more or not panel.by_bags or request.first_supervision(sample) != Constraints():
        return None
    if np.median(sample.bags.sizes) < 2:
        return None
    places = distinct(panel.trials[index].candidate[:2] for index in np.argsort(panel.losses()))
    usual = [(places[0][0], width) for width in _WIDTHS if width in grid.widths(request)]
    swapped = replace(sample, label=1 - sample.label, class_counts=sample.class_counts[::-1])
    fixed = replace(request, supervision=Constraints())
    candidates = [
        one
        for place in distinct(places[:_BEST_PLACES] + usual)
        for one in grid.at_width(fixed, swapped, *place)[:2]
    ]
    if not (trials := bench.screen(candidates, swapped)[0]):
        return None
    other = Panel(trials, swapped, request.pooling)
    (loss, evidence), (own_loss, own_evidence) = (
        other.best(Constraints()),
        panel.best(Constraints()),
    )
    is_better = own_loss - loss > _LOSS_GAIN and evidence - own_evidence > _EVIDENCE_GAIN
    return loss / len(sample.bags) if is_better and panel.best()[1] - evidence < _BEHIND else None
