"""Frames computed from `qpos` and `qvel`, against MuJoCo's own sensors."""

from pathlib import Path

import jax
import mujoco
import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from recaudit import RecauditError
from recaudit.policy.description import parse_description
from recaudit.policy.directory import EnvSpec
from recaudit.policy.terms import Reading
from recaudit.robot.kinematics import Kinematics
from recaudit.robot.scene import Scene

# The loose ball comes first, so that the robot's state does not begin at index 0.
ARM = """<mujoco><default><geom size="0.1"/></default><worldbody><site name="ground"/>
  <body pos="3 0 1"><freejoint/><geom/></body>
  <body name="base" pos="0 0 1"><freejoint/><geom pos="0.1 0.05 0"/>
    <site name="base"/><site name="imu" pos="0.1 0.2 -0.1" euler="10 20 30"/>
    <body pos="0 0.2 0.1" euler="30 0 40"><geom/>
      <joint name="a" axis="0 1 1" pos="0.05 0 0.1" ref="20"/><joint name="b" axis="1 0 0"/>
      <body pos="0.3 0 0" euler="0 50 0"><geom/>
        <joint name="c" type="slide" axis="1 1 0" ref="0.1"/>
        <site name="tip" pos="0.1 0 0.2" euler="180 0 45"/>
        <body pos="0 0.1 0.3" euler="5 0 9"><joint type="ball" pos="0 0.1 0"/><geom pos="0.1 0 0"/>
          <site name="rod" pos="0.2 0 0.1"/></body>
  </body></body></body></worldbody>
  <sensor><velocimeter name="linear" site="SITE"/><gyro name="angular" site="SITE"/>
    <framequat name="quat" objtype="site" objname="SITE"/>
    <subtreelinvel name="com" body="base"/></sensor></mujoco>"""
KINDS = ["linear_velocity", "angular_velocity", "gravity", "euler", "height", "orientation"]


def make_arm(site):
    """The arm observed at `site`, a random state of it, and MuJoCo's view of that state."""
    xml = ARM.replace("SITE", site or "base")
    table = {
        "format": 1,
        "timing": {"control_s": 0.02},
        "joints": {"names": ["c", "a", "b"], "default": 0, "kp": 1, "kd": 0},
        "action": {"scale": 1},
        "commands": {"forward": [0, 1]},
        "observation": {"terms": [{"kind": kind, "site": site} for kind in KINDS]},
    }
    env_spec = EnvSpec(parse_description(table, Path()), Scene(xml, {}))
    model, rng = mujoco.MjModel.from_xml_string(xml), np.random.default_rng(1)
    data = mujoco.MjData(model)
    data.qpos[:], data.qvel[:] = rng.normal(size=model.nq), rng.normal(size=model.nv)
    mujoco.mj_normalizeQuat(model, data.qpos)
    mujoco.mj_forward(model, data)
    return env_spec, Reading(data.qpos, data.qvel, np.zeros(3), np.zeros((2, 3)), 0.0), data


@pytest.mark.parametrize("site", [None, "imu", "tip", "rod"])
def test_terms_at_a_site_equal_mujocos_sensors(site):
    env_spec, reading, data = make_arm(site)
    obs, frame = (
        np.asarray(jax.jit(env_spec.observer.observe_initial)(reading)),
        data.site(site or "base"),
    )
    turn = Rotation.from_matrix(frame.xmat.reshape(3, 3))
    expected = [
        *data.sensor("linear").data,
        *data.sensor("angular").data,
        *turn.inv().apply([0, 0, -1]),
        *turn.as_euler("xyz"),
        frame.xpos[2],
        *data.sensor("quat").data,
    ]
    np.testing.assert_allclose(obs, expected, atol=1e-5)


def test_the_centre_of_mass_equals_mujocos():
    env_spec, reading, data = make_arm(None)
    centre = jax.jit(lambda qpos, qvel: Kinematics(env_spec.robot, qpos, qvel).compute_com())
    pos, vel = centre(reading.qpos, reading.qvel)
    np.testing.assert_allclose(pos, data.body("base").subtree_com, atol=1e-5)
    np.testing.assert_allclose(vel, data.sensor("com").data, atol=1e-5)


def test_a_site_that_is_not_on_the_robot_is_refused():
    with pytest.raises(RecauditError, match="not on the robot"):
        make_arm("ground")
