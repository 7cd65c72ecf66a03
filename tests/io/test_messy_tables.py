"""A table as people save it reads like a clean one, or the message says where and why not."""

import gzip
import pickle

import numpy as np
import openpyxl
import pandas as pd
import pytest

from bkm_jax.io import DataFileError, DataFileWarning, read_bags

pytestmark = pytest.mark.filterwarnings("error::bkm_jax.io.DataFileWarning")

CLEAN = (
    "bag,label,width,depth\n007,yes,1.5,1200.5\ncafé,no,7.75,9\n007,yes,-0.5,4\nNA,no,0.125,2.5\n"
)
GERMAN = CLEAN.replace(",", ";").replace(".", ",")
ROWS = [line.split(",") for line in CLEAN.splitlines()]


def assert_clean(data):
    assert data.ids == ["007", "café", "NA"]
    assert data.labels.tolist() == [1, 0, 0]
    assert [name.lower() for name in data.feature_names] == ["width", "depth"]
    expected = [[[1.5, 1200.5], [-0.5, 4]], [[7.75, 9]], [[0.125, 2.5]]]
    assert [bag.tolist() for bag in data.bags] == expected
    assert [rows.tolist() for rows in data.rows] == [[0, 2], [1], [3]]


SAVED = {
    "clean": CLEAN,
    "decimal commas": GERMAN,
    "thousands points": GERMAN.replace("1200", "1.200"),
    "thousands spaces": GERMAN.replace("1200", "1\u202f200"),
    "thousands commas": CLEAN.replace("1200.5", '"1,200.5"'),
    "quoted decimal commas": '"' + GERMAN.strip().replace(";", '","').replace("\n", '"\n"') + '"',
    "tabs": CLEAN.replace(",", "\t"),
    "bars": CLEAN.replace(",", "|"),
    "aligned with spaces": CLEAN.replace(",", "   "),
    "spaces around cells": CLEAN.replace(",", " , "),
    "quoted after a space": "\n".join(", ".join(f'"{cell}"' for cell in row) for row in ROWS),
    "utf-8 mark": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.replace(",", "\t").encode("utf-16"),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "gzip": gzip.compress(GERMAN.encode()),
    "title": "Samples of May, all sites\n\n" + CLEAN,
    "padded title": "Samples;;;\nRows;4;;\n;;;\n" + GERMAN,
    "title with a familiar word": "Name,Study 4\nDate,2024\n" + CLEAN,
    "sep line": "sep=;\n" + GERMAN,
    "empty rows": CLEAN.replace("\ncafé", "\n\n  \n,,,\ncafé") + ",,,\n\n",
    "trailing separators": CLEAN.replace("\n", ",\n"),
    "letter case": CLEAN.replace("bag,label,width", "Bag ID,LABEL,Width").replace("yes", "Yes", 1),
    "separate accents": CLEAN.replace("é", "e\u0301"),
    "minus sign": CLEAN.replace("-", "−"),
    "numpy header": "# " + CLEAN,
    "pandas index": "\n".join(f"{i or ''},{line}" for i, line in enumerate(CLEAN.split())),
    "code fence": f"```csv\n{CLEAN}```\n",
}


@pytest.mark.parametrize("name", SAVED)
def test_saved_forms_read_like_the_clean_file(save, name):
    assert_clean(read_bags(save(SAVED[name])))


def test_windows_encodings(save):
    with pytest.warns(DataFileWarning, match="Windows-1252"):
        assert_clean(read_bags(save(CLEAN.encode("cp1252"))))
    path = save("bag,x\nпроба,1\n".encode("cp1251"))
    assert read_bags(path, encoding="cp1251").ids == ["проба"]


@pytest.mark.parametrize(
    ("positive", "negative"),
    [("1", "0"), ("+1", "-1"), ("1.0", "0.0"), ("1E+00", "0E+00"), ("TRUE", "false"), ("Y", "n"),
     ("Positive", "NEGATIVE")],
)  # fmt: skip
def test_binary_labels(save, positive, negative):
    assert_clean(read_bags(save(CLEAN.replace("yes", positive).replace("no", negative))))


@pytest.mark.parametrize(
    ("cells", "expected"),
    [("Cat cat dog", "Cat Cat dog"), ("1 2 2.0", "1 2 2"), ("N N N", "N N N")],
)
def test_other_labels_stay_strings(save, cells, expected):
    rows = [f"{bag},{label},0.5" for bag, label in zip("abc", cells.split(), strict=True)]
    assert read_bags(save("\n".join(["bag,class,x", *rows]))).labels.tolist() == expected.split()


@pytest.mark.parametrize(
    ("text", "line", "column", "words"),
    [
        (CLEAN.replace("7.75,9", ","), 3, "width", "every value is missing"),
        (CLEAN.replace("7.75", "#DIV/0!"), 3, "width", "missing"),
        (CLEAN.replace("7.75", "inf"), 3, "width", "finite"),
        (CLEAN.replace("1.5", "about 1.5"), 2, "width", "about 1.5"),
        (CLEAN.replace("7.75", '"7,75"'), 3, "width", "one decimal mark"),
        ("Title\n\n" + CLEAN.replace("\nNA,no,0.125", "\n\nNA,no,#REF!"), 8, "width", "missing"),
        (CLEAN.replace("café", '"a\nb"').replace("-0.5", "x"), 5, "width", "finite"),
        (CLEAN.replace("yes,-", "no,-"), 4, "label", "'yes' on line 2"),
        (CLEAN.replace("café,no", "café,"), 3, "label", "missing"),
        (CLEAN.replace("café", ""), 3, "bag", "missing"),
        (CLEAN.replace(",9", ""), 3, None, "3 cells"),
        (CLEAN.replace("7.75", "7,75"), 3, None, "5 cells"),
        (CLEAN.replace(",9", ',"9'), 3, None, "never ends"),
        (CLEAN + "Total,,8.875,1216\n", 6, "bag", "totals"),
        ("bag;x\na;1,234\na;5\n", 2, "x", "`decimal`"),
        ("bag;x\na;5\na;1.234\n", 3, "x", "`decimal`"),
        ("bag,x,mass\na,1,5 kg\na,2,7 kg\n", 2, "mass", "5 kg"),
        ("bag,label,x\na,0,1\nb,1,2\nc,l,3\n", 4, "label", "among the labels"),
        ("bag,label,x\na,0.3,1\n", 2, "label", "proportion"),
        ("bag,proportion,x\na,30,1\n", 2, "proportion", "25%"),
        ("bag,instance_label,x\na,1,1\na,2,1\n", 3, "instance_label", "instance label"),
        ("bag,x,x\na,1,2\n", None, None, "2 columns are called 'x'"),
        ("bag,,x\na,1,2\n", None, None, "no name"),
        ("slide_id,patient_id,x\na,b,2\n", None, None, "`bag_column`"),
        ("bag,label,class,x\na,1,1,2\n", None, None, "`label_column`"),
        ("u,v\n1,2\n", None, None, "`bag_column`"),
        ("bag,label\na,1\n", None, None, "features"),
        ("bag,label,x\n", None, None, "no rows"),
        ("\n\n", None, None, "empty"),
        ("0,0,1.5\n1,1,2.5\n", 1, None, "no header"),
        ("0,1,2,3,4\n1,7,0.5,0.5,0.5\n", 1, None, "numbers the columns"),
    ],
)
def test_faults_are_placed(save, text, line, column, words):
    with pytest.raises(DataFileError) as caught:
        read_bags(path := save(text))
    error = pickle.loads(pickle.dumps(caught.value))
    assert (error.line, error.column) == (line, column)
    assert str(error).startswith(str(path) + (f", line {line}" if line else ""))
    assert words in str(error)


@pytest.mark.parametrize(("cell", "line"), [("#NUM!", 202), ("inf", 202), ("1;2", 202)])
def test_a_fault_far_down_is_placed(save, cell, line):
    with pytest.raises(DataFileError, match=f"line {line}, column 'x'"):
        read_bags(save("bag,x\n" + "a,0.5\n" * 200 + f"a,{cell}\na,1\n"))


def test_the_decimal_mark_is_one_for_the_whole_file(save):
    path = save("bag;x;z\n" + "a;1.234;5\n" * 2500 + "a;1.234;0,5\n")
    assert read_bags(path).bags[0][-1].tolist() == [1234, 0.5]
    path = save("bag;x\na;1,234\n")
    assert read_bags(path, decimal=",").bags[0].item() == 1.234
    assert read_bags(path, decimal=".").bags[0].item() == 1234


def test_ids_that_look_like_numbers_keep_their_spelling(save):
    path = save("lot,x\n1.10,0.5\n1.1,0.5\n01,0.5\n1,0.5\n")
    for column in ("LOT", 0):
        assert read_bags(path, bag_column=column).ids == ["1.10", "1.1", "01", "1"]


@pytest.mark.parametrize(
    "text",
    [
        "1,5,0.5,0\n1,5,1.5,0\n0,6,2.5,0\n0,7,3.5,0\n",
        "5,1,0.5,0\n5,1,1.5,0\n6,-1,2.5,0\n7,-1,3.5,0\n",
        "5,0.5,0,patient\n5,1.5,0,patient\n6,2.5,0,well\n7,3.5,0,well\n",
        "5,a+1,0.5,0,1.,\n5,a+2,1.5,0,1.,\n6,1e5,2.5,0,0.,\n7,c+1,3.5,0,0.,\n",
    ],
)
def test_layouts_without_a_header(save, text):
    data = read_bags(save(text))
    assert (data.ids, data.feature_names) == (["5", "6", "7"], None)
    assert data.labels.tolist() in ([1, 0, 0], ["patient", "well", "well"])
    assert [bag.tolist() for bag in data.bags] == [[[0.5, 0], [1.5, 0]], [[2.5, 0]], [[3.5, 0]]]


def test_numpy_savetxt(tmp_path):
    np.savetxt(tmp_path / "a.txt", [[1, 11, 0.5], [1, 11, 1.5], [0, 12, 2.5]])
    data = read_bags(tmp_path / "a.txt")
    assert (data.labels.tolist(), data.bags[0].tolist()) == ([1, 0], [[0.5], [1.5]])


def test_ids_labels_and_row_numbers_are_not_features(save):
    path = save(
        "Unnamed: 0,bag,instance_id,bag_label,target,PatientID,fold,notes,x,y,refractive_index\n"
        "0,a,1,1,1,33,0,fine,0.5,2,1.3\n1,a,2,1,0,33,0,,1.5,3,1.4\n"
    )
    with pytest.warns(DataFileWarning, match="'target', 'PatientID', 'notes'"):
        assert read_bags(path).feature_names == ["x", "y", "refractive_index"]
    data = read_bags(path, feature_columns=["y", "target"], group_column="fold")
    assert (data.bags[0].tolist(), data.groups.tolist()) == ([[2, 1], [3, 0]], ["0"])


@pytest.mark.parametrize(
    ("values", "words"),
    [("123456", "counts the rows"), ("445566", "counts the bags"), ("997777", "repeats the label")],
)
def test_telltale_values_are_reported(save, values, words):
    path = save(
        "bag,label,x,z\n" + "".join(map("{},{},0.5,{}\n".format, "aabbcc", "110000", values))
    )
    with pytest.warns(DataFileWarning, match=f"'z' {words}"):
        read_bags(path)
    assert read_bags(path, ignore_columns=["z"]).feature_names == ["x"]


def test_doubtful_bags_and_labels_are_reported(save):
    with pytest.warns(DataFileWarning, match="'sick' looks like a label"):
        read_bags(save("bag,sick\na,1\na,1\nb,0\nb,0\nb,0\n"))
    with pytest.warns(DataFileWarning, match="its own bag"):
        read_bags(save("id,x\na,1\nb,2\n"))
    with pytest.warns(DataFileWarning, match="'a' and 'A'"):
        read_bags(save("bag,x\na,1\nA,2\n"))


def test_a_measurement_is_never_dropped_in_silence(save):
    with pytest.warns(DataFileWarning, match="left out 'index'"):
        assert read_bags(save("bag,index,NO\na,0.5,3\n")).feature_names == ["NO"]
    with pytest.raises(DataFileError, match="no name"):
        read_bags(save(",bag,x\n0.5,a,1\n"))


def test_optional_columns(save):
    path = save(
        "slide;patient;proportion;instance label;x;wet\n"
        "a;01;25%;1;0,5;True\nb;02;;-1;1;False\na;01;0,25;;2;False\na;01;0,25;0;3;True\n"
    )
    data = read_bags(path, group_column="patient")
    assert (data.ids, data.labels, data.groups.tolist()) == (["a", "b"], None, ["01", "02"])
    np.testing.assert_equal(data.proportions, [0.25, np.nan])
    np.testing.assert_equal(data.instance_labels, [[1, np.nan, 0], [np.nan]])
    assert data.lines[0].tolist() == [2, 4, 5]
    assert data.named_bags()[0].to_dict("list") == {"x": [0.5, 2, 3], "wet": [1, 0, 1]}


def test_prediction_passes_over_labels_with_gaps(save):
    data = read_bags(save(CLEAN.replace("café,no", "café,")), read_labels=False)
    assert (data.labels, data.feature_names) == (None, ["width", "depth"])


def test_workbook(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["Notes on the study"])
    page = book.create_sheet("May")
    for row in [["Samples"], [], ROWS[0], [7, True, 1.5, "1200.5"], *ROWS[2:]]:
        page.append([None, *row])
    page["B4"].number_format = "000"
    book.save(path := tmp_path / "a.xlsx")
    assert_clean(data := read_bags(path))
    assert data.lines[0].tolist() == [4, 6]

    book.copy_worksheet(page)["D5"] = None
    book.save(path)
    with pytest.raises(DataFileError, match="`sheet` to one of"):
        read_bags(path)
    assert_clean(read_bags(path, sheet="may"))
    with pytest.warns(DataFileWarning, match="row 5, column 'width'"):
        read_bags(path, sheet="May Copy")


def test_parquet_with_a_column_of_embeddings(tmp_path):
    frame = pd.DataFrame({"bag": [3, 3], "label": True, "e": [[1.5, 2], [3, 4]]}, index=[9, 4])
    frame.to_parquet(path := tmp_path / "a.parquet")
    data = read_bags(path)
    assert (data.feature_names, data.bags[0].tolist()) == (["e_0", "e_1"], [[1.5, 2], [3, 4]])
    frame.assign(e=[[1.5, 2], [3]]).to_parquet(path)
    with pytest.raises(DataFileError, match="row 2, column 'e'"):
        read_bags(path)
