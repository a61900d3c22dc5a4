"""Recompute, in plain MuJoCo, the fields of a `Reading` that a recorded state lacks."""

from functools import partial

import jax
import mujoco
import numpy as np
from jaxtyping import Float

from recaudit.arrays import Array
from recaudit.policy.terms import Reading
from recaudit.robot.robot import Robot


def complete_reading(
    robot: Robot, reading: Reading, target: Array, previous_qpos: Array, previous_qvel: Array
) -> Reading:
    """Return `reading` with `target` and, if the robot has sensors, `sensordata`.

    Args:
        robot: The robot of the recording.
        reading: One control step, which may be traced, or the consecutive steps of an episode.
        target: The joint targets that led to `reading`. At time 0, `robot.default_target`.
        previous_qpos: The state one control step before `reading`. At time 0, its own state.
        previous_qvel: Likewise.
    """
    reading = reading._replace(target=target.astype(np.float32))
    if not robot.model.nsensor:
        return reading
    args = previous_qpos, previous_qvel, target, reading.time_s > 0
    if any(isinstance(arg, jax.core.Tracer) for arg in args):
        shape = jax.ShapeDtypeStruct((*target.shape[:-1], robot.model.nsensordata), np.float32)
        sensordata = jax.pure_callback(partial(simulate_sensors, robot), shape, *args)
    else:
        sensordata = simulate_sensors(robot, *args)
    return reading._replace(sensordata=sensordata)


def simulate_sensors(
    robot: Robot, qpos: Array, qvel: Array, target: Array, take_step: Array
) -> Float[np.ndarray, "*steps sensordata"]:
    """Return `sensordata` after a control step from each state, or in it if not `take_step`."""
    model, data = robot.model, mujoco.MjData(robot.model)
    qpos, qvel, target, take_step = (np.asarray(x, float) for x in (qpos, qvel, target, take_step))
    sensordata = np.zeros((*take_step.shape, model.nsensordata), np.float32)
    for row in np.ndindex(take_step.shape):
        data.qpos[:], data.qvel[:] = qpos[row], qvel[row]
        # The sensors of a single `mj_step` are those of `mj_forward` in the state before it.
        steps = robot.substeps if take_step[row] else 1
        robot.actuators.step_towards(model, data, target[row], steps)
        sensordata[row] = data.sensordata
    return sensordata
