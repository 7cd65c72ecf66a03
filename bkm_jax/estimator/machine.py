"""The classifier: the library's front door."""

import os
import warnings
from typing import Any, Self

import jax
import numpy as np
from scipy.special import expit
from sklearn.base import clone
from sklearn.utils.validation import check_is_fitted

from bkm_jax.data.classes import Several, split_classes
from bkm_jax.estimator.base import FITTED_TYPES, of_lead
from bkm_jax.estimator.fitting import Fit, Result
from bkm_jax.estimator.intake import Intake
from bkm_jax.estimator.predictor import BagPredictor
from bkm_jax.estimator.several import fit_each
from bkm_jax.model.kernels import PairFunction
from bkm_jax.model.prior import Prior
from bkm_jax.model.supervision import Constraints, Supervision
from bkm_jax.posterior import diagnostics, export
from bkm_jax.posterior.mixture import SWAPPED
from bkm_jax.sampler.problem import Problem
from bkm_jax.sampler.state import Draw


class BayesianKernelMachine(BagPredictor):
    """A classifier of instances, learned from labels on bags (Carbonetto et al.).

    An instance x is positive with probability Φ(f(x)), where f(x) = Σ_k γ_k β_k ψ(x, x_k) + b
    sums kernels at a few training instances. A Gibbs sampler draws those centres, their
    coefficients and the unknown instance labels. Settings left at "auto" are searched for on
    left-out training bags, and predictions average the best few; `summary` lists them.

    Parameters
    ----------
    supervision
        What a bag's label says of its instances: `Constraints`, `GroupStatistics`,
        `NoisyThreshold` or "auto".
    kernel
        "gaussian", "laplacian", "cauchy", "polynomial", "linear", or a JAX function of two
        feature vectors.
    kernel_width
        σ in exp(−d²/σ), after any standardising: a number, one for each feature, "auto", or
        "per_feature" to learn one for each. The last two also choose the prior's ε and ν, if open.
    prior
        A `Prior`. Whatever it leaves open is scaled to the data.
    num_active
        The number of centres that the prior expects. By default from 60 to 200, by N.
    standardize
        Whether to scale each feature to mean 0 and variance 1; "rank" to replace it by its rank
        among the training values; or "auto".
    fit_intercept
        Without the intercept b, an instance far from all centres has probability 0.5.
    pooling
        How instances make a bag's probability: "max", "softmax", "mean", "sum" or "auto".
    pos_label
        The class of the bags that hold a positive instance, where the labels leave it unclear.
    class_weight
        "balanced", or a dict from class to weight. It multiplies `sample_weight`.
    inference
        "gibbs" samples the leading model exactly. "laplace" runs no chains, and draws from a
        Gaussian around each model's mode: far quicker, with rougher spreads and intervals.
    num_chains, num_warmup, num_samples, thinning
        Each chain discards `num_warmup` sweeps, then keeps `num_samples`, one in every
        `thinning`. By default that doubles from 125 until the chains agree and the bag
        probabilities have a median ESS of 400, or a chain has spent 2,000 sweeps (fewer above
        8,192 instances, down to 250). "laplace" takes `num_chains` times `num_samples`
        independent draws, by default 50 a chain.
    pool_size
        The most centres a draw can have. By default it follows `num_active`, and grows in warm-up.
    parameter_expansion
        Whether to take the step of §4.2, which speeds mixing.
    hamiltonian
        Whether each sweep also moves β with the instance labels summed out. Without that the
        paper's five kernels remain, and the chains seldom converge on real data.
    distribute
        "chains" splits the chains over all of JAX's devices. "bags" splits the data instead:
        each process passes `fit` only its own bags.
    max_memory
        The bytes that the chains may take on a device; by default, what is free. Fewer chains
        run at a time if that helps.
    random_state
        An integer seed, or None for a fresh one.
    progress_bar
        Whether to show progress.

    Attributes
    ----------
    classes_, pos_label_
        The classes, sorted, or the columns of several labels; and of two, the positive one.
    estimators_
        With several classes, each one's model against the rest, or None if all bags or none had
        it. The attributes from `inclusion_proba_` to `prior_` are then theirs alone.
    instance_proba_
        One array a training bag: each instance's probability of being positive, given the labels.
    inclusion_proba_
        For all training instances, bag after bag: the probability of being a centre.
    posterior_
        A dict of (chain, draw) arrays, which ArviZ takes as it is.
    supervision_, kernel_width_, standardize_, pooling_, prior_
        The settings of the leading model, which the two attributes above describe too.
    chosen_
        The names of those that the fit chose.

    Examples
    --------
    >>> model = BayesianKernelMachine(supervision=Constraints(min_positive=2), num_chains=2)
    >>> model.get_params()["num_chains"]
    2
    """

    supervision_ = of_lead("settings.supervision")

    def __init__(
        self,
        supervision: Supervision | str = "auto",
        *,
        kernel: str | PairFunction = "gaussian",
        kernel_width: Any = "auto",
        prior: Prior | None = None,
        num_active: int | None = None,
        standardize: bool | str = "auto",
        fit_intercept: bool = True,
        pooling: str = "auto",
        pos_label: Any = None,
        class_weight: dict[Any, float] | str | None = None,
        inference: str = "gibbs",
        num_chains: int = 4,
        num_warmup: int | None = None,
        num_samples: int | None = None,
        thinning: int = 1,
        pool_size: int | None = None,
        parameter_expansion: bool = True,
        hamiltonian: bool = True,
        distribute: str | None = None,
        max_memory: float | None = None,
        random_state: int | None = 0,
        progress_bar: bool = True,
    ) -> None:
        self.supervision = supervision
        self.kernel = kernel
        self.kernel_width = kernel_width
        self.prior = prior
        self.num_active = num_active
        self.standardize = standardize
        self.fit_intercept = fit_intercept
        self.pooling = pooling
        self.pos_label = pos_label
        self.class_weight = class_weight
        self.inference = inference
        self.num_chains = num_chains
        self.num_warmup = num_warmup
        self.num_samples = num_samples
        self.thinning = thinning
        self.pool_size = pool_size
        self.parameter_expansion = parameter_expansion
        self.hamiltonian = hamiltonian
        self.distribute = distribute
        self.max_memory = max_memory
        self.random_state = random_state
        self.progress_bar = progress_bar

    @property
    def pos_label_(self) -> Any:
        return self.classes_.tolist()[self._positive_index]

    @classmethod
    def paper(cls, **changes: Any) -> Self:
        """Return a model with the settings of the paper's §6.1, and any `changes` to them.

        The paper prints σ = 0.01, but its program multiplies d² by that: the width is 100.
        """
        settings: dict[str, Any] = {
            "supervision": Constraints(min_positive=15),
            "kernel_width": 100.0,
            "prior": Prior(a=1, mu=0.01, nu=0.01, epsilon=0.01, mu_alpha=0.01),
            "num_active": 200,
            "standardize": True,
            "fit_intercept": False,
            "pooling": "sum",
            "hamiltonian": False,
            "num_chains": 1,
            "num_warmup": 100,
            "num_samples": 1900,
        }
        return cls(**settings | changes)

    def fit(
        self,
        bags: Any,
        y: Any = None,
        instance_labels: Any = None,
        *,
        proportions: Any = None,
        min_positive: Any = None,
        min_negative: Any = None,
        groups: Any = None,
        sample_weight: Any = None,
        bag_ids: Any = None,
        checkpoint: str | os.PathLike[str] | None = None,
        draws: Draw | None = None,
    ) -> Self:
        """Draw from the posterior. After Ctrl-C the model keeps the draws made so far.

        Parameters
        ----------
        bags
            `Bags`; a list of (instances, features) arrays, DataFrames or sparse matrices; or one
            such table, with `bag_ids`. NaN is a missing value.
        y
            One class a bag, or for several labels a row of 0 and 1. A negative bag has no
            positive instance, or under `NoisyThreshold` few.
        instance_labels
            One array a bag, of 1, 0 or NaN for unknown, with a column for each of several
            classes; or a table like that of `suggest_labels`.
        proportions
            Each bag's share of positives, held as firmly as `GroupStatistics.confidence` says.
            Exactly 0 or 1 fixes the bag's labels.
        min_positive, min_negative
            One number a bag, in place of those in `Constraints`.
        groups
            One id a bag, such as its patient. A group is left out whole when settings are chosen.
        sample_weight
            One number a bag. Zero drops the bag. Other weights act on the search, the modes and
            the calibration, but not on the chains.
        bag_ids
            Each row's bag, or the name of the column that holds it. The other arguments may
            then have one value a row, or be a Series indexed by bag id.
        checkpoint
            A folder in which to keep the chains. A later fit with the same data and settings
            goes on from there, also to a larger `num_samples`.
        draws
            The draws of your own chains on this model's `make_problem` of the same data, in
            place of running any: records from `sampler.draw`, stacked as (chain, draw, ...).
        """
        intake = Intake(
            self.get_params(deep=False),
            bags,
            y,
            bag_ids=bag_ids,
            instance_labels=instance_labels,
            proportions=proportions,
            min_positive=min_positive,
            min_negative=min_negative,
            groups=groups,
            sample_weight=sample_weight,
        )
        inputs, several = intake.inputs, None
        if draws is None and self.distribute != "bags":
            several = split_classes(
                inputs.y, inputs.label_names, self.pos_label, inputs.num_classes
            )
        if several:
            interrupted = self._fit_several(intake, several, checkpoint)
        else:
            fit = Fit.of(intake)
            found, interrupted = (
                fit.run(checkpoint) if draws is None else fit.adopt(draws, checkpoint)
            )
            if found is not None:
                self._keep(found, fit)
        if interrupted:
            raise KeyboardInterrupt
        self._warn_of_direction()
        for one in self._members():
            one._warn_of_chains()
        return self

    def make_problem(self, bags: Any, y: Any = None, **labels: Any) -> Problem:
        """Return the input of `init` and `step`, for a chain of your own.

        It takes the data as `fit` does, and chooses any setting left at "auto" as `fit` would.
        """
        given = self.get_params(deep=False) | {"distribute": None, "inference": "gibbs"}
        return jax.device_put(Fit.of(Intake(given, bags, y, **labels)).problem())

    def summary(self) -> diagnostics.Summary:
        """Return a DataFrame of R-hat and effective sample sizes, headed by the settings used.

        The rows `bag_probability` and `instance_probability` stand for up to 256 training bags
        and instances: they have the worst R-hat, the median ESS and the average mean and sd.

        The heading, which is also in `attrs`, lists the models that were kept, and scores the
        search on left-out bags. Warns with `ConvergenceWarning` if the chains disagree. Several
        classes have a line of heading and a block of rows each.
        """
        if self._joint is None:
            return super().summary()
        named = zip(self.classes_.tolist(), self.estimators_, strict=True)
        return diagnostics.summarize_each({name: one.summary() for name, one in named if one})

    def to_arviz(self) -> Any:
        """Return the draws for `az.summary`, `az.loo`, `az.compare` and predictive checks.

        The variable `y` has each training bag's log-likelihood, its observed value and simulated
        ones: its proportion if it was given one, and otherwise 1 if it is positive. Very many
        draws of very large data are thinned. A model with `inference="laplace"`, or one stored
        in format 1, has only the groups `posterior` and `sample_stats`.
        """
        check_is_fitted(self)
        if self._joint:
            raise ValueError("Each class has chains of its own. Use estimators_[k].to_arviz().")
        return export.to_arviz(self.posterior_, self._bag_draws)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags

    def _keep(self, result: Result, fit: Fit) -> None:
        super()._keep(result, fit)
        training, inputs = fit.site.training, fit.intake.inputs
        self.classes_, self._positive_index = training.classes, training.positive_index
        # Bags of weight zero keep their places, and have the probabilities of new bags.
        sizes = np.zeros(len(inputs.is_kept), int)
        sizes[inputs.is_kept], sizes[~inputs.is_kept] = inputs.bags.sizes, inputs.dropped.sizes
        is_kept, (chance, inclusion) = np.repeat(inputs.is_kept, sizes), np.zeros((2, sizes.sum()))
        chance[is_kept], inclusion[is_kept] = result.instance_proba, result.inclusion_proba
        if not is_kept.all():
            chance[~is_kept] = result.mixture.instance_mean(self._encoding(inputs.dropped))
        self.instance_proba_ = np.split(chance, np.cumsum(sizes)[:-1])
        self.inclusion_proba_ = inclusion

    def _fit_several(self, intake: Intake, several: Several, checkpoint: Any) -> bool:
        """Fit and keep a model for each class. Return whether Ctrl-C came."""
        results, joint, interrupted = fit_each(intake, several, checkpoint)
        self._keep_input(intake)
        self.classes_, self._joint = several.classes, joint
        self.estimators_ = [None] * len(several.classes)
        for index, (result, fit) in results.items():
            self.estimators_[index] = clone(self).set_params(class_weight=None, kernel=self.kernel)
            self.estimators_[index]._keep(result, fit)
        like = self._members()[0].instance_proba_
        columns = [
            np.concatenate(one.instance_proba_)
            if one
            else np.full(sum(map(len, like)), expit(rate))
            for one, rate in zip(self.estimators_, joint.base_rates, strict=True)
        ]
        self.instance_proba_ = np.split(np.column_stack(columns), np.cumsum([*map(len, like[:-1])]))
        return interrupted

    def _warn_of_direction(self) -> None:
        if self._joint is None and SWAPPED in self._mixture.left_out:
            other = self.classes_.tolist()[1 - self._positive_index]
            warnings.warn(
                f"The bags of class {other!r} seem to be those with the telling instances, but "
                f"{self.pos_label_!r} was taken as positive. Set pos_label={other!r}, or "
                f"pos_label={self.pos_label_!r} to keep this. cross_val_predict and "
                "VotingClassifier recode sorted labels as 0 and 1, which can swap them.",
                stacklevel=3,
            )


MODEL_TYPES = FITTED_TYPES | {"BayesianKernelMachine": BayesianKernelMachine}
