"""Random geometric and photometric augmentation of images and their masks."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from scipy import ndimage

Augmentation = Callable[
    [np.ndarray, np.ndarray, np.random.Generator], tuple[np.ndarray, np.ndarray]
]

_REFERENCE_WIDTH = 128
# The maximum relative change of the brightness and of the contrast.
_PATCH_JITTER, _WHOLE_IMAGE_JITTER = 0.25, 0.4


@dataclass(frozen=True)
class Augment:
    """Randomly flip, shift and rotate each image, padding with the nearest edge pixel.

    Targets with the images' height and width, such as masks, get the same transform.

    Args:
        flip: Whether to flip half of the images horizontally. Disable it for digits and text.
        shift: The maximum shift, as a fraction of each side; 0.125 is 4 pixels of 32.
        rotate: The maximum rotation, in degrees.
    """

    stored_id: ClassVar[str] = "Augment"

    flip: bool = True
    shift: float = 0.125
    rotate: float = 15.0

    def __post_init__(self) -> None:
        if not 0 <= self.shift < 1:
            raise ValueError(
                f"shift must be a fraction from 0 to below 1; received {self.shift!r}."
            )
        if self.rotate is True or not 0 <= self.rotate <= 180:
            raise ValueError(f"rotate must be from 0 to 180 degrees; received {self.rotate!r}.")

    def __call__(
        self, images: np.ndarray, targets: np.ndarray, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        if images.ndim not in (3, 4):
            raise ValueError(
                "Augment needs images of shape (N, height, width, channels); received "
                f"{images.shape}."
            )
        rows, columns = self._sample_coordinates(images.shape[:3], rng)
        if targets.shape[:3] == images.shape[:3]:
            targets = _gather_pixels(targets, np.rint(rows), np.rint(columns))
        resample = _interpolate_bilinear if self.rotate else _gather_pixels
        return resample(images, rows, columns), targets

    def _sample_coordinates(
        self, shape: tuple[int, ...], rng: np.random.Generator
    ) -> list[np.ndarray]:
        """Return the source row and column of each output pixel."""
        count, *sides = shape
        rows, columns = np.ix_(
            *(np.arange(side, dtype="float32") - (side - 1) / 2 for side in sides)
        )
        if self.flip:
            columns = columns * rng.choice(np.array([-1, 1], "float32"), (count, 1, 1))
        if self.rotate:
            angle = np.deg2rad(rng.uniform(-self.rotate, self.rotate, (count, 1, 1)), dtype="f")
            cos, sin = np.cos(angle), np.sin(angle)
            rows, columns = cos * rows - sin * columns, sin * rows + cos * columns
        coordinates = []
        for offsets, side in zip((rows, columns), sides, strict=True):
            max_shift = round(self.shift * side)
            shift = rng.integers(-max_shift, max_shift + 1, (count, 1, 1)).astype("float32")
            coordinates.append(np.clip(offsets + (shift + (side - 1) / 2), 0, side - 1))
        return coordinates


def _gather_pixels(images: np.ndarray, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    count, height, width = images.shape[:3]
    flat_rows = np.arange(count)[:, None, None] * height + rows.astype(np.intp)
    pixels = images.reshape(-1, *images.shape[3:])
    return pixels.take(flat_rows * width + columns.astype(np.intp), axis=0)


def _interpolate_bilinear(images: np.ndarray, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """Interpolate bilinearly, keeping the dtype."""
    count, height, width = images.shape[:3]
    top, left = np.floor(rows), np.floor(columns)
    row_weights, column_weights = rows - top, columns - left
    top_left = (np.arange(count)[:, None, None] * height + top.astype(np.intp)) * width
    top_left += left.astype(np.intp)
    # With channels first, each operation below runs over contiguous memory.
    planes = images.reshape(count * height * width, -1).T.astype("float32", order="C")

    def interpolate_row(start: np.ndarray) -> np.ndarray:
        left_values = planes.take(start, axis=1)
        return (
            left_values
            + (planes.take(start + (column_weights > 0), axis=1) - left_values) * column_weights
        )

    upper = interpolate_row(top_left)
    interpolated = (
        upper + (interpolate_row(top_left + (row_weights > 0) * width) - upper) * row_weights
    )
    interpolated = np.rint(interpolated) if images.dtype.kind in "iu" else interpolated
    return np.moveaxis(interpolated, 0, -1).astype(images.dtype, order="C").reshape(images.shape)


@dataclass(frozen=True)
class LowQuality:
    """Degrade a batch of (count, height, width, channels) images; masks are unchanged.

    Pixels range from 0 to 255 or, as floats, from 0 to 1. The output has the same range and dtype.

    Args:
        contrast: The maximum relative contrast change, separately inside and outside the mask.
        shadow: The maximum fraction of brightness removed by a gradient shadow.
        blur: The minimum and maximum motion blur length, in pixels at an image width of 128.
        probability: The probability of applying each effect to each image.
    """

    stored_id: ClassVar[str] = "LowQuality"

    contrast: float = 0.5
    shadow: float = 0.6
    blur: tuple[float, float] = (5, 10)
    probability: float = 0.5

    def __post_init__(self) -> None:
        for name in ("contrast", "shadow", "probability"):
            if not 0 <= getattr(self, name) <= 1:
                raise ValueError(f"{name} must be from 0 to 1; received {getattr(self, name)}.")
        if not 0 <= self.blur[0] <= self.blur[1]:
            raise ValueError(f"blur must be (minimum, maximum) in pixels; received {self.blur}.")

    def __call__(
        self, images: np.ndarray, masks: np.ndarray, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        _validate_batch(images, masks)
        augmented = images.astype(np.float32)
        for image, mask in zip(augmented, masks, strict=True):
            contrast, shadow, blur = rng.random(3) < self.probability
            if contrast:
                foreground = mask.reshape(*image.shape[:2], -1)[..., -1] > 0
                for region in filter(np.any, (foreground, ~foreground)):
                    mean = image[region].mean()
                    gain = 1 + rng.uniform(-self.contrast, self.contrast)
                    image[region] = mean + gain * (image[region] - mean)
            if shadow:
                image *= (
                    1
                    - rng.uniform(0, self.shadow)
                    * _generate_shadow(image.shape[:2], rng)[..., None]
                )
            if blur:
                length = rng.uniform(*self.blur) * image.shape[1] / _REFERENCE_WIDTH
                kernel = _build_motion_kernel(length, rng.uniform(0, np.pi))
                image[:] = ndimage.convolve(image, kernel[..., None], mode="nearest")
        return _restore_dtype(images, augmented), masks


@dataclass(frozen=True)
class PatchAugment:
    """Randomly flip uint8 patches with their masks, and change their brightness and contrast.

    Args:
        flip_axes: The image axes to flip. With both, square patches are also transposed.
        is_whole_image: Whether to also shift, rotate and apply `LowQuality`. Whole images vary less
            than random patches, and have no thin structures that blur would erase.
    """

    stored_id: ClassVar[str] = "PatchAugment"

    flip_axes: tuple[int, ...]
    is_whole_image: bool

    def __call__(
        self, images: np.ndarray, masks: np.ndarray, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        _validate_batch(images, masks)
        if self.is_whole_image:
            images, masks = Augment(flip=False)(images, masks, rng)
        pairs = np.concatenate([images, masks], axis=-1)
        can_transpose = len(self.flip_axes) == 2 and images.shape[1] == images.shape[2]
        for pair in pairs:
            flipped = np.flip(pair, tuple(axis for axis in self.flip_axes if rng.random() < 0.5))
            pair[:] = flipped.swapaxes(0, 1) if can_transpose and rng.random() < 0.5 else flipped
        pixels = pairs[..., :-1].astype(np.float32)
        jitter = _WHOLE_IMAGE_JITTER if self.is_whole_image else _PATCH_JITTER
        changes = rng.uniform(-jitter, jitter, (2, len(images), 1, 1, 1))
        brightness, contrast = (1 + changes).astype(np.float32)
        mean = pixels.mean(axis=(1, 2, 3), keepdims=True)
        pixels = brightness * (mean + contrast * (pixels - mean))
        images, masks = _restore_dtype(images, pixels), np.ascontiguousarray(pairs[..., -1:])
        return (
            LowQuality(blur=(0, 6))(images, masks, rng) if self.is_whole_image else (images, masks)
        )


def _validate_batch(images: np.ndarray, masks: np.ndarray) -> None:
    if images.ndim != 4 or masks.shape[:3] != images.shape[:3]:
        raise ValueError(
            "Expected images of (count, height, width, channels) and a mask of the same size for "
            f"each, but received {images.shape} and {masks.shape}."
        )


def _restore_dtype(original: np.ndarray, augmented: np.ndarray) -> np.ndarray:
    if np.issubdtype(original.dtype, np.integer):
        return np.rint(augmented).clip(0, np.iinfo(original.dtype).max).astype(original.dtype)
    if original.min() >= 0:
        augmented = augmented.clip(0, 1 if original.max() <= 1 else 255)
    return augmented.astype(original.dtype)


def _generate_shadow(size: tuple[int, ...], rng: np.random.Generator) -> np.ndarray:
    """Return a smooth gradient from near 1 to near 0, in a random direction."""
    y, x = np.meshgrid(*(np.linspace(-1, 1, side) for side in size), indexing="ij")
    angle = rng.uniform(0, 2 * np.pi)
    return (1 + np.tanh(2 * (x * np.cos(angle) + y * np.sin(angle)) + rng.uniform(-1, 1))) / 2


def _build_motion_kernel(length: float, angle: float) -> np.ndarray:
    """Return a kernel that averages along a centered line, so that edges are not displaced."""
    radius = int(length / 2 + 0.5)
    edges = np.arange(-radius, radius + 2) - 0.5
    offsets = np.linspace(-length / 2, length / 2, 64)
    kernel, _, _ = np.histogram2d(offsets * np.sin(angle), offsets * np.cos(angle), [edges, edges])
    return kernel / kernel.sum()
