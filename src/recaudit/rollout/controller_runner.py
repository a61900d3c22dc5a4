"""Run a user's controller class in one process per core.

A worker takes a segment of steps and returns the trajectory. `Env` computes the pushes beforehand
and tests the trajectory for falls afterwards, so a controller meets the same rules as a network.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from recaudit.arrays import Array, select_rows
from recaudit.engines.config import Compute
from recaudit.engines.controller_worker import Segment, SegmentResult
from recaudit.engines.mujoco_batch import count_usable_cores
from recaudit.engines.variation import compute_model_fields
from recaudit.env.parts import EnvParts
from recaudit.env.protocol import PushKind
from recaudit.env.randomization import DomainParams
from recaudit.env.state import EnvState, Status
from recaudit.errors import RecauditError
from recaudit.policy.controller import ControllerPolicy
from recaudit.rollout.batching import TILE, map_rows, vmap_envs
from recaudit.rollout.runner import SEGMENT_STEPS, HostRunner


class _SavedStart:
    """The `Controller` of an `Env` whose actions are computed in another process."""

    params = None

    def __init__(self, initial_state: np.ndarray) -> None:
        self.initial_state = initial_state

    def act(self, params: Any, env_state: EnvState, unkicked: EnvState) -> tuple[Array, Any]:
        raise TypeError("a controller class cannot be traced")


class ControllerRunner(HostRunner):
    """`EnvState.memory` holds the float64 `MjData` state and `get_state()`, as bytes.

    `EnvState.physics` is a float32 copy of that state, which is read but never simulated from.
    """

    def __init__(
        self, policy: ControllerPolicy, compute: Compute, kind: PushKind, parts: EnvParts
    ) -> None:
        if parts != EnvParts():
            raise RecauditError("Custom environment parts need a network, not a controller class.")
        self._policy, process = policy, policy.get_process(0)
        self._fields = policy.verification.derived_fields
        process.call_worker("configure_worker", policy.robot.base, 0, self._fields)
        memory, _, self._start_qvel = process.call_worker("reset_episode")
        initial_state = self._pad_memory(memory, policy.verification.memory_bytes)
        super().__init__(policy, _SavedStart(initial_state), compute, kind)
        self._workers = list(range(compute.threads or count_usable_cores()))
        self._worker_width, self.width = TILE, TILE * len(self._workers)
        self._min_worker_width = 1  # the cost of the class is unknown
        self._compute_pushes = vmap_envs(self._compute_segment_pushes)
        self._judge = vmap_envs(lambda batch: self._judge_trajectory(*batch))

    def reset_envs(
        self,
        commands: Float[Array, "envs commands"],
        qpos: Float[Array, "envs nq"] = None,
        domain_params: DomainParams | None = None,
    ) -> EnvState:
        if domain_params is not None and (
            domain_params.noise.any() or domain_params.latency_s.any()
        ):
            raise RecauditError(
                "--noise and --latency act on a network's observations and actions, which a "
                "controller class keeps to itself. Leave them out, or add them in its step method."
            )
        states = super().reset_envs(commands, None, domain_params)
        states.physics.qvel[:] = self._start_qvel
        return states

    def _run_segment(self, states: EnvState, worker: Any) -> EnvState:
        process, base = self._policy.get_process(worker), self.robot.base
        process.call_worker("configure_worker", base, self.env.pushed_body, self._fields)
        memory, states = states.memory, states._replace(memory=None)
        kicks, forces = map_rows(self._compute_pushes, states, TILE)
        counts = np.minimum(states.end_step - states.step, SEGMENT_STEPS)
        segments = [
            Segment(
                memory[row],
                states.command[row],
                kicks[row, :count],
                forces[row, :count],
                self._compute_model_fields(states.domain_params, row),
            )
            for row, count in enumerate(counts)
        ]
        results: list[SegmentResult] = process.call_worker("run_segments", segments)
        qpos, qvel = (
            np.zeros((len(results), SEGMENT_STEPS, size), np.float32)
            for size in (self.robot.model.nq, self.robot.model.nv)
        )
        with np.errstate(over="ignore"):
            for row, (result, count) in enumerate(zip(results, counts, strict=True)):
                qpos[row, :count], qvel[row, :count] = result.qpos, result.qvel
        states = map_rows(self._judge, (states, qpos, qvel), TILE)
        for row, result in enumerate(results):
            # The worker steps past a fall, and an exception in those steps does not count.
            if result.error and states.status[row] == Status.DIVERGED:
                raise RecauditError(result.error)
            if states.is_up[row]:
                memory[row] = self._pad_memory(result.memory, memory.shape[1])
        return states._replace(memory=memory)

    def _compute_segment_pushes(self, state: EnvState) -> tuple[Array, Array]:
        steps = state.step + jnp.arange(SEGMENT_STEPS)
        return jax.vmap(lambda step: self.env.compute_push(state._replace(step=step)))(steps)

    def _judge_trajectory(self, state: EnvState, qpos: Array, qvel: Array) -> EnvState:
        def judge_step(state: EnvState, row: tuple[Array, Array]) -> tuple[EnvState, None]:
            physics = state.physics._replace(qpos=row[0], qvel=row[1])
            return self.env.post_physics_step(state, state, physics, jnp.array(False)), None

        return jax.lax.scan(judge_step, state, (qpos, qvel))[0]

    def _compute_model_fields(
        self, params: DomainParams | None, row: int
    ) -> dict[str, Array] | None:
        if params is None:
            return None
        variation = jax.tree.map(np.asarray, select_rows(params.variation, row))
        return compute_model_fields(self.robot.model, self.robot.base, variation)

    def _pad_memory(self, memory: bytes, capacity: int) -> np.ndarray:
        if len(memory) > capacity:
            raise RecauditError(
                f"The state of the controller {self._policy.source} grew to {len(memory):,} bytes, "
                f"past the {capacity:,} that its first seconds needed. Make get_state return arrays "
                "of a fixed size."
            )
        return np.frombuffer(memory.ljust(capacity, b"\0"), np.uint8)
