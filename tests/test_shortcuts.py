"""Merged branches and `--tolerance`: less simulation, and no bias."""

from typing import NamedTuple

import numpy as np
import pytest

from recaudit import AuditConfig, AuditFolder, rescore_audit
from recaudit.arrays import concatenate_batches
from recaudit.audit.merging import run_merging
from recaudit.audit.tolerance import allocate_probes
from recaudit.env.state import EnvState

HORIZON = 60


class FakeState(NamedTuple):
    """Branches whose time of fall is known beforehand, and which always appear steady."""

    step: np.ndarray
    end_step: np.ndarray
    status: np.ndarray
    falls_at: np.ndarray

    is_up, is_active, with_end_step = EnvState.is_up, EnvState.is_active, EnvState.with_end_step


def run_fake_merging(falls_at, groups, seed=0):
    step_counts = []

    def run_segment(env_states, _):
        step = np.minimum(env_states.end_step, env_states.falls_at)
        step_counts.append(np.sum(step - env_states.step))
        return env_states._replace(step=step, status=1 * (step == env_states.falls_at))

    count = len(falls_at) * groups
    states = FakeState(
        np.zeros(count, int),
        np.full(count, HORIZON),
        np.zeros(count, int),
        np.tile(falls_at, groups),
    )
    group, merge_priorities = (
        np.arange(count) // len(falls_at),
        np.random.default_rng(seed).random(count),
    )
    ended = run_merging(
        states,
        group,
        merge_priorities,
        range(10, HORIZON, 10),
        run_segment,
        lambda env_states: env_states.is_up,
    )
    return [part.reshape(groups, -1) for part in ended], sum(step_counts) / groups


def test_merging_is_unbiased_even_when_steady_state_predicts_nothing():
    falls_at = np.array([5, 15, 25, 25, 45, 55, *[99] * 7])
    (status, _, _), _ = run_fake_merging(falls_at, 40_000)
    survivors = (status == 0).sum(axis=1)
    assert survivors.std() > 1
    assert survivors.mean() == pytest.approx(7, abs=4 * survivors.std() / 200)


def test_steady_branches_halve_at_each_check_until_the_weight_is_16():
    (status, steps, merged), step_counts = run_fake_merging(np.full(32, 99), 3)
    assert step_counts == 10 * (32 + 16 + 8 + 4 + 2 + 2)
    assert (status == 0).all()
    assert (steps == HORIZON).all()
    assert (~merged).sum(axis=1).tolist() == [2, 2, 2]


def read_records(result):
    return concatenate_batches(list(AuditFolder.open(result.path).records(0)))


def test_merged_branches_end_almost_as_they_would_have(small_audit, tmp_path):
    merged, full = (
        read_records(small_audit),
        read_records(rescore_audit(small_audit.path, {"full_horizon": True}, out=tmp_path)),
    )
    assert not full.merged.any()
    assert merged.merged[merged.survived].mean() > 0.6
    np.testing.assert_array_equal(merged.steps[~merged.merged], full.steps[~merged.merged])
    np.testing.assert_array_equal(merged.doomed, full.doomed)
    assert np.mean(merged.outcome != full.outcome) < 0.02


def test_a_tolerance_gives_uncertain_scores_the_most_probes(small_audit, tmp_path):
    result = rescore_audit(small_audit.path, {"tolerance": 0.04, "snapshots": 16}, out=tmp_path)
    records = read_records(result)
    distinct = np.array([len(np.unique(probes, axis=0)) for probes in records.probe_w])
    assert result.probes == distinct.sum() < 16 * result.branches
    uncertain = np.abs(records.score - 0.5) < 0.3
    assert distinct[uncertain].mean() > 1.5 * distinct[~uncertain].mean()
    for steps, count in zip(records.steps, distinct, strict=True):
        np.testing.assert_array_equal(steps, np.tile(steps[:count], result.branches // count))


def test_a_tolerance_for_independent_probes_is_the_binomial_count():
    assert AuditConfig(tolerance=0.05, sampling="random").branches == 108  # 100, in whole twelves
    counts = [allocate_probes(survivors, 108, 0.05, False) for survivors in (0, 1, 6, 11, 12)]
    assert counts == [27, 36, 108, 36, 27]
