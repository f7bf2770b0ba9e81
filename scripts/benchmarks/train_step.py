"""Training step time of keras-rwnn, stock Keras and PyTorch."""

import time
from contextlib import AbstractContextManager
from typing import Any

import keras
import numpy as np
from fresh_process import Options, SkippedError, get_peak_memory, require_tensorflow
from measurement import (
    COMPILED,
    EAGER,
    RWNN,
    STOCK,
    XLA,
    SpeedResult,
    Timer,
    compare_speed,
    create_timer,
    validate_outputs,
)
from stock_keras import build_jit_variants, build_stock_model
from workloads import WORKLOADS, Workload, prepare_batches, zero_layer_attribute

from keras_rwnn.backend import is_bfloat16_emulated
from keras_rwnn.export.runtimes import suppress_output


class StepClock(keras.callbacks.Callback):
    """Measures the `seconds` from the start of an epoch's first step to the epoch's end."""

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        if batch == 0:
            self._start_time = time.perf_counter()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self.seconds = time.perf_counter() - self._start_time


def benchmark_single_device(options: Options, name: str) -> SpeedResult:
    """Time the workload `name` on one device, with identical weights and data for all peers."""
    import pytorch
    from machine import count_step_flops

    if options.precision == "mixed_bfloat16" and is_bfloat16_emulated():
        raise SkippedError("the processor has no bfloat16 instructions")
    pytorch.configure_torch()
    workload = WORKLOADS[name]()
    steps, stock_model = options.steps or workload.steps, build_stock_model(workload.model)
    x, y = workload.generate_data(steps)
    trainer = pytorch.Trainer(stock_model, workload.create_optimizer())
    sample = x[: workload.batch_size]
    peers = {
        STOCK: _compute_training_outputs(stock_model, sample),
        EAGER: trainer.compute_outputs(sample),
    }
    agreement = validate_outputs(_compute_training_outputs(workload.model, sample), peers)
    flop_counts = count_step_flops(workload.model, x[: workload.batch_size])

    timers = {RWNN: _create_fit_timer(workload, workload.model, steps)}
    for jit, stock in build_jit_variants(stock_model).items():
        timers[XLA if jit else STOCK] = _create_fit_timer(workload, stock, steps, jit_compile=jit)
    for implementation, compiled in ((EAGER, False), (COMPILED, True)):
        timers[implementation] = create_timer(
            trainer.create_epoch_function(x, y, workload.batch_size, compiled), steps
        )
    result = compare_speed(str(workload), timers, options.rounds, agreement)
    result.flop_counts = flop_counts
    result.notes.append(f"All implementations together took {get_peak_memory() / 1e9:.1f} GB.")
    return result


def benchmark_mirrored(options: Options, name: str) -> SpeedResult:
    """Time the workload `name` on two logical CPUs. Call before TensorFlow initializes devices."""
    require_tensorflow()
    import tensorflow as tf

    tf.config.set_visible_devices([], "GPU")
    logical_devices = [tf.config.LogicalDeviceConfiguration()] * 2
    tf.config.set_logical_device_configuration(
        tf.config.list_physical_devices("CPU")[0], logical_devices
    )
    strategy = tf.distribute.MirroredStrategy(tf.config.list_logical_devices("CPU"))

    def compute_outputs(model: keras.Model) -> np.ndarray:
        shards = np.split(workload.generate_data(1)[0], 2)
        x = strategy.experimental_distribute_values_from_function(
            lambda replica: tf.constant(shards[replica.replica_id_in_sync_group])
        )
        with _disable_dropout(model), suppress_output():
            replica_outputs = strategy.run(model, (x,), {"training": True})
        return np.concatenate(strategy.experimental_local_results(replica_outputs))

    with strategy.scope():
        workload = WORKLOADS[name]()
        synchronized_model = build_stock_model(workload.model, synchronized=True)
        agreement = validate_outputs(
            compute_outputs(workload.model), {STOCK: compute_outputs(synchronized_model)}
        )
        models = {
            RWNN: workload.model,
            f"{STOCK}: synchronized batch norm, as ours is": synchronized_model,
            f"{STOCK}: default batch norm": build_stock_model(workload.model),
        }
        steps = options.steps or workload.steps
        timers = {
            implementation: _create_fit_timer(workload, model, steps)
            for implementation, model in models.items()
        }
    return compare_speed(f"{workload}, 2 logical CPUs", timers, options.rounds, agreement)


def _disable_dropout(model: keras.Model) -> AbstractContextManager[None]:
    """Disable dropout for comparing outputs, since each implementation draws different masks."""
    return zero_layer_attribute(model, keras.layers.Dropout, "rate")


def _compute_training_outputs(model: keras.Model, x: np.ndarray) -> np.ndarray:
    with _disable_dropout(model):
        return np.asarray(keras.ops.convert_to_numpy(model(x, training=True)), "float32")


def _create_fit_timer(workload: Workload, model: keras.Model, steps: int, **options: Any) -> Timer:
    """Return a timer of the steps of `fit`, excluding the setup that a real epoch amortizes."""
    workload.compile(model, **options)
    # Creating the optimizer's variables in the first step would retrace the second.
    model.optimizer.build(model.trainable_variables)
    inputs = prepare_batches(*workload.generate_data(steps), workload.batch_size)

    def measure_seconds() -> float:
        clock = StepClock()
        model.fit(inputs, shuffle=False, verbose=0, callbacks=[clock])
        return clock.seconds / steps

    return measure_seconds
