"""One PPO iteration: Brax's loss, driven from a short jitted loop.

Brax's own `train` needs an older JAX and drops the optimizer state when it resumes.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import onnx
import optax
from brax.training import distribution, networks, types
from brax.training.acme import running_statistics
from brax.training.agents.ppo import losses
from brax.training.agents.ppo.networks import PPONetworks
from jaxtyping import Bool, Float

from recaudit.arrays import Array, select_rows
from recaudit.networks.write import build_mlp_model, get_dense_layers
from recaudit.train.config import PpoConfig
from recaudit.train.learners import Learner, Normalizer


class RolloutBatch(NamedTuple):
    """Transitions of a batch of environments."""

    features: Float[Array, "*steps features"]
    """The critic's input before the step. It begins with the observation."""
    recurrent: Float[Array, "*steps memory"]
    mean: Float[Array, "*steps actions"]
    noise: Float[Array, "*steps actions"]
    reward: Float[Array, "*steps"]
    fell: Bool[Array, "*steps"]
    timed_out: Bool[Array, "*steps"]
    """The episode was truncated without a fall, so its remaining return is unknown, not zero."""
    anchor: Float[Array, "*steps"]
    """Weight of the KL divergence from the initial policy."""


class TrainState(NamedTuple):
    """Everything that training changes."""

    params: losses.PPONetworkParams
    normalizer: Normalizer
    optimizer: optax.OptState
    learning_rate: Float[Array, ""]


class Ppo:
    """Updates a learner and its critic. `anchored` adds the KL penalty to the initial policy."""

    def __init__(
        self, learner: Learner, config: PpoConfig, obs_size: int, feature_size: int, anchored: bool
    ) -> None:
        self._learner, self._obs_size, self._feature_size = learner, obs_size, feature_size
        self._config, self._anchored = config, anchored
        self._critic = networks.make_value_network(
            feature_size, running_statistics.normalize, hidden_layer_sizes=(256, 128, 128)
        )
        self._normal = distribution.NormalDistribution(len(learner.deviation))
        # Clipped separately, so that a large critic gradient does not scale down the policy's.
        clip = dict.fromkeys(("policy", "value"), optax.clip_by_global_norm(config.max_grad_norm))
        labels = losses.PPONetworkParams(policy="policy", value="value")
        self._optimizer = optax.chain(optax.partition(clip, labels), optax.scale_by_adam())
        self.update = jax.jit(self._update_state)

    def init_state(self, key: Array) -> TrainState:
        """Return the state before the first update."""
        policy_key, critic_key = jax.random.split(key)
        log_deviation = jnp.log(jnp.asarray(self._learner.deviation, jnp.float32))
        policy = {"weights": self._learner.init_weights(policy_key), "log_deviation": log_deviation}
        params = losses.PPONetworkParams(policy=policy, value=self._critic.init(critic_key))
        normalizer = running_statistics.init_state(jnp.zeros(self._feature_size))
        rate = jnp.float32(self._config.learning_rate)
        return TrainState(params, normalizer, self._optimizer.init(params), rate)

    def export_critic(self, state: TrainState) -> onnx.ModelProto:
        """Return the value network, from `critic_input` to `value`."""
        layers = get_dense_layers(state.params.value["params"])
        normalizer = (state.normalizer.mean, state.normalizer.std)
        return build_mlp_model(layers, activation="swish", normalizer=normalizer, output="value")

    def _compute_distribution(
        self, normalizer: Normalizer, policy: Any, inputs: Any
    ) -> tuple[Array, Array]:
        """Return the action mean and standard deviation, for any leading axes."""
        features, recurrent = inputs["features"], inputs["recurrent"]
        rows = features.size // self._feature_size
        obs = features.reshape(rows, -1)[:, : self._obs_size]
        mean, _ = jax.vmap(self._learner.apply, (None, None, 0, 0))(
            policy["weights"], normalizer, obs, recurrent.reshape(rows, recurrent.shape[-1])
        )
        mean = mean.reshape(*features.shape[:-1], -1)
        return mean, jnp.broadcast_to(jnp.exp(policy["log_deviation"]), mean.shape)

    def _make_transitions(
        self, state: TrainState, batch: RolloutBatch, last_features: Array
    ) -> types.Transition:
        inputs = {"features": batch.features, "recurrent": batch.recurrent}
        policy = state.params.policy
        deviation = jnp.broadcast_to(jnp.exp(policy["log_deviation"]), batch.mean.shape)
        action = batch.mean + deviation * batch.noise
        behaviour = {
            "raw_action": action,
            "distribution_params": (batch.mean, deviation),
            "log_prob": self._normal.log_prob((batch.mean, deviation), action),
        }
        extras: dict[str, Any] = {"policy_extras": behaviour}
        extras["state_extras"] = {"truncation": 1.0 * batch.timed_out}
        if self._anchored:
            original = {**policy, "weights": self._learner.init_weights(None)}
            mean, _ = self._compute_distribution(state.normalizer, original, inputs)
            extras["anchor"] = batch.anchor, mean
        return types.Transition(
            observation=inputs,
            action=action,
            reward=batch.reward,
            discount=1.0 - (batch.fell | batch.timed_out),
            next_observation={"features": last_features[:, None]},  # Brax reads only the last
            extras=extras,
        )

    def _compute_loss(
        self, params: Any, normalizer: Normalizer, data: types.Transition, key: Array
    ) -> tuple[Array, Array]:
        # Computed here, time-major as Brax expects, so that the anchor reuses both passes.
        inputs = jax.tree.map(lambda x: x.swapaxes(0, 1), data.observation)
        mean, deviation = self._compute_distribution(normalizer, params.policy, inputs)
        actor = networks.FeedForwardNetwork(
            self._learner.init_weights, lambda *_: (mean, deviation)
        )
        critic = networks.FeedForwardNetwork(
            self._critic.init,
            lambda stats, value, x: self._critic.apply(stats, value, x["features"]),
        )
        loss, metrics = losses.compute_ppo_loss(
            params,
            normalizer,
            data,
            key,
            PPONetworks(actor, critic, self._normal),
            entropy_cost=self._config.entropy_coef,
            discounting=self._config.gamma,
            gae_lambda=self._config.lam,
            clipping_epsilon=self._config.clip_param,
        )
        if self._anchored:
            weight, original = (x.swapaxes(0, 1) for x in data.extras["anchor"])
            divergence = 0.5 * jnp.sum(((mean - original) / self._learner.deviation) ** 2, axis=-1)
            loss += jnp.mean(weight * divergence)
        return loss, metrics["kl_mean"]

    def _update_state(
        self,
        state: TrainState,
        batch: RolloutBatch,
        last_features: Array,
        key: Array,
        critic_only: Array,
        decay: Array,
    ) -> tuple[TrainState, Array]:
        """Update from `batch`, shaped (envs, steps). Return the state and the last epoch's KL.

        With `critic_only` the policy is not updated. `decay` scales the steps of both networks.
        """
        config, data = self._config, self._make_transitions(state, batch, last_features)
        policy_rate = jnp.where(critic_only, 0.0, state.learning_rate)
        critic_rate = config.critic_learning_rate * decay

        def update_mini_batch(state: TrainState, rows: Array) -> tuple[TrainState, Array]:
            gradient, kl = jax.grad(self._compute_loss, has_aux=True)(
                state.params, state.normalizer, select_rows(data, rows), key
            )
            direction, optimizer = self._optimizer.update(gradient, state.optimizer)
            params = losses.PPONetworkParams(
                policy=optax.tree.add_scale(state.params.policy, -policy_rate, direction.policy),
                value=optax.tree.add_scale(state.params.value, -critic_rate, direction.value),
            )
            return state._replace(params=params, optimizer=optimizer), kl

        rows = jnp.tile(jnp.arange(len(last_features)), (config.num_learning_epochs, 1))
        rows = jax.random.permutation(key, rows, 1, independent=True)
        mini_batches = rows.reshape(config.num_learning_epochs * config.num_mini_batches, -1)
        state, kl = jax.lax.scan(update_mini_batch, state, mini_batches)
        # Updated last, so that the epochs normalize their inputs as the rollout did.
        normalizer = running_statistics.update(state.normalizer, batch.features, std_min_value=0.01)
        kl = kl[-config.num_mini_batches :].mean()
        factor = jnp.clip(jnp.sqrt(config.desired_kl * decay / jnp.abs(kl)), 0.5, 1.5)
        rate = state.learning_rate * jnp.where(critic_only, 1.0, factor)
        rate = jnp.clip(rate, *config.learning_rate_range)
        return state._replace(normalizer=normalizer, learning_rate=rate), kl
