"""Find the frame in the base body in which falls and commands are measured."""

from collections.abc import Sequence

import mujoco
import numpy as np
from jaxtyping import Float
from scipy.spatial.transform import Rotation

_MAX_LEAN_RAD = np.radians(20)
"""A frame whose z axis starts further than this from the vertical is not the upright frame."""


def find_upright_quat(
    model: mujoco.MjModel, data: mujoco.MjData, base: int, sites: Sequence[int]
) -> Float[np.ndarray, "4"]:
    """Return the orientation, within the base frame, of a frame with z up and x forward.

    The policy's own frames come first: the base's, or that of one of the observed `sites` on it,
    whichever is nearest to the world's axes in the MJCF. If none is upright at the start, the
    world's axes serve, as they lie in the MJCF or else in the start state `data`.
    """
    start = Rotation.from_quat(data.xquat[base], scalar_first=True)
    authored = Rotation.from_quat(model.body_quat[base], scalar_first=True)
    frames = [Rotation.identity()] + [
        start.inv() * Rotation.from_matrix(data.site_xmat[site].reshape(3, 3))
        for site in sites
        if model.body_weldid[model.site_bodyid[site]] == base
    ]
    frames.sort(key=lambda frame: round((authored * frame).magnitude(), 3))
    candidates = (*frames, authored.inv(), start.inv())
    upright = next(c for c in candidates if (start * c).as_matrix()[2, 2] > np.cos(_MAX_LEAN_RAD))
    return upright.as_quat(canonical=True, scalar_first=True)


def find_reference_point(
    model: mujoco.MjModel, data: mujoco.MjData, base: int, ground_z: float
) -> Float[np.ndarray, "3"]:
    """Return the point, in the base frame, whose height decides a fall.

    It is the base's origin, unless that starts below half the height of the base's centre of mass.
    An origin at foot level hardly drops in a fall, so the centre of mass then replaces it.
    """
    welded = model.body_weldid == base
    centre = np.average(data.xipos[welded], axis=0, weights=model.body_mass[welded])
    if data.xpos[base, 2] - ground_z >= (centre[2] - ground_z) / 2:
        return np.zeros(3)
    return (centre - data.xpos[base]) @ data.xmat[base].reshape(3, 3)
