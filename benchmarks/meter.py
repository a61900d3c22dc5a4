"""Count the control steps of the `mujoco` engine, and the time that MuJoCo spends on them."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any
from unittest import mock

import numpy as np
from mujoco.batch import Batch


@dataclass
class PhysicsMeter:
    steps: int = 0
    physics_s: float = 0.0
    """Time inside `Batch.step`, summed over threads."""


@contextmanager
def measure_physics() -> Iterator[PhysicsMeter]:
    """Instrument `Batch.step`. One call is one control step for every benchmarked policy."""
    meter, lock, step = PhysicsMeter(), threading.Lock(), Batch.step

    def step_with_metering(batch: Batch, is_active: np.ndarray, *args: Any) -> None:
        start_time = time.perf_counter()
        step(batch, is_active, *args)
        with lock:
            meter.physics_s += (time.perf_counter() - start_time) * batch.nthread
            meter.steps += int(np.count_nonzero(is_active))

    with mock.patch.object(Batch, "step", step_with_metering):
        yield meter
