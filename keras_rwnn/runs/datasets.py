"""Reading the data of a classification run: to start it, to resume it, and on a worker."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from keras_rwnn.data.grouping import hash_images
from keras_rwnn.data.image_set import ImageSet, ImageSpec
from keras_rwnn.data.loading import load_images, load_labeled
from keras_rwnn.data.pixel_conversion import PixelConversion
from keras_rwnn.data.readers.arrays import IN_MEMORY_SOURCE, ArrayData
from keras_rwnn.progress import Event, ProgressCallback, create_reader_progress
from keras_rwnn.runs.settings import READ_SETTINGS, Settings, get_explicit_values
from keras_rwnn.storage.snapshots import read_snapshot
from keras_rwnn.validation import StrPath

DataSource = StrPath | ArrayData | ImageSet

SPLIT_NAMES = ("train", "validation", "test")
LABEL_SETTINGS = ("label", "label_separator", "source_splits")


@dataclass(frozen=True)
class DataReference:
    """What a worker needs to read a data set itself, and the fingerprint that it must get."""

    source: str
    settings: Settings
    skip_unreadable: bool
    fingerprint: str
    conversion: PixelConversion

    @classmethod
    def from_data(
        cls, data: ImageSet, settings: Settings, skip_unreadable: bool
    ) -> "DataReference":
        """Return a reference to the `data` that `read_data` returned for `settings`."""
        values = {name: getattr(settings, name) for name in ("limit", "seed", *READ_SETTINGS)}
        read_settings = Settings(size=data.form.size, **values)
        return cls(
            data.source, read_settings, skip_unreadable, data.fingerprint, data.form.conversion
        )


def read_data(
    source: DataSource,
    settings: Settings,
    skip_unreadable: bool,
    progress: ProgressCallback,
    conversion: PixelConversion | None = None,
    **read_options: Any,
) -> ImageSet:
    """Read and split `source`, and drop the test images that are also in another split.

    `read_options` are further keywords of `load_images`.
    """
    if isinstance(source, ImageSet):
        data = _rehash_image_set(source)
    else:
        data = load_images(
            source,
            size=settings.size,
            limit=settings.limit,
            seed=settings.seed,
            conversion=conversion,
            skip_unreadable=skip_unreadable,
            progress=create_reader_progress(progress),
            **select_values(get_explicit_values(settings), READ_SETTINGS),
            **read_options,
        )
    seen_digests = np.concatenate([data.train.digests, data.validation.digests])
    is_seen = np.isin(data.test.digests, seen_digests)
    if is_seen.all():
        raise ValueError(
            f"Every test image of {data.source} is also a training image. Add new test images, or "
            "remove the test split so that one is held out automatically."
        )
    if not is_seen.any():
        return data
    note = f"Left out of the results: {is_seen.sum():,} test images that are also trained on."
    return replace(data, test=data.test.subset(~is_seen), notes=[*data.notes, note])


@lru_cache(maxsize=3)  # The paper has three data sets. Large ones are stored on disk.
def read_referenced_data(reference: DataReference) -> ImageSet:
    """Read the data of `reference`, once in each worker."""
    data = read_data(
        reference.source,
        reference.settings,
        reference.skip_unreadable,
        ignore_event,
        reference.conversion,
    )
    if data.fingerprint != reference.fingerprint:
        raise ValueError(
            f"This worker read other images in {reference.source} than the submitting process. "
            "Every machine needs the same files at that path, unchanged during the run."
        )
    return data


def restore_data(
    source: StrPath | ArrayData,
    settings: Settings,
    skip_unreadable: bool,
    progress: ProgressCallback,
    manifest: Mapping[str, Any],
    split_path: Path,
) -> ImageSet | None:
    """Return the splits of a run that another release started, or None if `source` lacks them.

    This release may list or group the same files differently. The stored settings are tried first,
    then the same without the source's own splits, then the digests that a finished run records in
    `split_path`. A result must have the run's fingerprint, which covers pixels, labels and splits.
    """
    form = ImageSpec.from_dict(manifest["form"])
    record = read_snapshot(split_path) if split_path.exists() else None
    pooled_settings = replace(settings, source_splits=False)

    def read_recorded_splits(record: Mapping[str, Any]) -> ImageSet:
        images, class_names = load_labeled(
            source,
            form,
            skip_unreadable=True,
            progress=create_reader_progress(progress),
            **select_values(get_explicit_values(pooled_settings), LABEL_SETTINGS),
        )
        train, validation, test = (
            images.subset(match_digests(record[name], images.digests)) for name in SPLIT_NAMES
        )
        path = str(Path(source).absolute()) if isinstance(source, str | Path) else IN_MEMORY_SOURCE
        name = manifest["source"] if source == manifest["source"] else path
        flip = manifest["settings"]["flip"]
        return ImageSet(train, validation, test, class_names, form, name, "", [], flip)

    readers: list[Callable[[], ImageSet]] = [
        lambda: read_data(source, settings, skip_unreadable, progress, form.conversion),
        lambda: read_data(source, pooled_settings, skip_unreadable, progress, form.conversion),
    ]
    if record is not None:
        readers.append(lambda: read_recorded_splits(record))
    for read_splits in readers:
        with suppress(ValueError):
            data = read_splits()
            # The spelling of a class name may differ. The fingerprint still checks its index.
            if len(data.class_names) == len(manifest["class_names"]):
                data = replace(data, class_names=manifest["class_names"])
            # The order of the rows determines the batches.
            has_recorded_order = record is None or all(
                np.array_equal(getattr(data, name).digests, record[name]) for name in SPLIT_NAMES
            )
            if has_recorded_order and data.fingerprint == manifest["data"]["fingerprint"]:
                return replace(data, split=manifest["split"], notes=manifest["notes"])
    return None


def match_digests(expected: np.ndarray, available: np.ndarray) -> np.ndarray:
    """Return an index into `available` for each digest of `expected`, or -1 if it is absent.

    Repeats of a digest get its successive occurrences, and then its last one.
    """
    rows_by_digest: dict[int, list[int]] = {}
    for row, digest in reversed(list(enumerate(available.tolist()))):
        rows_by_digest.setdefault(digest, []).append(row)
    indices = []
    for digest in expected.tolist():
        rows = rows_by_digest.get(digest, [-1])
        indices.append(rows.pop() if len(rows) > 1 else rows[0])
    return np.array(indices, int)


def validate_no_read_settings(settings: Settings) -> None:
    """Raise if `settings` has an option for reading data, which an `ImageSet` cannot follow."""
    names = ("size", "limit", *READ_SETTINGS)
    if values := select_values(get_explicit_values(settings), names):
        name, value = values.popitem()
        raise ValueError(
            f"{name}={value!r} does not apply to an ImageSet, which is already decoded and split. "
            "Pass it to load_images instead."
        )


def select_values(values: Mapping[str, Any], names: tuple[str, ...]) -> dict[str, Any]:
    """Return the entries of `values` that are in `names` and are not None."""
    return {name: values[name] for name in names if values.get(name) is not None}


def ignore_event(event: Event) -> None:
    """A `ProgressCallback` that does nothing."""


def _rehash_image_set(data: ImageSet) -> ImageSet:
    """Return `data` with current digests and no source, since its pixels may have been edited."""
    splits: dict[str, Any] = {}
    for name in SPLIT_NAMES:
        images = getattr(data, name)
        if images.x.dtype != np.uint8 or images.x.shape != (len(images), *data.form.shape):
            raise ValueError(
                f"data.{name}.x must be uint8 of shape {(len(images), *data.form.shape)}; received "
                f"{images.x.dtype} of shape {images.x.shape}. Pass (x, y) to convert other arrays."
            )
        splits[name] = replace(images, digests=hash_images(images.x))
    if not len(data.test):
        raise ValueError("data.test is empty. Call load_images with test_fraction above 0.")
    return replace(data, source=IN_MEMORY_SOURCE, **splits)
