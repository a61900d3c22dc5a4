"""The sensor terms and `last_target`, against a plain MuJoCo loop with the scene's own sensors."""

from pathlib import Path
from types import SimpleNamespace

import jax
import mujoco
import numpy as np
import pytest

from recaudit import RecauditError
from recaudit.arrays import select_rows
from recaudit.check.trace import Trace, make_readings, replay_obs
from recaudit.engines.config import Compute
from recaudit.engines.factory import make_engine
from recaudit.policy.description import parse_description
from recaudit.policy.directory import EnvSpec
from recaudit.policy.layout import make_term_rows
from recaudit.policy.sensor_replay import complete_reading
from recaudit.policy.terms import Reading
from recaudit.records.audit import AuditFolder, Records, Snapshots
from recaudit.robot.scene import Scene
from recaudit.rollout.runner import HostRunner
from recaudit.store.keys import flatten_tree

# The visual geom is discarded, which shifts the ids of the others. The left foot has no named geom.
HOPPER = """<mujoco><option timestep="0.004"/><default><joint type="slide" axis="0 0 1"/></default>
  <worldbody><geom name="floor" type="plane" size="5 5 1"/>
  <body name="base" pos="0 0 0.37" euler="2 0 30"><freejoint/>
    <geom size="0.02" contype="0" conaffinity="0" mass="0"/>
    <geom size="0.1" pos="0 0.01 0.05"/><site name="origin"/><site name="com" pos="0 0.01 0.05"/>
    <site name="imu" pos="0.05 0.02 0.1" euler="10 20 30"/>
    <body name="left" pos="0 0.15 -0.3"><joint name="a"/>
      <geom size="0.05" pos="0.1 0 0"/><geom size="0.05" pos="-0.1 0 0"/></body>
    <body name="right" pos="0 -0.15 -0.3"><joint name="b"/>
      <geom name="sole" type="capsule" size="0.05" fromto="0.1 0 0 -0.1 0 0"/></body>
  </body></worldbody>
  <actuator><motor joint="a"/><motor joint="b"/></actuator>
  <sensor><accelerometer site="imu" cutoff="12"/><accelerometer site="origin"/>
    <accelerometer site="com"/>
    <contact body1="left" geom2="floor"/><contact body1="right" geom2="floor"/>
    <contact geom1="sole" geom2="floor"/>
    <contact body1="right" data="force" reduce="netforce"/>
    <contact body1="left" data="force" reduce="netforce"/></sensor></mujoco>"""
STEPS, KP, KD, DEFAULT, SCALE, THRESHOLD_N = 40, 2000.0, 20.0, np.array([0.01, -0.01]), 0.03, 40
TERMS = [
    {"kind": "accelerometer", "site": "imu"},
    {"kind": "accelerometer"},
    {"kind": "accelerometer", "point": "com"},
    {"kind": "foot_contact"},
    {"kind": "foot_contact", "geoms": ["sole"]},
    {"kind": "foot_contact", "bodies": ["right", "left"], "threshold_n": THRESHOLD_N},
    {"kind": "last_target"},
    {"kind": "last_target", "joints": ["b"], "relative": True},
]
ACTIONS = np.sin(np.arange(STEPS)[:, None] * np.array([0.7, 0.5])).astype(np.float32)


class ScriptedController:
    params, initial_state = None, np.zeros(0, np.float32)

    def act(self, params, env_state, unkicked):
        return jax.numpy.asarray(ACTIONS)[env_state.step], env_state.memory


def make_env_spec(terms=TERMS, xml=HOPPER, **commands):
    table = {
        "format": 1,
        "timing": {"control_s": 0.02},
        "joints": {
            "names": ["a", "b"],
            "control": "pd",
            "default": DEFAULT.tolist(),
            "kp": KP,
            "kd": KD,
        },
        "action": {"scale": SCALE},
        "commands": {"forward": [0, 1], **commands},
        "fall": {"height_share": 0, "tilt_deg": 180},
        "observation": {"terms": terms},
    }
    return EnvSpec(parse_description(table, Path()), Scene(xml, {}))


def record_plain_loop(xml=HOPPER):
    model = mujoco.MjModel.from_xml_string(xml)
    data, target, rows = mujoco.MjData(model), DEFAULT, []
    data.qpos[7:] = DEFAULT
    mujoco.mj_forward(model, data)
    for action in ACTIONS:
        acceleration, found, force = np.split(data.sensordata, [9, 12])
        is_loaded = np.linalg.norm(force.reshape(2, 3), axis=1) > THRESHOLD_N
        obs = np.r_[acceleration, found > 0, is_loaded, target, target[1] - DEFAULT[1]]
        rows.append((data.qpos.copy(), data.qvel.copy(), obs))
        target = DEFAULT + SCALE * action
        for _ in range(5):
            data.ctrl[:] = KP * (target - data.qpos[7:]) - KD * data.qvel[6:]
            mujoco.mj_step(model, data)
    qpos, qvel, obs = map(np.array, zip(*rows, strict=True))
    return Trace(qpos=qpos, qvel=qvel, obs=obs, action=ACTIONS, ctrl=None, command=None)


@pytest.fixture(scope="module")
def runner():
    return HostRunner(make_env_spec(), ScriptedController(), Compute(engine="mujoco", threads=1))


def test_observations_equal_those_of_a_plain_loop(runner):
    expected, states = record_plain_loop().obs, runner.reset_envs(np.zeros((1, 3)))
    assert np.ptp(expected[:, 9:14], axis=0).all()
    assert (expected[:, 13] != expected[:, 9]).any(), "the threshold has no effect"
    assert np.abs(expected[:, :3]).max() == 12
    obs = [runner.run(states.with_end_step(0)).obs[0]]
    for step in range(1, STEPS):
        states = runner.run(states.with_end_step(step))
        obs.append(states.obs[0])
    np.testing.assert_allclose(obs, expected, atol=2e-3)


def test_a_stored_state_continues_exactly_through_a_kick(runner, tmp_path):
    start = runner.reset_envs(np.zeros((1, 3)))
    start.pushes.step[:, 0], start.pushes.vector_w[:, 0] = 12, 0.2
    half, zero = runner.run(start.with_end_step(12)), np.zeros(1, int)
    directory = AuditFolder(SimpleNamespace(path=tmp_path, settings={}))
    directory.write_chunk(range(1), Records(Snapshots(zero, zero, half), *[zero] * 8))
    restored = directory.read_chunk(range(1)).snapshots.env_state
    assert restored.physics.sensordata.any()
    np.testing.assert_equal(
        flatten_tree(runner.run(restored.with_end_step(20))),
        flatten_tree(runner.run(start.with_end_step(20))),
    )


def test_recorded_states_give_the_observations_of_the_loop(runner):
    trace, env_spec, robot = record_plain_loop(), runner.env_spec, runner.robot
    readings = make_readings(robot, trace, np.zeros((STEPS, 3)))
    np.testing.assert_allclose(replay_obs(env_spec, readings), trace.obs, atol=1e-4)

    row = select_rows(readings, 20)
    complete = jax.jit(lambda *args: complete_reading(robot, *args))
    traced = complete(Reading(*row[:5]), row.target, trace.qpos[19], trace.qvel[19])
    np.testing.assert_allclose(traced.sensordata, row.sensordata, atol=1e-2)
    with pytest.raises(RecauditError, match=r"accelerometer term needs Reading\.sensordata"):
        env_spec.observer.observe_initial(Reading(*row[:5]))


@pytest.mark.parametrize(
    ("term", "message"),
    [
        ({"kind": "foot_contact", "geoms": ["floor"]}, "colliding robot geom"),
        ({"kind": "foot_contact", "bodies": ["world"]}, "has no robot geom"),
        ({"kind": "foot_contact", "bodies": ["left"], "geoms": ["sole"]}, "not both"),
        ({"kind": "last_target", "joints": ["c"]}, "joint of the last_target term"),
    ],
)
def test_an_invalid_term_is_refused(term, message):
    with pytest.raises(RecauditError, match=message):
        make_env_spec([term])


def test_mjx_refuses_a_force_threshold(runner):
    with pytest.raises(RecauditError, match=r"mjx engine .* threshold_n"):
        make_engine(Compute(engine="mjx"), runner.robot.model, runner.robot.base)


def test_the_layout_names_feet_commands_and_inputs():
    terms = [*TERMS[3:6], TERMS[7], {"kind": "command", "input": "goal"}]
    rows = make_term_rows(make_env_spec(terms, height=[0.2, 0.4]))
    assert [row.source for row in rows] == [
        "left right",
        "sole",
        "right left, above 40 N",
        "listed joints, minus the default pose",
        "forward sideways yaw height, into input goal",
    ]
