"""Run the bundled humanoid's exported guard with only MuJoCo and ONNX Runtime.

recaudit export --out exported
python examples/run_guard.py exported/guard
"""

import sys
from pathlib import Path

import mujoco
import numpy as np
import onnxruntime

CLOCK_HZ = 1.5
COMMAND = np.array([0.5, 0.0, 0.0])
PUSHES = {100: (0.0, 2.6), 115: (-1.2, 0.6)}
"""Velocity changes, m/s in the world frame, by control step."""


def main(directory: Path) -> None:
    session = onnxruntime.InferenceSession(directory / "policy.onnx")
    metadata = session.get_modelmeta().custom_metadata_map
    default, scale = (
        np.array(metadata[key].split(","), float) for key in ("default_joint_pos", "action_scale")
    )
    period = float(metadata["control_period_s"])
    model = mujoco.MjModel.from_xml_path(str(directory / "scene.xml"))
    data = mujoco.MjData(model)
    mujoco.mj_resetDataKeyframe(model, data, model.key("home").id)

    # The stateless form has no input but `obs`, and no output but `actions`.
    state = {
        port.name: np.zeros((1, port.shape[1]), np.float32) for port in session.get_inputs()[1:]
    }
    action, was_red = np.zeros(model.nu), False
    for step in range(300):
        data.qvel[:2] += PUSHES.get(step, 0.0)
        mujoco.mj_kinematics(model, data)
        rotation = data.body("pelvis").xmat.reshape(3, 3)
        phase = 2 * np.pi * CLOCK_HZ * period * step
        base = [rotation.T @ data.qvel[:3], data.qvel[3:6], -rotation[2]]
        joints = [data.qpos[7:] - default, data.qvel[6:], action]
        obs = np.hstack([*base, COMMAND, *joints, np.sin(phase), np.cos(phase)], dtype=np.float32)
        actions, *guard_outputs = session.run(None, {"obs": obs[None], **state})
        if guard_outputs:
            state["state_in"], score, red = guard_outputs
            if red.item() != was_red:
                verdict = "red" if red.item() else "green"
                print(f"{data.time:.2f} s: {verdict}, score {score.item():.2f}")
            was_red = red.item()
        action = actions[0]
        data.ctrl[:] = default + scale * action
        mujoco.mj_step(model, data, round(period / model.opt.timestep))
    print("Still up." if data.qpos[2] > 0.5 * model.key("home").qpos[2] else "It fell.")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
