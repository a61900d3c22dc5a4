"""Reject graphs that sample random numbers: no snapshot stores their generator's state."""

from collections.abc import Iterable, Iterator, Mapping

import onnx
from onnx import helper, inliner, numpy_helper

from recaudit.errors import RecauditError
from recaudit.networks import dataflow

_GAUSSIAN_OPERATORS = {"RandomNormal", "RandomNormalLike"}
_UNIFORM_OPERATORS = {"RandomUniform", "RandomUniformLike"}
_RANDOM_OPERATORS = _GAUSSIAN_OPERATORS | _UNIFORM_OPERATORS | {"Bernoulli", "Multinomial"}
_SCALING_OPERATORS = dataflow.COPYING_OPERATORS | {"Mul"}
_TRAINING_MODE_INDEX = {
    "Dropout": 2,
    "BitmaskDropout": 2,
    "BiasDropout": 4,
    "BitmaskBiasDropout": 4,
}
"""The input that switches each operator's mask on. All but the first are ONNX Runtime's own."""


def check_deterministic(model: onnx.ModelProto, outputs: list[str]) -> None:
    """Raise `RecauditError` if one of `outputs` depends on a random node."""
    graph = (inliner.inline_local_functions(model) if model.functions else model).graph
    nodes = list(_find_random_nodes(graph, outputs, {}))
    if not nodes:
        return
    names = ", ".join(f"{node.op_type} node {node.name or node.output[0]!r}" for node in nodes)
    raise RecauditError(
        f"The network's output {outputs[0]!r} is random: it depends on {names}, so no result would "
        "repeat. Export the mean action, with the module in eval mode. If another output is the "
        "mean action, name it in the setting network.output."
        + _describe_noise_removal(model.graph, nodes)
    )


def _find_random_nodes(
    graph: onnx.GraphProto, outputs: Iterable[str], outer_constants: Mapping[str, onnx.TensorProto]
) -> Iterator[onnx.NodeProto]:
    constants = {**outer_constants, **{item.name: item for item in graph.initializer}}
    for node in dataflow.select_required_nodes(graph, outputs):
        if node.op_type == "Constant" and node.attribute and node.attribute[0].HasField("t"):
            constants[node.output[0]] = node.attribute[0].t
        elif node.op_type == "Identity" and node.input[0] in constants:
            constants[node.output[0]] = constants[node.input[0]]
        elif node.op_type in _RANDOM_OPERATORS or _is_training_dropout(node, constants):
            yield node
        for subgraph in dataflow.iterate_subgraphs(node):
            names = [item.name for item in subgraph.output]
            yield from _find_random_nodes(subgraph, names, constants)


def _is_training_dropout(node: onnx.NodeProto, constants: Mapping[str, onnx.TensorProto]) -> bool:
    """Return whether `node` is active dropout. A non-constant `training_mode` counts as true."""
    index = _TRAINING_MODE_INDEX.get(node.op_type, len(node.input))
    if index >= len(node.input) or not (mode := node.input[index]):
        return False
    return mode not in constants or bool(numpy_helper.to_array(constants[mode]).any())


def _describe_noise_removal(graph: onnx.GraphProto, random_nodes: list[onnx.NodeProto]) -> str:
    """Return code that turns `mean + scale * noise` into `mean`, or "" for any other sampling."""
    noise, *others = random_nodes
    options = {item.name: helper.get_attribute_value(item) for item in noise.attribute}
    if others or noise.op_type not in _GAUSSIAN_OPERATORS or options.get("mean"):
        return ""
    additions = [
        (node_index, input_index)
        for node_index, node in enumerate(graph.node)
        if node.op_type == "Add"
        for input_index, name in enumerate(node.input)
        if noise.output[0] in dataflow.find_sources(graph, name, _SCALING_OPERATORS)
    ]
    if len(additions) != 1:
        return ""
    [(node_index, input_index)] = additions
    return (
        " Or remove the noise from this file, and import and deploy mean.onnx:\n"
        "  import onnx\n"
        "  model = onnx.load('policy.onnx')  # the path of this network\n"
        f"  node = model.graph.node[{node_index}]\n"
        "  node.op_type = 'Identity'\n"
        f"  del node.input[{input_index}]\n"
        "  onnx.save(model, 'mean.onnx')"
    )
