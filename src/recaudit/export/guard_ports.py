"""The ports of an exported guard: `obs` and `actions`, or those of the walker's own graph."""

import numpy as np
import onnx

from recaudit.export.assembly import GraphAssembly
from recaudit.export.batching import declare_batch_size, get_state_batch_axis
from recaudit.networks.action_state import find_action_ports
from recaudit.networks.dataflow import find_sources, get_input_names
from recaudit.networks.network import Network
from recaudit.networks.ports import read_port

_GUARD_PORTS = ("state_in", "state_out", "score", "red")


def keeps_walker_ports(walker: Network) -> bool:
    """Return whether one observation vector and a hidden state of zeros cannot describe `walker`."""
    return bool(
        not walker.takes_flat_obs or walker.initial_memory.any() or find_action_ports(walker)
    )


class FlatPorts:
    """`obs` to `actions`, with all recurrent state inside `state_in`."""

    def __init__(self, graph: GraphAssembly, walker: Network) -> None:
        self._graph, self._walker = graph, walker
        self._inputs: dict[str, int] = {}
        self._outputs: dict[str, int] = {}
        self._prefix = ""

    def read_inputs(self) -> str:
        """Return the values of all observation inputs, concatenated."""
        self._inputs["obs"] = self._walker.obs_size
        return "obs"

    def select_obs(self, inputs: str) -> str:
        """Return the flat observation, given the result of `read_inputs`."""
        return inputs

    def embed_policy(
        self, network: Network, prefix: str, inputs: str, state: str
    ) -> tuple[str, str]:
        """Add `network`, and return its action and its next recurrent state."""
        return self._graph.embed_network(network, prefix, self.select_obs(inputs), state)

    def read_state(self, size: int, walker_start: int) -> str:
        """Return the whole state of `size` values. The walker's begins at `walker_start`."""
        self._inputs[f"{self._prefix}state_in"] = size
        return f"{self._prefix}state_in"

    def write_state(self, state: str, size: int, walker_start: int) -> None:
        self.write_output("state_out", state, size)

    def write_action(self, action: str, recovery: Network, red: str) -> None:
        self.write_output("actions", action, self._walker.output.size)

    def write_output(self, name: str, value: str, width: int) -> None:
        self._graph.assign_name(value, self._prefix + name)
        self._outputs[self._prefix + name] = width

    def build_model(self) -> onnx.ModelProto:
        return self._graph.build_model(self._inputs, self._outputs)


class WalkerPorts(FlatPorts):
    """The walker's inputs and outputs, followed by the guard's own."""

    def __init__(self, graph: GraphAssembly, walker: Network) -> None:
        super().__init__(graph, walker)
        self._declared = declare_batch_size(walker, dynamic_batch=graph.dynamic_batch).graph
        names = {item.name for item in (*self._declared.input, *self._declared.output)}
        while names & {self._prefix + name for name in _GUARD_PORTS}:
            self._prefix += "guard_"

    def read_inputs(self) -> str:
        graph = self._graph
        return graph.join_columns(
            [graph.flatten_rows(p.name, p.size, 0) for p in self._walker.inputs]
        )

    def select_obs(self, inputs: str) -> str:
        indices = np.concatenate([*self._walker.obs_indices.values()])
        return self._graph.select_columns(inputs, np.unique(indices, return_index=True)[1])

    def embed_policy(
        self, network: Network, prefix: str, inputs: str, state: str
    ) -> tuple[str, str]:
        if network.inputs != self._walker.inputs:
            return super().embed_policy(network, prefix, inputs, state)
        # A value that two inputs share is not taken from only one of them.
        ends = np.cumsum([port.size for port in network.inputs])
        parts = np.split(np.arange(ends[-1]), ends[:-1])
        direct = network.with_obs_indices(dict(zip(network.obs_indices, parts, strict=True)))
        return self._graph.embed_network(direct, prefix, inputs, state)

    def read_state(self, size: int, walker_start: int) -> str:
        graph, own_size = self._graph, size - self._walker.memory_size
        own = super().read_state(own_size, walker_start)
        before, after = graph.split_columns(own, [walker_start, own_size - walker_start])
        parts = [
            graph.flatten_rows(port.name, port.size, get_state_batch_axis(port))
            for port, _ in self._walker.memory_ports
        ]
        return graph.join_columns([before, *parts, after])

    def write_state(self, state: str, size: int, walker_start: int) -> None:
        graph, own_size = self._graph, size - self._walker.memory_size
        pairs = self._walker.memory_ports
        sizes = [walker_start, *(port.size for port, _ in pairs), own_size - walker_start]
        before, *parts, after = graph.split_columns(state, sizes)
        super().write_state(graph.join_columns([before, after]), own_size, walker_start)
        values = {output.name: part for (_, output), part in zip(pairs, parts, strict=True)}
        for port in map(read_port, self._declared.output[1:]):
            if port.name in values:
                value = graph.unflatten_rows(values[port.name], port, get_state_batch_axis(port))
                graph.assign_name(value, port.name)

    def write_action(self, action: str, recovery: Network, red: str) -> None:
        """Also write the further outputs: the acting network's where fine-tuning changes them."""
        graph, walker = self._graph, self._walker
        action_port, *others = map(read_port, self._declared.output)
        graph.assign_name(graph.unflatten_rows(action, action_port, 0), action_port.name)
        state_names = {output.name for _, output in walker.memory_ports}
        for port in (port for port in others if port.name not in state_names):
            value = f"walker/{port.name}"
            is_learned = find_sources(walker.model.graph, port.name) & walker.weights.keys()
            if is_learned and recovery.model.graph.output == walker.model.graph.output:
                choices = [
                    graph.flatten_rows(f"{prefix}/{port.name}", port.size, 0)
                    for prefix in ("recovery", "walker")
                ]
                value = graph.unflatten_rows(graph.add("Where", red, *choices), port, 0)
            graph.assign_name(value, port.name)

    def build_model(self) -> onnx.ModelProto:
        model, constants = super().build_model(), {i.name for i in self._declared.initializer}
        for ports, declared in (
            (model.graph.input, [i for i in self._declared.input if i.name not in constants]),
            (model.graph.output, self._declared.output),
        ):
            for index, item in enumerate(declared):
                ports.insert(index, item)
        # ONNX Runtime warns of unused constants, such as the recovery policy's gains.
        used = set().union(*map(get_input_names, model.graph.node))
        for item in [item for item in model.graph.initializer if item.name not in used]:
            model.graph.initializer.remove(item)
        return model
