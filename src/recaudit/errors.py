"""The exception for invalid input, and the validators that configs share."""

import difflib
import math
import numbers
from collections.abc import Iterable


class RecauditError(Exception):
    """Invalid input. The message names the cause and the fix."""


def make_choice_error(what: str, name: str, choices: Iterable[str]) -> RecauditError:
    """Return the error for a `name` that is not in `choices`, with the closest match."""
    choices = list(choices)
    nearest = difflib.get_close_matches(name, choices, n=1)
    hint = f" Did you mean '{nearest[0]}'?" if nearest else ""
    return RecauditError(f"Unknown {what} '{name}'.{hint} Choices: {', '.join(choices) or 'none'}.")


def check_choice(what: str, name: str, choices: Iterable[str]) -> None:
    """Raise unless `name` is in `choices`."""
    if name not in (choices := list(choices)):
        raise make_choice_error(what, name, choices)


def check_count(name: str, value: int, low: int, high: int) -> None:
    """Raise unless `value` is an integer in [`low`, `high`]."""
    if not isinstance(value, numbers.Integral) or not low <= value <= high:
        raise RecauditError(f"{name} must be a whole number from {low:,} to {high:,}, not {value}.")


def check_number(name: str, value: float, low: float, high: float) -> None:
    """Raise unless `value` is finite and in [`low`, `high`]."""
    if not (math.isfinite(value) and low <= value <= high):
        raise RecauditError(f"{name} must be a number from {low:g} to {high:g}, not {value:g}.")
