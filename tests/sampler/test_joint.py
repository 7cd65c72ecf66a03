"""Geweke's test: drawing labels from the model, then a sweep, must leave the prior unchanged.

Each replicate starts from its own exact draw of the prior, so the results are independent and
a plain z-test applies.
"""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.spatial.distance import cdist

from bkm_jax import NoisyThreshold, Prior, sampler
from bkm_jax.chains.run import numerics, sweep_key
from bkm_jax.model.supervision import UNKNOWN, LabelFactor
from bkm_jax.sampler.hamiltonian import move
from bkm_jax.sampler.layout import LayoutSizes, make_layout
from bkm_jax.sampler.pool import compute_response, project
from bkm_jax.sampler.sweep import fill_pool

pytestmark = pytest.mark.timeout(1000)

N, ROWS, POOL, REPLICATES, SWEEPS = 240, 256, 16, 1500, 8
PRIOR = Prior(a=20, b=1180, mu=10, nu=400, epsilon=0.5, intercept_scale=0.8)
X = np.random.default_rng(0).normal(size=(N, 2))
PSI = np.exp(-cdist(X, X, "sqeuclidean"))


def draw_prior(rng, intercept_scale):
    index = rng.permutation(N)[:POOL].astype(np.int32)
    active = rng.permutation(POOL) < rng.binomial(N, rng.beta(PRIOR.a, PRIOR.b))
    delta2 = PRIOR.nu / rng.chisquare(PRIOR.mu)
    columns, beta = PSI[:, index[active]], np.zeros(POOL)
    factor = np.linalg.cholesky(columns.T @ columns + PRIOR.epsilon * np.eye(active.sum()))
    beta[active] = np.linalg.solve(factor.T, rng.normal(size=active.sum())) * delta2**0.5
    return index, active, beta, intercept_scale * rng.normal(), np.log(delta2)


def statistics(index, active, beta, intercept, log_delta2):
    response = np.einsum("rpn,rp->rn", PSI[index], beta) + intercept[:, None]
    count, energy = active.sum(axis=1), np.log(1e-3 + np.mean(response**2, axis=1))
    return {
        "K": count,
        "K²": count**2,
        "log δ²": log_delta2,
        "(log δ²)²": log_delta2**2,
        "size of f": energy,
        "size of f with δ²": energy * (log_delta2 - 3.8),
        "size of β": np.log1p(np.sum(beta**2, axis=1)),
        "mean of f": response.mean(axis=1),
        "intercept": intercept,
        "intercept²": intercept**2,
        "central centres": np.sum(active * PSI.mean(axis=1)[index], axis=1),
    }


def any_positive(size):
    """Return log p(label | count), for a negative label and a positive one."""
    return np.where((np.arange(size + 1) > 0) == np.array([[False], [True]]), 0, -np.inf)


def at_least_half(size):
    return np.where((np.arange(size + 1) >= size / 2) == np.array([[False], [True]]), 0, -np.inf)


def noisy(size):
    supervision = NoisyThreshold(0.3)
    return np.array([supervision.log_weights(size, label) for label in (False, True)])


OBSERVED = {
    "small bags": (any_positive, [3] * 80),
    "a noisy threshold": (noisy, [6] * 40),
    "a large bag": (at_least_half, [200, 30, 10]),
    "a large noisy bag": (noisy, [150, 60, 30]),
}


@jax.jit
@partial(jax.vmap, in_axes=(0, None))
def begin(draw, problem):
    index, active, beta, intercept, log_delta2 = draw
    state = fill_pool(jnp.zeros(ROWS, jnp.float32), index, active, problem)
    return state._replace(
        coefficients=beta,
        intercept=intercept,
        log_delta2=log_delta2,
        response=compute_response(state.pool, beta, intercept),
    )


@jax.jit
@partial(jax.vmap, in_axes=(0, 0, 0, None))
def step(seed, state, layout, problem):
    state = state._replace(projection=project(state.pool, state.latent, problem))
    # A second cycle reads the z that the first one left, before the next observation replaces it.
    problem = replace(problem, layout=layout, num_cycles=jnp.maximum(problem.num_cycles, 2))
    return sampler.step(sweep_key(seed, 0), state, problem)[0]


def stack(trees):
    return jax.tree.map(lambda *leaves: np.stack(leaves), *trees)


def replicate(rng, draws, problem, case, step):
    """For each draw, draw z and the bags' labels from the model, sweep, and so on in turn."""
    kind, sizes = OBSERVED[case]
    state, weights = begin(stack(draws), problem), {size: kind(size) for size in set(sizes)}
    # Every layout of a kind is padded alike, so that its cases share their compiled code.
    starts, axes = (
        np.cumsum(sizes) - sizes,
        LayoutSizes(ROWS) if kind is any_positive else LayoutSizes(ROWS, depth=8),
    )

    def observe(latent):
        evidence = []
        for size, count in zip(sizes, np.add.reduceat(latent > 0, starts), strict=True):
            label = int(rng.random() < np.exp(weights[size][1, count]))
            evidence.append(LabelFactor(np.full(size, UNKNOWN, np.int8), weights[size][label]))
        return make_layout(evidence, axes)

    for _ in range(SWEEPS):
        latent = np.asarray(state.response)[:, :N] + rng.normal(size=(len(draws), N))
        state = state._replace(latent=np.pad(np.float32(latent), ((0, 0), (0, ROWS - N))))
        seeds = rng.integers(2**32, size=(len(draws), 2), dtype=np.uint32)
        state = step(seeds, state, stack(map(observe, latent)), problem)
    pool = state.pool
    return pool.instances, pool.active, state.coefficients, state.intercept, state.log_delta2


def scores(quick, case, step=step, replicates=REPLICATES, fit_intercept=True, **changes):
    """Return by how many standard errors each statistic has left its prior mean."""
    rng, scale = np.random.default_rng(0), PRIOR.intercept_scale * fit_intercept
    model = quick(
        kernel_width=1.0, prior=PRIOR, num_active=None, pool_size=POOL, fit_intercept=fit_intercept
    )
    model.set_params(hamiltonian=changes.pop("hamiltonian", True))
    with numerics():
        # These labels only set the mass matrix: `replicate` puts others in their place.
        problem = model.make_problem(X.reshape(-1, 3, 2), np.arange(N // 3) % 2)
        problem = replace(problem, refill_size=6, **changes)
        draws = [draw_prior(rng, scale) for _ in range(replicates)]
        found = statistics(*jax.device_get(replicate(rng, draws, problem, case, step)))
    expected = statistics(*stack([draw_prior(rng, scale) for _ in range(4 * replicates)]))
    return {
        name: (values.mean() - expected[name].mean())
        / np.sqrt((values.var() + expected[name].var() / 4) / replicates + 1e-30)
        for name, values in found.items()
    }


# Data this small takes no jumps unless it is told to.
JUMPS = {"num_jumps": 3, "jump_size": np.float32(0.5)}


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("case", "changes"),
    [
        ("small bags", JUMPS),
        *(slow(case, {}) for case in OBSERVED),
        slow("a large noisy bag", JUMPS),
        slow("small bags", JUMPS | {"fit_intercept": False}),
        slow("small bags", {"fit_intercept": False}),
        *(slow(case, {"hamiltonian": False}) for case in OBSERVED),
        slow("small bags", {"hamiltonian": False, "fit_intercept": False}),
        slow("a large noisy bag", JUMPS | {"gpu_forms": True}),
        slow("a large noisy bag", {"hamiltonian": False, "gpu_forms": True}),
    ],
    ids=str,
)
@pytest.mark.medium
def test_the_sweep_keeps_the_joint_distribution(quick, case, changes):
    found = scores(quick, case, **changes)
    assert max(map(abs, found.values())) <= 4, found


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_that_would_fail_if_the_labels_were_kept_after_the_move(quick, monkeypatch):
    def keep_labels(key, state, problem, shape):
        move_key, latent_key = jax.random.split(key)
        state, acceptance = move(move_key, state, problem, shape)
        known = jnp.where(problem.is_instance, state.latent > 0, problem.layout.known)
        layout = problem.layout._replace(
            known=known.astype(jnp.int8), row_cell=jnp.full(ROWS, problem.layout.cell_row.size)
        )
        return sampler.step_latent(latent_key, state, replace(problem, layout=layout)), acceptance

    monkeypatch.setattr("bkm_jax.sampler.sweep.step_hamiltonian", keep_labels)
    spoiled = jax.jit(lambda *arguments: step.__wrapped__(*arguments))
    assert max(map(abs, scores(quick, "a large bag", spoiled, 2 * REPLICATES).values())) > 6
