"""Offers every slot of the pool one birth or death, with β integrated out (§4.3).

Q⁻¹ and S⁻¹ are kept *swept* on the active slots: a diagonal entry is then the Schur complement
of eq. 28a in an inactive slot, and minus its inverse in an active one. So all ratios are read
off at once, and the loop jumps from one accepted flip to the next.
"""

from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.linalg import solve_triangular

from bkm_jax.sampler.algebra import Gaussian, factorize, times
from bkm_jax.sampler.platforms import unbatched_on_cpu

# Rank-one updates are gathered, and applied this many at a time by one matrix product.
_DELAY, _FIXED_DELAY = 16, 8


class Offers(NamedTuple):
    """The prior and the random numbers of one pass."""

    turn: Array
    """(P,) when each slot is visited; -1 for never."""
    log_uniform: Array
    """(P,)"""
    log_odds: Array
    """(P,) entry k: the log prior odds of "on" with k other slots active, less ½ log δ²."""


class _Progress(NamedTuple):
    active: Array
    now: Array
    """The turn of the last flip; P once no other is accepted."""
    diagonals: Array
    """(2, P) of the swept Q⁻¹ and S⁻¹."""
    border: Array
    """(P,) the swept Ψᵀz."""
    peak: Array
    """The most slots that were active at once."""


def flip_slots(
    gaussian: Gaussian, active: Array, offers: Offers, gpu_forms: bool = False
) -> tuple[Array, Array, Array]:
    """Return the new γ, the largest K on the way, and whether a factorisation failed."""
    on_cpu, on_gpu = (partial(_flip_slots, is_fixed=is_fixed) for is_fixed in (gpu_forms, True))
    return unbatched_on_cpu(on_cpu, on_gpu)(gaussian, active, offers)


def _flip_slots(
    gaussian: Gaussian, active: Array, offers: Offers, *, is_fixed: bool
) -> tuple[Array, Array, Array]:
    """A GPU waits for the host at each test of a loop, so `is_fixed` tests once a batch."""
    size = len(active)
    posterior, border = _sweep(gaussian.precision, gaussian.projection, active)
    prior, _ = _sweep(gaussian.prior_precision, gaussian.projection, active)
    diagonals = jnp.stack([jnp.diag(posterior), jnp.diag(prior)])
    failed = ~jnp.all(_is_sound(diagonals, active) | (offers.turn < 0))

    def flip_some(carry: tuple[tuple[Array, Array], _Progress]) -> tuple[tuple, _Progress]:
        swept, progress = carry

        def flip_next(
            carry: tuple[Array, Array, Array, _Progress],
        ) -> tuple[Array, Array, Array, _Progress]:
            count, rows, multipliers, progress = carry
            slot, now = _next_flip(progress, offers)
            found = now < size
            pending = jnp.einsum("md,mdp->mp", multipliers[:, :, slot], rows, precision="highest")
            # No slot is visited twice, so the pivot's own row and column may go stale.
            row = jnp.where(found, jnp.stack([swept[0][slot], swept[1][slot]]) - pending, 0)
            multiplier = row / jnp.where(found, progress.diagonals[:, slot, None], 1)
            active = progress.active ^ (found & (jnp.arange(size) == slot))
            progress = _Progress(
                active=active,
                now=now,
                diagonals=progress.diagonals - multiplier * row,
                border=progress.border - multiplier[0] * progress.border[slot],
                peak=jnp.maximum(progress.peak, jnp.sum(active, dtype=jnp.int32)),
            )
            rows, multipliers = rows.at[:, count].set(row), multipliers.at[:, count].set(multiplier)
            return count + 1, rows, multipliers, progress

        empty = jnp.zeros((2, _FIXED_DELAY if is_fixed else _DELAY, size), border.dtype)
        batch = jnp.int32(0), empty, empty, progress
        if is_fixed:
            batch = lax.fori_loop(0, _FIXED_DELAY, lambda _, b: flip_next(b), batch, unroll=True)
        else:
            batch = lax.while_loop(lambda b: (b[0] < _DELAY) & (b[-1].now < size), flip_next, batch)
        _, rows, multipliers, progress = batch
        updates = (times(multipliers[i].T, rows[i]) for i in range(2))
        return tuple(m - update for m, update in zip(swept, updates, strict=True)), progress

    start = _Progress(active, jnp.int32(-1), diagonals, border, jnp.sum(active, dtype=jnp.int32))
    _, end = lax.while_loop(lambda c: c[1].now < size, flip_some, ((posterior, prior), start))
    return end.active, end.peak, failed


def log_likelihood_ratio(diagonals: Array, border: Array) -> Array:
    """Return the log of eq. 28a or 28b for each slot, without its min{1, ·} and its δ."""
    return (jnp.log(diagonals[1] / diagonals[0]) + border**2 / diagonals[0]) / 2


def _next_flip(progress: _Progress, offers: Offers) -> tuple[Array, Array]:
    """Return the first slot still to visit that accepts its flip, and its turn (P if none)."""
    active, size = progress.active, len(progress.active)
    count = jnp.sum(active)
    log_odds = jnp.where(active, -offers.log_odds[count - 1], offers.log_odds[count % size])
    log_ratio = log_odds + log_likelihood_ratio(progress.diagonals, progress.border)
    accepts = (offers.log_uniform < log_ratio) & _is_sound(progress.diagonals, active)
    turns = jnp.where(accepts & (offers.turn > progress.now), offers.turn, size)
    return jnp.argmin(turns), jnp.min(turns)


def _is_sound(diagonals: Array, active: Array) -> Array:
    """Whether a slot's Schur complements are positive, as only rounding can make them not."""
    return jnp.all(jnp.where(active[None, :], -diagonals, diagonals) > 0, axis=0)


def _sweep(matrix: Array, border: Array, active: Array) -> tuple[Array, Array]:
    """Apply the sweep operator on the active slots to a symmetric matrix and its border."""
    identity = jnp.eye(len(active), dtype=matrix.dtype)
    right = jnp.column_stack([jnp.where(active[None, :], -identity, matrix), border])
    right = jnp.where(active[:, None], right, 0)
    solved = solve_triangular(factorize(matrix, active), right, lower=True)
    product = times(solved[:, :-1].T, solved)
    inactive = jnp.where(active[:, None] | active[None, :], 0, matrix)
    return inactive - product[:, :-1], jnp.where(active, 0, border) - product[:, -1]
