"""The `[commands]` table of `policy.toml`."""

from collections.abc import Mapping, Sequence
from difflib import SequenceMatcher
from typing import Any

from pydantic import ConfigDict, Field, model_validator

from recaudit.errors import check_choice
from recaudit.robot.config import Range, Section

VELOCITY_COMMANDS = ("forward", "sideways", "yaw")
"""The names of the first three values of every command vector."""
MAX_FURTHER_COMMANDS = 64


class Commands(Section):
    """The ranges that commands are sampled from: m/s, m/s and rad/s in the base frame.

    Any other key is a further command, such as `height`. Those follow `yaw` in file order.
    """

    model_config = ConfigDict(extra="allow")
    __pydantic_extra__: dict[str, Range] = Field(init=False)

    forward: Range
    sideways: Range = (0.0, 0.0)
    yaw: Range = (0.0, 0.0)

    @model_validator(mode="before")
    @classmethod
    def _check_keys(cls, table: Any) -> Any:
        """Replace the check of `Section`, which refuses every further key."""
        if not isinstance(table, dict):
            return table
        for name, bounds in table.items():
            # pydantic would read true as the number 1.
            if isinstance(bounds, list) and any(isinstance(end, bool) for end in bounds):
                raise ValueError(f"{name} is or contains true or false, which it does not accept")
        names = [name for name in table if name not in VELOCITY_COMMANDS]
        if len(names) > MAX_FURTHER_COMMANDS:
            raise ValueError(
                f"has {len(names)} further commands; expected at most {MAX_FURTHER_COMMANDS}"
            )
        for name in names:
            if not (name.isascii() and name.isidentifier()):
                raise ValueError(
                    f"the name {name!r} must have only letters, digits and _, and no leading digit"
                )
            for expected in VELOCITY_COMMANDS:
                if _is_misspelling(name.lower(), expected):
                    raise ValueError(
                        f"{name!r} looks like a misspelling of {expected!r}. Correct it, or give "
                        "the further command a more distinct name"
                    )
        return table

    @property
    def ranges(self) -> dict[str, tuple[float, float]]:
        """Each command's range by name, in the order of the command vector."""
        return {name: getattr(self, name) for name in VELOCITY_COMMANDS} | self.__pydantic_extra__

    @property
    def further_names(self) -> list[str]:
        """The names of the commands after `yaw`."""
        return list(self.__pydantic_extra__)


def fix_commands(
    ranges: Mapping[str, tuple[float, float]],
    command: Sequence[float] | None,
    command_values: Mapping[str, float] | None,
) -> dict[str, tuple[float, float]]:
    """Return `ranges` with zero width at `command`, the first three, and at `command_values`."""
    values = dict(zip(VELOCITY_COMMANDS, () if command is None else command, strict=False))
    for name, value in (command_values or {}).items():
        check_choice("command", name, list(ranges))
        values[name] = value
    return {**ranges, **{name: (float(value), float(value)) for name, value in values.items()}}


def _is_misspelling(name: str, expected: str) -> bool:
    """Return whether `name` is `expected` with letters transposed, replaced, added or omitted."""
    if len(name) == len(expected) and sum(map(str.__ne__, name, expected, strict=True)) <= 1:
        return True
    return sorted(name) == sorted(expected) or SequenceMatcher(None, name, expected).ratio() >= 0.8
