"""Compose whole networks into one ONNX graph."""

from collections.abc import Mapping, Sequence

import numpy as np
import onnx
from onnx import TensorProto, compose, helper, version_converter

from recaudit.arrays import Array
from recaudit.errors import RecauditError
from recaudit.export.batching import BATCH_AXIS, declare_batch_size, get_state_batch_axis
from recaudit.networks.dataflow import get_input_names
from recaudit.networks.network import Network
from recaudit.networks.ports import Port
from recaudit.networks.write import GraphBuilder

_MIN_OPSET = 11
"""From this opset on, the monitor's operators and those that join the parts have not changed form."""
_AXES_INPUT_OPSET = 18
"""From this opset on, `ReduceMin` takes its axes as an input instead of an attribute."""
_DEFAULT_DOMAINS = ("", "ai.onnx")


class GraphAssembly(GraphBuilder):
    """Builds with values shaped (batch, width). The empty name stands for one of width 0."""

    def __init__(self, policies: Sequence[Network], *, dynamic_batch: bool) -> None:
        """Take the opset, the IR version and the functions of the graph from `policies`."""
        super().__init__()
        self._models = [policy.model for policy in policies]
        self.dynamic_batch = dynamic_batch
        self._opset = max([_MIN_OPSET, *map(_get_opset, self._models)])

    def split_columns(self, value: str, sizes: Sequence[int]) -> list[str]:
        return [
            self.add("Slice", value, starts=[end - size], ends=[end], axes=[1]) if size else ""
            for size, end in zip(sizes, np.cumsum(sizes), strict=True)
        ]

    def select_columns(self, value: str, index: np.ndarray) -> str:
        return self.add("Gather", value, attributes={"axis": 1}, index=index)

    def join_columns(self, values: Sequence[str]) -> str:
        present = [value for value in values if value]
        return self.add("Concat", *present, attributes={"axis": 1}) if present else ""

    def cast_to_float(self, value: str) -> str:
        return self.add("Cast", value, attributes={"to": TensorProto.FLOAT})

    def assign_name(self, value: str, name: str) -> None:
        self.nodes.append(helper.make_node("Identity", [value], [name]))

    def check_bounds(self, value: str, limit: Array) -> str:
        """Return a boolean column: whether all magnitudes in a row are below `limit`. NaN is not."""
        flags = self.cast_to_float(self.add("Less", self.add("Abs", value), limit=limit))
        if self._opset < _AXES_INPUT_OPSET:
            minimum = self.add("ReduceMin", flags, attributes={"axes": [1]})
        else:
            minimum = self.add("ReduceMin", flags, axes=[1])
        return self.add("Greater", minimum, half=0.5)

    def zero_unless(self, condition: str, value: str) -> str:
        """Select with `Where`, since a product with a mask would keep NaN."""
        return self.add("Where", condition, value, zero=0.0)

    def embed_network(self, network: Network, prefix: str, obs: str, state: str) -> tuple[str, str]:
        """Add `network`, and return its output and its next recurrent state."""
        model = declare_batch_size(network, dynamic_batch=self.dynamic_batch)
        # The monitor needs no conversion: see `_MIN_OPSET`.
        if any(network.model is policy for policy in self._models):
            model = _convert_opset(model, self._opset)
        pairs = network.memory_ports
        for port in network.inputs:
            index = network.obs_indices[port.name]
            part = obs if network.takes_flat_obs else self.select_columns(obs, index)
            self._feed_port(prefix, port, part, 0)
        parts = self.split_columns(state, [port.size for port, _ in pairs])
        for (port, _), part in zip(pairs, parts, strict=True):
            self._feed_port(prefix, port, part, get_state_batch_axis(port))
        graph = compose.add_prefix(model, f"{prefix}/", rename_functions=False).graph
        self.nodes += graph.node
        self.tensors += graph.initializer
        next_state = [
            self.flatten_rows(f"{prefix}/{output.name}", port.size, get_state_batch_axis(output))
            for port, output in pairs
        ]
        output = self.flatten_rows(f"{prefix}/{network.output.name}", network.output.size, 0)
        return output, self.join_columns(next_state)

    def build_model(self, inputs: Mapping[str, int], outputs: Mapping[str, int]) -> onnx.ModelProto:
        """Return the finished graph, given the width of each port."""
        # ONNX Runtime warns about each initializer that no node reads.
        used_names = set(outputs).union(*map(get_input_names, self.nodes))
        self.tensors = [tensor for tensor in self.tensors if tensor.name in used_names]
        model = self.model(inputs, outputs, BATCH_AXIS if self.dynamic_batch else 1, self._opset)
        model.ir_version = max(part.ir_version for part in (model, *self._models))
        imports = {entry.domain: entry for part in self._models for entry in part.opset_import}
        model.opset_import.extend(
            entry for domain, entry in imports.items() if domain not in _DEFAULT_DOMAINS
        )
        functions = {(f.domain, f.name): f for part in self._models for f in part.functions}
        model.functions.extend(functions.values())
        return model

    def _feed_port(self, prefix: str, port: Port, value: str, batch_axis: int) -> None:
        self.assign_name(self.unflatten_rows(value, port, batch_axis), f"{prefix}/{port.name}")

    def unflatten_rows(self, value: str, port: Port, batch_axis: int) -> str:
        """Return `value` in the shape and type of `port`."""
        if batch_axis:
            value = self.add("Reshape", value, shape=[-1, port.shape[0], port.shape[2]])
            value = self.add("Transpose", value, attributes={"perm": [1, 0, 2]})
        else:
            value = self.add("Reshape", value, shape=[-1, *port.shape[1:]])
        return self.add(
            "Cast", value, attributes={"to": helper.np_dtype_to_tensor_dtype(port.dtype)}
        )

    def flatten_rows(self, value: str, width: int, batch_axis: int) -> str:
        if batch_axis:
            value = self.add("Transpose", value, attributes={"perm": [1, 0, 2]})
        return self.cast_to_float(self.add("Reshape", value, shape=[-1, width]))


def _get_opset(model: onnx.ModelProto) -> int:
    return max(entry.version for entry in model.opset_import if entry.domain in _DEFAULT_DOMAINS)


def _convert_opset(model: onnx.ModelProto, opset: int) -> onnx.ModelProto:
    if _get_opset(model) == opset:
        return model
    try:
        return version_converter.convert_version(model, opset)
    except (RuntimeError, version_converter.ConvertError) as error:
        raise RecauditError(
            f"A network cannot be converted to opset {opset} ({error}). Export it with that opset."
        ) from error
