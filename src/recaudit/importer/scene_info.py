"""Inspect a scene's robot: joints and their orders, actuators, keyframes and sites."""

from collections.abc import Collection, Mapping

import mujoco
import numpy as np

from recaudit.errors import RecauditError, check_choice
from recaudit.robot.actuator_laws import get_actuator_joints, get_enabled_actuators, get_servo_gains
from recaudit.robot.linkage import find_coupled_groups
from recaudit.robot.scene import Scene, compile_spec

ORDERS = ("scene", "actuators", "breadth-first", "depth-first")
"""Joint orders: the MJCF's, its actuators', Isaac Lab's and Isaac Gym's."""

_FREE = mujoco.mjtJoint.mjJNT_FREE.value
_SINGLE = (mujoco.mjtJoint.mjJNT_HINGE.value, mujoco.mjtJoint.mjJNT_SLIDE.value)


class SceneInfo:
    """The robot of a scene: the free body with the most joints under it."""

    def __init__(self, scene: Scene) -> None:
        self.source = scene
        self.model = model = compile_spec(scene.make_spec())
        roots = model.body_rootid[model.jnt_bodyid]
        self.base = int(np.bincount(roots, minlength=1).argmax())
        if not self.base or _FREE not in model.jnt_type[model.jnt_bodyid == self.base]:
            raise RecauditError(
                "The scene has no robot with a free base. Give its base body a <freejoint/>."
            )
        ids = np.flatnonzero((roots == self.base) & np.isin(model.jnt_type, _SINGLE))
        self.joints: list[str] = [name for i in ids if (name := model.joint(i).name)]
        if not self.joints:
            raise RecauditError("The scene's robot has no named joints. Name them in the MJCF.")
        targets, enabled = get_actuator_joints(model), get_enabled_actuators(model)
        self.actuator_joints = [model.joint(i).name if i >= 0 else None for i in targets]
        """The joint of every actuator of the scene. None for any other transmission."""
        served = _assign_tendon_actuators(model, targets, enabled)
        actuators = {
            model.joint(served[i]).name: i for i in np.flatnonzero(enabled & (served >= 0)).tolist()
        }
        self.actuated = [name for name in actuators if name in self.joints]
        """In the order of the actuators."""
        self.servos = [n for n, i in actuators.items() if any(get_servo_gains(model, i))]
        """The joints whose actuators take a position or a velocity."""
        self.bare = not self.actuated
        self.controllable = [name for name in self.joints if self.bare or name in self.actuated]
        self.keyframes: list[str] = [name for i in range(model.nkey) if (name := model.key(i).name)]

    def order_joints(self, order: str, among: Collection[str] | None = None) -> list[str]:
        """Return the joints `among` (default: the controllable ones) in one of `ORDERS`."""
        check_choice("joint order", order, ORDERS)
        names = [name for name in self.joints if name in (among or self.controllable)]
        if order == "scene":
            return names
        if order == "actuators":
            return [name for name in self.actuated if name in names] or names
        # Both Isaac simulators visit the branches of the tree in alphabetical order.
        chains = sorted(self._get_chain(name, names) for name in names)
        if order == "breadth-first":
            chains.sort(key=len)
        return [chain[-1] for chain in chains]

    def resolve_joint(self, name: str) -> str:
        """Return the scene's name for the joint `name`, which may lack the prefix of an <attach>."""
        base = self.model.body(self.base).name
        candidates = (
            base[:end] + name
            for end in range(len(base) or 1)
            if all(joint.startswith(base[:end]) for joint in self.joints)
        )
        name = next((each for each in candidates if each in self.joints), name)
        check_choice("joint", name, self.joints)
        return name

    def get_base_sites(self) -> list[str]:
        """Return the named sites that are fixed to the base."""
        ids = np.flatnonzero(self.model.body_weldid[self.model.site_bodyid] == self.base)
        return [name for i in ids if (name := self.model.site(i).name)]

    def get_velocimeter_sites(self) -> list[str]:
        """Return the base sites that have a velocimeter."""
        model = self.model
        ids = model.sensor_objid[model.sensor_type == mujoco.mjtSensor.mjSENS_VELOCIMETER.value]
        return [name for name in self.get_base_sites() if model.site(name).id in ids]

    def get_sensor_site(self, name: str) -> str | None:
        """Return the site of the sensor `name`, or None if there is no such site sensor."""
        sensor = mujoco.mj_name2id(self.model, mujoco.mjtObj.mjOBJ_SENSOR, name)
        if sensor < 0 or self.model.sensor_objtype[sensor] != mujoco.mjtObj.mjOBJ_SITE.value:
            return None
        return self.model.site(self.model.sensor_objid[sensor]).name

    def get_base_heights(self, pose: Mapping[str, float]) -> tuple[float, float | None]:
        """Return the base height in the MJCF and at floor contact in `pose`, in m."""
        model, data = self.model, mujoco.MjData(self.model)
        for name, angle in pose.items():
            data.joint(name).qpos = angle
        mujoco.mj_kinematics(model, data)
        height = float(data.xpos[self.base, 2])
        planes = np.flatnonzero(model.geom_type == mujoco.mjtGeom.mjGEOM_PLANE.value)
        solid = (model.geom_contype | model.geom_conaffinity).astype(bool)
        solid[[*model.pair_geom1, *model.pair_geom2]] = True
        geoms = np.flatnonzero(solid & (model.body_rootid[model.geom_bodyid] == self.base))
        if len(planes) != 1 or not len(geoms):
            return height, None
        gap = min(mujoco.mj_geomDistance(model, data, planes[0], i, 100.0, None) for i in geoms)
        return height, height - gap

    def _get_chain(self, name: str, among: Collection[str]) -> list[str]:
        """Return the joints of `among` on the path from the base to `name`."""
        chain, dof = [], self.model.joint(name).dofadr[0]
        while dof >= 0:
            chain.append(self.model.joint(self.model.dof_jntid[dof]).name)
            dof = self.model.dof_parentid[dof]
        return [joint for joint in reversed(chain) if joint in among]


def _assign_tendon_actuators(
    model: mujoco.MjModel, targets: np.ndarray, enabled: np.ndarray
) -> np.ndarray:
    """Return `targets` with a joint for each tendon actuator of a linkage that has one per joint."""
    served, (joint_groups, actuator_groups) = targets.copy(), find_coupled_groups(model)
    for group in np.unique(actuator_groups[enabled & (targets < 0)]):
        actuators = np.flatnonzero(enabled & (targets < 0) & (actuator_groups == group))
        joints = np.setdiff1d(np.flatnonzero(joint_groups == group), targets[enabled])
        if len(joints) == len(actuators):
            served[actuators] = joints
    return served
