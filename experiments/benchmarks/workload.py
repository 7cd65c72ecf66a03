"""The bags that the sampler's benchmarks run on."""

import os

import numpy as np

from experiments.data import CACHE

BAG_SIZE, WIDTH = 100, 128


def synthetic_bags(num_bags: int, seed: int = 0) -> tuple[list[np.ndarray], np.ndarray]:
    """Return bags drawn from 400 clusters, of which 60 occur only in the positive bags."""
    rng = np.random.default_rng(0)
    clusters = rng.normal(size=(400, 12)) @ rng.normal(size=(12, WIDTH)) / 12**0.5
    rng, labels = np.random.default_rng([seed, 1]), np.arange(num_bags) % 2
    bags = []
    for label in labels:
        is_positive = rng.random(BAG_SIZE) < 0.3 * label
        members = np.where(is_positive, *rng.integers([[0], [60]], [[60], [400]], (2, BAG_SIZE)))
        noise = 0.5 * rng.normal(size=(BAG_SIZE, WIDTH))
        bags.append((clusters[members] + noise).astype(np.float32))
    return bags, labels


def paper_sized_bags() -> tuple[list[np.ndarray], np.ndarray, str]:
    """Return 850 bags of about 85,000 vectors in all: SIFT if BKM_DATA is set, else synthetic."""
    if not os.environ.get("BKM_DATA"):
        return *synthetic_bags(850), "synthetic"
    path = CACHE / "airplanes_850.npz"
    if not path.exists():
        from bkm_jax.vision.extraction import Extraction
        from bkm_jax.vision.sift_features import DETECTORS, SiftFeatures
        from experiments.image_tasks import read_split

        splits = [read_split("airplanes", name) for name in ("train", "test")]
        images = [image for split in splits for image in split.images]
        labels = np.concatenate([split.labels for split in splits])
        chosen = np.concatenate([np.flatnonzero(labels == c)[:n] for c, n in ((1, 400), (0, 450))])
        extraction = Extraction(cache_dir=CACHE / "features")
        found = extraction.fit_extract(SiftFeatures(DETECTORS["log"]), [images[i] for i in chosen])
        sizes = [len(descriptors) for _, descriptors in found]
        np.savez(path, X=np.concatenate([d for _, d in found]), sizes=sizes, y=labels[chosen])
    stored = np.load(path)
    return np.split(stored["X"], np.cumsum(stored["sizes"])[:-1]), stored["y"], "SIFT"
