import jax
import numpy as np
import pytest
from scipy import stats

from bkm_jax.model.truncated_normal import SignedNormal


@jax.jit
def draw(loc, positive):
    return SignedNormal(loc, positive).sample(jax.random.key(0), (100_000,))


@pytest.mark.parametrize("positive", [True, False])
@pytest.mark.parametrize("margin", [8, 1, 0, -3, -4.99, -5.01, -13, -40, -300])
def test_float32_draws_follow_the_distribution(margin, positive):
    sign = 1 if positive else -1
    draws = sign * np.asarray(draw(np.float32(sign * margin), positive), float)
    assert draws.min() > 0
    assert stats.kstest(draws, stats.truncnorm(-margin, np.inf, loc=margin).cdf).pvalue > 1e-3


def test_an_absurd_mean_gives_an_exponential_tail():
    assert np.mean(draw(np.float32(-1e8), True)) == pytest.approx(1e-8, rel=0.02)


def test_log_prob():
    distribution = SignedNormal(np.array([-2.0, 1.0, 1.0]), np.array([True, False, True]))
    expected = [
        stats.truncnorm(2, np.inf, loc=-2).logpdf(0.5),
        stats.truncnorm(-np.inf, -1, loc=1).logpdf(-0.5),
        -np.inf,
    ]
    np.testing.assert_allclose(distribution.log_prob(np.array([0.5, -0.5, -1])), expected, 1e-4)
