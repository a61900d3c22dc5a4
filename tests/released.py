"""The directories that commit 5507f28 wrote, and functions that list a public interface.

This module and its tests use only `recaudit.*`, the command line and files on disk, so that they
hold across any reorganization of the package.
"""

import annotationlib
import contextlib
import csv
import dataclasses
import inspect
import json
import os
import shlex
import tarfile
import tomllib
from pathlib import Path
from unittest import mock

import mujoco
import numpy as np
import onnx
import pytest
import typer.core
from support import cli

import recaudit

DATA_DIRECTORY = Path(__file__).parent / "data" / "format-1"

RUN_SLOW_TESTS = os.environ.get("RECAUDIT_SLOW_TESTS") == "1"
slow = pytest.mark.skipif(not RUN_SLOW_TESTS, reason="set RECAUDIT_SLOW_TESTS=1 to run it")

_PUSHES = "--push 2 4.5 --probe 1 2 --engine mujoco"
_LARGE_PUSHES = "--push 2 6 --probe 1 3 --engine mujoco"
_TRAINING = "--batch-lanes 64 --engine mujoco"
COMMANDS = {
    "audit": "audit policy --snapshots 16 --branches 8 --undisturbed --training-snapshots 100 "
    f"--seed 1 {_PUSHES} --fail-below 0.01",
    "audit-conditions": "audit policy --snapshots 12 --branches 8 --noise 0:1 --latency 0:0.02 "
    f"--payload 0:0.1 --friction 0.7:1.2 --motor-strength 0.9:1.1 --seed 2 {_PUSHES}",
    "audit-shard": f"audit policy --snapshots 2 --branches 2 --horizon 0.2 {_PUSHES} --shard 0/2",
    "imported": "import policy/policy.onnx policy/scene.xml policy/policy.toml",
    "comparison": f"compare policy recovery-policy --episodes 32 --seed 3 {_LARGE_PUSHES} "
    "--fail-on-regression --margin 1",
    "evaluation": "switch-eval policy --monitor policy-monitor --recovery recovery-policy "
    f"--episodes 32 --tau 0.3 --seed 4 {_LARGE_PUSHES}",
    "exported-states": "export audit",
    "exported-guard": "export evaluation",
    "monitor": "distill audit --no-history",
    "recovery": f"train recovery audit --steps 3072 {_TRAINING}",
    "shaped": f"train shaped policy --monitor policy-monitor --steps 1 {_TRAINING}",
    "walk": f"train walk --steps 1 {_TRAINING}",
    "run": f"run policy {_PUSHES}",
    "harden": f"harden policy {_PUSHES}",
}
"""The command line that wrote each stored directory, without `--out`."""

# XLA's rounding depends on the CPU model, and a rounding error can change a marginal outcome.
MAX_CHANGED_EPISODE_COUNT = 2


def extract_archive(output_directory):
    with tarfile.open(DATA_DIRECTORY / "directories.tar.xz") as archive:
        archive.extractall(output_directory, filter="data")
    return output_directory


def run_json_command(working_directory, command_line):
    """Run `command_line` with `--json`, check its exit code and return the parsed output."""
    with contextlib.chdir(working_directory):
        outcome = cli(*shlex.split(command_line), "--json")
    assert outcome.stdout, outcome.stderr
    gate_failed = "gate" in outcome.json and not outcome.json["gate"]["passed"]
    assert outcome.code == int(gate_failed), outcome.stderr
    return outcome.json


@contextlib.contextmanager
def mock_viewer():
    """Replace GLFW and MuJoCo's viewer, so that `replay --viewer` needs no display or OpenGL."""

    def launch_passive(model, *_, **__):
        window = mock.MagicMock(cam=mujoco.MjvCamera(), user_scn=mujoco.MjvScene(model, 10_000))
        window.is_running.return_value = False
        return window

    with (
        mock.patch("mujoco.viewer.launch_passive", launch_passive),
        mock.patch.multiple(
            "glfw",
            **dict.fromkeys(("init", "window_hint", "create_window", "terminate"), mock.Mock()),
        ),
        mock.patch.dict("os.environ", DISPLAY="mock"),
    ):
        yield


def read_columns(path):
    with path.open(newline="") as stream:
        header, *rows = csv.reader(stream)
    return dict(zip(header, np.array(rows, float).T, strict=True))


def read_chunks(audit_directory):
    """Return the arrays of each chunk of an audit, by file name."""
    return {path.name: dict(np.load(path)) for path in sorted(audit_directory.glob("chunks/*.npz"))}


def assert_audits_match(actual_directory, expected_directory):
    """Assert equal random draws, and equal outcomes in all but `MAX_CHANGED_EPISODE_COUNT` episodes."""
    actual_chunks, expected_chunks = read_chunks(actual_directory), read_chunks(expected_directory)
    assert list(actual_chunks) == list(expected_chunks) != []
    changed_episodes = set()
    for name, expected in expected_chunks.items():
        actual = actual_chunks[name]
        for key in expected:
            if not _is_random_draw(key):
                continue
            if expected[key].dtype.kind == "f":  # NumPy's sin and cos can differ in the last bit
                np.testing.assert_allclose(actual[key], expected[key], rtol=2e-7, err_msg=key)
            else:
                np.testing.assert_array_equal(actual[key], expected[key], err_msg=key)
        changed = actual["doomed"] != expected["doomed"]
        for key, tolerance in {"outcome": 0, "merged": 0, "steps": 1}.items():
            changed |= (abs(actual[key].astype(int) - expected[key]) > tolerance).any(axis=1)
        changed_episodes |= set(expected["snapshots.episode"][changed].tolist())
        key = "snapshots.lane.physics.qpos"
        assert np.median(abs(actual[key] - expected[key]).max(axis=1)) < 1e-3
    assert len(changed_episodes) <= MAX_CHANGED_EPISODE_COUNT, changed_episodes
    actual, expected = (
        read_columns(directory / "scores.csv")
        for directory in (actual_directory, expected_directory)
    )
    assert set(expected["episode"][actual["score"] != expected["score"]]) <= changed_episodes


def _is_random_draw(key):
    key = key.removeprefix("snapshots.").removeprefix("lane.")
    return key in ("episode", "delay", "command", "probe_w") or (
        key.startswith(("pushes.", "world.")) and key != "world.targets"
    )


def list_keys(value, prefix=""):
    """Return the path of every key in nested dictionaries and lists, such as `robots[].steps`."""
    if isinstance(value, list):
        return sorted({key for item in value for key in list_keys(item, f"{prefix}[]")})
    if not isinstance(value, dict):
        return []
    paths = {f"{prefix}.{key}" if prefix else key: item for key, item in value.items()}
    return [key for path, item in paths.items() for key in (path, *list_keys(item, path))]


def list_file_keys(path):
    """Return the keys, columns, array names or ONNX ports and metadata keys of a file."""
    match path.suffix:
        case ".json":
            return list_keys(json.loads(path.read_text("utf-8")))
        case ".toml":
            return list_keys(tomllib.loads(path.read_text("utf-8")))
        case ".csv":
            return path.read_text("utf-8").splitlines()[0].split(",")
        case ".npz":
            with np.load(path) as arrays:
                return list(arrays)
        case ".onnx":
            model = onnx.load(path)
            ports = [port.name for port in (*model.graph.input, *model.graph.output)]
            return ports + [f"metadata.{entry.key}" for entry in model.metadata_props]
    return []


def list_cli_options():
    """Return each command's arguments and options, with the number of values that each takes."""
    with mock.patch.object(typer.core.TyperGroup, "main", autospec=True) as main:
        cli()

    def visit(command, names):
        for name, subcommand in getattr(command, "commands", {}).items():
            yield from visit(subcommand, [*names, name])
        arguments = [p for p in command.params if p.param_type_name == "argument"]
        entries = [f"argument {index}: nargs={p.nargs}" for index, p in enumerate(arguments)]
        entries += [
            f"{flag}: nargs={0 if p.is_flag else p.nargs}{', repeatable' * p.multiple}"
            for p in command.params
            if p not in arguments
            for flag in (*p.opts, *p.secondary_opts)
        ]
        yield " ".join(names), entries

    return dict(visit(main.call_args.args[0], ["recaudit"]))


def list_parameters(name):
    """Return the parameters or dataclass fields of `recaudit.NAME`, with any positional index."""
    value = getattr(recaudit, name)
    if not (inspect.isfunction(value) or inspect.isclass(value)):
        return [field.name for field in dataclasses.fields(value)]
    if inspect.isclass(value) and issubclass(value, Exception):
        return []
    signature = inspect.signature(value, annotation_format=annotationlib.Format.STRING)
    return [
        p.name if p.kind is p.KEYWORD_ONLY else f"{index}: {p.name}"
        for index, p in enumerate(signature.parameters.values())
    ]
