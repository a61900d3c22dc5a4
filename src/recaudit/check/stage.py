"""`recaudit check`: test that a policy is configured as it was trained."""

from dataclasses import asdict, dataclass
from os import PathLike
from pathlib import Path
from typing import Any

from recaudit.check.controller_compare import ControllerComparison, compare_controller
from recaudit.check.trace import read_trace
from recaudit.check.trace_causes import Difference
from recaudit.check.trace_compare import TraceComparison, compare_trace
from recaudit.engines.config import Compute
from recaudit.env.protocol import check_command, check_seed
from recaudit.errors import RecauditError
from recaudit.policy.controller import ControllerPolicy
from recaudit.policy.directory import PolicyLike, load_policy
from recaudit.policy.layout import JointRow, TermRow, make_joint_rows, make_term_rows
from recaudit.progress import Progress, ignore_progress
from recaudit.rollout.runner import HostRunner
from recaudit.scenarios.inspection import ACTION_TOLERANCE, collect_static_findings, inspect_policy
from recaudit.scenarios.walking import WalkTest, measure_tracking_errors


@dataclass(frozen=True, kw_only=True)
class CheckResult:
    """The result of `check_policy`."""

    policy: str
    engine: str
    observation: list[TermRow]
    joints: list[JointRow]
    walk: WalkTest
    tracking_error: float | None
    """m/s, the mean over commands from the policy's ranges. None if it does not walk."""
    network_error: float | None
    """The largest error between JAX and ONNX Runtime. None if only one of them runs the network."""
    findings: list[str]
    """Obstacles, weak command axes, and disagreements between the files. None affects `passed`."""
    trace: TraceComparison | None
    controller: ControllerComparison | None = None

    @property
    def differences(self) -> list[Difference]:
        """The differences from the trace and from the controller class."""
        return [each for part in (self.trace, self.controller) if part for each in part.differences]

    @property
    def network_agrees(self) -> bool:
        return self.network_error is None or self.network_error <= ACTION_TOLERANCE

    @property
    def passed(self) -> bool:
        """True if the policy walks, matches ONNX Runtime, and has no `differences`."""
        return self.walk.walks and self.network_agrees and not self.differences

    def summary(self) -> dict[str, Any]:
        """Return the JSON object that `--json` prints."""
        fields = asdict(self)
        trace = fields.pop("trace") or {}
        errors = ("max_obs_error", "max_action_error", "max_ctrl_error", "step_error_rad")
        return {
            "passed": self.passed,
            "walks": self.walk.walks,
            **{key: trace.get(key) for key in errors},
            "differences": [asdict(each) for each in self.differences],
            **fields,
            "walk": fields["walk"] | {"status": self.walk.status.name.lower()},
            "findings": self.findings + trace.get("notes", []),
        }


def check_policy(
    policy: PolicyLike = None,
    *,
    trace: str | PathLike[str] | None = None,
    controller: str | None = None,
    command: tuple[float, float, float] | None = None,
    seed: int = 0,
    compute: Compute = Compute(),
    progress: Progress = ignore_progress,
) -> CheckResult:
    """Test each command axis without pushes, inspect the scene, and compare with a trace.

    Args:
        policy: A policy directory, or a policy loaded with its custom terms. Default: the bundled
            walker.
        trace: An `.npz` file from your own loop, with a row per control step from the start of an
            episode: `qpos`, `qvel`, `obs`, `action`, and optionally `ctrl` and `command`.
        controller: `FILE.py:CLASS`. A policy with a network is compared with this class. Without
            a network, the class itself is checked.
        command: The command of a trace that holds none. Default: read from its observations.
        seed: Seeds the commands of the tracking measurement.
        compute: The engine that walks the policy.
        progress: Receives progress messages.

    Raises:
        RecauditError: If the directory or the trace cannot be read, or they do not fit together.
            A policy that falls or differs from the trace raises nothing: see `passed`.
    """
    check_seed(seed)
    check_command(command)
    if command is not None and trace is None:
        raise RecauditError("--command sets the command of a trace, so it requires --trace.")
    loaded, comparison, equivalence = load_policy(policy), None, None
    if isinstance(loaded, ControllerPolicy):
        loaded = load_policy(loaded, controller=controller)
    elif controller is not None:
        progress("Comparing with the controller")
        equivalence = compare_controller(loaded, load_policy(loaded, controller=controller))
    if trace is not None:
        _ = loaded.network  # a controller class has no observations to compare
        progress("Comparing with the trace")
        comparison = compare_trace(loaded, read_trace(Path(trace), loaded, command))
    progress("Compiling and walking")
    runner = HostRunner.from_policy(loaded, compute)
    inspection = inspect_policy(loaded, runner)
    walk, tracking = inspection.walk, None
    if walk.walks:
        progress("Measuring tracking")
        tracking = float(measure_tracking_errors(runner, seed).mean())
    return CheckResult(
        policy=loaded.name,
        engine=runner.compute.engine,
        observation=make_term_rows(loaded),
        joints=[] if isinstance(loaded, ControllerPolicy) else make_joint_rows(loaded.robot),
        walk=walk,
        tracking_error=tracking,
        network_error=inspection.network_error,
        findings=[*collect_static_findings(loaded), *inspection.findings],
        trace=comparison,
        controller=equivalence,
    )
