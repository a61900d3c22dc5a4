"""Choose a guard's threshold, on other episodes than any that are reported."""

import bisect
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from recaudit.errors import check_number
from recaudit.evaluate.runner import EvaluationAgent, EvaluationRunner
from recaudit.guard.monitor import TAU, Monitor
from recaudit.guard.rule import SwitchingRule
from recaudit.policy.directory import Policy
from recaudit.scenarios.episode_set import EpisodeSet
from recaudit.scenarios.sampling import Stream
from recaudit.stats import Rate
from recaudit.store.cache import load_or_compute

TAU_RULES = tuple(
    SwitchingRule(tau=tau)
    for tau in (0.15, 0.2, 0.25, 0.3, 0.35, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.98)
)
_TUNING_EPISODES = 512
_CANDIDATE_COUNT = 3


def choose_rule(
    evaluator: EvaluationRunner,
    agent: EvaluationAgent,
    rules: Sequence[SwitchingRule],
    episode_set: EpisodeSet,
    cap: float,
) -> SwitchingRule:
    """Return the rule with the highest survival among the lowest thresholds that satisfy `cap`.

    `rules` must be sorted by threshold. `cap` bounds the whole interval of the fraction of
    unperturbed time in recovery. `episode_set` gives the push sizes; tuning has its own stream.
    """
    evaluator.set_progress_label(f"Choosing a threshold for {agent.name}")

    def is_within_cap(rule: SwitchingRule) -> bool:
        env_states = evaluator.run_unperturbed(agent.with_rule(rule), 0, Stream.TUNING)
        red = Rate.from_clusters(env_states.memory.red_steps, env_states.step)
        return red.count == 0 or red.interval[1] <= cap

    lowest = min(bisect.bisect_left(rules, True, key=is_within_cap), len(rules) - 1)
    tuning = replace(
        episode_set, episodes=_TUNING_EPISODES, seed=0, stream=Stream.TUNING, commands=None
    )
    agents = map(agent.with_rule, rules[lowest : lowest + _CANDIDATE_COUNT])
    return max(agents, key=lambda each: evaluator.run_episodes(each, tuning).survived.sum()).rule


@dataclass(frozen=True)
class _TauRecord:
    tau: float

    def __post_init__(self) -> None:
        check_number("tau", self.tau, 0, 1)


def load_or_choose_tau(
    evaluator: EvaluationRunner,
    agent: EvaluationAgent,
    monitor: Monitor,
    policies: Sequence[Policy],
    episode_set: EpisodeSet,
    cap: float,
    copy: Path,
) -> float:
    """Return the tau for `policies` from the monitor's directory or the cache, or choose one."""
    inputs = (monitor.fingerprint, *(policy.identity for policy in policies), cap)

    def compute_record() -> dict[str, float]:
        return {"tau": choose_rule(evaluator, agent, TAU_RULES, episode_set, cap).tau}

    record = load_or_compute(monitor.path / TAU, inputs, compute_record, copy, schema=_TauRecord)
    return float(record["tau"])
