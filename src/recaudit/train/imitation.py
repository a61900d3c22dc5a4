"""DAgger (Ross et al., 2011): fit a student to a teacher's labels on the student's own states."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool

from recaudit.arrays import Array, select_rows
from recaudit.engines.config import Compute
from recaudit.env.resets import COMMAND_RESAMPLING_S, auto_reset
from recaudit.env.state import NEVER, EnvState, Status
from recaudit.networks.network import Network, Weights
from recaudit.policy.directory import Policy
from recaudit.rollout.batching import vmap_envs
from recaudit.rollout.runner import HostRunner
from recaudit.train.regression import Regressor, ReplayBuffer, Samples, Sequences
from recaudit.train.tasks import Task, get_push_steps
from recaudit.train.teacher import LabelingActor

ROLLOUT_STEPS = 64
"""Control steps per environment and iteration."""
_SEQUENCE_STEPS = 16
"""The truncation length of backpropagation through time. It divides `ROLLOUT_STEPS`."""
_BUFFER_ITERATIONS, _MINI_BATCH_STEPS, _UPDATES_PER_SAMPLE = 16, 512, 4
_LEARNING_RATE, _MIN_DECAY = 1e-3, 0.02
_PUSH_STRENGTH = 1.25
_UNPUSHED_FRACTION = 0.15
_FORCE_FRACTION, _FORCE_DURATION_S = 0.25, (0.04, 0.16)
"""In this fraction of the episodes, a force delivers each kick's impulse."""
_UNDISTURBED_WEIGHT = 2.0
"""The loss weight of the steps on which command tracking depends."""
_THRESHOLD_QUANTILE, _THRESHOLD_RANGE = 0.9, (0.2, 0.6)
"""The teacher's threshold is this quantile of the fragility in undisturbed walking, clipped."""
_RECENT_WEIGHTS_COUNT = 3


class ImitationState(NamedTuple):
    """Everything that an iteration changes, except the replay buffer."""

    recent_weights: tuple[Weights, ...]
    """The student after each of the last iterations, newest first."""
    optimizer: Any
    env_states: EnvState
    threshold: Any


class Imitation:
    """Trains a student with the graph of `walker` to imitate a guard, on the episodes of `task`."""

    def __init__(
        self, walker: Policy, recovery: Network, monitor: Network, task: Task, compute: Compute
    ) -> None:
        self._actor, self._task = LabelingActor(walker, recovery, monitor), task
        self._runner = HostRunner(walker, self._actor, compute, task.kind)
        self._regressor = Regressor(walker.network, self._actor.action_state_indices)
        self._sequence_steps = _SEQUENCE_STEPS if walker.network.memory_size else 1
        self._process_steps = vmap_envs(self._process_step)
        self._buffer: ReplayBuffer | None = None

    def init_state(self, weights: Weights, num_envs: int, seed: int) -> ImitationState:
        """Walk up to each first push with the original policy, and choose the threshold there."""
        initial = self._task.sample_episodes(
            self._runner, np.random.default_rng(seed), num_envs, _PUSH_STRENGTH
        )
        walking = self._runner.run(initial.with_end_step(get_push_steps(initial).min(axis=1)))
        quantile = np.quantile(walking.memory.fragility, _THRESHOLD_QUANTILE)
        return ImitationState(
            recent_weights=(dict(weights),) * _RECENT_WEIGHTS_COUNT,
            optimizer=self._regressor.optimizer.init(dict(weights)),
            env_states=walking.with_end_step(initial.end_step),
            threshold=np.clip(quantile, *_THRESHOLD_RANGE),
        )

    def run_iteration(
        self, state: ImitationState, rng: np.random.Generator, fraction: float
    ) -> tuple[ImitationState, dict[str, float]]:
        """Collect a rollout and fit the student. `fraction` of the training is complete."""
        env_states, batch, fell = self._collect_rollout(state, rng)
        self._buffer = self._buffer or ReplayBuffer(batch, _BUFFER_ITERATIONS)
        self._buffer.add_batch(batch)
        learning_rate = _LEARNING_RATE * max(float(1 + np.cos(np.pi * fraction)) / 2, _MIN_DECAY)
        weights, optimizer, losses = state.recent_weights[0], state.optimizer, []
        for _ in range(_UPDATES_PER_SAMPLE * fell.size // _MINI_BATCH_STEPS):
            mini_batch = self._buffer.sample_batch(rng, _MINI_BATCH_STEPS // self._sequence_steps)
            weights, optimizer, loss = self._regressor.update_weights(
                weights, optimizer, mini_batch, learning_rate
            )
            losses.append(float(loss))
        metrics = {
            "loss": float(np.mean(losses)),
            "falls_per_minute": float(60 * fell.mean() / self._runner.robot.control_s),
            "learning_rate": learning_rate,
            "threshold": float(state.threshold),
        }
        recent_weights = (weights, *state.recent_weights[:-1])
        return ImitationState(recent_weights, optimizer, env_states, state.threshold), metrics

    def sample_episodes(self, rng: np.random.Generator, count: int) -> EnvState:
        """Return initial states of the task, some without pushes and some with forces for kicks."""
        env_states = self._task.sample_episodes(self._runner, rng, count, _PUSH_STRENGTH)
        env_states.pushes.step[rng.random(count) < _UNPUSHED_FRACTION] = NEVER
        if env_states.domain_params is not None:
            is_force = rng.random(count) < _FORCE_FRACTION
            env_states.domain_params.kick_s[:] = is_force * rng.uniform(*_FORCE_DURATION_S, count)
        return env_states

    def _collect_rollout(
        self, state: ImitationState, rng: np.random.Generator
    ) -> tuple[EnvState, Sequences, Bool[np.ndarray, "envs steps"]]:
        """Return the final states, the labeled sequences, and the steps that ended in a fall."""
        params = self._actor.make_params(state.recent_weights[0], state.threshold)
        runner, env_states = self._runner.with_params(params), state.env_states
        count, steps = len(env_states.step), []
        initial = self.sample_episodes(rng, count)
        for index in range(ROLLOUT_STEPS):
            # Rolled, so that an environment that resets twice gets two different states.
            resets = select_rows(initial, np.roll(np.arange(count), index))
            new_command = rng.random(count) < runner.robot.control_s / COMMAND_RESAMPLING_S
            after = runner.step(env_states)
            env_states, *step = self._process_steps(env_states, after, resets, new_command)
            steps.append(step)
        rollout, fell = jax.tree.map(lambda *parts: np.stack(parts, axis=1), *steps)
        shape = fell.size // self._sequence_steps, self._sequence_steps
        memory, samples = jax.tree.map(lambda x: x.reshape(*shape, *x.shape[2:]), rollout)
        return env_states, Sequences(memory[:, 0], samples), fell

    def _process_step(
        self, before: EnvState, after: EnvState, initial: EnvState, new_command: Bool[Array, ""]
    ) -> tuple[EnvState, Sequences, Bool[Array, ""]]:
        labeled, memory = after.memory, before.memory.student
        # A diverged environment keeps the sample of its previous step.
        is_new = before.is_active & (after.status != Status.DIVERGED.value)
        sample = Samples(
            obs=labeled.obs,
            label=labeled.label,
            weight=is_new * jnp.where(labeled.is_disturbed, 1.0, _UNDISTURBED_WEIGHT),
            is_first=before.step == 0,
            action_state=memory[self._actor.action_state_indices],
        )
        return auto_reset(after, initial, new_command), Sequences(memory, sample), ~after.is_up
