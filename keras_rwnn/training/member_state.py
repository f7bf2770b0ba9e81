"""The learner, callbacks and variables of each member during `Chain.fit`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
from keras.callbacks import Callback

from keras_rwnn.data.batching import TrainingBatches
from keras_rwnn.models.backbones import find_backbone
from keras_rwnn.training.compilation import build_optimizers
from keras_rwnn.training.member_callbacks import MemberCallbackAdapter, MemberCallbackList
from keras_rwnn.training.methods.auxiliary_loss import AuxiliaryLossModel
from keras_rwnn.training.normalization import BatchNormCalibration


@dataclass(frozen=True)
class MemberState:
    """One member's training state.

    Attributes:
        member: The model in the chain.
        learner: The model whose `fit` trains the member. Several members may share it.
        model: The model that callbacks receive and whose optimizer is applied: the member, or a
            custom method's wrapper around it.
        callbacks: The member's callbacks and history.
        calibration: The callback that corrects unconverged batch-norm statistics.
    """

    member: keras.Model
    learner: keras.Model
    model: keras.Model
    callbacks: MemberCallbackList
    calibration: BatchNormCalibration

    def wrap_callback(self, callback: Callback) -> Callback:
        """Return a callback for `learner.fit` through which `callback` observes only `member`."""
        if isinstance(self.learner, AuxiliaryLossModel):
            return MemberCallbackAdapter(callback, self.member, self.learner)
        return callback

    def get_values(self) -> list[np.ndarray]:
        """Return a copy of every variable that training updates."""
        return [variable.numpy() for variable in self._list_variables()]

    def set_values(self, values: Sequence[np.ndarray]) -> None:
        """Assign the `values` returned by `get_values`."""
        for variable, value in zip(self._list_variables(), values, strict=True):
            variable.assign(value)

    def list_auxiliary_variables(self) -> list[keras.Variable]:
        """Return the variables of the method's auxiliary loss, and those of their optimizer."""
        if not isinstance(self.learner, AuxiliaryLossModel):
            return []
        loss = self.learner.auxiliary_loss
        if loss is None or loss.optimizer is None:
            return []
        return [*loss.variables, *loss.optimizer.variables]

    def _list_variables(self) -> list[keras.Variable]:
        # Unlike `weights`, `variables` includes the random state of dropout.
        model, backbone = self.model, find_backbone(self.member)
        frozen_ids = set(map(id, backbone.variables)) if backbone else set()
        variables = [variable for variable in model.variables if id(variable) not in frozen_ids]
        return [*variables, *model.optimizer.variables, *self.list_auxiliary_variables()]


def build_member_states(
    members: Sequence[keras.Model],
    learners: Sequence[keras.Model],
    callback_lists: Sequence[Sequence[Callback]],
    batches: TrainingBatches,
    **params: Any,
) -> list[MemberState]:
    """Build the variables of `learners`. `params` are passed to the callbacks."""
    states = []
    for member, learner, callbacks in zip(members, learners, callback_lists, strict=True):
        model, network = learner, member
        if isinstance(learner, AuxiliaryLossModel):
            model, network = member, learner.get_network(member)
        callback_list = MemberCallbackList(callbacks, model, steps=len(batches), **params)
        calibration = BatchNormCalibration(network, model.optimizer, batches)
        states.append(MemberState(member, learner, model, callback_list, calibration))
    build_optimizers(state.model for state in states)
    if auxiliary_models := [model for model in learners if isinstance(model, AuxiliaryLossModel)]:
        batch = next(batches.iter_epoch())
        for model in dict.fromkeys(auxiliary_models):
            model.build_and_compile(batch)
    return states
