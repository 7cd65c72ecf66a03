"""The draws of the pooled model, and the scores that they give new bags."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from bkm_jax.data.bag_array import BagArray
from bkm_jax.model.kernels import Kernel
from bkm_jax.model.products import in_threads
from bkm_jax.outcomes.classes import Classes
from bkm_jax.outcomes.grades import Grades, steepness
from bkm_jax.outcomes.outcome import Outcome
from bkm_jax.pooled.bag_terms import BagTerms, Summaries
from bkm_jax.pooled.basis import Basis
from bkm_jax.pooled.parameters import NUM_LINEAR, Coefficients, is_mean
from bkm_jax.pooled.scores import SizeScale, bag_scores, log_noise
from bkm_jax.posterior.classifier import Blocks, Posterior
from bkm_jax.posterior.diagnostics import describe_settings

# Values are worked out for so many instances and draws at a time, which fit in a processor's cache.
_BLOCK_CELLS = 2**18
# Each thread takes about so many instances at a time.
_STRETCH = 1024


class PooledDraws(NamedTuple):
    """Each array has a row for each output of the first draw, then of the second, and so on."""

    coefficients: Coefficients
    """The two large fields are float16, which halves a saved model."""
    centre: np.ndarray
    missed: np.ndarray
    """The bag kernel's value along all that its directions miss in a new bag, for unit spread."""

    def take(self, rows: Any) -> "PooledDraws":
        coefficients = Coefficients(*(field[rows] for field in self.coefficients))
        return PooledDraws(coefficients, self.centre[rows], self.missed[rows])

    def mean(self, num_outputs: int) -> "PooledDraws":
        """Return the mean over the draws, with a row for each output."""
        *coefficients, centre, missed = (
            field.reshape(-1, num_outputs, *field.shape[1:]).mean(axis=0, dtype=float)
            for field in (*self.coefficients, self.centre, self.missed)
        )
        return PooledDraws(Coefficients(*coefficients), centre, missed)


class Seen(NamedTuple):
    """Some bags, none of them empty, in the model's basis."""

    points: list[Any]
    functions: np.ndarray
    sizes: np.ndarray
    covariates: np.ndarray | None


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
    """Under Laplace's approximation, the mode. The draws' scores are then centred on its own,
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

    def __getstate__(self) -> dict[str, Any]:
        return {
            name: value for name, value in vars(self).items() if name not in ("columns", "mean")
        }

    def nearest_centre(self, features: Any) -> np.ndarray:
        return self.basis.nearest_centre(features)

    def setting(self, name: str) -> Any:
        return self.settings[name]

    def heading(self, chosen: tuple[str, ...], shape: tuple[int, ...]) -> dict[str, Any]:
        found = {"model": "pooled" + ", by Hamiltonian Monte Carlo" * self.is_sampled}
        for name, value in describe_settings(self).items():
            found[name] = f"{value}{' (learned)' * (name in chosen and name != 'supervision')}"
        around = f"{shape[0] * shape[1]} from Laplace's approximation"
        draws = f"{shape[0]} chains of {shape[1]}" if self.is_sampled else around
        return found | self.findings | {"draws": draws}

    def with_kernel(self, kernel: Kernel) -> Any:
        return replace(self, basis=self.basis._replace(kernel=kernel))

    def parts(self, bags: BagArray, num_outputs: int = 1) -> Iterator[BagArray]:
        return super().parts(bags, self.num_outputs)

    def see(self, bags: BagArray) -> Seen:
        """Put bags in the basis, less any that are empty."""
        points = self.basis.points(bags.features)
        covariates = None if bags.covariates is None else bags.covariates[bags.sizes > 0]
        return Seen(points, self.basis(points), bags.sizes[bags.sizes > 0], covariates)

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

    def by_stretch(self, bags: BagArray, compute: Any, axis: int) -> np.ndarray:
        """Join the results of a function of a few bags at a time, which runs in several threads."""
        most_bags = max(4 * _BLOCK_CELLS // len(self.draws.centre), 1)
        return np.concatenate(in_threads(compute, bags.stretches(_STRETCH, most_bags)), axis)

    def by_sorted_stretch(self, bags: BagArray, compute: Any) -> np.ndarray:
        """Do as `by_stretch` does, for results with a bag on each place of their second axis.

        BLAS rounds a row by its place. So the bags are sorted, and their order changes no result.
        """
        order = np.argsort(bags.sum(np.abs(bags.features).sum(axis=1)), kind="stable")
        return self.by_stretch(bags.reordered(order), compute, axis=1)[:, np.argsort(order)]

    def scores(self, seen: Seen) -> np.ndarray:
        """Return (draws, bags, outputs)."""
        if not len(seen.sizes):
            return np.zeros((self.num_draws, 0, self.num_outputs), np.float32)
        summaries = Summaries.of(self.basis, *seen[:3])
        coefficients = self.columns.coefficients
        if is_mean(coefficients.sharpness):
            pooled = summaries.of_functions @ coefficients.of_functions.T
        else:
            pooled = self._log_totals(seen)[0] - np.log(seen.sizes, dtype=np.float32)[:, None]
            pooled /= coefficients.sharpness
        return self._scores(pooled, summaries, self.size_scale(seen.sizes, seen.covariates))

    def scores_without_each(self, seen: Seen) -> Iterator[tuple[slice, np.ndarray]]:
        """Yield instances, with the (draws, instances, outputs) scores of the rest of their bags.

        The scores for a lone instance are finite, and mean nothing.
        """
        linear = self.size_scale(np.maximum(seen.sizes - 1, 1), seen.covariates)
        linear = np.repeat(linear, seen.sizes, axis=0)
        of_features, means = Summaries.without_each(self.basis, *seen[:3])
        coefficients = self.columns.coefficients
        if is_mean(coefficients.sharpness):
            found: Blocks = (
                (at, means[at] @ coefficients.of_functions.T) for at in self._blocks(seen)
            )
        else:
            found = self._pooled_without_each(seen)
        for rows, pooled in found:
            summaries = Summaries([summary[rows] for summary in of_features], means[rows])
            yield rows, self._scores(pooled, summaries, linear[rows])

    def _pooled_without_each(self, seen: Seen) -> Iterator[tuple[slice, np.ndarray]]:
        owners = np.repeat(np.arange(len(seen.sizes)), seen.sizes)
        totals, highest = self._log_totals(seen)
        # Taken from the whole sum, the highest value would leave only its rounding.
        lesser, ties = self._log_totals(seen, highest)[0], np.zeros_like(highest)
        for rows, values in self._sharpened(seen):
            present, starts = np.unique(owners[rows], return_index=True)
            ties[present] += np.add.reduceat(values == highest[owners[rows]], starts, dtype="f4")
        lesser = np.logaddexp(
            lesser, highest + np.log(np.maximum(ties - 1, 1e-38)) - 1e4 * (ties < 2)
        )
        for rows, values in self._sharpened(seen):
            bags = owners[rows]
            others, whole = np.maximum(seen.sizes[bags] - 1, 1), totals[bags]
            rest = whole + np.log1p(-np.minimum(np.exp(values - whole), 0.75))
            rest = np.where(
                (values == highest[bags]) & (seen.sizes[bags, None] > 1), lesser[bags], rest
            )
            rest -= np.log(others, dtype="f4")[:, None]
            yield rows, rest / self.columns.coefficients.sharpness

    def values(self, seen: Seen) -> Iterator[tuple[slice, np.ndarray]]:
        """Yield instances, with their values as (instances, draws, outputs) float32."""
        columns = self.columns.coefficients.of_functions[: len(self.draws.centre)]
        for rows in self._blocks(seen):
            yield rows, (seen.functions[rows] @ columns.T).reshape(-1, *self._shape)

    @property
    def _shape(self) -> tuple[int, int]:
        return self.num_draws, self.num_outputs

    @cached_property
    def columns(self) -> PooledDraws:
        """The draws and then any mode, in float32."""
        both = [self.draws] if self.mode is None else [self.draws, self.mode]
        coefficients, centres, missed = zip(*both, strict=True)
        fields = [*zip(*coefficients, strict=True), centres, missed]
        *joined, centre, missed = (np.concatenate(parts, dtype=np.float32) for parts in fields)
        return PooledDraws(Coefficients(*joined), centre, missed)

    def _blocks(self, seen: Seen) -> Iterator[slice]:
        size = max(_BLOCK_CELLS // len(self.draws.centre), 64)
        return (slice(at, at + size) for at in range(0, len(seen.functions), size))

    def _sharpened(self, seen: Seen) -> Iterator[tuple[slice, np.ndarray]]:
        coefficients = self.columns.coefficients
        for rows in self._blocks(seen):
            values = seen.functions[rows] @ coefficients.of_functions.T
            yield rows, np.multiply(values, coefficients.sharpness, out=values)

    def _log_totals(self, seen: Seen, below: np.ndarray | None = None) -> tuple[np.ndarray, ...]:
        """Return (bags, columns) twice: log Σ exp of the sharpened values, and the highest one.

        Given `below`, only the values under it count.
        """
        owners = np.repeat(np.arange(len(seen.sizes)), seen.sizes)
        highest = np.full((len(seen.sizes), len(self.columns.centre)), -1e30, np.float32)
        totals = np.zeros_like(highest)
        for rows, values in self._sharpened(seen):
            present, starts = np.unique(owners[rows], return_index=True)
            for bag, own in zip(present, np.split(values, starts[1:]), strict=True):
                if below is not None:
                    own[own == below[bag]] = -1e30
                top = np.maximum(highest[bag], own.max(axis=0))
                own = np.exp(np.maximum(own - top, -80, out=own), out=own)
                totals[bag] = totals[bag] * np.exp(highest[bag] - top) + own.sum(axis=0)
                highest[bag] = top
        return highest + np.log(totals), highest

    def _scores(self, pooled: np.ndarray, summaries: Summaries, linear: np.ndarray) -> np.ndarray:
        coefficients, centre, missed = self.columns
        features, missed_spread = self.bag_terms(self.basis.kernel, summaries)
        inner = pooled - centre + features @ coefficients.of_bags.T
        inner += np.outer(missed_spread, missed)
        scores = bag_scores(inner, linear, coefficients)
        scores = scores.reshape(len(linear), -1, self.num_outputs).swapaxes(0, 1)
        if self.mode is None:
            return scores
        return self.outcome.around_mode(scores[-1], scores[:-1] - scores[:-1].mean(axis=0))
