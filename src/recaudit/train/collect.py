"""Collect PPO rollouts, and reset environments as their episodes end."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float

from recaudit.arrays import Array, select_rows
from recaudit.env.features import compute_critic_input, get_kinematics
from recaudit.env.resets import COMMAND_RESAMPLING_S, auto_reset
from recaudit.env.state import EnvState
from recaudit.rollout.batching import vmap_envs
from recaudit.rollout.runner import HostRunner
from recaudit.train.ppo import RolloutBatch
from recaudit.train.tasks import Task, get_push_steps

_FALL_PENALTY = 20.0
"""Per second, for the one step of the fall."""
_SETTLE_S = 0.5
"""For this long after a push, walking does not count as undisturbed."""


class _StepMetrics(NamedTuple):
    rewards: dict[str, Float[Array, ""]]
    pushed: Bool[Array, ""]
    fell_after_push: Bool[Array, ""]
    """Excludes falls from an unrecoverable initial state."""


class Collector:
    """Collects rollouts of `num_steps` steps per environment under `task`."""

    def __init__(self, runner: HostRunner, task: Task, num_steps: int) -> None:
        self._runner, self._task, self._robot = runner, task, runner.robot
        self._num_steps, self._process_steps = num_steps, vmap_envs(self._process_step)
        self.compute_features = vmap_envs(lambda state: compute_critic_input(runner.robot, state))

    def collect_rollout(
        self, params: Any, env_states: EnvState, rng: np.random.Generator, strength: float
    ) -> tuple[EnvState, RolloutBatch, dict[str, float]]:
        """Return the final states, the transitions and the metrics of one rollout."""
        runner, count = self._runner.with_params(params), len(env_states.step)
        initial = self._task.sample_episodes(self._runner, rng, count, strength)
        steps = []
        for index in range(self._num_steps):
            noise = rng.standard_normal(env_states.memory.noise.shape, np.float32)
            before = env_states._replace(memory=env_states.memory._replace(noise=noise))
            # Rolled, so that an environment that resets twice gets two different states.
            resets = select_rows(initial, np.roll(np.arange(count), index))
            new_command = rng.random(count) < self._robot.control_s / COMMAND_RESAMPLING_S
            after = runner.step(before)
            env_states, *step = self._process_steps(before, after, resets, new_command)
            steps.append(step)
        batch, metrics = jax.tree.map(lambda *parts: np.stack(parts, axis=1), *steps)
        averages = {
            "reward": batch.reward.mean() / self._robot.control_s,
            "falls_per_minute": 60 * batch.fell.mean() / self._robot.control_s,
            "falls_per_push": metrics.fell_after_push.sum() / max(metrics.pushed.sum(), 1),
            **{f"reward_{name}": values.mean() for name, values in metrics.rewards.items()},
        }
        return env_states, batch, {name: float(value) for name, value in averages.items()}

    def _process_step(
        self, before: EnvState, after: EnvState, initial: EnvState, new_command: Bool[Array, ""]
    ) -> tuple[EnvState, RolloutBatch, _StepMetrics]:
        terms = self._task.compute_rewards(self._runner.env, after)
        rewards = {name: weight * terms[name] for name, weight in self._task.weights.items()}
        # Clipped at zero; otherwise net penalties would make an early fall optimal.
        rate = jnp.where(after.is_up, jnp.maximum(sum(rewards.values()), 0), -_FALL_PENALTY)
        transition = RolloutBatch(
            features=compute_critic_input(self._robot, before),
            recurrent=before.memory.recurrent,
            mean=after.memory.mean,
            noise=before.memory.noise,
            reward=rate * self._robot.control_s,
            fell=~after.is_up,
            timed_out=after.is_up & ~after.is_active,
            anchor=self._task.anchor * self._compute_steadiness(before),
        )
        pushes = get_push_steps(before)
        metrics = _StepMetrics(
            rewards, jnp.any(pushes == before.step), ~after.is_up & jnp.any(pushes <= before.step)
        )
        return auto_reset(after, initial, new_command), transition, metrics

    def _compute_steadiness(self, state: EnvState) -> Float[Array, ""]:
        """Return a weight near 1 in steady-state walking and near 0 during a recovery."""
        tilt = get_kinematics(self._robot, state).upright.tilt
        error = self._runner.env.commands.compute_tracking_error(self._robot, state)
        elapsed = state.step - state.pushes.step
        is_settling = jnp.any((elapsed > 0) & (elapsed < self._robot.to_steps(_SETTLE_S)))
        return ~is_settling * jnp.exp(-jnp.sum(error**2) / 0.5 - (tilt / 0.25) ** 2)
