"""Seeded layer construction and input handling shared by the image model builders."""

import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import keras

from keras_rwnn.backend import Tensor
from keras_rwnn.graphs.generators import create_rng
from keras_rwnn.layers.dropout import Dropout
from keras_rwnn.layers.normalization import BatchNormalization
from keras_rwnn.layers.regularizers import KernelDecay
from keras_rwnn.layers.tiled.conv import TiledConv2D
from keras_rwnn.models.cloning import clone_layer, clone_model, copy_state, has_graph

_SEEDLESS_PREPROCESSING = (keras.layers.Rescaling, keras.layers.Normalization)


@contextmanager
def create_model_rng(seed: int | None) -> Iterator[random.Random]:
    """Yield the generator of one model's layer seeds, then restore the global `random` state."""
    rng = create_rng(seed)  # Before the state is saved, so that `seed=None` advances it.
    global_state = random.getstate()
    try:
        yield rng
    finally:
        random.setstate(global_state)


@contextmanager
def use_as_global_rng(rng: random.Random) -> Iterator[None]:
    """Make the global `random` module continue the sequence of `rng`, to seed user-defined layers.

    Use it inside `create_model_rng`, which restores the global state.
    """
    random.setstate(rng.getstate())
    yield
    rng.setstate(random.getstate())


@dataclass(frozen=True)
class BlockBuilder:
    """Create named layers and apply them to symbolic tensors.

    Attributes:
        rng: Supplies the seeds that Keras would draw from the global `random` module. Like those,
            they are omitted from the layer configs, so a clone is initialized differently.
        l2: Coefficient of the L2 penalty on kernels.
    """

    rng: random.Random
    l2: float

    def create_input(
        self, input_shape: Sequence[int | None], preprocessing: keras.Layer | None
    ) -> tuple[Tensor, Tensor]:
        """Return the model's input, and the output of a copy of `preprocessing` on it."""
        images = keras.Input(validate_image_shape(input_shape), name="images")
        if preprocessing is None or type(preprocessing) in _SEEDLESS_PREPROCESSING:
            return images, apply_preprocessing(images, preprocessing)
        with use_as_global_rng(self.rng):
            return images, apply_preprocessing(images, preprocessing)

    def apply_conv(
        self, x: Tensor, name: str, filters: int, strides: int = 1, kernel_size: int = 3
    ) -> Tensor:
        return TiledConv2D(
            filters,
            kernel_size,
            strides,
            padding="same",
            use_bias=False,  # Batch normalization would cancel it.
            kernel_initializer=self._create_initializer(),
            kernel_regularizer=self._create_regularizer(),
            name=f"{name}_conv",
        )(x)

    def apply_depthwise_conv(self, x: Tensor, name: str, strides: int) -> Tensor:
        return keras.layers.DepthwiseConv2D(
            3,
            strides,
            padding="same",
            use_bias=False,
            depthwise_initializer=self._create_initializer(),
            depthwise_regularizer=self._create_regularizer(),
            name=f"{name}_depthwise",
        )(x)

    def apply_batch_norm(self, x: Tensor, name: str) -> Tensor:
        return BatchNormalization(momentum=0.9, name=f"{name}_norm")(x)

    def apply_conv_batch_norm(
        self, x: Tensor, name: str, filters: int, strides: int = 1, kernel_size: int = 3
    ) -> Tensor:
        return self.apply_batch_norm(self.apply_conv(x, name, filters, strides, kernel_size), name)

    def apply_relu(self, x: Tensor, name: str) -> Tensor:
        return keras.layers.Activation("relu", name=f"{name}_relu")(x)

    def apply_dense(
        self, x: Tensor, name: str, units: int, activation: str | None, **kwargs: Any
    ) -> Tensor:
        return keras.layers.Dense(
            units,
            activation,
            kernel_initializer=self._create_initializer(),
            kernel_regularizer=self._create_regularizer(),
            name=name,
            **kwargs,
        )(x)

    def apply_dropout(self, x: Tensor, name: str, rate: float, **kwargs: Any) -> Tensor:
        if not rate:
            return x
        layer = Dropout(rate, seed=self._draw_seed(), name=f"{name}_drop", **kwargs)
        layer.seed = None  # Omit it from the config; the seed generator is already initialized.
        return layer(x)

    def apply_classifier(
        self, x: Tensor, classes: int, activation: str | None = "softmax"
    ) -> Tensor:
        return self.apply_dense(x, "classify", classes, activation, dtype="float32")

    def _create_initializer(self) -> keras.Initializer:
        initializer = keras.initializers.GlorotUniform()
        initializer.seed = self._draw_seed()  # A constructor argument would enter the config.
        return initializer

    def _create_regularizer(self) -> KernelDecay | None:
        return KernelDecay(self.l2) if self.l2 else None

    def _draw_seed(self) -> int:
        return self.rng.randint(1, 10**9)


def validate_image_shape(input_shape: Sequence[int | None]) -> tuple[Any, ...]:
    """Return `input_shape` as a tuple, if it has three axes and a known channel count."""
    if len(input_shape) != 3 or not input_shape[2]:
        raise ValueError(
            f"input_shape must be (height, width, channels); received {tuple(input_shape)}. "
            "Grayscale images have 1 channel."
        )
    return tuple(input_shape)


def validate_stem_stride(stride: int) -> int:
    """Return `stride`, if it is 1, 2 or 4."""
    if stride not in (1, 2, 4):
        raise ValueError(f"stem_stride must be 1, 2 or 4; received stem_stride={stride!r}.")
    return stride


def apply_preprocessing(
    x: Tensor, layer: keras.Layer | None, name: str = "preprocessing"
) -> Tensor:
    """Apply a copy of `layer`, with its weights and adapted state. `None` returns `x`."""
    if layer is None:
        return x
    if not isinstance(layer, keras.Layer):
        raise ValueError(f"preprocessing must be a Keras layer; received {layer!r}.")
    if isinstance(layer, keras.Sequential):  # It can contain adapted layers even while unbuilt.
        for index, sublayer in enumerate(layer.layers, start=1):
            x = apply_preprocessing(x, sublayer, f"{name}_{index}")
        return x
    clone = clone_model(layer) if has_graph(layer) else clone_layer(layer)
    clone.name = name
    outputs = clone(x)
    if layer.built:
        copy_state(layer, clone)
    return outputs
