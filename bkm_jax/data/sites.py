"""Weights that discount the bags of a site, when they tend to share their label."""

import numpy as np
import pandas as pd


def site_weights(sites: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Return 1 / (1 + ρ (n − 1)) for each bag, whose site has n bags.

    Here ρ is the labels' correlation within sites, so this is the weight that a random effect for
    the site gives a bag in a comparison between sites. Where every site has a fair mix of labels,
    it is 1. Where a site has only one label, it counts as one bag, and a model gains little by
    learning to recognise it.
    """
    codes = pd.factorize(np.asarray(sites), use_na_sentinel=False)[0]
    sizes = np.bincount(codes)
    if y.dtype.kind == "f" or y.ndim == 2:
        table = pd.DataFrame(y).apply(pd.to_numeric, errors="coerce").rank()
    else:
        table = pd.get_dummies(pd.DataFrame(y)[0])
    scores = np.nan_to_num(((table - table.mean()) / table.std(ddof=0)).to_numpy(float))
    totals = pd.DataFrame(scores).groupby(codes).sum().to_numpy()
    squares = np.bincount(codes, np.sum(scores**2, axis=1))
    products = (np.sum(totals**2, axis=1) - squares) / np.maximum(sizes - 1, 1)
    # ρ is the mean product of the scores of two bags of one site, over the mean squared score.
    correlation = products.sum() / max(squares[sizes > 1].sum(), 1e-30)
    return 1 / (1 + np.clip(correlation, 0, 1) * (sizes - 1))[codes]
