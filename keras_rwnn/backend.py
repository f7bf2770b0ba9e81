"""The active Keras backend: its tensors, dtype policy, devices and errors."""

import os
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any

import keras

from keras_rwnn.processor import has_bfloat16_products

Tensor = Any

_CUDA_EXTRAS = {"tensorflow": "cuda", "jax": "jax-cuda"}
_NVIDIA_SMI_TIMEOUT_SECONDS = 10


@contextmanager
def use_dtype_policy(policy: str | keras.DTypePolicy) -> Iterator[None]:
    """Make `policy` the default for the layers and models created in the block."""
    previous_policy = keras.config.dtype_policy()
    keras.config.set_dtype_policy(policy)
    try:
        yield
    finally:
        keras.config.set_dtype_policy(previous_policy)


def get_library_versions() -> dict[str, str]:
    """Return the versions of the libraries that determine a run's results."""
    names = ("keras_rwnn", "keras", keras.backend.backend(), "networkx", "numpy")
    return {name: import_module(name).__version__ for name in names}


def is_cpu_only() -> bool:
    """Return whether the backend sees no accelerator."""
    if keras.backend.backend() == "tensorflow":
        import tensorflow as tf

        return all(device.device_type == "CPU" for device in tf.config.get_visible_devices())
    if keras.backend.backend() == "jax":
        import jax

        return bool(jax.default_backend() == "cpu")
    return False


def is_bfloat16_emulated() -> bool:
    """Return whether training runs on a CPU that has no bfloat16 instructions."""
    return is_cpu_only() and not has_bfloat16_products()


def list_device_names() -> list[str]:
    """Return the model name of each accelerator that training uses, or `["CPU"]`."""
    if is_cpu_only():
        return ["CPU"]
    if keras.backend.backend() == "tensorflow":
        import tensorflow as tf

        return [
            tf.config.experimental.get_device_details(device).get("device_name", device.name)
            for device in tf.config.get_visible_devices()
            if device.device_type != "CPU"
        ]
    if keras.backend.backend() == "jax":
        import jax

        return [jax.devices()[0].device_kind]  # Training on JAX uses one device.
    return list(keras.distribution.list_devices())


def describe_devices() -> str:
    """Return a message with the backend, its devices, and the extra that an unused GPU needs."""
    backend = keras.backend.backend()
    message = f"Backend: {backend}. Devices: {', '.join(list_device_names())}."
    if is_cpu_only() and not _is_gpu_disabled() and (gpu_names := _list_nvidia_gpus()):
        message += (
            f" nvidia-smi shows {gpu_names[0]}, which {backend} does not see. To train on it, run "
            f'pip install ".[{_CUDA_EXTRAS[backend]}]" in a clone of keras-rwnn.'
        )
    return message


def _is_gpu_disabled() -> bool:
    return (
        os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
        or os.environ.get("JAX_PLATFORMS") == "cpu"
    )


def _list_nvidia_gpus() -> list[str]:
    command = ["nvidia-smi", "--query-gpu=name", "--format=csv,noheader"]
    try:
        output = subprocess.check_output(
            command, text=True, stderr=subprocess.DEVNULL, timeout=_NVIDIA_SMI_TIMEOUT_SECONDS
        )
    except (OSError, subprocess.SubprocessError):  # No driver, or a driver without a GPU.
        return []
    return output.splitlines()


@contextmanager
def translate_out_of_memory(batch_size: int | None = None) -> Iterator[None]:
    """Replace the backend's out-of-memory error with a `MemoryError`.

    Args:
        batch_size: The user's batch size, or None for a prediction that selects its own.
    """
    try:
        yield
    except Exception as error:
        if not _is_out_of_memory(error):
            raise
        if batch_size is None:
            raise MemoryError(
                f"{list_device_names()[0]} ran out of memory while predicting. Stop other "
                "processes that use it, or use a device with more memory."
            ) from error
        advice = "Lower batch_size" if batch_size > 1 else "Lower size or the model's width"
        raise MemoryError(
            f"{list_device_names()[0]} ran out of memory with batch_size={batch_size}. {advice}."
        ) from error


def _is_out_of_memory(error: Exception) -> bool:
    if keras.backend.backend() == "tensorflow":
        import tensorflow as tf

        return isinstance(error, tf.errors.ResourceExhaustedError)
    return getattr(error, "error_code_string", None) == "RESOURCE_EXHAUSTED"
