"""The map from joint targets to MuJoCo's `ctrl`."""

from dataclasses import dataclass

import mujoco
import numpy as np
from jaxtyping import Float

from recaudit.arrays import Array
from recaudit.robot.linkage import Linkage


@dataclass(frozen=True)
class Actuators:
    """How the controlled joints are actuated. Arrays follow `joints.names`."""

    ids: np.ndarray
    qpos_index: np.ndarray
    qvel_index: np.ndarray
    kp: np.ndarray
    kd: np.ndarray
    limits: Float[np.ndarray, "joints 2"]
    """The lowest and highest torque from the scene and the description together, N m."""
    gear: np.ndarray
    """Joint torque per unit of `ctrl` for the scene's own motors."""
    target_gain: np.ndarray
    """Torque per unit of target: `kp`, `kd` for a velocity target, or 1 for a torque."""
    is_absolute: np.ndarray
    """Whether the target is an angle, and not a velocity, a torque or an increment."""
    ctrl_count: int
    """The model's `nu`."""
    linkage: Linkage
    max_torque: np.ndarray
    """`joints.torque_limit`, N m."""
    findings: tuple[str, ...] = ()
    explicit: bool = False
    """Whether `ctrl` is a torque that must be computed anew before every physics step."""

    def compute_torque(
        self, target: Array, qpos: Array, qvel: Array
    ) -> Float[Array, "*rows joints"]:
        """Return the PD law's torque, before any limit."""
        error = target - self.is_absolute * qpos[..., self.qpos_index]
        return self.target_gain * error - self.kd * qvel[..., self.qvel_index]

    def compute_ctrl(self, target: Array, qpos: Array, qvel: Array) -> Float[Array, " nu"]:
        """Return one environment's `ctrl` for the next physics step, in the library of `target`."""
        xp = target.__array_namespace__()
        values = self.compute_torque(target, qpos, qvel) if self.explicit else target
        if self.linkage.is_linked.any():
            if self.explicit:
                values = xp.clip(values, -self.max_torque, self.max_torque)
            values = (
                self.linkage.map_torques(values)
                if self.explicit
                else self.linkage.map_angles(values)
            )
        sources = np.full(self.ctrl_count, len(self.ids))
        sources[self.ids] = np.arange(len(self.ids))
        return xp.concat([values, xp.zeros(1, values.dtype)])[sources]

    def step_towards(
        self, model: mujoco.MjModel, data: mujoco.MjData, target: Array, steps: int
    ) -> None:
        """Take physics steps towards `target` in plain MuJoCo. Divergence shows only in the state."""
        data.warning.number[:] = 1  # MuJoCo prints, and logs to a file, the first of each kind
        for _ in range(steps):
            data.ctrl[:] = self.compute_ctrl(np.asarray(target), data.qpos, data.qvel)
            mujoco.mj_step(model, data)
