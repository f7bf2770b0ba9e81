"""The design of a reproduction: its scale, and the trials that each seed trains."""

import hashlib
import itertools
import json
import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields, replace
from functools import cached_property
from typing import Any, NamedTuple

import keras

from keras_rwnn.data.image_set import ImageSet
from keras_rwnn.data.splitting import MAX_VALIDATION_IMAGES
from keras_rwnn.models.teachers import TEACHERS, build_teacher
from keras_rwnn.runs.chains import (
    build_members,
    create_standardization,
    derive_chain_seed,
)
from keras_rwnn.runs.datasets import DataReference
from keras_rwnn.runs.recipes import PAPER_DECAY_EVERY
from keras_rwnn.runs.settings import (
    ARCHITECTURE_SETTINGS,
    PAPER_SETTINGS,
    READ_SETTINGS,
    RECIPES,
    ResolvedSettings,
    Settings,
)
from keras_rwnn.storage.migrations import ADDED_SETTINGS, get_version_2_stem_stride
from keras_rwnn.training.chain import Chain
from keras_rwnn.training.methods import needs_teachers

# The last release that changed what a trial computes from its settings. Every trial's name hashes
# it, so updating it makes all trials train again.
_TRAINING_RELEASE = "0.3.0"
# In the names of stored trials, "ba" is the family that is now called "ba_star".
_STORED_FAMILY_NAMES = {"ba_star": "ba", "ba": "ba_isolated"}

# (nodes, factor, stages, length): Table 5's seven chains in its order, then Table 2's.
CHAINS = (
    *((8, 2, 2, 3), (8, 3, 2, 3), (16, 2, 2, 3), (16, 3, 2, 3)),
    *((32, 2, 2, 3), (32, 3, 2, 3), (16, 2, 3, 3), (16, 3, 2, 6)),
)
TABLE1_CHAIN, TABLE2_CHAIN = 3, 7
TABLE4_CHAINS, TABLE5_CHAINS, FIGURE5_CHAINS = (0, 1), tuple(range(7)), (4, 5)


class Teacher(NamedTuple):
    """Arguments of `build_teacher`."""

    name: str
    width: float = 1.0
    depth: float = 1.0
    stem_stride: int = 1


@dataclass(frozen=True)
class Scale:
    """The size of a reproduction.

    Attributes:
        options: Settings that replace the paper's.
        teacher_epoch_factor: How many times as many epochs as a member each teacher trains.
        smallest_member_nodes: For each of the paper's node counts, the nodes in a stage of a
            chain's smallest member. Without it, chains have the paper's nodes.
    """

    name: str
    options: Mapping[str, Any]
    seeds: int
    threads: int | None
    teachers: tuple[Teacher, ...]
    teacher_epoch_factor: int = 1
    seeds_share_teachers: bool = False
    smallest_member_nodes: Mapping[int, int] | None = None

    def get_settings(self, **trial_settings: Any) -> Settings:
        """Return the settings of a run, with the paper's schedule scaled to its epochs."""
        settings = Settings(preset="paper", **{**trial_settings, **self.options})
        if self.smallest_member_nodes and settings.nodes and "nodes" not in self.options:
            pruned_count = (settings.length - 1) * settings.step
            nodes = self.smallest_member_nodes[settings.nodes] + pruned_count
            settings = replace(settings, nodes=nodes)
        epochs = settings.epochs or PAPER_SETTINGS["epochs"]
        recipe = RECIPES[settings.recipe or PAPER_SETTINGS["recipe"]]
        decay_every = math.ceil(epochs / 3) if "decay_every" in recipe.specific_settings else None
        return replace(
            settings,
            decay_every=settings.decay_every or decay_every,
            interval=settings.interval or math.ceil(epochs / 12),
        )

    def __str__(self) -> str:
        unlimited = f"all but up to {MAX_VALIDATION_IMAGES:,} for validation"
        paper = {
            **PAPER_SETTINGS,
            "limit": unlimited,
            "decay_every": PAPER_DECAY_EVERY,
            "length": "3 or 6",
        }
        for name in ("nodes", "stages", "factor"):
            paper[name] = "set for each chain"
        settings = self.get_settings()
        changes = [
            f"{name} {_format_value(getattr(settings, name))}"
            + (f" ({paper[name]})" if name in paper else "")
            for name in OPTIONS
            if name in (*self.options, "decay_every", "interval")
            and getattr(settings, name) not in (None, paper.get(name))
        ]
        if self.smallest_member_nodes and "nodes" not in self.options:
            reduced = (self.get_settings(nodes=count).nodes for count in self.smallest_member_nodes)
            paper_counts = "/".join(map(str, self.smallest_member_nodes))
            changes.insert(0, f"nodes {'/'.join(map(str, reduced))} ({paper_counts})")
        if not changes:
            return "Paper scale."
        kind = "Paper scale, changed" if self.name == "paper" else "CPU scale, a reduction"
        return f"{kind}; the paper scale's values are in brackets: {', '.join(changes)}."


def _format_value(value: object) -> str:
    return f"{value:g}" if isinstance(value, float) else str(value)


_SCALES = {
    "paper": Scale("paper", {}, seeds=5, threads=None, teachers=tuple(map(Teacher, TEACHERS))),
    "cpu": Scale(
        "cpu",
        {
            "limit": 48_000,  # All of CIFAR-10.
            "filters": 8,
            "head_filters": 128,
            # The paper's recipe needs over twice as many epochs for the same accuracy.
            "recipe": "tuned",
            "epochs": 3,
            "dropout": 0.0,
            "shift": 0.0625,
        },
        seeds=3,
        threads=1,  # More hardly help narrow layers, and results then do not depend on `jobs`.
        teachers=(
            Teacher("resnet", width=0.75, depth=0.11, stem_stride=2),
            Teacher("vgg19", width=0.125, depth=0.25),
            Teacher("densenet", width=0.25, depth=0.17, stem_stride=2),
        ),
        teacher_epoch_factor=3,
        seeds_share_teachers=True,
        smallest_member_nodes={8: 3, 16: 4, 32: 10},
    ),
}
# The tables set these. Stopping early would make the compute of the controls unequal.
_FIXED_SETTINGS = {
    *("preset", "method", "seed", "chains", "max_parameters", "patience"),
    *("backbone", "fine_tune"),
}
OPTIONS = tuple(field.name for field in fields(Settings) if field.name not in _FIXED_SETTINGS)


def create_scale(name: str, overrides: Mapping[str, Any]) -> Scale:
    """Return the scale called `name`, with `overrides` replacing its options."""
    if name not in _SCALES:
        raise ValueError(f"scale must be {' or '.join(_SCALES)}; received {name!r}.")
    if unknown := [option for option in overrides if option not in OPTIONS]:
        raise ValueError(
            f"{unknown[0]} is not an option here. The options are {', '.join(OPTIONS)}."
        )
    explicit = {option: value for option, value in overrides.items() if value is not None}
    scale = replace(_SCALES[name], options={**_SCALES[name].options, **explicit})
    scale.get_settings()  # Validates the options.
    return scale


@dataclass(frozen=True)
class Trial:
    """Trains chain number `chain` of `CHAINS`, its one member `alone`, or a `teacher`."""

    data: DataReference
    settings: ResolvedSettings
    chain: int
    alone: int | None = None
    teacher: Teacher | None = None
    taught_by: tuple["Trial", ...] = ()

    @property
    def length(self) -> int:
        """The number of models that it trains."""
        return self.settings.length if self.alone is None and not self.teacher else 1

    @cached_property
    def identity(self) -> dict[str, Any]:
        """What its result depends on, apart from the weights of its teachers."""
        return self._describe({})

    @cached_property
    def name(self) -> str:
        """The name of its directory. The hash separates other settings and other data."""
        return self._format_name({})

    def list_directory_names(self) -> list[str]:
        """Return `name`, then the names that format version 2 may have given the same trial.

        That version hashed `size` and `stem_stride` as the user spelled them, or not at all.
        """
        height, width = self.settings.size
        sizes = [self.settings.size, None, *([height] if height == width else [])]
        strides: list[int | None] = [self.settings.stem_stride]
        if self.settings.stem_stride == get_version_2_stem_stride(min(height, width)):
            strides.append(None)
        return [
            self._format_name({"size": size, "stem_stride": stride})
            for size, stride in itertools.product(sizes, strides)
        ]

    def _describe(self, overrides: Mapping[str, Any]) -> dict[str, Any]:
        # The data's fingerprint covers the settings that read it.
        ignored_names = (*READ_SETTINGS, *(ARCHITECTURE_SETTINGS if self.teacher else ()))
        family = _STORED_FAMILY_NAMES.get(str(self.settings.family), self.settings.family)
        settings = {
            name: value
            for name, value in {**asdict(self.settings), "family": family, **overrides}.items()
            # Adding a setting must not rename the trials stored without it.
            if value not in (None, ADDED_SETTINGS.get(name)) and name not in ignored_names
        }
        return {
            "release": _TRAINING_RELEASE,
            "backend": keras.backend.backend(),
            "data": self.data.fingerprint,
            "settings": settings,
            "chain": self.chain,
            "alone": self.alone,
            "teacher": self.teacher and self.teacher._asdict(),
            "taught_by": [teacher._format_name(overrides) for teacher in self.taught_by],
        }

    def _format_name(self, overrides: Mapping[str, Any]) -> str:
        identity = self._describe(overrides)
        canonical = json.loads(json.dumps(identity, default=float), parse_int=float)
        digest = hashlib.sha256(json.dumps(canonical, sort_keys=True).encode()).hexdigest()
        method = self.settings.method if self.alone is None else f"control{self.alone + 1}"
        prefix = (
            f"teacher-{self.teacher.name}" if self.teacher else f"chain{self.chain + 1}-{method}"
        )
        return f"{prefix}-seed{self.settings.seed}-{digest[:12]}"

    def build(self, data: ImageSet) -> Chain:
        """Return its untrained models. Every method of a seed and chain gets the same ones."""
        if self.teacher:
            seed = derive_chain_seed(self.settings.seed, self.chain)
            model = build_teacher(
                input_shape=data.form.shape,
                classes=len(data.class_names),
                preprocessing=create_standardization(data.train),
                seed=seed,
                **self.teacher._asdict(),
                **self.settings.get_recipe().get_penalty_options(),
            )
            return Chain([model], seed)
        chain = build_members(self.settings, data, self.chain)
        return chain if self.alone is None else Chain([chain[self.alone]], chain.seed)


@dataclass(frozen=True)
class Design:
    """The trials of one seed on one data set."""

    scale: Scale
    data: ImageSet
    data_reference: DataReference
    seed: int

    def get_chain_trial(self, chain: int, method: str) -> Trial:
        """Return a whole chain, trained by `method`."""
        shape = dict(zip(("nodes", "factor", "stages", "length"), CHAINS[chain], strict=True))
        settings = self.scale.get_settings(**shape, method=method, seed=self.seed).completed(
            self.data
        )
        teachers = self.get_teacher_trials() if needs_teachers(method) else ()
        return Trial(self.data_reference, settings, chain, taught_by=teachers)

    def get_control_trial(self, chain: int, member: int) -> Trial:
        """Return one member alone, for as many epochs as all members of the ring together."""
        settings = replace(self.get_chain_trial(chain, "dcl").settings, method="independent")
        return Trial(
            self.data_reference, _scale_epochs(settings, settings.length), chain, alone=member
        )

    def get_teacher_trials(self) -> tuple[Trial, ...]:
        """Return the teachers, which follow the members' recipe."""
        seed = 0 if self.scale.seeds_share_teachers else self.seed
        recipe = self.scale.get_settings(method="independent", seed=seed).completed(self.data)
        settings = _scale_epochs(recipe, self.scale.teacher_epoch_factor)
        return tuple(
            Trial(self.data_reference, settings, len(CHAINS) + number, teacher=teacher)
            for number, teacher in enumerate(self.scale.teachers)
        )


def _scale_epochs(settings: ResolvedSettings, factor: int) -> ResolvedSettings:
    return replace(
        settings,
        epochs=settings.epochs * factor,
        interval=settings.interval * factor,
        decay_every=settings.decay_every and settings.decay_every * factor,
    )
