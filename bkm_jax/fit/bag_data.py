"""The first stage of every fit: the arguments are checked, and the features made finite."""

import os
from dataclasses import fields, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from bkm_jax.chains.processes import Processes
from bkm_jax.data.classes import with_codes
from bkm_jax.data.encoding import Encoding
from bkm_jax.data.inputs import read_inputs
from bkm_jax.data.training import Training
from bkm_jax.fit.parameters import PAPER, check_parameters, seed_of, which_model
from bkm_jax.model.kernels import Kernel
from bkm_jax.model.prior import Prior
from bkm_jax.model.spec import ModelSpec


class BagIds(NamedTuple):
    """The training bags by name."""

    ids: np.ndarray
    """Of all the bags that this process was given."""
    is_kept: np.ndarray
    """Whether each had a weight above zero."""
    centre_bags: np.ndarray
    """For each kernel centre, the id of its training instance's bag."""
    centre_positions: np.ndarray
    """And its position in that bag."""
    fingerprints: np.ndarray | None
    """Of the features of the bags that were kept, by which they are known under any name.
    None in a model of format 1."""


class BagData:
    """What a fit was given. `given` are the estimator's arguments, and `others` those of `fit`.

    If nothing asks for one model or the other, the fit takes the one that its `checkpoint` holds,
    or with `own_chains` the paper's.
    """

    def __init__(
        self,
        given: dict[str, Any],
        bags: Any,
        y: Any,
        checkpoint: str | os.PathLike[str] | None = None,
        own_chains: bool = False,
        **others: Any,
    ) -> None:
        check_parameters(given)
        self.given, self.processes = given, (processes := Processes.named(given.get("distribute")))
        values = {
            field.name: given[field.name] for field in fields(ModelSpec) if field.name in given
        }
        values |= {"kernel": Kernel(given["kernel"]), "prior": given["prior"] or Prior()}
        self.spec = spec = ModelSpec(**values, doubts_direction=given.get("pos_label", 1) is None)
        may_stream = not given.get("distribute")
        self.inputs = inputs = processes.run_local(
            lambda: read_inputs(bags, y, may_stream, **others)
        )
        if inputs.grades is not None and given.get("pos_label", 1) is None:
            self.given = given | {
                "pos_label": inputs.grades[1] if len(inputs.grades) == 2 else None
            }
        if inputs.codes and "pos_label" in given:
            self.given = with_codes(given, inputs.codes)
        usual = PAPER if own_chains else None
        if checkpoint is not None and given["inference"] != "laplace":
            from bkm_jax.chains.checkpoint import stored_model

            usual = stored_model(checkpoint)
        self.model_name = processes.run_local(lambda: which_model(given, inputs.labels, usual))
        if inputs.bags.covariates is not None and (
            self.model_name == PAPER or processes.splits_bags
        ):
            raise ValueError(
                "These bags have covariates, which neither the paper's model nor distribute='bags' "
                "can take. Drop the covariates, or the arguments that ask for those."
            )
        if self.model_name == PAPER and given["inference"] != "laplace":
            # Gibbs chains hold all the instances in memory.
            self.inputs = replace(inputs, bags=inputs.bags.loaded())
        needs_dense = callable(given["kernel"]) or not may_stream or spec.learns_widths
        may_be_sparse = not needs_dense and given["standardize"] != "rank"
        self.encoding = processes.agree(Encoding.of(self.inputs.bags, may_be_sparse), self.inputs)
        self.bags = processes.run_local(lambda: self.encoding(self.inputs.bags))
        self.seed = processes.all_gather(lambda: seed_of(given["random_state"]))[0]

    def labelled(
        self, y: Any, labels: dict[str, Any], class_weight: Any = None
    ) -> tuple[Training, Training]:
        """Check the labels of two classes. Return `Fit.training` and `Fit.sample`."""
        training, sample = self.processes.load(self.bags, y, self.given["pos_label"], **labels)
        weighed = training.weighed(class_weight)
        return weighed, weighed if sample is training else sample.weighed(class_weight)

    def bag_ids(self, first: np.ndarray, centres: np.ndarray) -> BagIds:
        """Name the bags, which begin at the numbers `first`, and the instances `centres`."""
        index = self.inputs.ids
        is_plain = index.inferred_type in ("integer", "floating", "string", "boolean")
        ids = np.array(index.tolist() if is_plain else list(map(str, index)), object)
        own = centres[(centres >= first[0]) & (centres < first[0] + self.bags.num_instances)]
        bag = np.searchsorted(first, own, "right") - 1
        found = self.processes.all_gather(
            lambda: (own, ids[self.inputs.is_kept][bag], own - first[bag])
        )
        numbers, bags, positions = map(np.concatenate, zip(*found, strict=True))
        order = np.argsort(numbers)[np.searchsorted(np.sort(numbers), centres)]
        return BagIds(ids, self.inputs.is_kept, bags[order], positions[order], self._fingerprints)

    @cached_property
    def _fingerprints(self) -> np.ndarray:
        return self.bags.fingerprints()
