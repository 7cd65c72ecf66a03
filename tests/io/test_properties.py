"""Round trips through every format, and damaged files that raise only our own error."""

import gzip
import random
import tempfile
import unicodedata
from contextlib import suppress
from io import BytesIO
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import scipy.io
import scipy.sparse
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from bkm_jax.io import DataFileError, read_bags, read_image_table
from bkm_jax.io.parameters import read_parameters

pytestmark = pytest.mark.filterwarnings("ignore::bkm_jax.io.DataFileWarning")

NAMES = st.text("aB07é字 ,;|'\"=%.\\", min_size=1, max_size=6).map(str.strip).filter(bool)


@st.composite
def data_sets(draw):
    ids = draw(st.lists(NAMES, min_size=1, max_size=4, unique=True))
    width = draw(st.integers(1, 3))
    values = st.floats(allow_nan=False, allow_infinity=False, min_value=-1e30, max_value=1e30)
    bags = [draw(arrays(float, (draw(st.integers(1, 3)), width), elements=values)) for _ in ids]
    return ids, bags, [draw(st.integers(0, 1)) for _ in ids]


def per_instance(bags, values):
    return np.repeat(values, list(map(len, bags)))


def as_frame(ids, bags, labels):
    frame = pd.DataFrame(np.vstack(bags)).add_prefix("f")
    frame = frame.assign(bag=per_instance(bags, ids), label=per_instance(bags, labels))
    # Deal the rows out in turn, so that those of a bag are not adjacent.
    return frame.iloc[np.argsort(frame.groupby("bag").cumcount().to_numpy(), kind="stable")]


def as_arff(ids, bags, labels):
    lines = ["@relation r", "@attribute id string", "@attribute bag relational"]
    lines += [f"@attribute f{j} numeric" for j in range(bags[0].shape[1])]
    lines += ["@end bag", "@attribute class {0,1}", "@data"]
    for name, bag, label in zip(ids, bags, labels, strict=True):
        name = name.replace("\\", "\\\\").replace("'", "\\'")
        rows = "\\n".join(",".join(map(repr, row)) for row in bag.tolist())
        lines.append(f"'{name}','{rows}',{label}")
    return "\n".join(lines).encode()


def as_sparse(ids, bags, labels):
    lines = []
    for j, bag in enumerate(bags):
        for row in bag.tolist():
            pairs = [f"{k}:{value!r}" for k, value in enumerate(row, 1) if value or k == len(row)]
            lines.append(" ".join([f"{len(lines)}:{j}:{2 * labels[j] - 1}", *pairs]))
    return "\n".join(lines).encode()


def as_authors(ids, bags, labels):
    lines = [f"Number of documents: {len(bags)}", f"Number of features: {bags[0].shape[1]}"]
    lines += ["Documents:", *(f"{2 - 2 * y} {len(b)}" for b, y in zip(bags, labels, strict=True))]
    lines += ["Data points:", *(" ".join(map(repr, [2, *r])) for r in np.vstack(bags).tolist())]
    return "\n".join(lines).encode()


def as_bytes(write, **options):
    write(buffer := BytesIO(), **options)
    return buffer.getvalue()


def as_npz(ids, bags, labels):
    bag, labels = per_instance(bags, ids), np.array(labels)[np.argsort(ids)]
    return as_bytes(np.savez, X=np.vstack(bags), bag=bag, bag_label=labels)


def as_matlab(ids, bags, labels):
    variables = {
        "features": scipy.sparse.csc_array(np.vstack(bags)),
        "bag_ids": per_instance(bags, 1.0 + np.arange(len(bags))),
        "labels": scipy.sparse.csc_array(2.0 * per_instance(bags, labels)[None] - 1),
    }
    return as_bytes(scipy.io.savemat, mdict=variables)


def as_csv(**options):
    return lambda *data: as_bytes(as_frame(*data).to_csv, **options)


TEXT_WRITERS = {
    "csv": as_csv(),
    "semicolons": as_csv(sep=";", decimal=",", index=False, float_format="%.17e"),
    "tabs": as_csv(sep="\t", lineterminator="\r\n", encoding="utf-16", index=False),
    "arff": as_arff,
    "sparse": as_sparse,
    "authors": as_authors,
}
WRITERS = TEXT_WRITERS | {
    "gzip": lambda *data: gzip.compress(as_csv(quoting=1)(*data)),
    "npz": as_npz,
    "matlab": as_matlab,
    "parquet": lambda *data: as_bytes(as_frame(*data).to_parquet),
    # openpyxl would store an id that begins with '=' as a formula.
    "xlsx": lambda *data: as_bytes(as_frame(*data).replace("^=", " =", regex=True).to_excel),
}


@pytest.mark.parametrize("kind", WRITERS)
def test_round_trip(kind):
    # Reading a MATLAB file starts a process.
    quick = settings(max_examples=4 if kind == "matlab" else 20)
    quick(given(written=data_sets())(check_round_trip))(kind=kind)


def check_round_trip(kind, written):
    ids, bags, labels = written
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "bags")).write_bytes(WRITERS[kind](*written))
        data = read_bags(path)
    assert data.labels.tolist() == labels
    for found, bag in zip(data.bags, bags, strict=True):
        np.testing.assert_allclose(found, bag, rtol=1e-15 if kind == "xlsx" else 0, strict=True)
    if kind not in ("sparse", "authors", "matlab"):
        assert data.ids == [unicodedata.normalize("NFC", name) for name in ids]


SAMPLE = ["a", "b 2"], [np.array([[1.5, -2], [0, 1234]]), np.array([[0.25, 7]])], [1, 0]
SEEDS = {kind: (read_bags, write(*SAMPLE)) for kind, write in TEXT_WRITERS.items()} | {
    "uci": (read_bags, b"m1,c1,1,-2,1.\nm1,c2,3,4,1.\nm2,c3,5,6,0.\n"),
    "optional": (read_bags, b"T\n\nbag,instance_label,proportion,y\na,1,5%,1\na,,5%,2\nb,0,0,3\n"),
    "parameters": (read_parameters, b"Note\nns: 10\nkernel: kgaussian\nlambda: 0.01\nm: 0.3\n"),
    "images": (read_image_table, b"image,label,split,mask,all_object\na,1,train,b,1\nb,0,test,,0"),
}
SPLINTERS = [
    *(bytes([byte]) for byte in b"\0\t\n\r \"#%',-.01:;?@\\e{|\x81\xe9\xff"),
    *(
        text.encode()
        for text in ["nan", "1e999", "9" * 30, "²", "٣", "\x85", "\uffff", "label", "```"]
    ),
]


def damage(data, rng):
    for _ in range(rng.choice([1, 1, 2, 5])):
        start = rng.randrange(len(data) + 1)
        stop = start + rng.choice([0, 0, 1, 1, 3, 20, 1000])
        elsewhere = data[rng.randrange(len(data) + 1) :][:15]
        data = data[:start] + rng.choice([b"", elsewhere, *rng.sample(SPLINTERS, 3)]) + data[stop:]
    return data


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("kind", SEEDS)
def test_damaged_files_raise_only_our_error(save, kind, rounds=300):
    read, clean = SEEDS[kind]
    save("", "a"), save("", "b")
    rng, survivors = random.Random(kind), 0
    for _ in range(rounds):
        with suppress(DataFileError):
            result = read(save(damage(clean, rng)))
            survivors += 1
            assert all(not np.isinf(bag).any() and bag.size for bag in getattr(result, "bags", []))
    # Both outcomes occur, so the damage reaches past the first check.
    assert 0 < survivors < rounds
