"""Evaluate survival, the monitor and the gain under non-nominal conditions."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from recaudit.arrays import select_rows
from recaudit.env.conditions import STRESSES
from recaudit.evaluate.results import ConditionResult, MonitorMetrics, Survival
from recaudit.evaluate.runner import EvaluationAgent, EvaluationRunner
from recaudit.scenarios.episode_set import EpisodeSet
from recaudit.stats import Estimate, Rate, compute_auroc, compute_calibration_error

STRESS_EPISODES = 300
"""Each condition runs at most this many of the episodes."""


def evaluate_conditions(
    evaluator: EvaluationRunner,
    first: EvaluationAgent,
    second: EvaluationAgent,
    episode_set: EpisodeSet,
) -> dict[str, ConditionResult]:
    """Compare two agents under nominal conditions and under each of `STRESSES`.

    If `second` is a guard, its monitor and false alarms are measured too. Force pushes skip the
    condition that spreads a kick over time.
    """
    results = {}
    for name, conditions in {"nominal": None, **STRESSES}.items():
        if (
            evaluator.kind.duration_s
            and conditions is not None
            and conditions.get_range("kick_s")[1]
        ):
            continue
        evaluator.set_progress_label(f"Condition: {name}")
        episodes = min(episode_set.episodes, STRESS_EPISODES)
        # The rollouts of `episode_set` itself are already checkpointed.
        subset = episode_set
        if conditions != episode_set.conditions:
            subset = replace(episode_set, episodes=episodes, conditions=conditions)
        reference = select_rows(evaluator.run_episodes(first, subset), slice(episodes))
        candidate = select_rows(evaluator.run_episodes(second, subset), slice(episodes))
        monitor = needless = None
        if np.isfinite(second.rule.tau):
            monitor = _evaluate_monitor(
                1 - reference.end.memory.signal_at_probe, reference.survived
            )
            needless = Rate.from_clusters(candidate.start.memory.red_steps, candidate.start.step)
        results[name] = ConditionResult(
            conditions="nominal" if conditions is None else conditions.describe(),
            first=Rate.from_outcomes(reference.survived),
            second=Survival.from_outcomes(candidate.survived, reference.survived),
            monitor=monitor,
            needless=needless,
        )
    return results


def _evaluate_monitor(predicted: np.ndarray, survived: np.ndarray) -> MonitorMetrics:
    def estimate_metric(metric: Callable[[np.ndarray, np.ndarray], float | None]) -> Estimate:
        return Estimate.from_statistic(lambda i: metric(predicted[i], survived[i]), len(survived))

    error, auroc = map(estimate_metric, (compute_calibration_error, compute_auroc))
    return MonitorMetrics(mean=float(predicted.mean()), calibration_error=error, auroc=auroc)
