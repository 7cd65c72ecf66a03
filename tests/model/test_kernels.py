import jax.numpy as jnp
import numpy as np
import pytest
from scipy.spatial.distance import cdist

from bkm_jax.model.kernels import Kernel

rng = np.random.default_rng(0)
CENTRES, POINTS = rng.normal(size=(3, 4)).astype("f"), rng.normal(size=(5, 4)).astype("f")
DISTANCE, INNER = cdist(CENTRES, POINTS), CENTRES @ POINTS.T


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        ("gaussian", np.exp(-(DISTANCE**2))),
        ("laplacian", np.exp(-DISTANCE)),
        ("cauchy", 1 / (1 + DISTANCE**2)),
        ("polynomial", (1 + INNER) ** 3),
        ("linear", INNER),
        (lambda x, y: jnp.abs(x - y).sum(), cdist(CENTRES, POINTS, "cityblock")),
    ],
)
def test_values(function, expected):
    np.testing.assert_allclose(Kernel(function)(CENTRES, POINTS), expected, rtol=1e-4, atol=1e-6)


def test_mistakes_are_explained():
    with pytest.raises(ValueError, match="'gaussian'"):
        Kernel("rbf")
    with pytest.raises(ValueError, match="must return a scalar"):
        Kernel(lambda x, y: x * y)(CENTRES, POINTS)
