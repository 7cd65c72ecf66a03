"""What else is known of each bag, such as a patient's age, as columns of a linear model."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd

# A covariate with more categories than this is probably an id.
_MOST_CATEGORIES = 128


class Covariate(NamedTuple):
    """One column of the model: a number, or 1 for a category or for a value that is missing."""

    name: str
    category: str | None
    """None for the number itself, and "" for its being missing."""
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
    """Return the columns for some training bags. One that does not vary is left out."""
    found = []
    for name, column in {} if table is None else _named(table).items():
        kinds: list[tuple[str | None, str | None]] = [(None, None)]
        if not pd.api.types.is_numeric_dtype(column):
            present = column.dropna().astype("category").cat.remove_unused_categories()
            categories = _texts(present.cat.categories).unique().tolist()
            if len(categories) > min(_MOST_CATEGORIES, max(len(column) / 2, 8)):
                raise ValueError(
                    f"The covariate {name!r} has {len(categories)} categories, such as "
                    f"{categories[0]!r}. If it is a number, convert it; if it is an id, drop it."
                )
            kinds = [(category, categories[0]) for category in categories[1:]]
        for category, reference in [*kinds, ("", None)]:
            values = pd.Series(_values(column, Covariate(name, category, reference, 0, 1)))
            if values.nunique() > 1:
                # A number with two values is a yes or a no, whose step is what the prior is for.
                scale = values.std() if values.nunique() > 2 else values.max() - values.min()
                found.append(Covariate(name, category, reference, values.mean(), float(scale)))
    return tuple(found)


def encode_covariates(table: pd.DataFrame | None, covariates: tuple[Covariate, ...]) -> Any:
    """Return (bags, columns) float32, or None. A gap or a new category counts as the average."""
    if not covariates:
        return None
    columns = {} if table is None else _named(table)
    if absent := [*dict.fromkeys(one.name for one in covariates if one.name not in columns)]:
        raise ValueError(
            f"The model was fitted with the covariates {absent}, which these bags lack. Give them "
            "as `covariates`, with NaN where one is unknown."
        )
    encoded = []
    for one in covariates:
        values = (_values(columns[one.name], one) - one.mean) / one.scale
        if one.category:
            seen = [one.reference, *(other.category for other in covariates if other[0] == one[0])]
            values[~_texts(columns[one.name]).isin(seen)] = 0
        encoded.append(np.nan_to_num(values))
    return np.column_stack(encoded).astype(np.float32)


def _named(table: pd.DataFrame) -> dict[str, pd.Series]:
    return {str(name): column.infer_objects() for name, column in table.items()}


def _texts(values: Any) -> pd.Index:
    """Return categories as text that is the same whether 1 is written 1, 1.0 or "1"."""
    return pd.Index([str(int(v) if isinstance(v, float) and v.is_integer() else v) for v in values])


def _values(column: pd.Series, covariate: Covariate) -> np.ndarray:
    """Return the column's values before they are scaled, with NaN where there is none."""
    is_missing = column.isna().to_numpy()
    if covariate.category == "":
        return 1.0 * is_missing
    if covariate.category:
        return np.where(is_missing, np.nan, _texts(column) == covariate.category)
    numbers = pd.to_numeric(column.astype(object), errors="coerce").to_numpy(float)
    if (wrong := ~np.isfinite(numbers) & ~is_missing).any():
        raise ValueError(
            f"The covariate {covariate.name!r} holds {column.iloc[wrong.argmax()]!r}. Give a "
            "finite number, or NaN where it is unknown."
        )
    return numbers
