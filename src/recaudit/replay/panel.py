"""Compute the camera view, push arrows and captions of a panel at a given time."""

from typing import NamedTuple

import numpy as np

from recaudit.env.protocol import PushKind
from recaudit.env.state import PROBE, PUSH, Status
from recaudit.replay.clip import Clip, Keyframe, Panel
from recaudit.replay.scene import Arrow, Color, RenderScene, RenderState, View, get_heading
from recaudit.replay.trajectory import Trajectory
from recaudit.robot.joints import find_element

# From the colorblind-safe Okabe-Ito palette. Captions repeat in text what each color encodes.
PUSH_COLORS: dict[int, Color] = {PUSH: (240, 228, 66), PROBE: (120, 205, 255)}
RED, GREEN = (213, 94, 0), (0, 158, 115)
_MIN_ARROW_S = 0.24
"""Display duration of the arrow of an instantaneous push."""
_WINDOW_S = np.linspace(-0.3, 0.06, 19)
"""The camera tracks the mean base position over this window. Its lag makes a push visible."""


class CameraController:
    """Tracks the robots of one panel."""

    def __init__(self, clip: Clip, panel: Panel, scene: RenderScene) -> None:
        self._trajectories, self._scene = panel.trajectories, scene
        self._arrow_s = max(_MIN_ARROW_S, clip.kind.duration_s or 0)
        self._max_push = max(t.get_push_size(s) for t in clip.trajectories for s in PUSH_COLORS)
        name = clip.kind.body
        self._body = scene.robot.base if name is None else find_element(scene.model, "body", name)
        self._azimuth = _choose_azimuth(clip, panel)

    def get_state(self, time_s: float) -> RenderState:
        # Branches are identical until the probe.
        visible = self._trajectories[:1] if time_s <= 0 else self._trajectories
        robots = [(t.get_qpos(time_s), RED if t.has_failed(time_s) else None) for t in visible]
        arrows = [self._make_arrow(visible[0], PUSH, time_s)]
        arrows += [self._make_arrow(each, PROBE, time_s) for each in self._trajectories]
        return RenderState(self._make_view(time_s), robots, list(filter(None, arrows)))

    def _make_view(self, time_s: float) -> View:
        windows = [
            np.array([t.get_qpos(s) for s in time_s + _WINDOW_S]) for t in self._trajectories
        ]
        positions = np.array([self._scene.get_base_position(qpos).mean(axis=0) for qpos in windows])
        center = (positions.min(axis=0) + positions.max(axis=0)) / 2
        radius = np.linalg.norm((positions - center)[:, :2], axis=1).max()
        return self._scene.make_view(
            center, self._azimuth, 1.45 * self._scene.size_m + 0.9 * radius
        )

    def _make_arrow(self, trajectory: Trajectory, slot: int, time_s: float) -> Arrow | None:
        push_s, size = trajectory.get_push_time(slot), trajectory.get_push_size(slot)
        is_active = push_s is not None and push_s <= time_s < push_s + self._arrow_s
        if not is_active or not size or trajectory.has_failed(time_s):
            return None
        scene, direction = (
            self._scene,
            np.array([*trajectory.pushes.vector_w[slot] / size, 0], float),
        )
        position = scene.set_qpos(trajectory.get_qpos(time_s)).xipos[self._body].copy()
        length = 0.5 * scene.size_m * max(size / self._max_push, 0.3)
        # A single arrow points at the body. Those of a fork point outward, or their tips overlap.
        outward = slot == PROBE and len(self._trajectories) > 1
        side = direction if outward else -direction
        geoms = scene.model.geom_bodyid == self._body
        gap = max(scene.compute_support(geoms, side) - position @ side, 0.13 * scene.size_m)
        tail = position + side * (gap if outward else gap + length)
        width = scene.size_m * (0.012 if outward else 0.024)
        return Arrow(tail, tail + length * direction, width, PUSH_COLORS[slot])


def _choose_azimuth(clip: Clip, target: Panel) -> float:
    """Face the robot and look across the pushes, at the same offset from the probe in all panels."""

    def get_angle(panel: Panel, slot: int) -> float:
        x, y = panel.trajectories[0].pushes.vector_w[slot]
        return float(np.arctan2(y, x))

    offsets = np.radians(np.arange(0, 360, 10))
    objective = np.abs(np.sin(offsets)) * len(clip.panels) * (len(target.trajectories) == 1)
    for panel in clip.panels:
        azimuths = get_angle(panel, PROBE) + offsets
        heading = get_heading(panel.policy.robot, panel.trajectories[0].get_qpos(0.0))
        objective += np.abs(np.sin(azimuths - get_angle(panel, PUSH))) ** 0.5
        objective -= 0.4 * np.cos(azimuths - heading)
    return get_angle(target, PROBE) + float(offsets[objective.argmax()])


class Caption(NamedTuple):
    text: str
    color: Color


def format_clock(keyframe: Keyframe) -> str:
    speed = {0.0: "paused, ", 1.0: ""}.get(keyframe.speed, f"{keyframe.speed:g}x speed, ")
    return f"{speed}{keyframe.time_s:+z.2f} s"


def format_pushes(panel: Panel, kind: PushKind, time_s: float) -> list[Caption]:
    """Return the magnitude of each push applied up to `time_s`, in the color of its arrow."""
    unit = kind.unit + ("" if kind.duration_s is None else f" for {kind.duration_s:g} s")
    digits = 2 if kind.duration_s is None else 0
    captions = []
    for slot, name in ((PUSH, "Push"), (PROBE, "Probe")):
        push_s = panel.trajectories[0].get_push_time(slot)
        if push_s is not None and push_s <= time_s:
            sizes = [trajectory.get_push_size(slot) for trajectory in panel.trajectories]
            bounds = dict.fromkeys(f"{size:.{digits}f}" for size in (min(sizes), max(sizes)))
            captions.append(Caption(f"{name} {' to '.join(bounds)} {unit}", PUSH_COLORS[slot]))
    return captions


def format_outcome(panel: Panel, time_s: float) -> Caption | None:
    """Return the outcome of the panel's robots, or None if there is none at `time_s`."""
    trajectory, *others = panel.trajectories
    if others:
        failures = sum(each.has_failed(time_s) for each in panel.trajectories)
        text = f"{failures} of {len(panel.trajectories)} down"
        return Caption(text, RED if failures else GREEN) if failures or time_s > 0 else None
    if not trajectory.has_ended(time_s):
        return None
    if trajectory.status == Status.UP:
        return Caption(f"Still up after {trajectory.end_s:g} s", GREEN)
    when = f"after {trajectory.end_s:.2f} s" if trajectory.steps > 0 else "before the probe"
    return Caption(f"{trajectory.status.name.capitalize()} {when}", RED)


def format_verdict(panel: Panel, time_s: float) -> tuple[float, Caption] | None:
    """Return the monitor's score and verdict, or None if the panel has no monitor."""
    trajectory = panel.trajectories[0]
    if panel.tau is None or trajectory.score is None or trajectory.red is None:
        return None
    index = trajectory.get_frame_index(time_s)
    red = Caption("RED: recovery acts" if panel.guard_enabled else "RED: ignored", RED)
    caption = red if trajectory.red[index] else Caption("GREEN: walker acts", GREEN)
    return float(trajectory.score[index]), caption
