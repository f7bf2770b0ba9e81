"""From settings to a chain: its models, its arguments for `fit`, and its size limits."""

import bisect
import hashlib
import json
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import keras
import numpy as np
import psutil

from keras_rwnn.analysis.metrics import compute_class_weights
from keras_rwnn.backend import is_cpu_only, use_dtype_policy
from keras_rwnn.data.image_set import Images, ImageSet
from keras_rwnn.distribution import get_strategy_scope
from keras_rwnn.models.cost import build_without_weights, count_step_activations
from keras_rwnn.runs.pretrained import InitialRun, Pretrained
from keras_rwnn.runs.scoring import estimate_scoring_bytes, get_classifier_activation
from keras_rwnn.runs.settings import ARCHITECTURE_SETTINGS, ResolvedSettings, Settings
from keras_rwnn.training import methods
from keras_rwnn.training.chain import Chain
from keras_rwnn.training.chain_builder import build_chain

_MAX_BUDGET_FILTERS = 512
_STATISTICS_SAMPLE_SIZE = 200
_RUNTIME_BYTES = 900_000_000  # The interpreter and the backend, without any model.
_FLOAT_BYTES = 4
_LOSS_TEMPORARIES = 8  # Arrays of (batch, classes) in the loss, its gradient and the metrics.
_GENERATED_KEYS = {"name", "module", "shared_object_id", "input_layers", "output_layers"}


def build_members(
    settings: ResolvedSettings, data: ImageSet, chain_index: int, pretrained: Pretrained = None
) -> Chain:
    """Build a chain. Its graphs and initial weights do not depend on the training method."""
    seed = derive_chain_seed(settings.seed, chain_index)
    activation = get_classifier_activation(data.train.y)
    if isinstance(pretrained, InitialRun):
        return Chain(pretrained.load_chain_members(chain_index, data.class_names, activation), seed)
    return build_chain(
        data.train.x.shape[1:],
        len(data.class_names),
        classifier_activation=activation,
        preprocessing=None if pretrained else create_standardization(data.train),
        backbone=pretrained,
        seed=seed,
        **{name: getattr(settings, name) for name in ARCHITECTURE_SETTINGS},
        **settings.get_recipe().get_penalty_options(),
    )


def build_symbolic_chain(
    settings: ResolvedSettings, data: ImageSet, chain_index: int = 0, pretrained: Pretrained = None
) -> Chain:
    """Build a chain without allocating its weights, to validate it and count its parameters."""
    build = partial(build_members, settings, data, chain_index, pretrained)
    # Loading and copying trained weights needs their values.
    return (
        build()
        if isinstance(pretrained, InitialRun) or settings.fine_tune
        else build_without_weights(build)
    )


def build_compiled_chain(
    settings: ResolvedSettings, data: ImageSet, chain_index: int = 0, pretrained: Pretrained = None
) -> Chain:
    """Build and compile a chain on all devices."""
    build = partial(build_members, settings, data, chain_index, pretrained)
    return build_and_compile(settings, build, data.multi_label)


def build_and_compile(
    settings: ResolvedSettings, build: Callable[[], Chain], multi_label: bool = False
) -> Chain:
    """Call `build` under the precision of `settings`, and compile with its recipe's optimizer."""
    with get_strategy_scope(), use_dtype_policy(settings.precision):
        chain = build()
        optimizer = settings.get_recipe().create_optimizer(settings)
        if multi_label:
            chain.compile(optimizer, "binary_crossentropy", metrics=["binary_accuracy"])
        else:
            chain.compile(optimizer, "sparse_categorical_crossentropy", metrics=["accuracy"])
    return chain


def derive_chain_seed(seed: int, chain_index: int) -> int:
    """Return a chain's seed. `seed + chain_index` would repeat chains across seeds."""
    return int(np.random.SeedSequence([seed, chain_index]).generate_state(1)[0])


def create_standardization(train: Images) -> keras.Layer:
    """Return a layer that scales raw pixels to mean 0 and standard deviation 1."""
    sample = train.x[np.argsort(train.digests)[:_STATISTICS_SAMPLE_SIZE]]
    std = max(float(sample.std(dtype="float32")), 1)
    return keras.layers.Rescaling(round(1 / std, 5), round(-float(sample.mean()) / std, 3))


def create_method(
    settings: ResolvedSettings, teachers: Sequence[keras.Model] = ()
) -> methods.Method:
    """Return the training method of `settings`."""
    return methods.get(settings.method, interval=settings.interval, teachers=teachers)


def get_fit_arguments(
    settings: ResolvedSettings,
    train: Images,
    validation: Images,
    teachers: Sequence[keras.Model] = (),
    user_callbacks: Sequence[Sequence[keras.callbacks.Callback]] = (),
) -> dict[str, Any]:
    """Return the keyword arguments of `Chain.fit`. `user_callbacks` has a list for each member."""
    recipe = settings.get_recipe()

    def create_callbacks(member_index: int) -> list[keras.callbacks.Callback]:
        callbacks = [recipe.create_schedule(settings)]
        if settings.patience:
            callbacks.append(
                keras.callbacks.EarlyStopping(patience=settings.patience, restore_best_weights=True)
            )
        return [*callbacks, *(user_callbacks[member_index] if user_callbacks else ())]

    return {
        "x": train.x,
        "y": train.y,
        "validation_data": (validation.x, validation.y) if len(validation) else None,
        "epochs": settings.epochs,
        "batch_size": settings.batch_size,
        "method": create_method(settings, teachers),
        "augment": recipe.create_augmentation(settings),
        "class_weight": compute_class_weights(train.y) if settings.class_weight else None,
        "callbacks": create_callbacks,
    }


def resolve_within_budget(
    settings: Settings, data: ImageSet, pretrained: Pretrained = None
) -> ResolvedSettings:
    """Resolve `settings`. Unset `filters` become the largest that satisfy `max_parameters`."""
    budget = settings.max_parameters
    if budget is None:
        return settings.completed(data)

    def count_parameters(filters: int) -> int:
        candidate = replace(settings, filters=filters).completed(data)
        chains = (
            build_symbolic_chain(candidate, data, index, pretrained)
            for index in range(settings.chains)
        )
        return int(max(chain[0].count_params() for chain in chains))

    # On a backbone, a wider stage than the default would only be slower.
    max_filters = settings.completed(data).filters if pretrained else _MAX_BUDGET_FILTERS
    widths = range(settings.filters or 1, (settings.filters or max_filters) + 1)
    feasible_count = bisect.bisect_right(widths, budget, key=count_parameters)
    if not feasible_count:
        raise ValueError(
            f"max_parameters={budget:,} is too small: with filters={widths[0]} the smallest member "
            f"has {count_parameters(widths[0]):,}. Increase it, or reduce filters, nodes or stages."
        )
    return replace(settings, filters=widths[feasible_count - 1]).completed(data)


def hash_architecture(chains: Sequence[Chain]) -> str:
    """Return a hash of the layers and wiring of `chains`, to identify custom nodes and graphs.

    Raises:
        ValueError: A member could be trained and saved, but not loaded again.
    """
    try:
        with warnings.catch_warnings(action="ignore"):  # Keras warns about serializing a lambda.
            texts = [json.dumps(keras.saving.serialize_keras_object(c[-1])) for c in chains]
        build_without_weights(
            lambda: keras.saving.deserialize_keras_object(json.loads(texts[0]), safe_mode=True)
        )
    except (TypeError, ValueError, NotImplementedError) as error:
        raise ValueError(
            "A run stores its models, but those built by node= cannot be loaded. Replace Lambda "
            "layers, and give each custom layer get_config and "
            "@keras.saving.register_keras_serializable()."
        ) from error
    configs = [_remove_generated_names(json.loads(text), {}) for text in texts]
    return hashlib.sha256(json.dumps(configs, sort_keys=True).encode()).hexdigest()[:16]


def _remove_generated_names(config: Any, layer_indices: dict[str, int]) -> Any:
    """Return a Keras config that refers to layers by index, as their names vary between builds."""
    if isinstance(config, list):
        return [_remove_generated_names(item, layer_indices) for item in config]
    if not isinstance(config, dict):
        return config
    if "input_layers" in config:
        layer_indices = {layer["name"]: index for index, layer in enumerate(config["layers"])}
    if history := config.get("keras_history"):
        return [layer_indices.get(history[0]), *history[1:]]
    return {
        key: _remove_generated_names(value, layer_indices)
        for key, value in config.items()
        if key not in _GENERATED_KEYS
    }


def validate_memory(chain: Chain, settings: ResolvedSettings, image_count: int) -> int:
    """Return the estimated peak bytes. Raise if even half of a step's activations do not fit."""
    active_members = list(chain) if settings.get_method_class().trains_jointly else [chain[-1]]
    class_count = chain[-1].output_shape[-1]

    def count_activation_bytes(batch_size: int) -> int:
        loss_values = _LOSS_TEMPORARIES * batch_size * class_count
        return _FLOAT_BYTES * sum(
            count_step_activations(member, batch_size) + loss_values for member in active_members
        )

    # Weights and momentum, with a second copy of the active members' to roll back a turn.
    state_bytes = 2 * _FLOAT_BYTES * sum(m.count_params() for m in (*chain, *active_members))
    step_bytes = count_activation_bytes(min(settings.batch_size, image_count))
    available_bytes = _get_available_bytes()
    if state_bytes + step_bytes / 2 > available_bytes:
        fits_one_image = state_bytes + count_activation_bytes(1) < available_bytes
        raise ValueError(
            f"This run needs about {(state_bytes + step_bytes) / 1e9:,.1f} GB of memory, and "
            f"{available_bytes / 1e9:,.1f} GB is available. Lower "
            f"{'batch_size or size' if fits_one_image else 'filters, factor or nodes'}."
        )
    scoring_bytes = estimate_scoring_bytes(settings.chains * len(chain), class_count, image_count)
    return int(_RUNTIME_BYTES + state_bytes + step_bytes + scoring_bytes)


def _get_available_bytes() -> int:
    if keras.backend.backend() == "jax" and not is_cpu_only():
        import jax

        return int(jax.devices()[0].memory_stats()["bytes_limit"])
    limit_path = Path("/sys/fs/cgroup/memory.max")  # The limit of a container.
    limit = limit_path.read_text().strip() if limit_path.exists() else "max"
    total = int(psutil.virtual_memory().total)
    return total if limit == "max" else min(total, int(limit))
