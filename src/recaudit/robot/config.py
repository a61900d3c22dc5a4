"""The tables of `policy.toml` that configure the robot, and the types that all tables share."""

import difflib
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator


def _check_ordered(bounds: tuple[float, float]) -> tuple[float, float]:
    if bounds[0] > bounds[1]:
        raise ValueError(f"the range {list(bounds)} is reversed; put the lower end first")
    return bounds


def _check_distinct(names: list[str]) -> list[str]:
    if repeated := [name for name in names if names.count(name) > 1]:
        raise ValueError(f"'{repeated[0]}' is listed twice")
    return names


def _contains_bool(value: Any) -> bool:
    """Return whether a value, a list or a per-joint table holds a Boolean. Sections check their own."""
    if isinstance(value, dict):
        return False
    return isinstance(value, bool) or (isinstance(value, list) and any(map(_contains_bool, value)))


def _refuse_bool_values(value: Any) -> Any:
    if isinstance(value, dict) and _contains_bool(list(value.values())):
        raise ValueError("contains true or false; give a number for each joint")
    return value


type Range = Annotated[tuple[float, float], AfterValidator(_check_ordered)]
type Names = Annotated[list[str], Field(min_length=1), AfterValidator(_check_distinct)]
type Positive = Annotated[float, Field(gt=0)]
type PerJoint = Annotated[
    float | list[float] | dict[str, float], BeforeValidator(_refuse_bool_values)
]
"""One value for all joints, a list in their order, or a table by name or regular expression."""


class Section(BaseModel):
    """A table of `policy.toml`. Unknown keys are refused, since a misspelt one would be ignored."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _check_keys(cls, table: Any) -> Any:
        for key in table if isinstance(table, dict) else ():
            if key not in cls.model_fields:
                nearest = difflib.get_close_matches(key.lower(), cls.model_fields, n=1)
                hint = f"did you mean '{nearest[0]}'? " if nearest else ""
                raise ValueError(f"unknown key '{key}'; {hint}Keys: {', '.join(cls.model_fields)}")
            # pydantic would read true as the number 1.
            if cls.model_fields[key].annotation is not bool and _contains_bool(table[key]):
                raise ValueError(f"{key} is or contains true or false, which it does not accept")
        return table


class Timing(Section):
    control_s: Annotated[float, Field(ge=0.001, le=0.2)]
    physics_s: Annotated[float, Field(ge=1e-5)] | None = None
    """Default: the scene's time step."""


class Start(Section):
    """The state in which every episode begins, at rest."""

    keyframe: str | None = None
    """Default: the scene's `qpos0`."""
    height_m: float | None = None
    """Overrides the world z of the base in the keyframe."""
    pose: Literal["default", "scene"] = "default"
    """Joints start at the default pose, or as the keyframe (or `qpos0`) has them."""


class Joints(Section):
    """The controlled joints. Lists of values follow `names`."""

    names: Names
    default: PerJoint | None = None
    """The default pose, rad. Default: the start keyframe's."""
    control: Literal["position", "pd"] = "position"
    """MuJoCo position actuators, or a PD loop over motors that runs before every physics step."""
    kp: PerJoint | None = None
    """N m/rad. Default: the gains of the scene's position actuators."""
    kd: PerJoint | None = None
    """N m s/rad."""
    torque_limit: PerJoint | None = None
    """N m. Applies on top of the scene's own limits."""
    armature: PerJoint | None = None
    """kg m^2. Default: the scene's."""
    use_ctrlrange: bool = True
    """Whether the `ctrlrange` of the scene's position actuators bounds the targets."""


class Action(Section):
    """`target = offset + scale * clip(output)`. Lists of values follow the driven joints."""

    joints: Names | None = None
    """The driven joints in the order of the outputs. Default: all. The rest hold their default."""
    scale: PerJoint
    offset: PerJoint | None = None
    """Default: the default pose."""
    clip: Range | None = None
    """Bounds on the network's output. The `last_action` term sees the clipped value."""
    target_min: PerJoint | None = None
    target_max: PerJoint | None = None
    filter: Annotated[float, Field(ge=0, lt=1)] = 0.0
    """The fraction of the previous target that is kept at each control step."""
    relative: bool = False
    """Whether targets are added to the present joint angle, at every physics step."""
    torque_joints: Names | None = None
    """The driven joints whose target is a torque, N m. They have no PD gains."""
    max_rate: PerJoint | None = None
    """The largest change of a target per second, applied after `filter`."""


class RobotDescription(Section):
    """The tables of `policy.toml` from which a `Robot` is built."""

    timing: Timing
    start: Start = Start()
    joints: Joints
    action: Action

    @property
    def observed_sites(self) -> list[str]:
        """The sites at which the policy observes the robot's motion."""
        return []

    @property
    def command_count(self) -> int:
        """The width of the command vector."""
        return 3

    @property
    def action_history(self) -> int:
        """The number of past actions that a state stores."""
        return 2
