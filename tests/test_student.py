"""Distillation of a guard: the teacher's labels, the loss through time, and resuming."""

from types import SimpleNamespace
from unittest import mock

import jax
import numpy as np
import onnx
import pytest
from test_network_inputs import make_target_policy

from recaudit import Compute, load_policy
from recaudit.arrays import select_rows
from recaudit.env.env import make_initial_states
from recaudit.env.protocol import PushKind
from recaudit.guard.monitor import Monitor
from recaudit.networks.network import Network
from recaudit.store.paths import get_bundled_path
from recaudit.train.config import StudentConfig
from recaudit.train.imitation import ROLLOUT_STEPS, Imitation
from recaudit.train.regression import Regressor, ReplayBuffer, Samples, Sequences
from recaudit.train.student import train_student
from recaudit.train.tasks import make_fine_tuning_task
from recaudit.train.teacher import LabelingActor

ITERATION = 64 * ROLLOUT_STEPS


@pytest.fixture(scope="module")
def guard():
    return load_policy(get_bundled_path("recovery")), Monitor(get_bundled_path("monitor"))


def test_the_label_is_the_recovery_action_only_in_a_fragile_state_after_a_push(walker, guard):
    recovery, monitor = guard
    actor = LabelingActor(walker, recovery.network, monitor.network)
    state = select_rows(make_initial_states(walker, actor.initial_state, 1), 0)
    state.pushes.step[0], act = 0, jax.jit(actor.act)
    student = jax.tree.map(lambda value: 0 * value, walker.network.weights)
    for threshold, step, expected in ((-1, 99, recovery), (-1, 100, walker), (2, 99, walker)):
        current = state._replace(step=np.int32(step))
        action, memory = act(actor.make_params(student, threshold), current, current)
        [label] = expected.network.run_sequence_in_runtime(state.obs[None])
        np.testing.assert_allclose(memory.label, label, atol=1e-4)
        assert not action.any()


def make_sequences(obs, label, is_first, memory):
    is_first = np.broadcast_to(is_first, obs.shape[:2])
    return Sequences(memory, Samples(obs, label, np.ones(obs.shape[:2]), is_first, obs[..., :0]))


@pytest.fixture(scope="module")
def delay_network():
    """Return a network whose action is `read` times `write` times the previous observation."""
    text = """<ir_version: 8, opset_import: ["": 17]>
    delay (float[1, 1] obs, float[1, 1] h_in) => (float[1, 1] actions, float[1, 1] h_out)
    <float[1, 1] write = {0.5}, float[1, 1] read = {1.0}> {
        h_out = MatMul(obs, write)
        actions = MatMul(h_in, read)
    }"""
    return Network(onnx.parser.parse_model(text), state={"h_in": "h_out"})


def test_the_loss_starts_from_the_stored_state_and_resets_with_the_episode(delay_network):
    obs, label = np.float32([[[4], [6], [8]]]), np.zeros((1, 3, 1), np.float32)
    batch = make_sequences(obs, label, [False, False, True], np.float32([[1]]))
    regressor = Regressor(delay_network, np.zeros(0, int))
    loss = regressor.compute_loss(delay_network.weights, select_rows(batch, 0))
    # The actions are 1, 2 and 0. Beyond 0.1, the Huber loss is 0.1 * (error - 0.05).
    assert loss == pytest.approx((0.095 + 0.195 + 0) / 3)


def test_gradients_flow_through_the_recurrent_state(delay_network):
    obs = np.random.default_rng(0).standard_normal((8, 4, 1), np.float32)
    label = np.concatenate([0 * obs[:, :1], 2 * obs[:, :-1]], axis=1)
    batch = make_sequences(obs, label, False, np.zeros((8, 1), np.float32))
    regressor, weights = Regressor(delay_network, np.zeros(0, int)), dict(delay_network.weights)
    optimizer = regressor.optimizer.init(weights)
    for _ in range(200):
        weights, optimizer, _ = regressor.update_weights(weights, optimizer, batch, 0.01)
    assert weights["write"].item() > 1
    assert (weights["write"] * weights["read"]).item() == pytest.approx(2, abs=0.02)


def test_the_replay_buffer_holds_only_the_last_batches():
    buffer, rng = ReplayBuffer(np.zeros(3), 2), np.random.default_rng(0)
    for value, expected in ((1, {1}), (2, {1, 2}), (3, {2, 3})):
        buffer.add_batch(np.full(3, value))
        assert set(buffer.sample_batch(rng, 100)) == expected


def test_stored_sequences_reproduce_a_recurrent_policy_with_several_inputs(monkeypatch):
    monkeypatch.setattr("recaudit.train.imitation._LEARNING_RATE", 0.0)
    monkeypatch.setattr("recaudit.train.teacher.predict_score", lambda *_: 0.0)
    policy, task = make_target_policy(), make_fine_tuning_task(PushKind(), 1.0, 1.0)
    imitation = Imitation(policy, policy.network, policy.network, task, Compute())
    state = imitation.init_state(policy.network.weights, 64, 0)
    _, metrics = imitation.run_iteration(state, np.random.default_rng(0), 0.0)
    # The teacher equals the student, so only a misaligned state or reset gives a loss.
    assert metrics["falls_per_minute"] > 0
    assert metrics["loss"] < 1e-10


def test_a_student_resumes_learns_and_is_the_first_candidate_that_tracks(
    walker, guard, tmp_path, short_protocol, monkeypatch
):
    plan = SimpleNamespace(push=(1.5, 3.0), probe=(0.9, 1.7))
    audit = SimpleNamespace(kind=PushKind(), plan=plan, run=SimpleNamespace(digest="audit"))
    monkeypatch.setattr("recaudit.train.student.AuditFolder.open", lambda _: audit)
    monkeypatch.setattr("recaudit.train.stage.run_walk_test", lambda _: mock.Mock(walks=True))
    arguments = walker, *guard, "audit", StudentConfig(steps=3 * ITERATION, batch_lanes=64)
    progress = mock.Mock(side_effect=[None, None, None, KeyboardInterrupt])
    with pytest.raises(KeyboardInterrupt):
        train_student(*arguments, out=tmp_path, progress=progress)
    progress, keeps_tracking = mock.Mock(), mock.Mock(side_effect=[False] * 5 + [True])
    train_student(*arguments, keeps_tracking=keeps_tracking, out=tmp_path, progress=progress)
    calls = [call.args for call in progress.call_args_list]
    assert [call[1] for call in calls if call[0] == "Distilling"] == [3 * ITERATION]
    loss = np.genfromtxt(tmp_path / "curve.csv", delimiter=",", names=True)["loss"]
    assert loss[2] < loss[0]
    student, newest = load_policy(tmp_path), keeps_tracking.call_args_list[0].args[0]._params
    for ports in ("input", "output"):
        actual, expected = (getattr(p.network.model.graph, ports) for p in (student, walker))
        assert actual == expected
    for name, original in walker.network.weights.items():
        midpoint = (original + newest[name]) / 2
        np.testing.assert_allclose(student.network.weights[name], midpoint, atol=1e-6)
    assert student.fingerprint != walker.fingerprint
