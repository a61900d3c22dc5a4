"""The sampled conditions of one environment, and their effect on sensors and actuators."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, UInt32

from recaudit.arrays import Array
from recaudit.engines.variation import Variation
from recaudit.env.conditions import NOISY_TERMS, RANGE_FIELDS, Conditions
from recaudit.robot.robot import Robot

DOMAIN_SAMPLE_SIZE = len(RANGE_FIELDS) + 1
"""The number of uniform samples per `DomainParams`."""


class DomainParams(NamedTuple):
    """Each field that `Conditions` also has holds this environment's sample of it."""

    noise: Float[Array, "*envs"]
    latency_s: Float[Array, "*envs"]
    payload: Float[Array, "*envs"]
    friction: Float[Array, "*envs"]
    motor_strength: Float[Array, "*envs"]
    kick_s: Float[Array, "*envs"]
    noise_sizes: Float[Array, "*envs kinds"]
    seed: UInt32[Array, "*envs"]
    """The seed of the sensor noise."""
    targets: Float[Array, "*envs steps joints"]
    """The queue of joint targets that latency delays, newest first."""

    @property
    def variation(self) -> Variation:
        return Variation(self.payload, self.friction, self.motor_strength)

    def fill_target_queue(self, target: Float[np.ndarray, "envs joints"]) -> DomainParams:
        """Return a NumPy batch whose queues hold only `target`."""
        return self._replace(targets=np.repeat(target[:, None], self.targets.shape[1], axis=1))

    def enqueue_target(self, target: Float[Array, " joints"]) -> DomainParams:
        """Push `target` onto one environment's queue."""
        return self._replace(targets=jnp.concatenate([target[None], self.targets[:-1]]))

    def get_delayed_target(self, control_s: float) -> Float[Array, " joints"]:
        """Return the target `latency_s` ago, interpolated linearly between control steps."""
        age = jnp.arange(len(self.targets))
        weights = jnp.maximum(1 - jnp.abs(age - self.latency_s / control_s), 0)
        return jnp.sum(weights[:, None] * self.targets, axis=0)

    def make_noise_key(self, step: Array, applied: Float[Array, "pushes 2"]) -> Array:
        """Return the noise key of `step`. The `applied` pushes decorrelate a snapshot's branches."""
        history = jax.lax.bitcast_convert_type(applied, jnp.uint32).sum()
        return jax.random.wrap_key_data(jnp.stack([self.seed + history, step.astype(jnp.uint32)]))


def make_domain_params(
    conditions: Conditions, robot: Robot, unit: Float[np.ndarray, "rows draws"]
) -> DomainParams:
    """Map `DOMAIN_SAMPLE_SIZE` samples in [0, 1) per row onto the ranges of `conditions`."""
    values = {
        field: np.interp(unit[:, index], (0, 1), conditions.get_range(field)).astype(np.float32)
        for index, field in enumerate(RANGE_FIELDS)
    }
    queue_length = 1 + math.ceil(conditions.get_range("latency_s")[1] / robot.control_s)
    return DomainParams(
        **values,
        noise_sizes=np.full((len(unit), len(NOISY_TERMS)), conditions.noise_sizes, np.float32),
        seed=(unit[:, -1] * 2**32).astype(np.uint32),
        targets=np.zeros((len(unit), queue_length, len(robot.joint_names)), np.float32),
    )
