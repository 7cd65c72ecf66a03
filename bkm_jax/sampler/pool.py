"""All that touches the N × P kernel columns, where nearly all of a large fit's time goes."""

import math
from functools import reduce

import jax
import jax.numpy as jnp
from jax import Array, lax

from bkm_jax.model.shapes import round_up
from bkm_jax.model.sparse_rows import SparseRows
from bkm_jax.sampler.platforms import by_platform
from bkm_jax.sampler.problem import Problem
from bkm_jax.sampler.state import Pool, State

# In float32, G's rounding grows with √(slots × rows in a tile / tiles), over the pieces in which a
# tile is summed. A piece for every so much of that root keeps it near half of the ridge's floor.
_ROUNDING_A_PIECE = 145
# A GPU takes the tiles' products in so many turns, since each needs a wide copy of its columns.
_GPU_TURNS = 4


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
    tiles = problem.features, problem.squared_norms, is_instance
    rounding = math.sqrt(len(pool.instances) * latent.shape[1] / len(latent))
    num_pieces = 1 if wide == jnp.float64 else round_up(math.ceil(rounding / _ROUNDING_A_PIECE))

    def new_columns(points: Array, norms: Array, is_used: Array) -> Array:
        return jnp.where(
            is_used[None, :], problem.kernel(centres, points, norms) - shift[:, None], 0
        )

    # Where many rows are alike, float32 rounds all their products one way. That can pass the
    # ridge's floor, and a chain then seeks out the direction in which G is no longer positive.
    def sums_over(*tile: Array) -> tuple[Array, Array]:
        columns, new, z = (values.astype(wide) for values in tile)
        pieces = zip(*(jnp.split(one, num_pieces, axis=1) for one in (columns, new)), strict=True)
        products = reduce(jnp.add, (_inner(*both) for both in pieces))
        return products.T, _inner(new, jnp.stack([jnp.ones_like(z), z]))

    # The new columns are used while still in a CPU's cache, and the buffer is updated in place.
    def tile_by_tile(columns: Array) -> tuple[Array, ...]:
        def add_tile(tile: Array, carry: tuple[Array, ...]) -> tuple[Array, ...]:
            columns, *totals = carry
            new = new_columns(*(values[tile] for values in tiles))
            columns = columns.at[tile, slots].set(new, unique_indices=True)
            return columns, *map(jnp.add, totals, sums_over(columns[tile], new, latent[tile]))

        zeros = (jnp.zeros((len(slots), size), wide) for size in (len(pool.instances), 2))
        return lax.fori_loop(0, len(latent), add_tile, (columns, *zeros))

    def as_one_tile(columns: Array) -> tuple[Array, ...]:
        new = jax.vmap(new_columns)(*tiles)
        columns = columns.at[:, slots].set(new, unique_indices=True)
        at_once = -(-len(latent) // _GPU_TURNS)
        parts = lax.map(lambda tile: sums_over(*tile), (columns, new, latent), batch_size=at_once)
        return columns, *(part.sum(axis=0) for part in parts)

    load = as_one_tile if problem.gpu_forms else by_platform(tile_by_tile, as_one_tile)
    columns, *partial = load(pool.columns)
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
    rows = jax.tree.map(lambda tiles: tiles.reshape(-1, tiles.shape[-1]), problem.features)
    local = jnp.maximum(index, 0) - problem.first
    # Where rows are split between devices, each adds the ones that it holds.
    is_here = (local >= 0) & (local < rows.shape[0]) & problem.is_instance[local]
    taken = rows[local].dense() if isinstance(rows, SparseRows) else rows[local]
    return problem.total(jnp.where(is_here[:, None], taken, 0))


def project(pool: Pool, latent: Array, problem: Problem) -> Array:
    """Return Ψᵀz over all slots."""
    tiles = latent.reshape(len(pool.columns), -1)
    partial = jnp.einsum("tpr,tr->tp", pool.columns, tiles, precision="highest")
    wide = pool.gram.dtype
    return problem.total(partial.sum(axis=0, dtype=wide) + pool.shift * latent.sum(dtype=wide))


def stiff_gram(pool: Pool, problem: Problem) -> Array:
    """Return about how sharply the log-likelihood bends in (β, intercept), at the mode."""
    rows, weights = problem.stiffness
    tile, place = jnp.divmod(rows, pool.columns.shape[2])
    # Slot by slot, so that memory is read in its own order.
    taken = jax.vmap(lambda column: column[tile, place], 1)(pool.columns)
    root = jnp.pad(taken, ((0, 1), (0, 0)), constant_values=1) * jnp.sqrt(weights)[None, :]
    gram = problem.total(_inner(*[root.astype(pool.gram.dtype)] * 2))
    # Rounding must not leave it less than positive.
    gram += jnp.diag(16 * jnp.finfo(root.dtype).eps * jnp.diag(gram))
    shift = jnp.append(pool.shift, 0)
    gram += jnp.outer(shift, gram[-1])
    return gram + jnp.outer(gram[:, -1], shift)


def respond(pool: Pool, coefficients: Array, intercept: Array) -> Array:
    """Return f = Ψβ + intercept over all rows."""
    narrow = pool.columns.dtype
    # Repeating β for each tile spares XLA a transposed copy of the columns.
    repeated = jnp.broadcast_to(coefficients.astype(narrow), pool.columns.shape[:2])
    varying = jnp.einsum("tpr,tp->tr", pool.columns, repeated, precision="highest")
    return varying.ravel() + (jnp.sum(pool.shift * coefficients) + intercept).astype(narrow)
