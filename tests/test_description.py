"""`policy.toml`: accepted values, and the errors for invalid ones."""

import re
import shutil
import tomllib
from pathlib import Path

import numpy as np
import pytest
import tomli_w

from recaudit import RecauditError, load_policy
from recaudit.networks.write import build_mlp_model
from recaudit.policy.description import parse_description
from recaudit.policy.directory import EnvSpec
from recaudit.robot.joints import expand_per_joint
from recaudit.robot.scene import read_scene
from recaudit.store.paths import get_bundled_path


def make_humanoid_table(**sections):
    """Return the bundled humanoid's description, updated with the keys in `sections`."""
    table = tomllib.loads(get_bundled_path("walk.toml").read_text("utf-8")) | {"scene": "scene.xml"}
    return table | {name: table.get(name, {}) | keys for name, keys in sections.items()}


def make_humanoid(terms=None, **sections):
    description = parse_description(make_humanoid_table(**sections), Path("policy.toml"))
    return EnvSpec(description, read_scene(get_bundled_path("humanoid.xml")), terms)


def write_policy_directory(directory, table, inputs, outputs=12, scene=None):
    """Write a policy directory with a small random network."""
    rng = np.random.default_rng(0)
    layers = [
        (rng.normal(size=shape) / shape[0] ** 0.5, rng.normal(size=shape[1]) * 0.1)
        for shape in [(inputs, 16), (16, outputs)]
    ]
    directory.mkdir(parents=True, exist_ok=True)
    network = build_mlp_model(layers, activation="tanh")
    (directory / "policy.onnx").write_bytes(network.SerializeToString())
    (directory / "scene.xml").write_text(
        scene or get_bundled_path("humanoid.xml").read_text("utf-8"), "utf-8"
    )
    (directory / "policy.toml").write_text(tomli_w.dumps(table), "utf-8")
    return directory


@pytest.mark.parametrize(
    ("sections", "message"),
    [
        ({"action": {"scael": 1}}, "unknown key 'scael'; did you mean 'scale'"),
        ({"observation": {"terms": [{"kind": "clock"}]}}, "frequency_hz: is missing"),
        ({"observation": {"terms": [{"kind": "height_scan"}]}}, "'height_scan'.*'gravity'"),
        ({"observation": {"terms": [{"kind": "gravity", "site": "imu"}]}}, "Unknown site 'imu'"),
        ({"observation": {"terms": [{"kind": "gravity", "select": [3]}]}}, "stay below 3"),
        ({"observation": {"terms": [{"kind": "gravity", "scale": [1, 2]}]}}, "2 values. Give 3"),
        ({"commands": {"forward": [1, 0]}}, "commands.forward: the range .* is reversed"),
        ({"timing": {"control_s": 0.012}}, "no whole number of 0.005 s"),
        ({"timing": {"control_s": float("nan")}}, "timing.control_s"),
        ({"start": {"keyframe": "hom"}}, "Unknown keyframe 'hom'. Did you mean 'home'"),
        ({"joints": {"names": ["left_knee", "left_knee"]}}, "'left_knee' is listed twice"),
        ({"action": {"scale": True}}, "scale is or contains true or false"),
        ({"joints": {"kp": {"left_knee": True}}}, "joints.kp: contains true or false"),
        ({"joints": {"kp": {"left_knee": 0}}}, "both 0 for left_knee"),
        ({"joints": {"kp": [1, 2]}}, "joints.kp has 2 values for 12 joints"),
        ({"joints": {"kp": {"knee": 1}}}, "Unknown joint in joints.kp 'knee'"),
        ({"joints": {"kd": -1}}, "must not be negative"),
        ({"joints": {"armature": -1}}, "must not be negative"),
        ({"action": {"scale": {"left_.*": 1}}}, "no value for right_hip_pitch"),
        ({"action": {"target_min": 1, "target_max": 0}}, "lies above"),
    ],
)
def test_a_bad_description_is_rejected_with_its_cause(sections, message):
    with pytest.raises(RecauditError, match=message):
        make_humanoid(**sections)


@pytest.mark.parametrize(("value", "message"), [(2, "has format 2"), ("1", "string .* integer")])
def test_another_format_is_rejected(value, message):
    with pytest.raises(RecauditError, match=message):
        parse_description(make_humanoid_table() | {"format": value}, Path())


def test_a_name_overrides_a_pattern_and_a_later_pattern_an_earlier_one():
    table = {"left_knee": 1.0, ".*": 2.0, ".*_knee": 3.0}
    assert expand_per_joint("kp", table, ["left_knee", "right_knee", "hip"]).tolist() == [1, 3, 2]


def test_start_timing_and_armature_reach_the_model():
    robot = make_humanoid(
        start={"height_m": 0.9, "pose": "scene"},
        timing={"physics_s": 0.002},
        joints={"default": {"left_knee": 1.0}, "armature": {".*_knee": 0.5}},
    ).robot
    knee = robot.model.joint("left_knee")
    assert (robot.substeps, robot.model.opt.timestep, robot.start_height) == (10, 0.002, 0.9)
    assert (knee.armature[0], robot.model.joint("left_hip_yaw").armature[0]) == (0.5, 0.02)
    assert (robot.start_qpos[knee.qposadr[0]], robot.default_qpos[knee.qposadr[0]]) == (0.6, 1.0)


def test_targets_are_clipped_offset_bounded_and_filtered():
    action = {
        "joints": ["right_knee", "left_hip_roll"],
        "scale": [2.0, 0.5],
        "clip": [-1, 1],
        "offset": {"left_hip_roll": 0.1},
        "target_max": {"right_knee": 2.0},
        "filter": 0.25,
    }
    robot = make_humanoid(action=action).robot
    target = robot.compute_target(robot.clip_action(np.array([0.9, -3.0])), np.ones(12))
    raw = np.array([-0.3, 0.1 - 0.5, 0, 0.6, -0.3, 0, -0.3, 0, 0, 2.0, -0.3, 0])
    np.testing.assert_allclose(target, 0.25 + 0.75 * raw, atol=1e-6)


def test_a_description_round_trips_through_toml():
    observation = {"terms": [{"kind": "clock", "frequency_hz": 1 / 0.6, "offsets": [0, 0.5]}]}
    description = make_humanoid(observation=observation, action={"clip": [-1, 1]}).description
    assert parse_description(tomllib.loads(description.to_toml()), Path()) == description


def test_files_saved_on_windows_give_the_same_policy(tmp_path):
    directory = write_policy_directory(tmp_path, make_humanoid_table(), 50)
    clean = load_policy(directory).fingerprint
    for name in ("policy.toml", "scene.xml"):
        text = (directory / name).read_text("utf-8").replace("\n", " \t\r\n")
        (directory / name).write_bytes(f"\r\n{text}".encode("utf-8-sig"))
    assert load_policy(directory).fingerprint == clean


def test_a_saved_directory_works_after_a_move_and_without_its_sources(tmp_path):
    policy = load_policy(write_policy_directory(tmp_path / "source", make_humanoid_table(), 50))
    policy.save(tmp_path / "saved")
    shutil.rmtree(tmp_path / "source")
    moved = (tmp_path / "saved").rename(tmp_path / "moved [1] é")
    assert load_policy(moved).fingerprint == policy.fingerprint


def test_a_network_with_too_few_outputs_is_rejected(tmp_path):
    with pytest.raises(RecauditError, match="10 actions for 12 driven joints"):
        load_policy(write_policy_directory(tmp_path, make_humanoid_table(), 50, outputs=10))


def test_the_worked_example_in_the_docs_loads():
    page = (Path(__file__).parents[1] / "docs" / "policy-format.md").read_text("utf-8")
    example = tomllib.loads(re.findall(r"```toml\n(.*?)```", page, re.S)[0])
    env_spec = EnvSpec(
        parse_description(example, Path()), read_scene(get_bundled_path("humanoid.xml"))
    )
    assert (env_spec.observer.size, len(env_spec.robot.driven)) == (129, 10)
