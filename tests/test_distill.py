"""The monitor's dataset, size and training."""

import csv
from dataclasses import replace

import numpy as np
import onnxruntime
import pytest
from support import cli, edited_copy

from recaudit import AuditConfig, AuditFolder, rescore_audit, run_audit
from recaudit.distill.dataset import read_dataset, split_dataset
from recaudit.distill.fit import choose_widths, count_parameters, fit_mlp

TINY = AuditConfig(snapshots=2, branches=2, horizon_s=0.1)


@pytest.mark.parametrize("inputs", [20, 50, 98, 490, 1500])
def test_the_monitor_has_about_16k_parameters_at_any_width(inputs):
    assert 14_000 <= count_parameters(inputs, choose_widths(inputs, 16_500)) <= 16_500


def test_parameters_are_counted_as_by_hand():
    assert count_parameters(50, (104, 104, 1)) == 51 * 104 + 105 * 104 + 105


def test_the_loss_weighs_a_score_by_its_branches():
    fractions, trials = np.tile([[1.0], [0.0]], (64, 1)), np.tile([[9.0], [1.0]], (64, 1))
    options = {"steps": 400, "seed": 0, "learning_rate": 0.1, "weight_decay": 0}
    fitted = fit_mlp(np.ones((128, 1), np.float32), fractions, trials, (1,), **options)
    assert float(fitted.predict_fractions(np.ones(1))[0]) == pytest.approx(0.9, abs=0.01)


def test_no_episode_is_in_both_the_training_and_held_out_sets(small_audit, tmp_path):
    rescore_audit(small_audit.path, {"seed": 5, "branches": 2}, out=tmp_path)
    rows, _ = read_dataset([AuditFolder.open(small_audit.path), AuditFolder.open(tmp_path)])
    is_train, held_out = split_dataset(rows, seed=0)
    assert (len(held_out.score), is_train.sum()) == (24, 600)
    assert set(held_out.branches) == {10}
    assert not set(held_out.episode) & set(rows.episode[is_train])


def test_distill_learns_and_reports_what_the_onnx_file_predicts(small_audit, tmp_path):
    summary = cli("distill", small_audit.path, "--out", tmp_path, "--json").json
    held_out = next(AuditFolder.open(small_audit.path).records(0))
    session = onnxruntime.InferenceSession(tmp_path / "monitor.onnx")
    predicted = session.run(["score"], {"obs": held_out.snapshots.env_state.obs})[0][:, 0]
    assert 14_000 <= summary["parameters"] <= 17_000
    assert summary["mae"] == pytest.approx(np.abs(predicted - held_out.score).mean(), abs=1e-5)
    assert summary["auroc"] > 0.7
    with (tmp_path / "held-out.csv").open() as stream:
        assert {"tilt", "base_speed", "capture_point", "critic_value"} <= set(
            next(csv.reader(stream))
        )
    assert "AUROC, capture point" in cli("distill", small_audit.path, "--out", tmp_path).stdout


def test_incompatible_audits_are_rejected(small_audit, tmp_path):
    run_audit(None, replace(TINY, probe=(0.1, 0.2)), out=tmp_path / "probes")
    other = edited_copy(tmp_path / "p", "policy.toml", "scale = 0.5", "scale = 0.49")
    run_audit(
        other,
        replace(TINY, push=small_audit.push, probe=small_audit.probe),
        out=tmp_path / "policy",
    )
    for name, cause in (("probes", "probe sizes"), ("policy", "another policy")):
        run = cli("distill", small_audit.path, tmp_path / name, "--out", tmp_path / "out")
        assert run.code == 2
        assert cause in run.stderr
