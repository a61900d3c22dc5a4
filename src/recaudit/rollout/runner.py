"""Step a batch of environments from the host, and refill the batch as they finish."""

import copy
import functools
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Float

from recaudit.arrays import Array, select_rows, set_rows, to_host
from recaudit.engines.base import Engine
from recaudit.engines.config import Compute
from recaudit.engines.factory import make_engine
from recaudit.env.controller import Controller, InferenceActor
from recaudit.env.env import Env, make_initial_states
from recaudit.env.parts import EnvParts
from recaudit.env.posture import Posture
from recaudit.env.protocol import PushKind
from recaudit.env.randomization import DomainParams
from recaudit.env.state import NEVER, EnvState
from recaudit.policy.controller import ControllerPolicy
from recaudit.policy.directory import EnvSpec, Policy
from recaudit.rollout.batching import CPU_WIDTH, TILE, map_rows, map_tiles, vmap_envs
from recaudit.rollout.devices import gather_batch, make_mesh, replicate_tree, scatter_batch

SEGMENT_STEPS = 8
"""Control steps between refills. A refill copies the batch; an inactive environment costs little."""
_DISPATCH_COST = 2000
"""The fixed cost of one worker's control step, in physics steps times degrees of freedom. A batch
with less physics than this is not divided among workers."""
_POSTURE_WIDTH = 1024
_MAX_CACHED_PROGRAMS = 8
_programs: dict[object, dict[str, Callable[..., Any]]] = {}
"""The compiled phases of recent frozen policies. Tracing them again would take about a second."""


class HostRunner:
    """Runs one `Env` on one engine.

    A device engine gets `compute.lanes` environments on each local device, so the shapes on a
    device do not depend on the number of devices.
    """

    def __init__(
        self,
        env_spec: EnvSpec,
        controller: Controller,
        compute: Compute,
        kind: PushKind = PushKind(),
        parts: EnvParts = EnvParts(),
    ) -> None:
        self.env = env = Env(env_spec, controller, kind, parts)
        self.env_spec, self.robot, self.controller = env_spec, env_spec.robot, controller
        self.kind, self._params = kind, controller.params
        self.compute = env_spec.resolve_compute(compute)
        self._engine = engine = make_engine(self.compute, self.robot.model, env.pushed_body)
        self._workers: list[Any] = engine.split_threads()
        envs_per_worker = -(-(self.compute.lanes or 1) // len(self._workers))
        self._device_count = 1 if self.compute.engine == "mujoco" else jax.local_device_count()
        self._padded_width = -(-envs_per_worker // TILE) * TILE * self._device_count
        if jax.default_backend() == "cpu" and self.compute.engine == "mujoco":
            self._padded_width = CPU_WIDTH
        self._worker_width = min(envs_per_worker * self._device_count, self._padded_width)
        self._min_worker_width = _DISPATCH_COST // (self.robot.substeps * self.robot.model.nv)
        self.width = self._worker_width * len(self._workers)
        self._phases = {
            "reset": vmap_envs(env.reset),
            "pre_physics_step": vmap_envs(env.pre_physics_step, shared=1),
            "compute_ctrl": vmap_envs(env.compute_ctrl),
            "post_physics_step": vmap_envs(env.post_physics_step),
            "posture": vmap_envs(functools.partial(Posture.from_state, env)),
        }
        # The mjx engine is a pure function, so it is tiled and sharded like the other phases.
        self._tiled_physics = map_tiles(
            lambda _, batch: engine.step(batch[0], batch[1], env.physics_steps)
        )

    @classmethod
    def from_policy(
        cls,
        policy: Policy,
        compute: Compute,
        kind: PushKind = PushKind(),
        parts: EnvParts = EnvParts(),
    ) -> HostRunner:
        """Return a runner of the frozen `policy`."""
        if isinstance(policy, ControllerPolicy):
            from recaudit.rollout.controller_runner import ControllerRunner  # it subclasses this

            return ControllerRunner(policy, compute, kind, parts)
        runner = cls(policy, InferenceActor(policy.network), compute, kind, parts)
        if parts == EnvParts():
            key = policy.identity, kind, *policy.robot.upright_quat, *policy.robot.reference_point
            runner._phases = _programs[key] = _programs.pop(key, runner._phases)
            if len(_programs) > _MAX_CACHED_PROGRAMS:
                del _programs[next(iter(_programs))]
        return runner

    def with_params(self, params: Any) -> HostRunner:
        """Return a runner with other controller parameters that shares this one's programs."""
        runner = copy.copy(self)
        runner._params = params
        return runner

    def reset_envs(
        self,
        commands: Float[Array, "envs commands"],
        qpos: Float[Array, "envs nq"] = None,
        domain_params: DomainParams | None = None,
    ) -> EnvState:
        """Return a NumPy batch at the start of its episodes, with no pushes and `end_step` 0."""
        states = make_initial_states(self.env_spec, self.controller.initial_state, len(commands))
        if domain_params is not None:
            states = states._replace(domain_params=domain_params.fill_target_queue(states.target))
        states.command[:] = commands
        if qpos is not None:
            states.physics.qpos[:] = qpos
        return map_rows(self._phases["reset"], states)

    def compute_postures(self, states: EnvState) -> Posture:
        """Return the posture of each row of a NumPy batch."""
        return map_rows(self._phases["posture"], states, _POSTURE_WIDTH)

    def step(self, states: EnvState, rows: int = NEVER) -> EnvState:
        """Step the first `rows` rows of a batch whose length is a multiple of `TILE`."""
        mesh = make_mesh(len(states.step) // TILE, self._device_count)
        # Gathered, so that the caller's results do not depend on the number of devices.
        return gather_batch(self._step_on_mesh(states, self._engine, rows, mesh, 1), mesh)

    def run(
        self, states: EnvState, on_segment: Callable[[EnvState], None] | None = None
    ) -> EnvState:
        """Run each row of a batch until it falls or reaches its `end_step`.

        `on_segment` receives the whole batch every few steps. Running a copy of that batch gives
        the same result as continuing, so it can serve as a checkpoint.
        """
        states = to_host(states)
        queue, idle = np.flatnonzero(states.is_active), list(self._workers)
        running: dict[Future[EnvState], tuple[Engine, np.ndarray]] = {}
        with ThreadPoolExecutor(len(idle)) as pool:
            while len(queue) or running:
                while len(queue) and idle:
                    count = max(-(-len(queue) // len(idle)), self._min_worker_width)
                    count = min(count, self._worker_width)
                    rows, queue, engine = queue[:count], queue[count:], idle.pop()
                    future = pool.submit(self._run_segment, select_rows(states, rows), engine)
                    running[future] = engine, rows
                for future in wait(running, return_when=FIRST_COMPLETED).done:
                    (engine, rows), stepped = running.pop(future), future.result()
                    set_rows(states, rows, stepped)
                    queue = np.concatenate([rows[stepped.is_active], queue])
                    idle.append(engine)
                if on_segment is not None:
                    on_segment(states)
        return states

    def _run_segment(self, states: EnvState, engine: Engine) -> EnvState:
        """Take up to `SEGMENT_STEPS` steps of a NumPy batch, padded to the compiled shape."""
        count = len(states.step)
        states = select_rows(states, np.arange(self._padded_width) % count)
        states.end_step[count:] = 0
        step_count = min(SEGMENT_STEPS, int((states.end_step - states.step).max()))
        mesh = make_mesh(self._padded_width // TILE, self._device_count)
        states = self._step_on_mesh(states, engine, count, mesh, step_count)
        return select_rows(jax.tree.map(np.asarray, states), slice(count))

    def _step_on_mesh(
        self, states: EnvState, engine: Engine, rows: int, mesh: Mesh | None, step_count: int
    ) -> EnvState:
        def vectorize_phase(phase: Callable[..., Any]) -> Callable[..., Any]:
            return functools.partial(self._phases[phase.__name__], rows=rows, mesh=mesh)

        simulate = functools.partial(engine.step, substeps=self.env.physics_steps)
        if self.compute.engine == "mjx":
            simulate = functools.partial(self._tiled_physics, rows=rows, mesh=mesh)
        params, states = replicate_tree(self._params, mesh), scatter_batch(states, mesh)
        for _ in range(step_count):
            states = self.env.step(params, states, simulate, vectorize_phase)
        return states
