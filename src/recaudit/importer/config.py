"""Load YAML or JSON as plain data, with size limits and errors that name the invalid key."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from recaudit.errors import RecauditError
from recaudit.store.files import MAX_DEPTH, read_json, read_text

MAX_BYTES = 2_000_000

_SLICE = re.compile(r"slice\({0},{0},{0}\)".format(r" *(None|-?\d{1,9}) *"))


@dataclass(frozen=True)
class Config:
    """A node of a config file. An absent key gives an empty node, which is falsy."""

    value: Any
    file: str
    key: str = ""
    lookups: dict[str, set[str]] = field(default_factory=dict, compare=False, repr=False)
    """The names that were looked up in each table, by its key. All nodes of a file share it."""

    def __bool__(self) -> bool:
        return self.value not in (None, {}, [])

    def __getitem__(self, key: str) -> Config:
        """Return the node at the dotted `key`, and mark it as read."""
        head, _, rest = key.partition(".")
        self.lookups.setdefault(self.key, set()).add(head)
        child = self._make_child(head, self.value[head] if head in self else None)
        return child[rest] if rest else child

    def __contains__(self, name: str) -> bool:
        return isinstance(self.value, dict) and name in self.value

    def get_unread_items(self) -> list[tuple[str, Config]]:
        """Return the entries of a table that have not been looked up."""
        read = self.lookups.get(self.key, ())
        return [(name, entry) for name, entry in self.items() if name not in read] if self else []

    def get_absent_keys(self) -> list[str]:
        """Return the names that were looked up in this table and are not in it."""
        return [name for name in self.lookups.get(self.key, ()) if name not in self]

    def items(self) -> Iterator[tuple[str, Config]]:
        """Return the entries of a table in file order."""
        if not isinstance(self.value, dict):
            raise self.make_error("a table")
        return ((str(key), self._make_child(key, value)) for key, value in self.value.items())

    def to_list(self) -> list[Config]:
        if not isinstance(self.value, list):
            raise self.make_error("a list")
        return [self._make_child(index, value) for index, value in enumerate(self.value)]

    def to_float(self) -> float:
        """Return a number. Strings are converted, since YAML 1.1 parses `5e-3` as one."""
        try:
            if not isinstance(self.value, bool) and not math.isnan(number := float(self.value)):
                return number
        except TypeError, ValueError, OverflowError:
            pass
        raise self.make_error("a number")

    def to_positive(self) -> float:
        if not 0 < (number := self.to_float()) < math.inf:
            raise self.make_error("a number above 0")
        return number

    def to_int(self) -> int:
        """Return a non-negative integer."""
        if (number := self.to_float()) < 0 or not number.is_integer():
            raise self.make_error("a non-negative integer")
        return int(number)

    def to_bool(self, default: bool = False) -> bool:
        if self and not isinstance(self.value, bool):
            raise self.make_error("true or false")
        return self.value if self else default

    def to_floats(self, count: int | None = None) -> list[float]:
        """Return a list of numbers. A scalar is broadcast to `count` values."""
        if not isinstance(self.value, list):
            return [self.to_float()] * (count or 1)
        if count not in (None, len(self.value)):
            raise RecauditError(
                f"{self.key} in {self.file} has {len(self.value)} values, and {count} are needed. "
                "Check that the config, the network and the scene belong together."
            )
        return [row.to_float() for row in self.to_list()]

    def to_bounds(self) -> list[float] | None:
        """Return `[low, high]`, or None for an empty node."""
        if self and not isinstance(self.value, list):
            raise self.make_error("a list [low, high]")
        return self.to_floats(2) if self else None

    def to_names(self) -> list[str]:
        """Return a list of strings. A single string gives a list of one."""
        names = [node.value for node in ([self] if isinstance(self.value, str) else self.to_list())]
        if not all(isinstance(name, str) for name in names):
            raise self.make_error("a list of names")
        return names

    def to_symmetric_bounds(self) -> list[float] | None:
        """Return `[-value, value]` for a positive value, or None for an empty node."""
        return [-self.to_positive(), self.to_positive()] if self else None

    def get_nonempty_items(self) -> dict[str, Config]:
        """Return the non-empty entries of an optional table."""
        return {name: entry for name, entry in self.items() if entry} if self else {}

    def map_joints(self, joints: Sequence[str]) -> dict[str, float]:
        """Return the values by joint name, given a scalar or a list in the order of `joints`."""
        return dict(zip(joints, self.to_floats(len(joints)), strict=True))

    def pick_from(self, options: Sequence[Any]) -> list[Any]:
        """Return the `options` selected by an index list or by a `slice(...)` string."""
        if isinstance(self.value, str) and (match := _SLICE.fullmatch(self.value)):
            start, stop, step = (None if part == "None" else int(part) for part in match.groups())
            return list(options[start : stop : step or 1])
        indices = [row.to_int() for row in self.to_list()]
        if any(index >= len(options) for index in indices):
            raise self.make_error(f"a list of indices below {len(options)}")
        return [options[index] for index in indices]

    def describe(self) -> str:
        """Return a clause that names the key, the file and the value."""
        found = "missing" if self.value is None else f"{self.value!r:.80}"
        return f"{self.key} in {self.file} is {found}"

    def make_error(self, expected: str) -> RecauditError:
        """Return an error that names the key, its value and the `expected` value."""
        return RecauditError(f"{self.describe()}. It must be {expected}.")

    def _make_child(self, key: object, value: Any) -> Config:
        return Config(value, self.file, f"{self.key}.{key}".removeprefix("."), self.lookups)


def read_config(path: Path) -> Config:
    """Read a YAML or JSON file of at most `MAX_BYTES`. No tag in it runs code."""
    if (size := path.stat().st_size) > MAX_BYTES:
        raise RecauditError(
            f"{path} has {size:,} bytes, and the limit for a config is {MAX_BYTES:,}. "
            "Remove the sections that do not describe the policy."
        )
    is_json = path.suffix.lower() == ".json"
    return Config(read_json(path, "Correct it.") if is_json else read_yaml(path), path.name)


MAX_VALUES = 200_000
"""After alias expansion. Every 100 characters of a string count as a further value."""


_DEPTH_ERROR = f"is nested over {MAX_DEPTH} levels deep. Flatten it."


def read_yaml(path: Path) -> Any:
    """Return the document in `path`, with `!!python/...` values as lists, tables and strings."""
    text = read_text(path)
    try:
        _check_limits(text, path)
        return yaml.load(text, _PlainLoader)
    # PyYAML raises the last two for a value that contradicts its tag, such as `!!bool 3`.
    except (yaml.YAMLError, ValueError, KeyError, AttributeError) as error:
        if "nesting depth" in str(error):  # libyaml scans ahead and reaches its own limit first
            raise RecauditError(f"{path} {_DEPTH_ERROR}") from error
        raise RecauditError(f"{path} is not valid YAML: {error}\nCorrect that line.") from error


def _check_limits(text: str, path: Path) -> None:
    """Measure the expanded document from parser events, which need no recursion."""
    extents: dict[str | None, tuple[int, int]] = {}  # value count and height, by anchor
    stack: list[tuple[str | None, int]] = []  # anchor and preceding value count
    heights, total = [0], 0
    for event in yaml.parse(text, _PlainLoader):
        count = height = 0
        if isinstance(event, yaml.CollectionStartEvent):
            stack.append((event.anchor, total))
            heights.append(0)
            extents[event.anchor] = (0, MAX_DEPTH + 1)  # an alias to it from inside is a cycle
            count = 1
        elif isinstance(event, yaml.CollectionEndEvent):
            (anchor, start), height = stack.pop(), heights.pop() + 1
            extents[anchor] = (total - start, height)
        elif isinstance(event, yaml.ScalarEvent):
            count, height = extents[event.anchor] = (1 + len(event.value) // 100, 0)
        elif isinstance(event, yaml.AliasEvent):
            count, height = extents.get(event.anchor, (1, 0))
        total += count
        heights[-1] = max(heights[-1], height)
        if len(stack) + height > MAX_DEPTH:
            raise RecauditError(f"{path} {_DEPTH_ERROR}")
        if total > MAX_VALUES:
            raise RecauditError(
                f"{path} has over {MAX_VALUES:,} values once its aliases are expanded. "
                "Remove the sections that do not describe the policy."
            )


class _PlainLoader(yaml.CSafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value if isinstance(node, yaml.MappingNode) else ():
            if isinstance(key, yaml.ScalarNode) and key.value != "<<":
                if key.value in seen:
                    line = key.start_mark.line + 1
                    raise ValueError(f"'{key.value}' appears again on line {line}")
                seen.add(key.value)
        return super().construct_mapping(node, deep)

    def construct_tagged(self, tag: str, node: Any) -> Any:
        if isinstance(node, yaml.ScalarNode):
            return node.value or tag.partition("python/name:")[2]
        if isinstance(node, yaml.MappingNode):
            return self.construct_mapping(node, deep=True)
        values = self.construct_sequence(node, deep=True)
        # Isaac Lab 3 writes slices as this string.
        return f"slice({','.join(map(str, values))})" if tag.endswith(".slice") else values


_PlainLoader.add_multi_constructor("", _PlainLoader.construct_tagged)
