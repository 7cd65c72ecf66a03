"""Both tails of the normal distribution at once, for the sampler's inner loops.

JAX's `log_ndtr` works out three branches for each tail, and is slow both to compile and to run.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.polynomial import Chebyshev, Polynomial
from scipy.special import erfcx

# In standard deviations: the t that u = scale / (scale + t) maps to ½. That map brings the whole
# tail into (0, 1], where one short polynomial fits it.
_TAIL_SCALE = 3.0
# The degree of that polynomial, which makes it good to the last place of a float32.
_DEGREE = 10


def _remainder(x: np.ndarray) -> np.ndarray:
    """Return log(Φ(−t) / (u φ(t))) at u = (x + 1) / 2. It is smooth for x in [−1, 1]."""
    u = (x + 1) / 2
    return np.log(erfcx(_TAIL_SCALE * (1 / u - 1) / np.sqrt(2)) * np.sqrt(np.pi / 2) / u)


_COEFFICIENTS = Chebyshev.interpolate(_remainder, _DEGREE).convert(kind=Polynomial).coef.tolist()


class Probit(NamedTuple):
    """The log-probabilities of a label of 1 ("on") and of 0 ("off"), and their slopes in f."""

    log_on: Array
    """log Φ(f)."""
    log_off: Array
    """log Φ(−f)."""
    slope_on: Array
    """φ(f) / Φ(f), the derivative of `log_on`."""
    slope_off: Array
    """φ(f) / Φ(−f), minus the derivative of `log_off`."""


def probit(response: Array) -> Probit:
    """Return the log-probability of either label, however large f is."""
    u = _TAIL_SCALE / (_TAIL_SCALE + jnp.abs(response))
    remainder = jnp.zeros_like(u)
    for coefficient in reversed(_COEFFICIENTS):
        remainder = remainder * (2 * u - 1) + coefficient
    # Mills' ratio, Φ(−|f|) / φ(f).
    mills = u * jnp.exp(remainder)
    log_density = -(response**2 + float(np.log(2 * np.pi))) / 2
    # Beyond this the density would be a subnormal number, which slows CPUs.
    density = jnp.exp(jnp.maximum(log_density, -60))
    likelier = 1 - density * mills
    # Each pair has the likelier label first.
    logs = jnp.log(likelier), log_density + jnp.log(mills)
    slopes = density / likelier, 1 / mills
    is_on = response > 0
    return Probit(*(jnp.where(is_on, *pair) for pair in (logs, logs[::-1], slopes, slopes[::-1])))
