"""The settings of a segmentation run, and the defaults that follow from its data."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import numpy as np

from keras_rwnn.data.decoding import Size
from keras_rwnn.data.image_set import validate_size
from keras_rwnn.data.mask_conversion import MaskClass, parse_mask_class
from keras_rwnn.data.mask_geometry import find_flip_axes, select_resolution
from keras_rwnn.data.pixel_conversion import validate_pixel_range
from keras_rwnn.data.readers.masks import resolve_masks_option
from keras_rwnn.models.merge.architectures import UNET_PARENT_STRIDE
from keras_rwnn.validation import StrPath, as_path_list, validate_float, validate_int

# The settings that `load_pairs` has under the same name.
READ_SETTINGS = (
    *("masks", "mask_name", "mask_class", "mask_orientation"),
    *("person", "group", "near_duplicates", "pixel_range"),
)

_PARAMETER_COUNT = 60_000
_LEARNING_RATE = 0.06
_PATCH_SIDE = 64
_MAX_PATCH_SIDE = 2048
_MAX_SCALE = 8
_BATCH_PIXELS = 8 * 64 * 64
_MIN_BATCH_SIZE, _MAX_BATCH_SIZE = 4, 16
_STEPS_PER_EPOCH = 100
_PASS_COUNT = 5
_MIN_STEPS, _MAX_STEPS = 1500, 2500
_MAX_STEP_REDUCTION = 2


@dataclass(frozen=True, kw_only=True)
class CommonSettings:
    """The settings that the tasks `segment` and `iris` share. Their classes document them."""

    size: Size | None = None
    parameters: int | None = None
    epochs: int | None = None
    parents: Sequence[StrPath] = ()
    batch_size: int | None = None
    learning_rate: float | None = None
    seed: int = 0
    split_seed: int = 0
    masks: StrPath | None = None
    mask_name: str | None = None
    mask_class: MaskClass = None
    person: str | None = None
    group: str | None = None
    near_duplicates: bool = True
    mask_orientation: str | None = None
    pixel_range: tuple[float, float] | None = None

    def __post_init__(self) -> None:
        for name in ("parameters", "epochs", "batch_size"):
            if getattr(self, name) is not None:
                validate_int(name, getattr(self, name))
        for name in ("seed", "split_seed"):
            validate_int(name, getattr(self, name), minimum=0, maximum=2**31 - 1)
        if self.size is not None:
            object.__setattr__(self, "size", validate_size(self.size))
        if self.learning_rate is not None:
            validate_float("learning_rate", self.learning_rate)
        object.__setattr__(self, "parents", as_path_list(self.parents))
        if len(self.parents) == 1:
            raise ValueError(
                f"A merge needs at least 2 parents, but received only {self.parents[0]}."
            )
        if isinstance(self.mask_class, str):
            object.__setattr__(self, "mask_class", parse_mask_class(self.mask_class))
        if self.pixel_range is not None:
            object.__setattr__(self, "pixel_range", validate_pixel_range(self.pixel_range))

    def serialize_read_options(self, root: Path | None) -> dict[str, Any]:
        """Return the options of `load_pairs` as `run.json` stores them."""
        options = {name: getattr(self, name) for name in READ_SETTINGS}
        if root is not None and self.masks is not None:
            options["masks"] = resolve_masks_option(root, self.masks)
        return options


@dataclass(frozen=True, kw_only=True)
class SegmentationSettings(CommonSettings):
    """The options of `train_run(task="segment")`. Those that are None follow from the data.

    Attributes:
        size: Resize every image to this (height, width), and train on whole images.
        scale: Resize every image by this factor, and train on patches.
        patch_size: The side of a patch, in pixels at the working resolution.
        channels: 1 for grayscale, or 3 for RGB.
        parameters: The size of each default parent, and of the merged network.
        parents: `.keras` files to use instead of `build_unet_parents`.
        train_parents: Whether to train and test the parents too, for comparison.
        epochs: The number of epochs of each network.
        steps_per_epoch: The number of batches in an epoch.
        batch_size: Patches or images in a step, over all devices.
        learning_rate: The peak of the one-cycle schedule.
        flip: Whether to flip at random. By default, unless a class keeps to one side.
        seed: Fixes the initial weights, the patches and their augmentation.
        split_seed: Fixes the held-out images, so that runs of any `seed` share a test set.
        masks: The directory of the masks, or the name of their directories, as in `load_pairs`.
        mask_name: How a mask is named after its image, as in `load_pairs`.
        mask_class: One value or "#rrggbb" color to segment, or "any". By default, all classes.
        ignore: The value or color of unlabeled pixels, or "none". By default it is 255 if the other
            values are class numbers.
        mask_orientation: "displayed" or "stored", as in `load_pairs`.
        group: A regular expression for the person or scene in an image's path.
        person: Another name for `group`.
        near_duplicates: Whether near-duplicate images stay in one split.
        pixel_range: The (black, white) levels of images of more than 8 bits.
    """

    scale: float | None = None
    patch_size: int | None = None
    channels: int | None = None
    train_parents: bool = True
    steps_per_epoch: int | None = None
    flip: bool | None = None
    ignore: MaskClass = None

    def __post_init__(self) -> None:
        if as_path_list(self.parents) == ["unet"]:
            object.__setattr__(self, "parents", ())
        super().__post_init__()
        if self.scale is not None and validate_float("scale", self.scale) > _MAX_SCALE:
            raise ValueError(f"scale must be at most {_MAX_SCALE}; received scale={self.scale}.")
        if self.patch_size is not None:
            validate_int("patch_size", self.patch_size, UNET_PARENT_STRIDE, _MAX_PATCH_SIDE)
            if self.patch_size % UNET_PARENT_STRIDE:
                raise ValueError(
                    f"patch_size must be a multiple of {UNET_PARENT_STRIDE}; received "
                    f"patch_size={self.patch_size}."
                )
        if self.size is not None and (self.scale or self.patch_size):
            raise ValueError(
                f"size={self.size} trains on whole images, so it conflicts with scale and "
                "patch_size. Omit it or them."
            )
        if self.steps_per_epoch is not None:
            validate_int("steps_per_epoch", self.steps_per_epoch)
        if self.channels not in (None, 1, 3):
            raise ValueError(f"channels must be 1 or 3; received channels={self.channels!r}.")
        if isinstance(self.ignore, str):
            object.__setattr__(self, "ignore", parse_mask_class(self.ignore))


@dataclass(frozen=True)
class DataSummary:
    """What the defaults need to know about the training split.

    Attributes:
        masks: A sample with every class, at their own size.
        areas: The pixel count of every mask.
        channels: 1 if every image is gray, and otherwise 3.
        pixel_mean: The mean pixel value.
        pixel_deviation: Their standard deviation.
    """

    masks: Iterable[np.ndarray]
    areas: np.ndarray
    channels: int
    pixel_mean: int
    pixel_deviation: int


@dataclass(frozen=True)
class ResolvedSegmentationSettings:
    """The values that a run trains with, and stores. Either `size` or `scale` is None."""

    size: Size | None
    scale: float | None
    patch_size: Size
    channels: int
    pixel_mean: int
    pixel_deviation: int
    flip_axes: tuple[int, ...]
    parameters: int | None
    train_parents: bool
    epochs: int
    steps_per_epoch: int
    batch_size: int
    learning_rate: float
    seed: int
    split_seed: int

    def describe_inputs(self) -> str:
        """Return a sentence on how images are presented to the networks."""
        color = "grayscale" if self.channels == 1 else "color"
        if self.size:
            geometry = "whole images at {}x{}".format(*self.size)
        else:
            geometry = "{}x{} patches, at scale {:g}".format(*self.patch_size, self.scale)
        directions = [("vertically", "horizontally")[axis] for axis in self.flip_axes]
        flips = f"flipped {' and '.join(directions)} at random" if directions else "never flipped"
        return f"Training on {geometry}, in {color}, {flips}."


def resolve_settings(
    requested: SegmentationSettings,
    summary: DataSummary,
    parent_shape: tuple[int | None, ...] | None,
    stored: Mapping[str, Any],
) -> ResolvedSegmentationSettings:
    """Return each value from `requested`, or else from a resumed run, or else from the data.

    Args:
        requested: The user's settings.
        summary: The training split.
        parent_shape: The input shape of the user's parents, if there are any.
        stored: The resolved settings of the run to resume, which is empty for a new run.
    """
    # JSON has no tuples.
    values: dict[str, Any] = {k: tuple(v) if isinstance(v, list) else v for k, v in stored.items()}
    if requested.size or requested.scale:
        values |= {"size": None, "scale": None}
    values |= {name: value for name, value in vars(requested).items() if value is not None}
    if requested.patch_size:
        values["patch_size"] = (requested.patch_size, requested.patch_size)
    _resolve_geometry(values, summary, parent_shape)
    if requested.flip is not None or "flip_axes" not in values:
        axes = {1} if values["size"] else {0, 1}  # Whole images show their objects upright.
        if not requested.flip:
            axes &= set(find_flip_axes(summary.masks) if requested.flip is None else ())
        values["flip_axes"] = tuple(sorted(axes))
    _resolve_schedule(values, summary)
    defaults = {
        "channels": parent_shape[-1] if parent_shape else summary.channels,
        "pixel_mean": summary.pixel_mean,
        "pixel_deviation": summary.pixel_deviation,
        "parameters": None if parent_shape else _PARAMETER_COUNT,
        "learning_rate": _LEARNING_RATE,
    }
    values = defaults | values
    names = (field.name for field in fields(ResolvedSegmentationSettings))
    return ResolvedSegmentationSettings(**{name: values[name] for name in names})


def _resolve_geometry(
    values: dict[str, Any], summary: DataSummary, parent_shape: tuple[int | None, ...] | None
) -> None:
    """Complete `size`, `scale` and `patch_size`. A parent of fixed size determines the patches."""
    fixed_size = parent_shape[:2] if parent_shape and None not in parent_shape else None
    if not (values.get("size") or values.get("scale")):
        size, scale = select_resolution(
            summary.masks, UNET_PARENT_STRIDE, allows_fixed_size="patch_size" not in values
        )
        values.update(size=size and (fixed_size or size), scale=scale)
    if values["size"]:
        values["patch_size"] = fixed_size or tuple(map(_round_up_to_stride, values["size"]))
    elif "patch_size" not in values:
        median_side = values["scale"] * np.median([min(mask.shape) for mask in summary.masks])
        side = min(_PATCH_SIDE, _round_up_to_stride(median_side))
        values["patch_size"] = fixed_size or (side, side)


def _resolve_schedule(values: dict[str, Any], summary: DataSummary) -> None:
    """Complete `batch_size`, `steps_per_epoch` and `epochs`."""
    patch_area = math.prod(values["patch_size"])
    batch_size = min(max(round(_BATCH_PIXELS / patch_area), _MIN_BATCH_SIZE), _MAX_BATCH_SIZE)
    batch_pixels = patch_area * values.setdefault("batch_size", batch_size)
    pixel_count = count_working_pixels(summary.areas, values["size"], values["scale"])
    step_count = np.clip(_PASS_COUNT * pixel_count / _BATCH_PIXELS, _MIN_STEPS, _MAX_STEPS)
    # Time is proportional to the pixels of all steps, so larger batches get fewer steps.
    step_count /= np.clip(batch_pixels / _BATCH_PIXELS, 1, _MAX_STEP_REDUCTION)
    steps_per_epoch = values.setdefault("steps_per_epoch", _STEPS_PER_EPOCH)
    values.setdefault("epochs", math.ceil(step_count / steps_per_epoch))


def count_working_pixels(areas: np.ndarray, size: Size | None, scale: float | None) -> float:
    """Return the total pixel count, at the working resolution, of images of `areas`."""
    return len(areas) * math.prod(size) if size else (scale or 1) ** 2 * float(areas.sum())


def _round_up_to_stride(length: float) -> int:
    return UNET_PARENT_STRIDE * math.ceil(length / UNET_PARENT_STRIDE)
