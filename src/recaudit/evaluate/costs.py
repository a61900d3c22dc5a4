"""Measure the costs of a configuration: tracking error, false alarms and actuator load."""

import numpy as np

from recaudit.env.state import PROBE
from recaudit.evaluate.results import Configuration, Survival
from recaudit.evaluate.runner import EpisodeResults, EvaluationAgent, EvaluationRunner
from recaudit.scenarios.episode_set import EpisodeSet
from recaudit.scenarios.walking import measure_tracking_errors
from recaudit.stats import Rate, compute_mean_interval

WALK_ON_S = 5.0
WALK_ON_TOLERANCE = 0.25
"""m/s: the largest error, averaged over a second, that still counts as walking at the command."""


def measure_configuration(
    evaluator: EvaluationRunner,
    agent: EvaluationAgent,
    episode_set: EpisodeSet,
    results: EpisodeResults,
    baseline: np.ndarray,
    *,
    walk_on: bool,
) -> Configuration:
    """Return the survival and costs of `agent`. `baseline` holds the unguarded outcomes."""
    robot, seed, conditions = agent.runner.robot, episode_set.seed, episode_set.conditions
    errors = measure_tracking_errors(agent.get_runner(), seed, conditions)
    needless, alarms, minutes = Rate(0.0, 0, 0, (0.0, 0.0)), 0, 0.0
    if np.isfinite(agent.rule.tau):
        rollout = evaluator.run_unperturbed(agent, seed, episode_set.stream, conditions)
        needless = Rate.from_clusters(rollout.memory.red_steps, rollout.step)
        alarms, minutes = int(rollout.memory.alarms.sum()), needless.total * robot.control_s / 60

    before, after, up = results.start.memory, results.end.memory, results.survived
    steps, joints = results.end.step - results.start.step, len(robot.joint_names)
    saturated = np.round((after.saturated_steps - before.saturated_steps) * joints)
    saved = up & ~baseline
    return Configuration(
        **vars(Survival.from_outcomes(up, baseline)),
        threshold=agent.rule.tau if 0 <= agent.rule.tau < np.inf else None,
        tracking_error=float(errors.mean()),
        tracking_interval=compute_mean_interval(errors),
        undisturbed_recovery_share=needless.share,
        undisturbed_recovery=needless,
        false_alarms=alarms,
        undisturbed_minutes=minutes,
        false_alarms_per_minute=alarms / minutes if alarms else 0.0,
        recovery_after_push=Rate.from_clusters(after.red_steps - before.red_steps, steps),
        torque_saturation=Rate.from_clusters(saturated[up], steps[up] * joints),
        peak_joint_speed=float(np.quantile(after.peak_joint_speed[up], 0.99)) if up.any() else None,
        walks_on=_measure_walk_on(evaluator, agent, episode_set, results, saved)
        if walk_on
        else None,
    )


def _measure_walk_on(
    evaluator: EvaluationRunner,
    agent: EvaluationAgent,
    episode_set: EpisodeSet,
    results: EpisodeResults,
    saved: np.ndarray,
) -> Rate:
    """Return the rate of `saved` episodes that track, green, in the fifth second after the probe."""
    robot, end = agent.runner.robot, results.end
    window = robot.to_steps(1.0)
    last_step = (end.pushes.step[:, PROBE] + robot.to_steps(WALK_ON_S)) * saved
    first = evaluator.run_batch(agent, end.with_end_step(last_step - window), "settle", episode_set)
    last = evaluator.run_batch(agent, first.with_end_step(last_step), "walk on", episode_set)
    velocity = (last.odometer_b - first.odometer_b) / (window * robot.control_s)
    is_tracking = np.linalg.norm(velocity - last.command[:, :2], axis=1) <= WALK_ON_TOLERANCE
    is_green = last.memory.red_steps == first.memory.red_steps
    return Rate.from_outcomes((last.is_up & is_tracking & is_green)[saved])
