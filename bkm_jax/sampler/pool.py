"""All that touches the N × P kernel columns, where nearly all of a large fit's time goes."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from bkm_jax.sampler.problem import Problem
from bkm_jax.sampler.state import Pool, State


def refill(key: Array, state: State, problem: Problem) -> tuple[State, Array]:
    """Redraw the occupants of M inactive slots. Return the state and how many were offered.

    A slot keeps its occupant if its draw is in the pool already or was drawn twice. That makes
    the move symmetric, so the inactive slots stay uniform over the inactive instances.
    """
    pool = state.pool
    slot_key, draw_key = jax.random.split(key)
    idle = ~pool.active & (pool.instances >= 0)
    priority = jnp.where(idle, jax.random.uniform(slot_key, idle.shape, jnp.float32), -1)
    slots = lax.top_k(priority, problem.refill_size)[1]
    draws = jax.random.randint(draw_key, slots.shape, 0, problem.num_instances, jnp.int32)
    taken = jnp.concatenate([pool.instances, jnp.where(idle[slots], draws, -1)])
    fresh = idle[slots] & (jnp.sum(draws[:, None] == taken[None, :], axis=1) == 1)
    state = load_slots(state, slots, jnp.where(fresh, draws, pool.instances[slots]), problem)
    return state, jnp.sum(idle[slots], dtype=jnp.int32)


def load_slots(state: State, slots: Array, index: Array, problem: Problem) -> State:
    """Put instances `index` in distinct `slots`, with their columns, Gram rows and Ψᵀz."""
    pool, wide = state.pool, state.pool.gram.dtype
    centres = centre_features(index, problem)
    shift = problem.kernel(centres, problem.probes).mean(axis=1)
    is_instance = problem.is_instance.reshape(problem.squared_norms.shape)
    latent = state.latent.reshape(is_instance.shape)

    # A tile at a time: the new columns are used while still in cache, the buffer is updated
    # in place, and float32 sums stay short.
    def add_tile(tile: Array, carry: tuple[Array, ...]) -> tuple[Array, ...]:
        columns, products, moments = carry
        new = problem.kernel(centres, problem.features[tile], problem.squared_norms[tile])
        new = jnp.where(is_instance[tile][None, :], new - shift[:, None], 0)
        columns = columns.at[tile, slots].set(new, unique_indices=True)
        products += _inner(new, columns[tile]).astype(wide)
        against = jnp.stack([jnp.ones_like(latent[tile]), latent[tile]])
        moments += _inner(new, against).astype(wide)
        return columns, products, moments

    zeros = jnp.zeros((len(slots), len(pool.instances)), wide), jnp.zeros((len(slots), 2), wide)
    columns, *partial = lax.fori_loop(0, len(latent), add_tile, (pool.columns, *zeros))
    products, moments, latent_sum = problem.total((*partial, jnp.sum(latent, dtype=wide)))

    shift = shift.astype(wide)
    shifts = pool.shift.at[slots].set(shift)
    sums = pool.sums.at[slots].set(moments[:, 0] + problem.num_instances * shift)
    rows = products + jnp.outer(moments[:, 0], shifts) + jnp.outer(shift, sums)
    gram = pool.gram.at[slots].set(rows).at[:, slots].set(rows.T)
    return state._replace(
        pool=Pool(pool.instances.at[slots].set(index), pool.active, columns, shifts, sums, gram),
        projection=state.projection.at[slots].set(moments[:, 1] + shift * latent_sum),
    )


def _inner(left: Array, right: Array) -> Array:
    """Return left @ right.T, without the transposed copy that XLA makes of that."""
    return lax.dot_general(left, right, (((1,), (1,)), ((), ())), precision="highest")


def centre_features(index: Array, problem: Problem) -> Array:
    """Return the scaled features of the given instances."""
    rows = problem.features.reshape(-1, problem.features.shape[-1])
    local = jnp.maximum(index, 0) - problem.first
    # Where rows are split between devices, each adds the ones that it holds.
    is_here = (local >= 0) & (local < len(rows)) & problem.is_instance[local]
    return problem.total(jnp.where(is_here[:, None], rows[local], 0))


def project(pool: Pool, latent: Array, problem: Problem) -> Array:
    """Return Ψᵀz over all slots."""
    tiles = latent.reshape(len(pool.columns), -1)
    partial = jnp.einsum("tpr,tr->tp", pool.columns, tiles, precision="highest")
    wide = pool.gram.dtype
    return problem.total(partial.sum(axis=0, dtype=wide) + pool.shift * latent.sum(dtype=wide))


def respond(pool: Pool, coefficients: Array, intercept: Array) -> Array:
    """Return f = Ψβ + intercept over all rows."""
    narrow = pool.columns.dtype
    # Repeating β for each tile spares XLA a transposed copy of the columns.
    repeated = jnp.broadcast_to(coefficients.astype(narrow), pool.columns.shape[:2])
    varying = jnp.einsum("tpr,tp->tr", pool.columns, repeated, precision="highest")
    return varying.ravel() + (jnp.sum(pool.shift * coefficients) + intercept).astype(narrow)
