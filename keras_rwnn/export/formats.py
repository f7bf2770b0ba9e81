"""The export formats, with their writers and requirements."""

from collections.abc import Callable
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import keras
import numpy as np

from keras_rwnn.export.litert import get_input_signature, write_litert, write_saved_model
from keras_rwnn.export.metadata import validate_installed


@dataclass(frozen=True)
class ExportFormat:
    """An export format.

    Attributes:
        name: The value of the `format` argument, and the name of the extra that installs `modules`.
        suffix: The file suffix, or an empty string for a directory.
        write: Writes a frozen model to a path.
        modules: The optional modules that the format requires.
        max_bytes: The converter's limit on the size of the weights.
    """

    name: str
    suffix: str
    write: Callable[[keras.Model, Path], object]
    modules: tuple[str, ...] = ()
    max_bytes: float = float("inf")

    def validate_environment(self) -> None:
        """Raise ValueError if the Keras backend is unsupported or a required module is missing."""
        if self.name != "keras" and keras.backend.backend() != "tensorflow":
            install_hint = "" if find_spec("tensorflow") else "pip install tensorflow, and "
            raise ValueError(
                f"The {self.name} format needs Keras's TensorFlow backend, but this is "
                f"{keras.backend.backend()}. Export to the keras format, or {install_hint}set "
                "KERAS_BACKEND=tensorflow; models trained on any backend load there."
            )
        validate_installed(self.name, self.modules)


def _write_onnx(model: keras.Model, path: Path) -> None:
    import tensorflow as tf
    from tf2onnx import optimizer
    from tf2onnx.handler import tf_op

    tf_op(["Erfc", "Expm1"])(_MissingOperatorHandler)
    # Keras wraps grouped convolutions in an XLA function, which tf2onnx cannot convert. With this
    # setting, nested functions are traced inline.
    was_eager = tf.config.functions_run_eagerly()
    tf.config.run_functions_eagerly(True)
    # The Einsum pass tries every order of an equation's axes, which is factorial in their number:
    # attention over a feature map has 7. ONNX defines Einsum, and Keras cannot select the passes.
    passes = optimizer._optimizers
    optimizer._optimizers = {name: passes[name] for name in passes if name != "einsum_optimizer"}
    try:
        model.export(str(path), "onnx", input_signature=get_input_signature(model), verbose=False)
    finally:
        optimizer._optimizers = passes
        tf.config.run_functions_eagerly(was_eager)


class _MissingOperatorHandler:
    """Converts Erfc (in GELU) and Expm1 (in CELU), which ONNX does not define, to subtractions."""

    @classmethod
    def version_9(cls, graph: Any, node: Any, **kwargs: Any) -> None:
        one = graph.make_const(f"{node.name}_one", np.array(1, "float32")).output[0]
        if node.type == "Erfc":
            operands = [one, graph.make_node("Erf", [node.input[0]]).output[0]]
        else:
            operands = [graph.make_node("Exp", [node.input[0]]).output[0], one]
        node.type = "Sub"
        graph.replace_inputs(node, operands)


FORMATS = {
    export_format.name: export_format
    for export_format in (
        ExportFormat("keras", ".keras", keras.saving.save_model),
        ExportFormat("savedmodel", "", write_saved_model),
        ExportFormat("litert", ".tflite", write_litert, ("ai_edge_litert",), 2**31),
        ExportFormat("onnx", ".onnx", _write_onnx, ("tf2onnx", "onnxruntime"), 2**31),
    )
}
