"""Shared benchmark helpers: the machine description and Markdown tables."""

import platform
from collections.abc import Iterable, Sequence
from importlib.metadata import version
from pathlib import Path

from recaudit.engines.mujoco_batch import count_usable_cores


def describe_machine() -> str:
    """Return the core count, processor model and library versions."""
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.is_file() else []
    names = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    processor = names[0] if names else platform.machine()
    return f"{count_usable_cores()} cores ({processor}), MuJoCo {version('mujoco')}, JAX {version('jax')}"


def format_markdown_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Format `header` and `rows` as a Markdown table."""
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines)
