"""The sizes that compiled programs share."""

import pytest

from bkm_jax.model.shapes import grown_pool


@pytest.mark.parametrize(("size", "grown"), [(32, 48), (112, 192), (320, 384), (512, 768)])
def test_a_small_pool_grows_by_half_and_a_large_one_to_the_next_size(size, grown):
    assert grown_pool(size) == grown
