"""The training loop, with checkpoints that resume bit for bit."""

import time
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import onnx

from recaudit.engines.config import Compute
from recaudit.env.state import EnvState
from recaudit.errors import RecauditError
from recaudit.policy.directory import EnvSpec
from recaudit.progress import Progress
from recaudit.rollout.runner import HostRunner
from recaudit.store.files import read_arrays, write_arrays
from recaudit.store.keys import flatten_tree, unflatten_tree
from recaudit.train.collect import Collector
from recaudit.train.config import FINE_TUNING_PPO, PpoConfig, TrainConfig
from recaudit.train.curve import Curve, append_curve_row, extract_curve
from recaudit.train.learners import GaussianActor, GraphLearner, Learner
from recaudit.train.ppo import Ppo, TrainState
from recaudit.train.tasks import Task

CHECKPOINT_EVERY_S = 15.0
_FALLS_PER_PUSH, _CURRICULUM_STEPS = (0.25, 0.42), (7e6, 9e6)
"""The curriculum scales pushes until this fraction of them causes a fall. The target rises between
these step counts, by which the policy survives the audit's own sizes."""


class _Checkpoint(NamedTuple):
    train_state: TrainState
    env_states: EnvState
    strength: Any
    curve: Curve


class TrainOutput(NamedTuple):
    policy: onnx.ModelProto
    critic: onnx.ModelProto
    curve: Curve


def _restore_checkpoint(initial: _Checkpoint, path: Path) -> _Checkpoint:
    """Return the checkpoint at `path`, or `initial` if it is missing or damaged."""
    try:
        arrays = read_arrays(path)
    except RecauditError:
        return initial
    if not any(key.startswith("learning.") for key in arrays):
        return initial
    return unflatten_tree(initial._replace(curve=extract_curve(arrays)), arrays)


def train_policy(
    env_spec: EnvSpec,
    learner: Learner,
    task: Task,
    config: TrainConfig,
    compute: Compute,
    checkpoint: Path,
    progress: Progress,
) -> TrainOutput:
    """Run PPO for `config.steps`. Resume from `checkpoint`, and save it on any exit."""
    progress("Compiling")
    ppo_config = FINE_TUNING_PPO if isinstance(learner, GraphLearner) else PpoConfig()
    runner = HostRunner(env_spec, GaussianActor(learner), compute, task.kind)
    collector = Collector(runner, task, ppo_config.num_steps_per_env)
    rng = np.random.default_rng(config.seed)
    envs = task.sample_episodes(runner, rng, config.batch_lanes, 1.0)
    # Staggered, or every first episode would time out in the same iteration.
    envs = envs.with_end_step(rng.integers(envs.step + 1, envs.end_step + 1))
    feature_size = collector.compute_features(envs).shape[1]
    ppo = Ppo(learner, ppo_config, env_spec.observer.size, feature_size, anchored=task.anchor > 0)
    train_state, strength = ppo.init_state(jax.random.key(config.seed)), 1.0
    state = _restore_checkpoint(_Checkpoint(train_state, envs, strength, {}), checkpoint)

    batch_steps = config.batch_lanes * ppo_config.num_steps_per_env
    iterations = -(-config.steps // batch_steps)
    saved_at = time.monotonic()
    started_at = saved_at - float(state.curve.get("seconds", [0.0])[-1])
    limit_s = 60 * (config.minutes or np.inf)
    try:
        for iteration in range(len(state.curve.get("steps", [])), iterations):
            fraction = max(iteration / iterations, (time.monotonic() - started_at) / limit_s)
            if fraction >= 1 and iteration:
                break
            rng = np.random.default_rng([config.seed, iteration + 1])
            train_state, envs, strength, curve = state
            params = train_state.params.policy, train_state.normalizer
            envs, batch, row = collector.collect_rollout(params, envs, rng, float(strength))
            key, features = jax.random.key(rng.integers(2**31)), collector.compute_features(envs)
            # Smaller final updates reduce the variance of the exported policy.
            decay = float(np.interp(fraction, (0.7, 1.0), (1.0, 0.1)))
            critic_only = iteration < ppo_config.critic_warmup_iterations
            train_state, kl = ppo.update(train_state, batch, features, key, critic_only, decay)
            row |= {
                "steps": (iteration + 1) * batch_steps,
                "kl": float(kl),
                "learning_rate": float(train_state.learning_rate),
                "deviation": float(np.exp(train_state.params.policy["log_deviation"]).mean()),
                "strength": float(strength),
                "seconds": time.monotonic() - started_at,
            }
            target = np.interp(row["steps"], _CURRICULUM_STEPS, _FALLS_PER_PUSH)
            growth = np.exp(0.1 * (target - min(row["falls_per_push"], 2 * target)))
            strength = np.clip(strength * growth, 1.0, task.max_strength)
            # One assignment, so that KeyboardInterrupt cannot leave a partial state.
            state = _Checkpoint(train_state, envs, strength, append_curve_row(curve, row))
            note = f"reward {row['reward']:.2f}, {row['falls_per_minute']:.1f} falls/min"
            steps_in_limit = row["steps"] * max(limit_s / row["seconds"], 1)
            progress("Training", row["steps"], min(iterations * batch_steps, steps_in_limit), note)
            if time.monotonic() - saved_at > CHECKPOINT_EVERY_S:
                write_arrays(checkpoint, flatten_tree(state))
                saved_at = time.monotonic()
    finally:
        write_arrays(checkpoint, flatten_tree(state))
    train_state = state.train_state
    policy = learner.export_onnx(train_state.params.policy["weights"], train_state.normalizer)
    return TrainOutput(policy, ppo.export_critic(train_state), state.curve)
