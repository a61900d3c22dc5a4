"""Shards, hosts and local devices each give the scores of a single process."""

import json
import os
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import pytest
from support import COMMAND, cli

from recaudit import AuditConfig, AuditFolder, Compute, RecauditError, rescore_audit, run_audit
from recaudit.arrays import select_rows, to_host
from recaudit.audit.scoring import fork_snapshots
from recaudit.audit.shards import Shard, ShardResult, run_distributed, split_plan
from recaudit.engines.factory import make_engine
from recaudit.progress import ignore_progress
from recaudit.records.audit import Part, Plan
from recaudit.rollout.runner import HostRunner
from recaudit.store.keys import flatten_tree
from recaudit.store.runs import begin_run, join_run

TINY = AuditConfig(snapshots=7, branches=6, horizon_s=1.0, push=(1.0, 2.5), probe=(1.0, 2.0))
AUDIT = "audit --snapshots 7 --branches 6 --horizon 1 --push 1 2.5 --probe 1 2".split()  # noqa: SIM905


def read_scores(directory):
    return (directory / "scores.csv").read_text()


def list_entries(directory):
    return {path.name for path in directory.iterdir()} - {".lock", ".turn"}


def join_shard(path, shard, prepare=lambda run: None, waiting=lambda: None):
    return join_run(path, "audit", {}, "", shard=shard, prepare=prepare, waiting=waiting)


def run_concurrently(*jobs):
    """The stdout of commands that run side by side, each with more variables in its environment."""
    with ExitStack() as stack:
        processes = []
        for command, variables in jobs:
            process = subprocess.Popen(command, env=os.environ | variables, stdout=subprocess.PIPE)
            processes.append(stack.enter_context(process))
            stack.callback(process.kill)
        outputs = [process.communicate(timeout=300)[0] for process in processes]
        assert [process.returncode for process in processes] == [0] * len(jobs)
        return outputs


@pytest.fixture(scope="module")
def single(walker, tmp_path_factory):
    result = run_audit(walker, TINY, out=tmp_path_factory.mktemp("single"))
    assert 0 < result.mean_recoverability < 1
    return result


def test_three_shards_in_any_order_give_the_directory_of_one_process(single, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    first = cli(*AUDIT, "--shard", "2/3", "--json")
    assert (first.code, first.json["finished"], first.json["waiting_for"]) == (0, False, [0, 1])
    out = tmp_path / first.json["path"]
    assert "Chunks that remain: 1 of 3 (shards: 1)" in cli(*AUDIT, "--shard", "0/3").stdout
    gated = cli(*AUDIT, "--shard", "0/3", "--fail-below", 0, "--json")
    assert (gated.code, gated.json["gate"]["passed"]) == (1, False)
    assert not (out / "scores.csv").exists()
    last = cli(*AUDIT, "--shard", "1/3", "--fail-below", 0, "--json")
    assert (last.code, last.json["mean_recoverability"]) == (0, single.mean_recoverability)
    assert (read_scores(out), list_entries(out)) == (
        read_scores(single.path),
        list_entries(single.path),
    )
    assert (out / "run.json").read_text() == (single.path / "run.json").read_text()
    assert cli(*AUDIT, "--json").json["path"] == first.json["path"]


def test_a_stopped_shard_keeps_its_files_and_resumes(walker, single, tmp_path):
    def stop_in_the_branches(task, done=0, total=0, note=""):
        if list(tmp_path.glob("shards/0-of-2/*-branches*.npz")):
            raise KeyboardInterrupt

    with (
        mock.patch("recaudit.rollout.checkpointer.SAVE_EVERY_S", 0),
        pytest.raises(KeyboardInterrupt),
    ):
        run_audit(walker, TINY, out=tmp_path, shard=(0, 2), progress=stop_in_the_branches)
    (tmp_path / "chunks").mkdir()
    (half_written := tmp_path / "chunks" / ".000000000.npz.0123abcd.partial").touch()
    left = [half_written, *tmp_path.glob("shards/0-of-2/*")]
    assert isinstance(run_audit(walker, TINY, out=tmp_path, shard=(1, 2)), ShardResult)
    assert all(path.exists() for path in left)
    run_audit(walker, TINY, out=tmp_path, shard=(0, 2))
    assert read_scores(tmp_path) == read_scores(single.path)
    assert not any(path.exists() for path in left)


def test_the_plain_call_finishes_what_shards_left(single, tmp_path):
    assert rescore_audit(single.path, out=tmp_path, shard=(1, 3)).chunks_remaining == 2
    [stored] = tmp_path.glob("chunks/*")
    written = stored.stat().st_mtime_ns
    rescore_audit(single.path, out=tmp_path, compute=Compute(threads=1))
    assert (read_scores(tmp_path), list_entries(tmp_path)) == (
        read_scores(single.path),
        list_entries(single.path),
    )
    assert stored.stat().st_mtime_ns == written


def test_shards_exclude_a_plain_writer_and_a_duplicate_but_not_each_other(tmp_path):
    with join_shard(tmp_path, "0-of-2"), join_shard(tmp_path, "1-of-2"):
        with (
            pytest.raises(RecauditError, match="Shards are writing"),
            begin_run(tmp_path, "audit", {}, ""),
        ):
            pass
        with pytest.raises(RecauditError, match="already writing"), join_shard(tmp_path, "1-of-2"):
            pass
    with (
        begin_run(tmp_path, "audit", {}, ""),
        pytest.raises(RecauditError, match="Another process"),
        join_shard(tmp_path, "0-of-2"),
    ):
        pass


def test_shards_wait_while_one_plans(tmp_path):
    waited, seen = threading.Event(), []

    def join_second():
        with join_shard(tmp_path, "1-of-2", lambda run: seen.append("second"), waited.set):
            pass

    def write_plan(run):
        others.append(pool.submit(join_second))
        assert waited.wait(30)
        seen.append("first")

    others = []
    with ThreadPoolExecutor(1) as pool, join_shard(tmp_path, "0-of-2", write_plan):
        others[0].result()
    assert seen == ["first", "second"]


def test_only_the_last_shard_to_leave_a_finished_run_removes_scratch_files(tmp_path):
    with join_shard(tmp_path, "0-of-2") as run:
        run.get_scratch_directory("0-of-2").mkdir()
        with join_shard(tmp_path, "1-of-2") as other:
            other.write_summary({})
        assert run.get_scratch_directory("0-of-2").exists()
    assert list_entries(tmp_path) == {"run.json", "summary.json"}


def test_a_shard_that_is_refused_leaves_the_directory_free(tmp_path):
    run = cli(*AUDIT, "--force", 0.1, "--body", "pelvs", "--shard", "0/2", "--out", tmp_path)
    assert run.code == 2
    with begin_run(tmp_path, "audit", {"other": "settings"}, ""):
        pass


@pytest.mark.parametrize("shards", [1, 2, 3, 16, 30])
def test_every_shard_has_work_and_every_episode_one_shard(shards):
    for episodes in range(1, 120):
        size = -(-episodes // -(-episodes // 40))
        part = Part(
            first_episode=0,
            episodes=episodes,
            delays=(15,),
            branches=1,
            push=(0, 1),
            chunk_episodes=size,
        )
        plan = Plan(
            parts=(part,),
            episode_seed=0,
            probe=(0, 1),
            calibrated=(),
            walking_tilt=0,
            walking_height=(0, 1),
        )
        [split] = split_plan(plan, shards).parts
        assignments = [
            Shard(index, shards).select_chunks(split.chunks()) for index in range(shards)
        ]
        assert sum(map(bool, assignments)) == min(shards, episodes)
        assert sorted(n for chunks in assignments for chunk in chunks for n in chunk) == [
            *range(episodes)
        ]
        assert split == part if shards == 1 else split.chunk_episodes <= size


@pytest.mark.parametrize(
    ("arguments", "fix"),
    [
        ("--shard 3/3", "Give 0/3 to 2/3"),
        ("--shard -1/3", "count from 0"),
        ("--shard 0/0", "number of shards"),
        ("--shard 2", "such as 0/4"),
        ("--shard /4", "such as 0/4"),
        ("--shard 0/2 --distributed", "JAX_COORDINATOR_ADDRESS"),
        ("--distributed", "srun"),
    ],
)
def test_a_bad_shard_is_refused_with_the_fix(arguments, fix, tmp_path, monkeypatch):
    monkeypatch.delenv("JAX_COORDINATOR_ADDRESS", raising=False)
    no_cluster = ValueError("coordinator_address should be defined.")
    with mock.patch("jax.distributed.initialize", side_effect=no_cluster):
        run = cli("audit", *arguments.split(), "--out", tmp_path / "out")
    assert (run.code, run.stdout) == (2, "")
    assert fix in run.stderr
    assert not (tmp_path / "out").exists()


def test_two_distributed_processes_both_give_the_result_of_one(single, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    address = f"127.0.0.1:{port}"
    command = [*COMMAND, *AUDIT, "--distributed", "--json", "--out", tmp_path]
    by_hand = {"JAX_COORDINATOR_ADDRESS": address, "JAX_COORDINATOR_BIND_ADDRESS": address}
    by_slurm = {
        "SLURM_JOB_ID": "1",
        "SLURM_STEP_NODELIST": "127.0.0.1",
        "SLURM_NTASKS": "2",
        "SLURM_PROCID": "1",
        "SLURM_LOCALID": "1",
        "JAX_COORDINATOR_PORT": str(port),
    }
    first, second = run_concurrently(([*command, "--shard", "0/2"], by_hand), (command, by_slurm))
    assert first == second
    assert json.loads(first)["mean_recoverability"] == single.mean_recoverability
    assert read_scores(tmp_path) == read_scores(single.path)
    assert len(list(tmp_path.glob("chunks/*"))) == 2


@pytest.mark.parametrize(
    ("report", "cause"),
    [({"error": "Process 1 stopped: disk full"}, "disk full"), ({"summary": None}, "they share")],
)
def test_a_process_raises_when_the_others_did_not_finish_the_audit(report, cause):
    posted = [("1", json.dumps(report))]
    store = mock.Mock(key_value_set=lambda *item: posted.append(item))
    store.key_value_dir_get.return_value = posted
    with (
        mock.patch("jax._src.distributed.global_state.client", store),
        pytest.raises(RecauditError, match=cause),
    ):
        run_distributed(Shard(0, 2), lambda: None, ignore_progress)


def compare_four_devices_with_one(audit):
    """Runs in a process of its own, since JAX fixes the number of devices when it starts."""
    directory = AuditFolder.open(audit)
    assert jax.local_device_count() == 4
    again = rescore_audit(audit, out=Path.cwd() / "mujoco")
    assert read_scores(again.path) == read_scores(directory.path)

    # Tracing and optimising MJX would be most of this file's time.
    jax.config.update("jax_disable_most_optimizations", True)
    compute = Compute(engine="mjx", lanes=64)
    engine = make_engine(compute, directory.policy.robot.model, directory.policy.robot.base)
    with mock.patch("recaudit.rollout.runner.make_engine", return_value=engine):
        four = HostRunner.from_policy(directory.policy, compute)
        with mock.patch("jax.local_device_count", return_value=1):
            one = HostRunner.from_policy(directory.policy, compute)
    assert (four.width, one.width) == (256, 64)
    # Three full devices and part of a fourth.
    probes = np.random.default_rng(0).uniform(-3, 3, (7, 29, 2)).astype(np.float32)
    branches = fork_snapshots(next(directory.records()).snapshots.env_state, probes)
    branches = branches.with_end_step(branches.step + 3)
    np.testing.assert_equal(flatten_tree(four.run(branches)), flatten_tree(one.run(branches)))

    batch = select_rows(to_host(branches), np.arange(256) % 203)
    stepped = four.step(batch)  # as training does
    assert len(stepped.obs.devices()) == 1
    expected = one.run(batch.with_end_step(batch.step + 1)).with_end_step(batch.end_step)
    np.testing.assert_equal(flatten_tree(stepped), flatten_tree(expected))


def test_four_virtual_devices_give_the_bits_of_one(single, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    code = "import sys, test_shards; test_shards.compare_four_devices_with_one(sys.argv[1])"
    variables = {
        "JAX_PLATFORMS": "cpu",
        "JAX_NUM_CPU_DEVICES": "4",
        "PYTHONPATH": os.pathsep.join([str(Path(__file__).parent), *sys.path]),
    }
    run_concurrently(([sys.executable, "-c", code, single.path], variables))
