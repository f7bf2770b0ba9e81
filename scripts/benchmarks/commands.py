"""The duration of whole `rwnn` commands, each including the start of its interpreter."""

import json
import os
import subprocess
import sys
import tempfile
from collections import defaultdict
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from statistics import fmean

from fresh_process import Options, SkippedError
from measurement import RWNN, SpeedResult, create_timer
from PIL import Image

_CHECKOUT = Path(__file__).parents[2]
_EXPORT_RUNTIMES = {"onnx": ("onnxruntime", ".onnx"), "litert": ("ai_edge_litert", ".tflite")}


def benchmark_digits(options: Options) -> SpeedResult:
    """Time `rwnn train digits` here and in the checkout `options.baseline`, with a seed a round."""
    if options.baseline is None:
        raise SkippedError("requires `--baseline`")
    checkouts = {RWNN: _CHECKOUT, "baseline": options.baseline.resolve()}
    seconds, accuracies = defaultdict(list), defaultdict(list)
    for seed in range(options.rounds):
        for name, checkout in checkouts.items():
            with tempfile.TemporaryDirectory() as directory:
                command = ("train", "digits", "--out", "run", "--seed", str(seed))
                run_training = partial(_run_rwnn, directory, *command, checkout=checkout)
                seconds[name].append(create_timer(run_training)())
                results = json.loads(Path(directory, "run", "results.json").read_text())
            accuracies[name].append(results["ensemble"]["product"])
    scores = ", ".join(f"{name} {fmean(values):.2%}" for name, values in accuracies.items())
    return SpeedResult("the whole command", seconds, [f"Mean test accuracy: {scores}."])


def benchmark_export_prediction(options: Options) -> SpeedResult:
    """Time `rwnn predict` of one image from each export format, against importing Keras."""
    suffixes = {
        format: suffix for format, (module, suffix) in _EXPORT_RUNTIMES.items() if find_spec(module)
    }
    if not suffixes or not find_spec("tensorflow"):
        raise SkippedError("needs TensorFlow, and the `onnx` or `litert` extra")
    with tempfile.TemporaryDirectory() as directory:
        Image.new("L", (8, 8)).save(Path(directory, "image.png"))
        _run_rwnn(directory, "train", "digits", "--out", "run", "--epochs", "1", "--length", "1")
        commands = {"`import keras`": partial(_run_python, directory, "-c", "import keras")}
        for format, suffix in suffixes.items():
            _run_rwnn(directory, "export", "run", "--format", format, "--out", f"model{suffix}")
            commands[f"{RWNN}: {format}"] = partial(
                _run_rwnn, directory, "predict", f"model{suffix}", "image.png"
            )
        seconds = defaultdict(list)
        for _ in range(options.rounds):
            for name, command in commands.items():
                seconds[name].append(create_timer(command)())
    return SpeedResult(
        "the whole command", seconds, ["The model is a member trained on the digits."]
    )


def _run_rwnn(directory: str, *arguments: str, checkout: Path = _CHECKOUT) -> None:
    _run_python(directory, "-m", "rwnn_cli", *arguments, checkout=checkout)


def _run_python(directory: str, *arguments: str, checkout: Path = _CHECKOUT) -> None:
    search_path = os.pathsep.join(map(str, (checkout, checkout / "scripts")))
    subprocess.run(
        [sys.executable, *arguments],
        cwd=directory,
        env=os.environ | {"PYTHONPATH": search_path},
        stdout=subprocess.DEVNULL,
        check=True,
    )
