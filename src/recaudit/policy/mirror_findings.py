"""Find asymmetries between a robot's left and right joints."""

import math
import re
from collections.abc import Iterator, Sequence

import numpy as np

from recaudit.policy.layout import JointRow
from recaudit.policy.scene_findings import is_close
from recaudit.robot.robot import Robot
from recaudit.text import format_names

_RIGHT = {"left": "right", "Left": "Right", "LEFT": "RIGHT", "l": "r", "L": "R"}
_LEFT = re.compile(
    r"left|Left|LEFT"
    r"|(?<![A-Za-z])[lL](?=[FHRBfhrb]?(?![A-Za-z])|[A-Z][a-z])"  # l_knee, LF_HAA, LHipPitch
    r"|(?<=(?<![A-Za-z])[FHRBfhrb])[lL](?![A-Za-z])"  # FL_hip
)
_MASS_TOLERANCE = 0.1
"""Real limbs differ by a few percent, because of cables and electronics."""


def find_mirror_pairs(names: Sequence[str]) -> list[tuple[str, str]]:
    """Return the (left, right) pairs among the joint `names`."""
    candidates = [
        (name, name[: side.start()] + _RIGHT[side[0]] + name[side.end() :])
        for name in names
        for side in _LEFT.finditer(name)
    ]
    return [(left, right) for left, right in candidates if right in names]


def find_asymmetries(robot: Robot, rows: Sequence[JointRow]) -> Iterator[str]:
    """Yield one finding per asymmetric quantity. Opposite signs are symmetric."""
    magnitudes = {row.name: _get_magnitudes(robot, row) for row in rows}
    asymmetries: dict[str, list[str]] = {}
    for left, right in find_mirror_pairs(list(magnitudes)):
        for quantity, left_value in magnitudes[left].items():
            right_value = magnitudes[right][quantity]
            tolerance = _MASS_TOLERANCE if quantity == "link mass" else 0.0
            is_similar = math.isclose(left_value, right_value, rel_tol=tolerance)
            if not (is_close(left_value, right_value) or is_similar):
                pair = f"{left} {left_value:.4g} and {right} {right_value:.4g}"
                asymmetries.setdefault(quantity, []).append(pair)
    for quantity, pairs in asymmetries.items():
        yield f"Left and right differ in {quantity}: {format_names(pairs, '; ')}."


def _get_magnitudes(robot: Robot, row: JointRow) -> dict[str, float]:
    """Return a joint's settings as magnitudes, which are invariant to its axis direction."""
    joint = robot.model.joint(row.name)
    return {
        "torque limit": row.torque_limit or np.inf,
        "kp": row.kp,
        "kd": row.kd,
        "armature": row.armature,
        "damping": joint.damping[0],
        "friction": joint.frictionloss[0],
        "range of motion": np.ptp(joint.range) if joint.limited[0] else np.inf,
        "size of the default angle": abs(row.default),
        "action scale": abs(row.action_scale or 0.0),
        "link mass": robot.model.body_mass[robot.model.jnt_bodyid[joint.id]],
    }
