"""The frozen first layer of a model that is built on a pretrained network."""

from typing import Any

import keras

from keras_rwnn.layers.ensemble import FixedMember


@keras.saving.register_keras_serializable("keras_rwnn")
class FrozenBackbone(FixedMember):
    """Map each image to one feature vector, which training can cache and members can share."""

    def compute_output_spec(self, *args: Any, **kwargs: Any) -> keras.KerasTensor:
        # By default Keras would trace the whole network for each member.
        return keras.KerasTensor(self.model.output_shape, self.model.output.dtype)
