"""The draws of the pooled model, and the scores that they give new bags."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np

from bkm_jax.data.bag_array import BagArray
from bkm_jax.model.kernels import Kernel
from bkm_jax.model.products import in_threads
from bkm_jax.model.types import Matrix
from bkm_jax.outcomes.classes import Classes
from bkm_jax.outcomes.grades import Grades, steepness
from bkm_jax.outcomes.outcome import Outcome
from bkm_jax.pooled.bag_terms import BagTerms, Summaries
from bkm_jax.pooled.basis import Basis
from bkm_jax.pooled.parameters import NUM_LINEAR, Coefficients, is_mean
from bkm_jax.pooled.scores import SizeScale, bag_scores, log_noise
from bkm_jax.posterior.classifier import DrawBatches, Posterior
from bkm_jax.posterior.diagnostics import describe_settings

# Values (instances times draws) computed at a time, so that they fit in a processor's cache.
_BLOCK_CELLS = 2**18
# The fewest instances in such a block, lest Python's overhead dominate when there are many draws.
_MIN_BLOCK_INSTANCES = 64
# About this many instances make one task for a thread, which bounds the memory that it needs.
_BATCH_INSTANCES = 1024
# Values (64 MB) that a batch may keep, rather than multiply them out again.
_MAX_KEPT_CELLS = 2**24
# A stand-in for −∞ among sharpened values. Unlike −∞, it can be subtracted from itself.
_ABSENT = -1e30
# The floor on an exponent, which keeps its exponential a normal float32 above zero.
_MIN_EXPONENT = -80


class PooledDraws(NamedTuple):
    """The stored draws. Arrays have a row for each output of the first draw, then of the next."""

    coefficients: Coefficients
    """`of_functions` and `of_bags` are float16, which halves a saved model."""
    centre: np.ndarray
    """The mean pooled value of the training bags."""
    missed: np.ndarray
    """A draw of the bag kernel's part that its directions miss, per unit of standard deviation."""

    def take(self, rows: np.ndarray | slice) -> "PooledDraws":
        coefficients = Coefficients(*(field[rows] for field in self.coefficients))
        return PooledDraws(coefficients, self.centre[rows], self.missed[rows])

    def mean(self, num_outputs: int) -> "PooledDraws":
        """Return the mean over the draws, with a row for each output."""
        *coefficients, centre, missed = (
            field.reshape(-1, num_outputs, *field.shape[1:]).mean(axis=0, dtype=float)
            for field in (*self.coefficients, self.centre, self.missed)
        )
        return PooledDraws(Coefficients(*coefficients), centre, missed)


class ProjectedBags(NamedTuple):
    """Bags, none of them empty, in the model's basis."""

    points: list[Matrix]
    """The instances under each view."""
    functions: np.ndarray
    """(instances, functions) float32."""
    sizes: np.ndarray
    covariates: np.ndarray | None
    sharpened: list[tuple[slice, np.ndarray]] | None = None
    """The blocks of sharpened values, if `with_cached_values` has kept them."""


@dataclass(frozen=True)
class PooledPosterior(Posterior):
    """What classifiers and regressors of the pooled model share."""

    basis: Basis
    bag_terms: BagTerms
    size_scale: SizeScale
    outcome: Outcome
    draws: PooledDraws
    num_outputs: int
    mode: PooledDraws | None
    """Under Laplace's approximation, the mode. The draws' scores are then centred on the mode's,
    since a Gaussian around it would lift every maximum above what was fitted."""
    settings: dict[str, Any]
    """The arguments that ask for this model again."""
    findings: dict[str, Any]
    """What `summary` says of the posterior."""
    left_out: dict[str, float]

    @property
    def num_draws(self) -> int:
        return len(self.draws.centre) // self.num_outputs

    @property
    def is_sampled(self) -> bool:
        return self.mode is None

    @property
    def kernel(self) -> Kernel:
        return self.basis.kernel

    @property
    def centre_instances(self) -> np.ndarray:
        return self.basis.instances

    @cached_property
    def mean(self) -> PooledDraws:
        return self.draws.mean(self.num_outputs)

    # Cached properties are left out of a pickle.
    def __getstate__(self) -> dict[str, Any]:
        return {
            name: value for name, value in vars(self).items() if name not in ("columns", "mean")
        }

    def nearest_centre(self, features: Matrix) -> np.ndarray:
        return self.basis.nearest_centre(features)

    def setting(self, name: str) -> Any:
        return self.settings[name]

    def heading(self, chosen: tuple[str, ...], shape: tuple[int, ...]) -> dict[str, Any]:
        lines = {"model": "pooled, by Hamiltonian Monte Carlo" if self.is_sampled else "pooled"}
        for name, value in describe_settings(self).items():
            is_learned = name in chosen and name != "supervision"
            lines[name] = f"{value} (learned)" if is_learned else f"{value}"
        laplace = f"{shape[0] * shape[1]} from Laplace's approximation"
        draws = f"{shape[0]} chains of {shape[1]}" if self.is_sampled else laplace
        return lines | self.findings | {"draws": draws}

    def with_kernel(self, kernel: Kernel) -> Self:
        return replace(self, basis=self.basis._replace(kernel=kernel))

    def parts(self, bags: BagArray, num_outputs: int = 1) -> Iterator[BagArray]:
        return super().parts(bags, self.num_outputs)

    def project(self, bags: BagArray) -> ProjectedBags:
        """Project bags onto the basis, leaving out any that are empty."""
        points = self.basis.points(bags.features)
        covariates = None if bags.covariates is None else bags.covariates[bags.sizes > 0]
        return ProjectedBags(points, self.basis(points), bags.sizes[bags.sizes > 0], covariates)

    def with_cached_values(self, projected: ProjectedBags) -> ProjectedBags:
        """Keep the instances' values for a caller that passes over them often, if they are few."""
        is_few = len(projected.functions) * len(self.columns.centre) <= _MAX_KEPT_CELLS
        if not is_few or is_mean(self.columns.coefficients.sharpness):
            return projected
        return projected._replace(sharpened=list(self._sharpened(projected)))

    def log_noise(self, sizes: np.ndarray) -> np.ndarray:
        """Return (draws, bags, 1): the log of the scale of each bag's noise."""
        return log_noise(self.size_scale(sizes), self.draws.coefficients).T[..., None].astype(float)

    def covariate_draws(self) -> np.ndarray:
        """Return (draws, covariates, outputs) effects: log odds, log hazards or numbers."""
        coefficients = self.draws.coefficients
        effects = coefficients.of_linear[:, NUM_LINEAR:].reshape(*self._shape, -1).astype(float).mT
        if isinstance(self.outcome, Grades):
            return effects * steepness(coefficients.log_noise)[:, None, None]
        if isinstance(self.outcome, Classes):
            return effects - effects[..., :1]
        return effects * getattr(self.outcome, "unit", 1)

    def by_batch(
        self, bags: BagArray, compute: Callable[[BagArray], np.ndarray], axis: int
    ) -> np.ndarray:
        """Apply a function to batches of bags in several threads, and concatenate the results."""
        max_bags = max(4 * _BLOCK_CELLS // len(self.draws.centre), 1)
        return np.concatenate(in_threads(compute, bags.stretches(_BATCH_INSTANCES, max_bags)), axis)

    def by_sorted_batch(
        self, bags: BagArray, compute: Callable[[BagArray], np.ndarray]
    ) -> np.ndarray:
        """Do as `by_batch` does, for results whose second axis runs over the bags.

        BLAS rounds a row according to its place in a matrix. So the bags are sorted first, and the
        order in which they were given changes no result.
        """
        order = np.argsort(bags.sum(np.abs(bags.features).sum(axis=1)), kind="stable")
        return self.by_batch(bags.reordered(order), compute, axis=1)[:, np.argsort(order)]

    def scores(self, projected: ProjectedBags) -> np.ndarray:
        """Return the (draws, bags, outputs) scores."""
        if not len(projected.sizes):
            return np.zeros((self.num_draws, 0, self.num_outputs), np.float32)
        summaries = Summaries.of(self.basis, projected.points, projected.functions, projected.sizes)
        coefficients = self.columns.coefficients
        if is_mean(coefficients.sharpness):
            pooled = summaries.of_functions @ coefficients.of_functions.T
        else:
            log_sizes = np.log(projected.sizes, dtype=np.float32)[:, None]
            pooled = self._log_sum_exp(projected)[0] - log_sizes
            pooled /= coefficients.sharpness
        linear = self.size_scale(projected.sizes, projected.covariates)
        return self._scores(pooled, summaries, linear)

    def scores_without_each(self, projected: ProjectedBags) -> Iterator[tuple[slice, np.ndarray]]:
        """Yield slices of instances, each with the scores of their bags without them.

        The scores are (draws, instances, outputs). For a lone instance they are finite, and mean
        nothing.
        """
        linear = self.size_scale(np.maximum(projected.sizes - 1, 1), projected.covariates)
        linear = np.repeat(linear, projected.sizes, axis=0)
        of_features, means = Summaries.without_each(
            self.basis, projected.points, projected.functions, projected.sizes
        )
        coefficients = self.columns.coefficients
        if is_mean(coefficients.sharpness):
            blocks: DrawBatches = (
                (block, means[block] @ coefficients.of_functions.T)
                for block in self._blocks(projected)
            )
        else:
            blocks = self._pooled_without_each(projected)
        for rows, pooled in blocks:
            summaries = Summaries([summary[rows] for summary in of_features], means[rows])
            yield rows, self._scores(pooled, summaries, linear[rows])

    def _pooled_without_each(self, projected: ProjectedBags) -> Iterator[tuple[slice, np.ndarray]]:
        """Yield slices of instances, with the pooled value of the rest of each instance's bag."""
        owners = np.repeat(np.arange(len(projected.sizes)), projected.sizes)
        totals, highest = self._log_sum_exp(projected)
        # Subtracting the highest value from the whole sum would leave only rounding error, so the
        # sum without it is taken afresh.
        without_top = self._log_sum_exp(projected, highest)[0]
        ties = np.zeros_like(highest)
        for rows, values in self._sharpened(projected):
            present, starts = np.unique(owners[rows], return_index=True)
            ties[present] += np.add.reduceat(values == highest[owners[rows]], starts, dtype="f4")
        # Any other instances that tie for the top are added back. With none, this term vanishes.
        other_ties = highest + np.log(np.maximum(ties - 1, 1e-38)) - 1e4 * (ties < 2)
        without_top = np.logaddexp(without_top, other_ties)
        for rows, values in self._sharpened(projected):
            bags = owners[rows]
            rest_sizes, log_totals = np.maximum(projected.sizes[bags] - 1, 1), totals[bags]
            # Only the top instance can have a share above ½. The cap keeps its logarithm finite.
            rest = log_totals + np.log1p(-np.minimum(np.exp(values - log_totals), 0.75))
            is_top = (values == highest[bags]) & (projected.sizes[bags, None] > 1)
            rest = np.where(is_top, without_top[bags], rest)
            rest -= np.log(rest_sizes, dtype="f4")[:, None]
            yield rows, rest / self.columns.coefficients.sharpness

    def values(self, projected: ProjectedBags) -> Iterator[tuple[slice, np.ndarray]]:
        """Yield slices of instances, with their values as (instances, draws, outputs) float32."""
        columns = self.columns.coefficients.of_functions[: len(self.draws.centre)]
        for rows in self._blocks(projected):
            yield rows, (projected.functions[rows] @ columns.T).reshape(-1, *self._shape)

    @property
    def _shape(self) -> tuple[int, int]:
        return self.num_draws, self.num_outputs

    @cached_property
    def columns(self) -> PooledDraws:
        """The draws and then any mode, in float32. Each row gives a column of values or scores."""
        records = [self.draws] if self.mode is None else [self.draws, self.mode]
        coefficients, centres, missed = zip(*records, strict=True)
        fields = [*zip(*coefficients, strict=True), centres, missed]
        *joined, centre, missed = (np.concatenate(parts, dtype=np.float32) for parts in fields)
        return PooledDraws(Coefficients(*joined), centre, missed)

    def _blocks(self, projected: ProjectedBags) -> Iterator[slice]:
        size = max(_BLOCK_CELLS // len(self.draws.centre), _MIN_BLOCK_INSTANCES)
        return (slice(start, start + size) for start in range(0, len(projected.functions), size))

    def _sharpened(self, projected: ProjectedBags) -> Iterator[tuple[slice, np.ndarray]]:
        """Yield slices of instances, with (instances, columns) values times the sharpness."""
        if projected.sharpened is not None:
            # Callers overwrite the values.
            yield from ((rows, values.copy()) for rows, values in projected.sharpened)
            return
        coefficients = self.columns.coefficients
        for rows in self._blocks(projected):
            values = projected.functions[rows] @ coefficients.of_functions.T
            yield rows, np.multiply(values, coefficients.sharpness, out=values)

    def _log_sum_exp(
        self, projected: ProjectedBags, excluded: np.ndarray | None = None
    ) -> tuple[np.ndarray, ...]:
        """Return log Σ exp of the sharpened values and their maximum, each (bags, columns).

        Values equal to their bag's entry in `excluded` are left out.
        """
        owners = np.repeat(np.arange(len(projected.sizes)), projected.sizes)
        highest = np.full((len(projected.sizes), len(self.columns.centre)), _ABSENT, np.float32)
        totals = np.zeros_like(highest)
        for rows, values in self._sharpened(projected):
            present, starts = np.unique(owners[rows], return_index=True)
            for bag, bag_values in zip(present, np.split(values, starts[1:]), strict=True):
                if excluded is not None:
                    bag_values[bag_values == excluded[bag]] = _ABSENT
                top = np.maximum(highest[bag], bag_values.max(axis=0))
                np.maximum(bag_values - top, _MIN_EXPONENT, out=bag_values)
                np.exp(bag_values, out=bag_values)
                totals[bag] = totals[bag] * np.exp(highest[bag] - top) + bag_values.sum(axis=0)
                highest[bag] = top
        return highest + np.log(totals), highest

    def _scores(self, pooled: np.ndarray, summaries: Summaries, linear: np.ndarray) -> np.ndarray:
        """Return (draws, bags, outputs) scores, given (bags, columns) pooled values."""
        coefficients, centre, missed = self.columns
        features, missed_spread = self.bag_terms(self.basis.kernel, summaries)
        inner = pooled - centre + features @ coefficients.of_bags.T
        inner += np.outer(missed_spread, missed)
        scores = bag_scores(inner, linear, coefficients)
        scores = scores.reshape(len(linear), -1, self.num_outputs).swapaxes(0, 1)
        if self.mode is None:
            return scores
        return self.outcome.around_mode(scores[-1], scores[:-1] - scores[:-1].mean(axis=0))
