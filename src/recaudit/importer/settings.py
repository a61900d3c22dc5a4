"""The user's inputs: files by role, a complete or partial `policy.toml`, and overrides."""

import reprlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, TypeAdapter, ValidationError

from recaudit.errors import RecauditError, check_choice
from recaudit.importer.draft import PLACEHOLDER, Draft, Rank
from recaudit.policy.description import FORMAT, Description
from recaudit.policy.directory import DESCRIPTION, NETWORK, SCENE
from recaudit.robot.config import Range, Section
from recaudit.store.files import parse_toml, read_toml
from recaudit.store.runs import check_format

UNSET = "none"
"""TOML has no null, so this string unsets a value that a file supplied."""

SECTIONS = {
    name: field.annotation
    for name, field in Description.model_fields.items()
    if isinstance(field.annotation, type) and issubclass(field.annotation, Section)
}
"""The tables of `policy.toml`."""

_TYPES: dict[str, Any] = {
    "format": int,
    "name": str,
    "scene": str,
    **{
        f"{name}.{key}": field.annotation
        for name, section in SECTIONS.items()
        for key, field in section.model_fields.items()
    },
    "observation.terms": list[dict[str, Any]],
    # The remaining keys control the import, and do not appear in policy.toml.
    "joints.names": list[str] | str,
    "preset": str,
    "weights.activation": str,
    "weights.input_size": Annotated[int, Field(ge=1, le=100_000)],
    "config.ignore": list[str],
    "config.gain_order": Literal["motor", "policy"],
    "mjcf.obstacles": Literal["keep", "remove"],
    "mjcf.option": dict[str, Any],
    "mjcf.geoms": dict[str, dict[str, Any]],
}
_PATHS = ("scene", "network.file")


def read_settings(draft: Draft, path: Path) -> None:
    """Record a TOML file. Paths in it are relative to its directory."""
    table = read_toml(path)
    check_format(table.get("format", FORMAT), FORMAT, path)
    values = _flatten_settings(table, str(path))
    values |= {key: path.parent / values[key] for key in _PATHS if values.get(key)}
    draft.record(path.name, values, Rank.GIVEN)


def read_overrides(draft: Draft, overrides: Mapping[str, Any]) -> None:
    """Record `overrides` by dotted TOML key. The last takes precedence."""
    tables = []
    for key, value in overrides.items():
        try:
            table = leaf = parse_toml(f"{key} = 0", "--set")
        except RecauditError as error:
            raise RecauditError(
                f"'{key:.80}' is no key. Write it like action.scale, or joints.kd.\".*_knee\"."
            ) from error
        while isinstance(inner := leaf[name := next(iter(leaf))], dict):
            leaf = inner
        leaf[name] = value
        tables.append(_flatten_settings(table, "--set"))
    # Further commands follow the order in which their keys were first given.
    draft.entries |= {key: [] for values in tables for key in values if key not in draft}
    for values in reversed(tables):
        draft.record("--set", values, Rank.GIVEN)


def _flatten_settings(table: Mapping[str, Any], origin: str) -> dict[str, Any]:
    """Return values by dotted key, validated now because readers use them before parsing."""
    values = {}
    for name, value in table.items():
        if name in _TYPES:
            values[name] = value
            continue
        heads = dict.fromkeys([*(key.partition(".")[0] for key in _TYPES), "terms"])
        check_choice(f"key in {origin}", name, heads)
        if not isinstance(value, dict):
            raise RecauditError(f"{name} in {origin} is a table. Set its keys, as {name}.KEY.")
        for key in value if name not in ("terms", "commands") else ():
            siblings = [known for known in _TYPES if known.startswith(f"{name}.")]
            check_choice(f"key in {origin}", f"{name}.{key}", siblings)
        values |= {f"{name}.{key}": item for key, item in value.items()}
    return {key: _validate_value(key, value, origin) for key, value in values.items()}


def _validate_value(key: str, value: Any, origin: str) -> Any:
    expected: Any = Range if key.startswith("commands.") else _TYPES.get(key, dict[str, Any])
    if PLACEHOLDER in (list(value.values()) if isinstance(value, dict) else [value]):
        raise RecauditError(f"{key} in {origin} has the placeholder {PLACEHOLDER}. Replace it.")
    if not key.startswith("terms.") and (
        value is None or (isinstance(value, str) and value == UNSET)
    ):
        return None
    if isinstance(value, bool) and _TYPES.get(key) is not bool:  # pydantic would read it as 1 or 0
        raise RecauditError(f"{key} in {origin} is {str(value).lower()}. It takes no Boolean.")
    try:
        adapter = TypeAdapter[Any](expected, config={"allow_inf_nan": False})
        return adapter.validate_python(value)
    except ValidationError as error:
        problem = error.errors()[0]["msg"]
        raise RecauditError(f"{key} in {origin} is {reprlib.repr(value)}. {problem}.") from error


_ROLES = {
    **dict.fromkeys((".xml", ".mjcf", ".urdf"), "scene"),
    **dict.fromkeys((".yaml", ".yml", ".json"), "config"),
    ".safetensors": "tensors",
    ".toml": "settings",
}


@dataclass(frozen=True)
class InputFiles:
    """The input paths. Any whose suffix has no other role is a network."""

    paths: Sequence[Path]

    def __post_init__(self) -> None:
        for path in self.paths:
            if not path.exists():
                raise RecauditError(f"{path} does not exist. Check the path.")

    def get_paths(self, role: str) -> list[Path]:
        """Return the paths whose `role` is `scene`, `config`, `settings`, `tensors` or `network`."""
        paths = [p / DESCRIPTION if (p / DESCRIPTION).is_file() else p for p in self.paths]
        return [path for path in paths if _ROLES.get(path.suffix.lower(), "network") == role]

    def find_scene(self, draft: Draft) -> Path:
        return self._find_one(
            "scene", draft.get("scene"), SCENE, "a robot or scene MJCF, or a URDF"
        )

    def find_network(self, draft: Draft) -> Path:
        what = "an ONNX or TorchScript file, a Brax checkpoint directory or an rsl_rl checkpoint"
        return self._find_one("network", draft.get("network.file"), NETWORK, what)

    def _find_one(self, role: str, named: str | Path | None, default: str, what: str) -> Path:
        """Return the path given, else `named` by a setting, else `default` next to policy.toml."""
        nearby = [p.parent / default for p in self.get_paths("settings") if p.name == DESCRIPTION]
        fallback = [Path(named)] if named else [path for path in nearby if path.exists()]
        found = self.get_paths(role) or fallback
        if len(found) != 1:
            names = " and ".join(map(str, found))
            problem = f"{names} are each" if found else "None of the files is"
            raise RecauditError(f"{problem} a {role}. Give one: {what}.")
        return found[0]
