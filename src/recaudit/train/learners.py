"""Trainable policy networks: a new Flax MLP, or an existing ONNX graph."""

from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
import onnx
from brax.training import networks
from brax.training.acme import running_statistics
from flax import linen
from jaxtyping import Float

from recaudit.arrays import Array
from recaudit.env.state import EnvState
from recaudit.errors import RecauditError
from recaudit.networks.write import build_mlp_model, get_dense_layers
from recaudit.policy.directory import EnvSpec, Policy

type _Output = tuple[Array, Array]
type Normalizer = running_statistics.RunningStatisticsState
"""Statistics of the critic's input, which begins with the observation."""


class Learner(Protocol):
    """A trainable policy network."""

    initial_memory: Float[np.ndarray, " memory"]
    deviation: Float[np.ndarray, " actions"]
    """Initial standard deviation of the exploration noise."""

    def init_weights(self, key: Array) -> Any:
        """Return the initial weights."""

    def apply(self, weights: Any, stats: Normalizer, obs: Array, memory: Array) -> _Output:
        """Return the action mean and the next recurrent state of one environment."""
        ...

    def export_onnx(self, weights: Any, normalizer: Normalizer) -> onnx.ModelProto:
        """Return the network for deployment."""
        ...


class MlpLearner:
    """A 256-128-128 perceptron over the normalized observation."""

    initial_memory = np.zeros(0, np.float32)

    def __init__(self, env_spec: EnvSpec) -> None:
        self._obs_size, actions = env_spec.observer.size, len(env_spec.robot.driven)
        self._mlp = networks.MLP([256, 128, 128, actions], activation=linen.swish)
        self.deviation = np.full(actions, 0.6)

    def init_weights(self, key: Array) -> Any:
        layers = self._mlp.init(key, jnp.zeros(self._obs_size))["params"]
        last = max(layers)  # small first actions keep the robot near its default pose
        return {**layers, last: jax.tree.map(lambda value: 0.1 * value, layers[last])}

    def apply(self, weights: Any, stats: Normalizer, obs: Array, memory: Array) -> _Output:
        mean, scale = self._get_statistics(stats)
        return self._mlp.apply({"params": weights}, (obs - mean) / scale), memory

    def export_onnx(self, weights: Any, normalizer: Normalizer) -> onnx.ModelProto:
        return build_mlp_model(
            get_dense_layers(weights),
            activation="swish",
            normalizer=self._get_statistics(normalizer),
        )

    def _get_statistics(self, normalizer: Normalizer) -> tuple[Array, Array]:
        return normalizer.mean[: self._obs_size], normalizer.std[: self._obs_size]


def require_trainable(policy: Policy) -> None:
    """Raise `RecauditError` if the network has an operator that only ONNX Runtime can run."""
    if operator := policy.network.unsupported:
        raise RecauditError(
            f"'{policy.name}' cannot be fine-tuned: its operator {operator} does not run in JAX. "
            "Export it without that operator."
        )


class GraphLearner:
    """A policy's ONNX graph with trainable layers. Its normalizer, inputs and outputs are fixed."""

    def __init__(self, policy: Policy) -> None:
        require_trainable(policy)
        self._network = network = policy.network
        self.initial_memory = network.initial_memory
        # About 0.15 rad at the joints, whatever the units of the action.
        scale = np.abs(policy.robot.action_scale)
        self.deviation = np.full(len(scale), min(0.15 / np.median(scale), 0.5))

    def init_weights(self, key: Array) -> Any:
        return dict(self._network.weights)

    def apply(self, weights: Any, stats: Normalizer, obs: Array, memory: Array) -> _Output:
        return self._network.apply(weights, obs, memory)

    def export_onnx(self, weights: Any, normalizer: Normalizer) -> onnx.ModelProto:
        return self._network.with_weights(weights)


class Exploration(NamedTuple):
    """Controller state of one training environment."""

    recurrent: Float[Array, " memory"]
    noise: Float[Array, " actions"]
    """Standard normal, set before each step."""
    mean: Float[Array, " actions"]


class GaussianActor:
    """Adds Gaussian noise to a learner's action mean. Its params are (policy, normalizer)."""

    params = None

    def __init__(self, learner: Learner) -> None:
        self._learner = learner
        zeros = np.zeros(len(learner.deviation), np.float32)
        self.initial_state = Exploration(learner.initial_memory, zeros, zeros)

    def act(
        self, params: Any, env_state: EnvState, pre_push_state: EnvState
    ) -> tuple[Float[Array, " actions"], Exploration]:
        # PPO stores the observation from before the step, so a learner sees a kick one step late.
        policy, normalizer = params
        mean, recurrent = self._learner.apply(
            policy["weights"], normalizer, pre_push_state.obs, env_state.memory.recurrent
        )
        action = mean + jnp.exp(policy["log_deviation"]) * env_state.memory.noise
        return action, env_state.memory._replace(recurrent=recurrent, mean=mean)
