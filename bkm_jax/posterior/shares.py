"""How many of a new bag's instances are positive, when its share may differ from training's.

An instance's likelihood ratio r is its odds divided by the odds of the training share. The bag's
share s then has the likelihood Π (1 − s + s · r), and is given Jeffreys' prior.
"""

import math
from collections.abc import Callable

import numpy as np

from bkm_jax.data.bag_array import BagArray
from bkm_jax.posterior.classifier import DrawBatches, simulate_counts

# Cells of the grid on which a share's posterior is computed. They are equally likely a priori.
# More cells are finer, and each costs a pass over the instances.
_NUM_CELLS = 32
# Posterior draws that are used. More give steadier quantiles, and take longer.
_MAX_DRAWS = 256
# Instances in each part of the bags that is counted at once, which bounds the memory.
_PART_INSTANCES = 2**15
# Bags in such a part. Each holds a log-likelihood for every cell and draw.
_PART_BAGS = 256


def count_draws(
    chances: Callable[[], DrawBatches], base_shares: np.ndarray, bags: BagArray
) -> tuple[np.ndarray, slice]:
    """Return (kept draws, bags, outputs) counts of positives, and the slice of draws that is kept.

    `chances` yields the instances' probabilities under `base_shares`, which is (draws, outputs).
    """
    kept, owners = slice(None, None, math.ceil(len(base_shares) / _MAX_DRAWS)), bags.owners()
    odds = (base_shares / (1 - base_shares)).astype("f4")[kept, None]
    rng = np.random.default_rng(0)

    def ratios() -> DrawBatches:
        for rows, block in chances():
            block = block[kept].clip(1e-7, 1 - 1e-6)
            yield rows, block / (1 - block) / odds

    def shares(cells: np.ndarray) -> np.ndarray:
        return np.sin(np.pi / 2 * cells / _NUM_CELLS, dtype=np.float32) ** 2

    grid = shares(np.arange(_NUM_CELLS) + 0.5)
    log_likelihoods = np.zeros((_NUM_CELLS, len(odds), len(bags), base_shares.shape[1]), np.float32)
    for rows, block in ratios():
        present, starts = np.unique(owners[rows], return_index=True)
        for total, share in zip(log_likelihoods, grid, strict=True):
            total[:, present] += np.add.reduceat(np.log(1 - share + share * block), starts, axis=1)
    # The Gumbel-max trick draws a cell from its posterior.
    cells = np.argmax(log_likelihoods + rng.gumbel(size=log_likelihoods.shape), axis=0)
    drawn_shares = shares(cells + rng.random(cells.shape))

    def given_share(rows: slice, ratio: np.ndarray) -> tuple[slice, np.ndarray]:
        bag_share = drawn_shares[:, owners[rows]]
        return rows, bag_share * ratio / (1 - bag_share + bag_share * ratio)

    return simulate_counts((given_share(*pair) for pair in ratios()), bags), kept


def count_interval(
    counts_of: Callable[[BagArray], np.ndarray], bags: BagArray, tails: list[float]
) -> np.ndarray:
    """Return (bags, outputs, 2): the `tails` quantiles of the counts that `counts_of` draws."""
    by_part = (
        np.quantile(counts_of(part), tails, axis=0, method="inverted_cdf")
        for part in bags.stretches(_PART_INSTANCES, _PART_BAGS)
    )
    return np.moveaxis(np.hstack([*by_part]), 0, 2)
