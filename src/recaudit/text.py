"""Formatting that messages in several layers share."""

from collections.abc import Iterable

_MAX_NAMES = 4


def format_names(names: Iterable[str], separator: str = ", ") -> str:
    """Join the first `_MAX_NAMES` names, and append the count of the others."""
    names = list(names)
    suffix = f" and {len(names) - _MAX_NAMES} more" if len(names) > _MAX_NAMES else ""
    return separator.join(names[:_MAX_NAMES]) + suffix
