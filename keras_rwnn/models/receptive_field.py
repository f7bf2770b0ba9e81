"""The stride and receptive field of a segmentation model, which determine its tiling."""

import math
from dataclasses import replace
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import layers, tree

from keras_rwnn.backend import translate_out_of_memory
from keras_rwnn.data.mask_encoding import MaskEncoding
from keras_rwnn.data.tiled_prediction import (
    SegmentationSpec,
    Segmenter,
    Tiling,
)
from keras_rwnn.distribution import count_replicas
from keras_rwnn.layers.ensemble import Combine, FixedMember
from keras_rwnn.layers.weighted_sum import WeightedSum
from keras_rwnn.models.cloning import has_graph
from keras_rwnn.models.merge.layer_types import ACTIVATION_LAYERS, REGULARIZATION_LAYERS
from keras_rwnn.processor import get_min_tensorflow_batch_size
from keras_rwnn.progress import suppress_retracing_warnings

_MAX_FEATURE_MAP_VALUES = 3 * 2**23  # 96 MiB for each tile. Several maps are in memory at once.
_MIN_TILE_SIDE, _PREFERRED_TILE_SIDE, _MAX_TILE_SIDE = 256, 1024, 1536
_MIN_MARGINS_PER_TILE = 3
_WINDOW_LAYERS = (
    *(layers.Conv2D, layers.DepthwiseConv2D, layers.SeparableConv2D),
    *(layers.AveragePooling2D, layers.MaxPooling2D),
)
# These mix no positions, unless their `axis` includes the rows or columns.
_POINTWISE_LAYERS = (
    *ACTIVATION_LAYERS,
    *REGULARIZATION_LAYERS,
    *(layers.Add, layers.Average, layers.Concatenate, layers.Maximum, layers.Minimum),
    *(layers.Multiply, layers.Subtract, layers.Dense, layers.Identity, layers.Rescaling),
    *(layers.BatchNormalization, layers.LayerNormalization, layers.Normalization),
    *(layers.RMSNormalization, layers.UnitNormalization, Combine, WeightedSum),
)
_INTERPOLATION_RADII = {"nearest": 0, "bilinear": 1, "bicubic": 2, "lanczos3": 3, "lanczos5": 5}


class _Field(NamedTuple):
    """Position i of a tensor depends on the input pixels i * step - before to i * step + after.

    Each field has a value for the rows and one for the columns.
    """

    step: np.ndarray
    before: np.ndarray
    after: np.ndarray


def measure_tiling(model: keras.Model) -> Tiling:
    """Return the tiling of `model` from its graph, without running it.

    The tiling is not exact if an output may depend on distant pixels, as with global pooling,
    per-image normalization, custom layers and subclassed models.
    """
    height, width, _ = _get_input_shape(model)
    default_tiling = Tiling.from_input_size(height, width)
    if not has_graph(model):
        return default_tiling
    tracer = _FieldTracer()
    (field,) = tracer.trace_model(model, [_Field(np.ones(2), np.zeros(2), np.zeros(2))])
    stride, margin = tracer.stride, math.ceil(max(*field.before, *field.after, 0))
    if not tracer.is_exact:
        stride, margin = math.lcm(stride, default_tiling.stride), max(margin, default_tiling.margin)
    if default_tiling.is_fixed:
        size = default_tiling.tile_size
    else:
        side = math.isqrt(int(_MAX_FEATURE_MAP_VALUES / tracer.max_values_per_pixel))
        side = min(max(side, _MIN_TILE_SIDE), _PREFERRED_TILE_SIDE)
        side = min(max(side, _MIN_MARGINS_PER_TILE * margin), _MAX_TILE_SIDE)
        size = (math.ceil(side / stride) * stride,) * 2
    max_margin = min(size) // _MIN_MARGINS_PER_TILE
    return Tiling(
        min(stride, *size),
        min(margin, max_margin),
        size,
        default_tiling.is_fixed,
        tracer.is_exact and margin <= max_margin,
    )


def create_segmenter(model: keras.Model, **spec_fields: Any) -> Segmenter:
    """Return a segmenter for `model`. `spec_fields` are further fields of `SegmentationSpec`."""
    spec = SegmentationSpec(_get_input_shape(model)[2] or 3, measure_tiling(model))
    if has_graph(model) and len(model.outputs[0].shape) == 4:
        spec = replace(spec, encoding=MaskEncoding.from_class_count(model.outputs[0].shape[-1]))

    def predict_batch(images: np.ndarray) -> np.ndarray:
        with translate_out_of_memory(), suppress_retracing_warnings():
            if count_replicas(model) > 1:  # `predict_on_batch` would repeat the batch.
                return np.asarray(model(images, training=False))
            return model.predict_on_batch(images)

    is_tensorflow = keras.backend.backend() == "tensorflow"
    min_batch_size = get_min_tensorflow_batch_size() if is_tensorflow else 1
    return Segmenter(predict_batch, replace(spec, **spec_fields), min_batch_size)


def _get_input_shape(model: keras.Model) -> tuple[int | None, ...]:
    if has_graph(model):
        shapes = [tensor.shape for tensor in model.inputs]
        is_valid = len(shapes) == len(model.outputs) == 1 and len(model.outputs[0].shape) > 2
    else:
        # A subclassed model records the size of its first batch, but usually accepts any size.
        build_shape = (model.get_build_config() or {}).get("input_shape", ())
        shapes = [(None, None, None, *build_shape[3:])]
        is_valid = True
    shape = tuple(shapes[0][1:])
    if not is_valid or len(shape) != 3 or shape[2] not in (1, 3) or shape[:2].count(None) == 1:
        outputs = f" and returns {model.output_shape}" if has_graph(model) else ""
        raise ValueError(
            "A segmentation model must be built, take one input of (None, height, width, 1 or 3) "
            "whose height and width are both fixed or both None, and return scores for each "
            f"pixel, but {model.name} takes {', '.join(map(str, shapes))}{outputs}."
        )
    return shape


class _FieldTracer:
    """Propagates receptive fields through a graph, and records its stride and widest tensor."""

    def __init__(self) -> None:
        self.stride = 1
        self.max_values_per_pixel = 1.0
        self.is_exact = True

    def trace_model(self, model: keras.Model, input_fields: list[_Field]) -> list[_Field]:
        """Return the field of each output of `model`."""
        inputs = [keras.Input(batch_shape=x.shape, dtype=x.dtype) for x in model.inputs]
        fields = dict(zip(map(id, inputs), input_fields, strict=True))

        def trace_call(operation: keras.Operation, *args: Any, **kwargs: Any) -> Any:
            tensors = [x for x in tree.flatten((args, kwargs)) if isinstance(x, keras.KerasTensor)]
            argument_fields = [fields[id(tensor)] for tensor in tensors]
            outputs = _SymbolicCall(operation)(*args, **kwargs)
            output_tensors = tree.flatten(outputs)
            if isinstance(operation, FixedMember):
                operation = operation.model
            if has_graph(operation):
                output_fields = self.trace_model(operation, argument_fields)
            else:
                field = self._trace_operation(operation, argument_fields, tensors, output_tensors)
                output_fields = [field] * len(output_tensors)
            fields.update(zip(map(id, output_tensors), output_fields, strict=True))
            return outputs

        traced_model = keras.models.clone_model(
            keras.Model(model.inputs, model.outputs),
            inputs,
            clone_function=lambda operation: operation,
            call_function=trace_call,
        )
        return [fields[id(tensor)] for tensor in traced_model.outputs]

    def _trace_operation(
        self,
        operation: keras.Operation,
        fields: list[_Field],
        inputs: list[Any],
        outputs: list[Any],
    ) -> _Field:
        joined_field = _Field(*np.max(fields, axis=0))
        field = _apply_spatial_layer(operation, joined_field)
        if field is None:
            field = joined_field
            self.is_exact &= _is_pointwise(operation, inputs, outputs)
        self.stride = math.lcm(self.stride, *np.ceil(field.step).astype(int).tolist())
        for tensor in outputs:
            if len(tensor.shape) == 4 and tensor.shape[1:3] != (1, 1):
                values_per_pixel = (tensor.shape[-1] or 1) / field.step.prod()
                self.max_values_per_pixel = max(self.max_values_per_pixel, values_per_pixel)
        return field


class _SymbolicCall(keras.Operation):
    """Returns tensors like the outputs of `operation`, without adding a node to it."""

    def __init__(self, operation: keras.Operation) -> None:
        super().__init__()
        self._compute_specs = operation.compute_output_spec

    def compute_output_spec(self, *args: Any, **kwargs: Any) -> Any:
        specs = self._compute_specs(*args, **kwargs)
        return tree.map_structure(lambda x: keras.KerasTensor(x.shape, x.dtype), specs)


def _apply_spatial_layer(layer: keras.Operation, field: _Field) -> _Field | None:
    """Return the field after `layer`, or None unless it is a known layer that moves pixels."""
    step, before, after = field
    if getattr(layer, "data_format", None) != "channels_last":
        return None
    if isinstance(layer, (*_WINDOW_LAYERS, layers.Conv2DTranspose)):
        window = np.array(getattr(layer, "kernel_size", None) or layer.pool_size)
        extent = (window - 1) * getattr(layer, "dilation_rate", 1)
        strides = np.array(layer.strides)
        padding = np.maximum(extent + 1 - strides, 0) // 2 * (layer.padding == "same")
        if isinstance(layer, layers.Conv2DTranspose):
            step = step / strides
            return _Field(step, before + (extent - padding) * step, after + padding * step)
        return _Field(step * strides, before + padding * step, after + (extent - padding) * step)
    if isinstance(layer, layers.UpSampling2D):
        new_step, radius = step / layer.size, _INTERPOLATION_RADII[layer.interpolation] * step
        return _Field(new_step, before + step - new_step + radius, after + radius)
    if isinstance(layer, layers.ZeroPadding2D):
        shift = np.array(layer.padding)[:, 0] * step
        return _Field(step, before + shift, after - shift)
    if isinstance(layer, layers.Cropping2D):
        shift = np.array(layer.cropping)[:, 0] * step
        return _Field(step, before - shift, after + shift)
    return None


def _is_pointwise(operation: keras.Operation, inputs: list[Any], outputs: list[Any]) -> bool:
    shapes = {(len(tensor.shape), *tensor.shape[1:3]) for tensor in (*inputs, *outputs)}
    if len(shapes) > 1 or len(inputs[0].shape) != 4:
        return False
    axes = tree.flatten(getattr(operation, "axis", -1))
    if not {*axes} <= {-1, 3, None}:
        return False
    if isinstance(operation, keras.Layer):
        return isinstance(operation, _POINTWISE_LAYERS)
    # These functions of `keras.ops` can move pixels without changing an unknown size.
    name = type(operation).__name__
    return not any(word in name for word in ("Conv", "Pool", "Resize", "Pad", "Transpose", "Flip"))
