"""Training recipes: an optimizer, schedule, weight penalty and augmentation, with defaults."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, ClassVar, cast

import keras

from keras_rwnn.data.augmentation import Augment
from keras_rwnn.training import methods
from keras_rwnn.training.callbacks import OneCycle, StepDecay
from keras_rwnn.training.optimizers import ConvMuon

if TYPE_CHECKING:
    from keras_rwnn.runs.settings import ResolvedSettings

PAPER_DECAY_EVERY = 20

# The total decay in an epoch is constant, so each step on a small data set decays more.
_KERNEL_DECAY_PER_EPOCH = 12
_MAX_KERNEL_DECAY = 0.3
# Up to this many passes over the data a network hardly overfits, and gains from smaller shifts.
_MAX_SHORT_RUN_PASSES = 8
_HEAD_RATE = 1e-2
_FINE_TUNING_RATE = 1e-3


class Recipe(ABC):
    """How a member is optimized. A subclass has an entry in `settings.RECIPES`.

    Attributes:
        specific_settings: The fields of `Settings` that only recipes which list them accept.
    """

    specific_settings: ClassVar[tuple[str, ...]] = ()

    def get_defaults(self, settings: Mapping[str, Any], image_count: int) -> dict[str, Any]:
        """Return defaults for `settings`, which has the user's and the preset's values."""
        return {"learning_rate": 0.1, "shift": Augment.shift, "rotate": 0.0}

    @abstractmethod
    def create_optimizer(self, settings: "ResolvedSettings") -> keras.Optimizer:
        """Return a new optimizer."""

    @abstractmethod
    def create_schedule(self, settings: "ResolvedSettings") -> keras.callbacks.Callback:
        """Return a new callback that sets the learning rate."""

    def create_augmentation(self, settings: "ResolvedSettings") -> Augment:
        """Return the augmentation of the training images."""
        return Augment(settings.flip, settings.shift, settings.rotate)

    def get_penalty_options(self) -> dict[str, Any]:
        """Return the keywords that override a model builder's L2 penalty."""
        return {}


class TunedRecipe(Recipe):
    """Muon with a one-cycle schedule. The optimizer decays the kernels, so there is no penalty."""

    specific_settings = ("kernel_decay",)

    def get_defaults(self, settings: Mapping[str, Any], image_count: int) -> dict[str, Any]:
        steps_per_epoch = math.ceil(image_count / settings["batch_size"])
        kernel_decay = min(_KERNEL_DECAY_PER_EPOCH / steps_per_epoch, _MAX_KERNEL_DECAY)
        passes_per_epoch = methods.get_class(settings["method"]).count_passes(settings["length"])
        is_short = settings["epochs"] * passes_per_epoch <= _MAX_SHORT_RUN_PASSES
        return super().get_defaults(settings, image_count) | {
            "kernel_decay": float(f"{kernel_decay:.2g}"),
            "shift": Augment.shift / 2 if is_short else Augment.shift,
        }

    def create_optimizer(self, settings: "ResolvedSettings") -> keras.Optimizer:
        return ConvMuon(settings.learning_rate, kernel_decay=cast(float, settings.kernel_decay))

    def create_schedule(self, settings: "ResolvedSettings") -> keras.callbacks.Callback:
        return OneCycle(settings.learning_rate)

    def get_penalty_options(self) -> dict[str, Any]:
        return {"l2": 0}


class AdamWRecipe(Recipe):
    """AdamW with a one-cycle schedule, for a backbone. Without shifts its features are cached."""

    def get_defaults(self, settings: Mapping[str, Any], image_count: int) -> dict[str, Any]:
        learning_rate = _FINE_TUNING_RATE if settings.get("fine_tune") else _HEAD_RATE
        return {"learning_rate": learning_rate, "shift": 0.0, "rotate": 0.0}

    def create_optimizer(self, settings: "ResolvedSettings") -> keras.Optimizer:
        return keras.optimizers.AdamW(settings.learning_rate, weight_decay=0.05)

    def create_schedule(self, settings: "ResolvedSettings") -> keras.callbacks.Callback:
        return OneCycle(settings.learning_rate)

    def get_penalty_options(self) -> dict[str, Any]:
        return {"l2": 0}


class CosineRecipe(Recipe):
    """SGD with Nesterov momentum and a cosine schedule."""

    def create_optimizer(self, settings: "ResolvedSettings") -> keras.Optimizer:
        return keras.optimizers.SGD(settings.learning_rate, momentum=0.9, nesterov=True)

    def create_schedule(self, settings: "ResolvedSettings") -> keras.callbacks.Callback:
        def compute_learning_rate(epoch: int) -> float:
            angle = math.pi * (epoch + 0.5) / settings.epochs
            return settings.learning_rate * (1 + math.cos(angle)) / 2

        return keras.callbacks.LearningRateScheduler(compute_learning_rate)


class PaperRecipe(Recipe):
    """SGD with momentum, step decay and rotations, as in Essa and Xie 2021."""

    specific_settings = ("decay_every",)

    def get_defaults(self, settings: Mapping[str, Any], image_count: int) -> dict[str, Any]:
        return super().get_defaults(settings, image_count) | {
            "rotate": Augment.rotate,
            "decay_every": PAPER_DECAY_EVERY,
        }

    def create_optimizer(self, settings: "ResolvedSettings") -> keras.Optimizer:
        return keras.optimizers.SGD(settings.learning_rate, momentum=0.9)

    def create_schedule(self, settings: "ResolvedSettings") -> keras.callbacks.Callback:
        return StepDecay(cast(int, settings.decay_every))
