"""Merge networks into one semi-parallel network (Bazrafkan and Corcoran, SPDNN)."""

import warnings
from collections.abc import Callable, Iterable, Sequence
from math import inf, prod
from numbers import Real
from statistics import mean
from typing import Literal, get_args

import keras
import networkx as nx

from keras_rwnn.graphs.contraction import (
    COPIED,
    NodeIndex,
    align_decoders,
    contract,
    format_resolution,
    layer_nodes,
    parallel_graph,
    tie_widths,
)
from keras_rwnn.models.merge.builder import build_merged_model
from keras_rwnn.models.merge.layer_types import get_activation_name
from keras_rwnn.models.merge.parents import (
    Component,
    CopiedBlock,
    LayerGroup,
    Rebuild,
    find_probe_shapes,
    parse_parent,
)
from keras_rwnn.models.merge.preparation import prepare_parents
from keras_rwnn.models.merge.widths import (
    BUDGET_TOLERANCE,
    ParameterCounter,
    fit_aligned_widths,
    fit_widths,
)

Budget = Literal["mean"] | float | None


def merge_models(
    parents: Iterable[keras.Model],
    parameters: Budget = "mean",
    *,
    rebuild: Rebuild = "stacks",
    output_kernel: int | Sequence[int] | None = None,
    name: str = "spdnn",
    print_fn: Callable[[str], object] | None = None,
) -> keras.Model:
    """Return a new model that runs `parents` in parallel and shares their equivalent layers.

    Rebuilt parents get newly initialized weights. Any other parent is kept whole: it is copied
    with its weights and connected only at the output merge. `parents` are not modified.

    Args:
        parents: Sequential or functional models with the same input, output and final activation.
        parameters: The parameter budget, met within 5% by scaling widths: "mean" for the mean of
            the rebuilt parents, a number, or None to keep the widths. Copied parents are excluded.
        rebuild: "stacks" rebuilds only linear stacks. "all" also rebuilds parents with branches
            and nested models, such as U-Nets, and warns about any parent that it must keep whole.
        output_kernel: The kernel of the output merge. The default is 3 for images and volumes,
            and 1 for sequences, so that a causal model stays causal. Vectors get a dense layer.
        name: The name of the new model.
        print_fn: A function such as `print`, called with `MergePlan.summary()`.
    """
    plan = MergePlan(parents, parameters, rebuild=rebuild, output_kernel=output_kernel)
    if print_fn:
        print_fn(plan.summary())
    return plan.build(name)


class MergePlan:
    """The plan that `merge_models` builds from the same arguments, for inspection.

    Attributes:
        parallel: The parents' graphs before contraction; `plot_contraction` draws it.
        contracted: That graph after contraction, with the widths that will be built.
        parameters: The parameter count of the rebuilt nodes and the output merge.
        budget: The number that `parameters` was scaled to, if any.
    """

    def __init__(
        self,
        parents: Iterable[keras.Model],
        parameters: Budget = "mean",
        *,
        rebuild: Rebuild = "stacks",
        output_kernel: int | Sequence[int] | None = None,
    ) -> None:
        if parameters not in ("mean", None) and not _is_positive_number(parameters):
            raise ValueError(
                f"parameters must be 'mean', a positive number or None; "
                f"received parameters={parameters!r}."
            )
        if rebuild not in get_args(Rebuild):
            raise ValueError(f"rebuild must be 'stacks' or 'all'; received rebuild={rebuild!r}.")
        self._rebuild = rebuild
        self._parents = prepare_parents(
            [parents] if isinstance(parents, keras.Model) else [*parents]
        )
        trunks = self._parents.trunks
        probe_shapes = find_probe_shapes(trunks, rebuild)
        self._parsed_parents = [parse_parent(trunk, rebuild, probe_shapes) for trunk in trunks]
        self.parallel = parallel_graph(
            [[component.step for component in parent] for parent in self._parsed_parents],
            input_channels=(self._parents.input_shape or (1,))[-1] or 1,
        )
        if rebuild == "all":
            self.parallel = align_decoders(self.parallel)
            for number, (component, *_) in enumerate(self._parsed_parents, 1):
                if isinstance(component, CopiedBlock) and component.reason:
                    warnings.warn(
                        f"Parent {number} is copied whole, outside the budget, although "
                        f"rebuild='all': {component.reason}.",
                        stacklevel=2,
                    )
        self.contracted: nx.DiGraph = contract(self.parallel)
        self._components = {
            index: self._select_template(index) for index in layer_nodes(self.contracted)
        }
        self._kernel = _resolve_output_kernel(output_kernel, self._parents.trunks[0].output.shape)
        self.budget = (
            self._compute_mean_parameter_count() if isinstance(parameters, str) else parameters
        )
        self.parameters = self._scale_widths()

        if self.budget and abs(self.parameters / self.budget - 1) > BUDGET_TOLERANCE:
            message = (
                f"No widths bring the merged model within {BUDGET_TOLERANCE:.0%} of "
                f"{self.budget:,.0f} parameters: the nearest found has {self.parameters:,}"
            )
            if parameters != "mean":
                raise ValueError(f"{message}. Pass that number, or parameters=None.")
            warnings.warn(f"{message}, and is used.", stacklevel=2)

    def build(self, name: str = "spdnn") -> keras.Model:
        """Return the merged model. Each call creates independent weights."""
        return build_merged_model(
            self._parents, self.contracted, self._components, self._kernel, name
        )

    def summary(self) -> str:
        """Return a description of the shared, rebuilt and copied nodes and their sizes."""
        shared_lines: list[str] = []
        rebuilt_lines: list[str] = []
        copied_lines: list[str] = []
        for index, component in self._components.items():
            node = self.contracted.nodes[index]
            parent_numbers = [str(member.parent + 1) for member in node["members"]]
            parent_names = (
                f"{'parents' if len(parent_numbers) > 1 else 'parent'} {', '.join(parent_numbers)}"
            )
            line = f"{node['label']} of {parent_names}"
            if isinstance(component, CopiedBlock):
                subject = parent_names if component.step.operation == COPIED else line
                description = f"{subject}, {component.model.count_params():,} parameters"
                copied_lines.append("; ".join(filter(None, [description, component.reason])))
                continue
            if self._rebuild == "all":
                line += f", resolution {format_resolution(node['resolution'])}"
            if node["width"]:
                widths = (self.parallel.nodes[member]["width"] for member in node["members"])
                line += f", width {', '.join(map(str, widths))} -> {node['width']}"
            if len(parent_numbers) > 1:
                shared_lines.append(line)
            else:
                rebuilt_lines.append(line)

        merge_description = (
            f"{'x'.join(map(str, self._kernel))} convolution" if self._kernel else "dense layer"
        )
        if self._parents.activation is not None:
            merge_description += f", then {get_activation_name(self._parents.activation)}"
        sections = {
            "Shared, with fresh weights": shared_lines,
            "Rebuilt, with fresh weights": rebuilt_lines,
            "Kept whole, with its weights": copied_lines,
            "Output merge": [merge_description],
        }
        lines = [
            "\n  ".join([f"{title}:", *(items or ["nothing"])]) for title, items in sections.items()
        ]
        budget = f"a budget of {self.budget:,.0f}" if self.budget else "no budget"
        lines.append(f"{self.parameters:,} fresh parameters, for {budget}.")
        blocks = (
            component
            for component in self._components.values()
            if isinstance(component, CopiedBlock)
        )
        if copied_parameter_count := sum(block.model.count_params() for block in blocks):
            total_count = self.parameters + copied_parameter_count
            lines.append(f"With what is kept whole, the model has {total_count:,}.")
        if not shared_lines:
            lines.append("No node is shared: the parents run in parallel up to the output merge.")
        return "\n".join(lines)

    def _select_template(self, index: NodeIndex) -> Component:
        """Return the member of node `index` with the highest dropout rate, then width."""

        def get_priority(component: Component) -> tuple[float, int]:
            stack = component.layers if isinstance(component, LayerGroup) else []
            return sum(getattr(layer, "rate", 0) for layer in stack), component.step.width or 0

        members = self.contracted.nodes[index]["members"]
        return max(
            (self._parsed_parents[parent][position] for parent, position in members),
            key=get_priority,
        )

    def _compute_mean_parameter_count(self) -> float | None:
        groups_by_parent = [
            [component for component in parent if isinstance(component, LayerGroup)]
            for parent in self._parsed_parents
        ]
        parameter_counts = [
            sum(layer.count_params() for group in groups for layer in group.layers)
            for groups in filter(None, groups_by_parent)
        ]
        return mean(parameter_counts) if parameter_counts else None

    def _scale_widths(self) -> int:
        """Store the widths that meet the budget in the graph, and return the parameter count."""
        graph = self.contracted
        tied_widths = tie_widths(graph)
        count_node_parameters = ParameterCounter(graph, self._components, self._parents.input_shape)
        output_channels = self._parents.trunks[0].output.shape[-1]
        output_merge_parameter_count = (
            prod(self._kernel) * len(self._parsed_parents) * output_channels + 1
        ) * output_channels

        def count_parameters(widths: Sequence[int]) -> int:
            channels = tied_widths.compute_channels(widths)
            return count_node_parameters(channels) + output_merge_parameter_count

        widths = tied_widths.widths
        if self.budget:
            fit = fit_aligned_widths if self._rebuild == "all" else fit_widths
            widths = fit(widths, count_parameters, self.budget)
        for index, channels in tied_widths.compute_channels(widths).items():
            if graph.nodes[index].get("width"):
                graph.nodes[index]["width"] = channels
        return count_parameters(widths)


def _is_positive_number(value: object) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and 0 < float(value) < inf


def _resolve_output_kernel(
    kernel: int | Sequence[int] | None, output_shape: tuple
) -> tuple[int, ...]:
    rank = len(output_shape) - 2
    if rank not in (1, 2, 3):
        return ()
    if kernel is None:
        kernel = 1 if rank == 1 else 3
    kernel_size = tuple(kernel) if isinstance(kernel, Sequence) else (kernel,) * rank
    if len(kernel_size) != rank or not all(
        isinstance(size, int) and size > 0 for size in kernel_size
    ):
        raise ValueError(
            f"output_kernel must be a positive integer, or {rank} of them for outputs of shape "
            f"{output_shape}, but received output_kernel={kernel!r}."
        )
    return kernel_size
