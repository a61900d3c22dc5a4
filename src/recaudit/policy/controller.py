"""A policy that is the user's own controller class, with no network that recaudit can read."""

import json
from functools import cached_property
from pathlib import Path
from typing import Any, NoReturn

import jax.numpy as jnp
import mujoco
import numpy as np

from recaudit.arrays import Array
from recaudit.engines.config import Compute
from recaudit.engines.controller_process import ControllerProcess, ControllerSource
from recaudit.errors import RecauditError
from recaudit.policy.controller_verification import verify_controller
from recaudit.policy.description import ControllerDescription, ControllerRecord
from recaudit.policy.directory import DESCRIPTION, SCENE, Policy, hash_parts
from recaudit.robot.controller_robot import ControllerRobot
from recaudit.robot.scene import Scene, compile_spec
from recaudit.store.files import write_bytes


class _EmptyObserver:
    """A controller reads `MjData` itself, so its environments hold no observation."""

    size, slots = 0, ()

    def observe_initial(self, *_: Any) -> Array:
        return jnp.zeros(0)

    observe_next = observe_initial


class ControllerPolicy(Policy):
    """A scene, command ranges and a fall rule, with the class that drives the robot.

    Args:
        description: The commands and the fall rule.
        scene: The scene from which the class gets its `MjModel`.
        path: The directory that `description` came from.
        source: The class. Without it no code runs, and the policy cannot be simulated.
    """

    description: Any
    observer: Any = _EmptyObserver()
    past_frames = 0

    def __init__(
        self,
        description: ControllerDescription,
        scene: Scene,
        path: Path,
        source: ControllerSource | None,
    ) -> None:
        self.description, self.scene, self.path, self.terms = description, scene, path, {}
        self.source, self._processes = source, dict[int, ControllerProcess]()
        # Compiled here in any case, so that an error in the scene is not blamed on the class.
        model = compile_spec(scene.make_spec())
        if source is None:
            record = self.description.controller
            self.robot = ControllerRobot(model, np.array(record.start_qpos), record.control_s)
        else:
            record = self._load_controller(source)
            self.description = description.model_copy(update={"controller": record})
        self.name = description.name or record.class_name

    def _load_controller(self, source: ControllerSource) -> ControllerRecord:
        control_s, model = self._start_process(0)
        process = self._processes[0]
        _, qpos, _ = process.call_worker("reset_episode")
        self.robot = robot = ControllerRobot(model, qpos, control_s)
        self.verification = verify_controller(
            process, str(source), robot.base, control_s, self.command_ranges
        )
        robot.findings += self.verification.findings
        return ControllerRecord(
            class_name=source.class_name,
            digest=self.verification.digest,
            control_s=control_s,
            start_qpos=qpos.tolist(),
        )

    def _start_process(self, index: int) -> tuple[float, mujoco.MjModel]:
        if (source := self.source) is None:
            class_name = self.description.controller.class_name
            raise RecauditError(
                f"{self.path} is driven by the controller class {class_name}, and loading a "
                f"directory runs no code. Pass --controller FILE.py:{class_name}, or "
                "controller=... to load_policy."
            )
        self._processes[index] = process = ControllerProcess(source)
        arguments = source.path, source.class_name, self.scene.xml, dict(self.scene.assets)
        return process.call_worker("load_controller", *arguments)

    def get_process(self, index: int) -> ControllerProcess:
        """Return worker process `index`, and start it on first use."""
        if index not in self._processes or not self._processes[index].is_usable:
            self._start_process(index)
        return self._processes[index]

    def resolve_compute(self, compute: Compute) -> Compute:
        if compute.engine not in ("auto", "mujoco"):
            raise RecauditError(
                f"A controller class calls mj_step itself, so it cannot run on the "
                f"{compute.engine} engine. Leave out --engine."
            )
        return super().resolve_compute(Compute(engine="mujoco", threads=compute.threads))

    @property
    def network(self) -> NoReturn:  # type: ignore[override]
        self.require_network()

    def require_network(self) -> NoReturn:
        raise RecauditError(
            f"'{self.name}' is a controller class, and this needs a network and its observations. "
            "A controller works with check, audit, compare, report and replay. For the rest, "
            "import the network with `recaudit import`."
        )

    @cached_property
    def fingerprint(self) -> str:
        table = self.description.model_dump(exclude={"name", "scene"})
        return hash_parts(json.dumps(table).encode(), self.scene.compute_digest().encode())

    def save(self, directory: Path) -> None:
        """Write the scene and the description. The class is not copied."""
        self.scene.save(directory / SCENE)
        description = self.description.model_copy(update={"name": self.name, "scene": SCENE})
        write_bytes(directory / DESCRIPTION, description.to_toml().encode())
