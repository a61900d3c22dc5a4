"""The JSON metadata that Holosoma stores in the ONNX files it exports.

Every export has the joint names, gains and command ranges. Later ones add `experiment_config`,
and the latest `observation_layout` and `action_scale`.
"""

import json
from typing import Any

from recaudit.errors import RecauditError
from recaudit.importer.accounting import check_keys, refuse_key
from recaudit.importer.config import Config
from recaudit.importer.context import Context
from recaudit.importer.draft import Draft, Rank
from recaudit.importer.formats.isaac import get_basename
from recaudit.importer.term_names import LABEL, read_ranges

_ORIGIN = "the network's metadata"
_CLOCK = {"kind": "clock", "offsets": [0.0, 0.5], "rest_below": 0.01, "rest": [0, 0, -1, -1]}
"""Both legs' phases stay at pi under a zero command."""
_TERMS: dict[str, dict[str, Any]] = {
    "actions": {"kind": "last_action"},
    "base_ang_vel": {"kind": "angular_velocity"},
    "base_lin_vel": {"kind": "linear_velocity"},
    "command_ang_vel": {"kind": "command", "select": [2]},
    "command_lin_vel": {"kind": "command", "select": [0, 1]},
    "cos_phase": _CLOCK | {"select": [2, 3]},
    "dof_pos": {"kind": "joint_position"},
    "dof_vel": {"kind": "joint_velocity"},
    "projected_gravity": {"kind": "gravity"},
    "sin_phase": _CLOCK | {"select": [0, 1]},
}
"""Holosoma concatenates terms in the alphabetical order of their names."""
_REQUIRED_SCALES = {
    "angular_velocity": "0.25 for Holosoma's G1, and 1 for its T1.",
    "joint_velocity": "0.05 for Holosoma's G1, and 0.1 for its T1.",
}


def read_metadata(context: Context) -> None:
    """Record the network's metadata if Holosoma exported it."""
    texts = {entry.key: entry.value for entry in context.model.metadata_props}
    if not {"dof_names", "kp", "kd"} <= texts.keys():
        return
    try:
        metadata = Config({key: json.loads(text) for key, text in texts.items()}, _ORIGIN)
    except (ValueError, RecursionError) as error:
        raise RecauditError(f"Holosoma's ONNX metadata is not JSON: {error}.") from error
    draft, experiment = context.draft, metadata["experiment_config"]
    renamed = context.adopt_names(metadata["dof_names"].to_names(), _ORIGIN, Rank.EXPORTED)
    joints = list(renamed.values())
    values = {
        "joints.kp": metadata["kp"].map_joints(joints),
        "joints.kd": metadata["kd"].map_joints(joints),
        "training.control": "pd",
        "training.use_ctrlrange": False,
        **read_ranges(metadata["command_ranges"], yaw="ang_vel_yaw"),
        **_read_experiment(experiment, renamed, draft),
        **_read_observation(metadata, draft),
    }
    if metadata["action_scale"]:
        values["action.scale"] = metadata["action_scale"].map_joints(joints)
    draft.record(_ORIGIN, values, Rank.EXPORTED)
    defaults = {"timing.control_s": 0.02, "terms.clock": {"frequency_hz": 1.0}}
    draft.assume("as in Holosoma's locomotion task", defaults)
    draft.suggestions["action.scale"] = 0.25
    draft.require("action.scale", "0.25 in Holosoma's locomotion task. The metadata omits it.")
    if not draft.is_given("start.keyframe"):
        draft.require("joints.default", "the default pose of Holosoma's robot config, by joint.")
    harmless = "robot_urdf(_path)?|wandb_run_path|iteration"
    check_keys(metadata, draft, "policy.toml keys", harmless)


def _read_experiment(experiment: Config, renamed: dict[str, str], draft: Draft) -> dict[str, Any]:
    """Return the timing, default pose and action of `experiment`, where it has them."""
    values: dict[str, Any] = {}
    sim, robot = experiment["simulator.config.sim"], experiment["robot"]
    if sim["fps"] and sim["control_decimation"]:
        values["training.physics_s"] = physics_s = 1 / sim["fps"].to_positive()
        values["timing.control_s"] = physics_s * sim["control_decimation"].to_positive()
    if pose := robot["init_state.default_joint_angles"]:
        values["joints.default"] = {new: pose[old].to_float() for old, new in renamed.items()}
        values["start.height_m"] = robot["init_state.pos"].to_floats(3)[2]
    if control := robot["control"]:
        if not control["action_scales_by_effort_limit_over_p_gain"].to_bool():
            values["action.scale"] = control["action_scale"].to_float()
        if control["clip_actions"].to_bool():
            values["action.clip"] = control["action_clip_value"].to_symmetric_bounds()
        harmless = "stiffness|damping|clip_torques|action_scale|action_clip_value"
        check_keys(control, draft, "action.*", harmless, {"control_type": "P"})
    if gait := experiment["command.setup_terms.locomotion_gait.params"]:
        values["terms.clock"] = {"frequency_hz": 1 / gait["gait_period"].to_positive()}
        check_keys(gait, draft, "terms.clock.*", "gait_period_randomization_width|randomize_phase")
    return values


def _read_observation(metadata: Config, draft: Draft) -> dict[str, Any]:
    observation = metadata["experiment_config.observation"]
    group = observation["groups.actor_obs"]
    if layout := metadata["observation_layout"]:
        rows = [(str(row["name"].value), row, row["history_length"]) for row in layout.to_list()]
    elif group:
        rows = [(name, row, group["history_length"]) for name, row in group["terms"].items()]
        rows.sort(key=lambda row: row[0])
    else:
        terms = [{LABEL: name, **term} for name, term in _TERMS.items() if name != "base_lin_vel"]
        draft.assume("as in Holosoma's locomotion task", {"observation.terms": terms})
        for kind, reason in _REQUIRED_SCALES.items():
            draft.require_term_option([kind], "scale", reason)
        return {}
    clip = metadata["observation_clip"] or observation["clip_observations"]
    repeats = group["history_initialization"].value == "repeat_first_valid_obs"
    return {
        "observation.terms": [_make_term(*row, draft) for row in rows],
        "observation.clip": clip.to_symmetric_bounds(),
        "observation.fill": "copies" if repeats else "zeros",
    }


def _make_term(label: str, entry: Config, history: Config, draft: Draft) -> dict[str, Any]:
    term = {LABEL: label, **_TERMS.get(get_basename(entry["func"].value), {})}
    scale = entry["scale"].to_floats()
    term["scale"] = scale[0] if len(scale) == 1 else scale
    if history and history.to_int() > 1:
        term["history"] = history.to_int()
    if entry["clip"]:
        refuse_key(entry["clip"], draft, f"It applies after the scale, terms.{label}.clip before")
    if "kind" in term:
        check_keys(entry, draft, f"terms.{label}.*", "group|dim|noise|copy", {"global_clip": True})
    return term
