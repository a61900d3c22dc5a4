"""Validate the JSON files of a run directory, and report damage with its cause and a fix."""

import json
from pathlib import Path
from typing import Annotated, Any, NoReturn, NotRequired, TypedDict

from pydantic import ConfigDict, Field, TypeAdapter, ValidationError, with_config

from recaudit.errors import RecauditError

RESTART_FIX = "Restore it, or repeat the command that wrote it with a new --out."
"""For a file that the rest of its directory depends on."""
RECOMPUTE_FIX = (
    "Delete it and the summary.json of each run that contains it, then repeat the command that "
    "wrote it."
)
"""For a file that resuming the run writes again."""

type _Range = Annotated[list[float], Field(min_length=2, max_length=2)]


def make_damage_error(path: Path, cause: str, fix: str = RESTART_FIX) -> RecauditError:
    """Return the error for a stored file whose content is not what recaudit wrote."""
    return RecauditError(f"{path} is damaged ({cause}). {fix}")


def validate_record[Record](
    value: Any, schema: type[Record], path: Path, fix: str = RESTART_FIX
) -> Record:
    """Convert `value`, the JSON content of `path`, to `schema`. It must hold no NaN or infinity."""
    try:
        json.dumps(value, allow_nan=False, default=str)
        return TypeAdapter(schema).validate_python(value)
    except ValidationError as error:
        first = error.errors()[0]
        location = ".".join(map(str, first["loc"])) or "top level"
        raise make_damage_error(path, f"{location}: {first['msg']}", fix) from error
    except (ValueError, RecauditError) as error:
        raise make_damage_error(path, str(error), fix) from error


@with_config(ConfigDict(extra="forbid", strict=True))
class _PushKind(TypedDict):
    duration_s: float | None
    body: str | None


@with_config(ConfigDict(strict=True))
class _SharedSettings(TypedDict, total=False):
    """The settings that later stages read from a run of any kind."""

    policy: str
    wiring: str
    engine: str
    seed: int
    episodes: int
    snapshots: int
    training_snapshots: int
    branches: int
    delays: list[int]
    sampling: str
    full_horizon: bool
    undisturbed: bool
    horizon_s: float
    budget_minutes: float
    tolerance: float | None
    push: _Range | None
    probe: _Range | None
    command: Annotated[list[float], Field(min_length=3, max_length=3)] | None
    command_values: dict[str, float] | None
    kind: _PushKind
    conditions: dict[str, Any] | None
    experiments: list[str]
    check_at: int | None
    stateless: bool


class Manifest(TypedDict):
    """The content of `run.json`."""

    kind: str
    settings: _SharedSettings
    versions: NotRequired[dict[str, str]]


class StoredSettings(dict[str, Any]):
    """The settings in the manifest at `path`. Indexing by a missing key reports it as damaged."""

    path: Path

    def __missing__(self, key: str) -> NoReturn:
        raise make_damage_error(self.path, f"settings.{key} is missing")
