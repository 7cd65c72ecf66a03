"""Keeps compiled programs in the user's cache folder, so that a new process need not wait.

JAX's own cache needs a global setting, and traces a program before it can look for it. A file
here is found by the package's source and the arguments' shapes alone.
"""

import copyreg
import hashlib
import os
import pickle
import platform
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any
from uuid import uuid4

import jax
import jax.numpy as jnp
import jaxlib
import numpy as np
import numpyro
from jax.experimental.layout import Layout
from jax.experimental.serialize_executable import deserialize_and_load, serialize

from bkm_jax.folders import code_cache
from bkm_jax.io.atomic import atomic_write
from bkm_jax.model.xla import has_accelerator
from bkm_jax.sampler.problem import Problem

# Beyond this many files, of a few megabytes each, those unused for longest are removed.
_MAX_FILES = 128
_CHECKSUM = 32

# From JAX 0.11, an array's type holds this marker and compares it by identity. If pickle copied
# it, a loaded program's results would be of types that no other program takes.
copyreg.pickle(type(Layout.AUTO), lambda _: (getattr, (Layout, "AUTO")))


class Program:
    """A function of arrays, compiled once for each set of shapes on this machine."""

    def __init__(self, function: Callable[..., Any], donate: tuple[int, ...]) -> None:
        self._name = f"{function.__module__}.{function.__qualname__}{donate}"
        self._function = function
        self._jit = partial(jax.jit, donate_argnums=donate, compiler_options=_options())
        self._jitted = self._jit(function)
        self._ready: dict[Any, Any] = {}

    def __call__(self, *arguments: Any) -> Any:
        # Nothing tells whether a user's kernel function is the one that a file was made with.
        if any(isinstance(one, Problem) and callable(one.kernel.function) for one in arguments):
            return self._jitted(*arguments)
        leaves, tree = jax.tree.flatten(arguments)
        signature = tree, tuple(map(jax.typeof, leaves)), _settings()
        if signature not in self._ready:
            self._ready[signature] = self._load_or_compile(signature, arguments)
        return self._ready[signature](*arguments)

    def _load_or_compile(self, signature: tuple[Any, ...], arguments: tuple[Any, ...]) -> Any:
        if (folder := code_cache()) is None:
            return self._jitted
        key = hashlib.sha256(repr((self._name, signature, _installation())).encode()).hexdigest()
        path = folder / "programs" / key
        # Whatever is wrong with the folder or the file, compiling again mends it.
        with suppress(Exception):
            return _read(path)
        # A program that JAX's own cache supplies would be saved without its machine code. Under
        # a new name it is not found there.
        renamed: Any = partial(self._function)
        renamed.__name__ = f"{self._function.__name__}_{uuid4().hex}"
        compiled = self._jit(renamed).lower(*arguments).compile()
        with suppress(Exception):
            _write(path, compiled)
        return compiled


def _read(path: Path) -> Any:
    with path.open("rb") as file:
        owner, stored, content = os.fstat(file.fileno()).st_uid, file.read(_CHECKSUM), file.read()
    # This is a pickle and machine code, so only the user's own file will do.
    if owner != getattr(os, "geteuid", lambda: owner)() or stored != _checksum(path, content):
        raise ValueError(f"{path} was not written by this user for this program.")
    # JAX connects to LAPACK only when it first lowers a call to it.
    jax.jit(jnp.linalg.cholesky).lower(np.eye(2, dtype=np.float32))
    code, inputs, outputs = pickle.loads(content)
    loaded = deserialize_and_load(code, inputs, outputs, execution_devices=[_device()])
    with suppress(OSError):
        path.touch()
    return loaded


def _write(path: Path, compiled: Any) -> None:
    content = pickle.dumps(serialize(compiled))
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with atomic_write(path) as file:
        file.write(_checksum(path, content) + content)
    for old in sorted(path.parent.iterdir(), key=os.path.getmtime)[:-_MAX_FILES]:
        old.unlink()


def _checksum(path: Path, content: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + content).digest()


def _device() -> Any:
    return next(iter(jax.device_put(np.int8(0)).devices()))


def _options() -> dict[str, Any]:
    if has_accelerator():
        return {}
    # For a CPU, XLA drops the barriers between the levels of the counts' tree before it fuses
    # them, which doubles their time.
    options: dict[str, Any] = {"xla_disable_hlo_passes": "cse_barrier_expander"}
    # Higher levels take a quarter longer to compile, and run no faster.
    options["xla_backend_optimization_level"] = 1
    if jax.__version__.startswith("0.10."):
        # This halves the time to compile. Later versions refuse it.
        options["xla_cpu_use_fusion_emitters"] = False
    return options


def _settings() -> str:
    """Describe JAX's settings of the moment, any of which might change a program."""
    return repr([pair for pair in sorted(jax.config.values.items()) if "_cache" not in pair[0]])


def _installation() -> tuple[Any, ...]:
    """Describe all else that a program depends on: code, libraries, flags and hardware."""
    device, versions = _device(), [one.__version__ for one in (jax, jaxlib, numpyro, np)]
    hardware = device, device.device_kind, device.client.platform_version, platform.machine()
    instructions = np.show_config(mode="dicts")["SIMD Extensions"]
    flags = os.environ.get("XLA_FLAGS"), platform.python_version()
    return _source(), versions, hardware, instructions, flags


@cache
def _source() -> str:
    files = sorted(Path(__file__).parents[1].rglob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()
