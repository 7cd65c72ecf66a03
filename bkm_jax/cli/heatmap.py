"""`bkm heatmap`."""

import sys
from contextlib import suppress
from pathlib import Path

from matplotlib.figure import Figure

from bkm_jax import load
from bkm_jax.cli.batch import run_batch
from bkm_jax.cli.outputs import batch_targets
from bkm_jax.io.atomic import atomic_write
from bkm_jax.io.cohort import list_slides
from bkm_jax.io.errors import DataFileError
from bkm_jax.io.images import IMAGE_SUFFIXES
from bkm_jax.io.keys import slide_name
from bkm_jax.io.slide import EmptySlideError, inspect_slide
from bkm_jax.io.source import MAX_BYTES, readable
from bkm_jax.patches import PatchMap
from bkm_jax.thumbnails import WHOLE_SLIDE_SUFFIXES


def run_heatmap(
    model_path: Path,
    paths: list[Path],
    output: Path,
    thumbnail: Path | None,
    smooth: bool,
    label: str | None,
    pixel_size: float | None,
    slide_size: tuple[float, float] | None,
) -> None:
    model = load(model_path)
    slides = []
    for path in paths:
        slides += _slides_with_patches(path) if path.is_dir() else [path]
    slides = list(dict.fromkeys(slide.absolute() for slide in slides))
    if not slides:
        raise ValueError(f"{paths[0]} has no files of slides. Give their features, such as .h5.")
    pictures = dict(zip(slides, _thumbnails(slides, thumbnail), strict=True))

    def draw(slide: Path) -> tuple[PatchMap, Figure]:
        patches = PatchMap.of(
            model, slide, smooth, label, pictures[slide], pixel_size, slide_size, needs_pixels=True
        )
        figure = Figure((13, 5.5), layout="constrained")
        figure.suptitle(readable(slide.stem), parse_math=False)
        for ax, uncertainty in zip(figure.subplots(1, 2), (False, True), strict=True):
            patches.draw(ax, uncertainty)
        return patches, figure

    def write(slide: Path, drawn: tuple[PatchMap, Figure]) -> list[tuple[Path, Path, float]]:
        patches, figure = drawn
        png, geojson = targets[slide]
        png.parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(png) as file:
            figure.savefig(file, format="png", dpi=120)
        patches.write_geojson(geojson)
        has_share = patches.quantity == "probability"
        return [(png, geojson, (patches.probability > 0.5).mean() if has_share else float("nan"))]

    targets = batch_targets(slides, output, (".png", ".geojson"), filter(None, pictures.values()))
    run_batch(slides, draw, write, ("slide", "heatmap", "geojson", "positive_share"))


def _thumbnails(slides: list[Path], given: Path | None) -> list[Path | None]:
    """Return each slide's picture or None, given one picture or a folder to match by name."""
    if given is None or given.is_file():
        if given and len(slides) > 1:
            raise ValueError("One thumbnail is for one slide. Give --thumbnail their folder.")
        return [given] * len(slides)
    # A whole-slide file comes later, and so takes the place of a picture of the same name.
    by_name = {
        slide_name(path.stem): path
        for suffixes in (IMAGE_SUFFIXES, WHOLE_SLIDE_SUFFIXES)
        for path in sorted(given.glob("*/*")) + sorted(given.iterdir())
        if path.suffix.lower() in suffixes
    }
    if missing := [slide.stem for slide in slides if slide_name(slide.stem) not in by_name]:
        print(f"Warning: {given} has no thumbnail for {', '.join(missing)}.", file=sys.stderr)
    return [by_name.get(slide_name(slide.stem)) for slide in slides]


def _slides_with_patches(folder: Path) -> list[Path]:
    """List a folder's slides, without any that have no patches.

    A slide with another fault stays in the list, and is reported when it is drawn.
    """
    paths = list_slides(folder)
    for path in list(paths):
        with suppress(DataFileError):
            try:
                inspect_slide(path, MAX_BYTES)
            except EmptySlideError:
                print(
                    f"Warning: left out {readable(path.stem)}, which has no patches.",
                    file=sys.stderr,
                )
                paths.remove(path)
    return paths
