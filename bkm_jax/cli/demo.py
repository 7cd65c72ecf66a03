"""`bkm demo`: the whole system, on scenes composed from photographs that scikit-image ships."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from PIL import Image
from skimage import data

from bkm_jax.cli.outputs import check_output
from bkm_jax.io.atomic import atomic_write
from bkm_jax.vision import ObjectRecognizer
from bkm_jax.vision.metrics import pixel_roc
from bkm_jax.vision.plots import plot_localization, plot_regions

_BACKDROPS = ("brick", "chelsea", "coffee", "coins", "moon", "rocket", "text")
# A scene's width in pixels. Small scenes keep the demo quick.
_WIDTH = 200
# A scene's height in pixels.
_HEIGHT = 150
# The range of a pasted crop's side in pixels, which is about half of a scene's height.
_CROP_SIDES = (65, 95)
# Faces, of the hundred, that the training scenes use. The test scenes use the rest.
_TRAINING_FACES = 60
# Scenes to learn from. More would be more accurate, and slower.
_TRAINING_SCENES = 320
# Held-out scenes that are classified, for the accuracy.
_TEST_SCENES = 80
# Held-out scenes that are also localized, which takes longer.
_LOCALIZED_SCENES = 20
# Scenes side by side in the figure.
_SHOWN_SCENES = 5


def compose_scenes(
    count: int, crops: range, seed: int
) -> tuple[list[np.ndarray], np.ndarray, list[np.ndarray]]:
    """Return scenes, their labels and their masks. Every other scene has a face.

    The rest have a crop of something else, so that a pasted edge does not give the label away.
    """
    rng = np.random.default_rng(seed)
    backdrops = [Image.fromarray(getattr(data, name)()).convert("L") for name in _BACKDROPS]
    # A hundred faces from Labeled Faces in the Wild, then a hundred crops of their backgrounds.
    pasted = (data.lfw_subset() * 255).astype(np.uint8).reshape(2, 100, 25, 25)
    scenes, labels, masks = [], 1 - np.arange(count) % 2, []
    for label in labels:
        backdrop = backdrops[rng.integers(len(backdrops))]
        zoom = rng.uniform(0.5, 1) * min(backdrop.width / _WIDTH, backdrop.height / _HEIGHT)
        left, top = rng.random(2) * (backdrop.size - zoom * np.array([_WIDTH, _HEIGHT]))
        box = left, top, left + zoom * _WIDTH, top + zoom * _HEIGHT
        scene = backdrop.resize((_WIDTH, _HEIGHT), box=box)
        side = int(rng.integers(*_CROP_SIDES))
        x, y = int(rng.integers(_WIDTH - side)), int(rng.integers(_HEIGHT - side))
        scene.paste(
            Image.fromarray(pasted[1 - label, rng.choice(crops)]).resize((side, side)), (x, y)
        )
        mask = np.zeros((_HEIGHT, _WIDTH), bool)
        mask[y : y + side, x : x + side] = label
        scenes.append(np.asarray(scene))
        masks.append(mask)
    return scenes, labels, masks


def trained_recognizer() -> ObjectRecognizer:
    """Learn from scenes with the training faces, which leaves the other faces for testing."""
    scenes, labels, _ = compose_scenes(_TRAINING_SCENES, range(_TRAINING_FACES), seed=0)
    return ObjectRecognizer(inference="laplace").fit(scenes, labels)


def run_demo(output: Path) -> None:
    check_output(output)
    test, labels, masks = compose_scenes(_TEST_SCENES, range(_TRAINING_FACES, 100), seed=1)
    recognizer = trained_recognizer()
    probabilities = recognizer.predict_proba(test)[:, 1]
    maps = [recognizer.localize(scene) for scene in test[:_LOCALIZED_SCENES]]
    print(f"Trained on {_TRAINING_SCENES} scenes, labelled only 'face' or 'no face'.")
    accuracy = np.mean((probabilities > 0.5) == labels)
    print(f"Held-out accuracy: {accuracy:.3f} on {len(test)} scenes")
    auc = pixel_roc(maps, masks[:_LOCALIZED_SCENES]).auc
    print(f"Pixel ROC AUC: {auc:.3f} on the first {len(maps)} of them")

    figure = Figure(figsize=(2.3 * _SHOWN_SCENES, 5.4), layout="constrained")
    columns = figure.subplots(3, _SHOWN_SCENES).T
    for index, (regions, region_proba) in enumerate(
        recognizer.predict_regions(test[:_SHOWN_SCENES])
    ):
        top, middle, bottom = columns[index]
        top.imshow(test[index], cmap="gray", vmin=0, vmax=255)
        top.set_axis_off()
        top.set_title(f"P(face) = {probabilities[index]:.2f}")
        is_last = index == _SHOWN_SCENES - 1
        plot_regions(test[index], regions, region_proba, colorbar=is_last, ax=middle)
        plot_localization(test[index], maps[index], colorbar=is_last, ax=bottom)
    with atomic_write(output) as file:
        figure.savefig(file, format=output.suffix[1:] or "png", dpi=90)
    print(f"Figure: {output}")
