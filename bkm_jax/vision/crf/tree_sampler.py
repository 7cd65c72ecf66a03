"""Marginals of a binary pairwise field by tree sampling (Hamze and de Freitas, 2004).

The nodes are split into sets that each induce a forest. Given all other labels, a forest's
marginals are exact after one pass to its roots and one back, and the same pass draws its labels
jointly. Averaging those marginals, not the drawn labels, is the Rao-Blackwellised estimate.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy.cluster.hierarchy import DisjointSet

# Chains, run as one vectorised batch. More lower the Monte Carlo error, and cost more time.
_NUM_CHAINS = 16
# Nodes. Smaller graphs are padded to this size, so that they share one compiled sampler.
_MIN_CAPACITY = 64
# Directed edges to allow for each node: a planar graph has under 3 a node, each listed both ways.
_EDGES_PER_NODE = 6
# In log-odds. Beyond this neighbours always agree, and float32 would soon underflow.
_MAX_COUPLING = 30


class _Schedule(NamedTuple):
    """A field with its nodes renumbered by forest, parents first, and padded."""

    log_odds: np.ndarray  # (nodes,)
    parent: np.ndarray  # (nodes,) a root is its own parent
    parent_coupling: np.ndarray  # (nodes,) 0 for a root
    cut_edges: np.ndarray  # (edges, 2) the edges between forests, in both directions
    cut_coupling: np.ndarray  # (edges,) 0 for padding
    bounds: np.ndarray  # (nodes + 1,) forest f is nodes bounds[f] to bounds[f + 1]
    num_forests: int


def marginals(
    log_odds: np.ndarray, edges: np.ndarray, coupling: np.ndarray, num_sweeps: int, seed: int
) -> np.ndarray:
    """Estimate P(y_k = 1) where p(y) ∝ exp(Σ_k log_odds_k y_k + Σ_kl coupling_kl [y_k = y_l]).

    `edges` has shape (edges, 2) and lists each pair once.
    """
    order, schedule = _schedule(log_odds, edges, coupling)
    estimate = np.empty(len(order), np.float32)
    estimate[order] = np.asarray(_sample(np.uint32(seed), schedule, num_sweeps))[: len(order)]
    return estimate.clip(0, 1)


def partition_into_forests(num_nodes: int, edges: np.ndarray) -> np.ndarray:
    """Return a forest number for each node, such that the edges within a forest form no cycle."""
    neighbours = _neighbours(num_nodes, edges)
    forest = [-1] * num_nodes
    trees = DisjointSet(range(num_nodes))
    for node in range(num_nodes):
        for candidate in range(num_nodes):
            touched = [trees[other] for other in neighbours[node] if forest[other] == candidate]
            if len(set(touched)) == len(touched):  # Touching one tree twice would close a cycle.
                break
        forest[node] = candidate
        for tree in touched:
            trees.merge(node, tree)
    return np.array(forest)


def message(log_odds: Array, coupling: Array) -> Array:
    """Return the message from a node with log-odds h to a neighbour, over an edge of coupling J.

    It is the log-odds log((e^(h + J) + 1) / (e^h + e^J)), arranged so that nothing overflows.
    """
    odds = jnp.exp(-jnp.abs(log_odds))  # of the less likely label
    mismatch = jnp.exp(-coupling)
    return jnp.where(log_odds < 0, -1, 1) * jnp.log((1 + odds * mismatch) / (odds + mismatch))


def _neighbours(num_nodes: int, edges: np.ndarray) -> list[dict[int, int]]:
    """Map each node's neighbours to the index of the edge that leads there."""
    neighbours: list[dict[int, int]] = [{} for _ in range(num_nodes)]
    for index, (first, second) in enumerate(edges.tolist()):
        neighbours[first][second] = neighbours[second][first] = index
    return neighbours


def _schedule(
    log_odds: np.ndarray, edges: np.ndarray, coupling: np.ndarray
) -> tuple[np.ndarray, _Schedule]:
    """Return the original number of each node in the schedule, and the schedule."""
    size = len(log_odds)
    coupling = coupling.clip(-_MAX_COUPLING, _MAX_COUPLING)
    forest = partition_into_forests(size, edges)
    cut = forest[edges[:, 0]] != forest[edges[:, 1]]
    neighbours = _neighbours(size, edges[~cut])
    tree_coupling = coupling[~cut]

    visited: dict[int, tuple[int, float]] = {}  # node: (its parent, their coupling), in order
    for root in np.argsort(forest, kind="stable").tolist():
        stack = [(root, root, 0.0)]
        while stack:
            node, parent, strength = stack.pop()
            if node not in visited:
                visited[node] = parent, strength
                stack += [(other, node, tree_coupling[e]) for other, e in neighbours[node].items()]
    order = np.array(list(visited))
    position = np.argsort(order).astype(np.int32)
    parents, parent_coupling = zip(*visited.values(), strict=True)
    cut_edges = position[np.concatenate([edges[cut], edges[cut, ::-1]])]

    # Sizes are rounded up, so that images with similar numbers of segments share compiled code.
    capacity = max(_MIN_CAPACITY, 1 << (size - 1).bit_length())
    edge_block = _EDGES_PER_NODE * capacity
    edge_capacity = edge_block * max(1, math.ceil(len(cut_edges) / edge_block))
    return order, _Schedule(
        log_odds=_pad(log_odds[order].astype(np.float32), capacity),
        parent=_pad(position[list(parents)], capacity),
        parent_coupling=_pad(np.array(parent_coupling, np.float32), capacity),
        cut_edges=_pad(cut_edges, edge_capacity),
        cut_coupling=_pad(np.tile(coupling[cut], 2).astype(np.float32), edge_capacity),
        bounds=_pad(np.append(0, np.bincount(forest).cumsum()).astype(np.int32), capacity + 1),
        num_forests=int(forest.max()) + 1,
    )


def _pad(array: np.ndarray, length: int) -> np.ndarray:
    return np.pad(array, [(0, length - len(array))] + [(0, 0)] * (array.ndim - 1))


@jax.jit
def _sample(seed: Array, schedule: _Schedule, num_sweeps: Array) -> Array:
    """Return each node's marginal, averaged over the chains and the sweeps after warm-up.

    `spins` holds the labels as ±1, of shape (nodes, chains).
    """
    key = jax.random.key(seed)
    shape = (len(schedule.parent), _NUM_CHAINS)
    num_warmup = num_sweeps // 4

    def sweep(index: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        spins, total = state
        noise = jax.random.logistic(jax.random.fold_in(key, index), shape, jnp.float32)
        spins, probability = jax.lax.fori_loop(
            0,
            schedule.num_forests,
            lambda forest, state: _step_forest(schedule, forest, noise, *state),
            (spins, jnp.zeros_like(spins)),
        )
        return spins, total + jnp.where(index >= num_warmup, probability.mean(axis=1), 0)

    # Spins of 0 pull neither way, so the first forest is drawn from its own evidence alone.
    start = jnp.zeros(shape, jnp.float32), jnp.zeros(shape[0], jnp.float32)
    _, total = jax.lax.fori_loop(0, num_sweeps, sweep, start)
    return total / (num_sweeps - num_warmup)


def _step_forest(
    schedule: _Schedule, forest: Array, noise: Array, spins: Array, probability: Array
) -> tuple[Array, Array]:
    """Redraw one forest given the others, and record its conditional marginals."""
    start, stop = schedule.bounds[forest], schedule.bounds[forest + 1]
    source, target = schedule.cut_edges.T
    pull = schedule.cut_coupling[:, None] * spins[source]
    log_odds = schedule.log_odds[:, None] + jax.ops.segment_sum(pull, target, len(spins))

    def collect(step: Array, log_odds: Array) -> Array:
        node = stop - 1 - step
        to_parent = message(log_odds[node], schedule.parent_coupling[node])
        return log_odds.at[schedule.parent[node]].add(to_parent)

    # After this pass a node's log-odds take in its whole subtree, and lack only its parent's term.
    log_odds = jax.lax.fori_loop(0, stop - start, collect, log_odds)

    def distribute(node: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        spins, probability = state
        parent, coupling = schedule.parent[node], schedule.parent_coupling[node]
        subtree = log_odds[node]
        drawn = jnp.where(subtree + coupling * spins[parent] > noise[node], 1, -1).astype(
            spins.dtype
        )
        given_off = jax.nn.sigmoid(subtree - coupling)
        given_on = jax.nn.sigmoid(subtree + coupling)
        marginal = given_off + probability[parent] * (given_on - given_off)
        return spins.at[node].set(drawn), probability.at[node].set(marginal)

    return jax.lax.fori_loop(start, stop, distribute, (spins, probability))
