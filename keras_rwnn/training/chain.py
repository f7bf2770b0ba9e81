"""A sequence of models that are compiled, trained, saved and displayed together."""

import base64
import io
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack, suppress
from html import escape
from itertools import zip_longest
from typing import Any

import keras
import networkx as nx
import numpy as np
from matplotlib.figure import Figure

from keras_rwnn.analysis.plots.graphs import plot_wiring
from keras_rwnn.backend import translate_out_of_memory
from keras_rwnn.data.augmentation import Augmentation
from keras_rwnn.data.batching import EvaluationBatches, TrainingBatches
from keras_rwnn.data.sources import ArraySource, as_source, is_dataset, iter_dataset_inputs
from keras_rwnn.distribution import count_replicas, get_model_scope, predict_batch
from keras_rwnn.models.randomly_wired import wiring
from keras_rwnn.progress import ProgressCallback, open_progress, suppress_retracing_warnings
from keras_rwnn.training import methods
from keras_rwnn.training.chain_files import read_auxiliary_state, read_chain, write_chain
from keras_rwnn.training.checkpoints import TrainingState, open_checkpoints
from keras_rwnn.training.compilation import (
    Optimizer,
    build_optimizers,
    compile_member,
    validate_compile_settings,
    validate_compiled,
)
from keras_rwnn.training.data_validation import (
    BatchValidator,
    create_validation_source,
    normalize_class_weight,
    split_validation_data,
)
from keras_rwnn.training.feature_cache import use_cached_features
from keras_rwnn.training.identity import (
    CompileConfigTracker,
    describe_run,
    hash_teachers,
    inspect_source,
)
from keras_rwnn.training.loop import TrainingLoop, create_plan
from keras_rwnn.training.member_callbacks import Callbacks, create_member_callbacks
from keras_rwnn.training.member_state import MemberState, build_member_states
from keras_rwnn.training.transfer import match_layers
from keras_rwnn.validation import StrPath, validate_int

_MAX_TABLE_ROWS = 8
# A larger stage is slow to lay out and too dense to read.
_MAX_PLOTTED_NODES = 32
_MAX_PLOTTED_EDGES = 200


class Chain(Sequence[keras.Model]):
    """A sequence of plain Keras models, smallest first, that compile, train and save as one.

    `build_chain` creates one. Methods that transfer no weights also accept unrelated models.

    Attributes:
        seed: Determines the order and augmentation of the training data.
        histories: A `History` for each member from the latest `fit`, even an interrupted one.
    """

    def __init__(self, members: Iterable[keras.Model], seed: int = 0) -> None:
        self._members = list(members)
        if not self._members or not all(isinstance(m, keras.Model) for m in self._members):
            raise ValueError(f"A chain needs one or more Keras models; received {self._members}.")
        self.seed = validate_int("seed", seed, minimum=0)
        self.histories: list[keras.callbacks.History] = []
        self._trained_indices: list[int] = []
        self._compile_configs = CompileConfigTracker()
        self._auxiliary_state: dict[str, Any] = {}

    def __getitem__(self, index: Any) -> Any:
        return self._members[index]

    def __len__(self) -> int:
        return len(self._members)

    def __repr__(self) -> str:
        return f"<Chain of {' / '.join(map(_format_parameter_count, self))} parameters>"

    def _repr_html_(self) -> str:
        return _render_table(self) + _render_wiring(self)

    def compile(
        self,
        optimizer: Optimizer = "rmsprop",
        loss: Any = None,
        **options: Any,
    ) -> None:
        """Compile each member as `keras.Model.compile` does, with its own optimizer and metrics.

        An optimizer instance is copied through `get_config`. For other settings, such as
        `exclude_from_weight_decay`, pass a function that returns a new optimizer.
        """
        with get_model_scope(self[0]):
            for member in self:
                compile_member(member, optimizer, loss, options)

    @suppress_retracing_warnings()
    def fit(
        self,
        x: Any,
        y: Any = None,
        batch_size: int | None = None,
        epochs: int = 1,
        verbose: int | str = "auto",
        callbacks: Callbacks = None,
        validation_split: float = 0.0,
        validation_data: Any = None,
        shuffle: bool = True,
        class_weight: Mapping[Any, float] | None = None,
        sample_weight: Any = None,
        initial_epoch: int = 0,
        steps_per_epoch: int | None = None,
        validation_steps: int | None = None,
        validation_batch_size: int | None = None,
        validation_freq: int | list[int] = 1,
        *,
        method: str | methods.Method = "dcl",
        augment: Augmentation | None = None,
        checkpoint_dir: StrPath | None = None,
        seed: int | None = None,
        progress: ProgressCallback | None = None,
    ) -> list[keras.callbacks.History]:
        """Train every member up to `epochs`, and return a `History` for each.

        The arguments of `keras.Model.fit` have the same meaning, for each member. A second call
        continues from the member that trained last. With `use_ema`, the averages replace the
        weights once, at the end. While the statistics of a batch norm with a momentum above 0.9
        have not converged, they are recomputed from training batches after each epoch.

        A frozen backbone runs once for each image of an array, and once for its mirror image, if
        `augment` is `None` or only flips. With other augmentation it runs in every step.

        Args:
            x: An array, a batched `tf.data.Dataset` or a `keras.utils.PyDataset`.
            callbacks: A function from a member's index to its callbacks, or a list, which is
                copied for each member. They observe one continuous `fit`.
            method: A `rwnn.methods.Method`, or the name of one that requires no teachers.
            augment: `Augment()`, or a function `(images, targets, rng) -> (images, targets)`. It
                is applied to training data only.
            checkpoint_dir: A directory to save to after every turn. The same call resumes from it.
            seed: Determines the order and augmentation of the data; by default the chain's seed.
            progress: Receives each `EpochStatus` and message, instead of the default display.
        """
        for member in self:
            validate_compile_settings(member)
        method = methods.get(method)
        initial_epoch = validate_int("initial_epoch", initial_epoch, minimum=0)
        epochs = validate_int("epochs", epochs, minimum=initial_epoch + 1)
        plan = create_plan(method, len(self), initial_epoch, epochs)
        for source, learner in {(t.source, t.learner) for t in plan if t.source is not None}:
            match_layers(self[source], self[learner])
        callback_lists = create_member_callbacks(callbacks, len(self))

        training_source = as_source(x, y, sample_weight, batch_size, steps_per_epoch)
        validation_source = None
        validation_batch_size = validation_batch_size or batch_size
        if validation_data is not None:
            validation_source = create_validation_source(
                validation_data, validation_batch_size, validation_steps
            )
        elif validation_split:
            training_source, validation_source = split_validation_data(
                training_source, validation_split, validation_batch_size, validation_steps
            )
        uses_checkpoints = checkpoint_dir is not None
        class_weight = normalize_class_weight(class_weight, self[0])
        training_description, training_fingerprint = inspect_source(
            training_source, BatchValidator(self[0], class_weight), uses_checkpoints
        )
        data_descriptions: dict[str, Any] = {
            "training data": training_description,
            "validation data": None,
        }
        fingerprints = {"training data": training_fingerprint}
        replica_count = count_replicas(self[0])
        validation_batches = None
        if validation_source is not None:
            data_descriptions["validation data"], fingerprints["validation data"] = inspect_source(
                validation_source, BatchValidator(self[0]), uses_checkpoints
            )
            validation_batches = EvaluationBatches(validation_source, replica_count)
        seed = self.seed if seed is None else validate_int("seed", seed, minimum=0)
        batches = TrainingBatches(
            training_source, replica_count, seed, shuffle, augment, class_weight
        )

        with translate_out_of_memory(training_description["batch_size"]), ExitStack() as stack:
            progress = stack.enter_context(open_progress(progress, verbose))
            with get_model_scope(self[0]):
                learners, training_batches, validation_batches = use_cached_features(
                    self, method.learners(self), batches, validation_batches, progress
                )
            member_states = build_member_states(
                self, learners, callback_lists, training_batches, epochs=epochs, verbose=verbose
            )
            self._restore_auxiliary_state(method, member_states)
            identity = {}
            if uses_checkpoints:
                identity = describe_run(
                    method, batches, data_descriptions, member_states, self._compile_configs
                )
            loop = TrainingLoop(
                member_states=member_states,
                method=method,
                plan=plan,
                state=TrainingState([initial_epoch] * len(self), list(self._trained_indices)),
                training_batches=training_batches,
                validation_batches=validation_batches,
                validation_freq=validation_freq,
                progress=progress,
            )
            checkpoints = stack.enter_context(
                open_checkpoints(checkpoint_dir, identity, fingerprints)
            )
            self.histories = [state.callbacks.history for state in member_states]
            try:
                loop.run(checkpoints)
            except KeyboardInterrupt:
                raise KeyboardInterrupt(_format_resume_hint(loop.state, checkpoint_dir)) from None
            finally:
                self._trained_indices = loop.state.trained
                self._compile_configs.record_configs([state.model for state in member_states])
                self._record_auxiliary_state(method, member_states)
        return self.histories

    def _record_auxiliary_state(
        self, method: methods.Method, member_states: Sequence[MemberState]
    ) -> None:
        """Keep the method's own variables, so that they are saved with the chain."""
        values = [[v.numpy() for v in state.list_auxiliary_variables()] for state in member_states]
        if any(values):
            self._auxiliary_state = {"teachers": hash_teachers(method), "values": values}

    def _restore_auxiliary_state(
        self, method: methods.Method, member_states: Sequence[MemberState]
    ) -> None:
        """Continue from the recorded variables of a method that had the same teachers."""
        recorded = self._auxiliary_state
        if not recorded or recorded["teachers"] != hash_teachers(method):
            return
        for state, values in zip(member_states, recorded["values"], strict=True):
            if variables := state.list_auxiliary_variables():
                for variable, value in zip(variables, values, strict=True):
                    variable.assign(value)

    @suppress_retracing_warnings()
    def evaluate(
        self,
        x: Any,
        y: Any = None,
        batch_size: int | None = None,
        verbose: int | str = 0,
        sample_weight: Any = None,
        steps: int | None = None,
        return_dict: bool = False,
    ) -> list[Any]:
        """Return the result of `keras.Model.evaluate` for each member."""
        for member in self:
            validate_compiled(member)
        source = as_source(x, y, sample_weight, batch_size, steps, restart=True)
        description = source.inspect_batches(BatchValidator(self[0]))
        inputs = EvaluationBatches(source, count_replicas(self[0])).to_keras_input()
        with translate_out_of_memory(description["batch_size"]):
            return [
                member.evaluate(inputs, verbose=verbose, return_dict=return_dict) for member in self
            ]

    @suppress_retracing_warnings()
    def predict(
        self,
        x: Any,
        batch_size: int | None = None,
        verbose: int | str = 0,
        steps: int | None = None,
    ) -> list[Any]:
        """Return the result of `keras.Model.predict` for each member: one array for each.

        A dataset is read once, so all members predict the same samples in the same order.
        """
        if not is_dataset(x):
            source = ArraySource([x], batch_size, steps)
            inputs = EvaluationBatches(source, count_replicas(self[0])).to_keras_input()
            with translate_out_of_memory(source.batch_size):
                return [member.predict(inputs, verbose=verbose) for member in self]
        batch_outputs = [
            [predict_batch(member, images) for member in self]
            for images in iter_dataset_inputs(x, steps)
        ]
        return [np.concatenate(outputs) for outputs in zip(*batch_outputs, strict=True)]

    def summary(self, print_fn: Callable[[str], Any] | None = None) -> None:
        """Print each member's name, parameter count and stage sizes, one line at a time.

        `chain[index].summary()` lists the layers of one member.
        """
        rows = _build_table(self, range(len(self)))
        rows = [[cell if cell.isprintable() else ascii(cell) for cell in row] for row in rows]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        for row in rows:
            (print_fn or print)("  ".join(map(str.ljust, row, widths)).rstrip())

    def save(self, folder: StrPath) -> None:
        """Save the members, with their optimizers, to a directory that `load_chain` opens."""
        build_optimizers(self)
        metadata = {"seed": self.seed, "trained": self._trained_indices}
        write_chain(folder, self, metadata, self._auxiliary_state)


def load_chain(
    folder: StrPath, *, compile: bool = True, custom_objects: Mapping[str, Any] | None = None
) -> Chain:
    """Load a chain written by `Chain.save`. The keywords are those of `keras.saving.load_model`."""
    members, metadata = read_chain(folder, compile, custom_objects)
    chain = Chain(members, metadata["seed"])
    chain._trained_indices = metadata["trained"]
    chain._auxiliary_state = read_auxiliary_state(folder)
    return chain


def _format_resume_hint(state: TrainingState, checkpoint_dir: StrPath | None) -> str:
    if checkpoint_dir is not None:
        return f"Run it again to continue from the last finished turn in {checkpoint_dir}."
    return (
        "The chain keeps its weights, and chain.histories has the finished epochs. To continue, "
        f"call fit with initial_epoch={min(state.reached)}; checkpoint_dir= automates this."
    )


def _format_parameter_count(member: keras.Model) -> str:
    return f"{member.count_params():,}" if member.built else "?"


def _list_displayed_indices(length: int) -> list[int]:
    """Return all member indices, or the first and last ones of a long chain."""
    if length <= _MAX_TABLE_ROWS:
        return list(range(length))
    return [*range(_MAX_TABLE_ROWS // 2), *range(length - _MAX_TABLE_ROWS // 2, length)]


def _build_table(members: Sequence[keras.Model], indices: Iterable[int]) -> list[list[str]]:
    """Return the headings, then each member's name, parameter count and stage sizes."""
    rows = [
        [
            str(index + 1),
            members[index].name,
            _format_parameter_count(members[index]),
            *map(_format_stage_size, wiring(members[index])),
        ]
        for index in indices
    ]
    headings = ["member", "name", "parameters"]
    headings += [f"stage {index + 1}" for index in range(max(map(len, rows)) - len(headings))]
    return [headings, *(row + [""] * (len(headings) - len(row)) for row in rows)]


def _render_table(members: Sequence[keras.Model]) -> str:
    """Return the table of the members as HTML."""
    headings, *rows = _build_table(members, _list_displayed_indices(len(members)))
    if omitted_count := len(members) - len(rows):
        rows.insert(len(rows) // 2, ["⋮", f"{omitted_count:,} more"])

    def render_row(tag: str, cells: list[str]) -> str:
        html = "".join(
            f'<{tag} style="text-align: center">{escape(cell)}</{tag}>'
            for cell, _ in zip_longest(cells, headings, fillvalue="")
        )
        return f"<tr>{html}</tr>"

    body = "".join(render_row("td", row) for row in rows)
    return f"<table><thead>{render_row('th', headings)}</thead><tbody>{body}</tbody></table>"


def _format_stage_size(graph: nx.DiGraph) -> str:
    counts = {"node": len(graph), "edge": graph.size()}
    return ", ".join(
        f"{count:,} {noun}{'' if count == 1 else 's'}" for noun, count in counts.items()
    )


def _render_wiring(members: Sequence[keras.Model]) -> str:
    """Return HTML images of the wiring: one for nested members, otherwise one for each member."""
    if all(map(_is_plottable, members)):
        with suppress(ValueError):  # The members are not nested.
            return _render_image(plot_wiring(members), "wiring")
    return "".join(
        _render_image(plot_wiring(members[index]), f"wiring of member {index + 1}")
        for index in _list_displayed_indices(len(members))
        if _is_plottable(members[index])
    )


def _is_plottable(member: keras.Model) -> bool:
    graphs = wiring(member)
    return bool(graphs) and all(
        len(graph) <= _MAX_PLOTTED_NODES and graph.size() <= _MAX_PLOTTED_EDGES for graph in graphs
    )


def _render_image(figure: Figure, title: str) -> str:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=80)
    uri = f"data:image/png;base64,{base64.b64encode(buffer.getvalue()).decode()}"
    return f'<div><img alt="{title}" title="{title}" style="max-width: 100%" src="{uri}"></div>'
