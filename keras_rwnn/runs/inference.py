"""`predict` and `evaluate`, on a finished run or an export of either task.

Keras is imported only for a run, a `.keras` file or a SavedModel.
"""

from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from keras_rwnn.data.disk_array import DiskArray
from keras_rwnn.progress import ProgressCallback, open_progress
from keras_rwnn.runs.exported_model import ExportedModel, is_export_path
from keras_rwnn.validation import StrPath, as_path_list

if TYPE_CHECKING:
    from keras_rwnn.runs.datasets import DataSource
    from keras_rwnn.runs.run import Run

_CLASSIFICATION_OPTIONS = {"top_k", "label", "label_separator"}
_SEGMENTATION_OPTIONS = {"to", "scale", "threshold", "masks", "mask_name", "mask_orientation"}


def predict_run(
    run: "Run | StrPath",
    paths: StrPath | list[StrPath] | np.ndarray,
    *,
    model: str | int = "smallest",
    top_k: int | None = None,
    to: StrPath | None = None,
    scale: float | None = None,
    threshold: float | None = None,
    skip_unreadable: bool = False,
    verbose: int = 1,
    progress: ProgressCallback | None = None,
) -> list[Any]:
    """Classify or segment images, decoding them as training did.

    Args:
        run: A finished run or its directory, or an export in any format.
        paths: Images, or directories to search; or an array of images to classify.
        model: One model of a run, as in `Run.model`.
        top_k: Keep only this many classes in each `class_probabilities`.
        to: The directory for masks; by default "segmented" in the run.
        scale: For masks, as in `segment_images`.
        threshold: Likewise.
        skip_unreadable: Skip unreadable files instead of raising an error.
        verbose: 0 is silent.
        progress: Receives each event, instead of the display on stderr.

    Returns:
        A named tuple of `path`, `label` and `probability` for each image. For a multi-label model
        it has `path`, `labels` and `probabilities`, of the classes whose probability exceeds 0.5.
        Either has the attribute `class_probabilities`, a dictionary in descending order. A
        segmentation model writes masks as `segment_images` does, and returns their paths.
    """
    target = open_run_or_export(run)
    options = _validate_options(target, top_k=top_k, to=to, scale=scale, threshold=threshold)
    is_pixels = isinstance(paths, np.ndarray | DiskArray) and paths.dtype.kind in "biuf"
    inputs = np.asarray(paths) if is_pixels else as_path_list(paths)
    if isinstance(target, ExportedModel) and model != "smallest":
        raise ValueError(f"model={model!r} selects from a run, but {run} is an export. Remove it.")
    options["skip_unreadable"] = skip_unreadable
    with open_progress(progress, verbose) as progress:
        if target.is_segmentation:
            from keras_rwnn.runs.mask_files import segment_images

            if isinstance(inputs, np.ndarray):
                raise ValueError(
                    "A segmentation model writes a mask file for each image file, but paths is an "
                    "array. Pass files, or call run.model().predict(x)."
                )
            return segment_images(run, inputs, options.pop("to", None), model, progress, **options)
        if isinstance(target, ExportedModel):
            return target.classify(inputs, options, progress)
        return target.task.predict(target, model, inputs, options, progress)


def evaluate_run(
    run: "Run | StrPath",
    data: "DataSource | None" = None,
    *,
    label: str | None = None,
    label_separator: str | None = None,
    source_splits: bool | None = None,
    masks: StrPath | None = None,
    mask_name: str | None = None,
    mask_orientation: str | None = None,
    skip_unreadable: bool = False,
    verbose: int = 1,
    progress: ProgressCallback | None = None,
) -> dict[str, Any]:
    """Score each model, ensemble rule and class on `data`, or on the run's test images.

    Classes match by name, and labels are those that the data has now. Images that the run trained
    or validated on, their near-duplicates, and images of unknown classes are excluded and counted
    under `left_out`. An export recognizes those images only in the run's unchanged data set.

    Args:
        run: A finished run or its directory, or an export in any format, which needs `data`.
        data: Anything that `load_images` reads or an `ImageSet`; for segmentation, anything that
            `load_pairs` reads. Its test split is used, or all images if it has none.
        label: As in `load_images`; by default the run's, if `data` is the same kind of source.
        label_separator: Likewise.
        source_splits: `False` scores all images of `data`, even if it has a test split.
        masks: As in `load_pairs`; by default the run's.
        mask_name: Likewise.
        mask_orientation: Likewise.
        skip_unreadable: Skip unreadable files instead of raising an error.
        verbose: 0 is silent.
        progress: Receives each event, instead of the display on stderr.

    Returns:
        The scores in the format of `results.json`, with `left_out`. An exported classifier is the
        only entry of `members`.
    """
    target = open_run_or_export(run)
    options = _validate_options(
        target,
        label=label,
        label_separator=label_separator,
        source_splits=source_splits,
        masks=masks,
        mask_name=mask_name,
        mask_orientation=mask_orientation,
        skip_unreadable=skip_unreadable,
    )
    with open_progress(progress, verbose) as progress:
        if isinstance(target, ExportedModel):
            return target.evaluate(data, options, progress)
        return target.task.evaluate(target, data, options, progress)


def format_evaluation(run: "Run | StrPath", results: Mapping[str, Any]) -> str:
    """Return the `results` of `evaluate_run(run)` as text for a terminal."""
    target = open_run_or_export(run)
    if isinstance(target, ExportedModel):
        return target.format_results(results)
    return target.task.format_results(results, detailed=True)


def open_run_or_export(source: "Run | StrPath") -> "Run | ExportedModel":
    """Return the run or export at a path, or `source` if it is a `Run`."""
    if not isinstance(source, str | PathLike):
        return source
    if not Path(source).exists():
        raise FileNotFoundError(f"{source} is not a saved run or an export: it does not exist.")
    if is_export_path(Path(source)):
        return ExportedModel(Path(source))
    from keras_rwnn.runs.run import Run

    return Run(source)


def _validate_options(target: "Run | ExportedModel", **values: Any) -> dict[str, Any]:
    """Return the options that are set, if they all apply to the task of `target`."""
    options = {name: value for name, value in values.items() if value is not None}
    if target.is_segmentation:
        task, other_task, other_names = "segmentation", "classification", _CLASSIFICATION_OPTIONS
    else:
        task, other_task, other_names = "classification", "segmentation", _SEGMENTATION_OPTIONS
    for name, value in options.items():
        if name in other_names:
            raise ValueError(
                f"{name}={value!r} (--{name.replace('_', '-')}) applies to {other_task}, but this "
                f"is a {task} model. Remove it."
            )
    return options
