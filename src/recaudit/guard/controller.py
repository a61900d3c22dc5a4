"""The guard: a walker, a risk signal and a recovery policy, as one controller."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, Int

from recaudit.arrays import Array
from recaudit.env.state import PROBE, PUSH, EnvState
from recaudit.guard import monitor
from recaudit.guard.rule import EVERY_STEP, SwitchingRule
from recaudit.networks.action_state import find_action_ports, find_shared_state, make_state_mask
from recaudit.networks.network import Network
from recaudit.policy.default_action import get_previous_action
from recaudit.policy.directory import Policy


class Signal(NamedTuple):
    """A risk measure. For the monitor it is fragility, which is 1 minus the score."""

    measure: Callable[[Any, EnvState], Float[Array, ""]]
    params: Any = None

    @classmethod
    def from_monitor(cls, network: Network) -> Signal:
        def predict_fragility(weights: Any, state: EnvState) -> Array:
            return 1 - monitor.predict_score(network, weights, state.obs, state.past_obs)

        return cls(predict_fragility, network.weights)


class GuardState(NamedTuple):
    """The guard's memory in one environment, with its counters."""

    walker: Float[Array, " memory"]
    recovery: Float[Array, " memory"]
    red: Bool[Array, ""]
    clear_steps: Int[Array, ""]
    signal: Float[Array, ""]
    peak_signal: Float[Array, ""]
    signal_at_probe: Float[Array, ""]
    red_steps: Int[Array, ""]
    alarms: Int[Array, ""]
    saturated_steps: Float[Array, ""]
    """The fraction of joints at their torque limit, summed over steps."""
    peak_joint_speed: Float[Array, ""]


class GuardController:
    """Both policies run at every step, keep their own recurrent state and see the applied action.

    Where the graphs keep their last action in their state, both take that part from the acting one.
    """

    def __init__(self, walker: Policy, recovery: Policy | None, signal: Signal | None) -> None:
        self._robot, self._walker = walker.robot, walker.network
        self._recovery = None if recovery is None else recovery.network
        self._is_shared = find_shared_state(self._walker, self._recovery or self._walker)
        ports = [p for p in find_action_ports(self._walker) if p.size == self._walker.output.size]
        self._is_last_action = make_state_mask(self._walker, ports)
        self._signal = signal or Signal(lambda *_: jnp.zeros(()))
        self.params = self.make_params(SwitchingRule())
        count, level = np.int32(0), np.float32(0)
        self.initial_state = GuardState(
            walker=walker.network.initial_memory,
            recovery=recovery.network.initial_memory if recovery else np.zeros(0, np.float32),
            red=np.False_,
            clear_steps=count,
            signal=level,
            peak_signal=level,
            signal_at_probe=np.float32(1),  # kept if the robot falls before the probe
            red_steps=count,
            alarms=count,
            saturated_steps=level,
            peak_joint_speed=level,
        )

    def make_params(self, rule: SwitchingRule) -> Any:
        """Return the controller parameters that apply `rule`."""
        # Cast to the types of the defaults, so that no rule triggers a recompilation.
        typed = jax.tree.map(
            lambda default, x: jnp.asarray(type(default)(x)), SwitchingRule(), rule
        )
        recovery_weights = self._recovery and self._recovery.weights
        return self._walker.weights, recovery_weights, self._signal.params, typed

    def act(
        self, params: Any, env_state: EnvState, unkicked: EnvState
    ) -> tuple[Float[Array, " actions"], GuardState]:
        walker_weights, recovery_weights, signal_params, rule = params
        state: GuardState = env_state.memory
        walking, walker_memory = self._walker.apply(walker_weights, env_state.obs, state.walker)
        recovering, recovery_memory = walking, state.recovery
        if self._recovery is not None:
            recovering, recovery_memory = self._recovery.apply(
                recovery_weights, env_state.obs, state.recovery
            )
        signal, before = (
            self._signal.measure(signal_params, each) for each in (env_state, unkicked)
        )
        # A verdict that is meant to precede the probe must not see it land in the same step.
        at_probe = env_state.step == env_state.pushes.step[PROBE]
        precedes = at_probe & (rule.freeze_at_probe | (rule.check_at != EVERY_STEP))
        red, clear_steps = _apply_rule(rule, env_state, jnp.where(precedes, before, signal))
        previous = get_previous_action(self._robot, env_state.actions[0], env_state.step)
        slowed = rule.slow * previous + (1 - rule.slow) * walking
        action = jnp.where(red, jnp.where(rule.slow > 0, slowed, recovering), walking)
        if self._is_shared.any():
            # That state is affine in the action, so the same blend gives the slowed action's.
            kept = rule.slow * self._is_last_action
            acting = kept * state.walker + (1 - kept) * walker_memory
            if self._recovery is not None:
                acting = jnp.where(rule.slow > 0, acting, recovery_memory)
            walker_memory = jnp.where(self._is_shared & red, acting, walker_memory)
            if self._recovery is not None:
                recovery_memory = jnp.where(self._is_shared, walker_memory, recovery_memory)

        robot, physics = self._robot, env_state.physics
        target = robot.compute_target(robot.clip_action(action), env_state.target)
        torque = robot.actuators.compute_torque(target, physics.qpos, physics.qvel)
        low, high = robot.actuators.limits.T
        joint_speed = jnp.abs(physics.qvel[robot.actuators.qvel_index]).max()
        return action, GuardState(
            walker=walker_memory,
            recovery=recovery_memory,
            red=red,
            clear_steps=clear_steps,
            signal=signal,
            peak_signal=jnp.maximum(state.peak_signal, signal),
            signal_at_probe=jnp.where(at_probe, before, state.signal_at_probe),
            red_steps=state.red_steps + red,
            alarms=state.alarms + (red & ~state.red),
            saturated_steps=state.saturated_steps + jnp.mean((torque <= low) | (torque >= high)),
            peak_joint_speed=jnp.maximum(state.peak_joint_speed, joint_speed),
        )


def get_stateless_refusal(walker: Policy, monitor_network: Network) -> str | None:
    """Return the reason why this guard cannot be stateless, or None if it can."""
    if walker.network.memory_size:
        return "A recurrent policy has no stateless guard. Use the one with state."
    if monitor_network.input.size > walker.observer.size:
        return "A stateless guard needs a monitor without past observations: distill --no-history."
    return None


def _apply_rule(
    rule: SwitchingRule, env_state: EnvState, signal: Float[Array, ""]
) -> tuple[Bool[Array, ""], Int[Array, ""]]:
    """Return whether the guard is red, and the number of consecutive steps with a clear signal."""
    state: GuardState = env_state.memory
    clear_steps = jnp.where(signal <= rule.tau - rule.clearance, state.clear_steps + 1, 0)
    red = (signal > rule.tau) | (state.red & (clear_steps < rule.hold_steps))
    # Only `check_at` and `freeze_at_probe` read the push times. The default guard does not.
    elapsed = env_state.step - env_state.pushes.step
    is_evaluated = (rule.check_at == EVERY_STEP) | (elapsed[PUSH] == rule.check_at)
    is_evaluated &= ~(rule.freeze_at_probe & (elapsed[PROBE] > 0))
    return jnp.where(is_evaluated, red, state.red), clear_steps
