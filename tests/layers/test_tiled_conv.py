from functools import partial

import keras
import numpy as np
import pytest
import tiny
from gradients import compute_value_and_gradients
from hypothesis import example, given, settings
from hypothesis import strategies as st

from keras_rwnn import TiledConv2D
from keras_rwnn.backend import is_cpu_only
from keras_rwnn.layers.normalization import BatchNormalization
from keras_rwnn.layers.tiled.direct import convolve_by_rows, convolve_directly
from keras_rwnn.layers.tiled.fused import convolve_fused
from keras_rwnn.layers.tiled.kernel_selection import select_kernel
from keras_rwnn.layers.tiled.tiling import convolve_tiled


def assert_all_close(actual_arrays, expected_arrays):
    for actual, expected in zip(actual_arrays, expected_arrays, strict=True):
        assert actual.shape == expected.shape
        assert np.abs(actual - expected).max() <= 1e-4 * np.abs(expected).max()


def generate_operands(image_shape, kernel_size, filters):
    rng = np.random.default_rng(0)
    kernel_shape = (kernel_size, kernel_size, image_shape[-1], filters)
    return [rng.normal(size=shape).astype("float32") for shape in (image_shape, kernel_shape)]


@pytest.fixture
def set_processor_flags(monkeypatch):
    def set_flags(*flags):
        monkeypatch.setattr("keras_rwnn.processor.get_processor_flags", lambda: frozenset(flags))
        select_kernel.cache_clear()

    yield set_flags
    select_kernel.cache_clear()


@settings(max_examples=25)
@given(
    st.tuples(st.integers(1, 3), st.integers(1, 21), st.integers(1, 21), st.integers(1, 9)),
    st.sampled_from(
        [(3, 3), (3, 4), (3, 5), (3, 6), (5, 8), (7, 12), (7, 16), (9, 24), (11, 32)],
    ),
    st.sampled_from(["same", "valid"]),
)
@example((1, 7, 5, 234), (3, 4), "same")
@example((2, 8, 4, 9), (3, 4), "same")
@example((2, 4, 4, 9), (3, 4), "valid")
@example((2, 12, 12, 3), (3, 6), "same")
@example((2, 3, 3, 234), (3, 3), "same")
@example((2, 14, 9, 234), (3, 5), "same")
@example((64, 7, 7, 256), (3, 7), "same")
@example((3, 2, 2, 9), (3, 2), "same")
@example((3, 1, 2, 9), (3, 2), "same")
def test_values_and_gradients_match_the_stock_kernel(shape, sizes, padding):
    kernel_size, tile_size = sizes
    if padding == "valid":
        shape = (shape[0], shape[1] + kernel_size - 1, shape[2] + kernel_size - 1, shape[3])
    inputs = generate_operands(shape, kernel_size, filters=5)
    assert_all_close(
        compute_value_and_gradients(lambda x, k: convolve_tiled(x, k, tile_size, padding), inputs),
        compute_value_and_gradients(lambda x, k: keras.ops.conv(x, k, padding=padding), inputs),
    )


@pytest.mark.tensorflow
@settings(max_examples=3)
@given(
    st.tuples(st.integers(3, 18), st.integers(3, 18), st.integers(1, 9)),
    st.sampled_from([(3, 1), (4, 1), (5, 1), (6, 1), (3, 2), (4, 2)]),
    st.sampled_from(["same", "valid"]),
)
@example((1, 9, 7), (4, 1), "same")
@example((7, 6, 7), (7, 1), "same")
@example((9, 6, 7), (3, 1), "valid")
@example((16, 13, 7), (4, 2), "same")
@example((8, 13, 7), (3, 2), "valid")
@example((30, 30, 64), (5, 1), "same")  # Too large to store its patches.
def test_fused_convolution_matches_the_stock_kernel(shape, sizes, padding):
    import tensorflow as tf

    tile_size, stride = sizes
    inputs = generate_operands((3, *shape), 3, filters=5)
    expected = compute_value_and_gradients(
        lambda x, k: keras.ops.conv(x, k, stride, padding), inputs
    )
    upstream = np.random.default_rng(1).normal(size=expected[0].shape).astype("float32")

    def compute_results(*operands):
        outputs = convolve_fused(*operands, tile_size, padding, stride)
        assert outputs.shape.as_list() == [None, *upstream.shape[1:]]
        return [outputs, *tf.gradients(outputs, operands, upstream)]

    specs = tf.TensorSpec((None, *shape)), tf.TensorSpec(inputs[1].shape)
    traced = tf.function(compute_results, autograph=False).get_concrete_function(*specs)
    assert_all_close([result.numpy() for result in traced(*map(tf.constant, inputs))], expected)


@pytest.mark.tensorflow
def test_fused_convolution_has_second_order_gradients():
    import tensorflow as tf

    @tf.function(autograph=False)
    def differentiate_penalty(convolve, images, kernel):
        with tf.GradientTape() as outer_tape:
            outer_tape.watch([images, kernel])
            with tf.GradientTape() as tape:
                tape.watch([images, kernel])
                loss = tf.reduce_sum(convolve(images, kernel) ** 2)
            penalty = sum(tf.reduce_sum(g**2) for g in tape.gradient(loss, [images, kernel]))
        return outer_tape.gradient(penalty, [images, kernel])

    operands = [tf.constant(array) for array in generate_operands((2, 3, 3, 2), 3, filters=2)]
    convolutions = partial(convolve_fused, tile_size=3), partial(keras.ops.conv, padding="same")
    assert_all_close(
        *([x.numpy() for x in differentiate_penalty(f, *operands)] for f in convolutions)
    )


@pytest.mark.tensorflow
@pytest.mark.skipif(not is_cpu_only(), reason="a GPU uses the stock kernel")
def test_compiled_layers_train_inside_a_conditional(set_processor_flags):
    import tensorflow as tf

    set_processor_flags("avx2")
    x = np.random.default_rng(0).normal(size=(96, 8, 8, 170)).astype("float32")
    results = []
    for conv_class, norm_class in (
        (keras.layers.Conv2D, keras.layers.BatchNormalization),
        (TiledConv2D, BatchNormalization),
    ):
        initializer = keras.initializers.GlorotUniform(seed=0)
        conv = conv_class(340, 3, 2, "same", use_bias=False, kernel_initializer=initializer)
        model = keras.Sequential([keras.Input(x.shape[1:]), conv, norm_class()])

        def compute_gradients(x, model=model):
            with tf.GradientTape() as tape:
                tape.watch(x)
                loss = tf.cond(
                    tf.shape(x)[0] > 1,
                    lambda: tf.reduce_sum(tf.sin(model(x, training=True))),
                    lambda: 0.0,
                )
            return tape.gradient(loss, [x, *model.trainable_weights])

        traced = tf.function(compute_gradients, autograph=False).get_concrete_function(
            tf.TensorSpec((None, *x.shape[1:]))
        )
        results.append([gradient.numpy() for gradient in traced(tf.constant(x))])
    assert "XlaOptimizationBarrier" in str(traced.graph.as_graph_def())
    assert_all_close(*results)


@pytest.mark.parametrize(
    ("size", "kernel_size", "strides", "padding"),
    [
        ((4, 5), 1, (1, 1), "same"),
        ((4, 5), 1, (2, 2), "valid"),
        ((1, 1), 3, (1, 1), "same"),
        ((2, 5), 3, (2, 2), "same"),
        ((3, 6), 4, (1, 3), "same"),
        ((16, 17), 15, (1, 1), "valid"),
    ],
)
def test_shapes_that_bypass_onednn_match_the_stock_kernel(
    size, kernel_size, strides, padding, set_processor_flags
):
    set_processor_flags("avx2")
    inputs = generate_operands((2, *size, 3), kernel_size, filters=2)
    assert_all_close(
        compute_value_and_gradients(lambda x, k: convolve_directly(x, k, strides, padding), inputs),
        compute_value_and_gradients(lambda x, k: keras.ops.conv(x, k, strides, padding), inputs),
    )


@pytest.mark.skipif(not is_cpu_only(), reason="a GPU uses the stock kernel")
@pytest.mark.parametrize(
    ("flags", "is_tiled", "tolerance"),
    [
        (("avx2",), True, 0.005),
        (("avx2", "avx512f", "avx512_bf16"), True, 0.025),
        (("avx2", "avx512f", "avx512_bf16", "amx_bf16"), False, 0.005),
    ],
)
def test_bfloat16_layer_stays_close_to_float32(flags, is_tiled, tolerance, set_processor_flags):
    set_processor_flags(*flags)
    layer = TiledConv2D(160, 3, padding="same", use_bias=False, dtype="mixed_bfloat16")
    x = np.random.default_rng(0).normal(size=(64, 4, 4, 160)).astype("float32")
    outputs = layer(x, training=True)
    assert keras.backend.standardize_dtype(outputs.dtype) == "bfloat16"
    assert bool(layer.kernel_for(x.shape)) == is_tiled
    expected = np.asarray(keras.ops.conv(x, layer.kernel, padding="same"))
    errors = np.asarray(keras.ops.cast(outputs, "float32")) - expected
    assert errors.std() < tolerance * expected.std()


@pytest.mark.parametrize(("size", "padding"), [((2, 3), "same"), ((4, 4), "valid")])
def test_karatsuba_tile_rejects_unsupported_feature_maps(size, padding):
    images, kernel = keras.ops.ones((1, *size, 1)), keras.ops.ones((3, 3, 1, 1))
    with pytest.raises(ValueError, match="maps of up to 2x2"):
        convolve_tiled(images, kernel, 2, padding)


@settings(max_examples=8)
@given(st.sampled_from([3, 7]), st.integers(1, 3), st.sampled_from(["same", "valid"]))
def test_convolution_by_rows_matches_the_stock_kernel(kernel_size, filters, padding):
    inputs = generate_operands((2, 9, 8, 4), kernel_size, filters)
    assert_all_close(
        compute_value_and_gradients(lambda x, k: convolve_by_rows(x, k, padding), inputs),
        compute_value_and_gradients(lambda x, k: keras.ops.conv(x, k, padding=padding), inputs),
    )


@pytest.mark.skipif(not is_cpu_only(), reason="a GPU uses the stock kernel")
@pytest.mark.parametrize("jit_compile", [False, True])
@pytest.mark.parametrize(("shape", "kernel_size"), [((31, 32, 24), 9), ((8, 8, 176), 3)])
def test_layer_matches_conv2d_in_fit_and_predict_with_dynamic_batch_size(
    shape, kernel_size, jit_compile, monkeypatch
):
    monkeypatch.setattr("keras_rwnn.layers.tiled.conv.ASSUMED_BATCH_SIZE", 1)
    x = np.random.default_rng(0).normal(size=(65, *shape)).astype("float32")
    results = []
    for layer_class in (keras.layers.Conv2D, TiledConv2D):
        initializer = keras.initializers.GlorotUniform(seed=0)
        layer = layer_class(
            shape[-1],
            kernel_size,
            padding="same",
            activation="tanh",
            kernel_initializer=initializer,
        )
        model = keras.Sequential([keras.Input(shape), layer])
        model.compile(keras.optimizers.SGD(1.0), "mse", jit_compile=jit_compile)
        model.fit(x, x, batch_size=64, shuffle=False, verbose=0)
        results.append([*model.get_weights(), model.predict(x, batch_size=64, verbose=0)])
    for training in (True, False):  # The last batch, of one image, uses the stock kernel.
        assert 1 < layer.kernel_for((None, *shape), training).min_batch_size <= 64
    assert_all_close(*results)


@pytest.mark.tensorflow
def test_eager_gradients_reach_the_variables():
    import tensorflow as tf

    x = tf.Variable(np.random.default_rng(0).normal(size=(8, 12, 12, 192)).astype("float32"))
    results = []
    for layer_class in (keras.layers.Conv2D, TiledConv2D):
        layer = layer_class(
            192, 3, padding="same", kernel_initializer=keras.initializers.HeNormal(0)
        )
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(layer(x, training=True) ** 2)
        gradients = tape.gradient(loss, [x, *layer.weights])
        results.append([gradient.numpy() for gradient in gradients])
    assert bool(layer.kernel_for(tuple(x.shape))) == is_cpu_only()
    assert_all_close(*results)


@pytest.mark.parametrize("flags", [("avx2",), ("avx2", "avx512f")])
@pytest.mark.parametrize(
    ("side", "channels", "expected_tile_size"),
    [(3, 192, 3), (5, 192, 5), (7, 192, 7), (7, 702, 4), (8, 192, 4), (12, 192, 6), (14, 192, 5)],
)
@pytest.mark.parametrize("can_compile", [False, True])
def test_tiles_fit_the_feature_map(
    flags, can_compile, side, channels, expected_tile_size, set_processor_flags
):
    set_processor_flags(*flags)
    selection = select_kernel(
        (side, side, channels), 3, channels, "same", True, can_compile=can_compile
    )
    assert selection.convolve.keywords["tile_size"] == expected_tile_size


@pytest.mark.tensorflow
@pytest.mark.parametrize(
    ("flags", "channels", "can_compile", "is_tiled"),
    [
        (("avx2",), 234, True, True),
        (("avx2",), 24, True, False),
        (("avx2",), 234, False, False),
        (("avx2", "avx512f"), 234, True, False),
    ],
)
def test_only_the_compiled_kernel_tiles_wide_strided_layers(
    flags, channels, can_compile, is_tiled, set_processor_flags
):
    set_processor_flags(*flags)
    selection = select_kernel(
        (16, 16, channels), 3, 3 * channels, "same", True, stride=2, can_compile=can_compile
    )
    assert bool(selection) == is_tiled


def test_only_wide_layers_on_a_cpu_are_tiled():
    wide_shape = (100, 8, 8, 234)
    assert bool(TiledConv2D(234, 3, padding="same").kernel_for(wide_shape)) == is_cpu_only()
    assert TiledConv2D(16, 3, padding="same").kernel_for((100, 8, 8, 16)) is None
    assert TiledConv2D(702, 3, padding="same").kernel_for((1, 4, 4, 702)) is None
    assert TiledConv2D(234, 3).kernel_for((100, 9, 2, 234)) is None  # The output is empty.
    assert TiledConv2D(234, 3, padding="same").kernel_for((100, None, None, 234)) is None
    for options in (
        {"strides": 3},
        {"dilation_rate": 2},
        {"groups": 2},
        {"dtype": "mixed_float16"},
        {"kernel_size": 4},
        {"kernel_size": 1},
        {"kernel_size": (3, 5)},
    ):
        assert TiledConv2D(234, **{"kernel_size": 3, **options}).kernel_for(wide_shape) is None


@pytest.mark.parametrize("size", [(1, 1), (2, 1), (2, 2), (2, 3), (3, 3)])
def test_wide_layers_on_tiny_maps_match_the_stock_kernel(size):
    x = np.random.default_rng(0).normal(size=(64, *size, 320)).astype("float32")
    layer = TiledConv2D(320, 3, padding="same")
    actual = tiny.compute_outputs(layer, x, training=True)
    assert_all_close([actual], [np.asarray(keras.ops.conv(x, layer.kernel, padding="same"))])
    assert layer.kernel_for(x.shape) or size != (2, 2) or not is_cpu_only()


def test_overridden_convolution_op_is_used():
    class DoubledConv2D(TiledConv2D):
        def convolution_op(self, inputs, kernel):
            return super().convolution_op(inputs, 2 * kernel)

    layer, x = DoubledConv2D(192, 3, padding="same"), np.ones((16, 8, 8, 192), "float32")
    actual = tiny.compute_outputs(layer, x, training=True)
    assert_all_close([actual], [2 * np.asarray(keras.ops.conv(x, layer.kernel, padding="same"))])


@pytest.mark.tensorflow
@pytest.mark.filterwarnings("error:.*sparse")
def test_exported_layer_has_gradients_at_any_batch_size(tmp_path):
    import tensorflow as tf

    x = tf.random.stateless_normal((32, 11, 10, 256), (0, 0))
    model = keras.Sequential([keras.Input(x.shape[1:]), TiledConv2D(256, 3, padding="same")])
    model(x[:1])
    model.export(tmp_path / "model", verbose=False)
    loaded, kernel = tf.saved_model.load(str(tmp_path / "model")), model.layers[0].kernel
    if is_cpu_only():
        assert 1 < model.layers[0].kernel_for((None, *x.shape[1:]), False).min_batch_size <= len(x)
    for batch in (x, x[:1]):
        assert_all_close(
            compute_value_and_gradients(loaded.serve, [batch]),
            compute_value_and_gradients(
                lambda x: keras.ops.conv(x, kernel, padding="same"), [batch]
            ),
        )
