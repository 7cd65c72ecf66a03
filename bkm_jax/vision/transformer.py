"""The forward pass of a DINOv2 vision transformer (Oquab et al., 2024), in JAX."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

_CONFIG = "config.json"
_WEIGHTS = "model.safetensors"
# The commit to ask the hub for, so that a change to its copy does not change the features.
_REVISIONS = {"facebook/dinov2-small": "ed25f3a31f01632728cabb09d1542f84ab7b0056"}
_PATCH_PROJECTION = "embeddings.patch_embeddings.projection"

#: The (weight, bias) of each of a block's layers, by name.
Block = dict[str, tuple[Array, Array]]


class Network(NamedTuple):
    """The weights and sizes of a pretrained transformer."""

    patch_size: int
    num_heads: int
    epsilon: float
    projection: tuple[Array, Array]
    class_token: np.ndarray  # (1, width), its position embedding included
    positions: np.ndarray  # (side, side, width)
    blocks: list[Block]
    checksum: str  # the SHA-256 of the file of weights


class Tokens(NamedTuple):
    """The tokens that enter the last block, and its attention keys: (patches, width), by rows."""

    hidden: np.ndarray
    keys: np.ndarray


@lru_cache(maxsize=2)
def load_network(source: str) -> Network:
    """Read a checkpoint from a folder, or else from the Hugging Face model of that name."""
    try:
        from safetensors import SafetensorError
        from safetensors.numpy import load_file
    except ImportError as error:
        raise _missing_extra("safetensors") from error

    with _reporting_damage(source, SafetensorError):
        config = json.loads(_locate(source, _CONFIG).read_bytes())
    if config.get("model_type") != "dinov2" or config.get("use_swiglu_ffn"):
        raise ValueError(
            f"{source!r} is not a supported checkpoint: use DINOv2 small, base or large, "
            "without registers."
        )
    with _reporting_damage(source, SafetensorError):
        weights_file = _locate(source, _WEIGHTS)
        stored = load_file(weights_file)
        # A checkpoint with a head, such as a classifier's, keeps the network under this name.
        arrays = {name.removeprefix("dinov2."): a.astype(np.float32) for name, a in stored.items()}
        return _build_network(config, arrays, weights_file)


@contextmanager
def _reporting_damage(source: str, library_error: type[Exception]) -> Iterator[None]:
    """Turn the errors of reading a damaged checkpoint into one ValueError that names it."""
    try:
        yield
    except (ValueError, KeyError, library_error) as error:
        problem = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise ValueError(
            f"The checkpoint {source!r} is damaged ({problem}). Download it again."
        ) from error


def _build_network(
    config: dict[str, Any], arrays: dict[str, np.ndarray], weights_file: Path
) -> Network:
    with open(weights_file, "rb") as file:
        checksum = hashlib.file_digest(file, "sha256").hexdigest()
    width = config["hidden_size"]
    positions = arrays["embeddings.position_embeddings"][0]
    side = round((len(positions) - 1) ** 0.5)
    projection = arrays[f"{_PATCH_PROJECTION}.weight"].transpose(2, 3, 1, 0).reshape(-1, width)
    return Network(
        patch_size=config["patch_size"],
        num_heads=config["num_attention_heads"],
        epsilon=config["layer_norm_eps"],
        projection=jax.device_put((projection, arrays[f"{_PATCH_PROJECTION}.bias"])),
        class_token=arrays["embeddings.cls_token"][0] + positions[:1],
        positions=positions[1:].reshape(side, side, width),
        blocks=[_read_block(arrays, index) for index in range(config["num_hidden_layers"])],
        checksum=checksum,
    )


def forward(network: Network, pixels: np.ndarray, capacity: int) -> Tokens:
    """Run a normalised (height, width, 3) image, made of whole patches, up to the last block.

    The patches are padded to `capacity` and the padding is hidden from attention, so images
    of every shape share one compiled block.
    """
    tokens, valid = _embed(network, pixels, capacity)
    *blocks, last = network.blocks
    for block in blocks:
        tokens = _block(block, tokens, valid, network.num_heads, network.epsilon)
    keys = _linear(_layer_norm(tokens, last["norm1"], network.epsilon), last["key"])
    return Tokens(*(np.asarray(array)[valid][1:] for array in (tokens, keys)))


def _embed(network: Network, pixels: np.ndarray, capacity: int) -> tuple[Array, np.ndarray]:
    """Return (capacity + 1, width) tokens, the class token first, and which are not padding."""
    size = network.patch_size
    rows, columns = pixels.shape[0] // size, pixels.shape[1] // size
    patches = pixels.reshape(rows, size, columns, size, 3).swapaxes(1, 2)
    patches = patches.reshape(rows * columns, -1).astype(np.float32)
    side = len(network.positions)
    positions = np.tensordot(_bicubic(side, rows), network.positions, axes=1)
    positions = (_bicubic(side, columns) @ positions).reshape(len(patches), -1)

    padding = ((0, capacity - len(patches)), (0, 0))
    embedded = _linear(np.pad(patches, padding), network.projection) + np.pad(positions, padding)
    valid = np.arange(capacity + 1) <= len(patches)
    return jnp.concatenate([network.class_token, embedded]), valid


def _bicubic(old: int, new: int) -> np.ndarray:
    """Return the (new, old) matrix that resizes an axis the way DINOv2 was trained to expect.

    That is Keys's cubic with a = -0.75, repeated edges and no antialiasing; `jax.image.resize`
    and Pillow use a = -0.5.
    """
    centres = (np.arange(new)[:, None] + 0.5) * old / new - 0.5
    taps = np.floor(centres).astype(int) + np.arange(-1, 3)
    t = np.abs(taps - centres)
    weights = np.where(t <= 1, (1.25 * t - 2.25) * t**2 + 1, -0.75 * (t - 1) * (t - 2) ** 2)
    matrix = np.zeros((new, old), np.float32)
    np.add.at(matrix, (np.arange(new)[:, None], taps.clip(0, old - 1)), weights)
    return matrix


@partial(jax.jit, static_argnames=("num_heads", "epsilon"))
def _block(block: Block, tokens: Array, valid: Array, num_heads: int, epsilon: float) -> Array:
    """Apply one transformer block: self-attention to the `valid` tokens, then a GELU network."""
    normed = _layer_norm(tokens, block["norm1"], epsilon)
    q, k, v = (
        _linear(normed, block[name]).reshape(len(tokens), num_heads, -1).swapaxes(0, 1)
        for name in ("query", "key", "value")
    )
    scores = jnp.einsum("hqd,hkd->hqk", q * q.shape[-1] ** -0.5, k, precision="highest")
    attention = jax.nn.softmax(jnp.where(valid[None, None, :], scores, -jnp.inf))
    mixed = jnp.einsum("hqk,hkd->hqd", attention, v, precision="highest")
    tokens += _linear(mixed.swapaxes(0, 1).reshape(tokens.shape), block["dense"])

    hidden = _linear(_layer_norm(tokens, block["norm2"], epsilon), block["fc1"])
    hidden *= 0.5 * (1 + jax.lax.erf(hidden * 0.5**0.5))
    return tokens + _linear(hidden, block["fc2"])


@jax.jit
def _linear(x: Array, layer: tuple[Array, Array]) -> Array:
    weight, bias = layer
    return jnp.matmul(x, weight, precision="highest") + bias[None, :]


@partial(jax.jit, static_argnames="epsilon")
def _layer_norm(x: Array, layer: tuple[Array, Array], epsilon: float) -> Array:
    weight, bias = layer
    x -= x.mean(axis=1, keepdims=True)
    x *= jax.lax.rsqrt((x**2).mean(axis=1, keepdims=True) + epsilon)
    return x * weight[None, :] + bias[None, :]


def _read_block(arrays: dict[str, np.ndarray], index: int) -> Block:
    prefix = f"encoder.layer.{index}"

    def layer(name: str, scale_name: str | None = None) -> tuple[Array, Array]:
        # A layer scale only multiplies a layer's outputs, so it is folded into the weights.
        scale = arrays[f"{prefix}.{scale_name}.lambda1"] if scale_name else np.float32(1)
        weight = np.ascontiguousarray(arrays[f"{prefix}.{name}.weight"].T * scale)
        return jax.device_put((weight, arrays[f"{prefix}.{name}.bias"] * scale))

    return {
        **{name: layer(f"attention.attention.{name}") for name in ("query", "key", "value")},
        "norm1": layer("norm1"),
        "dense": layer("attention.output.dense", "layer_scale1"),
        "norm2": layer("norm2"),
        "fc1": layer("mlp.fc1"),
        "fc2": layer("mlp.fc2", "layer_scale2"),
    }


def _locate(source: str, name: str) -> Path:
    """Return the path of one of the checkpoint's files, downloading it if need be."""
    remedy = f"a folder that holds {_CONFIG} and {_WEIGHTS}"
    folder = Path(source).expanduser()
    if folder.exists() or folder.is_absolute() or source.startswith("."):
        if not (folder / name).is_file():
            raise FileNotFoundError(f"{folder / name} does not exist: give {remedy}.")
        return folder / name

    try:
        from huggingface_hub import hf_hub_download, try_to_load_from_cache
    except ImportError as error:
        raise _missing_extra("huggingface_hub") from error

    def fetch(revision: str | None) -> Path:
        # The cache comes first, so that worker processes never wait for the network.
        cached = try_to_load_from_cache(source, name, revision=revision)
        return Path(
            cached if isinstance(cached, str) else hf_hub_download(source, name, revision=revision)
        )

    if source in _REVISIONS:
        # A mirror may have only the newest revision. A fitted model still checks what it gets.
        with suppress(Exception):
            return fetch(_REVISIONS[source])
    try:
        return fetch(None)
    except Exception as error:  # The hub's errors share no base class across its versions.
        raise OSError(
            f"{source!r} is not a folder and could not be fetched from Hugging Face ({error}). "
            f"Check the name and the connection, or give {remedy}."
        ) from error


def _missing_extra(package: str) -> ImportError:
    return ImportError(
        f"DINOv2 features need {package}, from the extra bkm_jax[dinov2]: "
        "pip install huggingface_hub safetensors"
    )
