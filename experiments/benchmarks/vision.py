"""Time the detectors and `localize` against OpenCV's own SIFT, in CPU time at 640 x 480.

    python -m experiments.benchmarks.vision [--quick]

The images are Graz photographs if BKM_DATA is set, and otherwise those that scikit-image ships.
"""

import argparse
import os
import time
from collections.abc import Callable
from functools import partial

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from PIL import Image
from skimage import data
from threadpoolctl import threadpool_limits

from bkm_jax.vision import ObjectRecognizer, SiftFeatures, default_model
from bkm_jax.vision.images import load_image
from bkm_jax.vision.opencv import cv2
from bkm_jax.vision.sift_features import DETECTORS
from experiments.data import RESULTS
from experiments.image_tasks import read_split


def photographs(per_class: int) -> tuple[list[NDArray], NDArray]:
    """Return 640 x 480 images, with labels to fit a recognizer on."""
    if os.environ.get("BKM_DATA"):
        split = read_split("graz_bikes", "train", per_class)
        return [load_image(path) for path in split.images], split.labels
    shipped = [data.astronaut(), data.camera(), data.chelsea(), data.coffee()]
    images = [load_image(Image.fromarray(image).resize((640, 480))) for image in shipped]
    return images, np.array([1, 1, 0, 0])


def cpu_milliseconds(jobs: dict[str, Callable], images: list[NDArray], repeats: int) -> pd.Series:
    """Return each job's mean CPU time an image, the best of several turns after a warm-up."""
    times = np.empty((1 + repeats, len(images), len(jobs)))
    for repeat, index in np.ndindex(times.shape[:2]):
        # Taking turns exposes every job to the same load on the machine.
        for column, job in enumerate(jobs.values()):
            start = time.process_time()
            job(images[index])
            times[repeat, index, column] = time.process_time() - start
    return pd.Series(1000 * times[1:].min(axis=0).mean(axis=0), list(jobs))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="use four images and save nothing")
    quick = parser.parse_args().quick
    images, labels = photographs(2 if quick else 5)
    cv2.setNumThreads(1)

    jobs: dict[str, Callable] = {
        "SIFT.detectAndCompute": partial(cv2.SIFT.create().detectAndCompute, mask=None)
    }
    # The detectors get the full 640 x 480, four times the recognizer's working area.
    for name in ("harris_laplace", "kadir_brady", "log"):
        jobs[name] = SiftFeatures(DETECTORS[name]).fit(images[:2]).extract
    model = default_model(num_chains=1, num_warmup=50, num_samples=200, num_active=200)
    recognizer = ObjectRecognizer(model=model, progress_bar=False).fit(images, labels)
    jobs["localize"] = recognizer.localize

    with threadpool_limits(1):
        milliseconds = cpu_milliseconds(jobs, images, 1 if quick else 2)
    table = pd.DataFrame({"cpu_ms": milliseconds, "ratio": milliseconds / milliseconds.iloc[0]})
    print(table.round(2).to_string())
    if not quick:
        RESULTS.mkdir(exist_ok=True)
        table.round(2).to_csv(RESULTS / "benchmark_vision.csv", index_label="job")


if __name__ == "__main__":
    main()
