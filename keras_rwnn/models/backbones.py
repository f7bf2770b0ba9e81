"""Pretrained backbones: loading one, connecting it to a stage, and separating it from a member.

A member on a backbone starts with a `FrozenBackbone`. The rest of the member is its head. The
backbone's output is one vector: the flattened map that the first stage reads, then pooled features.
"""

import hashlib
import json
import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import keras
import numpy as np
from keras import layers

from keras_rwnn.backend import Tensor
from keras_rwnn.layers.backbone import FrozenBackbone
from keras_rwnn.models import mobilenet
from keras_rwnn.models.blocks import apply_preprocessing, validate_image_shape
from keras_rwnn.models.cloning import (
    as_functional,
    clone_model,
    has_graph,
    refresh_normalization_state,
)
from keras_rwnn.storage.models import load_model
from keras_rwnn.validation import StrPath

# A stage halves its input, and gains nothing from maps of fewer than 4x4 positions.
_MIN_MAP_SIDE = 8
_DETERMINISTIC_PREPROCESSING = (layers.Rescaling, layers.Normalization, layers.Resizing)


def load_backbone(source: StrPath = mobilenet.NAME) -> keras.Model:
    """Return a frozen Keras model that maps pixels from 0 to 255 to feature maps.

    `"mobilenet_v3"` is MobileNetV3-Large with the ImageNet weights of
    `timm/mobilenetv3_large_100.ra_in1k` (Apache-2.0, 22 MB). They are downloaded from Hugging Face
    once, and checked against a stored hash. It takes RGB images of any size, and returns five maps:
    at strides 4, 8, 16 and 32, and the 1x1 map that precedes its ImageNet classifier.

    Args:
        source: `"mobilenet_v3"`, a copy of its `.safetensors` file, or a `.keras` file.
    """
    if source == mobilenet.NAME:
        return mobilenet.load_mobilenet()
    suffix = Path(source).suffix.lower() if isinstance(source, str | os.PathLike) else None
    if suffix not in (".keras", ".safetensors"):
        raise ValueError(
            f'backbone must be "{mobilenet.NAME}", a .safetensors or .keras file, or a Keras '
            f"model; received {source!r}."
        )
    if not Path(source).is_file():
        raise FileNotFoundError(f"The backbone {source} is not a file.")
    if suffix == ".safetensors":
        return mobilenet.load_mobilenet(source)
    try:
        model = load_model(source)
    except (TypeError, KeyError) as error:
        raise ValueError(
            f"The backbone {source} is not a Keras model, or has unregistered layers."
        ) from error
    model.trainable = False
    return model


@dataclass(frozen=True)
class PreparedBackbone:
    """A backbone for images of one shape. The members of a chain share its `layer`.

    Attributes:
        layer: The frozen part.
        map_shape: The shape of the map that the first stage reads.
        last_blocks: With fine-tuning, the layers after that map, which each member copies.
    """

    layer: FrozenBackbone
    map_shape: tuple[int, ...]
    last_blocks: keras.Model | None

    def apply(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Return the map for the first stage, and the pooled features."""
        features, map_size = self.layer(images), math.prod(self.map_shape)
        feature_map = layers.Reshape(self.map_shape, name="feature_map")(features[:, :map_size])
        pooled = features[:, map_size:]
        if self.last_blocks is not None:
            last_blocks = clone_model(self.last_blocks)
            for layer in last_blocks._flatten_layers():
                # Small batches of new images would destroy the pretrained statistics.
                layer.trainable = not isinstance(layer, layers.BatchNormalization)
            pooled = layers.Concatenate(name="pooled")([pooled, last_blocks(feature_map)])
        return feature_map, pooled


type Backbone = StrPath | keras.Model | PreparedBackbone


def prepare_backbone(
    backbone: Backbone,
    input_shape: Sequence[int | None],
    preprocessing: keras.Layer | None = None,
    fine_tune: bool = False,
) -> PreparedBackbone:
    """Connect `backbone` to images of `input_shape`. A trainable model is copied, then frozen."""
    if isinstance(backbone, PreparedBackbone):
        return backbone
    network = _freeze_network(
        backbone if isinstance(backbone, keras.Model) else load_backbone(backbone)
    )
    if None in validate_image_shape(input_shape):
        raise ValueError(f"A backbone needs a fixed input_shape; received {tuple(input_shape)}.")
    if preprocessing is not None and type(preprocessing) not in _DETERMINISTIC_PREPROCESSING:
        raise ValueError(
            "With a backbone, preprocessing must be a Rescaling, Normalization or Resizing layer; "
            f"received {preprocessing!r}. For random transforms, pass augment= to fit."
        )
    images = keras.Input(input_shape, name="images")
    x = apply_preprocessing(images, preprocessing)
    if x.shape[-1] == 1 and network.inputs[0].shape[-1] == 3:
        x = layers.Concatenate(name="rgb")([x] * 3)
    maps = _apply_network(network, x)
    index = max((i for i, m in enumerate(maps) if min(m.shape[1:3]) >= _MIN_MAP_SIDE), default=0)
    stage_input, last_blocks = maps[index], None
    if fine_tune:
        last_blocks = _extract_last_blocks(network, index)
        maps = keras.tree.flatten(_select_outputs(network, index + 1)(x))
        stage_input = maps[index]
    parts = [layers.Flatten(name="flatten")(stage_input), *_pool_maps(maps)]
    extractor = keras.Model(images, layers.Concatenate(name="features")(parts), name="extractor")
    layer = FrozenBackbone(extractor, name="backbone")
    return PreparedBackbone(layer, tuple(stage_input.shape[1:]), last_blocks)


def get_required_size(network: keras.Model) -> tuple[int, int] | None:
    """Return the height and width that `network` takes, or None if it takes any."""
    size = tuple(network.inputs[0].shape[1:3]) if has_graph(network) else ()
    return (size[0], size[1]) if len(size) == 2 and None not in size else None


def _freeze_network(network: keras.Model) -> keras.Model:
    if not has_graph(network) or len(network.inputs) != 1:
        raise ValueError(
            f"The backbone {network.name!r} must be a functional or Sequential model with one "
            "input. Call it on a keras.Input, and wrap the result in a keras.Model."
        )
    network = as_functional(network)
    if network.trainable_weights:
        network, source = keras.models.clone_model(network), network
        for layer, source_layer in zip(network.layers, source.layers, strict=True):
            layer.set_weights(source_layer.get_weights())
        refresh_normalization_state(network)
        network.trainable = False
    return network


def _apply_network(network: keras.Model, images: Tensor) -> list[Tensor]:
    """Return the outputs of `network`, after checking that they are maps, largest first."""
    expected_shape = tuple(network.inputs[0].shape[1:])
    if len(expected_shape) != 3 or any(
        expected not in (None, actual)
        for expected, actual in zip(expected_shape, images.shape[1:], strict=True)
    ):
        raise ValueError(
            f"The backbone {network.name!r} takes images of shape {expected_shape}; received "
            f"{tuple(images.shape[1:])}. Use its size, or build it with that input shape."
        )
    maps: list[Tensor] = keras.tree.flatten(network(images))
    shapes = [tuple(output.shape[1:]) for output in maps]
    if any(len(shape) != 3 for shape in shapes):
        raise ValueError(
            f"The backbone {network.name!r} must return maps of shape (height, width, channels); "
            f"received {shapes}. Remove its pooling and classifier, as include_top=False does."
        )
    if shapes != sorted(shapes, key=lambda shape: -shape[0]):
        raise ValueError(f"List the outputs of the backbone largest first; received {shapes}.")
    return maps


def _pool_maps(maps: Sequence[Tensor]) -> list[Tensor]:
    return [
        layers.GlobalAveragePooling2D(name=f"average{number}")(feature_map)
        for number, feature_map in enumerate(maps, start=1)
    ]


def _select_outputs(network: keras.Model, count: int) -> keras.Model:
    return keras.Model(network.inputs[0], network.outputs[:count], name=network.name)


def _extract_last_blocks(network: keras.Model, index: int) -> keras.Model:
    """Return the model from output `index` of `network` to its later outputs, pooled."""
    feature_map, *later_maps = network.outputs[index:]
    try:
        if later_maps:
            pooled = keras.ops.concatenate(_pool_maps(later_maps), axis=-1)
            return keras.Model(feature_map, pooled, name="last_blocks")
    except ValueError:
        pass  # A later output also depends on an earlier layer.
    raise ValueError(
        f"fine_tune trains the layers after output {index + 1} of the backbone {network.name!r}, "
        "so it needs later outputs that depend on that one alone. Give the backbone an "
        "intermediate map and its last map as outputs."
    )


def find_backbone(model: keras.Model) -> FrozenBackbone | None:
    """Return the first layer of `model`, if it is a backbone that is still frozen."""
    if not has_graph(model) or isinstance(model, keras.Sequential):
        return None
    layer = model.layers[1]
    return layer if isinstance(layer, FrozenBackbone) and not layer.trainable_weights else None


def find_shared_backbone(models: Sequence[keras.Model]) -> FrozenBackbone | None:
    """Return the backbone of `models`, if all have the same one or equal copies of it."""
    backbones = list(dict.fromkeys(map(find_backbone, models)))
    if None in backbones or not all(_is_equal(backbones[0], other) for other in backbones[1:]):
        return None
    return backbones[0]


def _is_equal(first: Any, second: Any) -> bool:
    """Compare the weights, then the outputs, since layers without weights may differ too."""
    shape = first.model.input_shape
    if shape != second.model.input_shape or hash_backbone(first) != hash_backbone(second):
        return False
    images = np.random.default_rng(0).uniform(0, 255, (2, *shape[1:])).astype("float32")
    return np.array_equal(*(keras.ops.convert_to_numpy(layer(images)) for layer in (first, second)))


def hash_backbone(backbone: keras.Layer) -> str:
    """Return a hash of the weights of `backbone`, and of the pixel scaling in its layers."""
    scalings = [
        (layer.get_config()["scale"], layer.get_config()["offset"])
        for layer in backbone._flatten_layers()
        if isinstance(layer, layers.Rescaling)
    ]
    digest = hashlib.sha256(json.dumps(scalings, default=str).encode())
    for weight in backbone.weights:
        digest.update(weight.numpy().tobytes())
    return digest.hexdigest()[:16]


def detach_head(member: keras.Model) -> keras.Model:
    """Return the model from the backbone's features to the output. It shares the layers."""
    spec = member.layers[1].compute_output_spec()

    def call_operation(operation: keras.Operation, *args: Any, **kwargs: Any) -> Any:
        return args[0] if operation is member.layers[1] else operation(*args, **kwargs)

    features = keras.Input(spec.shape[1:], dtype=spec.dtype, name="features")
    return keras.models.clone_model(
        as_functional(member), features, lambda operation: operation, call_operation
    )


def attach_head(backbone: FrozenBackbone, head: keras.Model) -> keras.Model:
    """Return the member that `detach_head` made `head` from. It shares the layers of both."""
    images = keras.Input(backbone.model.input_shape[1:], name="images")
    features = backbone(images)

    def call_operation(operation: keras.Operation, *args: Any, **kwargs: Any) -> Any:
        return operation(*(features if value is images else value for value in args), **kwargs)

    return keras.models.clone_model(head, images, lambda operation: operation, call_operation)


def clone_member(member: keras.Model) -> keras.Model:
    """Return an uncompiled copy of `member`, which shares only its frozen backbone."""
    backbone = find_backbone(member)
    return (
        attach_head(backbone, clone_model(detach_head(member))) if backbone else clone_model(member)
    )
