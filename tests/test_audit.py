"""The audit, through the API and the command line."""

import csv
import shutil
import subprocess
import time
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from pydantic import TypeAdapter
from support import COMMAND, cli, edited_copy

from recaudit import (
    AuditConfig,
    AuditFolder,
    AuditResult,
    Compute,
    Policy,
    RecauditError,
    rescore_audit,
    run_audit,
)
from recaudit.arrays import select_rows
from recaudit.env.state import PROBE
from recaudit.report.audit_data import AuditData
from recaudit.rollout.runner import HostRunner
from recaudit.scenarios.episodes import set_push
from recaudit.stats import Rate
from recaudit.store.runs import open_run

SMALL_CONFIG = AuditConfig(snapshots=8, branches=8, horizon_s=2.0)


def read_column(directory, name="score"):
    with (directory / "scores.csv").open() as stream:
        return np.array([float(row[name]) for row in csv.DictReader(stream)])


def test_no_pushes_score_exactly_one(walker, tmp_path):
    result = run_audit(walker, replace(SMALL_CONFIG, push=(0, 0), probe=(0, 0)), out=tmp_path)
    assert result.mean_recoverability == 1
    assert result.interval[0] < 1
    assert result.doomed.count == result.hidden_fragile.count == 0


@pytest.mark.parametrize(("size", "diverged"), [(30, 0), (1e12, 64)])
def test_no_branch_survives_a_huge_probe(walker, tmp_path, size, diverged):
    result = run_audit(walker, replace(SMALL_CONFIG, push=(0, 0), probe=(size, size)), out=tmp_path)
    assert (result.mean_recoverability, result.diverged_branches) == (0, diverged)
    assert result.hidden_fragile.count == result.look_fine.count == 8


def test_a_robot_that_is_already_down_scores_zero_and_stays_in_the_mean(walker, tmp_path):
    result = run_audit(walker, replace(SMALL_CONFIG, push=(15, 15), delays=(80,)), out=tmp_path)
    assert (result.snapshots, result.doomed.count, result.mean_recoverability) == (8, 8, 0)
    assert result.fell_unpushed == 0


def test_undisturbed_snapshots_count_only_in_by_delay_even_if_stored_otherwise(walker, tmp_path):
    config = replace(
        SMALL_CONFIG, branches=2, undisturbed=True, push=(15, 15), probe=(0, 0), horizon_s=1.0
    )
    result = run_audit(walker, config, out=tmp_path)
    assert (result.by_delay["undisturbed"].count, result.by_delay["15"].count) == (16, 0)
    assert (result.snapshots, result.doomed.share, result.training_snapshots) == (8, 1, 0)
    assert (result.mean_recoverability, result.histogram) == (0, (8, *[0] * 9))
    audit = AuditData(open_run(tmp_path))
    assert audit.scores.survival() == result.recoverability
    assert sum(rate.total for rings in audit.by_probe for rate in rings) == 0

    pooled = replace(result, snapshots=16, recoverability=Rate.from_outcomes(np.arange(32) < 16))
    open_run(tmp_path).write_summary(pooled.to_json())
    assert pooled.against_floor(0.2).passed
    assert run_audit(walker, config, out=tmp_path) == result == AuditData(open_run(tmp_path)).result
    assert not result.against_floor(0.2).passed


def test_falls_before_the_push_are_counted(walker, tmp_path):
    result = run_audit(walker, replace(SMALL_CONFIG, command=(20.0, -20.0, 20.0)), out=tmp_path)
    assert (result.fell_unpushed, result.mean_recoverability) == (8, 0)


def test_the_summary_is_that_of_the_csv(small_audit):
    scores, doomed = (read_column(small_audit.path, name)[:24] for name in ("score", "doomed"))
    assert small_audit.calibrated == ("push", "probe")
    assert small_audit.mean_recoverability == pytest.approx(scores.mean())
    assert small_audit.hidden_fragile.count == np.sum((scores < 0.75) & (doomed == 0))
    assert sum(small_audit.histogram) == 24
    assert len(read_column(small_audit.path)) == 24 + 600


def test_stored_branches_and_doom_can_be_reproduced(walker, small_audit):
    runner, directory = (
        HostRunner.from_policy(walker, Compute()),
        AuditFolder.open(small_audit.path),
    )
    records = select_rows(next(directory.records(1)), slice(100))
    env_states = records.snapshots.env_state.with_end_step(records.snapshots.env_state.step + 150)
    probed = runner.run(set_push(env_states, PROBE, records.probe_w[:, 0]))
    own = ~records.merged[:, 0]
    np.testing.assert_array_equal(probed.status[own], records.outcome[own, 0])
    np.testing.assert_array_equal((probed.step - env_states.step)[own], records.steps[own, 0])
    np.testing.assert_array_equal(~runner.run(env_states).is_up, records.doomed)
    assert 0 < records.doomed.sum() < 100


def test_probe_directions_are_in_the_robots_frame(small_audit):
    records = next(AuditFolder.open(small_audit.path).records())
    w, x, y, z = records.snapshots.env_state.physics.qpos[:, 3:7].T
    ahead = np.stack([1 - 2 * (y**2 + z**2), 2 * (x * y + w * z)], axis=1)
    left = np.stack([-ahead[:, 1], ahead[:, 0]], axis=1)
    forward, leftward = (np.einsum("sbi,si->sb", records.probe_w, axis) for axis in (ahead, left))
    np.testing.assert_allclose(
        np.cos(records.probe_angle - np.arctan2(leftward, forward)), 1, atol=1e-4
    )


def test_states_are_scored_again_with_the_earlier_settings(small_audit, tmp_path):
    rescore_audit(small_audit.path, out=tmp_path / "same")
    np.testing.assert_array_equal(
        read_column(tmp_path / "same"), read_column(small_audit.path)[:24]
    )
    arguments = "audit --probe 0 0 --branches 1 --json"
    run = cli(*arguments.split(), "--states", small_audit.path, "--out", tmp_path / "none")
    assert run.json["push"] == list(small_audit.push)
    np.testing.assert_array_equal(
        read_column(tmp_path / "none"), 1 - read_column(small_audit.path, "doomed")[:24]
    )
    with pytest.raises(RecauditError, match="their own delays"):
        rescore_audit(small_audit.path, {"delays": (3,)}, out=tmp_path / "other")


def test_rescoring_refuses_different_custom_terms(walker, small_audit, tmp_path):
    source = AuditFolder.open(small_audit.path)
    source.run.settings["policy"] = f"{walker.fingerprint}-aaaa"
    with (
        mock.patch.object(AuditFolder, "open", return_value=source),
        mock.patch.object(Policy, "identity", f"{walker.fingerprint}-bbbb"),
        pytest.raises(RecauditError, match="other custom term functions"),
    ):
        rescore_audit(small_audit.path, out=tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_finished_directory_is_reprinted_and_other_settings_are_refused(small_audit, tmp_path):
    moved = shutil.copytree(small_audit.path, tmp_path / "moved")
    before = {path: path.stat().st_mtime_ns for path in moved.rglob("*")}
    same = ("audit", "--snapshots=24", "--branches=10", "--training-snapshots=600", "--out", moved)
    assert cli(*same, "--json").json["mean_recoverability"] == small_audit.mean_recoverability
    assert cli(*same).stdout.startswith("humanoid falls in about half of the episodes under a push")
    refused = cli(*same, "--seed", 1)
    assert refused.code == 2
    assert "seed is 0 there and 1 here" in refused.stderr
    assert before == {path: path.stat().st_mtime_ns for path in moved.rglob("*")}


def test_a_killed_audit_resumes_to_the_same_scores(walker, tmp_path):
    out = tmp_path / "killed"
    arguments = [
        "audit",
        "--snapshots=130",
        "--branches=20",
        "--horizon=0.8",
        "--lanes=64",
        f"--out={out}",
    ]
    with subprocess.Popen([*COMMAND, *arguments], stderr=subprocess.DEVNULL) as process:
        while not (list(out.glob("chunks/*.npz")) and list(out.glob("scratch/*.npz"))):
            assert process.poll() is None
            time.sleep(0.02)
        process.kill()
    assert not (out / "summary.json").exists()
    finished = {path: path.stat().st_mtime_ns for path in out.glob("chunks/*.npz")}
    assert cli(*arguments).code == 0
    assert finished == {path: path.stat().st_mtime_ns for path in finished}
    run_audit(
        walker, AuditConfig(snapshots=130, branches=20, horizon_s=0.8), out=tmp_path / "whole"
    )
    assert (out / "scores.csv").read_text() == (tmp_path / "whole" / "scores.csv").read_text()


def test_an_audit_stored_in_format_1_opens():
    """The directory is as release 0.1.0 wrote it, but for its copy of the policy. Never remake it."""
    directory = AuditFolder.open(Path(__file__).parent / "data" / "audit-format-1")
    [records] = directory.records()
    np.testing.assert_array_equal(records.score, read_column(directory.path))
    assert records.snapshots.env_state.obs.shape == (3, 50)
    assert (records.snapshots.env_state.domain_params, records.merged.any()) == (None, False)
    assert directory.run.read_result(AuditResult).mean_recoverability == pytest.approx(
        records.score.mean()
    )


def test_the_command_that_made_a_format_1_audit_still_reprints_it(tmp_path):
    stored = shutil.copytree(Path(__file__).parent / "data" / "audit-format-1", tmp_path / "old")
    settings = AuditFolder.open(stored).run.settings
    config = TypeAdapter(AuditConfig).validate_python(settings)
    with mock.patch.object(Policy, "identity", settings["policy"]):  # the walker may be retrained
        assert run_audit(None, config, out=stored).snapshots == 3


def test_forces_are_reported_with_unit_body_and_frame(tmp_path):
    arguments = (
        "audit --force 0.1 --body left_thigh --push 900 900 --probe 0 0 --snapshots 4 --branches 1"
    )
    text = cli(*arguments.split(), "--out", tmp_path).stdout
    assert "900 to 900 N" in text
    assert (
        "forces in N for 0.1 s on the centre of mass of 'left_thigh', horizontal in the world frame"
        in text
    )


def test_a_policy_that_cannot_walk_is_refused_and_the_directory_stays_free(tmp_path):
    miswired = edited_copy(tmp_path / "p", "policy.toml", "scale = 0.5", "scale = -0.5")
    run = cli("audit", miswired, "--out", tmp_path / "out")
    assert run.code == 2
    assert "does not walk unpushed" in run.stderr
    assert cli("audit", "--snapshots", 1, "--branches", 1, "--out", tmp_path / "out").code == 0


def test_the_floor_gate_needs_the_whole_interval_above_it(tmp_path):
    command = "audit --push 0 0 --probe 0 0 --snapshots 8 --branches 1"
    arguments = (*command.split(), "--out", tmp_path)
    assert cli(*arguments, "--fail-below", 0.5).code == 0
    inconclusive = cli(*arguments, "--fail-below", 0.9, "--json")
    assert inconclusive.code == 1
    assert inconclusive.json["gate"]["needed"] > 8


def test_a_policys_name_stays_text_in_the_terminal(tmp_path):
    name = "[red]<script>alert(1)</script>"
    directory = edited_copy(tmp_path / "p", "policy.toml", '"humanoid"', f'"{name}\\u001b[2J"')
    text = cli(
        "audit", directory, "--snapshots", 1, "--branches", 1, "--out", tmp_path / "out"
    ).stdout
    assert name in text
    assert "\x1b" not in text
