import csv
import io
import os

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bkm_jax.io.atomic import atomic_write, write_csv


def test_an_interrupted_write_loses_nothing(save, tmp_path):
    path = save(b"old")
    with pytest.raises(KeyboardInterrupt), atomic_write(path) as file:
        file.write(b"new")
        file.flush()
        assert path.read_bytes() == b"old"
        raise KeyboardInterrupt
    assert (path.read_bytes(), list(tmp_path.iterdir())) == (b"old", [path])


def test_permissions_and_links(save, tmp_path):
    with atomic_write(path := tmp_path / "new") as file:
        file.write(b"first")
        file.close()
    assert path.stat().st_mode == save(b"").stat().st_mode
    path.chmod(0o640)
    (link := tmp_path / "link").symlink_to(path)
    with atomic_write(link, "w") as file:
        file.write("é\n")
    assert link.is_symlink()
    assert (path.read_bytes(), path.stat().st_mode & 0o777) == ("é\n".encode(), 0o640)


def test_a_pipe_is_written_to_and_not_replaced(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        write_csv(pipe, {"a": [1]})
        assert reader.read() == b"a\n1\n"


def test_a_missing_folder_is_reported_under_the_given_path(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"absent/out\.csv"):
        write_csv(tmp_path / "absent/out.csv", {"a": [1]})


def test_text_stays_text_and_numbers_stay_numbers(tmp_path):
    frame = pd.DataFrame({"=id": ["=1+1", "-5", "@a", "007"], "p": [-0.5, 1, 2, np.nan]})
    frame["mixed"] = [-1, "+b", None, "c"]
    write_csv(path := tmp_path / "out.csv", frame)
    assert path.read_text() == "'=id,p,mixed\n'=1+1,-0.5,-1\n'-5,1.0,'+b\n'@a,2.0,\n007,,c\n"
    assert frame.iloc[0, 0] == "=1+1"


@given(st.lists(st.text('=+-@\t\r\n ,"a1'), min_size=1))
def test_no_cell_begins_a_formula(ids):
    write_csv(stream := io.StringIO(), {"id": ids, "n": -np.arange(len(ids))})
    _, *rows = csv.reader(io.StringIO(stream.getvalue(), newline=""))
    assert [int(row[1]) for row in rows] == [-i for i in range(len(ids))]
    assert not any(row[0].lstrip().startswith(tuple("=+-@")) for row in rows)
