"""Everything that a chain of the pooled model conditions on, in fixed shapes."""

from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

from bkm_jax.model.shapes import pad, round_up, shared_size
from bkm_jax.model.xla import problem_repr
from bkm_jax.outcomes.outcome import Outcome
from bkm_jax.pooled.expansion import Target
from bkm_jax.pooled.parameters import PooledPrior, is_mean

STEP_SIZE = 0.1
"""The step size from which warm-up starts. Fits settle on about 0.05 to 0.3."""
PATH_LENGTH = 4.0
"""The mean length of a path, in standard deviations of the prior. The hyperparameters need longer
paths than the weights would."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True, repr=False)
class PooledProblem:
    """The fixed input of `init` and `step`: a pytree from `make_problem`, under `Pooled()`.

    Instances lie in tiles, each within one bag. Tiles and bags both end in padding.
    """

    functions: Any
    """(tiles, tile length, functions) float32."""
    is_instance: Any
    """(tiles, tile length) bool."""
    tile_bags: Any
    """(tiles,) int32, sorted. The tiles of padding belong to the last bag, which is padding too."""
    sizes: Any
    """(bags,) float32; 0 for padding."""
    bag_features: Any
    linear: Any
    targets: Any
    weights: Any
    """`bag_features`, `linear`, `targets` and `weights` are as in `Design`, padded with zeros."""
    labelled_functions: Any
    """(labelled instances, functions): the rows that have a known label. None if there are none."""
    label_weights: Any
    """(labelled instances, outputs): how much each label counts, with a minus sign for a 0."""
    outcome: Outcome
    prior: PooledPrior
    mode: Any
    """(outputs, size): the position near which chains start."""
    inverse_mass_root: Any
    """(outputs, size, size): U, such that U Uᵀ is the inverse of the mass matrix."""
    step_size: Any
    """The mean size of a leapfrog step."""
    num_leaps: Any
    """The number of leapfrog steps in a move."""
    origin: Any
    """(4,) uint32: a fingerprint of the data, settings and seed that the problem was made from."""
    unpadded_order: Any = None
    """After `stack`: the order of a position's entries that moves its padding to the end."""
    axis_name: str | None = field(default=None, metadata={"static": True})
    """The mesh axis over which bags are split, under `shard_map`."""

    def __repr__(self) -> str:
        *stacked, outputs, size = np.shape(self.mode)
        return problem_repr(
            self,
            stacked,
            bags=lambda: np.count_nonzero(self.sizes, axis=-1),
            outcome=lambda: f"{type(self.outcome).__name__}, outputs: {outputs}",
            functions=lambda: self.functions.shape[-1],
            parameters=lambda: outputs * size,
            step_size=lambda: self.step_size,
            num_leaps=lambda: self.num_leaps,
        )


def padded_bags(num_bags: int) -> int:
    """Return the length of the axis over bags, which ends in at least one bag of padding."""
    return shared_size("bags", num_bags + 1, 64, 4)


def build_problem(
    target: Target,
    mode: np.ndarray,
    inverse_mass_root: np.ndarray,
    num_bags: int | None = None,
    num_labelled: int = 0,
) -> PooledProblem:
    """Pad a whole design's arrays, which stay on the host.

    Devices that split the bags must agree on `num_bags`, and on `num_labelled` instances.
    """
    design, labelled = target.design, target.design.labelled
    num_bags = num_bags or padded_bags(len(design.sizes))
    functions, rows, sizes = design.functions, design.rows, design.sizes
    if is_mean(target.prior.sharpness):
        # A bag's mean then stands for all its instances, which spares every step a pass over them.
        means = pad(design.sum_by_bag(np.repeat(1 / sizes, sizes)), num_bags)
        functions, rows, sizes = means[:, None], np.arange(len(sizes)), np.ones_like(sizes)
    num_tiles, length = functions.shape[:2]
    tile_bags = np.repeat(np.arange(len(sizes)), -(-sizes // length))
    is_instance = np.zeros(num_tiles * length, bool)
    is_instance[rows] = True
    labelled_functions = label_weights = None
    num_labelled = num_labelled or len(labelled)
    if num_labelled:
        count = round_up(num_labelled, 64, 4)
        signs = 2 * design.known[labelled] - 1
        labelled_functions = pad(design.matrix[design.rows[labelled]], count)
        label_weights = pad((signs * design.label_weights(labelled)).astype(np.float32), count)
    by_bag: dict[str, Any] = {
        name: pad(getattr(design, name).astype(np.float32), num_bags)
        for name in ("bag_features", "linear", "targets", "weights")
    }
    return PooledProblem(
        functions=functions,
        is_instance=is_instance.reshape(num_tiles, length),
        tile_bags=pad(tile_bags.astype(np.int32), num_tiles, num_bags - 1),
        sizes=pad(sizes.astype(np.float32), num_bags),
        **by_bag,
        labelled_functions=labelled_functions,
        label_weights=label_weights,
        outcome=target.outcome,
        prior=target.prior,
        mode=mode.astype(np.float32),
        inverse_mass_root=inverse_mass_root,
        step_size=np.float32(STEP_SIZE),
        num_leaps=np.int32(PATH_LENGTH / STEP_SIZE),
        origin=np.zeros(4, np.uint32),
    )
