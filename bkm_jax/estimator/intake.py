"""The first stage of every fit: the arguments are checked, and the features made finite."""

from dataclasses import fields
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from bkm_jax.chains.sites import SITES
from bkm_jax.data.encoding import Encoding
from bkm_jax.data.inputs import read_inputs
from bkm_jax.estimator.parameters import check_parameters, seed_of
from bkm_jax.model.kernels import Kernel
from bkm_jax.model.prior import Prior
from bkm_jax.search.request import Request


class Roll(NamedTuple):
    """The training bags by name."""

    ids: np.ndarray
    """Of all the bags that this process was given."""
    is_kept: np.ndarray
    """Whether each had a weight above zero."""
    centre_bags: np.ndarray
    """For each centre of the leading model, its bag's id."""
    centre_positions: np.ndarray
    """And its position in that bag."""
    fingerprints: np.ndarray | None
    """Of the features of the bags that were kept, by which they are known under any name.
    None in a model of format 1."""


class Intake:
    """What a fit was given. `given` are the estimator's arguments, and the rest those of `fit`."""

    def __init__(self, given: dict[str, Any], bags: Any, y: Any, **others: Any) -> None:
        check_parameters(given)
        self.given, self._site = given, (site := SITES[given["distribute"]]())
        values = {field.name: given[field.name] for field in fields(Request) if field.name in given}
        values |= {"kernel": Kernel(given["kernel"]), "prior": given["prior"] or Prior()}
        self.request = request = Request(**values, doubts_direction=given["pos_label"] is None)
        may_stream = given["inference"] == "laplace" and not given["distribute"]
        self.inputs = site.mine(lambda: read_inputs(bags, y, may_stream, **others))
        needs_dense = callable(given["kernel"]) or given["distribute"] or request.learns_widths
        may_be_sparse = not needs_dense and given["standardize"] != "rank"
        self.encoding = site.agree(Encoding.of(self.inputs.bags, may_be_sparse), self.inputs)
        self.bags = site.mine(lambda: self.encoding(self.inputs.bags))
        self.seed = site.everyone(lambda: seed_of(given["random_state"]))[0]

    def roll(self, first: np.ndarray, centres: np.ndarray) -> Roll:
        """Name the bags, which begin at the numbers `first`, and the instances `centres`."""
        index = self.inputs.ids
        is_plain = index.inferred_type in ("integer", "floating", "string", "boolean")
        ids = np.array(index.tolist() if is_plain else list(map(str, index)), object)
        own = centres[(centres >= first[0]) & (centres < first[0] + self.bags.num_instances)]
        bag = np.searchsorted(first, own, "right") - 1
        found = self._site.everyone(lambda: (own, ids[self.inputs.is_kept][bag], own - first[bag]))
        numbers, bags, positions = map(np.concatenate, zip(*found, strict=True))
        order = np.argsort(numbers)[np.searchsorted(np.sort(numbers), centres)]
        return Roll(ids, self.inputs.is_kept, bags[order], positions[order], self._fingerprints)

    @cached_property
    def _fingerprints(self) -> np.ndarray:
        return self.bags.fingerprints()
