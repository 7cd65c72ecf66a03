"""The options that several commands share. Each has the name of its Python argument."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, fields, is_dataclass
from functools import wraps
from pathlib import Path
from typing import Annotated, Any

from typer import Option


@dataclass(frozen=True)
class ReadOptions:
    """How to read a table."""

    labels: Annotated[
        list[Path] | None, Option(help="For slides: a table of them or their patients. Repeatable.")
    ] = None
    splits: Annotated[
        list[Path] | None, Option(help="And one that puts them in train, val and test.")
    ] = None
    bag_column: Annotated[str | None, Option(help="The column of bag ids.")] = None
    label_column: Annotated[str | None, Option(help="The column of bag labels.")] = None
    label_columns: Annotated[str | None, Option(help="Or: several of 0 and 1, between commas.")] = (
        None
    )
    target_column: Annotated[str | None, Option(help="Or: a number to predict.")] = None
    time_column: Annotated[str | None, Option(help="Or, for survival: the follow-up time.")] = None
    event_column: Annotated[str | None, Option(help="And whether it ended in an event.")] = None
    event_value: Annotated[str | None, Option(help="The value that marks one, if unclear.")] = None
    order: Annotated[str | None, Option(help="Grades from the lowest up, between commas.")] = None
    covariate_columns: Annotated[
        str | None,
        Option("--covariate-columns", "--covariates", help="What else is known, such as age,sex."),
    ] = None
    site_column: Annotated[
        str | None, Option("--site-column", "--site", help="Each bag's hospital, or the like.")
    ] = None
    weight_column: Annotated[str | None, Option(help="Each bag's weight.")] = None
    split_column: Annotated[str | None, Option(help="The column of train and test.")] = None
    categorical_columns: Annotated[str | None, Option(help="Features that are names.")] = None
    feature_columns: Annotated[str | None, Option(help="The features, between commas.")] = None
    ignore_columns: Annotated[str | None, Option(help="Columns to skip, between commas.")] = None
    coord_columns: Annotated[
        str | None, Option("--coord-columns", "--coords", help="Each instance's place: x, or x,y.")
    ] = None
    keep_columns: Annotated[
        str | None,
        Option("--keep-columns", "--keep", help="Columns to copy to tables of instances."),
    ] = None
    instance_label_column: Annotated[str | None, Option(help="The instances' own labels.")] = None
    proportion_column: Annotated[str | None, Option(help="Each bag's share of positives.")] = None
    image_column: Annotated[str | None, Option(help="The column of image paths.")] = None
    group_column: Annotated[
        str | None,
        Option(
            "--group-column",
            "--group",
            metavar="COLUMN",
            help="Bags that share its value are held out together.",
        ),
    ] = None
    decimal: Annotated[str | None, Option(help="The decimal mark, if it is unclear.")] = None
    encoding: Annotated[str | None, Option(help="The text's encoding, if not UTF-8.")] = None
    sheet: Annotated[str | None, Option(help="The sheet of a workbook.")] = None
    max_bytes: Annotated[int | None, Option(help="The most that a file may unpack to.")] = None

    def tables(self, folder: Path) -> list[Path]:
        """Return where the tables of labels and splits may be: as named, or inside `folder`."""
        named = *(self.labels or ()), *(self.splits or ())
        return [place for path in named for place in (path, folder / path)]


@dataclass(frozen=True)
class ModelOptions:
    """How to fit. An option that is None takes the library's default."""

    pos_label: Annotated[str | None, Option(help="The class that holds the positives.")] = None
    class_weight: Annotated[str | None, Option(help="balanced, for a rare class.")] = None
    min_positive: Annotated[int | None, Option(help="Least positives in a positive bag.")] = None
    min_positive_fraction: Annotated[float | None, Option(help="The same, as a share.")] = None
    min_negative: Annotated[int | None, Option(help="Least negatives in a positive bag.")] = None
    fraction: Annotated[float | None, Option(help="Or: the likely share of positives.")] = None
    confidence: Annotated[float | None, Option(help="How firmly a share is held.")] = None
    threshold: Annotated[
        float | None, Option(help="Or: the share of positives above which a bag tends to be one.")
    ] = None
    inference: Annotated[
        str | None, Option(help="auto, gibbs for the paper's model, or laplace for no chains.")
    ] = None
    kernel: Annotated[str | None, Option(help="gaussian, laplacian, polynomial, ...")] = None
    kernel_width: Annotated[str | None, Option(help="A number, auto or per_feature.")] = None
    standardize: Annotated[bool | None, Option(help="Whether to z-score the features.")] = None
    rank: Annotated[bool, Option("--rank", help="Or: replace them by their ranks.")] = False
    pooling: Annotated[str | None, Option(help="max, softmax (or min), mean, sum or auto.")] = None
    noise: Annotated[float | None, Option(help="For numbers: their error, if known.")] = None
    num_active: Annotated[int | None, Option(help="The number of kernel centres.")] = None
    hamiltonian: Annotated[
        bool | None, Option(help="Whether to add the move that makes chains converge.")
    ] = None
    freeze_centres: Annotated[
        bool | None, Option(help="Whether Gibbs chains that disagree go on with fixed centres.")
    ] = None
    num_chains: Annotated[int | None, Option(help="Chains to run.")] = None
    num_warmup: Annotated[int | None, Option(help="Sweeps to discard in each.")] = None
    num_samples: Annotated[int | None, Option(help="Draws to keep from each.")] = None
    thinning: Annotated[int | None, Option(help="Sweeps for each draw kept.")] = None
    pool_size: Annotated[int | None, Option(help="The most centres in a draw.")] = None
    max_memory: Annotated[float | None, Option(help="Bytes that the chains may take.")] = None
    random_state: Annotated[int | None, Option("--random-state", "--seed", help="The seed.")] = None
    parameters: Annotated[
        Path | None, Option(help="A parameter file of the paper authors' program.")
    ] = None
    use_instance_labels: Annotated[
        bool, Option("--use-instance-labels", help="Train on a bag file's instance labels too.")
    ] = False
    instance_labels: Annotated[
        Path | None, Option(help="Or on those filled in to a CSV from `bkm suggest`.")
    ] = None
    use_masks: Annotated[bool, Option("--use-masks", help="Train on a table's masks too.")] = False
    boxes: Annotated[
        Path | None,
        Option(exists=True, help="Or on boxes: a table of image, x0, y0, x1, y1.", dir_okay=False),
    ] = None
    features: Annotated[
        str | None,
        Option(help="For images: dinov2[-base|-large], combo, harris_laplace, kadir_brady, log."),
    ] = None
    cache_dir: Annotated[Path | None, Option(help="A folder to keep image features in.")] = None
    quiet: Annotated[bool, Option("--quiet", "-q", help="Show no progress.")] = False


def with_option_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Show Typer the fields of a command's dataclass arguments as options of their own."""
    parameters = inspect.signature(command).parameters
    groups: dict[str, Any] = {
        name: parameter.annotation
        for name, parameter in parameters.items()
        if is_dataclass(parameter.annotation)
    }

    @wraps(command)
    def wrapper(**values: Any) -> None:
        for name, group in groups.items():
            values[name] = group(**{field.name: values.pop(field.name) for field in fields(group)})
        command(**values)

    flat = [parameter for name, parameter in parameters.items() if name not in groups]
    for group in groups.values():
        flat += inspect.signature(group).parameters.values()
    flat = [parameter.replace(kind=inspect.Parameter.KEYWORD_ONLY) for parameter in flat]
    wrapper.__signature__ = inspect.Signature(flat)  # type: ignore[attr-defined]
    wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in flat}
    return wrapper
