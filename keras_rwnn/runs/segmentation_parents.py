"""The user's parents of a segmentation or iris run, loaded and adapted to one input and output."""

import json
import zipfile
from collections.abc import Sequence
from pathlib import Path

import keras
from keras import layers

from keras_rwnn.models.cloning import clone_model, has_graph
from keras_rwnn.models.merge.layer_types import (
    NORMALIZATION_LAYERS,
    find_final_activation,
    get_activation_name,
    iter_operations,
)
from keras_rwnn.progress import ProgressCallback
from keras_rwnn.storage.documents import StoredDataError
from keras_rwnn.storage.models import load_model
from keras_rwnn.validation import StrPath

type InputShape = tuple[int | None, ...]


def load_parents(paths: Sequence[StrPath]) -> tuple[list[keras.Model], InputShape | None]:
    """Return the user's parents and their input shape, which is fixed if any one's is."""
    models = list(map(_load_parent, paths))
    shapes = [tuple(model.inputs[0].shape[1:]) for model in models]
    if not shapes:
        return models, None
    fixed_size = next((shape[:2] for shape in shapes if None not in shape), (None, None))
    return models, (*fixed_size, shapes[0][-1])


def adapt_parents(
    models: Sequence[keras.Model],
    paths: Sequence[StrPath],
    shape: InputShape,
    output_channels: int,
    progress: ProgressCallback,
) -> list[keras.Model]:
    """Return copies that map pixels from 0 to 255, of `shape`, to probabilities for each pixel."""
    return [
        _adapt_parent(model, path, shape, output_channels, progress)
        for model, path in zip(models, paths, strict=True)
    ]


def _load_parent(path: StrPath) -> keras.Model:
    if not Path(path).exists():
        raise FileNotFoundError(f"The parent {path} does not exist.")
    if not Path(path).is_file() or Path(path).suffix != ".keras":
        raise FileNotFoundError(f"The parent {path} is not a file saved by model.save('a.keras').")
    try:
        model = load_model(path)
    except TypeError as error:
        raise ValueError(
            f"{path} cannot be loaded, perhaps because it has custom layers. Import their "
            "registered classes, and call train_run or run_iris from Python."
        ) from error
    except ValueError as error:
        if isinstance(error, StoredDataError) or not _contains_lambda(path):
            raise
        raise ValueError(
            f"{path} holds Python code in a Lambda layer, and stored code is never run. Use "
            "built-in layers such as Rescaling instead."
        ) from error
    shapes = [tensor.shape for tensor in model.inputs] if has_graph(model) else []
    if len(shapes) != 1 or len(shapes[0]) != 4 or shapes[0][-1] not in (1, 3):
        raise ValueError(
            f"A parent must take one input of (None, height, width, 1 or 3), but {path} takes "
            f"{shapes or 'no fixed input'}."
        )
    return model


def _contains_lambda(path: StrPath) -> bool:
    """Return whether the configuration in a `.keras` archive has a serialized Python lambda."""
    class_names: list[object] = []
    with zipfile.ZipFile(path) as archive:
        config = archive.read("config.json")
    json.loads(config, object_hook=lambda entry: class_names.append(entry.get("class_name")))
    return "__lambda__" in class_names


def _adapt_parent(
    model: keras.Model,
    path: StrPath,
    shape: InputShape,
    output_channels: int,
    progress: ProgressCallback,
) -> keras.Model:
    parent_shape = model.inputs[0].shape[1:]
    if any(
        side not in (None, expected) for side, expected in zip(parent_shape, shape, strict=True)
    ):
        raise ValueError(
            f"{path} takes images of {parent_shape}, but this run's are {shape}. All parents "
            "and the settings size, patch_size and channels must agree."
        )
    scaling = None if _has_input_scaling(model) else layers.Rescaling(1 / 255, name="pixels_to_0_1")
    if scaling:
        progress(f"{path} does not scale its input, so it gets pixels from 0 to 1.")
    adapted = clone_model(model, keras.Input(shape), preprocessing=scaling)

    final_layer = find_final_activation(adapted)
    activation = get_activation_name(final_layer) if final_layer else None
    mask_shape = (None, *shape[:2], output_channels)
    expected_activation = "sigmoid" if output_channels == 1 else "softmax"
    if len(model.outputs) > 1 or adapted.output.shape != mask_shape:
        output_shape = model.output_shape if len(model.outputs) > 1 else adapted.output.shape
        raise ValueError(f"{path} returns {output_shape}, but a mask has shape {mask_shape}.")
    if activation is None:
        progress(f"{path} ends in no activation, so it gets a {expected_activation}.")
        layer = layers.Activation(expected_activation, name="logits_to_mask", dtype="float32")
        return keras.Model(adapted.input, layer(adapted.output), name=adapted.name)
    if activation.lower() != expected_activation:
        raise ValueError(
            f"{path} ends in {activation}. End it in a {expected_activation}, or in no activation."
        )
    return adapted


def _has_input_scaling(model: keras.Model) -> bool:
    operations = list(iter_operations(model))
    is_arithmetic = not isinstance(operations[0], keras.Layer)
    return (
        is_arithmetic
        or isinstance(operations[0], NORMALIZATION_LAYERS)
        or any(
            isinstance(operation, layers.Rescaling | layers.Normalization)
            for operation in operations
        )
    )
