"""The observation layout and the joint table of a policy, as rows for display."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from recaudit.policy import term_config as d
from recaudit.policy.commands import VELOCITY_COMMANDS
from recaudit.policy.directory import Policy
from recaudit.policy.observer import TermLayout
from recaudit.policy.sensors import get_contact_names
from recaudit.robot.robot import Robot

_ELEMENT_NAMES = {
    "euler": ["roll", "pitch", "yaw"],
    "height": ["z"],
    "orientation": ["w", "x", "y", "z"],
}


@dataclass(frozen=True, kw_only=True)
class TermRow:
    """One term of the observation."""

    term: str
    start: int
    """The first index in the observation, which concatenates the network's inputs. With stacking
    by frame, in the first frame."""
    stop: int
    width: int
    frames: int
    scale: list[float]
    source: str
    input: str | None = None
    """The network input that the term names."""


@dataclass(frozen=True, kw_only=True)
class JointRow:
    """One controlled joint, with the values that the simulation uses."""

    name: str
    action: int | None
    """The network output that drives it. None for a joint that holds its default."""
    actuator: int
    default: float
    action_scale: float | None
    kp: float
    kd: float
    torque_limit: float | None
    """N m, the smaller of the two directions. None if there is no limit."""
    armature: float


def make_term_rows(policy: Policy) -> list[TermRow]:
    """Return one row per observation term, in order."""
    by_term = policy.description.observation.stacking == "term"
    return [
        TermRow(
            term=layout.label,
            start=int(layout.index.min()),
            stop=int(layout.index.min()) + (layout.index.size if by_term else len(layout.select)),
            width=len(layout.select),
            frames=len(layout.index),
            scale=np.broadcast_to(layout.term.scale, len(layout.select)).tolist(),
            source=_describe_source(policy, layout),
            input=layout.term.input,
        )
        for layout in policy.observer.slots
    ]


def make_joint_rows(robot: Robot) -> list[JointRow]:
    """Return the driven joints in action order, then the held joints."""
    actuators, rows = robot.actuators, []
    held = [name for name in robot.joint_names if name not in robot.driven_names]
    for action_index, name in enumerate([*robot.driven_names, *held]):
        index = robot.joint_names.index(name)
        limit = float(np.abs(actuators.limits[index]).min())
        row = JointRow(
            name=name,
            action=None if name in held else action_index,
            actuator=int(actuators.ids[index]),
            default=float(robot.default_pose[index]),
            action_scale=None if name in held else float(robot.action_scale[action_index]),
            kp=float(actuators.kp[index]),
            kd=float(actuators.kd[index]) + 0.0,
            torque_limit=limit if np.isfinite(limit) else None,
            armature=float(robot.model.dof_armature[actuators.qvel_index[index]]),
        )
        rows.append(row)
    return rows


def get_element_names(
    robot: Robot, layout: TermLayout, commands: Sequence[str] = VELOCITY_COMMANDS
) -> list[str]:
    """Return the name of each value in one frame of a term. Those past `commands` get an index."""
    match term := layout.term:
        case d.JointTerm() | d.TargetTerm():
            names = term.joints or robot.driven_names
        case d.ActionTerm():
            names = robot.driven_names
        case d.CommandTerm():
            names = [*commands, *(f"value {i}" for i in range(len(commands), robot.command_count))]
        case d.ContactTerm():
            names = get_contact_names(term, robot)
        case d.FrameTerm() | d.AccelerometerTerm():
            names = _ELEMENT_NAMES.get(term.kind, ["x", "y", "z"])
        case d.ClockTerm():
            legs = range(len(term.offsets))
            names = [f"{wave}[{leg}]" for wave in term.order.split("_") for leg in legs]
        case _:
            names = [f"value {index}" for index in range(layout.select.max() + 1)]
    return [names[index] for index in layout.select]


def _describe_source(policy: Policy, layout: TermLayout) -> str:
    robot, commands = policy.robot, list(policy.description.commands.ranges)
    names = " ".join(get_element_names(robot, layout, commands))
    match term := layout.term:
        case d.FrameTerm() | d.AccelerometerTerm():
            base_name = robot.model.body(robot.base).name
            parts = [f"site {term.site}" if term.site else f"base {base_name}"]
        case d.ContactTerm():
            parts = [] if term.select else [names]
            parts += [] if term.threshold_n is None else [f"above {term.threshold_n:g} N"]
        case d.CommandTerm():
            parts = [names] if term.select is None and len(commands) > 3 else []
        case d.JointTerm() | d.TargetTerm():
            parts = ["listed joints" if term.joints else "driven joints"]
            parts += ["minus the default pose"] * (term.kind != "joint_velocity" and term.relative)
        case d.ActionTerm():
            parts = [f"{term.lag} control step(s) before the last"] if term.lag else []
        case d.ClockTerm():
            parts = [f"{term.frequency_hz:.4g} Hz", names]
            parts += [f"rests below {term.rest_below:g}"] if term.rest_below else []
        case _:
            parts = []
    if term.select is not None:
        parts.append(f"only {names}")
    if term.clip is not None:
        parts.append(f"clipped to {list(term.clip)}")
    if term.input is not None:
        parts.append(f"into input {term.input}")
    return ", ".join(parts)
