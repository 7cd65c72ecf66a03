"""The pooled model's chains against posteriors found without them, for each outcome."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats
from scipy.special import expit, log_expit, log_softmax, logsumexp, softmax

from bkm_jax import BayesianKernelMachine, BayesianKernelRegressor, sampler
from bkm_jax.fit.pooled import PooledFit
from bkm_jax.outcomes.classes import Classes
from bkm_jax.outcomes.numbers import DEGREES_OF_FREEDOM, Numbers
from bkm_jax.pooled.density import log_density
from bkm_jax.pooled.parameters import unpack
from bkm_jax.posterior.mixing import r_hat_and_ess

BAGS = np.split(np.random.default_rng(0).normal(size=(14, 2)), [1, 3, 6, 10, 12])
KNOWN = [None, None, [1, np.nan, 0], None, None, None]
CASES = {
    "two classes": (BayesianKernelMachine(), {"y": [0, 0, 1, 1, 0, 1]}),
    "weights and known labels": (
        BayesianKernelMachine(),
        {"y": [0, 0, 1, 1, 0, 1], "sample_weight": [3, 1, 1, 2, 1, 1], "instance_labels": KNOWN},
    ),
    "classes": (BayesianKernelMachine(), {"y": [0, 1, 2, 0, 1, 2]}),
    "labels": (
        BayesianKernelMachine(),
        {"y": np.array([[0, 0, 1, 1, 0, 1], [1, 1, 1, 0, 1, 1]]).T},
    ),
    "a maximum": (BayesianKernelRegressor("max"), {"y": [0.3, 1.0, 2.0, 1.4, 0.1, 1.1]}),
    "a sum": (BayesianKernelRegressor("sum", noise=0.8), {"y": [0.3, 1.0, 2.0, 3.4, 0.1, 1.1]}),
}
# The basis at every instance, for each problem. That of a sum holds only the bags' means.
FUNCTIONS = {}


@pytest.fixture(scope="module", params=CASES)
def case(request):
    """A long fit, with the problem that its chains were given."""
    (model, labels), given, problems = CASES[request.param], [], PooledFit.problems
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(PooledFit, "problems", lambda *a: given.extend(problems(*a)) or list(given))
        model.set_params(num_chains=16, num_samples=500, progress_bar=False).fit(BAGS, **labels)
    fitted = getattr(model, "estimators_", [model])[0]
    FUNCTIONS[id(given[0].functions)] = fitted._posterior.project(
        model._encode_bags(BAGS, None)
    ).functions
    return model, given[0]


def plain_scores(positions, problem):
    """Return (draws, bags, outputs) scores and log noise, and the known labels' log odds."""
    count, outputs, size = positions.shape
    hyper, c = unpack(positions.reshape(-1, size), problem.prior)
    values = FUNCTIONS[id(problem.functions)] @ c.of_functions.T
    bags = np.split(values, np.cumsum([len(bag) for bag in BAGS])[:-1])
    if not getattr(problem.outcome, "is_sum", False):
        pooled = np.array([logsumexp(c.sharpness * b, 0, 1 / len(b)) / c.sharpness for b in bags])
    else:
        pooled = np.array([bag.mean(axis=0) for bag in bags])
    ones, log_sizes = problem.linear[:6].T[..., None]
    inner = pooled - pooled.mean(axis=0) + problem.bag_features[:6] @ c.of_bags.T
    scores = np.exp(c.size_power * log_sizes) * inner
    scores += ones * c.of_linear[:, 0] + log_sizes * c.of_linear[:, 1]
    known = np.zeros((0, count * outputs))
    if problem.label_weights is not None:
        known = (
            problem.labelled_functions @ c.of_functions.T * hyper.label_slope + c.of_linear[:, 2]
        )
    parts = scores, c.log_noise + c.noise_power * log_sizes, known
    return [part.reshape(len(part), count, outputs).swapaxes(0, 1) for part in parts]


def plain_log_likelihood(positions, problem, targets=None):
    scores, log_noise, known = plain_scores(positions, problem)
    targets = problem.targets[:6] if targets is None else targets
    if isinstance(problem.outcome, Numbers):
        terms = stats.t.logpdf(targets, DEGREES_OF_FREEDOM, scores, np.exp(log_noise))
    elif isinstance(problem.outcome, Classes):
        terms = targets * log_softmax(scores, axis=2)
    else:
        terms = log_expit((2 * targets - 1) * scores)
    total = np.sum(problem.weights[:6] * terms, axis=(1, 2))
    if (weights := problem.label_weights) is not None:
        total += np.sum(np.abs(weights) * log_expit(np.sign(weights) * known), axis=(1, 2))
    return total


def test_the_density_and_its_gradient_are_the_plain_ones(case):
    problem, rng = case[1], np.random.default_rng(0)
    positions, ways = rng.normal(size=(2, 5, *problem.mode.shape)).astype(np.float32)

    def plain(points):
        return plain_log_likelihood(points, problem) - np.sum(points**2, axis=(1, 2)) / 2

    function = jax.value_and_grad(lambda position: log_density(position, problem)[0])
    values, gradients = jax.jit(jax.vmap(function))(positions)
    np.testing.assert_allclose(values, plain(positions.astype(float)), rtol=2e-4)
    step = 1e-5 * ways.astype(float)
    slopes = (plain(positions + step) - plain(positions - step)) / 2e-5
    np.testing.assert_allclose(np.sum(gradients * ways, axis=(1, 2)), slopes, rtol=0.01, atol=0.05)


def test_the_chains_match_importance_sampling_from_the_prior(case):
    (model, problem), rng = case, np.random.default_rng(1)
    logs, found = [], []
    while len(logs) < 12 or np.sum(softmax(np.concatenate(logs)) ** 2) > 0.01:
        assert len(logs) < 200
        positions = rng.standard_normal((25_000, *problem.mode.shape), np.float32)
        logs.append(plain_log_likelihood(positions, problem))
        scores, _, _ = plain_scores(positions, problem)
        if isinstance(problem.outcome, Numbers):
            predictions = problem.outcome.predict(scores, np.array([*map(len, BAGS)]))
        else:
            predictions = (
                softmax(scores, 2) if isinstance(problem.outcome, Classes) else expit(scores)
            )
        hyper = unpack(positions[:, 0], problem.prior)[0]
        traces = np.log([hyper.scale, hyper.sharpness, hyper.bag_amplitude]).T
        found.append(np.hstack([traces, predictions[..., 0], predictions[..., 0] ** 2]))
    weights, found = softmax(np.concatenate(logs)), np.vstack(found)
    expected = weights @ found
    their_error = np.sqrt(weights**2 @ (found - expected) ** 2)

    first = getattr(model, "estimators_", [model])[0]
    if isinstance(model, BayesianKernelRegressor):
        bags = model._encode_bags(BAGS, None)
        # A training bag has no part of the bags' kernel that the model has not seen.
        seen = model._posterior.draws._replace(missed=0 * model._posterior.draws.missed)
        draws = replace(model._posterior, draws=seen).number_draws(bags).reshape(16, 500, 6)
    else:
        draws = first.predict_draws(BAGS)
    traces = np.log(
        np.dstack([first.posterior_[k] for k in ("scale", "sharpness", "bag_amplitude")])
    )
    sampled = np.dstack([traces, draws, draws**2])
    our_error = sampled.std(axis=(0, 1)) / np.sqrt(r_hat_and_ess(sampled)[1])
    errors = np.abs(sampled.mean(axis=(0, 1), dtype=float) - expected)
    np.testing.assert_array_less(errors, 4 * np.hypot(our_error, their_error) + 0.003)


@pytest.mark.medium
def test_simulation_based_calibration(case):
    """A parameter drawn from the prior ranks uniformly among draws given labels made from it."""
    problem, rng, count, kept = case[1], np.random.default_rng(2), 320, 7
    # The simulated labels are those of an unweighted model, with no known instances.
    problem = replace(
        problem, weights=np.sign(problem.weights), labelled_functions=None, label_weights=None
    )
    truths = rng.standard_normal((count, *problem.mode.shape), np.float32)
    scores, log_noise, _ = plain_scores(truths, problem)
    if isinstance(problem.outcome, Numbers):
        targets = scores + np.exp(log_noise) * rng.standard_t(DEGREES_OF_FREEDOM, scores.shape)
    else:
        targets = problem.outcome.simulate(scores, log_noise, problem.sizes[:6], rng)
    padded = np.pad(np.float32(targets), ((0, 0), (0, len(problem.sizes) - 6), (0, 0)))
    identity = np.broadcast_to(
        np.eye(problem.mode.shape[1], dtype="f4"), problem.inverse_mass_root.shape
    )
    plain = replace(problem, mode=0 * problem.mode, inverse_mass_root=identity, num_leaps=30)

    def chain(key, targets):
        own = replace(plain, targets=targets)

        def move(state, entry):
            # Step sizes of all scales let one program serve posteriors of any width.
            state = sampler.step(entry[0], state, replace(own, step_size=entry[1]))[0]
            return state, state.position

        keys, sizes = (
            jax.random.split(key, 12 * (kept + 2)),
            jnp.tile(jnp.array([0.2, 0.06, 0.015]), 4 * (kept + 2)),
        )
        return jax.lax.scan(move, sampler.init(key, own), (keys, sizes))[1][35::12]

    draws = np.asarray(jax.jit(jax.vmap(chain))(jax.random.split(jax.random.key(0), count), padded))

    def statistics(positions):
        of_labels = plain_log_likelihood(positions, problem, targets)
        first_bag = plain_scores(positions, problem)[0][:, 0, 0]
        return np.column_stack([positions[:, 0, [0, 1, 3, 7]], first_bag, of_labels])

    ranks = np.sum([statistics(draws[:, at]) < statistics(truths) for at in range(kept)], axis=0)
    for column in ranks.T:
        assert stats.chisquare(np.bincount(column, minlength=kept + 1)).pvalue > 3e-4
