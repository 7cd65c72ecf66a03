"""A regressor's data as arrays, and its likelihood. All is in the units of f."""

from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Measured:
    """Each bag's number. Arrays over bags end in padding, as those of a `Layout` do."""

    targets: Any
    """(bags,)"""
    shares: Any
    """(bags,) the weight of each of its rows in a linear pooling, or 1; 0 for padding."""
    variance: Any
    """Of the noise: the centre of its prior, or within a sweep its present value."""
    freedom: Any
    """That prior is InverseGamma(freedom/2, freedom · variance/2); inf holds it fixed."""
    is_linear: bool = field(metadata={"static": True})

    def errors(self, response: Array, row_bag: Array) -> tuple[Array, Array]:
        """Return each bag's target less its pooled f, and each row's weight in that."""
        count, slope = len(self.targets), self.shares[row_bag].astype(response.dtype)
        if not self.is_linear:
            slope *= response == jax.ops.segment_max(response, row_bag, count, True)[row_bag]
            slope /= jnp.maximum(jax.ops.segment_sum(slope, row_bag, count, True), 1)[row_bag]
        terms = (slope * response).astype(self.targets.dtype)
        return self.targets - jax.ops.segment_sum(terms, row_bag, count, True), slope

    def likelihood(self, response: Array, row_bag: Array) -> tuple[Array, Array]:
        """Return the log-likelihood of f, but for its normaliser, and its gradient."""
        errors, slope = self.errors(response, row_bag)
        pulls = errors / self.variance
        return -jnp.sum(errors * pulls) / 2, slope * pulls[row_bag].astype(slope.dtype)
