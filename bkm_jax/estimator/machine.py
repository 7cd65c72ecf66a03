"""The classifier's arguments and its fit. `predictor.py` has its predictions."""

import warnings
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from scipy.special import expit
from sklearn.base import clone
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from bkm_jax.data.bags import from_table
from bkm_jax.data.classes import SeveralLabels, split_classes
from bkm_jax.data.gathering import known_labels
from bkm_jax.data.inputs import read_instance_labels
from bkm_jax.data.training import Training
from bkm_jax.estimator.base import FITTED_TYPES, fitted_setting
from bkm_jax.estimator.calibration import calibrated, read_share
from bkm_jax.estimator.predictor import BagPredictor
from bkm_jax.estimator.types import BagsLike
from bkm_jax.fit.bag_data import BagData
from bkm_jax.fit.classes import fit_several, labels_of_class, two_classes
from bkm_jax.fit.grades import graded
from bkm_jax.fit.parameters import PAPER
from bkm_jax.fit.path import Result
from bkm_jax.model.kernels import PairFunction
from bkm_jax.model.prior import Prior
from bkm_jax.model.supervision import UNKNOWN, Constraints, Pooled, Supervision
from bkm_jax.model.types import FilePath
from bkm_jax.pooled.classifier import PooledClassifier
from bkm_jax.posterior import diagnostics, export
from bkm_jax.posterior.classifier import SWAPPED

if TYPE_CHECKING:
    from bkm_jax.sampler import Draw, PooledDraw


class BayesianKernelMachine(BagPredictor):
    """A classifier of instances, learned from labels on bags.

    Both of its models have a function f of the instances that is a weighted sum of kernels, and
    every answer comes from the draws of one posterior.

    - **The pooled model** is the default. A bag's log odds are its instances' values of f, pooled
      with a learned sharpness between a mean and a maximum, plus terms for the whole bag.
      Hamiltonian chains sample it, and no setting has to be chosen.
    - **The paper's model** (Carbonetto et al.) makes an instance positive with probability Φ(f).
      A Gibbs sampler draws the kernels' centres, their coefficients and the instances' labels.
      Settings left at "auto" are chosen by the evidence. It is fitted whenever an argument below
      that is marked † is given, or `fit` gets proportions or counts.

    Parameters
    ----------
    supervision
        What a bag's label says of its instances: `Pooled()`; † `Constraints`, `GroupStatistics` or
        `NoisyThreshold`; or "auto".
    kernel
        "gaussian", "laplacian", "cauchy", "polynomial", "linear", or a JAX function of two
        feature vectors.
    kernel_width
        σ in exp(−d²/σ), after any standardising: a number, one for each feature, "per_feature" to
        learn one for each, or "auto". With "auto" the pooled model sums three widths.
    prior
        † A `Prior`. Whatever it leaves open is chosen from the data, so `Prior()` asks for the
        paper's model and nothing more.
    num_active
        The number of kernel centres: 384 by default in the pooled model. In the paper's it is
        the number that the prior expects, by default from 60 to 200.
    standardize
        Whether to scale each feature to mean 0 and variance 1; "rank" to replace it by its rank
        among the training values; or "auto", with which the pooled model weighs all three.
    fit_intercept
        † With False, an instance far from all centres has probability 0.5.
    pooling
        How instances make a bag's probability: "max", "mean", † "softmax", † "sum" or "auto".
    pos_label
        The class of the bags that hold a positive instance, where the labels leave it unclear.
    class_weight
        "balanced", or a dict from class to weight. It multiplies `sample_weight`.
    inference
        "auto" runs the chains of whichever model is asked for, and † "gibbs" those of the paper's.
        "laplace" runs none, and draws from a Gaussian around the mode of the model that "auto"
        would fit: quicker, with rougher spreads and intervals.
    num_chains, num_warmup, num_samples, thinning
        Each chain discards `num_warmup` sweeps, then keeps `num_samples`, one in every `thinning`.
        By default there are 16 Hamiltonian chains (8 for over two classes) or 4 Gibbs chains,
        which run until they agree and the bag probabilities have a median ESS of 400, or until a
        budget is spent. "laplace" takes `num_chains` times `num_samples` independent draws, by
        default 4 times 50.
    pool_size
        † The most centres a draw can have. By default it follows `num_active`, and grows.
    parameter_expansion
        † False leaves out the step of the paper's §4.2, which speeds mixing.
    hamiltonian
        † False leaves the paper's five Gibbs kernels alone, with no move of β that sums out the
        instance labels. The chains then seldom converge on real data.
    freeze_centres
        † Whether Gibbs chains that will not agree go on with the union of their centres fixed.
        That is done only if `num_samples` is not set.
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
        The classes, sorted, the grades in their order, or the columns of several labels; and of
        two classes, the positive one.
    estimators_
        With several classes, an estimator of each against the rest, or None if all bags or none
        had it. They hold `inclusion_proba_` and `posterior_`. Under the pooled model they are
        views of one posterior.
    instance_proba_
        One array a training bag: each instance's probability of being positive, given the labels.
    inclusion_proba_
        For all training instances, bag after bag: how much each serves as a prototype. In the
        pooled model that is its share in the pooled value of a positive bag, and in the paper's
        its probability of being a centre.
    posterior_
        A dict of (chain, draw) arrays, which ArviZ takes as it is.
    supervision_, kernel_width_, standardize_, pooling_, prior_
        The arguments that ask for the fitted model again. What the pooled model samples stays
        "auto", and its `prior_` is None.
    chosen_
        The names of the arguments that were left for the fit to choose.

    Examples
    --------
    In every other bag, the first instance lies apart from the rest. The bags' labels are enough to
    find it.

    >>> bags = np.random.default_rng(0).normal(size=(40, 5, 2))  # 40 bags of 5 instances
    >>> y = np.arange(40) % 2
    >>> bags[y == 1, 0] += 4
    >>> model = BayesianKernelMachine(inference="laplace", progress_bar=False)
    >>> model.fit(bags[:36], y[:36]).predict(bags[36:]).tolist()
    [0, 1, 0, 1]
    >>> int(model.predict_instance_proba(bags[-1:])[0].argmax())
    0
    """

    supervision_ = fitted_setting("supervision")

    def __init__(
        self,
        supervision: Supervision | Pooled | str = "auto",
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
        inference: str = "auto",
        num_chains: int | None = None,
        num_warmup: int | None = None,
        num_samples: int | None = None,
        thinning: int = 1,
        pool_size: int | None = None,
        parameter_expansion: bool = True,
        hamiltonian: bool = True,
        freeze_centres: bool = True,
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
        self.freeze_centres = freeze_centres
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
            "freeze_centres": False,
            "num_chains": 1,
            "num_warmup": 100,
            "num_samples": 1900,
        }
        return cls(**settings | changes)

    def fit(
        self,
        bags: BagsLike,
        y: Any = None,
        instance_labels: Any = None,
        *,
        proportions: Any = None,
        min_positive: Any = None,
        min_negative: Any = None,
        groups: Any = None,
        sample_weight: Any = None,
        bag_ids: Any = None,
        checkpoint: FilePath | None = None,
        draws: "Draw | PooledDraw | None" = None,
    ) -> Self:
        """Draw from the posterior. After Ctrl-C the model keeps the draws made so far.

        Parameters
        ----------
        bags
            `Bags`; a list of (instances, features) arrays, DataFrames or sparse matrices; or one
            such table, with `bag_ids`. NaN is a missing value.
        y
            One class a bag, or for several labels a row of 0 and 1. A negative bag has no
            positive instance, or under `NoisyThreshold` few. An ordered `Categorical` gives grades.
        instance_labels
            One array a bag, of 1, 0 or NaN for unknown, with a column for each of several
            classes; or a table like that of `suggest_labels`.
        proportions
            Each bag's share of positives, held as firmly as `GroupStatistics.confidence` says.
            Exactly 0 or 1 fixes the bag's labels.
        min_positive, min_negative
            One number a bag, in place of the counts in `Constraints`.
        groups
            One id a bag, such as its patient. The refits leave a group out whole.
        sample_weight
            One number a bag. Only their ratios matter, and zero drops the bag. Gibbs chains cannot
            take them: there they act on the search, the mode and the calibration alone.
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
        data = BagData(
            self.get_params(deep=False),
            bags,
            y,
            checkpoint,
            own_chains=draws is not None,
            bag_ids=bag_ids,
            instance_labels=instance_labels,
            proportions=proportions,
            min_positive=min_positive,
            min_negative=min_negative,
            groups=groups,
            sample_weight=sample_weight,
        )
        inputs, several = data.inputs, None
        is_graded = inputs.grades is not None and len(inputs.grades) > 2
        if is_graded and data.model_name == PAPER:
            is_graded = False
            warnings.warn(
                "The paper's model takes no notice of the grades' order. Drop the arguments that "
                "ask for it, to fit the pooled one.",
                stacklevel=2,
            )
        if draws is None and self.distribute != "bags" and not is_graded:
            several = split_classes(
                inputs.y, inputs.label_names, data.params["pos_label"], inputs.num_classes
            )
        if several:
            interrupted = self._fit_several(data, several, checkpoint)
        else:
            fit = graded(data, inputs.grades) if is_graded else two_classes(data)
            if draws is None:
                results, interrupted = fit.run(checkpoint)
            else:
                results, interrupted = fit.from_user_draws(draws, checkpoint), False
            if results:
                self._store_result(results[0], data, fit.training)
                labels = np.nan_to_num(fit.sample.label, nan=0.5)[:, None]
                if is_graded:
                    labels = np.eye(len(self.classes_))[fit.training.values.astype(int)]
                self._store_novelty(data, fit.training.groups, labels)
        if interrupted:
            raise KeyboardInterrupt
        self._warn_if_swapped()
        for member in self._class_estimators():
            member._warn_of_chains()
        return self

    def calibrate(
        self, bags: BagsLike, instance_labels: Any = None, *, share: Any = None, bag_ids: Any = None
    ) -> Self:
        """Settle the level of the instances' probabilities, which bag labels leave in doubt.

        This takes a moment, and changes neither the bags' probabilities nor the order of the
        instances within a bag. Each call replaces the one before, so give all that you know.

        Parameters
        ----------
        bags
            The training bags, or any other bags.
        instance_labels
            Labels for some of their instances, as `fit` takes them. `suggest_labels` chooses well.
        share
            The share of all these bags' instances that are positive. For several classes it is a
            dict by class.
        """
        check_is_fitted(self)
        members = self._class_estimators()
        names = self.classes_.tolist() if self._has_several else None
        if not isinstance(members[0]._posterior, PooledClassifier):
            raise ValueError(
                "calibrate is for the pooled model, and this is the paper's. Give instance_labels "
                "or proportions to its fit."
            )
        if instance_labels is None and share is None:
            raise ValueError("calibrate needs instance_labels or a share. Give one, or both.")
        bags = from_table(bags, bag_ids)
        checked = self._encode_bags(bags, None)
        modelled = np.flatnonzero(self._posterior.is_modelled).tolist() if names else [0]
        known = None
        if instance_labels is not None:
            given = read_instance_labels(bags, instance_labels, checked, checked.sizes >= 0)
            by_class = [labels_of_class(given, names, k) if names else given for k in modelled]
            known = np.column_stack([known_labels(checked, labels) for labels in by_class])
        if not checked.num_instances or (share is None and np.all(known == UNKNOWN)):
            raise ValueError("No instance has a label. Fill in 1 or 0 for some of them.")
        share = None if share is None else read_share(share, names)[modelled]

        # Any training bags among these are recognised, so that `instance_proba_` follows the link.
        checked = checked.select(checked.sizes > 0)
        ids = members[0]._bag_ids
        training_index = dict(zip(ids.fingerprints, np.flatnonzero(ids.is_kept), strict=True))
        indices = [training_index.get(fingerprint) for fingerprint in checked.fingerprints()]
        old = [
            None
            if bag is None
            else np.column_stack([member.instance_proba_[bag] for member in members])
            for bag in indices
        ]
        all_outputs = replace(members[0]._posterior, shown=None)
        posterior, new = calibrated(all_outputs, checked, known, share, old)
        for output, member in enumerate(members):
            member._posterior = replace(posterior, shown=output)
            for bag, proba in zip(indices, new, strict=True):
                if proba is not None:
                    member.instance_proba_[bag] = proba[:, output]
        if names:
            self._posterior = replace(self._posterior, models=(posterior,))
            self._join_instance_proba()
        return self

    def make_problem(self, bags: BagsLike, y: Any = None, **labels: Any) -> Any:
        """Return the input of `init` and `step`, for a chain of your own.

        That is the paper's `Problem`, or a `PooledProblem` if the supervision is `Pooled()`. It
        takes the data as `fit` does, and chooses any setting left at "auto" as `fit` would.
        """
        import jax

        given = self.get_params(deep=False) | {"distribute": None}
        given["inference"] = "auto" if self.inference == "laplace" else self.inference
        data = BagData(given, bags, y, own_chains=True, **labels)
        return jax.device_put(two_classes(data).problem())

    def summary(self) -> diagnostics.Summary:
        """Return a DataFrame of R-hat and effective sample sizes, headed by the settings used.

        The rows `bag_probability` and `instance_probability` stand for up to 256 training bags
        and instances: they have the worst R-hat, the median ESS and the average mean and sd.

        The heading, which is also in `attrs`, names the model and gives the scores of refits on
        the bags that they left out. Warns with `ConvergenceWarning` if the chains disagree. Several
        classes have a line of heading and a block of rows each.
        """
        check_is_fitted(self)
        if not self._has_several:
            return super().summary()
        named = zip(self.classes_.tolist(), self.estimators_, strict=True)
        summaries = {name: member.summary() for name, member in named if member}
        return diagnostics.summarize_classes(summaries)

    def to_arviz(self) -> Any:
        """Return the draws for `az.summary`, `az.loo`, `az.compare` and predictive checks.

        The variable `y` has each training bag's log-likelihood, its observed value and simulated
        ones: its proportion if it was given one, and otherwise 1 if it is positive. Very many
        draws of very large data are thinned. A model with `inference="laplace"`, or one stored
        in format 1, has only the traces.
        """
        check_is_fitted(self)
        if self._has_several:
            raise ValueError("Each class has traces of its own. Use estimators_[k].to_arviz().")
        return export.to_arviz(self.posterior_, self._bag_draws)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags

    def _store_result(self, result: Result, data: BagData, training: Training) -> None:
        super()._store_result(result, data, training)
        inputs = data.inputs
        self.classes_, self._positive_index = training.classes, training.positive_index
        # Two grades keep their given order, even where it is not the sorted one.
        if inputs.grades is not None and inputs.grades.tolist() == self.classes_.tolist()[::-1]:
            self.classes_, self._positive_index = self.classes_[::-1], 1 - self._positive_index
        # Bags of weight zero keep their places, and have the probabilities of new bags.
        sizes = np.zeros(len(inputs.is_kept), int)
        sizes[inputs.is_kept], sizes[~inputs.is_kept] = inputs.bags.sizes, inputs.dropped.sizes
        is_kept = np.repeat(inputs.is_kept, sizes)
        proba, inclusion = np.zeros((2, sizes.sum()))
        proba[is_kept], inclusion[is_kept] = result.instance_proba, result.inclusion_proba
        if not is_kept.all():
            proba[~is_kept] = result.posterior.instance_mean(self._encoding(inputs.dropped))[:, 0]
        self.instance_proba_ = np.split(proba, np.cumsum(sizes)[:-1])
        self.inclusion_proba_ = inclusion

    def _fit_several(
        self, data: BagData, several: SeveralLabels, checkpoint: FilePath | None
    ) -> bool:
        """Fit several classes, and keep an estimator for each. Return whether Ctrl-C came."""
        posterior, results, interrupted = fit_several(data, several, checkpoint)
        if posterior is None:
            return interrupted
        self._store_input(data)
        self._store_novelty(data, results[0][1].groups, 1.0 * several.present)
        self.classes_, self._posterior = several.classes, posterior
        self.estimators_ = [None] * len(several.classes)
        for index, (result, training) in zip(
            np.flatnonzero(posterior.is_modelled), results, strict=True
        ):
            self.estimators_[index] = clone(self).set_params(class_weight=None, kernel=self.kernel)
            self.estimators_[index]._store_result(result, data, training)
        self._join_instance_proba()
        return interrupted

    def _join_instance_proba(self) -> None:
        """Give `instance_proba_` a column for each class; one not modelled has its base rate."""
        sizes = [len(proba) for proba in self._class_estimators()[0].instance_proba_]
        columns = [
            np.concatenate(member.instance_proba_) if member else np.full(sum(sizes), expit(rate))
            for member, rate in zip(self.estimators_, self._posterior.base_rates, strict=True)
        ]
        self.instance_proba_ = np.split(np.column_stack(columns), np.cumsum(sizes[:-1]))

    def _warn_if_swapped(self) -> None:
        """Warn if the fit found that the other class would serve better as the positive one."""
        if not self._has_several and SWAPPED in self._posterior.left_out:
            other = self.classes_.tolist()[1 - self._positive_index]
            warnings.warn(
                f"The bags of class {other!r} seem to be those with the telling instances, but "
                f"{self.pos_label_!r} was taken as positive. Set pos_label={other!r}, or "
                f"pos_label={self.pos_label_!r} to keep this. cross_val_predict and "
                "VotingClassifier recode sorted labels as 0 and 1, which can swap them.",
                stacklevel=3,
            )


MODEL_TYPES = FITTED_TYPES | {"BayesianKernelMachine": BayesianKernelMachine}
