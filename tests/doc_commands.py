"""Run the manual's shell lines on tiny inputs, with options appended to keep them fast."""

import importlib
import json
import re
import runpy
import shlex
import shutil
import subprocess
import sys
import time
from contextlib import ExitStack, redirect_stdout, suppress
from pathlib import Path

import keras
import numpy as np
import pytest
import typer
from PIL import Image
from rwnn_cli.main import app

import keras_rwnn as rwnn
from keras_rwnn.runs.workers import Workers

ROOT = Path(__file__).parents[1]

TINY = "--nodes 3 --stages 1 --filters 4 --head-filters 8 --epochs 1 --batch-size 100"
_TINY_SEGMENTATION = "--parameters 4000 --epochs 1 --steps-per-epoch 1 --no-train-parents"
_SINGLE_RUN = "--seeds 1 --epochs 1 --filters 4"
# By default, Dask listens on every interface and probes a public address.
_LOOPBACK = "--host 127.0.0.1 --no-dashboard --dashboard-address 127.0.0.1:0"
# The first pattern that matches the start of a line gives the options appended to it.
APPENDED_OPTIONS = {
    r"rwnn train .*--task segment": _TINY_SEGMENTATION,
    r"rwnn train": f"{TINY} --length 2 --step 1",
    r"rwnn reproduce": f"{TINY} --length 1 --seeds 1",
    r"rwnn (evaluate|predict|export|report)": "",
    r"python scripts/spdnn_iris.py .*--segment": "",
    r"python scripts/spdnn_iris.py": "--size 12x16 --parameters 2000 --epochs 1 --batch-size 100",
    r"python scripts/benchmarks/speed.py --data": "run",
    r"python scripts/benchmarks/speed.py": "--rounds 1 --steps 1",
    r"python scripts/benchmarks/accuracy.py chain": f"{_SINGLE_RUN} --nodes 4 --step 1",
    r"python scripts/benchmarks/accuracy.py recipes": _SINGLE_RUN,
    r"python scripts/benchmarks/paper_choices.py": "--nodes 2 --filters 2 --epochs 1",
    r"python scripts/benchmarks/time_to_accuracy.py": "--most-epochs 1",
    r"pip install": "--dry-run --no-index --no-build-isolation",
    r"dask scheduler": f"{_LOOPBACK} --port 0 --scheduler-file scheduler.json",
    r"dask worker": f"{_LOOPBACK} --no-nanny --local-directory .",
    r"make": "",  # .ci/run must run it.
}
# A built-in data set is read from the directory with its name, so nothing is downloaded.
CLASS_DIRECTORIES = [
    *("photos", "more-photos", "CIFAR-10", "shared/cifar10"),
    *("cifar10", "cifar100", "tiny-imagenet", "fashion-mnist"),
]
IMAGES = ["one.jpg", "new/1.jpg", "new-photos/1.jpg"]
EYE_DIRECTORIES = ["eyes"]
IRIS_PARENTS = {"a.keras": 3, "b.keras": 5}  # By kernel size.
SCHEDULER, SHARED = "tcp://head:8786", "/shared/"  # They become a local port and directory.


def patch_workers(patch, only_shortest=False):
    """Train runs in this process, unless they are for a cluster."""
    original_run = Workers.run

    def run(self, jobs, *rest):
        if only_shortest:  # `rwnn reproduce` then writes tables that name the others as missing.
            jobs = [job for job in jobs if job.batch == 0][-1:]
        if self.scheduler:
            return original_run(self, jobs, *rest)
        for job in jobs:
            job.work()
        return {}

    patch.setattr(Workers, "run", run)


def patch_benchmarks(patch):
    """Measure tiny models in this process, without PyTorch's compiler, which takes minutes."""
    torch = pytest.importorskip("torch", reason="needs the extra `benchmarks`")
    patch.syspath_prepend(ROOT / "scripts" / "benchmarks")
    workloads = importlib.import_module("workloads")
    small = {"nodes": 2, "stages": 1, "filters": 4, "head_filters": 8}
    for name in workloads.WORKLOADS:
        patch.setitem(
            workloads.WORKLOADS,
            name,
            lambda: workloads.Workload(
                workloads.build_paper_model((8, 8, 3), **small), batch_size=4
            ),
        )

    def call_in_process(function, options, *arguments):
        module, name = function.split(".")
        extra = f"{TINY} --length 1".split() if module == "whole_run" else ()
        options = options._replace(process_start_time=time.time())
        return getattr(importlib.import_module(module), name)(options, *arguments, *extra)

    patch.setattr("fresh_process.run_in_fresh_process", call_in_process)
    patch.setattr(torch, "compile", lambda function, **_: function)
    patch.setattr("machine._measure_peak_flops", lambda: 1e11)
    # These would change the allocator, the rounding and the collector of every later test.
    patch.setattr("pytorch.configure_torch", torch.get_num_threads)
    patch.setattr("gc.freeze", lambda: None)


def write_inputs(directory):
    """Write the files that the manual assumes to exist."""
    rng = np.random.default_rng(0)
    classes = [
        f"{c}/{name}/{n}.png" for c in CLASS_DIRECTORIES for name in "xyz" for n in range(10)
    ]
    images = {name: rng.integers(256, size=(8, 8, 3), dtype="uint8") for name in classes + IMAGES}
    eyes = rwnn.synthetic_eyes(50, (12, 16))
    for name in EYE_DIRECTORIES:
        for n, person in enumerate(eyes.people):
            images[f"{name}/{person}_Left_{n}.png"] = eyes.images[n, ..., 0]
            images[f"{name}/{person}_Left_{n}m.png"] = eyes.masks[n, ..., 0]
    for name, pixels in images.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(directory / name)
    for name, kernel in IRIS_PARENTS.items():
        layers = [keras.layers.Conv2D(width, kernel, padding="same") for width in (4, 1)]
        keras.Sequential([keras.Input((None, None, 1)), *layers]).save(directory / name)


def copy_project(directory):
    """Copy the project without ignored files, so that earlier build outputs are not reused."""
    ignored = (ROOT / ".gitignore").read_text().split()
    ignore_at_any_depth = shutil.ignore_patterns(
        ".git", *(p.strip("/") for p in ignored if p[0] != "/")
    )
    root_names = [pattern.strip("/") for pattern in ignored if pattern[0] == "/"]

    def list_ignored(parent, names):
        if parent == str(ROOT):
            return [*ignore_at_any_depth(parent, names), *root_names]
        return ignore_at_any_depth(parent, names)

    return shutil.copytree(ROOT, directory, ignore=list_ignored)


def read_ci_targets():
    lines = re.findall(r"^make (.*)", (ROOT / ".ci" / "run").read_text(), re.M)
    return {word for line in lines for word in shlex.split(line) if re.fullmatch(r"\w[\w-]*", word)}


class Shell(ExitStack):
    """One page's shell, in the current directory. Servers run until it is closed."""

    def __init__(self, get_finished_run):
        super().__init__()
        self._get_finished_run = get_finished_run
        self._scheduler = None

    def run(self, line):
        words = shlex.split(line, comments=True)
        with pytest.MonkeyPatch.context() as patch, ExitStack() as files:
            while re.fullmatch(r"[A-Z_]+=.*", words[0]):
                patch.setenv(*words.pop(0).split("=", 1))
            words, target = (words[:-2], words[-1]) if words[-2:-1] == [">"] else (words, None)
            words[0] = words[0].removeprefix(".venv/bin/")
            matching_options = [
                o
                for start, o in APPENDED_OPTIONS.items()
                if re.match(rf"{start}\b", " ".join(words))
            ]
            if not matching_options or {"|", "&&", "||", ";", "&", ">"} & set(words):
                pytest.fail(f"No runner for `{line}`. Add it to tests/doc_commands.py.")
            if words[0] == "rwnn":
                parse_command(words)  # An appended option would hide a bad value before it.
            program, *arguments = [
                *map(self._localize_argument, words),
                *shlex.split(matching_options[0]),
            ]
            if target:
                files.enter_context(redirect_stdout(files.enter_context(Path(target).open("w"))))
            getattr(self, f"_run_{program}")(arguments, patch)

    def _localize_argument(self, word):
        if word == SCHEDULER and self._scheduler:
            return self._scheduler
        assert "://" not in word, f"{word} is not on this machine."
        return f"{Path.cwd()}{word}" if word.startswith(SHARED) else word

    def _run_rwnn(self, arguments, patch):
        if arguments[0] == "reproduce":
            patch_workers(patch, only_shortest=True)
        elif arguments[1] == "run" and not Path("run").exists():
            shutil.copytree(self._get_finished_run(), "run")
        assert not app(arguments, standalone_mode=False)

    def _run_python(self, arguments, patch):
        if "benchmarks" in arguments[0]:
            patch_benchmarks(patch)
            patch_workers(patch)
        patch.setattr(sys, "argv", arguments)
        try:
            runpy.run_path(str(ROOT / arguments[0]), run_name="__main__")
        except SystemExit as exit_error:
            assert not exit_error.code

    def _run_pip(self, arguments, patch):
        if "benchmarks" in arguments[1]:
            pytest.importorskip("torch", reason="needs the extra `benchmarks`")
        clone = Path("clone") if Path("clone").exists() else copy_project(Path("clone"))
        command = [sys.executable, "-m", "pip", *arguments]
        process = subprocess.run(command, cwd=clone, capture_output=True, text=True)
        assert process.returncode == 0, process.stderr
        assert "does not provide the extra" not in process.stderr

    def _run_make(self, arguments, patch):
        assert set(arguments) <= read_ci_targets(), f".ci/run does not run make {arguments}."

    def _run_dask(self, arguments, patch):
        server = self.enter_context(subprocess.Popen([sys.executable, "-m", "dask", *arguments]))
        self.callback(server.kill)  # A worker's child ends with it.
        if arguments[0] == "scheduler":
            self._scheduler = _wait_until_ready(server, _read_scheduler_address)
        else:
            from distributed import Client

            with Client(self._scheduler, set_as_default=False) as client:
                _wait_until_ready(server, client.nthreads)


def parse_command(words):
    """Check the options of an `rwnn` command, without running it."""
    typer.main.get_command(app).commands[words[1]].make_context(words[1], words[2:])


def _read_scheduler_address():
    with suppress(FileNotFoundError, json.JSONDecodeError):
        return json.loads(Path("scheduler.json").read_text())["address"]


def _wait_until_ready(server, poll):
    deadline = time.monotonic() + 600
    while not (result := poll()):
        assert server.poll() is None, "The server exited."
        assert time.monotonic() < deadline, "The server did not start."
        time.sleep(0.1)
    return result
