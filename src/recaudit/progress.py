"""The progress callback of every stage."""

from collections.abc import Callable
from typing import Protocol


class Progress(Protocol):
    """Called often during a stage. A `total` of 0 means that it is unknown."""

    def __call__(self, task: str, done: float = 0, total: float = 0, note: str = "") -> None: ...


def ignore_progress(task: str, done: float = 0, total: float = 0, note: str = "") -> None:
    """Discard the report."""


def make_partial_progress(
    progress: Progress, task: str, done: float, size: float, total: float
) -> Callable[[float], None]:
    """Return a callback for the completed fraction of `size` units, after `done` of `total`."""
    return lambda fraction: progress(task, done + fraction * size, total)
