"""Convert a draft to the `policy.toml` table, and detect conflicts between its sources."""

from typing import Any

import numpy as np

from recaudit.importer.context import Context
from recaudit.importer.draft import Draft, Rank
from recaudit.importer.settings import SECTIONS
from recaudit.importer.term_names import LABEL
from recaudit.policy.description import FORMAT
from recaudit.robot.joints import expand_per_joint

PER_JOINT = (
    *(f"joints.{key}" for key in ("default", "kp", "kd", "torque_limit", "armature")),
    *(f"action.{key}" for key in ("scale", "offset", "target_min", "target_max")),
)
_ROUNDING = dict.fromkeys(("joints.kp", "joints.kd"), 0.051)
_ROUNDING |= dict.fromkeys(("joints.default", "action.scale"), 0.0051)
"""Deploy configs round gains to one decimal, and angles to two."""


def get_joint_values(context: Context, key: str, max_rank: Rank = Rank.ASSUMED) -> dict[str, float]:
    """Return `key` by joint name. Each source up to `max_rank` overrides the joints it covers."""
    own = context.driven if key.startswith("action.") else context.joints
    names = own if key.startswith("action.") else context.controlled
    values = np.full(len(names), np.nan)
    for entry in reversed(context.draft.entries.get(key, []) if own else []):
        if entry.rank > max_rank:
            continue
        value = entry.value
        if isinstance(value, list):
            value = dict(zip(own, expand_per_joint(key, value, own), strict=True))
        elif isinstance(value, dict) and entry.rank != Rank.GIVEN:
            value = {name: value[name] for name in names if name in value}
        values = expand_per_joint(key, value, names, np.nan if value is None else values)
    return {name: float(v) for name, v in zip(names, values, strict=True) if not np.isnan(v)}


def build_table(context: Context, terms: list[dict[str, Any]]) -> dict[str, Any]:
    """Return the draft's values and the observation `terms` as a `policy.toml` table."""
    draft, names, driven = context.draft, context.controlled, context.driven
    values = {key: draft.get(key) for key in draft.entries if key.partition(".")[0] in SECTIONS}
    for key in PER_JOINT:
        if context.is_complete and len(draft.entries.get(key, ())) == 1:
            continue  # as the user wrote it
        table = get_joint_values(context, key)
        whole = len(table) == len(driven if key.startswith("action.") else names)
        same = whole and len(set(table.values())) == 1
        values[key] = next(iter(table.values())) if same else table or None
    values |= {
        "network.state": draft.get_table("network.state") or None,
        "network.initial_state": draft.get_table("network.initial_state") or None,
        "network.file": None,
        "joints.names": names if context.joints else None,
        "action.joints": driven if driven and driven != names else None,
        "observation.terms": [
            {key: value for key, value in term.items() if (key, value) != ("joints", driven)}
            for term in terms
        ],
    }
    result: dict[str, Any] = {"format": FORMAT, "name": draft.get("name")}
    for key, value in values.items():
        section, _, name = key.partition(".")
        if value is not None:
            result.setdefault(section, {})[name] = value
    return result


def check_conflicts(draft: Draft) -> None:
    """Warn if a config contradicts the ONNX metadata. Between configs, mark the key missing."""
    for key, entries in draft.entries.items():
        first, *others = [entry for entry in entries if entry.rank != Rank.ASSUMED] or entries[:1]
        settled = first.rank == Rank.GIVEN or key.startswith("training.")
        for other in () if settled else others:
            if found := _find_difference(first.value, other.value, _ROUNDING.get(key, 1e-6)):
                path, value, other_value = found
                text = f"{first.origin} has {value} and {other.origin} has {other_value}"
                text += path and f" for{path}"
                if first.rank < other.rank:
                    draft.warn(f"{key}: {text}. The former is used.")
                else:
                    draft.mark_missing(key, f"{text}. Or leave out one of the two.")


def _find_difference(a: Any, b: Any, rounding: float) -> tuple[str, Any, Any] | None:
    """Return the path and both values of the first difference above `rounding`, or None."""
    if isinstance(a, float) and isinstance(b, list | dict):
        a = dict.fromkeys(b, a) if isinstance(b, dict) else [a] * len(b)
    elif isinstance(b, float) and isinstance(a, list | dict):
        b = dict.fromkeys(a, b) if isinstance(a, dict) else [b] * len(a)
    if isinstance(a, dict) and isinstance(b, dict):
        pairs = [(f" {key}", a[key], b[key]) for key in a if key in b and key != LABEL]
    elif isinstance(a, list) and isinstance(b, list):
        if len(a) != len(b):
            return "", f"{len(a)} entries", len(b)
        pairs = [(f" entry {index}", *pair) for index, pair in enumerate(zip(a, b, strict=True))]
    else:
        close = isinstance(a, float) and isinstance(b, float) and np.isclose(a, b, 0.005, rounding)
        return None if close or a == b else ("", a, b)
    for path, left, right in pairs:
        if found := _find_difference(left, right, rounding):
            return path + found[0], *found[1:]
    return None
