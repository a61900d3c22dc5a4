"""Matched episodes: the same commands, push times and pushes for every controller."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from recaudit.env.conditions import Conditions
from recaudit.env.protocol import DELAY_STEPS, HORIZON_S, Sizes
from recaudit.env.state import PROBE, PUSH, EnvState
from recaudit.policy.directory import EnvSpec
from recaudit.scenarios.episodes import schedule_push, set_push
from recaudit.scenarios.sampling import (
    Episodes,
    Stream,
    make_push_vectors,
    sample_episodes,
    scale_to_range,
    select_command_ranges,
)

_MAX_COMMON_PERIOD_S = 0.1
"""A coarser grid of push times would sample too few gait phases."""


@dataclass(frozen=True)
class SharedClock:
    """Schedules pushes at the same times, in seconds, for policies with different control rates."""

    reference: EnvSpec = field(repr=False)
    """Policy A. Times are sampled in its control steps."""
    stride: int
    """Control steps of `reference` between the times at which both policies begin a step."""

    @classmethod
    def from_policies(cls, a: EnvSpec, b: EnvSpec) -> SharedClock | None:
        """Return None for equal control periods.

        Without a common multiple up to `_MAX_COMMON_PERIOD_S`, `stride` is 1 and `b` is pushed at
        its nearest control step.
        """
        period_a, period_b = a.robot.control_s, b.robot.control_s
        if period_a == period_b:
            return None
        strides = np.arange(1, int(_MAX_COMMON_PERIOD_S / period_a + 1e-6) + 1)
        steps_b = strides * period_a / period_b
        exact = strides[np.isclose(steps_b, steps_b.round(), rtol=1e-4)]
        return cls(a, int(exact[0]) if len(exact) else 1)

    def convert_steps(self, steps: np.ndarray | int, target: EnvSpec) -> np.ndarray:
        """Round `steps` of `reference` to a positive multiple of `stride`, in steps of `target`."""
        aligned = np.maximum((steps + self.stride // 2) // self.stride, 1) * self.stride
        ratio = self.reference.robot.control_s / target.robot.control_s
        return np.asarray(np.maximum(np.round(aligned * ratio), 1), np.int32)


def get_delay_steps(policy: EnvSpec, clock: SharedClock | None) -> int:
    """Return the control steps of `policy` between the push and the probe."""
    return DELAY_STEPS if clock is None else int(clock.convert_steps(DELAY_STEPS, policy))


@dataclass(frozen=True, kw_only=True)
class EpisodeSet:
    """Episodes in which every agent gets the same commands, push times and pushes."""

    episodes: int
    push: Sizes
    probe: Sizes
    seed: int
    stream: Stream = Stream.EVALUATION
    commands: Mapping[str, Sizes] | None = None
    """The ranges that commands are sampled from, by name. Default: the policy's own."""
    gap_s: Sizes | None = None
    """The range of the time from push to probe. Default: the method's 15 steps."""
    conditions: Conditions | None = None
    clock: SharedClock | None = None
    """Matches times in seconds between policies with different control rates."""

    def sample_episodes(self, env_spec: EnvSpec, indices: range) -> Episodes:
        """Sample the episodes at `indices`, with push times in control steps of `env_spec`."""
        arguments = self.seed, self.stream, indices
        ranges = select_command_ranges(env_spec, self.commands or {})
        episodes = sample_episodes(env_spec, *arguments, ranges, self.conditions)
        if self.clock is None:
            return episodes
        reference = sample_episodes(self.clock.reference, *arguments, conditions=self.conditions)
        return episodes._replace(
            push_step=self.clock.convert_steps(reference.push_step, env_spec),
            push_gap=self.clock.convert_steps(reference.push_gap, env_spec),
        )

    def schedule_pushes(
        self, env_spec: EnvSpec, env_states: EnvState, episodes: Episodes
    ) -> EnvState:
        """Return the pre-push `env_states` with their push, probe and `end_step` scheduled."""
        gap: int | np.ndarray = get_delay_steps(env_spec, self.clock)
        if self.gap_s is not None:
            gap = np.round(scale_to_range(episodes.gap, self.gap_s) / env_spec.robot.control_s)
        env_states = schedule_push(env_states, episodes, self.push)
        probe_step = env_states.pushes.step[:, PUSH] + gap
        probe_w = make_push_vectors(episodes.probe, self.probe)
        env_states = set_push(env_states, PROBE, probe_w, probe_step - env_states.step)
        return env_states.with_end_step(probe_step + env_spec.robot.to_steps(HORIZON_S))

    def scale_sizes(self, factor: float) -> EpisodeSet:
        push, probe = ((factor * low, factor * high) for low, high in (self.push, self.probe))
        return replace(self, push=push, probe=probe)
