"""The images that a finished classification run is evaluated, reported and calibrated on."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from keras_rwnn.data.disk_array import Pixels, iter_blocks
from keras_rwnn.data.image_set import Images, ImageSet
from keras_rwnn.data.loading import load_labeled
from keras_rwnn.data.near_duplicates import compute_signatures, find_near_copies
from keras_rwnn.data.readers.arrays import IN_MEMORY_SOURCE
from keras_rwnn.data.readers.tables import TABLE_SUFFIXES
from keras_rwnn.progress import ProgressCallback
from keras_rwnn.runs.datasets import (
    LABEL_SETTINGS,
    DataSource,
    match_digests,
    select_values,
)
from keras_rwnn.runs.evaluation import (
    convert_labels,
    describe_source,
    read_labeled_images,
    select_scorable_images,
)
from keras_rwnn.runs.pretrained import list_seen_digests
from keras_rwnn.storage.atomic import atomic_write
from keras_rwnn.storage.documents import make_corruption_error

if TYPE_CHECKING:
    from keras_rwnn.runs.run import Run

MAX_CALIBRATION_IMAGES = 300

_TEST_IMAGES_NAME = "test-images.npy"
_CALIBRATION_IMAGES_NAME = "calibration-images.npy"


def store_images(data: ImageSet, directory: Path) -> None:
    """Store the test images and a training sample, for a run whose data has no path."""
    _write_pixels(directory / _TEST_IMAGES_NAME, data.test.x)
    sample = data.train.subset(np.argsort(data.train.digests)[:MAX_CALIBRATION_IMAGES])
    _write_pixels(directory / _CALIBRATION_IMAGES_NAME, sample.x)


def read_test_images(run: "Run") -> Images:
    """Return the run's test images, with the labels that its source has now.

    A label is -1 if the run lacks that class.
    """
    digests, stored_labels = run.split["test"], run.split["test_labels"]
    if run.manifest["source"] == IN_MEMORY_SOURCE:
        pixels = _read_pixels(run.folder / _TEST_IMAGES_NAME)
        return Images(pixels, stored_labels, run.split["test_names"], digests)
    images, class_names = _read_source(run, run.manifest["settings"]["source_splits"])
    if run.manifest["settings"]["source_splits"] and not np.isin(digests, images.digests).all():
        images, class_names = _read_source(run, source_splits=False)
    rows = match_digests(digests, images.digests)
    if missing_count := int((rows < 0).sum()):
        raise FileNotFoundError(
            f"{missing_count:,} of the run's {len(digests):,} test images are no longer in "
            f"{run.manifest['source']}. Restore them, or pass their path as data."
        )
    test = images.subset(rows)
    if test.y.ndim == stored_labels.ndim == 1:
        class_names = _restore_renamed_classes(class_names, test.y, run.class_names, stored_labels)
    return replace(test, y=convert_labels(test.y, class_names, run.classifier_spec))


def read_training_sample(run: "Run", count: int) -> np.ndarray:
    """Return up to `count` random training images of `run`."""
    if run.manifest["source"] == IN_MEMORY_SOURCE:
        return np.array(_read_pixels(run.folder / _CALIBRATION_IMAGES_NAME)[:count])
    train = _find_images(run, run.split["train"])
    return np.asarray(train.x[np.random.default_rng(0).permutation(len(train))[:count]])


def read_evaluation_images(
    run: "Run",
    source: DataSource | None,
    options: Mapping[str, Any],
    progress: ProgressCallback,
) -> tuple[Images, dict[str, int]]:
    """Return the images of `source` that `run` can be scored on, and counts of the others.

    `options` has keywords of `load_labeled`. A `source` of None is the run's test images.
    """
    unknown_names: list[str] = []
    if source is None:
        if names := list(select_values(options, LABEL_SETTINGS)):
            raise ValueError(f"{names[0]} describes new data, but none was given. Pass data.")
        images = read_test_images(run)
        is_seen = np.zeros(len(images), bool)
        is_changed = (images.y != run.split["test_labels"]).reshape(len(images), -1).any(axis=1)
        if is_changed.any():
            progress(f"Using the current labels, which differ for {is_changed.sum():,} images.")
    else:
        options = _get_stored_label_options(run, source) | dict(options)
        images, unknown_names = read_labeled_images(source, run.classifier_spec, options, progress)
        is_seen = _find_seen_images(run, images, progress)
    source_name = describe_source(source or run.manifest["source"])
    return select_scorable_images(
        images, is_seen, unknown_names, source_name, run.classifier_spec, progress
    )


def _get_stored_label_options(run: "Run", source: DataSource) -> dict[str, Any]:
    # `label` is a column in a table and a pattern elsewhere, so it needs the same kind of source.
    source_name = describe_source(source)
    is_same_kind = _is_table(source_name) == _is_table(run.manifest["source"])
    if is_same_kind and source_name != IN_MEMORY_SOURCE:
        return select_values(run.manifest["settings"], ("label", "label_separator"))
    return {}


def _is_table(source: str) -> bool:
    return Path(source).suffix.lower() in TABLE_SUFFIXES


def _find_seen_images(run: "Run", images: Images, progress: ProgressCallback) -> np.ndarray:
    """Return whether each image is a training or validation image, or a near-duplicate of one."""
    seen_digests = list_seen_digests(run.split)
    is_seen = np.isin(images.digests, seen_digests)
    is_new = ~is_seen & ~np.isin(images.digests, run.split["test"])
    if is_new.any() and run.manifest["settings"]["near_duplicates"]:
        try:
            seen_images = _find_images(run, seen_digests)
        except (OSError, ValueError):
            progress("The training data is unavailable, so only its exact copies are recognized.")
        else:
            is_seen[is_new] = find_near_copies(
                compute_signatures(images.subset(is_new).x), compute_signatures(seen_images.x)
            )
    return is_seen


def _find_images(run: "Run", digests: np.ndarray) -> Images:
    images, _ = _read_source(run, source_splits=False)
    if not (is_found := np.isin(images.digests, digests)).any():
        raise FileNotFoundError(
            f"The run's training images are no longer in {run.manifest['source']}."
        )
    return images.subset(is_found)


def _read_source(run: "Run", source_splits: bool) -> tuple[Images, list[str]]:
    source = run.manifest["source"]
    if Path(source).is_absolute() and not Path(source).exists():
        raise FileNotFoundError(
            f"The run's data is no longer at {source}. Restore it, or pass its path as data."
        )
    options = select_values(run.manifest["settings"], LABEL_SETTINGS)
    options["source_splits"] = source_splits
    return load_labeled(source, run.form, skip_unreadable=True, **options)


def _restore_renamed_classes(
    class_names: Sequence[str],
    labels: np.ndarray,
    stored_names: Sequence[str],
    stored_labels: np.ndarray,
) -> list[str]:
    """Give a new class its stored name if its images had one class that is now absent."""
    absent_names, known_names = set(stored_names) - set(class_names), set(stored_names)
    previous_names: dict[int, set[str]] = {}
    for label, stored_label in zip(labels.tolist(), stored_labels.tolist(), strict=True):
        previous_names.setdefault(label, set()).add(stored_names[stored_label])
    restored_names = list(class_names)
    for label, names in previous_names.items():
        if class_names[label] not in known_names and len(names) == 1 and names <= absent_names:
            (restored_names[label],) = names
    return restored_names


def _write_pixels(path: Path, pixels: Pixels) -> None:
    header = {"descr": "|u1", "fortran_order": False, "shape": pixels.shape}
    with atomic_write(path) as temporary_path, temporary_path.open("wb") as file:
        np.lib.format.write_array_header_1_0(file, header)
        file.writelines(block.tobytes() for block in iter_blocks(pixels))


def _read_pixels(path: Path) -> np.ndarray:
    try:
        return np.asarray(np.load(path, mmap_mode="r"))
    except (ValueError, EOFError) as error:
        raise make_corruption_error(path, error) from error
