"""Building a chain of randomly wired networks from a seed."""

import random
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import networkx as nx

from keras_rwnn.graphs.generators import GRAPH_KEYWORDS, create_rng, random_dag, resolve_seed
from keras_rwnn.graphs.pruning import MAX_LENGTH, prune_chain
from keras_rwnn.models.backbones import prepare_backbone
from keras_rwnn.models.cost import validate_parameter_count
from keras_rwnn.models.randomly_wired import (
    build_rwnn,
    is_scalar,
    validate_int_list,
    validate_node_count,
    validate_stage_graphs,
)
from keras_rwnn.models.randwire import resolve_regime
from keras_rwnn.training.chain import Chain
from keras_rwnn.validation import validate_int

_MAX_ATTEMPTS = 20
_MAX_RESAMPLED_NODES = 32
MAX_STAGES = 12
# Limits on the sum over all members.
MAX_CHAIN_NODES = 2_500
MAX_CHAIN_PARAMETERS = 4_000_000_000
# The defaults on a backbone, whose features need only one small stage.
BACKBONE_MIN_NODES = 4
BACKBONE_WIDTHS = {"filters": 32, "factor": 1, "head_filters": 128}


def build_chain(
    input_shape: Sequence[int | None],
    classes: int | None = None,
    *,
    length: int = 3,
    step: int = 1,
    nodes: int | Sequence[int] | None = None,
    stages: int | None = None,
    regime: str | None = None,
    graphs: nx.DiGraph | Sequence[nx.DiGraph] | None = None,
    seed: int | None = None,
    name: str = "member",
    **options: Any,
) -> Chain:
    """Sample and prune a graph for each stage, and build a network of each size, smallest first.

    Together, the members may have 2,500 nodes and 4 billion parameters.

    Args:
        input_shape: (height, width, channels).
        classes: The number of outputs.
        length: The number of members.
        step: The number of nodes pruned from each stage between consecutive members.
        nodes: The number of nodes in each stage of the largest member, 16 by default; or a list
            with one number for each stage.
        stages: The number of stages; by default the length of `nodes` or `filters`, or else 2.
        regime: `"small"` or `"regular"`, for members like those of `build_randwire`, whose
            `filters`, `nodes` and defaults then apply.
        graphs: A DAG for each stage, used instead of sampled graphs.
        seed: Determines the graphs, each member's initial weights, and the data order.
            `None` follows `keras.utils.set_random_seed`.
        name: Members are named `name1`, `name2` and so on.
        **options: Keyword arguments of `random_dag` and `build_rwnn`. With `backbone=`, which the
            members share, the defaults are one stage of 32 filters, with 4 nodes in the smallest
            member, `head_filters=128`, and no dropout or L2 penalty.
    """
    seed = resolve_seed(seed)
    rng = create_rng(seed)
    length = validate_int("length", length, maximum=MAX_LENGTH)
    step = validate_int("step", step)
    graph_options = {key: options.pop(key) for key in GRAPH_KEYWORDS if key in options}
    if graphs is not None and (graph_options or nodes is not None or stages is not None):
        raise ValueError("graphs= determines the wiring. Omit nodes, stages, family, k, p and m.")
    if options.get("backbone") is not None:
        if regime is not None:
            raise ValueError(f"A backbone replaces the stem of regime={regime!r}. Omit one.")
        options = _prepare_backbone_options(options, input_shape)
        if graphs is None:
            nodes = BACKBONE_MIN_NODES + (length - 1) * step if nodes is None else nodes
            if stages is None and is_scalar(nodes) and is_scalar(options["filters"]):
                stages = 1
    if regime is not None:
        nodes, regime_options = resolve_regime(regime, options.pop("filters", None), nodes)
        options = regime_options | options
    if graphs is None:
        node_counts = _resolve_node_counts(nodes, stages, options.get("filters"))
        _validate_chain_nodes(node_counts, length, step)
        stage_graphs = [
            _sample_pruned_graphs(partial(random_dag, count, **graph_options), length, step, rng)
            for count in node_counts
        ]
    else:
        graphs = validate_stage_graphs(graphs)
        _validate_chain_nodes([len(graph) for graph in graphs], length, step)
        stage_graphs = [
            prune_chain(graph, length, rng.getrandbits(31), step=step) for graph in graphs
        ]
    validate_stage_graphs([stage[-1] for stage in stage_graphs])  # Before any member is built.
    members, built_count = [], 0
    for index in range(length):
        member = build_rwnn(
            [stage[index] for stage in stage_graphs],
            input_shape,
            classes,
            seed=rng.getrandbits(31),
            name=f"{name}{index + 1}",
            **options,
        )
        members.append(member)
        # No later member is smaller, so this is a lower bound on the chain's total.
        parameter_count = built_count + (length - index) * member.count_params()
        validate_parameter_count(
            parameter_count, MAX_CHAIN_PARAMETERS, f"A chain of length={length}"
        )
        built_count += member.count_params()
    return Chain(members, seed)


def _prepare_backbone_options(
    options: dict[str, Any], input_shape: Sequence[int | None]
) -> dict[str, Any]:
    """Return `options` with the defaults on a backbone, and one backbone for all members."""
    defaults: dict[str, Any] = {**BACKBONE_WIDTHS, "dropout": 0.0, "l2": 0.0}
    if not is_scalar(options.get("filters")):
        del defaults["factor"]
    backbone = prepare_backbone(
        options["backbone"],
        input_shape,
        options.get("preprocessing"),
        options.get("fine_tune", False),
    )
    return defaults | options | {"backbone": backbone}


def _resolve_node_counts(nodes: Any, stages: int | None, filters: Any) -> list[int]:
    """Return the number of nodes in each stage of the largest member."""
    node_counts = validate_int_list("nodes", 16 if nodes is None else nodes)
    if is_scalar(nodes):
        default_stages = 2 if is_scalar(filters) else len(filters)
        stages = default_stages if stages is None else stages
        return node_counts * validate_int("stages", stages, maximum=MAX_STAGES)
    if stages not in (None, len(node_counts)):
        raise ValueError(
            f"nodes={node_counts} has {len(node_counts)} stages. Omit stages={stages}."
        )
    validate_int("stages", len(node_counts), maximum=MAX_STAGES)
    return node_counts


def _validate_chain_nodes(node_counts: Sequence[int], length: int, step: int) -> None:
    validate_node_count(node_counts)
    total = sum(max(count - index * step, 0) for count in node_counts for index in range(length))
    if total > MAX_CHAIN_NODES:
        raise ValueError(
            f"length={length} members with nodes={list(node_counts)} have {total:,} nodes, but a "
            f"chain may have at most {MAX_CHAIN_NODES:,}. Reduce `length`, `nodes` or `stages`."
        )


def _sample_pruned_graphs(
    sample_graph: Callable[..., nx.DiGraph], length: int, step: int, rng: random.Random
) -> list[nx.DiGraph]:
    """Sample until a graph has enough prunable nodes. A small graph may have too few."""
    attempt = 0
    while True:
        attempt += 1
        graph = sample_graph(seed=rng.getrandbits(31))
        try:
            return prune_chain(graph, length, rng.getrandbits(31), step=step)
        except ValueError:
            if attempt == _MAX_ATTEMPTS or len(graph) > _MAX_RESAMPLED_NODES:
                raise
