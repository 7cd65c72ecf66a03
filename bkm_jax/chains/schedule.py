"""How long the chains run."""

from typing import NamedTuple

import numpy as np

from bkm_jax.model.shapes import NUM_SETTLING

Record = dict[str, np.ndarray]
"""The kept sweeps, as (chains, draws, ...) arrays."""

_FIRST_DRAWS = 125
# Above so many instances a Gibbs sweep is costly, and the whole budget takes many minutes.
_LARGE = 4096
# The most Gibbs sweeps after warm-up, for up to so many instances.
_BUDGETS = {2**13: 2000, 2**15: 1000, 2**17: 500, np.inf: 250}
# The pooled model's warm-up, and the numbers of moves after it at which its chains are looked at.
_POOLED_WARMUP = 25
_POOLED_LENGTHS = (64, 96, 128, 176, 240, 336, 464, 640, 896, 1280, 2048)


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
    num_instances: int, num_warmup: int | None, num_samples: int | None, thinning: int
) -> list[Schedule]:
    """Return the lengths at which a fit may stop: the one asked for, or doublings to a budget."""
    if num_warmup is None:
        num_warmup = 60 if num_instances <= _LARGE else 40
    budget = next(sweeps for most, sweeps in _BUDGETS.items() if num_instances <= most)
    counts = [num_samples or _FIRST_DRAWS]
    while num_samples is None and 2 * counts[-1] * thinning <= budget:
        counts.append(2 * counts[-1])
    return [Schedule(num_warmup, count, thinning) for count in counts]


def pooled_stages(num_warmup: int | None, num_samples: int | None, thinning: int) -> list[Schedule]:
    """Do as `gibbs_stages` does, for the pooled model."""
    within = [count for count in _POOLED_LENGTHS if count * thinning <= _POOLED_LENGTHS[-1]]
    counts = [num_samples] if num_samples else within or _POOLED_LENGTHS[:1]
    num_warmup = _POOLED_WARMUP if num_warmup is None else num_warmup
    return [Schedule(num_warmup, count, thinning) for count in counts]


def is_hopeless(num_instances: int, share_of_goal: float, share_of_budget: float) -> bool:
    """Whether the whole budget of a large Gibbs fit would be too few draws."""
    return num_instances > _LARGE and share_of_goal < share_of_budget
