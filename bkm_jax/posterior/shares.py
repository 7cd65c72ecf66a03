"""How many of a new bag's instances are positive, when its share may be unlike those in training.

An instance's odds, over those of the training share, are its likelihood ratio r. A bag's own share
s then has the likelihood Π (1 − s + s · r), and Jeffreys' prior.
"""

from collections.abc import Callable

import numpy as np

from bkm_jax.data.bag_array import BagArray
from bkm_jax.posterior.classifier import Blocks, simulate_counts

# The posterior of a share is worked out on so many cells, which are equally likely a priori.
_CELLS = 32
# And under at most about so many of the draws.
_MOST_DRAWS = 256


def count_draws(
    chances: Callable[[], Blocks], usual: np.ndarray, bags: BagArray
) -> tuple[np.ndarray, slice]:
    """Return (some draws, bags, outputs) counts of positives, and which draws those are.

    `chances` are the instances' probabilities at the `usual` shares, which are (draws, outputs).
    """
    some, owners = slice(None, None, -(-len(usual) // _MOST_DRAWS)), bags.owners()
    odds, rng = (usual / (1 - usual)).astype("f4")[some, None], np.random.default_rng(0)

    def ratios() -> Blocks:
        for rows, block in chances():
            block = block[some].clip(1e-7, 1 - 1e-6)
            yield rows, block / (1 - block) / odds

    def shares(cells: np.ndarray) -> np.ndarray:
        return np.sin(np.pi / 2 * cells / _CELLS, dtype=np.float32) ** 2

    grid = shares(np.arange(_CELLS) + 0.5)
    log_likelihoods = np.zeros((_CELLS, len(odds), len(bags), usual.shape[1]), np.float32)
    for rows, block in ratios():
        present, starts = np.unique(owners[rows], return_index=True)
        for total, share in zip(log_likelihoods, grid, strict=True):
            total[:, present] += np.add.reduceat(np.log(1 - share + share * block), starts, axis=1)
    cells = np.argmax(log_likelihoods + rng.gumbel(size=log_likelihoods.shape), axis=0)
    drawn = shares(cells + rng.random(cells.shape))

    def given_share(rows: slice, block: np.ndarray) -> tuple[slice, np.ndarray]:
        own = drawn[:, owners[rows]]
        return rows, own * block / (1 - own + own * block)

    return simulate_counts((given_share(*pair) for pair in ratios()), bags), some


def count_interval(
    counts_of: Callable[[BagArray], np.ndarray], bags: BagArray, tails: list[float]
) -> np.ndarray:
    """Return (bags, outputs, 2): quantiles of the counts that a function draws for some bags."""
    found = (
        np.quantile(counts_of(part), tails, axis=0, method="inverted_cdf")
        for part in bags.stretches(2**15, _MOST_DRAWS)
    )
    return np.moveaxis(np.hstack([*found]), 0, 2)
