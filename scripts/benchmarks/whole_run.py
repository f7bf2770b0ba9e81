"""A profile of `rwnn train` by phase, measured by wrapping the functions that it calls."""

import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import wraps
from importlib import import_module
from typing import Any
from unittest import mock

import keras
from fresh_process import Options, SkippedError, require_tensorflow
from measurement import CheckResult
from rwnn_cli.main import app

from keras_rwnn.training.checkpoints import Checkpoints

_MIN_STEP_FRACTION = 0.9
_STEP_PHASES = {"train": "training steps", "test": "validation steps"}
# The phase of each library function, by name. All other time is reported as "the rest".
FUNCTION_PHASES = {
    "read_data": "reading",
    "build_compiled_chain": "building",
    "transfer_weights": "transfers",
    "commit": "checkpoints",
    "predict_probabilities": "scoring",
    "calibrate_members": "scoring",
    "compute_results": "scoring",
    "clone_model": "saving",
    "build_ensemble": "saving",
    "save_model": "saving",
    "render_report": "report",
}


class PhaseTimer:
    """Accumulates seconds per phase. Nested calls count toward the outermost phase."""

    def __init__(self) -> None:
        self.seconds: dict[str, float] = defaultdict(float)
        self._is_timing = False

    def wrap_function(self, phase: str, function: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(function)
        def call_with_timing(*arguments: Any, **keywords: Any) -> Any:
            if self._is_timing:
                return function(*arguments, **keywords)
            self._is_timing, start_time = True, time.perf_counter()
            try:
                return function(*arguments, **keywords)
            finally:
                self._is_timing = False
                self.seconds[phase] += time.perf_counter() - start_time

        return call_with_timing

    def wrap_step_factory(self, kind: str) -> Callable[..., None]:
        """Return a `make_train_function` or `make_test_function` whose steps are timed."""
        make_function, attribute = getattr(keras.Model, f"make_{kind}_function"), f"{kind}_function"

        def make_timed_function(model: keras.Model, force: bool = False) -> None:
            previous_step = getattr(model, attribute)
            make_function(model, force)
            if (step := getattr(model, attribute)) is not previous_step:
                setattr(model, attribute, self._wrap_step(_STEP_PHASES[kind], step))

        return make_timed_function

    def _wrap_step(self, phase: str, step: Callable[..., Any]) -> Callable[..., Any]:
        traced_shapes = set()

        def call_with_timing(batches: Iterator[Any]) -> Any:
            batch = self.wrap_function("waiting for batches", next)(batches)
            # The first step for each shape is attributed entirely to tracing.
            shape = str(getattr(batch[0], "shape", None))
            name = phase if shape in traced_shapes else "tracing"
            traced_shapes.add(shape)
            return self.wrap_function(name, step)(iter([batch]))

        return call_with_timing


def list_patch_targets() -> list[Any]:
    """Return the modules and classes whose attributes include the functions to time."""
    import_module("keras_rwnn.runs.classification")  # The package imports it only on first use.
    modules = [module for name, module in sys.modules.items() if name.startswith("keras_rwnn.")]
    return [*modules, Checkpoints]


def check_step_fraction(options: Options, *arguments: str) -> CheckResult:
    """Run `rwnn train` with `arguments`, and check the fraction of time spent in steps."""
    if options.data is None:
        raise SkippedError("requires `--data`")
    require_tensorflow()
    timer = PhaseTimer()
    with ExitStack() as stack:
        for owner in list_patch_targets():
            for name in FUNCTION_PHASES.keys() & vars(owner):
                call_with_timing = timer.wrap_function(FUNCTION_PHASES[name], getattr(owner, name))
                stack.enter_context(mock.patch.object(owner, name, call_with_timing))
        for kind in _STEP_PHASES:
            make_function = timer.wrap_step_factory(kind)
            stack.enter_context(
                mock.patch.object(keras.Model, f"make_{kind}_function", make_function)
            )
        output_directory = stack.enter_context(tempfile.TemporaryDirectory())
        timer.seconds["start-up"] = time.time() - options.process_start_time
        command = [
            "train",
            options.data,
            "--out",
            output_directory,
            "--precision",
            options.precision,
        ]
        app([*command, *arguments], standalone_mode=False)
        total = time.time() - options.process_start_time

    seconds = {**timer.seconds, "the rest": total - sum(timer.seconds.values())}
    fraction = sum(seconds.get(phase, 0) for phase in _STEP_PHASES.values()) / total
    ranked = sorted(seconds.items(), key=lambda phase: -phase[1])
    breakdown = ", ".join(f"{phase} {duration:,.1f}" for phase, duration in ranked)
    notes = [
        f"Of {total:,.0f} s: {breakdown}.",
        "Batches are augmented on other threads, during the steps.",
    ]
    return CheckResult(
        f"{fraction:.1%}",
        f"at least {_MIN_STEP_FRACTION:.0%}",
        fraction >= _MIN_STEP_FRACTION,
        notes,
    )
