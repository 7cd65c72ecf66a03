"""Commands that write pictures for many inputs, where one bad input must not stop the rest."""

import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeVar

from tqdm.auto import tqdm

from bkm_jax.io.atomic import write_csv

_Result = TypeVar("_Result")


def run_batch(
    targets: dict[Path, list[Path]],
    compute: Callable[[Path], _Result],
    write: Callable[..., float],
    columns: Sequence[str],
) -> None:
    """Call `write(compute(source), *its targets)` for each source, and print a table of them.

    The `columns` name the source, its targets and the number that `write` returns.
    """
    rows, unit = [], columns[0]
    for source, own in tqdm(targets.items(), f"{unit.title()}s", unit=unit, delay=1):
        try:
            result = compute(source)
        except (ValueError, OSError) as error:
            if len(targets) == 1:
                raise
            tqdm.write(f"Skipped {source.name}: {error}", file=sys.stderr)
            continue
        own[0].parent.mkdir(parents=True, exist_ok=True)
        rows.append((source, *own, write(result, *own)))
    write_csv(sys.stdout, {name: [row[at] for row in rows] for at, name in enumerate(columns)})
    if skipped := len(targets) - len(rows):
        raise ValueError(f"{skipped} of {len(targets)} {unit}s were skipped; the rest are done.")
