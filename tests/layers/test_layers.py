from functools import partial

import keras
import numpy as np
import pytest
import tiny
from gradients import compute_value_and_gradients

from keras_rwnn import TiledConv2D
from keras_rwnn.layers.dropout import Dropout
from keras_rwnn.layers.ensemble import Combine
from keras_rwnn.layers.normalization import BatchNormalization
from keras_rwnn.layers.regularizers import KernelDecay
from keras_rwnn.layers.weighted_sum import WeightedSum


@pytest.mark.parametrize("policy", ["float32", "mixed_bfloat16"])
@pytest.mark.parametrize(
    ("create_layer", "input_count"),
    [
        (partial(TiledConv2D, 8, 3, padding="same", kernel_regularizer=KernelDecay()), 1),
        (BatchNormalization, 1),
        (partial(Dropout, 0.5), 1),
        (partial(WeightedSum, 1, "a", [3, "b"]), 2),
        (partial(Combine, "stack"), 2),
    ],
)
def test_layer_contract(create_layer, input_count, policy, tmp_path):
    layer, inputs = create_layer(dtype=policy), keras.Input((5, 5, 8))
    model = keras.Model(inputs, layer([inputs, inputs * 2] if input_count > 1 else inputs))
    tiny.randomize_weights(model, 0)
    x = np.random.default_rng(0).random((2, 5, 5, 8), "float32")
    assert model(x, training=True).shape == (2, *model.output_shape[1:])
    assert keras.backend.standardize_dtype(model(x).dtype) == layer.compute_dtype
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert loaded.layers[-1].get_config() == layer.get_config()
    expected = tiny.compute_outputs(model, x).astype("float32")
    np.testing.assert_array_equal(tiny.compute_outputs(loaded, x).astype("float32"), expected)


@pytest.mark.tensorflow
@pytest.mark.parametrize("input_count", [1, 2, 5])
def test_traced_weighted_sum_has_the_same_values_and_gradients_in_training(input_count):
    import tensorflow as tf

    rng = np.random.default_rng(0)
    upstream, *inputs = tf.constant(rng.normal(size=(input_count + 1, 3, 8, 9, 10)), "float32")
    layer = WeightedSum(0, "node", range(input_count))
    layer.build([x.shape for x in inputs])
    layer.edge_weights.assign(np.linspace(0, 1.5, input_count + 1)[-input_count:])

    def compute_results(training, *inputs):
        outputs = layer(list(inputs), training=training)
        assert outputs.shape.as_list() == [None, 8, 9, 10]
        return [outputs, *tf.gradients(outputs, [layer.edge_weights.value, *inputs], upstream)]

    specs = [tf.TensorSpec((None, 8, 9, 10))] * input_count
    fused, plain = (
        tf.function(partial(compute_results, training), specs, autograph=False)(*inputs)
        for training in (True, False)
    )
    for actual, expected in zip(fused, plain, strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-5)


@pytest.mark.tensorflow
def test_batch_norm_predicts_with_an_unknown_channel_count():
    import tensorflow as tf

    layer, x = BatchNormalization(epsilon=3.0), np.ones((1, 2, 2, 8), "float32")
    layer.build(x.shape)
    predict = tf.function(lambda x: layer(x), [tf.TensorSpec([None] * 4)], autograph=False)
    np.testing.assert_allclose(predict(x), x / 2, rtol=1e-6)


def test_weighted_sum_matches_equation_2():
    layer, inputs = WeightedSum(0, 2, [0, 1]), [np.array([[1.0, 2]]), np.array([[10.0, 20]])]
    layer.build([(1, 2)] * 2)
    layer.set_weights([np.array([2, 0.5])])
    np.testing.assert_allclose(tiny.compute_outputs(layer, inputs), [[7, 14]])


@pytest.mark.parametrize("shape", [(4, 5, 5, 16), (4, 5, 5, 7), (3, 9, 9, 7), (1, 1, 1, 8), (6, 8)])
@pytest.mark.parametrize("training", [True, False])
def test_batch_norm_matches_the_stock_layer(shape, training):
    x = np.random.default_rng(0).normal(3, 2, shape).astype("float32")
    results = []
    for layer in (BatchNormalization(momentum=0.5), keras.layers.BatchNormalization(momentum=0.5)):
        model = keras.Sequential([keras.Input(shape[1:]), layer])
        tiny.randomize_weights(model, 0)
        state = [variable.value for variable in layer.non_trainable_variables]

        def normalize_batch(x, gamma, beta, layer=layer, state=state):
            return layer.stateless_call([gamma, beta], state, x, training=training)[0]

        gradients = compute_value_and_gradients(normalize_batch, [x, *layer.get_weights()[:2]])
        model(x, training=training)
        results.append([*gradients, *layer.get_weights()])
    for actual, expected in zip(*results, strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("shape", [(50, 9, 9, 33), (999, 101)])
def test_dropout_matches_its_rate_preserves_the_mean_and_resamples(shape):
    layer, ones = Dropout(0.1, seed=0), np.ones(shape, "float32")
    first, second = (tiny.compute_outputs(layer, ones, training=True) for _ in range(2))
    assert np.mean(first == 0) == pytest.approx(0.1, abs=0.005)
    np.testing.assert_allclose(first[first > 0], 1 / 0.9, rtol=1e-4)
    assert np.mean((first == 0) & (second == 0)) == pytest.approx(0.01, abs=0.002)
    np.testing.assert_array_equal(tiny.compute_outputs(layer, ones), ones)


def test_dropout_masks_are_uncorrelated():
    layer = Dropout(0.5, seed=0)
    ones = np.ones((64, 8, 8, 64), "float32")
    signs = np.stack([tiny.compute_outputs(layer, ones, training=True) - 1 for _ in range(4)])
    for axis in range(signs.ndim):
        for lag in (1, 2):
            products = signs * np.roll(signs, lag, axis)
            assert abs(products.mean()) < 6 / np.sqrt(signs.size)
    assert signs.mean(axis=(0, 1)).std() == pytest.approx(1 / 16, rel=0.05)


def test_dropout_gradient_uses_the_forward_mask():
    layer, x = Dropout(0.5, seed=0), np.full((3, 9, 9, 9), 3, "float32")
    layer.build(x.shape)
    state = [variable.value for variable in layer.non_trainable_variables]
    _, upstream = compute_value_and_gradients(lambda x: x * 1, [x])
    value, gradient = compute_value_and_gradients(
        lambda x: layer.stateless_call([], state, x, training=True)[0], [x]
    )
    assert set(np.unique(value)) == {0, 6}
    np.testing.assert_allclose(gradient, upstream * value / 3, rtol=1e-6)


def test_kernel_decay_is_the_l2_penalty():
    value, gradient = compute_value_and_gradients(KernelDecay(0.5), [np.array([3, -4], "float32")])
    assert value == 12.5
    assert gradient[0] / gradient[1] == pytest.approx(-0.75)


@pytest.mark.skipif(keras.backend.backend() != "jax", reason="needs the JAX backend")
@pytest.mark.parametrize(
    "create_layer", [lambda: Dropout(0.5), lambda: TiledConv2D(192, 3, padding="same")]
)
def test_layers_support_jax_transformations_in_training(create_layer):
    import jax

    layer, x = create_layer(), np.ones((8, 12, 12, 192), "float32")
    layer.build(x.shape)
    state = [variable.value for variable in layer.non_trainable_variables]

    def sum_outputs(x, weights, state):
        return layer.stateless_call(weights, state, x, training=True)[0].sum()

    weights = [variable.value for variable in layer.trainable_variables]
    gradient = jax.grad(jax.jit(jax.checkpoint(sum_outputs)))(x, weights, state)
    _, directional_derivative = jax.jvp(lambda x: sum_outputs(x, weights, state), (x,), (x,))
    assert float(directional_derivative) == pytest.approx(float(gradient.sum()), rel=1e-3)


@pytest.mark.tensorflow
def test_varying_shapes_log_no_retracing_and_dropout_accepts_a_variable_rate(caplog):
    import tensorflow as tf

    for width in range(9, 16):
        x = np.random.default_rng(0).normal(size=(2, 8, 8, width)).astype("float32")
        Dropout(0.5)(BatchNormalization()(x, training=True), training=True)
    assert "retracing" not in caplog.text
    layer = Dropout(0.1, seed=0)
    layer.rate = tf.Variable(0.5)
    assert np.mean(layer(x, training=True) == 0) == pytest.approx(0.5, abs=0.05)
