from typing import NamedTuple

import pytest

from bkm_jax.cli.main import main


class Result(NamedTuple):
    code: int
    out: str
    err: str

    @property
    def fields(self):
        assert self.code == 0, self.err
        return dict(line.split(": ", 1) for line in self.out.splitlines())


@pytest.fixture
def bkm(capsys):
    """Return a function that runs the command in this process."""

    def run(*arguments):
        with pytest.raises(SystemExit) as stop:
            main([str(argument) for argument in arguments])
        return Result(stop.value.code or 0, *capsys.readouterr())

    return run
