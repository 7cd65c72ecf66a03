"""The Gibbs chains of the paper's model. Each has its own centres, and tunes its own steps."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from bkm_jax.chains.devices import ONE_DEVICE, OneDevice
from bkm_jax.chains.run import ACCELERATOR_SPEEDUP, Progress, Run, numerics, start_key, sweep_key
from bkm_jax.chains.schedule import Schedule
from bkm_jax.model.shapes import NUM_SETTLING_SWEEPS, grown_pool, round_up
from bkm_jax.model.xla import has_accelerator
from bkm_jax.sampler import tuning
from bkm_jax.sampler.problem import Problem
from bkm_jax.sampler.state import State
from bkm_jax.sampler.sweep import fill_pool, recorded_sweep, start

# Floating-point operations in a chunk: about two seconds on two cores. Shorter chunks would spend
# much of their time on mapping fresh scratch memory.
_CHUNK_FLOPS = 1.7e11
# Operations that one kernel value is worth in a leapfrog step, which mostly waits for memory.
_LEAP_FLOPS = 30
# Leapfrog steps that a Hamiltonian move is assumed to take, in the estimate of a sweep's cost.
_ASSUMED_LEAPS = 10
# In that estimate, the algebra of a sweep or a jump takes this many operations times (pool size)³.
_CUBIC_FLOPS = 100
# Sweeps of warm-up between checks of the pool's size, and the most in a chunk. Fewer would notice
# a full pool sooner, but return to Python more often.
_REVIEW_INTERVAL = 16


class GibbsRun(Run):
    """A run of Gibbs chains. Its carry is their states, and their (chains, 2) step and jump sizes.

    `problems` has a problem for each local device. With `grow`, warm-up enlarges a pool that is
    nearly full.
    """

    def __init__(
        self,
        seeds: np.ndarray,
        problems: Sequence[Problem],
        devices: OneDevice = ONE_DEVICE,
        resume: Progress | None = None,
        grow: bool = True,
    ) -> None:
        self.num_instances = int(problems[0].num_instances)
        self._grow = grow
        with numerics():
            super().__init__(seeds, devices, resume)
            # A sweep does not use the ranks. Dropping them saves compiling it with and without.
            self._placed_problem = devices.put(
                [replace(problem, ranks=None) for problem in problems]
            )
            if resume is None:
                start_chains = devices.compile(_start_chains)
                self._carry = jax.block_until_ready(start_chains(self._seeds, self._placed_problem))
            else:
                # Format 1 has no step and jump sizes.
                states, sizes = resume.carry
                if sizes is None:
                    sizes = np.tile(_step_and_jump_sizes(problems[0]), (len(seeds), 1))
                self._carry = devices.put([(states, sizes)])

    @property
    def _problem(self) -> Problem:
        return replace(self._placed_problem, pool_size=self._carry[0].pool.instances.shape[-1])

    def _chunk_length(self) -> int:
        return _chunk_length(self._problem, len(self.seeds) // self.devices.num_chain_groups)

    def _run_chunk(
        self, sweeps: np.ndarray, is_run: np.ndarray, schedule: Schedule
    ) -> dict[str, Array]:
        gains = np.where(sweeps < schedule.num_discarded, tuning.gain(sweeps), 0)
        plan = self._on_each_device((sweeps, is_run, gains.astype(np.float32)))
        run = self.devices.compile(_run_chunk, donate=(0,))
        self._carry, record = run(self._carry, self._seeds, plan, self._problem)
        return record

    def _next_review(self, schedule: Schedule) -> int:
        return min(
            (self.num_done // _REVIEW_INTERVAL + 1) * _REVIEW_INTERVAL, schedule.num_discarded
        )

    def _review(self, schedule: Schedule) -> None:
        """Enlarge the pool if any chain has left too few slots for a refill."""
        if not self._grow:
            return
        problem = self._problem
        state, sizes = self._carry
        instances, active = self.devices.unshard((state.pool.instances, state.pool.active))
        size, total = problem.pool_size, self.num_instances
        if size >= total or size - active.sum(axis=1).max() >= problem.refill_size // 2:
            return
        extra = grown_pool(size) - size
        added = np.full((len(instances), extra), -1, np.int32)
        for chain, seed in enumerate(self.seeds):
            outside_pool = np.setdiff1d(np.arange(total), instances[chain])
            chosen = np.random.default_rng([*seed, self.num_done]).permutation(outside_pool)[:extra]
            added[chain, : len(chosen)] = chosen
        state = self.devices.compile(_add_slots)(state, self.devices.shard(added), problem)
        self._carry = jax.block_until_ready(state), sizes


def _chunk_length(problem: Problem, num_chains: int) -> int:
    """Return how many sweeps cost about `_CHUNK_FLOPS`, up to `_REVIEW_INTERVAL`."""
    tiles, tile_rows, width = problem.features.shape[-3:]
    flops = 4 * problem.refill_size * tiles * tile_rows * (width + problem.pool_size)
    flops += (1 + problem.num_jumps) * _CUBIC_FLOPS * problem.pool_size**3
    num_passes = problem.hamiltonian * _ASSUMED_LEAPS + problem.num_jumps
    flops += num_passes * _LEAP_FLOPS * tiles * tile_rows * problem.pool_size
    allowed = _CHUNK_FLOPS * (ACCELERATOR_SPEEDUP if problem.gpu_forms or has_accelerator() else 1)
    return min(round_up(int(allowed / (flops * num_chains))), _REVIEW_INTERVAL)


def _step_and_jump_sizes(problem: Problem) -> Array:
    return jnp.array([problem.step_size, problem.jump_size], jnp.float32)


def _start_chains(seeds: Array, problem: Problem) -> tuple[State, Array]:
    def start_chain(seed: Array) -> tuple[State, Array]:
        return start(start_key(seed), problem), _step_and_jump_sizes(problem)

    return jax.vmap(start_chain)(seeds)


def _run_chunk(
    carry: tuple[State, Array], seeds: Array, plan: tuple[Array, Array, Array], problem: Problem
) -> tuple[tuple[State, Array], dict[str, Array]]:
    """Run a chunk of sweeps, and return the new carry and a (chains, sweeps, ...) record.

    `plan` has each sweep's number, whether to run it, and its tuning gain. Sweeps that are not run
    pad the chunk to its one compiled length.
    """

    def sweep_chain(
        carry: tuple[State, Array], seed: Array, problem: Problem, number: Array, gain: Array
    ) -> tuple[tuple[State, Array], dict[str, Array]]:
        state, sizes = carry
        num_refills = jnp.where(number < NUM_SETTLING_SWEEPS, 0, problem.num_refills)
        problem = replace(problem, num_refills=num_refills, step_size=sizes[0], jump_size=sizes[1])
        state, record, acceptances = recorded_sweep(sweep_key(seed, number + 1), state, problem)
        return (state, tuning.tuned(sizes, acceptances, gain)), record

    sweep_chains = jax.jit(jax.vmap(sweep_chain, (0, 0, None, None, None)))
    shapes = sweep_chains.eval_shape(carry, seeds, problem, plan[0][0], plan[2][0])[1]
    blank = jax.tree.map(lambda shape: jnp.zeros(shape.shape, shape.dtype), shapes)

    def maybe_sweep(carry: Any, entry: tuple[Array, Array, Array]) -> tuple[Any, Any]:
        number, is_run, gain = entry
        # A loop of one turn or none, since `cond` would copy the kernel columns.
        return lax.fori_loop(
            0,
            is_run.astype(jnp.int32),
            lambda _, result: sweep_chains(result[0], seeds, problem, number, gain),
            (carry, blank),
        )

    carry, record = lax.scan(maybe_sweep, carry, plan)
    return carry, jax.tree.map(lambda values: values.swapaxes(0, 1), record)


def _add_slots(states: State, added: Array, problem: Problem) -> State:
    """Append the instances `added`, (chains, slots), to each chain's pool as inactive slots."""

    def add(state: State, added: Array, problem: Problem) -> State:
        index = jnp.concatenate([state.pool.instances, added])
        active = jnp.pad(state.pool.active, (0, len(added)))
        filled = fill_pool(state.latent, index, active, problem)
        coefficients = jnp.pad(state.coefficients, (0, len(added)))
        return state._replace(
            pool=filled.pool, projection=filled.projection, coefficients=coefficients
        )

    return jax.vmap(add, (0, 0, None))(states, added, problem)
