"""How long the chains run."""

from typing import NamedTuple

import numpy as np

from bkm_jax.sampler.sweep import NUM_SETTLING

_FIRST_DRAWS = 125
# Above so many instances a sweep is costly, and the whole budget takes many minutes.
_LARGE = 4096
# The most sweeps after warm-up, for up to so many instances.
_BUDGETS = {2**13: 2000, 2**15: 1000, 2**17: 500, np.inf: 250}


class Schedule(NamedTuple):
    """Which sweeps are run and which are kept."""

    num_warmup: int
    num_samples: int
    thinning: int = 1

    @property
    def num_sweeps(self) -> int:
        return NUM_SETTLING + self.num_warmup + self.num_samples * self.thinning

    def keeps(self, sweep: np.ndarray) -> np.ndarray:
        after = sweep + 1 - NUM_SETTLING - self.num_warmup
        return (after > 0) & (after % self.thinning == 0) & (sweep < self.num_sweeps)


def stages(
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


def is_hopeless(num_instances: int, share_of_goal: float, share_of_budget: float) -> bool:
    """Whether a large fit's whole budget would be too few draws."""
    return num_instances > _LARGE and share_of_goal < share_of_budget
