"""The part of `check` that needs no trace, which audits and workflows run too."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass

import numpy as np
from pydantic import TypeAdapter

from recaudit.errors import RecauditError
from recaudit.policy.controller import ControllerPolicy
from recaudit.policy.directory import Policy
from recaudit.policy.layout import make_joint_rows
from recaudit.policy.mirror_findings import find_asymmetries
from recaudit.policy.scene_findings import find_metadata_conflicts, find_scene_conflicts
from recaudit.rollout.runner import HostRunner
from recaudit.scenarios.steering import plan_sweeps
from recaudit.scenarios.walking import WalkTest, run_walk_test, select_further_values
from recaudit.store.cache import load_or_compute

ACTION_TOLERANCE = 1e-3

_CACHE_FILE = "inspection.json"
_SAMPLE_S = 2.0
"""The duration of the walk whose observations compare the network with ONNX Runtime."""


@dataclass(frozen=True, kw_only=True)
class Inspection:
    """The results that need a simulation."""

    walk: WalkTest
    network_error: float | None
    """The maximum action difference between JAX and ONNX Runtime. None if only one of them runs the network."""
    findings: tuple[str, ...]

    @property
    def network_agrees(self) -> bool:
        return self.network_error is None or self.network_error <= ACTION_TOLERANCE


def collect_static_findings(policy: Policy) -> list[str]:
    """Return the findings about the scene, the description and the network's metadata."""
    if isinstance(policy, ControllerPolicy):
        return list(policy.robot.findings)
    joints = make_joint_rows(policy.robot)
    return [
        *policy.robot.findings,
        *policy.input_findings,
        *find_scene_conflicts(policy),
        *find_metadata_conflicts(policy.network.metadata, joints),
        *find_asymmetries(policy.robot, joints),
    ]


def inspect_policy(policy: Policy, runner: HostRunner) -> Inspection:
    """Run the walk test, and compare the network in JAX and ONNX Runtime."""
    walk, network_error = run_walk_test(runner), None
    findings = list(walk.findings)
    if isinstance(policy, ControllerPolicy):
        return Inspection(walk=walk, network_error=None, findings=walk.findings)
    if policy.network.unsupported:
        findings.append(
            f"The network's {policy.network.unsupported} node does not run in JAX. It runs through "
            "ONNX Runtime, so it can be audited but not fine-tuned."
        )
    else:
        try:
            network_error = _measure_network_error(policy, runner)
        except RecauditError as error:
            findings.append(f"The comparison with ONNX Runtime failed. {error}")
    return Inspection(walk=walk, network_error=network_error, findings=tuple(findings))


def require_passing(
    policy: Policy,
    runner: HostRunner,
    command: tuple[float, float, float] | None = None,
    command_values: Mapping[str, float] | None = None,
) -> list[str]:
    """Return the findings of the cached inspection, or raise `RecauditError` if it fails.

    With `command` or `command_values`, a policy that fails the walk test is accepted if it walks
    under those and none of its axes is reversed or swapped.
    """
    path, key = policy.path / _CACHE_FILE, (policy.identity, runner.compute.engine)
    record = load_or_compute(
        path, key, lambda: asdict(inspect_policy(policy, runner)), schema=Inspection
    )
    inspection = TypeAdapter(Inspection).validate_python(record)
    walk, findings = inspection.walk, list(inspection.findings)
    if not inspection.network_agrees:
        raise RecauditError(
            f"The network of '{policy.name}' differs between JAX and ONNX Runtime by "
            f"{inspection.network_error:.1e}, above the tolerance of {ACTION_TOLERANCE:g}. "
            "Export it again, in float32."
        )
    is_fixed = command is not None or command_values is not None
    if not walk.walks and is_fixed and not any(axis.is_miswired for axis in walk.axes):
        findings.append(f"Across its own command ranges it fails `check`: {walk.describe()}.")
        walk = run_walk_test(runner, command, command_values)
        findings += walk.findings
    elif walk.walks and (further_values := select_further_values(policy, command_values)):
        # The cached findings describe values that this audit does not use.
        findings = [finding for finding in findings if finding not in walk.findings]
        walk = run_walk_test(runner, None, further_values)
        findings += walk.findings
    if not walk.walks:
        raise RecauditError(f"'{policy.name}' does not walk unpushed: {walk.describe()}.")
    return findings


def compute_max_difference(a: np.ndarray, b: np.ndarray) -> float:
    """Return the maximum absolute difference. NaN, which JSON lacks, becomes the float32 maximum."""
    maximum = float(np.finfo(np.float32).max)
    return float(np.nan_to_num(np.abs(a - b).max(), nan=maximum, posinf=maximum))


def _measure_network_error(policy: Policy, runner: HostRunner) -> float:
    commands, _ = plan_sweeps(policy.command_ranges)
    start = runner.reset_envs(commands[:1])
    samples = [start.obs[0]]
    runner.run(
        start.with_end_step(policy.robot.to_steps(_SAMPLE_S)),
        lambda env_states: samples.append(env_states.obs[0].copy()),
    )
    obs, network = np.array(samples), policy.network
    return compute_max_difference(network.run_sequence(obs), network.run_sequence_in_runtime(obs))
