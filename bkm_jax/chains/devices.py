"""Where the chains run: on one device, or on all the devices of all processes."""

import pickle
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import jax
import numpy as np
from jax.experimental.multihost_utils import process_allgather
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from bkm_jax.model.shapes import pad, round_up
from bkm_jax.model.types import AnyArray
from bkm_jax.model.xla import has_accelerator

AXIS = "devices"
"""The name of the mesh's only axis, over which collectives such as `psum` run."""
# Bytes. Messages are padded to a power of two and at least this, so few shapes are compiled.
_MIN_MESSAGE_BYTES = 4096


@dataclass(frozen=True)
class OneDevice:
    """Places arrays and compiles functions on JAX's default device. `AllDevices` extends it."""

    @property
    def num_local(self) -> int:
        """How many devices this process uses."""
        return 1

    @property
    def num_chain_groups(self) -> int:
        """Into how many equal parts the chains are split."""
        return 1

    def put(self, trees: Sequence[Any]) -> Any:
        """Place pytrees of host arrays on the local devices, one pytree on each."""
        return jax.device_put(trees[0])

    def get(self, tree: Any) -> list[Any]:
        """Return a pytree of host arrays from each local device. This undoes `put`."""
        return [jax.device_get(tree)]

    def shard(self, per_chain: np.ndarray) -> Any:
        """Place an array whose first axis is over all chains."""
        return self.put([per_chain] * self.num_local)

    def unshard(self, tree: Any) -> Any:
        """Undo `shard`, for every array of a tree."""
        return self.get(tree)[0]

    def compile(self, function: Callable[..., Any], donate: tuple[int, ...] = ()) -> Any:
        """Return `function` compiled to run on each device, on that device's arguments."""
        return _jit(function, donate, not has_accelerator())


@dataclass(frozen=True)
class AllDevices(OneDevice):
    """Every device that JAX sees. Each placed array has a leading axis over the devices."""

    split_chains: bool
    """Whether each device has its own chains; otherwise it has its own bags."""

    @property
    def num_local(self) -> int:
        return jax.local_device_count()

    @property
    def num_chain_groups(self) -> int:
        return jax.device_count() if self.split_chains else 1

    def put(self, trees: Sequence[Any]) -> Any:
        sharding = NamedSharding(_mesh(), PartitionSpec(AXIS))

        def stack(*arrays: AnyArray) -> jax.Array:
            pairs = zip(arrays, jax.local_devices(), strict=True)
            parts = [jax.device_put(np.asarray(array)[None], device) for array, device in pairs]
            shape = (jax.device_count(), *np.shape(arrays[0]))
            return jax.make_array_from_single_device_arrays(shape, sharding, parts)

        return jax.tree.map(stack, *trees)

    def get(self, tree: Any) -> list[Any]:
        def part_on(device: jax.Device, array: jax.Array) -> np.ndarray:
            shard = next(shard for shard in array.addressable_shards if shard.device == device)
            return np.asarray(shard.data)[0]

        return [jax.tree.map(partial(part_on, device), tree) for device in jax.local_devices()]

    def shard(self, per_chain: np.ndarray) -> Any:
        if not self.split_chains:
            return super().shard(per_chain)
        parts = dict(zip(_mesh().devices, np.split(per_chain, self.num_chain_groups), strict=True))
        return self.put([parts[device] for device in jax.local_devices()])

    def unshard(self, tree: Any) -> Any:
        if not self.split_chains:
            return super().unshard(tree)
        parts = [part for process in exchange(self.get(tree)) for part in process]
        return jax.tree.map(lambda *arrays: np.concatenate(arrays), *parts)

    def compile(self, function: Callable[..., Any], donate: tuple[int, ...] = ()) -> Any:
        return super().compile(_on_each_device(function), donate)


ONE_DEVICE = OneDevice()


def exchange(value: Any) -> list[Any]:
    """Return the `value` that each process passed, in order of process. All must call it."""
    if jax.process_count() == 1:
        return [value]
    # Pickle is safe here: the other processes are copies of this program, started by its user.
    message = np.frombuffer(pickle.dumps(value), np.uint8)
    longest = int(np.max(process_allgather(np.int32(len(message)))))
    messages = process_allgather(pad(message, round_up(longest, minimum=_MIN_MESSAGE_BYTES)))
    return [pickle.loads(np.asarray(row).tobytes()) for row in messages]


def _mesh() -> Mesh:
    return Mesh(np.array(sorted(jax.devices(), key=lambda d: (d.process_index, d.id))), (AXIS,))


@cache
def _jit(function: Callable[..., Any], donate: tuple[int, ...], is_cpu: bool) -> Any:
    options: dict[str, Any] = {}
    if is_cpu:
        # XLA would drop the barriers between the levels of the counts' tree before it fuses them,
        # which doubles their time.
        options["xla_disable_hlo_passes"] = "cse_barrier_expander"
        # Higher levels take a quarter longer to compile, and run no faster.
        options["xla_backend_optimization_level"] = 1
        if jax.__version__.startswith("0.10."):
            # This halves the time to compile. Later versions refuse it.
            options["xla_cpu_use_fusion_emitters"] = False
    return jax.jit(function, donate_argnums=donate, compiler_options=options)


@cache
def _on_each_device(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap `function` in `shard_map`, hiding from it the leading axis over the devices."""

    def local(*arguments: Any) -> Any:
        result = function(*jax.tree.map(lambda array: array.squeeze(0), arguments))
        return jax.tree.map(lambda array: array[None], result)

    spec = PartitionSpec(AXIS)
    return jax.shard_map(local, mesh=_mesh(), in_specs=spec, out_specs=spec, check_vma=False)
