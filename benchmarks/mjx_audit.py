"""The audit as `jax.vmap` around `lax.scan` in MJX: the baseline on accelerators.

Every branch runs to the full horizon. The network, observer and model come from recaudit, since a
user of MJX would have them in JAX already. A seed gives the same samples as in `plain_audit.py`.

    python benchmarks/mjx_audit.py POLICY --snapshots 1000 --push 1.5 3 --probe 0.9 1.7
"""

import contextlib
import math
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import mujoco
import numpy as np
from plain_audit import create_audit_parser, print_audit, sample_snapshot
from plain_loop import DELAY_STEPS, HORIZON_S, WALK_S, Sizes

from recaudit.policy.directory import Policy, load_policy
from recaudit.policy.terms import Reading

with contextlib.redirect_stdout(sys.stderr):  # the import prints to stdout if Warp is missing
    from mujoco import mjx

MAX_NUM_ENVS = 16_384
"""Environments stepped at once. A larger audit runs in equal chunks, so that it fits in memory."""


class State(NamedTuple):
    """One robot between control steps. Carrying a whole `mjx.Data` instead would be slower."""

    physics: dict[str, jax.Array]
    command: jax.Array
    step: jax.Array
    target: jax.Array
    actions: jax.Array
    obs: jax.Array
    """The previous observation, which holds the history."""
    memory: jax.Array
    is_up: jax.Array


class MjxLoop:
    """The audit of one snapshot, as pure functions."""

    def __init__(self, policy: Policy) -> None:
        self._policy, self._robot = policy, policy.robot
        self._model = mjx.put_model(policy.robot.model, impl="jax")
        self._initial_data = mjx.make_data(policy.robot.model, impl="jax")
        self.longest_walk = self._robot.to_steps(WALK_S[1]) + DELAY_STEPS
        self.horizon = self._robot.to_steps(HORIZON_S)

    def create_snapshot(self, command: jax.Array, push_step: jax.Array, push_w: jax.Array) -> State:
        """Walk, push and wait. A finished state is held constant until step `longest_walk`."""

        def step_until_snapshot(state: State, _: None) -> tuple[State, None]:
            moved = self._step_control(self._apply_kick(state, push_w * (state.step == push_step)))
            moving = state.step < push_step + DELAY_STEPS
            return jax.tree.map(lambda new, old: jnp.where(moving, new, old), moved, state), None

        return jax.lax.scan(
            step_until_snapshot, self._reset_state(command), length=self.longest_walk
        )[0]

    def count_survivors(self, snapshot: State, probes_w: jax.Array) -> jax.Array:
        """Return the number of branches of `snapshot` that do not fall."""

        def simulate_branch(probe_w: jax.Array) -> jax.Array:
            probed = self._apply_kick(snapshot, probe_w)
            end, _ = jax.lax.scan(
                lambda s, _: (self._step_control(s), None), probed, length=self.horizon
            )
            return end.is_up

        return jax.vmap(simulate_branch)(probes_w).sum()

    def _reset_state(self, command: jax.Array) -> State:
        robot, policy = self._robot, self._policy
        physics = {
            name: getattr(self._initial_data, name) for name in ("qvel", "act", "qacc_warmstart")
        }
        state = State(
            physics=physics | {"qpos": jnp.asarray(robot.start_qpos, jnp.float32)},
            command=command,
            step=jnp.int32(0),
            target=jnp.asarray(robot.default_pose, jnp.float32),
            actions=jnp.zeros((2, len(robot.driven))),
            obs=jnp.zeros(policy.observer.size),
            memory=jnp.zeros(policy.network.memory_size),
            is_up=jnp.bool_(True),
        )
        if policy.description.observation.fill == "zeros":
            return state
        return state._replace(obs=policy.observer.observe_initial(self._get_reading(state)))

    def _get_reading(self, state: State) -> Reading:
        qpos, qvel = state.physics["qpos"], state.physics["qvel"]
        return Reading(qpos, qvel, state.command, state.actions, state.step * self._robot.control_s)

    def _apply_kick(self, state: State, velocity_w: jax.Array) -> State:
        base = self._robot.base_qvel
        qvel = state.physics["qvel"].at[base : base + 2].add(velocity_w)
        return state._replace(physics=state.physics | {"qvel": qvel})

    def _step_control(self, state: State) -> State:
        robot, network, actuators = self._robot, self._policy.network, self._robot.actuators
        obs = self._policy.observer.observe_next(state.obs, self._get_reading(state))
        output, memory = network.apply(network.weights, obs, state.memory)
        action = robot.clip_action(output)
        target = robot.compute_target(action, state.target)

        def step_physics(
            physics: dict[str, jax.Array], _: None
        ) -> tuple[dict[str, jax.Array], None]:
            qpos, qvel = physics["qpos"], physics["qvel"]
            drive = actuators.compute_torque(target, qpos, qvel) if actuators.explicit else target
            ctrl = self._initial_data.ctrl.at[actuators.ids].set(drive)
            data = mjx.step(self._model, self._initial_data.replace(ctrl=ctrl, **physics))
            return {name: getattr(data, name) for name in physics}, None

        physics, _ = jax.lax.scan(step_physics, state.physics, length=robot.substeps)
        fall = self._policy.description.fall
        height, _, x, y = physics["qpos"][robot.base_qpos + 2 : robot.base_qpos + 6]
        # Each test is written so that NaN fails it.
        is_up = state.is_up & (height >= fall.height_share * robot.start_height)
        is_up &= 1 - 2 * (x * x + y * y) >= math.cos(math.radians(fall.tilt_deg))
        is_up &= jnp.all(jnp.abs(physics["qacc_warmstart"]) < mujoco.mjMAXVAL)
        actions = jnp.stack([action, state.actions[0]])
        return State(physics, state.command, state.step + 1, target, actions, obs, memory, is_up)


def _split_indices(count: int, max_size: int) -> np.ndarray:
    """Return rows of indices that cover `count`. Equal lengths let one compiled program run all rows."""
    rows = math.ceil(count / max(max_size, 1))
    return np.minimum(np.arange(rows * math.ceil(count / rows)), count - 1).reshape(rows, -1)


def _iterate_chunks(arrays: Any, chunks: np.ndarray) -> Iterator[Any]:
    """Yield the rows of the pytree `arrays` for each row of indices in `chunks`."""
    for rows in chunks:
        yield jax.tree.map(lambda array, rows=rows: array[rows], arrays)


def run_mjx_audit(
    policy_dir: str | Path, snapshots: int, branches: int, push: Sizes, probe: Sizes, seed: int = 0
) -> dict[str, Any]:
    """Score snapshots of a policy on JAX's default device.

    Returns:
        The keys of `run_plain_audit`, and `compile_seconds`, which `seconds` includes and
        `simulating_seconds` does not. `control_steps` counts fallen, held and padding robots too.

    Raises:
        NotImplementedError: If MJX cannot run the scene.
    """
    start_time = time.perf_counter()
    policy = load_policy(policy_dir)
    loop, ranges = MjxLoop(policy), policy.description.commands.model_dump()
    samples = [sample_snapshot(ranges, branches, push, probe, seed, n) for n in range(snapshots)]
    command, walk_s, push_w, probes_w = map(np.array, zip(*samples, strict=True))
    push_step = np.round(walk_s / policy.robot.control_s).astype(np.int32)
    episodes = (command.astype(np.float32), push_step, push_w.astype(np.float32))
    probes_w = probes_w.astype(np.float32)
    walks, forks = (
        _split_indices(snapshots, MAX_NUM_ENVS),
        _split_indices(snapshots, MAX_NUM_ENVS // branches),
    )

    compile_start_time = time.perf_counter()
    with jax.default_matmul_precision("highest"):  # GPUs would otherwise round to TF32
        walk = jax.jit(jax.vmap(loop.create_snapshot)).lower(
            *next(_iterate_chunks(episodes, walks))
        )
        shapes = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct((forks.shape[1], *x.shape[1:]), x.dtype),
            (walk.out_info, probes_w),
        )
        fork = jax.jit(jax.vmap(loop.count_survivors)).lower(*shapes)
    with ThreadPoolExecutor() as pool:  # XLA releases the GIL, so both compile concurrently
        walk, fork = pool.map(lambda program: program.compile(), (walk, fork))

    simulation_start_time = time.perf_counter()
    walked = [walk(*chunk) for chunk in _iterate_chunks(episodes, walks)]
    states = jax.tree.map(lambda *parts: np.concatenate(parts), *walked)
    counts = np.concatenate([fork(*chunk) for chunk in _iterate_chunks((states, probes_w), forks)])
    end_time = time.perf_counter()
    return {
        "scores": (counts[:snapshots] / branches).tolist(),
        "control_steps": walks.size * loop.longest_walk + forks.size * branches * loop.horizon,
        "seconds": end_time - start_time,
        "simulating_seconds": end_time - simulation_start_time,
        "compile_seconds": simulation_start_time - compile_start_time,
    }


if __name__ == "__main__":
    print_audit(create_audit_parser("Audit a policy with vmap around scan in MJX."), run_mjx_audit)
