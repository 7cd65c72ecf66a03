"""The real files, as their authors published them."""

import numpy as np
import pytest

from bkm_jax.io import read_bags, read_image_table

pytestmark = pytest.mark.filterwarnings("error::bkm_jax.io.DataFileWarning")


@pytest.mark.parametrize(
    "name", ["clean1.data", "musk1.arff", "musk1.csv", "musk1norm.svm", "musk1norm_matlab.mat"]
)
def test_the_five_musk1_files_agree(data_dir, name):
    data = read_bags(data_dir / "bags/as-published" / name)
    with np.load(data_dir / "bags/musk1.npz") as truth:
        features = truth["X"].astype(float)
        assert list(map(len, data.bags)) == np.bincount(truth["bag"]).tolist()
        assert data.labels.tolist() == truth["bag_label"].tolist()
    if "norm" in name:
        features = (features - features.mean(0)) / features.std(0, ddof=1)
    np.testing.assert_allclose(np.vstack(data.bags), features, 0, 1e-6 if "norm" in name else 0)


def test_the_authors_file_equals_its_npz(data_dir):
    data = read_bags(data_dir / "bags/as-published/carhartest.gz")
    truth = read_bags(data_dir / "bags/inria_cars_test.npz")
    np.testing.assert_equal([bag.astype(np.float32) for bag in data.bags], truth.bags)
    np.testing.assert_equal(data.instance_labels, truth.instance_labels)
    assert (data.ids, data.labels.tolist()) == (truth.ids, truth.labels.tolist())
    assert (len(data), data.labels.sum()) == (50, 29)


@pytest.mark.parametrize("name", ["birds", "heart", "musk2", "news_sci_med"])
def test_npz_sets(data_dir, name):
    data = read_bags(data_dir / f"bags/{name}.npz", group_column="bag_fold")
    with np.load(data_dir / f"bags/{name}.npz") as truth:
        np.testing.assert_equal(np.vstack(data.bags), truth["X"])
        np.testing.assert_equal(data.labels, truth["bag_label"])
        np.testing.assert_equal(data.groups.astype(int), truth["bag_fold"])
        if "instance_label" in truth:
            known = np.nan_to_num(np.concatenate(data.instance_labels), nan=-1)
            np.testing.assert_equal(known, truth["instance_label"])


def test_image_task(data_dir):
    table = read_image_table(data_dir / "images/graz_cars.task.csv")
    assert table.labels.sum() == 271
    assert sum(mask is not None for mask in table.masks) == 197
    assert len(table.select("train")) + len(table.select("test")) == len(table)
