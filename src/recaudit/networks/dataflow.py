"""Dependency queries on an ONNX graph."""

from collections.abc import Collection, Iterable, Iterator

import onnx

REARRANGING_OPERATORS = frozenset(
    {"Concat", "Identity", "Reshape", "Slice", "Squeeze", "Transpose", "Unsqueeze"}
)
"""Operators that copy elements without changing their values."""
COPYING_OPERATORS = REARRANGING_OPERATORS | {"Cast", "Expand", "Flatten", "Gather", "Split"}
"""The same, with those that also select, repeat or convert elements."""


def iterate_subgraphs(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    """Yield the branches or body of a control-flow `node`."""
    for attribute in node.attribute:
        yield from [attribute.g] if attribute.HasField("g") else attribute.graphs


def get_input_names(node: onnx.NodeProto) -> set[str]:
    """Return the tensors that `node` reads, including those read inside its subgraphs."""
    names = set(node.input)
    for graph in iterate_subgraphs(node):
        names.update(*map(get_input_names, graph.node), (item.name for item in graph.output))
    return names - {""}


def select_required_nodes(graph: onnx.GraphProto, outputs: Iterable[str]) -> list[onnx.NodeProto]:
    """Return the nodes that `outputs` depend on, in execution order."""
    required, nodes = set(outputs), []
    for node in reversed(graph.node):
        if required.intersection(node.output):
            required |= get_input_names(node)
            nodes.append(node)
    return nodes[::-1]


def find_sources(
    graph: onnx.GraphProto, name: str, operators: Collection[str] | None = None
) -> set[str]:
    """Return `name` and every tensor whose values, not only its shape, it is computed from.

    With `operators`, the search passes only through nodes of those types.
    """
    sources = {name}
    for node in reversed(graph.node):
        if not sources.intersection(node.output) or node.op_type in ("Shape", "Size"):
            continue
        if operators is None or node.op_type in operators:
            sources |= get_input_names(node)
    return sources
