"""Bad input, start-up, and the shape of the package."""

import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from support import cli

import recaudit
from recaudit.store.runs import begin_run

ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("audit --snapshots 0", "snapshots must be"),
        ("audit --snapshots 1000000000000", "10,000,000"),
        ("audit --snapshots 1000000 --branches 100000", "limit"),
        ("audit --branches -3", "branches must be"),
        ("audit --delay -1", "delay must be"),
        ("audit --horizon nan", "horizon must be"),
        ("audit --push 1 nan", "push must be"),
        ("audit --probe 2 1", "reversed"),
        ("audit --command 0 inf 0", "command must be"),
        ("audit --seed -1", "seed must be"),
        ("audit --sampling latice", "Did you mean 'lattice'"),
        ("audit --engine bullet", "Unknown engine"),
        ("audit --body pelvis", "give a duration"),
        ("audit --force 0.1 --body pelvs", "Did you mean 'pelvis'"),
        ("audit --fail-below 0.5", "fixed sizes"),
        ("audit nowhere", "does not exist"),
        ("audit mine", "no policy.toml"),
        ("audit --states mine", "not an audit directory"),
        ("audit --out mine", "not a run directory"),
        ("audit --out mine/notes.txt", "not a run directory"),
        ("audit --out mine/notes.txt/below", "Check the path"),
        ("audit --term nonsense", "NAME=FILE.py:FUNCTION"),
        ("train walk --steps 0", "steps must be"),
        ("train walk --batch-lanes 100", "multiple of 64"),
        ("train recovery mine", "not an audit directory"),
        ("train shaped --monitor mine", "not a monitor directory"),
        ("distill mine", "not an audit directory"),
        ("switch-eval --episodes 0", "episodes must be"),
        ("switch-eval --tau 2", "tau must be"),
        ("switch-eval --scale nan", "scale must be"),
        ("switch-eval --experiment gaps", "Did you mean 'gap'"),
        ("audit --tolerance 0", "tolerance must be"),
        ("audit --tolerance 0.02 --branches 9", "Leave --branches out"),
        ("audit --latency 20", "latency in seconds must be a number from 0 to 0.5"),
        ("audit --payload 0.2:0.1", "reversed"),
        ("audit --friction 0,5", "such as 0.01:0.02"),
        ("audit --noise 1:", "such as 0.01:0.02"),
        ("audit --force 0.1 --kick-time 0.1", "no kick to spread"),
        ("switch-eval --motor-strength nan", "motor strength must be"),
        ("compare a b --pushes 0", "pushes must be"),
        ("run --budget -1", "budget in minutes must be"),
        ("run nowhere", "does not exist"),
        ("run --out mine", "not a run directory"),
        ("harden --tracking-margin -1", "margin must be"),
        ("harden --out mine", "not a run directory"),
        ("compare a b --margin -1", "margin must be"),
    ],
)
def test_bad_input_exits_2_with_the_cause_and_loses_nothing(
    arguments, cause, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine" / "notes.txt").write_text("keep")
    run = cli(*arguments.split())
    assert (run.code, run.stdout) == (2, "")
    assert cause in run.stderr
    assert [(path.name, path.read_text()) for path in (tmp_path / "mine").iterdir()] == [
        ("notes.txt", "keep")
    ]


def test_two_processes_cannot_write_one_directory(tmp_path):
    with (
        begin_run(tmp_path, "audit", {}, ""),
        pytest.raises(recaudit.RecauditError, match="Another process"),
        begin_run(tmp_path, "audit", {}, ""),
    ):
        pass


def test_a_directory_from_a_later_release_is_refused(tmp_path):
    (tmp_path / "run.json").write_text('{"format": 2, "kind": "audit", "settings": {}}')
    assert "Upgrade recaudit" in cli("distill", tmp_path).stderr


def test_help_imports_nothing_heavy():
    code = "import sys, recaudit.cli.main; print({'jax', 'numpy', 'mujoco', 'pydantic'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_the_wheel_audits_outside_the_checkout(tmp_path):
    build = [sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, ROOT]
    subprocess.run(build, check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path)
    code = (
        "import recaudit; config = recaudit.AuditConfig(snapshots=2, branches=2, push=(0, 1), probe=(0, 1));"
        "audit = recaudit.run_audit(None, config);"
        "print(recaudit.load_policy().path, audit.snapshots, sep='\\n')"
    )
    path, snapshots = subprocess.check_output(
        [sys.executable, "-c", code], cwd=tmp_path, text=True
    ).splitlines()
    assert (Path(path), snapshots) == (
        tmp_path / "recaudit" / "models" / "humanoid" / "walker",
        "2",
    )
