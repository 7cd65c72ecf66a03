import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from scipy.special import softmax

from bkm_jax.vision.crf import tree_sampler
from bkm_jax.vision.crf.tree_sampler import marginals, partition_into_forests


def enumerated(log_odds, edges, coupling):
    labels = np.array(list(itertools.product([0, 1], repeat=len(log_odds))))
    agree = labels[:, edges[:, 0]] == labels[:, edges[:, 1]]
    return softmax(labels @ log_odds + agree @ coupling) @ labels


def random_edges(rng, size, density):
    return np.argwhere(np.triu(rng.random((size, size)) < density, k=1))


@pytest.mark.parametrize("density", [0.25, 0.5, 1.0])
def test_marginals_match_enumeration(density):
    rng = np.random.default_rng(0)
    edges = random_edges(rng, 11, density)
    log_odds, coupling = rng.normal(size=11), rng.uniform(0, 0.4 / density, len(edges))
    exact = enumerated(log_odds, edges, coupling)
    assert np.abs(exact - enumerated(log_odds, edges, 0 * coupling)).max() > 0.1
    np.testing.assert_allclose(marginals(log_odds, edges, coupling, 3000, 0), exact, atol=0.015)


def test_a_tree_is_exact_after_one_sweep():
    rng = np.random.default_rng(1)
    edges = np.array([(rng.integers(node), node) for node in range(1, 12)])
    edges = rng.permutation(12)[edges]
    log_odds, coupling = 2 * rng.normal(size=12), rng.uniform(-1, 4, 11)
    exact = enumerated(log_odds, edges, coupling)
    np.testing.assert_allclose(marginals(log_odds, edges, coupling, 1, 0), exact, atol=1e-5)


def test_extreme_potentials_stay_finite():
    estimate = marginals(
        np.array([500.0, 0, -1]), np.array([[0, 1], [1, 2]]), np.full(2, 1e3), 4, 0
    )
    np.testing.assert_allclose(estimate, 1, atol=1e-6)


@given(st.integers(1, 30), st.floats(0, 1), st.integers(0, 1000))
def test_no_forest_has_a_cycle(size, density, seed):
    edges = random_edges(np.random.default_rng(seed), size, density)
    forest = partition_into_forests(size, edges)
    kept = edges[forest[edges[:, 0]] == forest[edges[:, 1]]]
    num_trees, _ = connected_components(coo_array((np.ones(len(kept)), kept.T), (size, size)))
    assert len(kept) == size - num_trees


def test_the_seed_decides_the_result_and_new_graphs_do_not_recompile():
    def run(size, seed):
        edges = random_edges(np.random.default_rng(size), size, 0.3)
        return marginals(np.linspace(-1, 1, size), edges, np.full(len(edges), 0.3), size, seed)

    first = run(20, 0)
    compiled = tree_sampler._sample._cache_size()
    np.testing.assert_array_equal(run(20, 0), first)
    assert not np.array_equal(run(20, 1), first)
    run(31, 0)
    assert tree_sampler._sample._cache_size() == compiled
