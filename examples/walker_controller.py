"""The bundled walker as a plain MuJoCo loop, for `--controller`.

recaudit audit --controller examples/walker_controller.py:WalkerController
"""

from pathlib import Path

import mujoco
import numpy as np
import onnxruntime

NETWORK = Path(__file__).parents[1] / "models/humanoid/walker/policy.onnx"
ACTION_SCALE, GAIT_HZ = 0.5, 1.5


class WalkerController:
    control_s = 0.02

    def __init__(self, model: mujoco.MjModel) -> None:
        self.model, self.default_pose = model, model.key("home").qpos[7:]
        self.substeps = round(self.control_s / model.opt.timestep)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1  # recaudit runs one process per core
        self.session = onnxruntime.InferenceSession(NETWORK, options)

    def reset(self, data: mujoco.MjData) -> None:
        mujoco.mj_resetDataKeyframe(self.model, data, self.model.key("home").id)
        self.last_action = np.zeros(12, np.float32)

    def step(self, data: mujoco.MjData, command: np.ndarray) -> None:
        rotation = np.empty(9)
        mujoco.mju_quat2Mat(rotation, data.qpos[3:7])
        rotation = rotation.reshape(3, 3)
        phase = 2 * np.pi * GAIT_HZ * data.time
        base = data.qvel[:3] @ rotation, data.qvel[3:6], -rotation[2]
        joints = data.qpos[7:] - self.default_pose, data.qvel[6:]
        clock = np.sin(phase), np.cos(phase)
        obs = np.concatenate([*base, command, *joints, self.last_action, clock], dtype=np.float32)
        self.last_action = self.session.run(None, {"obs": obs[None]})[0][0]
        data.ctrl[:] = self.default_pose + ACTION_SCALE * self.last_action
        mujoco.mj_step(self.model, data, self.substeps)

    def get_state(self) -> dict[str, np.ndarray]:
        return {"last_action": self.last_action}

    def set_state(self, state: dict[str, np.ndarray]) -> None:
        self.last_action = state["last_action"]
