"""The mass matrix that all the Hamiltonian chains share."""

from dataclasses import replace

import numpy as np
from scipy import linalg

from bkm_jax.pooled.expansion import Expansion, Target, Terms

# The shares of two curvatures that go into the mass: that of the labels given the scores, and
# that of the pooling itself. Each chain's own curvature differs from the mean, and that limits the
# step size anyway. So a lighter mass costs little, and lets the hyperparameters move much faster.
_OF_LABELS, _OF_POOLING = 0.15, 0.3
# The curvature is averaged over as many positions as make about so many bags, within these limits.
_BAGS, _FEWEST_POSITIONS, _MOST_POSITIONS = 4096, 2, 8
# The pooling's curvature is estimated on so many instances at each position.
_INSTANCES = 512


def inverse_mass_root(target: Target, positions: np.ndarray) -> np.ndarray:
    """Return (outputs, size, size) float32: U, such that U Uᵀ is the inverse of the mass.

    The mass is the prior's precision, plus a part of the Gauss-Newton curvature averaged over
    some `positions`, which are (chains, outputs, size).
    """
    design, rng = target.design, np.random.default_rng(0)
    count = int(np.clip(_BAGS // len(design.sizes), _FEWEST_POSITIONS, _MOST_POSITIONS))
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
                root = np.sqrt(_OF_LABELS * terms.derivatives(output)[1])[:, None]
                both = np.hstack([np.float32(jacobian.in_hyperparameters), jacobian.in_weights])
                # A score's noise is settled by each bag apart from the score itself.
                blocks += [both * np.float32(root), _noise_rows(terms, jacobian.of_log_noise)]
            for rows in blocks:
                mass[: rows.shape[1], : rows.shape[1]] += rows.T @ rows / len(positions)
    masses += 1e-5 * masses * np.eye(size, dtype=np.float32)
    roots = (linalg.cholesky(mass, lower=True) for mass in masses)
    return np.array([linalg.lapack.strtri(root, lower=True)[0].T for root in roots])


def standing_for(target: Target, factor: float) -> Target:
    """Return a target whose bags each count `factor` times, as a sample of larger data does."""
    design = target.design
    weights = {name: factor * getattr(design, name) for name in ("weights", "known_weights")}
    return replace(target, design=replace(design, **weights))


def _noise_rows(terms: Terms, of_log_noise: np.ndarray) -> np.ndarray:
    """Return rows whose Gram matrix is the information in the noise, if the outcome has any."""
    stiffer = terms._replace(log_noise=terms.log_noise - 1).derivatives(0)[1]
    in_log_noise = np.log(stiffer / terms.derivatives(0)[1])[:, None]
    return (in_log_noise * of_log_noise * np.sqrt(terms.weights[:, :1] / 2)).astype(np.float32)


def _pooling_rows(
    expansion: Expansion, output: int, pooled_functions: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Return rows whose Gram matrix estimates the size of the pooling's own curvature.

    That is the covariance of the functions under the instances' shares in a bag, times the
    sharpness and the slope of the bag's log-likelihood.
    """
    design, count = expansion.target.design, expansion.target.prior.num_functions
    coefficients, change = expansion.coefficients, expansion.changes[output][1]
    sharpness, slopes = coefficients.sharpness[output], expansion.terms[0].derivatives(output)[0]
    owners = np.repeat(np.arange(len(design.sizes)), design.sizes)
    weights = np.abs(sharpness * slopes)[owners] * expansion.shares[:, output] + 1e-30
    chosen = rng.choice(len(weights), _INSTANCES, p=weights / weights.sum())
    rows = design.matrix[design.rows[chosen]] - pooled_functions[owners[chosen]]
    sharpening = np.outer(change.sharpness / sharpness, coefficients.of_functions[output])
    in_weights = np.float32(rows * expansion.hyper.spreads[output, :count]) @ expansion.mixing(
        output
    )
    both = np.hstack([rows @ (change.of_functions + sharpening).T, in_weights])
    return (both * np.sqrt(_OF_POOLING * weights.sum() / _INSTANCES)).astype(np.float32)
