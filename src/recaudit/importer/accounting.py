"""Key accounting: a config key is applied, declared harmless, reported, or refused by name."""

import difflib
import re
from collections.abc import Mapping
from typing import Any

from recaudit.importer.config import Config
from recaudit.importer.draft import Draft


def check_keys(
    table: Config,
    draft: Draft,
    setting: str,
    harmless: str = "",
    defaults: Mapping[str, Any] | None = None,
    unmodelled: str = "",
) -> None:
    """Refuse the keys of `table` that no reader has looked up. Null and empty values pass.

    Args:
        table: A group, term, action, actuator or command, after it has been read.
        draft: Receives the refusals and the warnings.
        setting: The import settings that can reproduce the effect of a key of `table`.
        harmless: A regular expression for the keys that affect only training or display.
        defaults: The keys that have no effect at the given value.
        unmodelled: A regular expression for physical effects of training for which the scene's
            model stands in. Non-zero values are listed in a warning.
    """
    defaults = defaults or {}
    for name, entry in table.get_unread_items():
        # An enum is dumped as a list that holds its value.
        is_default = name in defaults and entry.value in (defaults[name], [defaults[name]])
        if not entry or is_default or re.fullmatch(harmless, name):
            continue
        if re.fullmatch(unmodelled, name):
            if entry.value != 0:
                draft.record(table.file, {"training.unmodelled": {name: True}})
        elif nearest := difflib.get_close_matches(name, table.get_absent_keys(), 1, 0.8):
            refuse_key(entry, draft, f"Did you mean '{nearest[0]}'? Or reproduce it with {setting}")
        elif entry.value == 0 and name not in defaults:
            draft.warn(f"{entry.describe()}. This key is unknown, and is assumed to be disabled.")
        else:
            refuse_key(entry, draft, f"Import cannot apply it. Reproduce its effect with {setting}")


def check_width(stated: Config, actual: int, what: str, draft: Draft) -> None:
    """Refuse a `stated` count of `what` that differs from the network's `actual` count."""
    if stated and stated.to_int() != actual:
        advice = f"The network has {actual} {what}. Give the config that belongs to this network"
        refuse_key(stated, draft, advice)


def refuse_key(entry: Config, draft: Draft, advice: str) -> None:
    """Refuse `entry` unless the setting `config.ignore` lists its key."""
    if any(entry.key in (given.value or ()) for given in draft.entries.get("config.ignore", ())):
        draft.warn(f"{entry.describe()}. It is not applied, because config.ignore lists it.")
    else:
        draft.refused_keys[entry.key] = f"{entry.describe()}. {advice}."
