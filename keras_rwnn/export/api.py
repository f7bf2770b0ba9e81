"""Export of a frozen model to another runtime, verified by running the written file."""

import json
import os
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import median
from textwrap import shorten
from typing import Any

import keras
import numpy as np
from numpy.typing import ArrayLike

from keras_rwnn.export.formats import FORMATS, ExportFormat
from keras_rwnn.export.freezing import freeze
from keras_rwnn.export.metadata import attach_metadata, validate_replaceable
from keras_rwnn.export.quantization import write_int8_litert
from keras_rwnn.export.runtimes import LOADERS, PredictFunction, predict_in_batches, suppress_output
from keras_rwnn.export.scoring import VALUE_TOLERANCE, select_scorer
from keras_rwnn.layers.ensemble import validate_classifier_activation
from keras_rwnn.models.heads import infer_classifier_activation
from keras_rwnn.models.receptive_field import measure_tiling
from keras_rwnn.storage.atomic import atomic_write, remove_temporary_files
from keras_rwnn.validation import StrPath

TOLERANCE = 1e-4

_MIN_INT8_AGREEMENT = 0.95
_MAX_EAGER_VALUES = 1_000_000  # Above this input size, tracing the model saves time.
_PROBE_CHUNK_BYTES, _GRAPH_BYTES = 2**20, 2**24
_MAX_TIMED_CALLS, _MAX_TIMED_SECONDS = 50, 0.5
_AGREEMENT_DESCRIPTIONS = {
    "class": "the same class as the source",
    "label": "the same labels as the source",
    "value": f"of values within {VALUE_TOLERANCE:.0%} of the source's range",
}


@dataclass(frozen=True)
class ExportResult:
    """The description and verification results of an export.

    Attributes:
        path: The exported file or directory.
        format: The format name.
        int8: Whether the export is quantized.
        size: The size on disk in bytes.
        latency: The median inference time for one image in seconds, in the format's runtime.
        images: The number of images on which the export and the source model were compared.
        difference: The maximum absolute difference between their outputs.
        agreement: The fraction of their predictions that are the same. Values count as the same
            within 5% of the range of the source's outputs.
        accuracy: The fraction of correct classes or labels; None without labels, or for values.
        source_accuracy: The same for the source model.
        notes: Remarks on the comparison, and warnings.
        prediction: What was compared: the `"class"` of each image or pixel, each `"label"` of a
            binary or multi-label model, or each `"value"`.
        mean_absolute_error: The error of the export's values; None without labels.
        source_mean_absolute_error: The same for the source model.
        quantization: What is int8, and the error that decided it; None for a float export.
        is_per_pixel: Whether the model has outputs for each pixel, which `agreement` then counts.
    """

    path: Path
    format: str
    int8: bool
    size: int
    latency: float
    images: int
    difference: float
    agreement: float
    accuracy: float | None = None
    source_accuracy: float | None = None
    notes: tuple[str, ...] = ()
    prediction: str = "class"
    mean_absolute_error: float | None = None
    source_mean_absolute_error: float | None = None
    quantization: str | None = None
    is_per_pixel: bool = False

    def __str__(self) -> str:
        size = f"{self.size / 1e6:,.2f} MB" if self.size >= 1e6 else f"{self.size / 1e3:.0f} kB"
        decimals = 3 if self.latency < 1e-3 else 1
        unit = "each pixel of " if self.is_per_pixel else ""
        rows = {
            "size": size,
            "latency": f"{self.latency * 1e3:,.{decimals}f} ms for one image on this machine",
            "agreement": f"{self.agreement:.2%} {_AGREEMENT_DESCRIPTIONS[self.prediction]}, on "
            f"{unit}{self.images:,} image{'s' * (self.images != 1)}; outputs differ by at most "
            f"{self.difference:.2g}",
        }
        if self.accuracy is not None:
            rows["accuracy"] = (
                f"{self.accuracy:.2%}, where the source has {self.source_accuracy:.2%}"
            )
        if self.mean_absolute_error is not None:
            rows["error"] = (
                f"{self.mean_absolute_error:.4g} mean absolute, where the source has "
                f"{self.source_mean_absolute_error:.4g}"
            )
        if self.quantization is not None:
            rows["int8"] = self.quantization
        heading = f"Wrote {self.path} ({self.format}, {'int8' if self.int8 else 'float32'})"
        lines = (f"  {name:<10} {text}" for name, text in rows.items())
        return "\n".join([heading, *lines, *self.notes])


def _predict_with_keras(model: keras.Model, images: np.ndarray) -> np.ndarray:
    """Return the outputs of `model` without caching a compiled function on it."""
    wrapper = keras.Model(model.inputs[0], keras.ops.cast(model.outputs[0], "float32"))
    wrapper.compile(None, run_eagerly=images.size <= _MAX_EAGER_VALUES, jit_compile=False)
    return predict_in_batches(wrapper.predict_on_batch, images)


def _validate_agreement(actual: np.ndarray, expected: np.ndarray, format: str) -> None:
    """Raise ValueError if `actual` and `expected` differ by more than rounding error."""
    difference = np.abs(actual - expected).max()
    # The tolerance is relative for logits, whose rounding errors grow with their magnitude.
    if not difference <= TOLERANCE * max(1, np.abs(expected).max()):
        raise ValueError(
            f"The {format} export differs from its source by {difference:.2g}, where {TOLERANCE:g} "
            "is allowed, so it was discarded. Try another format, and check that no layer is "
            "called with training=True."
        )


def _measure_latency(predict: PredictFunction, images: np.ndarray) -> float:
    image = np.asarray(images[:1], "float32")
    predict(image)  # The first call compiles and allocates.
    durations: list[float] = []
    while len(durations) < 3 or (
        len(durations) < _MAX_TIMED_CALLS and sum(durations) < _MAX_TIMED_SECONDS
    ):
        start = time.perf_counter()
        predict(image)
        durations.append(time.perf_counter() - start)
    return median(durations)


def _uses_half_precision(layer: keras.Layer) -> bool:
    sublayers = [*getattr(layer, "layers", []), *filter(None, [getattr(layer, "model", None)])]
    return "16" in layer.compute_dtype or any(map(_uses_half_precision, sublayers))


@contextmanager
def _use_full_precision() -> Iterator[None]:
    """Disable TensorFloat-32, whose 10-bit mantissa would exceed `TOLERANCE` on a GPU."""
    if keras.backend.backend() == "jax":
        import jax

        with jax.default_matmul_precision("highest"):
            yield
    else:
        import tensorflow as tf

        was_enabled = tf.config.experimental.tensor_float_32_execution_enabled()
        tf.config.experimental.enable_tensor_float_32_execution(False)
        try:
            yield
        finally:
            tf.config.experimental.enable_tensor_float_32_execution(was_enabled)


def export_model(
    model: keras.Model,
    path: StrPath,
    format: str,
    *,
    images: ArrayLike,
    class_names: Sequence[str] | None = None,
    resize_rule: str | None = None,
    int8: bool = False,
    calibration: ArrayLike | None = None,
    labels: ArrayLike | None = None,
    classifier_activation: str | None = "auto",
    metadata: Mapping[str, Any] | None = None,
) -> ExportResult:
    """Write `freeze(model)` to `path`, run the file on `images`, and compare it with `model`.

    A float export that differs by more than 1e-4 is an error. After any error, `path` is
    unchanged. An existing `path` is replaced only if it is an earlier export.

    Args:
        model: A model that `freeze` accepts, with one input and one output.
        path: A `.keras`, `.tflite` or `.onnx` file, or a directory for a SavedModel.
        format: `"keras"`, `"savedmodel"`, `"litert"` or `"onnx"`.
        images: A batch of inputs, scaled as `model` expects them.
        class_names: Stored in the export, in the order of the outputs.
        resize_rule: Stored in the export: a sentence on how to prepare an image.
        int8: Quantize the weights, and the activations too if that preserves the outputs on
            `calibration`; LiteRT only. Input and output stay float32.
        calibration: A few hundred training images that set the int8 ranges and decide what is
            quantized; by default `images`.
        labels: The class of each of `images`, its mask or its multi-hot labels, to measure accuracy
            as well; or its regression targets, to measure the mean absolute error.
        classifier_activation: Stored in the export, and decides how outputs are compared:
            `"softmax"`, `"sigmoid"` or `None`. `"auto"` infers it as `build_ensemble` does.
        metadata: Further JSON-serializable entries to store, which `read_metadata` returns.

    Returns:
        The file's size and latency, and its agreement with `model`. It prints as a summary.
    """
    path = Path(path)
    export_format = validate_format(format, path, int8)
    frozen = _freeze_for_export(export_format, model)
    images = _validate_images("images", images, frozen)
    calibration = _validate_images(
        "calibration", images if calibration is None else calibration, frozen
    )
    entries: dict[str, Any] = {
        "export_format": format,
        "int8": bool(int8),
        "input_shape": frozen.input_shape[1:],
        "class_names": _validate_class_names(class_names, frozen),
        "resize_rule": resize_rule,
        "input_range": [float(images.min()), float(images.max())],
    }
    metadata = _validate_metadata(
        metadata or {}, [*entries, "classifier_activation", "int8_activations"]
    )
    if len(frozen.output_shape) > 2 and "segmentation" not in metadata:
        with suppress(ValueError):  # The input is not an image.
            entries["tiling"] = asdict(measure_tiling(model))
    notes, quantization = [], None
    with _use_full_precision():
        float32_expected = expected = _predict_with_keras(model, images)
        if not np.isfinite(expected).all():
            raise ValueError(
                f"{model.name} outputs NaN or infinity. Train it at a lower learning rate."
            )
        if classifier_activation == "auto":
            classifier_activation = infer_classifier_activation(model, expected)
        entries["classifier_activation"] = validate_classifier_activation(classifier_activation)
        scorer = select_scorer(classifier_activation, expected.shape, labels, class_names)
        labels = scorer.validate_labels(labels, expected)
        if _uses_half_precision(model):
            float32_expected = _predict_with_keras(frozen, images)
            notes.append("The source rounds to half precision, and the export does not.")

        remove_temporary_files(path.resolve().parent)
        with atomic_write(path, replace_directory=True) as temporary_path, suppress_output():
            try:
                if int8:
                    entries["int8_activations"], quantization = write_int8_litert(
                        frozen, temporary_path, calibration, scorer
                    )
                else:
                    export_format.write(frozen, temporary_path)
                attach_metadata(temporary_path, entries | metadata)
                predict = LOADERS[format](temporary_path)
                actual = predict_in_batches(predict, images)
                latency = _measure_latency(predict, images)
            except OSError:
                raise
            except Exception as error:  # Each converter and runtime has its own exception types.
                _validate_writable(temporary_path.parent, frozen, path)
                cause = shorten(str(error), 400)
                raise ValueError(
                    f"{model.name} could not be exported to {format} ({cause}). Try another format."
                ) from error
            if not int8:
                _validate_agreement(actual, float32_expected, format)
            validate_replaceable(
                path, not export_format.suffix
            )  # `path` may have changed meanwhile.

    agreement = scorer.compute_agreement(actual, expected)
    if int8 and agreement < _MIN_INT8_AGREEMENT:
        notes.append("int8 changes many predictions. Check the accuracy, or export in float32.")
    return ExportResult(
        path=path,
        format=format,
        int8=bool(int8),
        size=_get_size_on_disk(path),
        latency=latency,
        images=len(images),
        difference=float(np.abs(actual - expected).max()),
        agreement=agreement,
        accuracy=scorer.compute_accuracy(actual, labels),
        source_accuracy=scorer.compute_accuracy(expected, labels),
        notes=tuple(notes),
        prediction=scorer.prediction,
        mean_absolute_error=scorer.compute_error(actual, labels),
        source_mean_absolute_error=scorer.compute_error(expected, labels),
        quantization=quantization,
        is_per_pixel=expected.ndim == 4,
    )


def validate_format(name: str, path: Path, int8: bool) -> ExportFormat:
    """Return the format called `name`, after checking that it can be written to `path`."""
    if name not in FORMATS:
        raise ValueError(f"format must be one of {', '.join(FORMATS)}; received format={name!r}.")
    export_format = FORMATS[name]
    if int8 and name != "litert":
        raise ValueError(f"int8 is for the litert format only; received format={name!r}.")
    if path.suffix != export_format.suffix:
        if export_format.suffix:
            example = Path(path.parent, (path.stem or "model") + export_format.suffix)
            raise ValueError(f"The {name} format needs a path like {example}; received {path}.")
        if any(path.suffix == other_format.suffix for other_format in FORMATS.values()):
            raise ValueError(f"A SavedModel is a directory. Remove {path.suffix} from {path}.")
    export_format.validate_environment()
    validate_replaceable(path, not export_format.suffix)
    return export_format


def _freeze_for_export(export_format: ExportFormat, model: keras.Model) -> keras.Model:
    frozen = freeze(model)
    if len(frozen.inputs) != 1 or len(frozen.outputs) != 1:
        raise ValueError(
            f"{model.name} has {len(frozen.inputs)} inputs and {len(frozen.outputs)} outputs, and "
            "an export has one of each. For others, use freeze(model).export(...)."
        )
    if (size := 4 * frozen.count_params()) >= export_format.max_bytes:
        raise ValueError(
            f"{model.name} has {size / 1e9:.1f} GB of weights, and the {export_format.name} "
            f"converter supports {export_format.max_bytes / 1e9:.1f} GB. Export one member, or use "
            "savedmodel."
        )
    # Unwrap lists and dicts, so that every format takes and returns a single array.
    return keras.Model(frozen.inputs[0], frozen.outputs[0], name=frozen.name)


def _validate_writable(directory: Path, model: keras.Model, path: Path) -> None:
    """Raise OSError if `directory` cannot store the files needed to export `model` to `path`.

    TensorFlow and h5py report I/O failures with the same exception types as conversion failures,
    so a test write distinguishes them. LiteRT conversion stores the weights twice.
    """
    byte_count = 2 * 4 * model.count_params() + _GRAPH_BYTES
    try:
        with tempfile.TemporaryFile(dir=directory) as file:
            for _ in range(byte_count // _PROBE_CHUNK_BYTES):
                file.write(os.urandom(_PROBE_CHUNK_BYTES))  # Incompressible.
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from error


def _get_size_on_disk(path: Path) -> int:
    return sum(file.stat().st_size for file in (path, *path.rglob("*")) if file.is_file())


def _validate_images(name: str, value: ArrayLike, model: keras.Model) -> np.ndarray:
    images, shape = np.asarray(value), model.input_shape
    is_compatible = images.ndim == len(shape) and all(
        expected_size in (None, size)
        for expected_size, size in zip(shape, images.shape, strict=True)
    )
    if not (
        is_compatible and images.size and images.dtype.kind in "uif" and np.isfinite(images).all()
    ):
        raise ValueError(
            f"{name} must be finite numbers of shape {shape}, with at least one image; received "
            f"{images.dtype} of shape {images.shape}."
        )
    return images


def _validate_metadata(metadata: Mapping[str, Any], reserved_keys: list[str]) -> dict[str, Any]:
    if conflicting_keys := sorted({"format", "format_version", *reserved_keys} & set(metadata)):
        raise ValueError(
            f"metadata has the key {conflicting_keys[0]!r}, which export_model sets. Rename it."
        )
    try:
        json.dumps(dict(metadata))
    except (TypeError, ValueError) as error:
        raise ValueError(f"metadata must be JSON-serializable: {error}.") from None
    return dict(metadata)


def _validate_class_names(names: Sequence[str] | None, model: keras.Model) -> list[str] | None:
    if names is None:
        return None
    output_count = model.output_shape[-1]
    # A single output has the name of its label, or those of its two classes.
    if isinstance(names, str) or len(names) not in (output_count, max(output_count, 2)):
        raise ValueError(
            f"{model.name} has {max(output_count, 2)} classes; received {len(names)} class_names."
        )
    return [str(name) for name in names]
