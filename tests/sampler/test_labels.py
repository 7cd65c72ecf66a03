"""The label kernel against exact marginals, found by plain convolution."""

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import log_ndtr, logsumexp, ndtr

from bkm_jax import Constraints, GroupStatistics, NoisyThreshold
from bkm_jax.model.supervision import UNKNOWN, combine
from bkm_jax.sampler.labels import draw_labels, sum_out
from bkm_jax.sampler.layout import LayoutSizes, make_layout

ROWS = LayoutSizes(rows=512)


def unknown(size, supervision):
    return combine(np.full(size, UNKNOWN, np.int8), supervision.log_weights(size))


def count_distribution(chances):
    distribution = np.ones(1)
    for chance in chances:
        distribution = np.convolve(distribution, [1 - chance, chance])
    return distribution


def marginals(response, bag):
    free, weights = ndtr(response[bag.known == UNKNOWN].astype(float)), np.exp(bag.log_weights)
    on = [p * count_distribution(np.delete(free, i)) @ weights[1:] for i, p in enumerate(free)]
    result = bag.known.astype(float)
    result[bag.known == UNKNOWN] = np.array(on) / (count_distribution(free) @ weights)
    return result


@jax.jit
def chain(keys, response, layout):
    labels = jax.lax.map(lambda key: draw_labels(key, response, layout), keys)
    return labels, sum_out(response, layout).positive[None, :]


def run(response, layout, length):
    keys = jax.random.split(jax.random.key(0, impl="philox4x32"), length)
    return map(np.asarray, chain(keys, np.float32(response), layout))


CASES = {
    "small bags": [
        unknown(3, Constraints(1, 2)),
        unknown(1, Constraints(1)),
        unknown(7, GroupStatistics(0.3, 20)),
        unknown(4, GroupStatistics(0)),
        unknown(5, Constraints(0)),
        unknown(9, NoisyThreshold(0.3)),
        combine(np.full(8, UNKNOWN, np.int8), NoisyThreshold(0.3).log_weights(8, False)),
        combine(np.int8([1, 0, -1, -1, -1]), Constraints(2, 2).log_weights(5)),
    ],
    "at least one": [
        *(unknown(size, Constraints()) for size in (1, 2, 3, 5, 9, 300)),
        unknown(4, Constraints(0)),
        combine(np.int8([0, -1, -1, -1]), Constraints().log_weights(4)),
        combine(np.int8([1, -1, -1, -1]), Constraints().log_weights(4)),
    ],
    "large least counts": [unknown(60, Constraints(16)), unknown(200, Constraints(15))],
    "a noisy threshold on large bags": [
        combine(np.full(200, UNKNOWN, np.int8), NoisyThreshold(0.2).log_weights(200, label))
        for label in (True, False)
    ],
    "large bags": [unknown(300, Constraints(90, 210)), unknown(140, GroupStatistics(0.6))],
}


@pytest.mark.parametrize("case", CASES)
def test_marginals(case):
    evidence = CASES[case]
    ends = np.cumsum([len(bag.known) for bag in evidence])
    response = np.random.default_rng(0).normal(-0.8, 1, 512)
    labels, probabilities = run(response, make_layout(evidence, minimum=ROWS), 4000)
    for bag, end in zip(evidence, ends, strict=True):
        rows = slice(end - len(bag.known), end)
        counts = labels[:, rows][:, bag.known == UNKNOWN].sum(axis=1)
        assert np.isfinite(bag.log_weights[counts]).all()
        expected = marginals(response[rows], bag)
        np.testing.assert_allclose(labels[:, rows].mean(axis=0), expected, atol=0.035)
        np.testing.assert_allclose(probabilities[0, rows], expected, atol=1e-4)
        free = ndtr(response[rows][bag.known == UNKNOWN])
        chances = count_distribution(free) * np.exp(bag.log_weights)
        found = np.bincount(counts, minlength=len(chances)) / len(counts)
        np.testing.assert_allclose(found.cumsum(), chances.cumsum() / chances.sum(), atol=0.03)
        assert labels[:, rows].mean() == pytest.approx(expected.mean(), abs=0.007)
    assert not labels[:, ends[-1] :].any()


def log_likelihood(response, bag):
    """Sum out the labels one by one, in logs."""
    on, off, logs = log_ndtr(response), log_ndtr(-response), np.zeros(1)
    for row in np.flatnonzero(bag.known == UNKNOWN):
        logs = np.logaddexp(np.append(logs + off[row], -np.inf), np.append(-np.inf, logs + on[row]))
    return logsumexp(logs + bag.log_weights) + on[bag.known == 1].sum() + off[bag.known == 0].sum()


def summed_out(response, layout, gpu_forms=False):
    with jax.enable_x64():
        found = jax.device_get(jax.jit(sum_out, static_argnums=2)(response, layout, gpu_forms))
    return found.count_log_likelihood.sum() + found.known_log_likelihood.sum(
        dtype=float
    ), found.gradient


@pytest.mark.parametrize(("mean", "spread"), [(-0.8, 1), (-6, 1), (4, 1), (0, 12)])
@pytest.mark.parametrize("gpu_forms", [False, True])
@pytest.mark.parametrize("case", CASES)
def test_the_summed_likelihood_and_its_gradient_far_into_the_tails(case, mean, spread, gpu_forms):
    evidence, rng = CASES[case], np.random.default_rng(0)
    response, way = np.float32(rng.normal(mean, spread, 512)), 1e-5 * rng.normal(size=512)
    ends = np.cumsum([len(bag.known) for bag in evidence])

    def exact(values):
        return sum(map(log_likelihood, np.split(values.astype(float), ends), evidence))

    least = ROWS if case == "at least one" else ROWS._replace(depth=9, cells=1024)
    found, gradient = summed_out(response, make_layout(evidence, least), gpu_forms)
    assert found == pytest.approx(exact(response), rel=1e-5, abs=1e-3)
    slope = (exact(response + way) - exact(response - way)) / 2
    assert gradient @ way == pytest.approx(slope, rel=1e-3, abs=1e-7)


def test_the_summed_likelihood_of_a_bag_of_6000():
    rng, least = np.random.default_rng(0), LayoutSizes(rows=6144)
    for supervision in Constraints(), Constraints(900), GroupStatistics(0.4), NoisyThreshold(0.1):
        bag, response = unknown(6000, supervision), np.float32(rng.normal(-4, 1, 6144))
        found, _ = summed_out(response, make_layout([bag], least))
        exact = log_likelihood(response[:6000].astype(float), bag)
        assert found == pytest.approx(exact, abs=0.01)


@pytest.mark.parametrize("best", [[8], [1, 8]])
def test_constraints_hold_against_overwhelming_odds(best):
    response = np.full(512, -200.0)
    response[best] = -150
    labels, _ = run(
        response, make_layout([unknown(10, Constraints(len(best)))], minimum=ROWS), 4000
    )
    assert (labels == (response == -150)).all()


def test_a_bag_with_no_label_is_left_to_f():
    evidence = [unknown(4, Constraints(3)), unknown(4, Constraints(0)), unknown(4, Constraints(0))]
    layout = make_layout(evidence, minimum=ROWS)
    labels, probabilities = run(np.full(512, -1.0), layout, 4000)
    assert labels[:, :4].sum(axis=1).min() == 3
    np.testing.assert_allclose(probabilities[:, 4:12], ndtr(-1), rtol=1e-4)


@given(st.lists(st.integers(3, 1100), min_size=1, max_size=40), st.integers(1, 2))
def test_every_instance_has_one_place_and_padding_stays_small(sizes, least):
    layout = make_layout([unknown(size, Constraints(least)) for size in sizes])
    assert layout.has_trees == (least > 1)
    rows, total = layout.cell_row.ravel(), sum(sizes)
    assert sorted(rows[rows < total]) == rows[layout.row_cell[:total]].tolist() == [*range(total)]
    assert rows.size <= max(3 * total, 4096)
