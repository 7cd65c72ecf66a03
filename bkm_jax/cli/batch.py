"""Commands that write pictures for many inputs, where one bad input must not stop the rest."""

import sys
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, TypeVar

from tqdm.auto import tqdm

from bkm_jax.io.atomic import write_csv

_Result = TypeVar("_Result")


def run_batch(
    sources: Sequence[Path],
    compute: Callable[[Path], _Result],
    write: Callable[[Path, _Result], Iterable[Sequence[Any]]],
    columns: Sequence[str],
    finish: Callable[[], None] = lambda: None,
) -> None:
    """Call `write(source, compute(source))` for each source, then `finish`, and print a table.

    The `columns` name the source, and then the values in the rows that `write` returns.
    """
    unit = columns[0]
    rows, skipped = [], 0
    for source in tqdm(sources, f"{unit.title()}s", unit=unit, delay=1):
        try:
            result = compute(source)
        except (ValueError, OSError) as error:
            if len(sources) == 1:
                raise
            tqdm.write(f"Skipped {source.name}: {error}", file=sys.stderr)
            skipped += 1
        else:
            rows += [(source, *row) for row in write(source, result)]
    finish()
    write_csv(sys.stdout, {name: [row[i] for row in rows] for i, name in enumerate(columns)})
    if skipped:
        raise ValueError(f"{skipped} of {len(sources)} {unit}s were skipped; the rest are done.")
