"""The first stage of every fit of the pooled model: its mode, and refits without some bags.

The mode is the answer under Laplace's approximation, and otherwise where the chains start. The
refits give the left-out scores, and the values from which the `Link` is learned.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from bkm_jax.data.bag_array import BagArray
from bkm_jax.data.folds import held_out_masks
from bkm_jax.model.kernels import Kernel
from bkm_jax.model.products import in_threads
from bkm_jax.model.spec import ModelSpec
from bkm_jax.model.supervision import UNKNOWN
from bkm_jax.model.thresholds import COMPARE_ON_BAG_FEATURES
from bkm_jax.outcomes.grades import Grades
from bkm_jax.outcomes.labels import Labels
from bkm_jax.outcomes.numbers import Numbers
from bkm_jax.outcomes.outcome import Outcome
from bkm_jax.outcomes.survival import Survival
from bkm_jax.pooled.bag_terms import BagTerms
from bkm_jax.pooled.basis import Basis
from bkm_jax.pooled.design import BasisValues, Design, make_basis_and_terms
from bkm_jax.pooled.expansion import Expansion, Target
from bkm_jax.pooled.link import Link
from bkm_jax.pooled.mode import Mode, find_mode
from bkm_jax.pooled.neighbours import Neighbours
from bkm_jax.pooled.parameters import SHARPNESS, PooledPrior
from bkm_jax.pooled.scores import SizeScale, size_factors
from bkm_jax.posterior.classifier import SWAPPED, SWAPPED_GAIN

# Draws around a refit's mode that its predictions average, which trades their noise against time.
_REFIT_DRAWS = 64
# Nats by which a maximum, a minimum or a sum must beat the mean. Laplace's approximation favours
# the first two, and a wrong sum costs much, since it extrapolates with a bag's size.
_POOLING_PENALTY = 5.0
# Swapped classes are tried only if the sharpness lies below this, in prior standard deviations.
# With the classes the wrong way round, a pooling gains nothing by being sharp.
_MAX_SWAPPED_SHARPNESS = 0.5


class BagLabels(NamedTuple):
    """The labels of bags, none of them empty."""

    outcome: Outcome
    """For numbers, any `Numbers`: the fit chooses their units."""
    truth: np.ndarray
    """(bags, outputs): 0 and 1 with NaN for no label; or numbers, grades, or times and events."""
    weights: np.ndarray
    """(bags, outputs), or (bags, 1) for classes."""
    known: np.ndarray
    """(instances, outputs) int8: 1, 0 or UNKNOWN."""
    groups: np.ndarray
    """(bags,) each bag's group. A refit leaves out whole groups."""

    @property
    def positives(self) -> np.ndarray | None:
        """(bags, outputs): whether each bag holds positives. None for numbers and survival."""
        if isinstance(self.outcome, Grades):
            return 1.0 * (self.truth >= self.outcome.first_positive)
        return None if isinstance(self.outcome, Numbers | Survival) else self.truth

    def select(self, chosen: np.ndarray, sizes: np.ndarray) -> "BagLabels":
        known = self.known[np.repeat(chosen, sizes)]
        by_bag = self.truth[chosen], self.weights[chosen]
        return BagLabels(self.outcome, *by_bag, known, self.groups[chosen])


class PooledModes(NamedTuple):
    """A model with nothing left to choose, and its mode."""

    basis: Basis
    bag_terms: BagTerms
    size_scale: SizeScale
    outcome: Outcome
    prior: PooledPrior
    settings: dict[str, Any]
    position: np.ndarray
    link: Link | None
    """The link for standardised values; None if the outcome has no positives."""
    neighbours: Neighbours | None
    left_out: dict[str, float]

    def with_kernel(self, kernel: Kernel) -> "PooledModes":
        return self._replace(basis=self.basis._replace(kernel=kernel))

    def target(self, basis_values: BasisValues, bags: BagArray, labels: BagLabels) -> Target:
        """Return this model's posterior, given labelled bags and the basis's values on them."""
        sizes, is_labelled = bags.sizes, np.isfinite(labels.truth[:, :1])
        design = Design(
            functions=basis_values.functions,
            rows=basis_values.rows,
            sizes=sizes,
            bag_features=self.bag_terms(self.basis.kernel, basis_values.summaries)[0],
            linear=self.size_scale(sizes, bags.covariates),
            targets=self.outcome.targets(labels.truth, sizes, labels.weights),
            weights=labels.weights * is_labelled,
            known=labels.known,
            known_weights=labels.weights.mean(axis=1, keepdims=True),
        )
        return Target(design, self.outcome, self.prior)


class _Fitted(NamedTuple):
    """One variant of the model, with its mode."""

    model: PooledModes
    target: Target
    """The posterior on all the bags, though the mode may have been fitted to only some."""
    mode: Mode


Variants = list[tuple[PooledModes, Target]]


def find_modes(
    spec_for: Callable[[np.ndarray], ModelSpec] | ModelSpec,
    bags: BagArray,
    labels: BagLabels,
    seed: int,
    refits: bool = True,
) -> tuple[PooledModes, Target, Mode]:
    """Return the model, its posterior on these bags, and Laplace's approximation to that.

    The basis has seen no labels, so the refits can share it. If the `ModelSpec` depends on the
    labels, pass a function that makes it from a mask of the usable bags. Each refit then gets a
    separate spec and basis.
    """
    strata = labels.truth @ (1 + np.arange(labels.truth.shape[1]))
    if isinstance(labels.outcome, Survival):
        # Bags are ordered by their event first, and then by their time.
        strata = labels.truth[:, 1] + 1e-12 * strata
    masks = held_out_masks(labels.groups, strata) if refits else []
    used = [np.ones(len(bags), bool), *(~mask for mask in masks)]
    if isinstance(spec_for, ModelSpec):
        spec = spec_for
        variants = _variants(spec, bags, labels, seed)
        whole, *refitted = in_threads(lambda mask: _fit_best(variants, mask), used)
    else:
        specs = [spec_for(mask) for mask in used]
        fitted = (
            _fit_best(_variants(mask_spec, bags, labels, seed), mask)
            for mask_spec, mask in zip(specs, used, strict=True)
        )
        spec = specs[0]
        whole, *refitted = fitted

    values, metrics = _standardized_values(whole, used[0]), {}
    if masks:
        predictions = np.zeros((_REFIT_DRAWS, len(bags), values.shape[1]))
        for refit, mask in zip(refitted, masks, strict=True):
            instances = np.repeat(mask, bags.sizes)
            values[instances] = _standardized_values(refit, ~mask)[instances]
            predictions[:, mask] = _predict_left_out(refit, mask)
        is_labelled = np.isfinite(strata)
        weights = np.broadcast_to(labels.weights, labels.truth.shape)[is_labelled]
        truth = labels.truth[is_labelled]
        metrics = whole.model.outcome.measure(predictions[:, is_labelled], truth, weights)
    link = neighbours = None
    if (positives := labels.positives) is not None:
        link = Link.fit(values, bags.sizes, positives, labels.known)
        neighbours = Neighbours.fit(values, bags, positives, labels.known, link) if masks else None
        if refits and spec.pos_label_is_inferred:
            metrics |= _swap_gain(whole)
    model = whole.model._replace(
        position=whole.mode.position, link=link, neighbours=neighbours, left_out=metrics
    )
    return model, whole.target, whole.mode


def _variants(spec: ModelSpec, bags: BagArray, labels: BagLabels, seed: int) -> Variants:
    """Return the candidate models: one, or for numbers and grades one for each open pooling."""
    basis, spectrum, bag_terms, basis_values = make_basis_and_terms(
        spec, bags, labels.outcome.prior, labels.known.shape[1], seed
    )
    is_number = isinstance(labels.outcome, Numbers)
    poolings = [spec.pooling]
    if spec.pooling == "auto" and isinstance(labels.outcome, Numbers | Grades):
        poolings = ["mean"]
        if bags.sizes.max() > 1:
            poolings += ["max", "min"] if is_number else ["auto"]
        if is_number and np.ptp(bags.sizes) > 0:
            poolings.append("sum")
    num_covariates = 0 if bags.covariates is None else bags.covariates.shape[1]
    variants = []
    for pooling in poolings:
        outcome, noise = labels.outcome, None
        if is_number:
            outcome = numbers = Numbers.of(labels.truth[:, 0], bags.sizes, pooling == "sum")
            noise = numbers.noise_scale(spec.noise) if spec.noise else None
        is_sampled = spec.pooling == "auto"
        # For numbers, a pooling that the user named already fixes how the bag's size matters.
        uses_size = (is_sampled or not is_number) and pooling != "sum"
        switches = is_sampled, uses_size, spec.fit_intercept
        prior = PooledPrior.of(
            spectrum, bag_terms, outcome.prior, pooling, *switches, noise, num_covariates
        )
        settings = {name: getattr(spec, name) for name in ("standardize", "kernel_width")}
        model = PooledModes(
            basis=basis,
            bag_terms=bag_terms,
            size_scale=SizeScale.of(bags.sizes, pooling == "sum"),
            outcome=outcome,
            prior=prior,
            settings=settings | {"pooling": pooling},
            position=np.zeros(0),
            link=None,
            neighbours=None,
            left_out={},
        )
        variants.append((model, model.target(basis_values, bags, labels)))
    return variants


def _fit_best(variants: Variants, used: np.ndarray) -> _Fitted:
    """Fit the variant with the highest evidence to the marked bags."""
    # The noise of numbers falls slowly as f finds its smoothness, and the intervals depend on it.
    thorough = isinstance(variants[0][0].outcome, Numbers | Grades) and bool(used.all())

    def fit(variant: tuple[PooledModes, Target], num_features: int | None = None) -> _Fitted:
        model, target = variant
        selected = target.select(used).with_bag_features(num_features)
        return _Fitted(model, target, find_mode(selected, thorough))

    def evidence(fitted: _Fitted) -> float:
        model, weight = fitted.model, fitted.target.design.weights[used].sum()
        penalty = _POOLING_PENALTY if model.settings["pooling"] in ("max", "min", "sum") else 0.0
        # The last term puts poolings whose numbers have different units on the same scale.
        return fitted.mode.evidence - penalty - weight * np.log(getattr(model.outcome, "unit", 1))

    if len(variants) == 1:
        return fit(variants[0])
    best = max((fit(variant, COMPARE_ON_BAG_FEATURES) for variant in variants), key=evidence)
    if best.target.design.bag_features.shape[1] <= COMPARE_ON_BAG_FEATURES:
        return best
    # Another pooling may have won only by standing in for the features that were left out.
    finalists = [
        candidate
        for candidate in variants
        if candidate is variants[0] or candidate[0] is best.model
    ]
    return max(map(fit, finalists), key=evidence)


def _standardized_values(fitted: _Fitted, used: np.ndarray) -> np.ndarray:
    """Return all instances' values, scaled to mean 0 and spread 1 over the marked bags."""
    design = fitted.target.design
    values = design.values(fitted.target.coefficients(fitted.mode.position).of_functions)
    used_values = values[np.repeat(used, design.sizes)]
    return (values - used_values.mean(axis=0)) / (used_values.std(axis=0) + 1e-12)


def _predict_left_out(refit: _Fitted, is_left_out: np.ndarray) -> np.ndarray:
    """Return (draws, left-out bags, outputs) predictions, from scores linearised at the mode."""
    training = Expansion(refit.target.select(~is_left_out), refit.mode.position)
    left_out = Expansion(refit.target.select(is_left_out), refit.mode.position)
    design, count = left_out.target.design, refit.target.prior.num_hyperparameters
    # An expansion centres its own bags, but left-out bags need the training bags' centre.
    shift = size_factors(design.linear, left_out.coefficients) * (left_out.centre - training.centre)
    deviations = np.zeros((_REFIT_DRAWS, len(design.sizes), design.num_outputs))
    steps = refit.mode.draw(_REFIT_DRAWS, np.random.default_rng(0)) - refit.mode.position
    for output in range(deviations.shape[2]):
        jacobian = left_out.jacobians(output, left_out.pooled_functions(output))[0].in_weights
        deviations[..., output] = steps[:, output, count:] @ jacobian.T
    outcome = refit.model.outcome
    return outcome.predict(
        outcome.around_mode(left_out.terms[0].scores + shift, deviations), design.sizes
    )


def _swap_gain(whole: _Fitted) -> dict[str, float]:
    """Return the evidence gained by swapping two classes, as a `left_out` entry if it is large."""
    target, design = whole.target, whole.target.design
    is_plain = design.num_outputs == 1 and np.all(design.known == UNKNOWN)
    is_learned = whole.model.settings["pooling"] == "auto"
    is_blunt = whole.mode.position[0, SHARPNESS] < _MAX_SWAPPED_SHARPNESS
    if not (is_plain and is_learned and is_blunt and np.median(design.sizes) > 1):
        return {}
    swapped = Target(replace(design, targets=1 - design.targets), Labels(), target.prior)
    gain = find_mode(swapped).evidence - whole.mode.evidence
    return {SWAPPED: float(gain)} if gain > SWAPPED_GAIN else {}
