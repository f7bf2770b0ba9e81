import keras
import numpy as np
import pytest
import tiny
from hypothesis import given, settings
from hypothesis import strategies as st

import keras_rwnn as rwnn
from keras_rwnn.training.optimizers import orthogonalize_matrix

X, Y = tiny.make_data()


def orthogonalize_by_svd(matrix):
    """Apply three Newton-Schulz steps to the singular values of `matrix`."""
    left, values, right = np.linalg.svd(matrix.astype("float64"), full_matrices=False)
    values /= np.linalg.norm(values)
    for _ in range(3):
        values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
    return left * values @ right


@settings(max_examples=25)
@given(st.integers(1, 40), st.integers(1, 40), st.integers(-4, 4))
def test_orthogonalization_matches_svd_at_any_scale(rows, columns, power):
    matrix = np.random.default_rng(rows).normal(size=(rows, columns)).astype("float32")
    actual = orthogonalize_matrix(keras.ops.convert_to_tensor(matrix * 10.0**power), 0.5)
    np.testing.assert_allclose(actual, 0.5 * orthogonalize_by_svd(matrix), atol=1e-3)


def test_kernels_step_orthogonally_and_other_weights_as_in_sgd():
    rng = np.random.default_rng(0)
    kernel, dense = (rng.normal(size=shape).astype("float32") for shape in ((3, 3, 2, 4), (5, 3)))
    muon_variables, sgd_variables = (
        [keras.Variable(kernel), keras.Variable(dense)],
        [keras.Variable(dense)],
    )
    muon = rwnn.ConvMuon(0.2, 0.8, kernel_step=0.5, kernel_decay=0.3)
    sgd, velocity = keras.optimizers.SGD(0.2, 0.8, nesterov=True), 0
    for _ in range(3):
        gradients = [rng.normal(size=weight.shape).astype("float32") for weight in muon_variables]
        muon.apply(list(map(keras.ops.convert_to_tensor, gradients)), muon_variables)
        sgd.apply([keras.ops.convert_to_tensor(gradients[1])], sgd_variables)
        velocity = 0.8 * velocity + gradients[0]
        step = orthogonalize_by_svd((0.8 * velocity + gradients[0]).reshape(18, 4))
        kernel = 0.97 * kernel - 0.1 * step.reshape(kernel.shape)
    np.testing.assert_allclose(muon_variables[0].numpy(), kernel, atol=1e-4)
    np.testing.assert_array_equal(muon_variables[1].numpy(), sgd_variables[0].numpy())


@pytest.mark.tensorflow
@pytest.mark.parametrize("nesterov", [True, False])
def test_traced_steps_equal_eager_steps(nesterov):
    import tensorflow as tf

    rng, results = np.random.default_rng(0), []
    shapes = [(3, 3, 2, 4), (3, 3, 2, 4), (5, 3), (4, 2)]
    gradients = [tf.constant(rng.normal(size=shape), "float32") for shape in shapes]
    gradients[-1] = tf.IndexedSlices(gradients[-1], tf.constant([1, 1, 0, 3]), tf.constant([4, 2]))
    for is_traced in (False, True):
        variables = [keras.Variable(np.ones(shape, "float32")) for shape in shapes]
        optimizer = rwnn.ConvMuon(0.2, 0.8, nesterov)
        optimizer.build(variables)
        apply_gradients = tf.function(optimizer.apply) if is_traced else optimizer.apply
        for _ in range(2):
            apply_gradients(gradients)
        results.append([variable.numpy() for variable in (*variables, *optimizer.variables)])
    for actual, expected in zip(*results, strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_a_kernel_without_gradient_only_decays():
    """The new nodes of a larger member have none after a transfer."""
    kernel = keras.Variable(np.ones((3, 3, 2, 4), "float32"))
    rwnn.ConvMuon(0.1).apply([keras.ops.zeros(kernel.shape)], [kernel])
    np.testing.assert_allclose(kernel.numpy(), 1 - 0.04 * 0.1, rtol=1e-6)


def build_small_model(optimizer):
    layers = [keras.layers.Conv2D(3, 3), keras.layers.GlobalAveragePooling2D()]
    model = keras.Sequential([keras.Input(tiny.SHAPE), *layers, keras.layers.Softmax()])
    model.compile(optimizer, tiny.LOSS)
    return model


def test_loaded_model_continues_training_identically(tmp_path):
    model = build_small_model(rwnn.ConvMuon(0.05, kernel_step=0.2, kernel_decay=0.5))
    model.train_on_batch(X, Y)
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    for trained_model in (model, loaded):
        trained_model.train_on_batch(X, Y)
    np.testing.assert_array_equal(loaded.get_weights()[0], model.get_weights()[0])


def test_one_cycle_spans_all_turns_of_each_member():
    chain, rates = rwnn.Chain([build_small_model("sgd"), build_small_model("sgd")]), [[], []]

    def create_callbacks(member):
        def record_rate(batch, logs):
            rates[member].append(float(recorder.model.optimizer.learning_rate))

        recorder = keras.callbacks.LambdaCallback(on_train_batch_begin=record_rate)
        return [rwnn.callbacks.OneCycle(0.6, warmup=0.25), recorder]

    method = rwnn.methods.Independent(interval=1)
    chain.fit(X[:8], Y[:8], 2, epochs=2, method=method, callbacks=create_callbacks, verbose=0)
    expected = [0.15, 0.45, 0.55, 0.45, 0.35, 0.25, 0.15, 0.05]
    np.testing.assert_allclose(rates, [expected] * 2, rtol=1e-6)
    assert chain.histories[0].history["learning_rate"] == pytest.approx([0.45, 0.05])


def test_one_cycle_resumes_at_initial_epoch():
    cycle = rwnn.callbacks.OneCycle(1.0, warmup=0)
    cycle.set_model(model := build_small_model("sgd"))
    cycle.set_params({"epochs": 10, "steps": 1234})
    cycle.on_epoch_begin(7)
    cycle.on_train_batch_begin(617)
    assert float(model.optimizer.learning_rate) == pytest.approx(0.25, abs=0.002)


@pytest.mark.parametrize(
    ("create_object", "message"),
    [
        (lambda: rwnn.ConvMuon(momentum=0.0), "momentum=0.0"),
        (lambda: rwnn.ConvMuon(kernel_step=-1), "kernel_step=-1"),
        (lambda: rwnn.callbacks.OneCycle(0), "peak=0"),
        (lambda: rwnn.callbacks.OneCycle(warmup=1), "warmup=1"),
    ],
)
def test_invalid_settings_are_rejected(create_object, message):
    with pytest.raises(ValueError, match=message):
        create_object()


@pytest.mark.parametrize(
    ("layer_class", "arguments", "name", "output_axes"),
    [
        (keras.layers.DepthwiseConv2D, {}, None, (2, 3)),
        (keras.layers.DepthwiseConv2D, {}, "custom", (2, 3)),
        (keras.layers.DepthwiseConv2D, {"depth_multiplier": 2}, None, (2, 3)),
        (keras.layers.DepthwiseConv2D, {"depth_multiplier": 2}, "in_chain", (2, 3)),
        (keras.layers.SeparableConv2D, {"filters": 4, "depth_multiplier": 2}, "custom", (2, 3)),
        (keras.layers.Conv2DTranspose, {"filters": 4}, None, (2,)),
        (keras.layers.Conv2DTranspose, {"filters": 4}, "in_chain", (2,)),
        (keras.layers.Conv2D, {"filters": 4, "groups": 2}, None, (3,)),
        (keras.layers.Conv2D, {"filters": 1}, None, (3,)),
        (keras.layers.Conv2D, {"filters": 1}, "in_chain", (3,)),
    ],
)
def test_step_orthogonalizes_one_row_per_output_channel(layer_class, arguments, name, output_axes):
    layer = layer_class(kernel_size=3, name=name, **arguments)
    model = keras.Sequential([keras.Input((4, 4, 6)), layer])
    optimizer = rwnn.ConvMuon(1.0, kernel_step=1.0, kernel_decay=0)
    if name == "in_chain":
        rwnn.Chain([model]).compile(lambda: optimizer, "mse")
    kernel = layer.weights[0]
    kernel.assign(np.zeros(kernel.shape))
    gradient = np.random.default_rng(0).normal(size=kernel.shape).astype("float32")
    optimizer.apply([keras.ops.array(gradient)], [kernel])

    def convert_to_matrix(array):
        rows = np.moveaxis(array, output_axes, range(len(output_axes)))
        return rows.reshape(np.prod(rows.shape[: len(output_axes)]), -1)

    left, values, right = np.linalg.svd(convert_to_matrix(gradient), full_matrices=False)
    values /= np.linalg.norm(values)
    for _ in range(3):
        values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
    np.testing.assert_allclose(convert_to_matrix(-kernel.numpy()), left * values @ right, atol=1e-3)
