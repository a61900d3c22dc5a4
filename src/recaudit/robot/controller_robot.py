"""The robot of a user's controller class: a model and a start state, with no action mapping."""

import mujoco
import numpy as np

from recaudit.errors import RecauditError
from recaudit.robot.robot import Robot


class ControllerRobot(Robot):
    """The free body with the most joints in `model`. The class actuates it, so `driven` is empty."""

    def __init__(self, model: mujoco.MjModel, start_qpos: np.ndarray, control_s: float) -> None:
        self.base = int(np.bincount(model.body_rootid[model.jnt_bodyid], minlength=1).argmax())
        if model.body_dofnum[self.base] != 6 or model.body_jntnum[self.base] != 1:
            raise RecauditError("The scene has no robot with a free base. Add a <freejoint/>.")
        if start_qpos.shape != (model.nq,) or not np.isfinite(start_qpos).all():
            raise RecauditError(
                f"The controller's start state is not {model.nq} finite qpos values. Correct its "
                "reset method, and import it again."
            )
        self.model, self.start_qpos, self.control_s = model, start_qpos, control_s
        self.base_qpos = int(model.jnt_qposadr[model.body_jntadr[self.base]])
        self.base_qvel = int(model.body_dofadr[self.base])
        self.substeps = round(control_s / model.opt.timestep)
        self.driven, self.default_target, self.action_history = np.zeros(0, int), np.zeros(0), 1
        self.findings = self._survey_start_state([])

    @property
    def actuator_ids(self) -> np.ndarray:
        return np.arange(self.model.nactuator)
