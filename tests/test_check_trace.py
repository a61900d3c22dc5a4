"""The causes that `check --trace` names. Traces come from the independent plain loop."""

import copy
import re

import jax
import mujoco
import numpy as np
import plain_loop
import pytest
from test_description import make_humanoid_table, write_policy_directory

from recaudit import RecauditError, load_policy
from recaudit.check.trace import read_trace
from recaudit.check.trace_compare import compare_trace
from recaudit.policy.layout import make_term_rows
from recaudit.store.paths import get_bundled_path

COMMAND = (0.5, 0.2, -0.3)
TERMS = [
    {"kind": "angular_velocity", "site": "imu", "scale": 0.25},
    {"kind": "gravity"},
    {"kind": "command", "scale": [2, 2, 0.25]},
    {"kind": "joint_position"},
    {"kind": "joint_velocity", "scale": 0.05},
    {"kind": "last_action"},
    {"kind": "clock", "frequency_hz": 1.5, "offsets": [0, 0.5]},
]
WIDTH = 3 * 49
TABLE = make_humanoid_table(
    observation={"terms": TERMS, "history": 3},
    joints={"control": "pd", "kp": 60.0, "kd": 1.0, "torque_limit": 20.0},
    action={"scale": 0.25, "clip": [-1, 1]},
)
SITES = '<site name="chest" euler="0 0.2 0"/><site name="imu" euler="0 0 1"/>'
SCENE = re.sub("<site .*", "", get_bundled_path("humanoid.xml").read_text("utf-8"))
SCENE = SCENE.replace("<position name", '<motor gear="2" name')
SCENE = SCENE.replace("<freejoint", SITES + "<freejoint")
NAMES = TABLE["joints"]["names"]
SWAPPED = [NAMES[3], *NAMES[1:3], NAMES[0], *NAMES[4:]]


def write_modified_policy(directory, changes):
    """Write `TABLE` with `changes` applied. An integer key indexes the observation terms."""
    table = copy.deepcopy(TABLE)
    for section, keys in changes.items():
        (table["observation"]["terms"] if isinstance(section, int) else table)[section].update(keys)
    return write_policy_directory(directory, table, WIDTH, scene=SCENE)


def record_trace(directory, changes):
    return plain_loop.PlainLoop(write_modified_policy(directory, changes)).record(COMMAND, 30)


@pytest.fixture(scope="module")
def arrays(tmp_path_factory):
    return record_trace(tmp_path_factory.mktemp("recorded"), {})


def compare_arrays(directory, arrays, changes=None, command=None):
    np.savez(directory / "trace.npz", **arrays)
    policy = load_policy(write_modified_policy(directory, changes or {}))
    return compare_trace(policy, read_trace(directory / "trace.npz", policy, command))


def test_the_plain_loops_trace_matches_with_its_command_read_from_obs(tmp_path, arrays):
    result = compare_arrays(tmp_path, arrays)
    assert result.differences == []
    assert max(result.max_obs_error, result.max_action_error, result.step_error_rad) < 1e-5
    assert result.max_ctrl_error < 1e-4
    assert "[0.5, 0.2, -0.3]" in result.notes[0]


@pytest.mark.parametrize(
    ("changes", "where", "cause", "detail"),
    [
        ({4: {"scale": 1}}, "joint_velocity", "scale", "The trace has 0.05 times"),
        (
            {"joints": {"default": {"left_knee": 0.4}}},
            "joint_position",
            "default pose",
            "left_knee at 0.6, not 0.4.",
        ),
        (
            {"observation": {"order": "newest_first"}},
            "observation",
            "history",
            'reversed. Set observation.order = "oldest_first".',
        ),
        ({1: {"scale": -1}}, "gravity", "sign", "scale = 1"),
        ({2: {"scale": 1}}, "command", "scale", "scale = [2, 2, 0.25]"),
        ({0: {"site": "chest"}}, "angular_velocity", "frame", 'site = "imu"'),
        ({3: {"kind": "joint_velocity", "scale": 0.05}}, "joint_velocity", "order", "at 87:99"),
        ({5: {"lag": 1}}, "last_action", "history", "1 control step(s) newer"),
        ({6: {"frequency_hz": 1.2}}, "clock", "clock", "frequency_hz = 1.5 and offsets = [0, 0.5]"),
        ({"observation": {"stacking": "frame"}}, "observation", "history", 'stacking = "term"'),
        ({"observation": {"fill": "zeros"}}, "gravity", "history", 'fill = "copies"'),
        ({"joints": {"kd": 2.0}}, "ctrl", "gains", "kp 60 and kd 1 at left_hip_pitch"),
        ({"action": {"scale": 0.5}}, "ctrl", "scale", "0.5 times"),
    ],
)
def test_the_first_difference_names_the_cause(tmp_path, arrays, changes, where, cause, detail):
    first = compare_arrays(tmp_path, arrays, changes, COMMAND).differences[0]
    assert (first.where, first.cause) == (where, cause)
    assert detail in first.detail


def test_other_actions_for_the_same_obs_point_to_the_network(tmp_path, arrays):
    action = arrays["action"].copy()
    action[-1, 3] += 0.01
    required = {name: arrays[name] for name in ("qpos", "qvel", "obs")}
    result = compare_arrays(tmp_path, required | {"action": action})
    assert [(found.where, found.cause) for found in result.differences] == [("action", "network")]
    assert "left_knee first differs at step 29" in result.differences[0].detail
    assert (result.max_action_error, result.max_ctrl_error) == (pytest.approx(0.01, abs=1e-5), None)


def record_targets(directory, control, mode):
    """Return a trace of a MuJoCo loop with relative or velocity targets, and `last_action` lag 3."""
    kp, terms = (60.0 if mode == "relative" else 0.0), [{"kind": "last_action", "lag": 3}]
    table = make_humanoid_table(
        observation={"terms": terms},
        joints={"control": control, "kp": kp, "kd": 1.0},
        action={"scale": 0.25, "relative": mode == "relative", "filter": 0.5},
    )
    policy = load_policy(write_policy_directory(directory, table, 12, scene=SCENE))
    model = mujoco.MjModel.from_xml_string(SCENE)
    data, actions, target, rows = mujoco.MjData(model), [np.zeros(12)] * 4, np.zeros(12), []
    data.qpos[:] = model.key_qpos[0]
    predict = jax.jit(lambda obs: policy.network.apply(policy.network.weights, obs, np.zeros(0))[0])
    for _ in range(30):
        obs = actions[-4]
        actions.append(np.asarray(predict(obs)))
        target = 0.5 * target + 0.5 * 0.25 * actions[-1]
        qpos, qvel, torque = data.qpos.copy(), data.qvel.copy(), (kp or 1.0) * target
        setpoint = target + qpos[7:] if kp else target
        ctrl = (torque - qvel[6:]) / 2 if control == "pd" else setpoint
        rows.append((qpos, qvel, obs, actions[-1], ctrl))
        for _ in range(4):
            data.ctrl[:] = (torque - data.qvel[6:]) / 2
            mujoco.mj_step(model, data)
    names = ("qpos", "qvel", "obs", "action", "ctrl")
    np.savez(directory / "trace.npz", **dict(zip(names, zip(*rows, strict=True), strict=True)))
    return table


@pytest.mark.parametrize(
    ("control", "mode", "section", "changes", "cause"),
    [
        ("position", "relative", "action", {"scale": 0.5}, "scale"),
        ("position", "velocity", "action", {"scale": 0.5}, "scale"),
        ("pd", "relative", "action", {"relative": False}, "control"),
        ("pd", "relative", "joints", {"kp": 30.0}, "gains"),
        ("pd", "velocity", "action", {"scale": 0.5}, "scale"),
    ],
)
def test_relative_and_velocity_targets_with_an_action_lag(
    tmp_path, control, mode, section, changes, cause
):
    table = record_targets(tmp_path, control, mode)
    for overrides, expected in (({}, []), (changes, [("ctrl", cause)])):
        table[section] |= overrides
        policy = load_policy(write_policy_directory(tmp_path, table, 12, scene=SCENE))
        result = compare_trace(policy, read_trace(tmp_path / "trace.npz", policy, COMMAND))
        assert [(found.where, found.cause) for found in result.differences] == expected
    assert make_term_rows(policy)[0].source == "3 control step(s) before the last"


def test_actuators_in_another_order_are_no_fault(tmp_path):
    unlimited = {"joints": {"torque_limit": 1e6}}
    arrays = record_trace(tmp_path, unlimited)
    result = compare_arrays(
        tmp_path, arrays | {"ctrl": arrays["ctrl"][:, ::-1]}, unlimited, COMMAND
    )
    assert result.differences == []
    assert "another order" in result.notes[0]


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda a: {"obs": a["obs"]}, "lacks qpos, qvel, action"),
        (lambda a: a | {"obs": a["obs"][:, 1:]}, r"'obs' .* \(30, 146\).* \(30, 147\)"),
        (lambda a: a | {"qvel": a["qvel"] * np.nan}, "finite numbers"),
        (lambda a: a | {"action": a["action"].astype(object)}, "plain arrays"),
        (lambda a: {name: values[:2] for name, values in a.items()}, "2 control steps"),
    ],
)
def test_a_malformed_trace_is_rejected(tmp_path, arrays, corrupt, message):
    with pytest.raises(RecauditError, match=message):
        compare_arrays(tmp_path, corrupt(arrays))
