"""Conversion of the parents to graph nodes: step 1 of the merge."""

import hashlib
import json
import re
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from math import prod
from typing import Any, Literal

import keras
import numpy as np
from keras import KerasTensor, layers

from keras_rwnn.graphs.contraction import (
    COPIED,
    ELEMENTWISE,
    ELEMENTWISE_JOINS,
    INPUT_POSITION,
    POOLING,
    PREPROCESSING,
    RESIZING,
    Step,
)
from keras_rwnn.models.cloning import has_graph
from keras_rwnn.models.merge.layer_types import (
    SHAPE_PRESERVING_LAYERS,
    can_rebuild,
    get_join_code,
    get_operation_code,
    get_traits,
    get_width_argument,
    iter_operations,
    reduces_channels,
    supports_any_width,
)
from keras_rwnn.models.merge.preparation import PROBE_SIZE, get_probe_shape
from keras_rwnn.models.merge.tracing import Call, Shape, replay_calls, trace_calls

Rebuild = Literal["stacks", "all"]
# Maps the `id` of each tensor to its shape, for one input size.
type ShapeTable = dict[int, Shape]

# Unknown dimensions are considered equal if they match for each of these input sizes.
_PROBE_SIZES = range(PROBE_SIZE - 16, PROBE_SIZE + 16)


@dataclass(frozen=True)
class CopiedBlock:
    """A model that cannot be labeled, and is therefore copied with its weights."""

    model: keras.Model
    step: Step
    reason: str = ""

    @property
    def output_shape(self) -> Shape:
        return self.model.output.shape


@dataclass
class LayerGroup:
    """The calls of one node: a convolution, dense, pooling or join call and its adjacent calls.

    A Flatten before a dense layer is omitted, because the builder flattens the inputs of a vector
    node. `inputs` are the tensors that the node receives, before any such Flatten.
    """

    inputs: list[KerasTensor]
    leading_calls: list[Call]
    main_call: Call
    trailing_calls: list[Call] = field(default_factory=list)
    step: Step = field(init=False)

    @property
    def calls(self) -> list[Call]:
        return [*self.leading_calls, self.main_call, *self.trailing_calls]

    @property
    def layers(self) -> list[keras.Layer]:
        return [call.operation for call in self.calls if call.is_layer]

    @property
    def has_vector_input(self) -> bool:
        return all(len(tensor.shape) == 2 for tensor in self.calls[0].inputs)

    @property
    def output_shape(self) -> Shape:
        return self.calls[-1].output.shape


type Component = CopiedBlock | LayerGroup


@dataclass(frozen=True)
class _SplitParent:
    """A parent whose `preprocessing` returns `boundary`, and whose `calls` are to be rebuilt."""

    preprocessing: keras.Model | None
    boundary: KerasTensor
    calls: list[Call]


def parse_parent(
    trunk: keras.Model, rebuild: Rebuild = "stacks", probe_shapes: Sequence[Shape] = ()
) -> list[Component]:
    """Return the nodes of `trunk`: its preprocessing and layer groups, or one copied block.

    Node sizes are compared for `probe_shapes`, which must be equal for the parents of one merge.
    """
    parent = _split_parent(trunk, rebuild)
    if isinstance(parent, CopiedBlock):
        return [parent]
    shapes = probe_shapes or find_probe_shapes([trunk], rebuild)
    return _create_components(parent, {shape: _infer_shapes(parent, shape) for shape in shapes})


def find_probe_shapes(trunks: Sequence[keras.Model], rebuild: Rebuild) -> list[Shape]:
    """Return input shapes, with no unknown dimension, that the joins of all `trunks` accept."""
    input_shape = trunks[0].input.shape[1:]
    shapes = list(dict.fromkeys(get_probe_shape(input_shape, size) for size in _PROBE_SIZES))
    if len(shapes) == 1:
        return shapes
    for trunk in trunks:
        # Skip connections accept only some sizes, such as multiples of 16.
        if isinstance(parent := _split_parent(trunk, rebuild), _SplitParent):
            shapes = [shape for shape in shapes if _infer_shapes(parent, shape)]
    if not shapes:
        raise ValueError(
            f"The parents have input shape {input_shape}, and no size from {_PROBE_SIZES[0]} to "
            f"{_PROBE_SIZES[-1]} satisfies the joins of all of them. Build them for a fixed size."
        )
    return shapes


def _split_parent(trunk: keras.Model, rebuild: Rebuild) -> _SplitParent | CopiedBlock:
    """Separate the preprocessing of `trunk` from the calls to rebuild, or else copy `trunk`."""
    calls, (output,) = trace_calls(trunk, [trunk.input], expand_nested=rebuild == "all")
    head, body = _partition_calls(calls, output, rebuild)
    produced_tensors = {id(call.output) for call in body}
    boundaries = {id(x): x for call in body for x in call.inputs if id(x) not in produced_tensors}
    has_node = any(get_operation_code(call.operation) for call in body)
    frozen_layers = [
        call.operation
        for call in body
        if call.is_layer and call.operation.weights and not call.operation.trainable
    ]
    if head and (
        len(boundaries) != 1 or not has_node or any(_has_learned_weights(c.operation) for c in head)
    ):
        reason = _describe_unsupported_call(head[-1], calls, rebuild)
    elif not has_node:
        reason = "it has no convolution, dense or pooling layer"
    elif frozen_layers:
        reason = f"{frozen_layers[0].name} is frozen, so its weights must be preserved"
    else:
        (boundary,) = boundaries.values()
        # Arithmetic on the input, such as `x / 255`, is preprocessing although it can be rebuilt.
        while not supports_any_width(body[0].operation) and _count_uses(body)[id(boundary)] == 1:
            head.append(body.pop(0))
            boundary = head[-1].output
        preprocessing = replay_calls(head, trunk.input, boundary) if head else None
        return _SplitParent(preprocessing, boundary, body)
    return CopiedBlock(trunk, Step(COPIED, fixed_channels=output.shape[-1]), reason)


def _partition_calls(
    calls: list[Call], output: KerasTensor, rebuild: Rebuild
) -> tuple[list[Call], list[Call]]:
    """Return the calls that cannot be rebuilt, with their ancestors, and the remaining calls."""
    head: list[Call] = []
    body: list[Call] = []
    head_inputs: set[int] = set()
    body_inputs = {id(output)}
    for call in reversed(calls):
        outputs = set(map(id, call.outputs))
        if outputs.isdisjoint(head_inputs) and outputs.isdisjoint(body_inputs):
            continue  # It computes only a mask, which the rebuilt layers derive again.
        is_supported = can_rebuild(call) if rebuild == "all" else supports_any_width(call.operation)
        if is_supported and outputs.isdisjoint(head_inputs) and not _has_tied_weights(call, calls):
            body.append(call)
            body_inputs.update(map(id, call.inputs))
        else:
            head.append(call)
            head_inputs.update(map(id, call.tensor_arguments))
    return head[::-1], body[::-1]


def _has_tied_weights(call: Call, calls: list[Call]) -> bool:
    is_reused = any(other.operation is call.operation and other is not call for other in calls)
    return is_reused and bool(getattr(call.operation, "weights", None))


def _has_learned_weights(operation: keras.Operation) -> bool:
    if has_graph(operation):
        return any(map(_has_learned_weights, iter_operations(operation)))
    has_weights = bool(getattr(operation, "weights", None))
    return has_weights and not isinstance(operation, layers.Normalization)


def _describe_unsupported_call(call: Call, calls: list[Call], rebuild: Rebuild) -> str:
    operation = call.operation
    is_model = isinstance(operation, keras.Model)
    subject = f"{operation.name} ({'a nested model' if is_model else type(operation).__name__})"
    if rebuild == "stacks":
        return f"it is not a linear stack: {subject} cannot be labeled"
    if _has_tied_weights(call, calls):
        return f"{subject} is called more than once, so its weights are tied"
    return f"{subject} cannot be rebuilt for other widths"


def _count_uses(calls: list[Call]) -> Counter[int]:
    """Return the number of times that each tensor, by `id`, is an input of `calls`."""
    return Counter(id(tensor) for call in calls for tensor in call.inputs)


def _infer_shapes(parent: _SplitParent, input_shape: Shape) -> ShapeTable:
    """Return the tensor shapes for `input_shape`, or an empty table if a join rejects them."""
    if parent.preprocessing:
        input_shape = tuple(parent.preprocessing.compute_output_shape(input_shape))
    shapes = {id(parent.boundary): input_shape}
    for call in parent.calls:
        input_shapes = [shapes[id(tensor)] for tensor in call.inputs]
        if not get_join_code(call):
            shapes[id(call.output)] = call.compute_output_shape(input_shapes[0])
            continue
        sizes: set[tuple[Any, ...]] = {shape[1:-1] for shape in input_shapes}
        if len(sizes) > 1 and not any(None in size for size in sizes):
            try:
                sizes = {np.broadcast_shapes(*sizes)}
            except ValueError:
                return {}
        shapes[id(call.output)] = (None, *sizes.pop(), call.output.shape[-1])
    return shapes


def _create_components(
    parent: _SplitParent, shape_tables: Mapping[Shape, ShapeTable]
) -> list[Component]:
    chains = _split_into_chains(parent.calls)
    groups = [group for chain in chains for group in _group_calls(chain, chain is chains[-1])]
    components: list[Component] = []
    positions = {id(parent.boundary): INPUT_POSITION}
    if parent.preprocessing:
        step = Step(
            PREPROCESSING,
            traits=_hash_model(parent.preprocessing),
            resolution=_compute_resolution(parent.boundary, shape_tables),
            fixed_channels=parent.boundary.shape[-1] or 1,
        )
        components.append(CopiedBlock(parent.preprocessing, step))
        positions[id(parent.boundary)] = 0

    # The last width or join determines the output channels, even if pooling follows it.
    first_output_index = max(
        (
            i
            for i, group in enumerate(groups)
            if _get_width(group.main_call) or len(group.inputs) > 1
        ),
        default=0,
    )
    for index, group in enumerate(groups):
        inputs = tuple(positions[id(tensor)] for tensor in group.inputs)
        group.step = _create_step(group, inputs, shape_tables, index >= first_output_index)
        positions[id(group.calls[-1].output)] = len(components)
        components.append(group)
    return components


def _split_into_chains(calls: list[Call]) -> list[list[Call]]:
    """Split `calls` before each join and after each tensor that is used more than once."""
    use_counts = _count_uses(calls)
    chains: list[list[Call]] = []
    extensible_chains: dict[int, list[Call]] = {}
    for call in calls:
        chain = None if get_join_code(call) else extensible_chains.get(id(call.inputs[0]))
        if chain is None:
            chain = []
            chains.append(chain)
        chain.append(call)
        if use_counts[id(call.output)] == 1:
            extensible_chains[id(call.output)] = chain
    return chains


def _group_calls(chain: list[Call], is_last: bool) -> list[LayerGroup]:
    groups: list[LayerGroup] = []
    pending_calls: list[Call] = []
    for call in chain:
        if get_operation_code(call.operation) or get_join_code(call) or reduces_channels(call):
            inputs = [*pending_calls, call][0].inputs
            starts_with_flatten = pending_calls and isinstance(
                pending_calls[0].operation, layers.Flatten
            )
            if starts_with_flatten and isinstance(call.operation, layers.Dense):
                pending_calls = pending_calls[1:]
            groups.append(LayerGroup(inputs, pending_calls, call))
            pending_calls = []
        elif groups and not pending_calls and _preserves_shape(call):
            groups[-1].trailing_calls.append(call)
        else:
            pending_calls.append(call)
    if is_last:
        groups[-1].trailing_calls += pending_calls
    elif pending_calls:
        groups.append(LayerGroup(pending_calls[0].inputs, pending_calls[:-1], pending_calls[-1]))
    return groups


def _preserves_shape(call: Call) -> bool:
    if call.is_layer:
        return isinstance(call.operation, (*SHAPE_PRESERVING_LAYERS, layers.Rescaling))
    shape = get_probe_shape(call.inputs[0].shape[1:])
    return call.compute_output_shape(shape) == shape


def _get_width(call: Call) -> int | None:
    if call.is_layer and (argument := get_width_argument(call.operation)):
        return int(getattr(call.operation, argument))
    return 1 if reduces_channels(call) else None


def _create_step(
    group: LayerGroup,
    inputs: tuple[int, ...],
    shape_tables: Mapping[Shape, ShapeTable],
    is_output: bool,
) -> Step:
    def get_sizes(tensor: KerasTensor) -> tuple[Shape, ...]:
        return tuple(table[id(tensor)][1:-1] for table in shape_tables.values())

    main_call, output = group.main_call, group.calls[-1].output
    layer, channels = main_call.operation, main_call.output.shape[-1]
    join_code, width = get_join_code(main_call), _get_width(main_call)
    first_input = main_call.output if join_code else group.calls[0].inputs[0]
    input_sizes, output_sizes = get_sizes(first_input), get_sizes(output)
    is_reduction = reduces_channels(main_call)
    if is_reduction:
        operation = POOLING
    else:
        default = ELEMENTWISE if input_sizes == output_sizes else RESIZING
        operation = join_code or get_operation_code(layer) or default
    return Step(
        operation,
        tuple(getattr(layer, "kernel_size", None) or getattr(layer, "pool_size", None) or ()),
        width=width,
        traits=(input_sizes, output_sizes, get_traits(group.calls)),
        is_output=is_output,
        inputs=inputs,
        resolution=_compute_resolution(output, shape_tables),
        channel_multiplier=1 if width else channels // first_input.shape[-1],
        fixed_channels=channels if is_output or is_reduction else None,
        broadcast_inputs=tuple(
            index
            for index, tensor in enumerate(group.inputs)
            if operation in ELEMENTWISE_JOINS and tensor.shape[-1] != channels
        ),
    )


def _compute_resolution(tensor: KerasTensor, shape_tables: Mapping[Shape, ShapeTable]) -> float:
    """Return the geometric mean of the ratios of the tensor's sides to the model input's sides."""
    input_shape, table = next(iter(shape_tables.items()))
    sides = [side or 1 for side in table[id(tensor)][1:-1]]
    if prod(sides) == 1 or len(input_shape) == 2:
        return 0.0
    return float((prod(sides) / prod(side or 1 for side in input_shape[1:-1])) ** (1 / len(sides)))


def _hash_model(model: keras.Model) -> Hashable:
    """Return a hash of the config and weights of `model` that ignores layer names."""
    text = json.dumps(model.get_config(), default=repr)
    text = re.sub(r'"shared_object_id": \d+(, )?', "", text).replace(", }", "}")
    for number, name in enumerate(dict.fromkeys(re.findall(r'"name": ("[^"]*")', text))):
        text = text.replace(name, f"#{number}")
    weights = b"".join(weight.tobytes() for weight in model.get_weights())
    return hashlib.sha256(text.encode() + weights).hexdigest()
