"""`policy.toml`: the configuration of a policy, apart from its weights and scene."""

from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

import tomli_w
from pydantic import Field, ValidationError, model_validator

from recaudit.errors import RecauditError
from recaudit.policy.commands import Commands
from recaudit.policy.term_config import ActionTerm, CustomTerm, FrameTerm, History, Term
from recaudit.robot.config import Range, RobotDescription, Section, Timing
from recaudit.store.runs import check_format

FORMAT = 1
DEFAULT_CONTROLLER_SPEED = 0.5
"""The forward command, m/s, of a controller class for which no range was given."""


class Ports(Section):
    """The network file, and which of its ports carry the observation and the action."""

    file: str = "policy.onnx"
    input: str | None = None
    """What terms without an `input` feed. Default: `obs`, or else the first input."""
    output: str | None = None
    """Default: `actions`, or else the first output."""
    state: dict[str, str] = Field(default={})
    """The output that feeds a recurrent input, where the graph and the names do not show it."""
    initial_state: dict[str, list[float]] = Field(default={})
    """The flat initial value of a recurrent input. Default: zeros."""


class Observation(Section):
    terms: Annotated[list[Term], Field(min_length=1)]
    history: History = 1
    stacking: Literal["term", "frame"] = "term"
    """What is contiguous: the frames of a term, or the terms of a frame."""
    order: Literal["oldest_first", "newest_first"] = "oldest_first"
    fill: Literal["copies", "zeros"] = "copies"
    """The initial value of the history: copies of the first frame, or zeros."""
    clip: Range | None = None
    """Bounds on every value, after scaling."""

    @property
    def groups(self) -> dict[str | None, list[int]]:
        """The indices in `terms` by their `input`, in the order of the flat observation."""
        groups: dict[str | None, list[int]] = {}
        for index, term in enumerate(self.terms):
            groups.setdefault(term.input, []).append(index)
        return groups

    @model_validator(mode="after")
    def _check_term_histories(self) -> Self:
        for indices in self.groups.values() if self.stacking == "frame" else ():
            if len({self.terms[index].history or self.history for index in indices}) > 1:
                raise ValueError('a per-term history requires stacking = "term"')
        return self


class Fall(Section):
    height_share: Annotated[float, Field(ge=0, lt=1)] = 0.5
    """A base height below this fraction of the start height is a fall."""
    tilt_deg: Annotated[float, Field(gt=0, le=180)] = 60.0


class _Directory(Section):
    """The keys of `policy.toml` that a network and a controller class share."""

    format: Annotated[int, Field(strict=True)]
    name: str | None = None
    """Default: the directory's name."""
    scene: str = "scene.xml"
    commands: Commands
    fall: Fall = Fall()

    def to_toml(self) -> str:
        """Return the text of `policy.toml`, omitting keys with default values."""
        return tomli_w.dumps(self.model_dump(exclude_defaults=True))


class ControllerRecord(Section):
    """What the class did when it was last loaded, so that a report needs no user code."""

    class_name: str
    digest: str
    control_s: Annotated[float, Field(ge=0.001, le=0.2)]
    start_qpos: list[float]


class ControllerDescription(_Directory):
    """The `policy.toml` of a controller class."""

    controller: ControllerRecord | None
    observation: ClassVar[Observation] = Observation.model_construct(terms=[])
    custom_names: ClassVar[list[str]] = []

    @property
    def timing(self) -> Timing:
        assert self.controller is not None
        return Timing(control_s=self.controller.control_s)


class Description(_Directory, RobotDescription):
    """The `policy.toml` of a network."""

    network: Ports = Ports()
    observation: Observation

    @property
    def observed_sites(self) -> list[str]:
        return [t.site for t in self.observation.terms if isinstance(t, FrameTerm) and t.site]

    @property
    def custom_names(self) -> list[str]:
        return [term.name for term in self.observation.terms if isinstance(term, CustomTerm)]

    @property
    def command_count(self) -> int:
        return len(self.commands.ranges)

    @property
    def action_history(self) -> int:
        return max([2, *(t.lag + 1 for t in self.observation.terms if isinstance(t, ActionTerm))])


def parse_description(table: dict[str, Any], source: Path) -> Any:
    """Validate `table` as a `Description` or `ControllerDescription`. Errors name `source`."""
    if isinstance(table.get("format"), int):  # before the keys, which a later format may add to
        check_format(table["format"], FORMAT, source)
    elif isinstance(table.get("format"), str):
        raise RecauditError(
            f"format in {source} is the string {table['format']!r}; expected an integer. "
            f"Write format = {FORMAT}, without quotes."
        )
    try:
        return (ControllerDescription if "controller" in table else Description).model_validate(
            table
        )
    except ValidationError as error:
        # A value that fits no member of a union is reported once per member: keep the first.
        problems: dict[str, str] = {}
        for item in error.errors():
            parts = [str(part) for part in item["loc"] if part != "float" and "[" not in str(part)]
            message = "is missing" if item["type"] == "missing" else item["msg"]
            problems.setdefault(".".join(parts), message.removeprefix("Value error, "))
        lines = [f"  {key or 'top level'}: {message}" for key, message in problems.items()]
        raise RecauditError("\n".join([f"Correct these in {source}:", *lines])) from error
