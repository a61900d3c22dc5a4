"""rl_sar's `base.yaml` of a robot and `config.yaml` of a policy, which overrides it."""

from collections.abc import Sequence
from typing import Any

from recaudit.errors import RecauditError
from recaudit.importer.accounting import check_keys, check_width, refuse_key
from recaudit.importer.config import Config
from recaudit.importer.context import Context
from recaudit.importer.draft import Draft, Rank
from recaudit.importer.term_names import LABEL, assume_slow_commands

BASE_KEYS, POLICY_KEYS = ("joint_names", "decimation"), ("observations", "rl_kp")
"""Each file has these under its one top-level key, such as `go2` or `go2/himloco`."""

_TERMS = {
    "lin_vel": ("linear_velocity", "lin_vel_scale"),
    "ang_vel": ("angular_velocity", "ang_vel_scale"),
    "gravity_vec": ("gravity", None),
    "commands": ("command", "commands_scale"),
    "dof_pos": ("joint_position", "dof_pos_scale"),
    "dof_vel": ("joint_velocity", "dof_vel_scale"),
    "actions": ("last_action", None),
}
_HARMLESS = (
    r"model_name|fixed_k[pd]|joint_controller_names|num_observations|motion_file"
    r"|waist_joint_indices|(lin_vel|ang_vel|commands|dof_pos|dof_vel)_scale"
)
"""The fixed gains apply while standing up. A scale is unread only if its term is not observed."""


def read_configs(configs: Sequence[Config], context: Context) -> list[Config]:
    """Record any rl_sar files among `configs`, and return the others."""
    bases, policies = (
        [config for config in configs if _has_keys(config, keys)]
        for keys in (BASE_KEYS, POLICY_KEYS)
    )
    if not bases and not policies:
        return list(configs)
    if len(bases) != 1 or len(policies) != 1:
        raise RecauditError(
            f"Found {len(bases)} base.yaml and {len(policies)} config.yaml of rl_sar; expected one "
            "of each. Give policy/ROBOT/base.yaml and policy/ROBOT/NAME/config.yaml."
        )
    base, policy = (next(iter(config.value.values())) for config in (*bases, *policies))
    files = dict.fromkeys(config.file for config in (*bases, *policies))
    _read_parameters(Config(base | policy, " and ".join(files)), context)
    return [config for config in configs if config not in (*bases, *policies)]


def _has_keys(config: Config, keys: Sequence[str]) -> bool:
    tables = list(config.value.values()) if isinstance(config.value, dict) else []
    return len(tables) == 1 and isinstance(tables[0], dict) and set(keys) <= set(tables[0])


def _read_parameters(config: Config, context: Context) -> None:
    """Record the merged parameters. Every per-joint list but `joint_names` is in policy order."""
    draft = context.draft
    names = config["joint_mapping"].pick_from(config["joint_names"].to_names())
    joints = list(context.adopt_names(names, config.file, Rank.READ).values())
    wheels = config["wheel_indices"].pick_from(joints) if config["wheel_indices"] else []
    pose, kp = config["default_dof_pos"].map_joints(joints), config["rl_kp"].map_joints(joints)
    if any(kp[name] for name in wheels):
        refuse_key(config["rl_kp"], draft, "A wheel takes a velocity target, which needs kp = 0")
    values = {
        "timing.control_s": config["dt"].to_positive() * config["decimation"].to_positive(),
        "training.physics_s": config["dt"].to_positive(),
        "training.control": "pd",
        "training.use_ctrlrange": False,
        "training.velocity_joints": wheels,
        "joints.default": pose,
        "joints.kp": kp,
        "joints.kd": config["rl_kd"].map_joints(joints),
        "action.joints": joints,
        "action.scale": config["action_scale"].map_joints(joints),
        "action.offset": dict.fromkeys(wheels, 0.0) or None,
        "action.clip": _read_action_clip(config, draft),
        "observation.clip": config["clip_obs"].to_symmetric_bounds(),
        "observation.terms": [
            _make_term(name, config, joints, wheels) for name in config["observations"].to_names()
        ],
        **_read_history(config, draft),
    }
    draft.record(config.file, values)
    assume_slow_commands(draft, config.file)
    check_width(config["num_of_dofs"], context.network.output.size, "outputs", draft)
    defaults = {"default_commands": [0, 0, 0]}
    # rl_sar clips to torque_limits only a torque that it does not send.
    check_keys(config, draft, "policy.toml keys", _HARMLESS, defaults, "torque_limits")


def _make_term(name: str, config: Config, joints: list[str], wheels: list[str]) -> dict[str, Any]:
    if name not in _TERMS:
        return {LABEL: name}
    kind, scale_key = _TERMS[name]
    term: dict[str, Any] = {LABEL: name, "kind": kind}
    if kind == "command":
        term["scale"] = config["commands_scale"].to_floats()
    elif scale_key:
        term["scale"] = config[scale_key].to_float()
    if kind == "joint_position" and wheels:
        term["scale"] = [0.0 if joint in wheels else term["scale"] for joint in joints]
    return term


def _read_action_clip(config: Config, draft: Draft) -> list[float] | None:
    bounds = [config["clip_actions_lower"], config["clip_actions_upper"]]
    if not all(bounds):
        return None
    for bound in bounds:
        if len(set(bound.to_floats())) > 1:
            refuse_key(bound, draft, "action.clip is one range for all joints")
    return [min(bounds[0].to_floats()), max(bounds[1].to_floats())]


def _read_history(config: Config, draft: Draft) -> dict[str, Any]:
    """Return the history's keys. `observations_history` lists each frame's age in steps."""
    history, priority = config["observations_history"], config["observations_history_priority"]
    if not history:
        return {}
    if priority.value not in ("time", "term"):
        raise priority.make_error("time or term")
    ages = [age.to_int() for age in history.to_list()]
    consecutive = list(range(len(ages)))
    if consecutive not in (ages, ages[::-1]):
        refuse_key(history, draft, "Only consecutive frames that include age 0 can be stacked")
    return {
        "observation.history": len(ages),
        "observation.stacking": "frame" if priority.value == "time" else "term",
        "observation.order": "newest_first" if ages == consecutive else "oldest_first",
        "observation.fill": "zeros",
    }
