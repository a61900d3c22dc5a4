"""`train walk`, `train recovery` and `train shaped`. Each writes an ordinary policy directory."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from recaudit.engines.config import Compute
from recaudit.engines.factory import resolve_compute
from recaudit.env.protocol import PushKind
from recaudit.errors import RecauditError
from recaudit.guard.monitor import Monitor
from recaudit.policy.directory import (
    CRITIC,
    EnvSpec,
    Policy,
    PolicyLike,
    load_policy,
    read_env_spec,
)
from recaudit.policy.term_identity import have_different_terms
from recaudit.policy.terms import TermFunction
from recaudit.progress import Progress, ignore_progress
from recaudit.records.audit import open_audits
from recaudit.rollout.runner import HostRunner
from recaudit.scenarios.walking import measure_tracking_errors, run_walk_test
from recaudit.store.files import write_bytes
from recaudit.store.paths import get_bundled_path
from recaudit.store.runs import Run, begin_run
from recaudit.train import tasks
from recaudit.train.config import (
    FineTuneConfig,
    RecoveryConfig,
    ShapedConfig,
    TrainConfig,
)
from recaudit.train.curve import Curve, write_curve
from recaudit.train.learners import GraphLearner, MlpLearner
from recaudit.train.timestep import select_training_timestep
from recaudit.train.trainer import train_policy

CHECKPOINT = "checkpoint.npz"


@dataclass(frozen=True, kw_only=True)
class TrainResult:
    """The summary of a training run."""

    path: Path
    """The policy directory."""
    steps: int
    seconds: float
    """Training time, summed over all invocations."""
    tracking_error: float
    """m/s, over 64 commands."""
    walks: bool
    engine: str
    physics_s: float | None = None
    """The training timestep. The other fields are measured at the scene's own."""


def train_walk(
    config: TrainConfig = TrainConfig(),
    *,
    out: Path | str | None = None,
    compute: Compute = Compute(),
    progress: Progress = ignore_progress,
) -> TrainResult:
    """Train the bundled humanoid to walk, from scratch, with PPO and random pushes.

    The same call resumes an unfinished `out`, optimizer state included, and returns the stored
    result of a finished one.
    """
    env_spec = EnvSpec(*read_env_spec(get_bundled_path("walk.toml")))
    job = _Job("walk", "humanoid", env_spec, {"robot": env_spec.wiring})
    return job.run_training(lambda: tasks.make_walk_task(env_spec), config, out, compute, progress)


def train_recovery(
    audits: Sequence[Path | str],
    config: RecoveryConfig = RecoveryConfig(),
    *,
    initial: PolicyLike = None,
    terms: Mapping[str, TermFunction] | None = None,
    out: Path | str | None = None,
    compute: Compute = Compute(),
    progress: Progress = ignore_progress,
) -> TrainResult:
    """Fine-tune an audited policy from its fragile snapshots, rewarded for staying up.

    Args:
        audits: Audit directories of one policy. Training's pushes start at the first one's sizes.
        config: How long to train.
        initial: A recovery policy with the same graph to continue. Default: the audited policy.
        terms: The policy's custom observation terms, if it has any.
        out: The new policy directory. It resumes as in `train_walk`.
        compute: The engine.
        progress: Progress callback.
    """
    directories = open_audits(audits)
    first = directories[0]
    policy = load_policy(first.policy_path, terms)
    if have_different_terms(first.run.settings["policy"], policy.identity):
        raise RecauditError(
            f"{first.path} was audited with other custom term functions. Give the same --term, or "
            "audit the policy again with this one."
        )

    def make_task() -> tasks.Task:
        task = tasks.make_fine_tuning_task(first.kind, first.plan.push[1], first.plan.probe[1])
        fragile = tasks.load_fragile_snapshots(directories, config.fragile_below)
        return tasks.make_recovery_task(task, fragile)

    inputs = {"policy": policy.identity, "audits": [audit.run.digest for audit in directories]}
    start = policy if initial is None else load_policy(initial, terms)
    if start.wiring != policy.wiring:
        raise RecauditError(
            f"The initial policy {start.path} has another scene or policy.toml than {first.path} "
            "audited. Give a policy that was fine-tuned from the audited one."
        )
    if initial is not None:
        inputs["initial"] = start.identity
    job = _Job("recovery", f"{policy.name}-recovery", start, inputs)
    return job.run_training(make_task, config, out, compute, progress)


def train_shaped(
    policy: PolicyLike = None,
    monitor: Path | str | None = None,
    config: ShapedConfig = ShapedConfig(),
    *,
    out: Path | str | None = None,
    compute: Compute = Compute(),
    progress: Progress = ignore_progress,
) -> TrainResult:
    """Fine-tune a walker under hard pushes, with a reward proportional to its monitor's score.

    The result can learn to exploit that monitor, so audit it again and distill one of its own.

    Args:
        policy: Default: the bundled walker.
        monitor: Its monitor's directory. Default: the bundled monitor.
        config: How long to train, and the weight of the monitor's score.
        out: The new policy directory. It resumes as in `train_walk`.
        compute: The engine.
        progress: Progress callback.
    """
    walker, loaded_monitor = load_policy(policy), Monitor(monitor or get_bundled_path("monitor"))
    loaded_monitor.require_for(walker)
    settings = loaded_monitor.run.settings

    def make_task() -> tasks.Task:
        kind = PushKind(**settings["kind"])
        task = tasks.make_fine_tuning_task(kind, settings["push"][1], settings["probe"][1])
        return tasks.make_shaped_task(task, loaded_monitor.network, config.weight)

    name = f"{walker.name}-{'shaped' if config.weight else 'fine-tuned'}"
    inputs = {"policy": walker.identity, "monitor": loaded_monitor.fingerprint}
    job = _Job("shaped", name, walker, inputs)
    return job.run_training(make_task, config, out, compute, progress)


@dataclass(frozen=True)
class _Job:
    """One training run. It fine-tunes `env_spec` if that is a `Policy`, or else trains a new MLP."""

    kind: str
    name: str
    env_spec: EnvSpec
    inputs: Mapping[str, Any]
    """Settings that the result depends on, in addition to the config."""

    def run_training(
        self,
        make_task: Callable[[], tasks.Task],
        config: TrainConfig,
        out: Path | str | None,
        compute: Compute,
        progress: Progress,
    ) -> TrainResult:
        """Train into `out`, or return its stored result without calling `make_task`."""
        spec = self.env_spec
        learner = GraphLearner(spec) if isinstance(spec, Policy) else MlpLearner(spec)
        compute = resolve_compute(compute, spec.robot.model)
        settings = {**asdict(config), **self.inputs, "engine": compute.engine}
        with begin_run(out, self.kind, settings, self.name) as run:
            if run.finished:
                return run.read_result(TrainResult)
            task, checkpoint = make_task(), run.path / CHECKPOINT
            if isinstance(spec, Policy) and isinstance(config, FineTuneConfig):
                task = replace(task, conditions=config.conditions)
                if config.coarse:
                    progress("Choosing the physics step")
                    spec = select_training_timestep(spec, compute, task.kind, task.max_push)
            output = train_policy(spec, learner, task, config, compute, checkpoint, progress)
            write_bytes(run.path / CRITIC, output.critic.SerializeToString())
            self.env_spec.save_with(output.policy, run.path, self.name)
            return finish_training(run, spec, output.curve, compute, progress)


def finish_training(
    run: Run, simulated: EnvSpec, curve: Curve, compute: Compute, progress: Progress
) -> TrainResult:
    """Measure the policy that `run` holds, and write the summary. It trained on `simulated`."""
    progress("Measuring the walk")
    write_curve(run.path, curve)
    runner = HostRunner.from_policy(load_policy(run.path, simulated.terms), compute)
    summary = {
        "steps": int(curve["steps"][-1]),
        "seconds": float(curve["seconds"][-1]),
        "tracking_error": float(measure_tracking_errors(runner).mean()),
        "walks": run_walk_test(runner).walks,
        "engine": compute.engine,
        "physics_s": simulated.robot.control_s / simulated.robot.substeps,
    }
    run.write_summary(summary)
    (run.path / CHECKPOINT).unlink()
    return run.read_result(TrainResult)
