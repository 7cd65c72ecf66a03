"""The parts of the search, each against a slow and obvious version."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import optimize, stats
from scipy.spatial.distance import cdist
from scipy.special import expit, log_ndtr, logsumexp, ndtr, ndtri

from bkm_jax import Constraints, GroupStatistics, NoisyThreshold, Prior
from bkm_jax.data.bags import as_bags
from bkm_jax.data.folds import assign_folds
from bkm_jax.data.gathering import gather
from bkm_jax.model.kernels import Kernel
from bkm_jax.model.settings import Ranks
from bkm_jax.model.supervision import UNKNOWN
from bkm_jax.posterior.pooling import Pooling
from bkm_jax.search.basis import Basis
from bkm_jax.search.blocks import Blocks
from bkm_jax.search.calibration import calibrate, fit_curves
from bkm_jax.search.likelihood import Likelihood
from bkm_jax.search.mode import find_mode
from bkm_jax.search.widths import collapsed_log_likelihood

RULES = [
    Constraints(),
    Constraints(0),
    Constraints(6),
    Constraints(1, 20),
    Constraints(7, 22),
    Constraints(min_positive_fraction=1),
    GroupStatistics(0.3, 100),
    NoisyThreshold(0.3),
]


@pytest.fixture(scope="module")
def partly_labelled():
    known = np.full((6, 30), np.nan)
    known[1, :3], known[2, 0] = (1, 1, 0), 0
    return gather(as_bags(np.zeros((6, 30, 1))), np.arange(6) % 2, None, instance_labels=known)


def exact_log_likelihood(training, rule, f):
    """Use the sampler's own evidence, and the whole distribution of each bag's count."""
    total = 0
    for bag, own in zip(training.label_factors(rule), training.bags.split(f), strict=True):
        counts = np.ones(1)
        for value in own[bag.known == UNKNOWN]:
            counts = np.convolve(counts, ndtr([-value, value]))
        total += logsumexp(bag.log_weights, b=counts)
        total += log_ndtr((2 * bag.known - 1) * own)[bag.known != UNKNOWN].sum()
    return total


@pytest.mark.parametrize("by_instance", [False, True])
@pytest.mark.parametrize("rule", RULES, ids=str)
def test_the_likelihood_is_the_samplers(partly_labelled, rule, by_instance):
    likelihood, rng = Likelihood(partly_labelled, rule, by_instance), np.random.default_rng(0)
    responses = rng.normal(-0.9, 0.8, (6, 180)) + rng.normal(0, 0.15, (6, 1))
    errors = [
        likelihood(f).value - exact_log_likelihood(partly_labelled, rule, f) for f in responses
    ]
    is_exact = rule in (Constraints(), Constraints(0), Constraints(min_positive_fraction=1))
    assert np.ptp(errors) < (1e-6 if is_exact else 0.5)


@pytest.mark.parametrize("rule", RULES, ids=str)
def test_the_gradient_is_that_of_the_value(partly_labelled, rule):
    likelihood = Likelihood(partly_labelled, rule)
    f = np.random.default_rng(0).normal(-1, 1, 180)
    local = likelihood(f)
    by_row = local.slope * np.repeat(local.score, likelihood.sizes) + local.direct_slope
    expected = optimize.approx_fprime(f, lambda f: likelihood(f).value, 1e-6)
    np.testing.assert_allclose(np.bincount(likelihood.rows, by_row, 180), expected, atol=1e-4)


def test_instance_probabilities_under_at_least_one():
    training, f = gather(as_bags(np.zeros((2, 4, 1))), [1, 0], None), np.linspace(-3, 1, 8)
    found = Likelihood(training, Constraints(), by_instance=True).instance_probabilities(f)
    np.testing.assert_allclose(found, [*ndtr(f[:4]) / (1 - ndtr(-f[:4]).prod()), 0, 0, 0, 0])


PRIOR = Prior(mu=100, nu=100 * 30, epsilon=0.5)


def mode_of(bags, y, rule, centres, prior=PRIOR, **labels):
    training = gather(as_bags(bags), y, None, **labels)
    columns = np.exp(-cdist(training.bags.features, centres, "sqeuclidean") / 4)
    basis = Basis(Blocks.of([columns.astype(np.float32)]), len(columns))
    likelihood = Likelihood(training, rule)
    return find_mode(basis, basis.design(prior.epsilon), [likelihood], prior, True), columns


@pytest.mark.parametrize("rule", [Constraints(), NoisyThreshold(0.2), Constraints(8)], ids=str)
def test_the_mode_is_that_of_the_samplers_prior(make_bags, rule):
    bags, y, _ = make_bags()
    mode, columns = mode_of(bags, y, rule, np.concatenate(bags[:2])[::2])
    precision = (columns.T @ columns + PRIOR.epsilon * np.eye(8)) / 30

    def energy(w):
        prior = w[1:] @ precision @ w[1:] + (w[0] / PRIOR.intercept_scale) ** 2
        return prior / 2 - mode.parts[0].likelihood(w[0] + columns @ w[1:]).value

    best = optimize.minimize(energy, np.r_[-1, np.zeros(8)])
    found = mode.precision @ mode.position**2 / 2 - mode.log_likelihood
    assert found == pytest.approx(best.fun, abs=0.1 + 0.003 * best.fun)
    assert np.abs(mode.response - best.x[0] - columns @ best.x[1:]).mean() < 0.1


@pytest.mark.parametrize("per_group", [1, 2, 5])
@pytest.mark.parametrize("rule", [Constraints(), Constraints(8)], ids=str)
def test_leaving_a_group_out_is_a_newton_step_without_it(make_bags, rule, per_group):
    bags, y, _ = make_bags()
    groups = np.arange(40) // per_group
    mode, _ = mode_of(bags, y, rule, np.concatenate(bags[:2]), groups=groups)
    [jacobian], [(likelihood, *_)] = mode.curvature.jacobians(), mode.parts
    rows, strengths = jacobian.rows.astype(float), jacobian.gradient_scales
    by_instance = np.repeat(groups, 8)
    owners = by_instance[likelihood.rows[np.cumsum(likelihood.sizes) - 1]]
    for group in 0, 3:
        rest, own = rows[owners != group], owners == group
        step = np.linalg.solve(np.diag(mode.precision) + rest.T @ rest, strengths[own] @ rows[own])
        expected = (jacobian.design @ (mode.position - step))[by_instance == group]
        np.testing.assert_allclose(mode.left_out()[by_instance == group], expected, atol=2e-3)
        assert np.abs(expected - mode.response[by_instance == group]).max() > 0.01


def test_the_evidence_is_near_the_prior_mean_of_the_likelihood():
    rng = np.random.default_rng(0)
    points = rng.normal(size=(30, 1, 2))
    mode, _ = mode_of(
        points, points[:, 0, 0] + rng.normal(size=30) > 0, Constraints(), points[:4, 0]
    )
    draws = rng.normal(size=(20_000, len(mode.position))) / np.sqrt(mode.precision)
    signs = 2 * mode.parts[0].likelihood.training.label - 1
    [design] = mode.design
    expected = logsumexp(log_ndtr(signs * (draws @ design.T)).sum(axis=1), b=1 / len(draws))
    assert mode.log_evidence == pytest.approx(expected, abs=0.2)


def test_draws_have_the_inverse_of_the_curvature_as_their_covariance(make_bags):
    bags, y, _ = make_bags()
    mode, _ = mode_of(bags, y, Constraints(), np.concatenate(bags[:2])[::2])
    draws = mode.draw([mode.parts[0].likelihood], 40_000, np.random.default_rng(0))
    whitened = (draws - mode.position) @ np.linalg.cholesky(mode.curvature.matrix)
    # An entry's standard error is at most √(2 / 40,000).
    np.testing.assert_allclose(whitened.T @ whitened / 40_000, np.eye(9), atol=4 * 0.007)


def test_under_a_vague_prior_the_scale_goes_to_where_the_evidence_is_highest():
    rng = np.random.default_rng(0)
    points = rng.normal(size=(300, 1, 2))
    data = points, points[:, 0, 0] + rng.normal(size=300) > 0, Constraints(), points[:40, 0]
    scales = np.geomspace(0.1, 1000, 60)
    evidence = [mode_of(*data, replace(PRIOR, nu=100 * scale))[0].log_evidence for scale in scales]
    log_prior = stats.invgamma.logpdf(scales, 0.5, scale=0.5) + np.log(scales)
    vague, _ = mode_of(*data, replace(PRIOR, mu=1, nu=1))
    assert vague.delta2 == pytest.approx(scales[np.argmax(evidence + log_prior)], rel=0.25)


@pytest.mark.parametrize("name", ["gaussian", "laplacian", "cauchy", "polynomial", "linear"])
def test_kernels_are_the_same_in_numpy(name):
    centres, points = np.split(np.random.default_rng(0).normal(size=(30, 3)).astype("f4"), [4])
    expected = Kernel(name)(jnp.array(centres / 2), jnp.array(points / 2)).T
    found = Kernel(name).profile(Kernel(name).pairs(centres, points), 4)
    np.testing.assert_allclose(found, expected, atol=1e-5)


def test_ranks_follow_the_order_and_keep_ties_sharp():
    rng = np.random.default_rng(0)
    sparse = np.where(rng.random(2000) < 0.01, rng.integers(1, 1000, 2000), 0)
    features = np.column_stack([rng.lognormal(size=2000) + 1e9, sparse, np.ones(2000)])
    ranks = Ranks.of(features)
    expected = (stats.rankdata(features, axis=0) - 0.5) / 2000 - 0.5
    np.testing.assert_allclose(ranks(features), expected, atol=0.02)
    with jax.enable_x64():
        np.testing.assert_allclose(ranks(jnp.array(features)), ranks(features), atol=1e-6)
    assert np.abs(ranks(np.array([[-1e300, 1e300, 5]]))).max() <= 0.5


def test_a_sample_keeps_a_rare_class_and_whole_bags():
    y = np.arange(1000) % 100 == 0
    training = gather(as_bags(np.arange(20_000.0).reshape(1000, 20, 1)), y, None)
    sample = training.sample(2000, 4, seed=0)
    assert sample.label.sum() == 10 and sample.bags.sizes.tolist() == [20] * 100
    np.testing.assert_array_equal(sample.numbers(), sample.bags.features[:, 0])
    assert sample.class_counts.tolist() == [990, 10]


def test_the_collapsed_likelihood_is_eq_25():
    rng = np.random.default_rng(0)
    points, latent = rng.normal(size=(20, 2)), rng.normal(size=20)
    for width in 1, 3:
        psi = np.exp(-cdist(points, points[:4], "sqeuclidean") / width)
        kernels = psi @ np.linalg.solve(psi.T @ psi + 0.3 * np.eye(4), psi.T)
        with_f, without = (
            stats.multivariate_normal(cov=np.eye(20) + d * kernels + 4) for d in (5, 0)
        )
        with jax.enable_x64():
            found = collapsed_log_likelihood(jnp.array(psi.T), jnp.array(latent), (0.3, 5, 4))
        assert float(found) == pytest.approx(with_f.logpdf(latent) - without.logpdf(latent))


def test_held_out_groups_stay_whole_and_folds_balanced():
    y, groups = np.arange(48) // 3 % 2, np.arange(48) // 3
    folds = assign_folds(groups, y, 4)
    assert (np.ptp(folds.reshape(16, 3), axis=1) == 0).all()
    assert np.bincount(folds, y).tolist() == [6, 6, 6, 6]


def test_pooling_methods():
    bags, probabilities = as_bags([np.ones((2, 1)), [], np.ones((1, 1))]), np.array([0.2, 0.6, 0.1])
    for method, first in ("max", 0.6), ("mean", 0.4), ("sum", 0.8), ("softmax", 0.5):
        np.testing.assert_allclose(Pooling(method).pool(probabilities, bags), [first, 0, 0.1])


def test_calibration_recovers_a_logistic_curve():
    rng = np.random.default_rng(0)
    level = rng.normal(-2, 1, 5000)
    y = rng.logistic(size=5000) < 2 * level + 3
    right, wrong = fit_curves(np.array([level, -level]), np.zeros(2, bool), np.ones(5000), y)
    assert right == pytest.approx([2, 0, 3], rel=0.1)
    assert 0 < wrong[0] < 0.06


def test_bag_size_counts_only_where_it_helps_and_within_the_sizes_seen():
    rng = np.random.default_rng(0)
    sizes, level = rng.integers(2, 40, 600), rng.normal(-1, 1, 600)
    bags = as_bags([np.ones((size, 1)) for size in sizes])
    for weight in 0, 6:
        y = rng.logistic(size=600) < 2 * (level + 1) + weight * np.log(sizes / 16)
        response = np.repeat(ndtri(expit(level)), sizes)
        pooling = calibrate(response, gather(bags, y, None), Constraints(), "auto")
        assert pooling.size_slope == pytest.approx(weight, rel=0.2)
    at_39, at_9999 = pooling.log_odds(np.full(2, 0.1), np.array([39, 9999]))
    assert at_39 == at_9999


def test_calibration_on_a_sample_gives_the_odds_of_the_whole():
    y = np.arange(200) % 2
    sample = replace(
        gather(as_bags(np.ones((200, 1, 1))), y, None), class_counts=np.array([900, 100])
    )
    pooling = calibrate(np.zeros(200), sample, Constraints(), "max")
    assert expit(pooling.log_odds(np.array([0.5]), np.array([1]))) == pytest.approx(0.1, abs=0.01)
