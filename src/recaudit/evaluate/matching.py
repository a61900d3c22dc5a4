"""Give the two policies of a comparison the same fall rule, commands, push times and scene."""

from collections.abc import Mapping, Sequence

from recaudit.env.protocol import Sizes
from recaudit.errors import RecauditError
from recaudit.evaluate.physics import find_physics_differences
from recaudit.policy.commands import fix_commands
from recaudit.policy.controller import ControllerPolicy
from recaudit.policy.directory import EnvSpec, Policy
from recaudit.scenarios.frames import align_upright_frame, has_same_links
from recaudit.scenarios.steering import AXIS_UNITS

_RANGE_TOLERANCE = 1e-6
"""A command range that was stored as float32 is not narrower than its float64 original."""


def get_fall_height(policy: EnvSpec) -> float:
    """Return the height above the ground below which the robot has fallen, in m."""
    return policy.description.fall.height_share * policy.robot.start_height


def describe_fall_rule(policy: EnvSpec) -> str:
    """Return the fall height and tilt limit as a phrase."""
    tilt_deg = policy.description.fall.tilt_deg
    return f"height below {get_fall_height(policy):.3f} m or tilt above {tilt_deg:g} degrees"


def apply_fall_rule(a: Policy, b: Policy) -> Policy:
    """Return `b` with the upright frame, tilt limit and absolute fall height of `a`.

    A different, smaller robot that starts below that height gets the `height_share` of `a`.
    """
    b = align_upright_frame(a, b)
    fall, height_m = a.description.fall, get_fall_height(a)
    if height_m < b.robot.start_height:
        ratio = a.robot.start_height / b.robot.start_height
        fall = fall.model_copy(update={"height_share": fall.height_share * ratio})
    elif has_same_links(a, b):
        raise RecauditError(
            f"B starts at a height of {b.robot.start_height:.3f} m, which is a fall under A's rule "
            f"({describe_fall_rule(a)}). Raise B's start.height_m, or lower A's fall.height_share."
        )
    return b.with_fall_rule(fall)


def transfer_to_scene(a: Policy, b: Policy) -> Policy | None:
    """Return `b`, with its own gains and default pose, in the physics and start state of `a`.

    Return None if `b` does not fit that scene, as for another robot.
    """
    if isinstance(a, ControllerPolicy) or isinstance(b, ControllerPolicy):
        return None
    source, target, robot = b.description, a.description, b.robot
    values = {"kp": robot.actuators.kp, "kd": robot.actuators.kd, "default": robot.default_pose}
    joints = {name: array.tolist() for name, array in values.items()}
    for name in ("torque_limit", "armature"):
        value = getattr(target.joints, name)
        is_list = isinstance(value, list)
        joints[name] = dict(zip(target.joints.names, value, strict=True)) if is_list else value
    update = {
        "joints": source.joints.model_copy(update=joints),
        "timing": source.timing.model_copy(update={"physics_s": target.timing.physics_s}),
        "start": target.start,
        "fall": target.fall,
    }
    try:
        result = Policy(source.model_copy(update=update), a.scene, b.network.model, b.path, b.terms)
    except RecauditError:
        return None
    return None if find_physics_differences(a, result) else align_upright_frame(a, result)


def intersect_command_ranges(
    a: EnvSpec,
    b: EnvSpec,
    command: Sequence[float] | None,
    command_values: Mapping[str, float] | None = None,
) -> dict[str, Sizes]:
    """Return the overlap of the command ranges by name. A name of only one side keeps its range.

    A command of only one side, or without an overlap, gets any value that `command` or
    `command_values` gives it.
    """
    ranges_a, ranges_b = a.description.commands.ranges, b.description.commands.ranges
    ranges = ranges_a | ranges_b
    for name in ranges_a.keys() & ranges_b.keys():
        (low_a, high_a), (low_b, high_b) = ranges_a[name], ranges_b[name]
        ranges[name] = max(low_a, low_b), min(high_a, high_b)
    for name, (low, high) in fix_commands(ranges, command, command_values).items():
        if low > high:
            option = (
                "--command VX VY YAW" if name in AXIS_UNITS else f"--command-value {name}=VALUE"
            )
            raise RecauditError(
                "The command ranges do not overlap: "
                f"{_describe_ranges(name, ranges_a[name], ranges_b[name])}. Give {option}."
            )
        if ranges[name][0] > ranges[name][1] or (name in ranges_a) != (name in ranges_b):
            ranges[name] = low, high
    return ranges


def find_narrowed_ranges(a: EnvSpec, b: EnvSpec) -> tuple[str, ...]:
    """Return one phrase per command of `a` whose range `b` lacks or does not cover."""
    ranges_b = b.description.commands.ranges
    return tuple(
        _describe_ranges(name, range_a, range_b)
        for name, range_a in a.description.commands.ranges.items()
        if (range_b := ranges_b.get(name)) is None
        or max(range_b[0] - range_a[0], range_a[1] - range_b[1]) > _RANGE_TOLERANCE
    )


def _describe_ranges(name: str, a: Sizes, b: Sizes | None) -> str:
    unit = f" {AXIS_UNITS[name]}" if name in AXIS_UNITS else ""
    in_b = "missing" if b is None else f"{b[0]:g} to {b[1]:g}"
    return f"{name} is {a[0]:g} to {a[1]:g}{unit} in A and {in_b} in B"
