"""Analysis needs no (classes, classes) array and no copy of the (images, classes) probabilities."""

import tracemalloc

import keras
import networkx as nx
import numpy as np
import pytest

from keras_rwnn.analysis.keras_metrics import F1, MCC
from keras_rwnn.analysis.metrics import compute_class_weights, compute_classification_scores
from keras_rwnn.analysis.plots.predictions import plot_calibration, plot_confusion, plot_mistakes
from keras_rwnn.analysis.report import Decisions, Report, render_report

CLASS_COUNT = 25_000
IMAGE_COUNT = 1_000


def generate_predictions(image_count, class_count):
    """Return labels, and probabilities that misclassify every second image."""
    indices = np.arange(image_count)
    labels = indices * (class_count // image_count)
    probabilities = np.zeros((image_count, class_count), "float32")
    probabilities[indices, labels + indices % 2] = 1
    return labels, probabilities


def render_example_report(labels, probabilities):
    class_count = probabilities.shape[1]
    decisions = Decisions(probabilities.argmax(-1), probabilities.max(-1))
    scores = compute_classification_scores(labels, decisions.classes, class_count)
    results = {
        "images": len(labels),
        "class_images": np.bincount(labels, minlength=class_count).tolist(),
        "majority_baseline": 0.1,
        "members": [{"parameters": count, **scores} for count in (10, 20)],
        "ensemble": {"product": scores["accuracy"]},
        "ensemble_scores": {"product": scores},
    }
    history = [{"chain": 1, "member": 1, "epoch": 1, "loss": 1.0, "source": None}]
    chains = [[nx.DiGraph([(0, 1)])]]
    class_names = [f"class {index}" for index in range(class_count)]
    return render_report(
        Report(
            "run",
            {},
            [],
            results,
            history,
            chains,
            class_names,
            labels,
            0,
            decisions,
            decisions,
            None,
        )
    )


FUNCTIONS = {
    "scores": lambda labels, probabilities: compute_classification_scores(
        labels, probabilities.argmax(-1), CLASS_COUNT
    ),
    "class_weights": lambda labels, _: compute_class_weights(labels),
    "confusion": plot_confusion,
    "calibration": plot_calibration,
    "mistakes": lambda labels, probabilities: plot_mistakes(
        np.zeros((len(labels), 2, 2, 1)), labels, probabilities, count=1
    ),
    "report": render_example_report,
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_peak_memory_is_less_than_half_of_the_probabilities(name):
    labels, probabilities = generate_predictions(IMAGE_COUNT, CLASS_COUNT)
    tracemalloc.start()
    try:
        FUNCTIONS[name](labels, probabilities)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    # The probabilities take 100 MB, and a (classes, classes) array at least 625 MB.
    assert peak_bytes < probabilities.nbytes / 2


@pytest.mark.tensorflow
@pytest.mark.parametrize("metric_class", [F1, MCC])
def test_keras_metrics_create_no_large_tensors_beyond_those_of_argmax(metric_class):
    import tensorflow as tf

    def count_large_tensors(function):
        graph = (
            tf.function(function, autograph=False)
            .get_concrete_function(
                tf.TensorSpec((IMAGE_COUNT,), "int32"), tf.TensorSpec((IMAGE_COUNT, CLASS_COUNT))
            )
            .graph
        )
        outputs = [output for operation in graph.get_operations() for output in operation.outputs]
        return sum(output.shape.num_elements() > 4 * CLASS_COUNT for output in outputs)

    # Keras's argmax has temporaries of its input's shape, for handling negative zeros.
    expected = count_large_tensors(lambda _, probabilities: keras.ops.argmax(probabilities, -1))
    assert count_large_tensors(metric_class(classes=CLASS_COUNT).update_state) == expected
