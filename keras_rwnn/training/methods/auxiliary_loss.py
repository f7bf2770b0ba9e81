"""Training with an auxiliary loss between a member and its peers or teachers."""

import inspect
import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops

from keras_rwnn.backend import Tensor
from keras_rwnn.data.sources import Batch
from keras_rwnn.distribution import count_replicas, get_model_scope
from keras_rwnn.models.features import build_feature_extractor, has_single_input_output_graph
from keras_rwnn.models.heads import infer_classifier_activation
from keras_rwnn.training.compilation import get_loss_name
from keras_rwnn.training.optimizers import JointOptimizer

# Far below the usual 1e-7, which a temperature of 5 would raise to 0.04.
_MIN_PROBABILITY = 1e-30
_MIN_COMPLEMENT = 2.0**-24  # The distance from 1 to the next smaller float32.
_REGRESSION_LOSS_PREFIXES = ("mean", "mse", "mae", "mape", "msle", "huber", "logcosh")


class ClassifierOutputs(NamedTuple):
    """A classifier's outputs for one batch.

    Attributes:
        output: The model's output: probabilities or logits, in the model's dtype.
        logits: Zero-mean float32 logits of shape (batch, classes). For independent labels the shape
            is (batch, labels, 2): each label is a distribution over two classes.
        features: Float32 feature maps, lowest first, or the logits if none are accessible.
    """

    output: Tensor
    logits: Tensor
    features: tuple[Tensor, ...]


class OutputExtractor:
    """Computes `ClassifierOutputs`, from the probabilities or logits of `model`.

    A teacher or peer receives the `student`'s extractor, whose type of labels it must predict.
    `network` runs instead of `model`: it is the head, if the inputs are a backbone's features.
    """

    def __init__(
        self,
        model: keras.Model,
        images: np.ndarray,
        include_features: bool,
        student: "OutputExtractor | None" = None,
        network: keras.Model | None = None,
    ) -> None:
        extracts_features = include_features and has_single_input_output_graph(model)
        self.network = build_feature_extractor(model) if extracts_features else network or model
        try:
            raw_outputs = self.network(images, training=False)
        except Exception as error:
            raise ValueError(
                f"{model.name!r} fails on images of shape {images.shape[1:]}. Members and teachers "
                f"receive the same images, so any resizing must be part of the model.\n{error}"
            ) from error
        output, *other_outputs = keras.tree.flatten(raw_outputs)
        has_multiple_outputs = bool(other_outputs) and self.network is model
        values = ops.convert_to_numpy(ops.cast(output, "float32"))
        self._activation = infer_classifier_activation(model, values)
        self.is_binary: bool = (
            student.is_binary if student else _has_binary_labels(model, self._activation)
        )
        if has_multiple_outputs or values.ndim != 2 or (values.shape[1] < 2 and not self.is_binary):
            suffix = " among several" if has_multiple_outputs else ""
            raise ValueError(
                f"{model.name!r} must have one output, with a probability or logit for each of two "
                f"or more classes; received one of shape {tuple(output.shape[1:])}{suffix}."
            )
        if self.is_binary and self._activation == "softmax":
            raise ValueError(
                f"{model.name!r} ends in a softmax, but the first member predicts independent "
                'labels. Build every member and teacher with classifier_activation="sigmoid".'
            )
        self.sample_outputs = self._convert_outputs(raw_outputs)

    def __call__(self, images: Tensor, training: bool) -> ClassifierOutputs:
        return self._convert_outputs(self.network(images, training=training))

    def _convert_outputs(self, raw_outputs: Tensor) -> ClassifierOutputs:
        output, *features = keras.tree.flatten(raw_outputs)
        logits = ops.cast(output, "float32")
        if self._activation == "softmax":
            logits = ops.log(ops.maximum(logits, _MIN_PROBABILITY))
        elif self._activation == "sigmoid":
            complement = ops.maximum(1 - logits, _MIN_COMPLEMENT)
            logits = ops.log(ops.maximum(logits, _MIN_PROBABILITY)) - ops.log(complement)
        if self.is_binary:
            features = features or [logits]
            logits = ops.stack([ops.zeros_like(logits), logits], axis=-1)
        logits = logits - ops.mean(logits, axis=-1, keepdims=True)
        features = [ops.cast(feature_map, "float32") for feature_map in features or [logits]]
        return ClassifierOutputs(output, logits, tuple(features))


class _PlainExtractor:
    """Returns the output of a model without teachers or peers, which need not be a classifier."""

    def __init__(self, network: keras.Model, inputs: np.ndarray) -> None:
        self.network = network
        self.sample_outputs = self(inputs, training=False)

    def __call__(self, inputs: Tensor, training: bool) -> ClassifierOutputs:
        output = self.network(inputs, training=training)
        return ClassifierOutputs(output, output, ())


def _has_binary_labels(member: keras.Model, activation: str | None) -> bool:
    """Return whether each output of `member` is an independent label. Rejects a regressor."""
    loss_name = get_loss_name(member) if member.compiled else ""
    if activation == "softmax" or "categorical" in loss_name:
        return False
    if activation is None and loss_name.startswith(_REGRESSION_LOSS_PREFIXES):
        raise ValueError(
            f"{member.name!r} is a regression model (loss={member.loss!r}), but DML, AvgMKD and "
            'AMTML match probabilities. Use method="dcl", "independent" or "mothernets".'
        )
    return activation == "sigmoid" or loss_name.startswith("binary")


def flatten_samples(values: Tensor) -> Tensor:
    """Return `values` with one row for each sample."""
    return ops.reshape(values, (-1, math.prod(values.shape[1:])))


class AuxiliaryLoss(ABC):
    """A term added to a member's compiled loss. `optimizer` trains its `variables`, if any."""

    variables: Sequence[keras.Variable] = ()
    optimizer: keras.Optimizer | None = None

    def build(  # noqa: B027
        self, student: ClassifierOutputs, teachers: Sequence[ClassifierOutputs]
    ) -> None:
        """Create the variables for outputs of these shapes."""

    @abstractmethod
    def compute_loss(
        self, student: ClassifierOutputs, teachers: Sequence[ClassifierOutputs], weights: Tensor
    ) -> Tensor:
        """Return the batch's mean loss. `teachers`, which may be peers, carry no gradient."""


def compute_kl_divergence(log_target: Tensor, log_student: Tensor, weights: Tensor) -> Tensor:
    """Return KL(target || student), weighted and averaged over the batch like a Keras loss.

    The inputs are log-probabilities, so the result is finite for saturated outputs. Independent
    labels are averaged, as in binary cross-entropy.
    """
    divergences = ops.sum(ops.exp(log_target) * (log_target - log_student), axis=-1)
    if len(divergences.shape) > 1:
        divergences = ops.mean(divergences, axis=-1)
    return ops.mean(weights * divergences)


class AuxiliaryLossModel(keras.Model):
    """Trains `members` on the same batches, each with its own loss, metrics and optimizer.

    The validation loss excludes `auxiliary_loss`.

    Attributes:
        heads: If the batches are the features of a frozen backbone, the rest of each member.
    """

    def __init__(
        self,
        members: Sequence[keras.Model],
        auxiliary_loss: AuxiliaryLoss | None = None,
        teachers: Sequence[keras.Model] = (),
    ) -> None:
        super().__init__(dtype="float32", autocast=False)
        self.members = list(members)
        self.auxiliary_loss = auxiliary_loss
        self.teachers = list(teachers)
        self.heads: list[keras.Model] = []

    def get_network(self, model: keras.Model) -> keras.Model:
        """Return the part of `model` that receives the batches."""
        return self.heads[self.members.index(model)] if self.heads else model

    def build_and_compile(self, batch: Batch) -> None:
        """Build and compile for batches like `batch`. The members' optimizers must be built."""
        x, y, weights = keras.utils.unpack_x_y_sample_weight(tuple(part[:2] for part in batch))
        models = [*self.members, *self.teachers]
        self._extractors = self._create_extractors(models, x)
        self.networks = [extractor.network for extractor in self._extractors]
        sample_outputs = [extractor.sample_outputs for extractor in self._extractors]
        _validate_class_counts(models, sample_outputs)
        first_member = self.members[0]
        with get_model_scope(first_member):
            if self.auxiliary_loss is not None:
                self.auxiliary_loss.build(sample_outputs[0], sample_outputs[1:])
            for member, outputs in zip(self.members, sample_outputs, strict=False):
                member.compute_metrics(x, y, outputs.output, weights)  # Builds the metrics.
            optimizers, variable_groups = zip(*self._list_variable_groups(), strict=True)
            self.built = True
            self.compile(
                JointOptimizer(optimizers, [len(group) for group in variable_groups]),
                run_eagerly=first_member.run_eagerly,
                steps_per_execution=first_member.steps_per_execution,
                jit_compile=all(member.jit_compile for member in self.members),
            )

    def _create_extractors(self, models: Sequence[keras.Model], x: np.ndarray) -> list[Any]:
        if self.auxiliary_loss is None:
            return [_PlainExtractor(self.get_network(model), x) for model in models]
        extractors: list[OutputExtractor] = []
        for model in models:
            student, network = next(iter(extractors), None), self.get_network(model)
            extractors.append(OutputExtractor(model, x, bool(self.teachers), student, network))
        return extractors

    def _list_variable_groups(self) -> list[tuple[keras.Optimizer, Sequence[keras.Variable]]]:
        groups = [(member.optimizer, member.trainable_variables) for member in self.members]
        if self.auxiliary_loss is not None and self.auxiliary_loss.optimizer is not None:
            groups.append((self.auxiliary_loss.optimizer, self.auxiliary_loss.variables))
        return groups

    # Excludes the teachers without setting `trainable`, which would modify the user's models.
    @property
    def trainable_variables(self) -> list[keras.Variable]:
        return [variable for _, group in self._list_variable_groups() for variable in group]

    trainable_weights = trainable_variables

    @property
    def non_trainable_variables(self) -> list[keras.Variable]:
        trainable_ids = set(map(id, self.trainable_variables))
        # With heads, this omits the backbone, which JAX would pass to every step.
        variables = [v for head in self.heads for v in head.variables] or self.variables
        return [variable for variable in variables if id(variable) not in trainable_ids]

    @property
    def metrics(self) -> list[keras.Metric]:
        member_metrics = [metric for member in self.members for metric in member.metrics]
        return [*super().metrics[:1], *member_metrics]

    def call(self, x: Tensor, training: bool = False) -> Any:
        member_count = len(self.members)
        outputs = [extractor(x, training) for extractor in self._extractors[:member_count]]
        if training:
            outputs += [extractor(x, False) for extractor in self._extractors[member_count:]]
        return outputs, [_sum_stateless_losses(member) for member in self.members]

    def compute_loss(
        self,
        x: Any = None,
        y: Any = None,
        y_pred: Any = None,
        sample_weight: Any = None,
        training: bool = True,
    ) -> Tensor:
        outputs, penalties = y_pred
        replica_count = count_replicas(self)
        losses = []
        for index, member in enumerate(self.members):
            student, teachers = outputs[index], [*outputs[:index], *outputs[index + 1 :]]
            parameters = inspect.signature(member.compute_loss).parameters
            kwargs = {"training": training} if "training" in parameters else {}
            loss = member.compute_loss(x, y, student.output, sample_weight, **kwargs)
            loss += penalties[index] - _sum_stateless_losses(member)
            if training and teachers and self.auxiliary_loss is not None:
                teachers = keras.tree.map_structure(ops.stop_gradient, teachers)
                weights = ops.ones_like(flatten_samples(student.logits)[:, 0])
                if sample_weight is not None:
                    weights = ops.reshape(ops.cast(sample_weight, "float32"), [-1])
                # Keras sums the gradients of the replicas.
                loss += self.auxiliary_loss.compute_loss(student, teachers, weights) / replica_count
            loss_tracker = next(metric for metric in member.metrics if metric.name == "loss")
            loss_tracker.update_state(loss * replica_count, sample_weight=ops.shape(x)[0])
            losses.append(loss)
        return sum(losses)

    def compute_metrics(self, x: Any, y: Any, y_pred: Any, sample_weight: Any = None) -> Any:
        return _merge_logs(
            [
                member.compute_metrics(x, y, outputs.output, sample_weight)
                for member, outputs in zip(self.members, y_pred[0], strict=False)
            ]
        )

    def get_metrics_result(self) -> dict[str, Any]:
        return _merge_logs([member.get_metrics_result() for member in self.members])

    def get_member_logs(self, member: keras.Model, logs: dict[str, Any] | None) -> dict[str, Any]:
        """Return the entries of `logs` for `member`, with the keys that `member.fit` uses."""
        suffix = f"/{self.members.index(member)}"
        return {
            key.removesuffix(suffix): value
            for key, value in (logs or {}).items()
            if key.endswith(suffix)
        }


def _merge_logs(member_logs: Sequence[dict[str, Any]]) -> dict[str, Any]:
    return {
        f"{key}/{index}": value
        for index, logs in enumerate(member_logs)
        for key, value in logs.items()
    }


def _sum_stateless_losses(member: keras.Model) -> Tensor:
    """Return the sum of the `add_loss` terms on JAX, where they exist only during `call`."""
    return sum(map(ops.sum, member.losses), 0.0) if keras.backend.backend() == "jax" else 0.0


def _validate_class_counts(
    models: Sequence[keras.Model], sample_outputs: Sequence[ClassifierOutputs]
) -> None:
    class_counts = [outputs.logits.shape[1] for outputs in sample_outputs]
    for model, class_count in zip(models, class_counts, strict=True):
        if class_count != class_counts[0]:
            raise ValueError(
                f"{model.name!r} has {class_count} classes, but {models[0].name!r} has "
                f"{class_counts[0]}. Members and teachers must have the same classes."
            )
