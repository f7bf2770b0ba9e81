"""The lifecycle of every training job: resolve, lock, check identity, train or resume, publish."""

import pkgutil
from abc import ABC, abstractmethod
from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import keras
import numpy as np

from keras_rwnn.backend import describe_devices, get_library_versions, list_device_names
from keras_rwnn.data.image_set import Images
from keras_rwnn.progress import ProgressCallback
from keras_rwnn.runs.workers import get_thread_count
from keras_rwnn.storage.directories import (
    acquire_directory,
    has_started,
    publish_files,
    validate_identity,
    validate_output_directory,
)
from keras_rwnn.storage.documents import read_document, write_document
from keras_rwnn.validation import StrPath

if TYPE_CHECKING:
    from keras_rwnn.runs.estimate import Estimate
    from keras_rwnn.runs.run import Run

# Import paths, because each task's module imports this one.
TASKS = {
    "classify": "keras_rwnn.runs.classification:ClassificationTask",
    "segment": "keras_rwnn.runs.segmentation:SegmentationTask",
    "iris": "keras_rwnn.runs.iris:IrisTask",
}

MANIFEST_NAME = "run.json"
MANIFEST_KIND = "run"
RESULTS_NAME = "results.json"
RESULTS_KIND = "set of results"
SPLIT_NAME = "split.npz"


class ResumableTask(ABC):
    """Training in a directory, which the same call finishes after a kill at any point.

    Attributes:
        results_path: The file whose presence marks the directory as finished.
        manifest_path: The file that identifies the directory, if it has one.
    """

    results_path: Path
    manifest_path: Path | None = None

    def execute(self) -> None:
        """Run the lifecycle. Subclasses supply its steps."""
        self.resolve()
        with self.acquire():
            # Checked under the lock, because another process may just have published.
            was_finished = self.is_finished()
            if not was_finished:
                self.train()
                with publish_files(self.results_path, self.manifest_path) as staging_directory:
                    self.stage_outputs(staging_directory)
            self.finalize(was_finished)

    @abstractmethod
    def resolve(self) -> None:
        """Resolve the settings and validate the inputs, without writing anything."""

    @abstractmethod
    def acquire(self) -> AbstractContextManager[None]:
        """Lock the directory, and check that its content belongs to this task."""

    @abstractmethod
    def is_finished(self) -> bool:
        """Return whether the directory already has the requested results."""

    @abstractmethod
    def train(self) -> None:
        """Train the models, resuming from their checkpoint if there is one."""

    @abstractmethod
    def stage_outputs(self, staging_directory: Path) -> None:
        """Write every file to publish, the results included."""

    @abstractmethod
    def finalize(self, was_finished: bool) -> None:
        """Clean up and report, with the results published and the lock still held."""


class ExportInputs(NamedTuple):
    """A model, its keyword arguments for `export_model`, and a note on the comparison images."""

    model: keras.Model
    options: dict[str, Any]
    note: str


class Task(ResumableTask):
    """A kind of run, such as classification. `run.json` records its `name`.

    A subclass implements `prepare`, `get_identity`, `train` and `write_outputs`, overrides the
    operations on finished runs that it supports, and has an entry in `TASKS`.

    Args:
        source: The data to train on.
        directory: The run directory.
        progress: Receives each event.
        options: The keyword arguments that the user passed.
    """

    name: ClassVar[str]
    manifest_path: Path
    epochs: int

    def __init__(
        self,
        source: Any,
        directory: Path,
        progress: ProgressCallback,
        options: Mapping[str, Any],
    ) -> None:
        self.source = source
        self.directory = directory
        self.progress = progress
        # `run.json` cannot store NumPy scalars.
        self.options = {
            name: value.item() if isinstance(value, np.generic) else value
            for name, value in options.items()
        }
        self.manifest_path = directory / MANIFEST_NAME
        self.results_path = directory / RESULTS_NAME
        self.checkpoint_directory = directory / "checkpoint"

    @abstractmethod
    def prepare(self, stored_manifest: Mapping[str, Any] | None) -> None:
        """Read the data, resolve the settings and set `epochs`. A new run has no manifest."""

    @abstractmethod
    def get_identity(self) -> dict[str, Any]:
        """Return the entries of `run.json` that a resumed run must match."""

    def get_details(self) -> dict[str, Any]:
        """Return the entries of `run.json` that may change when the run resumes."""
        return {}

    @abstractmethod
    def write_outputs(self, directory: Path) -> dict[str, Any]:
        """Score and save the trained models in `directory`, and return the results."""

    def write_derived_outputs(self, directory: Path) -> None:
        """Write the missing files that need a finished run in `directory`, such as a report."""

    def describe_outputs(self) -> list[str]:
        """Return the messages to show after the results are published."""
        return [f"Finished. The results are in {self.directory}."]

    def read_stored_manifest(self) -> dict[str, Any] | None:
        """Return `run.json` if a run has started in the directory. Another task's is an error."""
        if not has_started(self.manifest_path):
            return None
        validate_identity(self.manifest_path, MANIFEST_KIND, {"task": self.name})
        return read_document(self.manifest_path, MANIFEST_KIND)

    def resolve(self) -> None:
        validate_output_directory(self.manifest_path, MANIFEST_KIND)
        stored_manifest = self.read_stored_manifest()
        self.prepare(stored_manifest)
        self.progress(describe_devices())
        self._identity = {"task": self.name, **self.get_identity()}
        self._details = {
            "epochs": self.epochs,
            "first_release": get_first_release(stored_manifest),
            **describe_environment(),
            **self.get_details(),
        }

    def acquire(self) -> AbstractContextManager[None]:
        return acquire_directory(
            self.manifest_path,
            MANIFEST_KIND,
            self._identity,
            self._details,
            results_path=self.results_path,
        )

    def is_finished(self) -> bool:
        if not self.results_path.exists():
            return False
        finished_epochs = int(read_document(self.results_path, RESULTS_KIND)["epochs"])
        if self.epochs < finished_epochs:
            raise ValueError(
                f"The run in {self.directory} has finished {finished_epochs} epochs, more than "
                f"epochs={self.epochs}. Use {finished_epochs} or more, or another directory."
            )
        has_checkpoint = any(self.checkpoint_directory.rglob("ledger.json"))
        if self.epochs > finished_epochs and not has_checkpoint:
            raise FileNotFoundError(
                f"The run in {self.directory} cannot be extended, because its checkpoint was "
                "deleted. Choose another directory."
            )
        return self.epochs == finished_epochs

    def stage_outputs(self, staging_directory: Path) -> None:
        results = {"epochs": self.epochs, **self.write_outputs(staging_directory)}
        manifest = self._identity | self._details
        write_document(staging_directory / MANIFEST_NAME, MANIFEST_KIND, manifest)
        write_document(staging_directory / RESULTS_NAME, RESULTS_KIND, results)
        self.write_derived_outputs(staging_directory)

    def finalize(self, was_finished: bool) -> None:
        if was_finished:
            self.write_derived_outputs(self.directory)
            self.progress(f"The run in {self.directory} is finished; more epochs would extend it.")
        else:
            for message in self.describe_outputs():
                self.progress(message)

    def estimate(self, stored_manifest: Mapping[str, Any] | None) -> "Estimate":
        """Return the cost of the run, without writing to its directory."""
        raise self.make_unsupported_error("a dry run")

    @classmethod
    def load_model(cls, run: "Run", model_name: str | int) -> keras.Model:
        """Load one model of `run`. The default name of every command is `"smallest"`."""
        raise cls.make_unsupported_error("loading a model")

    @classmethod
    def evaluate(
        cls, run: "Run", source: Any, options: Mapping[str, Any], progress: ProgressCallback
    ) -> dict[str, Any]:
        """Score `run` on `source`, read with the user's `options`, or on its test data."""
        raise cls.make_unsupported_error("evaluate")

    @classmethod
    def predict(
        cls,
        run: "Run",
        model_name: str | int,
        paths: list[StrPath] | np.ndarray,
        options: Mapping[str, Any],
        progress: ProgressCallback,
    ) -> list[Any]:
        """Return a named tuple for each input under `paths`, given the user's `options`."""
        raise cls.make_unsupported_error("predict")

    @classmethod
    def write_report(
        cls, run: "Run", test_images: Images | None, progress: ProgressCallback | None
    ) -> Path:
        """Write the report of `run`, and return its path."""
        raise cls.make_unsupported_error("report")

    @classmethod
    def get_export_inputs(
        cls, run: "Run", model_name: str | int, int8: bool, image_count: int
    ) -> ExportInputs:
        """Return the model to export, with up to `image_count` images to verify the export on."""
        raise cls.make_unsupported_error("export")

    @classmethod
    def format_results(cls, results: Mapping[str, Any], detailed: bool = False) -> str:
        """Return `results` as text for a terminal. `rwnn evaluate` sets `detailed`."""
        return "\n".join(f"{name}: {value}" for name, value in results.items())

    @classmethod
    def make_unsupported_error(cls, operation: str) -> ValueError:
        """Return the error for an operation that this task does not implement."""
        return ValueError(f"A run with task={cls.name!r} does not support {operation}.")

    @classmethod
    def validate_options(cls, options: Mapping[str, Any], settings_class: type[Any]) -> None:
        """Raise unless every name in `options` is a field of the dataclass `settings_class`."""
        field_names = [field.name for field in fields(settings_class)]
        for name in options:
            if name not in field_names:
                raise ValueError(
                    f"task={cls.name!r} has no option {name}. Remove it, or set the task that it "
                    f"belongs to (--task). The options of this task are {', '.join(field_names)}."
                )


def get_task_class(name: str) -> type[Task]:
    """Return the task that is registered as `name`."""
    if name not in TASKS:
        raise ValueError(f"task must be {' or '.join(TASKS)}; received {name!r}.")
    task_class: type[Task] = pkgutil.resolve_name(TASKS[name])
    return task_class


def get_first_release(stored_manifest: Mapping[str, Any] | None) -> str | None:
    """Return the release that started a run: this one for a new run, and None up to 0.3.0."""
    if stored_manifest is None:
        return get_library_versions()["keras_rwnn"]
    return stored_manifest.get("first_release")


def is_from_another_release(stored_manifest: Mapping[str, Any] | None) -> bool:
    """Return whether a run was started by a release that may have split its data differently."""
    return get_first_release(stored_manifest) != get_first_release(None)


def describe_environment() -> dict[str, Any]:
    """Return the backend, devices, thread count and library versions, to store with results."""
    return {
        "backend": keras.backend.backend(),
        "devices": list_device_names(),
        "threads": get_thread_count(),
        "versions": get_library_versions(),
    }
