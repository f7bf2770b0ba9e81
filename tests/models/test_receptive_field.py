from dataclasses import replace

import keras
import numpy as np
import pytest
from keras import layers

from keras_rwnn.models.receptive_field import create_segmenter, measure_tiling

pytestmark = pytest.mark.jax


def build_stack(*stack, size=(None, None)):
    return keras.Sequential([keras.Input((*size, 1)), *stack])


def create_conv(kernel_size=3, layer_class=layers.Conv2D, **options):
    options = {"padding": "same", "kernel_initializer": "ones", **options}
    return layer_class(1, kernel_size, **options)


def build_branched_model():
    inputs = keras.Input((None, None, 1))
    shared_conv = create_conv()
    skip = shared_conv(inputs * 0.5)
    encoder = build_stack(layers.AveragePooling2D(2), create_conv(5), layers.UpSampling2D())
    x = layers.Concatenate()([skip, shared_conv(encoder(skip))])
    return keras.Model(inputs, layers.BatchNormalization()(create_conv(1)(x)))


def build_strided_stack(stride, *upsampling):
    return build_stack(create_conv(strides=stride), create_conv(), *upsampling)


MODELS = {
    "dilated": (1, lambda: build_stack(create_conv(dilation_rate=3), create_conv(4))),
    "branched": (2, build_branched_model),
    "transposed 2": (
        2,
        lambda: build_strided_stack(2, create_conv(2, layers.Conv2DTranspose, strides=2)),
    ),
    "transposed 5": (
        2,
        lambda: build_strided_stack(2, create_conv(5, layers.Conv2DTranspose, strides=2)),
    ),
    "bilinear": (
        3,
        lambda: build_strided_stack(3, layers.UpSampling2D(3, interpolation="bilinear")),
    ),
    "shifted": (
        1,
        lambda: build_stack(
            layers.ZeroPadding2D(((5, 0), (5, 0))),
            create_conv(padding="valid"),
            layers.Cropping2D(((1, 2), (1, 2))),
        ),
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_margin_covers_the_response_to_an_impulse(name):
    stride, build_model = MODELS[name]
    model = build_model()
    tiling = measure_tiling(model)
    positions = 24 + np.arange(stride)
    impulses = np.zeros((stride, 48, 48, 1), np.float32)
    impulses[np.arange(stride), positions, positions] = 1
    image_indices, rows, _, _ = np.nonzero(keras.ops.convert_to_numpy(model(impulses)) > 1e-4)
    radius = np.abs(rows - positions[image_indices]).max()
    assert (tiling.stride, tiling.is_exact) == (stride, True)
    assert radius <= tiling.margin <= radius + stride


def test_tiled_masks_equal_the_model_on_the_entire_image():
    model, rng = build_branched_model(), np.random.default_rng(0)
    for weight in model.trainable_weights:
        weight.assign(rng.normal(size=weight.shape))
    image = rng.integers(256, size=(70, 90, 1), dtype=np.uint8)
    scores = keras.ops.convert_to_numpy(model(image[None].astype(np.float32)))[0, ..., 0]
    threshold = float(np.median(scores))
    tiling = replace(measure_tiling(model), tile_size=(32, 32))
    segmenter = create_segmenter(model, tiling=tiling, threshold=threshold)
    (mask,) = segmenter.segment([(image, (70, 90))])
    is_decided = np.abs(scores - threshold) > 1e-4 * scores.std()
    np.testing.assert_array_equal(mask[is_decided], (scores > threshold)[is_decided])


@pytest.mark.parametrize(
    "apply_layer",
    [
        lambda x: layers.GroupNormalization(1)(x),
        lambda x: layers.LayerNormalization(axis=(1, 2, 3))(x),
        lambda x: layers.Multiply()([x, layers.GlobalAveragePooling2D(keepdims=True)(x)]),
        lambda x: x - keras.ops.mean(x, axis=(1, 2), keepdims=True),
        lambda x: layers.Lambda(keras.ops.flip, output_shape=x.shape[1:])(x),
    ],
)
def test_a_model_that_may_see_the_entire_image_has_no_exact_tiling(apply_layer):
    inputs = keras.Input((32, 32, 1))
    assert not measure_tiling(keras.Model(inputs, apply_layer(inputs))).is_exact


def test_tile_size_is_the_fixed_input_size_or_shrinks_with_the_width():
    fixed = measure_tiling(build_stack(create_conv(), size=(24, 32)))
    assert (fixed.tile_size, fixed.is_fixed, fixed.is_exact) == ((24, 32), True, True)
    narrow, wide = (measure_tiling(build_stack(layers.Dense(width))) for width in (4, 256))
    assert wide.tile_size < narrow.tile_size


def test_measuring_leaves_the_model_unchanged():
    model = build_branched_model()
    config = model.get_config()
    measure_tiling(model)
    assert model.get_config() == config


def test_a_classifier_is_rejected():
    with pytest.raises(ValueError, match=r"scores for each pixel.*returns \(None, 1\)"):
        measure_tiling(build_stack(layers.GlobalMaxPooling2D()))
