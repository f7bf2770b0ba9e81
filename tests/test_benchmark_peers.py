"""Benchmark peers must compute the same function as keras-rwnn for speedups to be valid."""

from pathlib import Path

import keras
import networkx as nx
import numpy as np
import pytest
import tiny

import keras_rwnn as rwnn
from keras_rwnn.models.merge.architectures import build_unet

SHAPE = (10, 13, 1)  # Strided convolutions pad even and odd sides differently.
X = np.random.default_rng(0).random((2, *SHAPE), "float32")


@pytest.fixture(autouse=True)
def add_benchmarks_to_path(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "scripts" / "benchmarks")


@pytest.fixture(scope="module", params=["wired", "merged", "ensemble"])
def model(request):
    if request.param == "merged":
        members = [rwnn.merge_models(rwnn.iris_parents(SHAPE, 5_000))]
    else:
        members = rwnn.build_chain(SHAPE, 3, length=2, nodes=5, stages=1, seed=0, **tiny.SIZES)
    for seed, member in enumerate(members):
        tiny.randomize_weights(member, seed)
    return rwnn.build_ensemble(members) if request.param == "ensemble" else members[-1]


def iter_components(model):
    for layer in model.layers:
        yield from iter_components(layer) if isinstance(layer, keras.Model) else [layer]
        yield getattr(layer, "kernel_regularizer", None)


def test_stock_model_has_equal_outputs_and_penalty_without_custom_components(model):
    from stock_keras import build_stock_model

    stock = build_stock_model(model)
    assert not [
        component
        for component in iter_components(stock)
        if "keras_rwnn" in type(component).__module__
    ]
    np.testing.assert_allclose(
        tiny.compute_outputs(stock, X), tiny.compute_outputs(model, X), atol=1e-6
    )
    assert float(sum(stock.losses)) == pytest.approx(float(sum(model.losses)), rel=1e-4)


def test_pytorch_has_the_same_outputs(model):
    pytest.importorskip("torch")
    from pytorch import create_predictor
    from stock_keras import build_stock_model

    outputs = create_predictor(build_stock_model(model), X, batch_size=2, compiled=False)()
    np.testing.assert_allclose(outputs, tiny.compute_outputs(model, X), atol=1e-6)


@pytest.mark.parametrize("kind", ["separable", "unet"])
def test_pytorch_converts_depthwise_and_resampling_layers(kind):
    pytest.importorskip("torch")
    from pytorch import create_predictor
    from stock_keras import build_stock_model

    x = np.random.default_rng(0).random((2, 8, 12, 1), "float32")
    if kind == "unet":
        model = build_unet(x.shape[1:], 2_000, levels=2)
    else:
        graph = nx.DiGraph([(0, 1)])
        model = rwnn.build_rwnn(graph, x.shape[1:], 3, node="separable", **tiny.SIZES)
    tiny.randomize_weights(model, 0)
    outputs = create_predictor(build_stock_model(model), x, batch_size=2, compiled=False)()
    np.testing.assert_allclose(outputs, tiny.compute_outputs(model, x), atol=1e-5)


def test_pytorch_takes_the_steps_of_conv_muon():
    pytest.importorskip("torch")
    from pytorch import Trainer

    layers = [keras.layers.Conv2D(size, 3, padding="same") for size in (12, 12, 12, 3)]
    x = inputs = keras.Input(SHAPE)
    for layer in [*layers, keras.layers.GlobalAveragePooling2D(), keras.layers.Dense(3, "softmax")]:
        x = layer(x)
    model, y = keras.Model(inputs, x), np.array([0, 2])
    model.compile(rwnn.ConvMuon(0.1), tiny.LOSS)
    trainer = Trainer(model, model.optimizer)
    train_epoch = trainer.create_epoch_function(X, y, 2, compiled=False)
    for _ in range(2):
        train_epoch()
        model.train_on_batch(X, y)
    expected = tiny.compute_outputs(model, X)
    np.testing.assert_allclose(trainer.compute_outputs(X), expected, atol=1e-4)


def test_speedup_is_over_the_fastest_peer_of_each_round(monkeypatch):
    from measurement import EAGER, RWNN, STOCK, XLA, compare_speed

    monkeypatch.setattr("gc.freeze", lambda: None)  # It would affect all later tests.
    warm_up = [99, 99]
    seconds_by_name = {
        f"{RWNN}: steady": [2, 2, 2],
        f"{RWNN}: one fast round": [1, 9, 9],
        STOCK: [4, 8, 6],
        EAGER: [5, 5, 7],
        XLA: [7],  # Over 1.5 times the fastest peer, so dropped after one round.
    }
    timers = {name: iter(warm_up + times).__next__ for name, times in seconds_by_name.items()}
    assert compare_speed("", timers, rounds=3).compute_speedups() == [2, 2.5, 3]


@pytest.mark.parametrize(
    ("initial_epochs", "expected_epochs"), [(2, [2, 3, 4]), (4, [4, 3]), (9, [6, 5, 4, 3])]
)
def test_search_brackets_the_minimum_epoch_count(initial_epochs, expected_epochs):
    from measurement import TrainingResult
    from time_to_accuracy import search_epochs

    runs = search_epochs(
        lambda epochs: TrainingResult(epochs, 1, epochs / 8, 0),
        initial_epochs,
        target=0.5,
        max_epochs=6,
    )
    assert [run.epochs for run in runs] == expected_epochs


def test_the_resnet_has_the_published_size():
    pytest.importorskip("torch")
    from resnet20 import build_resnet20

    assert (
        round(sum(weight.numel() for weight in build_resnet20(3, 10).parameters()), -4) == 270_000
    )


def test_every_profiled_function_exists_in_the_library():
    from whole_run import FUNCTION_PHASES, list_patch_targets

    defined_names = {name for target in list_patch_targets() for name in vars(target)}
    assert FUNCTION_PHASES.keys() - defined_names == set()
