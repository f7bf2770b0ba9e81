"""The real MirroredStrategy, on two GPUs where there are two, or else on two logical CPUs."""

from contextlib import nullcontext

import distillation
import keras
import numpy as np
import pytest
import tensorflow as tf
import tiny
from PIL import Image

import keras_rwnn as rwnn
from keras_rwnn.backend import use_dtype_policy
from keras_rwnn.distribution import count_replicas, get_mirrored_strategy, get_strategy_scope
from keras_rwnn.layers.dropout import Dropout
from keras_rwnn.runs.segmentation import SegmentationTask
from keras_rwnn.training.compilation import build_optimizers

DEVICE_TYPE = "GPU" if len(tf.config.list_physical_devices("GPU")) > 1 else "CPU"
if DEVICE_TYPE == "GPU":
    tf.config.set_visible_devices(tf.config.list_physical_devices("GPU")[:2], "GPU")
else:
    tf.config.set_visible_devices([], "GPU")
    logical_devices = [tf.config.LogicalDeviceConfiguration()] * 2
    tf.config.set_logical_device_configuration(
        tf.config.list_physical_devices("CPU")[0], logical_devices
    )
STRATEGY = get_mirrored_strategy()


def assert_replicas_agree(model):
    for weight in model.weights:
        np.testing.assert_array_equal(*STRATEGY.experimental_local_results(weight.value))


@pytest.fixture(scope="module")
def chain_pair():
    """Return a single-device chain, an identical mirrored chain, and their initial values."""
    single_device = tiny.make_chain(dropout=0)
    with STRATEGY.scope():
        mirrored = tiny.make_chain(dropout=0)
    build_optimizers(members := [*single_device, *mirrored])
    variables = [v for member in members for v in (*member.variables, *member.optimizer.variables)]
    return single_device, mirrored, [(variable, variable.numpy()) for variable in variables]


@pytest.fixture
def untrained_chains(chain_pair):
    """Return both chains reset to their initial values, so that members are traced once."""
    *chains, initial_values = chain_pair
    for variable, value in initial_values:
        variable.assign(value)
    return [rwnn.Chain(chain) for chain in chains]


def test_a_round_matches_one_device_with_odd_batches_and_a_last_batch_of_1(
    untrained_chains, tmp_path
):
    (x, y), (single_device, mirrored) = tiny.make_data(15), untrained_chains
    with STRATEGY.scope():
        resumed = tiny.make_chain(dropout=0)
    options = {"epochs": 2, "batch_size": 7, "validation_data": (x, y), "verbose": 0}
    expected = single_device.fit(x, y, **options)
    histories = mirrored.fit(x, y, checkpoint_dir=tmp_path / "state", **options)
    np.testing.assert_allclose(
        tiny.flatten_weights(mirrored), tiny.flatten_weights(single_device), atol=1e-4
    )
    assert histories[1].history["val_loss"] == pytest.approx(
        expected[1].history["val_loss"], abs=1e-4
    )
    for count in (1, 4):
        losses = [
            chain.evaluate(x[:count], y[:count], batch_size=7)
            for chain in (mirrored, single_device)
        ]
        assert losses[0] == pytest.approx(losses[1], abs=1e-4)

    resumed.fit(x, y, checkpoint_dir=tmp_path / "state", **options)
    mirrored.save(tmp_path / "chain")
    with STRATEGY.scope():
        loaded = rwnn.load_chain(tmp_path / "chain")
    for chain in (resumed, loaded):
        np.testing.assert_array_equal(tiny.flatten_weights(chain), tiny.flatten_weights(mirrored))
    for member in (*mirrored, *resumed, *loaded):
        assert_replicas_agree(member)


def test_mothernets_matches_one_device_and_is_extended_from_its_checkpoint(
    untrained_chains, tmp_path
):
    (x, y), (single_device, mirrored) = tiny.make_data(15), untrained_chains
    options = {"method": "mothernets", "batch_size": 7, "verbose": 0}
    for epochs in (1, 2):
        for name, chain in {"single": single_device, "mirrored": mirrored}.items():
            chain.fit(x, y, epochs=epochs, checkpoint_dir=tmp_path / name, **options)
        np.testing.assert_allclose(
            tiny.flatten_weights(mirrored), tiny.flatten_weights(single_device), atol=1e-4
        )
        for member in mirrored:
            assert_replicas_agree(member)
            tiny.randomize_weights(member, 0)  # The checkpoint must undo this.


@pytest.mark.parametrize("name", distillation.NAMES)
def test_auxiliary_loss_method_matches_one_device(name, tmp_path):
    x, y = tiny.make_data(15)
    length, teachers = 2 if name == "dml" else 1, [distillation.build_classifier(9)]
    single_device = distillation.build_chain(length, kernel_regularizer="l2")
    with STRATEGY.scope():
        mirrored = distillation.build_chain(length, kernel_regularizer="l2")
        teachers += [distillation.build_classifier(8)] * (name == "amtml")
    options = {"batch_size": 7, "validation_data": (x, y), "class_weight": {0: 2}, "verbose": 0}
    for chain, directory in ((mirrored, tmp_path), (single_device, None)):
        chain_teachers = (
            teachers
            if chain is mirrored
            else [distillation.build_classifier(s) for s in (9, 8)[: len(teachers)]]
        )
        chain.fit(
            x,
            y,
            method=distillation.create_method(name, chain_teachers),
            checkpoint_dir=directory,
            **options,
        )
    trained = tiny.flatten_weights(mirrored)
    np.testing.assert_allclose(trained, tiny.flatten_weights(single_device), atol=1e-4)
    for key in ("val_loss", "val_accuracy"):
        metrics = [chain.histories[-1].history[key] for chain in (mirrored, single_device)]
        assert metrics[0] == pytest.approx(metrics[1], abs=1e-4)
    tiny.randomize_weights(mirrored[0], 0)
    mirrored.fit(
        x, y, method=distillation.create_method(name, teachers), checkpoint_dir=tmp_path, **options
    )
    np.testing.assert_array_equal(tiny.flatten_weights(mirrored), trained)
    assert_replicas_agree(mirrored[0])


@pytest.mark.filterwarnings("error::UserWarning")
def test_keras_fit_and_stacking_accept_batches_created_outside_the_scope():
    x, y = tiny.make_data(9)
    with STRATEGY.scope():
        chain = tiny.make_chain(length=1, nodes=2)
        stacked = rwnn.build_ensemble([chain[0], distillation.build_classifier(0)], "stack")
        stacked.compile("adam", tiny.LOSS)
    for model in (chain[0], stacked):
        history = model.fit(rwnn.batches(x, y, 4), epochs=2, verbose=0)
        assert np.isfinite([*history.history["loss"], *tiny.flatten_weights([model])]).all()
        assert_replicas_agree(model)
    predicted = stacked.predict(rwnn.batches(x, batch_size=4), verbose=0)
    np.testing.assert_allclose(predicted, tiny.compute_outputs(stacked, x), atol=1e-5)


def test_a_merged_model_on_the_tiled_kernel_matches_one_device():
    def build_parent(size):
        body = [keras.layers.Conv2D(8, size, padding="same"), keras.layers.BatchNormalization()]
        last = keras.layers.Conv2D(1, 11, padding="same", activation="sigmoid")
        return keras.Sequential([keras.Input((32, 32, 1)), *body, last])

    x = np.random.default_rng(0).random((5, 32, 32, 1), "float32")
    parents, trained = [build_parent(3), build_parent(5)], []
    for scope in (tf.distribute.get_strategy().scope, STRATEGY.scope):
        with scope():
            merged = rwnn.merge_models(parents)
            merged.compile("sgd", "binary_crossentropy")
        tiny.randomize_weights(merged, 0)
        rwnn.Chain([merged]).fit(x, x > 0.5, batch_size=4, validation_data=(x, x > 0.5), verbose=0)
        trained.append(np.r_[tiny.flatten_weights([merged]), merged.history.history["val_loss"]])
    np.testing.assert_allclose(*trained, atol=1e-4)


def test_segmentation_run_in_the_users_scope_matches_one_device(tmp_path, monkeypatch):
    monkeypatch.setattr(SegmentationTask, "plot_figures", lambda *_: [])
    monkeypatch.setattr(SegmentationTask, "write_derived_outputs", lambda *_: None)
    eyes, parents = rwnn.synthetic_eyes(6, (16, 16)), [tmp_path / "a.keras", tmp_path / "b.keras"]
    (tmp_path / "data").mkdir()
    for index in range(len(eyes)):
        Image.fromarray(eyes.images[index, ..., 0]).save(tmp_path / f"data/{index}.png")
        Image.fromarray(eyes.masks[index, ..., 0]).save(tmp_path / f"data/{index}_mask.png")
    for path in parents:
        layers = [keras.layers.Conv2D(width, 1) for width in (8, 1)]
        keras.Sequential([keras.Input((None, None, 1)), *layers]).save(path)
    options = {"task": "segment", "parents": parents, "train_parents": False, "verbose": 0}
    options |= {"epochs": 1, "steps_per_epoch": 3, "batch_size": 4}
    with STRATEGY.scope():
        mirrored = rwnn.train_run(tmp_path / "data", tmp_path / "two", **options)
    monkeypatch.setattr("keras_rwnn.runs.segmentation.get_strategy_scope", nullcontext)
    single_device = rwnn.train_run(tmp_path / "data", tmp_path / "one", **options)
    weights = (tiny.flatten_weights([run.model()]) for run in (mirrored, single_device))
    np.testing.assert_allclose(*weights, atol=1e-4)


def test_step_decay_reads_and_sets_the_mirrored_rate():
    with STRATEGY.scope():
        chain = distillation.build_chain(1)
    decay = [rwnn.callbacks.StepDecay(every=1)]
    (history,) = chain.fit(*tiny.make_data(4), epochs=2, callbacks=decay, verbose=0)
    assert history.history["learning_rate"] == pytest.approx([0.05, 0.005])


def test_dropout_masks_differ_between_replicas_and_steps():
    with STRATEGY.scope():
        layer = Dropout(0.5, seed=0)
    step = tf.function(lambda: STRATEGY.run(lambda: layer(tf.ones(64), training=True)))
    masks = [mask for _ in range(2) for mask in STRATEGY.experimental_local_results(step())]
    assert len({mask.numpy().tobytes() for mask in masks}) == 4


def test_run_uses_every_device_by_default(tmp_path, tiny_settings):
    with get_strategy_scope():
        assert count_replicas(distillation.build_classifier(0)) == 2
    settings = {**tiny_settings, "nodes": 2, "length": 1, "chains": 2, "limit": 201, "epochs": 1}
    run = rwnn.train_run("digits", tmp_path, verbose=0, **settings)
    assert run.results["images"] == len(run.test_probabilities()[1][0])


@pytest.mark.parametrize("replica_index", [0, 1])
def test_an_overflow_on_either_replica_is_skipped_on_both(replica_index):
    with STRATEGY.scope(), use_dtype_policy("mixed_float16"):
        chain = rwnn.Chain([keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])])
        chain[0].set_weights([np.zeros((1, 1)), np.zeros(1)])
        chain.compile("sgd", "mae")
    x = np.ones((2, 1), "float32")
    x[replica_index] = 1000  # Its gradient overflows float16 at the initial loss scale, 2**15.
    chain.fit(x, np.ones(2), 2, shuffle=False, verbose=0)
    assert not tiny.flatten_weights(chain).any()
    assert chain[0].optimizer.dynamic_scale.numpy() == 2**14
    chain.fit(np.ones((2, 1)), np.ones(2), 2, verbose=0)
    np.testing.assert_allclose(tiny.flatten_weights(chain), 0.01, rtol=1e-3)
    assert_replicas_agree(chain[0])


def test_calibration_averaging_and_predict_work_on_two_replicas():
    x = np.random.default_rng(0).normal(5, 0.1, (7, 1)).astype("float32")
    with STRATEGY.scope():
        layers = [keras.Input((1,)), keras.layers.BatchNormalization(), keras.layers.Dense(1)]
        chain = rwnn.Chain([keras.Sequential(layers)])
        chain.compile(keras.optimizers.SGD(use_ema=True), "mse")
    chain.fit(x, x, 7, 2, method=rwnn.methods.Independent(1), validation_data=(x, x), verbose=0)
    assert layers[1].moving_variance.numpy() == pytest.approx(x.var(), rel=1e-2)
    assert_replicas_agree(chain[0])
    for inputs in (x, rwnn.batches(x, batch_size=4)):
        np.testing.assert_allclose(
            chain.predict(inputs)[0], tiny.compute_outputs(chain[0], x), atol=1e-4
        )
