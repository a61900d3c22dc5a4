"""The content of a clip before rendering: trajectories, outcomes and keyframes."""

import itertools
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from recaudit.env.protocol import PushKind
from recaudit.env.state import PROBE, PUSH, Status
from recaudit.policy.directory import Policy
from recaudit.replay.trajectory import LEAD_IN_S, Trajectory

FPS = 25
"""At half speed, one frame per control step of 0.02 s. GIF represents its period exactly."""
_SLOW_SPEED, _SLOW_DURATION_S = 0.5, 1.0
"""Playback after a push. Most falls occur within this duration."""
_PAUSE_S, _FINAL_PAUSE_S = {PUSH: 1.2, PROBE: 1.8}, 2.0


@dataclass(frozen=True, kw_only=True)
class ReplayOutcome:
    """The outcome of one replayed robot, and the outcome that the run stored."""

    robot: str
    push: float
    """Magnitude, in the result's `unit`."""
    probe: float
    outcome: str
    """`up`, `fell` or `diverged`."""
    steps: int
    """Control steps from the probe to the termination or the horizon."""
    stored_survived: bool | None
    """None for a robot that is not in the run."""
    stored_steps: int | None
    """Only audits store it."""
    matches: bool | None
    """None if the run has no outcome of this robot's own: its branch is new or merged."""
    merged: bool = False
    """Whether the audit stopped this branch early and stored another branch's outcome for it."""


def compare_outcome(robot: str, trajectory: Trajectory, survived: bool | None) -> ReplayOutcome:
    """Compare `trajectory` with the stored `survived`, which is None if the run has no value."""
    return ReplayOutcome(
        robot=robot,
        push=trajectory.get_push_size(PUSH),
        probe=trajectory.get_push_size(PROBE),
        outcome=trajectory.status.name.lower(),
        steps=trajectory.steps,
        stored_survived=survived,
        stored_steps=None,
        matches=None if survived is None else survived == (trajectory.status == Status.UP),
    )


class Panel(NamedTuple):
    """One viewport, with one robot or several branches of one snapshot."""

    title: str
    policy: Policy
    trajectories: list[Trajectory]
    tau: float | None = None
    """If set, the panel shows the monitor score against this threshold."""
    guard_enabled: bool = False


class Keyframe(NamedTuple):
    """One image of a clip, held for `frame_count` video frames."""

    time_s: float
    speed: float
    """Fraction of real time. 0 is a pause."""
    frame_count: int
    headline: str


@dataclass(frozen=True, kw_only=True)
class Clip:
    name: str
    """Stem of the default file name."""
    panels: list[Panel]
    kind: PushKind
    headlines: tuple[str, str, str, str]
    """Shown before the push, after the push, after the probe and at the end."""
    outcomes: list[ReplayOutcome]
    notes: list[str]

    @property
    def trajectories(self) -> list[Trajectory]:
        return [trajectory for panel in self.panels for trajectory in panel.trajectories]


def make_keyframes(clip: Clip) -> list[Keyframe]:
    """Return the timeline of `clip`, with a pause at each push and slow motion after it."""
    trajectories = clip.trajectories
    start, end = min(t.start_s for t in trajectories), max(t.end_s for t in trajectories)
    slots = {}  # by push time
    for slot in (PUSH, PROBE):
        times = [time_s for t in trajectories if (time_s := t.get_push_time(slot)) is not None]
        if times and min(times) > start - 1e-6:
            slots[min(times)] = slot
    start = max(start, min(slots, default=end) - LEAD_IN_S)
    falls = [t.end_s for t in trajectories if t.status != Status.UP]
    # If exactly one of two robots falls, the final headline need not wait for the horizon.
    outcome_s = falls[0] + _SLOW_DURATION_S / 2 if len(falls) == 1 < len(clip.panels) else end
    knots = {start, end, *slots, *(min(push_s + _SLOW_DURATION_S, end) for push_s in slots)}
    keyframes = []
    for begin, stop in itertools.pairwise(sorted(knots)):
        last_push_s = max((push_s for push_s in slots if push_s <= begin), default=-np.inf)
        speed = _SLOW_SPEED if begin < last_push_s + _SLOW_DURATION_S else 1.0
        phase = 1 + slots.get(last_push_s, -1)
        count = max(1, round((stop - begin) * FPS / speed))
        for time_s in np.linspace(begin, stop, count, endpoint=False).tolist():
            frames = round(_PAUSE_S[slots[time_s]] * FPS) if time_s in slots else 1
            headline = clip.headlines[-1 if time_s >= outcome_s else phase]
            keyframes.append(Keyframe(time_s, speed if frames == 1 else 0.0, frames, headline))
    return [*keyframes, Keyframe(end, 0.0, round(_FINAL_PAUSE_S * FPS), clip.headlines[-1])]
