"""The mjx engine under `implicitfast`, against a plain `mj_step` loop."""

import mujoco
import numpy as np

from recaudit.engines.base import PhysicsInput, PhysicsState
from recaudit.engines.mjx import MjxEngine
from recaudit.engines.variation import Variation

BODY = (
    '<body pos="{0} 0 0"><joint name="j{0}" {1}/><geom size=".1" pos="0 .1 0" contype="0"/></body>'
)
SCENE = f"""<mujoco>
  <option integrator="implicitfast" timestep="0.005"/>
  <worldbody>
    {BODY.format(0, "")}{BODY.format(1, 'actuatorfrcrange="-5 5"')}{BODY.format(2, "")}
    {BODY.format(3, "")}
  </worldbody>
  <tendon><fixed name="t" actuatorfrcrange="-7 9"><joint joint="j3" coef="1.5"/></fixed></tendon>
  <actuator>
    <position tendon="t" kp="100" kv="4"/>
    <position joint="j0" kp="100" kv="4" forcerange="-5 8"/>
    <position joint="j1" kp="100" kv="4"/>
    <velocity joint="j2" kv="10" gear="2" forcerange="-3 3"/>
  </actuator>
</mujoco>"""


def test_saturated_and_unsaturated_actuators_follow_mujoco():
    ctrl, strength = (
        np.float32([[2] * 4, [-2] * 4, [0.01] * 4, [0.04] * 4]),
        np.float32([1, 1, 1, 0.5]),
    )
    expected = []
    for row, factor in zip(ctrl, strength, strict=True):
        model = mujoco.MjModel.from_xml_string(SCENE)
        for name in (
            "actuator_gainprm",
            "actuator_biasprm",
            "actuator_forcerange",
            "jnt_actfrcrange",
        ):
            getattr(model, name)[:] *= factor
        data = mujoco.MjData(model)
        data.ctrl[:] = row
        mujoco.mj_step(model, data, 4)
        expected.append(data.qvel.copy())
    zeros = np.zeros((4, 4), np.float32)
    variation = Variation(zeros[:, 0], np.ones(4, np.float32), strength)
    engine = MjxEngine(mujoco.MjModel.from_xml_string(SCENE), 1)
    physics = PhysicsState(zeros, zeros, zeros[:, :0], zeros)
    physics, _ = engine.step(
        physics, PhysicsInput(ctrl, zeros[:, :3], np.ones(4, bool), variation), 4
    )
    np.testing.assert_allclose(physics.qvel, expected, atol=1e-5)
