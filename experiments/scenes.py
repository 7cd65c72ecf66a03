"""The recognizer on composed scenes, whose objects cover from a five-hundredth of them to a half.

    python -m experiments.scenes [demo] [sizes] [--seed 2]

`demo` scores the model of `bkm demo` on new scenes. `sizes` pastes one kind of object at each size,
and adds faint dents on a plain surface.
"""

from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from PIL import Image
from scipy.ndimage import gaussian_filter
from skimage import data
from sklearn.metrics import roc_auc_score

from bkm_jax.cli.demo import compose_scenes, trained_recognizer
from bkm_jax.vision import ObjectRecognizer
from bkm_jax.vision.metrics import pixel_roc
from experiments.runner import Runner, make_parser, parse_with_parts, start

KINDS = (("face", 0.002), ("face", 0.02), ("face", 0.5), ("dent", 0.002))
_BACKDROPS = ("brick", "chelsea", "coffee", "coins", "moon", "rocket", "grass")
_SHAPE = 480, 640


def scenes(kind: str, share: float, count: int, seed: int) -> tuple[list, np.ndarray, list]:
    """Return scenes, their labels and their masks.

    So that pasting does not give the label away, a scene with no face has another crop in its
    place. Every scene also has such a crop in a corner, so that only the face tells them apart.
    """
    rng, side = np.random.default_rng(seed), int(np.sqrt(share * np.prod(_SHAPE)))
    backdrops = [Image.fromarray(getattr(data, name)()).convert("L") for name in _BACKDROPS]
    crops, images, masks = 255 * data.lfw_subset().reshape(2, 100, 25, 25), [], []
    for label in (labels := np.arange(count) % 2):
        top, left = rng.integers(np.subtract(_SHAPE, side))
        (mask := np.zeros(_SHAPE, bool))[top : top + side, left : left + side] = True
        if kind == "dent":
            image = 128 + 25 * gaussian_filter(rng.normal(size=_SHAPE), 1.5)
            image -= 25 * label * gaussian_filter(1.0 * mask, side / 6)
        else:
            backdrop = backdrops[rng.integers(len(backdrops))]
            corner = 0.3 * rng.random(2) * backdrop.size
            box: Any = (*corner, *(corner + 0.7 * np.array(backdrop.size)))
            image = np.array(backdrop.resize(_SHAPE[::-1], box=box), float)
            for place, is_face in (np.s_[:side, :side], 0), (mask, label):
                crop = Image.fromarray(np.uint8(crops[1 - is_face, rng.integers(100)]))
                image[place] = np.array(crop.resize((side, side))).reshape(image[place].shape)
        images.append(np.uint8(image.clip(0, 255)))
        masks.append(mask & bool(label))
    return images, labels, masks


def measure(recognizer: ObjectRecognizer, images: list, labels: np.ndarray, masks: list) -> dict:
    """Score the labels of some scenes, and the maps of those that show the object."""
    shown = np.flatnonzero(labels)
    maps, truth = [recognizer.localize(images[at]) for at in shown], [masks[at] for at in shown]
    pairs = [(own >= 0.5, mask) for own, mask in zip(maps, truth, strict=True)]
    return {
        "auc": roc_auc_score(labels, recognizer.decision_function(images)),
        "pixel_auc": pixel_roc(maps, truth).auc,
        "iou": np.mean([(found & mask).sum() / (found | mask).sum() for found, mask in pairs]),
        "working_pixels": recognizer.working_pixels_,
    }


def demo(runner: Runner, seed: int) -> pd.DataFrame:
    """Score 30 new scenes with a face, and as many without."""
    row = measure(trained_recognizer(), *compose_scenes(60, range(60, 100), seed))
    return pd.DataFrame([row], pd.Index(["demo"], name="scenes"))


def sizes(runner: Runner, seed: int) -> pd.DataFrame:
    """Train on 80 scenes of each kind, with Laplace, and score 24 new ones."""

    def run(features: str, kind: str, share: float) -> dict:
        settings: dict[str, Any] = {"cache_dir": runner.features, "progress_bar": False}
        recognizer = ObjectRecognizer(features, inference="laplace", **settings)
        recognizer.fit(*scenes(kind, share, 80, seed)[:2])
        return measure(recognizer, *scenes(kind, share, 24, seed + 1))

    keys = [(features, *kind) for features in ("dinov2", "combo") for kind in KINDS]
    rows = {key: runner.step(f"scenes/{key}-{seed}", partial(run, *key)) for key in keys}
    return pd.DataFrame.from_dict(rows, orient="index").rename_axis(["features", "object", "share"])


def main(arguments: list[str] | None = None) -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--seed", type=int, default=2)
    parts = {"demo": demo, "sizes": sizes}
    options = parse_with_parts(parser, parts, arguments)
    runner = start(options)
    for name in options.parts:
        runner.table(f"scenes_{name}", parts[name](runner, options.seed))


if __name__ == "__main__":
    main()
