"""Read a trace from the user's control loop, and recompute its signals from its states."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import jax
import mujoco
import numpy as np
from jaxtyping import Float

from recaudit.arrays import Array, select_rows
from recaudit.check.trace_causes import all_close
from recaudit.errors import RecauditError
from recaudit.policy.directory import Policy
from recaudit.policy.sensor_replay import complete_reading
from recaudit.policy.terms import Reading
from recaudit.robot.robot import Robot
from recaudit.store.files import read_arrays

MIN_STEPS = 10
"""With fewer steps, a wrong scale is indistinguishable from a wrong offset or another joint."""
MAX_STEPS = 2000
"""Later steps are ignored: the drift of a float32 gait clock approaches the tolerance."""
_MAX_SIMULATED_STEPS = 200
"""Control steps that are simulated again, enough for a stable median error."""


@dataclass(frozen=True, kw_only=True)
class Trace:
    """One episode from its start, with a row per control step."""

    qpos: Float[np.ndarray, "steps nq"]
    qvel: Float[np.ndarray, "steps nv"]
    obs: Float[np.ndarray, "steps obs"]
    action: Float[np.ndarray, "steps actions"]
    ctrl: Float[np.ndarray, "steps nu"] | None
    command: Float[np.ndarray, "steps commands"] | None


def read_trace(path: Path, policy: Policy, command: Sequence[float] | None = None) -> Trace:
    """Read and validate an `.npz` trace. `command` is the default for a missing array."""
    arrays, model = read_arrays(path), policy.robot.model
    inputs, command_count = _select_obs_arrays(policy, arrays), policy.robot.command_count
    required = {"qpos": model.nq, "qvel": model.nv, "action": len(policy.robot.driven)}
    if missing := [name for name in ("qpos", "qvel", *inputs, "action") if name not in arrays]:
        raise RecauditError(
            f"{path} lacks {', '.join(missing)}; it holds {', '.join(arrays) or 'nothing'}. "
            f"Record qpos, qvel, {', '.join(inputs)} and action at every control step."
        )
    steps = len(np.atleast_1d(arrays["qpos"]))
    if steps < MIN_STEPS:
        raise RecauditError(f"{path} has {steps} control steps. Record at least {MIN_STEPS}.")
    obs = _join_inputs(path, arrays, inputs, steps)
    if "command" in inputs:  # that array is a network input, which may be scaled
        del arrays["command"]
    if command is not None:
        if "command" not in arrays and len(command) != command_count:
            raise RecauditError(
                f"--command has {len(command)} values; expected {command_count}: "
                f"{', '.join(policy.description.commands.ranges)}. Give them all, or omit it."
            )
        arrays.setdefault("command", np.array(command))
    if "command" in arrays and np.size(arrays["command"]) == command_count:
        arrays["command"] = np.tile(arrays["command"].ravel(), (steps, 1))
    optional = {"ctrl": model.nu, "command": command_count}
    columns = {
        name: _validate_array(path, name, arrays[name], steps, width) if name in arrays else None
        for name, width in (required | optional).items()
    }
    return Trace(obs=obs, **columns)  # type: ignore[arg-type]


def _select_obs_arrays(policy: Policy, arrays: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Return the names of the arrays that hold the observation, each with its indices in it."""
    indices = policy.network.obs_indices
    if len(indices) == 1:
        [(name, index)] = indices.items()
        return {name if name in arrays and "obs" not in arrays else "obs": index}
    is_flat = np.shape(arrays.get("obs", []))[1:] == (policy.observer.size,)
    has_inputs = indices.keys() <= arrays.keys() - {"qpos", "qvel", "action", "ctrl"}
    return {"obs": np.arange(policy.observer.size)} if is_flat and not has_inputs else indices


def _join_inputs(
    path: Path, arrays: dict[str, np.ndarray], inputs: dict[str, np.ndarray], steps: int
) -> Float[np.ndarray, "steps obs"]:
    """Return the flat observations, given each array's indices in `inputs`."""
    values = {
        name: _validate_array(path, name, arrays[name], steps, len(index))
        for name, index in inputs.items()
    }
    obs = np.zeros((min(steps, MAX_STEPS), 1 + max(index.max() for index in inputs.values())))
    for name, index in inputs.items():
        obs[:, index] = values[name]
    if not all(all_close(obs[:, index], values[name]) for name, index in inputs.items()):
        raise RecauditError(
            f"{' and '.join(inputs)} in {path} differ in the newest frame, so the inputs are not "
            "as assigned by size. Set input on each term."
        )
    return obs


def infer_commands(policy: Policy, trace: Trace) -> Float[np.ndarray, "steps commands"]:
    """Return the commands in `trace.obs`. An unobserved component is 0."""
    commands = np.zeros((len(trace.obs), policy.robot.command_count))
    for layout in policy.observer.slots:
        if layout.term.kind == "command":
            is_observed = layout.scale != 0
            commands[:, layout.select[is_observed]] = (
                trace.obs[:, layout.index[0, is_observed]] / layout.scale[is_observed]
            )
    # Values that change at every step belong to another term. Using them would hide that fault.
    if np.diff(commands, axis=0).any(axis=1).all():
        commands[:] = np.median(commands, axis=0)
    return commands


def _validate_array(
    path: Path, name: str, values: np.ndarray, steps: int, width: int
) -> np.ndarray:
    values = np.atleast_1d(values)
    if len(values) != steps or values.size != steps * width:
        raise RecauditError(
            f"'{name}' in {path} has shape {values.shape}; expected "
            f"({steps}, {width}). Record one row per control step, with the same network and scene."
        )
    if values.dtype.kind not in "fiu" or not np.isfinite(values).all():
        raise RecauditError(f"'{name}' in {path} must hold finite numbers. Record it again.")
    return values.reshape(steps, width)[:MAX_STEPS].astype(float)


def make_readings(
    robot: Robot, trace: Trace, commands: Float[np.ndarray, "steps commands"]
) -> Reading:
    """Return one `Reading` per step, with the recorded actions as the action history."""
    history, step_count = robot.action_history, len(trace.action)
    padded = np.pad(np.asarray(robot.clip_action(trace.action)), ((history, 0), (0, 0)))
    actions = padded[np.arange(step_count)[:, None] + np.arange(history)[::-1]]
    time_s = np.arange(step_count) * robot.control_s
    parts = (trace.qpos, trace.qvel, commands, actions, time_s)
    readings = Reading(*(part.astype(np.float32) for part in parts))
    targets = np.vstack([robot.default_target, replay_targets(robot, trace)[:-1]])
    previous = np.maximum(np.arange(step_count) - 1, 0)
    return complete_reading(robot, readings, targets, trace.qpos[previous], trace.qvel[previous])


def replay_obs(policy: Policy, readings: Reading) -> Float[np.ndarray, "steps obs"]:
    """Return the observations of an episode with these `readings`."""

    def observe_step(previous: Array, reading: Reading) -> tuple[Array, Array]:
        obs = policy.observer.observe_next(previous, reading)
        return obs, obs

    initial = jax.jit(policy.observer.observe_initial)(select_rows(readings, 0))
    _, later = jax.lax.scan(observe_step, initial, select_rows(readings, slice(1, None)))
    return np.vstack([initial, later], dtype=float)


def replay_targets(robot: Robot, trace: Trace) -> Float[np.ndarray, "steps joints"]:
    """Return the joint targets for the recorded actions."""

    def update_target(previous: Array, output: Array) -> tuple[Array, Array]:
        target = robot.compute_target(robot.clip_action(output), previous)
        return target, target

    start, outputs = robot.default_target.astype(np.float32), trace.action.astype(np.float32)
    return np.asarray(jax.lax.scan(update_target, start, outputs)[1], float)


def measure_step_error(
    robot: Robot, trace: Trace, targets: Float[np.ndarray, "steps joints"]
) -> float:
    """Return the error of a simulated control step against the next recorded state, rad.

    The median over steps of the largest joint error excludes the effect of recorded pushes.
    """
    actuators, data, errors = robot.actuators, mujoco.MjData(robot.model), []
    for row in range(min(len(targets) - 1, _MAX_SIMULATED_STEPS)):
        data.qpos[:], data.qvel[:] = trace.qpos[row], trace.qvel[row]
        actuators.step_towards(robot.model, data, targets[row], robot.substeps)
        errors.append(np.abs(data.qpos - trace.qpos[row + 1])[actuators.qpos_index].max())
    return float(np.median(np.nan_to_num(errors, nan=mujoco.mjMAXVAL, posinf=mujoco.mjMAXVAL)))
