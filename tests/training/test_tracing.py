from collections import Counter

import keras
import numpy as np
import pytest

from keras_rwnn.data.batching import EvaluationBatches, TrainingBatches
from keras_rwnn.data.sources import ArraySource
from keras_rwnn.training.tracing import SingleTrace


class CountingModel(keras.Sequential):
    def train_step(self, data):
        self.record_trace("train")
        return super().train_step(data)

    def test_step(self, data):
        self.record_trace("test")
        return super().test_step(data)


@pytest.mark.tensorflow
@pytest.mark.parametrize("has_sample_weights", [False, True])
def test_smaller_last_batch_needs_no_second_trace_and_changes_no_result(has_sample_weights):
    x = np.random.default_rng(0).random((20, 3))
    source = ArraySource([x, x[:, :1], *([x[:, 1]] if has_sample_weights else [])], 16, None)
    results = []
    for is_traced_once in (False, True):
        training, validation = TrainingBatches(source, 1, seed=0), EvaluationBatches(source, 1)
        model = CountingModel([keras.Input((3,)), keras.layers.Dense(1, kernel_initializer="ones")])
        traces = []
        model.record_trace = traces.append
        model.compile("sgd", "mse")
        model.optimizer.build(model.trainable_variables)
        history = model.fit(
            training.to_keras_input(),
            validation_data=validation.to_keras_input(),
            epochs=2,
            shuffle=False,
            verbose=0,
            callbacks=[SingleTrace(training, validation)] if is_traced_once else [],
        )
        results.append(history.history["val_loss"])
    assert Counter(traces) == {"train": 1, "test": 1}
    np.testing.assert_allclose(*results, rtol=1e-6)
