"""How long the chains run."""

from typing import NamedTuple

import numpy as np

from bkm_jax.model.shapes import NUM_SETTLING
from bkm_jax.model.thresholds import (
    COSTLY_SWEEP_INSTANCES,
    EARLY_CHECK_INSTANCES,
    MANY_CHAINS,
    SINGLE_STAGE_INSTANCES,
)
from bkm_jax.posterior.mixing import superchains

Record = dict[str, np.ndarray]
"""The kept sweeps, as (chains, draws, ...) arrays."""

_FIRST_DRAWS = 125
# The most Gibbs sweeps after warm-up, for up to so many instances.
_BUDGETS = {2**13: 2000, 2**15: 1000, 2**17: 500, np.inf: 250}
# Above so many, chains that may be frozen are first looked at after these few sweeps.
_EARLY_LENGTHS = (32, 64)
# And many chains after these.
_SHORT_LENGTHS = (8, 16, 32)
# The warm-up of Hamiltonian chains, and the numbers of moves after it at which they are looked at.
_HAMILTONIAN_WARMUP = 25
_HAMILTONIAN_LENGTHS = (64, 96, 128, 176, 240, 336, 464, 640, 896, 1280, 2048)


class Schedule(NamedTuple):
    """Which sweeps are run and which are kept. A sweep of the pooled model is one move."""

    num_warmup: int
    num_samples: int
    thinning: int = 1

    @property
    def num_discarded(self) -> int:
        return NUM_SETTLING + self.num_warmup

    @property
    def num_sweeps(self) -> int:
        return self.num_discarded + self.num_samples * self.thinning

    def keeps(self, sweep: np.ndarray) -> np.ndarray:
        after = sweep + 1 - self.num_discarded
        return (after > 0) & (after % self.thinning == 0) & (sweep < self.num_sweeps)


def gibbs_stages(
    num_instances: int,
    num_chains: int,
    num_warmup: int | None,
    num_samples: int | None,
    thinning: int,
    may_freeze: bool,
) -> list[Schedule]:
    """Return the lengths at which a fit may stop: the one asked for, or doublings to a budget."""
    if num_warmup is None:
        num_warmup = 60 if num_instances <= COSTLY_SWEEP_INSTANCES else 40
    budget = next(sweeps for most, sweeps in _BUDGETS.items() if num_instances <= most)
    budget = _FIRST_DRAWS if may_freeze and num_instances > SINGLE_STAGE_INSTANCES else budget
    counts = [num_samples or _FIRST_DRAWS]
    while num_samples is None and 2 * counts[-1] * thinning <= budget:
        counts.append(2 * counts[-1])
    if num_samples is None and num_chains >= MANY_CHAINS:
        counts = [*_SHORT_LENGTHS, *counts]
    elif may_freeze and num_instances > EARLY_CHECK_INSTANCES:
        counts = [*_EARLY_LENGTHS, *counts]
    return [Schedule(num_warmup, count, thinning) for count in counts]


def hamiltonian_stages(
    num_chains: int, num_warmup: int | None, num_samples: int | None, thinning: int
) -> list[Schedule]:
    """Do as `gibbs_stages` does, for the pooled model or for frozen centres."""
    lengths = (*_SHORT_LENGTHS * (num_chains >= MANY_CHAINS), *_HAMILTONIAN_LENGTHS)
    within = [count for count in lengths if count * thinning <= lengths[-1]]
    counts = [num_samples] if num_samples else within or lengths[:1]
    num_warmup = _HAMILTONIAN_WARMUP if num_warmup is None else num_warmup
    return [Schedule(num_warmup, count, thinning) for count in counts]


def is_hopeless(
    num_instances: int, share_of_goal: float, share_of_budget: float, may_freeze: bool
) -> bool:
    """Whether the whole budget of a Gibbs fit would be too few draws.

    A small fit is quick, and so gets the benefit of the doubt: of all its budget, unless it can go
    on with frozen centres.
    """
    doubt = 1 if num_instances > COSTLY_SWEEP_INSTANCES else 0.5 * may_freeze
    return share_of_goal < doubt * share_of_budget


def chain_seeds(num_chains: int, rng: np.random.Generator) -> np.ndarray:
    """Return (chains, 2) uint32. The first of each pair settles where its chain starts."""
    seeds = rng.integers(2**32, size=(num_chains, 2), dtype=np.uint32)
    seeds[:, 0] = seeds[superchains(num_chains), 0]
    return seeds
