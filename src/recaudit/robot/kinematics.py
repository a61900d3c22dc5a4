"""Forward kinematics of one environment, from `qpos` and `qvel`. Quaternions are w, x, y, z.

An engine's sites and sensors lag the state by one physics step. These values do not, and they are
the same on every engine.
"""

from typing import NamedTuple

import jax.numpy as jnp
import mujoco
import numpy as np
from jaxtyping import Float

from recaudit.arrays import Array
from recaudit.robot.robot import Robot

_DOWN = np.array([0.0, 0.0, -1.0], np.float32)


def rotate_vector(quat: Float[Array, "4"], vector: Float[Array, "3"]) -> Float[Array, "3"]:
    """Rotate `vector` by the unit quaternion `quat`."""
    twice = 2 * jnp.cross(quat[1:], vector)
    return vector + quat[0] * twice + jnp.cross(quat[1:], twice)


def multiply_quats(a: Float[Array, "4"], b: Float[Array, "4"]) -> Float[Array, "4"]:
    """Return the Hamilton product."""
    scalar = a[:1] * b[:1] - jnp.sum(a[1:] * b[1:])
    return jnp.concatenate([scalar, a[0] * b[1:] + b[0] * a[1:] + jnp.cross(a[1:], b[1:])])


class Frame(NamedTuple):
    """A moving frame, with everything in world coordinates."""

    pos: Float[Array, "3"]
    quat: Float[Array, "4"]
    lin_vel: Float[Array, "3"]
    ang_vel: Float[Array, "3"]

    def to_local(self, vector_w: Float[Array, "3"]) -> Float[Array, "3"]:
        """Express `vector_w` in this frame's axes."""
        return rotate_vector(self.quat * np.array([1, -1, -1, -1], np.float32), vector_w)

    def offset_by(self, pos: Array, quat: Array = None) -> Frame:
        """Return the frame that is fixed to this one at the local `pos` and `quat`."""
        arm = rotate_vector(self.quat, pos)
        turned = self.quat if quat is None or quat[0] == 1 else multiply_quats(self.quat, quat)
        return Frame(
            self.pos + arm, turned, self.lin_vel + jnp.cross(self.ang_vel, arm), self.ang_vel
        )

    @property
    def gravity(self) -> Float[Array, "3"]:
        """The unit vector that points down, in this frame's axes."""
        return self.to_local(_DOWN)

    @property
    def tilt(self) -> Float[Array, ""]:
        """The angle between this frame's z axis and the vertical, rad."""
        down = self.gravity
        return jnp.arctan2(jnp.hypot(down[0], down[1]), -down[2])

    @property
    def euler(self) -> Float[Array, "3"]:
        """Roll, pitch and yaw about the fixed x, y and z axes, rad."""
        down, ahead = self.gravity, rotate_vector(self.quat, np.array([1.0, 0.0, 0.0], np.float32))
        roll, pitch = jnp.arctan2(-down[1], -down[2]), jnp.arcsin(jnp.clip(down[0], -1, 1))
        return jnp.stack([roll, pitch, jnp.arctan2(ahead[1], ahead[0])])


class Kinematics:
    """The frames of one robot state, each computed when first asked for."""

    def __init__(self, robot: Robot, qpos: Float[Array, " nq"], qvel: Float[Array, " nv"]) -> None:
        self._robot, self._qpos, self._qvel = robot, qpos, qvel
        pose = qpos[robot.base_qpos : robot.base_qpos + 7]
        twist = qvel[robot.base_qvel : robot.base_qvel + 6]
        # A free joint's linear velocity is in the world frame, and its angular velocity in its own.
        self.base = Frame(pose[:3], pose[3:], twist[:3], rotate_vector(pose[3:], twist[3:]))
        self._frames = {robot.base: self.base}

    @property
    def upright(self) -> Frame:
        """The base's frame for falls and commands: z is up and x is forward at the start."""
        point, quat = self._robot.reference_point, self._robot.upright_quat
        return self.base if quat[0] == 1 and not point.any() else self.base.offset_by(point, quat)

    @property
    def height(self) -> Float[Array, ""]:
        """The height of `upright` above the ground, m."""
        return self.get_clearance(self.upright.pos)

    def get_clearance(self, pos: Float[Array, "*points 3"]) -> Float[Array, "*points"]:
        """Return the height of world points above the ground that lies lower than the base."""
        return pos[..., 2] - self._robot.terrain.get_height(pos[..., :2], self.upright.pos[2])

    def get_body_frame(self, body: int) -> Frame:
        model = self._robot.model
        if body not in self._frames:
            frame = self.get_body_frame(model.body_parentid[body])
            frame = frame.offset_by(model.body_pos[body], model.body_quat[body])
            first = model.body_jntadr[body]
            for joint in range(first, first + model.body_jntnum[body]):
                frame = self._apply_joint(frame, joint)
            self._frames[body] = frame
        return self._frames[body]

    def get_site_frame(self, site: int) -> Frame:
        model = self._robot.model
        return self.get_body_frame(model.site_bodyid[site]).offset_by(
            model.site_pos[site], model.site_quat[site]
        )

    def get_feet(self) -> Frame:
        """Return the stacked frames of the feet."""
        frames = [self.get_body_frame(foot) for foot in self._robot.feet]
        return Frame(*map(jnp.stack, zip(*frames, strict=True)))

    def compute_com(self) -> tuple[Float[Array, "3"], Float[Array, "3"]]:
        """Return the position and velocity of the robot's centre of mass."""
        model, bodies = self._robot.model, self._robot.bodies
        centres = [self.get_body_frame(body).offset_by(model.body_ipos[body]) for body in bodies]
        weights = (model.body_mass[bodies] / self._robot.mass)[:, None]
        pos = jnp.sum(weights * jnp.stack([centre.pos for centre in centres]), axis=0)
        return pos, jnp.sum(weights * jnp.stack([centre.lin_vel for centre in centres]), axis=0)

    def _apply_joint(self, frame: Frame, joint: int) -> Frame:
        model = self._robot.model
        address, axis = model.jnt_qposadr[joint], model.jnt_axis[joint]
        anchor = model.jnt_pos[joint]
        travel = self._qpos[address] - model.qpos0[address]
        dof = model.jnt_dofadr[joint]
        rate_w = rotate_vector(frame.quat, axis) * self._qvel[dof]
        if model.jnt_type[joint] == mujoco.mjtJoint.mjJNT_SLIDE.value:
            moved = frame.offset_by(axis * travel)
            return moved._replace(lin_vel=moved.lin_vel + rate_w)
        if model.jnt_type[joint] == mujoco.mjtJoint.mjJNT_BALL.value:
            turn = self._qpos[address : address + 4]
            rate_w = rotate_vector(multiply_quats(frame.quat, turn), self._qvel[dof : dof + 3])
        else:
            turn = jnp.concatenate([jnp.cos(travel / 2)[None], jnp.sin(travel / 2) * axis])
        pivot = frame.offset_by(anchor) if anchor.any() else frame
        turned = pivot._replace(
            quat=multiply_quats(frame.quat, turn), ang_vel=frame.ang_vel + rate_w
        )
        return turned.offset_by(-anchor) if anchor.any() else turned
