"""rl_sar, humanoid-gym, Holosoma and LEAPP files, and velocity and effort actions."""

import json

import numpy as np
import onnx
import onnx.parser
import pytest
from importing_inputs import (
    BREADTH_FIRST,
    JOINTS,
    compute_observation,
    import_and_load,
    make_isaac_env,
    make_legged_gym,
    map_joints,
    write_config,
    write_network,
    write_robot,
)
from numpy.testing import assert_allclose

from recaudit import RecauditError
from recaudit.importer.draft import IncompleteImportError


def write_rl_sar(directory, **changes):
    base = {"dt": 0.005, "decimation": 4, "joint_names": JOINTS, "joint_mapping": [0, 1, 2, 3]}
    policy = {
        "observations": ["commands", "dof_pos"],
        "observations_history": [0, 1],
        "observations_history_priority": "time",
        "commands_scale": [2, 2, 0.25],
        "dof_pos_scale": 1.0,
        "joint_mapping": [2, 3, 0, 1],
        "wheel_indices": [1, 3],
        "default_dof_pos": [0.1, 0, -0.1, 0],
        "rl_kp": [20, 0, 30, 0],
        "rl_kd": [1, 1, 1, 1],
        "action_scale": [0.25, 5, 0.25, 5],
    }
    return (
        write_network(directory, 14),
        write_robot(directory),
        write_config(directory, {"robot/policy": policy | changes}),
        write_config(directory, {"robot": base}, "base.yaml"),
    )


def test_rl_sar_maps_joints_hides_wheel_angles_and_stacks_newest_first(tmp_path):
    _, policy = import_and_load(tmp_path, *write_rl_sar(tmp_path))
    assert_allclose(compute_observation(policy), [1, 0.4, 0.1, 0.2, 0, 0.2, 0] + [0] * 7, atol=1e-6)
    kp = map_joints(policy, policy.robot.actuators.kp)
    assert kp == {"left_hip": 20, "left_knee": 0, "right_hip": 30, "right_knee": 0}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"observations_history": [0, 2]}, "Only consecutive frames"),
        ({"rl_kp": [20, 5, 30, 0]}, "A wheel takes a velocity"),
        ({"rl_kp": [0, 0, 30, 0]}, "left_hip a position action and kp = 0"),
        ({"action_smoothing": 0.5}, "action_smoothing"),
    ],
)
def test_rl_sar_values_without_an_equivalent_are_refused(tmp_path, changes, message):
    with pytest.raises(RecauditError, match=message):
        import_and_load(tmp_path, *write_rl_sar(tmp_path, **changes))


def test_humanoid_gym_stacks_frames_oldest_first_from_zeros(tmp_path):
    env = {"frame_stack": 3, "num_single_obs": 23, "c_frame_stack": 3, "use_ref_actions": False}
    config = write_config(tmp_path, make_legged_gym(env=env, rewards={"cycle_time": 0.8}))
    _, policy = import_and_load(
        tmp_path, write_network(tmp_path, 69), write_robot(tmp_path), config
    )
    frame = [1, 0, 1, 0.4, 0.2, 0.2, 0.3, 0, 0.1, 3, 3.5, 1, 2, 0, 0, 0, 0, 2, 2.5, 3, 0, 0, 0]
    assert_allclose(compute_observation(policy, time_s=0.2), [0] * 46 + frame, atol=1e-6)


def test_holosoma_asks_for_what_its_metadata_omits_and_sorts_terms(tmp_path):
    ranges = {"lin_vel_x": [-1, 1], "lin_vel_y": [-1, 1], "ang_vel_yaw": [-1, 1]}
    metadata = {"dof_names": JOINTS, "kp": [40] * 4, "kd": [1] * 4, "command_ranges": ranges}
    texts = {key: json.dumps(value) for key, value in metadata.items()}
    files = write_network(tmp_path, 25, **texts), write_robot(tmp_path)
    settings = {"terms.angular_velocity.scale": 0.5, "terms.joint_velocity.scale": 0.1}
    settings |= {"joints.default": 0.0, "action.scale": 0.25}
    with pytest.raises(IncompleteImportError) as error:
        import_and_load(tmp_path, *files)
    assert {word.partition("=")[0] for word in error.value.arguments[1::2]} == set(settings)
    _, policy = import_and_load(tmp_path, *files, settings=settings)
    expected = [0] * 4 + [
        2,
        2.5,
        3,
        0.4,
        0.5,
        0.2,
        0,
        0,
        0.1,
        0.2,
        0.3,
        0.4,
        1,
        2,
        3,
        4,
        0,
        0,
        -1,
        1,
        -1,
    ]
    assert_allclose(compute_observation(policy, time_s=0.25), expected, atol=1e-6)


def write_leapp(directory):
    graph = """<ir_version: 9, opset_import: ["": 17]>
    walk (float[1,4] goal, float[1,4] quat, float[1,4] height_commands)
      => (float[1,4] target, float[1,4] memory, float[1,4] kp) {
        sum = Add(goal, quat)
        target = Add(sum, height_commands)
        memory = Identity(goal)
        kp = Constant<value = float[1,4] {11, 12, 13, 14}>()
    }"""
    onnx.save(onnx.parser.parse_model(graph), directory / "walk.onnx")
    header = {"walk/height_commands": {"dtype": "F32", "shape": [1, 4], "data_offsets": [0, 16]}}
    text, data = json.dumps(header).encode(), np.float32([1, 2, 3, 0.5]).tobytes()
    (directory / "state.safetensors").write_bytes(len(text).to_bytes(8, "little") + text + data)
    quaternion = {"isaaclab_connection": "state:robot:root_quat_w"}
    inputs = [
        {"name": "goal", "kind": "command/body/velocity", "shape": [1, 4]},
        {"name": "quat", "element_names": [["qx", "qy", "qz", "qw"]], **quaternion},
        {"name": "height_commands"},
    ]
    outputs = [
        {"name": "target", "kind": "target/joint/position", "element_names": [BREADTH_FIRST]},
        {"name": "memory"},
        {"name": "kp", "kind": "kp", "element_names": [BREADTH_FIRST]},
    ]
    robot = {
        "joint_names": JOINTS,
        "default_joint_pos": [0.1] * 4,
        "default_joint_damping": [1] * 4,
    }
    descriptor = {
        "models": {"walk": {"inputs": inputs, "outputs": outputs}},
        "pipeline": {
            "feedback_flow": {"walk/memory": ["walk/height_commands"]},
            "initial_values": "state.safetensors",
            "configs": {"frequency": 50},
        },
        "agile": {"articulations": {"robot": robot}},
    }
    return directory / "walk.onnx", write_robot(directory), write_config(directory, descriptor)


def test_leapp_gives_ports_state_and_gains_and_asks_for_a_further_command(tmp_path):
    files = write_leapp(tmp_path)
    with pytest.raises(IncompleteImportError) as error:
        import_and_load(tmp_path, *files)
    assert error.value.arguments == ["--set", "commands.height=[0.5, 0.5]"]
    _, policy = import_and_load(tmp_path, *files, settings={"commands.height": [0.4, 0.7]})
    observation = compute_observation(policy, command=(0.5, 0.2, 0.4, 0.6))
    assert_allclose(
        policy.network.run_sequence_in_runtime(observation[None]), [[1.5, 2.2, 3.4, 2.1]]
    )
    kp = map_joints(policy, policy.robot.actuators.kp)
    assert kp == dict(zip(BREADTH_FIRST, [11, 12, 13, 14], strict=True))
    (tmp_path / "state.safetensors").write_text("version https://git-lfs.github.com/spec/v1")
    with pytest.raises(RecauditError, match="is not a safetensors file"):
        import_and_load(tmp_path, *files)


def test_further_commands_keep_the_order_of_their_settings(tmp_path):
    terms = [{"kind": "command"}, {"kind": "constant", "values": [0.0] * 9}]
    settings = {"commands.pitch": [0, 1], "commands.height": [1, 2], "observation.terms": terms}
    _, policy = import_and_load(
        tmp_path, *write_rl_sar(tmp_path, observations_history=[]), settings=settings
    )
    assert policy.description.commands.further_names == ["pitch", "height"]


@pytest.mark.parametrize(("action_class", "damping"), [("Velocity", 2.0), ("Effort", 0.0)])
def test_isaac_lab_concatenates_position_and_other_actions(tmp_path, action_class, damping):
    table = make_isaac_env()
    table["actions"]["joint_pos"] |= {"joint_names": [".*_hip"], "clip": None}
    table["actions"]["wheels"] = {
        "class_type": f"joint_actions:Joint{action_class}Action",
        "joint_names": [".*_knee"],
        "scale": 5.0,
    }
    files = write_network(tmp_path, 16), write_robot(tmp_path)
    with pytest.raises(RecauditError, match=r"Action needs joints.k. = 0"):
        import_and_load(tmp_path, *files, write_config(tmp_path, table))
    gains = {
        "stiffness": {".*_hip": 100.0, ".*_knee": 0},
        "damping": {".*_hip": 1, ".*_knee": damping},
    }
    table["scene"]["robot"]["actuators"]["legs"] |= gains
    _, policy = import_and_load(tmp_path, *files, write_config(tmp_path, table))
    action = policy.description.action
    assert action.scale == dict(zip(BREADTH_FIRST, [0.5, 0.5, 5, 5], strict=True))
    assert action.torque_joints == (BREADTH_FIRST[2:] if action_class == "Effort" else None)
