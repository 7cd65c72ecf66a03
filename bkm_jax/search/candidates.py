"""Fits candidate models at their modes, and records what each says of left-out bags."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse
from scipy.special import log_ndtr, ndtr

from bkm_jax.data.training import Training
from bkm_jax.model.prior import Prior
from bkm_jax.model.settings import Settings
from bkm_jax.model.supervision import UNKNOWN
from bkm_jax.posterior.draws import Draws
from bkm_jax.posterior.pooling import METHODS, Pooling
from bkm_jax.search import priors
from bkm_jax.search.basis import Basis
from bkm_jax.search.blocks import Blocks, cut
from bkm_jax.search.likelihood import Likelihood
from bkm_jax.search.mode import Mode, find_mode
from bkm_jax.search.request import Request
from bkm_jax.search.space import Space
from bkm_jax.search.terms import Sum


class Candidate(NamedTuple):
    """A point of the search."""

    standardize: bool | str
    width: float
    """In units of `Space.unit`."""
    supervision: Any
    """A `Supervision`, or for a regressor a `Measurement`."""
    ridge: float | None
    """With `amplitude`, sets the prior's ε and ν. None for their default rule."""
    amplitude: float

    @property
    def line(self) -> tuple[bool | str, float, Any]:
        """All but the prior."""
        return self[:3]


@dataclass(frozen=True)
class Trial:
    """A candidate's record."""

    candidate: Candidate
    evidence: float
    """The log evidence, or NaN if it rests on labels that were only assumed."""
    links: np.ndarray
    """(methods, bags): each bag's `Pooling.link` under each of `METHODS`, when it is left out."""
    shares: np.ndarray
    """(bags,) its expected share of positives, likewise."""
    instance_loss: float
    """The log loss of the labels that are known in bags other than negative ones, likewise."""


Design = Callable[[Any], Blocks]
"""`Basis.design`, remembered."""
Finished = tuple[Any, Settings, Draws]
"""A kept candidate's record, and its model."""


def can_leave_out(training: Training) -> bool:
    """Whether there are enough groups of bags to learn anything from leaving one out."""
    if training.has_proportions or training.has_values:
        return len(set(training.groups)) >= 4
    return min(len(set(training.groups[training.label == label])) for label in (0, 1)) >= 3


class Fitter:
    """Fits candidates to one set of bags, none of them empty, which may be a sample of `whole`."""

    def __init__(self, request: Request, training: Training, whole: Training) -> None:
        self.request, self.training, self.whole = request, training, whole
        self.leaves_out = can_leave_out(training)
        bare = replace(training.bags, features=np.empty((len(training.known), 0)))
        self._parts = [replace(training, bags=bare).select(mask) for mask in cut(training)]
        # On large data these take much memory, and little of the time.
        self._likelihoods = lru_cache(None if len(self._parts) == 1 else 1)(self._make_likelihoods)

    def screen(
        self, space: Space, count: float, basis: Basis, design: Design, alike: Sequence[Candidate]
    ) -> Iterator[Any]:
        """Try candidates of one width, given its basis, under a prior of `count` centres."""
        starts: dict[tuple, np.ndarray] = {}
        for candidate in alike:
            prior = self._prior(space, count, basis, candidate)
            # A larger amplitude starts from the mode of the one before.
            key = candidate.supervision, candidate.ridge
            mode = self._mode(basis, design(prior.epsilon), candidate, prior, starts.get(key))
            starts[key] = mode.weights
            yield self._record(candidate, mode)

    def finish(
        self,
        space: Space,
        count: float,
        basis: Basis,
        design: Design,
        candidate: Candidate,
        num_draws: int,
        seed: int,
    ) -> Finished:
        """Fit a candidate that is to be kept. The result depends only on its `Settings`."""
        request, width = self.request, candidate.width
        prior = self._prior(space, count, basis, candidate)
        candidate, prior, mode = self._settle(basis, design(prior.epsilon), candidate, prior)
        settings = Settings(
            supervision=candidate.supervision,
            standardize=space.standardize,
            kernel_width=space.width(width),
            prior=prior,
            kernel=request.kernel,
            fit_intercept=request.fit_intercept,
            ranks=space.ranks,
            scaling=space.scaling(width),
        )
        rng, rows = np.random.default_rng([seed, 2]), space.rows[: len(basis.spectrum)]
        weights = mode.draw(self._likelihoods(candidate.supervision, True), num_draws, rng)
        coefficients = weights[:, 1:] @ basis.vectors[:, : len(mode.weights) - 1].T
        draws = Draws(
            centres=space.centres_at(width, len(rows)),
            instances=self.training.numbers()[rows],
            coefficients=sparse.csr_array(coefficients.astype(np.float32)),
            intercepts=weights[:, 0] * request.fit_intercept,
            delta2=mode.delta2,
        )
        return self._record(candidate, mode), settings, draws

    def _make_likelihoods(self, supervision: Any, by_instance: bool = False) -> list[Sum]:
        return [Likelihood(part, supervision, by_instance, weighted=True) for part in self._parts]

    def _settle(
        self, basis: Basis, design: Blocks, candidate: Candidate, prior: Prior
    ) -> tuple[Candidate, Prior, Mode]:
        """Find the mode with care. Return it with the candidate and prior that it is for."""
        assert prior.nu
        # Under a tighter prior the posterior has fewer false modes.
        start = self._mode(basis, design, candidate, replace(prior, nu=prior.nu / 9), None)
        return candidate, prior, self._mode(basis, design, candidate, prior, start.weights)

    def _prior(self, space: Space, count: float, basis: Basis, candidate: Candidate) -> Prior:
        prior = priors.with_count(self.request, count, self.training.num_instances)
        if candidate.ridge is not None:
            return priors.with_scale(prior, basis, candidate.ridge, candidate.amplitude)
        return priors.with_default_scale(prior, self.request, self.whole, space, candidate.width)

    def _mode(
        self,
        basis: Basis,
        design: Blocks,
        candidate: Candidate,
        prior: Prior,
        start: np.ndarray | None,
    ) -> Mode:
        likelihoods = self._likelihoods(candidate.supervision)
        return find_mode(basis, design, likelihoods, prior, self.request.fit_intercept, start)

    def _record(self, candidate: Candidate, mode: Mode) -> Any:
        training, bags = self.training, self.training.bags
        response = mode.left_out() if self.leaves_out else mode.response
        chance = ndtr(response)
        pooled = {method: Pooling(method).pool(chance, bags) for method in METHODS}
        links = np.array([Pooling(method).link(pooled[method]) for method in METHODS], np.float32)
        rows = (training.known != UNKNOWN) & np.repeat(training.label != 0, bags.sizes)
        margins = response[rows] * (2 * training.known[rows] - 1)
        # Counted instance by instance, assumed labels would make the evidence far too sure.
        num_terms = sum(len(part.likelihood.sizes) for part in mode.parts)
        is_sound = num_terms <= len(bags) or training.has_proportions
        evidence = mode.evidence if is_sound or not self.leaves_out else np.nan
        loss = -log_ndtr(np.maximum(margins, -4)).sum() if self.leaves_out else 0.0
        return Trial(candidate, evidence, links, pooled["mean"], loss)
