"""Run a policy and the user's controller class from the same states, and name the first difference.

The class runs a few episodes. At each of their states the policy computes its action, and MuJoCo
takes one control step with it. The two agree if that step ends in the class's next state.
"""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import mujoco
import numpy as np
from jaxtyping import Float
from scipy.optimize import minimize_scalar

from recaudit.arrays import Array
from recaudit.check.trace_causes import Difference
from recaudit.engines.controller_worker import Segment
from recaudit.errors import RecauditError
from recaudit.policy.controller import ControllerPolicy
from recaudit.policy.directory import Policy
from recaudit.policy.sensor_replay import complete_reading
from recaudit.policy.terms import Reading

TOLERANCE_RAD = 1e-3
"""The largest difference in a joint angle after one control step that counts as agreement."""
_EPISODE_S, _FIT_STEPS = 2.0, 8
_FACTORS = np.concatenate([-np.geomspace(32, 1 / 32, 11), [0], np.geomspace(1 / 32, 32, 11)])


class _Episode(NamedTuple):
    command: Float[np.ndarray, " commands"]
    qpos: Float[np.ndarray, "steps nq"]
    qvel: Float[np.ndarray, "steps nv"]


@dataclass(frozen=True, kw_only=True)
class ControllerComparison:
    """How far a policy is from a controller class."""

    steps: int
    max_step_error_rad: float
    differences: list[Difference]
    """The first difference, if there is one."""


def compare_controller(policy: Policy, controller: Policy) -> ControllerComparison:
    """Compare `policy` with `controller` under commands across the policy's ranges."""
    assert isinstance(controller, ControllerPolicy)
    robot, other = policy.robot, controller.robot
    if not np.isclose(robot.control_s, other.control_s):
        detail = f"The period is {robot.control_s:g} s in policy.toml and {other.control_s:g} s in the class."
        difference = Difference("timing.control_s", "control", detail)
        return ControllerComparison(steps=0, max_step_error_rad=0.0, differences=[difference])
    replay = _PolicyReplay(policy)
    low, high = policy.command_ranges.T
    # Unequal fractions per axis, so that swapped axes differ.
    fractions = 0.5 + 0.45 * np.cos(1.9 * np.arange(len(low)) + np.array([[0.4], [3.3]]))
    commands = [*(low + fractions * (high - low)), np.clip(0.0, low, high)]
    episodes = [_record_episode(controller, command) for command in commands]
    errors = [np.abs(replay.compute_errors(episode)) for episode in episodes]
    differences = [
        _explain_difference(replay, episode, error)
        for episode, error in [
            pair for pair in zip(episodes, errors, strict=True) if pair[1].max() > TOLERANCE_RAD
        ][:1]
    ]
    return ControllerComparison(
        steps=sum(map(len, errors)),
        max_step_error_rad=float(max(error.max() for error in errors)),
        differences=differences,
    )


def _record_episode(controller: ControllerPolicy, command: np.ndarray) -> _Episode:
    process, no_push = (
        controller.get_process(0),
        np.zeros((controller.robot.to_steps(_EPISODE_S), 2)),
    )
    _, qpos, qvel = process.call_worker("reset_episode")
    [result] = process.call_worker("run_segments", [Segment(None, command, no_push, no_push)])
    if result.error or not np.isfinite(result.qpos).all():
        raise RecauditError(result.error or f"The controller diverged under the command {command}.")
    return _Episode(command, np.vstack([qpos, result.qpos]), np.vstack([qvel, result.qvel]))


class _PolicyReplay:
    """Evaluates a policy along recorded states, with its own actions as its history."""

    def __init__(self, policy: Policy) -> None:
        self.policy, self._data = policy, mujoco.MjData(policy.robot.model)
        self._compute_targets = jax.jit(self._scan_targets)

    def compute_errors(
        self, episode: _Episode, obs_factor: Array = 1.0, action_factor: float = 1.0
    ) -> Float[np.ndarray, "steps joints"]:
        """Return each step's joint angles minus the recorded ones, with scaled inputs or output."""
        robot, data, errors = self.policy.robot, self._data, []
        obs_factor = np.broadcast_to(obs_factor, self.policy.observer.size).astype(np.float32)
        targets = np.asarray(self._compute_targets(episode, obs_factor, np.float32(action_factor)))
        mujoco.mj_resetData(robot.model, data)
        for row, target in enumerate(targets[:-1]):
            data.qpos[:], data.qvel[:] = episode.qpos[row], episode.qvel[row]
            robot.actuators.step_towards(robot.model, data, target, robot.substeps)
            errors.append((data.qpos - episode.qpos[row + 1])[robot.actuators.qpos_index])
        return np.nan_to_num(errors, nan=mujoco.mjMAXVAL).clip(-mujoco.mjMAXVAL, mujoco.mjMAXVAL)

    def _scan_targets(self, episode: _Episode, obs_factor: Array, action_factor: Array) -> Array:
        robot, observer, network = self.policy.robot, self.policy.observer, self.policy.network

        def run_step(carry: tuple[Array, ...], step: Array) -> tuple[tuple[Array, ...], Array]:
            obs, memory, actions, target = carry
            state = episode.qpos[step], episode.qvel[step]
            reading = Reading(*state, episode.command, actions, step * robot.control_s)
            previous = (rows[jnp.maximum(step - 1, 0)] for rows in (episode.qpos, episode.qvel))
            reading = complete_reading(robot, reading, target, *previous)
            obs = jnp.where(
                step, observer.observe_next(obs, reading), observer.observe_initial(reading)
            )
            output, memory = network.apply(network.weights, obs * obs_factor, memory)
            action = robot.clip_action(output)
            target = robot.compute_target(action * action_factor, target)
            return (obs, memory, jnp.concatenate([action[None], actions[:-1]]), target), target

        actions = jnp.zeros((robot.action_history, len(robot.driven)))
        start = (
            jnp.zeros(observer.size),
            network.initial_memory,
            actions,
            jnp.asarray(robot.default_target),
        )
        return jax.lax.scan(run_step, start, jnp.arange(len(episode.qpos)))[1]


def _explain_difference(replay: _PolicyReplay, episode: _Episode, error: np.ndarray) -> Difference:
    """Locate the first difference, and search for one factor that removes it."""
    policy, step = replay.policy, int((error.max(axis=1) > TOLERANCE_RAD).argmax())
    joint, command = int(error[step].argmax()), ", ".join(f"{x:.2g}" for x in episode.command)
    location = (
        f"In control step {step + 1} under the command ({command}), "
        f"{policy.robot.joint_names[joint]} ends {error[step, joint]:.2g} rad apart."
    )
    head = _Episode(episode.command, *(x[: step + _FIT_STEPS] for x in episode[1:]))
    candidates: dict[str, np.ndarray | None] = {"action.scale": None}
    for layout in policy.observer.slots:
        candidates[layout.label] = layout.index
        if 1 < layout.index.shape[1] <= 4:
            candidates |= {f"{layout.label}[{i}]": index for i, index in enumerate(layout.index.T)}
    for label, index in candidates.items():
        if (factor := _fit_factor(replay, head, index)) is not None:
            cause = "sign" if np.isclose(factor, -1, rtol=0.01) else "scale"
            return Difference(
                label, cause, f"{location} They agree with it multiplied by {factor:.3g}."
            )
    suspects = (
        "the default pose, gains, joint order and physics"
        if step == 0
        else "the history, last action and clock"
    )
    return Difference(
        policy.robot.joint_names[joint],
        "unknown",
        f"{location} No single scale or sign explains it. Compare the order of the terms, and "
        f"{suspects}. `recaudit check --trace` compares the observations themselves.",
    )


def _fit_factor(replay: _PolicyReplay, episode: _Episode, index: np.ndarray | None) -> float | None:
    """Return the factor on the observations at `index`, or on the action, that gives agreement."""

    def compute_errors(factor: float) -> np.ndarray:
        if index is None:
            return replay.compute_errors(episode, action_factor=factor)
        is_scaled = np.isin(np.arange(replay.policy.observer.size), index)
        return replay.compute_errors(episode, np.where(is_scaled, factor, 1.0))

    def compute_loss(factor: float) -> float:
        return float(np.sum(compute_errors(factor) ** 2))

    best = int(np.argmin([compute_loss(factor) for factor in _FACTORS]))
    bounds = _FACTORS[np.clip([best - 1, best + 1], 0, len(_FACTORS) - 1)]
    factor = float(minimize_scalar(compute_loss, bounds=bounds, method="bounded").x)
    return factor if np.abs(compute_errors(factor)).max() < TOLERANCE_RAD / 5 else None
