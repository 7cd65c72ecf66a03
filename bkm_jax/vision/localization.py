"""From the probabilities of regions to a probability for every pixel (paper §5 and §6.4)."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial

import numpy as np
from numpy.typing import ArrayLike, NDArray
from PIL import Image

from bkm_jax.vision.checks import check_image, check_mask, check_regions
from bkm_jax.vision.crf.learning import fit_weights
from bkm_jax.vision.crf.model import CRF, Field, Weights, log_potentials
from bkm_jax.vision.crf.tree_sampler import marginals
from bkm_jax.vision.regions import Regions
from bkm_jax.vision.superpixels import normalized_cuts, segment_graph, slic, to_lab

# Pixels for each superpixel in the reduced copy that is segmented. More would follow edges more
# finely and take longer, though the regions are far coarser still.
_PIXELS_PER_SEGMENT = 256
# The least area of that copy, in pixels, so that a few large segments still follow the edges.
_MIN_PIXELS = 240 * 180
# In pixels: half a pixel's diagonal, the least radius that is sure to cover a pixel's centre.
_MIN_RADIUS = 0.71
_DEFAULT_CRF = CRF()


def localize(
    image: ArrayLike, regions: Regions, probabilities: ArrayLike, crf: CRF | None = _DEFAULT_CRF
) -> NDArray[np.float32]:
    """Return the probability that each pixel shows the object.

    Parameters
    ----------
    image : uint8 array of shape (height, width, 3) or (height, width)
    regions : Regions
        In the pixels of `image`. With none, the whole map is 0.
    probabilities : array of shape (regions,) or (regions, classes)
        The probability that each region lies on the object.
    crf : CRF or None
        None is the paper's "without CRF": a pixel takes the highest probability of the regions
        that cover it, or 0 if none does.

    Returns
    -------
    ndarray of shape (height, width) or (height, width, classes)
    """
    image = check_image(image)
    given = np.asarray(probabilities)
    by_class = given.T if given.ndim == 2 else [given]
    columns = [check_regions(regions, column) for column in by_class]
    if crf is not None and not isinstance(crf, CRF):
        raise TypeError(f"crf must be a CRF, such as CRF(), or None; got {crf!r}.")
    if crf is None or not regions.size:
        maps = [_paint_regions(image.shape, regions, column) for column in columns]
    else:
        segments, fields = _build_fields(image, regions, columns, crf)
        maps = [_enlarge(_marginals(field, crf)[segments], image.shape) for field in fields]
    return np.dstack(maps) if given.ndim == 2 else maps[0]


def fit_crf(
    examples: Iterable[tuple[ArrayLike, Regions, ArrayLike, ArrayLike]], crf: CRF = _DEFAULT_CRF
) -> CRF:
    """Learn a CRF's weights from a few images with masks.

    Parameters
    ----------
    examples : iterable of (image, regions, probabilities, mask)
        The first three as for `localize`. The mask has the image's height and width and is
        non-zero on the object. Probabilities should be predictions that did not see the mask.
    crf : CRF
        Where learning starts. An `edge_sensitivity` of 0 stays 0.

    Returns
    -------
    CRF
        A copy with `eta`, `edge_sensitivity`, `region_weight`, `bias` and `floor` set to
        minimise the log loss of the masks' pixels.
    """
    fields, pixel_counts = [], []
    for index, (image, regions, probabilities, mask) in enumerate(examples):
        image, mask = check_image(image), check_mask(mask, f"Mask {index}")
        if mask.shape != image.shape[:2]:
            raise ValueError(
                f"Mask {index} has shape {mask.shape} but its image has {image.shape[:2]}: "
                "resize the mask to match."
            )
        columns = [check_regions(regions, probabilities)]
        segments, [field] = _build_fields(image, regions, columns, crf)
        cells = 2 * _enlarge(segments, mask.shape) + mask  # flat indices into (segments, 2)
        fields.append(field)
        pixel_counts.append(
            np.bincount(cells.ravel(), minlength=field.evidence.size).reshape(-1, 2)
        )
    if not fields or not np.concatenate(pixel_counts).any(axis=0).all():
        raise ValueError(
            "Learning a CRF needs masks that hold both object (non-zero) and background (0) pixels."
        )
    return fit_weights(crf, fields, pixel_counts)


def _marginals(field: Field, crf: CRF) -> np.ndarray:
    log_odds, coupling = log_potentials(Weights.of(crf), field)
    return marginals(log_odds, field.edges, coupling, crf.num_sweeps, crf.random_state)


def _build_fields(
    image: np.ndarray, regions: Regions, columns: list[np.ndarray], crf: CRF
) -> tuple[np.ndarray, list[Field]]:
    """Return the superpixels of a reduced copy of the image, and a field over them per class."""
    small = _reduce(image, max(_MIN_PIXELS, _PIXELS_PER_SEGMENT * crf.num_segments))
    segmenter = slic if crf.superpixels == "slic" else normalized_cuts
    segments = segmenter(small, crf.num_segments)
    graph = segment_graph(segments, to_lab(small))
    evidence_of = _EVIDENCE_FUNCTIONS[crf.evidence]
    regions = regions.rescale(image.shape, small.shape)
    evidence = np.stack([evidence_of(segments, regions, column) for column in columns])
    # Only "overlap" can leave a segment with no evidence for either label.
    evidence[~evidence.any(axis=2)] = 1, crf.untouched
    shared_border = graph.border / 2 * (1 / graph.contour[graph.edges]).sum(axis=1)
    return segments, [
        Field(class_evidence, graph.edges, shared_border, graph.contrast)
        for class_evidence in evidence
    ]


def _max_evidence(segments: np.ndarray, regions: Regions, probabilities: np.ndarray) -> np.ndarray:
    """Average the map without a CRF over each segment."""
    return _by_segment(segments, _paint_regions(segments.shape, regions, probabilities))


def _blended_evidence(
    segments: np.ndarray, regions: Regions, probabilities: np.ndarray, background_weight: float
) -> np.ndarray:
    """Average over each segment the blend Σ w p / (Σ w + `background_weight`) of the regions.

    At a distance d from its centre, inside its radius r, a region of probability p has the weight
    w = (median radius / r) · exp(-2 (d / r)²).
    """
    total, total_weight = np.zeros((2, *segments.shape))
    rows, columns = np.mgrid[: segments.shape[0], : segments.shape[1]]
    radii = np.maximum(regions.radius, 1)
    peaks = np.median(radii) / radii if regions.size else radii
    for index, (window, inside) in enumerate(_discs(segments.shape, regions)):
        distance = np.hypot(columns[window] - regions.x[index], rows[window] - regions.y[index])
        region_weight = inside * peaks[index] * np.exp(-2 * (distance / radii[index]) ** 2)
        total[window] += region_weight * probabilities[index]
        total_weight[window] += region_weight
    return _by_segment(segments, total / np.maximum(total_weight + background_weight, 1e-9))


def _by_segment(segments: np.ndarray, painted: np.ndarray) -> np.ndarray:
    """Return (segments, 2): one minus each segment's mean of the map `painted`, and that mean."""
    mean = np.bincount(segments.ravel(), painted.ravel()) / np.bincount(segments.ravel())
    return np.stack([1 - mean, mean], axis=1)


def _overlap_evidence(
    segments: np.ndarray, regions: Regions, probabilities: np.ndarray
) -> np.ndarray:
    """Share each region among the segments that it overlaps (eq. 29)."""
    evidence = np.zeros((segments.max() + 1, 2))
    discs = _discs(segments.shape, regions)
    for (window, inside), probability in zip(discs, probabilities, strict=True):
        covered = segments[window][inside]
        overlap = np.bincount(covered, minlength=len(evidence)) / max(len(covered), 1)
        evidence += overlap[:, None] * (1 - probability, probability)
    return evidence


_EVIDENCE_FUNCTIONS: dict[str, Callable[[np.ndarray, Regions, np.ndarray], np.ndarray]] = {
    "max": _max_evidence,
    "mean": partial(_blended_evidence, background_weight=0),
    "density": partial(_blended_evidence, background_weight=1),
    "overlap": _overlap_evidence,
}


def _paint_regions(
    shape: tuple[int, ...], regions: Regions, probabilities: np.ndarray
) -> NDArray[np.float32]:
    """Give each pixel the highest probability of the regions that cover it, or 0 if none does."""
    painted = np.zeros(shape[:2], np.float32)
    order = np.argsort(probabilities)
    discs = _discs(shape, regions.select(order))
    for (window, inside), probability in zip(discs, probabilities[order], strict=True):
        painted[window][inside] = probability
    return painted


def _discs(
    shape: tuple[int, ...], regions: Regions
) -> Iterator[tuple[tuple[slice, slice], np.ndarray]]:
    """Yield each region's bounding window in an image, and which of its pixels are inside."""
    rows, columns = np.arange(shape[0]), np.arange(shape[1])
    radii = np.maximum(regions.radius, _MIN_RADIUS)
    for x, y, radius in zip(regions.x.tolist(), regions.y.tolist(), radii.tolist(), strict=True):
        down = slice(max(int(y - radius), 0), max(int(y + radius) + 1, 0))
        across = slice(max(int(x - radius), 0), max(int(x + radius) + 1, 0))
        yield (down, across), (columns[across] - x) ** 2 <= radius**2 - (rows[down, None] - y) ** 2


def _reduce(image: np.ndarray, num_pixels: int) -> np.ndarray:
    """Shrink an image to an area of about `num_pixels`, unless it is smaller already."""
    height, width, _ = image.shape
    scale = (num_pixels / (height * width)) ** 0.5
    if scale >= 1:
        return image
    size = max(round(width * scale), 1), max(round(height * scale), 1)
    return np.asarray(Image.fromarray(image).resize(size, Image.Resampling.BILINEAR))


def _enlarge(values: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Resize a 2-D array to an image's shape by taking the nearest value."""
    for axis in (1, 0):
        nearest = (np.arange(shape[axis]) + 0.5) * values.shape[axis] / shape[axis]
        values = values.take(nearest.astype(int), axis=axis)
    return values
