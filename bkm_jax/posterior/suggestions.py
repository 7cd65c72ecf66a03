"""Which training instances to label next."""

import numpy as np

# The factor on an instance's priority for each instance of its bag that ranks above it. A bag's
# instances resemble one another, so this spreads the suggestions over the bags.
_SAME_BAG_DISCOUNT = 0.8
# The least variance p(1 − p) of a label that is worth asking for. Below it, the label is settled.
_MIN_VARIANCE = 1e-4
# A seed that users are unlikely to choose. Data simulated from the same one would have its labels
# tied to the draw.
_SEED = (0, 1)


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
    noise = np.random.default_rng(_SEED).gumbel(size=len(variance)) if at_random else 0
    # The noise comes before the ranking within bags. Otherwise the discount would fall on the same
    # rows every time, and a large bag's likeliest positives would never be drawn.
    priority = np.log(variance + 1e-30) + noise
    order = np.lexsort((-priority, owners))
    rank_in_bag = np.arange(len(order)) - np.searchsorted(owners, owners[order])
    ranked = order[np.argsort(-priority[order] - np.log(_SAME_BAG_DISCOUNT) * rank_in_bag)]
    rows = ranked[variance[ranked] > _MIN_VARIANCE][:count]
    return rows, columns[rows]
