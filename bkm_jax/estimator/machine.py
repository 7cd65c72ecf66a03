"""The estimator: the library's front door."""

from typing import Any, Self

import jax
import numpy as np
from sklearn.utils.validation import check_is_fitted
from tqdm.auto import tqdm

from bkm_jax.estimator import defaults, diagnostics
from bkm_jax.estimator.bags import as_bags
from bkm_jax.estimator.design import Choice, Design
from bkm_jax.estimator.draws import collect
from bkm_jax.estimator.parameters import check_parameters, seed_of
from bkm_jax.estimator.pooling import Pooling
from bkm_jax.estimator.predictor import BagPredictor
from bkm_jax.estimator.sampling import Sample, sample
from bkm_jax.estimator.targets import gather
from bkm_jax.estimator.trials import score
from bkm_jax.estimator.tuning import Request, tune
from bkm_jax.model.kernels import Kernel, PairFunction
from bkm_jax.model.prior import Prior
from bkm_jax.model.supervision import Constraints, Supervision
from bkm_jax.sampler.chains import Schedule
from bkm_jax.sampler.problem import Problem


class BayesianKernelMachine(BagPredictor):
    """A classifier of instances, learned from labels on bags (Carbonetto et al.).

    An instance x is positive with probability Φ(f(x)), where f(x) = Σ_k γ_k β_k ψ(x, x_k) + b
    sums kernels at a few training instances. A Gibbs sampler draws those centres, their
    coefficients and the unknown instance labels. Settings left at "auto" are chosen on held-out
    training bags; `summary` shows the result.

    Parameters
    ----------
    supervision
        What a positive bag says of its instances: `Constraints`, `GroupStatistics` or "auto".
    kernel
        "gaussian", "laplacian", "cauchy", "polynomial", "linear", or a JAX function of two
        feature vectors.
    kernel_width
        σ in exp(−d²/σ), after any standardising: a number, one for each feature, "auto", or
        "per_feature" to learn one for each.
    prior
        A `Prior`. Whatever it leaves open is scaled to the data.
    num_active
        The number of centres that the prior expects. By default 3√N, up to 200.
    standardize
        Whether to scale each feature to mean 0 and variance 1, or "auto".
    fit_intercept
        Without the intercept b, an instance far from all centres has probability 0.5.
    pooling
        How instances make a bag's probability: "max", "softmax", "mean", "sum" or "auto".
    pos_label
        The class of the bags that hold a positive instance, where the labels leave it unclear.
    num_chains, num_warmup, num_samples, thinning
        Each chain discards `num_warmup` sweeps, then keeps `num_samples`, one in every
        `thinning`. By default larger data gets fewer.
    pool_size
        The most centres a draw can have. By default it follows `num_active`, and grows in warm-up.
    parameter_expansion
        Whether to take the step of §4.2, which speeds mixing.
    random_state
        An integer seed, or None for a fresh one.
    progress_bar
        Whether to show progress.

    Attributes
    ----------
    classes_, pos_label_
        The two classes, sorted, and the positive one.
    instance_proba_
        One array a training bag: each instance's probability of being positive, given the labels.
    inclusion_proba_
        For all training instances, bag after bag: the probability of being a centre.
    posterior_
        A dict of (chain, draw) arrays, which ArviZ takes as it is.
    supervision_, kernel_width_, standardize_, pooling_, prior_
        The settings that were used.

    Examples
    --------
    >>> model = BayesianKernelMachine(supervision=Constraints(min_positive=2), num_chains=2)
    >>> model.get_params()["num_chains"]
    2
    """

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
        num_chains: int = 4,
        num_warmup: int | None = None,
        num_samples: int | None = None,
        thinning: int = 1,
        pool_size: int | None = None,
        parameter_expansion: bool = True,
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
        self.num_chains = num_chains
        self.num_warmup = num_warmup
        self.num_samples = num_samples
        self.thinning = thinning
        self.pool_size = pool_size
        self.parameter_expansion = parameter_expansion
        self.random_state = random_state
        self.progress_bar = progress_bar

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
        bag_ids: Any = None,
    ) -> Self:
        """Draw from the posterior. After Ctrl-C the model keeps the draws made so far.

        Parameters
        ----------
        bags
            A list of (instances, features) arrays, DataFrames or sparse matrices; or one such
            table, with `bag_ids`.
        y
            One label a bag, of two classes. A negative bag has no positive instance.
        instance_labels
            One array a bag, of 1, 0 or NaN for unknown.
        proportions
            Each bag's share of positives, held as firmly as `GroupStatistics.confidence` says.
            Exactly 0 or 1 fixes the bag's labels.
        min_positive, min_negative
            One number a bag, in place of those in `Constraints`.
        groups
            One id a bag, such as its patient. A group is held out whole when settings are chosen.
        bag_ids
            Each row's bag, or the name of the column that holds it. The other arguments may
            then have one value a row, or be a Series indexed by bag id.
        """
        design = self._design(
            bags,
            y,
            bag_ids,
            instance_labels=instance_labels,
            proportions=proportions,
            min_positive=min_positive,
            min_negative=min_negative,
            groups=groups,
        )
        schedule, seed = self._schedule(design), seed_of(self.random_state)
        choice, pooling = self._tune(design, schedule, seed)
        problem, prior = design.problem(choice)
        seeds = np.random.default_rng([seed, 1]).integers(2**32, size=(self.num_chains, 2))
        with self._progress("Sampling", schedule.num_sweeps * self.num_chains) as bar:
            kept, interrupted = sample(
                problem, seeds.astype(np.uint32), schedule, self.pool_size is None, bar.update
            )
        if kept is not None:
            self._keep(kept, design, problem, choice, prior, pooling)
        if interrupted:
            raise KeyboardInterrupt
        diagnostics.warn_of_trouble(self.posterior_)
        return self

    def make_problem(self, bags: Any, y: Any = None, **labels: Any) -> Problem:
        """Return the input of `init` and `step`, for a chain of your own.

        It takes the data as `fit` does, and chooses any setting left at "auto" as `fit` would.
        """
        design = self._design(bags, y, labels.pop("bag_ids", None), **labels)
        choice, _ = self._tune(design, self._schedule(design), seed_of(self.random_state), False)
        return jax.device_put(design.problem(choice)[0])

    def summary(self) -> diagnostics.Summary:
        """Return a DataFrame of R-hat and effective sample sizes, headed by the settings used.

        Warns with `ConvergenceWarning` if the chains disagree.
        """
        check_is_fitted(self, "posterior_")
        summary = diagnostics.diagnose(self.posterior_)
        request = self._request()
        for name in Request._fields:
            value = getattr(self, f"{name}_")
            if name == "kernel_width":
                value = np.array2string(
                    np.asarray(value), formatter={"all": "{:.4g}".format}, threshold=8
                )
            summary.attrs[name] = f"{value}{' (chosen)' if request.is_open(name) else ''}"
        summary.attrs["prior"] = ", ".join(f"{k}={v:.4g}" for k, v in vars(self.prior_).items())
        summary.attrs["draws"] = "{} chains of {}".format(*self.posterior_["num_active"].shape)
        diagnostics.warn_of_disagreement(summary)
        return summary

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_class = False
        tags.input_tags.two_d_array, tags.input_tags.three_d_array = False, True
        return tags

    def _request(self) -> Request:
        return Request(self.supervision, self.standardize, self.kernel_width, self.pooling)

    def _design(self, bags: Any, y: Any, bag_ids: Any, **labels: Any) -> Design:
        checked = as_bags(bags, bag_ids)
        check_parameters(self.get_params(deep=False), checked.features.shape[1])
        training = gather(checked, y, self.pos_label, **labels)
        prior, total = self.prior or Prior(), len(checked.features)
        num_active = defaults.expected_active(total, prior, self.num_active)
        return Design(
            training=training,
            kernel=Kernel(self.kernel),
            prior=prior,
            num_active=num_active,
            effort=defaults.choose_effort(total, num_active, self.pool_size),
            fit_intercept=self.fit_intercept,
            parameter_expansion=self.parameter_expansion,
            free_share=self.supervision == "auto" and training.leaves_share_open,
        )

    def _schedule(self, design: Design) -> Schedule:
        shape = design.training.bags.features.shape
        counts = self.num_warmup, self.num_samples, self.thinning
        return defaults.choose_schedule(shape, design.effort, *counts)

    def _tune(
        self, design: Design, schedule: Schedule, seed: int, calibrate: bool = True
    ) -> tuple[Choice, Pooling | None]:
        with self._progress("Tuning", None) as bar:
            effort = schedule.num_warmup, self.num_chains, self.num_chains
            return tune(design, self._request(), *effort, seed, bar.update, calibrate)

    def _progress(self, stage: str, total: int | None) -> tqdm:
        return tqdm(
            desc=stage,
            total=total,
            unit=" sweeps",
            leave=bool(total),
            disable=not self.progress_bar,
        )

    def _keep(
        self,
        kept: Sample,
        design: Design,
        problem: Problem,
        choice: Choice,
        prior: Prior,
        pooling: Pooling | None,
    ) -> None:
        training, bags = design.training, design.training.bags
        self._draws = collect(kept.record, bags.features, design.kernel, problem.scaling)
        if pooling is None:
            fitted = self._draws.moments(bags.features)[0]
            pooling = score(training, fitted, self._request().methods(choice.supervision)).pooling
        self._pooling, self.pooling_ = pooling, pooling.method
        self._positive_index = training.positive_index
        self.classes_ = training.classes
        self.pos_label_ = training.classes.tolist()[training.positive_index]
        self.n_features_in_ = bags.features.shape[1]
        vars(self).pop("feature_names_in_", None)
        if bags.feature_names is not None:
            self.feature_names_in_ = np.array(bags.feature_names, object)
        self.supervision_, self.standardize_, self.kernel_width_ = choice
        self.prior_ = prior
        self.instance_proba_ = bags.split(kept.label_means[: len(bags.features)])
        self.inclusion_proba_ = self._draws.inclusion(len(bags.features))
        self.posterior_ = diagnostics.posterior_from(kept.record)
