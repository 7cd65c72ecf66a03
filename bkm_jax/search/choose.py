"""The search: one candidate of the paper's model is picked by its evidence, and fitted."""

from dataclasses import replace
from itertools import product

import numpy as np
from scipy.special import xlogy

from bkm_jax.data.folds import held_out_masks
from bkm_jax.data.training import Training
from bkm_jax.model.products import one_blas_thread
from bkm_jax.model.spec import ModelSpec
from bkm_jax.model.supervision import UNKNOWN, Constraints
from bkm_jax.outcomes.labels import Labels
from bkm_jax.posterior.classifier import SWAPPED, SWAPPED_GAIN
from bkm_jax.posterior.paper import PaperPosterior
from bkm_jax.search import grid
from bkm_jax.search.candidates import Candidates
from bkm_jax.search.grid import Candidate
from bkm_jax.search.likelihood import Likelihood
from bkm_jax.search.widths import learn_widths

# While the narrowest kernel wins, or none beats chance, one so much narrower is tried, so many
# times at most.
_NARROWER, _MOST_NARROWER = 0.3, 4
# The other priors and supervisions are tried with so many of the best kernels.
_BEST_KERNELS = 3
# A handful of bags can be met in many ways. Around this number, a smoother f has a higher prior.
_HANDFUL = 8
# The nats by which a threshold must beat "at least one", which assumes less of the instances.
_CAUTION = 1.0


def choose(
    spec: ModelSpec, training: Training, num_draws: int, seed: int, for_chains: bool
) -> PaperPosterior:
    """Return the best candidate, with draws around its mode and its scores on left-out bags."""
    posterior, sample = _fit(spec, training, num_draws, seed, for_chains)
    scores = _left_out(replace(spec, doubts_direction=False), sample, seed, for_chains)
    return replace(posterior, left_out=scores | posterior.left_out)


def _fit(
    spec: ModelSpec, training: Training, num_draws: int, seed: int, for_chains: bool
) -> tuple[PaperPosterior, Training]:
    """Choose and finish a candidate. Also return the bags that it was chosen on."""
    # An overflow is caught where it would matter, in `Basis`.
    with one_blas_thread(), np.errstate(over="ignore", invalid="ignore"):
        candidates = Candidates(spec, training, seed, for_chains)
        evidence, sample = _screen(candidates), candidates.sample
        posterior = candidates.finish(_ranked(evidence, sample)[0], num_draws)
        if spec.doubts_direction and (gain := _gain_by_swapping(candidates, evidence)):
            posterior = replace(posterior, left_out={SWAPPED: gain})
    if not spec.learns_widths:
        return posterior, candidates.grouped_sample
    settings, loaded = posterior.settings, replace(sample, bags=sample.bags.loaded())
    response = posterior.response(loaded.bags.features)
    chances = Likelihood(loaded, settings.supervision, True).instance_probabilities(response)
    points = settings.scaling.points(settings.rank(loaded.bags.features))
    # On a sample of the rows, G is smaller by that share.
    share = len(points) / training.num_instances
    assert settings.prior.epsilon and posterior.draws.delta2
    variance = settings.prior.intercept_scale**2 * settings.fit_intercept
    prior = settings.prior.epsilon * share, posterior.draws.delta2 * share, variance
    factors = learn_widths(settings.kernel, posterior.draws.centres, points, chances, prior, seed)
    spec = replace(spec, standardize=settings.standardize, prior=settings.prior)
    spec = replace(spec, kernel_width=settings.kernel_width * factors, num_active=None)
    return _fit(spec, training, num_draws, seed, for_chains)


def _screen(candidates: Candidates) -> dict[Candidate, float]:
    """Try every kernel under one prior, then the best few under all priors and supervisions."""
    spec, sample = candidates.spec, candidates.sample
    places = product(candidates.spaces, widths := grid.widths(spec))
    lines = [grid.at_width(spec, sample, *place) for place in places]
    if sum(map(len, lines)) == 1:
        return {lines[0][0]: 0.0}
    if not (evidence := candidates.screen([line[0] for line in lines], sample)):
        raise spec.kernel.overflow()
    for _ in range(_MOST_NARROWER if len(widths) > 1 else 0):
        leader, narrowest = _ranked(evidence, sample)[0], min(one.width for one in evidence)
        if leader.width > narrowest and evidence[leader] > _evidence_of_chance(sample):
            break
        narrower = grid.at_width(spec, sample, leader.standardize, narrowest * _NARROWER)
        evidence |= candidates.screen(narrower[:1], sample)
    best = _ranked(evidence, sample)[:_BEST_KERNELS]
    rest = [other for one in best for other in grid.at_width(spec, sample, *one[:2])[1:]]
    return evidence | candidates.screen(rest, sample)


def _has_counts_or_instance_labels(training: Training) -> bool:
    return training.has_constraints or bool(np.any(training.known != UNKNOWN))


def _evidence_of_chance(training: Training) -> float:
    """Return the log-likelihood of the bags' labels at their base rate, if they are all it has."""
    if training.has_proportions or _has_counts_or_instance_labels(training):
        return -np.inf
    counts = np.array([np.sum(training.label == label) for label in (0, 1)])
    return float(xlogy(counts, counts / counts.sum()).sum())


def _ranked(evidence: dict[Candidate, float], training: Training) -> list[Candidate]:
    """Return the candidates, from the most probable to the least."""
    first, trust = next(iter(evidence)).supervision, min(_HANDFUL / len(training.bags), 1.2) ** 2

    def log_posterior(candidate: Candidate) -> float:
        log_prior = trust * np.log(candidate.width * candidate.ridge**0.7)
        return evidence[candidate] + log_prior - _CAUTION * (candidate.supervision != first)

    return sorted(
        evidence, key=lambda candidate: -np.nan_to_num(log_posterior(candidate), nan=-1e30)
    )


def _gain_by_swapping(candidates: Candidates, evidence: dict[Candidate, float]) -> float:
    """Return the log evidence that the other direction gains, if it is clearly better; else 0."""
    spec, sample = candidates.spec, candidates.sample
    own = [one for one in _ranked(evidence, sample) if one.supervision == Constraints()]
    has_more = _has_counts_or_instance_labels(sample)
    if has_more or len(own) < 2 or np.median(sample.bags.sizes) < 2 or not spec.has_choices:
        return 0.0
    swapped = replace(sample, label=1 - sample.label, class_counts=sample.class_counts[::-1])
    tried = [grid.at_width(spec, swapped, own[0].standardize, w)[0] for w in grid.widths(spec)]
    best = max(candidates.screen(tried, swapped).values(), default=-np.inf)
    # A threshold serves either direction, so it need only be matched.
    is_better = best - evidence[own[0]] > SWAPPED_GAIN and best > max(evidence.values()) - 3
    return best - evidence[own[0]] if is_better else 0.0


def _left_out(spec: ModelSpec, sample: Training, seed: int, for_chains: bool) -> dict[str, float]:
    """Score refits, each of which chooses and calibrates again without some of the groups."""
    labels = sample.proportions if sample.has_proportions else sample.label
    log_odds, shares = np.zeros((2, len(labels)))
    if not (masks := held_out_masks(sample.groups, labels)):
        return {}
    for mask in masks:
        refit = _fit(spec, sample.select(~mask), 2, seed, for_chains)[0]
        for part in np.array_split(np.flatnonzero(mask), 1 + len(sample.known) // 2**17):
            bags = sample.bags.select(np.isin(np.arange(len(mask)), part)).loaded()
            if sample.has_proportions:
                shares[part] = bags.sum(refit.instance_mean(bags)[:, 0]) / bags.sizes
            else:
                log_odds[part] = refit.log_odds(bags)[:, 0]
    if sample.has_proportions:
        return {"share error": float(np.nanmean(np.abs(shares - labels)))}
    seen = np.isfinite(labels)
    weights = (sample.weights * sample.stands_for())[seen, None]
    return Labels().measure(log_odds[None, seen, None], labels[seen, None], weights)
