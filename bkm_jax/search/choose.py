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

# The factor on the width for each narrower kernel that is tried. It continues the grid's spacing.
_NARROWING = 0.3
# Narrower kernels to try while the narrowest wins or none beats chance. Each costs another fit.
_MAX_NARROWINGS = 4
# Kernels that go on to be tried under all priors and supervisions. More take longer.
_NUM_BEST_KERNELS = 3
# Bags. Few labels can be fitted in many ways, so the candidates' log prior, which favours a smooth
# f, has the weight (this number / bags)².
_FEW_BAGS = 8
# The cap on that ratio, so that the prior does not drown the evidence of the very smallest data.
_MAX_FEW_BAGS_RATIO = 1.2
# The nats by which a threshold must beat "at least one", which assumes less of the instances.
_THRESHOLD_PENALTY = 1.0
# The nats by which swapped classes may trail the best candidate and still count as matching it.
_SWAP_TOLERANCE = 3
# Left-out bags are loaded in one more batch for each this many instances, to bound the memory.
_BATCH_INSTANCES = 2**17


def choose(
    spec: ModelSpec, training: Training, num_draws: int, seed: int, for_chains: bool
) -> PaperPosterior:
    """Return the best candidate, with draws around its mode and its scores on left-out bags."""
    posterior, sample = _fit(spec, training, num_draws, seed, for_chains)
    scores = _left_out_scores(replace(spec, pos_label_is_inferred=False), sample, seed, for_chains)
    return replace(posterior, left_out=scores | posterior.left_out)


def _fit(
    spec: ModelSpec, training: Training, num_draws: int, seed: int, for_chains: bool
) -> tuple[PaperPosterior, Training]:
    """Choose a candidate and fit it. Also return the bags on which it was chosen."""
    # An overflow is caught where it would matter, in `Basis`.
    with one_blas_thread(), np.errstate(over="ignore", invalid="ignore"):
        candidates = Candidates(spec, training, seed, for_chains)
        evidence, sample = _screen(candidates), candidates.sample
        posterior = candidates.finish(_ranked(evidence, sample)[0], num_draws)
        if spec.pos_label_is_inferred and (gain := _gain_by_swapping(candidates, evidence)):
            posterior = replace(posterior, left_out={SWAPPED: gain})
    if not spec.learns_widths:
        return posterior, candidates.grouped_sample
    settings, loaded = posterior.settings, replace(sample, bags=sample.bags.loaded())
    response = posterior.response(loaded.bags.features)
    likelihood = Likelihood(loaded, settings.supervision, by_instance=True)
    chances = likelihood.instance_probabilities(response)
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
    widths = grid.widths(spec)
    kernels = product(candidates.feature_maps, widths)
    by_kernel = [grid.kernel_candidates(spec, sample, *kernel) for kernel in kernels]
    if sum(map(len, by_kernel)) == 1:
        return {by_kernel[0][0]: 0.0}
    evidence = candidates.screen([variants[0] for variants in by_kernel], sample)
    if not evidence:
        raise spec.kernel.overflow()
    for _ in range(_MAX_NARROWINGS if len(widths) > 1 else 0):
        leader = _ranked(evidence, sample)[0]
        narrowest = min(candidate.width for candidate in evidence)
        if leader.width > narrowest and evidence[leader] > _evidence_of_chance(sample):
            break
        narrower = grid.kernel_candidates(spec, sample, leader.standardize, narrowest * _NARROWING)
        evidence |= candidates.screen(narrower[:1], sample)
    rest = []
    for candidate in _ranked(evidence, sample)[:_NUM_BEST_KERNELS]:
        rest += grid.kernel_candidates(spec, sample, *candidate.kernel)[1:]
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
    first_supervision = next(iter(evidence)).supervision
    prior_weight = min(_FEW_BAGS / len(training.bags), _MAX_FEW_BAGS_RATIO) ** 2

    def log_posterior(candidate: Candidate) -> float:
        log_prior = prior_weight * np.log(candidate.width * candidate.ridge)
        penalty = 0 if candidate.supervision == first_supervision else _THRESHOLD_PENALTY
        return evidence[candidate] + log_prior - penalty

    return sorted(
        evidence, key=lambda candidate: -np.nan_to_num(log_posterior(candidate), nan=-1e30)
    )


def _gain_by_swapping(candidates: Candidates, evidence: dict[Candidate, float]) -> float:
    """Return the log evidence gained by swapping the classes if that is clearly better, else 0."""
    spec, sample = candidates.spec, candidates.sample
    ranked = _ranked(evidence, sample)
    at_least_one = [candidate for candidate in ranked if candidate.supervision == Constraints()]
    if _has_counts_or_instance_labels(sample) or not spec.has_choices:
        return 0.0
    if len(at_least_one) < 2 or np.median(sample.bags.sizes) < 2:
        return 0.0
    leader, widths = at_least_one[0], grid.widths(spec)
    swapped = replace(sample, label=1 - sample.label, class_counts=sample.class_counts[::-1])
    tried = [grid.kernel_candidates(spec, swapped, leader.standardize, w)[0] for w in widths]
    best = max(candidates.screen(tried, swapped).values(), default=-np.inf)
    gain = best - evidence[leader]
    # A threshold serves either direction, so it need only be matched.
    return gain if gain > SWAPPED_GAIN and best > max(evidence.values()) - _SWAP_TOLERANCE else 0.0


def _left_out_scores(
    spec: ModelSpec, sample: Training, seed: int, for_chains: bool
) -> dict[str, float]:
    """Score refits, each of which chooses and calibrates again without some of the groups."""
    labels = sample.proportions if sample.has_proportions else sample.label
    log_odds, shares = np.zeros((2, len(labels)))
    if not (masks := held_out_masks(sample.groups, labels)):
        return {}
    num_batches = 1 + len(sample.known) // _BATCH_INSTANCES
    for held_out in masks:
        refit = _fit(spec, sample.select(~held_out), 2, seed, for_chains)[0]
        for batch in np.array_split(np.flatnonzero(held_out), num_batches):
            bags = sample.bags.select(np.isin(np.arange(len(held_out)), batch)).loaded()
            if sample.has_proportions:
                shares[batch] = bags.sum(refit.instance_mean(bags)[:, 0]) / bags.sizes
            else:
                log_odds[batch] = refit.log_odds(bags)[:, 0]
    if sample.has_proportions:
        return {"share error": float(np.nanmean(np.abs(shares - labels)))}
    is_labelled = np.isfinite(labels)
    weights = (sample.weights * sample.sampling_weights())[is_labelled, None]
    return Labels().measure(log_odds[None, is_labelled, None], labels[is_labelled, None], weights)
