"""The tables of a segmentation or iris run, and the report that is written from them."""

import csv
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from keras_rwnn.analysis.segmentation_report import (
    Example,
    SegmentationReport,
    render_segmentation_report,
    select_examples,
)
from keras_rwnn.data.mask_conversion import IGNORED
from keras_rwnn.data.tiled_prediction import Segmenter
from keras_rwnn.runs.classification_report import REPORT_NAME
from keras_rwnn.runs.history import HISTORY_NAME
from keras_rwnn.runs.run import Run
from keras_rwnn.runs.segmentation_data import SPLIT_NAMES, LabeledImages
from keras_rwnn.runs.segmentation_scoring import iter_predictions
from keras_rwnn.storage.atomic import atomic_write
from keras_rwnn.storage.documents import make_corruption_error

MERGED_NAME = "spdnn"
SCORES_NAME = "scores.csv"


def write_table(
    path: Path, heading: str, labels: Sequence[object], columns: Mapping[str, Mapping[str, Any]]
) -> None:
    """Write a row for each model and label, from each model's columns of values."""
    with (
        atomic_write(path) as temporary_path,
        # A file name may contain undecodable bytes.
        temporary_path.open("w", newline="", encoding="utf-8", errors="backslashreplace") as file,
    ):
        writer = csv.writer(file)
        # A user's callback may log a value in only some epochs.
        keys = [
            key
            for key in columns[MERGED_NAME]
            if all(len(values.get(key, ())) == len(labels) for values in columns.values())
        ]
        writer.writerow(["model", heading, *keys])
        for name, values in columns.items():
            for row, label in enumerate(labels):
                writer.writerow([name, label, *(f"{values[key][row]:.6g}" for key in keys)])


def write_segmentation_report(run: Run, segmenter: Segmenter, data: LabeledImages | None) -> Path:
    """Write the report of `run`, and return its path. Without `data`, it shows no images."""
    image_f1 = np.array(_read_table(run.folder / SCORES_NAME)[MERGED_NAME]["f1"])
    contraction_path = run.folder / "figures" / "graph.png"
    report = SegmentationReport(
        title=run.folder.resolve().name,
        facts=_get_report_metadata(run, segmenter),
        # Reports are shared, and the path in the first note would disclose the user's directories.
        notes=run.manifest["notes"][1:],
        results=run.results,
        class_names=run.class_names,
        histories=_read_table(run.folder / HISTORY_NAME),
        image_f1=image_f1,
        contraction=contraction_path.read_bytes() if contraction_path.exists() else None,
        examples=_iter_examples(run, segmenter, data, image_f1) if data else (),
    )
    with atomic_write(run.folder / REPORT_NAME) as path:
        path.write_text(render_segmentation_report(report), encoding="utf-8", errors="replace")
    return run.folder / REPORT_NAME


def _read_table(path: Path) -> dict[str, dict[str, list[float]]]:
    """Return the `columns` that `write_table` wrote."""
    columns: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    try:
        with path.open(newline="", encoding="utf-8-sig") as file:
            (_, _, *keys), *rows = filter(any, csv.reader(file))
        for name, _, *cells in rows:
            for key, cell in zip(keys, cells, strict=True):
                columns[name][key].append(float(cell))
    except (ValueError, csv.Error) as error:
        raise make_corruption_error(path, "it is not the table that was written") from error
    return {name: dict(values) for name, values in columns.items()}


def _iter_examples(
    run: Run, segmenter: Segmenter, data: LabeledImages, image_f1: np.ndarray
) -> Iterator[Example]:
    names = run.manifest["split"]["test"]
    rows = data.find_rows(names)
    masks = map(data.read_mask, rows)
    has_object = np.array([np.any((mask > 0) & (mask != IGNORED)) for mask in masks])
    indices = select_examples(image_f1, has_object)
    predictions = iter_predictions(segmenter, data, rows[indices])
    for index, arrays in zip(indices, predictions, strict=True):
        yield Example(names[index], float(image_f1[index]), *arrays)


def _get_report_metadata(run: Run, segmenter: Segmenter) -> dict[str, dict[str, object]]:
    settings = {**run.manifest["settings"], "epochs": run.results["epochs"]}
    settings["parents"] = ", ".join(Path(p).name for p in run.manifest.get("parent_files", ()))
    for name in ("size", "patch_size"):
        settings[name] = settings.get(name) and "{}x{}".format(*settings[name])
    split = run.manifest["split"]
    return {
        "Data": {
            "source": run.results["data"],
            "images": ", ".join(f"{len(split[name]):,} {name}" for name in SPLIT_NAMES),
            "split": split["description"],
            "resize rule": segmenter.spec.resize_rule,
        },
        "Settings": {name: value for name, value in settings.items() if value not in (None, "")},
        "Versions": run.manifest["versions"],
    }
