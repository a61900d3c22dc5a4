"""The most fragile snapshots that look fine, each with its picture."""

from itertools import zip_longest

import numpy as np

from recaudit.errors import RecauditError
from recaudit.replay.camera import Camera
from recaudit.report.audit_data import AuditData
from recaudit.report.page import Card, Picture, Section
from recaudit.report.sketch import sketch_poses
from recaudit.report.tables import format_rate
from recaudit.stats import Rate

_TITLE = "Fragile snapshots that look fine"
_MAX_CARDS = 6
_WIDTH, _HEIGHT = 480, 400


def build_fragile_section(audit: AuditData) -> Section:
    """Return the lowest-scoring hidden-fragile snapshots, preferring those that look fine."""
    scores = audit.scores
    # At delay 0 the push has not acted yet, so the pose does not show it.
    fragile = scores.hidden_fragile & (np.array(scores.part.delays) != 0)
    if not fragile.any():
        return Section(_TITLE, ["There are none in this audit."])
    if (fragile & scores.looks_fine).any():
        title, fragile = _TITLE, fragile & scores.looks_fine
        text = [
            "These have the tilt and height of undisturbed walking and would walk on, yet a probe "
            "often makes them fall. The lowest scores come first, one to an episode."
        ]
    else:
        title = "The most fragile snapshots"
        text = ["No hidden-fragile snapshot has a normal walking posture. These score lowest."]
    survived = np.where(fragile, scores.survived, np.inf)
    episodes = np.argsort(survived.min(axis=1), kind="stable")[:_MAX_CARDS]
    indices = [(int(row), int(survived[row].argmin())) for row in episodes if fragile[row].any()]
    images, notes = _render_poses(audit, [int(scores.snapshot[index]) for index in indices])
    cards = [_build_card(audit, index, image) for index, image in zip_longest(indices, images)]
    return Section(title, text + notes, cards=cards)


def _render_poses(audit: AuditData, snapshots: list[int]) -> tuple[list[np.ndarray], list[str]]:
    """Return an image per snapshot, or none if the policy is refused, and any reason for that."""
    try:
        policy = audit.directory.policy
    except RecauditError as error:
        return [], [f"Pictures and replay need the stored policy, which cannot be loaded: {error}"]
    poses = []
    for snapshot in snapshots:
        episode, column = divmod(snapshot, len(audit.all_delays.part.delays))
        records = audit.directory.episodes(range(episode, episode + 1))
        poses.append(records.snapshots.env_state.physics.qpos[column])
    try:
        with Camera(policy, _WIDTH, _HEIGHT) as camera:
            return [camera.render_pose(qpos) for qpos in poses], []
    except RecauditError as error:
        note = f"The poses are outlines, since they could not be rendered. {error}"
        return sketch_poses(policy, poses, _WIDTH, _HEIGHT), [note]


def _build_card(audit: AuditData, index: tuple[int, int], image: np.ndarray | None) -> Card:
    scores = audit.scores
    number, delay = int(scores.snapshot[index]), scores.part.delays[index[1]]
    branches = Rate.from_outcomes(np.arange(scores.part.branches) < scores.survived[index])
    lines = [
        f"Survives {format_rate(branches, 0)}",
        f"{delay} steps after a push of {scores.push_size[index]:.3g} {audit.result.unit}",
        f"Tilt {scores.tilt_deg[index]:.1f}°, height {scores.height_m[index]:.2f} m",
    ]
    if image is None:
        return Card(f"Snapshot {number}", lines)
    picture = Picture(f"snapshot-{number}", f"The robot's pose in snapshot {number}", image)
    command = audit.format_command("replay", "--snapshot", number)
    return Card(f"Snapshot {number}", lines, picture, command)
