"""The mass matrix that all the Hamiltonian chains share."""

from dataclasses import replace

import numpy as np
from scipy import linalg

from bkm_jax.pooled.expansion import Expansion, LikelihoodTerms, Target

# The share of the likelihood's curvature in the scores that goes into the mass. Each chain's
# curvature differs from the mean, and that limits the step size anyway. So a lighter mass costs
# little, and lets the hyperparameters move much faster.
_LIKELIHOOD_SHARE = 0.15
# The share of the pooling's curvature that goes into the mass. It is below 1 for the same reason.
_POOLING_SHARE = 0.3
# The curvature is averaged over enough positions that positions times bags is about this number.
# More would cost time, and fewer would give a noisier mass.
_TOTAL_BAGS = 4096
# The fewest such positions, so that no single chain sets the mass.
_MIN_POSITIONS = 2
# The most such positions, which bounds the time on small data.
_MAX_POSITIONS = 8
# Instances sampled at each position to estimate the pooling's curvature, which bounds its cost.
_SAMPLE_INSTANCES = 512


def inverse_mass_root(target: Target, positions: np.ndarray) -> np.ndarray:
    """Return (outputs, size, size) float32: U, such that U Uᵀ is the inverse of the mass.

    The mass is the prior's precision, plus a part of the Gauss-Newton curvature averaged over
    the first few `positions`, which are (chains, outputs, size).
    """
    design, rng = target.design, np.random.default_rng(0)
    count = int(np.clip(_TOTAL_BAGS // len(design.sizes), _MIN_POSITIONS, _MAX_POSITIONS))
    positions, size = positions[:count].astype(float), target.prior.size
    masses = np.tile(np.eye(size, dtype=np.float32), (positions.shape[1], 1, 1))
    for position in positions:
        expansion = Expansion(target, position)
        for output, mass in enumerate(masses):
            functions = expansion.pooled_functions(output)
            blocks = [_pooling_rows(expansion, output, functions, rng)]
            for terms, jacobian in zip(
                expansion.terms, expansion.jacobians(output, functions), strict=True
            ):
                root = np.sqrt(_LIKELIHOOD_SHARE * terms.derivatives(output)[1])[:, None]
                columns = np.float32(jacobian.in_hyperparameters), jacobian.in_weights
                blocks.append(np.hstack(columns) * np.float32(root))
                # Each bag also informs the noise, independently of its score.
                blocks.append(_noise_rows(terms, jacobian.of_log_noise))
            for rows in blocks:
                mass[: rows.shape[1], : rows.shape[1]] += rows.T @ rows / len(positions)
    # This jitter outweighs the rounding of float32.
    masses += 1e-5 * masses * np.eye(size, dtype=np.float32)
    roots = (linalg.cholesky(mass, lower=True) for mass in masses)
    return np.array([linalg.lapack.strtri(root, lower=True)[0].T for root in roots])


def reweighted(target: Target, factor: float) -> Target:
    """Return a target whose bags each count `factor` times, as a sample of larger data does."""
    design = target.design
    weights = {name: factor * getattr(design, name) for name in ("weights", "known_weights")}
    return replace(target, design=replace(design, **weights))


def _noise_rows(terms: LikelihoodTerms, of_log_noise: np.ndarray) -> np.ndarray:
    """Return rows whose Gram matrix is the information in the noise, if the outcome has any."""
    curvature_at_less_noise = terms._replace(log_noise=terms.log_noise - 1).derivatives(0)[1]
    in_log_noise = np.log(curvature_at_less_noise / terms.derivatives(0)[1])[:, None]
    return (in_log_noise * of_log_noise * np.sqrt(terms.weights[:, :1] / 2)).astype(np.float32)


def _pooling_rows(
    expansion: Expansion, output: int, pooled_functions: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Return rows whose Gram matrix estimates the size of the pooling's curvature.

    That is the covariance of the functions under the instances' shares in a bag, times the
    sharpness and the slope of the bag's log-likelihood.
    """
    design, count = expansion.target.design, expansion.target.prior.num_functions
    coefficients = expansion.coefficients
    d_coefficients = expansion.parameter_derivatives[output][1]
    sharpness = coefficients.sharpness[output]
    slopes = expansion.terms[0].derivatives(output)[0]
    owners = np.repeat(np.arange(len(design.sizes)), design.sizes)
    weights = np.abs(sharpness * slopes)[owners] * expansion.shares[:, output] + 1e-30
    chosen = rng.choice(len(weights), _SAMPLE_INSTANCES, p=weights / weights.sum())
    rows = design.matrix[design.rows[chosen]] - pooled_functions[owners[chosen]]
    through_sharpness = np.outer(
        d_coefficients.sharpness / sharpness, coefficients.of_functions[output]
    )
    scaled_rows = np.float32(rows * expansion.hyper.spreads[output, :count])
    in_weights = scaled_rows @ expansion.mixing(output)
    in_position = np.hstack(
        [rows @ (d_coefficients.of_functions + through_sharpness).T, in_weights]
    )
    return (in_position * np.sqrt(_POOLING_SHARE * weights.sum() / _SAMPLE_INSTANCES)).astype(
        np.float32
    )
