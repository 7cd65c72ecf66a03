"""Chains of Hamiltonian moves alone. They share one mass, one step size and each path's length."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from bkm_jax.chains.devices import OneDevice
from bkm_jax.chains.run import Progress, Run, numerics, start_key, sweep_key
from bkm_jax.chains.schedule import Schedule
from bkm_jax.model.xla import has_accelerator
from bkm_jax.pooled import moves
from bkm_jax.pooled.moves import PooledState
from bkm_jax.pooled.problem import PATH_LENGTH, PooledProblem

# Warm-up tunes the step size towards this mean acceptance.
_ACCEPTANCE = 0.8
# The mass may be found again after these shares of warm-up. Until the last, paths are half as long.
_REVIEWS = (0.25, 0.6)
# A chunk has so many moves, or fewer if it would pass over more than so many values of the basis.
_MOST_MOVES, _CHUNK_CELLS = 8, 2**25
# Multiples of this, less their whole parts, spread the paths' lengths evenly.
_GOLDEN = (5**0.5 - 1) / 2

Carry = tuple[Any, Array]
"""The chains' states, and the step size."""


class HamiltonianRun(Run):
    """Runs `step` on paths of a mean `path_length`. `problems` has one for each local device.

    The chains begin at `states`, or at their places in `resume`.
    """

    def __init__(
        self,
        step: Callable[..., Any],
        path_length: float,
        states: Any,
        seeds: np.ndarray,
        problems: Sequence[Any],
        devices: OneDevice,
        resume: Progress | None,
    ) -> None:
        self._step, self._path_length = step, path_length
        self._cells = problems[0].functions.size * len(getattr(problems[0], "mode", [0]))
        with numerics():
            super().__init__(seeds, devices, resume)
            self._problem = devices.put(problems)
            self._carry = devices.put([resume.carry]) if resume else self._first_carry(states)

    def _first_carry(self, states: Any) -> tuple[Any, ...]:
        return jax.tree.map(self.devices.shard, states), self._problem.step_size

    def _tuned_problem(self) -> Any:
        return self._problem

    def _chunk_length(self) -> int:
        cells = _CHUNK_CELLS * (64 if has_accelerator() else 1)
        return _MOST_MOVES if self._cells * _MOST_MOVES <= 4 * cells else 1

    def _run_chunk(self, sweeps: np.ndarray, runs: np.ndarray, schedule: Schedule) -> dict:
        last_review = _reviews(schedule)[-1]
        # The step size settles ever more gently once the mass no longer changes.
        gains = 1.2 / (1 + np.maximum(sweeps - last_review, 0) / 3)
        gains *= sweeps < schedule.num_discarded
        lengths = self._path_length * (0.5 + sweeps * _GOLDEN % 1) / (1 + (sweeps < last_review))
        plan = self._on_each_device((sweeps, runs, np.float32(gains), np.float32(lengths)))
        run = self.devices.compile(_chunk_of(self._step))
        carry, record = run(self._carry[:2], self._seeds, plan, self._tuned_problem())
        self._carry = *carry, *self._carry[2:]
        return record

    def _next_review(self, schedule: Schedule) -> int:
        return min(
            end for end in (*_reviews(schedule), schedule.num_discarded) if end > self.num_done
        )

    def _review(self, schedule: Schedule) -> None:
        """The mass stays as it is."""


class PooledRun(HamiltonianRun):
    """The pooled model's chains. `mass` gives its inverse root from their positions."""

    def __init__(self, mass: Callable[[np.ndarray], np.ndarray], *arguments: Any) -> None:
        self._mass = mass
        super().__init__(moves.step, PATH_LENGTH, None, *arguments)

    def _first_carry(self, states: None) -> tuple[Any, ...]:
        started = self.devices.compile(_start_chains)(self._seeds, self._problem)
        return started, self._problem.step_size, self._problem.inverse_mass_root

    def _tuned_problem(self) -> PooledProblem:
        return replace(self._problem, inverse_mass_root=self._carry[2])

    def _review(self, schedule: Schedule) -> None:
        if self.num_done in _reviews(schedule):
            states, step_size, _ = self._carry
            root = self._mass(self.devices.unshard(states.position))
            self._carry = states, step_size, self._on_each_device(root)


def _reviews(schedule: Schedule) -> list[int]:
    return [round(share * schedule.num_discarded) for share in _REVIEWS]


def _start_chains(seeds: Array, problem: PooledProblem) -> PooledState:
    return jax.vmap(lambda seed: moves.start(start_key(seed), problem))(seeds)


@cache
def _chunk_of(step: Callable[..., Any]) -> Callable[..., Any]:
    return partial(_run_chunk, step)


def _run_chunk(
    step: Callable[..., Any], carry: Carry, seeds: Array, plan: tuple[Array, ...], problem: Any
) -> tuple[Carry, dict[str, Array]]:
    """Follow a plan: for each move its number, whether to run it, how far to tune, and its length.

    Moves that are not run fill the chunk up to its one compiled length.
    """

    def move(carry: Carry, entry: tuple[Array, ...]) -> tuple[Carry, dict[str, Array]]:
        (states, step_size), (number, runs, gain, length) = carry, entry
        num_leaps = moves.num_leaps(length, step_size)
        tuned = replace(problem, step_size=step_size, num_leaps=jnp.where(runs, num_leaps, -1))
        states, info = jax.vmap(
            lambda seed, state: step(sweep_key(seed, number + 1), state, tuned)
        )(seeds, states)
        step_size *= jnp.exp(runs * gain * (info.acceptance.mean() - _ACCEPTANCE))
        counts = jnp.full(len(seeds), num_leaps)
        return (states, step_size), states._asdict() | info._asdict() | {"num_leaps": counts}

    carry, record = lax.scan(move, carry, plan)
    return carry, jax.tree.map(lambda values: values.swapaxes(0, 1), record)
