"""The cost of a run, extrapolated from two short rounds of training."""

import math
import statistics
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import keras

from keras_rwnn.data.image_set import Images, ImageSet
from keras_rwnn.layers.backbone import FrozenBackbone
from keras_rwnn.models.backbones import find_backbone
from keras_rwnn.models.cost import count_multiply_adds
from keras_rwnn.runs.chains import build_compiled_chain, get_fit_arguments
from keras_rwnn.runs.pretrained import Pretrained
from keras_rwnn.runs.scoring import iter_probabilities
from keras_rwnn.runs.settings import ResolvedSettings
from keras_rwnn.training.feature_cache import compute_features

# Each timed epoch has about this many multiply-adds, within the bounds on its steps.
_TIMED_MULTIPLY_ADDS = 4e10
_MIN_TIMED_STEPS = 2
_MAX_TIMED_STEPS = 30
_TIMED_FEATURE_IMAGES = 64
_TIMED_EPOCHS = 2  # The first one includes tracing.


@dataclass(frozen=True)
class Estimate:
    """The resolved settings, each member's size, peak memory in bytes, and the run's seconds."""

    settings: ResolvedSettings
    parameters: list[int]
    multiply_adds: list[int]
    memory: int
    seconds: float
    names: list[str] | None = None  # Of the networks, unless they are numbered members.


class _EpochTimer(keras.callbacks.Callback):
    """Times the latest epoch of one member. All members' timers share `epoch_end_times`."""

    def __init__(self, epoch_end_times: list[float]) -> None:
        super().__init__()
        self._epoch_end_times = epoch_end_times

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._epoch_start = time.perf_counter()
        self.turn_overhead = self._epoch_start - self._epoch_end_times[-1]
        self.train_step_seconds: list[float] = []
        self.test_step_seconds: list[float] = []

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        self._step_start = time.perf_counter()

    on_test_batch_begin = on_train_batch_begin

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self.train_step_seconds.append(time.perf_counter() - self._step_start)

    def on_test_batch_end(self, batch: int, logs: Any = None) -> None:
        self.test_step_seconds.append(time.perf_counter() - self._step_start)

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self._epoch_end_times.append(time.perf_counter())
        self.epoch_seconds = self._epoch_end_times[-1] - self._epoch_start


def estimate_chain_seconds(
    settings: ResolvedSettings,
    data: ImageSet,
    teachers: Sequence[keras.Model],
    largest_member: keras.Model,
    pretrained: Pretrained = None,
) -> float:
    """Time two short rounds, then add the steps, epochs and turns that they omit."""
    batch_size = settings.batch_size
    step_count = round(_TIMED_MULTIPLY_ADDS / (batch_size * count_multiply_adds(largest_member)))
    step_count = min(max(step_count, _MIN_TIMED_STEPS), _MAX_TIMED_STEPS)

    def select_sample(images: Images) -> Images:
        # Keeps the partial last batch, which is traced separately.
        return images.subset(slice(step_count * batch_size + len(images) % batch_size))

    def count_omitted_steps(images: Images) -> int:
        sample_steps = math.ceil(len(select_sample(images)) / batch_size)
        return math.ceil(len(images) / batch_size) - sample_steps

    start_time = time.perf_counter()
    chain = build_compiled_chain(settings, data, 0, pretrained)
    epoch_end_times = [start_time]
    timers = [_EpochTimer(epoch_end_times) for _ in chain]
    arguments = get_fit_arguments(
        replace(settings, epochs=_TIMED_EPOCHS, interval=1, patience=None),
        select_sample(data.train),
        select_sample(data.validation),
        teachers,
    )
    create_callbacks = arguments.pop("callbacks")
    with tempfile.TemporaryDirectory() as checkpoint_directory:
        chain.fit(
            **arguments,
            callbacks=lambda index: [*create_callbacks(index), timers[index]],
            checkpoint_dir=checkpoint_directory,
            verbose=0,
        )
    for _ in iter_probabilities(chain, select_sample(data.test)):
        pass  # Only the time is needed.
    seconds = time.perf_counter() - start_time
    if backbone := find_backbone(chain[0]):
        has_cached_training = not (settings.shift or settings.rotate or teachers)
        view_counts = ((1 + settings.flip) * has_cached_training, 1, 1)
        splits = zip((data.train, data.validation, data.test), view_counts, strict=True)
        omitted_count = sum(views * (len(s) - len(select_sample(s))) for s, views in splits)
        seconds += omitted_count * _measure_feature_seconds(backbone, data.train)

    if settings.get_method_class().trains_jointly:
        timers = timers[:1]  # Every timer measured the same steps.
    omitted_rounds = math.ceil(settings.epochs / settings.interval) - _TIMED_EPOCHS
    train_steps, validation_steps, test_steps = map(
        count_omitted_steps, (data.train, data.validation, data.test)
    )
    for timer in timers:
        train_step = statistics.median(timer.train_step_seconds[:-1] or timer.train_step_seconds)
        test_step = statistics.median(
            timer.test_step_seconds[:-1] or timer.test_step_seconds or [train_step / 3]
        )
        seconds += omitted_rounds * timer.turn_overhead
        seconds += (settings.epochs - _TIMED_EPOCHS) * timer.epoch_seconds
        seconds += settings.epochs * (train_steps * train_step + validation_steps * test_step)
        seconds += (test_steps + validation_steps) * test_step
    return seconds


def _measure_feature_seconds(backbone: FrozenBackbone, images: Images) -> float:
    """Return the time that the backbone, which is already traced, takes for one image."""
    sample = images.x[:_TIMED_FEATURE_IMAGES][::-1]  # Another order, so that it is not cached.
    start_time = time.perf_counter()
    compute_features(backbone, sample)
    return (time.perf_counter() - start_time) / len(sample)
