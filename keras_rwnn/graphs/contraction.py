"""Labeling and contraction: steps 2 to 4 of the semi-parallel merge (Bazrafkan and Corcoran)."""

from collections import Counter
from collections.abc import Collection, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import networkx as nx

from keras_rwnn.graphs.width_equations import (
    CONSTANT,
    Expression,
    WidthEquations,
    create_constant,
    evaluate_expression,
    sum_expressions,
)

INPUT = "input"
OUTPUT = "output"
INPUT_POSITION = -1

CONVOLUTION = "C"
DENSE = "F"
POOLING = "P"
RESIZING = "R"
ELEMENTWISE = "E"
CONCATENATION = "Concat"
COMMUTATIVE_JOINS = ("Add", "Multiply", "Average", "Maximum", "Minimum")
ELEMENTWISE_JOINS = (*COMMUTATIVE_JOINS, "Subtract", "Divide")
PREPROCESSING = "preprocessing"
# A parent that is copied with its weights. Layer names are derived from this value.
COPIED = "kept whole"

_MIN_UPSAMPLING_FACTOR = 1.5  # Zero padding increases the resolution by less.


@dataclass(frozen=True)
class Step:
    """One node of a parent's graph.

    Attributes:
        operation: An operation code of this module, such as `CONVOLUTION` or "Add".
        kernel: The kernel or pool size.
        width: The number of filters or units, or None if the input determines it, as in pooling.
        traits: A key that must be equal, in addition to the label, for two nodes to merge.
        is_output: Whether the node determines the output shape. Output nodes never merge.
        inputs: The positions of earlier steps, or `INPUT_POSITION`. None is the previous step.
        resolution: The output size relative to the input size, or 0 after global pooling.
        channel_multiplier: The output channels per input channel, if `width` is None.
        fixed_channels: The number of output channels, if scaling must not change it.
        broadcast_inputs: The indices in `inputs` of the one-channel operands that an elementwise
            join broadcasts.
    """

    operation: str
    kernel: tuple[int, ...] = ()
    width: int | None = None
    traits: Hashable = ()
    is_output: bool = False
    inputs: tuple[int, ...] | None = None
    resolution: float = 1.0
    channel_multiplier: int = 1
    fixed_channels: int | None = None
    broadcast_inputs: tuple[int, ...] = ()

    def get_inputs(self, position: int) -> tuple[int, ...]:
        """Return the positions of the inputs of this step, which is at `position`."""
        return (position - 1,) if self.inputs is None else self.inputs


class NodeIndex(NamedTuple):
    """The zero-based indices of a parent and of one of its steps."""

    parent: int
    position: int


type Node = NodeIndex | str


class NodeLabel(NamedTuple):
    """A node label in the paper's notation: (7C,3) is a 7x7 convolution at depth 3."""

    operation: str
    kernel: tuple[int, ...]
    depth: int

    def __str__(self) -> str:
        if self.operation in (PREPROCESSING, COPIED):
            return self.operation
        return f"({self.format_kernel()}{self.operation},{self.depth})"

    def format_kernel(self) -> str:
        """Return "7" for a square kernel, and "1x7" otherwise."""
        dimensions = self.kernel[:1] if len(set(self.kernel)) == 1 else self.kernel
        return "x".join(map(str, dimensions))


def format_resolution(resolution: float) -> str:
    """Return a `Step.resolution` as text, such as "1/4", or "0" after global pooling."""
    if not resolution:
        return "0"
    divisor = round(1 / resolution)
    return f"1/{divisor}" if divisor > 1 else f"{round(resolution)}/1"


def label_steps(steps: Sequence[Step]) -> Iterator[NodeLabel]:
    """Yield the label of each of `steps`.

    The depth is the length of the longest path from the input. Preprocessing does not increase it.
    """
    depths = {INPUT_POSITION: 0}
    for position, step in enumerate(steps):
        inputs = step.get_inputs(position)
        if not inputs or not all(source in depths for source in inputs):
            raise ValueError(
                f"The step at position {position} has inputs={inputs}. Each input must be the "
                f"position of an earlier step, or {INPUT_POSITION} for the parent's input."
            )
        depths[position] = max(depths[source] for source in inputs)
        if step.operation != PREPROCESSING:
            depths[position] += 1
        yield NodeLabel(step.operation, step.kernel, depths[position])


def parallel_graph(parents: Sequence[Sequence[Step]], input_channels: int = 1) -> nx.DiGraph:
    """Connect `parents` in parallel between `INPUT` and `OUTPUT` (the paper's figure 11).

    Every other node is a `NodeIndex` with the attributes `label`, `sources` (its inputs, in order),
    `members` (the indices that it represents) and those of `Step` from `width` on, except `inputs`.
    A parent's last step is always an output node.
    """
    graph = nx.DiGraph(input_channels=input_channels)
    graph.add_node(INPUT, resolution=1.0)
    for parent, steps in enumerate(parents):
        if not steps:
            raise ValueError(f"Parent {parent + 1} has no steps. Each parent needs at least one.")
        for position, (step, label) in enumerate(zip(steps, label_steps(steps), strict=True)):
            index = NodeIndex(parent, position)
            is_output = step.is_output or position == len(steps) - 1
            sources = tuple(
                INPUT if source == INPUT_POSITION else NodeIndex(parent, source)
                for source in step.get_inputs(position)
            )
            graph.add_node(
                index,
                label=label,
                sources=sources,
                members=(index,),
                width=step.width,
                traits=step.traits,
                is_output=is_output,
                resolution=step.resolution,
                channel_multiplier=step.channel_multiplier,
                fixed_channels=step.fixed_channels or (step.width if is_output else None),
                broadcast_inputs=step.broadcast_inputs,
            )
            graph.add_edges_from((source, index) for source in sources)
        graph.add_edge(index, OUTPUT)

    # A width that a join fixes, such as an attention gate's, must not be imposed on other parents.
    for node, expression in tie_widths(graph).channels.items():
        if graph.nodes[node].get("width") and set(expression) == {CONSTANT}:
            graph.nodes[node]["fixed_channels"] = expression[CONSTANT]
    return graph


def align_decoders(graph: nx.DiGraph) -> nx.DiGraph:
    """Return a copy of the parallel `graph` in which corresponding upsamplings have equal depth.

    The nth upsampling to a resolution gets the greatest depth that it has in any parent, so the
    decoders of U-Nets with different numbers of levels get equal labels. Upsamplings are left
    unaligned where the parents order them differently.
    """
    upsamplings: dict[Hashable, list[NodeIndex]] = {}
    counts: Counter[Hashable] = Counter()
    for index in layer_nodes(graph):
        resolution = graph.nodes[index]["resolution"]
        source_resolution = max(graph.nodes[source]["resolution"] for source in graph.pred[index])
        if 0 < source_resolution * _MIN_UPSAMPLING_FACTOR < resolution:
            counts[index.parent, resolution] += 1
            upsamplings.setdefault((resolution, counts[index.parent, resolution]), []).append(index)

    first_member: dict[Node, Node] = {}
    for group in upsamplings.values():
        candidate = first_member | dict.fromkeys(group, group[0])
        if nx.is_directed_acyclic_graph(nx.relabel_nodes(graph, candidate)):
            first_member = candidate

    quotient = nx.relabel_nodes(graph, first_member)
    depths: dict[Node, int] = {}
    for node in nx.topological_sort(quotient):
        label = graph.nodes[node].get("label")
        increment = 1 if label and label.operation != PREPROCESSING else 0
        depths[node] = (
            max((depths[source] for source in quotient.pred[node]), default=0) + increment
        )
    aligned = graph.copy()
    for index in layer_nodes(graph):
        depth = depths[first_member.get(index, index)]
        aligned.nodes[index]["label"] = graph.nodes[index]["label"]._replace(depth=depth)
    return aligned


def contract(graph: nx.DiGraph) -> nx.DiGraph:
    """Return a copy of `graph` with nodes of equal label, resolution and traits merged (figure 12).

    A merged node has the index of its first member, and the maximum width and all the edges of
    its members. Depth increases along every edge, so no cycle can form. These nodes stay separate:
    output nodes, two nodes of one parent, elementwise joins of different operands, and nodes whose
    merge would leave `tie_widths` without a solution.
    """
    excluded_nodes: set[NodeIndex] = set()
    while True:
        contracted = _merge_nodes(graph, excluded_nodes)
        try:
            tie_widths(contracted)
        except WidthConflictError as conflict:
            shared_nodes = [
                index
                for index in conflict.nodes
                if contracted.nodes[index]["members"] != graph.nodes[index]["members"]
            ]
            excluded_nodes.update(contracted.nodes[shared_nodes[-1]]["members"])
        else:
            return contracted


def _merge_nodes(graph: nx.DiGraph, excluded_nodes: Collection[NodeIndex]) -> nx.DiGraph:
    groups: dict[Hashable, list[NodeIndex]] = {}
    first_member: dict[Node, Node] = {INPUT: INPUT}
    sources: dict[NodeIndex, tuple[Node, ...]] = {}
    counts: Counter[Hashable] = Counter()
    for index in layer_nodes(graph):
        node = graph.nodes[index]
        sources[index] = tuple(first_member[source] for source in node["sources"])
        if node["is_output"] or index in excluded_nodes or len(node["members"]) > 1:
            key: Hashable = index
        else:
            # Equivalent branches of one parent pair up with those of another in order.
            merge_key = _get_merge_key(node, sources[index])
            counts[index.parent, merge_key] += 1
            key = (merge_key, counts[index.parent, merge_key])
        groups.setdefault(key, []).append(index)
        first_member[index] = groups[key][0]

    contracted = nx.relabel_nodes(graph, first_member)
    for group in groups.values():
        index, nodes = group[0], [graph.nodes[index] for index in group]
        contracted.nodes[index].update(
            nodes[0],
            members=tuple(member for node in nodes for member in node["members"]),
            width=max((node["width"] for node in nodes if node["width"]), default=None),
            sources=_unite_sources(contracted, index, [sources[member] for member in group]),
        )
    return contracted


def _unite_sources(
    graph: nx.DiGraph, index: NodeIndex, member_sources: list[tuple[Node, ...]]
) -> tuple[Node, ...]:
    """Return the ordered inputs of node `index`, given those of each of its members."""
    if graph.nodes[index]["label"].operation not in (CONCATENATION, *ELEMENTWISE_JOINS):
        return tuple(graph.predecessors(index))
    # A join keeps the order of its operands, and may receive one source more than once.
    united_sources = list(member_sources[0])
    for sources in member_sources[1:]:
        united_sources += (Counter(sources) - Counter(united_sources)).elements()
    return tuple(united_sources)


def _get_merge_key(node: dict[str, Any], sources: tuple[Node, ...]) -> Hashable:
    names = ("label", "resolution", "traits", "channel_multiplier", "fixed_channels")
    key = tuple(node[name] for name in names)
    if node["label"].operation in COMMUTATIVE_JOINS:
        return key, frozenset(Counter(sources).items())
    return (key, sources) if node["label"].operation in ELEMENTWISE_JOINS else key


class WidthConflictError(ValueError):
    """No widths satisfy a join. `nodes` determine its channel counts, in topological order."""

    def __init__(self, label: NodeLabel, nodes: list[NodeIndex]) -> None:
        super().__init__(f"No widths give the node {label} the channel counts that it requires.")
        self.nodes = nodes


@dataclass(frozen=True)
class TiedWidths:
    """The channel count of every node as a function of independent widths.

    Attributes:
        channels: The output channels of `INPUT` and of each layer node.
        widths: The unscaled value of each variable in `channels`.
    """

    channels: dict[Node, Expression]
    widths: list[int]

    def compute_channels(self, widths: Sequence[int]) -> dict[Node, int]:
        """Return the output channels of each node. Any positive `widths` satisfy every join."""
        return {node: evaluate_expression(value, widths) for node, value in self.channels.items()}


def tie_widths(graph: nx.DiGraph) -> TiedWidths:
    """Reduce the widths of `graph` to those that its joins and outputs leave independent.

    Raises:
        WidthConflictError: If no solution is found.
    """
    equations = WidthEquations()
    channels: dict[Node, Expression] = {INPUT: create_constant(graph.graph["input_channels"])}
    dependencies = nx.Graph()
    for index in layer_nodes(graph):
        node = graph.nodes[index]
        dependencies.add_node(index)
        if not node["width"]:
            dependencies.add_edges_from((index, source) for source in node["sources"])
        inputs = [channels[source] for source in node["sources"]]
        channels[index], requirements = _express_channels(node, inputs, equations)
        if not all(equations.add_equation(left, right) for left, right in requirements):
            component = nx.node_connected_component(dependencies, index)
            related_nodes = [other for other in layer_nodes(graph) if other in component]
            raise WidthConflictError(node["label"], related_nodes)

    channels = {node: equations.resolve(channels[node]) for node in graph if node in channels}
    terms = dict.fromkeys(term for value in channels.values() for term in value)
    variables = [term for term in terms if term != CONSTANT]
    numbers = {CONSTANT: CONSTANT} | {term: number for number, term in enumerate(variables)}
    return TiedWidths(
        {
            node: Counter({numbers[term]: coefficient for term, coefficient in value.items()})
            for node, value in channels.items()
        },
        [equations.values[variable] for variable in variables],
    )


def _express_channels(
    node: dict[str, Any], inputs: list[Expression], equations: WidthEquations
) -> tuple[Expression, list[tuple[Expression, Expression]]]:
    """Return the output channels of `node`, and the pairs of expressions that must be equal."""
    operation, fixed_channels = node["label"].operation, node["fixed_channels"]
    if fixed_channels and (node["width"] or operation in (PREPROCESSING, COPIED)):
        return create_constant(fixed_channels), []
    requirements = []
    if node["width"]:
        output = equations.add_variable(node["width"])
    elif operation in ELEMENTWISE_JOINS:
        output = next(x for i, x in enumerate(inputs) if i not in node["broadcast_inputs"])
        for i, operand in enumerate(inputs):
            expected = create_constant(1) if i in node["broadcast_inputs"] else output
            requirements.append((operand, expected))
    else:
        output = sum_expressions(inputs, node["channel_multiplier"])
    if fixed_channels:
        requirements.append((output, create_constant(fixed_channels)))
    return output, requirements


def layer_nodes(graph: nx.DiGraph) -> list[NodeIndex]:
    """Return the nodes of `graph` in topological order, excluding `INPUT` and `OUTPUT`."""
    indices = (node for node in graph if isinstance(node, NodeIndex))
    return sorted(indices, key=lambda index: (graph.nodes[index]["label"].depth, index))
