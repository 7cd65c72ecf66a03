"""Which training instances to label next."""

import numpy as np

# Each instance taken from a bag lowers the worth of the rest by this factor: they resemble it.
_REPEAT = 0.8
_SETTLED = 1e-4


def most_doubtful(
    chance: np.ndarray, owners: np.ndarray, count: int, at_random: bool
) -> tuple[np.ndarray, ...]:
    """Return the rows and columns of (instances, classes) probabilities that are most in doubt.

    For a model that can be calibrated, they are drawn `at_random` in proportion to their doubt. The
    most doubtful alone would all have one value, and say nothing of how fast the probability rises.
    """
    columns = np.argmax(chance * (1 - chance), axis=1)
    doubt = np.max(chance * (1 - chance), axis=1)
    order = np.lexsort((-doubt, owners))
    earlier = np.arange(len(order)) - np.searchsorted(owners, owners[order])
    worth = np.log(doubt[order] + 1e-30) + np.log(_REPEAT) * earlier
    ranked = order[
        np.argsort(-worth - at_random * np.random.default_rng(0).gumbel(size=len(order)))
    ]
    rows = ranked[doubt[ranked] > _SETTLED][:count]
    return rows, columns[rows]
