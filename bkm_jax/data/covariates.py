"""Encodes the bags' covariates, such as a patient's age, as the columns of a linear model."""

from typing import NamedTuple

import numpy as np
import pandas as pd

# Categories. A covariate with more than this, or than half the bags, is probably an id.
_MAX_CATEGORIES = 128
# Categories. This many are allowed however few the bags are.
_ALWAYS_ALLOWED_CATEGORIES = 8


class Covariate(NamedTuple):
    """A column of the model, (x − mean) / scale. Here x is a number or a 0/1 indicator."""

    name: str
    category: str | None
    """The category that x indicates; "" if x indicates a missing value; None if x is a number."""
    reference: str | None
    """The category that the others are compared with."""
    mean: float
    scale: float

    @property
    def title(self) -> str:
        if self.category is None:
            return self.name
        return f"{self.name}: {self.category or 'missing'} against {self.reference or 'known'}"


def learn_covariates(table: pd.DataFrame | None) -> tuple[Covariate, ...]:
    """Return the model's columns for the training bags. A constant column is left out."""
    if table is None:
        return ()
    covariates = []
    for name, column in _columns_by_name(table).items():
        kinds: list[tuple[str | None, str | None]] = [(None, None)]
        if not pd.api.types.is_numeric_dtype(column):
            present = column.dropna().astype("category").cat.remove_unused_categories()
            categories = _as_text(present.cat.categories).unique().tolist()
            limit = min(_MAX_CATEGORIES, max(len(column) / 2, _ALWAYS_ALLOWED_CATEGORIES))
            if len(categories) > limit:
                raise ValueError(
                    f"The covariate {name!r} has {len(categories)} categories, such as "
                    f"{categories[0]!r}. If it is a number, convert it; if it is an id, drop it."
                )
            kinds = [(category, categories[0]) for category in categories[1:]]
        for category, reference in [*kinds, ("", None)]:
            values = pd.Series(_unscaled(column, Covariate(name, category, reference, 0, 1)))
            if values.nunique() > 1:
                # A column with two values is scaled by their gap, so the prior is on that contrast.
                scale = values.std() if values.nunique() > 2 else values.max() - values.min()
                covariates.append(Covariate(name, category, reference, values.mean(), float(scale)))
    return tuple(covariates)


def encode_covariates(
    table: pd.DataFrame | None, covariates: tuple[Covariate, ...]
) -> np.ndarray | None:
    """Return (bags, columns) float32, or None. A missing value or new category gets the mean."""
    if not covariates:
        return None
    columns = {} if table is None else _columns_by_name(table)
    names = dict.fromkeys(covariate.name for covariate in covariates)
    if absent := [name for name in names if name not in columns]:
        raise ValueError(
            f"The model was fitted with the covariates {absent}, which these bags lack. Give them "
            "as `covariates`, with NaN where one is unknown."
        )
    encoded = []
    for covariate in covariates:
        values = (_unscaled(columns[covariate.name], covariate) - covariate.mean) / covariate.scale
        if covariate.category:
            seen = [other.category for other in covariates if other.name == covariate.name]
            values[~_as_text(columns[covariate.name]).isin([covariate.reference, *seen])] = 0
        encoded.append(np.nan_to_num(values))
    return np.column_stack(encoded).astype(np.float32)


def _columns_by_name(table: pd.DataFrame) -> dict[str, pd.Series]:
    return {str(name): column.infer_objects() for name, column in table.items()}


def _as_text(values: pd.Series | pd.Index) -> pd.Index:
    """Return categories as text that is the same whether 1 is written 1, 1.0 or "1"."""
    return pd.Index([str(int(v) if isinstance(v, float) and v.is_integer() else v) for v in values])


def _unscaled(column: pd.Series, covariate: Covariate) -> np.ndarray:
    """Return the column's values before they are scaled, with NaN where there is none."""
    is_missing = column.isna().to_numpy()
    if covariate.category == "":
        return 1.0 * is_missing
    if covariate.category:
        return np.where(is_missing, np.nan, _as_text(column) == covariate.category)
    numbers = pd.to_numeric(column.astype(object), errors="coerce").to_numpy(float)
    if (wrong := ~np.isfinite(numbers) & ~is_missing).any():
        raise ValueError(
            f"The covariate {covariate.name!r} holds {column.iloc[wrong.argmax()]!r}. Give a "
            "finite number, or NaN where it is unknown."
        )
    return numbers
