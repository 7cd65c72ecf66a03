"""Runs several chains under `vmap`, in compiled chunks driven from Python.

A sweep's random key depends only on its chain's seed and its number, so the draws do not depend
on where a run is interrupted. Python regains control between chunks, for progress and Ctrl-C.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg  # noqa: F401  (loads the LAPACK that JAX calls, for `numerics` to find)
from jax import Array, lax
from threadpoolctl import ThreadpoolController

from bkm_jax.sampler.problem import Problem
from bkm_jax.sampler.shapes import round_up
from bkm_jax.sampler.state import State
from bkm_jax.sampler.sweep import NUM_SETTLING, fill_pool, instance_probabilities, start, step

# A chunk is about this much arithmetic: a second on two cores.
_CHUNK_FLOPS = 6e10
# The pool's size is reviewed after every so many sweeps of warm-up.
_REVIEW = 16
# The parts of the supervision that may differ between chains, for held-out bags.
_PER_CHAIN = ("known", "log_weights", "first_labels")


class Schedule(NamedTuple):
    """Which sweeps are run and which are kept."""

    num_warmup: int
    num_samples: int
    thinning: int = 1

    @property
    def num_sweeps(self) -> int:
        return NUM_SETTLING + self.num_warmup + self.num_samples * self.thinning

    def keeps(self, sweep: np.ndarray) -> np.ndarray:
        after = sweep + 1 - NUM_SETTLING - self.num_warmup
        return (after > 0) & (after % self.thinning == 0) & (sweep < self.num_sweeps)


@dataclass
class Run:
    """Chains part of the way through a schedule. Every array has chains as its first axis."""

    seeds: np.ndarray
    """(chains, 2) uint32."""
    state: State
    label_sums: Any
    """(chains, rows) each row's probability of being positive, summed over the kept sweeps."""
    num_done: int = 0
    records: list[dict[str, np.ndarray]] = field(default_factory=list)
    """The kept sweeps, a chunk at a time, as (chains, draws, ...) arrays."""


@contextmanager
def numerics() -> Iterator[None]:
    """Allow float64, and keep LAPACK to one thread, for the length of a block.

    LAPACK's threads spin while they wait. On a busy machine they make a small Cholesky
    factorisation a hundred times slower.
    """
    with jax.enable_x64(), _thread_pools().limit(limits=1, user_api="blas"):
        yield


@cache
def _thread_pools() -> ThreadpoolController:
    return ThreadpoolController()


def share(problem: Problem, num_chains: int) -> Problem:
    """Give every chain the same supervision."""
    return assign(problem, [problem.layout] * num_chains)


def assign(problem: Problem, layouts: list[Any]) -> Problem:
    """Give each chain its own supervision: `problem.layout`, or it with bags held out."""
    stacked = {name: np.stack([getattr(one, name) for one in layouts]) for name in _PER_CHAIN}
    return replace(problem, layout=problem.layout._replace(**stacked))


def begin(seeds: np.ndarray, problem: Problem) -> Run:
    """Start one chain for each seed, on a problem from `share` or `assign`."""
    with numerics():
        state = jax.block_until_ready(_start_chains(seeds, problem))
        return Run(seeds, state, jax.device_put(np.zeros(state.latent.shape)))


def advance(run: Run, problem: Problem, schedule: Schedule, grow: bool = True) -> Iterator[int]:
    """Bring `run` to the end of the schedule, yielding the number of sweeps after each chunk.

    With `grow`, a pool that is nearly full is enlarged during warm-up.
    """
    with numerics():
        problem = jax.device_put(problem)
    while run.num_done < schedule.num_sweeps:
        problem = replace(problem, pool_size=run.state.pool.index.shape[1])
        sweeps = run.num_done + np.arange(_chunk_length(problem, len(run.seeds)), dtype=np.int32)
        stop = min(schedule.num_sweeps, (run.num_done // _REVIEW + 1) * _REVIEW)
        runs, keeps = sweeps < stop, schedule.keeps(sweeps) & (sweeps < stop)
        with numerics():
            (run.state, run.label_sums), record = _run_chunk(
                (run.state, run.label_sums), run.seeds, sweeps, runs, keeps, problem
            )
            record = jax.device_get(record)
            run.num_done += int(runs.sum())
            if keeps.any():
                run.records.append({k: v[keeps].swapaxes(0, 1) for k, v in record.items()})
            warming = run.num_done <= NUM_SETTLING + schedule.num_warmup
            if grow and warming and run.num_done % _REVIEW == 0:
                _grow_pool(run, problem)
        yield int(runs.sum())


def _chunk_length(problem: Problem, num_chains: int) -> int:
    tiles, tile_rows, width = problem.features.shape
    flops = 4 * problem.refill_size * tiles * tile_rows * (width + problem.pool_size)
    flops += 100 * problem.pool_size**3
    return min(round_up(int(_CHUNK_FLOPS / (flops * num_chains))), _REVIEW)


def _chain_axes(problem: Problem) -> Problem:
    axes = jax.tree.map(lambda _: None, problem)
    return replace(axes, layout=axes.layout._replace(**dict.fromkeys(_PER_CHAIN, 0)))


def _key(seed: Array, number: Array | int) -> Array:
    # On CPUs Philox compiles and runs several times faster than JAX's default generator.
    return jax.random.fold_in(jax.random.wrap_key_data(seed, impl="philox4x32"), number)


@jax.jit
def _start_chains(seeds: Array, problem: Problem) -> State:
    start_chain = jax.vmap(lambda seed, one: start(_key(seed, 0), one), (0, _chain_axes(problem)))
    return start_chain(seeds, problem)


@partial(jax.jit, donate_argnums=0)
def _run_chunk(
    carry: tuple[State, Array],
    seeds: Array,
    sweeps: Array,
    runs: Array,
    keeps: Array,
    problem: Problem,
) -> tuple[tuple[State, Array], dict[str, Array]]:
    """Run the sweeps marked in `runs`. The others fill the chunk up to its one compiled length."""

    def sweep_chain(
        carry: tuple[State, Array], seed: Array, problem: Problem, sweep: Array, keep: Array
    ) -> tuple[tuple[State, Array], dict[str, Array]]:
        num_refills = jnp.where(sweep < NUM_SETTLING, 0, problem.num_refills)
        state, info = step(
            _key(seed, sweep + 1), carry[0], replace(problem, num_refills=num_refills)
        )
        label_sums = carry[1] + jnp.where(keep, instance_probabilities(state, problem), 0)
        return (state, label_sums), info._asdict() | {
            "log_delta2": state.log_delta2,
            "intercept": state.intercept,
            "centres": jnp.where(state.pool.active, state.pool.index, -1),
            "coefficients": state.coefficients.astype(jnp.float32),
        }

    sweep_chains = jax.jit(jax.vmap(sweep_chain, (0, 0, _chain_axes(problem), None, None)))
    shapes = sweep_chains.eval_shape(carry, seeds, problem, sweeps[0], keeps[0])[1]
    blank = jax.tree.map(lambda shape: jnp.zeros(shape.shape, shape.dtype), shapes)

    def maybe_sweep(carry: Any, plan: tuple[Array, Array, Array]) -> tuple[Any, Any]:
        sweep, run, keep = plan
        # A loop of one turn or none, since `cond` would copy the kernel columns.
        return lax.fori_loop(
            0,
            run.astype(jnp.int32),
            lambda _, both: sweep_chains(both[0], seeds, problem, sweep, keep),
            (carry, blank),
        )

    return lax.scan(maybe_sweep, carry, (sweeps, runs, keeps))


def _grow_pool(run: Run, problem: Problem) -> None:
    """Enlarge the pool by half if any chain has left too few slots for a refill."""
    index, active = np.asarray(run.state.pool.index), np.asarray(run.state.pool.active)
    size, total = index.shape[1], int(problem.num_instances)
    if size >= total or size - active.sum(axis=1).max() >= problem.refill_size // 2:
        return
    extra = round_up(size + size // 2, steps=2) - size
    added = np.full((len(index), extra), -1, np.int32)
    for chain, seed in enumerate(run.seeds):
        others = np.setdiff1d(np.arange(total), index[chain])
        chosen = np.random.default_rng([*seed, run.num_done]).permutation(others)[:extra]
        added[chain, : len(chosen)] = chosen
    run.state = _add_slots(run.state, added, problem)


@jax.jit
def _add_slots(states: State, added: Array, problem: Problem) -> State:
    def add(state: State, added: Array, problem: Problem) -> State:
        index = jnp.concatenate([state.pool.index, added])
        active = jnp.pad(state.pool.active, (0, len(added)))
        filled = fill_pool(state.latent, index, active, problem)
        coefficients = jnp.pad(state.coefficients, (0, len(added)))
        return state._replace(
            pool=filled.pool, projection=filled.projection, coefficients=coefficients
        )

    return jax.vmap(add, (0, 0, _chain_axes(problem)))(states, added, problem)
