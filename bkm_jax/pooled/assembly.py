"""From positions, of chains or around a mode, to a posterior that predicts and to its traces."""

from typing import Any

import numpy as np

from bkm_jax.model.supervision import Pooled
from bkm_jax.outcomes.classes import Classes
from bkm_jax.outcomes.grades import Grades
from bkm_jax.outcomes.numbers import SPREAD_OF_T, Numbers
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

    `design` has some training bags, on which the values are standardised for the link.
    """
    rng, num_outputs = np.random.default_rng(0), positions.shape[1]
    hyper, coefficients = unpack(_rows(positions), model.prior)
    missed = hyper.bag_amplitude * rng.standard_normal(len(hyper.scale), np.float32)
    draws, mode = PooledDraws(_rounded(coefficients), np.float32(centres).ravel(), missed), None
    if at_mode:
        middle = unpack(model.position, model.prior)[1]
        centre = pool(design.values(middle.of_functions), middle.sharpness, design.sizes)[0].mean(0)
        mode = PooledDraws(middle, centre, np.zeros(num_outputs))

    mean = draws.mean(num_outputs).coefficients
    values = design.values(mean.of_functions)
    pooled = pool(values, mean.sharpness, design.sizes)[0]
    terms = (design.bag_features @ (mean.of_bags * own).T for own in model.prior.amplitude_of)
    parts = np.array([part - part.mean(axis=0) for part in (pooled, *terms)])
    shares = np.sum(parts * parts.sum(axis=0), axis=(1, 2)).clip(1e-30)
    _, of_kernel, of_shift = np.round(shares / shares.sum(), 3).tolist()
    findings = {
        "pooling": model.settings["pooling"],
        "share of the score from the kernel on whole bags": of_kernel,
        "share of the score from the shift of whole bags": of_shift,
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
    factor = 1 / (values.std(axis=0) + 1e-12)
    link = model.link.after(factor, shift := -factor * values.mean(axis=0))
    neighbours = model.neighbours and model.neighbours.after(factor, shift)
    if neighbours:
        findings["weight of an instance's neighbours"] = round(neighbours.weight, 3)
    return (PooledGrades if isinstance(model.outcome, Grades) else PooledClassifier)(
        **shared, settings=settings, link=link, fitted_link=link, neighbours=neighbours
    )


def traces(
    model: PooledModes, positions: np.ndarray, log_likelihood: np.ndarray, total_weight: float
) -> dict[str, np.ndarray]:
    """Return (chains, draws, outputs) arrays, for (chains, draws, outputs, size) positions."""
    hyper, coefficients = unpack(_rows(positions), model.prior)
    found = {
        "intercept": coefficients.of_linear[:, 0],
        "scale": hyper.scale,
        "sharpness": hyper.sharpness,
        "smoothness": hyper.smoothness,
        "size_slope": coefficients.of_linear[:, 1],
        "size_power": hyper.size_power,
    }
    for name, term in zip(("bag_amplitude", "shift_amplitude"), model.bag_terms[:2], strict=True):
        found |= {name: getattr(hyper, name)} if term else {}
    for view, amplitude in zip(model.basis.views, hyper.view_amplitudes.T, strict=True):
        found |= (
            {f"view_{_VIEW_NAMES[view.standardize]}": amplitude} if model.basis.views[1:] else {}
        )
    if isinstance(outcome := model.outcome, Numbers):
        log_likelihood = log_likelihood - total_weight * np.log(outcome.unit)
        found["noise"] = outcome.unit * SPREAD_OF_T * np.exp(hyper.log_noise)
        found["noise_power"] = hyper.noise_power
    if isinstance(outcome, Grades):
        found |= {"noise": np.exp(hyper.log_noise), "noise_power": hyper.noise_power}
    for number, effects in enumerate(coefficients.of_linear[:, NUM_LINEAR:].T, 1):
        found[f"covariate_{number}"] = effects
    found = {name: np.float32(trace).reshape(positions.shape[:3]) for name, trace in found.items()}
    if isinstance(outcome, Classes):
        # Only the differences between the classes' linear terms matter.
        for name in filter(lambda name: name.startswith(("intercept", "covariate")), found):
            found[name] -= found[name].mean(axis=2, keepdims=True)
    whole = np.broadcast_to(log_likelihood[..., None], positions.shape[:3])
    return {"log_likelihood": whole} | found


def _rows(positions: np.ndarray) -> np.ndarray:
    return positions.reshape(-1, positions.shape[-1]).astype(np.float32)


def _rounded(coefficients: Coefficients) -> Coefficients:
    large = {name: np.float16(getattr(coefficients, name)) for name in ("of_functions", "of_bags")}
    return coefficients._replace(of_linear=coefficients.of_linear.copy(), **large)
