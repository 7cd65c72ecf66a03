"""The download script, on archives made here."""

import io
import tarfile
import zipfile

import numpy as np
import pytest
from PIL import Image

from bkm_jax.io import read_image_table
from bkm_jax.vision.images import load_mask
from experiments import download
from experiments.download import SOURCES


def picture(lit_column=0):
    pixels, file = np.zeros((4, 4, 3), np.uint8), io.BytesIO()
    pixels[:, lit_column, 0] = 255
    Image.fromarray(pixels).save(file, "png")
    return file.getvalue()


def tar(files):
    content = io.BytesIO()
    with tarfile.open(fileobj=content, mode="w:gz") as archive:
        for name, data in files.items():
            entry = tarfile.TarInfo(name)
            entry.size = len(data)
            archive.addfile(entry, io.BytesIO(data))
    return content.getvalue()


@pytest.fixture
def offer(tmp_path, monkeypatch):
    """Return a function that points a set's address at a local zip of the given files."""
    monkeypatch.setenv("BKM_DATA", str(tmp_path / "data"))
    monkeypatch.setattr(download, "SOURCES", {})

    def add(name, files, md5=None):
        with zipfile.ZipFile(path := tmp_path / f"{name}.zip", "w") as archive:
            for entry, data in files.items():
                archive.writestr(entry, data)
        download.SOURCES[name] = SOURCES[name]._replace(url=path.as_uri(), md5=md5)

    return add


def test_sets_become_a_task(offer, tmp_path):
    inner = {f"101/{kind}/{n}.jpg": picture() for kind in ("Leopards", "ant") for n in range(3)}
    offer("wildcats", {"all/101.tar.gz": tar(inner), "__MACOSX/._101.tar.gz": b"junk"})
    offer("background", {"a.jpg": picture(), "../b.JPG": picture(), "README": b""})
    download.main([])
    table = read_image_table(tmp_path / "data" / "images" / "wildcats.task.csv")
    assert table.labels.tolist() == [1, 1, 1, 0, 0]
    assert table.select("test").labels.tolist() == [1, 0]
    assert all(path.read_bytes() == picture() for path in table.images)


def test_the_masks_of_an_image_are_joined(offer, tmp_path):
    for name in "graz_bikes", "graz_cars", "graz_people":
        files = {"a.image.png": picture(), "a.mask.0.png": picture(1), "a.mask.1.png": picture(3)}
        offer(name, files | {"b.image.png": picture()})
    download.main([])
    masks = read_image_table(tmp_path / "data" / "images" / "graz_cars.task.csv").masks
    assert load_mask(masks[0])[0].tolist() == [False, True, False, True]
    assert list(masks[1:]) == [None] * 5


def test_one_bad_set_does_not_stop_the_others(offer, tmp_path):
    offer("faces", {"a.jpg": picture()}, md5="0" * 32)
    offer("airplanes", {"a.txt": b""})
    offer("motorbikes", {})
    (tmp_path / "motorbikes.zip").unlink()
    offer("background", {"a.jpg": picture()})
    with pytest.raises(SystemExit, match=r"(?s)faces.*MD5.*airplanes.*by hand.*motorbikes.*copy"):
        download.main([])
    assert [path.name for path in (tmp_path / "data" / "images").iterdir()] == ["background"]
