"""The training loop: runs any method's plan, with checkpoints, interrupts and progress events."""

import copy
import itertools
import math
import signal
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import keras
import numpy as np
from keras import ops
from keras.callbacks import Callback

from keras_rwnn.data.batching import EvaluationBatches, TrainingBatches
from keras_rwnn.progress import UPDATE_INTERVAL_SECONDS, EpochStatus, ProgressCallback
from keras_rwnn.training.callbacks import WeightTransfer
from keras_rwnn.training.checkpoints import Checkpoints, TrainingState
from keras_rwnn.training.member_state import MemberState
from keras_rwnn.training.methods import Method, Turn
from keras_rwnn.training.tracing import SingleTrace
from keras_rwnn.training.transfer import transfer_weights
from keras_rwnn.training.weight_averaging import defer_finalization, transfer_averages


def create_plan(method: Method, length: int, initial_epoch: int, epochs: int) -> list[Turn]:
    """Return the plan of `method`, after validating its member indices and epoch ranges."""
    plan = [Turn(*turn) for turn in method.plan(length, initial_epoch, epochs)]
    next_epochs = dict.fromkeys(range(length), initial_epoch)
    for turn in plan:
        if (
            turn.learner not in next_epochs
            or turn.source not in (None, *next_epochs)
            or not next_epochs[turn.learner] <= turn.start < turn.stop
        ):
            raise ValueError(
                f"{type(method).__name__} planned {turn}. Member indices must be from 0 to "
                f"{length - 1}, and each member's epochs must increase from {initial_epoch}."
            )
        next_epochs[turn.learner] = turn.stop
    return plan


@dataclass
class TrainingLoop:
    """One call of `Chain.fit`, after validation and building."""

    member_states: Sequence[MemberState]
    method: Method
    plan: Sequence[Turn]
    state: TrainingState
    training_batches: TrainingBatches
    validation_batches: EvaluationBatches | None
    validation_freq: int | list[int]
    progress: ProgressCallback

    def run(self, checkpoints: Checkpoints | None) -> None:
        """Train the remaining turns."""
        try:
            if checkpoints and (stored_state := checkpoints.read_state()):
                self.state = stored_state
                self._resume_run(checkpoints)
            else:
                self._start_run(checkpoints)
            self._train_remaining_turns(checkpoints)
        except BaseException:
            for member_state in self.member_states:
                member_state.callbacks.close_log_files()
            raise
        for index in self.state.trained:
            model = self.member_states[index].model
            if ops.convert_to_numpy(model.optimizer.iterations):  # Else there are no averages.
                model.optimizer.finalize_variable_values(model.trainable_weights)
        # If a callback stops a ring in its first round, the untrained members still get weights.
        members = [member_state.member for member_state in self.member_states]
        for turn in self.plan:
            if turn.learner not in self.state.trained and turn.source is not None:
                transfer_weights(members[turn.source], members[turn.learner])
        for member_state in self.member_states:
            member_state.callbacks.finish_run()

    def _is_ring(self) -> bool:
        """Return whether every turn starts from the weights of the previous turn."""
        return (
            len(self.plan) > 1
            and not self.method.pulls_once
            and all(b.source == a.learner for a, b in itertools.pairwise(self.plan))
        )

    def _list_remaining_turns(self) -> list[Turn]:
        """Return the unfinished turns. A ring continues from the member that trained last."""
        state = self.state
        turns = [
            turn._replace(start=max(turn.start, state.reached[turn.learner]))
            for turn in self.plan
            if turn.stop > state.reached[turn.learner] and turn.learner not in state.stopped
        ]
        if self.method.pulls_once:
            trained_indices = set(state.trained)
            for index, turn in enumerate(turns):
                if turn.learner in trained_indices:
                    turns[index] = turn._replace(source=None)
                trained_indices.add(turn.learner)
        if turns and state.trained and self._is_ring():
            source = state.trained[-1]
            turns[0] = turns[0]._replace(source=None if source == turns[0].learner else source)
        return turns

    def _start_run(self, checkpoints: Checkpoints | None) -> None:
        for member_state in self.member_states:
            member_state.callbacks.start_run()
        if checkpoints:
            self._save_checkpoint(checkpoints, range(len(self.member_states)))

    def _resume_run(self, checkpoints: Checkpoints) -> None:
        self._validate_epoch_range(checkpoints)
        turns, directory = self._list_remaining_turns(), checkpoints.directory
        if turns:
            self.progress(f"Continuing the run in {directory} after turn {self.state.turns}.")
        else:
            reason = (
                "a callback stopped it" if self.state.stopped else "more epochs would extend it"
            )
            self.progress(f"The run in {directory} is finished; {reason}.")
        next_epochs = {turn.learner: turn.start for turn in reversed(turns)}
        for index, member_state in enumerate(self.member_states):
            values, callback_state = checkpoints.read_member(index)
            member_state.callbacks.start_run(callback_state, next_epochs.get(index))
            member_state.set_values(values)  # After `on_train_begin`, which may set weights.

    def _validate_epoch_range(self, checkpoints: Checkpoints) -> None:
        min_epoch, max_epoch = min(self.state.reached), max(self.state.reached)
        initial_epoch, epochs = self.plan[0].start, max(turn.stop for turn in self.plan)
        if max_epoch > epochs:
            raise ValueError(
                f"The run in {checkpoints.directory} has reached epoch {max_epoch}, past "
                f"epochs={epochs}. Set epochs to at least {max_epoch}, or use another directory."
            )
        if initial_epoch > min_epoch:
            raise ValueError(
                f"The run in {checkpoints.directory} has finished only {min_epoch} epochs, so "
                f"initial_epoch={initial_epoch} would skip epochs. Omit initial_epoch."
            )

    def _group_remaining_turns(self) -> list[list[Turn]]:
        """Group consecutive turns with the same learner and epochs, which one `fit` trains."""
        groups = itertools.groupby(
            self._list_remaining_turns(),
            lambda turn: (id(self.member_states[turn.learner].learner), turn.start, turn.stop),
        )
        return [list(group) for _, group in groups]

    def _train_remaining_turns(self, checkpoints: Checkpoints | None) -> None:
        groups = self._group_remaining_turns()
        # A group's turns run concurrently, so each index within a group has its own time estimate.
        trackers = [
            ProgressTracker(
                self.progress, self.plan, list(filter(None, turns)), len(self.training_batches)
            )
            for turns in itertools.zip_longest(*groups)
        ]
        validation = self.validation_batches
        fit_inputs = {
            "x": self.training_batches.to_keras_input(),
            "validation_data": None if validation is None else validation.to_keras_input(),
        }
        single_trace = SingleTrace(self.training_batches, validation)
        with _defer_interrupt() as interrupt_callback:
            for group in groups:
                indices = [turn.learner for turn in group]
                if indices[0] in self.state.stopped:
                    continue
                callbacks: list[Callback] = [single_trace]
                for index, tracker in zip(indices, trackers, strict=False):
                    tracker.member_index = index
                    callbacks.append(self.member_states[index].wrap_callback(tracker))
                with self._roll_back_on_divergence(indices, checkpoints):
                    self._train_group(group, fit_inputs, [*callbacks, interrupt_callback])
                if checkpoints:
                    self._save_checkpoint(checkpoints, indices)

    @contextmanager
    def _roll_back_on_divergence(
        self, indices: Sequence[int], checkpoints: Checkpoints | None
    ) -> Iterator[None]:
        """Restore the members after a divergence, so that a later `fit` cannot transfer NaN."""
        backups = {} if checkpoints else {i: self.member_states[i].get_values() for i in indices}
        previous_state = copy.deepcopy(self.state)
        try:
            yield
        except FloatingPointError:
            for index in indices:
                values = checkpoints.read_member(index)[0] if checkpoints else backups[index]
                self.member_states[index].set_values(values)
            self.state = previous_state
            raise

    def _train_group(
        self, group: Sequence[Turn], fit_inputs: dict[str, Any], extra_callbacks: list[Callback]
    ) -> None:
        first_turn, state = group[0], self.state
        active_states = {turn.learner: self.member_states[turn.learner] for turn in group}

        def set_batch_position(epoch: int, logs: Any) -> None:
            self.training_batches.position = (first_turn.learner, epoch)

        def record_epoch(epoch: int, logs: Any) -> None:
            for index in active_states:
                state.reached[index] = epoch + 1
            state.trained = [*(i for i in state.trained if i not in active_states), *active_states]

        callbacks: list[Callback] = [
            _MemberWeightTransfer(
                self.member_states[turn.source].member,
                active_states[turn.learner].member,
                preserve_function=turn.learner not in state.trained,
            )
            for turn in group
            if turn.source is not None
        ]
        callbacks += [s.calibration for s in active_states.values()]
        callbacks += [s.wrap_callback(_DivergenceCheck(i)) for i, s in active_states.items()]
        callbacks.append(keras.callbacks.LambdaCallback(set_batch_position, record_epoch))
        callbacks += [s.wrap_callback(s.callbacks) for s in active_states.values()]
        learner = active_states[first_turn.learner].learner
        with defer_finalization(learner.optimizer):
            learner.fit(
                **fit_inputs,
                initial_epoch=first_turn.start,
                epochs=first_turn.stop,
                validation_freq=self.validation_freq,
                shuffle=False,
                verbose=0,
                callbacks=[*callbacks, *extra_callbacks],
            )
        state.turns += 1
        if learner.stop_training:
            state.stopped += range(len(self.member_states)) if self._is_ring() else active_states

    def _save_checkpoint(self, checkpoints: Checkpoints, indices: Sequence[int]) -> None:
        states = self.member_states
        changes = ((i, states[i].get_values(), states[i].callbacks.get_state()) for i in indices)
        checkpoints.commit(self.state, changes)


class _MemberWeightTransfer(WeightTransfer):
    """Transfers into `member`, even if the model being fitted is a wrapper around it."""

    def __init__(self, source: keras.Model, member: keras.Model, preserve_function: bool) -> None:
        super().__init__(source, preserve_function=preserve_function)
        self._member = member

    def set_model(self, model: keras.Model) -> None:
        super().set_model(self._member)

    def on_train_begin(self, logs: Any = None) -> None:
        super().on_train_begin(logs)
        transfer_averages(self.source, self._member, self.preserve_function)


class _DivergenceCheck(Callback):
    """Raises before non-finite weights reach other callbacks, a checkpoint or the next member."""

    def __init__(self, member_index: int) -> None:
        super().__init__()
        self.member_index = member_index

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        # The loss is computed before each update, so only the weights reflect the last batch.
        if not math.isfinite(logs["loss"]):
            problem = f"loss became {logs['loss']}"
        elif not all(np.isfinite(weight).all() for weight in self.model.get_weights()):
            problem = "weights became NaN or infinite"
        else:
            return
        raise FloatingPointError(
            f"The {problem} in epoch {epoch + 1} of member {self.member_index + 1} "
            f"({self.model.name!r}). The turn was rolled back, and the previous checkpoint is "
            "unchanged. Check the scale of the inputs, or lower the learning rate; changed "
            "settings require a new directory."
        )


class _InterruptCallback(Callback):
    is_requested = False

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        if self.is_requested:
            raise KeyboardInterrupt

    on_test_batch_begin = on_train_batch_begin


@contextmanager
def _defer_interrupt() -> Iterator[Callback]:
    """Yield a callback that defers the first SIGINT until the next batch.

    During a step, JAX has donated the weight buffers, so an exception would lose them. A second
    SIGINT raises immediately.
    """
    callback = _InterruptCallback()

    def handle_interrupt(*_: Any) -> None:
        callback.is_requested = True
        signal.signal(signal.SIGINT, signal.default_int_handler)

    can_replace_handler = (
        threading.current_thread() is threading.main_thread()
        and signal.getsignal(signal.SIGINT) is signal.default_int_handler
    )
    if can_replace_handler:
        signal.signal(signal.SIGINT, handle_interrupt)
    try:
        yield callback
    finally:
        if can_replace_handler:
            signal.signal(signal.SIGINT, signal.default_int_handler)
    if callback.is_requested:
        raise KeyboardInterrupt


class ProgressTracker(Callback):
    """Emits `EpochStatus` events for the batches and epochs of `turns`."""

    async_safe = True

    def __init__(
        self, progress: ProgressCallback, plan: Sequence[Turn], turns: Sequence[Turn], steps: int
    ) -> None:
        super().__init__()
        self._progress, self._plan, self._steps = progress, plan, steps
        self._remaining_epochs = sum(turn.stop - turn.start for turn in turns)
        self._epoch_durations: list[float] = []
        self._last_event_time = 0.0
        self.member_index = 0

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._epoch, self._epoch_start_time = epoch, time.monotonic()
        self._first_batch_time: float | None = None

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        now = time.monotonic()
        if self._first_batch_time is None:
            self._first_batch_time = now  # Timing starts here to exclude tracing.
        elif batch and now - self._last_event_time > UPDATE_INTERVAL_SECONDS:
            epoch_seconds = (now - self._first_batch_time) / batch * self._steps
            remaining_epochs = self._remaining_epochs - (batch + 1) / self._steps
            self._emit_status(logs, epoch_seconds, remaining_epochs, epoch_done=False)

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        epoch_seconds = time.monotonic() - (self._first_batch_time or self._epoch_start_time)
        self._epoch_durations.append(epoch_seconds)
        self._remaining_epochs -= 1
        self._emit_status(logs, epoch_seconds, self._remaining_epochs, epoch_done=True)

    def _emit_status(
        self, logs: Any, epoch_seconds: float, remaining_epochs: float, epoch_done: bool
    ) -> None:
        member_count = len({turn.learner for turn in self._plan})
        if recent_durations := self._epoch_durations[-member_count:]:
            epoch_seconds = fmean(recent_durations)
        member_turns = [turn for turn in self._plan if turn.learner == self.member_index]
        self._last_event_time = time.monotonic()
        self._progress(
            EpochStatus(
                round=sum(turn.start <= self._epoch for turn in member_turns),
                rounds=len(member_turns),
                member=self.member_index + 1,
                members=member_count,
                epoch=self._epoch + 1,
                epochs=member_turns[-1].stop,
                logs=dict(logs),
                seconds_left=epoch_seconds * remaining_epochs,
                epoch_done=epoch_done,
            )
        )
