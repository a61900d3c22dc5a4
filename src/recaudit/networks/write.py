"""Write ONNX graphs."""

from collections.abc import Mapping, Sequence

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from recaudit.arrays import Array
from recaudit.errors import check_choice

OPSET = 17
IR_VERSION = 8
"""Old enough for the ONNX Runtime builds that robots ship with."""

_ACTIVATIONS = {
    "elu": "Elu",
    "leaky_relu": "LeakyRelu",
    "relu": "Relu",
    "selu": "Selu",
    "sigmoid": "Sigmoid",
    "swish": "Sigmoid",
    "tanh": "Tanh",
}


class GraphBuilder:
    """Collects nodes and constants, and names their values."""

    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.tensors: list[TensorProto] = []

    def add(
        self,
        operator: str,
        *inputs: str,
        attributes: Mapping[str, int | Sequence[int]] = {},
        **constants: Array,
    ) -> str:
        """Append a node that reads `inputs`, then `constants`, and return its output name."""
        name = f"{operator.lower()}{len(self.nodes)}"
        names = [f"{name}.{key}" for key in constants]
        for key, value in zip(names, map(np.asarray, constants.values()), strict=True):
            dtype = np.int64 if value.dtype.kind == "i" else np.float32
            self.tensors.append(numpy_helper.from_array(value.astype(dtype), key))
        self.nodes.append(helper.make_node(operator, [*inputs, *names], [name]))
        self.nodes[-1].attribute.extend(helper.make_attribute(*item) for item in attributes.items())
        return name

    def model(
        self, inputs: Mapping[str, int], outputs: Mapping[str, int], batch: int | str, opset: int
    ) -> onnx.ModelProto:
        """Return the model. Each port is float32 with shape (`batch`, width)."""

        def make_ports(widths: Mapping[str, int]) -> list[onnx.ValueInfoProto]:
            return [
                helper.make_tensor_value_info(name, TensorProto.FLOAT, [batch, width])
                for name, width in widths.items()
            ]

        graph = helper.make_graph(
            self.nodes, "mlp", make_ports(inputs), make_ports(outputs), self.tensors
        )
        opsets = [helper.make_opsetid("", opset)]
        return helper.make_model(
            graph, producer_name="recaudit", opset_imports=opsets, ir_version=IR_VERSION
        )


def build_mlp_model(
    layers: Sequence[tuple[Array, Array]],
    *,
    activation: str,
    normalizer: tuple[Array, Array] | None = None,
    final: str | None = None,
    output: str = "actions",
) -> onnx.ModelProto:
    """Return an MLP from `obs` to `output` with a dynamic batch size.

    Args:
        layers: Each layer's kernel, shaped (inputs, outputs), and bias.
        activation: Applied after every layer but the last.
        normalizer: The mean and deviation by which the input is standardized.
        final: An activation after the last layer.
        output: The name of the output.
    """
    graph = GraphBuilder()
    add = graph.add

    def add_activation(name: str, value: str) -> str:
        check_choice("activation", name, _ACTIVATIONS)
        result = add(_ACTIVATIONS[name], value)
        return add("Mul", value, result) if name == "swish" else result

    value = "obs"
    if normalizer is not None:
        value = add("Div", add("Sub", value, mean=normalizer[0]), deviation=normalizer[1])
    for index, (kernel, bias) in enumerate(layers):
        value = add_activation(activation, value) if index else value
        value = add("Gemm", value, kernel=kernel, bias=bias)
    if final is not None:
        add_activation(final, value)
    graph.nodes[-1].output[0] = output
    inputs, outputs = {"obs": layers[0][0].shape[0]}, {output: layers[-1][0].shape[1]}
    return graph.model(inputs, outputs, "batch", OPSET)


def get_dense_layers(params: Mapping[str, Mapping[str, Array]]) -> list[tuple[Array, Array]]:
    """Return the kernels and biases of Flax `Dense` layers named `*_0`, `*_1` and so on."""
    names = sorted(params, key=lambda name: int(name.rpartition("_")[2]))
    return [(params[name]["kernel"], params[name]["bias"]) for name in names]
