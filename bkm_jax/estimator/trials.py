"""Scores a choice of settings on held-out bags.

Each fold is one short chain whose held-out bags stay in the data with their labels hidden. So
the folds run side by side under `vmap`, on the code compiled for the fit itself.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from bkm_jax.estimator.design import Choice, Design
from bkm_jax.estimator.pooling import Pooling, calibrate
from bkm_jax.estimator.targets import Training
from bkm_jax.sampler import chains
from bkm_jax.sampler.layout import hold_out

MIN_FOLDS = 4


class Outcome(NamedTuple):
    """How well some instance probabilities account for the bags."""

    pooling: Pooling
    losses: np.ndarray
    """One for each bag that can be scored."""


def assign_folds(training: Training, num_folds: int, rng: np.random.Generator) -> np.ndarray:
    """Deal whole groups to folds in turn, in order of their labels, so that folds are alike."""
    _, group, sizes = np.unique(training.groups, return_inverse=True, return_counts=True)
    share = np.where(np.isfinite(training.proportions), training.proportions, training.label)
    level = np.bincount(group, np.nan_to_num(share, nan=2)) / sizes
    order = np.lexsort((rng.random(len(sizes)), -sizes, level))
    return np.argsort(order)[group] % num_folds


def sample_bags(training: Training, num_instances: int, min_bags: int, seed: int) -> Training:
    """Return a sample of whole bags, stratified by label, with about so many instances."""
    parts = min(-(-len(training.bags.features) // num_instances), len(training.bags) // min_bags)
    if parts <= 1:
        return training
    singly = replace(training, groups=np.arange(len(training.bags)))
    return training.select(assign_folds(singly, parts, np.random.default_rng(seed)) == 0)


def can_calibrate(training: Training, at_least: int = 2) -> bool:
    """Whether both classes have so many groups of bags."""
    filled = training.bags.sizes > 0
    counts = (len(set(training.groups[filled & (training.label == c)])) for c in (0, 1))
    return min(counts) >= at_least


def score(training: Training, probabilities: np.ndarray, methods: tuple[str, ...]) -> Outcome:
    """Pick and calibrate a pooling: the first of `methods`, unless another is clearly better."""
    # Uncalibrated, only the maximum reads as "this bag holds a positive".
    plain = Pooling("max" if "max" in methods else methods[0])
    bags, best = training.bags, Outcome(plain, np.zeros(0))
    # A few empty or pure bags among proportions are too little to calibrate on.
    if can_calibrate(training, 5 if training.has_proportions else 1):
        labelled = np.isfinite(training.label) & (bags.sizes > 0)
        rows = np.repeat(labelled, bags.sizes)
        inputs = probabilities[rows], bags.select(labelled), training.label[labelled] == 1
        best, *others = (Outcome(*calibrate(method, *inputs)) for method in methods)
        best = _challenge(best, others)
        if others:
            sized = (calibrate(method, *inputs, sized=True) for method in ("mean", "softmax"))
            # The extra parameter is fitted on these same bags, so it pays a nat for that.
            best = _challenge(best, [Outcome(one, loss + 1 / len(loss)) for one, loss in sized])
    if training.has_proportions:
        given = np.isfinite(training.proportions) & (bags.sizes > 0)
        error = Pooling("mean").pool(probabilities, bags) - training.proportions
        # Twice n·error² is the log loss of a share near one half, up to a constant.
        return best._replace(losses=2 * (bags.sizes * error**2)[given])
    return best


def _challenge(best: Outcome, others: list[Outcome]) -> Outcome:
    challenger = min(others, key=lambda outcome: outcome.losses.sum(), default=best)
    return challenger if beats(challenger.losses, best.losses) else best


def beats(losses: np.ndarray, others: np.ndarray) -> bool:
    """Whether the total loss is lower by more than chance: one nat, and half a standard error."""
    gain = others - losses
    return len(gain) > 1 and gain.sum() > max(1, 0.5 * gain.std() * len(gain) ** 0.5)


@dataclass
class Trials:
    """Runs held-out trials. All use the same folds and random numbers, to compare closely."""

    design: Design
    num_parallel: int
    num_sweeps: int
    seed: int
    on_sweeps: Callable[[int], object]

    @property
    def num_folds(self) -> int:
        return -(-MIN_FOLDS // self.num_parallel) * self.num_parallel

    def held_out(self, choice: Choice) -> np.ndarray:
        """Return each instance's probability from the chain that did not see its bag's label."""
        training, rng = self.design.training, np.random.default_rng(self.seed)
        folds = np.repeat(assign_folds(training, self.num_folds, rng), training.bags.sizes)
        seeds = rng.integers(2**32, size=(self.num_folds, 2), dtype=np.uint32)
        problem = self.design.problem(choice)
        schedule = chains.Schedule(self.num_sweeps // 4, self.num_sweeps - self.num_sweeps // 4)
        probabilities = np.zeros(len(folds))
        for batch in np.arange(self.num_folds).reshape(-1, self.num_parallel):
            layouts = [hold_out(problem.layout, folds == fold) for fold in batch]
            run = chains.Run(seeds[batch], [problem], layouts=layouts)
            for done in run.advance(schedule, grow=False):
                self.on_sweeps(done * len(batch))
            for fold, sums in zip(batch, run.label_sums()[0], strict=True):
                probabilities[folds == fold] = sums[: len(folds)][folds == fold]
        return probabilities / schedule.num_samples
