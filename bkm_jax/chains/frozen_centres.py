"""Fixes the centres of Gibbs chains that do not agree: the union of those in some of their states.

Each state has a normal prior on its own centres' coefficients. The prior on the union is the normal
one with the mean of those covariances. So f keeps its prior variance, and a centre that every state
has keeps its whole share of it.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import linalg, sparse

from bkm_jax.chains.schedule import Record
from bkm_jax.data.training import Training
from bkm_jax.model.products import in_threads
from bkm_jax.model.settings import Settings
from bkm_jax.model.shapes import pad, round_up
from bkm_jax.posterior.draws import Draws
from bkm_jax.sampler.algebra import EVERY_ROW, ROUNDINGS
from bkm_jax.sampler.frozen import Coordinates, FrozenProblem
from bkm_jax.sampler.layout import Layout
from bkm_jax.sampler.platforms import wants_gpu_forms
from bkm_jax.search.likelihood import Likelihood

# States are added until the union has so many centres, or its columns so many values. Each of the
# first four chains gives one in any case.
_MOST_CENTRES, _MOST_CELLS, _FEWEST_STATES = 1024, 2**26, 4
# They are taken from so many evenly spaced sweeps of each chain.
_SWEEPS = 16
# The first step size. The posterior is about standard normal.
_STEP_SIZE = 0.2
# Kernel values are made for so many instances at a time.
_BLOCK = 2048


def chosen_states(record: Record, num_instances: int) -> np.ndarray:
    """Return the states whose centres are kept, numbered chain after chain, the latest first."""
    num_chains, length = record["intercept"].shape
    sweeps = np.unique(np.linspace(length - 1, 0, _SWEEPS, dtype=int))[::-1]
    # Far-apart sweeps come early, since neighbouring ones have much the same centres.
    sweeps = sweeps[np.argsort([f"{at:04b}"[::-1] for at in range(len(sweeps))])]
    states = (sweeps[:, None] + length * np.arange(num_chains)[None]).ravel()
    centres, most = record["centres"].reshape(num_chains * length, -1), _MOST_CELLS / num_instances
    union: set[int] = set()
    for count, state in enumerate(states):
        union |= set(centres[state].tolist())
        if count >= _FEWEST_STATES and len(union) > min(_MOST_CENTRES, most):
            return states[:count]
    return states


@dataclass(frozen=True)
class FrozenCentres:
    """The model given some centres, and the way between its positions and the paper's β."""

    states: Draws
    """Those whose centres are kept."""
    to_coefficients: np.ndarray
    """(centres, functions): β for a unit weight on each basis function."""
    coordinates: Coordinates
    starts: np.ndarray
    """(states, functions + 2): the position of each state."""

    @classmethod
    def of(
        cls, states: Draws, log_delta2: np.ndarray, settings: Settings, sample: Training
    ) -> "FrozenCentres":
        """The Gram matrix and the curvature come from a `sample` that stands for all the bags."""
        prior: Any = settings.prior
        gram, bending = _gram_and_curvature(states, settings, sample)
        root = linalg.cholesky(_mean_covariance(gram, states.coefficients, prior.epsilon), True)

        # Given the weights, the intercept is left with what they cannot explain.
        scale = prior.intercept_scale * settings.fit_intercept
        variance, coupling = 1 / (1 + scale**2 * bending[-1, -1]), scale * bending[-1, :-1] @ root
        rest = root.T @ bending[:-1, :-1] @ root - variance * np.outer(coupling, coupling)
        curvatures, turn = linalg.eigh(rest, driver="evd")
        curvatures, following = curvatures.clip(0), variance * coupling @ turn
        middle = np.median(log_delta2)
        settled = np.sum(curvatures / (curvatures + np.exp(-middle)))
        spread, size = min((2 / (prior.mu + settled)) ** 0.5, 1), round_up(len(root), 64, 8)

        weights = (
            linalg.solve_triangular(root, states.coefficients.T.toarray(), lower=True).T @ turn
        )
        levels = (states.intercepts / (scale or 1) + weights @ following) / variance**0.5
        scaled = weights * np.sqrt(curvatures + np.exp(-log_delta2)[:, None])
        # Padding follows its prior, and a start at its centre would be far from typical.
        spare = np.random.default_rng(0).standard_normal((len(states), size - len(root)))
        starts = np.column_stack([scaled, spare, levels, (log_delta2 - middle) / spread])
        values = pad(curvatures, size), pad(following, size), variance**0.5, scale, (middle, spread)
        coordinates = Coordinates(*(np.asarray(one, "f4") for one in (*values, prior.mu, prior.nu)))
        return cls(states, pad((root @ turn).T, size).T, coordinates, starts.astype(np.float32))

    def problem(
        self, settings: Settings, features: Any, layout: Layout, axis_name: str | None
    ) -> FrozenProblem:
        """Return the chains' input, for one device's bags."""
        own, transform = self.coordinates, self.to_coefficients.astype(np.float32)
        functions = np.zeros((len(layout.known), transform.shape[1]), np.float32)

        def fill(start: int) -> None:
            columns = _columns(self.states, settings, features[start : start + _BLOCK])
            # Taking out the means keeps the float32 product accurate.
            means = columns.mean(axis=0)
            level = means @ self.to_coefficients - own.intercept_scale * own.following
            functions[start : start + len(columns)] = (columns - means) @ transform + level

        in_threads(fill, range(0, features.shape[0], _BLOCK))
        lengths = np.float32(_STEP_SIZE), np.int32(8)
        return FrozenProblem(functions, layout, own, *lengths, wants_gpu_forms(), axis_name)

    def as_gibbs_record(self, record: Record) -> Record:
        """Turn the chains' positions into what the moving chains record."""
        shape, count = record["acceptance"].shape, len(self.states.instances)
        positions = record["position"].reshape(-1, record["position"].shape[2]).astype(float)
        weights, intercept, log_delta2 = (
            np.reshape(own, (*shape, *np.shape(own[0])))
            for own in zip(*map(self.coordinates.parameters, positions), strict=True)
        )
        return {
            "centres": np.broadcast_to(self.states.instances, (*shape, count)),
            "coefficients": np.float32(weights @ self.to_coefficients.T),
            "intercept": intercept * self.coordinates.intercept_scale,
            "log_delta2": log_delta2,
            "num_active": np.full(shape, count, np.int32),
            **{name: np.zeros(shape, np.int32) for name in ("num_proposed", "num_flips")},
            **{name: np.zeros(shape, bool) for name in ("pool_full", "factorization_failed")},
            **{name: record[name] for name in ("log_likelihood", "acceptance", "num_leaps")},
        }


def _columns(states: Draws, settings: Settings, features: Any) -> np.ndarray:
    points = settings.scaling.points(settings.rank(features))
    return settings.kernel.profile(settings.kernel.pairs(states.centres, points))


def _gram_and_curvature(
    states: Draws, settings: Settings, sample: Training
) -> tuple[np.ndarray, np.ndarray]:
    """Return ΨᵀΨ and the log-likelihood's curvature, each with a last row for the intercept."""
    features = sample.bags.features
    likelihood = Likelihood(sample, settings.supervision, by_instance=True)
    some = states.take(np.arange(min(len(states), 8))).responses(settings, settings.rank(features))
    # As for the moving chains, the gradient's size stands for the curvature.
    pulls = np.mean([np.abs(likelihood.gradient(f)) for f in np.hstack([f for _, f in some])], 0)
    counts = np.repeat(sample.stands_for(), sample.bags.sizes)
    totals = np.zeros((2, *[len(states.instances) + 1] * 2))
    for rows in (slice(at, at + _BLOCK) for at in range(0, len(pulls), _BLOCK)):
        columns = _columns(states, settings, features[rows])
        columns = np.column_stack([columns, np.ones(len(columns))])
        for total, weights in zip(totals, (counts, counts * pulls), strict=True):
            scaled = columns * np.sqrt(weights[rows])[:, None]
            total += scaled.T @ scaled
    return totals[0], totals[1] + EVERY_ROW * np.average(pulls, weights=counts) * totals[0]


def _mean_covariance(
    gram: np.ndarray, coefficients: sparse.csr_array, epsilon: float
) -> np.ndarray:
    """Return the mean of (G + εI)⁻¹ over the states, each on its own centres."""
    varying = gram.diagonal() - gram[-1] ** 2 / gram[-1, -1]
    ridges = np.maximum(epsilon, ROUNDINGS * np.finfo(np.float32).eps * varying)
    total = np.zeros((len(gram) - 1,) * 2)
    for own in np.split(coefficients.indices, coefficients.indptr[1:-1]):
        total[np.ix_(own, own)] += np.linalg.inv(gram[np.ix_(own, own)] + np.diag(ridges[own]))
    return (total + total.T) / (2 * coefficients.shape[0])
