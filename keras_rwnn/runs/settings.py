"""The settings of a classification run, as requested and as resolved by a preset and a recipe."""

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass, fields
from typing import Any

from keras_rwnn.data.augmentation import Augment
from keras_rwnn.data.image_set import ImageSet
from keras_rwnn.data.pixel_conversion import validate_pixel_range
from keras_rwnn.graphs.generators import FAMILIES, GraphGenerator
from keras_rwnn.graphs.pruning import MAX_LENGTH
from keras_rwnn.models import mobilenet
from keras_rwnn.models.randomly_wired import (
    NodeBuilder,
    get_default_stem_stride,
    validate_node_count,
)
from keras_rwnn.runs.recipes import AdamWRecipe, CosineRecipe, PaperRecipe, Recipe, TunedRecipe
from keras_rwnn.training import methods
from keras_rwnn.training.chain_builder import BACKBONE_MIN_NODES, BACKBONE_WIDTHS, MAX_STAGES
from keras_rwnn.validation import validate_float, validate_int

RECIPES: dict[str, Recipe] = {
    "tuned": TunedRecipe(),
    "adamw": AdamWRecipe(),
    "cosine": CosineRecipe(),
    "paper": PaperRecipe(),
}
PAPER_SETTINGS: dict[str, Any] = {
    "nodes": 16,
    "stages": 2,
    "filters": 78,
    "factor": 3,
    "head_filters": 1280,
    "dropout": 0.1,
    "recipe": "paper",
    "epochs": 60,
    "interval": 5,
    "batch_size": 100,
}
# The settings that are passed to `load_images` under the same name, besides size, limit and seed.
READ_SETTINGS = (
    *("label", "label_separator", "source_splits"),
    *("group", "near_duplicates", "pixel_range"),
)
# The settings that are passed to `build_chain` under the same name.
ARCHITECTURE_SETTINGS = (
    *("family", "nodes", "stages", "filters", "factor", "head_filters", "stem_stride"),
    *("dropout", "length", "step", "k", "p", "m", "node"),
)
# The settings that may be functions. `run.json` stores a function as `CUSTOM`.
FUNCTION_SETTINGS = ("family", "node")
CUSTOM = "custom"
NO_BACKBONE = "none"

_MAX_CHAINS = 100
_POSITIVE_INT_SETTINGS = (
    *("nodes", "stages", "filters", "head_filters", "length", "step", "chains", "max_parameters"),
    *("epochs", "interval", "batch_size", "decay_every", "patience", "limit", "k", "m"),
)
# The total number of images that a quick chain trains on, within the bounds on its epochs.
_QUICK_IMAGE_BUDGET = 2_500_000
_BACKBONE_IMAGE_BUDGET = 20_000
_QUICK_MIN_NODES = 4
# Each stage doubles the width. Multiples of 8 run fastest.
_QUICK_FILTERS_BY_STAGES = {1: 32, 2: 40, 3: 24, 4: 16}


@dataclass(frozen=True)
class Settings:
    """The options of `rwnn train`. The preset and the recipe supply those that are `None`.

    `family`, `k`, `p` and `m` are those of `random_dag`, and `node` is that of `build_rwnn`; in
    Python, `family` and `node` may be functions. The fields from `size` on are those of
    `load_images`. `backbone` is `"mobilenet_v3"`, `"none"`, or `"custom"` for the user's model.
    """

    preset: str = "quick"
    recipe: str | None = None
    method: str = "dcl"
    seed: int = 0

    backbone: str | None = None
    fine_tune: bool | None = None
    family: str | GraphGenerator = "ws"
    k: int | None = None
    p: float | None = None
    m: int | None = None
    node: str | NodeBuilder | None = None
    nodes: int | None = None
    stages: int | None = None
    filters: int | None = None
    factor: float | None = None
    head_filters: int | None = None
    stem_stride: int | None = None
    dropout: float | None = None
    length: int = 3
    step: int = 1
    chains: int = 1
    max_parameters: int | None = None

    epochs: int | None = None
    interval: int | None = None
    batch_size: int | None = None
    learning_rate: float | None = None
    decay_every: int | None = None
    kernel_decay: float | None = None
    patience: int | None = None
    class_weight: str | None = None
    precision: str = "float32"
    flip: bool | None = None
    shift: float | None = None
    rotate: float | None = None

    size: int | tuple[int, int] | None = None
    limit: int | None = None
    label: str | None = None
    label_separator: str | None = None
    source_splits: bool | None = None
    group: str | None = None
    near_duplicates: bool | None = None
    pixel_range: tuple[float, float] | None = None

    def __post_init__(self) -> None:
        for name, choices in _CHOICES.items():
            value = getattr(self, name)
            if value not in (None, *choices) and not (
                name in FUNCTION_SETTINGS and callable(value)
            ):
                allowed = " or ".join(map(str, choices))
                raise ValueError(f"{name} must be {allowed}; received {value!r}.")
        for name in _POSITIVE_INT_SETTINGS:
            if (value := getattr(self, name)) is not None:
                object.__setattr__(self, name, validate_int(name, value))
        object.__setattr__(self, "seed", validate_int("seed", self.seed, minimum=0))
        methods.get_class(self.method)  # Validates the name.
        Augment(shift=self.shift or 0, rotate=self.rotate or 0)  # Validates the ranges.
        # Checked here, so that an oversized run is refused before its data is read.
        stages = validate_int("stages", self.stages or 1, maximum=MAX_STAGES)
        validate_node_count([self.nodes or 1] * stages)
        validate_int("length", self.length, maximum=MAX_LENGTH)
        validate_int("chains", self.chains, maximum=_MAX_CHAINS)
        if self.p is not None:
            object.__setattr__(self, "p", float(validate_float("p", self.p, allow_zero=True)))
        if self.pixel_range is not None:
            object.__setattr__(self, "pixel_range", validate_pixel_range(self.pixel_range))
        for name in ("learning_rate", "factor"):
            if (value := getattr(self, name)) is not None:
                validate_float(name, value)
        validate_float("kernel_decay", self.kernel_decay or 0, allow_zero=True)

    @property
    def has_backbone(self) -> bool:
        """Whether a backbone is selected."""
        return self.backbone not in (None, NO_BACKBONE)

    def completed(self, data: ImageSet) -> "ResolvedSettings":
        """Return these settings with each unset value resolved for `data`."""
        if self.patience and not len(data.validation):
            raise ValueError(
                f"patience={self.patience} needs validation images, and the data is too small to "
                "have any. Remove patience, or add images."
            )
        if self.class_weight and data.multi_label:
            raise ValueError(
                f"class_weight={self.class_weight!r} weights each image by its one class, but the "
                "data is multi-label. Remove class_weight."
            )
        if self.fine_tune and not self.has_backbone:
            raise ValueError(f"fine_tune needs a backbone. Add backbone {mobilenet.NAME}.")
        explicit = get_explicit_values(self)
        values = PRESETS[self.preset](self, data) | explicit
        _validate_recipe_settings(values["recipe"], explicit)
        last_filters = round(values["filters"] * values["factor"] ** values["stages"])
        defaults = {
            "flip": data.flippable,
            "head_filters": max(2 * last_filters, 1),
            **RECIPES[values["recipe"]].get_defaults(values, len(data.train)),
        }
        values["size"] = data.form.size
        return ResolvedSettings(**(defaults | values))


@dataclass(frozen=True, kw_only=True)
class ResolvedSettings:
    """The fields of `Settings` with every value decided. `None` means that a feature is off."""

    preset: str
    recipe: str
    method: str
    seed: int

    backbone: str = NO_BACKBONE
    fine_tune: bool = False
    family: str | GraphGenerator
    k: int | None = None
    p: float | None = None
    m: int | None = None
    node: str | NodeBuilder | None = None
    nodes: int
    stages: int
    filters: int
    factor: float
    head_filters: int
    stem_stride: int
    dropout: float
    length: int
    step: int
    chains: int
    max_parameters: int | None = None

    epochs: int
    interval: int
    batch_size: int
    learning_rate: float
    decay_every: int | None = None
    kernel_decay: float | None = None
    patience: int | None = None
    class_weight: str | None = None
    precision: str
    flip: bool
    shift: float
    rotate: float

    size: tuple[int, int]
    limit: int | None = None
    label: str | None = None
    label_separator: str | None = None
    source_splits: bool = True
    group: str | None = None
    near_duplicates: bool = True
    pixel_range: tuple[float, float] | None = None

    def get_recipe(self) -> Recipe:
        """Return the recipe that `recipe` names."""
        return RECIPES[self.recipe]

    def get_method_class(self) -> type[methods.Method]:
        """Return the class that `method` names."""
        return methods.get_class(self.method)


def get_explicit_values(settings: Settings | ResolvedSettings) -> dict[str, Any]:
    """Return the fields of `settings` that are not `None`."""
    values = {field.name: getattr(settings, field.name) for field in fields(settings)}
    return {name: value for name, value in values.items() if value is not None}


def serialize_settings(settings: Settings | ResolvedSettings) -> dict[str, Any]:
    """Return every field of `settings` as `run.json` stores it."""
    values = {field.name: getattr(settings, field.name) for field in fields(settings)}
    return {name: CUSTOM if callable(value) else value for name, value in values.items()}


def _validate_recipe_settings(recipe_name: str, explicit_names: Collection[str]) -> None:
    for name in explicit_names:
        accepting = [key for key, recipe in RECIPES.items() if name in recipe.specific_settings]
        if accepting and recipe_name not in accepting:
            raise ValueError(
                f"{name} does not apply to recipe={recipe_name!r}. Add recipe "
                f"{' or '.join(accepting)}, or remove {name}."
            )


def _get_paper_preset(settings: Settings, data: ImageSet) -> dict[str, Any]:
    stride = 1 if settings.has_backbone else get_default_stem_stride(min(data.form.size))
    return {**PAPER_SETTINGS, "stem_stride": stride}


def _get_backbone_preset(settings: Settings, image_count: int) -> dict[str, Any]:
    pass_count = min(max(_BACKBONE_IMAGE_BUDGET / image_count, 9), 30)
    epochs = max(round(pass_count / settings.length), 2)
    return {
        **BACKBONE_WIDTHS,
        "stages": 1,
        "stem_stride": 1,
        "nodes": BACKBONE_MIN_NODES + (settings.length - 1) * settings.step,
        "dropout": 0.0,
        "recipe": "adamw",
        "epochs": max(epochs // 3, 2) if settings.fine_tune else epochs,
        "interval": 1,
        # With under 4 steps in an epoch, the batch-norm statistics would not converge.
        "batch_size": min(max(image_count // 4, 4), 32),
    }


def _get_quick_preset(settings: Settings, data: ImageSet) -> dict[str, Any]:
    side, image_count = min(data.form.size), len(data.train)
    if settings.has_backbone:
        return _get_backbone_preset(settings, image_count)
    # On small images a third stage needs the resolution that a stem stride would remove.
    min_strided_side = 48 if (settings.stages or 0) > 2 else 24
    stride = settings.stem_stride or (1 if side < min_strided_side else 2 if side < 96 else 4)
    # Halve until the last feature maps are about 4 pixels a side.
    stages = settings.stages or min(max(round(math.log2(side / stride / 4)), 1), 4)
    return {
        "stages": stages,
        "stem_stride": stride,
        "nodes": _QUICK_MIN_NODES + (settings.length - 1) * settings.step,
        "filters": _QUICK_FILTERS_BY_STAGES[min(stages, 4)],
        "factor": 2,
        "dropout": 0.0,
        "recipe": "tuned",
        "epochs": min(max(round(_QUICK_IMAGE_BUDGET / image_count / settings.length), 2), 30),
        "interval": 1,
        "batch_size": 128 if image_count > 10_000 else 64 if image_count > 1_000 else 16,
    }


PRESETS: dict[str, Callable[[Settings, ImageSet], dict[str, Any]]] = {
    "quick": _get_quick_preset,
    "paper": _get_paper_preset,
}
_CHOICES: dict[str, Collection[object]] = {
    "preset": PRESETS,
    "recipe": RECIPES,
    "backbone": (mobilenet.NAME, NO_BACKBONE, CUSTOM),
    "family": FAMILIES,
    "node": ("separable",),
    "stem_stride": (1, 2, 4),
    "class_weight": ("balanced",),
    "precision": ("float32", "mixed_bfloat16", "mixed_float16"),
}
