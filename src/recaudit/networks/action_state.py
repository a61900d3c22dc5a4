"""Find the recurrent state in which a graph keeps its own past actions."""

import numpy as np
from jaxtyping import Bool

from recaudit.errors import RecauditError
from recaudit.networks.dataflow import COPYING_OPERATORS, find_sources
from recaudit.networks.network import Network
from recaudit.networks.ports import Port


def find_action_ports(network: Network) -> list[Port]:
    """Return the recurrent inputs whose next value depends on every weight that the action does.

    A hidden state precedes the last layer, and a history of readings precedes the first.
    """
    graph, weights = network.model.graph, set(network.weights)
    action_weights = weights & find_sources(graph, network.output.name)
    cells = [node for node in graph.node if node.op_type in ("LSTM", "GRU", "RNN")]
    hidden = {name for node in cells for name in node.output}
    return [
        port
        for port, output in network.memory_ports
        if action_weights and action_weights <= find_sources(graph, output.name)
        if not hidden & find_sources(graph, output.name, COPYING_OPERATORS)
    ]


def make_state_mask(network: Network, ports: list[Port]) -> Bool[np.ndarray, " memory"]:
    """Return which elements of the flat recurrent state belong to `ports`."""
    inputs = [port for port, _ in network.memory_ports]
    return np.array([port in ports for port in inputs for _ in range(port.size)], bool)


def find_shared_state(walker: Network, recovery: Network) -> Bool[np.ndarray, " memory"]:
    """Return the elements of the state that both networks of a guard take from the acting one.

    Raises:
        RecauditError: If either keeps its past actions in a state that the other does not have.
    """
    ports = [find_action_ports(network) for network in (walker, recovery)]
    if any(ports) and (ports[0] != ports[1] or walker.memory_ports != recovery.memory_ports):
        names = ", ".join(port.name for port in ports[0] or ports[1])
        raise RecauditError(
            f"One of the guard's networks keeps its last action in its own state ({names}), and the "
            "other has different state ports, so they cannot both see the applied action. Use a "
            "recovery policy that `recaudit train recovery` fine-tuned from this walker."
        )
    return make_state_mask(walker, ports[0])
