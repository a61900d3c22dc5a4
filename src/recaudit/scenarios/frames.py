"""Measure two policies of the same robot in one upright frame."""

import copy

import numpy as np
from scipy.spatial.transform import Rotation

from recaudit.policy.directory import Policy


def has_same_links(a: Policy, b: Policy) -> bool:
    """Return whether the link offsets of the two robots agree within 1 cm."""
    first, second = (each.robot.model.body_pos[each.robot.bodies[1:]] for each in (a, b))
    return first.shape == second.shape and np.allclose(first, second, atol=0.01)


def align_upright_frame(a: Policy, b: Policy) -> Policy:
    """Return `b` with the upright frame and reference point of `a`, if the robot is the same.

    Both depend on a policy's start pose and observed sites. The observer of `b` keeps its own.
    """
    if not has_same_links(a, b):
        return b
    aligned, robot = copy.copy(b), copy.copy(b.robot)
    start = Rotation.from_quat(robot.start_qpos[robot.base_qpos + 3 :][:4], scalar_first=True)
    robot.start_height += float(start.apply(a.robot.reference_point - robot.reference_point)[2])
    robot.upright_quat, robot.reference_point = a.robot.upright_quat, a.robot.reference_point
    aligned.robot = robot
    return aligned
