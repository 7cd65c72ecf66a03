"""The bags that the sampler's benchmarks run on."""

import os
from typing import NamedTuple

import numpy as np

from experiments.bag_tasks import NUM_FOLDS, read_bag_set
from experiments.data import CACHE

BAG_SIZE, WIDTH = 100, 128


class Workload(NamedTuple):
    """Bags to train on, and others to predict."""

    bags: list[np.ndarray]
    labels: np.ndarray
    held_out: list[np.ndarray]
    source: str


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


def all_folds_but_one(name: str, num_folds: int = NUM_FOLDS) -> Workload:
    data = read_bag_set(name, num_folds)
    train = data.select(data.folds != 0)
    return Workload(train.bags, train.labels, data.select(data.folds == 0).bags, name)


def synthetic(num_bags: int) -> Workload:
    return Workload(*synthetic_bags(num_bags), synthetic_bags(40, seed=1)[0], "synthetic")


def with_large_bag(size: int) -> Workload:
    """Return 40 synthetic bags, and one more positive bag of `size` instances."""
    bags, labels, held_out, source = synthetic(40)
    large = np.concatenate(synthetic_bags(2 * size // BAG_SIZE, seed=2)[0][1::2])
    return Workload([*bags, large], np.append(labels, 1), held_out, source)


def paper_sized_bags() -> Workload:
    """Return 850 bags of about 85,000 vectors in all: SIFT if BKM_DATA is set, else synthetic."""
    if not os.environ.get("BKM_DATA"):
        return synthetic(850)
    path = CACHE / "airplanes_950.npz"
    if not path.exists():
        from bkm_jax.vision.extraction import Extraction
        from bkm_jax.vision.sift_features import DETECTORS, SiftFeatures
        from experiments.image_tasks import read_split

        def of_class(task: str, label: int) -> list:
            splits = [read_split(task, name) for name in ("train", "test")]
            return [one.images[i] for one in splits for i in np.flatnonzero(one.labels == label)]

        planes, sift = of_class("airplanes", 1), SiftFeatures(DETECTORS["log"])
        extraction = Extraction(cache_dir=CACHE / "features")
        found = extraction.fit_extract(sift, planes[:400] + of_class("airplanes", 0)[:450])
        # No backgrounds are left to hold out, so motorbikes stand in for them.
        found += extraction.extract(sift, planes[400:450] + of_class("motorbikes", 1)[:50])
        sizes = [len(descriptors) for _, descriptors in found]
        np.savez(path, X=np.concatenate([d for _, d in found]), sizes=sizes)
    stored = np.load(path)
    bags = np.split(stored["X"], np.cumsum(stored["sizes"])[:-1])
    return Workload(bags[:850], (np.arange(850) < 400).astype(int), bags[850:], "SIFT")
