"""Folders with one file a bag."""

import h5py
import numpy as np
import pandas as pd
import pytest

from bkm_jax.io import DataFileError, DataFileWarning, read_bags

pytestmark = pytest.mark.filterwarnings("error::bkm_jax.io.DataFileWarning")

FEATURES = np.arange(24, dtype=np.float16).reshape(4, 3, 2) / 4
COORDS = np.array([[0, 0], [256, 0], [0, 256]])
TABLE = "case_id,slide_id,label\np,s0.svs,normal\np,s1,tumor\nq,s2.svs,normal\nr,s3,tumor\n"


def write(path, features, coords=COORDS):
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".h5":
        with h5py.File(path, "w") as file:
            file["features"], file["coords"] = features, coords
            file["coords"].attrs["patch_size_level0"] = 256
    elif path.suffix == ".npz":
        np.savez(path, features=features, coords=coords)
    elif path.suffix == ".csv":
        table = pd.DataFrame(features.astype(float), columns=["u", "v"])
        table.assign(x=coords[:, 0], y=coords[:, 1]).to_csv(path)
    elif path.suffix == ".pt":
        torch = pytest.importorskip("torch")
        torch.save({"features": torch.tensor(features), "coords": torch.tensor(coords)}, path)
    else:
        np.save(path, features)


@pytest.fixture
def cohort(tmp_path):
    for number, features in enumerate(FEATURES):
        write(tmp_path / f"h5_files/s{number}.h5", features)
    (tmp_path / "labels.csv").write_text(TABLE)
    return tmp_path


@pytest.mark.parametrize(
    "form", ["h5_files/{}.h5", "20x/features_uni/{}.h5", "{}.npz", "{}.csv", "pt_files/{}.pt"]
)
def test_layouts(tmp_path, form):
    for number, features in enumerate(FEATURES):
        write(tmp_path / form.format(f"s{number}"), features)
    (tmp_path / "cases.csv").write_text(TABLE)
    data = read_bags(tmp_path, labels="cases.csv")
    assert (data.ids, data.groups.tolist()) == (["s0", "s1", "s2", "s3"], list("ppqr"))
    assert data.labels.tolist() == ["normal", "tumor"] * 2
    np.testing.assert_array_equal(list(data), FEATURES)
    np.testing.assert_array_equal(data[2:].coords, [COORDS] * 2)


def test_torchmil(tmp_path):
    for number, features in enumerate(FEATURES):
        beside = {"labels": [number % 2], "patch_labels": [0, 0, number % 2], "coords": COORDS}
        for folder, values in (beside | {"features": features}).items():
            write(tmp_path / folder / f"s{number}.npy", np.array(values))
    for data in read_bags(tmp_path), read_bags(tmp_path / "features"):
        assert data.labels.tolist() == [0, 1, 0, 1] and data.instance_labels[1].tolist() == [
            0,
            0,
            1,
        ]
        assert data.coords[3].tolist() == COORDS.tolist() and data[3].dtype == np.float16


def test_features_stay_on_disk_until_they_are_used(cohort):
    data = read_bags(cohort)
    (cohort / "h5_files/s0.h5").unlink()
    assert repr(data) == "BagFile(4 unlabelled bags, 12 instances, 2 features)"
    assert data[[0, 3]][1].tolist() == FEATURES[3].tolist()
    with pytest.raises(DataFileError, match="s0.h5"):
        data[0]


def test_strays_are_listed_by_name(cohort):
    (cohort / "labels.csv").write_text(TABLE.replace("s1,", "s9,").replace("s3,tumor", "s3,"))
    with pytest.warns(DataFileWarning) as caught:
        assert read_bags(cohort, labels="labels.csv").ids == ["s0", "s2"]
    first, second = (str(one.message) for one in caught)
    assert "labels with no slide: 's9'." in first and "no label: 's1', 's3'." in second


@pytest.mark.parametrize(
    "text",
    [
        ",train,val,test\n0,s0,s2,s1\n1,s3,,\n",
        ",train,val,test\ns0,True,False,False\ns1,False,False,True\ns2,False,True,False\n"
        "s3,True,False,False\n",
    ],
)
def test_clam_s_splits(cohort, text):
    (cohort / "splits_0.csv").write_text(text)
    with pytest.warns(DataFileWarning, match="'p' are in more than one split"):
        data = read_bags(cohort, labels="labels.csv", splits="splits_0.csv")
    assert data.splits.tolist() == ["train", "test", "validation", "train"]


def test_a_slide_with_no_patches_is_named_and_left_out(cohort):
    write(cohort / "h5_files/s2.h5", np.zeros((0, 2)), COORDS[:0])
    with pytest.warns(DataFileWarning, match="no patches: 's2'"):
        data = read_bags(cohort, labels="labels.csv")
    assert (data.ids, data.groups.tolist()) == (["s0", "s1", "s3"], list("ppr"))
    assert data.labels.tolist() == ["normal", "tumor", "tumor"]
    for number in 0, 1, 3:
        (cohort / f"h5_files/s{number}.h5").unlink()
    with pytest.raises(DataFileError, match="s2.h5: .*no patches"):
        read_bags(cohort)


def truncate(path):
    path.write_bytes(path.read_bytes()[:900])


def without_features(path):
    with h5py.File(path, "a") as file:
        del file["features"]


def declare_a_terabyte(path):
    with h5py.File(path, "w") as file:
        file.create_dataset("features", (2**37, 2), "f4", chunks=(1024, 2))


def link_elsewhere(path):
    with h5py.File(path, "w") as file:
        file["features"] = h5py.ExternalLink("s0.h5", "features")


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (truncate, "not a readable h5"),
        (without_features, "no 'features', only 'coords'"),
        (link_elsewhere, "no 'features'"),
        (declare_a_terabyte, "`max_bytes`"),
        (lambda path: write(path, np.zeros((3, 5))), "5 features, but 's0.h5' has 2"),
        (lambda path: write(path, FEATURES[0], COORDS[:2]), "coords has shape"),
    ],
)
def test_a_faulty_slide_is_named(cohort, spoil, words):
    spoil(cohort / "h5_files/s2.h5")
    with pytest.raises(DataFileError, match=f"s2.h5: .*{words}"):
        read_bags(cohort, labels="labels.csv")
