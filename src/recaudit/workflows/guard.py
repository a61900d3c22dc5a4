"""The stages that train a guard, which `run` and `harden` share, and the guards that are reused."""

from pathlib import Path
from typing import Any, NamedTuple

from recaudit.audit.config import AuditConfig
from recaudit.audit.stage import run_audit
from recaudit.audit.summary import AuditResult
from recaudit.distill.stage import distill_monitor
from recaudit.env.conditions import RANDOMIZED
from recaudit.policy.directory import DESCRIPTION, Policy, load_policy
from recaudit.store.paths import get_bundled_path
from recaudit.store.runs import MANIFEST
from recaudit.workflows.workflow import Workflow


class GuardPaths(NamedTuple):
    monitor: Path
    recovery: Path


def collect_training_set(
    workflow: Workflow[Any], policy: Policy, audit: AuditResult, directory: Path, seed: int
) -> Path:
    """Audit `policy` at the sizes of `audit`, with one branch per snapshot, into `directory`."""
    # The monitor trains under noise and latency, or it would take them for a push on hardware.
    config = AuditConfig(
        snapshots=10,
        branches=1,
        training_snapshots=workflow.plan.training_snapshots,
        push=audit.push,
        probe=audit.probe,
        kind=workflow.config.kind,
        conditions=RANDOMIZED,
        seed=seed,
    )
    arguments = workflow.get_stage_arguments(directory / "training-set", "training set")
    return run_audit(policy, config, **arguments).path


def train_monitor(
    workflow: Workflow[Any], audit: AuditResult, directory: Path
) -> tuple[Path, Path]:
    """Return the training set and the monitor of the workflow's policy, both under `directory`."""
    seed = workflow.config.derive_seed(1)
    training_set = collect_training_set(workflow, workflow.policy, audit, directory, seed)
    monitor = distill_monitor(
        [audit.path, training_set],
        out=workflow.path / directory / "monitor",
        progress=workflow.budget.track_stage("distill"),
    )
    return training_set, monitor.path


def is_run_directory(path: Path) -> bool:
    """Return whether `path` is the output of a stage or workflow, and not a policy directory."""
    return (path / MANIFEST).is_file() and not (path / DESCRIPTION).is_file()


def find_bundled_guard(policy: Policy) -> GuardPaths | None:
    """Return the bundled guard if `policy` is the bundled walker."""
    if policy.fingerprint != load_policy().fingerprint:
        return None
    return GuardPaths(get_bundled_path("monitor"), get_bundled_path("recovery"))
