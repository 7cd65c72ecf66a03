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
from bkm_jax.model.thresholds import (
    HALVE_SCREEN_ABOVE_INSTANCES,
    MIN_LEFT_OUT_GROUPS,
    SCREEN_SAMPLE_INSTANCES,
)
from bkm_jax.posterior.draws import Draws
from bkm_jax.posterior.paper import PaperPosterior
from bkm_jax.search import priors
from bkm_jax.search.basis import Basis
from bkm_jax.search.blocks import partition
from bkm_jax.search.calibration import calibrate
from bkm_jax.search.feature_map import FeatureMap, Subsample, is_in_memory
from bkm_jax.search.grid import Candidate
from bkm_jax.search.likelihood import Likelihood
from bkm_jax.search.mode import find_mode

# Centres of a mode that is itself the answer. Chains move their centres to where they are needed.
# A mode cannot, so it takes more of them.
_LAPLACE_CENTRES = 256
# Centres for screening, halved on larger data. Fewer are quicker, and judge the kernels less well.
_SCREENING_CENTRES = 128
# Bags of each class that screening keeps, even beyond its budget of instances, so that the
# candidates are not compared on only a few labels.
_MIN_BAGS_PER_CLASS = 16
# The same number for very large bags, of which the usual number would take too long.
_MIN_LARGE_BAGS_PER_CLASS = 8
# Between those two, a class keeps the bags that hold this multiple of the budget of instances.
_BUDGET_MULTIPLE = 4
# The divisor of ν for a first, tighter fit, whose posterior has fewer false modes.
_TIGHTENING = 9

# The rest are estimates of the bytes that the search takes for each instance.
# Bytes per feature, for the scaled copies of the features.
_BYTES_PER_FEATURE = 20
# Bytes per centre, when all the kernel columns are in memory.
_BYTES_PER_CENTRE = 28
# Bytes per centre in each thread, for the one part of large data that it is working on.
_PART_BYTES_PER_CENTRE = 20
# Bytes in each thread, for the likelihood's arrays over all parts.
_THREAD_BYTES = 250
# Bytes per centre in temporary files, which hold two float32 matrices.
_SCRATCH_BYTES_PER_CENTRE = 8


def required_bytes(training: Training) -> tuple[int, int]:
    """Return about how many bytes the search takes, in memory and in temporary files."""
    size, width = len(training.known), training.bags.stored_width
    if is_in_memory(training):
        return size * (_BYTES_PER_FEATURE * width + _BYTES_PER_CENTRE * _LAPLACE_CENTRES), 0
    part_sizes = [training.bags.sizes[mask].sum() for mask in partition(training)]
    per_thread = max(part_sizes) * _PART_BYTES_PER_CENTRE * _LAPLACE_CENTRES + size * _THREAD_BYTES
    memory = SCREEN_SAMPLE_INSTANCES * _BYTES_PER_FEATURE * width + count_threads() * per_thread
    scratch = size * _SCRATCH_BYTES_PER_CENTRE * _LAPLACE_CENTRES if len(part_sizes) > 1 else 0
    return int(memory), scratch


class Candidates:
    """Screens candidates on a sample of the bags, and fits the winner to all of them.

    Attributes
    ----------
    training
        The bags that are not empty. If there are too few groups to calibrate on, each bag is made
        a group by itself.
    sample
        The part of `training` on which candidates are screened.
    grouped_sample
        The same bags, with the groups that the user gave.
    feature_maps
        A `FeatureMap` for each value of `standardize` that is tried.
    """

    def __init__(self, spec: ModelSpec, training: Training, seed: int, for_chains: bool) -> None:
        self.spec, self.seed = spec, seed
        training = training.select(training.bags.sizes > 0)
        groups = training.groups
        if _groups_in_rarer_class(training) < MIN_LEFT_OUT_GROUPS:
            training = replace(training, groups=np.arange(len(training.bags)))
        budget = max(SCREEN_SAMPLE_INSTANCES, len(training.known) // 10)
        affordable = _BUDGET_MULTIPLE * budget // training.bags.sizes.mean()
        min_bags = int(np.clip(affordable, _MIN_LARGE_BAGS_PER_CLASS, _MIN_BAGS_PER_CLASS))
        self.training, self.sample = training, training.sample(budget, min_bags, seed)
        is_sampled = np.isin(training.first, self.sample.first)
        self.grouped_sample = replace(self.sample, groups=groups[is_sampled])
        self._sample_rows = (
            slice(None) if is_sampled.all() else np.repeat(is_sampled, training.bags.sizes)
        )
        total, prior = training.num_instances, spec.prior
        self._num_centres = self._num_screening_centres = spec.expected_active(total)
        # A prior that the user has scaled holds only for the number of centres it was meant for.
        if not (spec.num_active or prior.a or prior.b or prior.epsilon or prior.nu):
            is_large = len(self.sample.known) > HALVE_SCREEN_ABOVE_INSTANCES
            limit = priors.MAX_CENTRE_SHARE * total
            self._num_screening_centres = min(_SCREENING_CENTRES // (2 if is_large else 1), limit)
            if not for_chains:
                self._num_centres = min(_LAPLACE_CENTRES, limit)
        count = _round_count(max(self._num_centres, self._num_screening_centres))
        kinds = spec.standardizations(training.bags.features)
        subsample = Subsample.of(training, count, seed)
        maps = in_threads(lambda kind: FeatureMap(spec, subsample, kind, count, seed), kinds)
        self.feature_maps = dict(zip(kinds, maps, strict=True))
        self._pairs = cache(
            lambda kind: self.feature_maps[kind].pairs(
                self.sample, self._sample_rows, _round_count(self._num_screening_centres)
            )
        )

    def screen(self, candidates: Sequence[Candidate], sample: Training) -> dict[Candidate, float]:
        """Return each candidate's log evidence on `sample`. Any that overflows is omitted."""
        parts = _parts(sample)
        likelihoods = cache(lambda rule: [Likelihood(part, rule, weighted=True) for part in parts])

        def screen_kernel(kernel: tuple[bool | str, float]) -> dict[Candidate, float]:
            standardize, width = kernel
            profile = partial(self.spec.kernel.profile, factor=width)
            try:
                basis = Basis(self._pairs(standardize).map(profile), sample.num_instances)
            except FloatingPointError:
                return {}
            design, evidence = cache(basis.design), {}
            for candidate in candidates:
                if candidate.kernel != kernel:
                    continue
                prior = priors.fill_in(self.spec, self._num_screening_centres, basis, candidate)
                terms, fit_intercept = likelihoods(candidate.supervision), self.spec.fit_intercept
                mode = find_mode(basis, design(prior.epsilon), terms, prior, fit_intercept)
                evidence[candidate] = mode.log_evidence
            return evidence

        # The cache is filled first, so that no two threads compute the same distances.
        for standardize in {candidate.standardize for candidate in candidates}:
            self._pairs(standardize)
        kernels = dict.fromkeys(candidate.kernel for candidate in candidates)
        results = in_threads(screen_kernel, kernels)
        return {candidate: value for result in results for candidate, value in result.items()}

    def finish(self, candidate: Candidate, num_draws: int) -> PaperPosterior:
        """Fit a candidate to all the bags. The result depends only on its `Settings`."""
        spec, training, width = self.spec, self.training, candidate.width
        feature_map, parts = self.feature_maps[candidate.standardize], _parts(training)
        # The columns are rounded as they would be if the width were given, so that the same
        # settings start the same chains.
        pairs = feature_map.pairs(training, slice(None), _round_count(self._num_centres), width)
        try:
            basis = Basis(pairs.map(spec.kernel.profile), training.num_instances)
        except FloatingPointError:
            raise spec.kernel.overflow() from None
        prior = priors.fill_in(spec, self._num_centres, basis, candidate)
        assert prior.nu and prior.epsilon
        terms = [Likelihood(part, candidate.supervision, weighted=True) for part in parts]
        mode_under = partial(find_mode, basis, basis.design(prior.epsilon), terms)
        start = mode_under(replace(prior, nu=prior.nu / _TIGHTENING), spec.fit_intercept).position
        mode = mode_under(prior, spec.fit_intercept, start)
        settings = Settings(
            supervision=candidate.supervision,
            standardize=feature_map.standardize,
            kernel_width=feature_map.kernel_width(width),
            prior=prior,
            kernel=spec.kernel,
            fit_intercept=spec.fit_intercept,
            ranks=feature_map.ranks,
            scaling=feature_map.scaling(width),
        )
        by_instance = [
            Likelihood(part, candidate.supervision, by_instance=True, weighted=True)
            for part in parts
        ]
        positions = mode.draw(by_instance, num_draws, np.random.default_rng([self.seed, 2]))
        coefficients = positions[:, 1:] @ basis.vectors[:, : len(mode.position) - 1].T
        rows = feature_map.centre_rows[: len(basis.spectrum)]
        draws = Draws(
            centres=feature_map.centres_at(width, len(rows)),
            instances=training.numbers()[rows],
            coefficients=sparse.csr_array(coefficients.astype(np.float32)),
            intercepts=positions[:, 0] * spec.fit_intercept,
            delta2=mode.delta2,
        )
        can_leave_out = _groups_in_rarer_class(training) >= MIN_LEFT_OUT_GROUPS
        response = mode.left_out() if can_leave_out else mode.response
        pooling = calibrate(response, training, candidate.supervision, spec.pooling)
        return PaperPosterior(settings, draws, pooling)


def _parts(training: Training) -> list[Training]:
    """Return the bags of each block, without their features."""
    bare = replace(training.bags, features=np.empty((len(training.known), 0)))
    return [replace(training, bags=bare).select(mask) for mask in partition(training)]


def _groups_in_rarer_class(training: Training) -> int:
    """Count the groups of the class that has fewer. For proportions, count all groups but one."""
    if training.has_proportions:
        return len(set(training.groups)) - 1
    return min(len(set(training.groups[training.label == label])) for label in (0, 1))


def _round_count(count: float) -> int:
    return max(round(count), 1)
