"""Checkpoint rollouts, so that a killed process loses only seconds."""

import shutil
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

from recaudit.arrays import select_rows, set_rows, to_host
from recaudit.env.state import EnvState
from recaudit.errors import RecauditError
from recaudit.rollout.runner import HostRunner
from recaudit.store.files import read_arrays, write_arrays
from recaudit.store.keys import flatten_tree, unflatten_tree

SAVE_EVERY_S = 2.0


class RolloutCheckpointer:
    """Stores the progress of named rollouts in a scratch directory.

    A deterministic program requests the same rollouts when it restarts. Finished ones return at
    once, and the interrupted one continues from its checkpoint.
    """

    def __init__(self, directory: Path) -> None:
        self._folder = directory
        self.report: Callable[[float], None] = lambda fraction: None
        """Receives the fraction of the current batch that has finished."""

    def run(
        self, name: str, runner: HostRunner, jobs: EnvState, *, outcomes_only: bool = False
    ) -> EnvState:
        """Call `runner.run`. With `outcomes_only`, only the result's `step` and `status` are valid."""
        path, first_step = self._folder / f"{name}.npz", np.array(jobs.step)
        jobs = _restore_jobs(path, jobs)
        saved_at = time.monotonic()

        def save_batch(batch: EnvState) -> None:
            rows = np.flatnonzero(
                (batch.step != first_step) & (batch.is_active | (not outcomes_only))
            )
            outcomes = {"all.step": batch.step, "all.status": batch.status, "all.rows": rows}
            write_arrays(path, flatten_tree(select_rows(batch, rows)) | outcomes)

        def on_segment(batch: EnvState) -> None:
            nonlocal saved_at
            self.report(1 - float(batch.is_active.mean()))
            if time.monotonic() - saved_at > SAVE_EVERY_S:
                save_batch(batch)
                saved_at = time.monotonic()

        result = runner.run(jobs, on_segment)
        save_batch(result)
        return result

    def clear(self) -> None:
        """Delete all checkpoints. Call it once their results are stored."""
        shutil.rmtree(self._folder, ignore_errors=True)


def _restore_jobs(path: Path, jobs: EnvState) -> EnvState:
    """Return `jobs` advanced to the checkpoint at `path`, or as given if it is missing or damaged."""
    try:
        saved, restored = read_arrays(path), to_host(jobs)
        expected = flatten_tree(select_rows(restored, saved["all.rows"]))
        expected |= {"all.step": restored.step, "all.status": restored.status}
        if any(saved[name].shape != array.shape for name, array in expected.items()):
            return jobs
        restored.step[:], restored.status[:] = saved["all.step"], saved["all.status"]
        set_rows(restored, saved["all.rows"], unflatten_tree(restored, saved))
    except RecauditError, LookupError, ValueError:
        return jobs
    return restored
