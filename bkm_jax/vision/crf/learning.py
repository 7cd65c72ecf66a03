"""Learning the CRF's weights from segments whose labels are known.

The loss is that of the marginals, which is what a localisation map shows. A sampler has no useful
gradient, so here they come from a fixed number of rounds of loopy belief propagation (Domke, 2013).
"""

from collections.abc import Sequence
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from bkm_jax.vision.crf.model import CRF, Field, Weights, log_potentials
from bkm_jax.vision.crf.tree_sampler import message

# Steps of Adam. More come nearer the optimum, and the time grows in proportion.
_NUM_STEPS = 150
# Adam's first step size, in log weights (log-odds for the bias). It trades speed against overshoot.
_LEARNING_RATE = 0.1
# Rounds of belief propagation. Each lets evidence travel one segment further, and adds to the cost.
_NUM_ROUNDS = 12
# The penalty on squared offsets from the starting weights, in units of one image's mean log loss.
# It keeps a few masks from driving a weight to an extreme.
_SHRINKAGE = 0.01


def fit_weights(crf: CRF, fields: Sequence[Field], pixel_counts: Sequence[np.ndarray]) -> CRF:
    """Return `crf` with the weights that minimise the log loss per pixel.

    `pixel_counts` holds, for each field, the (segments, 2) background and object pixels.
    """
    offsets = np.cumsum([0] + [len(field.evidence) for field in fields[:-1]])
    # The images' graphs are joined as the disconnected parts of one graph.
    shifted = [
        field._replace(edges=field.edges + offset)
        for field, offset in zip(fields, offsets, strict=True)
    ]
    joint = Field(*map(np.concatenate, zip(*shifted, strict=True)))
    shares = np.concatenate([counts / counts.sum() for counts in pixel_counts]) / len(fields)
    learned = _optimize(Weights.of(crf), joint, shares, _SHRINKAGE / len(fields))
    values: dict = {name: float(value) for name, value in learned._asdict().items()}
    return replace(crf, **values)


@jax.jit
def _optimize(start: Weights, field: Field, shares: Array, shrinkage: float) -> Weights:
    """Minimise the penalised log loss. `shares` (segments, 2) weighs each segment's two labels."""

    def weights_at(offsets: Array) -> Weights:
        # Weights other than the bias move on a log scale, so they stay positive, or stay at 0.
        scaled = Weights(*(jnp.array(start) * jnp.exp(offsets)))
        return scaled._replace(bias=start.bias + Weights(*offsets).bias)

    def loss(offsets: Array) -> Array:
        log_odds = _propagate(*log_potentials(weights_at(offsets), field, jnp), field.edges)
        background_loss = shares[:, 0] * jax.nn.softplus(log_odds)
        object_loss = shares[:, 1] * jax.nn.softplus(-log_odds)
        return (background_loss + object_loss).sum() + shrinkage * (offsets**2).sum()

    optimizer = optax.adam(optax.cosine_decay_schedule(_LEARNING_RATE, _NUM_STEPS))

    def descend(_: Array, state: tuple) -> tuple:
        offsets, optimizer_state = state
        updates, optimizer_state = optimizer.update(jax.grad(loss)(offsets), optimizer_state)
        return optax.apply_updates(offsets, updates), optimizer_state

    offsets = jnp.zeros(len(start))
    offsets, _ = jax.lax.fori_loop(0, _NUM_STEPS, descend, (offsets, optimizer.init(offsets)))
    return weights_at(offsets)


def _propagate(log_odds: Array, coupling: Array, edges: np.ndarray) -> Array:
    """Return each node's approximate marginal log-odds, by loopy belief propagation."""
    ends = edges.T  # messages[0] run from ends[0] to ends[1], and messages[1] back.

    def beliefs(messages: Array) -> Array:
        return log_odds.at[ends[::-1]].add(messages)

    def send(messages: Array, _: None) -> tuple[Array, None]:
        return message(beliefs(messages)[ends] - messages[::-1], coupling[None, :]), None

    messages, _ = jax.lax.scan(send, jnp.zeros(ends.shape, log_odds.dtype), length=_NUM_ROUNDS)
    return beliefs(messages)
