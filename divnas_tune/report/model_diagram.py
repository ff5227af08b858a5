"""The diagram of a user's model, in which a box stands for all operations of one submodule."""

from collections.abc import Hashable
from typing import NamedTuple

import networkx as nx

from search_spaces import ModelCell
from search_spaces.graph import Graph
from search_spaces.models.module_calls import CallStack, ModuleCall

MAX_BOX_COUNT = 22
"""Submodules are opened, outermost first, as long as the diagram has at most this many boxes."""


class _Box(NamedTuple):
    """Consecutive `calls` of equal modules, or one `operation` that no closed module contains."""

    calls: tuple[ModuleCall, ...] = ()
    operation: str = ""


def build_model_diagram(cell: ModelCell) -> nx.DiGraph | None:
    """Return the diagram of `cell` as `draw_diagram` reads it, or None if its model cannot be traced."""
    trace = cell.trace_module_calls()
    if trace.graph is None:
        return None
    stacks = trace.call_stacks
    opened_calls = {stack[0] for stack in stacks if stack and not stack[0].is_leaf}
    boxes = _group_nodes(trace.graph, stacks, opened_calls)
    while closed_calls := [
        call for _, box in boxes.nodes(data="box") for call in box.calls if not call.is_leaf
    ]:
        # Containers come first, since their names say nothing about the architecture.
        containers = [call for call in closed_calls if call.class_name == "Sequential"]
        for calls in filter(None, [containers, closed_calls]):
            detailed_boxes = _group_nodes(trace.graph, stacks, opened_calls.union(calls))
            if len(detailed_boxes) <= MAX_BOX_COUNT or len(boxes) <= 3:
                opened_calls.update(calls)
                boxes = detailed_boxes
                break
        else:
            break
    diagram = nx.DiGraph()
    for key, box in boxes.nodes(data="box"):
        diagram.add_node(key, lines=_describe_box(box), is_structural=not box.calls)
    diagram.add_edges_from(boxes.edges)
    return diagram


def _group_nodes(graph: Graph, stacks: tuple[CallStack, ...], opened_calls: set[ModuleCall]) -> nx.DiGraph:
    """Return the graph in which the nodes inside each outermost closed call are one node, with the attribute "box"."""
    boxes = nx.DiGraph()
    keys: list[Hashable] = []
    for index, (node, stack) in enumerate(zip(graph.nodes, stacks, strict=True)):
        call = next((call for call in stack if call not in opened_calls), None)
        keys.append(call or index)
        boxes.add_node(keys[-1], box=_Box((call,)) if call else _Box(operation=str(dict(node)["op"])))
    boxes.add_edges_from(
        (keys[source], keys[target]) for source, target in graph.edges if keys[source] != keys[target]
    )
    _merge_repeats(boxes)
    return boxes


def _merge_repeats(boxes: nx.DiGraph) -> None:
    """Merge each chain of sibling modules of one class, size and output shape in `boxes` into its first node."""

    def get_signature(key: Hashable) -> tuple | None:
        if not isinstance(key, ModuleCall):
            return None
        return key.name.rpartition(".")[0], key.class_name, key.params, key.output_shape

    for key in list(boxes):
        predecessors = list(boxes.predecessors(key))
        if len(predecessors) != 1 or get_signature(key) is None:
            continue
        [previous] = predecessors
        if boxes.out_degree(previous) == 1 and get_signature(previous) == get_signature(key):
            boxes.nodes[previous]["box"] = _Box(
                boxes.nodes[previous]["box"].calls + boxes.nodes[key]["box"].calls
            )
            boxes.add_edges_from((previous, successor) for successor in list(boxes.successors(key)))
            boxes.remove_node(key)


def _describe_box(box: _Box) -> list[str]:
    """Return the lines of the label of `box`: the class and the name, then the output shape and the size."""
    if not box.calls:
        return [box.operation]
    first_call = box.calls[0]
    title = first_call.class_name if len(box.calls) == 1 else f"{len(box.calls)} × {first_call.class_name}"
    name = first_call.name
    if box.calls[-1].name != name:
        name += f"–{box.calls[-1].name.rpartition('.')[2]}"
    shape = first_call.output_shape
    details = ["×".join(map(str, shape[1:] if len(shape) > 1 else shape))]
    # A module that is called repeatedly has its parameters only once.
    if parameter_count := first_call.params * len({call.name for call in box.calls}):
        details.append(f"{parameter_count:,} parameters")
    return [f"{title} ({name})" if name else title, " · ".join(filter(None, details))]
