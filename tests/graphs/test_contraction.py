import networkx as nx
import pytest
from hypothesis import given
from hypothesis import strategies as st

from keras_rwnn.graphs.contraction import (
    CONCATENATION,
    INPUT,
    OUTPUT,
    PREPROCESSING,
    NodeIndex,
    NodeLabel,
    Step,
    WidthConflictError,
    align_decoders,
    contract,
    label_steps,
    layer_nodes,
    parallel_graph,
    tie_widths,
)

step_strategy = st.builds(
    Step,
    operation=st.sampled_from("CFP"),
    kernel=st.sampled_from([(3, 3), (5, 5)]),
    width=st.integers(1, 9),
    traits=st.sampled_from(["relu", "tanh"]),
)
parents_strategy = st.lists(st.lists(step_strategy, min_size=1, max_size=6), min_size=2, max_size=5)


def make_convolution_steps(*kernels):
    return [Step("C", (kernel, kernel)) for kernel in kernels]


def test_paper_parents_contract_to_figure_12():
    parents = [
        make_convolution_steps(*[7] * 8),
        make_convolution_steps(*[3] * 6),
        make_convolution_steps(3, 5, 7, 9, 11),
    ]
    graph = contract(parallel_graph(parents))

    expected_graph = nx.DiGraph()
    for path in (
        "(7C,1) (7C,2) (7C,3) (7C,4) (7C,5) (7C,6) (7C,7) (7C,8)",
        "(3C,1) (3C,2) (3C,3) (3C,4) (3C,5) (3C,6)",
        "(3C,1) (5C,2) (7C,3) (9C,4) (11C,5)",
    ):
        nx.add_path(expected_graph, [INPUT, *path.split(), OUTPUT])
    names = {index: str(graph.nodes[index]["label"]) for index in layer_nodes(graph)}
    assert len(names) == 17
    assert set(nx.relabel_nodes(graph, names).edges) == set(expected_graph.edges)
    shared = {names[index] for index in names if len(graph.nodes[index]["members"]) > 1}
    assert shared == {"(3C,1)", "(7C,3)"}


@given(parents_strategy)
def test_contraction_preserves_parent_paths_and_adds_no_edges(parents):
    graph = contract(parallel_graph(parents))
    merged_node = {
        member: node for node in layer_nodes(graph) for member in graph.nodes[node]["members"]
    }

    expected_edges = set()
    for parent_index, parent in enumerate(parents):
        path = [merged_node[NodeIndex(parent_index, position)] for position in range(len(parent))]
        expected_edges |= set(nx.utils.pairwise([INPUT, *path, OUTPUT]))
        for depth, (step, node) in enumerate(zip(parent, path, strict=True), 1):
            assert graph.nodes[node]["label"] == (step.operation, step.kernel, depth)
            assert graph.nodes[node]["traits"] == step.traits
    assert expected_edges == set(graph.edges)
    assert nx.is_directed_acyclic_graph(graph)
    assert graph.in_degree(OUTPUT) == len(parents)


@given(parents_strategy)
def test_equivalent_hidden_nodes_merge_with_maximum_width(parents):
    expected_widths = {}
    for parent in parents:
        for depth, step in enumerate(parent[:-1], 1):
            key = ((step.operation, step.kernel, depth), step.traits)
            expected_widths[key] = max(expected_widths.get(key, 0), step.width)

    graph = contract(parallel_graph(parents))
    hidden_nodes = [graph.nodes[n] for n in layer_nodes(graph) if not graph.has_edge(n, OUTPUT)]
    assert len(hidden_nodes) == len(expected_widths)
    assert {
        (node["label"], node["traits"]): node["width"] for node in hidden_nodes
    } == expected_widths


@given(parents_strategy)
def test_contract_is_pure_and_idempotent(parents):
    graph = parallel_graph(parents)
    contracted = contract(graph)
    assert nx.utils.graphs_equal(graph, parallel_graph(parents))
    assert nx.utils.graphs_equal(contracted, contract(contracted))


def test_preprocessing_does_not_increase_depth():
    labels = label_steps([Step(PREPROCESSING), Step("C", (1, 7)), Step("F")])
    assert list(map(str, labels)) == ["preprocessing", "(1x7C,1)", "(F,2)"]
    assert str(NodeLabel("P", (2, 2), 3)) == "(2P,3)"


def test_empty_parent_is_rejected():
    with pytest.raises(ValueError, match="Parent 2 has no steps"):
        parallel_graph([make_convolution_steps(3), []])


INPUT_CHANNELS = 3


class StepList(list):
    """Appends steps, and records the channels and resolution at each position."""

    def __init__(self):
        super().__init__()
        self.channels, self.resolutions = {-1: INPUT_CHANNELS}, {-1: 1.0}

    def add_step(self, operation, *inputs, width=None, scale=1, **fields):
        input_channels = [self.channels[source] for source in inputs]
        combine = max if operation in ("Add", "Multiply") else sum
        position, input_resolution = len(self), self.resolutions[inputs[0]]
        self.channels[position] = width or combine(input_channels) * fields.get(
            "channel_multiplier", 1
        )
        self.resolutions[position] = input_resolution * scale
        self.append(
            Step(
                operation,
                width=width,
                inputs=inputs,
                traits=scale,
                resolution=self.resolutions[position],
                **fields,
            )
        )
        return position

    def add_conv(self, source, width, kernel=3, scale=1):
        return self.add_step("C", source, width=width, kernel=(kernel, kernel), scale=scale)


@st.composite
def draw_branched_parent(draw):
    steps, widths, kernels = StepList(), st.integers(2, 9), st.sampled_from([1, 3])

    def add_conv(x, width=None, scale=1):
        return steps.add_conv(x, width or draw(widths), draw(kernels), scale)

    def add_residual(x):
        return steps.add_step("Add", x, add_conv(add_conv(x), steps.channels[x]))

    def add_inception(x):
        pooled = steps.add_step("P", x)
        return steps.add_step(CONCATENATION, add_conv(x), add_conv(x), add_conv(pooled), x)

    def add_split_residual(x):
        if steps.channels[x] == 1:
            return x
        width = draw(st.integers(1, steps.channels[x] - 1))
        parts = add_conv(x, width), add_conv(x, steps.channels[x] - width)
        return steps.add_step("Add", steps.add_step(CONCATENATION, *parts), x)

    def add_depthwise(x):
        return steps.add_step("C", x, channel_multiplier=draw(st.integers(1, 2)))

    def add_gate(x):
        return steps.add_step("Multiply", x, add_conv(x, 1), broadcast_inputs=(1,))

    def add_u_shape(x):
        inner = add_blocks(steps.add_step("P", x, scale=0.5), max_size=2)
        if draw(st.booleans()):
            return steps.add_step("Add", x, add_conv(inner, steps.channels[x], scale=2))
        return steps.add_step(CONCATENATION, x, steps.add_step("R", inner, scale=2))

    def add_blocks(x, max_size):
        blocks = [add_conv, add_residual, add_inception, add_split_residual, add_depthwise]
        blocks += [add_gate, add_u_shape] if steps.resolutions[x] > 0.2 else [add_gate]
        for add_block in draw(st.lists(st.sampled_from(blocks), min_size=1, max_size=max_size)):
            x = add_block(x)
        return x

    add_conv(add_blocks(-1, max_size=4), 2)
    return steps


branched_parents_strategy = st.lists(draw_branched_parent(), min_size=2, max_size=4)


def contract_parents(parents):
    return contract(align_decoders(parallel_graph(parents, INPUT_CHANNELS)))


def get_merged_nodes(graph):
    return {m: node for node in layer_nodes(graph) for m in graph.nodes[node]["members"]}


@given(branched_parents_strategy)
def test_each_branched_parent_is_a_subgraph_of_the_acyclic_contraction(parents):
    graph = contract_parents(parents)
    merged_nodes, expected_edges = get_merged_nodes(graph), set()
    for parent, steps in enumerate(parents):
        nodes = {-1: INPUT} | {i: merged_nodes[parent, i] for i in range(len(steps))}
        assert len(set(nodes.values())) == len(nodes)
        expected_edges.add((nodes[len(steps) - 1], OUTPUT))
        for position, step in enumerate(steps):
            node = graph.nodes[nodes[position]]
            expected_edges |= {(nodes[source], nodes[position]) for source in step.inputs}
            assert set(node["sources"]) == set(graph.predecessors(nodes[position]))
            assert node["label"][:2] == (step.operation, step.kernel)
            assert node["resolution"] == step.resolution
    assert set(graph.edges) == expected_edges
    assert nx.is_directed_acyclic_graph(graph)


@given(branched_parents_strategy, st.randoms())
def test_any_independent_widths_satisfy_every_join(parents, rng):
    graph = contract_parents(parents)
    tied_widths = tie_widths(graph)
    channels = tied_widths.compute_channels([rng.randint(1, 50) for _ in tied_widths.widths])
    assert channels[INPUT] == INPUT_CHANNELS
    assert min(channels.values()) >= 1
    for index in layer_nodes(graph):
        node = graph.nodes[index]
        inputs = [channels[source] for source in node["sources"]]
        if node["label"].operation == "Add":
            assert inputs == [channels[index]] * 2
        elif node["label"].operation == "Multiply":
            assert inputs == [channels[index], 1]
        elif node["width"] is None:
            assert channels[index] == sum(inputs) * node["channel_multiplier"]
    assert [channels[index] for index in graph.predecessors(OUTPUT)] == [2] * len(parents)


@given(draw_branched_parent())
def test_equal_branched_parents_share_every_hidden_node_at_its_width(steps):
    graph = contract_parents([steps, steps])
    assert len(layer_nodes(graph)) == len(steps) + 1
    tied_widths = tie_widths(graph)
    channels = tied_widths.compute_channels(tied_widths.widths)
    for position in range(len(steps)):
        assert channels[NodeIndex(0, position)] == steps.channels[position]


def make_unet_steps(levels):
    steps, skips, x = StepList(), [], -1
    for _ in range(levels - 1):
        skips.append(steps.add_conv(x, 4))
        x = steps.add_step("P", skips[-1], scale=0.5)
    x = steps.add_conv(x, 4, kernel=5)
    for skip in reversed(skips):
        x = steps.add_conv(steps.add_step(CONCATENATION, skip, steps.add_conv(x, 4, 2, 2)), 4)
    steps.add_conv(x, 1, kernel=1)
    return steps


def test_unets_of_different_depth_share_encoder_and_decoder():
    shallow, deep = make_unet_steps(2), make_unet_steps(4)
    # Only the shallow parent's bottleneck and output layer are added to the deep parent.
    assert len(layer_nodes(contract_parents([shallow, deep]))) == len(deep) + 2


def test_upsamplings_in_opposite_order_stay_acyclic():
    parents = [StepList(), StepList()]
    for steps, scales in zip(parents, ([0.25, 2, 2, 1], [0.5, 2, 0.25, 2, 2]), strict=True):
        for scale in scales:
            steps.add_conv(len(steps) - 1, 4, scale=scale)
    graph = contract_parents(parents)
    depths = {index: graph.nodes[index]["label"].depth for index in layer_nodes(graph)}
    assert all(depths[a] < depths[b] for a, b in graph.subgraph(depths).edges)


def test_nodes_stay_separate_if_sharing_would_invalidate_a_join():
    parents = [StepList(), StepList()]
    for steps, kernel in zip(parents, (3, 5), strict=True):
        pooled = steps.add_step("P", steps.add_conv(-1, INPUT_CHANNELS, kernel))
        steps.add_conv(steps.add_step("Add", -1, pooled), 1)
    # A shared pooling node would return 6 channels to be added to the 3 of the input.
    assert len(layer_nodes(contract_parents(parents))) == 8


def test_gate_does_not_narrow_another_parent():
    gated, plain = StepList(), StepList()
    gated.add_conv(gated.add_step("Multiply", -1, gated.add_conv(-1, 1), broadcast_inputs=(1,)), 1)
    plain.add_conv(plain.add_conv(-1, 9), 1)
    assert tie_widths(contract_parents([gated, plain])).widths == [9]


def test_invalid_branches_are_rejected():
    with pytest.raises(ValueError, match=r"position 0 has inputs=\(1,\)"):
        parallel_graph([[Step("C", inputs=(1,)), Step("C")]])
    with pytest.raises(WidthConflictError, match=r"\(Add,2\)"):
        parallel_graph([[Step("C", channel_multiplier=2), Step("Add", inputs=(-1, 0))]])
