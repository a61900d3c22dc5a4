"""Every kind of directory that format 1 was released with still opens. See data/format-1."""

import json

import numpy as np
import onnxruntime
import pytest
from released import (
    COMMANDS,
    assert_audits_match,
    extract_archive,
    mock_viewer,
    read_chunks,
    read_columns,
    run_json_command,
    slow,
)

import recaudit


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    return extract_archive(tmp_path_factory.mktemp("format-1"))


@pytest.mark.parametrize(
    "name",
    [name for name in COMMANDS if not name.startswith(("audit-shard", "imported", "exported"))],
)
def test_report_opens_a_finished_directory(stored, name):
    result = recaudit.write_report(stored / name)
    assert result.kind == json.loads((stored / name / "run.json").read_text("utf-8"))["kind"]
    assert result.verdict
    assert "</html>" in result.page.read_text("utf-8")


@pytest.mark.parametrize(
    "arguments",
    [
        "audit --snapshot 5 --branch 1",
        "audit-conditions --snapshot 0 --branch 0",
        "evaluation --episode 1",
        "comparison --episode 0",
        pytest.param("run --episode 0", marks=slow),
        pytest.param("harden --episode 0", marks=slow),
    ],
)
def test_replay_reproduces_the_stored_outcome(stored, arguments):
    with mock_viewer():
        result = run_json_command(stored, f"replay {arguments} --viewer")
    assert result["reproduced"]
    assert result["robots"]
    assert all(robot["stored_survived"] is not None for robot in result["robots"])


@pytest.mark.parametrize("name", ["audit", "audit-conditions"])
def test_export_writes_the_stored_fragile_states(stored, name, tmp_path):
    recaudit.export_runs([stored / name], out=tmp_path / "export")
    chunks = read_chunks(stored / name).values()
    observations = np.concatenate([chunk["snapshots.lane.obs"] for chunk in chunks])
    with np.load(tmp_path / "export" / "fragile-states.npz") as states:
        assert len(states["obs"]) > 0
        assert all((row == observations).all(axis=1).any() for row in states["obs"])


def test_exported_states_equal_the_released_export(stored, tmp_path):
    recaudit.export_runs([stored / "audit"], out=tmp_path / "export")
    actual = dict(np.load(tmp_path / "export" / "fragile-states.npz"))
    for key, expected in np.load(stored / "exported-states" / "fragile-states.npz").items():
        if expected.dtype.kind == "f":
            np.testing.assert_allclose(actual[key], expected, atol=1e-5, err_msg=key)
        else:
            np.testing.assert_array_equal(actual[key], expected, err_msg=key)


def run_onnx_model(path):
    """Return the first output of the model at `path` for seeded inputs with a batch size of 1."""
    session, rng = onnxruntime.InferenceSession(path), np.random.default_rng(0)
    inputs = {
        port.name: rng.random((1, port.shape[1]), np.float32) for port in session.get_inputs()
    }
    return session.run(None, inputs)[0]


@pytest.mark.parametrize(
    ("name", "exported_file", "expected_file"),
    [
        ("evaluation", "guard/policy.onnx", "exported-guard/guard/policy.onnx"),
        ("run", "guard/policy.onnx", "run/export/guard/policy.onnx"),
        ("monitor", "monitor.onnx", "monitor/monitor.onnx"),
        *[
            (name, "policy/policy.onnx", f"{name}/policy.onnx")
            for name in ("imported", "walk", "recovery", "shaped", "harden", "exported-guard/guard")
        ],
    ],
)
def test_export_keeps_the_stored_networks_outputs(
    stored, name, exported_file, expected_file, tmp_path
):
    recaudit.export_runs([stored / name], out=tmp_path / "export")
    actual = run_onnx_model(tmp_path / "export" / exported_file)
    np.testing.assert_allclose(actual, run_onnx_model(stored / expected_file), atol=1e-5)


@pytest.mark.parametrize("name", ["audit", "audit-conditions"])
def test_rescoring_the_stored_states_gives_the_stored_scores(stored, name):
    run_json_command(stored, f"audit --states {name} --snapshots 4 --out rescored-{name}")
    actual = read_columns(stored / f"rescored-{name}" / "scores.csv")
    expected = read_columns(stored / name / "scores.csv")
    rows = expected["episode"] < 4
    np.testing.assert_array_equal(actual["delay"], expected["delay"][rows])
    assert abs(actual["survived"] - expected["survived"][rows]).sum() <= 2


@pytest.mark.parametrize("name", ["audit", "audit-conditions"])
def test_an_unfinished_audit_resumes_to_the_uninterrupted_result(stored, name):
    directory = stored / f"{name}-unfinished"
    assert list(directory.glob("scratch/*.npz"))
    finished_chunks = {path: path.stat().st_mtime_ns for path in directory.glob("chunks/*")}
    run_json_command(stored, f"{COMMANDS[name]} --out {directory.name}")
    assert_audits_match(directory, stored / name)
    assert finished_chunks == {path: path.stat().st_mtime_ns for path in finished_chunks}


def test_a_second_shard_finishes_a_sharded_audit(stored):
    command_line = COMMANDS["audit-shard"].replace("--shard 0/2", "--shard 1/2")
    result = run_json_command(stored, f"{command_line} --out audit-shard")
    assert result["snapshots"] == 2
    assert read_columns(stored / "audit-shard" / "scores.csv")["episode"].tolist() == [0, 1]


@slow
def test_unfinished_training_resumes_from_its_checkpoint(stored):
    directory = stored / "recovery-unfinished"
    with np.load(directory / "checkpoint.npz") as checkpoint:
        [first_iteration_s] = checkpoint["curve.seconds"]
    run_json_command(stored, f"{COMMANDS['recovery']} --out {directory.name}")
    actual, expected = (
        read_columns(path / "curve.csv") for path in (directory, stored / "recovery")
    )
    # A repeated first iteration would have another duration.
    assert actual["seconds"][0] == pytest.approx(first_iteration_s, rel=1e-4)
    assert actual["steps"].tolist() == expected["steps"].tolist() == [1536, 3072]
    assert actual["reward"] == pytest.approx(expected["reward"], rel=0.02)
    assert set(expected) <= set(actual)
