"""Cohorts as they are published. Those in `data/cohorts` are made up."""

import json
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import sparse

from bkm_jax.io import DataFileError, DataFileWarning, read_bags

TABLES, TOOLS = (Path(__file__).parents[1] / "data/cohorts" / kind for kind in ("tables", "tools"))
NAMES = [f"s{n:02}" for n in range(24)]
LABELS = [n % 2 for n in range(24)]
PATIENTS = [f"P{n // 2}" for n in range(24)]
SPLITS = ["train"] * 16 + ["test"] * 8


def read(path, **options):
    """Return the bags, and all the warnings as one text."""
    with warnings.catch_warnings(record=True, action="always") as caught:
        data = read_bags(path, **options)
    return data, " ".join(str(one.message) for one in caught if one.category is DataFileWarning)


def by_id(data, name):
    return dict(zip(data.ids, getattr(data, name).tolist(), strict=True))


@pytest.fixture
def cohort(tmp_path):
    """Return a function that writes slides and tables, and reads them back."""

    def write(*tables, names=NAMES, splits=None, **options):
        (tmp_path / "bags").mkdir(exist_ok=True)
        for name in names:
            np.save(tmp_path / "bags" / f"{name}.npy", np.ones((2, 2)))
        paths = [tmp_path / f"table{number}.csv" for number in range(len(tables))]
        for path, table in zip(paths, tables, strict=True):
            pd.DataFrame(table).to_csv(path, index=False)
        if splits is not None:
            pd.DataFrame(splits).to_csv(path := tmp_path / "splits.csv", index=False)
            options["splits"] = path
        return read(tmp_path / "bags", labels=paths, **options)

    return write


@pytest.mark.parametrize(
    ("name", "warning"),
    [
        ("row_numbers", ""),
        ("patient_column", ""),
        ("flag_column", ""),
        ("missing_words", "left out 3 of the slides, with no label: 's03', 's08', 's15'. '[Not Av"),
        ("tag_lists", ""),
        ("patient_rows", ""),
        ("patient_splits", ""),
        ("float_ids", ""),
        ("labels_beside_splits", ""),
        ("source_suffix", ""),
        ("tab_files", ""),
    ],
)
def test_published_tables(name, warning):
    [labels], splits = (TABLES / name).glob("labels.*"), [*(TABLES / name).glob("splits.*")]
    data, said = read(TABLES / name / "bags", labels=labels, splits=splits)
    assert warning in said and bool(warning) == bool(said)
    found = {
        "labels": lambda: by_id(data, "labels"),
        "groups": lambda: by_id(data, "groups"),
        "splits": lambda: by_id(data, "splits"),
        "test": lambda: data[data.splits == "test"].ids,
        "tags": lambda: {
            id: data.labels.columns[row == 1].tolist()
            for id, row in zip(data.ids, data.labels.to_numpy(), strict=True)
        },
    }
    for key, truth in json.loads((TABLES / name / "truth.json").read_text()).items():
        assert found[key]() == truth
    if name == "patient_rows":
        assert data.groups.tolist() == [id[:9] for id in data.ids]


@pytest.mark.parametrize("path", ["cytometer", "cytometer/tube.fcs"])
def test_flow_cytometry_is_refused_by_name(path):
    with pytest.raises(DataFileError, match=r"\(FCS\).*CSV"):
        read_bags(TABLES / path)


@pytest.mark.parametrize("rows", ["", "X", "Unnamed: 0", "index", "id", "no"])
def test_row_numbers_are_not_the_slides(cohort, rows):
    names = [str(n) for n in range(1, 25)]
    data, _ = cohort({rows: names, "slide": names[::-1], "label": LABELS}, names=names)
    assert by_id(data, "labels") == dict(zip(names[::-1], LABELS, strict=True))


def test_row_numbers_do_not_stand_in_for_names_that_match_nothing(cohort):
    names = [str(n) for n in range(1, 25)]
    with pytest.raises(DataFileError, match="'slide_id'.*column 1"):
        cohort({"": names, "slide_id": NAMES, "label": LABELS}, names=names)


@pytest.mark.parametrize(
    ("more", "words", "remedy"),
    [
        ({"file": NAMES[::-1]}, "'slide_id'.*'file'", {"bag_column": "slide_id"}),
        ({"class": LABELS[::-1]}, "'class'.*'label'", {"label_column": "label"}),
        (
            {"patient": PATIENTS, "donor": np.roll(PATIENTS, 1)},
            "'patient'.*'donor'",
            {"group_column": "donor"},
        ),
        (
            {"fold_0": SPLITS, "fold_1": SPLITS[::-1]},
            "'fold_0', 'fold_1'",
            {"split_column": "fold_1"},
        ),
    ],
)
def test_two_columns_that_disagree_are_both_named(cohort, more, words, remedy):
    table = {"slide_id": NAMES, "label": LABELS} | more
    with pytest.raises(DataFileError, match=f"{words}.*`{next(iter(remedy))}`"):
        cohort(table)
    assert cohort(table, **remedy)[0].labels.tolist() == LABELS


def test_two_columns_that_agree_are_no_dispute(cohort):
    files, cases = [f"/data/{name}.svs" for name in NAMES], [f"c{n}" for n in range(24)]
    table = {"file": files, "slide": NAMES, "label": LABELS, "class": ["no", "yes"] * 12}
    data, said = cohort(table | {"case_id": cases, "patient_id": PATIENTS})
    assert (data.labels.tolist(), data.groups.tolist(), said) == (LABELS, PATIENTS, "")


@pytest.mark.parametrize(
    "name", ["bcr_patient_barcode", "case_submitter_id", "participant_id", "pid", "MRN", "Donor"]
)
def test_names_of_patients(cohort, name):
    data, said = cohort({name: PATIENTS, "slide_id": NAMES, "label": LABELS})
    assert data.groups.tolist() == PATIENTS and not said and name in data.sources["group"]


@pytest.mark.parametrize(
    ("column", "is_named"),
    [
        ({"who": PATIENTS}, True),
        ({"block_id": np.arange(24) // 3}, True),
        ({"owner": np.arange(24) % 12 + 500}, True),
        ({"age": np.arange(24) // 2 + 50}, False),
        ({"stage": ["T1", "T2", "T3", "T4"] * 6}, False),
        ({"scanned": [f"2020-01-{n // 2 + 10}" for n in range(24)]}, False),
    ],
)
def test_other_ids_that_repeat_are_named(cohort, column, is_named):
    data, said = cohort({"slide_id": NAMES, "label": LABELS} | column)
    assert data.groups is None and (f"{next(iter(column))!r}" in said) == is_named == bool(said)


@pytest.mark.parametrize(
    ("form", "words", "num_groups"),
    [
        ("ZZ-{}-01Z-DX{}", "begin alike", 0),
        ("H{}_{}", "begin alike", 0),
        ("TCGA-AA-{}-01Z-00-DX{}", "read from the names", 12),
        ("patient_{}_node_{}", "read from the names", 12),
        ("slide_{}{}", "", 0),
    ],
)
def test_names_that_suggest_patients(cohort, form, words, num_groups):
    names = [form.format(1000 + n // 2, n % 2) for n in range(24)]
    data, said = cohort({"slide_id": names, "label": LABELS}, names=names)
    assert words in said and bool(words) == bool(said)
    assert len(set(() if data.groups is None else data.groups)) == num_groups


@pytest.mark.parametrize(
    "columns",
    [
        {"TEST": np.equal(SPLITS, "test")},
        {"is_train": 1 * np.equal(SPLITS, "train")},
        {"Train": np.where(np.equal(SPLITS, "train"), "Y", ""), "Test": [0] * 16 + [1] * 8},
        {"Split": np.char.upper(SPLITS)},
        {"dataset": ["Training"] * 16 + ["held-out"] * 8},
    ],
)
@pytest.mark.parametrize("place", ["labels", "splits", "instances"])
def test_ways_to_mark_a_split(cohort, tmp_path, columns, place):
    table = {"slide_id": NAMES, "label": LABELS}
    if place == "instances":
        frame = pd.DataFrame(table | columns).loc[np.repeat(range(24), 2)]
        frame.assign(u=np.linspace(0, 1, 48)).to_csv(tmp_path / "bags.csv", index=False)
        data = read(tmp_path / "bags.csv")[0]
    elif place == "labels":
        data = cohort(table | columns)[0]
    else:
        data = cohort(table, splits={"slide_id": NAMES} | columns)[0]
    assert data.splits.tolist() == SPLITS


def test_a_table_for_each_split(cohort, tmp_path):
    cohort(table := pd.DataFrame({"slide": NAMES, "label": LABELS}))
    paths = tmp_path / "train_labels.csv", tmp_path / "Test.csv"
    for path, part in zip(paths, (table[:16], table[16:]), strict=True):
        part.to_csv(path, index=False)
    data, said = read(tmp_path / "bags", labels=paths)
    assert (data.labels.tolist(), data.splits.tolist(), said) == (LABELS, SPLITS, "")


@pytest.mark.parametrize(
    ("lists", "num_train"), [([range(1, 9), range(9, 13)], 16), ([range(1, 19), range(19, 25)], 18)]
)
def test_numbered_splits_are_of_patients_or_slides_as_they_fit(cohort, lists, num_train):
    names = [str(n) for n in range(1, 25)]
    table = {"case_id": np.arange(24) // 2 + 1, "slide_id": names, "label": LABELS}
    splits = {name: pd.Series(own) for name, own in zip(("TRAIN", "Test"), lists, strict=True)}
    data, said = cohort(table, names=names, splits=splits | {"notes": "checked"})
    assert data.splits.tolist() == ["train"] * num_train + ["test"] * (24 - num_train) and not said


@pytest.mark.parametrize("word", ["unknown", "[Not Evaluated]", "-1", "not reported", "'--", "999"])
def test_words_for_no_label(cohort, word):
    data, said = cohort({"slide_id": NAMES, "label": [word, *LABELS[1:]]})
    assert (data.ids, data.labels.tolist()) == (NAMES[1:], LABELS[1:]) and "left out 1 " in said


def test_such_a_word_among_instances_is_named(save):
    data, said = read(save("bag,label,u\na,tumor,1.5\nb,normal,2.5\nc,Unknown,0.5\n"))
    assert len(data) == 3 and "'Unknown'" in said


@pytest.mark.parametrize(
    ("cells", "tags"),
    [
        (["a; b", "B;c", "c"], ["a", "b", "c"]),
        (["a|b", "a|c", "d|c"], ["a", "b", "c", "d"]),
        (["a, b", "a", "b"], ["a", "b"]),
        (["['a', 'b']", "['a']", "['b']"], ["a", "b"]),
        (["clear primary", "clear", "primary"], ["clear", "primary"]),
        (["Adenocarcinoma, NOS", "Carcinoma, NOS", "Carcinoma"], None),
        (["tumor", "no tumor", "low grade"], None),
    ],
)
def test_lists_of_tags_are_told_from_names_of_classes(cohort, cells, tags):
    labels = cohort({"slide_id": NAMES, "label": cells * 8})[0].labels
    assert labels.columns.tolist() == tags if tags else labels.tolist() == cells * 8


@pytest.mark.parametrize(
    ("file", "cell"),
    [
        ("{:03}", "{}"),
        ("{}", "{}.0"),
        ("a{}", "audio/a{}.flac"),
        ("a{}.jpg", "a{}"),
        ("a-{}", "A.{}"),
        ("H{}_20", "H{}/20"),
        ("a{}.9F3C-77", "a{}"),
    ],
)
def test_spellings_of_one_slide(cohort, file, cell):
    names, cells = ([form.format(n) for n in range(24)] for form in (file, cell))
    data, said = cohort({"slide": cells[::-1], "label": LABELS}, names=names)
    assert (data.ids, data.labels.tolist(), said) == (names[::-1], LABELS, "")


def test_a_patient_s_id_is_not_the_beginning_of_another_s(cohort):
    names = ["P1_a", "P1b", "P10_a", "P11_a", "P2"]
    data, said = cohort({"patient": ["P1", "P10", "P2"], "label": [0, 1, 1]}, names=names)
    assert by_id(data, "groups") == {"P1_a": "P1", "P1b": "P1", "P10_a": "P10", "P2": "P2"}
    assert "'P11_a'" in said


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("keys", [("PATIENT", "case_id"), ("block", "Block")])
def test_a_clinical_table_is_joined_through_one_of_slides(cohort, order, keys):
    clinical = {keys[0]: PATIENTS[::2], "grade": ["low", "high"] * 6, "age": np.arange(12) + 0.5}
    tables = [clinical, {keys[1]: PATIENTS, "filename": NAMES}][::order]
    data, said = cohort(*tables, label_column="grade")
    assert (data.ids, data.groups.tolist(), said) == (NAMES, PATIENTS, "")
    assert data.labels.tolist() == ["low", "low", "high", "high"] * 6
    with pytest.raises(DataFileError, match="'grade', 'age' is plainly the label"):
        cohort(*tables)


def test_an_error_names_the_table_and_line_of_its_cell(cohort):
    clinical = {"patient": PATIENTS[::2], "size": [*range(11), "big"]}
    with pytest.raises(DataFileError, match="table1.csv, line 13, column 'size'"):
        cohort({"patient": PATIENTS, "slide": NAMES}, clinical, target_column="size")


def test_several_labels_and_weights(cohort):
    table = {"slide": NAMES, "a": LABELS, "b": ["", *LABELS[::-1][1:]], "w": np.arange(24) + 0.5}
    data, said = cohort(table, label_columns=["b", "a"], weight_column="w")
    assert data.labels.columns.tolist() == ["b", "a"] and data.labels["a"].tolist() == LABELS[1:]
    assert data.weights[0] == 1.5 and "'s00'" in said


def test_stamp_s_two_tables():
    tables = TOOLS / "stamp_clini.csv", TOOLS / "stamp_slide.csv"
    data, said = read(TOOLS / "stamp", labels=tables)
    assert by_id(data, "labels") == {f"slide_{n}": "non" * (1 - n % 2) + "MSIH" for n in range(12)}
    assert data.groups[1] == "P1" and not said


@pytest.mark.parametrize("folder", ["torchmil", "torchmil/patches_512/features/features_UNI"])
def test_torchmil(folder):
    data, said = read(TOOLS / folder)
    listed = pd.read_csv(TOOLS / "torchmil/splits.csv", index_col=0)["split"]
    assert by_id(data, "labels") == {f"slide_{n}": n % 2 for n in range(12)} and not said
    assert by_id(data, "splits") == listed.to_dict()
    assert data.instance_labels[1].sum() == 4 and data.coords[1][0].tolist() == [2048, 1024]


def test_trident_s_slide_with_no_tissue():
    data, said = read(TOOLS / "trident_empty", labels=TOOLS / "labels.csv")
    assert len(data) == 11 and "slide_3" not in data.ids and "no patches: 'slide_3'" in said


def test_slideflow_s_centres():
    data, said = read(TOOLS / "slideflow", labels=TOOLS / "labels.csv")
    assert len(data) == 12 and data.coords[1].min(axis=0).tolist() == [2048, 1024] and not said


def test_anndata():
    pytest.importorskip("anndata")
    data, said = read(TABLES / "single_cell/cells.h5ad")
    truth = json.loads((TABLES / "single_cell/truth.json").read_text())
    assert by_id(data, "labels") == truth["labels"] and data[0].shape == (6, 3) and not said
    assert "'sample'" in data.sources["bag"] and "'condition'" in data.sources["label"]


def test_anndata_with_donors_gaps_an_embedding_and_a_clinical_table(tmp_path):
    anndata = pytest.importorskip("anndata")
    samples = pd.DataFrame({"orig.ident": NAMES, "donor_id": PATIENTS, "age": np.arange(24.0)})
    samples["disease"] = [None, "flu"] + ["well", "flu"] * 11
    obs = samples.loc[np.tile(range(24), 3)].assign(label=np.arange(72) % 5)
    obs = obs.astype(dict.fromkeys(("orig.ident", "donor_id", "disease"), object))
    obs.index = pd.Index(list(map(str, range(72))), object)
    var = pd.DataFrame(index=pd.Index(list("abc"), object))
    cells = anndata.AnnData(
        sparse.eye(72, 3, format="csc"), obs, var, obsm={"X_pca": np.eye(72, 2)}
    )
    # Versions of anndata that pandas 3 installs beside Python 3.11 cannot write its new strings.
    with warnings.catch_warnings(action="ignore"), pd.option_context("future.infer_string", False):
        cells.write_h5ad(path := tmp_path / "cells.h5ad")
    data, said = read(path, keep_sparse=True)
    assert (data.ids, data.groups.tolist()) == (NAMES[1:], PATIENTS[1:]) and "'s00'" in said
    assert data.labels[0] == "flu" and data[0].toarray()[0].tolist() == [0, 1, 0]
    data = read(path, feature_columns="X_pca", target_column="age")[0]
    assert data.feature_names == ["X_pca_0", "X_pca_1"] and data.labels.tolist() == list(range(24))
    clinical = pd.DataFrame({"patient": PATIENTS[::2], "relapse": LABELS[:12]})
    clinical.to_csv(table := tmp_path / "clinical.csv")
    assert read(path, labels=table, label_column="relapse")[0].labels.tolist() == [0, 0, 1, 1] * 6
    with pytest.raises(DataFileError, match="bag 's00' has the label"):
        read_bags(path, label_column="label")


def test_a_column_of_patients_among_instances_groups_the_bags(save):
    text = "bag,patient_id,label,u\na,p,1,0.5\nb,p,0,1.5\nc,q,1,2.5\n"
    assert read(save(text))[0].groups.tolist() == list("ppq")


def test_a_slide_with_no_event_is_left_out_whatever_else_is_read(cohort):
    table = {"slide": NAMES, "w": 2.0, "months": range(1, 25), "died": [None, *LABELS[1:]]}
    data, warned = cohort(table, time_column="months", event_column="died", weight_column="w")
    assert data.ids == NAMES[1:] and "'s00'" in warned
    assert data.labels["event"].tolist() == LABELS[1:] and (data.weights == 2).all()


def test_an_empty_column_of_proportions_gives_none(cohort):
    data, _ = cohort({"slide": NAMES, "label": LABELS, "proportion": None})
    assert data.labels.tolist() == LABELS and data.proportions is None


def test_a_file_of_an_old_pytorch_is_named_as_such(tmp_path):
    (tmp_path / "s0.pt").write_bytes(b"\x80\x02\x8a\x0al\xfc\x9cF\xf9 j\xa8P\x19.")
    with pytest.raises(DataFileError, match="PyTorch before 1.6"):
        read_bags(tmp_path, read_labels=False)
