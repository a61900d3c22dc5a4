"""Commands of any width: parsing, sampling, matching, the walk test and the outputs."""

import csv
import json
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import recaudit
from recaudit.cli.options import _parse_command_values
from recaudit.engines.config import Compute
from recaudit.env.protocol import make_settings
from recaudit.errors import RecauditError
from recaudit.evaluate.matching import find_narrowed_ranges, intersect_command_ranges
from recaudit.policy.description import Fall, parse_description
from recaudit.policy.directory import EnvSpec, Policy
from recaudit.report.audit_data import AuditData
from recaudit.report.audit_weak_spots import build_command_section
from recaudit.rollout.runner import HostRunner
from recaudit.scenarios.episode_set import EpisodeSet
from recaudit.scenarios.sampling import Stream, sample_episodes
from recaudit.scenarios.walking import run_walk_test
from recaudit.store.runs import open_run


def create_description(walker, **ranges):
    table = walker.description.model_dump(exclude_defaults=True)
    table["commands"] |= ranges
    return parse_description(table, Path("policy.toml"))


def create_env_spec(walker, **ranges):
    return EnvSpec(create_description(walker, **ranges), walker.scene)


def create_scaled_walker(walker, gain_range):
    """Return the walker with a fourth command, `gain`, that multiplies its action."""
    description = create_description(walker, gain=gain_range)
    slots = EnvSpec(description, walker.scene).observer.slots
    gain_index = next(slot.index for slot in slots if slot.term.kind == "command").ravel()[3]
    model = onnx.compose.add_prefix(walker.network.model, "inner_")
    graph, width = model.graph, walker.observer.size + 1
    indices = {"kept": np.delete(np.arange(width), gain_index), "gain_index": [gain_index]}
    nodes = [
        helper.make_node("Gather", ["obs", "kept"], [graph.input[0].name], axis=1),
        helper.make_node("Gather", ["obs", "gain_index"], ["gain"], axis=1),
        *graph.node,
        helper.make_node("Mul", [graph.output[0].name, "gain"], ["actions"]),
    ]
    ports = [
        [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [1, size])]
        for name, size in (("obs", width), ("actions", walker.network.output.size))
    ]
    constants = [numpy_helper.from_array(np.int64(x), name) for name, x in indices.items()]
    graph.CopyFrom(helper.make_graph(nodes, "scaled", *ports, [*graph.initializer, *constants]))
    return Policy(description, walker.scene, model, walker.path)


@pytest.mark.parametrize(
    ("ranges", "expected"),
    [
        ({"foward": [0, 1]}, "misspelling of 'forward'"),
        ({"Yaw": [0, 1]}, "misspelling of 'yaw'"),
        ({"sideway": [0, 1]}, "misspelling of 'sideways'"),
        ({"arm target": [0, 1]}, "only letters"),
        ({"height": [1, 0]}, "reversed"),
        ({"height": [0, True]}, "true or false"),
        ({f"arm_{index}": [0, 1] for index in range(65)}, "at most 64"),
    ],
)
def test_invalid_commands_are_refused(walker, ranges, expected):
    with pytest.raises(RecauditError, match=expected):
        create_description(walker, **ranges)


@pytest.mark.parametrize("entries", [["height"], ["height=x"], ["height=nan"], ["a=1", "a=2"]])
def test_invalid_command_values_are_refused(entries):
    with pytest.raises(RecauditError):
        _parse_command_values(entries)


def test_unset_command_values_are_not_stored():
    assert "command_values" not in make_settings(recaudit.AuditConfig(command_values={}))
    with pytest.raises(RecauditError, match="both set yaw"):
        recaudit.AuditConfig(command=(0, 0, 0), command_values={"yaw": 1})


def test_further_commands_leave_other_samples_unchanged(walker):
    wide = create_env_spec(walker, height=(0.4, 0.7), torso_yaw=(0.4, 0.7))
    before, after = (sample_episodes(x, 3, Stream.AUDIT, range(500)) for x in (walker, wide))
    np.testing.assert_array_equal(after.command[:, :3], before.command)
    np.testing.assert_array_equal(after.push, before.push)
    correlations = np.corrcoef(np.column_stack([after.command, after.push]).T) - np.eye(7)
    assert np.abs(correlations).max() < 0.15
    batch = sample_episodes(wide, 3, Stream.AUDIT, range(7, 9))
    np.testing.assert_array_equal(batch.command, after.command[7:9])


def test_comparison_matches_commands_by_name(walker):
    a = create_env_spec(walker, height=(0.4, 0.7), pitch=(-1, 1))
    b = create_env_spec(walker, pitch=(-1, 1), height=(0.5, 0.8))
    assert a.wiring != create_env_spec(walker, pitch=(-1, 1), height=(0.4, 0.7)).wiring
    ranges = intersect_command_ranges(a, b, None)
    assert ranges["height"] == (0.5, 0.7)
    episode_set = EpisodeSet(episodes=9, push=(1, 2), probe=(1, 2), seed=0, commands=ranges)
    commands_a, commands_b = (episode_set.sample_episodes(x, range(9)).command for x in (a, b))
    np.testing.assert_array_equal(commands_a, commands_b[:, [0, 1, 2, 4, 3]])
    assert find_narrowed_ranges(a, b) == ("height is 0.4 to 0.7 in A and 0.5 to 0.8 in B",)
    assert find_narrowed_ranges(a, walker)[1] == "pitch is -1 to 1 in A and missing in B"
    assert find_narrowed_ranges(walker, a) == ()
    assert intersect_command_ranges(walker, a, None, {"height": 0.6})["height"] == (0.6, 0.6)
    with pytest.raises(RecauditError, match="--command-value height=VALUE"):
        intersect_command_ranges(a, create_env_spec(walker, height=(1, 2)), None)


def test_fall_rule_that_ends_an_upright_posture_fails_the_walk_test(walker):
    policy = create_scaled_walker(walker, (1.0, 1.0)).with_fall_rule(Fall(height_share=0.995))
    test = run_walk_test(HostRunner.from_policy(policy, Compute()))
    assert "stays upright, but the fall rule ends an episode" in test.failure


def test_audit_fixes_named_commands_and_draws_the_others(walker, tmp_path):
    config = recaudit.AuditConfig(
        snapshots=8, branches=2, push=(1, 2), probe=(1, 2), command_values={"yaw": 0.25}
    )
    result = recaudit.run_audit(create_scaled_walker(walker, (-1.0, 1.0)), config, out=tmp_path)
    # It falls at the middle of the range, so the walk test passed at the high end.
    assert "it fell under gain=0, gain=-1." in " ".join(result.findings)
    rows = list(csv.DictReader((result.path / "scores.csv").read_text().splitlines()))
    assert {float(row["command_yaw"]) for row in rows} == {0.25}
    assert {row["fell_unpushed"] for row in rows if float(row["command_gain"]) < 0} == {"1"}
    settings = json.loads((tmp_path / "run.json").read_text())["settings"]
    assert settings["command_values"] == {"yaw": 0.25}
    [table] = build_command_section(AuditData(open_run(tmp_path))).numbers
    assert {row[0] for row in table.rows} == {"Forward, m/s", "Sideways, m/s", "gain"}
