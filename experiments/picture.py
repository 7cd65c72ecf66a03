"""The README's picture: people found in free photographs, from labels on whole Graz images.

python -m experiments.picture [--quick]
"""

from matplotlib import cbook
from matplotlib.figure import Figure
from PIL import Image
from skimage import data

from bkm_jax.vision.plots import plot_localization
from experiments.recognizers import Trial
from experiments.runner import make_parser, start


def main(arguments: list[str] | None = None) -> None:
    runner = start(make_parser(__doc__).parse_args(arguments))
    recognizer = Trial(runner, "graz_people", "dinov2").recognizer
    hopper = Image.open(str(cbook.get_sample_data("grace_hopper.jpg", asfileobj=False)))
    camera, astronaut, coffee = map(
        Image.fromarray, (data.camera(), data.astronaut(), data.coffee())
    )
    images = [camera, astronaut, hopper, coffee]
    widths = [image.width / image.height for image in images]
    figure = Figure(figsize=(3.2 * sum(widths), 3.5), layout="constrained")
    axes = figure.subplots(1, len(images), width_ratios=widths)
    for image, chance, ax in zip(images, recognizer.predict_proba(images)[:, 1], axes, strict=True):
        found, boxes = recognizer.localize(image), recognizer.detect(image)
        plot_localization(image, found, boxes=boxes, colorbar=False, ax=ax)
        ax.set_title(f"P(person) = {chance:.2f}")
    runner.figure("people", figure)


if __name__ == "__main__":
    main()
