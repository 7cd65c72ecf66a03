"""Chains of Hamiltonian moves alone. They share a mass matrix, a step size and path lengths."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from bkm_jax.chains.devices import OneDevice
from bkm_jax.chains.run import ACCELERATOR_SPEEDUP, Progress, Run, numerics, start_key, sweep_key
from bkm_jax.chains.schedule import Schedule
from bkm_jax.model.xla import has_accelerator
from bkm_jax.pooled import moves
from bkm_jax.pooled.moves import PooledState
from bkm_jax.pooled.problem import PATH_LENGTH, PooledProblem

# The mean acceptance probability that warm-up aims for. A higher one needs shorter steps.
_TARGET_ACCEPTANCE = 0.8
# Shares of warm-up after which the mass may be estimated again. The rest of it is left for the
# step size to settle. Until the last of these, paths are half as long.
_REVIEW_SHARES = (0.25, 0.6)
# The change in the log step size for a unit of error in the acceptance. A higher gain adapts
# sooner, and is noisier.
_TUNING_GAIN = 1.2
# Moves after the last review in which that gain halves.
_GAIN_DECAY_MOVES = 3
# Moves in a chunk. More would return to Python less often, and answer Ctrl-C later.
_CHUNK_MOVES = 8
# Values of the basis, times outputs and moves. A chunk that would exceed this has a single move.
_MAX_CHUNK_CELLS = 2**27
# The fractional parts of the golden ratio's multiples spread the paths' lengths evenly.
_GOLDEN = (5**0.5 - 1) / 2

Carry = tuple[Any, Array]
"""The chains' states, and the step size."""


class HamiltonianRun(Run):
    """A run of chains that take the Hamiltonian move `step`, on paths of mean `path_length`.

    `problems` has a problem for each local device. The chains begin at `states`, or where `resume`
    left them.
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
        # Only a pooled problem has a mode, whose first axis is over the outputs.
        num_outputs = len(getattr(problems[0], "mode", [0]))
        self._cells_per_move = problems[0].functions.size * num_outputs
        with numerics():
            super().__init__(seeds, devices, resume)
            self._problem = devices.put(problems)
            self._carry = devices.put([resume.carry]) if resume else self._first_carry(states)

    def _first_carry(self, states: Any) -> tuple[Any, ...]:
        return jax.tree.map(self.devices.shard, states), self._problem.step_size

    def _tuned_problem(self) -> Any:
        return self._problem

    def _chunk_length(self) -> int:
        max_cells = _MAX_CHUNK_CELLS * (ACCELERATOR_SPEEDUP if has_accelerator() else 1)
        return _CHUNK_MOVES if self._cells_per_move * _CHUNK_MOVES <= max_cells else 1

    def _run_chunk(
        self, sweeps: np.ndarray, is_run: np.ndarray, schedule: Schedule
    ) -> dict[str, Array]:
        last_review = _review_sweeps(schedule)[-1]
        # The step size settles ever more gently once the mass no longer changes.
        gains = _TUNING_GAIN / (1 + np.maximum(sweeps - last_review, 0) / _GAIN_DECAY_MOVES)
        gains *= sweeps < schedule.num_discarded
        lengths = self._path_length * (0.5 + sweeps * _GOLDEN % 1) / (1 + (sweeps < last_review))
        plan = self._on_each_device((sweeps, is_run, np.float32(gains), np.float32(lengths)))
        run = self.devices.compile(_chunk_runner(self._step))
        carry, record = run(self._carry[:2], self._seeds, plan, self._tuned_problem())
        self._carry = *carry, *self._carry[2:]
        return record

    def _next_review(self, schedule: Schedule) -> int:
        ends = *_review_sweeps(schedule), schedule.num_discarded
        return min(end for end in ends if end > self.num_done)

    def _review(self, schedule: Schedule) -> None:
        """Do nothing, since only `PooledRun` has a mass to estimate again."""


class PooledRun(HamiltonianRun):
    """A run of the pooled model's chains. Its carry also holds the inverse root of the mass.

    `estimate_mass` returns that root, given the chains' positions. The other arguments are `seeds`,
    `problems`, `devices` and `resume`, as for `HamiltonianRun`.
    """

    def __init__(self, estimate_mass: Callable[[np.ndarray], np.ndarray], *arguments: Any) -> None:
        self._estimate_mass = estimate_mass
        super().__init__(moves.step, PATH_LENGTH, None, *arguments)

    def _first_carry(self, states: None) -> tuple[Any, ...]:
        started = self.devices.compile(_start_chains)(self._seeds, self._problem)
        return started, self._problem.step_size, self._problem.inverse_mass_root

    def _tuned_problem(self) -> PooledProblem:
        return replace(self._problem, inverse_mass_root=self._carry[2])

    def _review(self, schedule: Schedule) -> None:
        if self.num_done in _review_sweeps(schedule):
            states, step_size, _ = self._carry
            root = self._estimate_mass(self.devices.unshard(states.position))
            self._carry = states, step_size, self._on_each_device(root)


def _review_sweeps(schedule: Schedule) -> list[int]:
    return [round(share * schedule.num_discarded) for share in _REVIEW_SHARES]


def _start_chains(seeds: Array, problem: PooledProblem) -> PooledState:
    return jax.vmap(lambda seed: moves.start(start_key(seed), problem))(seeds)


@cache
def _chunk_runner(step: Callable[..., Any]) -> Callable[..., Any]:
    """Bind `_run_chunk` to a move. The cache keeps the function's identity, so it compiles once."""
    return partial(_run_chunk, step)


def _run_chunk(
    step: Callable[..., Any], carry: Carry, seeds: Array, plan: tuple[Array, ...], problem: Any
) -> tuple[Carry, dict[str, Array]]:
    """Run a chunk of moves, and return the new carry and a (chains, moves, ...) record.

    `plan` has each move's number, whether to run it, its tuning gain and its path length. Moves
    that are not run pad the chunk to its one compiled length.
    """

    def move(carry: Carry, entry: tuple[Array, ...]) -> tuple[Carry, dict[str, Array]]:
        states, step_size = carry
        number, is_run, gain, length = entry
        num_leaps = moves.num_leaps(length, step_size)
        tuned = replace(problem, step_size=step_size, num_leaps=jnp.where(is_run, num_leaps, -1))
        states, info = jax.vmap(
            lambda seed, state: step(sweep_key(seed, number + 1), state, tuned)
        )(seeds, states)
        step_size *= jnp.exp(is_run * gain * (info.acceptance.mean() - _TARGET_ACCEPTANCE))
        counts = jnp.full(len(seeds), num_leaps)
        return (states, step_size), states._asdict() | info._asdict() | {"num_leaps": counts}

    carry, record = lax.scan(move, carry, plan)
    return carry, jax.tree.map(lambda values: values.swapaxes(0, 1), record)
