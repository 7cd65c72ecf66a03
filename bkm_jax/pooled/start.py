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
from bkm_jax.pooled.design import Described, Design, describe_afresh
from bkm_jax.pooled.expansion import Expansion, Target
from bkm_jax.pooled.link import Link
from bkm_jax.pooled.mode import Mode, find_mode
from bkm_jax.pooled.neighbours import Neighbours
from bkm_jax.pooled.parameters import SHARPNESS, PooledPrior
from bkm_jax.pooled.scores import SizeScale, size_factors
from bkm_jax.posterior.classifier import SWAPPED, SWAPPED_GAIN

# A refit's predictions average so many draws around its mode.
_REFIT_DRAWS = 64
# The nats by which a maximum or a minimum must win. Laplace's approximation flatters them.
_CAUTION = 5.0


class BagLabels(NamedTuple):
    """What is known of some bags, none of them empty."""

    outcome: Outcome
    """For numbers, any `Numbers`: the fit chooses their units."""
    truth: np.ndarray
    """(bags, outputs): 0 and 1 with NaN for no label; or numbers, grades, or times and events."""
    weights: np.ndarray
    """(bags, outputs), or (bags, 1) for classes."""
    known: np.ndarray
    """(instances, outputs) int8."""
    groups: np.ndarray

    @property
    def positives(self) -> np.ndarray | None:
        """(bags, outputs): whether each bag holds positive instances, if the outcome has such."""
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
    """For standardised values; None if the outcome has no positives."""
    neighbours: Neighbours | None
    left_out: dict[str, float]

    def with_kernel(self, kernel: Kernel) -> "PooledModes":
        return self._replace(basis=self.basis._replace(kernel=kernel))

    def target(self, described: Described, bags: BagArray, labels: BagLabels) -> Target:
        """Return this model's posterior, given some labelled bags in its basis."""
        sizes, is_labelled = bags.sizes, np.isfinite(labels.truth[:, :1])
        design = Design(
            functions=described.functions,
            rows=described.rows,
            sizes=sizes,
            bag_features=self.bag_terms(self.basis.kernel, described.summaries)[0],
            linear=self.size_scale(sizes, bags.covariates),
            targets=self.outcome.targets(labels.truth, sizes, labels.weights),
            weights=labels.weights * is_labelled,
            known=labels.known,
            known_weights=labels.weights.mean(axis=1, keepdims=True),
        )
        return Target(design, self.outcome, self.prior)


class _Fitted(NamedTuple):
    model: PooledModes
    target: Target
    """Of all the bags, though the mode may have seen only some."""
    mode: Mode


Variants = list[tuple[PooledModes, Target]]


def find_modes(
    request_for: Callable[[np.ndarray], ModelSpec] | ModelSpec,
    bags: BagArray,
    labels: BagLabels,
    seed: int,
    refits: bool = True,
) -> tuple[PooledModes, Target, Mode]:
    """Return the model, its posterior on these bags, and Laplace's approximation to that.

    The basis has seen no labels, so the refits can share it. If the request itself depends on the
    labels, pass a function from a mask of the bags that may be used, and each gets its own.
    """
    strata = labels.truth @ (1 + np.arange(labels.truth.shape[1]))
    strata = labels.truth[:, 1] + 1e-12 * strata if isinstance(labels.outcome, Survival) else strata
    masks = held_out_masks(labels.groups, strata) if refits else []
    used = [np.ones(len(bags), bool), *(~mask for mask in masks)]
    if isinstance(request_for, ModelSpec):
        variants = _variants(spec := request_for, bags, labels, seed)
        whole, *others = in_threads(lambda mask: _best(variants, mask), used)
    else:
        requests = [request_for(mask) for mask in used]
        fitted = (
            _best(_variants(one, bags, labels, seed), mask)
            for one, mask in zip(requests, used, strict=True)
        )
        spec, (whole, *others) = requests[0], fitted

    values, scores = _standardized_values(whole, used[0]), {}
    if masks:
        predictions = np.zeros((_REFIT_DRAWS, len(bags), values.shape[1]))
        for refit, mask in zip(others, masks, strict=True):
            instances = np.repeat(mask, bags.sizes)
            values[instances] = _standardized_values(refit, ~mask)[instances]
            predictions[:, mask] = _predict(refit, mask)
        seen = np.isfinite(strata)
        weights = np.broadcast_to(labels.weights, labels.truth.shape)[seen]
        scores = whole.model.outcome.measure(predictions[:, seen], labels.truth[seen], weights)
    link = neighbours = None
    if (positives := labels.positives) is not None:
        link = Link.fit(values, bags.sizes, positives, labels.known)
        neighbours = Neighbours.fit(values, bags, positives, labels.known, link) if masks else None
        scores |= _swapped(whole) if refits and spec.doubts_direction else {}
    model = whole.model._replace(
        position=whole.mode.position, link=link, neighbours=neighbours, left_out=scores
    )
    return model, whole.target, whole.mode


def _variants(spec: ModelSpec, bags: BagArray, labels: BagLabels, seed: int) -> Variants:
    """Return the model; or for numbers and grades, one for each kind of pooling that is open."""
    basis, spectrum, bag_terms, described = describe_afresh(
        spec, bags, labels.outcome.prior, labels.known.shape[1], seed
    )
    is_number, poolings = isinstance(labels.outcome, Numbers), [spec.pooling]
    if is_number and spec.pooling == "auto":
        poolings = ["mean"] + ["max", "min"] * int(bags.sizes.max() > 1)
        poolings += ["sum"] * int(np.ptp(bags.sizes) > 0)
    elif isinstance(labels.outcome, Grades) and spec.pooling == "auto":
        poolings = ["mean"] + ["auto"] * int(bags.sizes.max() > 1)
    variants, num_covariates = [], 0 if bags.covariates is None else bags.covariates.shape[1]
    for pooling in poolings:
        outcome, noise = labels.outcome, None
        if is_number:
            outcome = numbers = Numbers.of(labels.truth[:, 0], bags.sizes, pooling == "sum")
            noise = spec.noise and numbers.noise_scale(spec.noise)
        is_sampled = spec.pooling == "auto"
        # A number's named pooling says all there is to say of the bag's size.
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
        variants.append((model, model.target(described, bags, labels)))
    return variants


def _best(variants: Variants, used: np.ndarray) -> _Fitted:
    """Fit the variant with the highest evidence to the marked bags."""
    # The noise of numbers falls slowly as f finds its smoothness, and the intervals hang on it.
    patient = isinstance(variants[0][0].outcome, Numbers | Grades) and bool(used.all())

    def fit(variant: tuple[PooledModes, Target], num_features: int | None = None) -> _Fitted:
        some = variant[1].select(used).with_bag_features(num_features)
        return _Fitted(*variant, find_mode(some, patient))

    def evidence(fitted: _Fitted) -> float:
        model, weight = fitted.model, fitted.target.design.weights[used].sum()
        caution = _CAUTION * (model.settings["pooling"] in ("max", "min"))
        return fitted.mode.evidence - caution - weight * np.log(getattr(model.outcome, "unit", 1))

    if not variants[1:]:
        return fit(variants[0])
    best = max((fit(variant, COMPARE_ON_BAG_FEATURES) for variant in variants), key=evidence)
    if best.target.design.bag_features.shape[1] <= COMPARE_ON_BAG_FEATURES:
        return best
    # Another pooling may have won only by standing in for the features that were left out.
    finalists = [one for one in variants if one is variants[0] or one[0] is best.model]
    return max(map(fit, finalists), key=evidence)


def _standardized_values(fitted: _Fitted, used: np.ndarray) -> np.ndarray:
    """Return all instances' values, scaled to mean 0 and spread 1 over the marked bags."""
    design = fitted.target.design
    values = design.values(fitted.target.coefficients(fitted.mode.position).of_functions)
    own = values[np.repeat(used, design.sizes)]
    return (values - own.mean(axis=0)) / (own.std(axis=0) + 1e-12)


def _predict(refit: _Fitted, held: np.ndarray) -> np.ndarray:
    """Return (draws, held bags, outputs) predictions, with the scores linear around the mode."""
    seen, new = (Expansion(refit.target.select(m), refit.mode.position) for m in (~held, held))
    design, count = new.target.design, refit.target.prior.num_hyperparameters
    shift = size_factors(design.linear, new.coefficients) * (new.centre - seen.centre)
    deviations = np.zeros((_REFIT_DRAWS, len(design.sizes), design.num_outputs))
    steps = refit.mode.draw(_REFIT_DRAWS, np.random.default_rng(0)) - refit.mode.position
    for output in range(deviations.shape[2]):
        jacobian = new.jacobians(output, new.pooled_functions(output))[0].in_weights
        deviations[..., output] = steps[:, output, count:] @ jacobian.T
    outcome = refit.model.outcome
    return outcome.predict(
        outcome.around_mode(new.terms[0].scores + shift, deviations), design.sizes
    )


def _swapped(whole: _Fitted) -> dict[str, float]:
    """Return the evidence that swapping two classes gains, if that is clearly the better way."""
    target, design = whole.target, whole.target.design
    is_plain = design.num_outputs == 1 and np.all(design.known == UNKNOWN)
    # In the wrong direction a pooling gains nothing by being sharp, so it does not become so.
    is_blunt = whole.mode.position[0, SHARPNESS] < 0.5 and whole.model.settings["pooling"] == "auto"
    if not (is_plain and is_blunt and np.median(design.sizes) > 1):
        return {}
    swapped = Target(replace(design, targets=1 - design.targets), Labels(), target.prior)
    gain = find_mode(swapped).evidence - whole.mode.evidence
    return {SWAPPED: float(gain)} if gain > SWAPPED_GAIN else {}
