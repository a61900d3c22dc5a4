"""Fit a network to labeled sequences, with backpropagation through time if it is recurrent."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Bool, Float, Int

from recaudit.arrays import Array, count_rows, select_rows, set_rows
from recaudit.networks.network import Network, Weights

_HUBER_DELTA = 0.1
_MAX_BUFFER_BYTES = 2**29


class Samples(NamedTuple):
    """Consecutive steps of one environment or, with a leading axis, of several."""

    obs: Float[Array, "*sequences steps obs"]
    label: Float[Array, "*sequences steps actions"]
    weight: Float[Array, "*sequences steps"]
    is_first: Bool[Array, "*sequences steps"]
    """Whether an episode starts at this step, from the initial recurrent state."""
    action_state: Float[Array, "*sequences steps elements"]
    """The part of the recurrent state that holds the applied actions."""


class Sequences(NamedTuple):
    memory: Float[Array, "*sequences memory"]
    """The student's recurrent state before the first step, as stored during the rollout."""
    samples: Samples


class ReplayBuffer:
    """A ring buffer of up to `batch_count` batches with the shape of `template`."""

    def __init__(self, template: Sequences, batch_count: int) -> None:
        batch_bytes = sum(leaf.nbytes for leaf in jax.tree.leaves(template))
        batch_count = min(batch_count, max(_MAX_BUFFER_BYTES // batch_bytes, 1))
        self._capacity, self._added_count = batch_count * count_rows(template), 0
        self._rows = jax.tree.map(
            lambda leaf: np.empty((self._capacity, *leaf.shape[1:]), leaf.dtype), template
        )

    def add_batch(self, batch: Sequences) -> None:
        indices = self._added_count + np.arange(count_rows(batch))
        set_rows(self._rows, indices % self._capacity, batch)
        self._added_count += len(indices)

    def sample_batch(self, rng: np.random.Generator, count: int) -> Sequences:
        row_count = min(self._added_count, self._capacity)
        return select_rows(self._rows, rng.integers(row_count, size=count))


class Regressor:
    """Minimizes the weighted Huber loss between the actions of `network` and the labels."""

    def __init__(self, network: Network, action_state_indices: Int[np.ndarray, " n"]) -> None:
        self._network, self._action_state_indices = network, action_state_indices
        self.optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.scale_by_adam())
        self.update_weights = jax.jit(self._update_weights)

    def compute_loss(self, weights: Weights, sequence: Sequences) -> Float[Array, ""]:
        """Return the mean loss over the steps of one `sequence`."""

        def apply_step(memory: Array, sample: Samples) -> tuple[Array, Array]:
            memory = jnp.where(sample.is_first, self._network.initial_memory, memory)
            memory = memory.at[self._action_state_indices].set(sample.action_state)
            action, memory = self._network.apply(weights, sample.obs, memory)
            loss = optax.huber_loss(action, sample.label, delta=_HUBER_DELTA)
            return memory, sample.weight * loss.mean()

        return jax.lax.scan(apply_step, sequence.memory, sequence.samples)[1].mean()

    def _update_weights(
        self, weights: Weights, optimizer: optax.OptState, batch: Sequences, learning_rate: Array
    ) -> tuple[Weights, optax.OptState, Float[Array, ""]]:
        loss, gradient = jax.value_and_grad(
            lambda each: jax.vmap(self.compute_loss, (None, 0))(each, batch).mean()
        )(weights)
        direction, optimizer = self.optimizer.update(gradient, optimizer)
        return optax.tree.add_scale(weights, -learning_rate, direction), optimizer, loss
