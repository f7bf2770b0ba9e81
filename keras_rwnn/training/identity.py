"""The description of a run that must match for its checkpoint to be resumed.

Its keys and values are stored in `checkpoint.json`, so they must not depend on this package's
Python names: classes are described by `stored_id` or by their registered Keras name.
"""

import hashlib
import inspect
import json
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import keras

from keras_rwnn.data.batching import IndexedBatches, TrainingBatches
from keras_rwnn.data.sources import Batch, DatasetSource, Source
from keras_rwnn.models.backbones import find_backbone, hash_backbone
from keras_rwnn.training.fingerprints import (
    FingerprintAccumulator,
    combine_passes,
    compute_fingerprint,
)
from keras_rwnn.training.member_callbacks import PATH_ATTRIBUTES
from keras_rwnn.training.member_state import MemberState
from keras_rwnn.training.methods import Method
from keras_rwnn.training.methods.distillation import Distillation

# Keras generates these from global counters, so they differ when a notebook cell is rerun.
_GENERATED_KEYS = {"name", "shared_object_id", "inbound_nodes", "input_layers", "output_layers"}
_IGNORED_PARAMETERS = {*PATH_ATTRIBUTES, "verbose", "append"}
_REGISTERED_PREFIX = "keras_rwnn>"


class CompileConfigTracker:
    """Tracks each member's compile config as the user set it, before callbacks change the rate."""

    def __init__(self) -> None:
        self._initial_configs: dict[int, dict[str, Any]] = {}
        self._configs_after_fit: dict[int, dict[str, Any]] = {}

    def get_initial_config(self, index: int, model: keras.Model) -> dict[str, Any]:
        """Return the optimizer, loss and metrics of member `index` as the user last set them."""
        config = _get_compile_config(model)
        if config != self._configs_after_fit.get(index):
            self._initial_configs[index] = config
        return self._initial_configs[index]

    def record_configs(self, models: Sequence[keras.Model]) -> None:
        """Record the configs of the tracked members after a `fit`."""
        self._configs_after_fit = {
            index: _get_compile_config(models[index]) for index in self._initial_configs
        }


def inspect_source(
    source: Source, validate: Callable[[Batch], None], uses_checkpoints: bool
) -> tuple[dict[str, Any], dict[str, Any] | None]:
    """Validate every batch. Return a description and, for a checkpointed dataset, a fingerprint."""
    if not (uses_checkpoints and isinstance(source, DatasetSource)):
        return source.inspect_batches(validate, uses_checkpoints), None
    if isinstance(source.dataset, Iterator):
        # Further passes would consume the batches that training needs.
        accumulator = FingerprintAccumulator()

        def inspect_batch(batch: Batch) -> None:
            validate(batch)
            accumulator.add_batch(batch)

        return source.inspect_batches(inspect_batch), combine_passes([accumulator.summarize_pass()])
    description = source.inspect_batches(validate)
    if isinstance(dataset := source.dataset, IndexedBatches):
        return description, compute_fingerprint(lambda: dataset.source.iter_epoch(None))
    return description, compute_fingerprint(source.iter_pass)


def describe_run(
    method: Method,
    batches: TrainingBatches,
    data_descriptions: Mapping[str, Any],
    member_states: Sequence[MemberState],
    compile_configs: CompileConfigTracker,
) -> dict[str, Any]:
    """Return every setting that must be unchanged for a checkpoint to be resumed."""
    identity = {
        "seed": batches.seed,
        "backend": keras.backend.backend(),
        "method": describe_object(method),
        "shuffle": bool(batches.shuffle),
        "augment": batches.augment and describe_object(batches.augment),
        "class_weight": batches.class_weight,
        **data_descriptions,
        "member": {
            str(index + 1): {
                **_describe_model(state.model),
                **compile_configs.get_initial_config(index, state.model),
                "callback": dict(
                    enumerate(map(describe_object, state.callbacks.user_callbacks), start=1)
                ),
            }
            for index, state in enumerate(member_states)
        },
    }
    # A checkpoint omits the weights of frozen backbones.
    if backbones := list(filter(None, (find_backbone(state.member) for state in member_states))):
        identity["backbone"] = list(map(hash_backbone, backbones))
    if isinstance(method, Distillation):
        identity["teacher"] = dict(enumerate(map(_describe_teacher, method.teachers), start=1))
    return identity


def describe_object(instance: object) -> dict[str, Any]:
    """Return the identifier and scalar constructor arguments of a callback, method or augmentation.

    The identifier is the `stored_id` that the class itself declares; a subclass does not inherit
    it. Other classes and functions are identified by name.
    """
    instance_type = type(instance)
    python_name = getattr(instance, "__name__", instance_type.__name__)
    arguments = {
        name: value
        for name in inspect.signature(instance_type.__init__).parameters
        if name not in _IGNORED_PARAMETERS
        and isinstance(value := getattr(instance, name, None), int | float | str)
    }
    if isinstance(min_delta := arguments.get("min_delta"), int | float):
        arguments["min_delta"] = abs(min_delta)  # Keras negates it during training.
    return {"class": vars(instance_type).get("stored_id", python_name), **arguments}


def hash_weights(model: keras.Model) -> str:
    """Return a hash of the weights. Unlike a saved file's hash, it depends on no timestamp."""
    digest = hashlib.sha256()
    for weight in model.weights:
        digest.update(weight.numpy().tobytes())
    return digest.hexdigest()[:16]


def hash_teachers(method: Method) -> list[str]:
    """Return the hash of each teacher's weights, if `method` has teachers."""
    return list(map(hash_weights, method.teachers)) if isinstance(method, Distillation) else []


def _describe_teacher(teacher: keras.Model) -> dict[str, Any]:
    description = {"weights": hash_weights(teacher)}
    with suppress(NotImplementedError):  # A teacher's custom layers may lack `get_config`.
        description |= _describe_model(teacher)
    return description


def _describe_model(model: keras.Model) -> dict[str, Any]:
    """Return the parameter count, the dtype policies and a hash of the layer configs."""
    layers = [
        (
            _get_stored_name(type(layer).__name__, keras.saving.get_registered_name(type(layer))),
            _normalize_config(layer.get_config()),
        )
        for layer in model.layers
    ]
    return {
        "parameters": model.count_params(),
        "precision": sorted({layer.dtype_policy.name for layer in model.layers}),
        "layers": hashlib.sha256(json.dumps(layers).encode()).hexdigest()[:16],
    }


def _get_stored_name(class_name: str, registered_name: str | None) -> str:
    """Return the registered name of one of this package's Keras classes, or else `class_name`."""
    if registered_name and registered_name.startswith(_REGISTERED_PREFIX):
        return registered_name.removeprefix(_REGISTERED_PREFIX)
    return class_name


def _get_compile_config(model: keras.Model) -> dict[str, Any]:
    # Keras warns that lambdas cannot be loaded safely, but this config is never deserialized.
    with warnings.catch_warnings(action="ignore"):
        config = model.get_compile_config()
    return {key: _normalize_config(config[key]) for key in ("optimizer", "loss", "metrics")}


def _normalize_config(value: Any) -> Any:
    """Return a Keras config as JSON values that are equal in every process."""
    if isinstance(value, dict):
        if value.get("class_name") == "__lambda__":
            return "lambda"
        if "class_name" in value and isinstance(value.get("config"), dict):
            stored_name = _get_stored_name(value["class_name"], value.get("registered_name"))
            return {"class": stored_name, **_normalize_config(value["config"])}
        return {
            str(key): _normalize_config(item)
            for key, item in value.items()
            if key not in _GENERATED_KEYS
        }
    if isinstance(value, list | tuple):
        return [_normalize_config(item) for item in value]
    return value if isinstance(value, int | float | str | None) else describe_object(value)
