"""Sweeps over push size, and over tau and the time of the check."""

from dataclasses import replace
from itertools import product

import numpy as np

from recaudit.evaluate.results import SizeSweep, Survival, TauCell
from recaudit.evaluate.runner import EvaluationAgent, EvaluationRunner
from recaudit.guard.rule import EVERY_STEP, SwitchingRule
from recaudit.scenarios.episode_set import EpisodeSet
from recaudit.stats import Rate, compute_bootstrap_interval

SWEEP_EPISODES = 500
"""A sweep runs at most this many of the episodes at each point."""
SCALES = (0.5, 0.75, 1.0, 1.25, 1.5, 2.0, 2.5, 3.0, 4.0, 6.0)
TAUS = (0.3, 0.46, 0.7)
CHECKS = (EVERY_STEP, 1, 5, 10, 15)


def sweep_sizes(
    evaluator: EvaluationRunner, agent: EvaluationAgent, episode_set: EpisodeSet
) -> SizeSweep:
    """Measure survival at each of `SCALES`, until it is below 20%."""
    episode_set, rows = _limit_episodes(episode_set), []
    for scale in SCALES:
        rows.append(evaluator.run_episodes(agent, episode_set.scale_sizes(scale)).survived)
        if rows[-1].mean() < 0.2:
            break
    survived = np.array(rows)
    interval = compute_bootstrap_interval(
        lambda i: interpolate_half_scale(survived[:, i].mean(axis=1)), episode_set.episodes
    )
    half_scale = interpolate_half_scale(survived.mean(axis=1))
    return SizeSweep(
        SCALES[: len(rows)], tuple(map(Rate.from_outcomes, rows)), half_scale, interval
    )


def interpolate_half_scale(survival: np.ndarray) -> float | None:
    """Return the scale at which `survival`, given per entry of `SCALES`, first drops below 0.5."""
    index = int(np.argmax(survival < 0.5))
    if index == 0:
        return None
    return float(np.interp(0.5, survival[[index, index - 1]], [SCALES[index], SCALES[index - 1]]))


def sweep_tau(
    evaluator: EvaluationRunner, agent: EvaluationAgent, episode_set: EpisodeSet
) -> tuple[TauCell, ...]:
    """Measure survival for each of `TAUS` and `CHECKS`."""
    episode_set, cells = _limit_episodes(episode_set), []
    baseline = evaluator.run_episodes(agent.with_rule(SwitchingRule()), episode_set).survived
    for tau, check in product(TAUS, CHECKS):
        guarded = agent.with_rule(SwitchingRule(tau=tau, check_at=check))
        result = Survival.from_outcomes(
            evaluator.run_episodes(guarded, episode_set).survived, baseline
        )
        cells.append(TauCell(tau, None if check == EVERY_STEP else check, result))
    return tuple(cells)


def _limit_episodes(episode_set: EpisodeSet) -> EpisodeSet:
    return replace(episode_set, episodes=min(episode_set.episodes, SWEEP_EPISODES))
