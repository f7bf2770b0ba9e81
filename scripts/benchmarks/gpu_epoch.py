"""An epoch of a preset on a GPU, against PyTorch replaying each whole step as a CUDA graph."""

from typing import Any

import keras
import numpy as np
import pytorch
from fresh_process import Options, SkippedError
from measurement import (
    COMPILED,
    EAGER,
    RWNN,
    SpeedResult,
    Timer,
    compare_speed,
    create_timer,
    format_milliseconds,
)
from stock_keras import build_stock_model
from train_step import StepClock
from workloads import CIFAR_TRAINING_IMAGES, Workload, build_preset_workload, resolve_preset

import keras_rwnn as rwnn
from keras_rwnn.backend import is_cpu_only

_STEPS_PER_EXECUTION = 8


def benchmark_epoch(options: Options, preset: str) -> SpeedResult:
    """Time `Chain.fit` with its recipe. PyTorch gets prepared batches and a constant rate."""
    if is_cpu_only() or pytorch.DEVICE != "cuda":
        raise SkippedError("needs a GPU for both Keras and PyTorch")
    return compare_epochs(options, preset)


def compare_epochs(options: Options, preset: str) -> SpeedResult:
    pytorch.configure_torch()
    settings, _ = resolve_preset(preset)
    workload, recipe = build_preset_workload(preset), settings.get_recipe()
    steps = options.steps or CIFAR_TRAINING_IMAGES // workload.batch_size
    x, y = workload.generate_data(steps)
    x = x.astype("uint8")
    trainer = pytorch.Trainer(build_stock_model(workload.model), workload.create_optimizer())
    train_peer = trainer.create_epoch_function(x, y, workload.batch_size, options.compile_peer)
    augmentation, schedule = recipe.create_augmentation(settings), recipe.create_schedule(settings)

    workload.compile(workload.model, metrics=["accuracy"])
    timers = {
        RWNN: _create_epoch_timer(workload, x, y, augmentation, [schedule]),
        COMPILED if options.compile_peer else EAGER: create_timer(train_peer, steps),
    }
    result = compare_speed(f"{workload}, {steps} steps", timers, options.rounds)
    if not options.variants:
        return result

    def record_variant(name: str, timer: Timer) -> None:
        seconds = [timer() for _ in range(options.rounds + 1)][1:]
        result.notes.append(f"{name}: {format_milliseconds(seconds)} ms.")

    record_variant("No augmentation", _create_epoch_timer(workload, x, y, None, [schedule]))
    record_variant("No schedule", _create_epoch_timer(workload, x, y, augmentation, []))
    workload.compile(workload.model, metrics=["accuracy"], steps_per_execution=_STEPS_PER_EXECUTION)
    record_variant(f"steps_per_execution={_STEPS_PER_EXECUTION}", timers[RWNN])
    return result


def _create_epoch_timer(
    workload: Workload,
    x: np.ndarray,
    y: np.ndarray,
    augment: Any,
    callbacks: list[keras.callbacks.Callback],
) -> Timer:
    chain = rwnn.Chain([workload.model])

    def measure_seconds() -> float:
        clock = StepClock()
        chain.fit(
            x,
            y,
            workload.batch_size,
            augment=augment,
            callbacks=lambda member: [clock, *callbacks],
            verbose=0,
        )
        return clock.seconds * workload.batch_size / len(x)

    return measure_seconds
