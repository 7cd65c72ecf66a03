"""Takes the chains of a fit from start to end, with progress and a safe Ctrl-C."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np

from bkm_jax.chains.checkpoint import Checkpoint
from bkm_jax.chains.run import Progress, Run
from bkm_jax.chains.schedule import Record, Schedule


def run_chains(
    new_run: Callable[[np.ndarray, Progress | None], Run],
    seeds: np.ndarray,
    stages: list[Schedule],
    is_enough: Callable[[Record], bool],
    show_progress: Callable[[int, int], object],
    checkpoint: Checkpoint | None,
) -> tuple[Record | None, bool]:
    """Run chains, whose `seeds` are (batches, chains, 2), one batch after another.

    The first batch stops at the first stage whose record `is_enough`, and later batches stop at the
    same stage. `show_progress` is given the sweeps done and the sweeps planned. Return the draws,
    if there are any, and whether Ctrl-C came.
    """
    records: list[Record] = []
    num_batches, batch_size = seeds.shape[:2]

    def run_stage(run: Run, schedule: Schedule) -> None:
        length, chunks = schedule.num_sweeps, run.advance(schedule)
        while not interrupted.is_set() and next(chunks, 0):
            done = batch * length + run.num_done
            show_progress(done * batch_size, num_batches * length * batch_size)
            if checkpoint:
                checkpoint.write_chains(batch, run, force=run.num_done == length)
        if checkpoint and run.num_done < length:
            checkpoint.write_chains(batch, run, force=True)

    with _deferred_interrupt() as interrupted:
        for batch, batch_seeds in enumerate(seeds):
            resume = checkpoint.read_chains(batch, stages[-1]) if checkpoint else None
            run = new_run(batch_seeds, resume)
            for schedule in [stage for stage in stages if stage.num_sweeps >= run.num_done]:
                run_stage(run, schedule)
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
    """Concatenate the batches' records along the axis of chains."""

    def joined(parts: list[np.ndarray]) -> np.ndarray:
        # A pool that grew less than another batch's is padded with -1, which is an inactive slot.
        largest = np.max([part.shape for part in parts], axis=0)
        paddings = ([(0, extra) for extra in largest - part.shape] for part in parts)
        pairs = zip(parts, paddings, strict=True)
        return np.concatenate([np.pad(*pair, constant_values=-1) for pair in pairs])

    return {key: joined([record[key] for record in records]) for key in records[0]}


@contextmanager
def _deferred_interrupt() -> Iterator[threading.Event]:
    """Turn a first Ctrl-C into a flag, so that the chunk under way ends and is kept."""
    flag = threading.Event()
    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield flag
        return

    def on_interrupt(*_: object) -> None:
        flag.set()
        signal.signal(signal.SIGINT, signal.default_int_handler)

    signal.signal(signal.SIGINT, on_interrupt)
    try:
        yield flag
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)
