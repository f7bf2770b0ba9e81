"""The calls of a functional model in topological order, and their replay on other tensors."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import keras
from keras import KerasTensor, tree

from keras_rwnn.models.cloning import as_functional, has_graph

Shape = tuple[int | None, ...]


@dataclass(frozen=True, eq=False)
class Call:
    """One call of a layer or `keras.ops` function on symbolic tensors."""

    operation: keras.Operation
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    outputs: list[KerasTensor]

    @property
    def is_layer(self) -> bool:
        return isinstance(self.operation, keras.Layer)

    @property
    def tensor_arguments(self) -> list[KerasTensor]:
        return _list_tensors((self.args, self.kwargs))

    @property
    def inputs(self) -> list[KerasTensor]:
        """The tensor arguments, except for a layer's `mask`."""
        kwargs = {name: value for name, value in self.kwargs.items() if name != "mask"}
        return _list_tensors((self.args, kwargs))

    @property
    def output(self) -> KerasTensor:
        return self.outputs[0]

    def apply_function(self, function: Callable[..., Any], tensors: Sequence[Any]) -> Any:
        """Call `function` with the same arguments, but with `tensors` for `tensor_arguments`."""
        remaining_tensors = iter(tensors)
        args, kwargs = _map_tensors(lambda _: next(remaining_tensors), (self.args, self.kwargs))
        return function(*args, **kwargs)

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        """Return the output shape of a call with one input."""
        if self.is_layer:
            return tuple(self.operation.compute_output_shape(input_shape))
        tensor = KerasTensor(input_shape, self.inputs[0].dtype)
        return tuple(self.apply_function(self.operation.compute_output_spec, [tensor]).shape)


def trace_calls(
    model: keras.Model, inputs: Sequence[KerasTensor], expand_nested: bool
) -> tuple[list[Call], list[KerasTensor]]:
    """Return the calls that `model` makes on `inputs`, and its outputs.

    With `expand_nested`, the calls of a nested model replace it. Tracing adds inbound nodes to
    the layers, so `model` must be a private copy.
    """
    placeholders = [keras.Input(batch_shape=x.shape, dtype=x.dtype) for x in inputs]
    # Maps the tensors on either side of a model boundary to one object.
    aliases = dict(zip(map(id, placeholders), inputs, strict=True))
    calls: list[Call] = []

    def resolve_alias(tensor: KerasTensor) -> KerasTensor:
        return aliases.get(id(tensor), tensor)

    def record_call(operation: keras.Operation, *args: Any, **kwargs: Any) -> Any:
        result = operation(*args, **kwargs)
        args, kwargs = _map_tensors(resolve_alias, (args, kwargs))
        call = Call(operation, args, kwargs, _list_tensors(result))
        # Augmentation that is called with an explicit `training` value must keep it.
        has_fixed_mode = kwargs.get("training") is not None and not operation.weights
        if expand_nested and has_graph(operation) and not has_fixed_mode:
            nested_calls, outputs = trace_calls(operation, call.inputs, expand_nested)
            calls.extend(nested_calls)
            aliases.update(zip(map(id, call.outputs), outputs, strict=True))
        else:
            calls.append(call)
        return result

    functional = as_functional(model)
    traced_model = keras.models.clone_model(
        functional,
        tree.pack_sequence_as(functional.input, placeholders),
        clone_function=lambda operation: operation,
        call_function=record_call,
    )
    return calls, [resolve_alias(output) for output in traced_model.outputs]


def replay_calls(calls: Sequence[Call], start: KerasTensor, end: KerasTensor) -> keras.Model:
    """Return the model that makes `calls` from `start` to `end`, with the same layer objects."""
    inputs = keras.Input(batch_shape=start.shape, dtype=start.dtype)
    tensors = {id(start): inputs}
    named_operations: dict[str, keras.Operation] = {}
    for position, call in enumerate(calls):
        # Layers of different nested models may have equal names.
        if named_operations.setdefault(call.operation.name, call.operation) is not call.operation:
            call.operation.name += f"_{position}"
        arguments = [tensors[id(tensor)] for tensor in call.tensor_arguments]
        outputs = _list_tensors(call.apply_function(call.operation, arguments))
        tensors.update(zip(map(id, call.outputs), outputs, strict=True))
    return keras.Model(inputs, tensors[id(end)])


def _list_tensors(structure: Any) -> list[KerasTensor]:
    return [leaf for leaf in tree.flatten(structure) if isinstance(leaf, KerasTensor)]


def _map_tensors(function: Callable[[KerasTensor], Any], structure: Any) -> Any:
    return tree.map_structure(
        lambda leaf: function(leaf) if isinstance(leaf, KerasTensor) else leaf, structure
    )
