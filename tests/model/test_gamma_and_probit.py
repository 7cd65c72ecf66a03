import jax
import numpy as np
import pytest
from scipy import special, stats

from bkm_jax.model.gamma import log_gamma
from bkm_jax.model.probit import probit


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("shape", [0.005, 0.5, 3, 40_000])
def test_log_gamma(shape, dtype):
    with jax.enable_x64():
        drawn = jax.jit(log_gamma)(jax.random.key(0), np.full(20_000, shape, dtype))
    assert stats.kstest(np.asarray(drawn, float), stats.loggamma(shape).cdf).pvalue > 1e-3


def test_probit_in_both_tails():
    f = np.float32(np.sinh(np.linspace(-6, 6, 2001)))
    found, f = jax.device_get(probit(f)), f.astype(float)
    for log, slope, x in (found.log_on, found.slope_on, f), (found.log_off, found.slope_off, -f):
        np.testing.assert_allclose(log, special.log_ndtr(x), rtol=2e-6, atol=3e-7)
        hazard = np.exp(stats.norm.logpdf(x) - special.log_ndtr(x))
        np.testing.assert_allclose(slope, hazard, rtol=2e-5, atol=1e-20)
