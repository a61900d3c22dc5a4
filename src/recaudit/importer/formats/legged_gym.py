"""Configs in the style of legged_gym. They omit the observation layout, which is in code."""

from collections.abc import Sequence
from typing import Any

from recaudit.errors import RecauditError
from recaudit.importer.accounting import check_keys, check_width
from recaudit.importer.config import Config
from recaudit.importer.context import Context
from recaudit.importer.draft import Draft
from recaudit.importer.presets import PRESETS, find_presets
from recaudit.importer.term_names import make_ranges, read_ranges

_LAYOUTS = ("legged-gym", "legged-gym-imu", "unitree-rl-gym")
"""Their widths differ, so the network's input size selects one."""

_HARMLESS_PLAYER = (
    r"cmd_init|simulation_(dt|duration)|control_decimation|(policy|xml)_path|(msg|imu)_type"
    r"|low(cmd|state)_topic|leg_joint2motor_idx|weak_motor"
)
_HARMLESS_ENV = r"num_envs|num_privileged_obs|env_spacing|send_timeouts|episode_length_s|test"
_HARMLESS_ENV += r"|c_frame_stack|single_num_privileged_obs"  # humanoid-gym's critic
_HARMLESS_COMMANDS = (
    r"num_commands|resampling_time(_s)?|heading_command|max_curriculum|still_proportion"
    r"|update_rate|(lin|ang)_vel_(levels|(\w_)?resolution)|(episode_length|\w+_vel_\w+)_toler"
)
_HARMLESS_SCALES = "height_measurements|filter_weight|push_(force|torque)"
"""Booster Gym uses the last three for rewards and the critic only."""


def read_training(config: Config, context: Context) -> None:
    """Record a training config: `env`, `init_state`, `control` and `normalization`."""
    draft, control, normalization = context.draft, config["control"], config["normalization"]
    if control["control_type"].value not in (None, "P"):
        raise control["control_type"].make_error("P, for joint position targets")
    joints = context.assume_order("depth-first", "Isaac Gym lists joints depth first")
    physics_s = config["sim.dt"].to_positive()
    commands = config["commands.ranges"] or config["commands"]
    values: dict[str, Any] = {
        "timing.control_s": physics_s * control["decimation"].to_positive(),
        "training.physics_s": physics_s,
        "training.control": "pd",
        "start.height_m": config["init_state.pos"].to_floats(3)[2],
        "joints.default": _match_substrings(config["init_state.default_joint_angles"], joints),
        "joints.kp": _read_gains(control["stiffness"], "joints.kp", config, context),
        "joints.kd": _read_gains(control["damping"], "joints.kd", config, context),
        "training.use_ctrlrange": False,
        "action.scale": _read_action_scale(control["action_scale"], context),
        **read_ranges(commands, yaw="ang_vel_yaw"),
        **_read_normalization(normalization, draft),
    }
    if config["commands.curriculum"].to_bool():
        if bounds := config["commands.max_curriculum"].to_symmetric_bounds():
            values["commands.forward"] = bounds
        else:
            reason = f"the range that the curriculum of {config.file} reached."
            for key in read_ranges(commands, yaw="ang_vel_yaw"):
                draft.mark_missing(key, reason)
    if armature := config["asset.armature"]:
        values["training.armature"] = armature.map_joints(joints)
    if frequencies := config["commands.gait_frequency"]:
        rates = frequencies.to_floats()
        values["terms.clock"] = {"frequency_hz": sum(rates) / len(rates)}
        if len(set(rates)) > 1 and not draft.is_given("terms.clock"):
            draft.warn(
                f"Training drew the gait frequency from {min(rates):g} to {max(rates):g} Hz. The "
                "clock runs at the middle; terms.clock.frequency_hz changes it."
            )
    if period := config["rewards.cycle_time"]:
        values["terms.clock"] = {"frequency_hz": 1 / period.to_positive()}
    draft.record(config.file, values)
    for key, factor in control.items():
        if "reduction" in key and control[key].to_float() != 1:
            draft.mark_missing("action.scale", f"{factor.key} scales some joints, and names none.")
    _check_widths(config["env"], "num_observations", context)
    layout = _read_frame_stack(config, context)
    check_keys(config["env"], draft, "observation.*", _HARMLESS_ENV, {"use_ref_actions": False})
    no_network = {"use_actuator_network": False}
    check_keys(control, draft, "action.* or joints.*", "actuator_net_file", no_network)
    check_keys(config["commands"], draft, "commands.*", _HARMLESS_COMMANDS)
    check_keys(config["commands.ranges"], draft, "commands.*", "heading")
    _choose_layout(config, context, "booster-gym" if normalization["gravity"] else layout)


def _read_frame_stack(config: Config, context: Context) -> str | None:
    """Record humanoid-gym's stacked frames and return its preset, or None for another config."""
    if not (frames := config["env.frame_stack"]):
        return None
    frame_count, draft = max(1, frames.to_int()), context.draft
    frame_size = context.network.input.size // frame_count
    check_width(config["env.num_single_obs"], frame_size, "inputs per frame", draft)
    values = {"history": frame_count, "stacking": "frame", "fill": "zeros"}
    draft.record(config.file, {f"observation.{key}": value for key, value in values.items()})
    if (factor := config["safety.torque_limit"]) and factor.to_float() != 1:
        draft.warn(
            f"{factor.describe()}: training scaled the URDF's torque limits by it. It is not "
            "applied; joints.torque_limit sets the limits."
        )
    fits = frame_size == PRESETS["humanoid-gym"].get_width(context.network.output.size)
    if fits and "observation.terms" not in draft:
        draft.assume(f"the layout that goes with {frames.key}", {"preset": "humanoid-gym"})
    return "humanoid-gym"


def read_player(config: Config, context: Context) -> None:
    """Record the flat config of unitree_rl_gym's MuJoCo player or hardware deployment."""
    joints = context.assume_order("scene", "unitree_rl_gym's player uses the MJCF's joint order")
    if len(joints) != (count := len(config["kps"].to_floats())):
        joints = context.draft.get("action.joints") or joints
    if len(joints) != count:
        raise RecauditError(
            f"{config.file} has gains for {count} joints and names none, and the scene has "
            f"{len(joints)}. List the policy's joints in action.joints, or use the scene it was made for."
        )
    values: dict[str, Any] = {
        "joints.default": config["default_angles"].map_joints(joints),
        "joints.kp": config["kps"].map_joints(joints),
        "joints.kd": config["kds"].map_joints(joints),
        "action.scale": _read_action_scale(config["action_scale"], context),
        "training.control": "pd",
        "terms.angular_velocity": {"scale": config["ang_vel_scale"].to_float()},
        "terms.joint_position": {"scale": config["dof_pos_scale"].to_float()},
        "terms.joint_velocity": {"scale": config["dof_vel_scale"].to_float()},
        "terms.command": {"scale": config["cmd_scale"].to_floats(3)},
    }
    if config["lin_vel_scale"]:
        values["terms.linear_velocity"] = {"scale": config["lin_vel_scale"].to_float()}
    if config["max_cmd"]:
        values |= make_ranges(*config["max_cmd"].to_floats(3))
    if config["control_dt"]:
        values["timing.control_s"] = config["control_dt"].to_positive()
    else:
        values["timing.physics_s"] = physics_s = config["simulation_dt"].to_positive()
        values["timing.control_s"] = physics_s * config["control_decimation"].to_positive()
    _check_widths(config, "num_obs", context)
    unmodelled = "arm_waist_(joint2motor_idx|kps|kds|target)"
    check_keys(config, context.draft, "policy.toml keys", _HARMLESS_PLAYER, None, unmodelled)
    context.draft.record(config.file, values)
    _choose_layout(config, context, None)


def read_booster_deploy(config: Config, context: Context) -> None:
    """Record Booster Gym's deploy config. The policy drives its last `num_actions` joints."""
    common, policy = config["common"], config["policy"]
    joints = context.assume_order("scene", "Booster Gym lists joints as its MJCF does")
    count = len(common["stiffness"].to_floats())
    if len(joints) > count:
        raise common["stiffness"].make_error(f"a list that covers the scene's {len(joints)} joints")
    lists = {"joints.default": "default_qpos", "joints.kp": "stiffness", "joints.kd": "damping"}
    values: dict[str, Any] = {
        key: dict(zip(joints, common[source_key].to_floats(count)[-len(joints) :], strict=True))
        for key, source_key in lists.items()
    }
    values |= {
        "timing.control_s": common["dt"].to_positive() * policy["control.decimation"].to_positive(),
        "training.control": "pd",
        "action.joints": joints[-policy["num_actions"].to_int() :],
        "action.scale": policy["control.action_scale"].to_float(),
        "terms.clock": {"frequency_hz": policy["gait_frequency"].to_positive()},
        **_read_normalization(policy["normalization"], context.draft),
    }
    _check_widths(policy, "num_observations", context)
    check_keys(common, context.draft, "joints.*", unmodelled="torque_limit")
    check_keys(policy, context.draft, "observation.* or action.*", "policy_path")
    check_keys(policy["control"], context.draft, "action.*")
    context.draft.record(config.file, values)
    _choose_layout(config, context, "booster-gym")


def _check_widths(table: Config, observation_key: str, context: Context) -> None:
    check_width(table[observation_key], context.network.input.size, "inputs", context.draft)
    check_width(table["num_actions"], context.network.output.size, "outputs", context.draft)


def _read_normalization(normalization: Config, draft: Draft) -> dict[str, Any]:
    scales = normalization["obs_scales"] or normalization
    linear, angular = scales["lin_vel"].to_float(), scales["ang_vel"].to_float()
    by_kind = {
        "linear_velocity": linear,
        "angular_velocity": angular,
        "gravity": scales["gravity"].to_float() if scales["gravity"] else 1.0,
        "euler": scales["quat"].to_float() if scales["quat"] else 1.0,
        "command": [linear, linear, angular],
        "joint_position": scales["dof_pos"].to_float(),
        "joint_velocity": scales["dof_vel"].to_float(),
    }
    values: dict[str, Any] = {f"terms.{kind}": {"scale": scale} for kind, scale in by_kind.items()}
    values["action.clip"] = normalization["clip_actions"].to_symmetric_bounds()
    values["observation.clip"] = normalization["clip_observations"].to_symmetric_bounds()
    for table in (normalization, normalization["obs_scales"]):
        check_keys(table, draft, "terms.NAME.scale", _HARMLESS_SCALES)
    return values


def _read_action_scale(scale: Config, context: Context) -> float | dict[str, float]:
    return scale.map_joints(context.driven) if isinstance(scale.value, list) else scale.to_float()


def _read_gains(table: Config, key: str, config: Config, context: Context) -> dict[str, float]:
    """Return the gains by joint. The last matching key wins, so sorted keys are ambiguous."""
    for name in context.joints if _has_sorted_keys(config.value) else ():
        matches = {part: gain.to_float() for part, gain in table.items() if part in name}
        if len(set(matches.values())) > 1:
            context.draft.mark_missing(
                key,
                f"{', '.join(matches)} in {table.key} all match {name}, and the last one wins. The "
                f"keys of {table.file} are sorted, so their order was probably lost. Save it again "
                "with yaml.dump(..., sort_keys=False), or give the gains.",
            )
    return _match_substrings(table, context.joints, prefer_exact=False)


def _has_sorted_keys(value: Any) -> bool:
    if not isinstance(value, dict):
        return True
    keys = list(map(str, value))
    return keys == sorted(keys) and all(map(_has_sorted_keys, value.values()))


def _match_substrings(
    table: Config, joints: Sequence[str], prefer_exact: bool = True
) -> dict[str, float]:
    """Return for each joint the value of the last key within its name, else of `default`."""
    values = {key: value.to_float() for key, value in table.items()}
    result = {}
    for name in joints:
        keys = ["default", *(key for key in values if key in name), *[name] * prefer_exact]
        if not (found := [key for key in keys if key in values]):
            raise RecauditError(
                f"{table.key} in {table.file} has no value for the scene's joint '{name}'. Add one, "
                "or list the policy's joints in joints.names."
            )
        result[name] = values[found[-1]]
    return result


def _choose_layout(config: Config, context: Context, layout: str | None) -> None:
    draft, network = context.draft, context.network
    if "preset" in draft or "observation.terms" in draft:
        return
    layouts = [layout] if layout else _LAYOUTS
    fitting = [n for n in find_presets(context) if n in layouts and not PRESETS[n].is_stacked]
    if fitting:
        reason = f"the layout that goes with {config.file} and {network.input.size} inputs"
        draft.assume(reason, {"preset": fitting[0]})
    elif config["terrain.measure_heights"].to_bool() and config["terrain.measured_points_x"]:
        points = [len(config[f"terrain.measured_points_{axis}"].to_list()) for axis in "xy"]
        rest = network.input.size - points[0] * points[1]
        if any(rest == PRESETS[name].get_width(network.output.size) for name in _LAYOUTS):
            draft.record(config.file, {"observation.terms": [{"label": "height_measurements"}]})
