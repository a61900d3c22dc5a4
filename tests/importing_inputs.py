"""Small robots, networks and configs for the import tests."""

from pathlib import Path

import numpy as np
import onnx
import yaml

from recaudit import import_policy, load_policy
from recaudit.networks.write import build_mlp_model
from recaudit.policy.terms import Reading

# The right leg comes first, so that the MJCF's order is none of the Isaac simulators'.
JOINTS = ["right_hip", "right_knee", "left_hip", "left_knee"]
BREADTH_FIRST = ["left_hip", "right_hip", "left_knee", "right_knee"]
DEPTH_FIRST = ["left_hip", "left_knee", "right_hip", "right_knee"]

_LEG = """
<body pos="0 {y} 0"><joint name="{side}_hip" axis="0 1 0"/>
  <geom name="{side}_thigh" type="capsule" size=".03" fromto="0 0 0 0 0 -.2"/>
  <body pos="0 0 -.2"><joint name="{side}_knee" axis="0 1 0"/>
    <geom name="{side}_foot" size=".05" pos="0 0 -.2"/></body></body>"""


def write_robot(directory: Path, actuator="motor", *, order=JOINTS, extra="", height=0.46) -> Path:
    """Write a scene, or a bare robot if `actuator` is None. The standing height is 0.45 m."""
    options = {"motor": 'ctrlrange="-30 30"', "position": 'kp="40" kv="1"', None: ""}[actuator]
    actuators = "".join(f'<{actuator} joint="{name}" {options}/>' for name in order if actuator)
    floor = '<geom name="ground" type="plane" size="0 0 1"/>' if actuator else ""
    legs = _LEG.format(side="right", y=-0.1) + _LEG.format(side="left", y=0.1)
    path = directory / "robot.xml"
    path.write_text(
        f'<mujoco><worldbody>{floor}<body name="base" pos="0 0 {height}"><freejoint/>'
        f'<geom size=".08"/><site name="imu" pos=".1 0 0"/>{legs}</body></worldbody>\n'
        f"<actuator>{actuators}</actuator>{extra}</mujoco>\n"
    )
    return path


def write_network(directory: Path, inputs: int, outputs: int = 4, **metadata: str) -> Path:
    kernel = np.random.default_rng(0).normal(size=(inputs, outputs))
    model = build_mlp_model([(kernel, np.zeros(outputs))], activation="elu")
    onnx.helper.set_model_props(model, metadata)
    onnx.save(model, directory / "policy.onnx")
    return directory / "policy.onnx"


def write_config(directory: Path, table: dict, name: str = "config.yaml") -> Path:
    """Dump `table` as training scripts do, so that tuples and slices get `!!python` tags."""
    (directory / name).write_text(yaml.dump(table, sort_keys=False))
    return directory / name


def import_and_load(directory: Path, *files, **options):
    """Return the import result and the policy loaded from its directory."""
    out = directory / f"out{len(list(directory.glob('out*')))}"
    result = import_policy(*files, out=out, **options)
    return result, load_policy(out, options.get("terms"))


def map_joints(policy, values) -> dict[str, float]:
    return dict(zip(policy.robot.joint_names, np.asarray(values).tolist(), strict=True))


def compute_observation(policy, command=(0.5, 0.2, 0.4), time_s=0.0) -> np.ndarray:
    """Return the first observation of an upright robot with joints, in MJCF order, at 0.1 to
    0.4 rad and 10 to 40 rad/s. The base moves at (1, 2, 3) and turns at (4, 5, 6)."""
    qpos = np.array([0, 0, 0.5, 1, 0, 0, 0, 0.1, 0.2, 0.3, 0.4])
    qvel = np.array([1.0, 2, 3, 4, 5, 6, 10, 20, 30, 40])
    actions = np.zeros((2, len(policy.robot.driven)))
    return np.asarray(
        policy.observer.observe_initial(Reading(qpos, qvel, np.array(command), actions, time_s))
    )


def make_deploy(**changes) -> dict:
    """Return a Unitree deploy.yaml of 21 inputs, for a policy in breadth-first order."""
    sizes = {"base_ang_vel": 3, "projected_gravity": 3, "velocity_commands": 3}
    sizes |= {"joint_pos_rel": 4, "joint_vel_rel": 4, "last_action": 4}
    pose = [0.1, -0.1, 0.3, 0.2]
    action = {"clip": None, "scale": [0.25] * 4, "offset": pose, "joint_ids": slice(None)}
    ranges = {"lin_vel_x": [-0.5, 1.0], "lin_vel_y": [-0.3, 0.3], "ang_vel_z": [-0.2, 0.2]}
    return {
        "joint_ids_map": [2, 0, 3, 1],
        "step_dt": 0.02,
        "stiffness": [10.0, 20.0, 30.0, 40.0],
        "damping": [1.0, 2.0, 3.0, 4.0],
        "default_joint_pos": list(pose),
        "commands": {"base_velocity": {"ranges": ranges}},
        "actions": {"JointPositionAction": action},
        "observations": {
            name: {"params": {}, "clip": None, "scale": [1.0] * size, "history_length": 1}
            for name, size in sizes.items()
        },
    } | changes


METADATA = {
    "joint_names": ",".join(JOINTS),
    "joint_stiffness": "10.004,20.000,30.000,40.000",
    "joint_damping": "1.000,2.000,3.000,4.000",
    "default_joint_pos": "-0.100,0.200,0.100,0.300",
    "action_scale": "0.25",
    "command_names": "twist",
    "observation_names": "base_ang_vel,projected_gravity,command,joint_pos,joint_vel,actions",
}


def make_isaac_env(**terms) -> dict:
    def make_term(function, **options):
        return {"func": f"isaaclab.envs.mdp.observations:{function}", "params": {}, **options}

    actuators = {
        "class_type": "isaaclab.actuators.actuator_pd:ImplicitActuator",
        "joint_names_expr": [".*_hip", ".*_knee"],
        "stiffness": {".*_hip": 100.0, ".*_knee": 150.0},
        "damping": 2.0,
        "armature": 0.01,
        "effort_limit": None,
        "effort_limit_sim": 88,
    }
    action = {
        "class_type": "isaaclab.envs.mdp.actions.joint_actions:JointPositionAction",
        "joint_names": [".*"],
        "scale": 0.5,
        "clip": {".*_knee": (-1.0, 1.0)},
        "use_default_offset": True,
    }
    knees = {"joint_names": ["right_knee", "left_knee"], "joint_ids": slice(None)}
    group = {
        "history_length": None,
        "spin": make_term("base_ang_vel", clip=(-5.0, 5.0), scale=0.5),
        "base_lin_vel": None,
        "velocity_commands": make_term("generated_commands"),
        "joint_pos": make_term("joint_pos", history_length=2),
        "joint_vel": make_term(
            "joint_vel_rel", params={"asset_cfg": knees | {"preserve_order": True}}
        ),
    }
    ranges = {"lin_vel_x": (0.0, 1.0), "lin_vel_y": (-0.5, 0.5), "ang_vel_z": (-1.0, 1.0)}
    start = {"pos": (0.0, 0.0, 0.5), "joint_pos": {".*_knee": 0.3}}
    return {
        "sim": {"dt": 0.005},
        "decimation": 4,
        "scene": {"robot": {"init_state": start, "actuators": {"legs": actuators}}},
        "observations": {"policy": group | {name: make_term(f) for name, f in terms.items()}},
        "actions": {"joint_pos": action},
        "commands": {"base_velocity": {"ranges": ranges}},
    }


def make_legged_gym(**changes) -> dict:
    scales = {"lin_vel": 2.0, "ang_vel": 0.5, "dof_pos": 1.0, "dof_vel": 0.1}
    gains = {"stiffness": {"hip": 20.0, "knee": 30.0}, "damping": {"_": 0.5, "left_knee": 0.7}}
    return {
        "init_state": {"pos": [0, 0, 0.5], "default_joint_angles": dict.fromkeys(JOINTS, 0.1)},
        "control": {"control_type": "P", **gains, "action_scale": 0.25, "decimation": 4},
        "sim": {"dt": "5e-3"},
        "commands": {"ranges": {"lin_vel_x": [0, 2], "lin_vel_y": [0, 0], "ang_vel_yaw": [-1, 1]}},
        "normalization": {"obs_scales": scales, "clip_observations": 3.5, "clip_actions": 100.0},
    } | changes
