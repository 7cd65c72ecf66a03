import hashlib
import json
import pickle
import shutil
import sys

import numpy as np
import pytest
from PIL import Image
from scipy.special import erf, softmax
from skimage import data

from bkm_jax.vision import transformer
from bkm_jax.vision.dinov2 import DinoV2
from bkm_jax.vision.extraction import Extraction
from bkm_jax.vision.localization import localize
from bkm_jax.vision.transformer import forward, load_network

safetensors = pytest.importorskip("safetensors.numpy")

WIDTH, HEADS, PATCH, SIDE, DEPTH = 8, 2, 4, 3, 3


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    """A folder that holds a tiny network with random weights."""
    shapes = {
        "embeddings.cls_token": (1, 1, WIDTH),
        "embeddings.position_embeddings": (1, 1 + SIDE**2, WIDTH),
        "embeddings.patch_embeddings.projection.weight": (WIDTH, 3, PATCH, PATCH),
        "embeddings.patch_embeddings.projection.bias": (WIDTH,),
    }
    layers = {f"attention.attention.{name}": (WIDTH, WIDTH) for name in ("query", "key", "value")}
    layers |= {"attention.output.dense": (WIDTH, WIDTH), "norm1": (WIDTH,), "norm2": (WIDTH,)}
    layers |= {"mlp.fc1": (4 * WIDTH, WIDTH), "mlp.fc2": (WIDTH, 4 * WIDTH)}
    for index in range(DEPTH):
        prefix = f"encoder.layer.{index}"
        shapes |= {f"{prefix}.layer_scale{k}.lambda1": (WIDTH,) for k in (1, 2)}
        for name, shape in layers.items():
            shapes |= {f"{prefix}.{name}.weight": shape, f"{prefix}.{name}.bias": shape[:1]}
    rng = np.random.default_rng(0)
    arrays = {name: rng.normal(0, 0.5, shape).astype(np.float32) for name, shape in shapes.items()}
    config = {"model_type": "dinov2", "hidden_size": WIDTH, "num_attention_heads": HEADS}
    config |= {"patch_size": PATCH, "num_hidden_layers": DEPTH, "layer_norm_eps": 1e-6}
    folder = tmp_path_factory.mktemp("poids é")
    safetensors.save_file(arrays, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@pytest.fixture(scope="module")
def extractor(checkpoint):
    return DinoV2(checkpoint, num_patches=12, num_components=5).fit([data.chelsea(), data.coffee()])


def plain_forward(arrays, pixels):
    """The textbook transformer, on an image whose grid is that of the position embeddings."""

    def linear(x, name):
        return x @ arrays[f"{name}.weight"].T + arrays[f"{name}.bias"]

    def norm(x, name):
        x = (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-6)
        return x * arrays[f"{name}.weight"] + arrays[f"{name}.bias"]

    name = "embeddings.patch_embeddings.projection"
    cells = pixels.reshape(SIDE, PATCH, SIDE, PATCH, 3)
    x = np.einsum("risjc,dcij->rsd", cells, arrays[f"{name}.weight"]) + arrays[f"{name}.bias"]
    x = np.vstack([arrays["embeddings.cls_token"][0], x.reshape(-1, WIDTH)])
    x = x + arrays["embeddings.position_embeddings"][0]
    for index in range(DEPTH):
        at, entering = f"encoder.layer.{index}", x
        q, k, v = (
            linear(norm(x, f"{at}.norm1"), f"{at}.attention.attention.{name}")
            for name in ("query", "key", "value")
        )
        heads = np.split(np.arange(WIDTH), HEADS)
        mixed = [softmax(q[:, h] @ k[:, h].T / len(h) ** 0.5, axis=1) @ v[:, h] for h in heads]
        update = linear(np.hstack(mixed), f"{at}.attention.output.dense")
        x = x + arrays[f"{at}.layer_scale1.lambda1"] * update
        wide = linear(norm(x, f"{at}.norm2"), f"{at}.mlp.fc1")
        update = linear(wide * (1 + erf(wide / 2**0.5)) / 2, f"{at}.mlp.fc2")
        x = x + arrays[f"{at}.layer_scale2.lambda1"] * update
    return entering[1:], k[1:]


def test_the_padded_forward_pass_matches_a_plain_one(checkpoint):
    pixels = np.random.default_rng(1).normal(size=(SIDE * PATCH, SIDE * PATCH, 3))
    expected = plain_forward(safetensors.load_file(checkpoint / "model.safetensors"), pixels)
    found = forward(load_network(str(checkpoint)), pixels, capacity=12)
    np.testing.assert_allclose(found, expected, atol=1e-4)


def test_the_real_weights_give_the_numbers_of_transformers():
    try:
        network = load_network(DinoV2().weights)
    except (ImportError, OSError) as error:
        pytest.skip(f"needs the pretrained weights: {error}")
    pixels = np.sin(np.arange(56 * 84 * 3) ** 1.5 / 999).reshape(56, 84, 3)
    found = np.array(forward(network, pixels, capacity=30))[:, [0, 11, 23]][..., [0, 100, 383]]
    # From transformers 5.27: hidden_states[-2], and the last layer's keys for it.
    hidden = [[0.1356, 0.1492, -0.0496], [0.0120, 0.0706, -0.1929], [0.1410, 0.1356, -0.3294]]
    keys = [[3.5423, 0.9380, -1.7571], [3.5290, 0.1556, -1.3168], [3.8352, 0.2622, -1.9081]]
    np.testing.assert_allclose(found, [hidden, keys], atol=5e-4)


def test_every_shape_is_covered_by_one_compiled_block(extractor):
    compiled = transformer._block._cache_size()
    for height, width in [(60, 80), (80, 60), (5, 400), (400, 5), (33, 33)]:
        image = data.astronaut()[:height, :width]
        regions, descriptors = extractor.extract(image)
        assert descriptors.shape == (12, 5)
        assert descriptors.dtype == np.float32
        if min(height, width) > 5:
            assert localize(image, regions, np.ones(12), crf=None).all()
    assert transformer._block._cache_size() == compiled


def test_descriptors_are_uncorrelated_on_the_training_images(extractor):
    found = np.vstack([extractor.extract(image)[1] for image in (data.chelsea(), data.coffee())])
    np.testing.assert_allclose(found.mean(axis=0), 0, atol=1e-5)
    np.testing.assert_allclose(np.corrcoef(found.T), np.eye(5), atol=1e-4)


def test_one_cached_copy_serves_every_training_set(checkpoint, tmp_path, monkeypatch):
    images = [data.chelsea(), data.coffee(), np.zeros((50, 50, 3), np.uint8)]

    def describe(images, cache_dir):
        features = DinoV2(checkpoint, num_patches=12, num_components=5)
        return Extraction(cache_dir=cache_dir).fit_extract(features, images)

    expected = describe(images[1:], None)
    describe(images, tmp_path)
    monkeypatch.setattr("bkm_jax.vision.dinov2.forward", None)
    np.testing.assert_equal(describe(images[1:], tmp_path), expected)


def test_other_weights_of_the_same_name_are_refused_until_a_new_fit(checkpoint, tmp_path):
    weights = shutil.copytree(checkpoint, tmp_path / "weights") / "model.safetensors"
    images, extraction = [data.chelsea(), data.coffee()], Extraction(cache_dir=tmp_path / "cache")
    features = DinoV2(weights.parent, num_patches=12, num_components=5)
    before = extraction.fit_extract(features, images)
    assert features.checksum == hashlib.sha256(weights.read_bytes()).hexdigest()

    safetensors.save_file({k: v**2 for k, v in safetensors.load_file(weights).items()}, weights)
    load_network.cache_clear()
    with pytest.raises(ValueError, match=f"^The weights.*not {features.checksum}"):
        extraction.extract(features, images)
    moved = pickle.loads(pickle.dumps(features))
    moved.weights = checkpoint
    np.testing.assert_equal(extraction.extract(moved, images), before)
    after = extraction.fit_extract(features, images)
    np.testing.assert_equal(after, Extraction().fit_extract(features, images))
    assert np.abs(after[0][1] - before[0][1]).max() > 0.1


@pytest.mark.parametrize("is_served", [True, False])
def test_the_pinned_revision_is_asked_for_first(checkpoint, monkeypatch, is_served):
    hub, given = pytest.importorskip("huggingface_hub"), []

    def download(source, name, revision):
        if revision and not is_served:
            raise OSError("404")
        given.append(revision)
        return checkpoint / name

    monkeypatch.setattr(hub, "try_to_load_from_cache", lambda *_, **__: None)
    monkeypatch.setattr(hub, "hf_hub_download", download)
    assert load_network.__wrapped__(DinoV2().weights).patch_size == PATCH
    assert given == ["ed25f3a31f01632728cabb09d1542f84ab7b0056" if is_served else None] * 2


def test_colour_is_seen_only_on_request(extractor):
    image = data.chelsea()
    grey = np.asarray(Image.fromarray(image).convert("L").convert("RGB"))
    np.testing.assert_array_equal(extractor.extract(image)[1], extractor.extract(grey)[1])
    seeing = pickle.loads(pickle.dumps(extractor))
    seeing.color = True
    assert np.abs(seeing.extract(image)[1] - seeing.extract(grey)[1]).max() > 0.01


def test_blank_and_tiny_images_have_no_regions(extractor, checkpoint):
    images = [np.full((50, 50, 3), 90, np.uint8), data.chelsea()[:2, :2]]
    for image in images:
        regions, descriptors = extractor.extract(image)
        assert (regions.size, descriptors.shape) == (0, (0, 5))
    with pytest.raises(ValueError, match="blank or tiny"):
        DinoV2(checkpoint).fit(images)


def test_mistakes_are_named(checkpoint, tmp_path, monkeypatch):
    images = [data.chelsea()]
    with pytest.raises(ValueError, match="Call fit"):
        DinoV2(checkpoint).extract(images[0])
    with pytest.raises(ValueError, match="num_patches"):
        DinoV2(num_patches=0)
    with pytest.raises(ValueError, match="at most 16"):
        DinoV2(checkpoint, num_patches=12).fit(images)
    with pytest.raises(FileNotFoundError, match=r"config\.json"):
        DinoV2(tmp_path).fit(images)
    shutil.copy(checkpoint / "config.json", tmp_path)
    (tmp_path / "model.safetensors").write_text("half a download")
    with pytest.raises(ValueError, match="damaged"):
        DinoV2(tmp_path).fit(images)
    monkeypatch.setitem(sys.modules, "safetensors", None)
    with pytest.raises(ImportError, match=r"bkm_jax\[dinov2\]"):
        DinoV2(tmp_path).fit(images)


def test_a_checkpoint_with_a_head_gives_the_same_network(checkpoint, tmp_path):
    arrays = safetensors.load_file(checkpoint / "model.safetensors")
    arrays = {f"dinov2.{name}": values for name, values in arrays.items()}
    safetensors.save_file(arrays | {"classifier.bias": np.ones(2)}, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_bytes((checkpoint / "config.json").read_bytes())
    ours, theirs = (load_network(str(folder)) for folder in (tmp_path, checkpoint))
    np.testing.assert_array_equal(ours.blocks[-1]["key"][0], theirs.blocks[-1]["key"][0])


def test_another_model_is_refused_before_its_weights_are_fetched(tmp_path, monkeypatch):
    hub, asked = pytest.importorskip("huggingface_hub"), []
    (config := tmp_path / "config.json").write_text('{"model_type": "vit"}')
    monkeypatch.setattr(hub, "try_to_load_from_cache", lambda *_, **__: None)
    monkeypatch.setattr(hub, "hf_hub_download", lambda _, name, **__: asked.append(name) or config)
    with pytest.raises(ValueError, match="not a supported checkpoint"):
        load_network("some/vit")
    assert asked == ["config.json"]
