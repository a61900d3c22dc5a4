"""An incomplete policy description: each value with its source, and the missing keys."""

import json
import shlex
from collections.abc import Mapping, Sequence
from enum import IntEnum
from typing import Any, NamedTuple

from recaudit.errors import RecauditError

PLACEHOLDER = "VALUE"
"""Stands in a suggested command for a value that no file indicates."""


class IncompleteImportError(RecauditError):
    """An import that can proceed once `arguments` are appended to its command line."""

    def __init__(self, message: str, arguments: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.arguments = list(arguments)


class Rank(IntEnum):
    """The priority of a source. The lowest value takes precedence."""

    GIVEN = 0  # by the user
    EXPORTED = 1  # stored in the network by its training run
    READ = 2  # from a config
    ASSUMED = 3


class Entry(NamedTuple):
    """One source's value for a key."""

    value: Any
    rank: Rank
    origin: str  # the source file, or the reason for an assumption


class Draft:
    """The entries for each dotted key, such as `joints.kp`, sorted by rank."""

    def __init__(self) -> None:
        self.entries: dict[str, list[Entry]] = {}
        self.warnings: list[str] = []
        self.refused_keys: dict[str, str] = {}
        """The message for each config key that can be neither applied nor ignored."""
        self.suggestions: dict[str, Any] = {}
        """The value to propose for a missing key, where the files indicate one."""
        self._missing: dict[str, str] = {}
        self._required: dict[str, str] = {}

    def __contains__(self, key: str) -> bool:
        return key in self.entries

    def get(self, key: str) -> Any:
        """Return the highest-priority value of `key`, or None."""
        return self.entries[key][0].value if key in self else None

    def get_table(self, key: str) -> dict[str, Any]:
        """Merge the tables under `key`. Higher-priority keys override, and come last."""
        result: dict[str, Any] = {}
        for entry in reversed(self.entries.get(key, [])):
            for name, value in (entry.value or {}).items():
                below = result.pop(name, None)
                nested = isinstance(below, dict) and isinstance(value, dict)
                result[name] = below | value if nested else value
        return result

    def is_given(self, key: str) -> bool:
        return key in self and self.entries[key][0].rank == Rank.GIVEN

    def record(self, origin: str, values: Mapping[str, Any], rank: Rank = Rank.READ) -> None:
        """Add `values`. The first within a rank takes precedence. Only a given None unsets a key."""
        for key, value in values.items():
            if value is not None or rank == Rank.GIVEN:
                candidates = [*self.entries.get(key, ()), Entry(value, rank, origin)]
                self.entries[key] = sorted(candidates, key=lambda entry: entry.rank)

    def assume(self, reason: str, values: Mapping[str, Any]) -> None:
        """Add default `values`, which any file or setting overrides."""
        self.record(reason, values, Rank.ASSUMED)

    def warn(self, warning: str) -> None:
        if warning not in self.warnings:
            self.warnings.append(warning)

    def mark_missing(self, key: str, reason: str) -> None:
        """Mark `key` as missing unless the user has set it."""
        if not self.is_given(key):
            self._missing.setdefault(key, reason)

    def require(self, key: str, reason: str) -> None:
        """Mark `key` as missing unless a file or the user sets it. Assumptions do not count."""
        self._required.setdefault(key, reason)

    def require_term_option(self, names: Sequence[str], option: str, reason: str) -> None:
        """Require `terms.NAME.option` for one of a term's `names`."""
        is_set = any(option in self.get_table(f"terms.{name}") for name in names)
        if not is_set and not self.is_given("observation.terms"):
            self.mark_missing(f"terms.{names[0]}.{option}", reason)

    @property
    def missing(self) -> dict[str, str]:
        """Return the reason for each key that the user must still set."""
        known = {key for key, entries in self.entries.items() if entries[0].rank != Rank.ASSUMED}
        unmet = {key: reason for key, reason in self._required.items() if key not in known}
        return self._missing | unmet

    def check_complete(self) -> None:
        """Raise one error that lists every missing and every refused key."""
        lines, arguments = [], []
        if missing := self.missing:
            lines += [
                "These keys are missing. Give each with --set KEY=VALUE or in a TOML file:",
                *(f"  {key}: {reason}" for key, reason in missing.items()),
            ]
            for key in missing:
                value = json.dumps(self.suggestions[key]) if key in self.suggestions else None
                arguments += ["--set", f"{key}={value or PLACEHOLDER}"]
        if self.refused_keys:
            keys = [*(self.get("config.ignore") or ()), *self.refused_keys]
            setting = f"config.ignore={json.dumps(keys, ensure_ascii=False)}"
            arguments += ["--set", setting]
            lines += [
                "These config keys are not applied:",
                *(f"  {message}" for message in self.refused_keys.values()),
                "Once each is reproduced or known to have no effect, add: "
                f"--set {shlex.quote(setting)}",
            ]
        if lines:
            raise IncompleteImportError("\n".join(lines), arguments)
