"""The monitor, and the guard of walker, monitor and recovery policy, as graphs for deployment."""

import numpy as np
import onnx
from jaxtyping import Float

from recaudit.export.assembly import GraphAssembly
from recaudit.export.guard_ports import FlatPorts, WalkerPorts, keeps_walker_ports
from recaudit.guard.rule import SwitchingRule
from recaudit.networks.action_state import find_shared_state
from recaudit.networks.network import Network

OBSERVATION_LIMIT = 1e4
"""No angle, velocity or torque of a legged robot reaches this magnitude in SI units."""
ACTION_LIMIT = 1e3
"""Ten times legged_gym's action clip of 100."""
RECURRENT_STATE_LIMIT = 1e6
"""An LSTM's cell grows by at most 1 per step, so it needs over 5 hours at 50 Hz to reach this."""


def build_monitor_model(monitor: Network, *, dynamic_batch: bool = False) -> onnx.ModelProto:
    """Return a graph from `obs` to `score`, which is 0 for an invalid observation."""
    graph = GraphAssembly([monitor], dynamic_batch=dynamic_batch)
    obs_valid = graph.check_bounds("obs", OBSERVATION_LIMIT)
    score, _ = graph.embed_network(monitor, "monitor", graph.zero_unless(obs_valid, "obs"), "")
    valid = graph.add("And", obs_valid, graph.check_bounds(score, np.inf))
    graph.assign_name(graph.zero_unless(valid, score), "score")
    model = graph.build_model({"obs": monitor.input.size}, {"score": 1})
    onnx.helper.set_model_props(model, monitor.metadata)
    return model


def build_guard_model(
    walker: Network,
    recovery: Network,
    monitor: Network,
    rule: SwitchingRule,
    fallback_action: Float[np.ndarray, " actions"],
    *,
    stateful: bool,
    stateless_flag: bool = False,
    dynamic_batch: bool = False,
) -> onnx.ModelProto:
    """Return a graph from the observation to the action, with the ports of `guard_ports`.

    A value is invalid if it is not finite or reaches its limit. Any invalid value makes `score` 0
    and `red` 1. An invalid `obs` gives `fallback_action` and keeps the state. An invalid `state_in`
    is reset, and the recovery policy acts. An invalid network output gives `fallback_action` and
    resets the state.

    Args:
        walker: Acts while the guard is green.
        recovery: Acts while the guard is red.
        monitor: Maps observations to the score.
        rule: The threshold and the hysteresis.
        fallback_action: The action when no network can act.
        stateful: Add the input `state_in`, zeros at the start, and the outputs `state_out`, `score`
            and `red`. Otherwise each step is decided independently.
        stateless_flag: Add the output `red` to a graph that is not `stateful`.
        dynamic_batch: Declare a free batch axis instead of a batch of 1.
    """
    graph = GraphAssembly([walker, recovery], dynamic_batch=dynamic_batch)
    add, width = graph.add, walker.obs_size
    past_size = monitor.input.size - width
    # The state holds: red, clear steps, started, past observations, and both recurrent states.
    sizes = [1, 1, 1, past_size, walker.memory_size, recovery.memory_size]
    limits = np.repeat(
        [2.0, rule.hold_steps + 1, 2, OBSERVATION_LIMIT, *[RECURRENT_STATE_LIMIT] * 2], sizes
    )
    walker_start = 3 + past_size
    initial = np.concatenate(
        [np.zeros(walker_start), walker.initial_memory, recovery.initial_memory]
    )
    ports = (WalkerPorts if keeps_walker_ports(walker) else FlatPorts)(graph, walker)
    inputs = ports.read_inputs()
    obs_valid = graph.check_bounds(inputs, OBSERVATION_LIMIT)
    inputs = graph.zero_unless(obs_valid, inputs)
    obs = monitor_input = ports.select_obs(inputs)
    walker_state = recovery_state = ""
    if stateful:
        state = ports.read_state(sum(sizes), walker_start)
        state_valid = graph.check_bounds(state, limits)
        state = add("Where", state_valid, state, initial=initial)
        was_red, clear_steps, started, past, walker_state, recovery_state = graph.split_columns(
            state, sizes
        )
        is_started = add("Greater", started, half=0.5)
        if recovery_state:  # the guard's own state starts at zeros
            start = walker_state
            if walker.memory_ports != recovery.memory_ports:
                start = add("Identity", initial=recovery.initial_memory)
            recovery_state = add("Where", is_started, recovery_state, start)
        if past:
            copies = graph.join_columns([obs] * (past_size // width))
            past = add("Where", is_started, past, copies)
            monitor_input = graph.join_columns([obs, past])

    score, _ = graph.embed_network(monitor, "monitor", monitor_input, "")
    walker_action, walker_state = ports.embed_policy(walker, "walker", inputs, walker_state)
    recovery_action, recovery_state = ports.embed_policy(
        recovery, "recovery", inputs, recovery_state
    )

    fragility = add("Add", add("Neg", score), one=1.0)
    red = add("Greater", fragility, tau=rule.tau)
    if stateful:
        clear = add("Not", add("Greater", fragility, level=rule.tau - rule.clearance))
        clear_steps = add("Min", add("Add", clear_steps, one=1.0), limit=float(rule.hold_steps))
        clear_steps = graph.zero_unless(clear, clear_steps)
        holding = add("Less", clear_steps, hold_steps=float(rule.hold_steps))
        red = add("Or", red, add("And", add("Greater", was_red, half=0.5), holding))
        red = add("Or", red, add("Not", state_valid))
    action = add("Where", red, recovery_action, walker_action)
    if (is_shared := find_shared_state(walker, recovery)).any():
        shared = add("Greater", add("Identity", mask=is_shared), half=0.5)
        walker_state = add("Where", add("And", shared, red), recovery_state, walker_state)
        recovery_state = add("Where", shared, walker_state, recovery_state)

    outputs_valid = graph.check_bounds(
        graph.join_columns([score, action, walker_state, recovery_state]),
        np.concatenate([np.full(1 + walker.output.size, ACTION_LIMIT), limits[walker_start:]]),
    )
    valid = add("And", obs_valid, outputs_valid)
    action = add("Where", valid, action, fallback=fallback_action.astype(float))
    ports.write_action(action, recovery, red)
    red = graph.cast_to_float(add("Or", red, add("Not", valid)))

    if stateful:
        [past] = graph.split_columns(monitor_input, [past_size])
        updated = graph.join_columns(
            [graph.cast_to_float(valid), past, walker_state, recovery_state]
        )
        _, previous = graph.split_columns(state, [2, sum(sizes) - 2])
        previous = add("Where", add("Not", obs_valid), previous, initial=initial[2:])
        carried = add("Where", valid, updated, previous)
        all_valid = add("And", valid, state_valid)
        clear_steps = graph.zero_unless(all_valid, clear_steps)
        ports.write_state(graph.join_columns([red, clear_steps, carried]), sum(sizes), walker_start)
        ports.write_output("score", graph.zero_unless(all_valid, score), 1)
    if stateful or stateless_flag:
        ports.write_output("red", red, 1)
    return ports.build_model()
