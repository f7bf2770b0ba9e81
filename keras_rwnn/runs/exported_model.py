"""An exported file as the subject of `predict` and `evaluate`. This module imports no Keras."""

from collections.abc import Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from keras_rwnn.data.disk_array import iter_blocks
from keras_rwnn.data.image_set import Images, ImageSpec
from keras_rwnn.data.pixel_conversion import PER_SOURCE
from keras_rwnn.export.metadata import find_seen_images, read_metadata
from keras_rwnn.export.runtimes import load_export
from keras_rwnn.progress import ProgressCallback
from keras_rwnn.runs.evaluation import (
    describe_source,
    find_majority_label,
    read_labeled_images,
    score_outputs,
    select_scorable_images,
)
from keras_rwnn.runs.predictions import ClassifierSpec, classify_images
from keras_rwnn.runs.score_tables import format_class_scores, format_model_scores
from keras_rwnn.validation import StrPath

if TYPE_CHECKING:
    from keras_rwnn.runs.datasets import DataSource

_PROBE_SIDE = 64  # Substituted for a dynamic height or width.
_BLOCK_ROWS = 256
_RESIZE_RULE_UP_TO_0_3 = "Turn the image upright by its EXIF tag, lay it on white"


def is_export_path(path: Path) -> bool:
    """Return whether `path` is a file or a SavedModel, and therefore not a run."""
    return path.is_file() or (path / "saved_model.pb").is_file()


class ExportedModel:
    """The export at `path`, run by the runtime of its format."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.metadata = read_metadata(path)

    @cached_property
    def is_segmentation(self) -> bool:
        """Whether the model has an output for each pixel."""
        if "form" in self.metadata or "segmentation" in self.metadata:
            return "segmentation" in self.metadata
        return len(self._output_shape) == 3

    def classify(
        self,
        inputs: list[StrPath] | np.ndarray,
        options: Mapping[str, Any],
        progress: ProgressCallback,
    ) -> list[Any]:
        """Return a prediction for each image; see `classify_images`."""
        spec = self._read_classifier_spec()
        return classify_images(self._iter_probabilities, spec, inputs, options, progress)

    def evaluate(
        self, source: "DataSource | None", options: Mapping[str, Any], progress: ProgressCallback
    ) -> dict[str, Any]:
        """Return the scores on `source`; see `evaluate_run`."""
        if source is None:
            raise ValueError(f"{self.path} is an export, which has no test images. Pass data.")
        if self.is_segmentation:
            # These import SciPy, which classification does not need.
            from keras_rwnn.runs.mask_files import load_export_segmenter
            from keras_rwnn.runs.segmentation_scoring import evaluate_export

            progress("An export does not record its training images, so none are left out.")
            segmenter = load_export_segmenter(self.path)
            return evaluate_export(segmenter, self.metadata, source, options, progress)
        spec, source_name = self._read_classifier_spec(), describe_source(source)
        images, unknown_names = read_labeled_images(source, spec, options, progress)
        is_seen = find_seen_images(self.metadata, images.digests)
        if is_seen is None:
            is_seen = np.zeros(len(images), bool)
            progress(
                "An export recognizes its training images only in the run's unchanged data set, "
                "so none are left out."
            )
        images, excluded_counts = select_scorable_images(
            images, is_seen, unknown_names, source_name, spec, progress
        )
        scores, _, entries = score_outputs(
            self._iter_probabilities(images),
            (len(images), 1, len(spec.class_names)),
            images.y,
            find_majority_label(images.y),
        )
        return {
            "export": self.path.name,
            "split": source_name,
            "left_out": excluded_counts,
            "class_names": spec.class_names,
            **entries,
            "members": scores,
        }

    def format_results(self, results: Mapping[str, Any]) -> str:
        """Return the `results` of `evaluate` as text for a terminal."""
        if self.is_segmentation:
            from keras_rwnn.runs.segmentation_scoring import format_segmentation_results

            return format_segmentation_results(results, detailed=True)
        return f"{format_model_scores(results)}\n{format_class_scores(results)}"

    @cached_property
    def _predict(self) -> Any:
        return load_export(self.path)

    @cached_property
    def _output_shape(self) -> tuple[int, ...]:
        input_shape = [side or _PROBE_SIDE for side in self.metadata["input_shape"]]
        return tuple(self._predict(np.zeros((1, *input_shape), np.float32)).shape[1:])

    def _iter_probabilities(self, images: Images) -> Iterator[np.ndarray]:
        has_two_names = len(self.metadata["class_names"] or ()) == 2
        for pixels in iter_blocks(images.x):
            for start in range(0, len(pixels), _BLOCK_ROWS):
                outputs = self._predict(pixels[start : start + _BLOCK_ROWS])
                if has_two_names and outputs.shape[1] == 1:  # The probability of the second class.
                    outputs = np.hstack([1 - outputs, outputs])
                yield outputs[:, None]

    def _read_classifier_spec(self) -> ClassifierSpec:
        activation = self.metadata.get("classifier_activation", "softmax")  # Absent up to 0.3.0.
        if activation is None or len(self._output_shape) != 1:
            raise ValueError(
                f"{self.path} does not return a probability for each class. Run it with "
                "load_export instead."
            )
        (output_count,) = self._output_shape
        class_names = self.metadata["class_names"] or list(map(str, range(output_count)))
        is_multi_label = activation == "sigmoid" and len(class_names) == output_count
        return ClassifierSpec(self._read_image_spec(), class_names, is_multi_label)

    def _read_image_spec(self) -> ImageSpec:
        """Return the stored spec, or else the plain one if the model is known to take it."""
        if "form" in self.metadata:
            return ImageSpec.from_dict(self.metadata["form"])
        shape, rule = self.metadata["input_shape"], self.metadata["resize_rule"]
        if len(shape) == 3 and None not in shape:
            height, width, channels = shape
            spec = ImageSpec(height, width, channels)
            if rule == spec.resize_rule or (rule is None and self._has_8_bit_inputs()):
                return spec
            if (rule or "").startswith(_RESIZE_RULE_UP_TO_0_3):
                return ImageSpec(height, width, channels, PER_SOURCE)
        raise ValueError(
            f"{self.path} does not record how to decode an image for it (input_shape={shape}, "
            f"resize_rule={rule!r}). Export it again with export_run, or with export_model and "
            "resize_rule=data.form.resize_rule; or run it on arrays with load_export."
        )

    def _has_8_bit_inputs(self) -> bool:
        """Return whether the images that verified the export were neither scaled nor centered."""
        minimum, maximum = self.metadata.get("input_range", (0, 0))
        return bool(minimum >= 0 and 127 < maximum <= 255)
