"""Each publisher's format gives the wiring that its framework would use."""

import json

import mujoco
import numpy as np
import pytest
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

from recaudit import RecauditError


def test_deploy_yaml_lists_gains_by_motor_and_the_pose_in_policy_order(tmp_path):
    files = (
        write_network(tmp_path, 21),
        write_robot(tmp_path),
        write_config(tmp_path, make_deploy()),
    )
    _, policy = import_and_load(tmp_path, *files)
    assert policy.robot.driven_names == BREADTH_FIRST
    assert map_joints(policy, policy.robot.actuators.kp) == dict(
        zip(JOINTS, [10, 20, 30, 40], strict=True)
    )
    assert_allclose(
        compute_observation(policy)[9:17], [0.2, 0.2, 0.1, 0.0, 30, 10, 40, 20], atol=1e-6
    )


def test_motor_numbers_may_count_the_actuators(tmp_path):
    scene = write_robot(tmp_path, order=DEPTH_FIRST)
    numbered = write_config(tmp_path, make_deploy(joint_ids_map=[0, 2, 1, 3]))
    _, policy = import_and_load(tmp_path, write_network(tmp_path, 21), scene, numbered)
    assert policy.robot.driven_names == BREADTH_FIRST


def test_a_scene_that_lists_its_legs_unlike_the_robot_is_not_mirrored_silently(tmp_path):
    files = (
        write_network(tmp_path, 21),
        write_robot(tmp_path),
        write_config(tmp_path, make_deploy(joint_ids_map=[0, 2, 1, 3])),
    )
    with pytest.raises(RecauditError, match=r"joints.names.*Choices: breadth-first"):
        import_and_load(tmp_path, *files)
    _, policy = import_and_load(tmp_path, *files, settings={"joints.names": "breadth-first"})
    assert map_joints(policy, policy.robot.actuators.kp)["left_knee"] == 20


def test_deploy_yaml_can_stack_frames_and_scale_before_clipping(tmp_path):
    table = make_deploy()
    for term in table["observations"].values():
        term["history_length"] = 2
    table["observations"]["base_ang_vel"] |= {"scale": [0.5] * 3, "clip": [-2.25, 2.25]}
    table["observations"] |= {"use_gym_history": True, "scale_first": True}
    _, policy = import_and_load(
        tmp_path, write_network(tmp_path, 42), write_robot(tmp_path), write_config(tmp_path, table)
    )
    assert_allclose(
        compute_observation(policy).reshape(2, 21)[:, :6], [[2, 2.25, 2.25, 0, 0, -1]] * 2
    )


def test_metadata_alone_gives_scales_clips_and_history(tmp_path):
    extra = {
        "observation_terms_scale": "0.500,1.000,2.000;2.000;0.250,1.000,1.000,1.000",
        "observation_terms_clip": "-5.000;5.000" + ",-inf;inf" * 5,
        "observation_terms_history_length": "2.000" + ",0.000" * 5,
    }
    result, policy = import_and_load(
        tmp_path, write_network(tmp_path, 24, **METADATA, **extra), write_robot(tmp_path)
    )
    expected = [2, 2.5, 2.5] * 2 + [0, 0, -1, 1, 0.4, 0.1, 0.2, 0, 0.2, 0.1]
    assert_allclose(compute_observation(policy)[:16], expected, atol=1e-6)
    assert "timing.control_s" in [item.key for item in result.assumed]


def test_metadata_overrides_a_config_and_only_real_differences_are_reported(tmp_path):
    table = make_deploy(joint_ids_map=[0, 1, 2, 3], damping=[1.0, 2.0, 3.0, 9.0])
    table["default_joint_pos"] = table["actions"]["JointPositionAction"]["offset"] = [
        -0.1,
        0.2,
        0.1,
        0.3,
    ]
    files = (
        write_network(tmp_path, 21, **METADATA),
        write_robot(tmp_path),
        write_config(tmp_path, table),
    )
    result, policy = import_and_load(tmp_path, *files)
    assert (policy.robot.actuators.kp[0], policy.robot.actuators.kd[3]) == (10.004, 4)
    (warning,) = result.warnings
    assert "joints.kd" in warning and "left_knee" in warning


def test_a_clock_without_a_period_is_asked_for(tmp_path):
    names = METADATA["observation_names"] + ",phase"
    files = (
        write_network(tmp_path, 23, **METADATA | {"observation_names": names}),
        write_robot(tmp_path),
    )
    with pytest.raises(RecauditError, match=r"terms.clock.frequency_hz"):
        import_and_load(tmp_path, *files)
    _, policy = import_and_load(tmp_path, *files, settings={"terms.clock.frequency_hz": 2})
    assert_allclose(compute_observation(policy, time_s=0.125)[-2:], [1, 0], atol=1e-6)
    assert_allclose(compute_observation(policy, command=(0, 0, 0))[-2:], [0, 0])


def test_env_yaml_orders_joints_breadth_first_and_clips_before_scaling(tmp_path):
    agent = {"num_steps_per_env": 24, "algorithm": {"gamma": 0.99}, "clip_actions": 4.0}
    files = write_config(tmp_path, make_isaac_env()), write_config(tmp_path, agent, "agent.yaml")
    result, policy = import_and_load(
        tmp_path, write_network(tmp_path, 16), write_robot(tmp_path), *files
    )
    assert_allclose(
        compute_observation(policy),
        [2, 2.5, 2.5, 0.5, 0.2, 0.4, *[0.3, 0.1, 0.4, 0.2] * 2, 20, 40],
        1e-6,
    )
    target = policy.robot.compute_target(policy.robot.clip_action(np.full(4, 9.0)), np.zeros(4))
    assert map_joints(policy, target) == dict(zip(BREADTH_FIRST, [2, 2, 1, 1], strict=True))
    # A full scene keeps its own motors and time step, and the difference is reported.
    assert (policy.robot.actuators.limits.max(), policy.robot.substeps) == (30, 10)
    assert any("30 against 88" in warning for warning in result.warnings)


def test_a_bare_robot_gets_floor_and_motors_from_the_config(tmp_path):
    files = (
        write_network(tmp_path, 16),
        write_robot(tmp_path, None),
        write_config(tmp_path, make_isaac_env()),
    )
    model = import_and_load(tmp_path, *files)[1].robot.model
    assert model.geom("floor").type == mujoco.mjtGeom.mjGEOM_PLANE
    assert (model.opt.timestep, model.opt.integrator) == (
        0.005,
        mujoco.mjtIntegrator.mjINT_IMPLICITFAST,
    )
    assert_allclose(model.dof_armature[6:], 0.01)
    assert_allclose(model.actuator_forcerange, [[-88, 88]] * 4)
    assert_allclose(model.actuator_gainprm[:, 0], [100, 100, 150, 150])


def test_io_descriptors_name_the_order_and_env_yaml_adds_explicit_gains(tmp_path):
    def make_term(name, **more):
        overloads = {"clip": None, "scale": None, "history_length": 0} | more.pop("overloads", {})
        return {
            "full_path": f"isaaclab.envs.mdp.observations.{name}",
            "name": name,
            "overloads": overloads,
            **more,
        }

    pose = [0.0, 0.3, 0.0, 0.3]
    action = {
        "full_path": "mdp.JointPositionAction",
        "joint_names": JOINTS,
        "scale": 0.5,
        "offset": pose,
    }
    zeros = {f"default_joint_{key}": [0.0] * 4 for key in ("stiffness", "damping")}
    terms = [
        make_term("base_ang_vel", overloads={"clip": [-5, 5], "scale": 0.5}),
        make_term("generated_commands"),
        make_term("joint_pos", joint_names=JOINTS, overloads={"history_length": 2}),
        make_term("joint_vel_rel", joint_names=["right_knee", "left_knee"]),
    ]
    table = {
        "actions": [action],
        "articulations": {"robot": {"joint_names": JOINTS, "default_joint_pos": pose, **zeros}},
        "observations": {"policy": terms},
        "scene": {"dt": 0.02, "physics_dt": 0.005},
    }
    files = (
        write_network(tmp_path, 16),
        write_robot(tmp_path),
        write_config(tmp_path, table, "io.yaml"),
    )
    with pytest.raises(RecauditError, match=r"joints.kp"):
        import_and_load(tmp_path, *files)
    _, policy = import_and_load(tmp_path, write_config(tmp_path, make_isaac_env()), *files)
    assert_allclose(compute_observation(policy)[6:], [*[0.1, 0.2, 0.3, 0.4] * 2, 20, 40], 1e-6)
    assert_allclose(policy.robot.actuators.kp, [100, 150, 100, 150])


def test_mjlab_env_yaml_supplies_all_that_a_bare_robot_lacks(tmp_path):
    motor = {
        "target_names_expr": (".*",),
        "stiffness": 9.0,
        "damping": 1.0,
        "armature": 0.02,
        "effort_limit": 7.0,
    }
    contact = {
        "geom_names_expr": (".*_foot", "left_thigh"),
        "condim": {".*_foot": 4, ".*": 1},
        "friction": {".*_foot": (0.6,)},
    }
    start = {"pos": (0, 0, 0.5), "joint_pos": {".*knee": 0.3, ".*": 0.1}}
    entity = {
        "init_state": start,
        "articulation": {"actuators": (motor,)},
        "collisions": (contact,),
    }
    terms = {
        "base_lin_vel": {
            "func": "mdp.builtin_sensor",
            "params": {"sensor_name": "robot/imu_lin_vel"},
        },
        "joint_pos": {"func": "mjlab.envs.mdp.observations.joint_pos_rel"},
    }
    table = {
        "decimation": 4,
        "scene": {"entities": {"robot": entity}},
        "observations": {"actor": {"terms": terms}},
        "actions": {
            "joint_pos": {"actuator_names": (".*",), "scale": 0.25, "use_default_offset": True}
        },
        "sim": {"mujoco": {"timestep": 0.005, "integrator": "implicitfast", "iterations": 10}},
        "commands": make_isaac_env()["commands"],
    }
    scene = write_robot(
        tmp_path, None, extra='<sensor><velocimeter name="imu_lin_vel" site="imu"/></sensor>'
    )
    _, policy = import_and_load(
        tmp_path, write_network(tmp_path, 7), scene, write_config(tmp_path, table)
    )
    assert_allclose(compute_observation(policy), [1, 2.6, 2.5, 0, -0.1, 0.2, 0.1], atol=1e-6)
    model = policy.scene.make_spec().compile()
    assert (model.geom("left_foot").condim, model.geom("left_foot").friction[0]) == (4, 0.6)
    assert (model.geom("left_thigh").condim, model.geom("right_thigh").contype) == (1, 0)
    assert (model.opt.iterations, policy.robot.actuators.limits.max()) == (10, 7)


def test_a_legged_gym_config_takes_its_layout_from_the_width(tmp_path):
    files = write_robot(tmp_path), write_config(tmp_path, make_legged_gym())
    _, policy = import_and_load(tmp_path, write_network(tmp_path, 24), *files)
    base_terms = [2, 3.5, 3.5, 2, 2.5, 3, 0, 0, -1, 1, 0.4, 0.2]
    expected = [*base_terms, 0.2, 0.3, 0, 0.1, 3, 3.5, 1, 2, 0, 0, 0, 0]
    assert_allclose(compute_observation(policy), expected, atol=1e-6)
    assert map_joints(policy, policy.robot.actuators.kd) == dict.fromkeys(JOINTS, 0.5) | {
        "left_knee": 0.7
    }
    _, clocked = import_and_load(tmp_path, write_network(tmp_path, 23), *files)
    assert_allclose(compute_observation(clocked, time_s=0.2), [*expected[3:], 1, 0], atol=1e-6)


def test_playgrounds_config_picks_its_layout(tmp_path):
    table = {
        "ctrl_dt": 0.02,
        "sim_dt": 0.004,
        "action_scale": 0.3,
        "command_config": {"a": [2, 1, 1]},
    }
    (tmp_path / "config.json").write_text(json.dumps(table))
    extra = '<sensor><velocimeter site="imu"/></sensor><keyframe><key name="home"/></keyframe>'
    files = (
        write_network(tmp_path, 24),
        write_robot(tmp_path, "position", extra=extra),
        tmp_path / "config.json",
    )
    _, policy = import_and_load(tmp_path, *files)
    assert_allclose(
        compute_observation(policy)[[0, 1, 2, -3, -2, -1]], [1, 2.6, 2.5, 0.5, 0.2, 0.4], 1e-6
    )
    assert (policy.robot.substeps, policy.robot.action_scale[0], policy.command_ranges[0, 1]) == (
        5,
        0.3,
        2,
    )


def test_terms_out_of_scope_are_named(tmp_path):
    scene = write_robot(tmp_path)
    with pytest.raises(RecauditError, match=r"out of scope: ground \(height_scan\) needs a scan"):
        import_and_load(
            tmp_path,
            write_network(tmp_path, 203),
            scene,
            write_config(tmp_path, make_isaac_env(ground="height_scan")),
        )
    grid = {"measure_heights": True, "measured_points_x": [0, 1, 2], "measured_points_y": [0, 1]}
    with pytest.raises(RecauditError, match="out of scope: height_measurements"):
        import_and_load(
            tmp_path,
            write_network(tmp_path, 30),
            scene,
            write_config(tmp_path, make_legged_gym(terrain=grid)),
        )
    tracking = METADATA | {
        "command_names": "motion",
        "observation_names": "command,motion_anchor_ori_b",
    }
    with pytest.raises(
        RecauditError, match=r"command \(motion\) needs a reference motion; motion_"
    ):
        import_and_load(tmp_path, write_network(tmp_path, 14, **tracking), scene)


def test_an_unknown_term_is_refused_until_it_gets_a_function(tmp_path):
    files = (
        write_network(tmp_path, 17),
        write_robot(tmp_path),
        write_config(tmp_path, make_isaac_env(lift="my_lift")),
    )
    with pytest.raises(RecauditError, match=r"terms.lift.kind"):
        import_and_load(tmp_path, *files)
    settings = {"terms.lift": {"kind": "custom", "size": 1}}
    _, policy = import_and_load(
        tmp_path, *files, settings=settings, terms={"lift": lambda r: r.qvel[2:3]}
    )
    assert compute_observation(policy)[-1] == 3


def test_terms_that_lost_their_order_are_refused(tmp_path):
    table = make_deploy()
    table["observations"] = dict(sorted(table["observations"].items()))
    with pytest.raises(RecauditError, match="alphabetical order"):
        import_and_load(
            tmp_path,
            write_network(tmp_path, 21),
            write_robot(tmp_path),
            write_config(tmp_path, table),
        )


def test_actions_other_than_positions_are_refused(tmp_path):
    table = make_isaac_env()
    table["actions"]["joint_pos"]["class_type"] = "joint_actions:BinaryJointAction"
    with pytest.raises(RecauditError, match="BinaryJointAction"):
        import_and_load(
            tmp_path,
            write_network(tmp_path, 16),
            write_robot(tmp_path),
            write_config(tmp_path, table),
        )
