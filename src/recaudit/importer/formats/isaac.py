"""Actions, joint patterns and velocity commands in Isaac Lab's formats and their derivatives."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from recaudit.errors import RecauditError, make_choice_error
from recaudit.importer.accounting import check_keys, refuse_key
from recaudit.importer.config import Config
from recaudit.importer.context import Context
from recaudit.importer.draft import Draft
from recaudit.importer.term_names import read_ranges


def get_position_action(
    actions: Sequence[tuple[str, Config]], config: Config
) -> tuple[Config, bool]:
    """Return the one action term, given each with its class name, and whether it is relative."""
    classes = [get_basename(name) for name, _ in actions]
    if classes not in (["JointPositionAction"], ["RelativeJointPositionAction"]):
        raise RecauditError(
            f"{config.file} has the actions {', '.join(classes) or 'none'}, and only a single "
            "JointPositionAction or RelativeJointPositionAction can be read. If they all set joint "
            "positions, leave the file out and describe the policy in a TOML file."
        )
    return actions[0][1], classes != ["JointPositionAction"]


def get_basename(path: object) -> str:
    """Return the `name` of `package.module:name`, `package.module.name` or `robot/name`."""
    return re.split(r"[.:/]", str(path))[-1]


def read_resolved_action(
    action: Config, driven: list[str], default_pose: Mapping[str, float], is_relative: bool
) -> dict[str, Any]:
    """Return the draft's keys for an `action` whose lists follow the order of `driven`."""
    offset = expand_values(action["offset"], driven, rest=0.0)
    # An offset that repeats the default pose is omitted, so it follows a more precise source.
    is_default = all(abs(offset[name] - default_pose.get(name, 0)) < 1e-6 for name in driven)
    return {
        "action.joints": driven,
        "action.scale": action["scale"].map_joints(driven),
        "action.offset": None if is_default and not is_relative else offset,
        **read_target_bounds(action["clip"], driven),
        "action.relative": is_relative or None,
    }


def check_term_order(names: list[str], group: Config, context: Context) -> None:
    """Mark the terms missing if `names` are sorted, since key order is observation order."""
    if len(names) > 3 and names == sorted(names):
        context.draft.mark_missing(
            "observation.terms",
            f"the terms in {group.file} are in alphabetical order, so the order of training was "
            "probably lost. Save the file again with sort_keys=False, or list the terms.",
        )


def match_joints(
    patterns: Config, joints: Sequence[str], preserve_order: bool = False
) -> list[str]:
    """Return the `joints` that match `patterns`, in pattern order if `preserve_order`."""
    matches = [
        n for pattern in patterns.to_names() for n in _find_joints(pattern, joints, patterns)
    ]
    return matches if preserve_order else [name for name in joints if name in matches]


def expand_values(
    values: Config, joints: Sequence[str], rest: float | None = None
) -> dict[str, float]:
    """Expand a scalar or a table by pattern to `joints`. Unmatched joints get `rest`."""
    table = {} if rest is None else dict.fromkeys(joints, rest)
    if not isinstance(values.value, dict):
        return values.map_joints(joints) if values else table
    for pattern, value in values.items():
        table |= dict.fromkeys(_find_joints(pattern, joints, values), value.to_float())
    return table


def read_target_bounds(clip: Config, joints: Sequence[str]) -> dict[str, Any]:
    """Return the draft's keys for an action's `clip`, which bounds targets, not outputs."""
    if not clip:
        return {}
    if isinstance(clip.value, dict):
        rows = {name: row for key, row in clip.items() for name in _find_joints(key, joints, clip)}
    elif len(clip.to_list()) == len(joints):
        rows = dict(zip(joints, clip.to_list(), strict=True))
    else:
        raise clip.make_error(f"[low, high] for each of {len(joints)} joints")
    bounds = {name: row.to_floats(2) for name, row in rows.items()}
    return {
        key: {name: pair[end] for name, pair in bounds.items() if abs(pair[end]) < 1e30} or None
        for end, key in enumerate(("action.target_min", "action.target_max"))
    }


def matches_pattern(pattern: str, name: str, source: Config, prefix: bool = False) -> bool:
    """Return whether `pattern`, from `source`, matches `name` or, with `prefix`, its start."""
    try:
        return bool((re.match if prefix else re.fullmatch)(pattern, name))
    except re.error as error:
        raise source.make_error(f"regular expressions ({error})") from error


def _find_joints(pattern: str, joints: Sequence[str], source: Config) -> list[str]:
    if not (matches := [name for name in joints if matches_pattern(pattern, name, source)]):
        raise make_choice_error(f"joint in {source.key} of {source.file}", pattern, joints)
    return matches


_HARMLESS_COMMAND = (
    r"class_type|(asset|entity)_name|resampling_time_range|heading_(command|control_stiffness)"
    r"|rel_(standing|heading|world|forward)_envs|init_velocity_prob|vel_(xy|yaw)_success_threshold"
    r"|debug_vis|viz|(goal|current)_vel_visualizer_cfg|marker_pos_offset|cmd_kind|element_names|axes"
)
"""They choose when and how commands are sampled within their ranges, or how they are drawn."""


_AXES = {"lin_vel_x": "forward", "lin_vel_y": "sideways", "ang_vel_z": "yaw"}


def is_velocity_command(command: Config) -> bool:
    return bool(command["ranges.lin_vel_x"])


def read_commands(config: Config, draft: Draft, observed: str | None) -> dict[str, Any]:
    """Return the final ranges of the velocity command `observed`, or else of the first one."""
    commands = config["commands"].get_nonempty_items()
    names = [name for name, command in commands.items() if is_velocity_command(command)]
    if not names:
        return {}
    name = observed if observed in names else names[0]
    command = commands[name]
    # Under Unitree's curriculum, training starts at `ranges` and ends at `limit_ranges`.
    values = read_ranges(command["ranges"]) | read_ranges(command["limit_ranges"])
    check_keys(command, draft, "commands.*", _HARMLESS_COMMAND)
    for key in ("ranges", "limit_ranges"):
        check_keys(command[key], draft, "commands.*", "heading")
    for term in config["curriculum"].get_nonempty_items().values():
        stages, address = term["params.velocity_stages"], term["params.address"]
        if stages and term["params.command_name"].value in (None, name):
            for stage in stages.to_list():
                for source_key, key in _AXES.items():
                    if stage[source_key]:
                        values[f"commands.{key}"] = stage[source_key].to_floats(2)
                check_keys(stage, draft, "commands.*", "step")
        elif str(address.value).startswith(("commands.", "actions.", "observations.policy")):
            refuse_key(address, draft, "A curriculum changes it in code. Set its final value")
    return values
