"""Every operation on the pool's N × P kernel columns, where most of a large fit's time goes.

The columns are stored in float32, less a shift. Sums over rows are accumulated in the Gram matrix's
dtype, which is float64 under JAX's x64 flag.
"""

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

# Without float64, G's rounding error grows as √(slots × rows in a tile / tiles), and falls if each
# tile is summed in pieces. One piece for this much of that root keeps it near half the ridge floor.
_ROUNDING_PER_PIECE = 145
# The batches in which a GPU multiplies the tiles. Each needs a float64 copy of its columns, so more
# batches take less memory, and more launches.
_GPU_BATCHES = 4
# Rounding errors added to the curvature's diagonal, so that it stays positive definite.
_CURVATURE_JITTER = 16


def refill(key: Array, state: State, problem: Problem) -> tuple[State, Array]:
    """Draw new instances for up to M inactive slots. Return the state and the number of slots.

    A slot keeps its instance if its draw is in the pool already or was drawn twice. That makes
    the move symmetric, so the inactive slots stay uniform over the inactive instances.
    """
    pool = state.pool
    slot_key, draw_key = jax.random.split(key)
    inactive = ~pool.active & (pool.instances >= 0)
    priority = jnp.where(inactive, jax.random.uniform(slot_key, inactive.shape, jnp.float32), -1)
    slots = lax.top_k(priority, problem.refill_size)[1]
    draws = jax.random.randint(draw_key, slots.shape, 0, problem.num_instances, jnp.int32)
    taken = jnp.concatenate([pool.instances, jnp.where(inactive[slots], draws, -1)])
    is_new = inactive[slots] & (jnp.sum(draws[:, None] == taken[None, :], axis=1) == 1)
    state = load_slots(state, slots, jnp.where(is_new, draws, pool.instances[slots]), problem)
    return state, jnp.sum(inactive[slots], dtype=jnp.int32)


def load_slots(state: State, slots: Array, instances: Array, problem: Problem) -> State:
    """Put `instances` in distinct `slots`, and update their columns, Gram rows and Ψᵀz."""
    pool, accumulator_dtype = state.pool, state.pool.gram.dtype
    centres = centre_features(instances, problem)
    shift = problem.kernel(centres, problem.probes).mean(axis=1)
    is_instance = problem.is_instance.reshape(problem.squared_norms.shape)
    latent = state.latent.reshape(is_instance.shape)
    tiles = problem.features, problem.squared_norms, is_instance
    rounding = math.sqrt(len(pool.instances) * latent.shape[1] / len(latent))
    has_float64 = accumulator_dtype == jnp.float64
    num_pieces = 1 if has_float64 else round_up(math.ceil(rounding / _ROUNDING_PER_PIECE))

    def new_columns(points: Array, norms: Array, is_used: Array) -> Array:
        return jnp.where(
            is_used[None, :], problem.kernel(centres, points, norms) - shift[:, None], 0
        )

    def tile_products(*tile: Array) -> tuple[Array, Array]:
        """Return the new columns' products with all columns, and with 1 and z, over one tile."""
        # Where many rows are alike, float32 rounds all their products the same way. The error can
        # pass the ridge floor, and a chain then finds the direction in which G is not positive.
        columns, new, z = (values.astype(accumulator_dtype) for values in tile)
        pieces = (jnp.split(matrix, num_pieces, axis=1) for matrix in (columns, new))
        products = reduce(jnp.add, (_inner(*pair) for pair in zip(*pieces, strict=True)))
        return products.T, _inner(new, jnp.stack([jnp.ones_like(z), z]))

    # The new columns are used while still in a CPU's cache, and the buffer is updated in place.
    def tile_by_tile(columns: Array) -> tuple[Array, ...]:
        def add_tile(tile: Array, carry: tuple[Array, ...]) -> tuple[Array, ...]:
            columns, *totals = carry
            new = new_columns(*(values[tile] for values in tiles))
            columns = columns.at[tile, slots].set(new, unique_indices=True)
            return columns, *map(jnp.add, totals, tile_products(columns[tile], new, latent[tile]))

        zeros = (
            jnp.zeros((len(slots), size), accumulator_dtype) for size in (len(pool.instances), 2)
        )
        return lax.fori_loop(0, len(latent), add_tile, (columns, *zeros))

    def all_tiles_at_once(columns: Array) -> tuple[Array, ...]:
        new = jax.vmap(new_columns)(*tiles)
        columns = columns.at[:, slots].set(new, unique_indices=True)
        size = -(-len(latent) // _GPU_BATCHES)
        parts = lax.map(lambda tile: tile_products(*tile), (columns, new, latent), batch_size=size)
        return columns, *(part.sum(axis=0) for part in parts)

    load = all_tiles_at_once if problem.gpu_forms else by_platform(tile_by_tile, all_tiles_at_once)
    columns, *local_sums = load(pool.columns)
    products, moments, latent_sum = problem.all_reduce(
        (*local_sums, jnp.sum(latent, dtype=accumulator_dtype))
    )

    # Those sums are over the shifted columns, so the shifts are added back.
    shift = shift.astype(accumulator_dtype)
    shifts = pool.shift.at[slots].set(shift)
    sums = pool.sums.at[slots].set(moments[:, 0] + problem.num_instances * shift)
    gram_rows = products + jnp.outer(moments[:, 0], shifts) + jnp.outer(shift, sums)
    gram = pool.gram.at[slots].set(gram_rows).at[:, slots].set(gram_rows.T)
    pool = Pool(pool.instances.at[slots].set(instances), pool.active, columns, shifts, sums, gram)
    return state._replace(
        pool=pool, projection=state.projection.at[slots].set(moments[:, 1] + shift * latent_sum)
    )


def _inner(left: Array, right: Array) -> Array:
    """Return left @ right.T, without the transposed copy that XLA would make."""
    return lax.dot_general(left, right, (((1,), (1,)), ((), ())), precision="highest")


def centre_features(instances: Array, problem: Problem) -> Array:
    """Return the scaled features of the given instances, as a dense (instances, d) array."""
    rows = jax.tree.map(lambda tiles: tiles.reshape(-1, tiles.shape[-1]), problem.features)
    local = jnp.maximum(instances, 0) - problem.first
    # Where rows are split between devices, each device adds the rows that it holds.
    is_local = (local >= 0) & (local < rows.shape[0]) & problem.is_instance[local]
    taken = rows[local].dense() if isinstance(rows, SparseRows) else rows[local]
    return problem.all_reduce(jnp.where(is_local[:, None], taken, 0))


def project(pool: Pool, values: Array, problem: Problem) -> Array:
    """Return Ψᵀv over all slots, for a vector v over the rows, such as z."""
    tiles = values.reshape(len(pool.columns), -1)
    by_tile = jnp.einsum("tpr,tr->tp", pool.columns, tiles, precision="highest")
    dtype = pool.gram.dtype
    local_sum = by_tile.sum(axis=0, dtype=dtype) + pool.shift * values.sum(dtype=dtype)
    return problem.all_reduce(local_sum)


def curvature_at_mode(pool: Pool, problem: Problem) -> Array:
    """Return [Ψ 1]ᵀ diag(w) [Ψ 1], (P + 1, P + 1), over the rows and weights of `row_curvature`."""
    rows, weights = problem.row_curvature
    tile, place = jnp.divmod(rows, pool.columns.shape[2])
    # Gathering slot by slot reads memory in the order in which it is stored.
    taken = jax.vmap(lambda column: column[tile, place], 1)(pool.columns)
    root = jnp.pad(taken, ((0, 1), (0, 0)), constant_values=1) * jnp.sqrt(weights)[None, :]
    gram = problem.all_reduce(_inner(*[root.astype(pool.gram.dtype)] * 2))
    gram += jnp.diag(_CURVATURE_JITTER * jnp.finfo(root.dtype).eps * jnp.diag(gram))
    # The last row is the intercept's, so multiples of it add the columns' shifts back.
    shift = jnp.append(pool.shift, 0)
    gram += jnp.outer(shift, gram[-1])
    return gram + jnp.outer(gram[:, -1], shift)


def compute_response(pool: Pool, coefficients: Array, intercept: Array) -> Array:
    """Return f = Ψβ + intercept over all rows."""
    dtype = pool.columns.dtype
    # Repeating β for each tile spares XLA a transposed copy of the columns.
    repeated = jnp.broadcast_to(coefficients.astype(dtype), pool.columns.shape[:2])
    shifted = jnp.einsum("tpr,tp->tr", pool.columns, repeated, precision="highest")
    return shifted.ravel() + (jnp.sum(pool.shift * coefficients) + intercept).astype(dtype)
