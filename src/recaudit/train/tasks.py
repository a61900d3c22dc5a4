"""Training tasks: initial states, push schedules and rewards."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from recaudit.arrays import Array, concatenate_batches, repeat_row, select_rows, set_rows
from recaudit.env.conditions import Conditions
from recaudit.env.env import Env
from recaudit.env.protocol import PushKind, Sizes
from recaudit.env.resets import sample_resets
from recaudit.env.state import NEVER, EnvState, Pushes
from recaudit.errors import RecauditError
from recaudit.guard.monitor import predict_score
from recaudit.networks.network import Network
from recaudit.policy.directory import EnvSpec
from recaudit.records.audit import AuditFolder, Records, Snapshots
from recaudit.rollout.runner import HostRunner
from recaudit.scenarios.sampling import make_push_vectors, scale_to_range
from recaudit.train.rewards import compute_base_rewards, compute_gait_rewards

_PUSH_COUNT = 4
"""Maximum push and probe pairs per episode."""
_MAX_STRENGTH = 2.2
"""Pushes grow to this multiple of the audit's sizes, a little past the doubled-size test."""


@dataclass(frozen=True, kw_only=True)
class Task:
    """The rewards and the episode distribution of a training run."""

    weights: Mapping[str, float]
    compute_rewards: Callable[[Env, EnvState], Mapping[str, Array]] = compute_base_rewards
    episode_s: float
    push_interval_s: Sizes
    """The time from the start to the first push, and from each to the next."""
    max_push: float
    max_probe: float = 0.0
    """A probe follows each push. Sizes are 0.25 to 1 times the maximum, times the strength."""
    kind: PushKind = PushKind()
    max_strength: float = 1.0
    """The curriculum may scale pushes up to this."""
    anchor: float = 0.0
    """Weight of the KL divergence from the original policy in steady-state walking."""
    snapshots: Snapshots | None = None
    """Initial states for `snapshot_fraction` of the episodes."""
    snapshot_fraction: float = 0.5
    conditions: Conditions | None = None

    def sample_episodes(
        self, runner: HostRunner, rng: np.random.Generator, count: int, strength: float
    ) -> EnvState:
        """Return `count` initial states with their push schedules, scaled by `strength`."""
        robot = runner.robot
        env_states = runner.reset_envs(*sample_resets(runner.env_spec, rng, count, self.conditions))
        from_snapshot = np.zeros(count, bool)
        if self.snapshots is not None:
            from_snapshot = rng.random(count) < self.snapshot_fraction
            # A guard takes over soon after a push, so those states matter most.
            weights = 1 / np.maximum(self.snapshots.delay, 3)
            rows = rng.choice(len(weights), from_snapshot.sum(), p=weights / weights.sum())
            stored = select_rows(self.snapshots.env_state, rows)
            memory = repeat_row(runner.controller.initial_state, len(rows))
            params = select_rows(env_states.domain_params, from_snapshot)
            stored = stored._replace(
                memory=memory._replace(recurrent=stored.memory),
                domain_params=params and params.fill_target_queue(stored.target),
            )
            set_rows(env_states, from_snapshot, stored)
        shape = count, _PUSH_COUNT
        intervals = scale_to_range(rng.random(shape), self.push_interval_s) / robot.control_s
        intervals[:, 0] = 0  # index 0 is the push that preceded a stored state
        push_step = env_states.step[:, None] + np.cumsum(intervals, axis=1)
        probe_step = push_step + scale_to_range(rng.random(shape), (0.05, 0.5)) / robot.control_s
        push_step[:, 0] = NEVER
        probe_step[~from_snapshot, 0] = NEVER
        max_sizes = strength * np.repeat([self.max_push, self.max_probe], _PUSH_COUNT)
        sizes = np.outer(max_sizes, [0.25, 1.0])
        vectors = make_push_vectors(rng.random((count, 2 * _PUSH_COUNT, 2)), sizes)
        pushes = Pushes(np.hstack([push_step, probe_step]).astype(np.int32), vectors)
        end_step = env_states.step + robot.to_steps(self.episode_s)
        return env_states._replace(pushes=pushes).with_end_step(end_step)


def get_push_steps(env_state: EnvState) -> Array:
    """Return the steps of the scheduled pushes, excluding the probes."""
    return env_state.pushes.step[..., :_PUSH_COUNT]


def make_walk_task(env_spec: EnvSpec) -> Task:
    """Return the task of tracking commands from rest, with kicks of up to 1 m/s about every 3 s."""
    weights = {
        "velocity": 2.0,
        "yaw_rate": 1.0,
        "foot_height": 1.5,
        "alive": 1.0,
        "tilt": -3.0,
        "wobble": -0.05,
        "height": -10.0,
        "pose": -0.1,
        "hip_spread": -0.5,
        "target_rate": -0.08,
        "slip": -0.2,
    }
    return Task(
        weights=weights,
        compute_rewards=lambda env, x: (
            compute_base_rewards(env, x) | compute_gait_rewards(env_spec, x)
        ),
        episode_s=10.0,
        push_interval_s=(1.5, 4.0),
        max_push=1.0,
    )


_FINE_TUNING_PENALTIES = {
    "tilt": -1.0,
    "wobble": -0.01,
    "height": -5.0,
    "target_rate": -0.08,
    "joint_limits": -2.0,
}


def make_fine_tuning_task(kind: PushKind, max_push: float, max_probe: float) -> Task:
    """Return the task of tracking the command under large pushes."""
    return Task(
        weights={"alive": 1.5, "velocity": 1.0, "yaw_rate": 0.5, **_FINE_TUNING_PENALTIES},
        episode_s=8.0,
        push_interval_s=(1.2, 2.8),
        max_push=max_push,
        max_probe=max_probe,
        kind=kind,
        max_strength=_MAX_STRENGTH,
        anchor=0.1,
    )


def make_recovery_task(task: Task, snapshots: Snapshots) -> Task:
    """Return `task` changed to survival from `snapshots`, anchored so the walker can resume."""
    return replace(
        task,
        weights={"alive": 2.5, "momentum_shed": 1.0, **_FINE_TUNING_PENALTIES},
        episode_s=5.0,
        push_interval_s=(1.0, 2.0),
        anchor=0.02,
        snapshots=snapshots,
        snapshot_fraction=0.9,
    )


def make_shaped_task(task: Task, monitor: Network, weight: float) -> Task:
    """Return `task` with an added reward of `weight` times the score of `monitor`."""

    def compute_rewards(env: Env, state: EnvState) -> dict[str, Array]:
        score = predict_score(monitor, monitor.weights, state.obs, state.past_obs)
        return {**task.compute_rewards(env, state), "monitor": score}

    weights = {**task.weights, "monitor": weight}
    return replace(task, weights=weights, compute_rewards=compute_rewards)


def _is_fragile(records: Records, below: float) -> Array:
    return records.snapshots.env_state.is_up & (records.score < below)


def has_fragile_snapshots(audit: Path, below: float) -> bool:
    """Return whether `load_fragile_snapshots` would find a snapshot in `audit`."""
    return any(_is_fragile(each, below).any() for each in AuditFolder.open(audit).records())


def load_fragile_snapshots(audits: Sequence[AuditFolder], below: float) -> Snapshots:
    """Return the snapshots of `audits` that have not fallen and scored less than `below`."""
    batches = [
        select_rows(records.snapshots, _is_fragile(records, below))
        for audit in audits
        for records in audit.records()
    ]
    fragile = concatenate_batches(
        [batch._replace(env_state=batch.env_state.without_pushes()) for batch in batches]
    )
    if not len(fragile.delay):
        raise RecauditError(
            f"No upright snapshot scored below {below:g}. Audit more snapshots or larger pushes."
        )
    return fragile
