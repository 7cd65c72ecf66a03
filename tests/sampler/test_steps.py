"""Each kernel alone, against its conditional worked out with dense N × N matrices."""

import itertools
from dataclasses import replace

import jax
import numpy as np
import pytest
from scipy import stats
from scipy.spatial.distance import cdist
from scipy.special import betaln, log_ndtr, softmax

from bkm_jax import Prior, sampler
from bkm_jax.chains.run import numerics
from bkm_jax.sampler.algebra import precisions
from bkm_jax.sampler.jumps import jump
from bkm_jax.sampler.pool import compute_response, project, refill
from bkm_jax.sampler.steps import SelectionInfo
from bkm_jax.sampler.sweep import fill_pool

N, POOL, DELTA2 = 9, 5, 4.0
PRIOR = Prior(a=2, b=5, mu=6, nu=30, epsilon=0.1, mu_alpha=3, intercept_scale=1.5, ceiling=3)
rng = np.random.default_rng(1)
X = rng.normal(size=(N, 2))
Z = np.float32(2 * X[:, 0] + 1)
PSI = np.exp(-cdist(X, X, "sqeuclidean") / 2)
CENTRES = [7, 2, 4]


def prior_precision(centres):
    return PSI[:, centres].T @ PSI[:, centres] + PRIOR.epsilon * np.eye(len(centres))


def latent_covariance(centres):
    kernels = PSI[:, centres] @ np.linalg.solve(prior_precision(centres), PSI[:, centres].T)
    return np.eye(N) + DELTA2 * kernels + PRIOR.intercept_scale**2


@pytest.fixture
def given(quick):
    model = quick(kernel_width=2.0, prior=PRIOR, num_active=None, pool_size=POOL)
    with numerics():
        problem = replace(model.make_problem(list(X[:, None]), Z > 0), refill_size=2)
        index, active = np.int32([7, 0, 2, 4, 5]), np.array([1, 0, 1, 1, 0], bool)
        state = jax.jit(fill_pool)(np.pad(Z, (0, 32 - N)), index, active, problem)
        yield state._replace(log_delta2=np.log(DELTA2)), problem


def keys(count):
    return jax.random.split(jax.random.key(0, impl="philox4x32"), count)


def repeat(kernel, state, problem, count=20_000):
    return jax.device_get(jax.jit(jax.vmap(kernel, (0, None, None)))(keys(count), state, problem))


def test_latent(given):
    state, problem = given
    response = np.float32(np.linspace(-2, 2, 32))
    drawn = repeat(sampler.step_latent, state._replace(response=response), problem)
    for row, mean in enumerate(response[:N]):
        cuts = (-mean, np.inf) if Z[row] > 0 else (-np.inf, -mean)
        assert (
            stats.kstest(drawn.latent[:, row], stats.truncnorm(*cuts, loc=mean).cdf).pvalue > 1e-4
        )
    assert not drawn.latent[:, N:].any()
    expected = drawn.latent[:, :N] @ PSI[:, state.pool.instances]
    np.testing.assert_allclose(drawn.projection, expected, atol=1e-4)


def test_expansion_is_the_papers_two_draws(given):
    drawn, failed = repeat(sampler.step_expansion, *given)
    residual, nu_alpha = Z @ np.linalg.solve(latent_covariance(CENTRES), Z), 2.0
    first = stats.invgamma(PRIOR.mu_alpha / 2, scale=nu_alpha / 2).rvs(20_000, random_state=0)
    rate = (nu_alpha + first * residual) / 2
    second = stats.invgamma((PRIOR.mu_alpha + N) / 2, scale=rate).rvs(random_state=1)
    assert stats.ks_2samp(drawn.latent[:, 0] / Z[0], np.sqrt(first / second)).pvalue > 1e-3
    assert not failed.any()


def test_coefficients(given):
    drawn, _ = repeat(sampler.step_coefficients, *given)
    design = np.column_stack([PSI[:, CENTRES], np.ones(N)])
    precision = design.T @ design
    precision[:3, :3] += prior_precision(CENTRES) / DELTA2
    precision[3, 3] += PRIOR.intercept_scale**-2
    values = np.column_stack([drawn.coefficients[:, [0, 2, 3]], drawn.intercept])
    whitened = (values - np.linalg.solve(precision, design.T @ Z)) @ np.linalg.cholesky(precision)
    np.testing.assert_allclose(whitened.mean(axis=0), 0, atol=0.03)
    np.testing.assert_allclose(np.cov(whitened.T), np.eye(4), atol=0.04)
    np.testing.assert_allclose(drawn.response[:, :N], values @ design.T, atol=1e-4)
    assert not drawn.coefficients[:, [1, 4]].any()


def test_the_hamiltonian_move_finds_the_posterior_of_the_coefficients(given):
    state, problem = given
    rng, design = np.random.default_rng(0), np.column_stack([PSI[:, CENTRES], np.ones(N)])
    spread = DELTA2 * np.linalg.inv(prior_precision(CENTRES))
    prior = np.column_stack(
        [
            rng.multivariate_normal(np.zeros(3), spread, 400_000),
            rng.normal(0, PRIOR.intercept_scale, 400_000),
        ]
    )
    weights = softmax(log_ndtr(np.sign(Z) * (prior @ design.T)).sum(axis=1))
    mean, covariance = weights @ prior, np.cov(prior.T, aweights=weights)

    def step(state, key):
        state, acceptance = sampler.step_hamiltonian(key, state, problem)
        return state, (state.coefficients, state.intercept, acceptance)

    end, (beta, intercept, acceptance) = jax.lax.scan(step, state, keys(20_000))
    values = np.column_stack([beta[:, [0, 2, 3]], intercept]) - mean
    whitened = values @ np.linalg.cholesky(np.linalg.inv(covariance))
    np.testing.assert_allclose(whitened.mean(axis=0), 0, atol=0.04)
    np.testing.assert_allclose(np.cov(whitened.T), np.eye(4), atol=0.06)
    assert acceptance.mean() > 0.7 and not beta[:, [1, 4]].any()
    expected = compute_response(end.pool, end.coefficients, end.intercept)
    np.testing.assert_allclose(end.response, expected, atol=1e-4)
    np.testing.assert_allclose(end.projection, project(end.pool, end.latent, problem), atol=1e-4)


def test_jumps_alone_find_the_posterior_of_the_centres(given):
    state, problem = given
    problem = replace(problem, num_jumps=2, jump_size=np.float32(1))
    rng, subsets = np.random.default_rng(0), np.array(list(itertools.product([0, 1], repeat=POOL)))
    weights, moments = [], []
    for subset in subsets:
        centres, count = np.asarray(state.pool.instances)[subset > 0], subset.sum()
        root = np.linalg.cholesky(prior_precision(centres) / DELTA2)
        f = PSI[:, centres] @ np.linalg.solve(root.T, rng.normal(size=(count, 100_000)))
        f += rng.normal(0, PRIOR.intercept_scale, f.shape[1])
        likelihood = np.exp(log_ndtr(np.sign(Z)[:, None] * f).sum(axis=0))
        log_prior = betaln(PRIOR.a + count, PRIOR.b + N - count) - max(count - 3, 0) ** 2 / 4
        in_pool = np.prod((N - np.arange(count)) / (POOL - np.arange(count)))
        weights.append(np.exp(log_prior) * in_pool * likelihood.mean())
        moments.append(f @ likelihood / likelihood.sum())
    weights = np.array(weights) / sum(weights)

    def step(state, key):
        record = SelectionInfo(np.int32(0), np.int32(0), False, False)
        state, record, acceptance = jump(key, state, problem, precisions(state, problem), record)
        return state, (state.pool.active, state.response[:N], record.num_flips, acceptance)

    _, (active, response, num_flips, acceptance) = jax.lax.scan(step, state, keys(40_000))
    found = np.bincount(active @ 2 ** np.arange(POOL)[::-1], minlength=len(subsets)) / len(active)
    np.testing.assert_allclose(found, weights, atol=0.012)
    np.testing.assert_allclose(response.mean(axis=0), weights @ moments, atol=0.05)
    assert 0.2 < acceptance.mean() < 0.9
    assert np.all(num_flips[1:] >= np.sum(active[1:] != active[:-1], axis=1))


def test_scale(given):
    state, problem = given
    beta = np.array([1.0, 0, -2, 0.5, 0])
    drawn = repeat(sampler.step_scale, state._replace(coefficients=beta), problem)
    energy = beta[[0, 2, 3]] @ prior_precision(CENTRES) @ beta[[0, 2, 3]]
    expected = stats.invgamma((PRIOR.mu + 3) / 2, scale=(PRIOR.nu + energy) / 2)
    assert stats.kstest(np.exp(drawn.log_delta2), expected.cdf).pvalue > 1e-3


def test_selection_with_a_pool_smaller_than_the_data(given):
    state, problem = given
    subsets = [list(s) for k in range(POOL + 1) for s in itertools.combinations(range(N), k)]
    weights = softmax(
        [
            stats.multivariate_normal(cov=latent_covariance(s)).logpdf(Z)
            + betaln(len(s) + PRIOR.a, N - len(s) + PRIOR.b)
            - max(len(s) - PRIOR.ceiling, 0) ** 2 / 4
            for s in subsets
        ]
    )

    def step(state, key):
        state, info = sampler.step_selection(key, state, problem)
        return state, (state.pool.instances, state.pool.active, info.pool_full)

    index, active, full = jax.device_get(jax.lax.scan(step, state, keys(60_000))[1])
    expected = [sum(w for w, s in zip(weights, subsets, strict=True) if k in s) for k in range(N)]
    np.testing.assert_allclose(np.bincount(index[active]) / len(index), expected, atol=0.02)
    sizes = np.bincount([len(s) for s in subsets], weights)
    np.testing.assert_allclose(np.bincount(active.sum(axis=1)) / len(index), sizes, atol=0.01)
    assert full[active.all(axis=1)].all()


@pytest.mark.parametrize("gpu_forms", ["0", "1"])
def test_refills_keep_the_pool_true_across_tiles(quick, monkeypatch, gpu_forms):
    monkeypatch.setenv("BKM_GPU_FORMS", gpu_forms)
    features = np.random.default_rng(0).normal(size=(4500, 2))
    with numerics():
        problem = quick().make_problem(list(features.reshape(-1, 10, 2)), np.arange(450) % 2)
        latent = np.pad(np.float32(features[:, 0]), (0, len(problem.layout.known) - 4500))
        index = np.arange(problem.pool_size, dtype=np.int32)
        state = jax.jit(fill_pool)(latent, index, index % 3 == 0, problem)
        for key in keys(3):
            state, proposed = jax.jit(refill)(key, state, problem)
        projection = project(state.pool, state.latent, problem)
    pool = jax.device_get(state.pool)
    columns = np.exp(-cdist(features, features[pool.instances], "sqeuclidean") / 3)
    assert proposed == problem.refill_size <= np.sum(pool.instances != index)
    assert (pool.instances[::3] == index[::3]).all() and len(set(pool.instances)) == len(index)
    np.testing.assert_allclose(pool.gram, columns.T @ columns, rtol=1e-4, atol=1e-3)
    for values in state.projection, projection:
        np.testing.assert_allclose(values, features[:, 0] @ columns, atol=2e-3)
