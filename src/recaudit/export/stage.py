"""`recaudit export`."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from recaudit.errors import RecauditError
from recaudit.export.batching import declare_batch_size
from recaudit.export.guard_graph import build_guard_model, build_monitor_model
from recaudit.export.guard_ports import keeps_walker_ports
from recaudit.export.states import STATES, write_states
from recaudit.guard.controller import get_stateless_refusal
from recaudit.guard.monitor import MONITOR, TAU, Monitor
from recaudit.guard.rule import SwitchingRule
from recaudit.policy.default_action import compute_default_action
from recaudit.policy.description import Description, Ports
from recaudit.policy.directory import DESCRIPTION, NETWORK, Policy, load_policy
from recaudit.policy.metadata import write_metadata
from recaudit.records.audit import AuditFolder
from recaudit.store.files import atomic_directory, read_json, write_bytes
from recaudit.store.paths import get_bundled_path
from recaudit.store.runs import SUMMARY, Run, open_run
from recaudit.store.validation import RECOMPUTE_FIX, make_damage_error

_FLAT_PORTS_TEXT = "obs and state_in to actions, state_out, score and red", "obs to actions"
_WALKER_PORTS_TEXT = "the walker's ports, then its own state, score and red", "the walker's ports"


@dataclass(frozen=True)
class Export:
    """The output directory of an export, its files, and notes on omitted forms."""

    path: Path
    files: dict[str, str]
    """A description of each file, by its path within the directory."""
    notes: list[str]


def export_runs(
    runs: Sequence[Path | str] = (),
    *,
    shaped: bool = False,
    dynamic_batch: bool = False,
    stateless_flag: bool = False,
    out: Path | str | None = None,
) -> Export:
    """Write files for a robot's deployment code, or for another training stack.

    Args:
        runs: An evaluation or a `run` gives its guard and monitor, with the tau that it measured. A monitor
            gives itself, an audit its fragile states, and a policy directory its network with
            metadata. Default: the bundled guard.
        shaped: Build the guard around the shaped walker.
        dynamic_batch: Give every graph a free batch axis instead of a batch of 1.
        stateless_flag: Give the stateless guard the second output `red`.
        out: A new directory. Default: the first free one of `runs/export`, `runs/export-2` and so on.
    """
    result = Export(Path(out or _find_unused_directory()), {}, [])
    with atomic_directory(result.path) as directory:
        writer = _Writer(directory, result, dynamic_batch, stateless_flag)
        if not runs:
            walker = load_policy(get_bundled_path("shaped" if shaped else "walker"))
            monitor = get_bundled_path("shaped/monitor" if shaped else "monitor")
            tau = read_json(monitor / TAU)["tau"]
            writer.write_guard(walker, load_policy(get_bundled_path("recovery")), monitor, tau)
        for path in map(Path, runs):
            if (path / DESCRIPTION).is_file():
                writer.write_policy(load_policy(path))
            elif (run := open_run(path)).kind == "evaluation":
                writer.write_evaluated_guard(run, shaped)
            elif run.kind == "run":
                writer.write_evaluated_guard(open_run(path / "evaluation"), shaped)
            elif run.kind == "monitor":
                writer.write_monitor(Monitor(path))
            elif run.kind == "audit":
                state_count = write_states(AuditFolder(run), directory)
                writer.register_file(STATES, f"{state_count:,} fragile states")
            else:
                raise RecauditError(
                    f"{path} is a {run.kind}. Give an evaluation, monitor, audit or policy."
                )
    return result


@dataclass
class _Configuration:
    threshold: float | None


@dataclass
class _EvaluationSummary:
    """The keys of an evaluation's summary.json that the export reads."""

    configurations: dict[str, _Configuration]


@dataclass
class _Writer:
    directory: Path
    result: Export
    dynamic_batch: bool
    stateless_flag: bool

    def register_file(self, name: str, description: str) -> None:
        if name in self.result.files:
            raise RecauditError(f"Two of the runs would each write {name}. Export them separately.")
        self.result.files[name] = description

    def write_policy(self, policy: Policy) -> None:
        model = declare_batch_size(policy.network, dynamic_batch=self.dynamic_batch)
        write_metadata(model, policy)
        policy.save_with(model, self.directory / "policy", policy.name)
        self.register_file(f"policy/{NETWORK}", "the policy, with metadata")

    def write_monitor(self, monitor: Monitor) -> None:
        model = build_monitor_model(monitor.network, dynamic_batch=self.dynamic_batch)
        write_bytes(self.directory / MONITOR, model.SerializeToString())
        self.register_file(MONITOR, "the monitor: obs to score")

    def write_evaluated_guard(self, run: Run, shaped: bool) -> None:
        configurations = run.read_result(_EvaluationSummary).configurations
        name = "shaped+switch" if shaped else "switch"
        if shaped and name not in configurations:
            raise RecauditError(f"{run.path} has no shaped walker. Leave --shaped out.")
        if name not in configurations or (tau := configurations[name].threshold) is None:
            cause = f"configurations.{name}.threshold is missing"
            raise make_damage_error(run.path / SUMMARY, cause, RECOMPUTE_FIX)
        if run.settings["check_at"] is not None:
            raise RecauditError(
                f"The guard in {run.path} needs the time of the push, which a robot does not know. Run "
                "switch-eval without --check-at, and export that."
            )
        walker = run.path / ("shaped" if shaped else "walker")
        monitor = run.path / "shaped_monitor"
        if not (shaped and monitor.is_dir()):
            monitor = run.path / "monitor"
        self.write_guard(load_policy(walker), load_policy(run.path / "recovery"), monitor, tau)

    def write_guard(self, walker: Policy, recovery: Policy, monitor_path: Path, tau: float) -> None:
        monitor = Monitor(monitor_path)
        self.write_monitor(monitor)
        keeps_ports = keeps_walker_ports(walker.network)
        stateful, stateless = _WALKER_PORTS_TEXT if keeps_ports else _FLAT_PORTS_TEXT
        variants = {"guard": f"the guard: {stateful}"}
        if reason := get_stateless_refusal(walker, monitor.network):
            self.result.notes.append(reason)
        else:
            variants["guard-stateless"] = f"the guard without memory: {stateless}"
        walker.description = _describe_guard(walker)
        for name, description in variants.items():
            model = build_guard_model(
                walker.network,
                recovery.network,
                monitor.network,
                SwitchingRule(tau=tau),
                np.asarray(compute_default_action(walker.robot)),
                stateful=name == "guard",
                stateless_flag=self.stateless_flag,
                dynamic_batch=self.dynamic_batch,
            )
            write_metadata(model, walker, tau=str(tau))
            walker.save_with(model, self.directory / name, f"{walker.name}-{name}")
            self.register_file(f"{name}/{NETWORK}", f"{description} (tau {tau:g})")


def _describe_guard(walker: Policy) -> Description:
    """Return the walker's description, changed to name the ports of its guard."""
    network, description = walker.network, walker.description
    if keeps_walker_ports(network):
        # The guard's nodes hide the cells by which the state's ports were paired.
        state = {port.name: output.name for port, output in network.memory_ports}
        names = {"input": network.input.name, "output": network.output.name, "state": state}
        return description.model_copy(
            update={"network": description.network.model_copy(update=names)}
        )
    terms = [term.model_copy(update={"input": None}) for term in description.observation.terms]
    observation = description.observation.model_copy(update={"terms": terms})
    return description.model_copy(update={"network": Ports(), "observation": observation})


def _find_unused_directory() -> Path:
    path, number = Path("runs/export"), 1
    while path.exists():
        number += 1
        path = path.with_name(f"export-{number}")
    return path
