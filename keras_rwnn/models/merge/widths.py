"""Parameter counting for a contracted graph, and the search for widths that meet a budget."""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import permutations
from math import ceil, prod

import networkx as nx

from keras_rwnn.graphs.contraction import INPUT, Node, NodeIndex, layer_nodes
from keras_rwnn.models.merge.parents import Component, LayerGroup
from keras_rwnn.models.merge.tracing import Call, Shape

BUDGET_TOLERANCE = 0.05
_TARGET_ERROR = 0.01
_SCALE_STEPS = 4096

WIDTH_ALIGNMENT = 8  # CPU kernels process this many channels per instruction.
_WIDTH_OFFSETS = (0, 8, 4, 2, 1, 3)  # By decreasing alignment.
_MAX_ROUNDING_LOSS = 0.1
_FINE_SCALE_STEPS = 1 << 24
_TIE_BREAK = 1e-6


def fit_widths(
    widths: Sequence[int], count_parameters: Callable[[Sequence[int]], int], budget: float
) -> list[int]:
    """Scale `widths` by a common factor, then adjust them individually, to approach `budget`.

    `count_parameters` must increase with every width. Widths are positive integers, so the result
    may miss a small budget by more than `BUDGET_TOLERANCE`. The caller must check this.
    """
    if not widths:
        return []

    def scale_widths(steps: int) -> list[int]:
        return [max(1, round(width * steps / _SCALE_STEPS)) for width in widths]

    def get_relative_error(candidate: Sequence[int]) -> float:
        return abs(count_parameters(candidate) / budget - 1)

    steps = bisect_left(
        range(_SCALE_STEPS << 20), budget, key=lambda steps: count_parameters(scale_widths(steps))
    )
    best_widths = min(scale_widths(steps), scale_widths(steps - 1), key=get_relative_error)
    # For narrow layers, rounding can make every common factor miss the budget.
    while get_relative_error(best_widths) > _TARGET_ERROR:
        include_pairs = get_relative_error(best_widths) > BUDGET_TOLERANCE
        best_neighbor = min(_iter_neighbors(best_widths, include_pairs), key=get_relative_error)
        if get_relative_error(best_neighbor) >= get_relative_error(best_widths):
            break
        best_widths = best_neighbor
    return best_widths


def fit_aligned_widths(
    widths: Sequence[int], count_parameters: Callable[[Sequence[int]], int], budget: float
) -> list[int]:
    """Like `fit_widths`, but round to multiples of `WIDTH_ALIGNMENT` where `budget` allows.

    `widths` that already meet `budget` are kept, and those below the alignment are not aligned.
    """

    def scale_widths(steps: int) -> list[int]:
        # Equal widths get slightly different factors, so that they increase one at a time.
        return [
            _round_width(width * (1 + index * _TIE_BREAK) * steps / _FINE_SCALE_STEPS, width)
            for index, width in enumerate(widths)
        ]

    def get_relative_error(candidate: Sequence[int]) -> float:
        return abs(count_parameters(candidate) / budget - 1)

    if not widths or get_relative_error(widths) <= BUDGET_TOLERANCE:
        return list(widths)
    steps = bisect_left(
        range(_FINE_SCALE_STEPS << 20),
        budget,
        key=lambda steps: count_parameters(scale_widths(steps)),
    )
    bounds = scale_widths(steps), scale_widths(steps - 1)
    # If both bounds miss the budget, the greatest width changes: its relative change is smallest.
    for offset in _WIDTH_OFFSETS:
        candidates = (
            _offset_greatest_width(bound, sign * offset) for bound in bounds for sign in (-1, 1)
        )
        best_widths = min(candidates, key=get_relative_error)
        if get_relative_error(best_widths) <= BUDGET_TOLERANCE:
            return best_widths
    return fit_widths(widths, count_parameters, budget)


def _offset_greatest_width(widths: list[int], offset: int) -> list[int]:
    """Add `offset` to the last of the greatest `widths`, unless that would halve it."""
    index = max(reversed(range(len(widths))), key=widths.__getitem__)
    if widths[index] + offset <= widths[index] / 2:
        return widths
    return [*widths[:index], widths[index] + offset, *widths[index + 1 :]]


def _round_width(scaled_width: float, original_width: int) -> int:
    """Round to the nearest aligned width, or upward if that would lose over 10% (as MobileNet)."""
    if original_width < WIDTH_ALIGNMENT:
        return max(1, round(scaled_width))
    multiples = scaled_width / WIDTH_ALIGNMENT
    return WIDTH_ALIGNMENT * max(1, round(multiples), ceil(multiples * (1 - _MAX_ROUNDING_LOSS)))


def _iter_neighbors(widths: list[int], include_pairs: bool) -> Iterator[list[int]]:
    """Yield `widths` with one entry changed by 1 or, if `include_pairs`, two in opposition."""
    indices = [None, *range(len(widths))]
    for incremented_index, decremented_index in permutations(indices, 2):
        if include_pairs or None in (incremented_index, decremented_index):
            neighbor = [
                width + (i == incremented_index) - (i == decremented_index)
                for i, width in enumerate(widths)
            ]
            if min(neighbor) >= 1:
                yield neighbor


@dataclass(frozen=True)
class _ParameterCoefficients:
    """A node's parameters per input channel, per input-output pair and per output channel."""

    per_input: float
    per_pair: float
    per_output: float


class ParameterCounter:
    """Counts the parameters of the rebuilt nodes for any widths, without building a model."""

    def __init__(
        self, graph: nx.DiGraph, components: Mapping[NodeIndex, Component], input_shape: Shape
    ) -> None:
        shapes: dict[Node, Shape] = {INPUT: input_shape}
        self._nodes = []
        for index in layer_nodes(graph):
            component = components[index]
            shapes[index] = component.output_shape[1:]
            if isinstance(component, LayerGroup):
                is_flattened = component.has_vector_input
                areas = [
                    (source, prod(size or 1 for size in shapes[source][:-1]) if is_flattened else 1)
                    for source in graph.nodes[index]["sources"]
                ]
                self._nodes.append((index, areas, _compute_coefficients(component)))

    def __call__(self, channels: Mapping[Node, int]) -> int:
        """Return the parameter count, given the output `channels` of each node."""
        parameter_count = 0.0
        for index, areas, coefficients in self._nodes:
            input_channels = sum(channels[source] * area for source, area in areas)
            parameter_count += input_channels * coefficients.per_input + channels[index] * (
                coefficients.per_output + input_channels * coefficients.per_pair
            )
        return round(parameter_count)


def _count_call_parameters(calls: list[Call]) -> int:
    return sum(call.operation.count_params() for call in calls if call.is_layer)


def _compute_coefficients(node: LayerGroup) -> _ParameterCoefficients:
    input_channels = node.calls[0].inputs[0].shape[-1]
    output_channels = node.main_call.output.shape[-1]
    input_parameter_count = _count_call_parameters(node.leading_calls)
    output_parameter_count = _count_call_parameters(node.trailing_calls)
    pair_parameter_count = 0
    for weight in getattr(node.main_call.operation, "weights", ()):
        if weight.name in ("kernel", "pointwise_kernel") and node.step.width:
            pair_parameter_count += prod(weight.shape)
        elif weight.name == "depthwise_kernel":
            input_parameter_count += prod(weight.shape)
        else:
            output_parameter_count += prod(weight.shape)
    return _ParameterCoefficients(
        input_parameter_count / input_channels,
        pair_parameter_count / (input_channels * output_channels),
        output_parameter_count / output_channels,
    )
