"""Fits candidates of the paper's model at their modes, sharing their distances and bases."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache, partial

import numpy as np
from scipy import sparse

from bkm_jax.data.training import Training
from bkm_jax.model.products import count_threads, in_threads
from bkm_jax.model.settings import Settings
from bkm_jax.model.spec import ModelSpec
from bkm_jax.model.thresholds import HALVE_SCREEN_ABOVE_INSTANCES, SCREEN_SAMPLE_INSTANCES
from bkm_jax.posterior.draws import Draws
from bkm_jax.posterior.paper import PaperPosterior
from bkm_jax.search import priors
from bkm_jax.search.basis import Basis
from bkm_jax.search.blocks import cut
from bkm_jax.search.calibration import calibrate
from bkm_jax.search.feature_map import FeatureMap, Subsample, is_held
from bkm_jax.search.grid import Candidate
from bkm_jax.search.likelihood import Likelihood
from bkm_jax.search.mode import find_mode

# Chains move their centres to where they are needed. A mode cannot, so if it is the answer it
# takes so many.
_CENTRES_OF_A_MODE = 256
# Screening takes so many centres, and half as many above so many instances.
_SCREENED = 128
# It takes about so many instances, or a tenth if that is more, but at least so many bags a class.
_MIN_BAGS = 16
# Fewer groups of a class than this are too few to leave out one at a time.
_FEWEST_GROUPS = 3


def needs(training: Training) -> tuple[int, int]:
    """Return about how many bytes the search takes, in memory and in temporary files."""
    size, width = len(training.known), training.bags.stored_width
    if is_held(training):
        return size * (20 * width + 28 * _CENTRES_OF_A_MODE), 0
    parts = [training.bags.sizes[mask].sum() for mask in cut(training)]
    each_thread = max(parts) * 20 * _CENTRES_OF_A_MODE + size * 250
    memory = SCREEN_SAMPLE_INSTANCES * 20 * width + count_threads() * each_thread
    return int(memory), (len(parts) > 1) * size * 8 * _CENTRES_OF_A_MODE


class Candidates:
    """Screens candidates on a sample of the bags, and finishes one on all.

    Attributes
    ----------
    training, sample
        The bags that are not empty, and those of them that screening takes. If there are too few
        groups to calibrate on, each bag is its own.
    grouped_sample
        The sample, with its true groups.
    """

    def __init__(self, spec: ModelSpec, training: Training, seed: int, for_chains: bool) -> None:
        self.spec, self.seed = spec, seed
        training = training.select(training.bags.sizes > 0)
        groups = training.groups
        if _fewest_groups(training) < _FEWEST_GROUPS:
            training = replace(training, groups=np.arange(len(training.bags)))
        # Very large bags leave room for fewer of them.
        size = max(SCREEN_SAMPLE_INSTANCES, len(training.known) // 10)
        min_bags = int(np.clip(4 * size // training.bags.sizes.mean(), 8, _MIN_BAGS))
        self.training, self.sample = training, training.sample(size, min_bags, seed)
        is_sampled = np.isin(training.first, self.sample.first)
        self.grouped_sample = replace(self.sample, groups=groups[is_sampled])
        self._rows = slice(None) if is_sampled.all() else np.repeat(is_sampled, training.bags.sizes)
        total, prior = training.num_instances, spec.prior
        self._count = self._screened = spec.expected_active(total)
        # A prior that the user has scaled holds only for its own number of centres.
        if not (spec.num_active or prior.a or prior.b or prior.epsilon or prior.nu):
            many = len(self.sample.known) > HALVE_SCREEN_ABOVE_INSTANCES
            self._screened = min(_SCREENED // (1 + many), 0.9 * total)
            self._count = self._count if for_chains else min(_CENTRES_OF_A_MODE, 0.9 * total)
        count = _whole(max(self._count, self._screened))
        kinds, subsample = (
            spec.standardizations(training.bags.features),
            Subsample.of(training, count, seed),
        )
        spaces = in_threads(lambda kind: FeatureMap(spec, subsample, kind, count, seed), kinds)
        self.spaces = dict(zip(kinds, spaces, strict=True))
        self._pairs = cache(
            lambda kind: self.spaces[kind].pairs(self.sample, self._rows, _whole(self._screened))
        )

    def screen(self, candidates: Sequence[Candidate], sample: Training) -> dict[Candidate, float]:
        """Return the log evidence of each on `sample`, less any whose kernel overflows."""
        parts = _parts(sample)
        likelihoods = cache(lambda rule: [Likelihood(part, rule, weighted=True) for part in parts])

        def at_width(place: tuple[bool | str, float]) -> dict[Candidate, float]:
            profile = partial(self.spec.kernel.profile, factor=place[1])
            try:
                basis = Basis(self._pairs(place[0]).map(profile), sample.num_instances)
            except FloatingPointError:
                return {}
            design, found = cache(basis.design), {}
            for candidate in (one for one in candidates if one[:2] == place):
                prior = priors.fill_in(self.spec, self._screened, basis, candidate)
                terms, has_intercept = (
                    likelihoods(candidate.supervision),
                    self.spec.fit_intercept,
                )
                mode = find_mode(basis, design(prior.epsilon), terms, prior, has_intercept)
                found[candidate] = mode.evidence
            return found

        for kind in {one.standardize for one in candidates}:
            self._pairs(kind)
        places = dict.fromkeys(one[:2] for one in candidates)
        return {
            key: value for found in in_threads(at_width, places) for key, value in found.items()
        }

    def finish(self, candidate: Candidate, num_draws: int) -> PaperPosterior:
        """Fit a candidate to all the bags. The result depends only on its `Settings`."""
        spec, training, width = self.spec, self.training, candidate.width
        feature_map, parts = self.spaces[candidate.standardize], _parts(training)
        # The columns are rounded as they would be if the width were given, so that the same
        # settings start the same chains.
        pairs = feature_map.pairs(training, slice(None), _whole(self._count), width)
        try:
            basis = Basis(pairs.map(spec.kernel.profile), training.num_instances)
        except FloatingPointError:
            raise spec.kernel.overflow() from None
        prior = priors.fill_in(spec, self._count, basis, candidate)
        assert prior.nu and prior.epsilon
        terms = [Likelihood(part, candidate.supervision, weighted=True) for part in parts]
        climb = partial(find_mode, basis, basis.design(prior.epsilon), terms)
        # Under a tighter prior the posterior has fewer false modes.
        start = climb(replace(prior, nu=prior.nu / 9), spec.fit_intercept).weights
        mode = climb(prior, spec.fit_intercept, start)
        settings = Settings(
            supervision=candidate.supervision,
            standardize=feature_map.standardize,
            kernel_width=feature_map.width(width),
            prior=prior,
            kernel=spec.kernel,
            fit_intercept=spec.fit_intercept,
            ranks=feature_map.ranks,
            scaling=feature_map.scaling(width),
        )
        by_instance = [
            Likelihood(part, candidate.supervision, True, weighted=True) for part in parts
        ]
        weights = mode.draw(by_instance, num_draws, np.random.default_rng([self.seed, 2]))
        coefficients = weights[:, 1:] @ basis.vectors[:, : len(mode.weights) - 1].T
        rows = feature_map.rows[: len(basis.spectrum)]
        draws = Draws(
            centres=feature_map.centres_at(width, len(rows)),
            instances=training.numbers()[rows],
            coefficients=sparse.csr_array(coefficients.astype(np.float32)),
            intercepts=weights[:, 0] * spec.fit_intercept,
            delta2=mode.delta2,
        )
        response = mode.left_out() if _fewest_groups(training) >= _FEWEST_GROUPS else mode.response
        pooling = calibrate(response, training, candidate.supervision, spec.pooling)
        return PaperPosterior(settings, draws, pooling)


def _parts(training: Training) -> list[Training]:
    """Return the bags of each block, without their features."""
    bare = replace(training.bags, features=np.empty((len(training.known), 0)))
    return [replace(training, bags=bare).select(mask) for mask in cut(training)]


def _fewest_groups(training: Training) -> int:
    if training.has_proportions:
        return len(set(training.groups)) - 1
    return min(len(set(training.groups[training.label == label])) for label in (0, 1))


def _whole(count: float) -> int:
    return max(round(count), 1)
