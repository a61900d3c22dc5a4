"""The steps that both workflows share: validation, planning, `check` and the report."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from recaudit.check.stage import check_policy
from recaudit.engines.config import Compute
from recaudit.engines.factory import resolve_compute
from recaudit.errors import RecauditError
from recaudit.export.assembly import GraphAssembly
from recaudit.policy.directory import Policy
from recaudit.progress import Progress
from recaudit.report.output import PAGE_FILE
from recaudit.report.stage import write_report
from recaudit.rollout.runner import HostRunner
from recaudit.scenarios.inspection import require_passing
from recaudit.store.files import write_json
from recaudit.store.runs import begin_run
from recaudit.train.learners import require_trainable
from recaudit.workflows.budget import BudgetTracker, measure_steps_per_second
from recaudit.workflows.config import RunConfig
from recaudit.workflows.plans import Plan

if TYPE_CHECKING:
    from _typeshed import DataclassInstance

_CHECK_FILE = "check.json"


@dataclass(frozen=True)
class Workflow[Config: RunConfig](ABC):
    """A planned workflow in its run directory `path`. Subclasses define the stages."""

    path: Path
    policy: Policy
    config: Config
    plan: Plan
    compute: Compute
    budget: BudgetTracker
    findings: tuple[str, ...]
    """The findings of `check`."""

    @abstractmethod
    def run_stages(self) -> DataclassInstance:
        """Run or resume every stage, and return the summary."""

    def get_stage_arguments(self, directory: Path | str, label: str) -> dict[str, Any]:
        """Return `out`, `compute` and `progress` for a stage that writes to `path / directory`."""
        progress = self.budget.track_stage(label)
        return {"out": self.path / directory, "compute": self.compute, "progress": progress}

    @classmethod
    def run_to_completion(
        cls,
        kind: str,
        planner: Callable[[Policy, Config, float], Plan],
        policy: Policy,
        config: Config,
        out: Path | str | None,
        compute: Compute,
        progress: Progress,
        planned: Callable[[Plan], None],
        inputs: Mapping[str, str] = {},
        **fields: Any,
    ) -> Path:
        """Start or resume the workflow in `out`, write its report, and return its directory.

        `inputs` are further settings that the result depends on, and `fields` those of a subclass.
        """
        require_supported_network(policy)
        compute = resolve_compute(compute, policy.robot.model)
        settings = {"policy": policy.identity, **asdict(config), **inputs, "engine": compute.engine}

        def make_plan() -> Plan:
            return planner(policy, config, benchmark_policy(policy, config, compute, progress))

        with begin_run(out, kind, settings, policy.name) as run:
            if not run.finished:
                budget = BudgetTracker(run.path, config.budget_minutes, progress)
                plan = budget.load_or_compute("plan", Plan, make_plan)
                planned(plan)
                check = partial(_run_check, run.path, policy, compute, budget.track_stage("check"))
                findings = budget.load_or_compute("findings", tuple[str, ...], check)
                workflow = cls(run.path, policy, config, plan, compute, budget, findings, **fields)
                run.write_summary(asdict(workflow.run_stages()))
            if not (run.path / "report" / PAGE_FILE).is_file():
                progress("Writing the report")
                write_report(run.path)
            return run.path


def require_supported_network(policy: Policy) -> None:
    """Raise `RecauditError` for a policy that `check` accepts and training or export would not."""
    require_trainable(policy)
    if not policy.network.weights:
        raise RecauditError(
            f"'{policy.name}' cannot be fine-tuned: no layer of its network has weights among the "
            "graph's initializers. Export it with its parameters as initializers."
        )
    # The export comes last, so its refusals, such as a failed opset conversion, are raised here.
    graph = GraphAssembly([policy.network], dynamic_batch=False)
    graph.embed_network(policy.network, "policy", "obs", "state")


def benchmark_policy(
    policy: Policy, config: RunConfig, compute: Compute, progress: Progress
) -> float:
    """Return the control steps per second of `policy`. Raise `RecauditError` if it fails `check`."""
    progress("Timing the simulation")
    runner = HostRunner.from_policy(policy, compute, config.kind)
    require_passing(policy, runner)
    return measure_steps_per_second(runner)


def _run_check(
    directory: Path, policy: Policy, compute: Compute, progress: Progress
) -> tuple[str, ...]:
    """Write the summary of `check` to check.json in `directory`, and return its findings."""
    result = check_policy(policy, compute=compute, progress=progress)
    if not result.passed:
        raise RecauditError(
            f"'{policy.name}' fails its check. Run `recaudit check` on it to see why."
        )
    write_json(directory / _CHECK_FILE, result.summary())
    return tuple(result.findings)
