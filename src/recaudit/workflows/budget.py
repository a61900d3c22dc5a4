"""Track a workflow's time over all invocations, and measure the simulation speed."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import NonNegativeFloat, TypeAdapter

from recaudit.progress import Progress
from recaudit.rollout.runner import HostRunner
from recaudit.store.files import read_json, write_json
from recaudit.store.validation import RESTART_FIX, validate_record

_BUDGET_FILE = "budget.json"
USABLE_FRACTION = 0.96
"""The fraction of a budget that is planned. The remainder absorbs estimation errors."""
_SAVE_INTERVAL_S = 5.0
_BENCHMARK_S = 1.5


@dataclass
class _BudgetState:
    seconds: NonNegativeFloat
    decisions: dict[str, Any]


class BudgetTracker:
    """Stores the elapsed time and each time-dependent decision, so a resumed run repeats them."""

    def __init__(self, directory: Path, minutes: float, progress: Progress) -> None:
        self._path, self._limit, self._progress = directory / _BUDGET_FILE, 60 * minutes, progress
        stored = _BudgetState(0.0, {})
        if self._path.is_file():
            stored = validate_record(read_json(self._path, RESTART_FIX), _BudgetState, self._path)
        self._decisions = stored.decisions
        self._save_time = time.monotonic()
        self._start_time = self._save_time - stored.seconds

    @property
    def elapsed_s(self) -> float:
        return time.monotonic() - self._start_time

    @property
    def remaining_s(self) -> float:
        return USABLE_FRACTION * self._limit - self.elapsed_s

    def load_or_compute[Decision](
        self, name: str, kind: type[Decision], choose: Callable[[], Decision]
    ) -> Decision:
        """Return the decision stored under `name` in budget.json, or call `choose` and store it."""
        if name not in self._decisions:
            self._decisions[name] = TypeAdapter(kind).dump_python(choose(), mode="json")
            self._save_state()
        return validate_record(self._decisions[name], kind, self._path)

    def track_stage(self, stage: str) -> Progress:
        """Return a progress callback that prefixes `stage` and periodically saves the elapsed time."""

        def report_progress(task: str, done: float = 0, total: float = 0, note: str = "") -> None:
            if time.monotonic() - self._save_time > _SAVE_INTERVAL_S:
                self._save_state()
            self._progress(f"{stage}: {task}", done, total, note)

        return report_progress

    def _save_state(self) -> None:
        write_json(self._path, {"seconds": self.elapsed_s, "decisions": self._decisions})
        self._save_time = time.monotonic()


def measure_steps_per_second(runner: HostRunner) -> float:
    """Return the control steps per second of a full batch, excluding compilation."""
    low, high = runner.env_spec.command_ranges.T
    commands = np.linspace(low, high, runner.width)
    env_states = runner.run(runner.reset_envs(commands).with_end_step(8))
    start_time, start_steps = time.monotonic(), env_states.step.sum()
    while (seconds := time.monotonic() - start_time) < _BENCHMARK_S:
        env_states = runner.run(env_states.with_end_step(env_states.step + 16))
    return max(float(env_states.step.sum() - start_steps), 1.0) / seconds
