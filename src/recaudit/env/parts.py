"""The replaceable parts of an environment. Each is a pure JAX function of one `EnvState`."""

import math
from dataclasses import dataclass
from typing import Protocol

import jax.numpy as jnp
from jaxtyping import Float

from recaudit.arrays import Array
from recaudit.env.features import get_kinematics
from recaudit.env.protocol import PushKind
from recaudit.env.state import EnvState
from recaudit.robot.robot import Robot


class CommandGenerator:
    """Holds the command that was sampled for the episode. Subclass it to vary the command."""

    def get_command(self, robot: Robot, state: EnvState) -> Float[Array, " commands"]:
        """Return the command that the policy observes at `state.step`."""
        return state.command

    def compute_tracking_error(self, robot: Robot, state: EnvState) -> Float[Array, " axes"]:
        """Return the planar velocity in the upright frame minus the command, m/s."""
        base = get_kinematics(robot, state).upright
        return base.to_local(base.lin_vel)[:2] - state.command[:2]


class Termination(Protocol):
    """Decides whether a state is a fall."""

    def compute_margin(self, robot: Robot, state: EnvState) -> Float[Array, ""]:
        """Return a continuous distance from failure, which is negative for a fall."""
        ...


class Disturbance(Protocol):
    """Acts on the robot at the start of each control step."""

    def compute_push(self, robot: Robot, state: EnvState) -> tuple[Array, Array]:
        """Return a kick on the base (m/s) and a force on the pushed body (N), as world x and y."""
        ...


@dataclass(frozen=True)
class FallTermination:
    """The method's rule: too low above the ground, or tilted too far from the vertical."""

    height_fraction: float
    tilt_deg: float

    def compute_margin(self, robot: Robot, state: EnvState) -> Float[Array, ""]:
        kinematics = get_kinematics(robot, state)
        height_margin = kinematics.height - self.height_fraction * robot.start_height
        tilt_margin = -kinematics.upright.gravity[2] - math.cos(math.radians(self.tilt_deg))
        return jnp.minimum(height_margin / robot.start_height, tilt_margin)


@dataclass(frozen=True)
class ScheduledPushes:
    """Delivers `state.pushes`, as kicks or as forces."""

    kind: PushKind

    def compute_push(self, robot: Robot, state: EnvState) -> tuple[Array, Array]:
        elapsed, domain_params = state.step - state.pushes.step, state.domain_params

        def compute_force(duration_s: Array) -> Float[Array, "2"]:
            # A last, partial step gets its fraction of the force, so the impulse is exact.
            fraction = jnp.clip(duration_s / robot.control_s - elapsed, 0, 1) * (elapsed >= 0)
            return jnp.sum(fraction[:, None] * state.pushes.vector_w, axis=0)

        if self.kind.duration_s is not None:
            return jnp.zeros(2), compute_force(self.kind.duration_s)
        kick = jnp.sum((elapsed == 0)[:, None] * state.pushes.vector_w, axis=0)
        if domain_params is None:
            return kick, jnp.zeros(2)
        kick_s, mass = domain_params.kick_s, robot.mass * (1 + domain_params.payload)
        is_instant = kick_s == 0
        return kick * is_instant, compute_force(kick_s) * mass / jnp.where(is_instant, 1, kick_s)


@dataclass(frozen=True, kw_only=True)
class EnvParts:
    """Replacements for the parts of the environment in which an audit runs."""

    commands: CommandGenerator = CommandGenerator()
    termination: Termination | None = None
    """Default: the `[fall]` rule of the policy."""
    disturbances: tuple[Disturbance, ...] = ()
    """These act in addition to the push and the probe."""
