"""The subcommands and their arguments.

Each imports its work only when it runs, so that `--help` loads neither JAX nor pandas.
"""

from pathlib import Path
from typing import Annotated

from typer import Argument, BadParameter, Option, Typer

from bkm_jax.cli.options import ModelOptions, ReadOptions, with_option_groups

app = Typer(
    help="Learn which instances matter from labels on whole bags or photographs.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)

Model = Annotated[Path, Argument(metavar="MODEL", exists=True, help="A file from `bkm fit`.")]
Table = Annotated[
    Path | None, Option("--output", "-o", help="The CSV to write; by default stdout.")
]
Data = Annotated[
    Path,
    Argument(
        metavar="DATA",
        exists=True,
        help="A bag file, a folder of slides, or images in a subfolder a class or in a table.",
    ),
]


@app.command()
@with_option_groups
def fit(
    data: Data,
    output: Annotated[Path, Option("--output", "-o", help="The model file to write.")],
    reading: ReadOptions,
    options: ModelOptions,
    checkpoint: Annotated[
        Path | None, Option(help="A folder from which the same command resumes.")
    ] = None,
) -> None:
    """Train a model. Of a table with splits, use the train rows."""
    from bkm_jax.cli.train import run_fit

    run_fit(data, output, reading, options, checkpoint)


@app.command()
@with_option_groups
def predict(
    model: Model,
    data: Data,
    reading: ReadOptions,
    output: Table = None,
    instances: Annotated[
        bool, Option("--instances", help="One row for each instance or image region.")
    ] = False,
) -> None:
    """Give each bag or image a label and a probability, or a number; an interval; and a novelty."""
    from bkm_jax.cli.predict import run_predict

    run_predict(model, data, output, instances, reading)


@app.command()
@with_option_groups
def explain(
    model: Model,
    data: Data,
    reading: ReadOptions,
    output: Table = None,
    label: Annotated[str | None, Option(help="Of several classes, the one to explain.")] = None,
) -> None:
    """Say what each instance adds to its bag, and which training instance it resembles."""
    from bkm_jax.cli.advise import run_explain

    run_explain(model, data, output, label, reading)


@app.command()
def suggest(
    model: Model,
    output: Table = None,
    count: Annotated[int, Option("--count", "-n", min=1, help="How many to name.")] = 20,
) -> None:
    """Name training instances to label, for `bkm fit --instance-labels`."""
    from bkm_jax.cli.advise import run_suggest

    run_suggest(model, output, count)


@app.command()
@with_option_groups
def evaluate(
    paths: Annotated[list[Path], Argument(metavar="[MODEL] DATA", exists=True)],
    reading: ReadOptions,
    options: ModelOptions,
    folds: Annotated[
        int | None, Option(min=2, help="Cross-validate with this many folds; by default 5.")
    ] = None,
    repeats: Annotated[int, Option(min=1, help="Cross-validate this many times.")] = 1,
    report: Annotated[Path | None, Option(help="An HTML page to write it all to.")] = None,
    predictions: Annotated[Path | None, Option(help="A CSV for the held-out predictions.")] = None,
) -> None:
    """Score a model on held-out data, or cross-validate it beside simple baselines.

    With MODEL, score it on DATA: on its test rows, if it has splits. With DATA alone, train on
    its train rows and score the test rows, or cross-validate if it has no splits. --folds,
    --repeats or --group always cross-validate, with MODEL's settings if it is given.
    """
    if len(paths) > 2:
        raise BadParameter("give DATA, or MODEL and DATA.")
    from bkm_jax.cli.evaluate import run_evaluate

    model = paths[0] if len(paths) == 2 else None
    run_evaluate(model, paths[-1], folds, repeats, reading, options, report, predictions)


@app.command()
def localize(
    model: Model,
    images: Annotated[
        list[Path],
        Argument(metavar="IMAGES...", exists=True, help="Files, folders, or a table's test rows."),
    ],
    output: Annotated[Path, Option("--output", "-o", help="The folder to write to.")],
    crf: Annotated[bool, Option(help="Whether to smooth the regions over superpixels.")] = True,
    threshold: Annotated[float, Option(min=0, max=1, help="The mask's least probability.")] = 0.5,
    ground_truth: Annotated[
        Path | None,
        Option(exists=True, dir_okay=False, help="A COCO file, whose ids results.json then has."),
    ] = None,
) -> None:
    """Write an overlay and a mask of the object for each image, and tables of its boxes."""
    from bkm_jax.cli.localize import run_localize

    run_localize(model, images, output, crf, threshold, ground_truth)


@app.command()
def heatmap(
    model: Model,
    slides: Annotated[
        list[Path],
        Argument(metavar="SLIDES...", exists=True, help="Files of features, or folders."),
    ],
    output: Annotated[Path, Option("--output", "-o", help="The folder to write to.")],
    thumbnail: Annotated[
        Path | None,
        Option(
            exists=True, help="A whole-slide file or a picture to draw over, or a folder of them."
        ),
    ] = None,
    pixel_size: Annotated[
        float | None,
        Option("--pixel-size", "--mpp", help="In micrometres, for coordinates in those."),
    ] = None,
    slide_size: Annotated[
        tuple[float, float] | None,
        Option(metavar="WIDTH HEIGHT", help="In pixels, if no file gives it."),
    ] = None,
    smooth: Annotated[
        bool,
        Option("--smooth/--no-smooth", "--crf", help="Whether neighbouring patches have a say."),
    ] = True,
    label: Annotated[str | None, Option(help="Of several classes, the one to map.")] = None,
) -> None:
    """Draw each slide's probabilities and their spread, and write them as GeoJSON for QuPath."""
    from bkm_jax.cli.heatmap import run_heatmap

    run_heatmap(model, slides, output, thumbnail, smooth, label, pixel_size, slide_size)


@app.command()
def summary(model: Model) -> None:
    """Show a model's settings and how well its chains agree."""
    from bkm_jax import load
    from bkm_jax.cli.train import describe

    print(describe(load(model)))


@app.command()
def demo(
    output: Annotated[Path, Option("--output", "-o", help="The figure to write.")] = Path(
        "demo.png"
    ),
) -> None:
    """Find faces in composed scenes, from scene labels alone. Downloads nothing."""
    from bkm_jax.cli.demo import run_demo

    run_demo(output)
