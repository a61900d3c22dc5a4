"""The walk test: command axes, explanations of failures, and what audits and workflows do with it."""

import numpy as np
import onnx
import pytest
from support import cli, edited_copy
from test_description import make_humanoid_table, write_policy_directory

from recaudit import AuditConfig, Compute, RecauditError, load_policy, run_audit, write_report
from recaudit.rollout.runner import HostRunner
from recaudit.scenarios.diagnosis import explain_fall, measure_clearance
from recaudit.scenarios.steering import classify_axes, plan_sweeps
from recaudit.scenarios.walking import LIKELY_CAUSES, evaluate_walk_episodes

RANGES = np.array([[-0.5, 1.0], [-0.4, 0.4], [-0.8, 0.8]])
SLOW_RANGES = np.array([[-0.15, 0.15], [-0.1, 0.1], [-0.2, 0.2]])
TINY_AUDIT = {"snapshots": 2, "branches": 1, "horizon_s": 0.2, "push": (0, 0), "probe": (0, 0)}


@pytest.fixture(scope="module")
def runner(walker):
    return HostRunner.from_policy(walker, Compute())


def judge_response(runner, respond, ranges=RANGES, stays_up=lambda command: True):
    """Judge a robot whose mean velocity under each command is `respond(command)`."""
    commands, sweeps = plan_sweeps(ranges)
    velocity = np.array([respond(command) for command in commands])
    end = runner.reset_envs(commands)._replace(
        step=np.full(len(commands), 500),
        status=np.array([int(not stays_up(command)) for command in commands]),
        odometer_b=10 * velocity[:, :2],
    )
    return evaluate_walk_episodes(runner, commands, sweeps, velocity, end)


@pytest.mark.parametrize("ranges", [RANGES, np.array([[0.6, 2.0], [0, 0], [-1, -0.2]])])
def test_commands_reach_both_ends_of_each_range_and_never_leave_it(ranges):
    commands, _ = plan_sweeps(ranges)
    np.testing.assert_array_equal(np.column_stack([commands.min(0), commands.max(0)]), ranges)


@pytest.mark.parametrize(
    ("respond", "ranges", "finding_count"),
    [
        (lambda c: 0.3 * c, RANGES, 3),
        (lambda c: c * [1, 1, c[0] != 0], RANGES, 0),  # turns only in motion
        (lambda c: c * (np.abs(c) > 0.6), RANGES, 1),  # a dead zone
        (lambda c: c * [1, 1, -0.05], RANGES, 1),  # noise on an axis without effect
        (lambda c: c - [0.1, 0, 0], SLOW_RANGES, 0),
        (lambda c: 0 * c, np.zeros((3, 2)), 0),
    ],
)
def test_weak_slow_and_stationary_policies_pass(runner, respond, ranges, finding_count):
    test = judge_response(runner, respond, ranges)
    assert (test.failure, len(test.findings)) == (None, finding_count)


@pytest.mark.parametrize(
    ("respond", "ranges", "expected"),
    [
        (lambda c: c * [-1, 1, 1], SLOW_RANGES, "forward command is reversed"),
        (lambda c: c * [1, -0.3, 1], RANGES, "sideways command is reversed"),
        (lambda c: c * [1, 1, -float(c[0] != 0)], SLOW_RANGES, "yaw command is reversed"),
        (lambda c: c[[0, 2, 1]], RANGES, "sideways command is swapped with the yaw axis"),
        (lambda c: c[[1, 0, 2]], RANGES * [[1], [0], [1]], "swapped with the sideways axis"),
        (lambda c: 0.1 * c, RANGES, "best speed was 0.10 m/s"),
    ],
)
def test_a_failure_names_what_was_observed(runner, respond, ranges, expected):
    test = judge_response(runner, respond, ranges)
    assert not test.walks
    assert expected in test.describe() and "Likely causes" not in test.describe()


def test_a_fall_fails_only_under_the_nominal_command_or_a_whole_axis(runner):
    def judge_falls(stays_up):
        return judge_response(runner, lambda command: command, stays_up=stays_up)

    [finding] = judge_falls(lambda command: command[0] < 1).findings
    assert "fell under the commands (forward, sideways, yaw) (1, 0, 0)" in finding
    assert "falls under yaw commands" in judge_falls(lambda command: command[2] == 0).failure
    assert judge_falls(lambda command: False).failure.endswith(LIKELY_CAUSES)


def test_the_gain_is_the_slope_between_the_ends_of_a_sweep():
    commands, sweeps = plan_sweeps(RANGES)
    axes = classify_axes(commands, commands * [0.9, 0.4, 1.2] + 0.1, commands[:, 0] < 9, sweeps)
    assert [axis.gain for axis in axes] == pytest.approx([0.9, 0.4, 1.2])


@pytest.mark.parametrize(
    ("changes", "clearance", "expected"),
    [
        ({"start": {"keyframe": "home", "height_m": 2.0}}, 1.27, "above the ground"),
        ({"start": {"keyframe": "home", "height_m": 0.4}}, -0.33, "inside the ground"),
        ({"fall": {"tilt_deg": 3}}, 0, "fall.tilt_deg is 3"),
    ],
)
def test_a_fall_is_explained_by_the_start_pose_or_fall_rule(tmp_path, changes, clearance, expected):
    policy = load_policy(write_policy_directory(tmp_path, make_humanoid_table() | changes, 50))
    assert measure_clearance(policy.robot) == pytest.approx(clearance, abs=0.03)
    assert expected in explain_fall(policy, 0.5)


def test_check_audit_and_run_all_refuse_a_reversed_yaw_command(tmp_path):
    term = 'kind = "command"'
    policy = edited_copy(tmp_path / "policy", "policy.toml", term, f"{term}, scale = [1, 1, -1]")
    checked = cli("check", policy)
    assert (checked.code, "the yaw command is reversed" in checked.stdout) == (1, True)
    for arguments in (("audit", "--command", 0, 0, 0), ("run", "--estimate"), ("harden",)):
        refused = cli(*arguments, policy, "--out", tmp_path / "out")
        assert (refused.code, "the yaw command is reversed" in refused.stderr) == (2, True)


def test_an_obstacle_explains_a_failed_walk_and_is_named_by_every_audit_output(tmp_path):
    barrier = '<geom name="barrier" type="box" pos="1.5 0 1" size="0.1 2 1"/>'
    pairs = "".join(f'<pair geom1="barrier" geom2="{side}_foot"/>' for side in ("left", "right"))
    additions = f"<worldbody>{barrier}</worldbody><contact>{pairs}"
    policy = edited_copy(tmp_path / "policy", "scene.xml", "<contact>", additions)
    with pytest.raises(RecauditError, match="touched an obstacle: 'barrier'") as refusal:
        run_audit(policy, AuditConfig(**TINY_AUDIT), out=tmp_path / "walking")
    assert "Likely causes" not in str(refusal.value)
    assert "--set mjcf.obstacles=remove" in str(refusal.value)

    result = run_audit(policy, AuditConfig(**TINY_AUDIT, command=(0, 0, 0)), out=tmp_path / "still")
    assert result.mean_recoverability == 1
    assert "barrier" in result.findings[0]
    assert "barrier" in write_report(result.path).page.read_text("utf-8")
    rescored = ("audit", "--states", result.path, "--out", tmp_path / "rescored")
    assert "barrier" in cli(*rescored).stdout
    assert cli(*rescored, "--json").json["findings"] == list(result.findings)


def test_run_refuses_a_network_without_trainable_weights_before_it_starts(tmp_path):
    policy = write_policy_directory(tmp_path, make_humanoid_table(), 50)
    graph = """<ir_version: 8, opset_import: ["": 17]>
        constant (float[1, 50] obs) => (float[1, 12] actions)
        <int64[1] start = {0}, int64[1] stop = {12}, int64[1] axis = {1}>
        { actions = Slice(obs, start, stop, axis) }"""
    onnx.save(onnx.parser.parse_model(graph), policy / "policy.onnx")
    refused = cli("run", policy, "--out", tmp_path / "out")
    assert (refused.code, "cannot be fine-tuned" in refused.stderr) == (2, True)
    assert not (tmp_path / "out").exists()
