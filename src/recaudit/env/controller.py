"""The protocol for whatever chooses actions, and its implementation for a frozen network."""

from typing import Any, Protocol

from jaxtyping import Float

from recaudit.arrays import Array
from recaudit.env.state import EnvState
from recaudit.networks.network import Network


class Controller(Protocol):
    """Computes one environment's action: a frozen network, a guard or an exploring learner."""

    @property
    def params(self) -> Any:
        """The default arguments of the compiled step. Other values need no recompilation."""

    @property
    def initial_state(self) -> Any:
        """The value of `EnvState.memory` at the start of an episode."""

    def act(
        self, params: Any, env_state: EnvState, unkicked: EnvState
    ) -> tuple[Float[Array, " actions"], Any]:
        """Return the action and the next memory. `unkicked` is the state before this step's kick."""
        ...


class InferenceActor:
    """Runs a network without exploration noise."""

    def __init__(self, network: Network) -> None:
        self._network, self.params = network, network.weights
        self.initial_state = network.initial_memory

    def act(self, params: Any, env_state: EnvState, unkicked: EnvState) -> tuple[Array, Array]:
        return self._network.apply(params, env_state.obs, env_state.memory)
