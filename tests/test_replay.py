"""`recaudit replay`: simulation, which needs no OpenGL, and rendering."""

import csv
import itertools
import os
import shutil
import subprocess

import imageio_ffmpeg
import numpy as np
import pytest
from PIL import Image, ImageSequence
from support import cli, edited_copy

import recaudit
from recaudit import AuditFolder, RecauditError, ReplayConfig
from recaudit.arrays import select_rows
from recaudit.env.state import PROBE, PUSH, Status
from recaudit.replay import camera
from recaudit.replay.clip import make_keyframes
from recaudit.replay.panel import (
    PUSH_COLORS,
    RED,
    CameraController,
    format_outcome,
    format_pushes,
    format_verdict,
)
from recaudit.replay.scene import RenderScene, get_heading
from recaudit.replay.stage import simulate_clip
from recaudit.replay.video import write_video
from recaudit.store.paths import get_bundled_path
from recaudit.store.runs import open_run


def make_clip(path, **selection):
    return simulate_clip(open_run(path), ReplayConfig(**selection))


def read_rows(path):
    with path.open() as stream:
        return [{key: float(value) for key, value in row.items()} for row in csv.DictReader(stream)]


@pytest.fixture(scope="module")
def require_opengl():
    try:
        camera.require_gl()
    except RecauditError:
        pytest.skip("no OpenGL library")


@pytest.fixture
def short_rollouts(monkeypatch):
    """Shorten the unperturbed rollouts of an evaluation, which no replay shows."""
    monkeypatch.setattr("recaudit.evaluate.runner.UNPERTURBED_NUM_ENVS", 1)
    monkeypatch.setattr("recaudit.evaluate.runner.UNPERTURBED_SEGMENT_S", 0.1)
    monkeypatch.setattr("recaudit.scenarios.walking.TRACKING_COMMANDS", 2)


@pytest.fixture(scope="module")
def mixed_snapshot(small_audit):
    """Return the index and record of a snapshot with both falls and survivors."""
    records = AuditFolder.open(small_audit.path).episodes(range(small_audit.snapshots))
    snapshot = int(np.abs(records.score - 0.5).argmin())
    assert 0 < records.score[snapshot] < 1
    return snapshot, select_rows(records, snapshot)


@pytest.fixture(scope="module")
def pair_clip(small_audit):
    return make_clip(small_audit.path)


def test_replayed_branches_end_with_the_audits_outcome_and_step(small_audit, mixed_snapshot):
    snapshot, stored = mixed_snapshot
    clip = make_clip(small_audit.path, snapshot=snapshot)
    unmerged = np.flatnonzero(~stored.merged)
    assert len(unmerged) > 0
    for index in unmerged:
        trajectory = clip.trajectories[index]
        assert (trajectory.status, trajectory.steps) == (stored.outcome[index], stored.steps[index])
        assert clip.outcomes[index].matches
    for trajectory in clip.trajectories:
        assert trajectory.start_s < trajectory.get_push_time(PUSH) - 1
        assert (trajectory.get_qpos(0) == stored.snapshots.env_state.physics.qpos).all()
        assert (
            np.abs(np.diff(trajectory.qpos[:, :3], axis=0)).max() < 0.15
        )  # no jump at the snapshot


def test_merged_branches_are_excluded_from_the_verdict(
    small_audit, mixed_snapshot, tmp_path, monkeypatch
):
    snapshot, stored = mixed_snapshot
    branch = int(np.flatnonzero(~stored.merged & (stored.outcome == Status.FELL))[0])
    audit = AuditFolder.open(shutil.copytree(small_audit.path, tmp_path / "audit"))
    chunk = next(c for c in audit.plan.parts[0].chunks() if snapshot in c)
    records = audit.read_chunk(chunk)
    records.merged[snapshot - chunk.start, branch] = True
    records.outcome[snapshot - chunk.start, branch] = Status.UP
    audit.write_chunk(chunk, records)
    for name in ("require_display", "play_clip"):
        monkeypatch.setattr(f"recaudit.replay.stage.{name}", lambda *_: None)
    command = ("replay", audit.path, "--viewer", "--snapshot", snapshot)

    outcome = cli(*command, "--json")
    robot = outcome.json["robots"][branch]
    assert (robot["merged"], robot["outcome"], robot["matches"]) == (True, "fell", None)
    assert outcome.code == 0 and outcome.json["reproduced"]
    assert f"({(~stored.merged).sum() - 1} of 10)" in outcome.stderr

    outcome = cli(*command, "--branch", branch)
    assert outcome.code == 0 and "Merged branches are not compared" in outcome.stdout
    assert "Passed" not in outcome.stdout


def test_an_audit_with_custom_parts_is_rejected(small_audit):
    run = open_run(small_audit.path)
    run.settings["parts"] = {"termination": "CustomTermination"}
    with pytest.raises(RecauditError, match="custom environment parts"):
        simulate_clip(run, ReplayConfig())


def test_the_pair_takes_one_probe_in_each_heading_frame_and_one_falls(
    small_audit, pair_clip, walker
):
    def get_local_probe(trajectory):
        rotation = np.exp(-1j * get_heading(walker.robot, trajectory.get_qpos(0)))
        return trajectory.pushes.vector_w[PROBE] @ [1, 1j] * rotation

    left, right = pair_clip.trajectories
    assert (left.status, right.status) == (Status.UP, Status.FELL)
    assert get_local_probe(left) == pytest.approx(get_local_probe(right), abs=1e-4)
    assert [ending.matches for ending in pair_clip.outcomes] == [
        None,
        True,
    ]  # the left branch is new
    assert left.get_push_size(PUSH) != right.get_push_size(PUSH)
    scores = read_rows(small_audit.path / "scores.csv")
    rows = [scores[int(ending.robot.split()[1].rstrip(","))] for ending in pair_clip.outcomes]
    assert not any(row["doomed"] for row in rows)
    assert all(row["looks_fine"] for row in rows) == ("look fine" in pair_clip.headlines[2])
    assert rows[0]["score"] > rows[1]["score"]


def test_an_audit_without_a_fall_has_no_pair(tmp_path):
    config = recaudit.AuditConfig(
        snapshots=2, branches=2, push=(0.1, 0.2), probe=(0, 0), horizon_s=0.1, command=(0, 0, 0)
    )
    with pytest.raises(RecauditError, match=r"no two robots.*--snapshot N"):
        make_clip(recaudit.run_audit(config=config, out=tmp_path).path)


def test_arrows_and_captions_follow_the_pushes(pair_clip, walker):
    panel = pair_clip.panels[1]
    (trajectory,), controller = (
        panel.trajectories,
        CameraController(pair_clip, panel, RenderScene(walker)),
    )
    keyframes = make_keyframes(pair_clip)
    assert [keyframe.time_s for keyframe in keyframes if keyframe.frame_count > 1] == pytest.approx(
        [-0.3, 0, 3]
    )
    assert not controller.get_state(trajectory.start_s).arrows
    for slot, name in ((PUSH, "Push"), (PROBE, "Probe")):
        time_s, size = trajectory.get_push_time(slot), trajectory.get_push_size(slot)
        (arrow,) = controller.get_state(time_s).arrows
        along = arrow.tip_w - arrow.tail_w
        expected = [*trajectory.pushes.vector_w[slot] / size, 0]
        assert along / np.linalg.norm(along) == pytest.approx(expected, abs=1e-5)
        assert format_pushes(panel, pair_clip.kind, time_s)[-1].text == f"{name} {size:.2f} m/s"
    assert format_outcome(panel, 0) is None
    assert format_outcome(panel, 3).text == f"Fell after {trajectory.steps * 0.02:.2f} s"


def test_the_guard_saves_the_default_episode_and_its_verdict_is_captioned(short_rollouts, tmp_path):
    config = recaudit.SwitchConfig(episodes=8, tau=0.4, scale=1.1, seed=3)
    models = {name: get_bundled_path(name) for name in ("monitor", "recovery")}
    recaudit.switch_eval(config=config, out=tmp_path, use_bundled=False, **models)
    clip = make_clip(tmp_path)
    row = read_rows(tmp_path / "episodes.csv")[int(clip.name.removeprefix("episode-"))]
    assert (row["baseline"], row["switch"]) == (0, 1)
    baseline, guarded = clip.trajectories
    assert (baseline.status, guarded.status) == (Status.FELL, Status.UP)
    below_threshold = guarded.score < 0.6 - 1e-6
    assert below_threshold.any() and guarded.red[below_threshold].all()
    # The trajectories are identical up to the first red frame.
    first = int(guarded.red.argmax())
    assert (baseline.qpos[: first + 1] == guarded.qpos[: first + 1]).all()
    assert (baseline.qpos[first + 1] != guarded.qpos[first + 1]).any()
    times = guarded.start_s + 0.02 * np.array([first - 1, first])
    verdicts = [[format_verdict(panel, t)[1].text for t in times] for panel in clip.panels]
    assert verdicts == [
        ["GREEN: walker acts", "RED: ignored"],
        ["GREEN: walker acts", "RED: recovery acts"],
    ]


def test_a_comparison_replays_the_episode_with_different_outcomes(short_rollouts, tmp_path):
    weak = edited_copy(tmp_path / "weak", "scene.xml", 'forcerange="-88 88"', 'forcerange="-9 9"')
    config = recaudit.CompareConfig(episodes=4, push=(0.5, 1), probe=(0.2, 0.4), seed=5)
    path = recaudit.compare_policies(None, weak, config, out=tmp_path / "run").path
    clip = make_clip(path)
    assert [(e.outcome, e.stored_survived) for e in clip.outcomes] == [
        ("up", True),
        ("fell", False),
    ]
    a, b = clip.trajectories
    assert (a.pushes.vector_w == b.pushes.vector_w).all()
    assert make_keyframes(clip)[-1].headline == "A stays up, B falls"
    with pytest.raises(RecauditError, match="--episode must be a whole number from 0 to 3"):
        make_clip(path, episode=4)


@pytest.mark.parametrize(
    ("selection", "message"),
    [({"snapshot": 10**6}, "--snapshot must be"), ({"snapshot": 0, "branch": 10}, "from 0 to 9")],
)
def test_an_index_out_of_range_is_rejected(small_audit, selection, message):
    with pytest.raises(RecauditError, match=message):
        make_clip(small_audit.path, **selection)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--branch 1", "Give --snapshot"),
        ("--episode 1", "Choose with --snapshot"),
        ("--width 3", "--width must be"),
        ("--out clip.avi", ".mp4 or .gif"),
        ("--out existing.gif", "did not make it"),
        ("--out existing.gif/clip.gif", "is a file"),
        ("--out clip.gif", "apt-get install libosmesa6"),
        ("--viewer", "needs a display"),
    ],
)
def test_bad_input_is_rejected_before_simulating(
    small_audit, tmp_path, monkeypatch, arguments, message
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(camera, "_get_backend_error", lambda name: "no such library")
    monkeypatch.setattr("recaudit.replay.viewer.has_display", lambda: False)
    monkeypatch.delattr("recaudit.replay.stage.simulate_clip")
    (tmp_path / "existing.gif").write_text("existing")
    outcome = cli("replay", small_audit.path, *arguments.split())
    assert outcome.code == 2 and message in outcome.stderr
    assert [path.read_text() for path in tmp_path.iterdir()] == ["existing"]


def test_the_requested_backend_is_the_only_one_tried(monkeypatch):
    monkeypatch.setenv("MUJOCO_GL", "invalid")
    with pytest.raises(RecauditError, match=r"MUJOCO_GL is 'invalid'.*invalid value"):
        camera.require_gl()


def test_an_mp4_keeps_its_pauses_and_may_replace_an_earlier_clip(tmp_path):
    path, images = tmp_path / "clip.mp4", [Image.new("RGB", (32, 16), c) for c in ("red", "blue")]
    write_video(path, images, [1, 1])
    write_video(path, images, [2, 3])
    decode = [
        imageio_ffmpeg.get_ffmpeg_exe(),
        "-i",
        path,
        *["-f", "rawvideo", "-pix_fmt", "rgb24", "-"],
    ]
    frames = np.frombuffer(subprocess.check_output(decode), np.uint8).reshape(-1, 16, 32, 3)
    assert frames[:, 0, 0].argmax(axis=1).tolist() == [0, 0, 2, 2, 2]


def test_an_interrupted_clip_leaves_nothing(tmp_path):
    def make_images():
        yield Image.new("RGB", (32, 16))
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        write_video(tmp_path / "clip.mp4", make_images(), [1, 1])
    assert not list(tmp_path.iterdir())


def test_a_rendered_pose_is_upright_and_os_environ_is_unchanged(require_opengl, walker):
    before = dict(os.environ)
    with camera.Camera(walker, 60, 80) as renderer:
        image = renderer.render_pose(walker.robot.start_qpos)
    assert image.shape == (80, 60, 3) and image.dtype == np.uint8
    gray = image[:, 20:40].mean(axis=2)
    assert gray[:16].min() < 70 and gray[20:36].max() > 170  # a dark head over a light torso
    assert dict(os.environ) == before


def test_the_command_renders_a_branch_and_fails_on_a_stored_mismatch(
    require_opengl, small_audit, mixed_snapshot, tmp_path, monkeypatch
):
    snapshot, stored = mixed_snapshot
    branch = int(np.where(stored.merged, np.inf, stored.steps).argmin())
    audit = AuditFolder.open(shutil.copytree(small_audit.path, tmp_path / "audit"))
    monkeypatch.setattr(  # only the pauses, since rendering is slow
        "recaudit.replay.stage.make_keyframes",
        lambda clip: [b for b in make_keyframes(clip) if b.frame_count > 1],
    )
    command = ("replay", audit.path, "--snapshot", snapshot, "--branch", branch, "--width", 300)
    outcome = cli(*command, "--out", tmp_path / "clip.gif", "--json")
    assert outcome.code == 0 and outcome.json["reproduced"]
    assert outcome.json["robots"][0]["steps"] == stored.steps[branch]
    with Image.open(tmp_path / "clip.gif") as gif:
        frames = [
            (np.array(f.convert("RGB")), f.info["duration"]) for f in ImageSequence.Iterator(gif)
        ]
    assert sum(ms for _, ms in frames) == pytest.approx(1000 * outcome.json["duration_s"])
    colors = (PUSH_COLORS[PUSH], PUSH_COLORS[PROBE], RED)
    shown = [
        bool((np.abs(frame[20:130] - np.array(color)).max(axis=2) < 45).any())
        for (frame, _), color in itertools.product(frames, colors)
    ]
    assert np.reshape(shown, (3, 3)).tolist() == np.eye(3, dtype=bool).tolist()

    chunk = next(c for c in audit.plan.parts[0].chunks() if snapshot in c)
    records = audit.read_chunk(chunk)
    records.steps[snapshot - chunk.start, branch] += 1
    audit.write_chunk(chunk, records)
    outcome = cli(*command)
    assert outcome.code == 1 and f"snapshot {snapshot}, branch {branch}. The clip" in outcome.stdout
    assert (audit.path / "replays" / f"snapshot-{snapshot}-branch-{branch}.mp4").is_file()
