"""How long the chains run."""

from typing import NamedTuple

import numpy as np

from bkm_jax.model.shapes import NUM_SETTLING_SWEEPS
from bkm_jax.model.thresholds import (
    COSTLY_SWEEP_INSTANCES,
    EARLY_CHECK_INSTANCES,
    GIBBS_BUDGETS,
    MANY_CHAINS,
    SINGLE_STAGE_INSTANCES,
)
from bkm_jax.posterior.mixing import superchains

Record = dict[str, np.ndarray]
"""The kept sweeps, as (chains, draws, ...) arrays."""

# Sweeps of warm-up for Gibbs chains. More would tune their steps better, and take longer.
_GIBBS_WARMUP = 60
# Sweeps of warm-up above COSTLY_SWEEP_INSTANCES, where each takes longer.
_COSTLY_GIBBS_WARMUP = 40
# Draws of each Gibbs chain in the first full stage. Doubling it reaches each budget exactly.
_FIRST_DRAWS = 125
# Draws. Above EARLY_CHECK_INSTANCES, chains that may freeze their centres are first checked at
# these lengths, so that hopeless ones are given up soon.
_EARLY_LENGTHS = (32, 64)
# Draws. MANY_CHAINS chains or more are first checked at these lengths, by nested R-hat.
_SHORT_LENGTHS = (8, 16, 32)
# Moves of warm-up for Hamiltonian chains. They can be few, since all chains tune one step size.
_HAMILTONIAN_WARMUP = 25
# Draws at which Hamiltonian chains are checked. The ratio of about 1.4 trades the cost of the
# checks against draws made after the chains agree. The last is the budget.
_HAMILTONIAN_LENGTHS = (64, 96, 128, 176, 240, 336, 464, 640, 896, 1280, 2048)


class Schedule(NamedTuple):
    """Which sweeps are run and which are kept. A sweep of the pooled model is one move."""

    num_warmup: int
    num_samples: int
    thinning: int = 1

    @property
    def num_discarded(self) -> int:
        return NUM_SETTLING_SWEEPS + self.num_warmup

    @property
    def num_sweeps(self) -> int:
        return self.num_discarded + self.num_samples * self.thinning

    def keeps(self, sweep: np.ndarray) -> np.ndarray:
        """Mark the sweeps, numbered from 0, whose states are kept as draws."""
        since_warmup = sweep + 1 - self.num_discarded
        return (since_warmup > 0) & (since_warmup % self.thinning == 0) & (sweep < self.num_sweeps)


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
        num_warmup = (
            _GIBBS_WARMUP if num_instances <= COSTLY_SWEEP_INSTANCES else _COSTLY_GIBBS_WARMUP
        )
    budget = next(sweeps for limit, sweeps in GIBBS_BUDGETS.items() if num_instances <= limit)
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
    """Return the lengths at which pooled or frozen chains may stop.

    That is the length asked for, or else rising lengths up to a budget.
    """
    short_lengths = _SHORT_LENGTHS if num_chains >= MANY_CHAINS else ()
    lengths = [*short_lengths, *_HAMILTONIAN_LENGTHS]
    within_budget = [count for count in lengths if count * thinning <= lengths[-1]]
    counts = [num_samples] if num_samples else (within_budget or lengths[:1])
    num_warmup = _HAMILTONIAN_WARMUP if num_warmup is None else num_warmup
    return [Schedule(num_warmup, count, thinning) for count in counts]


def is_hopeless(
    num_instances: int, share_of_goal: float, share_of_budget: float, may_freeze: bool
) -> bool:
    """Say whether Gibbs chains would fall short of their goal even with their whole budget.

    The share of the goal is taken to grow in proportion to the draws. A small fit is quick, so it
    is given up only if it can go on with frozen centres, and is on course for under half of the
    goal.
    """
    if num_instances > COSTLY_SWEEP_INSTANCES:
        return share_of_goal < share_of_budget
    return may_freeze and share_of_goal < share_of_budget / 2


def chain_seeds(num_chains: int, rng: np.random.Generator) -> np.ndarray:
    """Return (chains, 2) uint32. The first of each pair settles where its chain starts."""
    seeds = rng.integers(2**32, size=(num_chains, 2), dtype=np.uint32)
    seeds[:, 0] = seeds[superchains(num_chains), 0]
    return seeds
