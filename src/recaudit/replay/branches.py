"""Replay the branches of an audit from their stored snapshots."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np
from jaxtyping import Float

from recaudit.arrays import concatenate_batches, select_rows
from recaudit.env.protocol import DELAY_STEPS
from recaudit.env.state import PROBE, EnvState, Status
from recaudit.errors import RecauditError, check_count
from recaudit.policy.directory import Policy
from recaudit.records.audit import UNDISTURBED, AuditFolder, Records
from recaudit.replay.clip import Clip, Panel, ReplayOutcome, compare_outcome
from recaudit.replay.scene import MAX_ROBOTS
from recaudit.replay.trajectory import (
    Trajectory,
    make_compute,
    record_trajectories,
    skip_to_lead_in,
)
from recaudit.rollout.runner import HostRunner
from recaudit.scenarios.episodes import set_push
from recaudit.store.files import read_columns

_QPOS_TOLERANCE = 0.02
"""In m or rad. A larger gap between the lead-in and its snapshot is a visible discontinuity."""
_MAX_FRAGILE, _MAX_PARTNERS = 16, 4
"""Candidate pairs: fragile snapshots, and robust ones for each. The product is one tile."""
_COLUMNS = ("episode", "delay", "score", "doomed", "looks_fine", "push_size")


class AuditReplay:
    """Makes clips of one audit. A snapshot index is a row of `scores.csv`."""

    def __init__(self, directory: AuditFolder, policy: Policy, engine: str) -> None:
        self.directory, self.policy, self._engine = directory, policy, engine
        row_count = sum(part.episodes * len(part.delays) for part in directory.plan.parts)
        self.scores = read_columns(directory.path / "scores.csv", _COLUMNS, row_count)
        self.notes: list[str] = []

    @cached_property
    def runner(self) -> HostRunner:
        return HostRunner.from_policy(self.policy, make_compute(self._engine), self.directory.kind)

    def make_fork_clip(self, snapshot: int, branch: int | None) -> Clip:
        """Return a clip of one `branch` of `snapshot`, or of a sample of its branches."""
        check_count("--snapshot", snapshot, 0, len(self.scores["score"]) - 1)
        records = self._read_records([snapshot])
        row = select_rows(records, 0)
        count = len(row.outcome)
        if branch is not None:
            check_count("--branch", branch, 0, count - 1)
        shown = _sample_branches(row) if branch is None else [branch]
        env_states = self._set_probe(select_rows(records, [0] * len(shown)), row.probe_w[shown])
        trajectories = self._record_with_lead_in(env_states)
        if len(shown) == 1:
            probed = f"Branch {shown[0]} takes its probe"
            ended = f"Branch {shown[0]} {trajectories[0].describe_outcome()}"
        else:
            subset = f"{len(shown)} of its {count}" if len(shown) < count else f"Its {count}"
            probed = f"{subset} branches, each with a probe of its own"
            survivor_count = sum(each.status == Status.UP for each in trajectories)
            ended = f"{survivor_count} of {len(shown)} branches stay up"
        pushed = "No first push" if row.snapshots.delay == UNDISTURBED else "It takes a push"
        title = f"Snapshot {snapshot}: recoverability {records.score[0]:.2f}"
        replayed = zip(shown, trajectories, strict=True)
        return Clip(
            name=f"snapshot-{snapshot}" + ("" if branch is None else f"-branch-{branch}"),
            panels=[Panel(title + (", doomed" if row.doomed else ""), self.policy, trajectories)],
            kind=self.directory.kind,
            headlines=("The robot walks", pushed, probed, ended),
            outcomes=[_compare_branch(snapshot, index, each, row) for index, each in replayed],
            notes=self.notes,
        )

    def make_pair_clip(self, seed: int) -> Clip:
        """Return a clip of a stored branch that falls, and a snapshot that survives its probe."""
        pairs = self._find_candidate_pairs()
        if not pairs:
            raise self._make_pair_error("no pushed, non-doomed snapshot scores below another")
        robust, fragile = (self._read_records(indices) for indices in zip(*pairs, strict=True))
        # Take the smallest probe that causes a fall. A merged branch stores another branch's fall.
        fell = (fragile.outcome == Status.FELL) & ~fragile.merged
        sizes = np.where(fell, np.linalg.norm(fragile.probe_w, axis=-1), np.inf)
        branches = sizes.argmin(axis=1)
        probe_w = fragile.probe_w[np.arange(len(pairs)), branches]
        # Each snapshot has its own probes, so the robust snapshot's branch is not in the audit.
        rotated = (probe_w @ [1, 1j]) * np.exp(1j * (robust.heading - fragile.heading))
        partners = self._set_probe(robust, np.column_stack([rotated.real, rotated.imag]))
        valid = np.flatnonzero(self.runner.run(partners).is_up & fell.any(axis=1))
        if not len(valid):
            raise self._make_pair_error(f"none of {len(pairs)} candidates has exactly one fall")

        index = int(valid[seed % len(valid)])
        pair, branch = list(pairs[index]), int(branches[index])
        sides = [select_rows(x, [index]) for x in (partners, self._set_probe(fragile, probe_w))]
        left, right = self._record_with_lead_in(concatenate_batches(sides))
        look_fine = self.scores["looks_fine"][pair].all()
        if not look_fine:
            self.notes.append(
                "The audit has no pair in which both robots look fine in tilt and height. More "
                "--snapshots may give one."
            )
        state = "Both look fine" if look_fine else "Both would walk on"
        titles = [f"Snapshot {i}: recoverability {self.scores['score'][i]:.2f}" for i in pair]
        return Clip(
            name="two-robots",
            panels=[Panel(titles[0], self.policy, [left]), Panel(titles[1], self.policy, [right])],
            kind=self.directory.kind,
            headlines=(
                "Two robots, one policy",
                "Each takes a different push, and would recover from it",
                f"{state}. Now they take the same second push",
                f"The same second push: one {left.describe_outcome()}, one {right.describe_outcome()}",
            ),
            outcomes=[
                compare_outcome(f"snapshot {pair[0]}, the same probe", left, None),
                _compare_branch(pair[1], branch, right, select_rows(fragile, index)),
            ],
            notes=self.notes,
        )

    def _read_records(self, indices: Sequence[int]) -> Records:
        rows = {}
        for index in set(indices):
            episode, delay = int(self.scores["episode"][index]), self.scores["delay"][index]
            records = self.directory.episodes(range(episode, episode + 1))
            rows[index] = select_rows(records, records.snapshots.delay == delay)
        return concatenate_batches([rows[index] for index in indices])

    def _set_probe(self, records: Records, probe_w: Float[np.ndarray, "rows 2"]) -> EnvState:
        """Return the snapshots with `probe_w` scheduled and `end_step` at the horizon."""
        env_states = set_push(records.snapshots.env_state, PROBE, probe_w)
        horizon = self.policy.robot.to_steps(self.directory.run.settings["horizon_s"])
        return env_states.with_end_step(env_states.step + horizon)

    def _record_with_lead_in(self, env_states: EnvState) -> list[Trajectory]:
        """Record `env_states`, each preceded by the rollout from its reset to its snapshot."""
        initial = self.runner.reset_envs(env_states.command, domain_params=env_states.domain_params)
        initial = initial._replace(pushes=env_states.pushes).with_end_step(env_states.step)
        lead_ins = record_trajectories(self.runner, skip_to_lead_in(self.runner, initial))
        branches = record_trajectories(self.runner, env_states)
        pairs = list(zip(lead_ins, branches, strict=True))
        if any(np.abs(a.qpos[-1] - b.qpos[0]).max() > _QPOS_TOLERANCE for a, b in pairs):
            self.notes.append(
                "The clip starts at the snapshot: the rollout before it had a change of command, "
                "or differs from the rollout on the audit's engine or machine."
            )
            return branches
        return [replace(b, qpos=np.concatenate([a.qpos[:-1], b.qpos])) for a, b in pairs]

    def _find_candidate_pairs(self) -> list[tuple[int, int]]:
        """Return (robust, fragile) indices of equal delay, by `looks_fine` and then score gap."""
        part = self.directory.plan.parts[0]
        main = {name: x[: part.episodes * len(part.delays)] for name, x in self.scores.items()}
        score, delay, abnormal = main["score"], main["delay"], 1 - main["looks_fine"]
        usable = (main["doomed"] == 0) & (delay >= 0) & (main["push_size"] > 0)
        ascending = np.lexsort((score, np.abs(delay - DELAY_STEPS), abnormal))
        descending = np.lexsort((-score, abnormal))
        pairs = []
        for fragile in ascending[(usable & (score < 1))[ascending]][:_MAX_FRAGILE]:
            higher = usable & (delay == delay[fragile]) & (score > score[fragile])
            pairs += [
                (int(i), int(fragile)) for i in descending[higher[descending]][:_MAX_PARTNERS]
            ]
        return sorted(pairs, key=lambda pair: abnormal[list(pair)].sum())

    def _make_pair_error(self, cause: str) -> RecauditError:
        return RecauditError(
            f"{self.directory.path} has no two robots of which one falls under the same probe: {cause}. "
            "Audit with more --snapshots or calibrated sizes, or replay one snapshot with --snapshot N."
        )


def _compare_branch(snapshot: int, branch: int, actual: Trajectory, row: Records) -> ReplayOutcome:
    name = f"snapshot {snapshot}, branch {branch}"
    outcome = compare_outcome(name, actual, bool(row.survived[branch]))
    if row.merged[branch]:  # the stored outcome and step are another branch's
        return replace(outcome, matches=None, merged=True)
    status, steps = Status(row.outcome[branch]), int(row.steps[branch])
    matches = (actual.status, actual.steps) == (status, steps)
    return replace(outcome, stored_steps=steps, matches=matches)


def _sample_branches(row: Records) -> list[int]:
    """Return up to `MAX_ROBOTS` branch indices, stratified by survival and probe direction."""
    angle = np.arctan2(row.probe_w[:, 1], row.probe_w[:, 0])
    order, count = np.lexsort((angle, row.survived)), min(len(angle), MAX_ROBOTS)
    return sorted(order[((np.arange(count) + 0.5) * len(order) / count).astype(int)].tolist())
