"""Which training instances to label next."""

import numpy as np

# Each instance taken from a bag lowers the worth of the rest by this factor: they resemble it.
_REPEAT = 0.8
_SETTLED = 1e-4


def most_doubtful(chance: np.ndarray, owners: np.ndarray, count: int) -> tuple[np.ndarray, ...]:
    """Return the rows and columns of (instances, classes) probabilities that are most in doubt."""
    columns = np.argmax(chance * (1 - chance), axis=1)
    doubt = np.max(chance * (1 - chance), axis=1)
    order = np.lexsort((-doubt, owners))
    earlier = np.arange(len(order)) - np.searchsorted(owners, owners[order])
    ranked = order[np.argsort(-np.log(doubt[order] + 1e-30) - np.log(_REPEAT) * earlier)]
    rows = ranked[doubt[ranked] > _SETTLED][:count]
    return rows, columns[rows]
