"""The metadata that mjlab stores in the ONNX files it exports."""

from collections.abc import Sequence
from typing import Any

from recaudit.importer.config import Config
from recaudit.importer.context import Context
from recaudit.importer.draft import Rank
from recaudit.importer.presets import assume_imu
from recaudit.importer.term_names import make_ranges, make_term

_ORIGIN = "the network's metadata"


def read_metadata(context: Context) -> Config:
    """Return the ONNX metadata, with each value split at commas and then at semicolons."""

    def split_text(text: str, separators: str) -> Any:
        if not separators:
            return text.strip()
        parts = [split_text(part, separators[1:]) for part in text.split(separators[0])]
        return parts[0] if len(parts) == 1 else parts

    entries = [entry for entry in context.model.metadata_props if entry.value]
    return Config({entry.key: split_text(entry.value, ",;") for entry in entries}, _ORIGIN)


def read_joints(metadata: Config, context: Context) -> None:
    """Record the joint names, gains, default pose and action scale."""
    if not metadata["joint_names"]:
        return
    draft = context.draft
    renamed = context.adopt_names(metadata["joint_names"].to_names(), _ORIGIN, Rank.EXPORTED)
    joints = list(renamed.values())
    # The names and the pose cover passive joints too; gains and scales only the actuated ones.
    actuated = draft.get("action.joints") or context.scene.controllable
    driven = [name for name in joints if name in actuated]
    stiffness = metadata["joint_stiffness"]
    if not stiffness or len(stiffness.to_floats()) != len(driven):
        driven = joints
    lists = {
        "joints.default": ("default_joint_pos", joints),
        "joints.kp": ("joint_stiffness", driven),
        "joints.kd": ("joint_damping", driven),
        "action.scale": ("action_scale", draft.get("action.joints") or driven),
        "action.offset": ("action_offset", draft.get("action.joints") or driven),
    }
    values: dict[str, Any] = {
        key: metadata[source_key].map_joints(names)
        for key, (source_key, names) in lists.items()
        if metadata[source_key]
    }
    # mjlab 1.6 exports a torque motor's gain and bias where the PD law runs outside MuJoCo.
    kp, kd = values.get("joints.kp", {}), values.get("joints.kd", {})
    if actuators := [name for name in kp if kp[name] in (0, 1) and kd.get(name) == 0]:
        reason = "The metadata has a torque motor's gain and bias there. Add env.yaml."
        values["training.unlisted_gains"] = dict.fromkeys(actuators, reason)
        values["training.control"] = "pd"
        for name in actuators:
            del kp[name], kd[name]
    if "observation_terms_scale" in metadata:  # exported since mjlab stopped clipping targets
        values["training.use_ctrlrange"] = False
    else:
        assume_target_clipping(context)
    if passive := [name for name in joints if name not in driven]:
        values["action.joints"] = driven
        for key in ("joints.kp", "joints.kd"):
            values[key] = values.get(key, {}) | dict.fromkeys(passive, 0.0)
    draft.record(_ORIGIN, values, Rank.EXPORTED)


def assume_target_clipping(context: Context) -> None:
    """Keep the scene's `ctrlrange` for a file that may predate the removal of that limit."""
    reason = "mjlab clipped targets to ctrlrange until November 2025, and the file may be that old"
    context.draft.assume(reason, {"training.use_ctrlrange": True})


def assume_clock_rest(context: Context) -> None:
    """Stop the clock under small commands, as the term `phase` of Unitree's task does."""
    reason = "Unitree's mjlab task stops the clock under small commands"
    context.draft.assume(reason, {"terms.clock": {"rest_below": 0.1}})


def _assume_conventions(context: Context, names: Sequence[str]) -> None:
    """Assume the sensor sites and clock behavior of mjlab's velocity task."""
    if "phase" in names:
        assume_clock_rest(context)
    for kind, sensor in (("angular_velocity", "imu_ang_vel"), ("linear_velocity", "imu_lin_vel")):
        if site := context.scene.get_sensor_site(sensor):
            reason = f"mjlab reads the sensor {sensor}"
            context.draft.assume(reason, {f"terms.{kind}": {"site": site}})
    if "base_lin_vel" in names:
        assume_imu(context, ("linear_velocity", "angular_velocity"))


def read_terms(metadata: Config, context: Context) -> None:
    """Record the observation terms. Call it after the configs, whose terms take precedence."""
    if not metadata["observation_names"]:
        return
    draft, names = context.draft, metadata["observation_names"].to_names()
    if "training.has_term_functions" not in draft:
        _assume_conventions(context, names)
    columns = {
        key: column.to_list() if len(names) > 1 else [column]
        for key in ("scale", "clip", "history_length")
        if (column := metadata[f"observation_terms_{key}"])
    }
    for key, rows in columns.items():
        if len(rows) != len(names):
            raise metadata[f"observation_terms_{key}"].make_error(f"{len(names)} values")
    flatten = metadata["observation_terms_flatten_history_dim"]
    if any("history" in key for key in columns) and "False" in str(flatten.value):
        draft.require("observation.stacking", f"term or frame, since {flatten.describe()}.")
    commands = ",".join(metadata["command_names"].to_names()) if metadata["command_names"] else ""
    terms = []
    for index, name in enumerate(names):
        options = {key: rows[index].value for key, rows in columns.items()}
        config = Config({**options, "params": {"command_name": commands}}, _ORIGIN, name)
        terms.append(make_term(name, name, config, context.joints))
    if inputs := metadata["observation_inputs"]:
        if len(input_names := inputs.to_names()) != len(names):
            raise inputs.make_error(f"{len(names)} values")
        for term, input_name in zip(terms, input_names, strict=True):
            term.update({"input": input_name} if input_name else {})
    if "observation.terms" not in draft and "scale" not in columns:
        draft.warn("The metadata gives the terms no scale, clip or history, so none is applied.")
    draft.record(_ORIGIN, {"observation.terms": terms})
    defaults = {"timing.control_s": 0.02, **make_ranges(1.0, 1.0, 0.5)}
    draft.assume("as in mjlab's velocity task", defaults)
