"""`bkm heatmap`."""

import sys
from pathlib import Path

from matplotlib.figure import Figure

from bkm_jax import load
from bkm_jax.cli.batch import run_batch
from bkm_jax.cli.outputs import batch_targets
from bkm_jax.io.atomic import atomic_write
from bkm_jax.io.cohort import list_slides
from bkm_jax.io.images import IMAGE_SUFFIXES
from bkm_jax.io.source import readable
from bkm_jax.patches import PatchMap


def run_heatmap(
    model_path: Path,
    paths: list[Path],
    output: Path,
    thumbnail: Path | None,
    smooth: bool,
    label: str | None,
) -> None:
    model = load(model_path)
    slides = [one for path in paths for one in (list_slides(path) if path.is_dir() else [path])]
    if not (slides := list(dict.fromkeys(one.absolute() for one in slides))):
        raise ValueError(f"{paths[0]} has no files of slides. Give their features, such as .h5.")
    pictures = dict(zip(slides, _thumbnails(slides, thumbnail), strict=True))

    def draw(slide: Path) -> tuple[PatchMap, Figure]:
        patches = PatchMap.of(model, slide, smooth, label)
        figure = Figure((13, 5.5), layout="constrained")
        figure.suptitle(readable(slide.stem), parse_math=False)
        for ax, uncertainty in zip(figure.subplots(1, 2), (False, True), strict=True):
            patches.draw(ax, uncertainty, pictures[slide])
        return patches, figure

    def write(slide: Path, drawn: tuple[PatchMap, Figure]) -> list[tuple[Path, Path, float]]:
        (patches, figure), (png, geojson) = drawn, targets[slide]
        png.parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(png) as file:
            figure.savefig(file, format="png", dpi=120)
        patches.write_geojson(geojson)
        return [(png, geojson, (patches.probability > 0.5).mean())]

    targets = batch_targets(slides, output, (".png", ".geojson"), filter(None, pictures.values()))
    run_batch(slides, draw, write, ("slide", "heatmap", "geojson", "positive_share"))


def _thumbnails(slides: list[Path], given: Path | None) -> list[Path | None]:
    if given is None or given.is_file():
        if given and len(slides) > 1:
            raise ValueError("One thumbnail is for one slide. Give --thumbnail their folder.")
        return [given] * len(slides)
    found = {path.stem: path for path in given.iterdir() if path.suffix.lower() in IMAGE_SUFFIXES}
    if missing := [slide.stem for slide in slides if slide.stem not in found]:
        print(f"Warning: {given} has no thumbnail for {', '.join(missing)}.", file=sys.stderr)
    return [found.get(slide.stem) for slide in slides]
