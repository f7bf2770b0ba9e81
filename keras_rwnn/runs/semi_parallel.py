"""What the tasks `segment` and `iris` share: training parents and their merge, and using them.

Each network takes pixels from 0 to 255, and returns probabilities for each pixel.
"""

import copy
import math
import time
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import keras
import numpy as np
from matplotlib.figure import Figure

from keras_rwnn.analysis.plots.graphs import plot_contraction
from keras_rwnn.analysis.segmentation_metrics import ConfusionCounts
from keras_rwnn.backend import describe_devices
from keras_rwnn.data.disk_array import iter_blocks, select_rows
from keras_rwnn.data.grouping import hash_images
from keras_rwnn.data.image_set import Images
from keras_rwnn.data.near_duplicates import compute_signatures, find_near_copies
from keras_rwnn.data.patches import hash_arrays
from keras_rwnn.data.pixel_conversion import PixelConversion
from keras_rwnn.data.splitting import Split
from keras_rwnn.data.tiled_prediction import SegmentationSpec, Segmenter
from keras_rwnn.formatting import escape_csv_cell
from keras_rwnn.models.cloning import clone_model
from keras_rwnn.models.cost import count_multiply_adds, count_step_activations
from keras_rwnn.models.merge.plan import MergePlan
from keras_rwnn.models.receptive_field import create_segmenter
from keras_rwnn.progress import ProgressCallback
from keras_rwnn.runs.estimate import Estimate
from keras_rwnn.runs.history import HISTORY_NAME
from keras_rwnn.runs.lifecycle import SPLIT_NAME, ExportInputs, Task
from keras_rwnn.runs.run import Run, generate_random_images, select_evenly_spaced
from keras_rwnn.runs.segmentation_data import (
    SPLIT_NAMES,
    LabeledImages,
    read_evaluation_data,
    report_left_out,
    select_test_rows,
)
from keras_rwnn.runs.segmentation_report import (
    MERGED_NAME,
    REPORT_NAME,
    SCORES_NAME,
    write_segmentation_report,
    write_table,
)
from keras_rwnn.runs.segmentation_scoring import (
    count_outcomes,
    format_segmentation_results,
    summarize_counts,
)
from keras_rwnn.runs.segmentation_settings import CommonSettings
from keras_rwnn.storage.atomic import atomic_write, hash_file
from keras_rwnn.storage.models import load_model, save_model
from keras_rwnn.storage.snapshots import read_snapshot, write_snapshot
from keras_rwnn.training.chain import Chain
from keras_rwnn.validation import StrPath

_SUMMARY_NAME = "merge.txt"
_MAX_SUMMARY_LINES = 30
_MAX_EXPORT_IMAGES = 100
_MAX_EXPORT_PIXELS = 2**21
_EXPORT_CROP_SIDE = 256
_TIMED_STEPS = 8
_FORWARD_PASS_FRACTION = 1 / 3  # Of the time of a training step.
_RUNTIME_BYTES = 900_000_000


class SemiParallelTask(Task):
    """Trains parents and their merged network, and scores them on held-out images.

    A subclass supplies the data, the networks and the recipe. Its `prepare` sets the attributes.

    Attributes:
        settings: The user's settings.
        data: The images and masks.
        split: The rows of each split of `data`.
        plan: The merge of the parents.
        models: The networks to train, by name.
        class_names: The name of each class, the background included.
        spec_fields: How images are read and masks are written; see `SegmentationSpec`.
    """

    settings: CommonSettings
    data: LabeledImages
    split: Split
    plan: MergePlan
    models: dict[str, keras.Model]
    class_names: list[str]
    spec_fields: dict[str, Any]

    @abstractmethod
    def compile_chain(self, chain: Chain) -> None:
        """Compile `chain` with the recipe's optimizer, loss and metrics."""

    @abstractmethod
    def create_fit_arguments(self) -> dict[str, Any]:
        """Return the data as `Source`s, method, callbacks and augmentation for `Chain.fit`."""

    @abstractmethod
    def get_resolved_settings(self) -> Any:
        """Return the settings for an `Estimate`."""

    @abstractmethod
    def count_working_pixels(self, rows: np.ndarray) -> float:
        """Return the pixel count of the images at `rows`, at the working resolution."""

    @abstractmethod
    def apply_validation(self, model: keras.Model, history: Mapping[str, Any]) -> dict[str, Any]:
        """Adjust a trained copy on the validation data, in place, and return its scores there."""

    @classmethod
    @abstractmethod
    def get_spec_fields(cls, manifest: Mapping[str, Any], model: keras.Model) -> dict[str, Any]:
        """Return the `spec_fields` of a finished run."""

    @classmethod
    def get_scored_shape(cls, spec: SegmentationSpec) -> tuple[int, int, int] | None:
        """Return the shape that masks are scored at, or None for their own size."""
        return None

    def set_models(self, parents: Sequence[keras.Model], merged: keras.Model) -> None:
        """Set `models` to the parents to train, then the merged network."""
        self.models = {f"parent{number}": model for number, model in enumerate(parents, 1)}
        self.models[MERGED_NAME] = merged

    def hash_parent_files(self) -> list[str]:
        """Return the hash of each of the user's parents."""
        return [hash_file(Path(path)) for path in self.settings.parents]

    def describe_data(self) -> dict[str, Any]:
        """Return the count and hashes that identify the data."""
        pairs = self.data.pairs
        held_out_rows = repr([self.split.validation.tolist(), self.split.test.tolist()])
        return {
            "count": len(pairs),
            "images": hash_arrays(iter_blocks(pairs.images)),
            "masks": hash_arrays(map(self.data.read_mask, range(len(pairs)))),
            "split": hash_arrays([np.frombuffer(held_out_rows.encode(), np.uint8)]),
        }

    def get_details(self) -> dict[str, Any]:
        pairs, root = self.data.pairs, self.data.root
        file_names = {
            name: [pairs.names[row] for row in getattr(self.split, name)] for name in SPLIT_NAMES
        }
        return {
            "source": root and str(root),
            "class_names": self.class_names,
            "read_options": self.settings.serialize_read_options(root),
            "pixel_conversion": asdict(pairs.pixel_conversion),
            "mask_conversion": pairs.mask_conversion and pairs.mask_conversion.to_dict(),
            "parent_files": [str(path) for path in self.settings.parents],
            "notes": pairs.notes,
            "left_out": pairs.left_out,
            "split": {"description": self.split.description, **file_names},
        }

    def train(self) -> None:
        summary = self.plan.summary()
        if summary.count("\n") > _MAX_SUMMARY_LINES:
            summary = f"{summary.splitlines()[-1]} {_SUMMARY_NAME} will list the merged layers."
        for message in (self.split.description, summary, self._format_member_names()):
            self.progress(message)
        histories = self._fit_chain(
            **self.create_fit_arguments(),
            epochs=self.epochs,
            checkpoint_dir=self.checkpoint_directory,
            progress=self.progress,
        )
        self.histories = {
            name: history.history for name, history in zip(self.models, histories, strict=True)
        }

    def _fit_chain(self, **arguments: Any) -> list[keras.callbacks.History]:
        chain = Chain(self.models.values(), self.settings.seed)
        self.compile_chain(chain)
        return chain.fit(**arguments)

    def finalize_network(self, name: str) -> tuple[keras.Model, dict[str, Any]]:
        """Return a finished copy of a trained network, and its entry under `training`."""
        clone = clone_model(self.models[name])  # It has no optimizer, and is on one device.
        model = keras.Model(clone.input, clone.output, name=name)
        summary = self.apply_validation(model, self.histories[name])
        return model, {"parameters": model.count_params(), **summary}

    def write_outputs(self, directory: Path) -> dict[str, Any]:
        self.segmenters: dict[str, Segmenter] = {}
        training = {}
        for name in self.models:
            model, training[name] = self.finalize_network(name)
            save_model(model, directory / f"{name}.keras")
            self.segmenters[name] = create_segmenter(model, **self.spec_fields)
        pairs, split = self.data.pairs, self.split
        counts = count_outcomes(self.segmenters, self.data, split.test, self.progress)

        for name, figure in self.plot_figures(counts):
            with atomic_write(directory / "figures" / f"{name}.png") as path:
                figure.savefig(path, dpi=120)
        with atomic_write(directory / _SUMMARY_NAME) as path:
            path.write_text(self.plan.summary() + "\n", encoding="utf-8")
        image_names = [escape_csv_cell(pairs.names[row]) for row in split.test]
        scores = {name: model_counts.score_images() for name, model_counts in counts.items()}
        write_table(directory / SCORES_NAME, "image", image_names, scores)
        write_table(directory / HISTORY_NAME, "epoch", range(1, self.epochs + 1), self.histories)
        digests = hash_images(pairs.images)
        write_snapshot(
            directory / SPLIT_NAME, {name: digests[getattr(split, name)] for name in SPLIT_NAMES}
        )

        scored_shape = self.get_scored_shape(self.segmenters[MERGED_NAME].spec)
        results = summarize_counts(counts)
        self.warnings: list[str] = results["warnings"]
        return {
            "data": describe_source(self.data),
            "synthetic": self.data.root is None,
            "measured_on": "test",
            "split": split.description,
            "size": scored_shape and list(scored_shape[:2]),
            "seed": self.settings.seed,
            "class_names": self.class_names,
            "training": training,
            **results,
        }

    def plot_figures(self, counts: Mapping[str, ConfusionCounts]) -> Iterator[tuple[str, Figure]]:
        """Yield each figure of the run with its file stem."""
        yield "graph", plot_contraction(self.plan.parallel, self.plan.contracted)

    def write_derived_outputs(self, directory: Path) -> None:
        if not (directory / REPORT_NAME).exists():
            run = Run(directory)
            segmenter = self.load_segmenter(run, MERGED_NAME)
            write_segmentation_report(run, segmenter, self.data)

    def describe_outputs(self) -> list[str]:
        return [*self.warnings, f"Finished. The report is {self.directory / REPORT_NAME}."]

    def _format_member_names(self) -> str:
        names = list(self.models)
        for index, path in zip(range(len(names) - 1), self.settings.parents, strict=False):
            names[index] += f" ({path})"
        return "; ".join(f"member {number} is {name}" for number, name in enumerate(names, 1)) + "."

    def estimate(self, stored_manifest: Mapping[str, Any] | None) -> Estimate:
        start_time = time.perf_counter()
        self.prepare(stored_manifest)
        for message in (self.split.description, describe_devices(), "Timing a few steps."):
            self.progress(message)
        arguments = self.create_fit_arguments()
        source, validation = arguments["x"], arguments["validation_data"]
        step_seconds = self.time_steps(arguments)

        images = next(source.iter_epoch(None))[0]
        test_steps = self.count_working_pixels(self.split.test) / math.prod(images.shape[:3])
        forward_steps = (self.epochs + 1) * len(validation) + test_steps
        step_count = self.epochs * len(source) + _FORWARD_PASS_FRACTION * forward_steps
        models = [clone_model(m, keras.Input(images.shape[1:])) for m in self.models.values()]
        step_values = max(count_step_activations(model, len(images)) for model in models)
        return Estimate(
            settings=self.get_resolved_settings(),
            parameters=[model.count_params() for model in models],
            multiply_adds=list(map(count_multiply_adds, models)),
            memory=_RUNTIME_BYTES + np.dtype("float32").itemsize * step_values,
            seconds=time.perf_counter() - start_time + step_count * sum(step_seconds.values()),
            names=list(self.models),
        )

    def time_steps(
        self, fit_arguments: Mapping[str, Any], step_count: int = _TIMED_STEPS
    ) -> dict[str, float]:
        """Train each network for a few steps, and return the median seconds of a step."""
        source = copy.copy(fit_arguments["x"])
        source.steps = min(source.steps, step_count)
        end_times: dict[int, list[float]] = defaultdict(list)

        def create_timer(index: int) -> list[keras.callbacks.Callback]:
            def record_time(batch: int, logs: Mapping[str, Any]) -> None:
                float(logs["loss"])  # Waits for the device.
                end_times[index].append(time.perf_counter())

            return [keras.callbacks.LambdaCallback(on_train_batch_end=record_time)]

        self._fit_chain(
            x=source,
            method=fit_arguments["method"],
            augment=fit_arguments["augment"],
            epochs=math.ceil(step_count / source.steps),
            callbacks=create_timer,
            verbose=0,
        )
        durations = (float(np.median(np.diff(end_times[i]))) for i in range(len(self.models)))
        return dict(zip(self.models, durations, strict=True))

    @classmethod
    def load_model(cls, run: Run, model_name: str | int) -> keras.Model:
        name = MERGED_NAME if model_name == "smallest" else str(model_name)
        if name not in (names := run.results["models"]):
            raise ValueError(f"model must be one of {', '.join(names)}; received {name!r}.")
        return load_model(run.folder / f"{name}.keras")

    @classmethod
    def load_segmenter(cls, run: Run, model_name: str | int) -> Segmenter:
        """Return one network of `run`, with the run's working resolution and mask values."""
        return cls._create_segmenter(run, run.model(model_name))

    @classmethod
    def _create_segmenter(cls, run: Run, model: keras.Model) -> Segmenter:
        conversion = PixelConversion.from_dict(run.manifest.get("pixel_conversion"))
        spec_fields = cls.get_spec_fields(run.manifest, model)
        return create_segmenter(model, conversion=conversion, **spec_fields)

    @classmethod
    def read_own_data(
        cls, run: Run, spec: SegmentationSpec, names: Container[str]
    ) -> LabeledImages:
        """Return at least the run's images of `names`, with the masks that they have now."""
        shape = cls.get_scored_shape(spec)
        return read_evaluation_data(
            _get_source(run), run.manifest, {}, spec.conversion, shape, names
        )

    @classmethod
    def read_own_images(
        cls, run: Run, spec: SegmentationSpec, names: Sequence[str]
    ) -> Iterator[np.ndarray]:
        """Return the run's images of `names` at the working resolution, without their masks."""
        root = _get_source(run)
        return (spec.read_image(root / name)[0] for name in names)

    @classmethod
    def evaluate(
        cls, run: Run, source: Any, options: Mapping[str, Any], progress: ProgressCallback
    ) -> dict[str, Any]:
        segmenters = {name: cls.load_segmenter(run, name) for name in run.results["models"]}
        spec, seen_count = segmenters[MERGED_NAME].spec, 0
        if source is None:
            if names := sorted(options.keys() - {"skip_unreadable", "source_splits"}):
                raise ValueError(f"{names[0]} describes new data, but none was given. Pass data.")
            test_names = run.manifest["split"]["test"]
            data = cls.read_own_data(run, spec, set(test_names))
            rows = data.find_rows(test_names)
        else:
            shape = cls.get_scored_shape(spec)
            data = read_evaluation_data(source, run.manifest, options, spec.conversion, shape)
            report_left_out(data.pairs, progress)
            rows = select_test_rows(data.pairs.names, options)
            is_seen = cls._find_seen_images(run, spec, data, rows, progress)
            rows, seen_count = rows[~is_seen], int(is_seen.sum())
            if not len(rows):
                raise ValueError(
                    f"{source} leaves nothing to evaluate: the run trained or validated on all "
                    f"{seen_count:,} of its images. Pass new images."
                )
            if seen_count:
                progress(f"Left out {seen_count:,} images that the run trained or validated on.")
        return {
            "data": describe_source(data),
            "split": run.results["split"] if source is None else None,
            "size": run.results["size"],
            "left_out": {"trained_on": seen_count},
            "class_names": run.class_names,
            "training": run.results["training"],
            **summarize_counts(count_outcomes(segmenters, data, rows, progress)),
        }

    @classmethod
    def _find_seen_images(
        cls,
        run: Run,
        spec: SegmentationSpec,
        data: LabeledImages,
        rows: np.ndarray,
        progress: ProgressCallback,
    ) -> np.ndarray:
        """Return whether each row is a training or validation image, or a near-duplicate of one."""
        split = run.manifest["split"]
        seen_names = [*split["train"], *split["validation"]]
        images = select_rows(data.pairs.images, rows)
        digests = hash_images(images)
        if (run.folder / SPLIT_NAME).exists():
            stored = read_snapshot(run.folder / SPLIT_NAME)
            is_seen = np.isin(digests, np.concatenate([stored["train"], stored["validation"]]))
            is_new = ~is_seen & ~np.isin(digests, stored["test"])
        elif set(seen_names) <= set(data.pairs.names):  # Up to 0.4.0, only names are stored.
            return np.isin([data.pairs.names[row] for row in rows], seen_names)
        else:
            progress("This run does not record its training images, so copies are not recognized.")
            return np.zeros(len(rows), bool)
        if (
            is_new.any()
            and run.manifest["read_options"]["near_duplicates"]
            and run.manifest["source"]
        ):
            try:
                seen_images = cls.read_own_data(run, spec, set(seen_names)).pairs.images
            except (OSError, ValueError):
                progress("The training data is unavailable, so only exact copies are recognized.")
            else:
                signatures = compute_signatures(select_rows(images, is_new))
                is_seen[is_new] = find_near_copies(signatures, compute_signatures(seen_images))
        return np.asarray(is_seen)

    @classmethod
    def write_report(
        cls, run: Run, test_images: Images | None, progress: ProgressCallback | None
    ) -> Path:
        if test_images is not None:
            raise cls.make_unsupported_error("test_images")
        segmenter, test_names = cls.load_segmenter(run, MERGED_NAME), run.manifest["split"]["test"]
        data: LabeledImages | None
        try:
            data = cls.read_own_data(run, segmenter.spec, set(test_names))
            data.find_rows(test_names)
        except (OSError, ValueError) as error:
            data = None
            if progress:
                progress(f"The report omits the test images. {error}")
        return write_segmentation_report(run, segmenter, data)

    @classmethod
    def get_export_inputs(
        cls, run: Run, model_name: str | int, int8: bool, image_count: int
    ) -> ExportInputs:
        model = run.model(model_name)
        spec = cls._create_segmenter(run, model).spec
        shape = (*_select_export_size(spec), spec.channels)
        max_count = min(_MAX_EXPORT_IMAGES, math.ceil(_MAX_EXPORT_PIXELS / math.prod(shape[:2])))

        def read_sample(split_name: str, count: int) -> np.ndarray:
            names = run.manifest["split"][split_name]
            names = [names[row] for row in select_evenly_spaced(len(names), count)]
            images = cls.read_own_images(run, spec, names)
            return np.stack([_crop_center(image, shape) for image in images])

        mask_class = run.manifest.get("read_options", {}).get("mask_class")
        metadata = {
            "segmentation": spec.to_dict(),
            "mask_conversion": run.manifest.get("mask_conversion"),
            "read_options": {"mask_class": mask_class},
        }
        options: dict[str, Any] = {"resize_rule": spec.resize_rule, "metadata": metadata}
        if int8:
            try:
                options["calibration"] = read_sample("train", max_count)
            except (OSError, ValueError) as error:
                raise ValueError(
                    f"int8 is calibrated on training images. {error} Pass the training directory "
                    "as data."
                ) from None
        try:
            options["images"] = read_sample("test", min(image_count, max_count))
        except (OSError, ValueError):
            options["images"] = generate_random_images(shape)
            return ExportInputs(model, options, "Compared on random images.")
        return ExportInputs(model, options, "Compared pixel by pixel on test images.")

    @classmethod
    def format_results(cls, results: Mapping[str, Any], detailed: bool = False) -> str:
        return format_segmentation_results(results, detailed)


def describe_source(data: LabeledImages) -> str:
    """Return the name of the directory of `data`, without the user's other directories."""
    return "synthetic eyes" if data.root is None else data.root.name


def _get_source(run: Run) -> Path:
    source: StrPath | None = run.manifest.get("source")
    if source is None:
        raise FileNotFoundError("The run does not record the path of its data.")
    if not Path(source).is_dir():
        raise FileNotFoundError(f"The run's data is no longer at {source}.")
    return Path(source)


def _select_export_size(spec: SegmentationSpec) -> tuple[int, int]:
    if spec.tiling.is_fixed:
        return spec.tiling.tile_size
    stride = spec.tiling.stride
    sides = spec.size or (_EXPORT_CROP_SIDE, _EXPORT_CROP_SIDE)
    height, width = (stride * math.ceil(side / stride) for side in sides)
    return height, width


def _crop_center(image: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Return the center of `image` at `shape`, mirrored where the image is smaller."""
    top, left, _ = np.maximum(np.subtract(image.shape, shape), 0) // 2
    crop = image[top : top + shape[0], left : left + shape[1]]
    return np.pad(crop, [(0, excess) for excess in np.subtract(shape, crop.shape)], "symmetric")
