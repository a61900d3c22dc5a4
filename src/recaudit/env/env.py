"""`Env`: the pure `reset` and `step` that audits, training, evaluation and replay share."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float

from recaudit.arrays import Array, repeat_row, select_rows, select_tree
from recaudit.engines.base import PhysicsInput, PhysicsState
from recaudit.env.conditions import NOISY_TERMS
from recaudit.env.controller import Controller
from recaudit.env.features import get_kinematics
from recaudit.env.parts import EnvParts, FallTermination, ScheduledPushes
from recaudit.env.protocol import PushKind
from recaudit.env.state import EnvState, Pushes, Status
from recaudit.policy.directory import EnvSpec
from recaudit.policy.observer import Noise
from recaudit.policy.sensor_replay import simulate_sensors
from recaudit.policy.term_config import SensorTerm
from recaudit.policy.term_identity import hash_program
from recaudit.policy.terms import Reading
from recaudit.robot.joints import find_element

MAX_SPEED = 1000.0
"""m/s or rad/s. Above it the solver has diverged, even if the robot is still upright."""

type Simulate = Callable[[PhysicsState, PhysicsInput], tuple[PhysicsState, Array]]
"""Takes `Env.physics_steps` physics steps, and returns the state and whether the solver failed."""


class Env:
    """A robot on its terrain, with a controller, commands, disturbances and a termination rule.

    Every method is a pure function of one environment. A runner vectorizes them.
    """

    def __init__(
        self,
        env_spec: EnvSpec,
        controller: Controller,
        kind: PushKind = PushKind(),
        parts: EnvParts = EnvParts(),
    ) -> None:
        self.spec, self.robot, self.controller = env_spec, env_spec.robot, controller
        robot, fall = env_spec.robot, env_spec.description.fall
        self.terrain, self.commands = robot.terrain, parts.commands
        self.termination = parts.termination or FallTermination(fall.height_share, fall.tilt_deg)
        self.disturbances = (ScheduledPushes(kind), *parts.disturbances)
        self.pushed_body = (
            robot.base if kind.body is None else find_element(robot.model, "body", kind.body)
        )

    @property
    def physics_steps(self) -> int:
        """The physics steps per call of `simulate`: 1 if the PD law runs outside the engine."""
        return 1 if self.robot.actuators.explicit else self.robot.substeps

    def reset(self, state: EnvState) -> EnvState:
        """Start an episode from a row of `make_initial_states`: fill its command and history."""
        state = state._replace(command=self.commands.get_command(self.robot, state))
        obs = self.spec.observer.observe_initial(*self._read_sensors(state))
        return state._replace(obs=obs, past_obs=jnp.broadcast_to(obs, state.past_obs.shape))

    def step(
        self,
        params: Any,
        state: EnvState,
        simulate: Simulate,
        vectorize: Callable[[Any], Any] = lambda phase: phase,
    ) -> EnvState:
        """Take one control step: push, act, simulate, test for a fall and observe.

        Args:
            params: The controller's parameters.
            state: One environment, or a batch if `vectorize` is given.
            simulate: The physics.
            vectorize: Returns the batched version of each of this class's per-environment phases.
        """
        acted, physics_input = vectorize(self.pre_physics_step)(params, state)
        physics, failed = simulate(acted.physics, physics_input)
        for _ in range(self.robot.substeps - self.physics_steps):
            ctrl = vectorize(self.compute_ctrl)(acted, physics)
            physics, failed_now = simulate(physics, physics_input._replace(ctrl=ctrl))
            failed = failed | failed_now
        return vectorize(self.post_physics_step)(state, acted, physics, failed)

    def pre_physics_step(self, params: Any, state: EnvState) -> tuple[EnvState, PhysicsInput]:
        """Apply the disturbances and compute the action. The controller observes a kick at once."""
        robot, domain_params = self.robot, state.domain_params
        kick, force = self.compute_push(state)
        qvel = state.physics.qvel.at[robot.base_qvel : robot.base_qvel + 2].add(kick)
        kicked = state._replace(physics=state.physics._replace(qvel=qvel))
        obs = self.spec.observer.refresh_frame(state.obs, *self._read_sensors(kicked))
        kicked = kicked._replace(obs=jnp.where(kick.any(), obs, state.obs))
        output, memory = self.controller.act(params, kicked, state)
        action = robot.clip_action(output)
        target = robot.compute_target(action, state.target)
        acted = kicked._replace(
            actions=jnp.concatenate([action[None], state.actions[:-1]]),
            target=target,
            memory=memory,
            domain_params=domain_params and domain_params.enqueue_target(target),
        )
        ctrl, variation = (
            self.compute_ctrl(acted, acted.physics),
            domain_params and domain_params.variation,
        )
        return acted, PhysicsInput(ctrl, jnp.append(force, 0.0), state.is_active, variation)

    def compute_push(self, state: EnvState) -> tuple[Array, Array]:
        """Return the sum of the disturbances' kicks, and that of their forces."""
        pushes = [disturbance.compute_push(self.robot, state) for disturbance in self.disturbances]
        kick, force = (sum(parts[1:], jnp.asarray(parts[0])) for parts in zip(*pushes, strict=True))
        return kick, force

    def compute_ctrl(self, acted: EnvState, physics: PhysicsState) -> Float[Array, " nu"]:
        """Return MuJoCo's `ctrl` for the next physics step."""
        target = acted.target
        if acted.domain_params is not None:
            target = acted.domain_params.get_delayed_target(self.robot.control_s)
        return self.robot.actuators.compute_ctrl(target, physics.qpos, physics.qvel)

    def post_physics_step(
        self, state: EnvState, acted: EnvState, physics: PhysicsState, failed: Bool[Array, ""]
    ) -> EnvState:
        """Test the new state for a fall and observe it. An inactive `state` is returned as it is."""
        robot, stepped = self.robot, acted._replace(physics=physics, step=state.step + 1)
        base = get_kinematics(robot, stepped).upright
        # Each comparison is written so that NaN fails it.
        is_valid = ~failed & jnp.all(jnp.abs(physics.qvel) < MAX_SPEED)
        is_valid &= jnp.isfinite(physics.qpos).all() & jnp.isfinite(acted.actions[0]).all()
        is_up = self.termination.compute_margin(robot, stepped) >= 0
        stepped = stepped._replace(
            status=jnp.where(is_up, Status.UP.value, Status.FELL.value),
            command=self.commands.get_command(robot, stepped),
            odometer_b=state.odometer_b + base.to_local(base.lin_vel)[:2] * robot.control_s,
            past_obs=jnp.concatenate([acted.obs[None], state.past_obs])[:-1],
        )
        obs = self.spec.observer.observe_next(acted.obs, *self._read_sensors(stepped))
        # A diverged environment keeps its last valid state, so that no stored array holds NaN.
        diverged = state.is_active & ~is_valid
        status = jnp.where(diverged, Status.DIVERGED.value, state.status)
        halted = state._replace(step=state.step + diverged, status=status)
        return select_tree(state.is_active & is_valid, stepped._replace(obs=obs), halted)

    def hash_parts(self) -> str:
        """Hash the programs that the commands, termination rule and disturbances trace to."""

        def evaluate_parts(state: EnvState) -> list[Any]:
            return [
                self.commands.get_command(self.robot, state),
                self.commands.compute_tracking_error(self.robot, state),
                self.termination.compute_margin(self.robot, state),
                [each.compute_push(self.robot, state) for each in self.disturbances],
            ]

        states = make_initial_states(self.spec, self.controller.initial_state, 1)
        return hash_program(evaluate_parts, jax.tree.map(jnp.asarray, select_rows(states, 0)))

    def _read_sensors(self, state: EnvState) -> tuple[Reading, Noise | None]:
        time_s, params = state.step * self.robot.control_s, state.domain_params
        qpos, qvel, *_, sensordata = state.physics
        reading = Reading(
            qpos, qvel, state.command, state.actions, time_s, state.target, sensordata
        )
        if params is None:
            return reading, None
        applied = jnp.where((state.pushes.step < state.step)[:, None], state.pushes.vector_w, 0.0)
        sizes = dict(zip(NOISY_TERMS, params.noise * params.noise_sizes, strict=True))
        return reading, Noise(params.make_noise_key(state.step, applied), sizes)


def make_initial_states(env_spec: EnvSpec, memory: Any, num_envs: int) -> EnvState:
    """Return a NumPy batch at rest in the start pose, with `memory` and no observation yet."""
    robot, model, obs_size = env_spec.robot, env_spec.robot.model, env_spec.observer.size
    at_rest = (np.zeros(size, np.float32) for size in (model.nv, model.na, model.nv))
    sensordata = None
    if any(isinstance(layout.term, SensorTerm) for layout in env_spec.observer.slots):
        start = robot.start_qpos, np.zeros(model.nv), robot.default_target
        sensordata = simulate_sensors(robot, *start, take_step=False)
    state = EnvState(
        physics=PhysicsState(robot.start_qpos.astype(np.float32), *at_rest)._replace(
            sensordata=sensordata
        ),
        step=np.int32(0),
        end_step=np.int32(0),
        status=np.int32(0),
        command=np.zeros(len(env_spec.command_ranges), np.float32),
        pushes=select_rows(Pushes.make_empty(1), 0),
        obs=np.zeros(obs_size, np.float32),
        past_obs=np.zeros((env_spec.past_frames, obs_size), np.float32),
        actions=np.zeros((robot.action_history, len(robot.driven)), np.float32),
        target=robot.default_target.astype(np.float32),
        odometer_b=np.zeros(2, np.float32),
        memory=memory,
    )
    return repeat_row(state, num_envs)
