"""The hyperparameters of the Bayesian kernel machine (paper §2)."""

from dataclasses import dataclass, fields

from bkm_jax.model.checks import check_positive


@dataclass(frozen=True)
class Prior:
    """Hyperparameters, under the paper's symbols. Any left as None is scaled to the data.

    Each training instance is a kernel centre with probability τ ~ Beta(a, b). The centres'
    coefficients are β ~ N(0, δ² (ΨᵀΨ + εI)⁻¹), with δ² ~ InverseGamma(μ/2, ν/2).

    Parameters
    ----------
    a, b
        Of N instances, N·a / (a + b) are centres on average. A larger `a` makes that tighter.
        By default the mean is `num_active`, and `a` is ten times that.
    mu, nu
        δ² lies near ν/μ. A larger `mu` makes that tighter, and a larger `nu` gives more
        confident probabilities. By default `mu` is 100, and `nu` is searched for.
    epsilon
        The ridge ε. A larger ridge gives a smoother classifier, and a small one lets f vary in more
        directions than a few labels can settle. By default it is searched for.
    mu_alpha
        Degrees of freedom μ_α of the parameter expansion (§4.2). It changes how fast the
        chains mix and not the posterior. The paper's ν_α cancels out.
    intercept_scale
        Prior standard deviation of the intercept, whose prior mean is zero.
    ceiling
        A soft limit on the number of centres K: beyond it the prior falls by a further factor
        of exp(−(K − ceiling)²/4). Large data would otherwise ask for ever more, at ever
        more cost. By default it is 221, or a little above a `num_active` that you set.
        The paper has none, and nor does a prior whose `a` or `b` you give.

    Examples
    --------
    >>> Prior(a=1, b=3, mu=6, nu=30, epsilon=0.1).nu
    30
    """

    a: float | None = None
    b: float | None = None
    mu: float | None = None
    nu: float | None = None
    epsilon: float | None = None
    mu_alpha: float = 0.01
    intercept_scale: float = 2.0
    ceiling: float | None = None

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            if value is not None or field.default is not None:
                check_positive(f"Prior.{field.name}", value)
