"""Every config key is applied, harmless or refused, and each framework's conventions hold."""

import functools
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from importing_inputs import (
    BREADTH_FIRST,
    DEPTH_FIRST,
    JOINTS,
    METADATA,
    compute_observation,
    import_and_load,
    make_deploy,
    make_isaac_env,
    make_legged_gym,
    map_joints,
    write_config,
    write_network,
    write_robot,
)
from numpy.testing import assert_allclose

from recaudit import RecauditError, import_policy

KEYFRAME = '<keyframe><key name="home"/></keyframe>'
VELOCIMETER = '<sensor><velocimeter name="imu_lin_vel" site="imu"/></sensor>'
TERM_DEFAULTS = {"clip": None, "scale": None, "history_length": 0, "flatten_history_dim": True}
TERM_DEFAULTS |= {"delay_min_lag": 0, "delay_max_lag": 0, "delay_hold_prob": 0.0}


def make_mjlab_env():
    """Return an env.yaml of 10 inputs with the default-valued keys of mjlab 1.6."""
    options = TERM_DEFAULTS | {"noise": {"n_min": -1}, "delay_per_env": True}
    options |= {"delay_update_period": 0, "delay_per_env_phase": True}
    entity = {
        "name": "robot",
        "joint_names": None,
        "joint_ids": slice(None),
        "site_ids": slice(None),
    }
    params = {
        "base_lin_vel": {},
        "generated_commands": {"command_name": "twist"},
        "joint_pos_rel": {"biased": True, "asset_cfg": entity | {"preserve_order": False}},
    }
    terms = {name: {"func": f"mdp.{name}", "params": p, **options} for name, p in params.items()}
    group = {"terms": terms, "concatenate_terms": True, "concatenate_dim": -1}
    group |= {"enable_corruption": True, "history_length": None, "nan_policy": "disabled"}
    motor = {"target_names_expr": (".*",), "transmission_type": ["joint"], "frictionloss": None}
    motor |= {"stiffness": 50.0, "damping": 1.0, "effort_limit": float("inf"), "delay_max_lag": 0}
    action = {"entity_name": "robot", "actuator_names": (".*",), "scale": 0.25, "offset": 0.0}
    action |= {"transmission_type": ["joint"], "preserve_order": False, "use_default_offset": True}
    command = make_isaac_env()["commands"]["base_velocity"] | {
        "entity_name": "robot",
        "viz": {"scale": 1},
    }
    start = {"pos": (0, 0, 0.5), "joint_pos": {".*": 0.0}}
    return {
        "decimation": 4,
        "sim": {"mujoco": {"timestep": 0.005}},
        "scene": {
            "entities": {"robot": {"init_state": start, "articulation": {"actuators": [motor]}}}
        },
        "observations": {"actor": group},
        "actions": {"joint_pos": action},
        "commands": {"twist": command | {"heading_command": True, "rel_forward_envs": 0.2}},
    }


def make_descriptors(stiffness=50.0):
    """Return IO descriptors of 4 inputs."""
    term = {"name": "joint_pos_rel", "full_path": "mdp.joint_pos_rel", "shape": [4]}
    term |= {"overloads": dict(TERM_DEFAULTS), "extras": {"modifiers": None, "units": "rad"}}
    action = {"full_path": "mdp.JointPositionAction", "scale": 0.5, "offset": 0.0, "shape": [4]}
    values = {"pos": 0.0, "stiffness": stiffness, "damping": 1.0}
    lists = {f"default_joint_{key}": [value] * 4 for key, value in values.items()}
    return {
        "actions": [action],
        "articulations": {"robot": {"joint_names": JOINTS, **lists}},
        "observations": {"policy": [term]},
        "scene": {"dt": 0.02, "physics_dt": 0.005},
    }


def make_player():
    scales = {f"{name}_scale": 0.25 for name in ("ang_vel", "dof_pos", "dof_vel", "action", "cmd")}
    lists = {"kps": [9] * 4, "kds": [1] * 4, "default_angles": [0] * 4}
    return {**lists, **scales, "control_dt": 0.02, "num_obs": 23, "num_actions": 4}


def make_booster_deploy():
    common = {"dt": 0.002, "stiffness": [9] * 4, "damping": [1] * 4, "default_qpos": [0] * 4}
    policy = {"num_actions": 4, "num_observations": 23, "gait_frequency": 1}
    policy["normalization"] = dict.fromkeys(("lin_vel", "ang_vel", "dof_pos", "dof_vel"), 1)
    return {"common": common, "policy": policy | {"control": {"action_scale": 1, "decimation": 10}}}


def make_playground():
    ranges = {"min": [-1, -0.5, -2], "max": [1.5, 0.5, 2], "zero_prob": [0.9, 0.2, 0.5]}
    return {"ctrl_dt": 0.02, "sim_dt": 0.004, "action_scale": 0.5, "command_config": ranges}


FORMATS = {
    "isaac": (make_isaac_env, 16, """observations.policy observations.policy.spin actions.joint_pos
        observations.policy.spin.params observations.policy.joint_vel.params.asset_cfg
        scene.robot.actuators.legs commands.base_velocity commands.base_velocity.ranges"""),
    "mjlab": (make_mjlab_env, 10, """observations.actor observations.actor.terms.base_lin_vel
        observations.actor.terms.joint_pos_rel.params actions.joint_pos commands.twist
        scene.entities.robot.articulation.actuators.0"""),
    "descriptors": (make_descriptors, 4, """actions.0 observations.policy.0
        observations.policy.0.overloads observations.policy.0.extras"""),
    "deploy": (make_deploy, 21, """. observations observations.last_action commands.base_velocity
        observations.base_ang_vel.params actions.JointPositionAction"""),
    "legged_gym": (make_legged_gym, 24, """control commands commands.ranges normalization
        normalization.obs_scales"""),
    "player": (make_player, 23, "."),
    "booster": (make_booster_deploy, 23, "common policy policy.control policy.normalization"),
    "playground": (make_playground, 28, ". command_config"),
}  # fmt: skip
"""Each format's config, its input width, and the paths of the tables whose keys are accounted for."""


def get_table(table, path):
    parts = [int(part) if part.isdigit() else part for part in path.split(".") if part]
    return functools.reduce(lambda node, part: node[part], parts, table)


def import_config(directory, table, input_width, scene=None, **overrides):
    scene = scene or write_robot(directory, "position", extra=KEYFRAME + VELOCIMETER)
    files = write_network(directory, input_width), scene, write_config(directory, table)
    return import_and_load(directory, *files, settings=overrides)


@pytest.mark.parametrize("name", FORMATS)
def test_an_unknown_key_is_refused_until_config_ignore_lists_it(tmp_path, name):
    make_config, input_width, paths = FORMATS[name]
    table = make_config()
    _, expected = import_config(tmp_path, table, input_width)
    keys = [f"{path}.gain_schedule".lstrip(".") for path in paths.split()]
    for path in paths.split():
        get_table(table, path)["gain_schedule"] = 2
    with pytest.raises(RecauditError, match=r"config\.ignore") as refusal:
        import_config(tmp_path, table, input_width)
    assert all(f"  {key} in config.yaml is 2" in str(refusal.value) for key in keys)
    _, policy = import_config(tmp_path, table, input_width, **{"config.ignore": keys})
    assert policy.fingerprint == expected.fingerprint


SCALARS = st.booleans() | st.integers(-9, 9) | st.floats(-9, 9) | st.text("abc_", min_size=1)


@settings(max_examples=100, deadline=None, derandomize=True, database=None)
@given(
    st.sampled_from([(name, path) for name in FORMATS for path in FORMATS[name][2].split()]),
    st.text("abcdefghij_", max_size=8).map(lambda text: f"new_{text}"),
    SCALARS | st.lists(SCALARS, min_size=1) | st.fixed_dictionaries({"alpha": SCALARS}),
)
def test_no_unknown_key_imports_silently(location, key, value):
    make_config, input_width, _ = FORMATS[location[0]]
    table = make_config()
    get_table(table, location[1])[key] = value
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        scene = write_robot(directory, "position", extra=KEYFRAME + VELOCIMETER)
        files = write_network(directory, input_width), scene, write_config(directory, table)
        try:
            message = " ".join(import_policy(*files, out=directory / "out").warnings)
            assert value == 0, "only false and 0 may import with a warning"
        except RecauditError as error:
            message = str(error)
    assert key in message


@pytest.mark.parametrize(
    ("ordering", "expected"),
    [(None, DEPTH_FIRST), ("physx", BREADTH_FIRST), ("mjwarp", DEPTH_FIRST), (JOINTS, JOINTS)],
)
def test_isaac_joint_ordering_overrides_the_back_end(tmp_path, ordering, expected):
    table = make_isaac_env()
    table["sim"]["physics"] = {"class_type": "isaaclab_newton:NewtonManager"}
    table["scene"]["robot"]["joint_ordering"] = ordering
    assert import_config(tmp_path, table, 16)[1].robot.driven_names == expected


def test_isaac_3_history_quaternion_slices_and_limits(tmp_path):
    table = make_isaac_env(attitude="root_quat_w", speed="base_lin_vel")
    group = table["observations"]["policy"]
    group |= {"history_length": 2, "history_order": "time", "history_newest_first": True}
    group["joint_pos"]["params"] = {"asset_cfg": {"joint_ids": "slice(None,2,None)"}}
    table["scene"]["robot"]["actuators"]["legs"] |= {
        "class_type": "actuator_pd:IdealPDActuator",
        "joint_effort_limit": 25,
        "actuator_effort_limit": {".*_hip": 20, ".*_knee": 40},
    }
    with pytest.raises(RecauditError, match=r"terms\.attitude\.select"):
        import_config(tmp_path, table, 34)
    table["sim"]["physics"] = None
    scene = write_robot(tmp_path, "position")
    scene.write_text(scene.read_text().replace('kv="1"', 'kv="1" ctrlrange="-.1 .1"'))
    _, policy = import_config(tmp_path, table, 34, scene)
    frame = [2, 2.5, 2.5, 0.5, 0.2, 0.4, 0.3, 0.1, 20, 40, 0, 0, 0, 1, 1, 2, 3]
    assert_allclose(compute_observation(policy), frame * 2, atol=1e-6)
    observation = policy.description.observation
    assert (observation.order, observation.terms[-1].point) == ("newest_first", "com")
    assert policy.robot.actuators.limits[:, 1].tolist() == [20, 20, 25, 25]
    assert not policy.robot.model.actuator_ctrllimited.any()


@pytest.mark.parametrize(
    ("path", "key", "value"),
    [
        ("observations.policy", "concatenate_terms", False),
        ("observations.policy.spin", "delay_min_lag", 2),
        ("observations.policy.spin", "tensor_processors", [{"func": "low_pass"}]),
        ("observations.policy.joint_pos", "flatten_history_dim", False),
        ("observations.policy.joint_vel.params.asset_cfg", "name", "box"),
    ],
)
def test_known_keys_that_cannot_be_applied_are_refused(tmp_path, path, key, value):
    table = make_isaac_env()
    get_table(table, path)[key] = value
    with pytest.raises(RecauditError, match=f"{path}.{key}"):
        import_config(tmp_path, table, 16)


def test_a_term_with_a_given_kind_keeps_its_joints_and_accounts_for_its_params(tmp_path):
    table = make_isaac_env(gyro="imu_ang_vel")
    group = table["observations"]["policy"]
    group["gyro"]["params"] = {"asset_cfg": {"name": "imu"}}
    group["joint_vel"]["func"] = "my_task:get_joint_speed"
    with pytest.raises(RecauditError, match=r"(?s)terms\.gyro\.site.*terms\.joint_vel\.kind"):
        import_config(tmp_path, table, 19)
    answers = {"terms.gyro.site": "imu", "terms.joint_vel.kind": "joint_velocity"}
    assert_allclose(
        compute_observation(import_config(tmp_path, table, 19, **answers)[1])[-5:],
        [20, 40, 4, 5, 6],
    )
    group["joint_vel"]["params"]["cutoff_hz"] = 5
    with pytest.raises(RecauditError, match=r"params\.cutoff_hz"):
        import_config(tmp_path, table, 19, **answers)


def test_gains_that_a_file_omits_are_not_taken_from_the_scene(tmp_path):
    with pytest.raises(RecauditError, match=r"joints\.kp.*explicit actuators"):
        import_config(tmp_path, make_descriptors(stiffness=0.0), 4)
    metadata = METADATA | {"joint_stiffness": "1,1,1,1", "joint_damping": "-0,-0,-0,-0"}
    files = write_network(tmp_path, 10, **metadata), write_robot(tmp_path, "position")
    with pytest.raises(RecauditError, match=r"joints\.kp.*Add env\.yaml"):
        import_and_load(tmp_path, *files)
    files = write_network(tmp_path, 10, **metadata | {"observation_names": ""}), files[1]
    actuators = import_and_load(tmp_path, *files, write_config(tmp_path, make_mjlab_env()))[
        1
    ].robot.actuators
    assert (actuators.kp.tolist(), actuators.kd.tolist()) == ([50] * 4, [1] * 4)


def test_mjlab_actions_root_velocity_and_curriculum(tmp_path):
    table = make_mjlab_env()
    action = table["actions"]["joint_pos"]
    action |= {"actuator_names": (".*knee", ".*hip"), "preserve_order": True}
    del action["use_default_offset"]
    stages = [{"step": 0, "ang_vel_z": (-2, 2)}, {"step": 9, "lin_vel_x": (-2, 3)}]
    table["curriculum"] = {"speed": {"params": {"velocity_stages": stages}}}
    _, policy = import_config(tmp_path, table, 10)
    assert (policy.robot.driven_names, policy.description.action.relative) == (JOINTS, True)
    assert_allclose(compute_observation(policy)[:3], [1, 2, 3])
    assert_allclose(policy.command_ranges, [[-2, 3], [-0.5, 0.5], [-2, 2]])


def test_deploy_gains_are_asked_for_where_the_two_orders_differ(tmp_path):
    def get_gains(motor_ids, **overrides):
        overrides["joints.names"] = "scene"
        _, policy = import_config(tmp_path, make_deploy(joint_ids_map=motor_ids), 21, **overrides)
        return policy.robot.actuators.kp.tolist()

    assert get_gains([0, 1, 4, 5]) == [10, 20, 30, 40]
    with pytest.raises(RecauditError, match=r"config\.gain_order"):
        get_gains([2, 3, 0, 1])
    assert get_gains([2, 3, 0, 1], **{"config.gain_order": "motor"}) == [30, 40, 10, 20]
    assert get_gains([2, 3, 0, 1], **{"config.gain_order": "policy"}) == [10, 20, 30, 40]


def test_motor_numbers_count_actuators_outside_the_robot(tmp_path):
    spare = (
        '<worldbody><body pos="0 0 9"><joint name="spare"/><geom size=".01"/></body></worldbody>'
    )
    scene = write_robot(tmp_path, order=[*JOINTS[:2], "spare", *JOINTS[2:]], extra=spare)
    table = make_deploy(joint_ids_map=[0, 1, 3, 4], stiffness=[1, 2, 0, 3, 4], damping=[1] * 5)
    _, policy = import_config(tmp_path, table, 21, scene)
    assert map_joints(policy, policy.robot.actuators.kp) == dict(
        zip(JOINTS, [1, 2, 3, 4], strict=True)
    )


def test_playground_ranges_clock_and_action_lag(tmp_path):
    _, policy = import_config(tmp_path, make_playground(), 28)
    assert_allclose(policy.command_ranges, [[-1, 1.5], [-0.5, 0.5], [-2, 2]])
    assert_allclose(
        compute_observation(policy, command=(0, 0, 0))[-4:], [np.cos(np.pi)] * 2 + [0, 0]
    )
    assert policy.description.observation.terms[-2].lag == 1
    files = write_network(tmp_path, 28), tmp_path / "robot.xml"
    with pytest.raises(RecauditError, match=r"(?s)terms\.clock\.rest_below.*action\.scale"):
        import_and_load(tmp_path, *files, preset="playground-humanoid")


def test_sorted_gain_patterns_are_refused_where_their_order_matters(tmp_path):
    def sort_keys(node):
        return {k: sort_keys(node[k]) for k in sorted(node)} if isinstance(node, dict) else node

    table = make_legged_gym()
    table["control"] |= {"stiffness": {"left": 9, "hip": 20, "knee": 30}, "damping": {"_": 1}}
    _, policy = import_config(tmp_path, table, 24)
    assert policy.robot.actuators.kp.tolist() == [20, 30, 20, 30]
    with pytest.raises(RecauditError, match=r"joints\.kp.*sort_keys=False"):
        import_config(tmp_path, sort_keys(table), 24)


def test_a_stated_width_must_match_the_network(tmp_path):
    with pytest.raises(RecauditError, match=r"num_obs in config.yaml is 23. The network has 24"):
        import_config(tmp_path, make_player(), 24)


def test_gains_are_required_only_for_driven_or_observed_joints(tmp_path):
    table, hips = make_descriptors(), ["right_hip", "left_hip"]
    table["articulations"]["robot"]["default_joint_stiffness"] = [50, 0, 50, 0]
    table["actions"][0] |= {"joint_names": hips, "shape": [2]}
    scene = write_robot(tmp_path)
    with pytest.raises(RecauditError, match="PD gain of right_knee, left_knee"):
        import_and_load(
            tmp_path, write_network(tmp_path, 4, 2), scene, write_config(tmp_path, table)
        )
    table["observations"]["policy"][0]["joint_names"] = hips
    files = write_network(tmp_path, 2, 2), scene, write_config(tmp_path, table)
    result, policy = import_and_load(tmp_path, *files)
    assert any("inertia" in warning and "left_knee" in warning for warning in result.warnings)
    assert policy.robot.actuators.kp[::2].tolist() == [50, 50]
    assert policy.robot.actuators.kp.min() > 0


@pytest.mark.parametrize(
    ("actuator", "is_effort"), [({"damping": 2.0}, False), ({"gear": 1.0}, True)]
)
def test_mjlab_velocity_and_effort_actions_follow_from_their_actuators(
    tmp_path, actuator, is_effort
):
    table, knees = make_mjlab_env(), ["right_knee", "left_knee"]
    actuators = table["scene"]["entities"]["robot"]["articulation"]["actuators"]
    actuators[0]["target_names_expr"] = table["actions"]["joint_pos"]["actuator_names"] = [".*_hip"]
    actuators.append({"target_names_expr": [".*_knee"], **actuator})
    offset_flag = {} if is_effort else {"use_default_offset": True}
    table["actions"]["wheels"] = {"actuator_names": [".*_knee"], "scale": 5.0, **offset_flag}
    files = write_network(tmp_path, 10), write_robot(tmp_path), write_config(tmp_path, table)
    description = import_and_load(tmp_path, *files)[1].description
    assert description.action.joints == ["right_hip", "left_hip", *knees]
    assert description.action.torque_joints == (knees if is_effort else None)
    assert [description.joints.kp[name] for name in knees] == [0, 0]
