"""Classify and localise on the nine image tasks, with the recognizer's defaults.

    python -m experiments.recognition [--quick] [--tasks wildcats ...] [--features combo ...]

Training uses no masks, and one chain of 300 sweeps. Each row is stored as it is finished, so an
interrupted run carries on where it stopped. Delete `cache/recognition` after changing the library.
"""

import argparse
import json
import time
from typing import Any

import joblib
import pandas as pd

from bkm_jax.io import atomic_write
from bkm_jax.vision import ObjectRecognizer
from bkm_jax.vision.extraction import Extraction
from bkm_jax.vision.images import load_mask
from bkm_jax.vision.metrics import equal_error_accuracy, pixel_roc
from bkm_jax.vision.recognizer import default_model
from bkm_jax.vision.sift_features import DETECTORS, SiftFeatures
from experiments.data import CACHE, RESULTS
from experiments.image_tasks import CALTECH_UIUC, GRAZ, Split, read_split
from experiments.translation import TranslationModel

FEATURES = CACHE / "features"
# The paper's baseline uses Harris-Laplace regions; the second gets the same regions as combo.
BASELINES = {"translation": "harris_laplace", "translation_combo": "combo"}


def make_recognizer(features: str, quick: bool) -> ObjectRecognizer:
    """Return the default recognizer, with one short chain."""
    warmup, samples = (10, 20) if quick else (100, 200)
    model = default_model(features, num_chains=1, num_warmup=warmup, num_samples=samples)
    return ObjectRecognizer(features, model=model, cache_dir=FEATURES, n_jobs=1, progress_bar=False)


def run_recognizer(recognizer: ObjectRecognizer, train: Split, test: Split) -> dict[str, Any]:
    """Measure classification and, where test images have masks, localisation."""
    # Fill the cache first, so that the time is that of learning alone.
    Extraction(cache_dir=FEATURES, n_jobs=1).fit_extract(
        SiftFeatures(DETECTORS[str(recognizer.features)]), train.images
    )
    start = time.process_time()
    recognizer.fit(train.images, train.labels, all_object=train.all_object)
    row: dict[str, Any] = {"fit_cpu_seconds": time.process_time() - start}
    row["pooling"] = recognizer.model_.pooling_
    row["accuracy"] = equal_error_accuracy(test.labels, recognizer.decision_function(test.images))
    annotated = [pair for pair in zip(test.images, test.masks, strict=True) if pair[1] is not None]
    for crf, suffix in ((False, "regions"), (True, "crf")) if annotated else ():
        curve = pixel_roc(
            (recognizer.localize(image, crf=crf) for image, _ in annotated),
            (load_mask(mask) for _, mask in annotated if mask),
        )
        row[f"pixel_auc_{suffix}"] = curve.auc
        row[f"pixel_precision_{suffix}"] = curve.precision_at_equal_error
    return row


def run_baseline(features: str, train: Split, test: Split) -> dict[str, float]:
    """Measure the machine translation model on the same descriptors."""
    extraction = Extraction(cache_dir=FEATURES, n_jobs=1)
    extractor = SiftFeatures(DETECTORS[features])
    bags = [descriptors for _, descriptors in extraction.fit_extract(extractor, train.images)]
    start = time.process_time()
    model = TranslationModel().fit(bags, train.labels)
    seconds = time.process_time() - start
    scores = model.decision_function([d for _, d in extraction.extract(extractor, test.images)])
    return {"fit_cpu_seconds": seconds, "accuracy": equal_error_accuracy(test.labels, scores)}


def measure(task: str, method: str, quick: bool) -> dict[str, object]:
    """Return one row of results, from the cache if it was measured with the same settings."""
    features = BASELINES.get(method, method)
    recognizer = None if method in BASELINES else make_recognizer(features, quick)
    settings = recognizer and recognizer.get_params() | {"cache_dir": None}
    key = joblib.hash((repr(settings), repr(SiftFeatures(DETECTORS[features])), quick))
    path = CACHE / "recognition" / f"{task}-{method}-{key[:10]}.json"
    if not path.exists():
        train, test = (read_split(task, split, 6 if quick else None) for split in ("train", "test"))
        if recognizer is None:
            row = run_baseline(features, train, test)
        else:
            row = run_recognizer(recognizer, train, test)
        path.parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(path, "w") as file:
            json.dump(row, file)
    return {"task": task, "method": method, **json.loads(path.read_text())}


def main() -> None:
    tasks, methods = [*CALTECH_UIUC, *GRAZ], ["combo", *BASELINES, *list(DETECTORS)[:3]]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="a few images of two tasks")
    parser.add_argument("--tasks", nargs="+", choices=tasks)
    parser.add_argument("--features", nargs="+", choices=methods)
    arguments = parser.parse_args()
    quick = arguments.quick

    rows = []
    for method in arguments.features or (["log", "translation"] if quick else methods):
        for task in arguments.tasks or (["wildcats", "graz_bikes"] if quick else tasks):
            rows.append(measure(task, method, quick))
            print(pd.DataFrame(rows[-1:]).round(3).to_string(header=False, index=False), flush=True)
    table = pd.DataFrame(rows)
    accuracy = table.pivot_table("accuracy", "task", "method", sort=False)
    if set(CALTECH_UIUC) <= set(accuracy.index):
        accuracy.loc["mean, Caltech and UIUC"] = accuracy.loc[list(CALTECH_UIUC)].mean()
    print("\nAccuracy at equal error", accuracy.round(3).to_string(), sep="\n")
    pixels = table.set_index(["task", "method"]).filter(like="pixel").dropna()
    if not pixels.empty:
        print("\nLocalisation", pixels.round(3).to_string(), sep="\n")
    if not (quick or arguments.tasks or arguments.features):
        RESULTS.mkdir(exist_ok=True)
        table.round(4).to_csv(RESULTS / "recognition.csv", index=False)


if __name__ == "__main__":
    main()
