"""The observation terms of `policy.toml`."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from recaudit.robot.config import Names, Positive, Range, Section

type History = Annotated[int, Field(ge=1, le=1000)]


class _Term(Section):
    """A part of the observation. Its values are selected, then clipped, then scaled."""

    select: Annotated[list[Annotated[int, Field(ge=0)]], Field(min_length=1)] | None = None
    clip: Range | None = None
    scale: float | list[float] = 1.0
    history: History | None = None
    """Frames of this term. Default: the observation's."""
    input: str | None = None
    """The network input that this term feeds. Default: `network.input`."""


class _PointTerm(_Term):
    site: str | None = None
    point: Literal["origin", "com"] = "origin"
    """Without a `site`: the base body's origin, or its centre of mass."""

    @model_validator(mode="after")
    def _check_single_point(self) -> Self:
        if self.site is not None and self.point == "com":
            raise ValueError('give either site or point = "com", not both')
        return self


class FrameTerm(_PointTerm):
    """The motion of the base, or of a site, in its own frame."""

    kind: Literal[
        "linear_velocity", "angular_velocity", "gravity", "orientation", "euler", "height"
    ]


class AccelerometerTerm(_PointTerm):
    """MuJoCo's accelerometer, m/s^2. It reads +g upwards at rest."""

    kind: Literal["accelerometer"]


class ContactTerm(_Term):
    """1 for each foot that touches a geom outside the robot, else 0. Default: `Robot.feet`."""

    kind: Literal["foot_contact"]
    geoms: Names | None = None
    bodies: Names | None = None
    threshold_n: Annotated[float, Field(ge=0)] | None = None
    """The norm of the net contact force must exceed this. Default: any contact counts."""

    @model_validator(mode="after")
    def _check_single_list(self) -> Self:
        if self.geoms and self.bodies:
            raise ValueError("give either geoms or bodies, not both")
        return self


class JointTerm(_Term):
    kind: Literal["joint_position", "joint_velocity"]
    joints: Names | None = None
    """Default: the driven joints."""
    relative: bool = True
    """Subtract the default pose from positions."""


class ActionTerm(_Term):
    kind: Literal["last_action"]
    lag: Annotated[int, Field(ge=0, le=100)] = 0
    """Control steps before the last action."""


class TargetTerm(_Term):
    """The joint targets of the last control step, after their bounds, filter and rate limit."""

    kind: Literal["last_target"]
    joints: Names | None = None
    """Default: the driven joints."""
    relative: bool = False
    """Subtract the default pose from position targets."""


class CommandTerm(_Term):
    kind: Literal["command"]


class ClockTerm(_Term):
    """A gait clock: the sine of each leg's phase, then the cosine of each."""

    kind: Literal["clock"]
    frequency_hz: Positive
    offsets: Annotated[list[float], Field(min_length=1)] = Field([0.0])
    """Each leg's phase at the start, in cycles."""
    order: Literal["sin_cos", "cos_sin"] = "sin_cos"
    rest_below: Positive | None = None
    """While the command's norm is below this, the clock reads `rest`."""
    rest: float | list[float] = 0.0


class ConstantTerm(_Term):
    kind: Literal["constant"]
    values: Annotated[list[float], Field(min_length=1)]


class CustomTerm(_Term):
    """Computed by a function that the user passes in under `name`."""

    kind: Literal["custom"]
    name: str
    size: Annotated[int, Field(ge=1, le=100_000)]


SensorTerm = AccelerometerTerm | ContactTerm
"""The terms that an engine's sensors supply. It is no `type` alias, so `isinstance` accepts it."""

type Term = Annotated[
    FrameTerm
    | SensorTerm
    | JointTerm
    | ActionTerm
    | TargetTerm
    | CommandTerm
    | ClockTerm
    | ConstantTerm
    | CustomTerm,
    Field(discriminator="kind"),
]
