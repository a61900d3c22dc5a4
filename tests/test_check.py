"""`recaudit check` from the command line, and its findings about a scene."""

import json
import sys

import numpy as np
import onnx
import plain_loop
import pytest
from test_check_trace import NAMES, SWAPPED, record_trace, write_modified_policy
from test_description import make_humanoid_table, write_policy_directory

from recaudit import load_policy
from recaudit.cli.main import main
from recaudit.policy.layout import make_joint_rows
from recaudit.policy.mirror_findings import find_asymmetries, find_mirror_pairs
from recaudit.policy.scene_findings import find_metadata_conflicts, find_scene_conflicts
from recaudit.store.paths import get_bundled_path

HUMANOID = get_bundled_path("humanoid.xml").read_text("utf-8")


@pytest.fixture
def run_check(monkeypatch, capsys):
    def run_command(*arguments):
        monkeypatch.setattr(sys, "argv", ["recaudit", "check", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit_info:
            main()
        return exit_info.value.code, *capsys.readouterr()

    return run_command


@pytest.fixture(scope="module")
def trace(tmp_path_factory):
    directory = tmp_path_factory.mktemp("recorded")
    np.savez(directory / "trace.npz", **record_trace(directory, {}))
    return directory / "trace.npz"


def test_the_bundled_walker_walks_and_matches_the_plain_loop(run_check, tmp_path):
    arrays = plain_loop.PlainLoop(get_bundled_path("walker")).record((0.5, 0, 0.2), 50)
    np.savez(tmp_path / "trace.npz", command=[0.5, 0, 0.2], **arrays)
    code, out, _ = run_check("--trace", tmp_path / "trace.npz", "--json")
    result = json.loads(out)
    assert (code, result["walks"], result["differences"], result["findings"]) == (0, True, [], [])
    assert max(result["max_obs_error"], result["max_action_error"], result["network_error"]) < 1e-4
    assert result["tracking_error"] < 0.25
    assert [row["name"] for row in result["joints"]] == NAMES


def test_a_wiring_fault_is_named_first_and_exits_1(run_check, tmp_path, trace):
    changes = {"joints": {"names": SWAPPED}}
    line = "joint_position (order): left_knee and left_hip_pitch are swapped."
    code, out, _ = run_check(write_modified_policy(tmp_path, changes), "--trace", trace)
    assert code == 1
    assert out.partition("It differs from the trace.")[2].splitlines()[1].strip().startswith(line)


def test_a_policy_with_a_custom_term_that_falls_exits_1(run_check, tmp_path):
    terms = [{"kind": "custom", "name": "lift", "size": 1}]
    table = make_humanoid_table(observation={"terms": terms}, joints={"kp": 1.0})
    directory = write_policy_directory(tmp_path, table, 1)
    (tmp_path / "terms.py").write_text("def lift(reading):\n    return reading.qpos[2]\n")
    code, out, _ = run_check(directory, "--term", f"lift={tmp_path / 'terms.py'}:lift", "--json")
    result = json.loads(out)
    assert (code, result["walks"], result["walk"]["status"]) == (1, False, "fell")
    assert (result["max_obs_error"], result["max_action_error"]) == (None, None)


@pytest.mark.parametrize(
    ("file", "corrupt", "cause"),
    [
        (
            "policy.toml",
            lambda data: data.replace(b'"gravity"', b'"height"'),
            "input width is 50, but the observation terms give 48",
        ),
        (
            "scene.xml",
            lambda data: data.replace(
                b"<contact>", b'<asset><mesh file="foot.stl"/></asset><contact>'
            ),
            "foot.stl is missing",
        ),
        (
            "policy.toml",
            lambda data: data.replace(b'"left_knee"', b'"left_knee[/b]"'),
            "Unknown joint 'left_knee[/b]'. Did you mean 'left_knee'?",
        ),
        (
            "policy.toml",
            lambda data: data.replace(b"keyframe", b"keyfram"),
            "unknown key 'keyfram'; did you mean 'keyframe'?",
        ),
        ("policy.onnx", lambda data: data[: len(data) // 2], "policy.onnx is truncated"),
    ],
)
def test_bad_input_exits_2_with_the_cause(run_check, tmp_path, file, corrupt, cause):
    path = write_policy_directory(tmp_path, make_humanoid_table(), 50) / file
    path.write_bytes(corrupt(path.read_bytes()))
    code, out, err = run_check(tmp_path, "--json")
    assert (code, out) == (2, "")
    assert cause in err


def test_a_weak_right_ankle_is_reported_and_mirrored_signs_are_not(tmp_path):
    weak = 'joint="right_ankle_pitch" forcerange="-25 25"'
    scene = HUMANOID.replace('joint="right_ankle_pitch"', weak)
    default = {"left_hip_roll": 0.1, "right_hip_roll": -0.1}
    table = make_humanoid_table(joints={"default": default, "torque_limit": {".*ankle.*": 50}})
    policy = load_policy(write_policy_directory(tmp_path, table, 50, scene=scene))
    assert list(find_asymmetries(policy.robot, make_joint_rows(policy.robot))) == [
        "Left and right differ in torque limit: left_ankle_pitch 50 and right_ankle_pitch 25."
    ]
    (finding,) = find_scene_conflicts(policy)
    assert "the scene's limit applies: right_ankle_pitch 25 against 50." in finding


def test_sides_are_recognised_in_the_usual_names():
    pairs = [("Left_Hip", "Right_Hip"), ("FL_hip", "FR_hip"), ("RL_calf", "RR_calf")]
    pairs += [("LF_HAA", "RF_HAA"), ("leg_l1", "leg_r1"), ("LKnee", "RKnee"), ("knee_l", "knee_r")]
    assert find_mirror_pairs([*np.ravel(pairs), "lift", "rift"]) == pairs


def test_settings_that_override_the_scene_are_reported(tmp_path):
    joints = {"kp": {"left_knee": 80, "right_knee": 150.4}, "armature": {"left_knee": 0.1}}
    table = make_humanoid_table(joints=joints, timing={"physics_s": 0.002})
    gains, armature, step = find_scene_conflicts(
        load_policy(write_policy_directory(tmp_path, table, 50))
    )
    assert gains.endswith(": left_knee 150 against 80.")
    assert armature.endswith(": left_knee 0.02 against 0.1.")
    assert "0.005 s; policy.toml's 0.002 s" in step


def test_metadata_from_training_is_compared_by_joint_name(tmp_path):
    path = write_policy_directory(tmp_path, make_humanoid_table(), 50) / "policy.onnx"
    model = onnx.load(path)
    stiffness = "150,100,100,100,40,40,100,100,100,150,40,28.5"
    properties = {"joint_names": ",".join(SWAPPED), "joint_stiffness": stiffness}
    onnx.helper.set_model_props(model, properties | {"action_scale": "0.5"})
    onnx.save(model, path)
    policy = load_policy(tmp_path)
    order, gains = find_metadata_conflicts(policy.network.metadata, make_joint_rows(policy.robot))
    assert "left_knee in place of left_hip_pitch" in order
    assert gains.endswith("joint_stiffness than is used: right_ankle_roll 28.5 against 40.")


def test_the_plain_loop_survives_no_push_and_not_a_huge_one():
    def count_survivors(size):
        return plain_loop.survivors(
            get_bundled_path("walker"), 2, (size, size), (0, 0), processes=1
        )

    assert (count_survivors(0), count_survivors(20)) == (2, 0)
