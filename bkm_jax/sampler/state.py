"""What a chain carries from sweep to sweep, and what it reports of each."""

from typing import NamedTuple

from jax import Array


class Pool(NamedTuple):
    """P slots, each holding one training instance as a candidate kernel centre.

    The active slots are the model's centres. The other slots are auxiliary variables, uniform over
    the inactive instances. Only these P columns of the N × N kernel matrix ever exist.
    """

    instances: Array
    """(P,) each slot's instance, or -1 for the slots left over when N < P."""
    active: Array
    """(P,) bool: γ."""
    columns: Array
    """(tiles, P, tile rows) kernel columns less `shift`, and zero in padding rows."""
    shift: Array
    """(P,) roughly each column's mean. Taking it out keeps float32 products accurate."""
    sums: Array
    """(P,) Ψᵀ1."""
    gram: Array
    """(P, P) ΨᵀΨ."""


class State(NamedTuple):
    """The state of one chain.

    Arrays over rows are float32. The other real numbers are float64 under JAX's x64 flag.
    """

    latent: Array
    """(rows,) z, whose signs are the labels; zero in padding rows."""
    pool: Pool
    coefficients: Array
    """(P,) β; zero in inactive slots."""
    intercept: Array
    log_delta2: Array
    """log δ². Under a vague prior δ² itself can overflow."""
    response: Array
    """(rows,) f = Ψβ + intercept."""
    projection: Array
    """(P,) Ψᵀz."""


class Info(NamedTuple):
    """What happened in one sweep."""

    num_active: Array
    """K, the number of centres."""
    num_proposed: Array
    """Births evaluated for newly drawn candidates."""
    num_flips: Array
    """Births and deaths accepted."""
    log_likelihood: Array
    """log p(y | f) of the sweep's instance labels."""
    pool_full: Array
    """Every slot was active at some point, so the pool's size cut off K. Raise `pool_size`."""
    factorization_failed: Array
    """A factorisation failed, so a flip was skipped or the chain began afresh.
    Turn on x64, or raise ε."""


class Draw(NamedTuple):
    """One draw of the classifier, without the kernel columns and vectors over instances."""

    centres: Array
    """(P,) each active slot's instance, and -1 in the inactive slots."""
    coefficients: Array
    """(P,) β."""
    intercept: Array
    log_delta2: Array
    log_likelihood: Array
    """log p(y | f) of the draw's instance labels."""
    origin: Array
    """The problem's fingerprint, by which `fit` checks the draw's data and settings."""
