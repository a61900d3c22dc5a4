"""The `mujoco` engine: MuJoCo's own thread pool."""

import os
import threading

import mujoco
import numpy as np
from jaxtyping import Bool
from mujoco.batch import Batch, SimulationError

from recaudit.arrays import Array
from recaudit.engines.base import Engine, PhysicsInput, PhysicsState
from recaudit.engines.variation import Variation, compute_model_fields
from recaudit.errors import RecauditError

_W = mujoco.mjtWarning
_DIVERGED = [
    int(w) for w in (_W.mjWARN_BADQPOS, _W.mjWARN_BADQVEL, _W.mjWARN_BADQACC, _W.mjWARN_BADCTRL)
]
_OVERFLOWED = [int(_W.mjWARN_CONTACTFULL), int(_W.mjWARN_CNSTRFULL)]
_MAX_WORKERS = 4
"""More Python threads than this contend for the interpreter lock."""


def count_usable_cores() -> int:
    """Return the CPU affinity count, which a job scheduler may have reduced."""
    return os.process_cpu_count() or 1


class MujocoEngine:
    """Steps only the active environments, in float64 within a step."""

    def __init__(self, model: mujoco.MjModel, pushed_body: int, threads: int | None = None) -> None:
        self._model, self._body = model, pushed_body
        self._threads = threads or count_usable_cores()
        self._batches: dict[tuple[int, bool], Batch] = {}
        self._written: dict[int, np.ndarray] = {}

    def split_threads(self) -> list[Engine]:
        """Divide the threads, so that one engine's network inference overlaps the others' physics."""
        groups = np.array_split(np.arange(self._threads), min(self._threads, _MAX_WORKERS))
        return [MujocoEngine(self._model, self._body, len(group)) for group in groups]

    def step(
        self, physics: PhysicsState, physics_input: PhysicsInput, substeps: int
    ) -> tuple[PhysicsState, Bool[Array, " envs"]]:
        is_active = np.asarray(physics_input.is_active)
        batch = self._get_batch(len(is_active), physics_input.variation)
        fields = [batch.qpos, batch.qvel, batch.act, batch.qacc_warmstart]
        for field, values in zip(fields, physics[:4], strict=True):
            field[:] = values
        if physics.sensordata is not None:
            fields.append(batch.sensordata)  # only a field bound before the step is filled
        batch.ctrl[:] = physics_input.ctrl
        batch.xfrc_applied[:, self._body, :3] = physics_input.force_w
        batch.warning[:] = 0
        failed = np.zeros(len(is_active), bool)
        try:
            with _quiet_warnings:
                batch.step(is_active, substeps)
        except SimulationError as error:
            if any("mj_stackAlloc" in batch.error(int(index)) for index in error.ids):
                raise _make_overflow_error(self._model) from error
            failed[error.ids] = True
        counts = batch.warning[:, :, 1]
        failed |= counts[:, _DIVERGED].any(axis=1)
        if counts[~failed][:, _OVERFLOWED].any():
            raise _make_overflow_error(self._model)
        with np.errstate(over="ignore"):
            return PhysicsState(*(field.astype(np.float32) for field in fields)), failed

    def _get_batch(self, num_envs: int, variation: Variation | None) -> Batch:
        """Return the batch of `num_envs`, with `variation` applied to its per-environment models."""
        key = num_envs, variation is None
        if key not in self._batches:
            self._batches[key] = Batch(self._model, num_envs, self._threads)
        batch = self._batches[key]
        if variation is not None:
            requested = np.array(variation, float)
            rows = np.flatnonzero((requested != self._written.get(num_envs, np.nan)).any(axis=0))
            if len(rows):
                changed = compute_model_fields(
                    self._model, self._body, Variation(*requested[:, rows])
                )
                for name, values in changed.items():
                    batch.expand(name)[rows] = values
                self._written[num_envs] = requested
        return batch


def _make_overflow_error(model: mujoco.MjModel) -> RecauditError:
    return RecauditError(
        f"Contact buffer overflow with narena={model.narena} bytes. Dropping contacts would change "
        'the result. Increase the memory, as in <size memory="64M"/>, and remove nconmax and njmax.'
    )


class _QuietWarnings:
    """Suppresses MuJoCo's warnings while any thread steps. Divergence is counted instead."""

    def __init__(self) -> None:
        self._lock, self._users, self._previous = threading.Lock(), 0, None

    def __enter__(self) -> None:
        with self._lock:
            if not self._users:
                self._previous = mujoco.get_mju_user_warning()
                mujoco.set_mju_user_warning(lambda _: None)
            self._users += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                mujoco.set_mju_user_warning(self._previous)


_quiet_warnings = _QuietWarnings()
