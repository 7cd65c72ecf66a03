"""Proposes one *flip*, a birth or a death, for every slot, with β integrated out (§4.3).

The sweep operator of stepwise regression is applied to Q⁻¹ and S⁻¹ on the active slots. A diagonal
entry is then the Schur complement of eq. 28a in an inactive slot, and minus its inverse in an
active slot. So all acceptance ratios are read off at once, and the loop skips from one accepted
flip to the next. Each accepted flip is a rank-one update of both matrices.
"""

from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.linalg import solve_triangular

from bkm_jax.sampler.algebra import Gaussian, factorize, matmul
from bkm_jax.sampler.platforms import unbatched_on_cpu

# The most rank-one updates that are gathered, and then applied by one matrix product. A larger
# batch passes over the matrices less often, but each flip must correct for more pending updates.
_BATCH_FLIPS = 16
# The same for a GPU. Its batches are unrolled and always run to their end, so they are shorter.
_UNROLLED_BATCH_FLIPS = 8


class FlipProposals(NamedTuple):
    """The random numbers and the prior odds for one pass over the slots."""

    turn: Array
    """(P,) each slot's position in the order of visits; -1 for a slot that is never visited."""
    log_uniform: Array
    """(P,) the threshold above which a slot's log ratio accepts its flip."""
    log_odds: Array
    """(P,) entry k: the log prior odds of being active beside k other slots, less ½ log δ²."""


class _PassState(NamedTuple):
    """The state part of the way through a pass."""

    active: Array
    turn: Array
    """The turn of the last accepted flip; P once no further flip is accepted."""
    diagonals: Array
    """(2, P) the diagonals of the swept Q⁻¹ and S⁻¹."""
    border: Array
    """(P,) the swept Ψᵀz."""
    max_active: Array
    """The most slots that were active at once."""


def flip_slots(
    gaussian: Gaussian, active: Array, proposals: FlipProposals, gpu_forms: bool = False
) -> tuple[Array, Array, Array]:
    """Return the new γ, the largest K on the way, and whether a factorisation failed."""
    on_cpu, on_gpu = (partial(_flip_slots, unroll=unroll) for unroll in (gpu_forms, True))
    return unbatched_on_cpu(on_cpu, on_gpu)(gaussian, active, proposals)


def _flip_slots(
    gaussian: Gaussian, active: Array, proposals: FlipProposals, *, unroll: bool
) -> tuple[Array, Array, Array]:
    """Run one pass. A GPU waits for its host at each loop test, so `unroll` tests once a batch."""
    size = len(active)
    posterior, border = _sweep_operator(gaussian.precision, gaussian.projection, active)
    prior, _ = _sweep_operator(gaussian.prior_precision, gaussian.projection, active)
    diagonals = jnp.stack([jnp.diag(posterior), jnp.diag(prior)])
    failed = ~jnp.all(_has_positive_pivots(diagonals, active) | (proposals.turn < 0))

    def flip_batch(carry: tuple[tuple[Array, Array], _PassState]) -> tuple[tuple, _PassState]:
        swept, state = carry

        def flip_next(
            carry: tuple[Array, Array, Array, _PassState],
        ) -> tuple[Array, Array, Array, _PassState]:
            count, rows, multipliers, state = carry
            slot, turn = _next_flip(state, proposals)
            has_flip = turn < size
            pending = jnp.einsum("md,mdp->mp", multipliers[:, :, slot], rows, precision="highest")
            # No slot is visited twice, so the pivot's row and column may go stale.
            row = jnp.where(has_flip, jnp.stack([swept[0][slot], swept[1][slot]]) - pending, 0)
            multiplier = row / jnp.where(has_flip, state.diagonals[:, slot, None], 1)
            active = state.active ^ (has_flip & (jnp.arange(size) == slot))
            state = _PassState(
                active=active,
                turn=turn,
                diagonals=state.diagonals - multiplier * row,
                border=state.border - multiplier[0] * state.border[slot],
                max_active=jnp.maximum(state.max_active, jnp.sum(active, dtype=jnp.int32)),
            )
            rows, multipliers = rows.at[:, count].set(row), multipliers.at[:, count].set(multiplier)
            return count + 1, rows, multipliers, state

        length = _UNROLLED_BATCH_FLIPS if unroll else _BATCH_FLIPS
        empty = jnp.zeros((2, length, size), border.dtype)
        batch = jnp.int32(0), empty, empty, state
        if unroll:
            batch = lax.fori_loop(0, length, lambda _, b: flip_next(b), batch, unroll=True)
        else:
            batch = lax.while_loop(
                lambda b: (b[0] < length) & (b[-1].turn < size), flip_next, batch
            )
        _, rows, multipliers, state = batch
        updates = (matmul(multipliers[i].T, rows[i]) for i in range(2))
        return tuple(matrix - update for matrix, update in zip(swept, updates, strict=True)), state

    start = _PassState(active, jnp.int32(-1), diagonals, border, jnp.sum(active, dtype=jnp.int32))
    _, end = lax.while_loop(lambda c: c[1].turn < size, flip_batch, ((posterior, prior), start))
    return end.active, end.max_active, failed


def log_likelihood_ratio(diagonals: Array, border: Array) -> Array:
    """Return the log of eq. 28a or 28b for each slot, without its min{1, ·} and its δ."""
    return (jnp.log(diagonals[1] / diagonals[0]) + border**2 / diagonals[0]) / 2


def _next_flip(state: _PassState, proposals: FlipProposals) -> tuple[Array, Array]:
    """Return the first slot still to visit that accepts its flip, and its turn (P if none)."""
    active, size = state.active, len(state.active)
    count = jnp.sum(active)
    log_odds = jnp.where(active, -proposals.log_odds[count - 1], proposals.log_odds[count % size])
    log_ratio = log_odds + log_likelihood_ratio(state.diagonals, state.border)
    accepts = (proposals.log_uniform < log_ratio) & _has_positive_pivots(state.diagonals, active)
    turns = jnp.where(accepts & (proposals.turn > state.turn), proposals.turn, size)
    return jnp.argmin(turns), jnp.min(turns)


def _has_positive_pivots(diagonals: Array, active: Array) -> Array:
    """Return whether each slot's Schur complements are positive. Only rounding can prevent it."""
    return jnp.all(jnp.where(active[None, :], -diagonals, diagonals) > 0, axis=0)


def _sweep_operator(matrix: Array, border: Array, active: Array) -> tuple[Array, Array]:
    """Apply the sweep operator on the active slots to a symmetric matrix and its border."""
    identity = jnp.eye(len(active), dtype=matrix.dtype)
    right = jnp.column_stack([jnp.where(active[None, :], -identity, matrix), border])
    right = jnp.where(active[:, None], right, 0)
    solved = solve_triangular(factorize(matrix, active), right, lower=True)
    product = matmul(solved[:, :-1].T, solved)
    inactive = jnp.where(active[:, None] | active[None, :], 0, matrix)
    return inactive - product[:, :-1], jnp.where(active, 0, border) - product[:, -1]
