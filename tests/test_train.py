"""The trainer: that PPO learns, that it resumes exactly, and what its episodes are."""

import itertools
from dataclasses import replace
from unittest import mock

import jax
import numpy as np
import onnxruntime
import pytest
from released import extract_archive
from support import cli, edited_copy

from recaudit import (
    AuditFolder,
    Compute,
    RecoveryConfig,
    TrainConfig,
    load_policy,
    train_recovery,
    train_walk,
)
from recaudit.arrays import select_rows
from recaudit.env.conditions import RANDOMIZED
from recaudit.env.protocol import PushKind
from recaudit.rollout.runner import HostRunner
from recaudit.train.collect import Collector
from recaudit.train.config import PpoConfig
from recaudit.train.learners import GaussianActor, GraphLearner, MlpLearner
from recaudit.train.ppo import Ppo, RolloutBatch
from recaudit.train.tasks import (
    has_fragile_snapshots,
    load_fragile_snapshots,
    make_fine_tuning_task,
    make_recovery_task,
)
from recaudit.train.timestep import select_training_timestep

pytestmark = pytest.mark.usefixtures("short_protocol")

NUM_STEPS = PpoConfig().num_steps_per_env
ITERATION = 64 * NUM_STEPS
PPO_INSTANCES = {}


@pytest.fixture(autouse=True)
def shared_programs(monkeypatch):
    """Skip the walk test, and trace the PPO update once per learner class and configuration."""

    def get_ppo(learner, *arguments, **options):
        key = type(learner), *arguments, *options.values()
        return PPO_INSTANCES.setdefault(key, Ppo(learner, *arguments, **options))

    monkeypatch.setattr("recaudit.train.trainer.Ppo", get_ppo)
    monkeypatch.setattr("recaudit.train.trainer.FINE_TUNING_PPO", PpoConfig(learning_rate=3e-5))
    monkeypatch.setattr("recaudit.train.stage.run_walk_test", lambda _: mock.Mock(walks=True))


@pytest.fixture(scope="module")
def fragile_audit(tmp_path_factory):
    """Return the released audit of a walker with the bundled robot, which needs no simulation."""
    return extract_archive(tmp_path_factory.mktemp("released")) / "audit"


def make_sign_trainer(learner, config, anchored):
    """Return a function that trains action 0 to equal input 0, which is -1 or 1."""
    ppo = Ppo(learner, config, 50, 50, anchored)

    @jax.jit
    def act(state, obs):
        weights, memory = state.params.policy["weights"], np.zeros(0, np.float32)
        apply = jax.vmap(lambda row: learner.apply(weights, state.normalizer, row, memory)[0])
        return apply(obs.reshape(-1, 50)).reshape(*obs.shape[:-1], 12)

    def run_updates(count, constant, anchor=0.0):
        state, rng = ppo.init_state(jax.random.key(0)), np.random.default_rng(0)
        for _ in range(count):
            obs = np.full((64, NUM_STEPS, 50), constant, np.float32)
            obs[..., 0] = rng.choice([-1, 1], (64, NUM_STEPS))
            mean, noise = act(state, obs), rng.standard_normal((64, NUM_STEPS, 12), np.float32)
            action = mean + np.exp(state.params.policy["log_deviation"]) * noise
            fell, reward = np.ones((64, NUM_STEPS), bool), -((action[..., 0] - obs[..., 0]) ** 2)
            weight = 0 * reward + anchor
            batch = RolloutBatch(obs, obs[..., :0], mean, noise, reward, fell, ~fell, weight)
            state, _ = ppo.update(state, batch, obs[:, -1], jax.random.key(1), False, 1.0)
        return state, obs[0], act(state, obs)[0]

    return run_updates


def test_kl_anchor_limits_the_distance_from_the_original_policy(walker):
    learner = GraphLearner(walker)
    run_updates = make_sign_trainer(learner, PpoConfig(learning_rate=3e-5), anchored=True)
    distances = []
    for anchor in (0.0, 10.0):
        _, obs, actions = run_updates(4, 0, anchor)
        distances.append(np.abs(actions - walker.network.run_sequence_in_runtime(obs)).mean())
    assert distances[1] < distances[0] / 3


def test_train_shaped_rewards_the_monitor_score_and_stops_at_the_time_limit(tmp_path):
    arguments = "train shaped --batch-lanes 64 --nominal --weight 2 --minutes 0.001 --json"
    with mock.patch("recaudit.train.trainer.time") as clock:
        clock.monotonic.side_effect = itertools.count()
        result = cli(*arguments.split(), "--out", tmp_path).json
    assert result["steps"] == ITERATION
    curve = np.genfromtxt(tmp_path / "curve.csv", delimiter=",", names=True)
    assert 1 < curve["reward_monitor"] <= 2
    assert load_policy(tmp_path).name == "humanoid-shaped"


def test_ppo_learns_a_toy_task_and_exports_the_policy(walker):
    learner = MlpLearner(walker)
    state, obs, actions = make_sign_trainer(learner, PpoConfig(), anchored=False)(15, 3)
    model = learner.export_onnx(state.params.policy["weights"], state.normalizer)
    [exported] = onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"obs": obs})
    np.testing.assert_allclose(exported, actions, atol=1e-4)
    np.testing.assert_allclose(exported[:, 0], obs[:, 0], atol=0.3)


def test_training_resumes_after_ctrl_c_to_the_same_weights(tmp_path):
    config = TrainConfig(steps=2 * ITERATION, batch_lanes=64)

    def raise_interrupt(task, done=0, total=0, note=""):
        if done == ITERATION:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train_walk(config, out=tmp_path / "resumed", progress=raise_interrupt)
    reported_steps = []
    train_walk(
        config,
        out=tmp_path / "resumed",
        progress=lambda task, done=0, *_: reported_steps.append(done),
    )
    assert [done // ITERATION for done in reported_steps if done] == [2]
    arguments = f"train walk --steps {config.steps} --batch-lanes 64 --json"
    whole = cli(*arguments.split(), "--out", tmp_path / "whole")
    assert whole.json["steps"] == config.steps
    assert (
        load_policy(tmp_path / "resumed").fingerprint == load_policy(tmp_path / "whole").fingerprint
    )
    assert len((tmp_path / "resumed" / "curve.csv").read_text().splitlines()) == 1 + 2


def test_recovery_episodes_start_from_fragile_snapshots_and_time_outs_are_not_falls(
    walker, fragile_audit
):
    fragile = load_fragile_snapshots([AuditFolder.open(fragile_audit)], 0.6)
    assert [has_fragile_snapshots(fragile_audit, below) for below in (0, 0.6)] == [False, True]
    task = make_recovery_task(make_fine_tuning_task(PushKind(), 0.0, 0.0), fragile)
    learner, rng = GraphLearner(walker), np.random.default_rng(0)
    runner = HostRunner(walker, GaussianActor(learner), Compute())
    env_states = task.sample_episodes(runner, rng, 64, 1.0)
    stored = env_states.step > 0
    assert stored.mean() > 0.7
    for env_state in (select_rows(env_states, row) for row in np.flatnonzero(stored)):
        [match] = np.flatnonzero(
            (fragile.env_state.physics.qvel == env_state.physics.qvel).all(axis=1)
        )
        np.testing.assert_array_equal(env_state.obs, fragile.env_state.obs[match])
        np.testing.assert_array_equal(env_state.actions, fragile.env_state.actions[match])

    params = ({"weights": learner.init_weights(None), "log_deviation": np.full(12, -9.0)}, None)
    standing = select_rows(env_states, np.resize(np.flatnonzero(~stored), 64)).with_end_step(3)
    _, batch, _ = Collector(runner, task, NUM_STEPS).collect_rollout(params, standing, rng, 1.0)
    assert batch.timed_out[:, 2].all()
    assert not batch.fell[:, :3].any()
    assert (batch.reward[:, 2] > 0).all()
    assert len(np.unique(batch.features[:, 3], axis=0)) > 32  # each was reset to a state of its own


def test_each_fine_tuning_episode_draws_its_own_conditions(walker, fragile_audit):
    fragile = load_fragile_snapshots([AuditFolder.open(fragile_audit)], 0.6)
    task = replace(
        make_recovery_task(make_fine_tuning_task(PushKind(), 0.0, 0.0), fragile),
        conditions=RANDOMIZED,
    )
    runner = HostRunner(walker, GaussianActor(GraphLearner(walker)), Compute())
    env_states = task.sample_episodes(runner, np.random.default_rng(0), 64, 1.0)
    for field in ("noise", "latency_s", "payload", "friction", "motor_strength"):
        values, (low, high) = getattr(env_states.domain_params, field), RANDOMIZED.get_range(field)
        assert (
            low
            <= values.min()
            < low + (high - low) / 4
            < high - (high - low) / 4
            < values.max()
            <= high
        )
    # A stored state's motors go on with its own target until the first delayed one arrives.
    np.testing.assert_array_equal(env_states.domain_params.targets[:, -1], env_states.target)


@mock.patch("recaudit.train.timestep._EPISODE_COUNT", 32)
def test_training_takes_longer_physics_steps_only_where_outcomes_are_preserved(walker, tmp_path):
    fine = load_policy(
        edited_copy(tmp_path / "p", "policy.toml", "[timing]", "[timing]\nphysics_s = 0.002")
    )
    assert select_training_timestep(walker, Compute(), PushKind(), 1.0) is walker
    assert select_training_timestep(fine, Compute(), PushKind(), 1.0).robot.substeps == 4
    assert (fine.robot.substeps, fine.robot.model.opt.timestep) == (10, 0.002)
    with mock.patch("recaudit.train.timestep._CANDIDATES", [(0.02, False)]):
        assert select_training_timestep(fine, Compute(), PushKind(), 3.0) is fine


def test_fine_tuning_changes_only_the_layers(walker, fragile_audit, tmp_path):
    config = RecoveryConfig(steps=ITERATION, batch_lanes=64, conditions=None)
    train_recovery([fragile_audit], config, initial=walker, out=tmp_path)
    tuned = load_policy(tmp_path)
    assert tuned.wiring == walker.wiring
    graphs = (policy.network.model.graph.initializer for policy in (walker, tuned))
    changed = {old.name for old, new in zip(*graphs, strict=True) if old != new}
    assert changed == set(walker.network.weights)
    assert all(name.startswith("gemm") for name in changed)
    # 32 Adam steps from `initial`, which is not the audited policy.
    for name, value in walker.network.weights.items():
        np.testing.assert_allclose(tuned.network.weights[name], value, atol=2 * 32 * 3e-5)
