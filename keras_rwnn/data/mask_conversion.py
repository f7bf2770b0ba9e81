"""Deciding, once per data set, how mask values become a binary mask or class indices."""

import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import numpy as np
from PIL import Image
from scipy import ndimage
from scipy.optimize import nnls
from scipy.spatial import KDTree

from keras_rwnn.data.mask_decoding import (
    COLOR_OFFSET,
    RawMask,
    find_flat_pixels,
    pack_colors,
    unpack_colors,
)

MaskClass = int | str | None

IGNORED = 255  # The target of pixels that are neither trained on nor scored.

_MAX_CLASSES = 256
_MAX_LISTED_CLASSES = 12
_MAX_COUNTED_VALUES = 4096  # per mask; only noise and photographs have more
_NOISE_FRACTION = 1 / 8  # the amplitude of noise around a class, relative to the value range
_MAX_ARTIFACT_RADII = 4  # the distance of chroma artifacts from a blend, in noise amplitudes
_MIN_HUE_COSINE = 0.95
_MIN_CLASS_PIXELS = 4
_JPEG_FLAT_RANGE = 16
_JPEG_COLOR_STEP = 5  # bounds the number of counted colors


@dataclass(frozen=True)
class MaskConversion:
    """The mapping from the values in mask files to targets, for an entire data set.

    Attributes:
        values: The sorted classes in the files: gray levels, class numbers or packed colors.
        targets: The target of each class.
        default_target: The target of any other value, or None if it is an error.
        uses_indices: Whether palette images are read as indices rather than colors.
        removes_noise: Whether other values are compression or antialiasing artifacts, which are
            assigned to the nearest class.
    """

    values: tuple[int, ...]
    targets: tuple[int, ...]
    default_target: int | None = None
    uses_indices: bool = False
    removes_noise: bool = False

    @classmethod
    def from_dict(cls, fields: Mapping[str, Any]) -> "MaskConversion":
        sequences = {name: tuple(fields[name]) for name in ("values", "targets")}
        return cls(**{**fields, **sequences})

    def to_dict(self) -> dict[str, Any]:
        return asdict(self) | {"values": list(self.values), "targets": list(self.targets)}

    @property
    def class_names(self) -> dict[int, str]:
        """The values in the files that each target stands for, such as {0: "0", 1: "#ff0000"}."""
        names = {}
        for target in sorted({*self.targets, self.default_target or self.targets[0]}):
            values = [v for v, t in zip(self.values, self.targets, strict=True) if t == target]
            names[target] = _format_values(values) or "any other value"
        return names

    def apply_to_runs(
        self, run_values: np.ndarray, run_lengths: np.ndarray, shape: tuple[int, ...]
    ) -> np.ndarray:
        """Return the uint8 target of each pixel of a mask, given the result of `encode_runs`."""
        classes, targets = np.array(self.values, np.int32), np.array(self.targets, np.uint8)
        if self.removes_noise:
            pixels = run_values.repeat(run_lengths).reshape(shape)
            return targets[_find_nearest_classes(pixels, classes)]
        positions = np.searchsorted(classes, run_values).clip(max=len(classes) - 1)
        result, is_unknown = targets[positions], classes[positions] != run_values
        if self.default_target is not None:
            result[is_unknown] = self.default_target
        elif is_unknown.any():
            unknown_values = np.unique(run_values[is_unknown]).tolist()
            raise ValueError(
                f"A mask has the values {_format_values(unknown_values)}, but the classes of "
                f"mask_conversion are {_format_values(list(self.values))}. Save the masks with "
                "those values."
            )
        return result.repeat(run_lengths).reshape(shape)


@dataclass
class _Histogram:
    """Pixel counts per value.

    Attributes:
        total: All pixels.
        flat: Those in constant regions.
        smooth: Those in regions that are constant except for the noise of compressed colors.
        blended: Those between a lower and a higher neighbor.
        has_multiclass_mask: Whether one mask has several values other than 0.
    """

    total: Counter[int] = field(default_factory=Counter)
    flat: Counter[int] = field(default_factory=Counter)
    smooth: Counter[int] = field(default_factory=Counter)
    blended: Counter[int] = field(default_factory=Counter)
    has_multiclass_mask: bool = False

    def add(self, pixels: np.ndarray, is_lossy: bool = False) -> None:
        counts = _count_values(pixels)
        flat_counts = smooth_counts = _count_values(pixels[find_flat_pixels(pixels)])
        if max(counts) >= COLOR_OFFSET and (is_lossy or len(counts) > _MAX_CLASSES):
            channels = unpack_colors(pixels)
            spread = ndimage.morphological_gradient(channels, size=(3, 3, 1)).max(axis=-1)
            if is_lossy:
                rounded = pack_colors(np.rint(channels / _JPEG_COLOR_STEP) * _JPEG_COLOR_STEP)
                pixels = np.where(pixels >= COLOR_OFFSET, rounded, pixels)
                counts = _count_values(pixels)
            smooth_counts = _count_values(pixels[spread <= _JPEG_FLAT_RANGE])
        self.has_multiclass_mask |= len(counts.keys() - {0}) > 1
        self.total.update(counts)
        self.flat.update(flat_counts)
        self.smooth.update(smooth_counts)
        if len(counts) > 2:
            self.blended.update(_count_values(pixels[_find_blended_pixels(pixels[..., None])]))

    def to_arrays(self, *counters: Counter[int]) -> list[np.ndarray]:
        """Return the values, most frequent first, and their counts in each of `counters`."""
        values = [value for value, _ in self.total.most_common()]
        counts = (np.array([counter[value] for value in values]) for counter in counters)
        return [np.array(values, np.int32), *counts]


class MaskStatistics:
    """Accumulates what `infer_mask_conversion` needs, in memory independent of the mask count."""

    def __init__(self) -> None:
        self.kinds: set[str] = set()
        self._direct = _Histogram()  # the masks that have one reading
        self._by_level, self._by_index = _Histogram(), _Histogram()
        self._palette: set[tuple[int, int]] = set()
        self._has_shared_colors = False

    def add(self, mask: RawMask) -> None:
        self.kinds.add(mask.kind)
        if mask.indices is None:
            self._direct.add(mask.levels, mask.kind == "lossy")
            return
        self._by_index.add(mask.indices)
        self._by_level.add(mask.levels)
        indices, positions = np.unique(mask.indices, return_index=True)
        colors = mask.levels.ravel()[positions].tolist()
        self._palette.update(zip(indices.tolist(), colors, strict=True))
        self._has_shared_colors |= len(set(colors)) < len(colors)

    def select_histogram(self) -> tuple[_Histogram, bool]:
        """Return the histogram of all masks, and whether it counts palette indices."""
        uses_indices = self._should_use_indices()
        first, second = self._direct, self._by_index if uses_indices else self._by_level
        histogram = _Histogram(
            first.total + second.total,
            first.flat + second.flat,
            first.smooth + second.smooth,
            first.blended + second.blended,
            first.has_multiclass_mask or second.has_multiclass_mask,
        )
        return histogram, uses_indices

    def _should_use_indices(self) -> bool:
        if "one_hot" in self.kinds:
            return self.kinds == {"one_hot"}
        if "boolean" in self.kinds:
            return "fraction" not in self.kinds
        if self._has_shared_colors:  # The colors would merge classes.
            return True
        color_by_index = dict(self._palette)
        colors = set(color_by_index.values())
        differs_between_files = len(color_by_index) < len(self._palette)
        is_binary_on_black = len(colors) == 2 and 0 in colors and color_by_index.get(0) != 0
        return not (
            differs_between_files
            or is_binary_on_black
            or colors <= {0, 255}
            or (colors - {0}) & self._direct.total.keys()
            or self.kinds != {"exact"}
            or _has_artifacts(self._by_level)
        )


def parse_mask_class(text: str) -> MaskClass:
    """Return the `mask_class` that a command-line argument denotes."""
    return int(text) if re.fullmatch(r"-?\d+", text) else text


def infer_mask_conversion(
    statistics: MaskStatistics,
    mask_class: MaskClass,
    suffixes: set[str],
    keeps_classes: bool = False,
) -> MaskConversion:
    """Return one conversion for all masks. `suffixes` has their file extensions.

    With `keeps_classes`, `mask_class=None` means "all" for masks of several classes.
    """
    histogram, uses_indices = statistics.select_histogram()
    if "cutout" in statistics.kinds:
        values, removes_noise = [0, 255], False
    elif "fraction" in statistics.kinds and _is_probability_map(histogram):
        values, removes_noise = [0, 255], True
    elif "lossy" in statistics.kinds or _has_artifacts(histogram):
        values, removes_noise = _find_noisy_classes(histogram, statistics.kinds == {"lossy"}), True
    else:
        values, removes_noise = sorted(histogram.total), False

    default_target = None
    if mask_class == "any" or ("cutout" in statistics.kinds and mask_class in (None, "all")):
        values = sorted({0, *values})
        targets, default_target = [int(value != 0) for value in values], 1
    elif mask_class == "all":
        targets = _assign_class_indices(values)
    elif mask_class is not None:
        selected = _find_class(values, mask_class, removes_noise)
        targets, default_target = [int(value == selected) for value in values], 0
    elif _is_binary(values, histogram):
        targets = [int(value != 0) for value in values]
    elif keeps_classes:
        targets = _assign_class_indices(values)
    elif suffixes == {".npy"} and values == [0, 1, 2, 3]:
        targets = [0, 0, 1, 0]  # OpenEDS: background, sclera, iris, pupil
    else:
        raise ValueError(
            f"The masks contain several classes: {_format_values(values)}. Select the one to "
            "segment (mask_class=, --mask-class), keep them all with mask_class='all', or segment "
            "every value except 0 with mask_class='any'."
        )
    return MaskConversion(
        tuple(values), tuple(targets), default_target, uses_indices, removes_noise
    )


def renumber_classes(conversion: MaskConversion, ignore: MaskClass) -> MaskConversion:
    """Return `conversion` with consecutive targets from 0, and `IGNORED` for the value `ignore`.

    By default, 255 is ignored if the other values are class numbers. "none" ignores nothing.
    """
    targets = dict(zip(conversion.values, conversion.targets, strict=True))
    ignored_value = _find_ignored_value(conversion, ignore)
    class_targets = {target for value, target in targets.items() if value != ignored_value}
    if conversion.default_target is not None:
        class_targets |= {0, 1}
    if len(class_targets) > IGNORED:
        raise ValueError(
            f"The masks contain {len(class_targets)} classes, but at most {IGNORED} are supported. "
            "Set `ignore` to one of them, or merge them with mask_class='any'."
        )
    ranks = {target: rank for rank, target in enumerate(sorted(class_targets))}
    targets = {value: ranks.get(target, IGNORED) for value, target in targets.items()}
    if ignored_value is not None:
        targets[ignored_value] = IGNORED
    values = tuple(sorted(targets))
    return replace(conversion, values=values, targets=tuple(targets[value] for value in values))


def _find_ignored_value(conversion: MaskConversion, ignore: MaskClass) -> int | None:
    values = list(conversion.values)
    if ignore == "none":
        return None
    if ignore is None:
        others = values[:-1]
        if values[-1] != IGNORED or len(others) < 2 or conversion.removes_noise:
            return None
        # Evenly spread gray levels, such as 0, 128 and 255, are all classes.
        has_class_numbers = conversion.uses_indices or others[-1] < 2 * len(others)
        # The value may also be the selected class, or another spelling of the foreground.
        is_foreground = conversion.targets[-1] == 1
        return IGNORED if has_class_numbers and not is_foreground else None
    if isinstance(ignore, int) and values[-1] < COLOR_OFFSET and not conversion.removes_noise:
        return ignore  # It may occur only in later data.
    try:
        return _find_class(values, ignore, conversion.removes_noise)
    except ValueError:
        raise ValueError(
            f"No mask has the value ignore={ignore!r}. Set it to one of {_format_values(values)}, "
            "or to 'none'."
        ) from None


def encode_runs(pixels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the value and length of each run of equal pixels. A mask has few runs."""
    values = pixels.ravel()
    is_start = np.ones(len(values), bool)
    is_start[1:] = values[1:] != values[:-1]
    starts = np.flatnonzero(is_start)
    return values[starts], np.diff(starts, append=len(values))


def _count_values(pixels: np.ndarray) -> dict[int, int]:
    run_values, run_lengths = encode_runs(pixels)
    values, inverse = np.unique(run_values, return_inverse=True)
    counts = np.bincount(inverse, run_lengths).astype(int)
    order = np.argsort(counts)[-_MAX_COUNTED_VALUES:]
    return dict(zip(values[order].tolist(), counts[order].tolist(), strict=True))


def _find_blended_pixels(pixels: np.ndarray) -> np.ndarray:
    """Return whether each pixel is between its two horizontal or vertical neighbors.

    It must differ from both, and be between them in every channel of (height, width, channels).
    """
    is_blended = np.zeros(pixels.shape[:2], bool)
    for values, flags in ((pixels, is_blended), (pixels.swapaxes(0, 1), is_blended.T)):
        before, center, after = values[:-2], values[1:-1], values[2:]
        is_between = (np.minimum(before, after) <= center) & (center <= np.maximum(before, after))
        differs = (center != before).any(axis=-1) & (center != after).any(axis=-1)
        flags[1:-1] |= is_between.all(axis=-1) & differs
    return is_blended


def _has_artifacts(histogram: _Histogram) -> bool:
    """Return whether losslessly stored masks were antialiased or were once compressed."""
    total = histogram.total
    if COLOR_OFFSET in total:  # Noise removal would merge opaque black into the background.
        return False
    scattered = {value for value, count in total.items() if histogram.flat[value] < count / 4}
    blends = [value for value in scattered if histogram.blended[value] >= 0.8 * total[value]]
    near_white = {value for value in total if 224 <= value <= 255}
    has_noise_near_white = len(near_white) > 1 and not near_white.isdisjoint(scattered)
    regions = total.keys() - scattered
    # Regions of consecutive values are class numbers, where a value in between is a thin class.
    has_class_numbers = sum(value + 1 in regions for value in regions) >= 3
    return max(total, default=0) > 127 and (
        (len(blends) >= 3 and not has_class_numbers)
        or has_noise_near_white
        or len(scattered) > _MAX_CLASSES
    )


def _is_probability_map(histogram: _Histogram) -> bool:
    """Return whether fractional masks have at most one flat level on each side of 0.5."""
    levels = [
        value for value, count in histogram.total.items() if histogram.flat[value] > count / 2
    ]
    return len(levels) == len({level > 127 for level in levels})


def _find_noisy_classes(histogram: _Histogram, is_lossy: bool) -> list[int]:
    """Return the classes of masks that have compression or antialiasing artifacts."""
    values, total, flat = histogram.to_arrays(histogram.total, histogram.flat)
    channels = unpack_colors(values)
    brightness = channels.max(axis=-1)
    radius = _NOISE_FRACTION * brightness.max()
    centers, unexplained_count = _find_cluster_centers(histogram, radius)
    # Lossy formats produce flat blocks of noise. In other formats, a flat region is a class, unless
    # it is another rounding of a color that was once compressed.
    is_region = flat >= np.maximum(9, total / 2)
    distances, _ = KDTree(channels[centers]).query(channels, p=np.inf)
    is_region &= (values < COLOR_OFFSET) | (distances > _JPEG_COLOR_STEP)
    regions = set() if is_lossy else set(values[is_region].tolist())
    classes = {0 if brightness[index] <= radius else int(values[index]) for index in centers}
    if not regions <= set(values[centers].tolist()):
        return sorted(regions.union(values[centers].tolist()))

    is_bright = brightness >= brightness.max() / 2
    color = np.average(channels[is_bright], axis=0, weights=total[is_bright])
    norms = np.linalg.norm(channels, axis=-1) * np.linalg.norm(color)
    has_same_hue = channels @ color >= _MIN_HUE_COSINE * norms
    has_one_hue = total[is_bright & has_same_hue].sum() >= 0.9 * total[is_bright].sum()
    # With one hue, the unexplained pixels may all be the edges of a single thin class.
    if unexplained_count > (total if has_one_hue else total[brightness > radius]).sum() / 2:
        raise ValueError(
            f"The masks have {len(values):,} values and few flat regions, like photographs. Set "
            "the mask directory (masks=, --masks) or the name pattern (mask_name=, --mask-name)."
        )
    white = 255 if brightness.max() <= 255 else 65535
    is_black_or_white = (brightness <= radius) | (brightness > 0.8 * white)
    if (
        np.ptp(color) <= radius
        and brightness.max() > 0.8 * white
        and is_black_or_white[centers].all()
        and has_one_hue
    ):
        return [0, white]
    if classes == {0} and brightness.max() > 0:  # Thin structures have no flat region.
        return [0, int(pack_colors(np.rint(color)))]
    return sorted(classes)


def _find_cluster_centers(histogram: _Histogram, radius: float) -> tuple[list[int], int]:
    """Group the values within `radius`, starting from the most frequent one.

    Returns:
        The indices in `histogram.to_arrays()` of the centers of the clusters that form flat regions
        or thin lines, and the number of pixels in the other clusters.
    """
    values, total, smooth, blended = histogram.to_arrays(
        histogram.total, histogram.smooth, histogram.blended
    )
    channels = unpack_colors(values)
    is_assigned = np.zeros(len(values), bool)
    centers: list[int] = []
    # A cluster without a flat region is a class only if no blend of the others has its color.
    candidates: dict[int, int] = {}
    foreground_count = explained_count = 0
    for _ in range(_MAX_CLASSES):
        if is_assigned.all():
            break
        index = int(is_assigned.argmin())
        members = ~is_assigned & (np.abs(channels - channels[index]).max(axis=-1) <= radius)
        is_assigned |= members
        count = total[members].sum()
        if not centers:
            foreground_count = total.sum() - count
        is_blend = blended[index] >= total[index] / 4
        # Ringing leaves few flat pixels in a small region.
        is_region = smooth[members].sum() >= max(4, count / (4 if is_blend else 20))
        is_line = not is_blend and total[index] >= foreground_count / 10
        if not centers or is_region or is_line:
            centers.append(index)
            explained_count += count
        elif count >= _MIN_CLASS_PIXELS:
            candidates[index] = count
    while candidates:
        distances = {
            index: _measure_hull_distance(channels[index], channels[centers])
            for index in candidates
        }
        index = max(distances, key=distances.__getitem__)
        if distances[index] <= _MAX_ARTIFACT_RADII * radius:
            break
        centers.append(index)
        explained_count += candidates.pop(index)
    return centers, int(total.sum() - explained_count)


def _measure_hull_distance(color: np.ndarray, colors: np.ndarray) -> float:
    """Return the distance from `color` to the nearest weighted mean of `colors`."""
    penalty = 1000.0 * max(1, colors.max())  # An extra equation makes the weights sum to 1.
    matrix = np.vstack([colors.T, np.full(len(colors), penalty)])
    return float(nnls(matrix, np.append(color, penalty))[1])


def _find_nearest_classes(pixels: np.ndarray, classes: np.ndarray) -> np.ndarray:
    """Return the index in `classes` of each pixel of a noisy mask."""
    values, inverse = np.unique(pixels, return_inverse=True)
    centers = unpack_colors(classes)
    distances, nearest = KDTree(centers).query(unpack_colors(values))
    result = nearest[inverse]
    if len(classes) > 2:
        # A blend of two classes may resemble a third, so it takes an adjacent pixel's class.
        is_blend = (distances > _NOISE_FRACTION * centers.max())[inverse]
        is_blend |= _find_blended_pixels(centers[result])
        if is_blend.any() and not is_blend.all():
            sources = ndimage.distance_transform_edt(
                is_blend, return_distances=False, return_indices=True
            )
            result = result[tuple(sources)]
    return result


def _is_binary(values: list[int], histogram: _Histogram) -> bool:
    """Return whether there is one foreground value, or one per file that spells "true"."""
    foreground = set(values) - {0}
    if len(foreground) <= 1:
        return True
    return foreground <= {1, 255, 65535} and not histogram.has_multiclass_mask


def _assign_class_indices(values: list[int]) -> list[int]:
    """Return the values themselves if they fit uint8, and otherwise their ranks."""
    if values[0] >= 0 and values[-1] < _MAX_CLASSES:
        return values
    if len(values) > _MAX_CLASSES:
        raise ValueError(
            f"The masks contain {len(values):,} classes, but mask_class='all' supports "
            f"{_MAX_CLASSES}. Select one, or merge them with mask_class='any'."
        )
    return list(range(len(values)))


def _find_class(values: list[int], mask_class: int | str, is_noisy: bool) -> int:
    """Return the value that `mask_class` denotes. An integer is a color's rank or luminance."""
    matches = [value for value in values if mask_class == value]
    if isinstance(mask_class, str) and re.fullmatch(r"#[0-9a-fA-F]{6}", mask_class):
        matches = _find_nearest_values(values, list(bytes.fromhex(mask_class[1:])), is_noisy)
    elif not isinstance(mask_class, str) and mask_class > _JPEG_FLAT_RANGE and values[-1] < 256:
        matches = _find_nearest_values(values, [mask_class] * 3, is_noisy)
    elif not matches and not isinstance(mask_class, str) and values[-1] >= COLOR_OFFSET:
        colors = Image.fromarray(unpack_colors(np.array([values])).astype(np.uint8))
        has_luminance = np.asarray(colors.convert("L"))[0] == mask_class
        is_rank = 0 <= mask_class < len(values)
        matches = [values[mask_class]] if is_rank else np.array(values)[has_luminance].tolist()
    if not matches or (len(matches) > 1 and not isinstance(mask_class, str)):
        raise ValueError(
            f"No mask has class {mask_class!r}. Set mask_class to one of {_format_values(values)}, "
            "or to 'all' or 'any'."
        )
    return matches[-1]


def _find_nearest_values(values: list[int], color: list[int], is_noisy: bool) -> list[int]:
    """Return the values equal to `color`, or the nearest ones if noise may have shifted them."""
    distances = np.abs(unpack_colors(np.array(values)) - color).max(axis=-1)
    tolerance = min(distances.min(), _JPEG_FLAT_RANGE) if is_noisy else 0
    return np.array(values)[distances <= tolerance].tolist()


def _format_values(values: list[int]) -> str:
    names = [
        f"#{value - COLOR_OFFSET:06x}" if value >= COLOR_OFFSET else str(value)
        for value in values[:_MAX_LISTED_CLASSES]
    ]
    return ", ".join(names) + (", ..." if len(values) > _MAX_LISTED_CLASSES else "")
