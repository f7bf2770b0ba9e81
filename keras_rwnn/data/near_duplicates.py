"""Detection of augmented, resized and re-encoded copies of an image.

1. Each image is reduced to a grayscale thumbnail, its signature.
2. An inverted index over low-frequency DCT coefficients finds each signature's nearest neighbors in
   all eight orientations, and the nearest neighbor of each of several crops.
3. Close neighbors are aligned by an affine warp. They match if their distance is small, and also
   much smaller than the distance to a more remote neighbor. This ratio test separates copies from
   look-alikes, such as handwritten digits, whose neighbors are all close.
4. An image with more copies than the rank of that remote neighbor fails the ratio test. Its copies
   form a cluster instead: their neighbors are all close, and all in the cluster.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
from threadpoolctl import threadpool_limits

from keras_rwnn.data.disk_array import Pixels, iter_blocks

SIGNATURE_SIDE = 24
MIN_IMAGE_SIDE = 12  # Smaller images have too few pixels to tell a copy from a look-alike.
# The score of the pairs that connect a cluster, which is either copies or a class's appearance.
CLUSTER_SCORE = 1.0

_CENTER = (SIGNATURE_SIDE - 1) / 2
_BLOCK_SIZE = 512
_MIN_THREADED_IMAGES = 10_000
_THREAD_COUNT = 2
_ORIENTATION_COUNT = 8
_FREQUENCY_COUNT = 8
_MIN_CONTRAST = 0.5  # In gray levels. Below it, a signature is mostly rounding error.
_CELL_SIZE = 384
_MAX_CELL_SIZE = 4096  # Bounds the search time if most images are alike.
_CANDIDATE_COUNT = 6
_BACKGROUND_RANK = 32
_MIN_CLUSTER_RANK = 4
_WINDOW_SIDE = 16  # Excludes the border, which rotations fill and crops remove.
_ALIGNMENT_STEPS = 4
_ALIGNMENT_DAMPING = 0.05
_MAX_WARP = 0.35
_PROBE_BUDGET = 80_000  # Above 10,000 images, each query probes fewer cells.
_MIN_WHOLE_IMAGE_PROBES = 4
_MAX_CROP_SEARCH_IMAGES = 40_000  # The search for crops doubles the time of the detection.

# Distances are 1 - correlation. Ratios are relative to the neighbor at `_BACKGROUND_RANK`.
_MAX_CANDIDATE_DISTANCE = 0.3
_MAX_CANDIDATE_RATIO = 0.6
_MAX_DISTANCE = 0.12
_MAX_RATIO = 0.15
_NOISE_DISTANCE = 0.002


class _Crop(NamedTuple):
    """A crop's side as a fraction of the signature's, and its offset in signature pixels."""

    scale: float
    row_offset: float
    column_offset: float


_WHOLE_IMAGE = _Crop(1, 0, 0)
_CROPS = (
    _Crop(0.82, 0, 0),
    *(_Crop(0.88, rows, columns) for rows in (-1.4, 1.4) for columns in (-1.4, 1.4)),
)


class Matches(NamedTuple):
    """Pairs of signature indices, and each pair's distance as a fraction of its threshold."""

    first: np.ndarray
    second: np.ndarray
    scores: np.ndarray


class _Neighbors(NamedTuple):
    """Arrays of shape (signatures, neighbors). `orientations` maps a neighbor to its query."""

    indices: np.ndarray
    orientations: np.ndarray
    distances: np.ndarray


def compute_signatures(pixels: Pixels) -> np.ndarray:
    """Return the uint8 grayscale thumbnail of each image, of shape (count, 24, 24)."""
    rows, columns = map(_make_resize_matrix, pixels.shape[1:3])
    luma = np.array([0.299, 0.587, 0.114] if pixels.shape[-1] == 3 else [1], np.float32)

    def reduce_block(block: np.ndarray) -> np.ndarray:
        gray = (block.reshape(-1, len(luma)).astype(np.float32) @ luma).reshape(block.shape[:3])
        return np.rint(rows @ gray @ columns.T).astype(np.uint8)

    # The parts bound the size of the float32 copy.
    blocks = (part for whole in iter_blocks(pixels) for part in np.array_split(whole, 8))
    empty = np.empty((0, SIGNATURE_SIDE, SIGNATURE_SIDE), np.uint8)
    with threadpool_limits(1, "blas"):
        return np.concatenate([empty, *_map_blocks(reduce_block, blocks, len(pixels))])


def find_near_copies(signatures: np.ndarray, reference_signatures: np.ndarray) -> np.ndarray:
    """Return for each of `signatures` whether it is a copy of one of `reference_signatures`."""
    all_signatures = np.concatenate([signatures, reference_signatures])
    first, second, scores = find_matches(all_signatures)
    is_copy = scores < CLUSTER_SCORE
    groups = find_components(len(all_signatures), first[is_copy], second[is_copy])
    return np.isin(groups[: len(signatures)], groups[len(signatures) :])


def find_components(count: int, first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the connected component of each of `count` nodes, given the ends of the edges."""
    from scipy.sparse import coo_array, csgraph

    graph = coo_array((np.ones(len(first), bool), (first, second)), shape=(count, count))
    return csgraph.connected_components(graph, directed=False)[1]


def find_matches(signatures: np.ndarray) -> Matches:
    """Return pairs that connect the copies of each image, independent of the signatures' order."""
    keys = signatures.reshape(len(signatures), SIGNATURE_SIDE**2).view(f"V{SIGNATURE_SIDE**2}")
    _, distinct, inverse = np.unique(keys.ravel(), return_index=True, return_inverse=True)
    is_uniform = np.ptp(signatures, axis=(1, 2)) == 0  # Many colors share one gray level.
    repeated = np.flatnonzero((distinct[inverse] != np.arange(len(signatures))) & ~is_uniform)
    # The products are too small for BLAS's threads, so whole blocks run in parallel instead.
    with threadpool_limits(1, "blas"):
        first, second, scores = _match_distinct(signatures[distinct])
    return Matches(
        np.concatenate([distinct[first], repeated]),
        np.concatenate([distinct[second], distinct[inverse[repeated]]]),
        np.concatenate([scores, np.zeros(len(repeated))]),
    )


def _match_distinct(signatures: np.ndarray) -> Matches:
    if len(signatures) < 2:
        return Matches(np.empty(0, int), np.empty(0, int), np.empty(0))
    crops = _CROPS if len(signatures) <= _MAX_CROP_SEARCH_IMAGES else ()
    whole_descriptors, *crop_descriptors = _compute_descriptors(signatures, (_WHOLE_IMAGE, *crops))
    index = _InvertedIndex(whole_descriptors)
    rank = min(_BACKGROUND_RANK, max(len(signatures) // 4, 3))
    probe_count = min(_PROBE_BUDGET // len(signatures), _ORIENTATION_COUNT)
    neighbors = index.search(whole_descriptors, rank, max(probe_count, _MIN_WHOLE_IMAGE_PROBES))
    limits = _MAX_CANDIDATE_RATIO * neighbors.distances[:, -1:]
    limits = np.clip(limits, _NOISE_DISTANCE, _MAX_CANDIDATE_DISTANCE)

    is_candidate = neighbors.distances[:, :_CANDIDATE_COUNT] < limits
    pairs = [_measure_pairs(signatures, neighbors, np.nonzero(is_candidate), _WHOLE_IMAGE)]
    is_matched = np.zeros_like(is_candidate)
    is_matched[is_candidate] = pairs[0][2] < _MAX_DISTANCE
    for crop, descriptors in zip(crops, crop_descriptors, strict=True):
        nearest = index.search(descriptors, 1, probe_count)
        is_known = is_matched & (neighbors.indices[:, :_CANDIDATE_COUNT] == nearest.indices)
        is_new = (nearest.distances < limits) & ~is_known.any(axis=1, keepdims=True)
        pairs.append(_measure_pairs(signatures, nearest, np.nonzero(is_new), crop))
    first, second, distances = map(np.concatenate, zip(*pairs, strict=True))

    is_close = distances < _MAX_DISTANCE
    rows = np.union1d(first[is_close], second[is_close])
    rows = rows[np.isfinite(neighbors.distances[rows, -1])]
    background = np.ones(len(signatures))
    background[rows] = _measure_pairs(signatures, neighbors, (rows, -1), _WHOLE_IMAGE)[2]
    thresholds = _MAX_RATIO * np.minimum(background[first], background[second])
    scores = distances / np.clip(thresholds, _NOISE_DISTANCE, _MAX_DISTANCE)
    copies = Matches(first[scores < 1], second[scores < 1], scores[scores < 1])
    clusters = _match_clusters(signatures, neighbors)
    return Matches(*map(np.concatenate, zip(copies, clusters, strict=True)))


def _match_clusters(signatures: np.ndarray, neighbors: _Neighbors) -> Matches:
    """Connect each set of images that contains all their neighbors, if most align with these."""
    rank = max(neighbors.indices.shape[1] // 2, _MIN_CLUSTER_RANK)
    distances = neighbors.distances[:, :rank]
    is_dense = np.sum(distances < _MAX_CANDIDATE_DISTANCE, axis=1) == rank
    first, columns = np.nonzero(np.broadcast_to(is_dense[:, None], distances.shape))
    second = neighbors.indices[first, columns]
    clusters = find_components(len(signatures), first, second)
    rows = np.flatnonzero(~np.isin(clusters, clusters[~is_dense]))
    aligned = _measure_pairs(signatures, neighbors, (rows, distances.shape[1] - 1), _WHOLE_IMAGE)[2]
    aligned_counts = np.bincount(clusters[rows], aligned < _MAX_DISTANCE, clusters.max() + 1)
    is_edge = (2 * aligned_counts > np.bincount(clusters))[clusters[first]]
    return Matches(first[is_edge], second[is_edge], np.full(is_edge.sum(), CLUSTER_SCORE))


def _make_resize_matrix(length: int, scale: float = 1, offset: float = 0) -> np.ndarray:
    """Return antialiased bilinear weights that resize a crop of an axis to `SIGNATURE_SIDE`."""
    step = scale * length / SIGNATURE_SIDE
    centers = (np.arange(SIGNATURE_SIDE) - _CENTER) * step + (length - 1) / 2 + offset
    weights = np.maximum(0, 1 - np.abs(centers[:, None] - np.arange(length)) / max(step, 1))
    return (weights / weights.sum(axis=1, keepdims=True)).astype(np.float32)


def _make_blur_matrix(sigma: float) -> np.ndarray:
    positions = np.arange(SIGNATURE_SIDE)
    weights = np.exp(-0.5 * ((positions[:, None] - positions) / sigma) ** 2)
    return (weights / weights.sum(axis=1, keepdims=True)).astype(np.float32)


def _extract_detail(signatures: np.ndarray) -> np.ndarray:
    """Apply a band-pass filter, which removes noise and the illumination that images share."""
    fine, coarse = _make_blur_matrix(0.6), _make_blur_matrix(2.5)
    values = signatures.astype(np.float32)
    return fine @ values @ fine.T - coarse @ values @ coarse.T


def _normalize_rows(values: np.ndarray) -> np.ndarray:
    return values / np.maximum(np.linalg.norm(values, axis=-1, keepdims=True), 1e-6)


def _compute_descriptors(signatures: np.ndarray, crops: tuple[_Crop, ...]) -> np.ndarray:
    """Return unit vectors of windowed DCT coefficients for each crop, or zeros without detail."""
    positions = (np.arange(SIGNATURE_SIDE, dtype=np.float32) + 0.5) / SIGNATURE_SIDE
    frequencies = np.arange(_FREQUENCY_COUNT, dtype=np.float32)[:, None]
    basis = np.cos(np.pi * frequencies * positions) * np.sin(np.pi * positions)
    projections = [
        [basis @ _make_resize_matrix(SIGNATURE_SIDE, scale, offset) for offset in offsets]
        for scale, *offsets in crops
    ]
    descriptors = np.empty((len(crops), len(signatures), _FREQUENCY_COUNT**2), np.float32)
    for block in _iter_slices(len(signatures)):
        detail = _extract_detail(signatures[block])
        detail[detail.std(axis=(1, 2)) < _MIN_CONTRAST] = 0
        for target, (rows, columns) in zip(descriptors, projections, strict=True):
            target[block] = _normalize_rows((rows @ detail @ columns.T).reshape(len(detail), -1))
    return descriptors


def _map_blocks(function: Callable[[Any], Any], blocks: Iterable[Any], count: int) -> Iterator[Any]:
    """Yield `function(block)` in order, on threads if the image `count` is large."""
    if count < _MIN_THREADED_IMAGES:
        return map(function, blocks)
    from keras_rwnn.data.sources import prefetch_map  # Imports Keras, unlike this module.

    return prefetch_map(blocks, function, _THREAD_COUNT)


def _iter_slices(count: int) -> Iterator[slice]:
    return (slice(start, start + _BLOCK_SIZE) for start in range(0, count, _BLOCK_SIZE))


def _orient_images(images: np.ndarray, orientations: np.ndarray) -> np.ndarray:
    """Reverse the columns if bit 0 is set, the rows if bit 1 is, then transpose if bit 2 is."""
    bits = orientations[:, None, None]
    images = np.where(bits & 1, images[:, :, ::-1], images)
    images = np.where(bits & 2, images[:, ::-1], images)
    return np.where(bits & 4, images.mT, images)


class _InvertedIndex:
    """Descriptors in the cell of their closest center, each in the orientation closest to it.

    A query probes several (cell, orientation) pairs. With one cell, eight probes are exhaustive.
    """

    def __init__(self, descriptors: np.ndarray) -> None:
        orientations = np.arange(_ORIENTATION_COUNT)
        # Reversing an axis of an image negates the coefficients of its odd frequencies.
        odd = (-1) ** np.arange(_FREQUENCY_COUNT)
        bits = orientations[:, None, None]
        signs = np.where(bits & 1, odd, 1) * np.where(bits & 2, odd[:, None], 1)
        indices = np.arange(_FREQUENCY_COUNT**2).reshape(1, _FREQUENCY_COUNT, _FREQUENCY_COUNT)
        identity = np.eye(_FREQUENCY_COUNT**2, dtype=np.float32)
        signs, columns = (
            np.where(bits & 4, a.mT, a).reshape(len(bits), -1) for a in (signs, indices)
        )
        # `descriptor @ self._transforms[orientation]` describes the oriented image.
        self._transforms = (identity[columns] * signs[..., None].astype(np.float32)).mT.copy()
        # At [a, b], the orientation that is equal to applying `a` and then undoing `b`.
        products = self._transforms[:, None] @ self._transforms.mT
        self._relative = np.einsum("abij,cij->abc", products, self._transforms).argmax(axis=2)

        count = len(descriptors)
        cell_count = min(math.ceil(count / _CELL_SIZE), 2 * math.isqrt(count))
        centers = descriptors[(np.arange(cell_count) * 2 + 1) * count // (2 * cell_count)]
        self._centers = (centers @ self._transforms.mT).swapaxes(0, 1).reshape(-1, centers.shape[1])
        cells, self._orientations = np.divmod(
            self._find_closest_centers(descriptors, 1)[:, 0], _ORIENTATION_COUNT
        )
        self._descriptors = np.empty_like(descriptors)
        for orientation, transform in enumerate(self._transforms):
            rows = self._orientations == orientation
            self._descriptors[rows] = descriptors[rows] @ transform
        self._members = [rows[:_MAX_CELL_SIZE] for rows in _group_indices(cells, cell_count)]

    def search(self, queries: np.ndarray, count: int, probe_count: int) -> _Neighbors:
        """Return `count` neighbors of each query, nearest first, except the one of its own index.

        Missing neighbors have an infinite distance.
        """
        shape = (len(queries), count)
        neighbors = _Neighbors(
            np.zeros(shape, np.int32), np.zeros(shape, np.int8), np.full(shape, np.inf, np.float32)
        )
        probes = self._find_closest_centers(queries, probe_count).ravel()
        blocks = (
            (probe, positions[block] // probe_count)
            for probe, positions in enumerate(_group_indices(probes, len(self._centers)))
            if len(self._members[probe // _ORIENTATION_COUNT])
            for block in _iter_slices(len(positions))
        )

        def search_cell(block: tuple[int, np.ndarray]) -> tuple[np.ndarray, _Neighbors]:
            probe, rows = block
            cell, orientation = divmod(probe, _ORIENTATION_COUNT)
            members = self._members[cell]
            negated = -self._transforms[orientation] @ self._descriptors[members].T
            dissimilarities = queries[rows] @ negated
            own_columns = np.searchsorted(members[:-1], rows)
            is_member = members[own_columns] == rows
            dissimilarities[is_member, own_columns[is_member]] = np.inf
            columns = _select_smallest(dissimilarities, count)
            return rows, _Neighbors(
                members[columns],
                self._relative[self._orientations[members[columns]], orientation],
                1 + np.take_along_axis(dissimilarities, columns, 1),
            )

        for rows, cell_neighbors in _map_blocks(search_cell, blocks, len(queries)):
            _merge_neighbors(neighbors, rows, cell_neighbors)
        return neighbors

    def _find_closest_centers(self, queries: np.ndarray, count: int) -> np.ndarray:
        """Return the `count` closest oriented centers, each as cell * 8 + orientation."""
        blocks = (-queries[block] @ self._centers.T for block in _iter_slices(len(queries)))
        return np.concatenate([_select_smallest(block, count) for block in blocks])


def _group_indices(values: np.ndarray, value_count: int) -> list[np.ndarray]:
    """Return the ascending indices of each value from 0 to `value_count` - 1."""
    ends = np.cumsum(np.bincount(values, minlength=value_count))
    return np.split(np.argsort(values, kind="stable"), ends[:-1])


def _select_smallest(values: np.ndarray, count: int) -> np.ndarray:
    """Return the columns of the `count` smallest values of each row, in any order."""
    if count == 1:
        return values.argmin(axis=1, keepdims=True)  # Several times faster than a partition.
    # The copy releases the other columns.
    return np.argpartition(values, min(count, values.shape[1]) - 1)[:, :count].copy()


def _merge_neighbors(neighbors: _Neighbors, rows: np.ndarray, found: _Neighbors) -> None:
    merged = _Neighbors(*(np.hstack([a[rows], b]) for a, b in zip(neighbors, found, strict=True)))
    columns = merged.distances.argsort()[:, : neighbors.distances.shape[1]]
    columns += np.arange(len(rows))[:, None] * merged.distances.shape[1]
    for target, values in zip(neighbors, merged, strict=True):
        target[rows] = values.take(columns)


def _measure_pairs(
    signatures: np.ndarray, neighbors: _Neighbors, selection: tuple[Any, ...], crop: _Crop
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the query, the neighbor and the aligned distance of the selected `neighbors`."""
    first, second = selection[0], neighbors.indices[selection]
    orientations = neighbors.orientations[selection]

    def align_block(block: slice) -> np.ndarray:
        fixed = _orient_images(signatures[second[block]], orientations[block])
        moving = signatures[first[block]]
        return _align_images(_extract_detail(moving), _extract_detail(fixed), crop)

    distances = _map_blocks(align_block, _iter_slices(len(first)), len(signatures))
    return first, second, np.concatenate([np.empty(0), *distances])


def _align_images(moving: np.ndarray, fixed: np.ndarray, crop: _Crop) -> np.ndarray:
    """Return the lowest distance during Lucas-Kanade steps on an affine warp, from `crop`."""
    border = (SIGNATURE_SIDE - _WINDOW_SIDE) // 2
    window = np.s_[:, border:-border, border:-border]
    radius = (_WINDOW_SIDE - 1) / 2
    offsets = np.indices((_WINDOW_SIDE, _WINDOW_SIDE), np.float32).reshape(2, -1) - radius
    basis = np.vstack([offsets, np.full_like(offsets[0], radius)])
    points = _CENTER + crop.scale * offsets + np.array(crop[1:], np.float32)[:, None]

    target = fixed[window].reshape(len(fixed), -1)
    norms = np.maximum(np.linalg.norm(target, axis=1, keepdims=True), 1e-6)
    target = target / norms
    gradients = (g[window].reshape(target.shape) / norms for g in np.gradient(fixed, axis=(1, 2)))
    jacobian = np.hstack([gradient[:, None] * basis for gradient in gradients])
    hessian = jacobian @ jacobian.mT + _ALIGNMENT_DAMPING * np.eye(6, dtype=np.float32)
    solver = np.linalg.inv(hessian) @ jacobian

    warp = np.zeros((len(fixed), 2, 3), np.float32)
    distances = np.full(len(fixed), np.inf)
    for _ in range(_ALIGNMENT_STEPS):
        warped = _normalize_rows(_sample_bilinear(moving, points + warp @ basis))
        distances = np.minimum(distances, 1 - np.vecdot(warped, target))
        update = (solver @ (target - warped)[..., None]).reshape(warp.shape)
        warp = np.clip(warp + update, -_MAX_WARP, _MAX_WARP)
    return distances


def _sample_bilinear(images: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Interpolate each image at its `points`, of shape (images, 2, points)."""
    points = np.clip(points, 0, SIGNATURE_SIDE - 1.001)
    corners = np.floor(points)
    row_weights, column_weights = (points - corners).swapaxes(0, 1)
    indices = (corners[:, 0] * SIGNATURE_SIDE + corners[:, 1]).astype(np.intp)
    indices += np.arange(len(images))[:, None] * SIGNATURE_SIDE**2
    values = images.ravel()
    top, bottom = (
        values[offset:].take(indices) * (1 - column_weights)
        + values[offset + 1 :].take(indices) * column_weights
        for offset in (0, SIGNATURE_SIDE)
    )
    return top + (bottom - top) * row_weights
