"""`recaudit run`."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from recaudit.audit.config import AuditConfig
from recaudit.audit.stage import run_audit
from recaudit.engines.config import Compute
from recaudit.evaluate.config import SwitchConfig
from recaudit.evaluate.results import Configuration, SwitchResult
from recaudit.evaluate.switch import switch_eval
from recaudit.export.stage import export_runs
from recaudit.policy.directory import PolicyLike, load_policy
from recaudit.progress import Progress, ignore_progress
from recaudit.store.runs import open_run
from recaudit.train.config import RecoveryConfig
from recaudit.train.stage import train_recovery
from recaudit.workflows.config import RunConfig
from recaudit.workflows.guard import train_monitor
from recaudit.workflows.plans import MAX_TRAINING_STEPS, Plan, plan_run
from recaudit.workflows.workflow import Workflow, benchmark_policy, require_supported_network


@dataclass(frozen=True, kw_only=True)
class RunResult:
    """The evaluation of a policy's guard. Each stage has a subdirectory of `path`."""

    path: Path
    policy: str
    configurations: dict[str, Configuration]
    """As in `switch-eval`."""
    training_steps: int
    findings: tuple[str, ...]
    """The findings of `check`."""
    seconds: float
    """The total over all invocations."""

    @property
    def evaluation(self) -> SwitchResult:
        return open_run(self.path / "evaluation").read_result(SwitchResult)


def estimate_run(
    policy: PolicyLike = None,
    config: RunConfig = RunConfig(),
    *,
    compute: Compute = Compute(),
    progress: Progress = ignore_progress,
) -> Plan:
    """Benchmark the simulation and return the plan of `run_pipeline`, without writing a run."""
    loaded = load_policy(policy)
    require_supported_network(loaded)
    return plan_run(loaded, config, benchmark_policy(loaded, config, compute, progress))


def run_pipeline(
    policy: PolicyLike = None,
    config: RunConfig = RunConfig(),
    *,
    out: Path | str | None = None,
    compute: Compute = Compute(),
    progress: Progress = ignore_progress,
    planned: Callable[[Plan], None] = lambda plan: None,
) -> RunResult:
    """Check, calibrate, audit, distill, train a recovery policy, evaluate, export and report.

    Args:
        policy: A policy that runs in JAX, or its directory. Default: the bundled walker.
        config: The time budget and the pushes.
        out: The output directory. The same call resumes at the interrupted stage.
        compute: The engine.
        progress: Called with the progress of each stage.
        planned: Called with the plan, before the first long stage.

    Raises:
        RecauditError: For a policy that fails `check` or cannot be fine-tuned, or a budget that
            is too short for the smallest plan.
    """
    path = _GuardWorkflow.run_to_completion(
        "run", plan_run, load_policy(policy), config, out, compute, progress, planned
    )
    return open_run(path).read_result(RunResult)


class _GuardWorkflow(Workflow[RunConfig]):
    def run_stages(self) -> RunResult:
        path, policy, config, plan = self.path, self.policy, self.config, self.plan
        audit_config = AuditConfig(
            snapshots=plan.snapshots,
            push=config.push,
            probe=config.probe,
            kind=config.kind,
            seed=config.seed,
        )
        audit = run_audit(policy, audit_config, **self.get_stage_arguments("audit", "audit"))
        training_set, monitor = train_monitor(self, audit, Path())

        stages = ("train recovery", "switch-eval", "export and report")
        reserved_s = sum(plan.seconds[stage] for stage in stages) - plan.learning_s
        minutes = self.budget.load_or_compute(
            "training minutes", float, lambda: max(self.budget.remaining_s - reserved_s, 1.0) / 60
        )
        recovery_config = RecoveryConfig(
            steps=MAX_TRAINING_STEPS, minutes=minutes, seed=config.seed
        )
        arguments = self.get_stage_arguments("recovery", "train recovery")
        recovery = train_recovery([training_set], recovery_config, terms=policy.terms, **arguments)
        experiments = ("conditions",) * plan.across_conditions
        evaluation = switch_eval(
            policy,
            SwitchConfig(episodes=plan.episodes, experiments=experiments, seed=config.seed),
            monitor=monitor,
            recovery=recovery.path,
            use_bundled=False,
            **self.get_stage_arguments("evaluation", "switch-eval"),
        )
        if not (path / "export").is_dir():
            export_runs([evaluation.path, audit.path], out=path / "export")
        return RunResult(
            path=path,
            policy=policy.name,
            configurations=evaluation.configurations,
            training_steps=recovery.steps,
            findings=self.findings,
            seconds=self.budget.elapsed_s,
        )
