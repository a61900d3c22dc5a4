"""A pose as outlines from the side and the front. It needs no GL library."""

from collections.abc import Sequence

import mujoco
import numpy as np
from jaxtyping import Float
from matplotlib.figure import Figure
from scipy.spatial import ConvexHull
from scipy.spatial.transform import Rotation

from recaudit.policy.directory import Policy
from recaudit.report import plots
from recaudit.robot.kinematics import Kinematics
from recaudit.robot.robot import Robot
from recaudit.robot.scene import compile_spec

_VIEWS = {"Side, facing right": 0, "Front": 1}
"""The axis of the heading frame that points right in each view."""


def sketch_poses(
    policy: Policy, poses: Sequence[np.ndarray], width: int, height: int
) -> list[np.ndarray]:
    """Return an image of `width` by `height` pixels for each `qpos` in `poses`."""
    # Compile again, because the simulated model has no visual-only geoms.
    model = compile_spec(policy.scene.make_spec())
    data = mujoco.MjData(model)
    base = model.body_rootid[model.joint(policy.robot.joint_names[0]).bodyid[0]]
    bodies = np.flatnonzero(model.body_rootid == base)
    limbs = np.array([(model.body_parentid[body], body) for body in bodies if body != base])
    geom_ids = np.flatnonzero(np.isin(model.geom_bodyid, bodies)).tolist()
    geoms = {geom: _sample_surface(model, geom) for geom in geom_ids}
    images = []
    for qpos in poses:
        data.qpos[:] = qpos
        mujoco.mj_kinematics(model, data)
        frame, rotations = _HeadingFrame(policy.robot, qpos), data.geom_xmat.reshape(-1, 3, 3)
        shapes = [data.geom_xpos[i] + points @ rotations[i].T for i, points in geoms.items()]
        *shapes, joints = map(frame.transform_points, (*shapes, data.xpos))
        figure = Figure(figsize=(3.2, 3.2 * height / width), dpi=width / 3.2)
        _draw_pose(figure, shapes, joints[limbs], frame)
        images.append(plots.render_figure("", "", figure).pixels)
    return images


def _sample_surface(model: mujoco.MjModel, geom: int) -> Float[np.ndarray, "points 3"]:
    """Return points in the geom's frame whose convex hull approximates the geom."""
    kinds, size = mujoco.mjtGeom, model.geom_size[geom]
    kind = kinds(model.geom_type[geom])
    if kind == kinds.mjGEOM_MESH:
        mesh = model.geom_dataid[geom]
        return model.mesh_vert[model.mesh_vertadr[mesh] :][: model.mesh_vertnum[mesh]]
    cube = np.mgrid[-1:1:6j, -1:1:6j, -1:1:6j].reshape(3, -1).T
    sphere, extent = cube / np.linalg.norm(cube, axis=1, keepdims=True), model.geom_aabb[geom, 3:]
    end = np.sign(cube) * (0, 0, size[1])
    if kind == kinds.mjGEOM_CAPSULE:
        return size[0] * sphere + end
    if kind == kinds.mjGEOM_CYLINDER:
        return size[0] * cube * (1, 1, 0) / np.hypot(cube[:, :1], cube[:, 1:2]) + end
    return extent * (sphere if kind in (kinds.mjGEOM_SPHERE, kinds.mjGEOM_ELLIPSOID) else cube)


class _HeadingFrame:
    """Forward, left and up, from the ground under the robot in the pose `qpos`."""

    def __init__(self, robot: Robot, qpos: Float[np.ndarray, " nq"]) -> None:
        self._kinematics = kinematics = Kinematics(robot, qpos, np.zeros(robot.model.nv))
        upright = kinematics.upright
        self._origin = np.array(upright.pos) - (0, 0, float(kinematics.height))
        self._axes = Rotation.from_euler("z", float(upright.euler[2])).as_matrix()

    def transform_points(self, points_w: Float[np.ndarray, "points 3"]) -> np.ndarray:
        """Return world points in this frame."""
        return (points_w - self._origin) @ self._axes

    def get_ground_profile(self, axis: int, offsets: Float[np.ndarray, " points"]) -> np.ndarray:
        """Return the ground's z in this frame at `offsets` along the horizontal `axis`."""
        points_w = self._origin + offsets[:, None] * self._axes[:, axis]
        return -np.asarray(self._kinematics.get_clearance(points_w))


def _draw_pose(
    figure: Figure,
    shapes: list[np.ndarray],
    links: Float[np.ndarray, "links 2 3"],
    frame: _HeadingFrame,
) -> None:
    points = np.concatenate([*shapes, *links])
    widths = np.ptp(points[:, :2], axis=0) + 0.3 * points[:, 2].max()
    panels = figure.subplots(1, 2, sharey=True, width_ratios=widths)
    for axes, width, (title, axis) in zip(panels, widths, _VIEWS.items(), strict=True):
        for shape in shapes:
            flat = shape[:, [axis, 2]]
            hull = flat[ConvexHull(flat, qhull_options="QJ").vertices]  # QJ: a shape may be edge-on
            axes.fill(*hull.T, facecolor=plots.SKY, edgecolor=plots.BLUE, alpha=0.45, linewidth=0.5)
        axes.plot(links[..., axis].T, links[..., 2].T, "o-", color=plots.BLACK, ms=2, lw=1)
        middle = (points[:, axis].min() + points[:, axis].max()) / 2
        offsets = middle + width * np.linspace(-0.5, 0.5, 101)
        axes.plot(offsets, frame.get_ground_profile(axis, offsets), color=plots.GREY)
        axes.set(aspect="equal", xlim=(offsets[0], offsets[-1]))
        axes.set_title(title, fontsize=9)
        axes.set_axis_off()
