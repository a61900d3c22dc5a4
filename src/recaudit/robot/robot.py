"""A description applied to its scene: the model to simulate and the action mapping."""

from collections.abc import Callable
from functools import cached_property

import jax.numpy as jnp
import mujoco
import numpy as np
from jaxtyping import Float

from recaudit.arrays import Array
from recaudit.errors import RecauditError, check_choice
from recaudit.robot.actuator_setup import configure_actuators
from recaudit.robot.config import RobotDescription
from recaudit.robot.joints import expand_per_joint, find_element, find_joints, require_all
from recaudit.robot.scene import Scene, compile_spec
from recaudit.robot.support import describe_environment, refuse_external_support
from recaudit.robot.terrain import Terrain, find_colliding_geoms
from recaudit.robot.upright import find_reference_point, find_upright_quat


class Robot:
    """The compiled model, the indices of the base and joints in its state, and the action mapping."""

    def __init__(
        self,
        description: RobotDescription,
        scene: Scene,
        add_sensors: Callable[[mujoco.MjSpec], None] = lambda spec: None,
    ) -> None:
        joints, action = description.joints, description.action
        spec = _make_simulation_spec(description, scene)
        model = compile_spec(spec)
        if model.nhistory or model.npluginstate or model.nflex:
            raise RecauditError(
                "The scene has actuator or sensor delays, stateful plugins or flexes, which a "
                "snapshot does not hold. Remove them."
            )
        self.joint_names = joints.names
        ids = find_joints(model, joints.names)
        self.base = int(model.body_rootid[model.jnt_bodyid[ids[0]]])
        if outside := [
            name
            for name, joint in zip(joints.names, ids, strict=True)
            if model.body_rootid[model.jnt_bodyid[joint]] != self.base
        ]:
            raise RecauditError(
                f"joints.names has joints that are not on the robot of '{joints.names[0]}': "
                f"{', '.join(outside)}. Remove them; actuators outside the robot are ignored."
            )
        root = model.body_jntadr[self.base]
        if root < 0 or model.jnt_type[root] != mujoco.mjtJoint.mjJNT_FREE.value:
            raise RecauditError(
                f"The base body '{model.body(self.base).name}' is fixed. Give it a <freejoint/>."
            )
        self.base_qpos, self.base_qvel = int(model.jnt_qposadr[root]), int(model.jnt_dofadr[root])
        self.control_s = description.timing.control_s
        self.substeps = _count_substeps(self.control_s, model.opt.timestep)

        start, at = description.start, model.jnt_qposadr[ids]
        key = None if start.keyframe is None else find_element(model, "key", start.keyframe)
        self.start_qpos = (model.qpos0 if key is None else model.key_qpos[key]).copy()
        if joints.default is None and key is None:
            raise RecauditError(
                "The default pose is unknown. Give joints.default or start.keyframe."
            )
        self.default_qpos = self.start_qpos.copy()
        self.default_qpos[at] = expand_per_joint(
            "joints.default", joints.default, joints.names, self.start_qpos[at]
        )
        if start.pose == "default":
            self.start_qpos[at] = self.default_qpos[at]
        if start.height_m is not None:
            self.start_qpos[self.base_qpos + 2] = start.height_m

        armature = model.dof_armature[model.jnt_dofadr[ids]]
        armature = expand_per_joint("joints.armature", joints.armature, joints.names, armature)
        if armature.min() < 0:
            raise RecauditError("joints.armature must not be negative. Correct it.")
        for name, value in zip(joints.names, armature, strict=True):
            spec.joint(name).armature = value
        self.default_pose = self.default_qpos[at]

        self.driven_names = names = action.joints or joints.names
        for name in names:
            check_choice("joint in action.joints", name, joints.names)
        self.driven = np.array([joints.names.index(name) for name in names])
        """The index in `joint_names` of each network output."""
        scale = expand_per_joint("action.scale", action.scale, names)
        self.action_scale = require_all("action.scale", scale, names)
        add_sensors(spec)
        self.model, self.actuators = configure_actuators(
            spec, joints, action, self.base, self.start_qpos
        )
        self.default_target = self.default_pose * self.actuators.is_absolute
        """The target of a zero action: the default pose, or 0 for a velocity, torque or increment."""
        offset = self.default_target[self.driven]
        self.action_offset = expand_per_joint("action.offset", action.offset, names, offset)
        self._target_min = expand_per_joint("action.target_min", action.target_min, names, -np.inf)
        self._target_max = expand_per_joint("action.target_max", action.target_max, names, np.inf)
        if (self._target_min > self._target_max).any():
            raise RecauditError("action.target_min lies above action.target_max. Swap them.")
        rate = expand_per_joint("action.max_rate", action.max_rate, names, np.inf)
        if rate.min() <= 0:
            raise RecauditError(
                f"action.max_rate must be above 0, and has {rate.min():g}. Correct it."
            )
        self._max_change = np.full(len(ids), np.inf)
        self._max_change[self.driven] = rate * self.control_s
        self._action = action
        self.action_history, sites = description.action_history, description.observed_sites
        self.command_count = description.command_count
        site_ids = [find_element(self.model, "site", site) for site in sites]
        self.findings = [*self._survey_start_state(site_ids), *self.actuators.findings]
        """What the scene has beyond the policy's joints and a flat floor, in sentences."""

    def _survey_start_state(self, observed_sites: list[int]) -> list[str]:
        """Find the ground and the upright frame, refuse external support, and return findings."""
        model, base = self.model, self.base
        self._start_data = data = mujoco.MjData(model)
        data.qpos[:] = self.start_qpos
        mujoco.mj_kinematics(model, data)
        mujoco.mj_collision(model, data)
        self.terrain = terrain = Terrain(model, data, base)
        self.upright_quat = find_upright_quat(model, data, base, observed_sites)
        self.reference_point = find_reference_point(model, data, base, terrain.start_z)
        start_z = data.xpos[base, 2] + data.xmat[base, 6:] @ self.reference_point
        self.start_height = float(start_z - terrain.start_z)
        """Of `reference_point` above the ground, m."""
        if self.start_height <= 0:
            raise RecauditError(
                f"The base starts at z = {start_z:g}, at or below the floor at "
                f"z = {terrain.start_z:g}. Set start.height_m."
            )
        refuse_external_support(model, data, base, terrain, self.start_height)
        return list(describe_environment(model, terrain))

    def clip_action(self, output: Float[Array, " actions"]) -> Float[Array, " actions"]:
        """Clip the network's `output` to `action.clip`."""
        return output if self._action.clip is None else jnp.clip(output, *self._action.clip)

    def compute_target(
        self, action: Float[Array, " actions"], previous: Float[Array, " joints"]
    ) -> Float[Array, " joints"]:
        """Return the target of every controlled joint for a clipped `action`."""
        driven = self.action_offset + self.action_scale * action
        driven = jnp.clip(driven, self._target_min, self._target_max)
        target = jnp.asarray(self.default_target, jnp.float32).at[self.driven].set(driven)
        keep = self._action.filter
        target = keep * previous + (1 - keep) * target if keep else target
        if self._action.max_rate is None:
            return target
        return jnp.clip(target, previous - self._max_change, previous + self._max_change)

    def to_steps(self, seconds: float) -> int:
        """Round `seconds` to a number of control steps, at least 1."""
        return max(1, round(seconds / self.control_s))

    @property
    def actuator_ids(self) -> np.ndarray:
        """The actuators whose gains belong to the policy."""
        return self.actuators.ids

    @property
    def mass(self) -> float:
        return float(self.model.body_subtreemass[self.base])

    @property
    def bodies(self) -> list[int]:
        """The robot's bodies, without the rest of the scene."""
        return np.flatnonzero(self.model.body_rootid == self.base).tolist()

    @cached_property
    def feet(self) -> list[int]:
        """The last bodies of limbs that can touch the ground, of those that start lowest."""
        model = self.model
        solid = model.geom_bodyid[find_colliding_geoms(model, self.terrain.solid)]
        candidates = [body for body in self.bodies if body in solid] or self.bodies
        ancestors, parents = set[int](), model.body_parentid[candidates]
        while parents.any():
            ancestors.update(parents.tolist())
            parents = model.body_parentid[parents]
        ends = [body for body in candidates if body not in ancestors]
        heights = self._start_data.xpos[ends, 2]
        return [
            b
            for b, z in zip(ends, heights, strict=True)
            if z < heights.min() + 0.1 * self.start_height
        ]


def _make_simulation_spec(description: RobotDescription, scene: Scene) -> mujoco.MjSpec:
    """Return the scene without sensors, lights, cameras and visual geoms."""
    spec = scene.make_spec()
    if description.timing.physics_s is not None:
        spec.option.timestep = description.timing.physics_s
    # MuJoCo would stand a diverged robot up again, and it would count as having survived.
    spec.option.disableflags |= int(mujoco.mjtDisableBit.mjDSBL_AUTORESET)
    for element in (*spec.sensors, *spec.lights, *spec.cameras):
        spec.delete(element)
    spec.compiler.discardvisual = not (spec.option.density or spec.option.viscosity)
    return spec


def _count_substeps(control_s: float, physics_s: float) -> int:
    substeps = round(control_s / physics_s)
    if abs(substeps * physics_s - control_s) > 1e-4 * control_s:
        raise RecauditError(
            f"The control step of {control_s:g} s is no whole number of {physics_s:g} s physics "
            "steps. Correct timing.control_s or timing.physics_s."
        )
    return substeps
