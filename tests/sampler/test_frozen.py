"""The last stage of a Gibbs fit whose chains disagree: the same model, given some centres."""

from dataclasses import replace

import jax
import numpy as np
import pytest
from scipy.spatial.distance import cdist

import bkm_jax
from bkm_jax import BayesianKernelMachine
from bkm_jax.chains.frozen_centres import FrozenCentres
from bkm_jax.chains.run import Run, numerics
from bkm_jax.fit.paper import PaperFit
from bkm_jax.model.supervision import UNKNOWN, LabelFactor
from bkm_jax.sampler import frozen
from bkm_jax.sampler.layout import LayoutSizes, make_layout
from experiments.benchmarks.frozen import covered, forced_freezing


@pytest.fixture(scope="module")
def fit(quick, make_bags):
    """Return a function that fits with frozen centres, and gives what the fit made on the way."""

    def run(checkpoint=None, y=None, **changes):
        made, (bags, labels, _) = {}, make_bags()
        sample_frozen = PaperFit._sample_frozen

        def spy(self, modes, centres, checkpoint):
            made.update(centres=centres, layout=self._parts[0][1], settings=modes.settings)
            return sample_frozen(self, modes, centres, checkpoint)

        with forced_freezing(), pytest.MonkeyPatch.context() as patch:
            patch.setattr(PaperFit, "_sample_frozen", spy)
            model = quick(**{"num_samples": None} | changes)
            return model.fit(bags, labels if y is None else y, checkpoint=checkpoint), made

    return run


@pytest.fixture(scope="module")
def fitted(fit):
    return fit()


@pytest.mark.short_chains
def test_the_summary_says_so_and_the_moving_sweeps_name_the_prototypes(fit, fitted, make_bags):
    model, (bags, _, _) = fitted[0], make_bags()
    moving, made = fit(num_samples=125)
    assert not made and not fit(freeze_centres=False)[1]
    assert not BayesianKernelMachine.paper().freeze_centres
    summary, worst = model.summary(), moving.summary()["r_hat"].max()
    assert (
        f"frozen. The moving chains had an R-hat of up to {worst:.2f}" in summary.attrs["centres"]
    )
    assert summary["r_hat"].max() < 1.1 and summary["ess_bulk"]["bag_probability"] > 400
    np.testing.assert_array_equal(model.inclusion_proba_, moving.inclusion_proba_)
    ours, theirs = (one.explain(bags) for one in (model, moving))
    assert ours.iloc[:, -2:].equals(theirs.iloc[:, -2:])
    assert np.abs(ours["probability"] - theirs["probability"]).mean() < 0.02


def test_such_a_model_is_saved_and_exported(fitted, make_bags, tmp_path):
    (model := fitted[0]).save(tmp_path / "model")
    loaded, bags = bkm_jax.load(tmp_path / "model"), make_bags(seed=1)[0]
    assert loaded.explain(bags).equals(model.explain(bags))
    assert (
        loaded.summary().attrs == model.summary().attrs and "y" in loaded.to_arviz().log_likelihood
    )


def test_a_checkpoint_goes_on_within_the_frozen_stage(fit, fitted, tmp_path, monkeypatch):
    advance = Run.advance

    def dying(self, schedule):
        for count in advance(self, schedule):
            yield count
            if type(self).__name__ == "HamiltonianRun" and self.num_done > 94:
                raise OSError("killed")

    with monkeypatch.context() as patch, pytest.raises(OSError, match="killed"):
        patch.setattr(Run, "advance", dying)
        fit(tmp_path)
    assert (tmp_path / "chains-frozen-0.bkm").exists()
    np.testing.assert_equal(fit(tmp_path)[0].posterior_, fitted[0].posterior_)


@pytest.mark.medium
def test_classes_may_freeze_or_not(fit, make_bags, monkeypatch):
    turns, says = iter([True, False, True]), PaperFit.sample_posterior

    def sample(self, *arguments):
        self._may_freeze = next(turns)
        return says(self, *arguments)

    monkeypatch.setattr(PaperFit, "sample_posterior", sample)
    model, bags = fit(y=np.arange(40) % 3, num_chains=None)[0], make_bags()[0][:5]
    assert [len(one.posterior_["intercept"]) for one in model.estimators_] == [8, 4, 8]
    np.testing.assert_allclose(model.predict_draws(bags).mean((0, 1)), model.predict_proba(bags))


def prior_covariance(centres: FrozenCentres, settings, features):
    """The states' (G + εI)⁻¹, with an equal say for each centre and the same variance of f."""
    columns = np.exp(-cdist(settings.scaling(features), centres.states.centres, "sqeuclidean"))
    total = np.zeros((columns.shape[1],) * 2)
    for beta in centres.states.coefficients.toarray():
        own = np.flatnonzero(beta)
        gram = columns[:, own].T @ columns[:, own]
        total[np.ix_(own, own)] += np.linalg.inv(gram + settings.prior.epsilon * np.eye(len(own)))
    per_state = np.diag(np.count_nonzero(centres.states.coefficients.toarray(), axis=0) ** -0.5)
    mean, shape = total / len(centres.states), per_state @ total @ per_state
    variances = [np.trace(columns @ covariance @ columns.T) for covariance in (mean, shape)]
    return columns, shape * variances[0] / variances[1]


@pytest.mark.parametrize("fit_intercept", [True, False])
@pytest.mark.medium
def test_the_move_keeps_the_joint_distribution(fit, make_bags, fit_intercept):
    """Geweke's test: labels drawn from the model, and then a move, leave the prior as it was."""
    prior = bkm_jax.Prior(mu=8, nu=200, epsilon=0.5, intercept_scale=0.8)
    made, features = fit(prior=prior, fit_intercept=fit_intercept)[1], np.vstack(make_bags()[0])
    centres, settings, rng, count = made["centres"], made["settings"], np.random.default_rng(0), 600
    problem = centres.problem(settings, features, made["layout"], None)
    columns, covariance = prior_covariance(centres, settings, features)
    own, transform = centres.coordinates, centres.to_coefficients
    np.testing.assert_allclose(transform @ transform.T, covariance, atol=1e-5)

    def from_prior(count):
        log_delta2 = np.log(prior.nu / rng.chisquare(prior.mu, count))
        weights = rng.normal(size=(count, transform.shape[1])) * np.exp(log_delta2 / 2)[:, None]
        level = (rng.normal(size=count) + weights @ own.intercept_slopes) / own.intercept_spread
        scaled = weights * np.sqrt(own.curvatures[None] + np.exp(-log_delta2)[:, None])
        last = (log_delta2 - own.log_delta2[0]) / own.log_delta2[1]
        return np.float32(np.column_stack([scaled, level, last]))

    def paper_s(positions):
        blank = np.zeros((1, len(positions)))
        record = dict.fromkeys(["log_likelihood", "acceptance", "num_leaps"], blank)
        record = centres.as_gibbs_record(record | {"position": np.asarray(positions)[None]})
        intercept = record["intercept"][0]
        return (
            record["coefficients"][0] @ columns.T + intercept[:, None],
            intercept,
            record["log_delta2"][0],
        )

    def statistics(positions):
        f, intercept, log_delta2 = paper_s(positions)
        size = np.log(np.mean(f**2, axis=1))
        products = size * (log_delta2 - 3.3), log_delta2**2, intercept**2
        return np.column_stack([f.mean(axis=1), f[:, 0], size, log_delta2, intercept, *products])

    def observe(f):
        labels = (f + rng.normal(size=f.shape) > 0).reshape(-1, 2).any(axis=1)
        weights = np.array([[0, -np.inf, -np.inf], [-np.inf, 0, 0]])
        return make_layout(
            [LabelFactor(np.full(2, UNKNOWN, np.int8), weights[1 * y]) for y in labels], axes
        )

    @jax.jit
    @jax.vmap
    def move(key, position, layout):
        state = frozen.FrozenState(position, 0.0 * position[0].astype(float))
        return frozen.step(key, state, replace(problem, layout=layout, step_size=0.1, num_leaps=12))

    positions, axes = from_prior(count), LayoutSizes(cells=1024)
    with numerics():
        for keys in jax.random.split(jax.random.key(0), (6, count)):
            layouts = jax.tree.map(lambda *a: np.stack(a), *map(observe, paper_s(positions)[0]))
            (positions, _), info = move(keys, positions, layouts)
    found, expected = statistics(positions), statistics(from_prior(4 * count))
    errors = np.sqrt((found.var(axis=0) + expected.var(axis=0) / 4) / count + 1e-30)
    assert info.acceptance.mean() > 0.5
    assert np.abs((found.mean(axis=0) - expected.mean(axis=0)) / errors).max() < 4


@pytest.mark.slow
@pytest.mark.short_chains
@pytest.mark.timeout(900)
def test_intervals_cover_on_simulated_data():
    found = [covered("6 centres", seed)["frozen_coverage"] for seed in range(100, 140)]
    assert 0.85 <= np.mean(found) <= 0.95
