"""`recaudit harden`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path

from recaudit.audit.config import AuditConfig
from recaudit.audit.stage import run_audit
from recaudit.audit.summary import AuditResult
from recaudit.engines.config import Compute
from recaudit.env.protocol import PushKind, Sizes
from recaudit.errors import RecauditError
from recaudit.evaluate.compare import compare_policies
from recaudit.evaluate.comparison import Comparison
from recaudit.evaluate.config import CompareConfig
from recaudit.guard.monitor import Monitor
from recaudit.policy.directory import Policy, PolicyLike, load_policy
from recaudit.policy.terms import TermFunction
from recaudit.progress import Progress, ignore_progress
from recaudit.rollout.runner import HostRunner
from recaudit.scenarios.walking import get_command_count
from recaudit.stats import Rate
from recaudit.store.runs import open_run
from recaudit.train.config import RecoveryConfig, StudentConfig
from recaudit.train.stage import train_recovery
from recaudit.train.student import train_student
from recaudit.train.tasks import has_fragile_snapshots
from recaudit.workflows.config import HardenConfig
from recaudit.workflows.guard import (
    GuardPaths,
    collect_training_set,
    find_bundled_guard,
    is_run_directory,
    train_monitor,
)
from recaudit.workflows.plans import (
    MAX_STUDENT_STEPS,
    MAX_TEACHER_STEPS,
    TEACHER_FRACTION,
    Plan,
    estimate_min_round_s,
    plan_harden,
)
from recaudit.workflows.rounds import (
    Round,
    TrackingTest,
    format_verdict,
    get_rejection_reason,
    has_converged,
    select_best_round,
)
from recaudit.workflows.workflow import Workflow


@dataclass(frozen=True, kw_only=True)
class HardenResult:
    """`path` is a policy directory: the best round if `improved`, and otherwise the original."""

    path: Path
    policy: str
    improved: bool
    verdict: str
    best_round: int
    rounds: tuple[Round, ...]
    stopped_by: str
    """`gain` or `budget`."""
    push: Sizes
    probe: Sizes
    unit: str
    gain: float | None
    """The best round's survival minus the original's, on fresh episodes. None if round 0 was best."""
    gain_interval: tuple[float, float] | None
    p_value: float | None
    findings: tuple[str, ...]
    """The findings of `check`."""
    seconds: float
    """The total over all invocations."""

    @property
    def judgement(self) -> Comparison | None:
        """Return the comparison of the original (A) and the best round (B) on fresh episodes."""
        return (
            open_run(self.path / "judgement").read_result(Comparison) if self.best_round else None
        )


def harden_policy(
    policy: PolicyLike = None,
    config: HardenConfig = HardenConfig(),
    *,
    terms: Mapping[str, TermFunction] | None = None,
    out: Path | str | None = None,
    compute: Compute = Compute(),
    progress: Progress = ignore_progress,
    planned: Callable[[Plan], None] = lambda plan: None,
) -> HardenResult:
    """Train or reuse a guard, distill it into the policy's own network, audit that, and repeat.

    `policy` may be a finished `run` directory, which gives the policy, its guard and the default
    pushes. `terms` has the custom observation terms of a policy that is given as a path. The other
    arguments and the errors are those of `run_pipeline`. The result keeps the policy's inputs and
    outputs, and is never worse than the original: see `improved` and `verdict`.
    """
    guard: GuardPaths | None
    if policy is None or isinstance(policy, Policy) or not is_run_directory(Path(policy)):
        walker, inputs = load_policy(policy, terms), {}
        guard = find_bundled_guard(walker)
    else:
        evaluation = open_run(open_run(Path(policy), "run").path / "evaluation")
        walker = load_policy(evaluation.path / "walker", terms)
        guard = GuardPaths(evaluation.path / "monitor", evaluation.path / "recovery")
        (monitor := Monitor(guard.monitor)).require_for(walker)
        config, inputs = _inherit_pushes(config, monitor), {"guard": evaluation.digest}
    planner = partial(plan_harden, has_guard=guard is not None)
    path = _HardenWorkflow.run_to_completion(
        "harden", planner, walker, config, out, compute, progress, planned, inputs, guard=guard
    )
    return open_run(path).read_result(HardenResult)


def _inherit_pushes(config: HardenConfig, monitor: Monitor) -> HardenConfig:
    """Return `config` with the push kind and sizes of `monitor`, unless it sets another kind."""
    settings = monitor.run.settings
    if config.kind not in (PushKind(), kind := PushKind(**settings["kind"])):
        return config
    push, probe = (getattr(config, key) or tuple(settings[key]) for key in ("push", "probe"))
    return replace(config, kind=kind, push=push, probe=probe)


@dataclass(frozen=True)
class _HardenWorkflow(Workflow[HardenConfig]):
    guard: GuardPaths | None
    """The teacher of round 1. If None, that round trains one."""

    def run_stages(self) -> HardenResult:
        if "student" not in self.plan.seconds:
            raise RecauditError(
                f"{self.path} is an unfinished `harden` of an earlier release, whose rounds this "
                "release cannot continue. Delete it, or choose another --out."
            )
        original = self.policy
        baseline = self._audit_round(0, original, self.config.push, self.config.probe)
        rounds = [
            Round(
                number=0,
                training_steps=0,
                recoverability=baseline.recoverability,
                tracking_error=self._tracking.original_error,
                walks=True,
                keeps_tracking=True,
            )
        ]
        guard = self.guard
        # A round that does not walk cannot be audited, so the next would have no fragile states.
        while rounds[-1].walks and not has_converged(rounds) and self._has_time_for(len(rounds)):
            number, teacher_steps = len(rounds), 0
            if guard is None or number > 1:
                guard, teacher_steps = self._train_teacher(number, guard, baseline)
            rounds.append(self._train_student(number, guard, baseline, teacher_steps))

        best = select_best_round(rounds)
        comparison = self._compare_round(best.number, baseline) if best.number else None
        rejection = get_rejection_reason(comparison, self.config.tracking_margin)
        selected = original if rejection else self._load_round_policy(best.number)
        selected.save_with(selected.network.model, self.path, selected.name)
        return HardenResult(
            path=self.path,
            policy=original.name,
            improved=rejection is None,
            verdict=format_verdict(comparison, rejection),
            best_round=best.number,
            rounds=tuple(rounds),
            stopped_by="gain" if has_converged(rounds) or not rounds[-1].walks else "budget",
            push=baseline.push,
            probe=baseline.probe,
            unit=baseline.unit,
            gain=None if comparison is None else comparison.gain,
            gain_interval=None if comparison is None else comparison.gain_interval,
            p_value=None if comparison is None else comparison.p_value,
            findings=self.findings,
            seconds=self.budget.elapsed_s,
        )

    @cached_property
    def _tracking(self) -> TrackingTest:
        runner, config = HostRunner.from_policy(self.policy, self.compute), self.config
        # The second seed is the final comparison's, so that a marginal checkpoint is skipped.
        seeds, count = (config.seed, config.derive_seed(-1)), get_command_count(self.plan.episodes)
        return TrackingTest(runner, seeds, count, config.tracking_margin)

    def _has_time_for(self, number: int) -> bool:
        return number == 1 or self.budget.load_or_compute(
            f"run round {number}",
            bool,
            lambda: self.budget.remaining_s > estimate_min_round_s(self.plan),
        )

    def _allocate_minutes(self, name: str, fraction: float, *stages: str) -> float:
        """Return `fraction` of the time that remains after the fixed costs of `stages`."""
        reserved_s = sum(self.plan.seconds[each] for each in (*stages, "student", "audit", "judge"))
        # An overrun of the earlier stages must not leave the training without time.
        seconds = max(self.budget.remaining_s - reserved_s, self.plan.seconds["train"] / 10)
        return self.budget.load_or_compute(
            f"{name} minutes", float, lambda: fraction * seconds / 60
        )

    def _train_teacher(
        self, number: int, previous: GuardPaths | None, baseline: AuditResult
    ) -> tuple[GuardPaths, int]:
        """Train a guard, or continue `previous` on the last student's fragile states.

        Return the guard and the number of training steps.
        """
        directory, seed = Path(f"rounds/{number}"), self.config.derive_seed(number)
        if previous is None:
            training_set, monitor = train_monitor(self, baseline, directory)
        else:
            student, monitor = self._load_round_policy(number - 1), previous.monitor
            training_set = collect_training_set(self, student, baseline, directory, seed)
            if not has_fragile_snapshots(training_set, RecoveryConfig().fragile_below):
                return previous, 0
        minutes = self._allocate_minutes(f"teacher {number}", TEACHER_FRACTION, "teacher")
        recovery = train_recovery(
            [training_set],
            RecoveryConfig(steps=MAX_TEACHER_STEPS, minutes=minutes, seed=seed),
            initial=previous and previous.recovery,
            terms=self.policy.terms,
            **self.get_stage_arguments(directory / "recovery", f"round {number}, teacher"),
        )
        return GuardPaths(monitor, recovery.path), recovery.steps

    def _train_student(
        self, number: int, guard: GuardPaths, baseline: AuditResult, teacher_steps: int
    ) -> Round:
        """Distill `guard`, and audit the student under the sizes of `baseline`."""
        minutes, seed = (
            self._allocate_minutes(f"student {number}", 1.0),
            self.config.derive_seed(number),
        )
        trained = train_student(
            self.policy,
            load_policy(guard.recovery, self.policy.terms),
            Monitor(guard.monitor),
            baseline.path,
            StudentConfig(steps=MAX_STUDENT_STEPS, minutes=minutes, seed=seed),
            initial=self._load_round_policy(number - 1) if number > 1 else None,
            keeps_tracking=lambda runner: self._tracking.evaluate_runner(runner).passed,
            **self.get_stage_arguments(f"rounds/{number}/policy", f"round {number}, student"),
        )
        student, recoverability = self._load_round_policy(number), Rate(0.0, 0, 0, (0.0, 1.0))
        if trained.walks:
            audit = self._audit_round(number, student, baseline.push, baseline.probe)
            recoverability = audit.recoverability
        tracking = self._tracking.evaluate_runner(HostRunner.from_policy(student, self.compute))
        return Round(
            number=number,
            training_steps=teacher_steps + trained.steps,
            teacher_steps=teacher_steps,
            recoverability=recoverability,
            tracking_error=tracking.planar_error,
            walks=trained.walks,
            keeps_tracking=tracking.passed,
        )

    def _audit_round(
        self, number: int, policy: Policy, push: Sizes | None, probe: Sizes | None
    ) -> AuditResult:
        """Audit `policy` with the same seed in every round, so that the rounds are paired."""
        config = AuditConfig(
            snapshots=self.plan.snapshots,
            branches=2,
            push=push,
            probe=probe,
            kind=self.config.kind,
            seed=self.config.seed,
        )
        arguments = self.get_stage_arguments(f"rounds/{number}/audit", f"round {number}")
        return run_audit(policy, config, **arguments)

    def _compare_round(self, number: int, baseline: AuditResult) -> Comparison:
        config = CompareConfig(
            episodes=self.plan.episodes,
            push=baseline.push,
            probe=baseline.probe,
            kind=self.config.kind,
            across_conditions=self.plan.across_conditions,
            seed=self.config.derive_seed(-1),
        )
        arguments = self.get_stage_arguments("judgement", "judgement")
        return compare_policies(self.policy, self._load_round_policy(number), config, **arguments)

    def _load_round_policy(self, number: int) -> Policy:
        return load_policy(self.path / f"rounds/{number}/policy", self.policy.terms)
