"""Fit a Flax MLP to success fractions with a binomial loss."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import onnx
import optax
from flax import linen
from jaxtyping import Float

from recaudit.arrays import Array
from recaudit.networks.write import build_mlp_model, get_dense_layers

_BATCH_SIZE = 512


class MLP(linen.Module):
    """Maps standardized inputs to logits."""

    widths: Sequence[int]

    @linen.compact
    def __call__(self, x: Float[Array, "*rows inputs"]) -> Float[Array, "*rows outputs"]:
        for width in self.widths[:-1]:
            x = linen.swish(linen.Dense(width)(x))
        return linen.Dense(self.widths[-1])(x)


@dataclass(frozen=True)
class TrainedMLP:
    """A trained MLP with its input normalizer."""

    module: MLP
    params: Any
    mean: np.ndarray
    std: np.ndarray

    def predict_fractions(
        self, inputs: Float[Array, "*rows inputs"]
    ) -> Float[Array, "*rows outputs"]:
        logits: Array = self.module.apply(self.params, (inputs - self.mean) / self.std)
        return jax.nn.sigmoid(logits)

    def to_onnx(self) -> onnx.ModelProto:
        """Return an ONNX graph from `obs` to `score`."""
        layers, normalizer = get_dense_layers(self.params["params"]), (self.mean, self.std)
        return build_mlp_model(
            layers, activation="swish", normalizer=normalizer, final="sigmoid", output="score"
        )


def count_parameters(inputs: int, widths: Sequence[int]) -> int:
    return sum((fan_in + 1) * width for fan_in, width in pairwise((inputs, *widths)))


def choose_widths(inputs: int, budget: int) -> tuple[int, int, int]:
    """Return the widths of two hidden layers and one output, with at most `budget` parameters."""
    first = 1
    while count_parameters(inputs, (first + 1, first + 1, 1)) <= budget:
        first += 1
    # First-layer units cost `inputs` + 1 parameters each, so the second layer takes the remainder.
    return first, max(1, (budget - (inputs + 1) * first - 1) // (first + 2)), 1


def fit_mlp(
    inputs: Float[np.ndarray, "rows inputs"],
    fractions: Float[np.ndarray, "rows outputs"],
    trials: Float[np.ndarray, "rows outputs"],
    widths: Sequence[int],
    *,
    steps: int,
    seed: int,
    learning_rate: float = 5e-3,
    weight_decay: float = 0.1,
) -> TrainedMLP:
    """Maximize the likelihood of `fractions`, each of which was observed in `trials` trials."""
    module = MLP(tuple(widths))
    mean = inputs.mean(axis=0, dtype=float).astype(np.float32)
    std = np.maximum(inputs.std(axis=0), 1e-2)
    schedule = optax.warmup_cosine_decay_schedule(0.0, learning_rate, steps // 20, steps)
    optimizer = optax.adamw(schedule, b2=0.99, weight_decay=weight_decay)

    @jax.jit
    def run_training(data: tuple[Array, Array, Array], batches: Array) -> Any:
        def compute_loss(params: Any, rows: Array) -> Array:
            x, y, weight = (column[rows] for column in data)
            return jnp.mean(weight * optax.sigmoid_binary_cross_entropy(module.apply(params, x), y))

        def update_params(state: Any, rows: Array) -> tuple[Any, None]:
            params, opt_state = state
            updates, opt_state = optimizer.update(
                jax.grad(compute_loss)(params, rows), opt_state, params
            )
            return (optax.apply_updates(params, updates), opt_state), None

        params = module.init(jax.random.key(seed), data[0][0])
        return jax.lax.scan(update_params, (params, optimizer.init(params)), batches)[0][0]

    rng = np.random.default_rng(seed)
    epochs = [rng.permutation(len(inputs)) for _ in range(steps * _BATCH_SIZE // len(inputs) + 1)]
    batches = np.concatenate(epochs)[: steps * _BATCH_SIZE].reshape(steps, _BATCH_SIZE)
    weights = (trials / trials.mean()).astype(np.float32)
    data = (inputs - mean) / std, fractions.astype(np.float32), weights
    return TrainedMLP(module, run_training(data, batches), mean, std)


def compute_step_count(row_count: int, epochs: int, max_steps: int) -> int:
    """Return the number of gradient steps for `epochs` epochs, clipped to [100, `max_steps`]."""
    return int(np.clip(epochs * row_count // _BATCH_SIZE, 100, max_steps))
