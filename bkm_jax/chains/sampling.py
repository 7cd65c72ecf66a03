"""Takes the chains of a fit from start to end, with progress and a safe Ctrl-C."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np

from bkm_jax.chains import memory
from bkm_jax.chains.checkpoint import Checkpoint
from bkm_jax.chains.run import Run
from bkm_jax.chains.schedule import Schedule
from bkm_jax.chains.sites import Site
from bkm_jax.sampler.problem import Effort, Problem

Record = dict[str, np.ndarray]
"""(chains, draws, ...) arrays."""


def count_parallel(
    site: Site, effort: Effort, num_chains: int, num_samples: int, max_memory: float | None
) -> int:
    """Return how many chains to run at a time, over all devices."""
    teams = site.devices.num_teams
    if num_chains % teams:
        raise ValueError(
            f"{num_chains} chains cannot be split evenly over {teams} devices. Make num_chains a "
            "multiple of that."
        )
    (rows, width), stored = site.training.bags.features.shape, site.training.bags.stored_width
    shape = rows if teams > 1 else -(-rows // site.devices.num_local), stored, width
    counts = num_chains // teams, num_samples, max_memory
    return teams * min(site.everyone(lambda: memory.chains_at_a_time(shape, effort, *counts)))


def run_chains(
    site: Site,
    problems: list[Problem],
    seeds: np.ndarray,
    stages: list[Schedule],
    is_enough: Callable[[Record], bool],
    grow: bool,
    show: Callable[[int, int], object],
    checkpoint: Checkpoint | None,
) -> tuple[Record | None, bool]:
    """Run chains, whose `seeds` are (batches, chains, 2), one batch after another.

    The first batch stops at the first stage at which `is_enough`, and the others at the same one.
    `show` is told the sweeps done and planned. Return the draws, if any, and whether Ctrl-C came.
    """
    records: list[Record] = []
    num_batches, num_each = seeds.shape[:2]

    def go_through(run: Run, schedule: Schedule) -> None:
        length, chunks = schedule.num_sweeps, run.advance(schedule, grow)
        while not interrupted.is_set() and next(chunks, 0):
            show((batch * length + run.num_done) * num_each, num_batches * length * num_each)
            if checkpoint:
                checkpoint.write_chains(batch, run, force=run.num_done == length)
        if checkpoint and run.num_done < length:
            checkpoint.write_chains(batch, run, force=True)

    with _deferred_interrupt() as interrupted:
        for batch, own_seeds in enumerate(seeds):
            resume = checkpoint.read_chains(batch, stages[-1]) if checkpoint else None
            run = Run(own_seeds, problems, site.devices, resume)
            for schedule in [one for one in stages if one.num_sweeps >= run.num_done]:
                go_through(run, schedule)
                if interrupted.is_set() or schedule == stages[-1] or is_enough(run.record()):
                    break
            stages = [schedule]
            # Chains must be equally long, so a batch cut short counts only if it is the first.
            if run.record() and (run.num_done == schedule.num_sweeps or not records):
                records.append(run.record())
            # Free this batch's kernel columns before the next one makes its own.
            del run, resume
            if interrupted.is_set():
                break
    return (_merge(records) if records else None), interrupted.is_set()


def _merge(records: list[Record]) -> Record:
    slots = max(one["centres"].shape[2] for one in records)

    def widened(values: np.ndarray) -> np.ndarray:
        """Fill up a pool that grew less than the others with inactive slots."""
        if values.ndim == 2:
            return values
        return np.pad(values, ((0, 0), (0, 0), (0, slots - values.shape[2])), constant_values=-1)

    return {key: np.concatenate([widened(one[key]) for one in records]) for key in records[0]}


@contextmanager
def _deferred_interrupt() -> Iterator[threading.Event]:
    """Turn a first Ctrl-C into a flag, so that the chunk under way ends and is kept."""
    flag = threading.Event()
    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield flag
        return

    def note(*_: object) -> None:
        flag.set()
        signal.signal(signal.SIGINT, signal.default_int_handler)

    signal.signal(signal.SIGINT, note)
    try:
        yield flag
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)
