"""Estimate the contact and constraint capacity of fixed-size buffers."""

from typing import NamedTuple

import mujoco
import numpy as np

_PRONE_HEIGHT_M = 0.05
"""Less than half of a trunk's thickness, so that trunk and limbs all press into the floor."""


class BufferCapacity(NamedTuple):
    contacts: int
    """The mean per environment, since all share one buffer. Broad-phase pairs count too."""
    rows: int
    """The maximum number of constraint rows in one environment."""


def estimate_capacity(model: mujoco.MjModel, body: int) -> BufferCapacity:
    """Return the capacity for the robot of `body`, standing or lying on any of its four sides."""
    data = mujoco.MjData(model)
    poses = [model.qpos0]
    root = model.body_jntadr[model.body_rootid[body]]
    if root >= 0 and model.jnt_type[root] == mujoco.mjtJoint.mjJNT_FREE.value:
        at = model.jnt_qposadr[root]
        for x, y in ((1, 0), (-1, 0), (0, 1), (0, -1)):
            poses.append(model.qpos0.copy())
            poses[-1][at + 2 : at + 7] = _PRONE_HEIGHT_M, *np.array([1, x, y, 0]) / np.sqrt(2)
    contacts = rows = 0
    for pose in poses:
        data.qpos[:] = pose
        mujoco.mj_fwdPosition(model, data)
        contacts, rows = max(contacts, data.ncon), max(rows, data.nefc - data.nl)
    limits = int(model.jnt_limited.sum() + model.tendon_limited.sum())
    return BufferCapacity(_round_up(contacts), _round_up(rows + limits))


def _round_up(count: int) -> int:
    """Round up to a multiple of 16, the tile size of Warp's solver."""
    return 16 * (count // 16 + 1)
