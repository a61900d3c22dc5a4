"""Vendors' actuators and linkages, against a plain MuJoCo loop on the untouched scene."""

from types import SimpleNamespace

import mujoco
import numpy as np
import pytest

from recaudit import RecauditError
from recaudit.check.trace_control import compare_ctrl
from recaudit.importer.scene_info import SceneInfo
from recaudit.robot.config import RobotDescription
from recaudit.robot.robot import Robot
from recaudit.robot.scene import Scene

SCENE = """<mujoco><option timestep="0.002" integrator="{integrator}" gravity="0 0 -1"/>
  <default><joint damping="0.1" armature="0.02" axis="0 1 0"/>
    <geom size="0.05" pos="0.1 0 -0.1" contype="0" conaffinity="0"/></default>
  <worldbody><body pos="0 0 2"><freejoint/><geom size="0.2"/>
    <body name="foot"><joint name="pitch"/><joint name="roll" axis="1 0 0"/><geom/></body>
    <body name="crank"><joint name="a"/><geom/></body><body><joint name="b"/><geom/></body>
  </body></worldbody><actuator>{actuators}</actuator>{extra}
  <tendon><fixed name="sum"><joint joint="pitch" coef="1"/><joint joint="roll" coef="1"/></fixed>
    <fixed name="difference"><joint joint="pitch" coef="1"/><joint joint="roll" coef="-1"/></fixed>
    <fixed name="fingers"><joint joint="a" coef="0.5"/><joint joint="b" coef="0.5"/></fixed>
  </tendon></mujoco>"""
TARGET = np.array([0.9, -0.4])
DCMOTOR = 'dcmotor motorconst="0.5 0.5" resistance="1" '
TENDON_SERVOS = """<position tendon="sum" kp="20" kv="0.1" forcerange="-8 8"/>
  <position tendon="difference" kp="{}" kv="0.1" ctrlrange="-1 1"/>"""
TENDON_MOTORS = '<motor tendon="sum" gear="2" ctrlrange="-2 2"/><motor tendon="difference"/>'
CRANK_MOTORS = '<motor joint="a" name="crank"/><motor joint="b"/>'
GEARS = """<equality><joint joint1="pitch" joint2="a" polycoef="0.02 0.5 {} 0 0"/>
  <joint joint1="b" joint2="roll" polycoef="0 -3 0 0 0"/></equality>"""
LOOP = '<equality><connect body1="foot" body2="crank" anchor="0.1 0.1 0"/></equality>'
PD = {"control": "pd", "kp": 10, "kd": 0.2}


def make_xml(actuators, extra="", integrator="implicitfast"):
    return SCENE.format(actuators=actuators, extra=extra, integrator=integrator)


def make_actuators(*elements):
    return "".join(f'<{each} joint="{joint}"/>' for joint in ("pitch", "roll") for each in elements)


def make_robot(xml, joints=None, driven=None, **action):
    description = RobotDescription(
        timing={"control_s": 0.02},
        joints={"names": ["pitch", "roll"], "default": 0, **(joints or {})},
        action={"scale": 1, "joints": driven, **action},
    )
    return Robot(description, Scene(xml, {}))


def assert_same_trajectory(robot, xml, compute_ctrl, target=TARGET):
    model = mujoco.MjModel.from_xml_string(xml)
    expected, actual = mujoco.MjData(model), mujoco.MjData(robot.model)
    for _ in range(100):
        expected.ctrl[:] = compute_ctrl(expected)
        mujoco.mj_step(model, expected)
    robot.actuators.step_towards(robot.model, actual, target, 100)
    assert np.abs(expected.qpos[7:]).max() > 0.05
    np.testing.assert_allclose(actual.qpos, expected.qpos, atol=1e-8)


def compute_pd(data):
    return 10 * (TARGET - data.qpos[7:9]) - 0.2 * data.qvel[6:8]


@pytest.mark.parametrize("integrator", ["Euler", "implicitfast"])
@pytest.mark.parametrize(
    "elements",
    [
        [DCMOTOR + 'input="pos" controller="30 0 0.5"'],
        [DCMOTOR + 'input="pos vel ff" controller="30 0 0.5 0 0 8" saturation="3 0 0"'],
        ['pid kp="30" kv="0.5" forcerange="-3 3"'],
        ['position kp="30" forcerange="-3 3"', 'velocity kv="0.5" forcerange="-1 1"'],
    ],
)
def test_a_servo_variant_moves_as_in_its_scene(elements, integrator):
    xml = make_xml(make_actuators(*elements), integrator=integrator)
    robot, width = make_robot(xml), mujoco.MjModel.from_xml_string(xml).nu // 2
    assert (robot.actuators.kp.tolist(), robot.actuators.kd.tolist()) == ([30] * 2, [0.5] * 2)
    assert_same_trajectory(robot, xml, lambda _: np.kron(TARGET, np.eye(width)[0]))


@pytest.mark.parametrize("integrator", ["Euler", "implicitfast"])
def test_a_pd_loop_over_a_dc_motor_keeps_its_torque_speed_curve(integrator):
    motor = DCMOTOR + 'input="ff" controller="0 0 0 0 0 6"'
    xml = make_xml(make_actuators(motor), integrator=integrator)
    assert_same_trajectory(make_robot(xml, PD), xml, compute_pd)


@pytest.mark.parametrize("options", ['input="voltage"', 'input="pos" controller="30 1 0"'])
def test_a_dc_motor_with_a_voltage_input_or_a_state_is_refused(options):
    with pytest.raises(RecauditError, match=r"Joint 'pitch' needs .* has actuator 0"):
        make_robot(make_xml(make_actuators(DCMOTOR + options)), PD)


@pytest.mark.parametrize(("kp", "joints"), [(20, {"kp": 40}), (5, {})])
def test_tendon_servos_get_the_tendon_lengths_of_the_targets(kp, joints):
    xml = make_xml(TENDON_SERVOS.format(kp))
    robot = make_robot(xml, joints)
    assert robot.model.nu == 2
    assert SceneInfo(Scene(xml, {})).servos == ["pitch", "roll"]
    assert_same_trajectory(robot, xml, lambda _: [0.5, 1.3])


@pytest.mark.parametrize(
    ("actuators", "joints", "ctrl"),
    [(TENDON_SERVOS.format(20), {}, [0.5, 1.3]), (TENDON_MOTORS, PD, [1.25, 6.5])],
)
def test_a_trace_holds_the_ctrl_of_the_tendon_actuators(actuators, joints, ctrl):
    robot = make_robot(make_xml(actuators), joints)
    control = SimpleNamespace(control=joints.get("control", "position"))
    policy = SimpleNamespace(robot=robot, description=SimpleNamespace(joints=control))
    trace = SimpleNamespace(qpos=robot.start_qpos[None], qvel=np.zeros((1, robot.model.nv)))
    assert compare_ctrl(policy, trace, np.array([ctrl]), TARGET[None])[1] is None
    assert compare_ctrl(policy, trace, 0.1 * np.array([ctrl]), TARGET[None])[1] is not None


def test_other_joint_gains_are_mapped_to_tendon_servos_only_if_that_is_exact():
    xml = make_xml(TENDON_SERVOS.format(20))
    np.testing.assert_allclose(make_robot(xml, {"kp": 60}).model.actuator_gainprm[:, 0], 30)
    with pytest.raises(RecauditError, match=r"tendon 'sum'.*joints.control"):
        make_robot(xml, {"kp": [60, 20]})
    assert make_robot(xml, {"kp": [60, 20], "control": "pd"}).actuators.explicit


def test_tendon_motors_exert_the_joint_torques():
    def compute_ctrl(data):
        pitch, roll = compute_pd(data)
        return (pitch + roll) / 4, (pitch - roll) / 2

    xml = make_xml(TENDON_MOTORS)
    assert_same_trajectory(make_robot(xml, PD), xml, compute_ctrl)


@pytest.mark.parametrize("held", [[], ["a", "b"]])
def test_motors_behind_linear_equalities_exert_the_joint_torques(held):
    xml = make_xml(CRANK_MOTORS, GEARS.format(0))
    robot = make_robot(xml, PD | {"names": ["pitch", "roll", *held]}, driven=["pitch", "roll"])
    target = np.append(TARGET, [0.0] * len(held))
    assert_same_trajectory(robot, xml, lambda data: compute_pd(data) * [0.5, -1 / 3], target)


def test_servos_behind_linear_equalities_get_the_angles_of_their_own_joints():
    xml = make_xml('<position joint="a" kp="9"/><position joint="b" kp="9"/>', GEARS.format(0))
    assert_same_trajectory(make_robot(xml), xml, lambda _: [(0.9 - 0.02) / 0.5, 1.2])


@pytest.mark.parametrize("extra", [LOOP, GEARS.format(0.1)])
def test_a_nonlinear_linkage_to_a_driven_joint_is_refused(extra):
    with pytest.raises(RecauditError, match=r"drives pitch.*actuator 'crank'.*no exact linear map"):
        make_robot(make_xml(CRANK_MOTORS, extra), PD)


def test_an_observed_joint_of_a_closed_chain_gets_no_servo():
    xml = make_xml('<motor joint="a"/>', LOOP)
    robot = make_robot(xml, PD | {"names": ["a", "pitch"]}, driven=["a"])
    assert_same_trajectory(robot, xml, lambda data: 10 * (0.9 - data.qpos[9]) - 0.2 * data.qvel[8])


@pytest.mark.parametrize(
    ("transmission", "held"),
    [('tendon="fingers"', []), ('tendon="fingers"', ["a", "b"]), ('joint="a"', ["a"])],
)
def test_a_gripper_with_coupled_fingers_holds_its_pose(transmission, held):
    gripper = f'<general {transmission} biastype="affine" gainprm="0.3" biasprm="0 -100 -1"/>'
    coupling = '<equality><joint joint1="b" joint2="a"/></equality>'
    xml = make_xml(make_actuators('position kp="30"') + gripper, coupling)
    robot = make_robot(xml, {"names": ["pitch", "roll", *held]}, driven=["pitch", "roll"])
    target = np.append(TARGET, [0.0] * len(held))
    assert_same_trajectory(robot, xml, lambda _: [*TARGET, 0], target)


@pytest.mark.parametrize("control", ["position", "pd"])
def test_a_torque_joint_gets_its_scaled_action_within_the_motor_range(control):
    xml = make_xml(make_actuators('motor gear="2" ctrlrange="-0.3 0.3"'))
    robot = make_robot(
        xml, PD | {"control": control, "default": 0.3}, torque_joints=["pitch", "roll"]
    )
    target = np.asarray(robot.compute_target(TARGET, robot.default_target), float)
    np.testing.assert_allclose(target, TARGET, rtol=1e-6)
    assert_same_trajectory(robot, xml, lambda _: TARGET / 2)


def test_max_rate_bounds_the_change_of_a_target_per_control_step():
    robot = make_robot(make_xml(""), PD, max_rate={"pitch": 5})
    target = robot.compute_target(TARGET, np.array([0.2, 0.2]))
    np.testing.assert_allclose(target, [0.3, -0.4], rtol=1e-6)
