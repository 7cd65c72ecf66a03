import pytest

from bkm_jax.io import DataFileError, read_image_table

TEXT = "image,label,split,mask,all_object\npics/a.png,1,train,pics/m.png,1\npics/b.png,0,test,,0\n"


@pytest.fixture(autouse=True)
def pictures(tmp_path):
    (tmp_path / "pics").mkdir()
    for name in ("a.png", "b.png", "m.png", "e\u0301 1.png"):
        (tmp_path / "pics" / name).touch()


@pytest.mark.parametrize(
    "text",
    [
        TEXT,
        "My pictures\r\n\r\nFile Name;Class;Split;Mask;All object\r\n"
        "pics\\a.png;Yes;Training;.\\pics\\m.png;TRUE\r\n;;;;\r\npics\\b.png;no;TEST;n/a;\r\n",
    ],
)
def test_paths_are_relative_to_the_table(save, tmp_path, text):
    table = read_image_table(save(text))
    assert table.images == [tmp_path / "pics/a.png", tmp_path / "pics/b.png"]
    assert table.masks == [tmp_path / "pics/m.png", None]
    assert (table.labels.tolist(), table.all_object.tolist()) == ([1, 0], [True, False])
    test = table.select("test")
    assert (test.images, test.labels.tolist(), test.masks) == (table.images[1:], [0], [None])


def test_only_the_image_column_is_needed(save):
    table = read_image_table(save("image\npics/a.png\npics/é 1.png\n"))
    assert (table.labels, table.splits, table.masks) == (None, None, [None, None])
    assert len(table.select("train")) == 2
    assert table.images[1].is_file()


def test_named_columns(save):
    path = save("photo,animal,site\npics/a.png,cat,01\npics/b.png,dog,02\n")
    table = read_image_table(path, image_column="photo", label_column="animal", group_column="site")
    assert (table.labels.tolist(), table.groups.tolist()) == (["cat", "dog"], ["01", "02"])
    assert read_image_table(save(TEXT.replace(",0,t", ",,t")), read_labels=False).labels is None


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (TEXT.replace("b.png", "c.png"), "line 3, column 'image': there is no file"),
        (TEXT.replace("m.png", "n.png"), "line 2, column 'mask': there is no file"),
        (TEXT.replace("test", "tset"), "line 3, column 'split'"),
        (TEXT.replace(",0,test", ",,test"), "line 3, column 'label'"),
        (TEXT.replace(",,0", ",,1"), "line 3, column 'all_object'"),
        (TEXT + "pics/a.png,1,test,,0\n", "line 4, column 'split': the same image is on line 2"),
        (TEXT.replace("image", "thing"), "plainly the image"),
    ],
)
def test_faults_are_placed(save, text, words):
    with pytest.raises(DataFileError, match=words):
        read_image_table(save(text))
