"""The simulated actuators, against a PD loop written out in Python on the untouched scene."""

import mujoco
import numpy as np
import pytest
from test_description import write_policy_directory

from recaudit import Compute, RecauditError, load_policy
from recaudit.rollout.runner import HostRunner

LEG = """<mujoco><option timestep="0.004" integrator="{integrator}" gravity="0 0 -1"/>
  <default><joint damping="0.3" armature="0.02" axis="0 1 0"/>
    <geom type="capsule" size="0.03" fromto="0 0 0 0.1 0 -0.3"/></default>
  <worldbody><body pos="0 0 2"><freejoint/><geom type="box" size="0.2" fromto="0 0 0 0 0 0.3"/>
    <body><joint name="hip"/><geom/>
      <body pos="0.1 0 -0.3"><joint name="knee" actuatorfrcrange="-3 2"/><geom/>
        <body pos="0.1 0 -0.3"><joint name="ankle"/><geom/>
  </body></body></body></body></worldbody><actuator>{actuators}</actuator>
  <keyframe><key name="rest" ctrl="{ctrl}"/></keyframe></mujoco>"""
MOTORS = """<motor joint="ankle"/><motor joint="knee" gear="-2"/>
  <motor joint="hip" gear="5" ctrlrange="-1 1" armature="0.002" damping="0.01"/>"""
SERVOS = """<position joint="ankle" kp="10" kv="0.2"/><position joint="knee" kp="30" kv="0.5"/>
  <position joint="hip" kp="40" kv="1" ctrlrange="-0.1 0.1"/>"""
KP, KD, LIMIT = np.array([40, 30, 10.0]), np.array([1, 0.5, 0.2]), np.array([99, 99, 1.5])
DEFAULT = np.array([0.2, -0.4, 0.3])
PD = {"control": "pd", "kp": KP.tolist(), "kd": KD.tolist(), "torque_limit": LIMIT.tolist()}
STEPS = 12


def make_leg(integrator, actuators):
    ctrl = "0 " * actuators.count("joint=")
    return LEG.format(integrator=integrator, actuators=actuators, ctrl=ctrl)


def load_leg(directory, scene, joints):
    """A policy that drives ankle and hip towards far targets, and holds the knee."""
    table = {
        "format": 1,
        "timing": {"control_s": 0.02},
        "start": {"pose": "scene"},
        "joints": {"names": ["hip", "knee", "ankle"], "default": DEFAULT.tolist(), **joints},
        "action": {"joints": ["ankle", "hip"], "scale": 0, "offset": [-1.0, 1.0]},
        "commands": {"forward": [0, 1]},
        "observation": {"terms": [{"kind": "gravity"}]},
    }
    return load_policy(write_policy_directory(directory, table, 3, outputs=2, scene=scene))


def run_runner(policy):
    runner = HostRunner.from_policy(policy, Compute(engine="mujoco", threads=1))
    return runner.run(runner.reset_envs(np.zeros((1, 3))).with_end_step(STEPS)).physics.qpos[0]


def run_plain_loop(scene, write):
    model = mujoco.MjModel.from_xml_string(scene)
    data, target = mujoco.MjData(model), np.array([1.0, DEFAULT[1], -1.0])
    for _ in range(STEPS * 5):
        torque = np.clip(KP * (target - data.qpos[7:]) - KD * data.qvel[6:], -LIMIT, LIMIT)
        write(data, target, torque)
        mujoco.mj_step(model, data)
    return data.qpos


def run_robot_model(policy):
    """The same steps as `simulated` in plain MuJoCo, which compiles nothing."""
    robot = policy.robot
    data = mujoco.MjData(robot.model)
    robot.actuators.step_towards(robot.model, data, np.array([1.0, DEFAULT[1], -1.0]), STEPS * 5)
    return data.qpos


def write_motors(data, target, torque):
    data.ctrl[:] = (torque / [5, -2, 1])[::-1]


@pytest.mark.parametrize(
    ("integrator", "explicit"), [("Euler", False), ("implicitfast", False), ("RK4", True)]
)
def test_a_pd_loop_equals_the_plain_one_with_saturation_gears_and_a_held_joint(
    tmp_path, integrator, explicit
):
    scene = make_leg(integrator, MOTORS)
    policy = load_leg(tmp_path, scene, PD)
    np.testing.assert_allclose(run_runner(policy), run_plain_loop(scene, write_motors), atol=1e-5)
    assert policy.robot.actuators.explicit == explicit


def test_position_actuators_keep_their_gains_and_bounds(tmp_path):
    scene = make_leg("implicitfast", SERVOS)
    expected = run_plain_loop(scene, lambda data, target, _: np.copyto(data.ctrl, target[::-1]))
    np.testing.assert_allclose(run_robot_model(load_leg(tmp_path, scene, {})), expected, atol=1e-9)


@pytest.mark.parametrize("actuators", ["", '<motor joint="knee"/>', SERVOS])
@pytest.mark.parametrize("integrator", ["Euler", "implicit"])
def test_a_pd_loop_is_the_same_whatever_actuators_the_scene_had(tmp_path, integrator, actuators):
    motor_xml = "".join(f'<motor joint="{name}"/>' for name in ("hip", "knee", "ankle"))
    expected = run_plain_loop(
        make_leg(integrator, motor_xml), lambda data, _, torque: np.copyto(data.ctrl, torque)
    )
    policy = load_leg(tmp_path, make_leg(integrator, actuators), PD)
    np.testing.assert_allclose(run_robot_model(policy), expected, atol=1e-9)


@pytest.mark.parametrize(
    ("actuators", "joints", "message"),
    [
        (MOTORS, {}, "joints.kp has no value for hip, ankle"),
        ('<intvelocity joint="hip" actrange="-1 1"/>', PD, "'hip' needs one <motor>"),
        ('<motor joint="hip"/><motor joint="hip"/>', PD, "'hip' needs one <motor>"),
    ],
)
def test_actuators_that_cannot_take_a_target_are_refused(tmp_path, actuators, joints, message):
    with pytest.raises(RecauditError, match=message):
        load_leg(tmp_path, make_leg("Euler", actuators), joints)
