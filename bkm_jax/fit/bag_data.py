"""The first stage of every fit: the arguments are checked, and the features made finite."""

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
from bkm_jax.model.types import FilePath


class BagIds(NamedTuple):
    """The ids of the training bags, and where in them the kernel's centres are."""

    ids: np.ndarray
    """The ids of all the bags that this process was given."""
    is_kept: np.ndarray
    """For each of `ids`, whether the bag's weight was above zero."""
    centre_bags: np.ndarray
    """For each kernel centre, the id of its training instance's bag."""
    centre_positions: np.ndarray
    """For each kernel centre, its position in that bag."""
    fingerprints: np.ndarray | None
    """A hash of each kept bag's features, by which it is recognised under any id.
    None in a model of format 1."""


class BagData:
    """The checked input of a fit.

    `params` are the estimator's arguments, and `fit_arguments` go to `read_inputs`. If no argument
    asks for one model or the other, the fit takes the model that its `checkpoint` holds, or with
    `own_chains` the paper's.

    Attributes
    ----------
    given
        The estimator's arguments, adjusted for labels that are ordered or recoded.
    spec
        The arguments that shape the model.
    inputs
        The bags as they were given, and their labels.
    encoding, bags
        The encoding learned from those bags, and the bags after it.
    model_name
        `PAPER` or `POOLED`.
    """

    def __init__(
        self,
        params: dict[str, Any],
        bags: Any,
        y: Any,
        checkpoint: FilePath | None = None,
        own_chains: bool = False,
        **fit_arguments: Any,
    ) -> None:
        check_parameters(params)
        self.params = params
        self.processes = processes = Processes.named(params.get("distribute"))
        values = {
            field.name: params[field.name] for field in fields(ModelSpec) if field.name in params
        }
        values |= {"kernel": Kernel(params["kernel"]), "prior": params["prior"] or Prior()}
        self.spec = spec = ModelSpec(
            **values, pos_label_is_inferred=params.get("pos_label", 1) is None
        )
        may_stream = not params.get("distribute")
        self.inputs = inputs = processes.run_local(
            lambda: read_inputs(bags, y, may_stream, **fit_arguments)
        )
        if inputs.grades is not None and params.get("pos_label", 1) is None:
            # Of two ordered grades, the higher is positive.
            pos_label = inputs.grades[1] if len(inputs.grades) == 2 else None
            self.params = params | {"pos_label": pos_label}
        if inputs.codes and "pos_label" in params:
            self.params = with_codes(params, inputs.codes)
        default_model = PAPER if own_chains else None
        if checkpoint is not None and params["inference"] != "laplace":
            from bkm_jax.chains.checkpoint import stored_model

            default_model = stored_model(checkpoint)
        self.model_name = processes.run_local(
            lambda: which_model(params, inputs.labels, default_model)
        )
        if inputs.bags.covariates is not None and (
            self.model_name == PAPER or processes.splits_bags
        ):
            raise ValueError(
                "These bags have covariates, which neither the paper's model nor distribute='bags' "
                "can take. Drop the covariates, or the arguments that ask for those."
            )
        if self.model_name == PAPER and params["inference"] != "laplace":
            # Gibbs chains hold all the instances in memory.
            self.inputs = replace(inputs, bags=inputs.bags.loaded())
        needs_dense = callable(params["kernel"]) or not may_stream or spec.learns_widths
        may_be_sparse = not needs_dense and params["standardize"] != "rank"
        self.encoding = processes.agree(Encoding.of(self.inputs.bags, may_be_sparse), self.inputs)
        self.bags = processes.run_local(lambda: self.encoding(self.inputs.bags))
        self.seed = processes.all_gather(lambda: seed_of(params["random_state"]))[0]

    def labelled(
        self, y: Any, labels: dict[str, Any], class_weight: dict[Any, float] | str | None = None
    ) -> tuple[Training, Training]:
        """Check the labels of two classes. Return `Fit.training` and `Fit.sample`."""
        training, sample = self.processes.load(self.bags, y, self.params["pos_label"], **labels)
        with_class_weights = training.with_class_weights(class_weight)
        return (
            with_class_weights,
            with_class_weights if sample is training else sample.with_class_weights(class_weight),
        )

    def bag_ids(self, first: np.ndarray, centres: np.ndarray) -> BagIds:
        """Return the bags' ids, and the bag and position of each kernel centre.

        `first` has each bag's first instance and `centres` the centres' instances, as indices in
        the whole data.
        """
        index = self.inputs.ids
        is_plain = index.inferred_type in ("integer", "floating", "string", "boolean")
        ids = np.array(index.tolist() if is_plain else list(map(str, index)), object)
        local = centres[(centres >= first[0]) & (centres < first[0] + self.bags.num_instances)]
        bag = np.searchsorted(first, local, "right") - 1
        by_process = self.processes.all_gather(
            lambda: (local, ids[self.inputs.is_kept][bag], local - first[bag])
        )
        numbers, bags, positions = map(np.concatenate, zip(*by_process, strict=True))
        order = np.argsort(numbers)[np.searchsorted(np.sort(numbers), centres)]
        return BagIds(ids, self.inputs.is_kept, bags[order], positions[order], self._fingerprints)

    @cached_property
    def _fingerprints(self) -> np.ndarray:
        return self.bags.fingerprints()
