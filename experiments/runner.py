"""What every experiment shares: its quick mode, its cache and where its results go."""

import argparse
import functools
import hashlib
import pickle
import time
import warnings
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import jax
import pandas as pd
from matplotlib.figure import Figure

import bkm_jax
from bkm_jax import ConvergenceWarning
from bkm_jax.io.atomic import atomic_write
from experiments.data import CACHE, FIGURES, RESULTS

_Value = TypeVar("_Value")


@dataclass(frozen=True)
class Runner:
    """Keeps each step of an experiment as it ends, so that a stopped run goes on from there.

    Steps are known by their names and by the library's source, so a change to it starts afresh.
    """

    quick: bool = False
    cache: Path = CACHE

    @property
    def features(self) -> Path:
        """The cache of image features."""
        return self.cache / "features"

    @property
    def results(self) -> Path:
        """Where tables go. A quick run never replaces the published ones."""
        folder = self.cache / "quick" if self.quick else RESULTS
        folder.mkdir(parents=True, exist_ok=True)
        return folder

    def step(self, name: str, compute: Callable[[], _Value]) -> _Value:
        """Return the stored value of a step, computing it first if there is none."""
        path = self.cache / ("quick" if self.quick else "full") / _version() / f"{name}.pickle"
        if not path.exists():
            start = time.perf_counter()
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", ConvergenceWarning)
                value = compute()
            path.parent.mkdir(parents=True, exist_ok=True)
            with atomic_write(path, "wb") as file:
                pickle.dump(value, file)
            print(f"{name}: {time.perf_counter() - start:.0f} s", flush=True)
        return pickle.loads(path.read_bytes())

    def chain(self, num_sweeps: int = 300) -> dict[str, Any]:
        """Return the settings of one chain, which discards 100 sweeps as the paper's did."""
        if self.quick:
            return {"num_chains": 1, "num_warmup": 4, "num_samples": num_sweeps // 30}
        return {"num_chains": 1, "num_warmup": 100, "num_samples": num_sweeps - 100}

    def table(self, name: str, table: pd.DataFrame, save: bool = True) -> None:
        """Print a table and save it."""
        print(f"\n{name}\n{table.round(3).to_string(na_rep='')}\n", flush=True)
        if save:
            with atomic_write(self.results / f"{name}.csv", "w") as file:
                table.round(4).to_csv(file, lineterminator="\n")

    def with_earlier(self, name: str, table: pd.DataFrame) -> pd.DataFrame:
        """Add the rows of the saved table that this one does not replace."""
        if (path := self.results / f"{name}.csv").exists():
            earlier = pd.read_csv(path, index_col=list(range(table.index.nlevels)))
            table = pd.concat([table, earlier])
        return table[~table.index.duplicated()]

    def figure(self, name: str, figure: Figure) -> None:
        """Save a plot where the manual shows it."""
        figure.savefig((self.results if self.quick else FIGURES) / f"{name}.png", dpi=80)


@functools.cache
def _version() -> str:
    sources = sorted(Path(bkm_jax.__file__).parent.rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()[:12]


def make_parser(description: str | None) -> argparse.ArgumentParser:
    """Return a parser of the options that every experiment has."""
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--quick", action="store_true", help="a little data and short chains")
    parser.add_argument("--cache", type=Path, default=CACHE, help="the folder of finished steps")
    return parser


def parse_with_parts(
    parser: argparse.ArgumentParser,
    parts: Collection[str],
    arguments: list[str] | None = None,
    usual: list[str] | None = None,
) -> argparse.Namespace:
    """Parse a command line that may name some of `parts`; none stands for the `usual`, or all."""
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(parts)}")
    options = parser.parse_args(arguments)
    if unknown := set(options.parts) - set(parts):
        parser.error(f"unknown parts {sorted(unknown)}; choose from {list(parts)}")
    options.parts = options.parts or usual or list(parts)
    return options


def start(options: argparse.Namespace) -> Runner:
    """Return the runner that the options ask for. Compiled code is kept in its cache too."""
    if not jax.config.values["jax_compilation_cache_dir"]:
        jax.config.update("jax_compilation_cache_dir", str(options.cache / "jax"))
    return Runner(options.quick, options.cache)
