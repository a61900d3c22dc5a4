"""Run guarded and unguarded policies on matched episodes."""

import hashlib
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from recaudit.arrays import select_rows, set_rows, to_host
from recaudit.engines.config import Compute
from recaudit.env.conditions import Conditions
from recaudit.env.protocol import PushKind
from recaudit.env.state import EnvState
from recaudit.guard.controller import GuardController, Signal
from recaudit.guard.rule import EVERY_STEP, SwitchingRule
from recaudit.policy.controller import ControllerPolicy
from recaudit.policy.directory import Policy
from recaudit.progress import Progress
from recaudit.rollout.checkpointer import RolloutCheckpointer
from recaudit.rollout.runner import HostRunner
from recaudit.scenarios.episode_set import EpisodeSet
from recaudit.scenarios.episodes import walk_to_push
from recaudit.scenarios.sampling import (
    UNPERTURBED_OFFSET,
    Episodes,
    Stream,
    sample_domain_params,
    sample_further_commands,
    sample_uniform,
    scale_to_range,
)

UNPERTURBED_NUM_ENVS = 96
UNPERTURBED_SEGMENT_COUNT, UNPERTURBED_SEGMENT_S = 5, 3.0
"""An unperturbed rollout starts from rest and gets a new command for each segment."""


class EvaluationAgent(NamedTuple):
    """A configuration: a guard, compiled once, and the rule that it follows."""

    name: str
    """Identifies `guard` in checkpoint names."""
    runner: HostRunner
    guard: GuardController | None
    """None for a controller class, which runs unguarded."""
    rule: SwitchingRule = SwitchingRule()

    def with_rule(self, rule: SwitchingRule) -> EvaluationAgent:
        return self._replace(rule=rule)

    def get_runner(self) -> HostRunner:
        """Return the runner with the parameters of `rule`."""
        return self.runner.with_params(self.guard and self.guard.make_params(self.rule))


class EpisodeResults(NamedTuple):
    """The state of each episode at the push, and at its fall or the horizon."""

    start: EnvState
    end: EnvState

    @property
    def survived(self) -> np.ndarray:
        return self.end.is_up


@dataclass(frozen=True)
class EvaluationRunner:
    """Runs agents. Rollouts are checkpointed under a hash of their inputs, so none runs twice."""

    compute: Compute
    kind: PushKind
    checkpointer: RolloutCheckpointer
    progress: Progress

    def create_agent(
        self,
        name: str,
        walker: Policy,
        recovery: Policy | None = None,
        signal: Signal | None = None,
    ) -> EvaluationAgent:
        """Return an agent that never switches. `with_rule` gives it a switching rule."""
        if isinstance(walker, ControllerPolicy):
            return EvaluationAgent(
                name, HostRunner.from_policy(walker, self.compute, self.kind), None
            )
        guard = GuardController(walker, recovery, signal)
        return EvaluationAgent(name, HostRunner(walker, guard, self.compute, self.kind), guard)

    def set_progress_label(self, task: str) -> None:
        """Report the progress of subsequent rollouts as `task`."""
        self.checkpointer.report = lambda fraction: self.progress(task, fraction, 1)

    def run_batch(self, agent: EvaluationAgent, env_states: EnvState, *key: object) -> EnvState:
        """Run `env_states` under `agent`. `key` must be unique among the rollouts of that agent."""
        return self.checkpointer.run(_hash_rollout(agent, *key), agent.get_runner(), env_states)

    def run_episodes(self, agent: EvaluationAgent, episode_set: EpisodeSet) -> EpisodeResults:
        """Run each episode through its walk, push, probe and horizon."""
        env_spec = agent.runner.env_spec
        episodes = episode_set.sample_episodes(env_spec, range(episode_set.episodes))
        # The walk is independent of the push sizes, and of the rule until it raises an alarm.
        key = replace(episode_set, push=(0.0, 0.0), probe=(0.0, 0.0), gap_s=None)

        def run_walks(walker: EvaluationAgent, rows: Episodes) -> EnvState:
            name = _hash_rollout(walker, "walk", key)
            return walk_to_push(self.checkpointer, name, walker.get_runner(), rows)

        start = to_host(run_walks(agent.with_rule(SwitchingRule()), episodes))
        can_switch = agent.guard is not None and agent.rule.check_at == EVERY_STEP
        if can_switch and (alarmed := start.memory.peak_signal > agent.rule.tau).any():
            set_rows(start, alarmed, run_walks(agent, select_rows(episodes, alarmed)))
        env_states = episode_set.schedule_pushes(env_spec, start, episodes)
        return EpisodeResults(start, self.run_batch(agent, env_states, "episodes", episode_set))

    def run_unperturbed(
        self,
        agent: EvaluationAgent,
        seed: int,
        stream: Stream,
        conditions: Conditions | None = None,
    ) -> EnvState:
        """Return the final states of rollouts with changing commands and no pushes."""
        env_spec = agent.runner.env_spec
        rows = range(UNPERTURBED_SEGMENT_COUNT * UNPERTURBED_NUM_ENVS)
        source = seed, stream + UNPERTURBED_OFFSET, rows
        unit = np.hstack([sample_uniform(*source, 3), sample_further_commands(env_spec, *source)])
        commands = scale_to_range(
            unit.reshape(UNPERTURBED_SEGMENT_COUNT, UNPERTURBED_NUM_ENVS, -1),
            env_spec.command_ranges,
        )
        domain_params = sample_domain_params(
            env_spec, seed, stream, range(UNPERTURBED_NUM_ENVS), conditions
        )
        env_states = agent.runner.reset_envs(commands[0], domain_params=domain_params)
        for index, command in enumerate(commands.astype(np.float32)):
            end_step = (index + 1) * env_spec.robot.to_steps(UNPERTURBED_SEGMENT_S)
            env_states = env_states._replace(command=command).with_end_step(end_step)
            env_states = self.run_batch(
                agent, env_states, "unperturbed", seed, stream, index, conditions
            )
        return env_states


def _hash_rollout(agent: EvaluationAgent, *key: object) -> str:
    return hashlib.sha256(repr((agent.name, agent.rule, key)).encode()).hexdigest()[:20]
