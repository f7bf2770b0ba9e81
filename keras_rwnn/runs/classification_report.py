"""Writing the report of a classification run from its stored files."""

from functools import partial
from pathlib import Path

from keras_rwnn.analysis.metrics import Decisions, select_decisions
from keras_rwnn.analysis.report import Report, render_report
from keras_rwnn.data.image_set import Images
from keras_rwnn.progress import ProgressCallback
from keras_rwnn.runs.model_files import load_trained_part
from keras_rwnn.runs.run import Run
from keras_rwnn.runs.scoring import combine_probabilities
from keras_rwnn.storage.atomic import atomic_write

REPORT_NAME = "report.html"


def write_classification_report(
    run: Run, test_images: Images | None, progress: ProgressCallback | None
) -> Path:
    """Write the report of `run`, and return its path. See `write_report`."""
    if test_images is None:
        try:
            test_images = run.test_images()
        except (OSError, ValueError) as error:
            if progress:
                progress(f"The report omits the misclassified images. {error}")
    elif test_images.digests.tolist() != run.split["test"].tolist():
        raise ValueError(f"test_images are not the test images of {run.folder}. Omit them.")

    sizes = [member["parameters"] for member in run.results["members"]]
    smallest_index = sizes.index(min(sizes))
    length = run.manifest["settings"]["length"]
    first_numbers = range(1, len(sizes) + 1, length)
    *member_decisions, ensemble_decisions = _read_decisions(run)
    report = Report(
        title=run.folder.resolve().name,
        facts=_get_report_metadata(run),
        notes=run.manifest["notes"],
        results=run.results,
        history=run.history(),
        # Loaded lazily, because many large members do not fit in memory together.
        chains=[
            map(partial(load_trained_part, run.folder), range(first, first + length))
            for first in first_numbers
        ],
        class_names=run.class_names,
        labels=run.split["test_labels"],
        featured=smallest_index,
        decisions=member_decisions[smallest_index],
        ensemble_decisions=ensemble_decisions,
        images=test_images,
    )
    with atomic_write(run.folder / REPORT_NAME) as path:
        # A file name may contain undecodable bytes.
        path.write_text(render_report(report), encoding="utf-8", errors="replace")
    return run.folder / REPORT_NAME


def _read_decisions(run: Run) -> list[Decisions]:
    """Return the test decisions of each member, then those of the product rule."""
    if "test_decisions" in run.split:
        return [Decisions(*arrays) for arrays in run.split["test_decisions"]]
    labels, probabilities = run.test_probabilities()  # Up to 0.3.0, only these are stored.
    product = combine_probabilities(list(probabilities), "product")
    return [select_decisions(rows, labels) for rows in (*probabilities, product)]


def _get_report_metadata(run: Run) -> dict[str, dict[str, object]]:
    settings = {**run.manifest["settings"], "epochs": run.results["epochs"]}
    settings["size"] = f"{run.form.height}x{run.form.width}"
    counts = (f"{len(run.split[name]):,} {name}" for name in ("train", "validation", "test"))
    return {
        "Data": {
            # Reports are shared, and the full path would disclose the user's directories.
            "source": Path(run.manifest["source"]).name,
            "images": ", ".join(counts),
            "split": run.manifest["split"],
            "resize rule": run.form.resize_rule,
        },
        "Settings": {name: value for name, value in settings.items() if value is not None},
        "Versions": run.manifest["versions"],
    }
