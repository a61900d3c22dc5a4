"""Heights, the upright frame and the survey of a scene, on a small robot with hand-worked values."""

from pathlib import Path

import jax.numpy as jnp
import mujoco
import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from recaudit import RecauditError
from recaudit.importer.mjcf import remove_obstacles
from recaudit.policy.description import parse_description
from recaudit.robot.kinematics import Kinematics
from recaudit.robot.robot import Robot
from recaudit.robot.scene import Scene

SCENE = """<mujoco><option integrator="implicitfast" {option}/>
  <default><joint axis="0 1 0" armature="0.01"/><geom size="0.05"/></default>
  <worldbody>{floor}{world}<site name="hook" pos="0 0 3"/>
    <body name="base" {pose} {body}>{root}<frame {frame}>
      <site name="imu"/><geom name="trunk" size="0.1" mass="10"/>
      <body name="leg" pos="0 0 -0.2"><joint name="hip"/><geom pos="0 0 -0.75" mass="1"/></body>
      <body name="arm" pos="0 0.3 0"><joint name="shoulder"/><geom pos="0.2 0 0" mass="0.5"/></body>
    </frame></body>{after}</worldbody>
  <actuator><position joint="hip" kp="50"/>{actuators}</actuator>{extra}</mujoco>"""
PARTS = dict.fromkeys(["option", "world", "body", "frame", "after", "actuators", "extra"], "") | {
    "floor": '<geom name="floor" type="plane" size="1 1 1"/>',
    "pose": 'pos="0 0 1"',
    "root": "<freejoint/>",
}


def make_description(site=None, joints=None, action=None):
    table = {
        "format": 1,
        "timing": {"control_s": 0.02},
        "joints": {"names": ["hip"], "default": 0, **(joints or {})},
        "action": {"scale": 1, **(action or {})},
        "commands": {"forward": [0, 1]},
        "observation": {"terms": [{"kind": "gravity", "site": site}]},
    }
    return parse_description(table, Path())


def make_robot(description=None, **parts):
    return Robot(description or make_description(), Scene(SCENE.format(**PARTS | parts), {}))


def get_kinematics(robot, translation=(0, 0, 0), rotation=Rotation.identity()):
    qpos = robot.start_qpos.copy()
    qpos[:3] += translation
    qpos[3:7] = (rotation * Rotation.from_quat(qpos[3:7], scalar_first=True)).as_quat(
        scalar_first=True
    )
    return Kinematics(robot, jnp.asarray(qpos), jnp.zeros(robot.model.nv))


def step_robot(robot, target, step_count):
    """Step from the start state in plain MuJoCo, and return the MjData."""
    data = mujoco.MjData(robot.model)
    data.qpos[:] = robot.start_qpos
    robot.actuators.step_towards(robot.model, data, np.array(target), step_count)
    return data


def test_height_is_measured_above_a_lowered_and_sloped_plane():
    floor = '<geom type="plane" size="1 1 1" pos="0 0 -3" euler="0 10 0"/>'
    robot = make_robot(floor=floor, pose='pos="0 0 -2"')
    assert robot.start_height == pytest.approx(1)
    expected = 1 + 4 * np.tan(np.radians(10))
    assert get_kinematics(robot, (4, 2, 0)).height == pytest.approx(expected, abs=1e-5)


def test_height_is_measured_above_boxes_and_ignores_what_is_overhead():
    world = """<geom name="step" type="box" pos="2 0 0.1" size="0.5 1 0.1" rgba="0 0 0 0"/>
      <geom type="box" pos="0 0 4" size="9 9 0.1"/><geom type="box" pos="-2 0 2" size="0.5 1 0.1"/>
      <geom type="box" pos="4 0 0.1" size="0.5 1 0.1" contype="0" conaffinity="0"/>"""
    robot = make_robot(world=world)
    heights = [get_kinematics(robot, (x, 0, 0)).height for x in (0, 1.47, 1.53, -2, 4, 90)]
    np.testing.assert_allclose(heights, [1, 1, 0.8, 1, 1, 1], atol=1e-5)
    assert "obstacles, which affect every result: 'step', box at (0, 0, 4)" in robot.findings[0]


def test_height_is_measured_above_a_height_field():
    extra = '<asset><hfield name="h" nrow="2" ncol="2" elevation="0 1 0 1" size="5 5 2 1"/></asset>'
    robot = make_robot(floor='<geom type="hfield" hfield="h" pos="0 0 -1"/>', extra=extra)
    heights = [get_kinematics(robot, (x, 1, 0)).height for x in (0, 2, -4)]
    np.testing.assert_allclose(heights, [1, 0.6, 1.8], atol=0.005)


@pytest.mark.parametrize("angles", [(90, 0, 0), (0, 90, 0), (0, 0, 90), (8, 0, 0), (130, 40, -70)])
def test_tilt_and_heading_do_not_depend_on_the_base_frame(angles):
    turn = Rotation.from_euler("xyz", angles, degrees=True)
    quat, inverse = (" ".join(map(str, r.as_quat(scalar_first=True))) for r in (turn, turn.inv()))
    robot = make_robot(
        make_description("imu"), pose=f'pos="0 0 1" quat="{quat}"', frame=f'quat="{inverse}"'
    )
    upright = get_kinematics(robot, rotation=Rotation.from_euler("ZY", [0.7, 0.3])).upright
    np.testing.assert_allclose([upright.tilt, upright.euler[2]], [0.3, 0.7], atol=1e-5)


def test_a_base_with_its_origin_at_foot_level_is_measured_at_its_centre_of_mass():
    robot = make_robot(pose='pos="0 0 0"', frame='pos="0 0 1"')
    assert robot.start_height == pytest.approx(1)
    toppled = get_kinematics(robot, rotation=Rotation.from_euler("y", 60, degrees=True))
    assert toppled.height == pytest.approx(0.5, abs=1e-5)


TETHER = '<tendon><spatial name="band" {}><site site="hook"/><site site="imu"/></spatial></tendon>'
COUPLING = '<tendon><fixed name="rod"><joint joint="hip" coef="1"/></fixed></tendon>'


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ({"extra": '<equality><weld name="gantry" body1="leg"/></equality>'}, "equality 'gantry'"),
        ({"extra": '<equality><connect site1="imu" site2="hook"/></equality>'}, "equality 0"),
        ({"extra": TETHER.format('stiffness="100"')}, "tendon 'band'"),
        ({"extra": TETHER.format('range="0 2.1"')}, "tendon 'band'"),
        ({"body": 'gravcomp="1"'}, "gravcomp lifts body 'base'"),
        ({"root": '<joint type="free" damping="30"/>'}, "damping 30"),
        ({"option": 'gravity="1 0 -9"'}, "Gravity is"),
        ({"world": '<geom name="stand" type="box" pos="0.15 0 1" size="0.06 1 1"/>'}, "'stand'"),
        ({"actuators": '<motor name="jet" site="imu" gear="0 0 1"/>'}, "actuator 'jet'"),
        ({"actuators": '<adhesion body="leg" ctrlrange="0 1"/>'}, "actuator 1 .on a body"),
        ({"actuators": '<position tendon="rod"/>', "extra": COUPLING}, "tendon 'rod'"),
    ],
)
def test_support_and_unusable_actuators_are_refused_by_name(parts, message):
    with pytest.raises(RecauditError, match=message):
        make_robot(**parts)


@pytest.mark.parametrize(
    "parts",
    [
        {"extra": '<equality><weld body1="base" active="false"/></equality>'},
        {"extra": '<equality><joint joint1="shoulder" joint2="hip"/></equality>'},
        {"extra": TETHER.format("")},
        {"root": '<joint type="free" damping="0.05" frictionloss="0.2"/>'},
    ],
)
def test_what_does_not_support_the_robot_is_accepted(parts):
    assert make_robot(**parts).findings == []


@pytest.mark.parametrize("actuator", ['motor gear="3"', 'position kp="200" kv="2"'])
def test_an_unlisted_joint_holds_its_start_angle_and_an_outside_actuator_is_ignored(actuator):
    robot = make_robot(
        after='<body pos="5 0 9"><joint name="spare"/><geom contype="0" conaffinity="0"/></body>',
        actuators=f'<{actuator} name="arm" joint="shoulder"/><motor name="spare" joint="spare"/>',
    )
    data = mujoco.MjData(robot.model)
    data.joint("shoulder").qpos = 0.1
    robot.actuators.step_towards(robot.model, data, np.zeros(1), 100)
    assert abs(data.joint("shoulder").qpos[0]) < 0.02
    assert "hold the start pose: actuator 'arm'" in robot.findings[0]
    assert "control of 0: actuator 'spare'" in robot.findings[1]


@pytest.mark.parametrize("actuator", ['velocity kv="0.5"', "motor"])
def test_a_driven_joint_without_stiffness_takes_a_velocity_target(actuator):
    joints = {"names": ["hip", "shoulder"], "kp": {"shoulder": 0}, "kd": {"shoulder": 0.5}}
    robot = make_robot(
        make_description(joints=joints), actuators=f'<{actuator} joint="shoulder"/>', floor=""
    )
    data = step_robot(robot, [0.0, 3.0], 20)
    mujoco.mj_forward(robot.model, data)
    speed = data.joint("shoulder").qvel[0]
    assert speed > 0.5
    assert data.actuator_force[1] == pytest.approx(0.5 * (3 - speed))


def test_a_relative_target_gives_a_torque_that_does_not_depend_on_the_angle():
    robot = make_robot(make_description(joints={"default": 0.4}, action={"relative": True}))
    target = np.asarray(robot.compute_target(np.array([0.1]), robot.default_target))
    assert step_robot(robot, target, 3).actuator_force[0] == pytest.approx(50 * 0.1)


def test_removing_obstacles_leaves_the_floor_and_the_robot():
    world = """<geom type="box" pos="2 0 0" size="0.1 1 0.1"/>
      <replicate count="3" offset="1 0 0"><geom name="curb" pos="0 2 0"/></replicate>"""
    after = '<body pos="3 3 0.05"><freejoint/><geom name="ball"/></body>'
    scene = Scene(SCENE.format(**PARTS | {"world": world, "after": after}), {})

    def find_obstacles(named):
        robot = Robot(make_description(), named)
        return [robot.model.geom(geom).name for geom in robot.terrain.obstacles]

    assert len(find_obstacles(scene)) == 5
    robot = Robot(make_description(), remove_obstacles(scene, find_obstacles))
    assert robot.findings == []
    assert robot.model.geom(robot.terrain.floor).name == "floor"
    assert robot.mass == pytest.approx(11.5)
