"""Takes the chains of a fit from start to end, with progress and a safe Ctrl-C."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from bkm_jax.estimator.checkpoint import Checkpoint
from bkm_jax.sampler.chains import Run, Schedule


class Sample(NamedTuple):
    """What some chains have kept."""

    record: dict[str, np.ndarray]
    """(chains, draws, ...) arrays."""
    label_means: list[np.ndarray]
    """For each local problem, (rows,): each row's posterior probability of being positive."""


def sample(
    begin: Callable[[int], Run],
    num_batches: int,
    schedule: Schedule,
    grow: bool,
    on_sweeps: Callable[[int], object],
    checkpoint: Checkpoint | None,
) -> tuple[Sample | None, bool]:
    """Run batches of chains in turn. Return the draws, if any, and whether Ctrl-C came."""
    samples: list[Sample] = []
    with _deferred_interrupt() as interrupted:
        for batch in range(num_batches):
            run = begin(batch)
            on_sweeps(run.num_done * len(run.seeds))
            for done in () if interrupted.is_set() else run.advance(schedule, grow):
                on_sweeps(done * len(run.seeds))
                stopping = interrupted.is_set()
                if checkpoint:
                    is_last = stopping or run.num_done == schedule.num_sweeps
                    checkpoint.write_chains(batch, run, force=is_last)
                if stopping:
                    break
            record = run.record()
            # Chains must be equally long, so a batch cut short counts only if it is the first.
            if record and (run.num_done == schedule.num_sweeps or not samples):
                count = record["num_active"].shape[1]
                samples.append(Sample(record, [s.mean(axis=0) / count for s in run.label_sums()]))
            # Free this batch's kernel columns before the next one makes its own.
            del run
            if interrupted.is_set():
                break
    return (_merge(samples) if samples else None), interrupted.is_set()


def _merge(samples: list[Sample]) -> Sample:
    slots = max(one.record["centres"].shape[2] for one in samples)

    def widened(values: np.ndarray) -> np.ndarray:
        """Fill up a pool that grew less than the others with inactive slots."""
        if values.ndim == 2:
            return values
        return np.pad(values, ((0, 0), (0, 0), (0, slots - values.shape[2])), constant_values=-1)

    record = {
        key: np.concatenate([widened(one.record[key]) for one in samples])
        for key in samples[0].record
    }
    return Sample(record, list(np.mean([one.label_means for one in samples], axis=0)))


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
