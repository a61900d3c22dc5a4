"""The plain audit, which is the speed baseline. The MJX baseline compiles too slowly to test here."""

import tomllib

import numpy as np
import onnx
import pytest
import tomli_w
from plain_audit import run_plain_audit
from plain_loop import PlainLoop

from recaudit.store.paths import get_bundled_path

RECURRENT = """
<ir_version: 9, opset_import: ["" : 17]>
recurrent (float[1, 150] obs, float[1, 12] h_in) => (float[1, 12] actions, float[1, 12] h_out) {
    mean = ReduceMean(obs)
    h_out = Add(h_in, mean)
    actions = Sin(h_out)
}
"""


@pytest.fixture
def stateful_policy(tmp_path):
    """A policy for the bundled robot with observation history, recurrent state and a filter."""
    table = tomllib.loads((get_bundled_path("walker") / "policy.toml").read_text())
    table["observation"]["history"] = 3
    table["action"] |= {"scale": 0.1, "filter": 0.5}
    (tmp_path / "policy.toml").write_text(tomli_w.dumps(table))
    (tmp_path / "scene.xml").write_bytes((get_bundled_path("walker") / "scene.xml").read_bytes())
    onnx.save(onnx.parser.parse_model(RECURRENT), tmp_path / "policy.onnx")
    return tmp_path


def test_a_restored_snapshot_continues_exactly(stateful_policy):
    loop = PlainLoop(stateful_policy)

    def record_steps():
        rows = []
        for _ in range(10):
            loop.act(obs := loop.observe())
            assert loop.step_physics()
            rows.append(np.concatenate([obs, loop.qpos, loop.qvel]))
        return rows

    loop.reset((0.5, 0, 0))
    record_steps()
    snapshot, uninterrupted = loop.save_snapshot(), record_steps()
    loop.reset((0, 0.2, 0))
    loop.apply_kick(np.array([20.0, 0]))
    assert not loop.run_steps(150)
    for _ in range(2):
        loop.restore_snapshot(snapshot)
        np.testing.assert_array_equal(record_steps(), uninterrupted)


def test_zero_probes_score_0_or_1_in_any_number_of_processes():
    one, two = (
        run_plain_audit(get_bundled_path("walker"), 8, 3, (1, 3.5), (0, 0), processes=n)
        for n in (1, 2)
    )
    assert set(one["scores"]) == {0, 1}
    assert (two["scores"], two["control_steps"]) == (one["scores"], one["control_steps"])
    assert 0 < two["simulating_seconds"] < two["seconds"]


def test_huge_probes_score_0_and_their_branches_stop_early():
    unprobed, probed = (
        run_plain_audit(get_bundled_path("walker"), 2, 5, (0, 0), (size, size), processes=1)
        for size in (0, 20)
    )
    assert (unprobed["scores"], probed["scores"]) == ([1, 1], [0, 0])
    assert unprobed["control_steps"] - probed["control_steps"] > 2 * 5 * 100
