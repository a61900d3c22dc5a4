"""Replay one matched episode: without and with the guard, or under two policies."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
from pydantic import BaseModel

from recaudit.env.conditions import Conditions
from recaudit.env.protocol import PushKind, Sizes
from recaudit.errors import check_count
from recaudit.guard.controller import GuardController, Signal
from recaudit.guard.monitor import Monitor
from recaudit.guard.rule import SwitchingRule
from recaudit.policy.commands import VELOCITY_COMMANDS, fix_commands
from recaudit.policy.controller import ControllerPolicy
from recaudit.policy.directory import Policy, load_policy
from recaudit.policy.terms import TermFunction
from recaudit.replay.clip import Clip, Panel, compare_outcome
from recaudit.replay.config import ReplayConfig
from recaudit.replay.trajectory import (
    Trajectory,
    make_compute,
    record_trajectories,
    skip_to_lead_in,
)
from recaudit.rollout.runner import HostRunner
from recaudit.scenarios.episode_set import EpisodeSet, SharedClock
from recaudit.scenarios.frames import align_upright_frame
from recaudit.store.files import read_columns
from recaudit.store.runs import Run


class _Summary(BaseModel):
    """The keys that a replay reads from the summary of an evaluation or a comparison."""

    episodes: int
    push: Sizes
    probe: Sizes
    seed: int

    def make_episode_set(self, run: Run, commands: Mapping[str, Sizes]) -> EpisodeSet:
        fields = {name: getattr(self, name) for name in _Summary.model_fields}
        conditions = Conditions.from_settings(run.settings)
        return EpisodeSet(**fields, commands=commands, conditions=conditions)


class _Verdicts(BaseModel):
    tau: float


class _EvaluationSummary(_Summary):
    verdicts: _Verdicts


class _ComparisonSummary(_Summary):
    gain: float
    command_ranges: tuple[Sizes, ...]
    further_command_ranges: dict[str, Sizes] = {}
    delay_s: float | None = None


def make_guard_clip(
    run: Run, config: ReplayConfig, terms: Mapping[str, TermFunction] | None
) -> Clip:
    """Return a clip of `baseline` and `switch`, by default in an episode that the guard saves."""
    summary = run.read_result(_EvaluationSummary)
    baseline, switch, upright = _read_flags(run, ("baseline", "switch", "still_upright"))
    saved = switch & ~baseline
    # Prefer a baseline that falls only after the probe, so that the clip shows both pushes.
    episode = _select_episode(config, saved & upright, saved)
    no_example = config.episode is None and not saved.any()

    walker, recovery = (load_policy(run.path / role, terms) for role in ("walker", "recovery"))
    monitor = Monitor(run.path / "monitor")
    kind, tau = PushKind(**monitor.run.settings["kind"]), summary.verdicts.tau
    guard = GuardController(walker, recovery, Signal.from_monitor(monitor.network))
    runner = HostRunner(walker, guard, make_compute(config.engine), kind)
    rule = SwitchingRule.from_settings(tau, run.settings["check_at"], run.settings["stateless"])
    fixed = run.settings["command"], run.settings.get("command_values")
    episode_set = summary.make_episode_set(
        run, fix_commands(walker.description.commands.ranges, *fixed)
    )
    left = _record_episode(runner, episode_set, episode)
    right = _record_episode(runner.with_params(guard.make_params(rule)), episode_set, episode)
    # The baseline's guard never switches, so derive its verdict from the score.
    left = replace(left, red=1 - np.asarray(left.score) > tau)
    ended = (
        f"It {left.describe_outcome()} without the guard, and {right.describe_outcome()} with it"
    )
    return Clip(
        name=f"episode-{episode}",
        panels=[
            Panel("Without the guard", walker, [left], tau),
            Panel("With the guard", walker, [right], tau, guard_enabled=True),
        ],
        kind=kind,
        headlines=_make_headlines(episode, ended),
        outcomes=[
            compare_outcome(f"episode {episode}, baseline", left, bool(baseline[episode])),
            compare_outcome(f"episode {episode}, switch", right, bool(switch[episode])),
        ],
        notes=["The guard saves no episode of this evaluation."] if no_example else [],
    )


def make_comparison_clip(run: Run, config: ReplayConfig, policies: list[Policy]) -> Clip:
    """Return a clip of A and B, by default in an episode that only the better policy survives."""
    summary = run.read_result(_ComparisonSummary)
    a, b = _read_flags(run, ("a", "b"))
    episode = _select_episode(config, b & ~a if summary.gain > 0 else a & ~b)
    no_example = config.episode is None and (a == b).all()

    kind, compute = PushKind(**run.settings["kind"]), make_compute(config.engine)
    ranges = dict(zip(VELOCITY_COMMANDS, summary.command_ranges, strict=False))
    episode_set = summary.make_episode_set(run, ranges | summary.further_command_ranges)
    if summary.delay_s is not None:
        policies[1] = align_upright_frame(*policies)
        episode_set = replace(episode_set, clock=SharedClock.from_policies(*policies))
    panels, outcomes, phrases = [], [], []
    for side, survived, policy in zip("AB", (a[episode], b[episode]), policies, strict=True):
        if isinstance(policy, ControllerPolicy):
            runner = HostRunner.from_policy(policy, compute, kind)
        else:  # the comparison's controller, so that the compiled step rounds identically
            runner = HostRunner(policy, GuardController(policy, None, None), compute, kind)
        trajectory = _record_episode(runner, episode_set, episode)
        panels.append(Panel(f"{side}: {policy.name}", policy, [trajectory]))
        outcomes.append(compare_outcome(f"episode {episode}, {side}", trajectory, bool(survived)))
        phrases.append(f"{side} {trajectory.describe_outcome()}")
    return Clip(
        name=f"episode-{episode}",
        panels=panels,
        kind=kind,
        headlines=_make_headlines(episode, ", ".join(phrases)),
        outcomes=outcomes,
        notes=["A and B have the same outcome in every episode."] if no_example else [],
    )


def _read_flags(run: Run, names: tuple[str, ...]) -> list[np.ndarray]:
    columns = read_columns(run.path / "episodes.csv", names, run.settings["episodes"])
    return [column == 1 for column in columns.values()]


def _select_episode(config: ReplayConfig, *masks: np.ndarray) -> int:
    """Return `config.episode` if set, else an index from the first non-empty mask, else 0."""
    if config.episode is not None:
        check_count("--episode", config.episode, 0, len(masks[0]) - 1)
        return config.episode
    episodes = next((np.flatnonzero(mask) for mask in masks if mask.any()), [0])
    return int(episodes[config.seed % len(episodes)])


def _record_episode(runner: HostRunner, episode_set: EpisodeSet, episode: int) -> Trajectory:
    samples = episode_set.sample_episodes(runner.env_spec, range(episode, episode + 1))
    env_states = runner.reset_envs(samples.command, domain_params=samples.domain_params)
    env_states = episode_set.schedule_pushes(runner.env_spec, env_states, samples)
    return record_trajectories(runner, skip_to_lead_in(runner, env_states))[0]


def _make_headlines(episode: int, ended: str) -> tuple[str, str, str, str]:
    return f"Episode {episode}: the same command", "The same push", "The same probe", ended
