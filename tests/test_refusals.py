"""Damaged files, unusual output directories and interrupts: the exit codes and the recovery."""

import json
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
from support import cli

from recaudit import AuditFolder, AuditResult, Compute, RecauditError
from recaudit.rollout.checkpointer import RolloutCheckpointer
from recaudit.rollout.runner import HostRunner
from recaudit.scenarios.calibration import Calibration
from recaudit.store.cache import load_or_compute
from recaudit.store.files import atomic_directory, read_arrays, read_json, read_toml, write_arrays
from recaudit.workflows.budget import BudgetTracker

DAMAGED_JSON = ["", "{", "[]", "null", "{}", "[" * 100_000, "\xff"]
SIZES = {"push": [1.0, 2.0], "probe": [0.5, 1.0]}


@pytest.fixture
def audit_directory(tmp_path):
    return shutil.copytree(Path(__file__).parent / "data/audit-format-1", tmp_path / "audit")


@pytest.mark.parametrize(
    ("read", "text"),
    [
        (read_json, "[" * 101 + "]" * 101),
        (read_json, '{"a":' * 1_000_000),
        (read_toml, "a = " + "[" * 5000),
        (read_toml, "a." * 100_000 + "a = 1"),
    ],
    ids=["json arrays", "json objects", "toml arrays", "toml keys"],
)
def test_deep_nesting_is_refused(tmp_path, read, text):
    (tmp_path / "file").write_text(text)
    with pytest.raises(RecauditError, match="nested over 100 levels"):
        read(tmp_path / "file")


def test_a_damaged_cache_entry_is_recomputed_once(tmp_path, monkeypatch):
    monkeypatch.setenv("RECAUDIT_CACHE", str(tmp_path))
    compute = mock.Mock(return_value={"tau": 0.3})
    expected = load_or_compute(tmp_path / "tau.json", (1,), compute)
    [entry] = (tmp_path / "tau").iterdir()
    edits = [('"tau"', '"other"'), ("0.3", '"0.3"'), ("0.3", "0.4")]
    for text in DAMAGED_JSON + [entry.read_text().replace(*edit) for edit in edits]:
        entry.write_text(text, "latin-1")
        compute.reset_mock()
        assert [load_or_compute(tmp_path / "tau.json", (1,), compute) for _ in "12"] == [
            expected
        ] * 2
        assert compute.call_count == 1


def test_a_shipped_record_that_violates_its_schema_is_ignored(tmp_path):
    shipped = tmp_path / "calibration.json"
    expected = load_or_compute(shipped, ("schema",), lambda: SIZES, shipped)
    for push in (None, "big", [1], [2, 1], [1, float("nan")]):
        shipped.write_text(json.dumps(expected | {"push": push}))
        assert load_or_compute(shipped, ("schema",), lambda: SIZES, schema=Calibration) == expected


def test_a_damaged_compiled_program_is_recompiled_and_replaced(tmp_path):
    script = (
        "import pathlib, sys, jax, numpy as np\n"
        "from recaudit.store.program_cache import ProgramCache, enable_program_cache\n"
        "jax.config.update('jax_compilation_cache_dir', None)\n"
        "enable_program_cache(directory := pathlib.Path(sys.argv[1]))\n"
        "compute = lambda: jax.jit(lambda x: x @ x)(np.arange(4.0))\n"
        "compute(); [entry] = directory.glob('jit*'); data = entry.read_bytes()\n"
        "for damaged in (b'', data[:99], data[:500] + bytes([data[500] ^ 1]) + data[501:]):\n"
        "    entry.write_bytes(damaged); jax.clear_caches()\n"
        "    assert ProgramCache(directory).get(entry.name) is None\n"
        "    assert compute() == 14 and ProgramCache(directory).get(entry.name)\n"
    )
    subprocess.run([sys.executable, "-c", script, tmp_path], check=True)


@pytest.mark.parametrize(
    ("name", "edit"),
    [
        ("plan.json", ('"chunk_episodes": ', '"chunk_episodes": -')),
        ("run.json", ('"duration_s"', '"duration"')),
        ("summary.json", ('"seconds": ', '"seconds": NaN, "other": ')),
    ],
)
def test_a_damaged_json_file_is_refused_by_name(audit_directory, name, edit):
    path = audit_directory / name
    for text in [*DAMAGED_JSON, path.read_text().replace(*edit)]:
        path.write_text(text, "latin-1")
        with pytest.raises(RecauditError, match=rf"(?s){name}.*repeat the command"):
            audit = AuditFolder.open(audit_directory)
            assert audit.plan and audit.run.read_result(AuditResult)


def test_a_damaged_chunk_is_refused_by_name(audit_directory):
    [path] = (audit_directory / "chunks").iterdir()
    data, arrays = path.read_bytes(), read_arrays(path)
    for content in (
        b"",
        data[:-99],
        {"outcome": arrays["outcome"]},
        arrays | {"tilt": [0.0] * 999},
    ):
        path.write_bytes(content) if isinstance(content, bytes) else write_arrays(path, content)
        with pytest.raises(RecauditError, match=rf"{path.name}.*Delete it"):
            list(AuditFolder.open(audit_directory).records())


def test_a_damaged_budget_is_refused_by_name(tmp_path):
    for text in [*DAMAGED_JSON, '{"seconds": 1, "decisions": {"minutes": "many"}}']:
        (tmp_path / "budget.json").write_text(text, "latin-1")
        with pytest.raises(RecauditError, match=r"budget.json.*new --out"):
            BudgetTracker(tmp_path, 10, print).load_or_compute("minutes", float, lambda: 1.0)


def test_a_damaged_scratch_checkpoint_restarts_its_jobs(walker, tmp_path):
    jobs = HostRunner.from_policy(walker, Compute()).reset_envs(np.zeros((2, 3))).with_end_step(5)
    runner = SimpleNamespace(
        run=lambda env_states, _: env_states._replace(step=env_states.step + 1)
    )
    checkpointer, path = RolloutCheckpointer(tmp_path), tmp_path / "jobs.npz"
    assert [checkpointer.run("jobs", runner, jobs).step[0] for _ in "12"] == [1, 2]
    arrays = read_arrays(path)
    for content in (b"PK", {}, arrays | {"all.rows": [7]}, arrays | {"all.step": [3]}):
        path.write_bytes(content) if isinstance(content, bytes) else write_arrays(path, content)
        assert checkpointer.run("jobs", runner, jobs).step.tolist() == [1, 1]


@pytest.mark.parametrize("output", [".", "../link"])
def test_an_empty_output_directory_is_filled_completely_or_not_at_all(
    tmp_path, monkeypatch, output
):
    (tmp_path / "empty").mkdir()
    (tmp_path / "link").symlink_to("empty")
    monkeypatch.chdir(tmp_path / "empty")
    with pytest.raises(KeyboardInterrupt), atomic_directory(Path(output)) as staging:
        (staging / "file").touch()
        raise KeyboardInterrupt
    assert not list(Path().iterdir())
    with atomic_directory(Path(output)) as staging:
        (staging / "file").touch()
    assert (list(Path().iterdir()), (tmp_path / "link").is_symlink()) == ([Path("file")], True)
    with pytest.raises(RecauditError, match="already exists"), atomic_directory(Path(output)):
        pass


@pytest.mark.parametrize(
    ("error", "code"), [(KeyError("a"), 3), (EOFError(), 3), (KeyboardInterrupt(), 130)]
)
def test_an_unexpected_exception_does_not_exit_1(error, code):
    with mock.patch("recaudit.cli.report.show_progress", side_effect=error):
        outcome = cli("report", "run")
    assert (outcome.code, "Traceback" in outcome.stderr) == (code, False)


def test_an_interrupt_during_the_first_imports_exits_130():
    script = (
        "import signal, sys; from recaudit.__main__ import main\n"
        "def interrupt(event, args):\n"
        "    if event == 'import' and args[0] == 'typer': signal.raise_signal(signal.SIGINT)\n"
        "signal.signal(signal.SIGINT, signal.default_int_handler)\n"
        "sys.addaudithook(interrupt); main()"
    )
    process = subprocess.run([sys.executable, "-c", script, "--help"], capture_output=True)
    assert (process.returncode, process.stderr) == (130, b"")
