"""Options and option groups that several commands share."""

import importlib.util
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import typer

import recaudit
from recaudit.cli.groups import OptionGroup
from recaudit.engines.config import ENGINES, Compute
from recaudit.env.conditions import RANGE_FIELDS, Conditions
from recaudit.env.protocol import PushKind, validate_command_values
from recaudit.errors import RecauditError

PolicyPath = Annotated[
    Path | None,
    typer.Argument(
        metavar="[POLICY]", help="A policy directory.", show_default="the bundled walker"
    ),
]
Out = Annotated[
    Path | None,
    typer.Option(
        metavar="DIR", help="The output directory.", show_default="a directory under runs/"
    ),
]
Json = Annotated[bool, typer.Option("--json", help="Print the summary alone, as JSON.")]
Seed = Annotated[int, typer.Option(help="The same seed gives the same result.")]
Engine = Annotated[str, typer.Option(metavar="|".join(ENGINES), help="The physics engine.")]
Push = Annotated[
    tuple[float, float] | None,
    typer.Option(metavar="LO HI", help="Sizes of the first push.", show_default="calibrated"),
]
Probe = Annotated[
    tuple[float, float] | None,
    typer.Option(metavar="LO HI", help="Sizes of the second push.", show_default="calibrated"),
]
Force = Annotated[
    float | None,
    typer.Option(
        metavar="SECONDS", help="Push with forces in N that last this long, not kicks in m/s."
    ),
]
Body = Annotated[
    str | None,
    typer.Option(metavar="NAME", help="The body that forces act on.", show_default="the base"),
]
Command = Annotated[
    tuple[float, float, float] | None,
    typer.Option(
        metavar="VX VY YAW", help="One command, in m/s and rad/s.", show_default="drawn per episode"
    ),
]
Terms = Annotated[
    list[str] | None,
    typer.Option(
        "--term",
        metavar="NAME=FILE.py:FUNCTION",
        help="Run this code for a custom observation term.",
    ),
]
Controller = Annotated[
    str | None,
    typer.Option(metavar="FILE.py:CLASS", help="Run this controller class in place of a network."),
]
Controllers = Annotated[
    list[str] | None,
    typer.Option(
        "--controller",
        metavar="FILE.py:CLASS",
        help="Run this controller class. In a comparison, give one for B or one for each side.",
    ),
]


def load_terms(entries: list[str] | None) -> dict[str, Callable[..., Any]]:
    """Import the functions that `--term` names."""
    functions = {}
    for entry in entries or ():
        name, _, location = entry.partition("=")
        file, _, function = location.rpartition(":")
        spec = importlib.util.spec_from_file_location(f"recaudit_term_{name}", file)
        if spec is None or spec.loader is None:
            raise RecauditError(f"--term {entry} is not of the form NAME=FILE.py:FUNCTION.")
        module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(module)
            functions[name] = getattr(module, function)
        except Exception as error:  # the user's code can raise anything
            raise RecauditError(f"Cannot load --term {entry}: {error}. Correct it.") from error
    return functions


@dataclass(frozen=True)
class PolicySource:
    """A policy's directory and custom terms. Loading is deferred, because it imports JAX."""

    policy: Path | None = None
    term: list[str] | None = None
    controller: str | None = None

    def load_policy(self, default: Path | None = None) -> recaudit.Policy:
        """Load the policy, or else `default`, or else the bundled walker."""
        return recaudit.load_policy(
            self.policy or default, load_terms(self.term), controller=self.controller
        )


def _make_push_kind(force: Force = None, body: Body = None) -> PushKind | None:
    return None if force is None and body is None else PushKind(duration_s=force, body=body)


def _parse_command_values(
    command_value: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=VALUE", help="Fix one command, such as height=0.7. Repeatable."),
    ] = None,
) -> dict[str, float] | None:
    values = {}
    for entry in command_value or ():
        name, _, text = entry.partition("=")
        if name in values:
            raise RecauditError(f"--command-value sets {name} twice. Give it once.")
        try:
            values[name] = float(text)
        except ValueError as error:
            raise RecauditError(
                f"--command-value {entry} is not of the form NAME=NUMBER, such as height=0.7."
            ) from error
    return validate_command_values(values)


def _make_conditions(**values: Any) -> Conditions | None:
    values |= {name: _parse_range(name, values[name]) for name in RANGE_FIELDS if name in values}
    if "noise_sizes" in values:
        values.setdefault("noise", 1.0)
    return Conditions(**values) if values else None


def _parse_range(field: str, text: str) -> tuple[float, float]:
    low, colon, high = text.partition(":")
    try:
        return float(low), float(high if colon else low)
    except ValueError as error:
        raise RecauditError(
            f"The {RANGE_FIELDS[field][0]} must be a number, or a range such as 0.01:0.02, not '{text}'."
        ) from error


def _make_condition_option(field: str, usage: str, help: str, value_type: Any = str) -> Any:
    flag, metavar = usage.split(maxsplit=1)
    default = getattr(Conditions, field)
    shown = " ".join(f"{x:g}" for x in (default if isinstance(default, tuple) else [default]))
    panel = "Conditions. LO:HI draws a value per episode"
    option = typer.Option(
        flag, metavar=metavar, help=help, show_default=shown, rich_help_panel=panel
    )
    return Annotated[value_type | None, option]


_CONDITIONS: dict[str, tuple[Any, ...]] = {
    "noise": ("--noise LEVEL|LO:HI", "Sensor noise, as a multiple of --noise-sizes."),
    "noise_sizes": (
        "--noise-sizes Q DQ GYRO G V",
        "Uniform noise on joint angles, joint speeds, the gyro, gravity and base velocity.",
        tuple[float, float, float, float, float],
    ),
    "latency_s": ("--latency SECONDS|LO:HI", "From an action to the motors."),
    "payload": ("--payload SHARE|LO:HI", "On the base, as a fraction of the robot's mass."),
    "friction": ("--friction FACTOR|LO:HI", "Multiplies sliding friction."),
    "motor_strength": ("--motor-strength FACTOR|LO:HI", "Multiplies torques and their limits."),
    "kick_s": ("--kick-time SECONDS|LO:HI", "Apply each kick's impulse as a force over this long."),
    "pushes": ("--pushes N", "Consecutive pushes before the probe.", int),
    "push_gap_s": ("--push-gap SECONDS", "Between those pushes.", float),
}
_CONDITION_OPTIONS = {name: _make_condition_option(name, *row) for name, row in _CONDITIONS.items()}

PolicyGroup = Annotated[
    PolicySource, OptionGroup(PolicySource, policy=PolicyPath, term=Terms, controller=Controller)
]
ComputeGroup = Annotated[Compute, OptionGroup(Compute, engine=Engine)]
CommandValuesGroup = Annotated[dict[str, float] | None, OptionGroup(_parse_command_values)]
KindGroup = Annotated[PushKind | None, OptionGroup(_make_push_kind)]
ConditionsGroup = Annotated[Conditions | None, OptionGroup(_make_conditions, **_CONDITION_OPTIONS)]

EPISODE_OPTIONS = {
    "push": Push,
    "probe": Probe,
    "command": Command,
    "command_values": CommandValuesGroup,
    "conditions": ConditionsGroup,
}
"""The config fields that `audit`, `compare` and `switch-eval` share."""
