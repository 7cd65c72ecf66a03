"""The pooled model's chains. They share one mass matrix, one step size and each path's length."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from bkm_jax.chains.devices import ONE_DEVICE, OneDevice
from bkm_jax.chains.keys import sweep_key
from bkm_jax.chains.run import Progress, Run, numerics
from bkm_jax.chains.schedule import Schedule
from bkm_jax.model.xla import has_accelerator
from bkm_jax.pooled import moves
from bkm_jax.pooled.moves import PooledState
from bkm_jax.pooled.problem import PATH_LENGTH, PooledProblem

# Warm-up tunes the step size towards this mean acceptance.
_ACCEPTANCE = 0.8
# The mass is found again after these shares of warm-up. Until the last, paths are half as long.
_REVIEWS = (0.25, 0.6)
# A path has at most so many leapfrog steps.
_MOST_LEAPS = 96
# A chunk has so many moves, or fewer if it would pass over more than so many values of the basis.
_MOST_MOVES, _CHUNK_CELLS = 8, 2**25
# Multiples of this, less their whole parts, spread the paths' lengths evenly.
_GOLDEN = (5**0.5 - 1) / 2

Carry = tuple[PooledState, Array]
"""The chains' states, and the step size."""


class PooledRun(Run):
    """`problems` has one for each local device. `mass` gives its inverse root from positions."""

    def __init__(
        self,
        seeds: np.ndarray,
        problems: Sequence[PooledProblem],
        mass: Callable[[np.ndarray], np.ndarray],
        devices: OneDevice = ONE_DEVICE,
        resume: Progress | None = None,
    ) -> None:
        self._mass, self._cells = mass, problems[0].functions.size * len(problems[0].mode)
        with numerics():
            super().__init__(seeds, devices, resume)
            self._problem = problem = devices.put(problems)
            if resume:
                self._carry = devices.put([resume.carry])
            else:
                states = devices.compile(_start_chains)(self._seeds, problem)
                self._carry = states, problem.step_size, problem.inverse_mass_root

    def _chunk_length(self) -> int:
        cells = _CHUNK_CELLS * (64 if has_accelerator() else 1)
        return _MOST_MOVES if self._cells * _MOST_MOVES <= 4 * cells else 1

    def _run_chunk(self, sweeps: np.ndarray, runs: np.ndarray, schedule: Schedule) -> dict:
        last_review = _reviews(schedule)[-1]
        # The step size settles ever more gently once the mass no longer changes.
        gains = 1.2 / (1 + np.maximum(sweeps - last_review, 0) / 3)
        gains *= sweeps < schedule.num_discarded
        lengths = PATH_LENGTH * (0.5 + sweeps * _GOLDEN % 1) / (1 + (sweeps < last_review))
        plan = self._on_each_device((sweeps, runs, np.float32(gains), np.float32(lengths)))
        states, step_size, root = self._carry
        problem = replace(self._problem, inverse_mass_root=root)
        run = self.devices.compile(_run_chunk)
        carry, record = run((states, step_size), self._seeds, plan, problem)
        self._carry = *carry, root
        return record

    def _next_review(self, schedule: Schedule) -> int:
        return min(
            end for end in (*_reviews(schedule), schedule.num_discarded) if end > self.num_done
        )

    def _review(self, schedule: Schedule) -> None:
        if self.num_done in _reviews(schedule):
            states, step_size, _ = self._carry
            root = self._mass(self.devices.collect(states.position))
            self._carry = states, step_size, self._on_each_device(root)


def _reviews(schedule: Schedule) -> list[int]:
    return [round(share * schedule.num_discarded) for share in _REVIEWS]


def _start_chains(seeds: Array, problem: PooledProblem) -> PooledState:
    return jax.vmap(lambda seed: moves.start(sweep_key(seed, 0), problem))(seeds)


def _run_chunk(
    carry: Carry, seeds: Array, plan: tuple[Array, ...], problem: PooledProblem
) -> tuple[Carry, dict[str, Array]]:
    """Follow a plan: for each move its number, whether to run it, how far to tune, and its length.

    Moves that are not run fill the chunk up to its one compiled length.
    """

    def move(carry: Carry, entry: tuple[Array, ...]) -> tuple[Carry, dict[str, Array]]:
        (states, step_size), (number, runs, gain, length) = carry, entry
        num_leaps = jnp.clip(jnp.ceil(length / step_size), 2, _MOST_LEAPS).astype(jnp.int32)
        tuned = replace(problem, step_size=step_size, num_leaps=jnp.where(runs, num_leaps, -1))
        states, info = jax.vmap(
            lambda seed, state: moves.step(sweep_key(seed, number + 1), state, tuned)
        )(seeds, states)
        step_size *= jnp.exp(runs * gain * (info.acceptance.mean() - _ACCEPTANCE))
        counts = jnp.full(len(seeds), num_leaps)
        return (states, step_size), states._asdict() | info._asdict() | {"num_leaps": counts}

    carry, record = lax.scan(move, carry, plan)
    return carry, jax.tree.map(lambda values: values.swapaxes(0, 1), record)
