"""The MuJoCo model used for rendering, with its robots, arrows and lighting."""

from collections.abc import Sequence
from typing import NamedTuple

import mujoco
import numpy as np
from jaxtyping import Float
from scipy.spatial.transform import Rotation

from recaudit.policy.directory import EnvSpec
from recaudit.robot.kinematics import Kinematics
from recaudit.robot.robot import Robot
from recaudit.robot.scene import compile_spec

type Color = tuple[int, int, int]

MAX_ROBOTS = 12
"""Per image. More robots occlude each other."""
_FOVY_DEG, _ELEVATION_DEG = 30.0, -20.0
_FLOOR = "recaudit floor"
_LIGHT_YAW, _LIGHT_TILT = np.radians([-50, 30])
"""Light direction relative to the camera azimuth and to the vertical, rad."""


class View(NamedTuple):
    """Parameters of a free camera."""

    lookat_w: Float[np.ndarray, "3"]
    azimuth: float
    """View direction, counterclockwise from the world x axis, rad."""
    distance_m: float


class Arrow(NamedTuple):
    tail_w: Float[np.ndarray, "3"]
    tip_w: Float[np.ndarray, "3"]
    width_m: float
    color: Color


class RenderState(NamedTuple):
    """The content of one image. Each robot is a `qpos` and an optional tint."""

    view: View
    robots: Sequence[tuple[np.ndarray, Color | None]]
    arrows: Sequence[Arrow] = ()


class RenderScene:
    """A policy's scene with its visual geoms, one directional light and a checker floor."""

    def __init__(self, env_spec: EnvSpec) -> None:
        self.robot = env_spec.robot
        self.model = compile_spec(_configure_visuals(env_spec.scene.make_spec()))
        self.data = mujoco.MjData(self.model)
        self.option = mujoco.MjvOption()
        self.option.sitegroup[:] = self.option.tendongroup[:] = 0
        self.set_qpos(self.robot.start_qpos)
        geoms = self.model.body_rootid[self.model.geom_bodyid] == self.robot.base
        extents = [sum(self.compute_support(geoms, v) for v in (axis, -axis)) for axis in np.eye(3)]
        self.size_m = max(extents[2], 1.3 * max(extents[:2]))
        """The larger of the robot's height and 1.3 times its horizontal extent."""
        # MuJoCo scales its clipping planes and the shadow frustum by the extent.
        self.model.stat.extent = self.size_m
        self.model.material(_FLOOR).texrepeat[:] = 1.5 / self.size_m

    def set_qpos(self, qpos: Float[np.ndarray, " nq"]) -> mujoco.MjData:
        """Run forward kinematics for `qpos`, and return the shared `MjData`."""
        self.data.qpos[:] = qpos
        mujoco.mj_kinematics(self.model, self.data)
        mujoco.mj_camlight(self.model, self.data)
        return self.data

    def get_base_position(
        self, qpos: Float[np.ndarray, "*rows nq"]
    ) -> Float[np.ndarray, "*rows 3"]:
        """Return the world position of the base's reference point, whose height the fall rule reads."""
        pose = qpos[..., self.robot.base_qpos : self.robot.base_qpos + 7]
        rotation = Rotation.from_quat(pose[..., 3:], scalar_first=True)
        return pose[..., :3] + rotation.apply(self.robot.reference_point)

    def make_view(self, center_w: Float[np.ndarray, "3"], azimuth: float, span_m: float) -> View:
        """Return a view, `span_m` high, of a robot that stands on the ground below `center_w`."""
        ground_z = float(self.robot.terrain.get_height(center_w[:2], center_w[2]))
        lookat = np.array([*center_w[:2], ground_z + 0.76 * self.robot.start_height])
        return View(lookat, azimuth, span_m / (2 * np.tan(np.radians(_FOVY_DEG / 2))))

    def set_view(self, camera: mujoco.MjvCamera, view: View) -> None:
        camera.azimuth, camera.elevation = np.degrees(view.azimuth), _ELEVATION_DEG
        camera.distance = view.distance_m
        self.set_lookat(camera, view.lookat_w)

    def set_lookat(self, camera: mujoco.MjvCamera, lookat_w: Float[np.ndarray, "3"]) -> None:
        """Translate `camera` to `lookat_w`, and move the light so that shadows cover the view."""
        camera.lookat[:] = lookat_w
        yaw, tilt = np.radians(camera.azimuth) + _LIGHT_YAW, _LIGHT_TILT
        direction = np.array(
            [np.sin(tilt) * np.cos(yaw), np.sin(tilt) * np.sin(yaw), -np.cos(tilt)]
        )
        self.model.light_dir[0] = direction
        self.model.light_pos[0] = lookat_w - direction * camera.distance
        self.model.vis.map.shadowclip = 0.6 * camera.distance / self.size_m

    def add_geoms(self, scene: mujoco.MjvScene, state: RenderState) -> None:
        """Add a copy of all dynamic geoms to `scene` for each robot, and then the arrows."""
        for qpos, tint in state.robots:
            first, dynamic = scene.ngeom, mujoco.mjtCatBit.mjCAT_DYNAMIC
            data = self.set_qpos(qpos)
            mujoco.mjv_addGeoms(self.model, data, self.option, mujoco.MjvPerturb(), dynamic, scene)
            if tint is not None:
                for geom in scene.geoms[first : scene.ngeom]:
                    geom.rgba[:3] = np.array(tint) / 255 * (0.6 + 0.45 * geom.rgba[:3].mean())
        for arrow in state.arrows:
            _add_arrow(scene, arrow)

    def compute_support(self, geoms: np.ndarray, direction_w: np.ndarray) -> float:
        """Return the maximum projection of the bounding boxes of `geoms` onto `direction_w`."""
        boxes = self.model.geom_aabb[geoms]
        local = direction_w @ self.data.geom_xmat[geoms].reshape(-1, 3, 3)
        corners = (local * boxes[:, :3] + np.abs(local) * boxes[:, 3:]).sum(axis=1)
        return float((self.data.geom_xpos[geoms] @ direction_w + corners).max(initial=-np.inf))


def get_heading(robot: Robot, qpos: Float[np.ndarray, " nq"]) -> float:
    """Return the yaw of the robot's upright frame, rad."""
    return float(Kinematics(robot, qpos, np.zeros(robot.model.nv)).upright.euler[2])


def _add_arrow(scene: mujoco.MjvScene, arrow: Arrow) -> None:
    geom, kind = scene.geoms[scene.ngeom], mujoco.mjtGeom.mjGEOM_ARROW
    rgba = np.array([*arrow.color, 255], np.float32) / 255
    mujoco.mjv_initGeom(geom, kind, np.zeros(3), np.zeros(3), np.eye(3).ravel(), rgba)
    tail = arrow.tail_w.astype(float)
    # MuJoCo draws an arrow over the first half of a connector.
    mujoco.mjv_connector(geom, kind, arrow.width_m, tail, tail + 2 * (arrow.tip_w - tail))
    geom.emission, geom.specular = 0.2, 0.0
    geom.category = mujoco.mjtCatBit.mjCAT_DECOR  # casts no shadow
    scene.ngeom += 1


def _configure_visuals(spec: mujoco.MjSpec) -> mujoco.MjSpec:
    for element in (*spec.sensors, *spec.lights):
        spec.delete(element)
    spec.compiler.discardvisual = False
    spec.worldbody.add_light(
        type=mujoco.mjtLightType.mjLIGHT_DIRECTIONAL, diffuse=[0.4] * 3, specular=[0] * 3
    )
    spec.add_texture(
        name=_FLOOR,
        type=mujoco.mjtTexture.mjTEXTURE_2D,
        builtin=mujoco.mjtBuiltin.mjBUILTIN_CHECKER,
        rgb1=[0.40, 0.47, 0.56],
        rgb2=[0.45, 0.52, 0.61],
        width=512,
        height=512,
    )
    floor = spec.add_material(name=_FLOOR, texuniform=True, specular=0)
    floor.textures[mujoco.mjtTextureRole.mjTEXROLE_RGB] = _FLOOR
    for geom in spec.geoms:
        if geom.type == mujoco.mjtGeom.mjGEOM_PLANE:
            geom.material, geom.rgba, geom.group = _FLOOR, [1, 1, 1, 1], 0
    visual = spec.visual
    visual.headlight.active = True
    visual.headlight.ambient, visual.headlight.diffuse = [0.35] * 3, [0.4] * 3
    visual.headlight.specular = [0.1] * 3
    visual.global_.fovy, visual.global_.orthographic = _FOVY_DEG, False
    visual.map.znear, visual.map.zfar = 0.05, 100
    visual.quality.shadowsize, visual.quality.offsamples = 2048, 4
    visual.quality.numslices, visual.quality.numstacks, visual.quality.numquads = 20, 10, 2
    return spec
