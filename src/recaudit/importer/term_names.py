"""Map the frameworks' observation term names and command ranges to draft values."""

import math
import re
from collections.abc import Sequence
from typing import Any

from recaudit.importer.config import Config
from recaudit.importer.draft import Draft

LABEL = "label"
"""The key of a drafted term that holds its name in the source file."""

JOINT_KINDS = ("joint_position", "joint_velocity")

_KINDS = {
    "linear_velocity": ("base_lin_vel", "imu_lin_vel"),
    "angular_velocity": ("base_ang_vel", "imu_ang_vel"),
    "gravity": ("projected_gravity", "imu_projected_gravity", "pva_projected_gravity"),
    "accelerometer": ("imu_lin_acc",),
    "foot_contact": ("foot_contact",),
    "orientation": ("root_quat_w",),
    "height": ("base_pos_z",),
    "joint_position": ("joint_pos_rel", "joint_pos"),
    "joint_velocity": ("joint_vel_rel", "joint_vel"),
    "last_action": ("last_action", "actions"),
    "command": ("generated_commands", "velocity_commands", "keyboard_velocity_commands", "command"),
    "clock": ("gait_phase", "phase"),
}
_KIND_OF = {name: kind for kind, names in _KINDS.items() for name in names}

_OUT_OF_SCOPE = {
    r"height_?(scan|map|meas)|elevation|ray_?cast|lidar": "a scan of the terrain",
    r"motion|reference|(^|_)ref_|anchor|mimic": "a reference motion",
    r"image|depth|camera|rgb": "a camera",
}


def make_term(
    name: str, label: str, config: Config, joints: Sequence[str] | None = None
) -> dict[str, Any]:
    """Return a term with Isaac Lab's `params`, `clip`, `scale` and `history_length`.

    Isaac Lab and mjlab clip and then scale, as `policy.toml` does.
    """
    kind = _KIND_OF.get(name)
    term: dict[str, Any] = {LABEL: label or name} | ({"kind": kind} if kind else {})
    if config["scale"]:
        scale = config["scale"].to_floats()
        term["scale"] = scale[0] if len(set(scale)) == 1 else scale
    if (clip := config["clip"].to_bounds()) and any(map(math.isfinite, clip)):
        term["clip"] = [max(clip[0], -1e30), min(clip[1], 1e30)]
    if config["history_length"] and (frames := config["history_length"].to_int()) > 1:
        term["history"] = frames
    if kind in (*JOINT_KINDS, None) and joints:  # the user may yet give an unknown term's kind
        term["joints"] = list(joints)
    if kind == "clock" and config["params.period"]:
        term["frequency_hz"] = 1 / config["params.period"].to_positive()
    if kind == "command" and find_unsupported(command := str(config["params.command_name"].value)):
        return {LABEL: f"{label} ({command})"}
    return term


def find_unsupported(label: str) -> str | None:
    """Return the unsupported input that the term name `label` implies, or None."""
    return next((name for key, name in _OUT_OF_SCOPE.items() if re.search(key, label)), None)


def read_ranges(ranges: Config, yaw: str = "ang_vel_z") -> dict[str, Any]:
    """Return the `commands.*` values for a table of velocity `ranges`."""
    keys = {"forward": "lin_vel_x", "sideways": "lin_vel_y", "yaw": yaw}
    return {f"commands.{axis}": ranges[key].to_floats(2) for axis, key in keys.items() if ranges}


def make_ranges(forward: float, sideways: float, yaw: float) -> dict[str, Any]:
    """Return symmetric `commands.*` ranges with these limits, in m/s and rad/s."""
    limits = {"forward": forward, "sideways": sideways, "yaw": yaw}
    return {f"commands.{name}": [-limit, limit] for name, limit in limits.items()}


def assume_slow_commands(draft: Draft, origin: str) -> None:
    """Assume ranges that most policies were trained on, for a source `origin` that has none."""
    draft.assume(f"no command ranges in {origin}", make_ranges(0.5, 0.5, 0.5))
