"""The classification task: chains trained on labeled images, optionally with teachers."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import filelock
import keras
import numpy as np

from keras_rwnn.backend import describe_devices, is_bfloat16_emulated
from keras_rwnn.data.image_set import Images, ImageSet, validate_size
from keras_rwnn.data.readers.arrays import IN_MEMORY_SOURCE
from keras_rwnn.export.metadata import fingerprint_split
from keras_rwnn.formatting import format_truncated_list
from keras_rwnn.models.backbones import (
    PreparedBackbone,
    clone_member,
    hash_backbone,
)
from keras_rwnn.models.cost import count_multiply_adds
from keras_rwnn.models.ensemble import build_ensemble
from keras_rwnn.progress import ProgressCallback
from keras_rwnn.runs.calibration import calibrate_members
from keras_rwnn.runs.chains import (
    build_compiled_chain,
    build_symbolic_chain,
    create_method,
    get_fit_arguments,
    hash_architecture,
    resolve_within_budget,
    validate_memory,
)
from keras_rwnn.runs.classification_inputs import InputReader, get_stored_preset_values
from keras_rwnn.runs.classification_report import REPORT_NAME, write_classification_report
from keras_rwnn.runs.datasets import (
    DataReference,
    ignore_event,
    read_referenced_data,
)
from keras_rwnn.runs.estimate import Estimate, estimate_chain_seconds
from keras_rwnn.runs.evaluation import describe_source, find_majority_label
from keras_rwnn.runs.evaluation_data import (
    MAX_CALIBRATION_IMAGES,
    read_evaluation_images,
    store_images,
)
from keras_rwnn.runs.history import (
    HISTORY_NAME,
    TENSORBOARD_NAME,
    add_tensorboard_logging,
    iter_history_rows,
    validate_tensorboard,
    write_history,
)
from keras_rwnn.runs.lifecycle import (
    MANIFEST_KIND,
    SPLIT_NAME,
    ExportInputs,
    Task,
    get_first_release,
)
from keras_rwnn.runs.model_files import load_ensemble, load_members, save_models
from keras_rwnn.runs.predictions import classify_images
from keras_rwnn.runs.pretrained import (
    InitialRun,
    Pretrained,
    get_backbone_name,
)
from keras_rwnn.runs.run import Run, generate_random_images, select_evenly_spaced
from keras_rwnn.runs.score_tables import format_class_scores, format_model_scores
from keras_rwnn.runs.scoring import (
    EnsembleParameters,
    compute_results,
    get_classifier_activation,
    iter_probabilities,
)
from keras_rwnn.runs.settings import (
    FUNCTION_SETTINGS,
    ResolvedSettings,
    Settings,
    serialize_settings,
)
from keras_rwnn.runs.teachers import load_teacher, validate_teacher_accuracy, validate_teacher_paths
from keras_rwnn.runs.workers import (
    Job,
    Workers,
    create_worker_logger,
    raise_failures,
    validate_shared_directory,
)
from keras_rwnn.storage.atomic import hash_file
from keras_rwnn.storage.directories import validate_identity
from keras_rwnn.storage.snapshots import read_snapshot, write_snapshot
from keras_rwnn.training.identity import describe_object
from keras_rwnn.training.member_callbacks import Callbacks, create_member_callbacks
from keras_rwnn.validation import StrPath


class _TrainedChain(NamedTuple):
    members: list[keras.Model]
    history: list[dict[str, Any]]


@dataclass(frozen=True)
class _ChainTrainer:
    """Trains or resumes any chain of a run. It is pickled for the workers."""

    settings: ResolvedSettings
    pretrained: Pretrained
    callbacks: Callbacks
    checkpoint_directory: Path
    tensorboard_directory: Path | None

    def train_chain(
        self,
        index: int,
        data: ImageSet,
        teachers: Sequence[keras.Model],
        progress: ProgressCallback,
    ) -> _TrainedChain:
        settings, member_offset = self.settings, index * self.settings.length
        chain = build_compiled_chain(settings, data, index, self.pretrained)
        sizes = ", ".join(f"{member.count_params():,}" for member in chain)
        progress(f"Chain {index + 1} of {settings.chains}: members of {sizes} parameters.")
        if self.tensorboard_directory:
            progress = add_tensorboard_logging(progress, self.tensorboard_directory, member_offset)
        callbacks = self.callbacks
        member_callbacks = create_member_callbacks(
            (lambda member: callbacks(member_offset + member))
            if callable(callbacks)
            else callbacks,
            settings.length,
        )
        chain.fit(
            **get_fit_arguments(settings, data.train, data.validation, teachers, member_callbacks),
            checkpoint_dir=self.checkpoint_directory / f"chain-{index + 1}",
            progress=progress,
        )
        plan = create_method(settings, teachers).plan(len(chain), 0, settings.epochs)
        history = [{"chain": index + 1, **row} for row in iter_history_rows(chain, plan)]
        # The clones have no optimizers, so those are freed before the next chain trains.
        return _TrainedChain(list(map(clone_member, chain)), history)

    def train_on_worker(
        self,
        index: int,
        source: DataReference | ImageSet,
        teacher_paths: Sequence[Path],
        manifest_path: Path,
    ) -> None:
        validate_shared_directory(manifest_path)
        data = source if isinstance(source, ImageSet) else read_referenced_data(source)
        # Blocks, because the subprocess of a dead worker may still hold this chain's checkpoint.
        with filelock.FileLock(self.checkpoint_directory / f"chain-{index + 1}.lock"):
            teachers = [load_teacher(path, data) for path in teacher_paths]
            logger = create_worker_logger(f"chain {index + 1}")
            members, history = self.train_chain(index, data, teachers, logger)
            output = {"weights": [member.get_weights() for member in members], "history": history}
            write_snapshot(self._get_worker_output_path(index), output)

    def collect_worker_output(self, index: int, data: ImageSet) -> _TrainedChain:
        """Return the chain that a worker trained, and delete its output file.

        Resuming the checkpoint here instead would call the user's callbacks a second time.
        """
        path = self._get_worker_output_path(index)
        output = read_snapshot(path)
        chain = build_compiled_chain(self.settings, data, index, self.pretrained)
        members = list(map(clone_member, chain))
        for member, weights in zip(members, output["weights"], strict=True):
            member.set_weights(weights)
        path.unlink()
        return _TrainedChain(members, output["history"])

    def _get_worker_output_path(self, index: int) -> Path:
        return self.checkpoint_directory / f"chain-{index + 1}-output.npz"


class ClassificationTask(Task):
    """Trains `chains` chains, and scores their members and ensembles on the test images."""

    name = "classify"

    def prepare(self, stored_manifest: Mapping[str, Any] | None) -> None:
        options = dict(self.options)
        teachers = options.pop("teachers", [])
        skip_unreadable = options.pop("skip_unreadable", False)
        self.callbacks: Callbacks = options.pop("callbacks", None)
        self.uses_tensorboard = options.pop("tensorboard", False)
        worker_options = [options.pop(name, None) for name in ("jobs", "scheduler", "threads")]
        backbone, init = options.pop("backbone", None), options.pop("init", None)
        self.validate_options(options, Settings)
        requested = Settings(**options, backbone=get_backbone_name(backbone))
        self.initial_run = None
        if init is not None:
            self.initial_run = InitialRun(
                Path(init.folder if isinstance(init, Run) else init).resolve()
            )
            requested = self.initial_run.inherit_settings(requested)
        if requested.family == "ba" and get_first_release(stored_manifest) is None:
            requested = replace(requested, family="ba_star")  # What "ba" meant up to 0.3.0.
        self.teacher_paths = validate_teacher_paths(teachers, requested.method)
        uses_workers = any(option is not None for option in worker_options)
        self.workers = Workers(*worker_options) if uses_workers else None
        requested = self._avoid_emulated_precision(requested, stored_manifest)
        # Raises if two members, even of different chains, would write to one file.
        member_callbacks = create_member_callbacks(
            self.callbacks, requested.chains * requested.length
        )
        self.callback_descriptions = {
            f"member {number}": list(map(describe_object, callbacks))
            for number, callbacks in enumerate(member_callbacks, start=1)
            if callbacks
        }
        if self.uses_tensorboard:
            validate_tensorboard()

        reader = InputReader(
            self.source, requested, skip_unreadable, self.directory, stored_manifest, self.progress
        )
        self.data, self.worker_data, self.backbone_name, self.pretrained = (
            reader.read_for_initial_run(self.initial_run)
            if self.initial_run
            else reader.read_for_backbone(backbone)
        )
        self.settings = self._resolve_settings(requested, stored_manifest)
        self.epochs = self.settings.epochs
        self.symbolic_chains = [
            build_symbolic_chain(self.settings, self.data, index, self.pretrained)
            for index in range(self.settings.chains)
        ]
        is_custom = any(callable(getattr(requested, name)) for name in FUNCTION_SETTINGS)
        self.architecture = hash_architecture(self.symbolic_chains) if is_custom else None
        self.memory = max(
            validate_memory(chain, self.settings, len(self.data.train))
            for chain in self.symbolic_chains
        )
        for message in (self._describe_data(), self.data.split, *self.data.notes):
            self.progress(message)
        self.teachers = [load_teacher(path, self.data) for path in self.teacher_paths]
        for path, teacher in zip(self.teacher_paths, self.teachers, strict=True):
            validate_teacher_accuracy(path, teacher, self.data, self.progress)

    def _avoid_emulated_precision(
        self, requested: Settings, stored_manifest: Mapping[str, Any] | None
    ) -> Settings:
        """Replace bfloat16 with float32 where it is slower, unless stored models already use it."""
        if (
            requested.precision != "mixed_bfloat16"
            or (stored_manifest and stored_manifest["settings"]["precision"] != "float32")
            or self.initial_run
            or (self.workers and self.workers.scheduler)  # Its machines may differ from this one.
            or not is_bfloat16_emulated()
        ):
            return requested
        self.progress("This processor has no bfloat16 instructions, so the run uses float32.")
        return replace(requested, precision="float32")

    def _resolve_settings(
        self, requested: Settings, stored_manifest: Mapping[str, Any] | None
    ) -> ResolvedSettings:
        """Resolve `requested`. A resumed run keeps the values that its preset had at its start."""
        values = serialize_settings(requested)
        explicit = {name: value for name, value in values.items() if value is not None}
        self.preset_names = [name for name in values if name not in explicit]
        if stored_manifest and stored_manifest["data"]["fingerprint"] == self.data.fingerprint:
            stored_values = get_stored_preset_values(stored_manifest)
            if explicit.pop("epochs", None):
                stored_values.pop("epochs", None)
            explicit["size"] = validate_size(requested.size or self.data.form.size)
            identity = {"settings": stored_manifest["settings"] | explicit}
            validate_identity(self.manifest_path, MANIFEST_KIND, identity)
            self.preset_names = list(stored_values)
            requested = replace(requested, **stored_values)
        requested = replace(requested, backbone=self.backbone_name)
        return resolve_within_budget(requested, self.data, self.pretrained)

    def _describe_data(self) -> str:
        form, class_names = self.data.form, self.data.class_names
        flips = "mirrored at random; --no-flip disables that"
        return (
            f"{len(class_names):,} classes{', several per image' if self.data.multi_label else ''}"
            f": {format_truncated_list(class_names)}. Images are read at {form.height}x{form.width}"
            f" in {'grayscale' if form.channels == 1 else 'color'}, and "
            f"{flips if self.settings.flip else 'never mirrored'}."
        )

    def get_identity(self) -> dict[str, Any]:
        settings = serialize_settings(self.settings)
        del settings["epochs"]
        return {
            "settings": settings,
            "architecture": self.architecture,
            "pretrained weights": self._hash_pretrained_weights(),
            # A finished run does not open its checkpoint, which also records them.
            "callbacks": self.callback_descriptions or None,
            "class_names": self.data.class_names,
            "form": self.data.form.to_dict(),
            "data": {"training images": len(self.data.train), "fingerprint": self.data.fingerprint},
            "teachers": [hash_file(path) for path in self.teacher_paths] or None,
        }

    def _hash_pretrained_weights(self) -> str | None:
        if isinstance(self.pretrained, PreparedBackbone):
            return hash_backbone(self.pretrained.layer)
        return self.pretrained.hash_models() if self.pretrained else None

    def get_details(self) -> dict[str, Any]:
        details: dict[str, Any] = {
            "left_to_preset": self.preset_names,
            "source": self.data.source,
            "split": self.data.split,
            "notes": self.data.notes,
        }
        if self.workers:
            details["threads"] = self.workers.threads
        return details

    def train(self) -> None:
        tensorboard_directory = self.directory.absolute() / TENSORBOARD_NAME
        trainer = _ChainTrainer(
            self.settings,
            self.pretrained,
            self.callbacks,
            self.checkpoint_directory.resolve() if self.workers else self.checkpoint_directory,
            tensorboard_directory if self.uses_tensorboard else None,
        )
        indices = range(self.settings.chains)
        if self.workers:
            self._train_on_workers(self.workers, trainer)
            chains = [trainer.collect_worker_output(index, self.data) for index in indices]
        else:
            chains = [
                trainer.train_chain(index, self.data, self.teachers, self.progress)
                for index in indices
            ]
        self.members = [member for chain in chains for member in chain.members]
        self.history = [row for chain in chains for row in chain.history]

    def _train_on_workers(self, workers: Workers, trainer: _ChainTrainer) -> None:
        arguments = (self.worker_data, self.teacher_paths, self.manifest_path.resolve())
        jobs = [
            Job(f"chain {index + 1}", partial(trainer.train_on_worker, index, *arguments))
            for index in range(self.settings.chains)
        ]
        raise_failures(workers.run(jobs, self.checkpoint_directory / "workers.log", self.progress))

    def write_outputs(self, directory: Path) -> dict[str, Any]:
        self.progress("Scoring the members on the test images.")
        train, validation, test = self.data.train, self.data.validation, self.data.test
        ensemble_parameters = calibrate_members(self.members, validation)
        majority_label = find_majority_label(train.y)
        scores = compute_results(self.members, test, ensemble_parameters, majority_label)

        ensemble = build_ensemble(
            self.members,
            classifier_activation=get_classifier_activation(train.y),
            temperature=ensemble_parameters.temperature,
        )
        save_models(directory, self.members, ensemble)
        split = {
            "train": train.digests,
            "validation": validation.digests,
            "test": test.digests,
            "test_labels": test.y,
            "test_probabilities": scores.probabilities,
            "test_decisions": scores.decisions,
            "stacking": ensemble_parameters.stacking_weights,
            "majority_class": majority_label,
        }
        if self.initial_run:
            split["inherited"] = self.initial_run.read_seen_digests()
        if self.data.source == IN_MEMORY_SOURCE:
            store_images(self.data, directory)
            split["test_names"] = test.names
        write_snapshot(directory / SPLIT_NAME, split)
        write_history(directory / HISTORY_NAME, self.history)
        return {"split": "test", "class_names": self.data.class_names, **scores.results}

    def write_derived_outputs(self, directory: Path) -> None:
        if not (directory / REPORT_NAME).exists():
            self.write_report(Run(directory), self.data.test, None)

    def describe_outputs(self) -> list[str]:
        return [f"Finished. The report is {self.directory / REPORT_NAME}."]

    def estimate(self, stored_manifest: Mapping[str, Any] | None) -> Estimate:
        start_time = time.perf_counter()
        self.prepare(stored_manifest)
        preparation_seconds = time.perf_counter() - start_time
        self.progress(describe_devices())
        self.progress("Timing a few steps of each member.")
        chain_seconds = estimate_chain_seconds(
            self.settings, self.data, self.teachers, self.symbolic_chains[0][-1], self.pretrained
        )
        members = [member for chain in self.symbolic_chains for member in chain]
        return Estimate(
            settings=self.settings,
            parameters=[member.count_params() for member in members],
            multiply_adds=[count_multiply_adds(member) for member in members],
            memory=self.memory,
            seconds=preparation_seconds + self.settings.chains * chain_seconds,
        )

    @classmethod
    def load_model(cls, run: Run, model_name: str | int) -> keras.Model:
        if model_name == "ensemble":
            return load_ensemble(run.folder)
        sizes = [member["parameters"] for member in run.results["members"]]
        indices = {str(index + 1): index for index in range(len(sizes))}
        indices |= {"smallest": sizes.index(min(sizes)), "largest": sizes.index(max(sizes))}
        if str(model_name) not in indices:
            raise ValueError(
                f"model must be smallest, largest, ensemble or a number from 1 to {len(sizes)}; "
                f"received {model_name!r}."
            )
        return load_members(run.folder, [indices[str(model_name)] + 1])[0]

    @classmethod
    def evaluate(
        cls, run: Run, source: Any, options: Mapping[str, Any], progress: ProgressCallback
    ) -> dict[str, Any]:
        images, excluded_counts = read_evaluation_images(run, source, options, progress)
        temperature = run.results.get("ensemble_temperature", 1.0)  # Absent up to 0.4.0.
        parameters = EnsembleParameters(temperature, run.split["stacking"])
        scores = compute_results(run.members(), images, parameters, run.split["majority_class"])
        return {
            "split": "test" if source is None else describe_source(source),
            "left_out": excluded_counts,
            "class_names": run.class_names,
            **scores.results,
        }

    @classmethod
    def predict(
        cls,
        run: Run,
        model_name: str | int,
        paths: list[StrPath] | np.ndarray,
        options: Mapping[str, Any],
        progress: ProgressCallback,
    ) -> list[Any]:
        iter_blocks = partial(iter_probabilities, [run.model(model_name)])
        return classify_images(iter_blocks, run.classifier_spec, paths, options, progress)

    @classmethod
    def write_report(
        cls, run: Run, test_images: Images | None, progress: ProgressCallback | None
    ) -> Path:
        return write_classification_report(run, test_images, progress)

    @classmethod
    def get_export_inputs(
        cls, run: Run, model_name: str | int, int8: bool, image_count: int
    ) -> ExportInputs:
        model = run.model(model_name)
        test_count = len(run.split["test"])
        options: dict[str, Any] = {"resize_rule": run.form.resize_rule}
        seen_digests = np.concatenate([run.split["train"], run.split["validation"]])
        options["metadata"] = {
            "form": run.form.to_dict(),
            "split": fingerprint_split(seen_digests, run.split["test"]),
        }
        if int8:
            try:
                options["calibration"] = run.training_images(MAX_CALIBRATION_IMAGES)
            except FileNotFoundError as error:
                raise FileNotFoundError(f"int8 is calibrated on training images. {error}") from None
        try:
            test, _ = read_evaluation_images(run, None, {}, ignore_event)
        except (OSError, ValueError):
            options["images"] = (
                options["calibration"] if int8 else generate_random_images(run.form.shape)
            )
            substitute = "training" if int8 else "random"
            note = f"Compared on {substitute} images, because the test images are unavailable."
        else:
            sample = test.subset(select_evenly_spaced(len(test), image_count))
            options |= {"images": np.asarray(sample.x[:]), "labels": sample.y}
            note = f"Compared on {len(sample):,} of the run's {test_count:,} test images."
        return ExportInputs(model, options, note)

    @classmethod
    def format_results(cls, results: Mapping[str, Any], detailed: bool = False) -> str:
        text = format_model_scores(results)
        return f"{text}\n{format_class_scores(results)}" if detailed else text
