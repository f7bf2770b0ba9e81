"""MobileNetV3-Large (Howard et al., 2019) with the ImageNet weights that timm publishes."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import keras
import numpy as np
from keras import layers

from keras_rwnn.backend import Tensor
from keras_rwnn.storage.atomic import hash_file
from keras_rwnn.validation import StrPath

NAME = "mobilenet_v3"
REPOSITORY = "timm/mobilenetv3_large_100.ra_in1k"
LICENSE = "Apache-2.0"
PARAMETER_COUNT = 4_189_832

_FILENAME = "model.safetensors"
_REVISION = "96f46a1c52932f27492dff66c72378eb99b443a7"
_SHA256_PREFIX = "f425af34cc1cead2"
_PIXEL_MEAN = np.array([0.485, 0.456, 0.406])
_PIXEL_STD = np.array([0.229, 0.224, 0.225])
_EPSILON = 1e-5
# The block count, the first block's stride and the activation of each stage.
_STAGES = (
    (1, 1, "relu"),
    (2, 2, "relu"),
    (3, 2, "relu"),
    (4, 2, "hard_silu"),
    (2, 1, "hard_silu"),
    (3, 2, "hard_silu"),
)
_OUTPUT_STAGES = (1, 2, 4)


def load_mobilenet(weights_path: StrPath | None = None) -> keras.Model:
    """Return the frozen network, with weights from `weights_path` or else from Hugging Face."""
    from safetensors.numpy import load_file

    path = Path(weights_path) if weights_path else _download_weights()
    if hash_file(path) != _SHA256_PREFIX:
        raise ValueError(
            f"{path} is not {_FILENAME} of {REPOSITORY}: its SHA-256 hash should start with "
            f"{_SHA256_PREFIX}. Delete it and download it again."
        )
    return build_mobilenet(load_file(path))


def _download_weights() -> Path:
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    # Importing the download function takes longer than reading the cache.
    if isinstance(path := try_to_load_from_cache(REPOSITORY, _FILENAME, revision=_REVISION), str):
        return Path(path)
    logging.getLogger(__name__).warning(f"Downloading {REPOSITORY} (22 MB, {LICENSE} license).")
    try:
        return Path(hf_hub_download(REPOSITORY, _FILENAME, revision=_REVISION))
    except Exception as error:  # The errors of the hub's transports have no common base class.
        raise ConnectionError(
            f"Cannot download {_FILENAME} from https://huggingface.co/{REPOSITORY}. Copy that file "
            f"to this machine and pass --backbone path/to/{_FILENAME}, or train from scratch with "
            "--backbone none."
        ) from error


def build_mobilenet(weights: Mapping[str, np.ndarray]) -> keras.Model:
    """Build the network from timm's state dictionary, with each batch norm folded into its kernel.

    The outputs are the maps at strides 4, 8, 16 and 32, and the 1x1 map that timm classifies.
    """
    builder = _FoldingBuilder(weights)
    images = keras.Input((None, None, 3), name="pixels")
    scale, offset = 1 / 255 / _PIXEL_STD, -_PIXEL_MEAN / _PIXEL_STD
    x = layers.Rescaling(scale.tolist(), offset.tolist(), name="standardize")(images)
    x = builder.apply_conv(x, "conv_stem", "bn1", "hard_silu", stride=2)
    outputs = []
    for stage, (block_count, stride, activation) in enumerate(_STAGES):
        for block in range(block_count):
            x = builder.apply_block(
                x, f"blocks.{stage}.{block}", 1 if block else stride, activation
            )
        if stage in _OUTPUT_STAGES:
            outputs.append(x)
    x = builder.apply_conv(x, "blocks.6.0.conv", "blocks.6.0.bn1", "hard_silu")
    pooled = layers.GlobalAveragePooling2D(keepdims=True, name="pool")(x)
    outputs += [x, builder.apply_conv(pooled, "conv_head", None, "hard_silu")]
    model = keras.Model(images, outputs, name=NAME)
    model.trainable = False
    return model


@dataclass(frozen=True)
class _FoldingBuilder:
    weights: Mapping[str, np.ndarray]

    def apply_block(self, inputs: Tensor, key: str, stride: int, activation: str) -> Tensor:
        """Apply an inverted residual block. The first one has no expansion."""
        x, name = inputs, key.replace(".", "_")
        norm_keys = (f"{key}.bn{number}" for number in (1, 2, 3))
        has_expansion = f"{key}.conv_pwl.weight" in self.weights
        if has_expansion:
            x = self.apply_conv(x, f"{key}.conv_pw", next(norm_keys), activation)
        x = self.apply_conv(x, f"{key}.conv_dw", next(norm_keys), activation, stride)
        if f"{key}.se.conv_reduce.weight" in self.weights:
            gate = layers.GlobalAveragePooling2D(keepdims=True, name=f"{name}_se_pool")(x)
            gate = self.apply_conv(gate, f"{key}.se.conv_reduce", None, "relu")
            gate = self.apply_conv(gate, f"{key}.se.conv_expand", None, "hard_sigmoid")
            x = layers.Multiply(name=f"{name}_se")([x, gate])
        projection_key = f"{key}.conv_pwl" if has_expansion else f"{key}.conv_pw"
        x = self.apply_conv(x, projection_key, next(norm_keys), None)
        if stride == 1 and x.shape[-1] == inputs.shape[-1]:
            x = layers.Add(name=f"{name}_add")([inputs, x])
        return x

    def apply_conv(
        self, x: Tensor, key: str, norm_key: str | None, activation: str | None, stride: int = 1
    ) -> Tensor:
        kernel = self.weights[f"{key}.weight"]  # (outputs, inputs, height, width)
        if norm_key is None:
            bias = self.weights[f"{key}.bias"]
        else:
            variance = self.weights[f"{norm_key}.running_var"]
            scale = self.weights[f"{norm_key}.weight"] / np.sqrt(variance + _EPSILON)
            bias = (
                self.weights[f"{norm_key}.bias"] - scale * self.weights[f"{norm_key}.running_mean"]
            )
            kernel = kernel * scale[:, None, None, None]
        name, size = key.replace(".", "_"), kernel.shape[-1]
        if stride > 1:  # PyTorch pads both sides equally, and "same" does not.
            x = layers.ZeroPadding2D(size // 2, name=f"{name}_pad")(x)
        options = {
            "kernel_size": size,
            "strides": stride,
            "padding": "valid" if stride > 1 else "same",
            "activation": activation,
            "name": name,
        }
        if key.endswith("conv_dw"):
            layer = layers.DepthwiseConv2D(depthwise_initializer="zeros", **options)
            kernel = kernel.transpose(2, 3, 0, 1)
        else:
            layer = layers.Conv2D(len(kernel), kernel_initializer="zeros", **options)
            kernel = kernel.transpose(2, 3, 1, 0)
        x = layer(x)
        layer.set_weights([kernel, bias])
        return x
