"""Runs several chains under `vmap`, in compiled chunks driven from Python.

A sweep's random key depends only on its chain's seed and its number, so the draws do not depend
on where a run is interrupted. Python regains control between chunks, for progress and Ctrl-C.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from bkm_jax.chains.devices import ONE_DEVICE, OneDevice
from bkm_jax.chains.keys import sweep_key
from bkm_jax.chains.schedule import Schedule
from bkm_jax.model.products import has_accelerator, one_blas_thread
from bkm_jax.sampler import regression, sweep
from bkm_jax.sampler.problem import Problem
from bkm_jax.sampler.shapes import grown_pool, round_up
from bkm_jax.sampler.state import State
from bkm_jax.sampler.sweep import NUM_SETTLING, fill_pool

# A chunk is about this much arithmetic: two seconds on two cores. Shorter ones would spend
# much of their time on mapping fresh scratch memory.
_CHUNK_FLOPS = 1.7e11
# An accelerator is taken to be so many times faster.
_ACCELERATION = 64
# A leapfrog step waits for memory: each kernel value costs about as much as so many operations.
_LEAP_FLOPS = 30
# The pool's size is reviewed after every so many sweeps of warm-up, and at its end.
_REVIEW = 16
# Warm-up moves the logs of each chain's step size and jump size towards these acceptances, ever
# more gently.
_ACCEPTANCES, _GAIN = (0.8, 0.55), 1.5


class Progress(NamedTuple):
    """All that a run needs to go on after a restart, as host arrays."""

    carry: tuple[State, np.ndarray | None]
    """The chains' states, and (chains, 2) step and jump sizes, which format 1 lacks."""
    num_done: int
    record: dict[str, np.ndarray]


@contextmanager
def numerics() -> Iterator[None]:
    """Allow float64, and keep LAPACK to one thread, for the length of a block."""
    with jax.enable_x64(), one_blas_thread():
        yield


class Run:
    """Chains part of the way through a schedule.

    Parameters
    ----------
    seeds
        (chains, 2) uint32.
    problems
        One for each local device.
    resume
        Where an earlier run on one device had got to.
    """

    def __init__(
        self,
        seeds: np.ndarray,
        problems: Sequence[Problem],
        devices: OneDevice = ONE_DEVICE,
        resume: Progress | None = None,
    ) -> None:
        self.seeds, self.devices = seeds, devices
        self.num_instances = int(problems[0].num_instances)
        self._num_each = len(seeds) // devices.num_teams
        with numerics():
            self._seeds = devices.deal(seeds)
            # A sweep has no use for the ranks, and is compiled once for problems with and without.
            self._problem = devices.put([replace(one, ranks=None) for one in problems])
            if resume is None:
                start_chains = devices.compile(_start_chains)
                self._carry = jax.block_until_ready(start_chains(self._seeds, self._problem))
            else:
                states, sizes = resume.carry
                sizes = np.tile(_sizes(problems[0]), (len(seeds), 1)) if sizes is None else sizes
                self._carry = devices.put([(states, sizes)])
        self.num_done = resume.num_done if resume else 0
        self._records = [resume.record] if resume and resume.record else []

    def advance(self, schedule: Schedule, grow: bool = True) -> Iterator[int]:
        """Go on to the end of the schedule, yielding the number of sweeps in each chunk.

        With `grow`, a pool that is nearly full is enlarged during warm-up.
        """
        run_chunk = self.devices.compile(_run_chunk, donate=(0,))
        while self.num_done < schedule.num_sweeps:
            problem = replace(self._problem, pool_size=self._carry[0].pool.instances.shape[-1])
            length = _chunk_length(problem, self._num_each)
            sweeps = self.num_done + np.arange(length, dtype=np.int32)
            warm = NUM_SETTLING + schedule.num_warmup
            review = min((self.num_done // _REVIEW + 1) * _REVIEW, warm)
            runs = sweeps < (review if self.num_done < warm else schedule.num_sweeps)
            keeps = runs & schedule.keeps(sweeps)
            gains = np.where(sweeps < warm, _GAIN / (1 + sweeps / 4) ** 0.75, 0).astype(np.float32)
            with numerics():
                plan = self.devices.put([(sweeps, runs, gains)] * self.devices.num_local)
                self._carry, record = run_chunk(self._carry, self._seeds, plan, problem)
                record = self.devices.collect(record)
                self.num_done += int(runs.sum())
                if keeps.any():
                    self._records.append({key: value[:, keeps] for key, value in record.items()})
                if grow and self.num_done == review:
                    self._grow_pool(problem)
            yield int(runs.sum())

    def record(self) -> dict[str, np.ndarray]:
        """Return the kept sweeps as (chains, draws, ...) arrays; nothing if there are none yet."""
        if len(self._records) > 1:
            self._records = [jax.tree.map(lambda *parts: np.concatenate(parts, 1), *self._records)]
        return self._records[0] if self._records else {}

    def progress(self) -> Progress:
        """Return what `resume` takes. Its arrays may share memory with the run: save them now."""
        return Progress(self.devices.get(self._carry)[0], self.num_done, self.record())

    def _grow_pool(self, problem: Problem) -> None:
        """Enlarge the pool if any chain has left too few slots for a refill."""
        state, sizes = self._carry
        index, active = self.devices.collect((state.pool.instances, state.pool.active))
        size, total = problem.pool_size, self.num_instances
        if size >= total or size - active.sum(axis=1).max() >= problem.refill_size // 2:
            return
        extra = grown_pool(size) - size
        added = np.full((len(index), extra), -1, np.int32)
        for chain, seed in enumerate(self.seeds):
            others = np.setdiff1d(np.arange(total), index[chain])
            chosen = np.random.default_rng([*seed, self.num_done]).permutation(others)[:extra]
            added[chain, : len(chosen)] = chosen
        state = self.devices.compile(_add_slots)(state, self.devices.deal(added), problem)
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
    start = (regression if problem.measured else sweep).start
    return jax.vmap(lambda seed: (start(sweep_key(seed, 0), problem), _sizes(problem)))(seeds)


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
        run = (regression if problem.measured else sweep).recorded_sweep
        state, record, acceptances = run(sweep_key(seed, number + 1), state, problem)
        was_tried = jnp.array([problem.hamiltonian, problem.num_jumps * num_refills > 0])
        sizes *= jnp.exp(gain * was_tried * (acceptances - jnp.float32(_ACCEPTANCES)))
        return (state, sizes), record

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
