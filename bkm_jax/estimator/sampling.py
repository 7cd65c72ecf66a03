"""Takes the chains of a fit from start to end, with progress and a safe Ctrl-C."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from bkm_jax.sampler import chains
from bkm_jax.sampler.problem import Problem


class Sample(NamedTuple):
    """What some chains have kept."""

    record: dict[str, np.ndarray]
    """(chains, draws, ...) arrays."""
    label_means: np.ndarray
    """(rows,) each row's posterior probability of being positive."""


def sample(
    problem: Problem,
    seeds: np.ndarray,
    schedule: chains.Schedule,
    grow: bool,
    on_sweeps: Callable[[int], object],
) -> tuple[Sample | None, bool]:
    """Run one chain for each seed. Return the draws, if any, and whether Ctrl-C cut them short."""
    shared = chains.share(problem, len(seeds))
    run = chains.begin(seeds, shared)
    with _deferred_interrupt() as interrupted:
        for done in chains.advance(run, shared, schedule, grow):
            on_sweeps(done * len(seeds))
            if interrupted.is_set():
                break
    if not run.records:
        return None, interrupted.is_set()
    record = {key: np.concatenate([r[key] for r in run.records], axis=1) for key in run.records[0]}
    label_means = np.asarray(run.label_sums).mean(axis=0) / record["num_active"].shape[1]
    return Sample(record, label_means), interrupted.is_set()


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
