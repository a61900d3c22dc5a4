"""Decide which further inputs of a graph are recurrent state, and which outputs feed them.

Equal shapes prove nothing, and neither does a dependency: a value head depends on a height command
of its own shape. A pair needs a recurrent cell that connects the two ports, or names that declare it.
"""

import re
from collections.abc import Mapping

import onnx

from recaudit.errors import RecauditError, check_choice
from recaudit.networks.dataflow import COPYING_OPERATORS, find_sources
from recaudit.networks.ports import Port

_LINEAR_OPERATORS = COPYING_OPERATORS | {"Add", "Mul", "Sub"}
_INPUT_AFFIXES = {"in", "input", "prev", "previous", "old", "last", "initial", "init", "0"}
_OUTPUT_AFFIXES = {"out", "output", "next", "new", "updated", "final", "n", "1"}


def read_declared_pairs(
    state: Mapping[str, str], inputs: list[Port], outputs: list[Port]
) -> dict[Port, Port]:
    """Return the ports of `state`, which maps an input's name to the name of its next value."""
    input_ports, output_ports = ({port.name: port for port in side} for side in (inputs, outputs))
    for name, output in state.items():
        check_choice("recurrent input in network.state", name, input_ports)
        check_choice("output in network.state", output, output_ports)
        if input_ports[name].size != output_ports[output].size:
            raise RecauditError(
                f"network.state feeds {name!r}, of {input_ports[name].size} values, from {output!r}, "
                f"of {output_ports[output].size}. Name an output of the same size."
            )
    return {input_ports[name]: output_ports[output] for name, output in state.items()}


def pair_state_ports(
    graph: onnx.GraphProto,
    observations: list[Port],
    inputs: list[Port],
    outputs: list[Port],
    declared: Mapping[Port, Port],
) -> list[tuple[Port, Port]]:
    """Return those `inputs` that are `declared` or provably state, each with its next value."""
    analysis = _StateAnalysis(graph, *({p.name for p in side} for side in (observations, inputs)))
    tests = (
        analysis.is_declared_pair,
        analysis.is_layer_state,
        analysis.is_named_update,
        analysis.is_gated_state,
    )
    pairs = dict(declared)
    for test in tests:
        matches = [
            (port, output)
            for port in inputs
            for output in outputs
            if port not in pairs and output not in pairs.values()
            if port.size == output.size and test(port.name, output.name)
        ]
        names = [port.name for pair in matches for port in pair]
        pairs |= {a: b for a, b in matches if names.count(a.name) == names.count(b.name) == 1}
    return [(port, pairs[port]) for port in inputs if port in pairs]


class _StateAnalysis:
    """Tests of whether the graph output `output` is the next value of the graph input `state`."""

    def __init__(self, graph: onnx.GraphProto, observations: set[str], states: set[str]) -> None:
        self._graph, self._observations, self._states = graph, observations, states

    def is_declared_pair(self, state: str, output: str) -> bool:
        """Match `h_in` and `h_out`, unless the output is constant or only copies the input."""
        if output != "out".join(state.rsplit("in", 1)):
            return False
        sources = find_sources(self._graph, output)
        is_counter = state in sources and bool(self._select_outputs("Add") & sources)
        return is_counter or bool(sources & (self._observations | self._states - {state}))

    def is_layer_state(self, state: str, output: str) -> bool:
        """Match the initial and final state of the same LSTM, GRU or RNN nodes."""
        copied = find_sources(self._graph, output, COPYING_OPERATORS)
        initial, final = set(), set()
        for index, node in enumerate(self._graph.node):
            if node.op_type not in ("LSTM", "GRU", "RNN"):
                continue
            for slot, name in enumerate(node.input[5:7]):
                if state in find_sources(self._graph, name, COPYING_OPERATORS):
                    initial.add((index, slot))
            final |= {(index, slot) for slot, name in enumerate(node.output[1:]) if name in copied}
        return bool(initial) and initial == final

    def is_named_update(self, state: str, output: str) -> bool:
        """Match `hidden` and `next_hidden`, or `h0` and `hn`, if it reads state and observation."""
        stem = _strip_affixes(state, _INPUT_AFFIXES)
        is_named = stem == _strip_affixes(output, _OUTPUT_AFFIXES) or output == "".join(stem) + "n"
        sources = find_sources(self._graph, output)
        is_used = state in sources and bool(self._observations & sources)
        return bool(stem) and is_named and is_used

    def is_gated_state(self, state: str, output: str) -> bool:
        """Match a cell in elementary operators, as PyTorch exports `GRUCell` and `LSTMCell`."""
        linear = find_sources(self._graph, output, _LINEAR_OPERATORS)
        if not self._select_outputs("Tanh") & linear:
            return False
        gate_sources = set().union(
            *(find_sources(self._graph, gate) for gate in self._select_outputs("Sigmoid") & linear)
        )
        if not self._observations & gate_sources or not self._states & gate_sources:
            return False
        if self._states & linear:  # a GRU's h or an LSTM's c: gate * state + ...
            return state in linear
        # An LSTM's h is gate * tanh(c), and is read by that gate.
        cells = self._states & find_sources(self._graph, output, _LINEAR_OPERATORS | {"Tanh"})
        return bool(cells) and state in gate_sources - cells

    def _select_outputs(self, operator: str) -> set[str]:
        return {node.output[0] for node in self._graph.node if node.op_type == operator}


def _strip_affixes(name: str, affixes: set[str]) -> list[str]:
    """Split `name` into words and drop `affixes`. PyTorch appends `.1` to a duplicate name."""
    words = re.findall(r"[A-Z]?[a-z]+|[A-Z]+|\d+", re.sub(r"\.\d+$", "", name))
    return [word.lower() for word in words if word.lower() not in affixes]
