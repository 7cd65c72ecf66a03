"""Superpixels: small connected segments that follow an image's edges (paper §5)."""

from numbers import Integral
from typing import NamedTuple

import numpy as np
import scipy.linalg
from numpy.typing import ArrayLike
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components, dijkstra
from skimage.color import rgb2lab
from skimage.segmentation import slic as skimage_slic

from bkm_jax.vision.checks import check_image

# The Lab distance that SLIC trades for one segment's width. A larger one gives squarer segments,
# which follow edges less closely.
_COMPACTNESS = 15.0
# Rounds of SLIC's k-means. More refine the borders, and the time grows in proportion.
_SLIC_ITERATIONS = 4
# Pixels for each segment. With this many or fewer there is nothing to cluster, so a grid is used.
_MIN_SLIC_PIXELS = 4
# SLIC pieces for each segment of a normalised cut. More give finer borders, at cubic cost.
_PIECES_PER_SEGMENT = 4
# The least number of pieces, so that a cut into few segments still follows the edges.
_MIN_PIECES = 400
# How fast the affinity of two pieces decays per unit of contrast. More cuts at weaker edges.
_AFFINITY_DECAY = 2
# Affinity added for each pixel of border. It keeps the graph connected, so that no speck becomes a
# segment.
_MIN_AFFINITY = 0.01


class SegmentGraph(NamedTuple):
    """Which segments touch, and along how many pixel sides."""

    edges: np.ndarray  # (edges, 2), each pair once
    border: np.ndarray  # (edges,) b_kl of eq. 30
    contour: np.ndarray  # (segments,) b_k of eq. 30, the image's frame included
    contrast: np.ndarray  # (edges,) squared distance of mean Lab colours, over its image mean


def slic(image: ArrayLike, num_segments: int = 200) -> np.ndarray:
    """Split an image into about `num_segments` superpixels with SLIC, the quick option.

    Parameters
    ----------
    image : uint8 array of shape (height, width, 3) or (height, width)
    num_segments : int

    Returns
    -------
    ndarray of shape (height, width)
        Each pixel's segment, numbered from 0 without gaps.
    """
    _check_count(num_segments)
    return _slic(to_lab(image), num_segments)


def normalized_cuts(image: ArrayLike, num_segments: int = 200) -> np.ndarray:
    """Split an image into exactly `num_segments` connected superpixels by Normalized Cuts.

    The multi-way cut (Yu and Shi, 2003) is taken on a graph of small SLIC pieces, not of pixels.
    Its cost grows with the cube of `num_segments`: beyond about 500, use `slic`.

    Parameters
    ----------
    image : uint8 array of shape (height, width, 3) or (height, width)
    num_segments : int
        An image with fewer pixels gets one segment a pixel.

    Returns
    -------
    ndarray of shape (height, width)
        Each pixel's segment, numbered from 0 without gaps.
    """
    _check_count(num_segments)
    lab = to_lab(image)
    num_pieces = max(_PIECES_PER_SEGMENT * num_segments, _MIN_PIECES)
    pieces = _slic(lab, num_pieces)
    if pieces.max() < num_segments:  # On fine noise SLIC merges nearly all its fragments.
        pieces = _grid(len(lab), lab.shape[1], num_pieces)
    if pieces.max() < num_segments:
        return pieces

    graph = segment_graph(pieces, lab)
    affinity = graph.border * (np.exp(-_AFFINITY_DECAY * graph.contrast) + _MIN_AFFINITY)
    embedding = _leading_eigenvectors(graph.edges, affinity, num_segments)
    # Pivoted QR picks one typical piece a segment, and the rotation that best lines those up
    # with the axes sorts the rest (Damle, Minden and Ying, 2019). Nothing is random.
    seeds = scipy.linalg.qr(embedding.T, mode="r", pivoting=True)[1][:num_segments]
    rotation, _ = scipy.linalg.polar(embedding[seeds].T)
    segments = np.abs(embedding @ rotation).argmax(axis=1)
    segments[seeds] = np.arange(num_segments)
    return _reattach_strays(segments, seeds, graph)[pieces]


def to_lab(image: ArrayLike) -> np.ndarray:
    """Convert a uint8 image to float32 CIELAB."""
    return rgb2lab(check_image(image) / np.float32(255))


def segment_graph(segments: np.ndarray, lab: np.ndarray) -> SegmentGraph:
    """Measure the borders between the segments of a CIELAB image."""
    count = int(segments.max()) + 1
    pairs = []
    for grid in (segments, segments.T):
        differs = grid[1:] != grid[:-1]
        pairs.append(np.stack([grid[1:][differs], grid[:-1][differs]], axis=1))
    sides = np.sort(np.concatenate(pairs), axis=1).astype(np.int64)
    codes, border = np.unique(sides[:, 0] * count + sides[:, 1], return_counts=True)
    edges = np.stack(np.divmod(codes, count), axis=1)
    frame = [segments[0], segments[-1], segments[:, 0], segments[:, -1]]
    contour = np.bincount(np.concatenate([sides.ravel(), *frame]), minlength=count)

    flat = segments.ravel()
    totals = np.stack([np.bincount(flat, lab[..., channel].ravel()) for channel in range(3)])
    colour = totals / np.bincount(flat)
    distance = ((colour[:, edges[:, 0]] - colour[:, edges[:, 1]]) ** 2).sum(axis=0)
    # A Lab distance of 1 is invisible: without the floor, a blank image's noise would be edges.
    typical = max(distance.sum() / max(len(distance), 1), 1.0)
    return SegmentGraph(edges, border, contour, distance / typical)


def _check_count(num_segments: int) -> None:
    if not isinstance(num_segments, Integral) or num_segments < 1:
        raise ValueError(f"num_segments must be a positive integer, got {num_segments!r}.")


def _slic(lab: np.ndarray, num_segments: int) -> np.ndarray:
    height, width, _ = lab.shape
    if height * width <= _MIN_SLIC_PIXELS * num_segments:
        return _grid(height, width, num_segments)
    return skimage_slic(
        lab,
        n_segments=num_segments,
        # scikit-image stretches its input to [0, 1], which would change the units.
        compactness=_COMPACTNESS / max(float(np.ptp(lab)), 1.0),
        max_num_iter=_SLIC_ITERATIONS,
        convert2lab=False,
        min_size_factor=0.25,
        start_label=0,
    )


def _grid(height: int, width: int, count: int) -> np.ndarray:
    """Tile an image with at least `count` rectangles, or with its pixels if they are fewer."""
    rows = min(int(np.ceil(np.sqrt(count * height / width))), height, count)
    columns = min(-(-count // rows), width)
    rows = min(-(-count // columns), height)
    row, column = np.ogrid[:height, :width]
    return row * rows // height * columns + column * columns // width


def _leading_eigenvectors(edges: np.ndarray, affinity: np.ndarray, count: int) -> np.ndarray:
    """Return the top eigenvectors of D^-1/2 W D^-1/2, the relaxed normalised cut."""
    size = edges.max() + 1
    weights = np.zeros((size, size), np.float32)
    weights[edges[:, 0], edges[:, 1]] = weights[edges[:, 1], edges[:, 0]] = affinity
    scale = weights.sum(axis=1) ** -0.5
    # With a quarter of the spectrum wanted, divide and conquer on all of it is the quickest.
    _, vectors = scipy.linalg.eigh(scale[:, None] * weights * scale, driver="evd")
    return vectors[:, -count:]


def _reattach_strays(segments: np.ndarray, seeds: np.ndarray, graph: SegmentGraph) -> np.ndarray:
    """Give each piece that is cut off from its segment's seed to the most similar neighbour."""
    first, second = graph.edges.T.astype(np.int32)
    shape = (len(segments),) * 2
    inside = segments[first] == segments[second]
    within = coo_array((inside[inside], (first[inside], second[inside])), shape)
    _, component = connected_components(within, directed=False)
    attached = np.flatnonzero(component == component[seeds][segments])
    lengths = coo_array((graph.contrast + 1e-3, (first, second)), shape)
    *_, nearest = dijkstra(
        lengths, directed=False, indices=attached, min_only=True, return_predecessors=True
    )
    return segments[nearest]
