"""Resets in training: randomized initial states, and the replacement of finished episodes."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float

from recaudit.arrays import Array, select_tree
from recaudit.env.conditions import Conditions
from recaudit.env.randomization import DOMAIN_SAMPLE_SIZE, DomainParams, make_domain_params
from recaudit.env.state import EnvState
from recaudit.policy.directory import EnvSpec

COMMAND_RESAMPLING_S = 5.0
"""The mean time between two commands of a training episode."""
_STANDING_FRACTION = 0.1
_JOINT_NOISE_RAD = 0.05


class ResetSample(NamedTuple):
    """The arguments of `HostRunner.reset_envs`."""

    commands: Float[np.ndarray, "envs commands"]
    qpos: Float[np.ndarray, "envs nq"]
    domain_params: DomainParams | None


def sample_resets(
    env_spec: EnvSpec, rng: np.random.Generator, num_envs: int, conditions: Conditions | None
) -> ResetSample:
    """Sample commands, start poses with joint noise, and domain parameters within `conditions`."""
    robot, (low, high) = env_spec.robot, env_spec.command_ranges.T
    commands = low + rng.random((num_envs, len(low))) * (high - low)
    commands[rng.random(num_envs) < _STANDING_FRACTION, :3] = np.clip(0.0, low[:3], high[:3])
    qpos, joints = np.tile(robot.start_qpos, (num_envs, 1)), robot.actuators.qpos_index
    qpos[:, joints] += rng.uniform(-_JOINT_NOISE_RAD, _JOINT_NOISE_RAD, (num_envs, len(joints)))
    if conditions is None:
        return ResetSample(commands, qpos, None)
    unit = rng.random((num_envs, DOMAIN_SAMPLE_SIZE))
    return ResetSample(commands, qpos, make_domain_params(conditions, robot, unit))


def auto_reset(state: EnvState, initial: EnvState, resample_command: Bool[Array, ""]) -> EnvState:
    """Return `initial` if `state` has ended, else `state`, with `initial.command` if resampled."""
    state = state._replace(command=jnp.where(resample_command, initial.command, state.command))
    return select_tree(state.is_active, state, initial)
