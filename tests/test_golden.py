"""Seeded results and the public interface, against those recorded from commit 5507f28.

An interface may grow. Removing an entry of data/format-1/interface.json breaks users' programs.
"""

import contextlib
import functools
import json

import numpy as np
import pytest
from released import (
    COMMANDS,
    DATA_DIRECTORY,
    MAX_CHANGED_EPISODE_COUNT,
    RUN_SLOW_TESTS,
    assert_audits_match,
    extract_archive,
    list_cli_options,
    list_file_keys,
    list_keys,
    list_parameters,
    mock_viewer,
    read_chunks,
    read_columns,
    run_json_command,
    slow,
)

import recaudit

INTERFACE = json.loads((DATA_DIRECTORY / "interface.json").read_text("utf-8"))

SLOW_STAGES = {
    "evaluation": lambda **options: recaudit.switch_eval(**options),
    "comparison": lambda **options: recaudit.compare_policies("policy", "policy", **options),
    "monitor": lambda **options: recaudit.distill_monitor(["audit"], **options),
    "walk": lambda **options: recaudit.train_walk(**options),
    "recovery": lambda **options: recaudit.train_recovery(["audit"], **options),
    "shaped": lambda **options: recaudit.train_shaped("policy", "policy-monitor", **options),
    "run": lambda **options: recaudit.run_pipeline("policy", **options),
    "harden": lambda **options: recaudit.harden_policy("policy", **options),
}
# The command of each of these is run on its stored directory, where it prints the stored result.
NOT_REPEATED = {"run", "harden"} if RUN_SLOW_TESTS else set(SLOW_STAGES)
COMMANDS_WITHOUT_RUN_DIRECTORY = {
    "check": "check policy --engine mujoco",
    "report": "report comparison",
    "replay": "replay audit --snapshot 5 --branch 1 --viewer",
    "estimate": "run policy --estimate --budget 10000 --engine mujoco",
}


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    return extract_archive(tmp_path_factory.mktemp("golden"))


@pytest.fixture(scope="module")
def run_command(stored):
    """A function that runs a recorded command once, into `new/NAME`, and returns its JSON."""

    @functools.cache
    def run_command(name):
        if name in COMMANDS_WITHOUT_RUN_DIRECTORY:
            with mock_viewer():
                return run_json_command(stored, COMMANDS_WITHOUT_RUN_DIRECTORY[name])
        output_directory = name if name in NOT_REPEATED else f"new/{name}"
        return run_json_command(stored, f"{COMMANDS[name]} --out {output_directory}")

    return run_command


def find_missing(expected, actual):
    """Return the entries of each list in `expected` that the same list in `actual` lacks."""
    missing = {name: set(entries) - set(actual[name]) for name, entries in expected.items()}
    return {name: sorted(entries) for name, entries in missing.items() if entries}


@pytest.mark.parametrize("name", ["audit", "audit-conditions"])
def test_a_seeded_audit_gives_the_recorded_draws_and_outcomes(stored, run_command, name):
    run_command(name)
    assert_audits_match(stored / "new" / name, stored / name)
    chunk = read_chunks(stored / "new" / name)["000000000.npz"]
    assert chunk["merged"].any()
    assert len(np.unique(chunk["outcome"])) > 1


@slow
@pytest.mark.parametrize("name", ["evaluation", "comparison"])
def test_seeded_episodes_have_the_recorded_outcomes(stored, run_command, name):
    run_command(name)
    actual = read_columns(stored / "new" / name / "episodes.csv")
    for column, expected in read_columns(stored / name / "episodes.csv").items():
        assert np.sum(actual[column] != expected) <= MAX_CHANGED_EPISODE_COUNT, column


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=[slow] * (name == "estimate")) for name in INTERFACE["json_keys"]],
)
def test_json_output_keeps_its_keys(run_command, name):
    assert set(INTERFACE["json_keys"][name]) - set(list_keys(run_command(name))) == set()


@pytest.mark.parametrize("name", [name for name in COMMANDS if name not in NOT_REPEATED])
def test_written_files_keep_their_names_and_keys(stored, run_command, name):
    run_command(name)
    expected, directory = INTERFACE["file_keys"][name], stored / "new" / name
    assert [file for file in expected if not (directory / file).is_file()] == []
    actual = {file: list_file_keys(directory / file) for file in expected}
    assert find_missing(expected, actual) == {}


@pytest.mark.parametrize("name", SLOW_STAGES)
def test_run_json_of_a_slow_stage_keeps_its_keys(stored, name, tmp_path):
    def interrupt(*_, **__):
        raise KeyboardInterrupt

    with contextlib.chdir(stored), pytest.raises(KeyboardInterrupt):
        SLOW_STAGES[name](out=tmp_path, progress=interrupt)
    expected = INTERFACE["file_keys"][name]["run.json"]
    assert set(expected) - set(list_file_keys(tmp_path / "run.json")) == set()


def test_commands_keep_their_arguments_and_options():
    assert find_missing(INTERFACE["cli_options"], list_cli_options()) == {}


def test_exported_names_keep_their_parameters_and_fields():
    expected = INTERFACE["python_names"]
    assert set(expected) <= set(dir(recaudit))
    assert find_missing(expected, {name: list_parameters(name) for name in expected}) == {}
