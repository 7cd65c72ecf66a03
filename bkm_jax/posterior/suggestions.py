"""Which training instances to label next."""

import numpy as np

# The factor on an instance's priority for each instance of its bag that ranks above it. A bag's
# instances resemble one another, so this spreads the suggestions over the bags.
_SAME_BAG_DISCOUNT = 0.8
# The least variance p(1 − p) of a label that is worth asking for. Below it, the label is settled.
_MIN_VARIANCE = 1e-4


def most_uncertain(
    chance: np.ndarray, owners: np.ndarray, count: int, at_random: bool
) -> tuple[np.ndarray, ...]:
    """Return the rows and columns of the `count` most uncertain of (instances, classes) chances.

    A label's uncertainty is its variance p(1 − p). With `at_random`, rows are drawn in proportion
    to it, which suits a model that is to be calibrated: the most uncertain rows alone would all
    have the same p, and say nothing of how fast the probability rises.
    """
    columns = np.argmax(chance * (1 - chance), axis=1)
    variance = np.max(chance * (1 - chance), axis=1)
    order = np.lexsort((-variance, owners))
    rank_in_bag = np.arange(len(order)) - np.searchsorted(owners, owners[order])
    priority = np.log(variance[order] + 1e-30) + np.log(_SAME_BAG_DISCOUNT) * rank_in_bag
    noise = np.random.default_rng(0).gumbel(size=len(order)) if at_random else 0
    ranked = order[np.argsort(-priority - noise)]
    rows = ranked[variance[ranked] > _MIN_VARIANCE][:count]
    return rows, columns[rows]
