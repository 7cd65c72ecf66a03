"""Everything that a chain conditions on: features, supervision, prior and a sweep's sizes."""

import math
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array, lax
from scipy import sparse

from bkm_jax.model.kernels import Kernel
from bkm_jax.model.settings import Ranks, Scaling, Settings
from bkm_jax.model.shapes import pad, padded_rows, round_up, tiling
from bkm_jax.model.sparse_rows import STRIDE, SparseRows
from bkm_jax.model.thresholds import JUMPS_ABOVE_INSTANCES
from bkm_jax.model.types import Matrix
from bkm_jax.model.xla import problem_repr
from bkm_jax.sampler.curvature import RowCurvature
from bkm_jax.sampler.layout import PADDING, Layout
from bkm_jax.sampler.platforms import wants_gpu_forms

# The rows on which a column's mean is estimated. The mean only guards precision, so few will do.
_NUM_PROBES = 64
# The jumps in a sweep of large data. More change the centres faster, at a pass over the rows each.
NUM_JUMPS = 3
# The leapfrog steps in a Hamiltonian move. More go further, at a pass over the rows each.
_NUM_LEAPS = 10
# `Problem.step_size` before warm-up tunes it.
_INITIAL_STEP_SIZE = 0.25
# `Problem.jump_size` before warm-up tunes it.
_INITIAL_JUMP_SIZE = 0.1
# The largest share of a given pool that the centres are expected to fill. Refills need the rest.
_MAX_ACTIVE_SHARE = 5 / 8
# Centres. This is the most that a default prior expects, and so the usual target on large data.
_LARGE_TARGET = 200
# Centres. Counts between this and the large target are rounded up to it, to share compiled code.
_MAX_SMALL_TARGET = 128
# Slots. A pool is a multiple of this, so that few sizes are compiled, and no refill aims at less.
_SLOT_MULTIPLE = 16
# Slots. A larger refill tries more candidates in a sweep, but needs more kernel columns.
_MAX_REFILL = 100


class Hyperparameters(NamedTuple):
    """A `Prior` as arrays, so that a new value needs no new compilation."""

    a: Any
    b: Any
    mu: Any
    nu: Any
    epsilon: Any
    mu_alpha: Any
    intercept_scale: Any
    """The intercept's prior standard deviation; 0 for a model with no intercept."""
    ceiling: Any
    """The soft limit on K; inf for none."""


class SweepPlan(NamedTuple):
    """The size of the pool, and which steps a sweep runs how often."""

    pool_size: int
    """P: the slots for kernel columns, and so the most centres there can be."""
    refill_size: int
    """M: the candidate centres brought into the pool at a time."""
    num_refills: int
    """How often a sweep refills the pool and proposes a flip for every slot."""
    num_cycles: int
    """How often a sweep draws z, α, β and δ²."""
    parameter_expansion: bool
    hamiltonian: bool

    @classmethod
    def of(
        cls, num_active: float, pool_size: int | None, parameter_expansion: bool, hamiltonian: bool
    ) -> "SweepPlan":
        """Size the pool and the sweep for the expected number of centres."""
        num_active = min(num_active, _MAX_ACTIVE_SHARE * (pool_size or np.inf))
        # Sizes are rounded so that the folds of a cross-validation agree on them.
        target = round_up(int(num_active), minimum=_SLOT_MULTIPLE, steps=2)
        if _MAX_SMALL_TARGET < num_active <= _LARGE_TARGET:
            target = _LARGE_TARGET
        refill_size = min(max(target // 2, _SLOT_MULTIPLE), _MAX_REFILL)
        if pool_size is None:
            # The pool holds the centres, a refill, and a tenth more centres, since K varies.
            pool_size = -(-(target + refill_size + target // 10) // _SLOT_MULTIPLE) * _SLOT_MULTIPLE
        # After the Hamiltonian move more cycles or refills buy less than they cost. Without it
        # more cycles pay, but a large pool has only two, which keep the cost of a sweep down.
        if hamiltonian:
            num_refills, num_cycles = 1, 1
        else:
            num_refills, num_cycles = (2, 2) if target >= _LARGE_TARGET else (1, 4)
        refill_size = min(refill_size, pool_size)
        return cls(
            pool_size, refill_size, num_refills, num_cycles, parameter_expansion, hamiltonian
        )


@jax.tree_util.register_dataclass
@dataclass(frozen=True, repr=False)
class Problem:
    """The fixed input of `init` and `step`: a pytree from `BayesianKernelMachine.make_problem`.

    Instances are rows, in the order of their bags, followed by padding. Rows are cut into tiles.
    """

    features: Any
    """(tiles, tile rows, d) float32 or `SparseRows`, scaled to unit kernel width."""
    squared_norms: Any
    """(tiles, tile rows) the squared norm of each row of `features`."""
    probes: Any
    """A few rows of `features`, on which a column's mean is estimated."""
    ranks: Ranks | None
    scaling: Scaling
    num_instances: Any
    """N, without padding."""
    first: Any
    """The index, among all N, of this device's first instance: 0 unless rows are split."""
    layout: Layout
    prior: Hyperparameters
    num_refills: Any
    """As in `SweepPlan`. With 0, a sweep leaves γ alone."""
    num_cycles: Any
    num_leaps: Any
    """The leapfrog steps in a Hamiltonian move."""
    step_size: Any
    """The mean leapfrog step, in the posterior standard deviations that the mass matrix implies."""
    jump_size: Any
    """The noise in a jump's observation of β, in standard deviations of the likelihood alone."""
    row_curvature: RowCurvature
    around_mode: Any
    """(1 + directions, rows) float32: f at the mode, then the directions in which starts vary."""
    origin: Any
    """(4,) uint32: a fingerprint of the data, settings and seed that this was made from."""
    kernel: Kernel = field(metadata={"static": True})
    pool_size: int = field(metadata={"static": True})
    refill_size: int = field(metadata={"static": True})
    parameter_expansion: bool = field(metadata={"static": True})
    hamiltonian: bool = field(metadata={"static": True})
    num_jumps: int = field(metadata={"static": True})
    """The jumps before each Hamiltonian move."""
    gpu_forms: bool = field(default=False, metadata={"static": True})
    """Whether even a CPU runs the steps in the forms that suit a GPU."""
    axis_name: str | None = field(default=None, metadata={"static": True})
    """The mesh axis over which rows are split, under `shard_map`."""

    def __repr__(self) -> str:
        return problem_repr(
            self,
            np.shape(self.num_instances),
            instances=lambda: self.num_instances,
            features=lambda: self.scaling.scale.shape[-1],
            kernel=lambda: getattr(self.kernel.function, "__name__", self.kernel.function),
            expected_centres=lambda: (
                self.num_instances * self.prior.a / (self.prior.a + self.prior.b)
            ),
            pool_size=lambda: self.pool_size,
            step_size=lambda: self.step_size if self.hamiltonian else "no Hamiltonian move",
        )

    @property
    def is_instance(self) -> Array:
        """(rows,) bool: False for padding."""
        return self.layout.known != PADDING

    def all_reduce(self, local_sums: Any) -> Any:
        """Add up a pytree of sums over rows across the devices, if the rows are split."""
        return local_sums if self.axis_name is None else lax.psum(local_sums, self.axis_name)


def build_problem(
    features: Any,
    layout: Layout,
    around_mode: np.ndarray,
    row_curvature: RowCurvature,
    settings: Settings,
    sweep_plan: SweepPlan,
    num_instances: int,
    sample: np.ndarray,
) -> Problem:
    """Scale the features, and pad and tile them to match the layout. Arrays stay on the host.

    Devices that split the `num_instances` rows must be given the same `sample` of features.
    """

    def scaled(rows: Matrix, *shape: int) -> Any:
        if sparse.issparse(rows):
            entries = round_up(np.diff(features.indptr).max(), minimum=4 * STRIDE, steps=2)
            return SparseRows.of(settings.scaling.points(rows), (*shape, entries))
        points = np.zeros((math.prod(shape), rows.shape[1]), np.float32)
        for start in range(0, len(rows), shape[-1]):
            tile = settings.scaling(settings.rank(rows[start : start + shape[-1]]))
            points[start : start + len(tile)] = tile
        return points.reshape(*shape, -1)

    with np.errstate(over="ignore"):
        tiles = scaled(features, *tiling(len(layout.known)))
        values = getattr(tiles, "values", tiles)
        squared_norms = np.einsum("trd,trd->tr", values, values)
    # A squared distance adds a few such terms, and float32 ends at about 3e38.
    if not np.all(squared_norms < 1e36):
        raise ValueError(
            "The features overflow float32 at this kernel width. Set standardize=True or raise "
            "kernel_width."
        )
    prior = asdict(settings.prior)
    prior["intercept_scale"] *= settings.fit_intercept
    prior["ceiling"] = prior["ceiling"] or np.inf
    pool_size = min(sweep_plan.pool_size, padded_rows(num_instances))
    probes = np.linspace(0, sample.shape[0] - 1, _NUM_PROBES).astype(int)
    return Problem(
        features=tiles,
        squared_norms=squared_norms,
        probes=scaled(sample[probes], _NUM_PROBES),
        ranks=settings.ranks,
        scaling=settings.scaling,
        num_instances=np.int32(num_instances),
        first=np.int32(0),
        layout=layout,
        prior=Hyperparameters(**{name: np.float64(value) for name, value in prior.items()}),
        num_refills=np.int32(sweep_plan.num_refills),
        num_cycles=np.int32(sweep_plan.num_cycles),
        num_leaps=np.int32(_NUM_LEAPS),
        step_size=np.float32(_INITIAL_STEP_SIZE),
        jump_size=np.float32(_INITIAL_JUMP_SIZE),
        row_curvature=row_curvature,
        around_mode=pad(around_mode.T.astype(np.float32), len(layout.known)).T.copy(),
        origin=np.zeros(4, np.uint32),
        kernel=settings.kernel,
        pool_size=pool_size,
        refill_size=min(sweep_plan.refill_size, pool_size),
        parameter_expansion=sweep_plan.parameter_expansion,
        hamiltonian=sweep_plan.hamiltonian,
        num_jumps=NUM_JUMPS
        if sweep_plan.hamiltonian and num_instances > JUMPS_ABOVE_INSTANCES
        else 0,
        gpu_forms=wants_gpu_forms(),
    )
