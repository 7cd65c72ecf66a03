"""`stack`, `warm_up`, `as_function` and the rest of what people who write their own JAX need."""

from dataclasses import replace

import jax
import numpy as np
import pytest
from scipy import sparse

from bkm_jax import (
    BayesianKernelMachine,
    BayesianKernelRegressor,
    Constraints,
    GroupStatistics,
    NoisyThreshold,
    Pooled,
    Prior,
    sampler,
)
from bkm_jax.pooled.density import log_density
from bkm_jax.posterior.mixing import r_hat_and_ess, superchains
from bkm_jax.sampler.labels import sum_out

KEY = jax.random.key(0, impl="philox4x32")


def chain(key, problem, length=100):
    def advance(state, key):
        state, info = sampler.step(key, state, problem)
        return state, (info, sampler.draw(state, problem))

    first, second, *_ = keys = jax.random.split(key, length + 2)
    state, problem = sampler.warm_up(second, sampler.init(first, problem), problem)
    return problem.step_size, *jax.lax.scan(advance, state, keys[2:])[1]


def over_problems_and_seeds(problems):
    run = jax.jit(jax.vmap(jax.vmap(chain, (0, None)), (None, 0)))
    return jax.device_get(run(jax.random.split(KEY, 2), sampler.stack(problems)))


def part(tree, index):
    return jax.tree.map(lambda values: values[index], tree)


@pytest.fixture(scope="module")
def jobs(quick, make_bags):
    """Models of the paper's, each with its bags and labels."""
    return [
        (quick(), *make_bags(30)[:2]),
        (
            quick(supervision=Constraints(2), standardize="rank", kernel_width=0.1),
            *make_bags(70)[:2],
        ),
        (
            quick(supervision=NoisyThreshold(0.1), num_active=30),
            *make_bags(24, size=20, positives=6)[:2],
        ),
        (quick(supervision=GroupStatistics(0.25), prior=Prior(a=3)), *make_bags()[:2]),
    ]


@pytest.mark.medium
def test_padding_changes_no_likelihood(jobs):
    problems = [model.make_problem(bags, y) for model, bags, y in jobs]
    stacked, total = (
        sampler.stack(problems),
        jax.jit(lambda *a: sum(x.sum() for x in sum_out(*a)[:2])),
    )
    f = np.random.default_rng(0).normal(size=stacked.layout.known.shape[1]).astype("f4")
    for index, problem in enumerate(problems):
        own = total(f[: len(problem.layout.known)], problem.layout)
        np.testing.assert_allclose(total(f, part(stacked.layout, index)), own, rtol=1e-4)
    assert len(repr(stacked)) < 300 and "stacked: 4" in repr(stacked) and "240" in repr(problems[0])


@pytest.mark.medium
@pytest.mark.short_chains
def test_one_vmap_runs_over_folds_priors_widths_and_supervisions(jobs, make_bags):
    sizes, info, draws = over_problems_and_seeds([m.make_problem(bags, y) for m, bags, y in jobs])
    assert not info.factorization_failed.any() and len(np.unique(sizes)) == 8
    for index, (model, bags, y) in enumerate(jobs):
        assert model.fit(bags, y, draws=part(draws, index)).score(bags, y) > 0.9


@pytest.fixture(scope="module")
def pooled_jobs(make_bags):
    known = {"instance_labels": [1.0 * own for own in make_bags(30)[2]]}
    return [
        (BayesianKernelMachine(Pooled(), progress_bar=False, **settings), *data[:2], labels)
        for settings, data, labels in [
            ({}, make_bags(60, size=7), {}),
            ({"num_active": 8, "pooling": "max"}, make_bags(30), known),
            ({"pooling": "mean", "kernel_width": 2.0}, make_bags(80, size=16), {}),
        ]
    ]


@pytest.mark.short_chains
@pytest.mark.medium
def test_pooled_problems_are_stacked_and_tuned(pooled_jobs):
    problems = [model.make_problem(bags, y, **more) for model, bags, y, more in pooled_jobs]
    stacked, density = (
        sampler.stack(problems),
        jax.jit(lambda *a: log_density(*a)[1].log_likelihood),
    )
    assert len({one.prior.num_functions for one in problems}) > 1 and len(repr(stacked)) < 300
    for index, problem in enumerate(problems):
        padded = part(stacked, index)
        position = np.random.default_rng(0).normal(size=padded.mode.shape).astype("f4")
        own = position[:, padded.unpadded_order[: problem.prior.size]]
        np.testing.assert_allclose(density(position, padded), density(own, problem), rtol=1e-3)
    _, info, draws = over_problems_and_seeds([replace(one, step_size=2.0) for one in problems])
    assert 0.6 < info.acceptance.mean() < 0.95
    for index, (model, bags, y, more) in enumerate(pooled_jobs):
        assert model.fit(bags, y, **more, draws=part(draws, index)).score(bags, y) > 0.9


def test_what_cannot_be_stacked_is_named(quick, pooled_jobs, make_bags):
    bags, y, _ = make_bags()
    plain, other = (quick(kernel=name).make_problem(bags, y) for name in ("gaussian", "cauchy"))
    with pytest.raises(ValueError, match=r"kernel \(cauchy, gaussian\)"):
        sampler.stack([plain, other])
    with pytest.raises(ValueError, match="all of one model"):
        sampler.stack([plain, pooled_jobs[0][0].make_problem(bags, y)])


LAPLACE = {"inference": "laplace", "progress_bar": False}


@pytest.mark.parametrize(
    ("model", "labels"),
    [
        (BayesianKernelMachine(progress_bar=False), lambda y: y),
        (BayesianKernelMachine(pos_label=0, pooling="mean", **LAPLACE), lambda y: 1 - y),
        (BayesianKernelMachine(kernel="linear", **LAPLACE), lambda y: y + (np.arange(40) % 4 == 1)),
        (BayesianKernelMachine(prior=Prior(), standardize="rank", **LAPLACE), lambda y: y),
        (BayesianKernelMachine(pooling="softmax", **LAPLACE), lambda y: np.c_[y, y, 0 * y]),
        (BayesianKernelRegressor("sum", **LAPLACE), lambda y: y + np.arange(40) / 40),
        (None, lambda y: y),
    ],
)
@pytest.mark.short_chains
@pytest.mark.medium
def test_a_model_as_a_function(model, labels, quick, make_bags):
    bags, y, _ = make_bags()
    model = (model or quick()).fit([bag[: 4 + n % 5] for n, bag in enumerate(bags)], labels(y))
    new, sizes = np.array(make_bags(6, seed=1)[0]), np.arange(3, 9)
    new[0, 0, 1] = np.nan
    predict = getattr(model, "decision_function", model.predict)
    function, masks = model.as_function(), np.arange(8)[None] < sizes[:, None]
    expected = predict([bag[:size] for bag, size in zip(new, sizes, strict=True)])
    np.testing.assert_allclose(jax.jit(jax.vmap(function))(new, masks), expected, atol=0.02)
    gradient = jax.jit(jax.grad(lambda bag: function(bag).sum()))(new[5])
    way = np.random.default_rng(0).normal(size=(8, 2))
    slope = np.diff([predict([new[5] + step * way]).sum() for step in (-0.003, 0.003)])[0] / 0.006
    assert np.sum(gradient * way) == pytest.approx(slope, rel=0.15, abs=0.3)


def test_a_model_of_sparse_features_as_a_function(make_bags, monkeypatch):
    monkeypatch.setattr("bkm_jax.data.encoding.SPARSE_ABOVE_CELLS", 0)
    bags, y, _ = make_bags()
    bags = [np.pad(bag, ((0, 0), (0, 20))) for bag in bags]
    model = BayesianKernelMachine(**LAPLACE).fit(list(map(sparse.csr_array, bags)), y)
    assert model.as_function()(bags[1]) == pytest.approx(
        model.decision_function(bags[1:2])[0], 0.01
    )
    with pytest.raises(ValueError, match="one bag"):
        model.as_function()(np.array(bags))


def test_many_short_chains_are_judged_by_whether_they_forgot_their_starts():
    rng = np.random.default_rng(0)
    # Each chain hardly moves, but the chains have spread out.
    slow = rng.normal(size=(256, 1, 5)) + 0.1 * rng.normal(size=(256, 8, 5))
    assert r_hat_and_ess(slow)[0].max() < 1.05 and r_hat_and_ess(slow[:32])[0].min() > 2
    assert r_hat_and_ess(slow + rng.normal(size=(8, 1, 5))[superchains(256)])[0].min() > 1.1


def test_many_chains_stop_early_and_agree(make_bags):
    bags, y, _ = make_bags()
    model = BayesianKernelMachine(num_chains=128, progress_bar=False).fit(bags, y)
    assert model.posterior_["intercept"].shape[1] <= 32 and model.summary()["r_hat"].max() < 1.1


@pytest.mark.medium
def test_a_chain_whose_factorisation_fails_begins_afresh(quick, make_bags):
    problem = quick().make_problem(*make_bags()[:2])
    step, state = jax.jit(sampler.step), jax.jit(sampler.init)(KEY, problem)
    broken = state._replace(log_delta2=np.float32("nan"), coefficients=np.nan * state.coefficients)
    failures = []
    for key in jax.random.split(KEY, 12):
        broken, info = step(key, broken, problem)
        failures.append(bool(info.factorization_failed))
    assert failures == [True] + [False] * 11 and info.num_active > 0
    assert np.isfinite(broken.response).all()
