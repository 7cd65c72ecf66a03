"""The Gibbs chains of the paper's model. Each has its own centres, and tunes its own steps."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from bkm_jax.chains.devices import ONE_DEVICE, OneDevice
from bkm_jax.chains.run import Progress, Run, numerics, start_key, sweep_key
from bkm_jax.chains.schedule import Schedule
from bkm_jax.model.shapes import NUM_SETTLING, grown_pool, round_up
from bkm_jax.model.xla import has_accelerator
from bkm_jax.sampler import tuning
from bkm_jax.sampler.problem import Problem
from bkm_jax.sampler.state import State
from bkm_jax.sampler.sweep import fill_pool, recorded_sweep, start

# A chunk is about this much arithmetic: two seconds on two cores. Shorter ones would spend
# much of their time on mapping fresh scratch memory.
_CHUNK_FLOPS = 1.7e11
# An accelerator is taken to be so many times faster.
_ACCELERATION = 64
# A leapfrog step waits for memory: each kernel value costs about as much as so many operations.
_LEAP_FLOPS = 30
# The pool's size is reviewed after every so many sweeps of warm-up, and at its end.
_REVIEW = 16


class GibbsRun(Run):
    """`problems` has one for each local device. With `grow`, warm-up enlarges a crowded pool."""

    def __init__(
        self,
        seeds: np.ndarray,
        problems: Sequence[Problem],
        devices: OneDevice = ONE_DEVICE,
        resume: Progress | None = None,
        grow: bool = True,
    ) -> None:
        self.num_instances, self._grow = int(problems[0].num_instances), grow
        with numerics():
            super().__init__(seeds, devices, resume)
            # A sweep has no use for the ranks, and is compiled once for problems with and without.
            self._fixed = devices.put([replace(one, ranks=None) for one in problems])
            if resume is None:
                start_chains = devices.compile(_start_chains)
                self._carry = jax.block_until_ready(start_chains(self._seeds, self._fixed))
            else:
                # Format 1 has no step and jump sizes.
                states, sizes = resume.carry
                sizes = np.tile(_sizes(problems[0]), (len(seeds), 1)) if sizes is None else sizes
                self._carry = devices.put([(states, sizes)])

    @property
    def _problem(self) -> Problem:
        return replace(self._fixed, pool_size=self._carry[0].pool.instances.shape[-1])

    def _chunk_length(self) -> int:
        return _chunk_length(self._problem, len(self.seeds) // self.devices.num_chain_groups)

    def _run_chunk(self, sweeps: np.ndarray, runs: np.ndarray, schedule: Schedule) -> dict:
        gains = np.where(sweeps < schedule.num_discarded, tuning.gain(sweeps), 0)
        plan = self._on_each_device((sweeps, runs, gains.astype(np.float32)))
        run = self.devices.compile(_run_chunk, donate=(0,))
        self._carry, record = run(self._carry, self._seeds, plan, self._problem)
        return record

    def _next_review(self, schedule: Schedule) -> int:
        return min((self.num_done // _REVIEW + 1) * _REVIEW, schedule.num_discarded)

    def _review(self, schedule: Schedule) -> None:
        """Enlarge the pool if any chain has left too few slots for a refill."""
        if not self._grow:
            return
        problem = self._problem
        state, sizes = self._carry
        index, active = self.devices.unshard((state.pool.instances, state.pool.active))
        size, total = problem.pool_size, self.num_instances
        if size >= total or size - active.sum(axis=1).max() >= problem.refill_size // 2:
            return
        extra = grown_pool(size) - size
        added = np.full((len(index), extra), -1, np.int32)
        for chain, seed in enumerate(self.seeds):
            others = np.setdiff1d(np.arange(total), index[chain])
            chosen = np.random.default_rng([*seed, self.num_done]).permutation(others)[:extra]
            added[chain, : len(chosen)] = chosen
        state = self.devices.compile(_add_slots)(state, self.devices.shard(added), problem)
        self._carry = jax.block_until_ready(state), sizes


def _chunk_length(problem: Problem, num_chains: int) -> int:
    tiles, tile_rows, width = problem.features.shape[-3:]
    flops = 4 * problem.refill_size * tiles * tile_rows * (width + problem.pool_size)
    flops += (1 + problem.num_jumps) * 100 * problem.pool_size**3
    num_passes = problem.hamiltonian * 10 + problem.num_jumps
    flops += num_passes * _LEAP_FLOPS * tiles * tile_rows * problem.pool_size
    allowed = _CHUNK_FLOPS * (_ACCELERATION if problem.gpu_forms or has_accelerator() else 1)
    return min(round_up(int(allowed / (flops * num_chains))), _REVIEW)


def _sizes(problem: Problem) -> Array:
    return jnp.array([problem.step_size, problem.jump_size], jnp.float32)


def _start_chains(seeds: Array, problem: Problem) -> tuple[State, Array]:
    return jax.vmap(lambda seed: (start(start_key(seed), problem), _sizes(problem)))(seeds)


def _run_chunk(
    carry: tuple[State, Array], seeds: Array, plan: tuple[Array, Array, Array], problem: Problem
) -> tuple[tuple[State, Array], dict[str, Array]]:
    """Follow a plan: for each sweep its number, whether to run it, and how far to tune it.

    Sweeps that are not run fill the chunk up to its one compiled length.
    """

    def sweep_chain(
        carry: tuple[State, Array], seed: Array, problem: Problem, number: Array, gain: Array
    ) -> tuple[tuple[State, Array], dict[str, Array]]:
        state, sizes = carry
        num_refills = jnp.where(number < NUM_SETTLING, 0, problem.num_refills)
        problem = replace(problem, num_refills=num_refills, step_size=sizes[0], jump_size=sizes[1])
        state, record, acceptances = recorded_sweep(sweep_key(seed, number + 1), state, problem)
        return (state, tuning.tuned(sizes, acceptances, gain)), record

    sweep_chains = jax.jit(jax.vmap(sweep_chain, (0, 0, None, None, None)))
    shapes = sweep_chains.eval_shape(carry, seeds, problem, plan[0][0], plan[2][0])[1]
    blank = jax.tree.map(lambda shape: jnp.zeros(shape.shape, shape.dtype), shapes)

    def maybe_sweep(carry: Any, entry: tuple[Array, Array, Array]) -> tuple[Any, Any]:
        number, run, gain = entry
        # A loop of one turn or none, since `cond` would copy the kernel columns.
        return lax.fori_loop(
            0,
            run.astype(jnp.int32),
            lambda _, both: sweep_chains(both[0], seeds, problem, number, gain),
            (carry, blank),
        )

    carry, record = lax.scan(maybe_sweep, carry, plan)
    return carry, jax.tree.map(lambda values: values.swapaxes(0, 1), record)


def _add_slots(states: State, added: Array, problem: Problem) -> State:
    def add(state: State, added: Array, problem: Problem) -> State:
        index = jnp.concatenate([state.pool.instances, added])
        active = jnp.pad(state.pool.active, (0, len(added)))
        filled = fill_pool(state.latent, index, active, problem)
        coefficients = jnp.pad(state.coefficients, (0, len(added)))
        return state._replace(
            pool=filled.pool, projection=filled.projection, coefficients=coefficients
        )

    return jax.vmap(add, (0, 0, None))(states, added, problem)
