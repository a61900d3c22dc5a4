"""The child process that runs a user's controller class. It does not import JAX.

It reads `(method name, arguments)` from a connection, calls `ControllerWorker` and sends the result.
"""

import copy
import importlib.util
import pickle
import signal
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

import mujoco
import numpy as np
from jaxtyping import Float, UInt8

from recaudit.engines.state_codec import decode_arrays, encode_arrays
from recaudit.errors import RecauditError

DERIVED_FIELDS: tuple[str, ...] = (
    *("sensordata", "qacc", "actuator_force", "qfrc_actuator", "subtree_com", "cvel"),
    *("xpos", "xquat", "xmat", "xipos", "site_xpos", "site_xmat"),
)
"""After `mj_step` these lag the state by one physics step, so `mj_forward` cannot restore them."""

_DERIVED_PREFIX = "MjData."
_INTEGRATION = mujoco.mjtState.mjSTATE_INTEGRATION
_METHODS = ("reset", "step", "get_state", "set_state")
_DIVERGENCE = [
    int(getattr(mujoco.mjtWarning, f"mjWARN_BAD{n}")) for n in ("QPOS", "QVEL", "QACC", "CTRL")
]
_OVERFLOW = [int(mujoco.mjtWarning.mjWARN_CONTACTFULL), int(mujoco.mjtWarning.mjWARN_CNSTRFULL)]


class Segment(NamedTuple):
    """Consecutive control steps of one environment."""

    memory: UInt8[np.ndarray, " bytes"] | None
    """The saved state to start from. None continues from the worker's current state."""
    command: Float[np.ndarray, " commands"]
    kicks: Float[np.ndarray, "steps 2"]
    forces: Float[np.ndarray, "steps 2"]
    model_fields: dict[str, np.ndarray] | None = None


class SegmentResult(NamedTuple):
    memory: bytes
    qpos: Float[np.ndarray, "steps nq"]
    """After each step. NaN from a step at which the solver diverged or the controller raised."""
    qvel: Float[np.ndarray, "steps nv"]
    error: str | None
    """The message for an exception in the controller."""


class ControllerWorker:
    """Owns one instance of the class, with its `MjModel` and `MjData`."""

    def load_controller(
        self, path: Path, class_name: str, xml: str, assets: dict[str, bytes]
    ) -> tuple[float, mujoco.MjModel]:
        """Instantiate the class, and return its `control_s` and the model as it left it."""
        self._name, self._fields = f"{path}:{class_name}", DERIVED_FIELDS
        spec = importlib.util.spec_from_file_location("recaudit_controller", path)
        assert spec is not None and spec.loader is not None
        self._directory = path.resolve().parent
        sys.path.insert(0, str(self._directory))  # as `python FILE.py` does
        module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        with self._report_exceptions():
            spec.loader.exec_module(module)
        if not isinstance(cls := getattr(module, class_name, None), type):
            raise RecauditError(f"{path} defines no class '{class_name}'. Correct --controller.")
        if missing := [name for name in _METHODS if not callable(getattr(cls, name, None))]:
            raise RecauditError(f"{self._name} lacks the methods {', '.join(missing)}. Add them.")
        self._model = model = mujoco.MjSpec.from_string(xml, assets=assets).compile()
        with self._report_exceptions():
            self._controller = cls(model)
        self._control_s: Any = getattr(self._controller, "control_s", None)
        if (
            not isinstance(self._control_s, float | np.floating)
            or not 0.001 <= self._control_s <= 0.2
        ):
            raise RecauditError(
                f"{self._name} has control_s = {self._control_s!r}; expected the seconds that one "
                "call of step simulates, from 0.001 to 0.2."
            )
        # MuJoCo would reset a diverged robot to its start pose, which would count as survival.
        model.opt.disableflags |= int(mujoco.mjtDisableBit.mjDSBL_AUTORESET)
        self._data, self._base_dof, self._pushed_body = mujoco.MjData(model), 0, 0
        self._nominal_fields: dict[str, np.ndarray] = {}
        self._initial_state: Any = None
        self.reset_episode()
        return float(self._control_s), model

    def configure_worker(self, base: int, pushed_body: int, fields: tuple[str, ...]) -> None:
        """Set the bodies that kicks and forces act on, and the derived fields that a state saves."""
        self._base_dof, self._pushed_body = self._model.body_dofadr[base], pushed_body
        self._bodies, self._fields = self._model.body_rootid == base, fields

    def reset_episode(self) -> tuple[bytes, np.ndarray, np.ndarray]:
        """Start an episode, and return its saved state, `qpos` and `qvel`."""
        data = self._data
        self._apply_model_fields(None)
        mujoco.mj_resetData(self._model, data)
        with self._report_exceptions():
            self._controller.reset(data)
            # `reset` need not clear what `get_state` covers: every episode starts as the first did.
            if self._initial_state is None:
                self._initial_state = copy.deepcopy(self._controller.get_state())
            else:
                self._controller.set_state(copy.deepcopy(self._initial_state))
        mujoco.mj_forward(self._model, data)
        return self._save_state(), data.qpos.copy(), data.qvel.copy()

    def run_segments(self, segments: list[Segment]) -> list[SegmentResult]:
        return [self._run_segment(segment) for segment in segments]

    def restore_state(self, memory: np.ndarray, *, with_controller: bool = True) -> None:
        """Load a saved state into the `MjData` and, if `with_controller`, into the controller."""
        model, data = self._model, self._data
        (_, state), *arrays = decode_arrays(memory)
        derived = {name: values for name, values in arrays if name.startswith(_DERIVED_PREFIX)}
        if with_controller:
            with self._report_exceptions():
                self._controller.set_state({k: v for k, v in arrays if k not in derived})
        mujoco.mj_setState(model, data, state, _INTEGRATION)
        mujoco.mj_forward(model, data)
        for name, values in derived.items():
            getattr(data, name.removeprefix(_DERIVED_PREFIX))[:] = values

    def pickle_attributes(self) -> dict[str, bytes]:
        """Return the controller's picklable attributes, to name those that `set_state` misses."""
        attributes = {}
        for name, value in getattr(self._controller, "__dict__", {}).items():
            try:
                attributes[name] = pickle.dumps(copy.deepcopy(value))
            except Exception:  # an inference session, a file, or anything else of the user's
                continue
        return attributes

    def read_sources(self) -> list[bytes]:
        """Return the source of every loaded module from the directory of the controller's file."""
        files = {Path(getattr(module, "__file__", None) or "/") for module in sys.modules.values()}
        own = {path.resolve() for path in files if path.suffix == ".py"}
        own = {
            p for p in own if p.is_relative_to(self._directory) and not p.is_relative_to(sys.prefix)
        }
        return [path.read_bytes() for path in sorted(own)]

    def _run_segment(self, segment: Segment) -> SegmentResult:
        model, data, step_count = self._model, self._data, len(segment.kicks)
        self._apply_model_fields(segment.model_fields)
        if segment.memory is not None:
            self.restore_state(segment.memory)
        qpos, qvel = (
            np.full((step_count, model.nq), np.nan),
            np.full((step_count, model.nv), np.nan),
        )
        data.warning.number[:] = 0
        for index, (kick, force) in enumerate(
            zip(segment.kicks.tolist(), segment.forces.tolist(), strict=True)
        ):
            if any(kick):
                data.qvel[self._base_dof : self._base_dof + 2] += kick
                mujoco.mj_forward(model, data)  # so that sensors show the kick at once
            data.xfrc_applied[self._pushed_body, :2], time_s = force, data.time
            try:
                with self._report_exceptions():
                    self._controller.step(data, segment.command.astype(float))
            except RecauditError as error:
                return SegmentResult(b"", qpos, qvel, str(error))
            if data.warning.number[_DIVERGENCE].any():
                return SegmentResult(b"", qpos, qvel, None)
            self._check_step(force, data.time - time_s)
            qpos[index], qvel[index] = data.qpos, data.qvel
        return SegmentResult(self._save_state(), qpos, qvel, None)

    def _check_step(self, force: list[float], elapsed_s: float) -> None:
        data = self._data
        if abs(elapsed_s - self._control_s) > 1e-6:
            raise RecauditError(
                f"One call of {self._name}.step advanced data.time by {elapsed_s:g} s; expected "
                f"control_s = {self._control_s:g} s. Correct it, or the number of physics steps."
            )
        data.xfrc_applied[self._pushed_body, :2] -= force
        base_force = data.qfrc_applied[self._base_dof : self._base_dof + 6]
        if data.xfrc_applied[self._bodies].any() or base_force.any():
            raise RecauditError(
                f"{self._name}.step changed xfrc_applied on the robot, or qfrc_applied on its base. "
                "That supports the robot or cancels a push. Remove it, and any elastic band."
            )
        if data.warning.number[_OVERFLOW].any():
            raise RecauditError(
                f"Contact buffer overflow with narena={self._model.narena} bytes. Increase the "
                'memory, as in <size memory="64M"/>, and remove nconmax and njmax.'
            )

    def _save_state(self) -> bytes:
        state = np.empty(mujoco.mj_stateSize(self._model, _INTEGRATION))
        mujoco.mj_getState(self._model, self._data, state, _INTEGRATION)
        with self._report_exceptions():
            own = self._controller.get_state()
        if not isinstance(own, dict):
            raise RecauditError(
                f"{self._name}.get_state returned {type(own).__name__}; expected a dict of arrays."
            )
        derived = [(_DERIVED_PREFIX + name, getattr(self._data, name)) for name in self._fields]
        return encode_arrays([("", state), *derived, *own.items()])

    def _apply_model_fields(self, fields: dict[str, np.ndarray] | None) -> None:
        for name in fields or ():
            self._nominal_fields.setdefault(name, getattr(self._model, name).copy())
        for name, values in (fields or self._nominal_fields).items():
            getattr(self._model, name)[:] = values

    @contextmanager
    def _report_exceptions(self) -> Iterator[None]:
        try:
            yield
        except (Exception, SystemExit) as error:  # the user's code can raise anything
            frames = traceback.extract_tb(error.__traceback__)
            own = [
                f for f in frames if f.filename != __file__ and not f.filename.startswith("<frozen")
            ]
            lines = [*traceback.format_list(own), *traceback.format_exception_only(error)]
            raise RecauditError(
                f"The controller {self._name} raised an exception.\n"
                f"Traceback (most recent call last):\n{''.join(lines).rstrip()}"
            ) from None


def serve_requests(connection: Connection) -> None:
    """Answer requests until the parent closes `connection` or dies."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent handles Ctrl-C
    mujoco.set_mju_user_warning(lambda _: None)
    worker = ControllerWorker()
    try:
        while True:
            method, arguments, keywords = connection.recv()
            try:
                result: Any = getattr(worker, method)(*arguments, **keywords)
            except RecauditError as error:
                result = error
            connection.send(result)
    except EOFError, ConnectionError:
        return
