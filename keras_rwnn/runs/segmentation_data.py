"""The images and masks of a segmentation or iris run, in training and in evaluation."""

from collections.abc import Container, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

import numpy as np

from keras_rwnn.data.disk_array import select_rows
from keras_rwnn.data.mask_conversion import (
    IGNORED,
    MaskConversion,
    MaskStatistics,
    infer_mask_conversion,
    parse_mask_class,
    renumber_classes,
)
from keras_rwnn.data.mask_decoding import resize_mask
from keras_rwnn.data.mask_store import MaskStore
from keras_rwnn.data.pairs import PairOptions, Pairs, read_pairs
from keras_rwnn.data.pixel_conversion import PixelConversion
from keras_rwnn.data.readers.listing import TEST, infer_roles
from keras_rwnn.data.readers.masks import match_masks
from keras_rwnn.data.splitting import Partition, Split, partition_by_role
from keras_rwnn.data.tiled_prediction import SegmentationSpec
from keras_rwnn.progress import ProgressCallback
from keras_rwnn.validation import StrPath

# Thumbnails suffice to find copies and to split, before the working resolution is known.
THUMBNAIL_SHAPE = (64, 64, 3)
SPLIT_NAMES = Partition._fields

_MAX_LISTED_FILES = 10
_LAYOUT_OPTIONS = ("masks", "mask_name")


@dataclass(frozen=True, eq=False)
class LabeledImages:
    """Images that are read at a model's working resolution, and the masks that they are scored on.

    Attributes:
        pairs: The names, and either thumbnails or the images and masks at the working resolution.
        root: The directory that the names are relative to, or None for synthetic images.
        store: The masks at their own size if `pairs` has thumbnails, and otherwise None.
    """

    pairs: Pairs
    root: Path | None = None
    store: MaskStore | None = None

    def read_image(self, row: int, spec: SegmentationSpec) -> np.ndarray:
        """Return the pixels of one image at the working resolution of `spec`."""
        if self.store is None or self.root is None:
            return np.asarray(self.pairs.images[row])
        return spec.read_image(self.root / self.pairs.names[row])[0]

    def read_mask(self, row: int) -> np.ndarray:
        """Return the class indices of one mask, as (height, width)."""
        conversion = self.pairs.mask_conversion
        if self.store is None or self.root is None or conversion is None:
            return np.asarray(self.pairs.masks[row])[..., 0]
        return self.store.read_targets(self.root / self.pairs.names[row], conversion)

    def read_pair(self, row: int, spec: SegmentationSpec) -> tuple[np.ndarray, np.ndarray]:
        """Return one image and its mask, both at the working resolution of `spec`."""
        image = self.read_image(row, spec)
        return image, resize_mask(self.read_mask(row), (image.shape[0], image.shape[1]))

    def find_rows(self, names: Sequence[str]) -> np.ndarray:
        """Return the row of each of `names`. A missing image is an error."""
        rows = {name: row for row, name in enumerate(self.pairs.names)}
        if missing_names := [name for name in names if name not in rows]:
            raise FileNotFoundError(
                f"{len(missing_names):,} of the run's images, such as {missing_names[0]}, are no "
                f"longer in {self.root} with a mask. Restore them, or pass their path as data."
            )
        return np.array([rows[name] for name in names])


def create_pair_options(values: Mapping[str, Any]) -> PairOptions:
    """Return the `PairOptions` among `values`."""
    return PairOptions(**{f.name: values[f.name] for f in fields(PairOptions) if f.name in values})


def validate_source(source: object) -> Path:
    """Return the absolute path of a directory of images and masks."""
    if not isinstance(source, str | Path):
        raise ValueError(
            "Segmentation reads a directory of images and masks; received data of type "
            f"{type(source).__name__}."
        )
    return Path(source).expanduser().resolve()


def read_evaluation_data(
    source: StrPath,
    stored: Mapping[str, Any],
    options: Mapping[str, Any],
    conversion: PixelConversion,
    working_shape: tuple[int, int, int] | None = None,
    names: Container[str] | None = None,
) -> LabeledImages:
    """Read `source` as a trained network's data was read.

    Args:
        source: A directory of images and masks.
        stored: The `mask_conversion` and `read_options` of a run or an export, if it has them.
        options: The user's options, which replace the stored ones.
        conversion: The network's pixel conversion.
        working_shape: The shape to resize the images and masks to, or None to keep the masks' size.
        names: The images to read; by default all.
    """
    root = validate_source(source)
    read_options = dict(stored.get("read_options") or {})
    layout = {name: read_options.pop(name, None) for name in _LAYOUT_OPTIONS}
    is_training_source = names is not None or stored.get("source") == str(root)
    if is_training_source:
        read_options |= layout
    else:
        read_options.pop("mask_orientation", None)
        if options.keys().isdisjoint(_LAYOUT_OPTIONS) and _has_layout(root, **layout):
            read_options |= layout
    read_options |= {"group": "none", "person": None, **options}

    def select_conversion(statistics: MaskStatistics, suffixes: set[str]) -> MaskConversion:
        fields = stored.get("mask_conversion")
        trained = MaskConversion.from_dict(fields) if fields else None
        mask_class = read_options.get("mask_class")
        if trained and "mask_class" not in options and not _is_plain_binary(trained):
            return trained
        if trained and count_classes(trained) > 2:
            raise ValueError(
                f"mask_class={mask_class!r} selects one class, but the network predicts "
                f"{count_classes(trained)}. Omit it."
            )
        mask_class = parse_mask_class(mask_class) if isinstance(mask_class, str) else mask_class
        mask_class = None if mask_class == "all" else mask_class
        inferred = infer_mask_conversion(statistics, mask_class, suffixes)
        return inferred if working_shape else renumber_classes(inferred, None)

    height, width, channels = working_shape or THUMBNAIL_SHAPE
    size = height, width
    pairs, store = read_pairs(
        root,
        size,
        channels,
        create_pair_options(read_options),
        select_conversion,
        conversion,
        names,
    )
    return LabeledImages(pairs, root, None if working_shape else store)


def select_test_rows(names: Sequence[str], options: Mapping[str, Any]) -> np.ndarray:
    """Return the rows of the source's test split, or all rows if it has none or is not used."""
    roles = infer_roles(names) if options.get("source_splits", True) else None
    return partition_by_role(roles or [TEST] * len(names)).test


def count_classes(conversion: MaskConversion | None) -> int:
    """Return the class count of a run's conversion, with the background and without `IGNORED`."""
    targets = set(conversion.targets) if conversion else set()
    return max(len(targets - {IGNORED}), 2)


def report_left_out(pairs: Pairs, progress: ProgressCallback, manifest_name: str = "") -> None:
    """Send the first excluded files to `progress`. `manifest_name` lists the others."""
    for name, reason in list(pairs.left_out.items())[:_MAX_LISTED_FILES]:
        progress(f"Left out {name}: {reason}.")
    if (remaining_count := len(pairs.left_out) - _MAX_LISTED_FILES) > 0:
        reference = f"; see {manifest_name}" if manifest_name else ""
        progress(f"Left out {remaining_count:,} more{reference}.")


def restore_split(
    pairs: Pairs, stored_manifest: Mapping[str, Any], progress: ProgressCallback
) -> tuple[Pairs, Split] | None:
    """Return the pairs and split of a run whose release may have found fewer files.

    The result is None if one of the run's images is missing.
    """
    stored_split = stored_manifest["split"]
    names_by_role = [set(stored_split[role]) for role in SPLIT_NAMES]
    stored_names = set().union(*names_by_role)
    if not stored_names <= set(pairs.names):
        return None
    progress("Keeping the images and splits that this run started with.")
    if len(pairs) > stored_manifest["data"]["count"]:
        rows = _find_rows(pairs.names, stored_names)
        pairs = replace(
            pairs,
            images=select_rows(pairs.images, rows),
            masks=select_rows(pairs.masks, rows),
            names=[pairs.names[row] for row in rows],
            people=[pairs.people[row] for row in rows],
        )
    train, validation, test = (_find_rows(pairs.names, names) for names in names_by_role)
    return pairs, Split(train, validation, test, stored_split["description"])


def _find_rows(names: Iterable[str], selected_names: Container[str]) -> np.ndarray:
    return np.flatnonzero([name in selected_names for name in names])


def _has_layout(root: Path, masks: str | None, mask_name: str | None) -> bool:
    """Return whether new data has the training data's layout. An absolute path never applies."""
    if (masks is None and mask_name is None) or Path(masks or "").is_absolute():
        return False
    with suppress(OSError, ValueError):
        return bool(match_masks(root, masks, mask_name).pairs)
    return False


def _is_plain_binary(conversion: MaskConversion) -> bool:
    """Return whether 0 is the background and all else the object, however new masks spell it."""
    expected_targets = tuple(int(value != 0) for value in conversion.values)
    return conversion.default_target is None and conversion.targets == expected_targets
