"""`recaudit replay`."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from recaudit.errors import RecauditError
from recaudit.gate import Gate
from recaudit.policy.directory import load_policies, read_class_name
from recaudit.policy.terms import TermFunction
from recaudit.progress import Progress, ignore_progress
from recaudit.records.audit import AuditFolder
from recaudit.replay.branches import AuditReplay
from recaudit.replay.camera import require_gl
from recaudit.replay.clip import FPS, Clip, ReplayOutcome, make_keyframes
from recaudit.replay.config import ReplayConfig
from recaudit.replay.episodes import make_comparison_clip, make_guard_clip
from recaudit.replay.frames import render_frames
from recaudit.replay.video import check_output_path, resolve_output_path, write_video
from recaudit.replay.viewer import play_clip, require_display
from recaudit.store.runs import MANIFEST, Run, open_run

_KINDS = ("audit", "evaluation", "comparison")
_MERGED_NOTE = (
    "Merged branches are not compared with the run: the audit stopped each early and stored "
    "another branch's outcome. The clip shows their own. `audit --full-horizon` merges none."
)


@dataclass(frozen=True, kw_only=True)
class ReplayResult:
    """The summary of a replay."""

    path: Path | None
    """The clip. None if it was only shown in the viewer."""
    run: Path
    shows: str
    """The outcome of the clip, as a sentence."""
    robots: tuple[ReplayOutcome, ...]
    unit: str
    reproduced: bool | None
    """Whether every compared robot matches the run. None if all are merged branches."""
    notes: tuple[str, ...]
    duration_s: float
    """Playback duration of the clip."""
    engine: str
    seconds: float

    def against_run(self) -> Gate | None:
        """Return a gate on the robots that the run simulated to their end, or None if it has none."""
        compared = [robot for robot in self.robots if robot.matches is not None]
        if mismatches := "; ".join(robot.robot for robot in compared if not robot.matches):
            return Gate(
                False,
                f"these outcomes differ from the run's: {mismatches}. The clip shows the replayed "
                "outcome. Replay with the run's engine and user code, on the same machine type "
                "and with the versions in its run.json.",
            )
        count = f"{len(compared)} of {len(self.robots)}"
        reason = f"every robot that the run simulated to its end ({count}) has the stored outcome."
        return Gate(True, reason) if compared else None


def replay_run(
    run: Path | str,
    config: ReplayConfig = ReplayConfig(),
    *,
    out: Path | str | None = None,
    viewer: bool = False,
    terms: Mapping[str, TermFunction] | None = None,
    controllers: Sequence[str] = (),
    progress: Progress = ignore_progress,
) -> ReplayResult:
    """Simulate part of a finished run again, compare the outcomes, and render a clip.

    The clip of an audit shows two robots under the same probe, or the branches of one snapshot.
    That of an evaluation or a comparison shows one episode under both controllers.

    Args:
        run: An audit, evaluation or comparison directory.
        config: Selects the snapshot or episode.
        out: A `.mp4` or `.gif` file, or a directory for an MP4. Default: `replays/` in `run`.
            Only an earlier clip is overwritten.
        viewer: Play the clip in MuJoCo's viewer, and write a file only if `out` is given.
        terms: The functions of the policy's custom observation terms, by name.
        controllers: `FILE.py:CLASS` for each controller class that the run simulated.
        progress: Progress callback.

    Raises:
        RecauditError: For an index that `run` lacks, an invalid `out`, an audit with custom
            environment parts, or a missing OpenGL library or display.
    """
    start_time, opened = time.monotonic(), _open_replayable_run(Path(run), config)
    config = _resolve_engine(opened, config)
    path = Path(out) if out is not None else None if viewer else opened.path / "replays"
    if viewer:
        require_display()
    if path is not None:
        check_output_path(path)
        require_gl()
    progress("Compiling and simulating")
    clip = simulate_clip(opened, config, terms, controllers)
    keyframes = make_keyframes(clip)
    frame_counts = [keyframe.frame_count for keyframe in keyframes]
    if path is not None:
        path = resolve_output_path(path, clip.name)
        write_video(path, render_frames(clip, keyframes, config.width, progress), frame_counts)
    if viewer:
        progress("Playing until the viewer is closed")
        play_clip(clip, keyframes)
    matches = [robot.matches for robot in clip.outcomes if robot.matches is not None]
    merged_notes = [_MERGED_NOTE] if any(robot.merged for robot in clip.outcomes) else []
    return ReplayResult(
        path=path,
        run=opened.path,
        shows=f"{clip.headlines[-1]}.",
        robots=tuple(clip.outcomes),
        unit=clip.kind.unit,
        reproduced=all(matches) if matches else None,
        notes=tuple(clip.notes + merged_notes),
        duration_s=sum(frame_counts) / FPS,
        engine=config.engine,
        seconds=time.monotonic() - start_time,
    )


def simulate_clip(
    run: Run,
    config: ReplayConfig,
    terms: Mapping[str, TermFunction] | None = None,
    controllers: Sequence[str] = (),
) -> Clip:
    """Simulate the trajectories of a clip. This needs no OpenGL."""
    config = _resolve_engine(run, config)
    roles = {"audit": ["policy"], "comparison": ["a", "b"], "evaluation": ["walker"]}[run.kind]
    paths = [run.path / role for role in roles]
    if len(controllers) > sum(read_class_name(path) is not None for path in paths):
        raise RecauditError(
            f"{run.path} simulated fewer controller classes. Leave out --controller."
        )
    if run.kind == "evaluation":
        return make_guard_clip(run, config, terms)
    policies = load_policies(paths, terms, controllers)
    if run.kind == "comparison":
        return make_comparison_clip(run, config, policies)
    directory = AuditFolder(run)
    directory.require_default_parts()
    audit = AuditReplay(directory, policies[0], config.engine)
    if config.snapshot is None:
        return audit.make_pair_clip(config.seed)
    return audit.make_fork_clip(config.snapshot, config.branch)


def _open_replayable_run(path: Path, config: ReplayConfig) -> Run:
    run = open_run(path)
    if run.kind == "run":
        run = open_run(path / ("evaluation" if config.snapshot is None else "audit"))
    elif run.kind == "harden" and (path / "judgement").is_dir():
        run = open_run(path / "judgement")
    if run.kind not in _KINDS:
        children = [
            str(manifest.parent)
            for manifest in sorted(path.glob(f"*/{MANIFEST}"))
            if open_run(manifest.parent, finished=False).kind in _KINDS
        ]
        raise RecauditError(
            f"{path} holds a {run.kind} run, which has nothing to replay. Give an audit, evaluation "
            f"or comparison directory{', such as ' + ' or '.join(children) if children else ''}."
        )
    if run.kind == "audit" and config.episode is not None:
        raise RecauditError(f"{path} is an audit. Choose with --snapshot, not --episode.")
    if run.kind != "audit" and config.snapshot is not None:
        raise RecauditError(f"{path} is not an audit. Choose with --episode, not --snapshot.")
    return run


def _resolve_engine(run: Run, config: ReplayConfig) -> ReplayConfig:
    return replace(config, engine=run.settings["engine"]) if config.engine == "auto" else config
