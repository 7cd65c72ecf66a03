"""The random keys of a fit's chains: SplitMix64 (Steele, Lea and Flood, 2014) over a counter.

A sweep draws from some twenty keys. With Threefry or Philox those are half of its compiled
program, and this takes a dozen operations for each. It needs JAX's 64-bit types.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.random import define_prng_impl
from jax.typing import ArrayLike

from bkm_jax.model.xla import once

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


def sweep_key(seed: Array, number: Array | int) -> Array:
    """Return the key of one sweep of the chain whose seed is two uint32."""
    return jax.random.fold_in(jax.random.wrap_key_data(seed, impl=_SPLITMIX), number)


def mix(value: Array) -> Array:
    """Scramble uint64 values one to one."""
    value = (value ^ value >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    value = (value ^ value >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return value ^ value >> np.uint64(31)


def _words(key: Array, counter: ArrayLike, purpose: int) -> Array:
    # The counter is scrambled first, so that no key's stream is a shifted copy of another's.
    place = (jnp.asarray(counter, np.uint64) * np.uint64(4) + np.uint64(purpose)) * _GOLDEN
    return mix((key[0].astype(np.uint64) << np.uint64(32) | key[1].astype(np.uint64)) + mix(place))


def _as_keys(words: Array) -> Array:
    return once(jnp.stack([words >> np.uint64(32), words], axis=-1).astype(np.uint32))


def _count(shape: tuple[int, ...]) -> Array:
    return jnp.arange(math.prod(shape), dtype=np.uint64).reshape(shape)


_SPLITMIX = define_prng_impl(
    key_shape=(2,),
    seed=lambda seed: _as_keys(seed.astype(np.uint64)),
    split=lambda key, shape: _as_keys(_words(key, _count(shape), 1)),
    fold_in=lambda key, number: _as_keys(_words(key, number, 2)),
    random_bits=lambda key, width, shape: _words(key, _count(shape), 3).astype(f"uint{width}"),
    name="splitmix64",
    tag="mix",
)
