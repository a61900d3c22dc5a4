"""The paper's other interventions, and the controls that test other explanations of a gain."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from recaudit.arrays import Array
from recaudit.env.features import compute_capture_distance, get_kinematics
from recaudit.env.protocol import DELAY_STEPS
from recaudit.env.state import PUSH, EnvState
from recaudit.evaluate.models import EvaluationModels
from recaudit.evaluate.runner import EpisodeResults, EvaluationAgent, EvaluationRunner
from recaudit.evaluate.tuning import TAU_RULES, choose_rule
from recaudit.guard.controller import Signal, get_stateless_refusal
from recaudit.guard.rule import SwitchingRule
from recaudit.scenarios.episode_set import EpisodeSet

PAPER_TAU = 0.46
_SLOW_DOWN_FACTOR = 0.5


def create_control_agents(
    evaluator: EvaluationRunner,
    models: EvaluationModels,
    switch: EvaluationAgent,
    switched: EpisodeResults,
    tuning: EpisodeSet,
    cap: float,
) -> dict[str, EvaluationAgent]:
    """Return the controls for the guard `switch`, whose results are `switched`, by name.

    The thresholds of other signals are chosen like tau, by `choose_rule` with `tuning` and `cap`.
    """
    robot = models.walker.robot
    agents = {
        "slow-down": switch.with_rule(switch.rule._replace(slow=_SLOW_DOWN_FACTOR)),
        "single-check": switch.with_rule(SwitchingRule(tau=PAPER_TAU, check_at=DELAY_STEPS)),
        "frozen-at-probe": switch.with_rule(switch.rule._replace(freeze_at_probe=True)),
        "always-recovery": switch.with_rule(SwitchingRule(tau=-1.0)),
        "random-switch": _create_random_agent(evaluator, models, switched.end),
    }
    if not get_stateless_refusal(models.walker, models.monitor.network):
        agents["stateless"] = switch.with_rule(switch.rule._replace(hold_steps=0))
    if models.control is not None:
        agents["fine-tuned"] = evaluator.create_agent("fine-tuned", models.control)
    tilt = Signal(lambda _, state: get_kinematics(robot, state).base.tilt)
    capture_distance = Signal(lambda _, state: compute_capture_distance(robot, state))
    predictor = Signal.from_monitor(models.monitor.fall_predictor)
    signals = {
        "tilt-switch": (tilt, _make_geometric_rules(0.02, 1.0)),
        "capture-point-switch": (capture_distance, _make_geometric_rules(0.03, 1.5)),
        "fall-predictor-switch": (predictor, _make_geometric_rules(0.005, 0.12, 8) + TAU_RULES),
    }
    for name, (signal, rules) in signals.items():
        agent = evaluator.create_agent(name, models.walker, models.recovery, signal)
        agents[name] = agent.with_rule(choose_rule(evaluator, agent, rules, tuning, cap))
    return agents


def _make_geometric_rules(low: float, high: float, count: int = 32) -> tuple[SwitchingRule, ...]:
    thresholds = np.geomspace(low, high, count).tolist()
    return tuple(SwitchingRule(tau=tau, clearance=tau / 10) for tau in thresholds)


def _create_random_agent(
    evaluator: EvaluationRunner, models: EvaluationModels, guarded: EnvState
) -> EvaluationAgent:
    """Return an agent that switches at random, with the duty cycle and burst length of `guarded`."""
    red_steps = int(guarded.memory.red_steps.sum())
    duty_cycle = red_steps / int(guarded.step.sum())
    burst_steps = max(1, round(red_steps / max(1, int(guarded.memory.alarms.sum()))))

    def sample_signal(_: Any, env_state: EnvState) -> Array:
        # The command tells episodes apart before their pushes are scheduled; a fixed one cannot.
        episode_values = jnp.concatenate([env_state.command, env_state.pushes.vector_w[PUSH]])
        key = jax.random.key(jax.lax.bitcast_convert_type(episode_values, jnp.uint32).sum())
        offset = jax.random.randint(key, (), 0, burst_steps)
        burst_index = (env_state.step + offset) // burst_steps
        return jax.random.uniform(jax.random.fold_in(key, burst_index))

    name = f"random-switch {burst_steps}"
    agent = evaluator.create_agent(name, models.walker, models.recovery, Signal(sample_signal))
    return agent.with_rule(SwitchingRule(tau=1 - duty_cycle, clearance=0.0, hold_steps=1))
