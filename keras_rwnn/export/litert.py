"""SavedModel and LiteRT conversion."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import keras
from keras import layers, ops

from keras_rwnn.backend import Tensor
from keras_rwnn.models.merge.layer_types import is_channels_first


def get_input_signature(model: keras.Model) -> list[keras.InputSpec]:
    """Return the signature of all converted formats: a float32 batch named `images`."""
    return [keras.InputSpec(shape=(None, *model.input_shape[1:]), dtype="float32", name="images")]


def write_saved_model(model: keras.Model, path: Path) -> None:
    model.export(
        str(path), "tf_saved_model", input_signature=get_input_signature(model), verbose=False
    )


def write_litert(model: keras.Model, path: Path) -> None:
    with open_converter(model, path.parent) as converter:
        path.write_bytes(converter.convert())


@contextmanager
def open_converter(model: keras.Model, parent_directory: Path) -> Iterator[Any]:
    """Yield a converter of `model` to built-in LiteRT operators, with its temporary SavedModel."""
    import tensorflow as tf

    # Keras's LiteRT export allows TensorFlow operators, which the default runtime cannot run.
    with tempfile.TemporaryDirectory(dir=parent_directory) as directory:
        write_saved_model(_replace_dynamic_upsampling(model), Path(directory))
        yield tf.lite.TFLiteConverter.from_saved_model(directory, signature_keys=["serve"])


def _replace_dynamic_upsampling(model: keras.Model) -> keras.Model:
    """Return `model` with nearest-neighbor upsampling of unknown sizes computed by a gather.

    Keras uses `tf.repeat`, after which the converter cannot infer the channel count and rejects
    the next convolution.
    """

    def replace_layer(layer: keras.Operation) -> keras.Operation:
        is_nearest_upsampling = (
            isinstance(layer, (layers.UpSampling1D, layers.UpSampling2D, layers.UpSampling3D))
            and getattr(layer, "interpolation", "nearest") == "nearest"
        )
        if not is_nearest_upsampling or None not in layer.input.shape[1:]:
            return layer
        factors = keras.tree.flatten(layer.size)
        first_axis = 2 if is_channels_first(layer) else 1

        def upsample_tensor(x: Tensor) -> Tensor:
            for axis, factor in enumerate(factors, first_axis):
                x = ops.take(x, ops.arange(ops.shape(x)[axis] * factor) // factor, axis)
            return x

        return layers.Lambda(upsample_tensor, layer.compute_output_shape, dtype="float32")

    return keras.models.clone_model(model, clone_function=replace_layer)
