"""The search for a regressor, whose candidates are judged by their errors on left-out bags."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from bkm_jax.data.training import Training
from bkm_jax.model.measurement import POOLINGS, Measurement
from bkm_jax.model.prior import Prior
from bkm_jax.posterior.mixture import Component, Posterior
from bkm_jax.posterior.pooling import Pooling
from bkm_jax.posterior.values import pool, slopes
from bkm_jax.search.basis import Basis
from bkm_jax.search.bench import Bench, distinct, overflow
from bkm_jax.search.blocks import Blocks
from bkm_jax.search.candidates import Candidate, Fitter
from bkm_jax.search.choose import Report, searching
from bkm_jax.search.mode import Mode, find_mode
from bkm_jax.search.panel import assign_folds
from bkm_jax.search.request import Request
from bkm_jax.search.terms import Local, Sum, Terms

NOISE = "noise"
"""The left-out score that is added to the spread of a prediction."""

# Pairs of a ridge and an amplitude, for noise of half the numbers' spread. Every pooling tries
# the first few, and the mean and the best pooling all.
_SCALES, _FIRST = [*product((5, 0.1, 200), (0.4, 1.5, 5, 15)), (5, 0.1)], 3
# The nats by which a pooling must beat the mean, and what a nat of evidence counts for.
_FEE, _EVIDENCE = 1.0, 0.7
# How many are kept, and how many nats behind the best they may be, for each root of the bags.
_MOST_KEPT, _FURTHEST, _NUM_FOLDS = 8, 1.5, 5
# A maximum has false modes, so it is approached through ever sharper soft ones.
_SHARPNESS = (1.0, 4.0)


class Outcome(NamedTuple):
    """A candidate's record."""

    candidate: Candidate
    predicted: np.ndarray
    """Each bag's number, when its group is left out."""
    leverage: np.ndarray
    """The share of that prediction's variance that is not noise."""
    evidence: float
    """The log evidence, at the best common factor on the noise and the prior."""


class _Pooled(Terms):
    """A Gaussian term for each bag."""

    def __init__(self, training: Training, rule: Measurement, sharpness: float | None) -> None:
        super().__init__(np.arange(len(training.known)), training.bags.sizes)
        self._bags, self._rule, self._sharpness = training.bags, rule, sharpness
        self._targets = rule.in_f(training.values, self.sizes)

    def __call__(self, f: np.ndarray) -> Local:
        precision = (self._rule.scale / self._rule.noise) ** 2
        if (sharpness := self._sharpness) is None:
            pooled = self._sum((slope := slopes(self._rule, f, self._bags)) * f)
        else:
            top = np.maximum.reduceat(f, self._starts)
            total = self._sum(slope := np.exp(sharpness * (f - self._spread(top))))
            pooled, slope = (
                top + np.log(total / self.sizes) / sharpness,
                slope / self._spread(total),
            )
        error = self._targets - pooled
        curvature = np.full(len(error), precision)
        return Local(-precision * error**2 / 2, precision * error, curvature, slope, 0 * f)


class _ValueFitter(Fitter):
    def _make_likelihoods(self, supervision: Measurement, by_instance: bool = False) -> list[Sum]:
        return self._pooled(supervision, None)

    def _pooled(self, rule: Measurement, sharpness: float | None) -> list[Sum]:
        return [Sum(part, [_Pooled(part, rule, sharpness)], weighted=True) for part in self._parts]

    def _mode(
        self,
        basis: Basis,
        design: Blocks,
        candidate: Candidate,
        prior: Prior,
        start: np.ndarray | None,
    ) -> Mode:
        rule = candidate.supervision
        for sharpness in _SHARPNESS if start is None and not rule.is_linear else ():
            soft = self._pooled(rule, sharpness)
            start = find_mode(basis, design, soft, prior, self.request.fit_intercept, start).weights
        return super()._mode(basis, design, candidate, prior, start)

    def _settle(
        self, basis: Basis, design: Blocks, candidate: Candidate, prior: Prior
    ) -> tuple[Candidate, Prior, Mode]:
        """Estimate the noise too. A prior that was searched for keeps its ratio to it."""
        candidate, prior, mode = super()._settle(basis, design, candidate, prior)
        is_tied, training = self.request.prior.nu is None, self.training
        for _ in range(0 if candidate.supervision.is_known else 1 if is_tied else 4):
            assert prior.nu
            rule, (_, predicted, leverage, _) = candidate.supervision, self._record(candidate, mode)
            squares = (predicted - training.values) ** 2 * (1 - leverage)
            noise = max(np.average(squares, weights=training.weights) ** 0.5, rule.noise / 100)
            prior = replace(prior, nu=prior.nu * (noise / rule.noise) ** 2) if is_tied else prior
            candidate = candidate._replace(supervision=replace(rule, noise=float(noise)))
            mode = self._mode(basis, design, candidate, prior, mode.weights)
        return candidate, prior, mode

    def _record(self, candidate: Candidate, mode: Mode) -> Outcome:
        response = mode.left_out() if self.leaves_out else mode.response
        predicted = pool(candidate.supervision, response, self.training.bags)
        count, energy = len(predicted), mode.precision @ mode.weights**2 - 2 * mode.log_likelihood
        evidence = mode.evidence + (energy - count * np.log(energy + 1e-300)) / 2
        evidence -= count * np.log(candidate.supervision.noise)
        return Outcome(candidate, predicted, mode.leverage().clip(0, 0.99), evidence)


def choose_values(
    request: Request,
    training: Training,
    num_draws: int,
    seed: int,
    on_candidates: Report = lambda _: None,
) -> Posterior:
    """Do as `choose` does, for a regressor."""
    with searching():
        bench = Bench(request, [training], seed, on_candidates, _ValueFitter)
        [training], [sample] = bench.targets, bench.samples
        outcomes, flattery = _screen_all(bench)
        kept = _pick(outcomes, sample)
        [finished] = bench.finish([[outcomes[index].candidate for index in kept]], num_draws)
        own = _worsened([one for one, *_ in finished], training, flattery)
        scores = _scores(outcomes, own, sample, training)
    pooling, weight = Pooling(outcomes[kept[0]].candidate.supervision.pooling), 1 / len(kept)
    parts = (Component(weight, weight, settings, draws, pooling) for _, settings, draws in finished)
    if request.noise is not None:
        scores[NOISE] = request.noise
    return Posterior(tuple(parts), len(outcomes), scores)


def _screen_all(bench: Bench) -> tuple[list[Outcome], dict[str, float]]:
    """Return all outcomes, and for some poolings the factor by which their errors were raised."""
    request, [training], [sample] = bench.request, bench.targets, bench.samples
    sizes, prior = training.bags.sizes, request.prior
    poolings = [request.pooling]
    if request.is_open("pooling"):
        # Those that could not differ from the mean are left out.
        poolings = [one for one in POOLINGS if np.ptp(sizes) or one != "sum"]
        poolings = poolings if sizes.max() > 1 else poolings[:1]
    rules = [Measurement.of(one, training.values, sizes, request.noise) for one in poolings]
    scales = distinct((prior.epsilon or ridge, 0 if prior.nu else size) for ridge, size in _SCALES)
    flattery: dict[str, float] = {}

    def screen(rules: Sequence[Measurement], scales: Sequence[tuple]) -> list[Outcome]:
        grid = product(bench.places, rules, scales)
        return bench.screen(
            [Candidate._make((*at, rule, *scale)) for at, rule, scale in grid], sample
        )[0]

    def leader() -> Measurement:
        """Return the best pooling, once any maximum that would win has been put to the test."""
        while True:
            kept = [outcomes[at] for at in _pick(_worsened(outcomes, sample, flattery), sample)]
            if (rule := kept[0].candidate.supervision).is_linear or rule.pooling in flattery:
                return rule
            flattery[rule.pooling] = _flattery(bench, kept[:3])

    if not (outcomes := screen(rules, scales[:_FIRST])):
        raise overflow()
    outcomes += screen(distinct([rules[0], leader()]), scales[_FIRST:])
    flattery.clear()
    leader()
    return _worsened(outcomes, sample, flattery), flattery


def _flattery(bench: Bench, outcomes: list[Outcome]) -> float:
    """Return how much larger their errors are when bags are really left out of the fit.

    One step from the mode of a maximum does not forget which instances a bag made the highest.
    """
    [sample] = bench.samples
    folds = assign_folds(sample.groups, sample.values, _NUM_FOLDS)
    if not folds.any():
        return 1.0
    without = (np.where(folds == fold, 1e-8, sample.weights) for fold in range(folds.max() + 1))
    candidates = [one.candidate for one in outcomes]
    refits = bench.screen(candidates, *(replace(sample, weights=one) for one in without))
    held = np.choose(folds[None], [[one.predicted for one in own] for own in refits])
    real, quick = (
        np.sum((np.array(predicted) - sample.values) ** 2 @ sample.weights)
        for predicted in (held, [one.predicted for one in outcomes])
    )
    return float(max(real / (quick or 1), 1) ** 0.5)


def _worsened(outcomes: list[Outcome], of: Training, factors: dict[str, float]) -> list[Outcome]:
    def worsened(one: Outcome) -> Outcome:
        factor = factors.get(one.candidate.supervision.pooling, 1)
        return one._replace(predicted=of.values + factor * (one.predicted - of.values))

    return list(map(worsened, outcomes))


def _pick(outcomes: Sequence[Outcome], training: Training, used: Any = slice(None)) -> list[int]:
    """Start from the best on the `used` bags, and add those of its pooling that help most."""
    errors = np.array([one.predicted[used] for one in outcomes]) - training.values[None, used]
    weights = training.weights[used]

    def nats(errors: np.ndarray) -> np.ndarray:
        return np.nan_to_num(len(weights) / 2 * np.log(errors**2 @ weights + 1e-300), nan=np.inf)

    names = np.array([one.candidate.supervision.pooling for one in outcomes])
    # The evidence is steadier than left-out errors, but does not compare poolings.
    evidence = np.nan_to_num([one.evidence for one in outcomes], nan=-1e30)
    doubt = _EVIDENCE * (np.array([evidence[names == one].max() for one in names]) - evidence)
    alone = nats(errors) + doubt + _FEE * (names != "mean")
    members = [int(np.argmin(alone))]
    is_open = (names == names[members[0]]) & (alone - alone.min() < _FURTHEST * len(weights) ** 0.5)
    is_open[members] = False
    while is_open.any() and len(members) < _MOST_KEPT:
        together = nats(errors[members].sum(axis=0, keepdims=True) + errors)
        together += doubt / (len(members) + 1)
        members.append(int(np.argmin(np.where(is_open, together, np.inf))))
        is_open[members] = False
    return members


def _scores(
    outcomes: list[Outcome], kept: list[Outcome], sample: Training, training: Training
) -> dict[str, float]:
    """Score the kept models on left-out bags, less what picking them from so many has gained."""

    def square_error(predicted: np.ndarray, of: Training) -> float:
        return float(np.average((predicted - of.values) ** 2, weights=of.weights))

    def average(used: np.ndarray) -> np.ndarray:
        return np.mean([outcomes[at].predicted for at in _pick(outcomes, sample, used)], axis=0)

    error = square_error(np.mean([one.predicted for one in kept], axis=0), training)
    folds = assign_folds(sample.groups, sample.values, _NUM_FOLDS)
    if not folds.any():
        return {NOISE: error**0.5}
    held = np.zeros(len(folds))
    for fold in np.unique(folds):
        held[folds == fold] = average(folds != fold)[folds == fold]
    error *= max(square_error(held, sample) / (square_error(average(folds >= 0), sample) or 1), 1)
    spread = square_error(np.average(training.values, weights=training.weights), training)
    # A left-out error is noise and the model's own doubt, which predictions add for themselves.
    odds = (one.leverage / (1 - one.leverage) for one in kept)
    doubt = [
        np.median(own) * one.candidate.supervision.noise**2
        for own, one in zip(odds, kept, strict=True)
    ]
    noise = max(error - float(np.mean(doubt)), error / 2)
    return {"R²": 1 - error / spread, "RMSE": error**0.5, NOISE: float(noise**0.5)}
