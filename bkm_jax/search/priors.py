"""Fills in the parts of a `Prior` that the user left open.

Under the paper's vague prior δ² climbs into the thousands and most centres die, so ours holds K
near its target and the variance of f near a set value.
"""

from dataclasses import replace

from bkm_jax.model.prior import Prior
from bkm_jax.model.spec import MOST_ACTIVE, ModelSpec
from bkm_jax.search.basis import Basis
from bkm_jax.search.grid import Candidate

_MU = 100.0
# a, in units of the expected K.
_FIRMNESS = 10.0
# G's leading eigenvalues grow with the number of centres. Searched ridges are stated for so many.
_RIDGE_CENTRES = 256


def fill_in(spec: ModelSpec, num_active: float, basis: Basis, candidate: Candidate) -> Prior:
    """Return a complete prior, for so many centres and the candidate's smoothness and spread."""
    prior, total = spec.prior, basis.num_instances
    if not (prior.a or prior.b or prior.ceiling):
        # Large data would otherwise ask for ever more centres.
        target = spec.num_active or max(MOST_ACTIVE, num_active)
        prior = replace(prior, ceiling=round(target + 1.5 * target**0.5))
    num_active = min(num_active, 0.9 * total)
    odds = (total - num_active) / num_active
    a, mu = prior.a or (prior.b / odds if prior.b else _FIRMNESS * num_active), prior.mu or _MU
    epsilon = prior.epsilon or candidate.ridge * basis.unit * len(basis.spectrum) / _RIDGE_CENTRES
    nu = prior.nu or mu * basis.delta2(epsilon, candidate.amplitude)
    return replace(prior, a=a, b=prior.b or a * odds, mu=mu, epsilon=epsilon, nu=nu)
