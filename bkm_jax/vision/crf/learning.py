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

_NUM_STEPS = 150
_LEARNING_RATE = 0.1
_NUM_ROUNDS = 12
_SHRINKAGE = 0.01  # The pull towards the starting weights, shared among the images.


def fit_weights(crf: CRF, fields: Sequence[Field], pixel_counts: Sequence[np.ndarray]) -> CRF:
    """Return `crf` with the weights that minimise the log loss per pixel.

    `pixel_counts` holds, for each field, the (segments, 2) background and object pixels.
    """
    offsets = np.cumsum([0] + [len(field.evidence) for field in fields[:-1]])
    shifted = [f._replace(edges=f.edges + k) for f, k in zip(fields, offsets, strict=True)]
    joint = Field(*map(np.concatenate, zip(*shifted, strict=True)))
    shares = np.concatenate([counts / counts.sum() for counts in pixel_counts]) / len(fields)
    learned = _optimize(Weights.of(crf), joint, shares, _SHRINKAGE / len(fields))
    values: dict = {name: float(value) for name, value in learned._asdict().items()}
    return replace(crf, **values)


@jax.jit
def _optimize(start: Weights, field: Field, shares: Array, shrinkage: float) -> Weights:
    def move(steps: Array) -> Weights:
        # Steps multiply all but the bias, so weights stay positive, or 0 if they start there.
        scaled = Weights(*(jnp.array(start) * jnp.exp(steps)))
        return scaled._replace(bias=start.bias + Weights(*steps).bias)

    def loss(steps: Array) -> Array:
        log_odds = _propagate(*log_potentials(move(steps), field, jnp), field.edges)
        misfit = shares[:, 0] * jax.nn.softplus(log_odds) + shares[:, 1] * jax.nn.softplus(
            -log_odds
        )
        return misfit.sum() + shrinkage * (steps**2).sum()

    optimizer = optax.adam(optax.cosine_decay_schedule(_LEARNING_RATE, _NUM_STEPS))

    def descend(_: Array, state: tuple) -> tuple:
        steps, optimizer_state = state
        updates, optimizer_state = optimizer.update(jax.grad(loss)(steps), optimizer_state)
        return optax.apply_updates(steps, updates), optimizer_state

    steps = jnp.zeros(len(start))
    steps, _ = jax.lax.fori_loop(0, _NUM_STEPS, descend, (steps, optimizer.init(steps)))
    return move(steps)


def _propagate(log_odds: Array, coupling: Array, edges: np.ndarray) -> Array:
    """Return each node's approximate marginal log-odds."""
    ends = edges.T  # messages[0] run from ends[0] to ends[1], and messages[1] back.

    def beliefs(messages: Array) -> Array:
        return log_odds.at[ends[::-1]].add(messages)

    def send(messages: Array, _: None) -> tuple[Array, None]:
        return message(beliefs(messages)[ends] - messages[::-1], coupling[None, :]), None

    messages, _ = jax.lax.scan(send, jnp.zeros(ends.shape, log_odds.dtype), length=_NUM_ROUNDS)
    return beliefs(messages)
