"""A finished run, and the commands that train, export and report. Each delegates to the task."""

from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import keras
import numpy as np

from keras_rwnn.data.image_set import Images, ImageSpec
from keras_rwnn.export.api import ExportResult, export_model, validate_format
from keras_rwnn.progress import ProgressCallback, open_progress
from keras_rwnn.runs.datasets import DataSource
from keras_rwnn.runs.estimate import Estimate
from keras_rwnn.runs.evaluation_data import read_test_images, read_training_sample
from keras_rwnn.runs.history import HISTORY_NAME, read_history
from keras_rwnn.runs.lifecycle import (
    MANIFEST_KIND,
    MANIFEST_NAME,
    RESULTS_KIND,
    RESULTS_NAME,
    SPLIT_NAME,
    get_task_class,
)
from keras_rwnn.runs.model_files import load_members
from keras_rwnn.runs.predictions import ClassifierSpec
from keras_rwnn.runs.scoring import predict_probabilities
from keras_rwnn.storage.documents import read_document
from keras_rwnn.storage.snapshots import read_snapshot
from keras_rwnn.training.chain import Chain
from keras_rwnn.training.member_callbacks import Callbacks
from keras_rwnn.validation import StrPath, as_path_list, validate_int

# A rounding error shows on any image, but the accuracy lost to int8 only on many.
_FLOAT_CHECK_IMAGES = 100
_INT8_CHECK_IMAGES = 2_000


class Run:
    """A finished run. Members are numbered from 1, chain after chain.

    `model` works for every task. The other methods read the files of a classification run.

    Args:
        folder: The run directory, which was `out` in training.
        data: The path of the run's data, if it has moved.

    Attributes:
        results: The content of `results.json`.
        manifest: The content of `run.json`. Its `task` names the kind of run.
    """

    def __init__(self, folder: StrPath, data: StrPath | None = None) -> None:
        self.folder = Path(folder)
        self.manifest = read_document(self.folder / MANIFEST_NAME, MANIFEST_KIND)
        self.task = get_task_class(self.manifest["task"])
        if data is not None:
            self.manifest["source"] = str(Path(data).resolve())
        if not (self.folder / RESULTS_NAME).exists():
            raise FileNotFoundError(
                f"The run in {self.folder} has not finished. Repeat its training command to "
                "resume it."
            )
        self.results = read_document(self.folder / RESULTS_NAME, RESULTS_KIND)

    def __repr__(self) -> str:
        return f"Run({str(self.folder)!r})"

    @property
    def class_names(self) -> list[str]:
        """The name of each class, in the order of a model's outputs."""
        class_names: list[str] = self.manifest["class_names"]
        return class_names

    @property
    def multi_label(self) -> bool:
        """Whether the models have a sigmoid for each class, and the labels are multi-hot."""
        return bool(self.results.get("multi_label"))

    @property
    def form(self) -> ImageSpec:
        """The size and channel count that the run's images are read at."""
        self.validate_task("classify", "Run.form")
        return ImageSpec.from_dict(self.manifest["form"])

    @property
    def classifier_spec(self) -> ClassifierSpec:
        """`form`, `class_names` and `multi_label` together."""
        return ClassifierSpec(self.form, self.class_names, self.multi_label)

    @property
    def is_segmentation(self) -> bool:
        """Whether the models return masks."""
        return self.manifest["task"] in ("segment", "iris")

    def model(self, which: str | int = "smallest") -> keras.Model:
        """Load `"smallest"`, `"largest"`, `"ensemble"` or a member by number.

        A segmentation run has `"spdnn"`, its default, and `"parent1"`, `"parent2"` and so on.
        """
        return self.task.load_model(self, which)

    def members(self) -> list[keras.Model]:
        """Load every member."""
        self.validate_task("classify", "Run.members")
        return load_members(self.folder, range(1, len(self.results["members"]) + 1))

    def chains(self) -> list[Chain]:
        """Load the members, grouped into the chains that they trained in."""
        members = self.members()
        length = self.manifest["settings"]["length"]
        return [Chain(members[start : start + length]) for start in range(0, len(members), length)]

    def history(self) -> list[dict[str, Any]]:
        """Return a row for each epoch of each member, in training order.

        `member` counts within its `chain`. `source` is the member whose weights were transferred
        just before the epoch, or `None`.
        """
        self.validate_task("classify", "Run.history")
        return read_history(self.folder / HISTORY_NAME)

    @cached_property
    def split(self) -> dict[str, Any]:
        """The digests of the `train`, `validation` and `test` images, and the test predictions."""
        self.validate_task("classify", "Run.split")
        return dict(read_snapshot(self.folder / SPLIT_NAME))

    def test_probabilities(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the test labels, and each member's probabilities as (members, images, classes).

        Above 32 MiB the run does not store them, and they are predicted from `test_images()`.
        """
        if (probabilities := self.split["test_probabilities"]) is None:
            images = self.test_images()
            probabilities = np.stack([predict_probabilities(m, images) for m in self.members()])
        return self.split["test_labels"], probabilities

    def test_images(self) -> Images:
        """Read the test images, with the order and labels of `test_probabilities()`."""
        return replace(read_test_images(self), y=self.split["test_labels"])

    def training_images(self, count: int) -> np.ndarray:
        """Read a random sample of up to `count` training images. A run on arrays stores 300."""
        return read_training_sample(self, count)

    def validate_task(self, task: str, operation: str) -> None:
        """Raise `ValueError`, naming `operation`, unless this is a run of `task`."""
        if self.manifest["task"] != task:
            raise self.task.make_unsupported_error(operation)


def train_run(
    data: DataSource,
    out: StrPath,
    *,
    task: str = "classify",
    teachers: StrPath | Iterable[StrPath] = (),
    callbacks: Callbacks = None,
    tensorboard: bool = False,
    jobs: int | None = None,
    scheduler: str | None = None,
    threads: int | None = None,
    skip_unreadable: bool = False,
    verbose: int = 1,
    progress: ProgressCallback | None = None,
    **settings: Any,
) -> Run:
    """Train on `data`, and store the models and their test results in `out`.

    The same call resumes an interrupted run, and more `epochs` extend a finished one.

    Args:
        data: Anything that `load_images` reads, such as a path or `(x, y)`, or an `ImageSet`. For
            data in memory, `out` also stores the test images and 300 training images.
        out: A new or empty directory, or the directory of this run.
        task: The kind of run. `"segment"` takes anything that `load_pairs` reads, and the fields of
            `SegmentationSettings`. `"iris"` takes the data and settings of `run_iris`.
        teachers: `.keras` classifiers of raw pixels, for the methods `avgmkd` and `amtml`.
        callbacks: Keras callbacks, which are copied for each member, or a function from a member's
            index in the run, from 0, to its callbacks. They run after the recipe's schedule.
        tensorboard: Log each epoch's metrics to `out`/tensorboard/member-1 and so on.
        jobs: Train the chains in this many new processes instead of the current one.
        scheduler: Train the chains on the Dask cluster at this address.
        threads: The thread count of each worker; by default an equal share of the cores.
        skip_unreadable: Skip unreadable files instead of raising an error.
        verbose: 0 is silent.
        progress: Receives each event, instead of the display on stderr.
        **settings: The options of `rwnn train`, which are the fields of `Settings`. `node` and
            `family` may also be functions, as in `build_chain`. `backbone` is `"none"`, a Keras
            model or an argument of `load_backbone`; by default, photos get `"mobilenet_v3"`. `init`
            is an earlier run, or its directory, to take the members and their weights from.

    Raises:
        ChildProcessError: A chain failed on a worker. The checkpoints of the others are kept.
    """
    options = _collect_options(
        teachers=as_path_list(teachers) or None,
        callbacks=callbacks,
        tensorboard=tensorboard or None,
        skip_unreadable=skip_unreadable or None,
        jobs=jobs,
        scheduler=scheduler,
        threads=threads,
        **settings,
    )
    with open_progress(progress, verbose) as progress:
        get_task_class(task)(data, Path(out), progress, options).execute()
    return Run(out)


def estimate_run(
    data: DataSource,
    out: StrPath | None = None,
    *,
    task: str = "classify",
    teachers: StrPath | Iterable[StrPath] = (),
    callbacks: Callbacks = None,
    tensorboard: bool = False,
    skip_unreadable: bool = False,
    verbose: int = 1,
    progress: ProgressCallback | None = None,
    **settings: Any,
) -> Estimate:
    """Return what `train_run` would cost with the same arguments.

    Nothing is stored, and `callbacks` are validated but not called.
    """
    options = _collect_options(
        teachers=as_path_list(teachers) or None,
        callbacks=callbacks,
        tensorboard=tensorboard or None,
        skip_unreadable=skip_unreadable or None,
        **settings,
    )
    with open_progress(progress, verbose) as progress:
        dry_task = get_task_class(task)(data, Path(out or ""), progress, options)
        return dry_task.estimate(dry_task.read_stored_manifest() if out else None)


def export_run(
    run: Run | StrPath,
    out: StrPath,
    *,
    format: str,
    model: str | int = "smallest",
    int8: bool = False,
    data: StrPath | None = None,
    check_images: int | None = None,
) -> ExportResult:
    """Export one of a run's models with its class names and resize rule; see `export_model`.

    Args:
        run: A finished run of `rwnn train` or of the iris script.
        out: The file or directory to write.
        format: `"keras"`, `"savedmodel"`, `"litert"` or `"onnx"`.
        model: `"smallest"`, `"largest"`, `"ensemble"` or a member's number. A segmentation run
            exports its merged network by default, and also has `"parent1"`, `"parent2"` and so on.
        int8: Quantize, with ranges calibrated on training images; LiteRT only.
        data: The path of the run's images, if they have moved. Only int8 requires them.
        check_images: The maximum number of test images to compare on: by default 100, or 2,000
            for int8.
    """
    validate_format(format, Path(out), int8)
    if data is not None and not Path(data).exists():
        raise FileNotFoundError(f"The data {data} does not exist.")
    if check_images is None:
        check_images = _INT8_CHECK_IMAGES if int8 else _FLOAT_CHECK_IMAGES
    image_count = validate_int("check_images", check_images)
    run = _open_run(run, data)
    inputs = run.task.get_export_inputs(run, model, int8, image_count)
    metadata = {"task": run.task.name, **inputs.options.get("metadata", {})}
    result = export_model(
        inputs.model,
        out,
        format,
        class_names=run.class_names,
        int8=int8,
        **{**inputs.options, "metadata": metadata},
    )
    return replace(result, notes=(*result.notes, inputs.note))


def write_report(
    run: Run | StrPath,
    *,
    test_images: Images | None = None,
    progress: ProgressCallback | None = None,
) -> Path:
    """Write `report.html` in the directory of a finished run, and return its path.

    If the run's data has moved, the page lacks only the misclassified images.

    Args:
        run: The run, or its directory.
        test_images: The run's test images, if they are already loaded.
        progress: Receives a message if the misclassified images are omitted.
    """
    run = _open_run(run)
    return run.task.write_report(run, test_images, progress)


def select_evenly_spaced(total: int, count: int) -> np.ndarray:
    """Return up to `count` evenly spaced indices, since images are often sorted by class."""
    return np.linspace(0, total - 1, min(total, count)).round().astype(int)


def generate_random_images(shape: tuple[int, int, int], count: int = 16) -> np.ndarray:
    """Return noise of varied brightness and contrast, so that a model's outputs vary too."""
    rng = np.random.default_rng(0)
    brightness, contrast = rng.uniform(0.2, 0.8, (2, count, 1, 1, shape[2]))
    return rng.normal(255 * brightness, 64 * contrast, (count, *shape)).clip(0, 255)


def _open_run(run: Run | StrPath, data: StrPath | None = None) -> Run:
    if isinstance(run, Run):
        return run if data is None else Run(run.folder, data)
    return Run(run, data)


def _collect_options(**options: Any) -> dict[str, Any]:
    """Return only the options that are set, so that a task need not accept the others."""
    return {name: value for name, value in options.items() if value is not None}
