"""Kernel selection on untuned shapes: no convolution may be slower than the stock layer."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from statistics import median
from typing import Any

import keras
import numpy as np
from fresh_process import Options, SkippedError, require_tensorflow
from measurement import RWNN, STOCK, CheckResult, compare_speed, create_timer, validate_outputs
from stock_keras import build_stock_layer
from workloads import build_iris_workload, build_paper_model, build_preset_workload

_MIN_SPEEDUP = 0.95
_REMEASURE_THRESHOLD = 1.3
_ROUND_SECONDS = 0.02
_IMAGE_CHANNELS = 3

# Model builders and their batch sizes. Larger batches would need more than 15 GB.
MODELS: list[tuple[Callable[[], keras.Model], tuple[int, ...]]] = [
    (lambda: build_paper_model((28, 28, 1)), (32, 256)),
    (lambda: build_paper_model((50, 70, 3)), (32, 256)),
    (lambda: build_paper_model((224, 224, 3)), (32,)),
    (lambda: build_paper_model(filters=37), (32, 256)),
    (lambda: build_preset_workload("quick", (28, 28, 1)).model, (32, 256)),
    (lambda: build_preset_workload("quick", (50, 70, 3)).model, (32, 256)),
    (lambda: build_preset_workload("quick", (224, 224, 3)).model, (32, 256)),
    (lambda: build_iris_workload((50, 70)).model, (32,)),
]


def check_kernel_selection(options: Options) -> CheckResult:
    require_tensorflow()
    cases = dict(_iter_convolutions())
    ratios = {
        f"{name}, {mode}": ratio
        for name, (layer, shape) in cases.items()
        for mode, ratio in _measure_layer_speedups(layer, shape, options.rounds)
    }
    if not ratios:
        raise SkippedError("no layer leaves the stock kernel")
    ranked = sorted(ratios, key=ratios.__getitem__)
    reported = [name for rank, name in enumerate(ranked) if rank < 3 or ratios[name] < _MIN_SPEEDUP]
    notes = [
        f"Of {len(cases)} layer shapes, each in training and in inference, {len(ratios)} cases "
        f"leave the stock kernel, with a median speed-up of {median(ratios.values()):.2f}.",
        "The worst: " + "; ".join(f"{ratios[name]:.2f} for {name}" for name in reported) + ".",
    ]
    worst = ratios[ranked[0]]
    return CheckResult(f"{worst:.2f}", f"at least {_MIN_SPEEDUP}", worst >= _MIN_SPEEDUP, notes)


def _iter_convolutions() -> Iterator[tuple[str, tuple[keras.Layer, tuple[int, ...]]]]:
    for build, batch_sizes in MODELS:
        for layer in build().layers:
            if isinstance(layer, keras.layers.Conv2D):
                _, height, width, channels = layer.input.shape
                kernel_size, stride = layer.kernel_size[0], layer.strides[0]
                name = (
                    f"{kernel_size}x{kernel_size}/{stride} "
                    f"from {height}x{width}x{channels} to {layer.filters}"
                )
                for size in batch_sizes:
                    yield f"{name} at batch {size}", (layer, (size, height, width, channels))


def _measure_layer_speedups(
    original: keras.Layer, shape: tuple[int, ...], rounds: int
) -> Iterator[tuple[str, float]]:
    """Yield the speedup in each mode where the layer's graph differs from the stock layer's."""
    import tensorflow as tf

    rwnn_layer, stock_layer = (
        type(original).from_config(original.get_config()),
        build_stock_layer(original),
    )
    for layer in (rwnn_layer, stock_layer):
        layer.build(shape)
    stock_layer.set_weights(rwnn_layer.get_weights())
    for mode, create_step in (
        ("training", _create_training_step),
        ("inference", _create_inference_step),
    ):
        measured_graphs = set()
        # The batch size is dynamic with `rwnn.batches`, and may be static with arrays.
        for batch_size, suffix in ((None, ""), (shape[0], " with the size known")):
            spec = tf.TensorSpec((batch_size, *shape[1:]), rwnn_layer.compute_dtype)
            rwnn_graph, stock_graph = (
                _get_graph_signature(
                    _trace_function(partial(layer, training=mode == "training"), spec)
                )
                for layer in (rwnn_layer, stock_layer)
            )
            if rwnn_graph != stock_graph and rwnn_graph not in measured_graphs:
                measured_graphs.add(rwnn_graph)
                x = tf.random.stateless_normal(shape, (0, 0), dtype=spec.dtype)
                steps = {
                    RWNN: create_step(rwnn_layer, x, spec),
                    STOCK: create_step(stock_layer, x, spec),
                }
                yield mode + suffix, _measure_speedup(steps, rounds)


def _trace_function(function: Callable[..., Any], *specs: Any) -> Any:
    import tensorflow as tf

    return tf.function(lambda *x: function(*x), autograph=False).get_concrete_function(*specs)


def _get_graph_signature(traced: Any) -> tuple[str, ...]:
    """Return the operation types, and the shapes of constants, which identify the tile size."""
    ops = (op for op in traced.graph.get_operations() if op.type != "Identity")
    return tuple(str(op.outputs[0].shape) if op.type == "Const" else op.type for op in ops)


def _create_inference_step(layer: keras.Layer, x: Any, spec: Any) -> Callable[[], list[Any]]:
    return partial(_trace_function(lambda x: [layer(x, training=False)], spec), x)


def _create_training_step(layer: keras.Layer, x: Any, spec: Any) -> Callable[[], list[Any]]:
    import tensorflow as tf

    def compute_gradients(x: Any) -> list[Any]:
        # A model's first layer needs no gradient for its input.
        sources = [layer.kernel.value]
        if x.shape[-1] > _IMAGE_CHANNELS:
            sources.append(x)
        with tf.GradientTape() as tape:
            tape.watch(sources)
            y = layer(x, training=True)
        return [y, *tape.gradient(y, sources, output_gradients=y)]

    return partial(_trace_function(compute_gradients, spec), x)


def _measure_speedup(steps: dict[str, Callable[[], list[Any]]], rounds: int) -> float:
    for rwnn_output, stock_output in zip(steps[RWNN](), steps[STOCK](), strict=True):
        validate_outputs(
            np.asarray(rwnn_output, "float32"), {STOCK: np.asarray(stock_output, "float32")}
        )
    call_count = math.ceil(_ROUND_SECONDS / create_timer(steps[RWNN])())
    timers = {name: create_timer(step, call_count=call_count) for name, step in steps.items()}
    ratio = median(compare_speed("", timers, 1, is_warmed_up=True).compute_speedups())
    if ratio > _REMEASURE_THRESHOLD:
        return ratio
    # The minimum of many noisy ratios is biased low, so remeasure the candidates for it.
    return median(compare_speed("", timers, 3 * rounds, is_warmed_up=True).compute_speedups())
