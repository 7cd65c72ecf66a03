"""Turns positions, from chains or from around a mode, into a posterior and its traces."""

from typing import Any

import numpy as np

from bkm_jax.model.supervision import Pooled
from bkm_jax.outcomes.classes import Classes
from bkm_jax.outcomes.grades import Grades
from bkm_jax.outcomes.numbers import STD_OF_T, Numbers
from bkm_jax.pooled.classifier import PooledClassifier
from bkm_jax.pooled.design import Design
from bkm_jax.pooled.graded import PooledGrades
from bkm_jax.pooled.hazards import PooledSurvival
from bkm_jax.pooled.parameters import NUM_LINEAR, Coefficients, unpack
from bkm_jax.pooled.posterior import PooledDraws, PooledPosterior
from bkm_jax.pooled.regressor import PooledRegressor
from bkm_jax.pooled.scores import pool
from bkm_jax.pooled.start import PooledModes

_VIEW_NAMES = {"rank": "ranks", True: "z_scores", False: "raw_features"}


def assemble(
    model: PooledModes, positions: np.ndarray, centres: np.ndarray, design: Design, at_mode: bool
) -> PooledPosterior:
    """Return the posterior whose draws are (draws, outputs, size) positions, with their centres.

    `design` holds the training bags, or a sample of them. The values are standardised on these bags
    for the link.
    """
    num_outputs = positions.shape[1]
    rng = np.random.default_rng(0)
    hyper, coefficients = unpack(_rows(positions), model.prior)
    missed = hyper.bag_amplitude * rng.standard_normal(len(hyper.scale), np.float32)
    draws = PooledDraws(_to_half_precision(coefficients), np.float32(centres).ravel(), missed)
    mode = None
    if at_mode:
        mode_coefficients = unpack(model.position, model.prior)[1]
        mode_values = design.values(mode_coefficients.of_functions)
        centre = pool(mode_values, mode_coefficients.sharpness, design.sizes)[0].mean(0)
        mode = PooledDraws(mode_coefficients, centre, np.zeros(num_outputs))

    mean = draws.mean(num_outputs).coefficients
    values = design.values(mean.of_functions)
    pooled = pool(values, mean.sharpness, design.sizes)[0]
    terms = (
        design.bag_features @ (mean.of_bags * is_term).T for is_term in model.prior.amplitude_of
    )
    parts = np.array([part - part.mean(axis=0) for part in (pooled, *terms)])
    # A part's share is its covariance with the sum of the parts, over the variance of that sum.
    shares = np.sum(parts * parts.sum(axis=0), axis=(1, 2)).clip(1e-30)
    _, kernel_share, shift_share = np.round(shares / shares.sum(), 3).tolist()
    findings = {
        "pooling": model.settings["pooling"],
        "share of the score from the kernel on whole bags": kernel_share,
        "share of the score from the shift of whole bags": shift_share,
    }
    if model.prior.sharpness[1:].any():
        findings["pooling"] += (
            f" (learned), with a median sharpness of {np.median(hyper.sharpness):.3g}"
        )
    settings = model.settings | {"supervision": Pooled(), "prior": None}
    shared: dict[str, Any] = {
        "basis": model.basis,
        "bag_terms": model.bag_terms,
        "size_scale": model.size_scale,
        "outcome": model.outcome,
        "draws": draws,
        "num_outputs": num_outputs,
        "mode": mode,
        "findings": findings,
        "left_out": model.left_out,
    }
    if model.link is None:
        shared["settings"] = settings | {"supervision": None}
        if isinstance(model.outcome, Numbers):
            return PooledRegressor(**shared)
        return PooledSurvival(**shared, times=np.zeros(0), hazards=np.zeros((len(positions), 0)))
    # The link was fitted to standardised values, and predictions give it plain values.
    factor = 1 / (values.std(axis=0) + 1e-12)
    shift = -factor * values.mean(axis=0)
    link = model.link.rescaled(factor, shift)
    neighbours = model.neighbours.rescaled(factor, shift) if model.neighbours else None
    if neighbours:
        findings["weight of an instance's neighbours"] = round(neighbours.weight, 3)
    kind = PooledGrades if isinstance(model.outcome, Grades) else PooledClassifier
    return kind(**shared, settings=settings, link=link, fitted_link=link, neighbours=neighbours)


def traces(
    model: PooledModes, positions: np.ndarray, log_likelihood: np.ndarray, total_weight: float
) -> dict[str, np.ndarray]:
    """Return (chains, draws, outputs) traces, for (chains, draws, outputs, size) positions."""
    hyper, coefficients = unpack(_rows(positions), model.prior)
    by_name = {
        "intercept": coefficients.of_linear[:, 0],
        "scale": hyper.scale,
        "sharpness": hyper.sharpness,
        "smoothness": hyper.smoothness,
        "size_slope": coefficients.of_linear[:, 1],
        "size_power": hyper.size_power,
    }
    if model.bag_terms.kernel:
        by_name["bag_amplitude"] = hyper.bag_amplitude
    if model.bag_terms.shift:
        by_name["shift_amplitude"] = hyper.shift_amplitude
    if len(model.basis.views) > 1:
        for view, amplitude in zip(model.basis.views, hyper.view_amplitudes.T, strict=True):
            by_name[f"view_{_VIEW_NAMES[view.standardize]}"] = amplitude
    outcome = model.outcome
    if isinstance(outcome, Numbers):
        log_likelihood = log_likelihood - total_weight * np.log(outcome.unit)
        by_name["noise"] = outcome.unit * STD_OF_T * np.exp(hyper.log_noise)
        by_name["noise_power"] = hyper.noise_power
    if isinstance(outcome, Grades):
        by_name |= {"noise": np.exp(hyper.log_noise), "noise_power": hyper.noise_power}
    for number, effects in enumerate(coefficients.of_linear[:, NUM_LINEAR:].T, 1):
        by_name[f"covariate_{number}"] = effects
    by_name = {
        name: np.float32(trace).reshape(positions.shape[:3]) for name, trace in by_name.items()
    }
    if isinstance(outcome, Classes):
        # Only the differences between the classes' linear terms matter.
        for name in filter(lambda name: name.startswith(("intercept", "covariate")), by_name):
            by_name[name] -= by_name[name].mean(axis=2, keepdims=True)
    per_output = np.broadcast_to(log_likelihood[..., None], positions.shape[:3])
    return {"log_likelihood": per_output} | by_name


def _rows(positions: np.ndarray) -> np.ndarray:
    """Flatten positions to (rows, size) float32."""
    return positions.reshape(-1, positions.shape[-1]).astype(np.float32)


def _to_half_precision(coefficients: Coefficients) -> Coefficients:
    large = {name: np.float16(getattr(coefficients, name)) for name in ("of_functions", "of_bags")}
    return coefficients._replace(of_linear=coefficients.of_linear.copy(), **large)
