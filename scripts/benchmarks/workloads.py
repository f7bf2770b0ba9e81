"""The benchmarked models, each with its batch size, optimizer and random data."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import keras
import numpy as np

import keras_rwnn as rwnn
from keras_rwnn.data.image_set import Images, ImageSet, ImageSpec
from keras_rwnn.runs.chains import build_compiled_chain
from keras_rwnn.runs.settings import ResolvedSettings, Settings

Shape = tuple[int, int, int]

CIFAR_SHAPE: Shape = (32, 32, 3)
CLASS_COUNT = 10
CIFAR_TRAINING_IMAGES = 45_000
_STEM_STRIDE = 2  # For the rows that name no stride. Stride 1 costs four times as much.

_create_sgd = partial(keras.optimizers.SGD, 0.1, 0.9)


@dataclass(frozen=True)
class Workload:
    """A model with its optimizer, and `steps` batches per round."""

    model: keras.Model
    batch_size: int = 100
    steps: int = 1
    create_optimizer: Callable[[], keras.Optimizer] = _create_sgd

    @property
    def is_segmentation(self) -> bool:
        return len(self.model.output_shape) > 2

    def generate_data(self, steps: int) -> tuple[np.ndarray, np.ndarray]:
        x = generate_images(self.batch_size * steps, self.model.input_shape[1:])
        if self.is_segmentation:
            return x, (x[..., :1] > x.mean()).astype("float32")
        return x, np.arange(len(x)) % CLASS_COUNT

    def compile(self, model: keras.Model, **options: Any) -> None:
        """Compile `model`, which is `self.model` or its stock equivalent."""
        loss = "binary_crossentropy" if self.is_segmentation else "sparse_categorical_crossentropy"
        model.compile(self.create_optimizer(), loss, **options)

    def __str__(self) -> str:
        height, width = self.model.input_shape[1:3]
        size = self.model.count_params() / 1e6
        return f"{size:.1f}M parameters, {height}x{width}, batch {self.batch_size}"


def generate_images(count: int, shape: tuple[int, ...]) -> np.ndarray:
    return 255 * np.random.default_rng(0).random((count, *shape), "float32")


def prepare_batches(x: np.ndarray, y: np.ndarray | None, batch_size: int) -> Any:
    """Return Keras batches that are precomputed, like PyTorch's, with a dynamic batch size."""
    if keras.backend.backend() != "tensorflow":
        return rwnn.batches(x, y, batch_size)
    import tensorflow as tf

    # A dataset made from a generator would undo the allocator settings that PyTorch needs.
    options = tf.data.Options()
    options.autotune.enabled = False
    dataset = tf.data.Dataset.from_tensor_slices(x if y is None else (x, y))
    return dataset.batch(batch_size).cache().with_options(options)


def build_paper_model(shape: Shape = CIFAR_SHAPE, **options: Any) -> keras.Model:
    """Return the paper's model, with `options` overriding the defaults of `build_chain`."""
    if 32 <= min(shape[:2]) <= 64:
        options.setdefault("stem_stride", _STEM_STRIDE)
    return rwnn.build_chain(shape, CLASS_COUNT, length=1, seed=0, **options)[0]


def resolve_preset(preset: str, shape: Shape = CIFAR_SHAPE) -> tuple[ResolvedSettings, ImageSet]:
    """Return a data set of CIFAR-10's size, and the settings that `rwnn train` gives it."""
    count, names = CIFAR_TRAINING_IMAGES, [str(label) for label in range(CLASS_COUNT)]
    pixels = np.broadcast_to(generate_images(1, shape).astype("uint8"), (count, *shape))
    split = Images(pixels, np.arange(count) % CLASS_COUNT, [], np.arange(count))
    data = ImageSet(split, split, split, names, ImageSpec(*shape), "", "", [], flippable=True)
    requested = Settings(preset=preset, precision=keras.config.dtype_policy().name)
    return requested.completed(data), data


def build_preset_workload(preset: str, shape: Shape = CIFAR_SHAPE) -> Workload:
    """Return the largest member of `preset`, with the optimizer of its recipe."""
    settings, data = resolve_preset(preset, shape)
    model = build_compiled_chain(settings, data)[-1]
    create_optimizer = partial(settings.get_recipe().create_optimizer, settings)
    return Workload(model, settings.batch_size, 10, create_optimizer)


def build_iris_workload(size: tuple[int, int] = (96, 128)) -> Workload:
    """Return the merged iris network, with the full-size training settings."""
    return _build_segmentation_workload(rwnn.merge_models(rwnn.iris_parents((*size, 1))), 1)


def build_unet_workload(shape: tuple[int | None, int | None, int] = (128, 128, 3)) -> Workload:
    parents = rwnn.build_unet_parents(shape)
    model = rwnn.merge_models(parents, rebuild="all", output_kernel=1)
    return _build_segmentation_workload(model, 4)


def _build_segmentation_workload(model: keras.Model, steps: int) -> Workload:
    return Workload(model, 8, steps, partial(keras.optimizers.SGD, 0.01, 0.9, nesterov=True))


def _build_ensemble_workload() -> Workload:
    """Return the ensemble of the two chains of Table 4."""
    chains = [
        rwnn.build_chain(
            CIFAR_SHAPE, CLASS_COUNT, nodes=8, factor=factor, stem_stride=_STEM_STRIDE, seed=factor
        )
        for factor in (2, 3)
    ]
    return Workload(rwnn.build_ensemble(member for chain in chains for member in chain))


WORKLOADS: dict[str, Callable[[], Workload]] = {
    "paper": lambda: Workload(build_paper_model(stem_stride=1)),
    "strided": lambda: Workload(build_paper_model()),
    "paper64": lambda: Workload(build_paper_model((64, 64, 3))),
    "mid": lambda: Workload(build_paper_model(nodes=8, factor=2), steps=2),
    "separable": lambda: Workload(build_paper_model(nodes=8, factor=2, node="separable"), steps=4),
    "deep": lambda: Workload(build_paper_model(nodes=32, stages=3, factor=2)),
    "quick": partial(build_preset_workload, "quick"),
    "quick96": partial(build_preset_workload, "quick", (96, 96, 3)),
    "randwire": lambda: Workload(rwnn.build_randwire((224, 224, 3), 1000, seed=0), batch_size=16),
    "unets": build_unet_workload,
    "iris": build_iris_workload,
    "ensemble": _build_ensemble_workload,
}


def calibrate_batch_norm(model: keras.Model) -> None:
    """Set batch norm statistics from one batch; otherwise untrained outputs barely differ."""
    for member in [layer.model for layer in model.layers if hasattr(layer, "model")] or [model]:
        with zero_layer_attribute(member, keras.layers.BatchNormalization, "momentum"):
            member(generate_images(16, model.input_shape[1:]), training=True)


@contextmanager
def zero_layer_attribute(model: keras.Model, layer_type: type, attribute: str) -> Iterator[None]:
    """Temporarily set `attribute` to 0 in each layer of `layer_type`."""
    original_values = [
        (layer, getattr(layer, attribute))
        for layer in model.layers
        if isinstance(layer, layer_type)
    ]
    for layer, _ in original_values:
        setattr(layer, attribute, 0.0)
    try:
        yield
    finally:
        for layer, value in original_values:
            setattr(layer, attribute, value)
