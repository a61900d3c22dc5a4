"""Observation layouts that frameworks define in code and omit from their config files."""

from dataclasses import dataclass, field
from typing import Any

from recaudit.errors import check_choice
from recaudit.importer.context import Context
from recaudit.importer.term_names import make_ranges


@dataclass(frozen=True)
class Preset:
    """A framework's default observation terms, joint order and timing."""

    terms: tuple[dict[str, Any], ...]
    order: str
    values: dict[str, Any] = field(default_factory=dict)
    at_imu: bool = False
    """Whether motion is read at the site of the scene's velocimeter."""
    required: dict[str, str] = field(default_factory=dict)
    """The settings that differ between the framework's robots, each with its known values."""
    is_stacked: bool = False
    """Whether the input is any number of whole frames, oldest first."""

    def get_width(self, joints: int) -> int:
        """Return the size of one frame for a robot with `joints` joints."""
        sizes = dict.fromkeys(_JOINTS, joints)
        clocks = [term for term in self.terms if term["kind"] == "clock"]
        sizes["clock"] = sum(2 * len(clock.get("offsets", [0])) for clock in clocks)
        return sum(sizes.get(term["kind"], 3) for term in self.terms)


def _make_terms(*kinds: str, **options: dict[str, Any]) -> tuple[dict[str, Any], ...]:
    return tuple({"kind": kind, **options.get(kind, {})} for kind in kinds)


_IMU = ("angular_velocity", "gravity")
_JOINTS = ("joint_position", "joint_velocity", "last_action")
_GYM_SCALES: dict[str, dict[str, Any]] = {
    "linear_velocity": {"scale": 2.0},
    "angular_velocity": {"scale": 0.25},
    "command": {"scale": [2.0, 2.0, 0.25]},
    "joint_velocity": {"scale": 0.05},
}
_UNCLIPPED = {"training.use_ctrlrange": False}
_GYM_VALUES = make_ranges(1.0, 1.0, 1.0) | _UNCLIPPED
_CLOCK_AT_PI = [-1.0, -1.0, 0.0, 0.0]

PRESETS = {
    "playground-humanoid": Preset(
        _make_terms(
            "linear_velocity", *_IMU, "command", *_JOINTS, "clock",
            clock={
                "frequency_hz": 1.5, "offsets": [0.0, 0.5], "order": "cos_sin", "rest": _CLOCK_AT_PI
            },
        ),
        "scene",
        make_ranges(1.0, 0.5, 1.0),  # within the ranges of all four robots
        at_imu=True,
        required={
            "action.scale": "1 for Playground's T1, and 0.5 for G1, Apollo and Berkeley Humanoid.",
            "terms.clock.rest_below": "0.01 for Playground's T1 and Apollo, whose clock stays at "
            "pi under a zero command, and none for G1 and Berkeley Humanoid.",
        },
    ),
    "playground-quadruped": Preset(
        _make_terms("linear_velocity", *_IMU, *_JOINTS, "command"),
        "scene",
        {"action.scale": 0.5, **make_ranges(1.5, 0.8, 1.2)},
        at_imu=True,
    ),
    "legged-gym": Preset(
        _make_terms("linear_velocity", *_IMU, "command", *_JOINTS, **_GYM_SCALES),
        "depth-first",
        _GYM_VALUES,
    ),
    "legged-gym-imu": Preset(
        _make_terms(*_IMU, "command", *_JOINTS, **_GYM_SCALES), "depth-first", _GYM_VALUES
    ),
    "unitree-rl-gym": Preset(
        _make_terms(*_IMU, "command", *_JOINTS, "clock", clock={"frequency_hz": 1.25}, **_GYM_SCALES),
        "depth-first",
        {"action.scale": 0.25, **_GYM_VALUES},
    ),
    "booster-gym": Preset(
        _make_terms(
            "gravity", "angular_velocity", "command", "clock", *_JOINTS,
            clock={"frequency_hz": 1.5, "order": "cos_sin", "rest_below": 1e-6},
            joint_velocity={"scale": 0.1},
        ),
        "depth-first",
        {"action.scale": 1.0, "action.clip": [-1.0, 1.0], **_GYM_VALUES},
    ),
    "humanoid-gym": Preset(
        _make_terms(
            "clock", "command", *_JOINTS, "angular_velocity", "euler",
            command={"scale": [2.0, 2.0, 1.0]},
            joint_velocity={"scale": 0.05},
        ),
        "depth-first",
        {
            "timing.control_s": 0.01, "action.clip": [-18.0, 18.0],
            "observation.clip": [-18.0, 18.0], "observation.stacking": "frame",
            "observation.fill": "zeros", **make_ranges(0.3, 0.3, 0.3), **_UNCLIPPED,
            "commands.forward": [-0.3, 0.6],
        },
        required={
            "action.scale": "0.25 for humanoid-gym's XBot-L. Its forks differ.",
            "terms.clock.frequency_hz": "1 / cycle_time: 1.5625 for XBot-L. Its forks differ.",
        },
        is_stacked=True,
    ),
    "isaac-lab": Preset(
        _make_terms("linear_velocity", *_IMU, "command", *_JOINTS, linear_velocity={"point": "com"}),
        "breadth-first",
        _UNCLIPPED,
        required={
            f"commands.{axis}": "the range of training. Isaac Lab's quadrupeds have [-1, 1] on "
            "every axis, and its humanoids narrower ranges."
            for axis in ("forward", "sideways", "yaw")
        },
    ),
}  # fmt: skip


def find_presets(context: Context) -> list[str]:
    """Return the presets whose observation size equals the network's input size."""
    inputs, outputs = context.network.input.size, context.network.output.size
    frames = {name: inputs / preset.get_width(outputs) for name, preset in PRESETS.items()}
    return [
        name
        for name, count in frames.items()
        if count.is_integer() and (count > 1) == PRESETS[name].is_stacked
    ]


def apply_preset(context: Context, name: str) -> None:
    """Assume a preset's values wherever the draft has none."""
    check_choice("preset", name, PRESETS)
    preset, draft, reason = PRESETS[name], context.draft, f"the {name} preset"
    if preset.at_imu and "observation.terms" not in draft:
        assume_imu(context, ("linear_velocity", *_IMU))
    if name.startswith("playground") and "observation.terms" not in draft:
        reason = "Playground's training observes the action one step late; its demo has lag 0"
        draft.assume(reason, {"terms.last_action": {"lag": 1}})
    for key, meaning in preset.required.items():
        if not key.startswith("terms."):
            draft.require(key, meaning)
        elif "observation.terms" not in draft:
            _, kind, option = key.split(".")
            draft.require_term_option([kind], option, meaning)
    values: dict[str, Any] = {"observation.terms": list(preset.terms), "joints.names": preset.order}
    if preset.is_stacked:
        width = preset.get_width(context.network.output.size)
        values["observation.history"] = max(1, context.network.input.size // width)
    draft.assume(reason, {**values, "timing.control_s": 0.02, **preset.values})


def assume_imu(context: Context, kinds: tuple[str, ...]) -> None:
    """Assume the base's velocimeter site for `kinds`, or mark it missing if it is ambiguous."""
    draft, scene = context.draft, context.scene
    sites, chosen = scene.get_velocimeter_sites(), draft.get_table("terms.linear_velocity")
    if "site" in chosen:
        reason = "where the linear velocity is read"
        draft.assume(reason, {f"terms.{kind}": {"site": chosen["site"]} for kind in kinds})
    elif len(sites) == 1:
        reason = "the site of the scene's velocimeter on the base"
        draft.assume(reason, {f"terms.{kind}": {"site": sites[0]} for kind in kinds})
    elif choices := sites or [name for name in scene.get_base_sites() if "imu" in name.lower()]:
        draft.mark_missing(
            "terms.linear_velocity.site",
            f"where training measured the base's velocity. Choices: {', '.join(choices)}, or none "
            "for the base's origin.",
        )
