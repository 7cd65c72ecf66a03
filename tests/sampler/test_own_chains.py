"""`init` and `step` in a user's own scan, with JAX's default 32 bits."""

from dataclasses import replace

import jax
import numpy as np
import pytest

import bkm_jax
from bkm_jax import Prior, init, sampler, step
from bkm_jax.sampler.algebra import _ridge_floor
from bkm_jax.sampler.sweep import start


@jax.jit
def run(keys, problem):
    def chain(key):
        first, *_ = keys = jax.random.split(key, 150)
        state, (info, draws) = jax.lax.scan(sweep, init(first, problem), keys[1:])
        return state, info, sampler.predict(state, problem, np.array([[3.0, 3], [0, 0]])), draws

    def sweep(state, key):
        state, info = step(key, state, problem)
        return state, (info, sampler.draw(state, problem))

    return jax.vmap(chain)(keys)


KEYS = jax.random.split(jax.random.key(0, impl="philox4x32"), 3)


@pytest.fixture
def chains(quick, make_bags):
    bags, y, _ = make_bags()

    def go(bags=bags, edit=lambda problem: problem, **changes):
        return jax.device_get(run(KEYS, edit(quick(**changes).make_problem(bags, y))))[:3]

    return go


@pytest.mark.parametrize("num_jumps", [0, pytest.param(3, marks=pytest.mark.slow)])
def test_seeds_under_vmap_learn(chains, num_jumps):
    state, info, probabilities = chains(edit=lambda problem: replace(problem, num_jumps=num_jumps))
    assert state.coefficients.dtype == np.float32
    assert (probabilities[:, 0] > 0.5).all() and (probabilities[:, 1] < 0.1).all()
    assert len(set(state.log_delta2)) == 3
    assert not info.factorization_failed.any() and not info.pool_full.any()


@pytest.mark.parametrize("changes", [{}, {"kernel_width": "auto", "random_state": None}])
@pytest.mark.short_chains
def test_own_draws_make_a_model_like_any_other(quick, make_bags, tmp_path, changes):
    (bags, y, _), model = make_bags(), quick(**changes)
    _, info, last, draws = run(KEYS, model.make_problem(bags, y))
    assert sum(field.nbytes for field in draws) < 500 * 3 * 149
    model.fit(bags, y, draws=jax.tree.map(lambda field: field[:, 30:], draws))
    model.save(tmp_path / "model.bkm")
    model = bkm_jax.load(tmp_path / "model.bkm")
    found = model.predict_draws([[[3.0, 3], [0, 0]]], of="instance")
    np.testing.assert_allclose(found[:, -1], last, atol=1e-4)
    np.testing.assert_array_equal(model.posterior_["num_active"], info.num_active[:, 30:])
    assert model.score(bags, y) > 0.9 and model.summary()["ess_bulk"]["bag_probability"] > 50
    assert model.to_arviz()["log_likelihood"]["y"].shape == (3, 119, 40)


def test_draws_that_do_not_belong_are_refused(quick, make_bags):
    bags, y, _ = make_bags()
    state, _, _, draws = run(KEYS, quick().make_problem(bags, y))
    for model, labels, given, message in (
        (quick(), y, state, "sampler.draw.*got a State"),
        (quick(), y, jax.tree.map(lambda field: field[0], draws), r"stacked as \(chain, draw"),
        (quick(), 1 - y, draws, "other bags or labels"),
        (quick(kernel_width=4.0), y, draws, "other settings"),
        (quick(), y, draws._replace(intercept=draws.intercept * np.nan), "not finite"),
        (quick(inference="laplace"), y, draws, "do not apply"),
    ):
        with pytest.raises(ValueError, match=message):
            model.fit(bags, labels, draws=given)


@pytest.mark.medium
def test_predict_takes_raw_features_under_ranks(chains):
    _, _, probabilities = chains(standardize="rank", kernel_width=0.1)
    assert (probabilities[:, 0] > 0.5).all() and (probabilities[:, 1] < 0.1).all()


def test_the_floor_on_epsilon_carries_a_singular_gram_matrix(chains, make_bags):
    bags = [np.round(bag / 2) for bag in make_bags()[0]]
    prior = Prior(mu=0.01, nu=0.01, epsilon=1e-12)
    state, info, _ = chains(bags, kernel_width=100.0, prior=prior)
    assert not info.factorization_failed.any()
    assert np.isfinite(state.response).all()


def test_a_full_pool_is_reported(chains):
    _, info, _ = chains(num_active=200, pool_size=48, edit=lambda p: replace(p, refill_size=16))
    assert info.pool_full.any() and info.num_active.max() == 48


def test_a_failed_factorisation_is_reported(chains):
    def spoil(problem):
        return replace(
            problem, prior=problem.prior._replace(epsilon=problem.prior.epsilon * np.nan)
        )

    state, info, _ = chains(edit=spoil)
    assert info.factorization_failed.all()
    assert np.isfinite(state.response).all()


@pytest.mark.parametrize(("num_bags", "pool_size"), [(250, 112), (250, 320), (1000, 320)])
def test_rounding_leaves_half_of_the_floor(quick, make_bags, num_bags, pool_size):
    model = quick(kernel_width=300.0, pool_size=pool_size)
    problem = model.make_problem(*make_bags(num_bags)[:2])
    for has_float64 in True, False:
        with jax.enable_x64(has_float64):
            state = jax.jit(start)(jax.random.key(0), problem)
            root = np.sqrt(_ridge_floor(state, problem), dtype=float)
        assert np.linalg.eigvalsh(np.array(state.pool.gram) / np.outer(root, root))[0] > -0.5


@pytest.mark.parametrize("gpu_forms", [False, True])
def test_many_rows_alike_do_not_round_the_gram_matrix(quick, make_bags, gpu_forms):
    bags, y, _ = make_bags(1300)
    bags = np.array(bags)
    bags[:, 2:] *= 1e-4
    problem = replace(quick(pool_size=112).make_problem(bags, y), gpu_forms=gpu_forms)
    with jax.enable_x64():
        state = jax.jit(start)(jax.random.key(0), problem)
        root = np.sqrt(_ridge_floor(state, problem))
    pool = jax.tree.map(np.asarray, state.pool)
    columns = np.hstack(pool.columns)[:, : problem.num_instances] + pool.shift[:, None]
    assert np.linalg.norm((pool.gram - columns @ columns.T) / np.outer(root, root), 2) < 1e-3
    np.testing.assert_allclose(pool.sums, columns.sum(axis=1), rtol=1e-10)
