"""The result of an import: the keys read, the assumptions and the warnings."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from recaudit.importer.draft import Draft, Entry, Rank
from recaudit.policy.directory import Policy


@dataclass(frozen=True, kw_only=True)
class Assumption:
    """A value that no file gave. Setting `key` overrides it."""

    key: str
    value: Any
    why: str


@dataclass(frozen=True, kw_only=True)
class ImportResult:
    """The imported policy's path and dimensions, and the source of each value."""

    path: Path
    name: str
    observations: int
    actions: int
    control_s: float
    layout: list[tuple[str, int]]
    """Each observation term with its width, history included."""
    read: dict[str, list[str]]
    """The keys that each source supplied."""
    assumed: list[Assumption]
    warnings: list[str]

    def to_json(self) -> dict[str, Any]:
        return asdict(self) | {"path": str(self.path)}


def build_result(policy: Policy, draft: Draft) -> ImportResult:
    """Return the result for `policy`, with only the draft entries that took effect."""
    read: dict[str, list[str]] = {}
    assumed = []
    for key, entries in draft.entries.items():
        for entry in _get_effective_entries(entries) if not key.startswith("training.") else ():
            if entry.rank == Rank.ASSUMED:
                assumed.append(Assumption(key=key, value=entry.value, why=entry.origin))
            elif key not in read.setdefault(entry.origin, []):
                read[entry.origin].append(key)
    return ImportResult(
        path=policy.path,
        name=policy.name,
        observations=policy.observer.size,
        actions=len(policy.robot.driven),
        control_s=policy.robot.control_s,
        layout=[(slot.label, slot.index.size) for slot in policy.observer.slots],
        read=read,
        assumed=assumed,
        warnings=draft.warnings,
    )


def _get_effective_entries(entries: list[Entry]) -> list[Entry]:
    """Return the first entry or, for tables, each entry with the keys that it adds."""
    result, covered = list[Entry](), set[str]()
    for entry in entries:
        if not isinstance(entry.value, dict):
            return result or [entry]
        if rest := {key: value for key, value in entry.value.items() if key not in covered}:
            result.append(entry._replace(value=rest))
            covered.update(rest)
    return result
