"""Compute each kind of observation term for one environment."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from recaudit.arrays import Array
from recaudit.errors import RecauditError, check_choice
from recaudit.policy import term_config as d
from recaudit.policy.sensors import build_sensor_term, find_robot_site
from recaudit.robot.joints import find_joints
from recaudit.robot.kinematics import Frame, Kinematics
from recaudit.robot.robot import Robot


class Reading(NamedTuple):
    """The inputs of an observation: one robot at one control step."""

    qpos: Float[Array, " nq"]
    qvel: Float[Array, " nv"]
    command: Float[Array, " commands"]
    actions: Float[Array, "history actions"]
    """The last action, then at least one earlier action, newest first."""
    time_s: Float[Array, ""]
    target: Float[Array, " joints"] | None = None
    """The joint targets of the last control step. Custom terms get None."""
    sensordata: Float[Array, " sensordata"] | None = None
    """The sensors of `Robot.model` in the last physics step. Custom terms get None."""


type TermFunction = Callable[[Reading], Array]
"""A custom term. It must be written with `jax.numpy`."""

FRAME_TERMS: dict[str, tuple[int, Callable[[Frame], Array]]] = {
    "linear_velocity": (3, lambda frame: frame.to_local(frame.lin_vel)),
    "angular_velocity": (3, lambda frame: frame.to_local(frame.ang_vel)),
    "gravity": (3, lambda frame: frame.gravity),
    "orientation": (4, lambda frame: frame.quat),
    "euler": (3, lambda frame: frame.euler),
    "height": (1, lambda frame: frame.pos[2:]),
}
"""The width of each term that is read from a frame, and its function."""


def build_term(
    term: d.Term, robot: Robot, functions: Mapping[str, TermFunction]
) -> tuple[int, TermFunction]:
    """Return a term's width and function, before selection, clipping and scaling."""
    match term:
        case d.FrameTerm():
            site = None if term.site is None else find_robot_site(robot, term.site)
            width, measure = FRAME_TERMS[term.kind]

            def measure_frame(reading: Reading) -> Array:
                frames = Kinematics(robot, reading.qpos, reading.qvel)
                if term.point == "com":
                    return measure(frames.base.offset_by(robot.model.body_ipos[robot.base]))
                return measure(frames.base if site is None else frames.get_site_frame(site))

            return width, measure_frame
        case d.AccelerometerTerm() | d.ContactTerm():
            width, read = build_sensor_term(term, robot)
            return width, lambda reading: read(_get_field(term, reading, "sensordata"))
        case d.TargetTerm():
            names = term.joints or robot.driven_names
            for name in names:
                check_choice("joint of the last_target term", name, robot.joint_names)
            index = np.array([robot.joint_names.index(name) for name in names])
            default = term.relative * robot.default_target[index]
            return len(index), lambda reading: _get_field(term, reading, "target")[index] - default
        case d.JointTerm():
            ids = find_joints(robot.model, term.joints or robot.driven_names)
            if term.kind == "joint_velocity":
                return len(ids), lambda reading: reading.qvel[robot.model.jnt_dofadr[ids]]
            qpos_index = robot.model.jnt_qposadr[ids]
            origin = term.relative * robot.default_qpos[qpos_index]
            return len(ids), lambda reading: reading.qpos[qpos_index] - origin
        case d.ActionTerm():
            return len(robot.driven), lambda reading: reading.actions[term.lag]
        case d.CommandTerm():
            return robot.command_count, lambda reading: reading.command
        case d.ClockTerm():
            width = 2 * len(term.offsets)
            rest = expand_per_element("rest of the clock", term.rest, width)
            return width, lambda reading: _compute_clock(term, rest, reading)
        case d.ConstantTerm():
            return len(term.values), lambda _: jnp.asarray(term.values)
        case d.CustomTerm():
            return term.size, lambda reading: _call_custom_term(term, functions, reading)


def expand_per_element(label: str, value: float | list[float], width: int) -> np.ndarray:
    """Broadcast `value` to `width` elements. Errors name `label`."""
    if isinstance(value, list) and len(value) != width:
        raise RecauditError(f"The {label} has {len(value)} values. Give {width}, or one number.")
    return np.broadcast_to(np.asarray(value, np.float32), width)


def _get_field(term: d.Term, reading: Reading, field: str) -> Array:
    if (value := getattr(reading, field)) is None:
        raise RecauditError(
            f"The {term.kind} term needs Reading.{field}, which is None. Fill it with "
            "recaudit.policy.sensor_replay.complete_reading."
        )
    return value


def _compute_clock(term: d.ClockTerm, rest: np.ndarray, reading: Reading) -> Array:
    phase = 2 * np.pi * ((reading.time_s * term.frequency_hz + np.array(term.offsets)) % 1)
    waves = [jnp.sin(phase), jnp.cos(phase)]
    values = jnp.concatenate(waves if term.order == "sin_cos" else waves[::-1])
    if term.rest_below is None:
        return values
    return jnp.where(jnp.linalg.norm(reading.command[:3]) < term.rest_below, rest, values)


def _call_custom_term(
    term: d.CustomTerm, functions: Mapping[str, TermFunction], reading: Reading
) -> Array:
    if term.name not in functions:
        raise RecauditError(
            f"The policy has the custom term '{term.name}', and loading a directory runs no code. "
            f"Pass --term {term.name}=FILE.py:FUNCTION, or terms={{...}} to load_policy."
        )
    # `hash_terms` identifies the function by its program for a reading without these fields.
    reading = reading._replace(target=None, sensordata=None)
    try:
        values = jnp.ravel(jnp.asarray(functions[term.name](reading), jnp.float32))
    except Exception as error:  # the user's code can raise anything
        fix = "Correct it."
        if isinstance(error, jax.errors.JAXTypeError):
            fix = "Write it with jax.numpy, and jnp.where in place of `if`."
        cause = f"{type(error).__name__}: {str(error).partition(chr(10))[0]}"
        raise RecauditError(f"The custom term '{term.name}' failed ({cause}). {fix}") from error
    if values.size != term.size:
        raise RecauditError(
            f"The custom term '{term.name}' returned {values.size} values, but policy.toml has "
            f"size = {term.size}. Correct one of them."
        )
    return values
