"""Fills in the parts of a `Prior` that the user left open.

Under the paper's vague prior δ² climbs into the thousands and most centres are dropped. The prior
made here holds the number of centres K near its target, and the variance of f near a set value.
"""

from dataclasses import replace

from bkm_jax.model.prior import Prior
from bkm_jax.model.spec import MAX_DEFAULT_ACTIVE, ModelSpec
from bkm_jax.search.basis import Basis
from bkm_jax.search.grid import Candidate

# The largest share of the instances that may be expected as centres. It keeps b above zero.
MAX_CENTRE_SHARE = 0.9
# The default μ, in degrees of freedom. It is large so as to hold δ² near ν/μ.
_MU = 100.0
# The default a, as a multiple of the expected K. A larger multiple holds K nearer its target.
_A_PER_CENTRE = 10.0
# Multiples of √K, about a standard deviation of K, by which the ceiling lies above the target.
_CEILING_MARGIN = 1.5
# Centres for which a candidate's ridge is stated. G's leading eigenvalues grow with their number.
_RIDGE_CENTRES = 256


def fill_in(spec: ModelSpec, num_active: float, basis: Basis, candidate: Candidate) -> Prior:
    """Return a complete prior for `num_active` centres and the candidate's ridge and amplitude."""
    prior, total = spec.prior, basis.num_instances
    if not (prior.a or prior.b or prior.ceiling):
        # Large data would otherwise ask for ever more centres.
        target = spec.num_active or max(MAX_DEFAULT_ACTIVE, num_active)
        prior = replace(prior, ceiling=round(target + _CEILING_MARGIN * target**0.5))
    num_active = min(num_active, MAX_CENTRE_SHARE * total)
    odds = (total - num_active) / num_active
    a = prior.a or (prior.b / odds if prior.b else _A_PER_CENTRE * num_active)
    mu = prior.mu or _MU
    ridge = candidate.ridge * basis.column_scatter * len(basis.spectrum) / _RIDGE_CENTRES
    epsilon = prior.epsilon or ridge
    nu = prior.nu or mu * basis.delta2(epsilon, candidate.amplitude)
    return replace(prior, a=a, b=prior.b or a * odds, mu=mu, epsilon=epsilon, nu=nu)
