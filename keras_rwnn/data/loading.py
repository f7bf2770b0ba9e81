"""Loading classification data: list, decode, group and split a source of images."""

import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace

import numpy as np

from keras_rwnn.data.decoding import Size
from keras_rwnn.data.flipping import is_flippable
from keras_rwnn.data.grouping import GroupOptions
from keras_rwnn.data.image_set import Images, ImageSet, ImageSpec, validate_size
from keras_rwnn.data.parallel_decoding import decode_listing, infer_size
from keras_rwnn.data.pixel_conversion import (
    PER_SOURCE,
    PLAIN_8_BIT,
    PixelConversion,
    ValueRange,
    validate_pixel_range,
)
from keras_rwnn.data.readers.arrays import IN_MEMORY_SOURCE, ArrayData
from keras_rwnn.data.readers.dispatch import list_unlabeled, open_source, resolve_source
from keras_rwnn.data.readers.listing import (
    TRAIN,
    LabelOptions,
    Listing,
    ProgressFunction,
    ignore_progress,
)
from keras_rwnn.data.splitting import StratifiedSplitter, partition_by_role
from keras_rwnn.formatting import format_truncated_list
from keras_rwnn.validation import StrPath

MAX_CLASSES = 25_000


def load_images(
    source: StrPath | ArrayData,
    *,
    size: int | Size | None = None,
    photo_size: Size | None = None,
    channels: int | None = None,
    limit: int | None = None,
    seed: int = 0,
    validation_fraction: float = 0.1,
    test_fraction: float = 0.2,
    label: str | None = None,
    label_separator: str | None = None,
    source_splits: bool = True,
    group: str | None = None,
    near_duplicates: bool = True,
    pixel_range: ValueRange | None = None,
    conversion: PixelConversion | None = None,
    skip_unreadable: bool = False,
    progress: ProgressFunction | None = None,
) -> ImageSet:
    """Decode a labeled source once, and split it into training, validation and test images.

    Args:
        source: The name of a built-in data set, a directory of class directories or a .zip of one,
            an .npz, a CSV of path,label, or the official CIFAR, Tiny ImageNet or MNIST files.
            Also arrays in memory: `(x, y)`, `((x_train, y_train), (x_test, y_test))`, or a
            dictionary with the keys of an .npz.
        size: A side length, or (height, width). By default, the size of most images if its sides
            are at most 128 pixels, and otherwise a square of at most 96.
        photo_size: The default (height, width) if the images' sides are above 64 pixels.
        channels: 1 or 3. By default 1 if every image is grayscale.
        limit: The size of a stratified training sample. Most other images are not decoded.
        seed: The seed of the split and of the sample.
        validation_fraction: The fraction of training images held out for validation, up to 2,000
            images. Ignored if the source defines both a validation and a test split.
        test_fraction: The fraction of images held out for testing, if the source holds out none.
        label: Where each image's class is, if the source is ambiguous: the name or number of a
            table's column, or a regular expression whose first group is the class in a path. For
            arrays with class names, `"index"` or `"name"`: the meaning of a numeric label.
        label_separator: The text between the class names in a cell of a multi-label table. `"none"`
            reads each cell as one class.
        source_splits: Whether to keep the splits that the source defines. If False, all its images
            are pooled and split again.
        group: A regular expression whose first group identifies the patient, video or other origin
            in a path. Images of one origin are in one split.
        near_duplicates: Whether augmented, resized and re-encoded copies of an image are in one
            split. Identical images always are.
        pixel_range: The values of black and white in images of more than 8 bits, such as
            (0, 4095). By default they are inferred from the training images.
        conversion: The `form.conversion` of an earlier data set or run, to apply instead of
            inferring one. It takes precedence over `pixel_range`.
        skip_unreadable: Whether to list unreadable files in `notes` instead of raising an error.
        progress: Called with a description, the completed count and the total count.
    """
    size = None if size is None else validate_size(size)
    photo_size = None if photo_size is None else validate_size(photo_size)
    if channels not in (None, 1, 3):
        raise ValueError(f"channels must be 1 (grayscale) or 3 (RGB); received {channels!r}.")
    for name, fraction in (("validation", validation_fraction), ("test", test_fraction)):
        if not 0 <= fraction < 1:
            raise ValueError(f"{name}_fraction must be from 0 to below 1; received {fraction}.")
    pixel_range = None if pixel_range is None else validate_pixel_range(pixel_range)
    progress = progress or ignore_progress
    source_name, source = _resolve_source(source)
    label_options = LabelOptions(label, label_separator, source_splits)
    with open_source(source, progress, label_options) as listing:
        class_names = _validate_classes(listing, source_name, limit)
        splitter = StratifiedSplitter.from_listing(
            listing,
            validation_fraction,
            test_fraction,
            limit,
            seed,
            GroupOptions(group, near_duplicates),
        )
        size = size or infer_size(listing, partition_by_role(listing.roles).train, photo_size)
        images, indices, conversion = decode_listing(
            listing,
            splitter.required_indices,
            size,
            channels,
            progress,
            skip_unreadable,
            conversion=conversion,
            pixel_range=pixel_range,
        )
    if conversion not in (PLAIN_8_BIT, PER_SOURCE):
        listing.notes.append(f"Pixel conversion: {conversion.describe()}.")
    splits = splitter.split(images, indices)
    if splitter.test_fraction and not len(splits[-1]):
        raise ValueError(
            f"No class of {source_name} has two distinct images, so none can be held out for "
            "testing. Add images, or check that the labels are classes and not names of single "
            "images."
        )
    form = ImageSpec(*size, images.x.shape[-1], conversion)
    return ImageSet(
        *splits,
        class_names=class_names,
        form=form,
        source=source_name,
        split=splitter.describe(*splits),
        notes=[*listing.notes, *splitter.collect_notes(images, splits, class_names)],
        flippable=is_flippable(splits[0], class_names),
    )


def load_labeled(
    source: StrPath | ArrayData,
    form: ImageSpec,
    *,
    label: str | None = None,
    label_separator: str | None = None,
    source_splits: bool = True,
    skip_unreadable: bool = False,
    progress: ProgressFunction | None = None,
    note: Callable[[str], None] | None = None,
) -> tuple[Images, list[str]]:
    """Return the test split of `source`, or all images if it has none, and its class names.

    `y` indexes those names, which may differ from a model's, or has one column for each if it is
    multi-hot. `note` receives each message about skipped files.
    """
    progress = progress or ignore_progress
    source_name, source = _resolve_source(source)
    label_options = LabelOptions(label, label_separator, source_splits)
    with open_source(source, progress, label_options) as listing:
        if not listing.entries:
            raise ValueError(
                f"{source_name} contains no images. Pass a source with labeled images."
            )
        train, _, test = partition_by_role(listing.roles)
        indices = test if len(test) else train
        images = _decode_to_form(listing, indices, form, progress, skip_unreadable)
    _emit_notes(note, listing)
    return images, listing.get_class_names()


def load_unlabeled(
    paths: StrPath | Iterable[StrPath],
    form: ImageSpec,
    *,
    skip_unreadable: bool = False,
    progress: ProgressFunction | None = None,
    note: Callable[[str], None] | None = None,
) -> Images:
    """Return the images in the files and directories of `paths`, in order. Every label is -1."""
    listing = list_unlabeled(paths)
    indices = np.arange(len(listing.entries))
    images = _decode_to_form(listing, indices, form, progress or ignore_progress, skip_unreadable)
    _emit_notes(note, listing)
    return replace(images, y=np.full(len(images), -1))


def _resolve_source(source: StrPath | ArrayData) -> tuple[str, str | ArrayData]:
    """Return the name of `source`, and the argument for `open_source`."""
    if isinstance(source, tuple | Mapping):
        return IN_MEMORY_SOURCE, source
    if not isinstance(source, str | os.PathLike):
        raise TypeError(
            f"source must be a name, a path or a tuple (x, y); received {type(source).__name__}."
        )
    name = resolve_source(source)
    return name, name


def _decode_to_form(
    listing: Listing,
    indices: np.ndarray,
    form: ImageSpec,
    progress: ProgressFunction,
    skip_unreadable: bool,
) -> Images:
    images, _, _ = decode_listing(
        listing,
        indices,
        form.size,
        form.channels,
        progress,
        skip_unreadable,
        conversion=form.conversion,
    )
    return images


def _emit_notes(note: Callable[[str], None] | None, listing: Listing) -> None:
    if note is not None:
        for message in listing.notes:
            note(message)


def _validate_classes(listing: Listing, source: str, limit: int | None) -> list[str]:
    class_names = listing.get_class_names()
    train_classes = set(listing.get_class_names(TRAIN))
    if len(train_classes) < 2:
        summary = (
            f"only the class {format_truncated_list(list(train_classes))}"
            if train_classes
            else "no labeled images"
        )
        raise ValueError(
            f"{source} has {summary} to train on. It needs two classes or more, each with a "
            "separate directory or label."
        )
    if len(class_names) > MAX_CLASSES:
        raise ValueError(
            f"{source} has {len(class_names):,} classes, and the limit is {MAX_CLASSES:,}. Check "
            f"that labels such as {format_truncated_list(class_names, 3)} are classes and not "
            "names of single images."
        )
    if missing_classes := [name for name in class_names if name not in train_classes]:
        raise ValueError(
            f"{source} has held-out images of {format_truncated_list(missing_classes, 20)} but no "
            "training images of them. Spell each class the same in every split, add training "
            "images, or remove these."
        )
    if limit is not None and limit < len(class_names):
        raise ValueError(
            f"limit={limit} is less than one image for each of the {len(class_names)} classes. Use "
            f"{len(class_names)} or more."
        )
    return class_names
