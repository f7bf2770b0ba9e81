"""Plots of graphs: the wiring of a chain, and the contraction of parallel parents."""

from collections.abc import Hashable, Iterable, Sequence
from itertools import pairwise
from typing import Any

import keras
import networkx as nx
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import PathPatch
from matplotlib.path import Path

from keras_rwnn.analysis.plots.style import BLUE, GRAY, ORANGE, RED, create_figure, truncate_label
from keras_rwnn.graphs.contraction import (
    CONCATENATION,
    COPIED,
    INPUT,
    OUTPUT,
    PREPROCESSING,
    format_resolution,
    layer_nodes,
)
from keras_rwnn.graphs.dags import is_nested, validate_dag
from keras_rwnn.graphs.layout import (
    IN,
    OUT,
    Point,
    add_terminal_nodes,
    compute_bezier_points,
    compute_layered_layout,
)
from keras_rwnn.models.randomly_wired import wiring

type ModelOrGraph = keras.Model | nx.DiGraph

_NODE_COLOR, _PRUNED_NODE_COLOR = "#d6e8f7", "#fbd38d"
_SHARED_NODE_COLOR, _TERMINAL_NODE_COLOR = "#f5c15c", "#e4e4e4"
_MAX_LINE_WIDTH = 4.5
_MIN_WIDTH_INCHES, _MAX_SIDE_INCHES = 10.0, 40.0
_COLUMN_INCHES, _ROW_INCHES = 0.55, 0.52
_LABEL_COLUMN_INCHES, _COMPACT_COLUMN_INCHES, _LABEL_ROW_INCHES = 1.25, 0.46, 0.68
_MIN_COMPACT_COLUMNS = 13
_ABBREVIATIONS = {INPUT: "in", OUTPUT: "out", CONCATENATION: "Cat", COPIED: "copy"}


def plot_wiring(chain: ModelOrGraph | Iterable[ModelOrGraph]) -> Figure:
    """Draw each stage from left to right, with line widths proportional to the edge weights.

    For a chain, draws the largest member and marks the nodes pruned from smaller members and the
    edges that bypass them. A graph, or the result of `prune_chain`, is drawn as one stage
    without weights.
    """
    models = [chain] if isinstance(chain, keras.Model | nx.Graph) else chain
    members = [_get_stage_graphs(member) for member in models]
    if not members or not all(
        len(smaller) == len(larger) and all(map(is_nested, smaller, larger))
        for smaller, larger in pairwise(members)
    ):
        raise ValueError(
            f"chain must be one model or graph, or nested ones ordered smallest first. Received "
            f"{len(members)} that are not a chain. Plot unrelated models one at a time."
        )
    stages = [annotate_stage(graphs) for graphs in zip(*members, strict=True)]
    layouts = [compute_layered_layout(add_terminal_nodes(stage)) for stage in stages]
    stage_y_values = [[y for route in routes.values() for _, y in route] for _, routes in layouts]
    heights = [_ROW_INCHES * (max(y_values) - min(y_values) + 1.3) for y_values in stage_y_values]
    column_count = max(positions[OUT][0] for positions, _ in layouts)
    width, height = (
        max(_MIN_WIDTH_INCHES, _COLUMN_INCHES * column_count),
        sum(heights) + 0.35 * len(stages),
    )
    scale = min(1, _MAX_SIDE_INCHES / max(width, height))

    figure = create_figure(max(_MIN_WIDTH_INCHES, width * scale), height * scale + 0.6)
    weights = [weight for stage in stages for *_, weight in stage.edges(data="weight", default=0)]
    max_weight = max(weights, default=0)
    panels = figure.subplots(len(stages), squeeze=False, height_ratios=heights)[:, 0]
    for index, (axes, stage, (positions, routes)) in enumerate(
        zip(panels, stages, layouts, strict=True)
    ):
        for edge, route in routes.items():
            style = _get_edge_style(
                stage.edges.get(edge), _MAX_LINE_WIDTH * scale / (max_weight or 1)
            )
            axes.add_patch(PathPatch(_build_edge_path(route), fill=False, **style))
        _draw_nodes(axes, stage, positions, scale)
        title = f"Stage {index + 1}: {len(stage)} nodes, {stage.size()} edges"
        axes.set_title(title, loc="left", fontsize=11)
        low, high = min(stage_y_values[index]), max(stage_y_values[index])
        axes.set(xlim=(-0.3, positions[OUT][0] + 0.3), ylim=(high + 0.75, low - 0.55))
        axes.set_axis_off()
    handles = _build_legend_handles(stages, max_weight)
    if len(handles) > 1:
        figure.legend(
            handles=handles,
            loc="outside lower center",
            ncols=len(handles),
            frameon=False,
            fontsize=9,
        )
    return figure


def annotate_stage(graphs: Sequence[nx.DiGraph]) -> nx.DiGraph:
    """Return a copy of the last of one stage's nested `graphs`, with pruning attributes.

    A node's `first_member` is the 1-based number of the smallest member that contains it. An edge's
    `bypass` is true if it replaces a path through nodes pruned in one step of the chain.
    """
    stage = graphs[-1].copy()
    for member_number, graph in reversed(list(enumerate(graphs, start=1))):
        nx.set_node_attributes(stage, dict.fromkeys(graph, member_number), "first_member")
    nx.set_edge_attributes(stage, False, "bypass")
    for smaller, larger in pairwise(graphs):
        pruned = larger.nodes - smaller.nodes
        for source, target in smaller.edges:
            subgraph = nx.restricted_view(
                larger.subgraph({source, target, *pruned}), [], [(source, target)]
            )
            stage.edges[source, target]["bypass"] |= nx.has_path(subgraph, source, target)
    return stage


def _get_stage_graphs(model: ModelOrGraph) -> list[nx.DiGraph]:
    if isinstance(model, nx.Graph):
        return [validate_dag(model)]
    stages = wiring(model) if isinstance(model, keras.Model) else []
    if not stages:
        raise ValueError(
            f"{getattr(model, 'name', model)!r} has no wiring to plot. Pass a chain or one of its "
            "members, not an ensemble or a frozen model."
        )
    return stages


def _get_edge_style(edge: dict | None, points_per_weight: float) -> dict:
    if edge is None:
        return {"color": "#c3c8d0", "linewidth": 1}
    color = RED if edge["bypass"] else BLUE
    if "weight" not in edge:
        return {"color": color, "linewidth": 1.6, "alpha": 0.7}
    if edge["weight"] == 0:
        return {"color": color, "linewidth": 1, "linestyle": ":"}
    return {
        "color": color,
        "linewidth": max(edge["weight"] * points_per_weight, 0.3),
        "alpha": 0.7,
    }


def _build_edge_path(route: list[Point]) -> Path:
    points = compute_bezier_points(route)
    return Path(points, [Path.MOVETO] + [Path.CURVE4] * (len(points) - 1))


def _draw_nodes(
    axes: Axes, stage: nx.DiGraph, positions: dict[Hashable, Point], scale: float
) -> None:
    text_style: dict[str, Any] = {
        "ha": "center",
        "va": "center",
        "parse_math": False,
        "fontsize": 9 * scale,
    }
    for terminal in (IN, OUT):
        box = {"boxstyle": "round,pad=0.35", "facecolor": "#eceef1", "edgecolor": GRAY}
        axes.text(*positions[terminal], terminal[0], bbox=box, **text_style)
    for node, first_member in stage.nodes(data="first_member"):
        face_color, edge_color = (
            (_NODE_COLOR, BLUE) if first_member == 1 else (_PRUNED_NODE_COLOR, ORANGE)
        )
        label = truncate_label(node, 12)
        shape = "circle,pad=0.3" if len(label) <= 3 else "round,pad=0.35"
        box = {"boxstyle": shape, "facecolor": face_color, "edgecolor": edge_color}
        # The circle is sized to its text, so pad short labels to a uniform size.
        axes.text(
            *positions[node], f" {label} " if len(label) == 1 else label, bbox=box, **text_style
        )
        if first_member > 1:
            background = {
                "boxstyle": "round,pad=0.1",
                "facecolor": "white",
                "linewidth": 0,
                "alpha": 0.8,
            }
            caption_style: dict[str, Any] = {
                **text_style,
                "fontsize": 7.5 * scale,
                "textcoords": "offset points",
                "bbox": background,
            }
            axes.annotate(
                f"member {first_member}+", positions[node], (0, -16 * scale), **caption_style
            )


def _build_legend_handles(stages: list[nx.DiGraph], max_weight: float) -> list[Line2D]:
    edges = [edge for stage in stages for *_, edge in stage.edges(data=True)]
    is_chain = any(
        first_member > 1 for stage in stages for _, first_member in stage.nodes(data="first_member")
    )

    def create_node_handle(label: str, face_color: str, edge_color: str) -> Line2D:
        return Line2D([], [], ls="", marker="o", ms=11, mfc=face_color, mec=edge_color, label=label)

    handles = [create_node_handle("in every member" if is_chain else "node", _NODE_COLOR, BLUE)]
    if is_chain:
        handles.append(
            create_node_handle("pruned from smaller members", _PRUNED_NODE_COLOR, ORANGE)
        )
    if max_weight:
        handles.append(
            Line2D(
                [], [], color=BLUE, lw=_MAX_LINE_WIDTH, alpha=0.7, label=f"weight {max_weight:.2f}"
            )
        )
    if any(edge.get("weight") == 0 for edge in edges):
        handles.append(Line2D([], [], color=BLUE, lw=1, ls=":", label="weight 0"))
    if any(edge["bypass"] for edge in edges):
        handles.append(Line2D([], [], color=RED, lw=2.5, alpha=0.7, label="bypasses a pruned node"))
    return handles


def plot_contraction(parallel: nx.DiGraph, contracted: nx.DiGraph, title: str = "") -> Figure:
    """Draw a `MergePlan` before and after contraction, with the shared nodes in orange.

    In a deep graph, each node has three lines: its operation, depth and resolution.

    Args:
        parallel: The plan's `parallel` graph: the parents side by side.
        contracted: The plan's `contracted` graph.
        title: The figure title.
    """
    graphs = {"Before contraction": parallel, "After contraction": contracted}
    layouts = [compute_layered_layout(graph) for graph in graphs.values()]
    last_column = max(positions[OUTPUT][0] for positions, _ in layouts)
    is_compact = last_column >= _MIN_COMPACT_COLUMNS
    y_values = [[y for route in routes.values() for _, y in route] for _, routes in layouts]
    row_counts = [max(values) - min(values) + 1 for values in y_values]
    width = (last_column + 1) * (_COMPACT_COLUMN_INCHES if is_compact else _LABEL_COLUMN_INCHES)
    height = _LABEL_ROW_INCHES * sum(row_counts)
    scale = min(1, _MAX_SIDE_INCHES / max(width, height))
    figure = create_figure(max(width * scale, 7), height * scale + 1.2, title)

    shared_nodes = {
        member
        for _, members in contracted.nodes(data="members", default=())
        for member in members
        if len(members) > 1
    }
    panels = figure.subplots(2, height_ratios=row_counts)
    for axes, (heading, graph), (positions, routes), values in zip(
        panels, graphs.items(), layouts, y_values, strict=True
    ):
        axes.set_title(f"{heading}: {len(layer_nodes(graph))} nodes")
        for route in routes.values():
            axes.add_patch(PathPatch(_build_edge_path(route), fill=False, color="0.4", lw=scale))
        for node, attributes in graph.nodes(data=True):
            color = _NODE_COLOR if "label" in attributes else _TERMINAL_NODE_COLOR
            box = {
                "boxstyle": "round,pad=0.25",
                "facecolor": _SHARED_NODE_COLOR if node in shared_nodes else color,
                "edgecolor": "0.3",
                "linewidth": scale,
            }
            text = (
                _format_compact_label(node, attributes)
                if is_compact
                else attributes.get("label", node)
            )
            axes.text(
                *positions[node], str(text), ha="center", va="center", fontsize=9 * scale, bbox=box
            )
        axes.set(xlim=(-0.5, last_column + 0.5), ylim=(max(values) + 0.5, min(values) - 0.5))
        axes.set_axis_off()
    if is_compact:
        figure.supxlabel("Each node: operation, depth, resolution. Orange: shared.", fontsize=9)
    return figure


def _format_compact_label(node: Hashable, attributes: dict[str, Any]) -> str:
    if "label" not in attributes:
        return _ABBREVIATIONS[str(node)]
    label = attributes["label"]
    operation = _ABBREVIATIONS.get(label.operation, label.operation[:3])
    if label.operation in (PREPROCESSING, COPIED):
        return operation
    resolution = format_resolution(attributes["resolution"])
    return f"{label.format_kernel()}{operation}\n{label.depth}\n{resolution}"
