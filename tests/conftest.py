import gc
import os
import random
import shutil
import tempfile

import pytest
from filelock import FileLock
from hypothesis import HealthCheck, given, settings, strategies

import keras_rwnn as rwnn

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
# With oneDNN, a second thread can double the processor time of a tiny model's step.
os.environ.setdefault("TF_NUM_INTRAOP_THREADS", "1")
os.environ.setdefault("OMP_NUM_THREADS", "1")
# A GPU otherwise multiplies float32 with 10 bits of mantissa.
os.environ.setdefault("NVIDIA_TF32_OVERRIDE", "0")
os.environ.setdefault("JAX_DEFAULT_MATMUL_PRECISION", "highest")

settings.register_profile(
    "seeded", derandomize=True, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

TINY_SETTINGS = {"nodes": 4, "filters": 4, "length": 2, "epochs": 2, "limit": 200, "batch_size": 50}
# Slow modules run first: started late, one would keep running after the other workers finish.
SLOWEST_TEST_PREFIXES = (
    "runs/test_reproduce.py",
    "test_docs.py",
    "test_notebooks.py",
    "training/test_distribution.py",
    "runs/",
    "cli/",
    "export/",
    "training/",
    "test_package.py",
    "models/",
    "layers/",
)
# What `make test-jax` runs again without TensorFlow. More would take CI past 20 minutes.
JAX_TEST_PREFIXES = (
    "data/test_batching",
    "export/test_api.py::test_keras_format",
    "layers/test_layers",
    "runs/test_stored_formats",
    "training/test_resume.py::test_a_run_killed",
)


@pytest.fixture(scope="session")
def tiny_settings():
    return dict(TINY_SETTINGS)


@pytest.fixture(scope="session")
def tiny_run(tmp_path_factory, worker_id):
    """The directory of a finished run on the digits. Copy it before modifying it."""
    base_directory = tmp_path_factory.getbasetemp()
    session_directory = base_directory if worker_id == "master" else base_directory.parent
    shared_directory = session_directory / "tiny-run"
    # The first xdist worker trains the run, and each worker gets its own copy.
    with FileLock(session_directory / "tiny-run.lock"):
        rwnn.train_run("digits", shared_directory, verbose=0, **TINY_SETTINGS)
        return shutil.copytree(shared_directory, tmp_path_factory.mktemp("run"), dirs_exist_ok=True)


@pytest.fixture(scope="session")
def initialized_hypothesis():
    """Hypothesis's first test calls `gc.get_referrers`, which does not see frozen objects."""
    given(strategies.none())(lambda value: None)()


@pytest.fixture(scope="module", autouse=True)
def frozen_heap(initialized_hypothesis):
    """Exclude the objects of imports and earlier modules from garbage collection."""
    gc.collect()
    gc.freeze()


def pytest_configure(config):
    config.option.loadscopereorder = False  # xdist would start with the modules of most tests.
    block_weight_downloads(config)


def block_weight_downloads(config):
    """Make every Hugging Face download raise, in subprocesses and notebooks too.

    The cache is empty, so that weights downloaded earlier cannot make a test pass.
    """
    cache_directory = tempfile.TemporaryDirectory(prefix="empty-hub-cache-")
    config.add_cleanup(cache_directory.cleanup)
    # huggingface_hub reads these on import, which is too early for a fixture.
    os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_CACHE=cache_directory.name)


@pytest.hookimpl(tryfirst=True)  # Before `-m` deselects tests.
def pytest_collection_modifyitems(items):
    for item in items:
        if item.nodeid.removeprefix("tests/").startswith(JAX_TEST_PREFIXES):
            item.add_marker("jax")
    items.sort(key=get_schedule_index)


def get_schedule_index(item):
    """Return the index of the first of `SLOWEST_TEST_PREFIXES` that matches, or their count."""
    for index, prefix in enumerate(SLOWEST_TEST_PREFIXES):
        if item.nodeid.startswith(f"tests/{prefix}"):
            return index
    return len(SLOWEST_TEST_PREFIXES)


def pytest_addoption(parser):
    parser.addoption("--kills", type=int, default=3, help="SIGKILL count in the resume test")


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    random.seed(0)  # Keras seeds its layers from here. This runs before fixtures of any scope.
    if item.get_closest_marker("tensorflow"):
        import keras

        if keras.backend.backend() != "tensorflow":
            pytest.skip("needs the TensorFlow backend")
