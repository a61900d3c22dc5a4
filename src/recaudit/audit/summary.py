"""Turn an audit's records into `scores.csv` and its summary."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from recaudit.env.conditions import RANGE_FIELDS, Conditions
from recaudit.env.protocol import Sizes
from recaudit.env.state import PUSH, Status
from recaudit.gate import Gate, evaluate_lower_bound
from recaudit.policy.description import parse_description
from recaudit.policy.directory import DESCRIPTION
from recaudit.records.audit import UNDISTURBED, AuditFolder, Plan, Records
from recaudit.stats import Rate
from recaudit.store.files import read_json, read_toml, write_csv
from recaudit.store.runs import Run
from recaudit.store.validation import validate_record

FINDINGS = "findings.json"
_UNDISTURBED_LABEL = "undisturbed"

DIRECTIONS = (
    "forward",
    "forward-left",
    "left",
    "back-left",
    "back",
    "back-right",
    "right",
    "forward-right",
)
"""Where a probe pushes the robot, in its own heading frame: sectors of 45 degrees."""


@dataclass(frozen=True, kw_only=True)
class AuditResult:
    """The summary of an audit. Intervals are at 95%, with the episode as their unit.

    Undisturbed snapshots count in `by_delay` and in no other field.
    """

    path: Path
    policy: str
    push: Sizes
    probe: Sizes
    unit: str
    pushes: str
    """Their kind, unit, body and frame, in words."""
    conditions: str = "nominal"
    calibrated: tuple[str, ...]
    snapshots: int
    branches: int
    tolerance: float | None = None
    probes: int | None = None
    """With a tolerance, the distinct probes among all branches."""
    training_snapshots: int
    """Stored for `distill`, and left out of every figure here."""
    recoverability: Rate
    """Surviving branches among all branches, which is the mean score."""
    doomed: Rate
    hidden_fragile: Rate
    look_fine: Rate
    """Of the hidden-fragile, those with tilt and height in the range of undisturbed walking."""
    histogram: tuple[int, ...]
    """Snapshots in each tenth of the score."""
    by_direction: dict[str, Rate]
    """Surviving branches of the snapshots that are not doomed."""
    by_delay: dict[str, Rate]
    diverged_branches: int
    """Branches whose simulation diverged. They count as falls."""
    fell_unpushed: int = 0
    """Snapshots whose robot fell before any push. They score 0."""
    findings: tuple[str, ...] = ()
    """Of `check`, such as obstacles in the scene. They may have affected the scores."""
    engine: str
    seed: int
    seconds: float
    """Duration of the invocation that finished the audit."""

    @property
    def mean_recoverability(self) -> float:
        return self.recoverability.share

    @property
    def interval(self) -> tuple[float, float]:
        return self.recoverability.interval

    @property
    def weakest_direction(self) -> str | None:
        """None when no direction did worse than another."""
        fractions = {name: rate.share for name, rate in self.by_direction.items() if rate.total}
        return (
            min(fractions, key=fractions.__getitem__) if len(set(fractions.values())) > 1 else None
        )

    @property
    def weakest_is_clear(self) -> bool:
        """Whether the weakest direction's interval lies entirely below another direction's."""
        weakest, rates = self.weakest_direction, self.by_direction
        lower_bounds = (rate.interval[0] for rate in rates.values())
        return weakest is not None and rates[weakest].interval[1] < max(lower_bounds)

    def against_floor(self, floor: float) -> Gate:
        """Return a gate that passes only if the interval excludes a mean below `floor`."""
        episodes = self.snapshots // len(self.by_delay.keys() - {_UNDISTURBED_LABEL})
        mean, label = self.mean_recoverability, "mean recoverability"
        return evaluate_lower_bound(floor, mean, self.interval, label, episodes, "snapshots")

    def to_json(self) -> dict[str, Any]:
        """Return the summary that `--json` prints."""
        headline = {
            "mean_recoverability": self.mean_recoverability,
            "interval": self.interval,
            "doomed_share": self.doomed.share,
            "hidden_fragile_share": self.hidden_fragile.share,
            "weakest_direction": self.weakest_direction,
        }
        return headline | asdict(self) | {"path": str(self.path)}


def load_result(run: Run) -> AuditResult:
    """Read a finished audit's summary. One that counts undisturbed snapshots is recomputed."""
    stored = run.read_result(AuditResult)
    branch_count = sum(rate.total for rate in stored.by_delay.values())
    if _UNDISTURBED_LABEL not in stored.by_delay or stored.recoverability.total < branch_count:
        return stored
    result, _ = _compute_summary(AuditFolder(run), stored.policy, stored.pushes, stored.seconds)
    return result


def read_findings(directory: AuditFolder) -> tuple[str, ...]:
    """Return the findings that the audit stored with its plan, if any."""
    path = directory.path / FINDINGS
    return validate_record(read_json(path), tuple[str, ...], path) if path.is_file() else ()


def summarize_audit(directory: AuditFolder, policy: str, base: str, seconds: float) -> AuditResult:
    """Write `scores.csv` and return the summary."""
    result, columns = _compute_summary(directory, policy, directory.kind.describe(base), seconds)
    index = np.arange(len(columns["score"]))
    write_csv(directory.path / "scores.csv", {"snapshot": index, **columns})
    return result


def _compute_summary(
    directory: AuditFolder, policy: str, pushes: str, seconds: float
) -> tuple[AuditResult, dict[str, np.ndarray]]:
    """Return the summary and the columns of `scores.csv`, holding one chunk's states at a time."""
    plan, part = directory.plan, directory.plan.parts[0]
    path = directory.policy_path / DESCRIPTION
    command_names = list(parse_description(read_toml(path), path).commands.ranges)
    chunks, sectors = [], []
    for records in directory.records():
        chunks.append(_compute_columns(records, plan, command_names))
        if records.snapshots.episode[0] < part.episodes:
            sectors.append(_count_by_sector(records)[:, records.snapshots.delay != UNDISTURBED])
    columns = {name: np.concatenate([chunk[name] for chunk in chunks]) for name in chunks[0]}
    row_count = part.episodes * len(part.delays)
    pushed_rows = np.flatnonzero(columns["delay"][:row_count] != UNDISTURBED)
    main = {name: values[pushed_rows] for name, values in columns.items()}

    def compute_rate(counts: np.ndarray, totals: Any = 1) -> Rate:
        totals, shape = np.broadcast_to(totals, counts.shape), (part.episodes, -1)
        return Rate.from_clusters(counts.reshape(shape).sum(1), totals.reshape(shape).sum(1))

    survived, tested = np.concatenate(sectors, axis=1)
    labels = [_UNDISTURBED_LABEL if delay == UNDISTURBED else str(delay) for delay in part.delays]
    is_fragile = main["hidden_fragile"]
    by_direction = {
        name: compute_rate(survived[:, i], tested[:, i]) for i, name in enumerate(DIRECTIONS)
    }
    tenth = compute_histogram_bins(main["survived"], part.branches)
    result = AuditResult(
        path=directory.path,
        policy=policy,
        push=plan.push,
        probe=plan.probe,
        unit=directory.kind.unit,
        pushes=pushes,
        conditions=(directory.conditions or Conditions()).describe(),
        calibrated=plan.calibrated,
        snapshots=len(main["score"]),
        branches=part.branches,
        tolerance=(tolerance := directory.run.settings.get("tolerance")),
        probes=None if tolerance is None else int(main["probes"].sum()),
        training_snapshots=len(columns["score"]) - row_count,
        recoverability=compute_rate(main["survived"], part.branches),
        doomed=compute_rate(main["doomed"]),
        hidden_fragile=compute_rate(is_fragile),
        look_fine=compute_rate(is_fragile & main["looks_fine"], is_fragile),
        histogram=tuple(np.bincount(tenth, minlength=10).tolist()),
        by_direction=by_direction,
        by_delay={
            label: compute_rate(columns["survived"][i : row_count : len(labels)], part.branches)
            for i, label in enumerate(labels)
        },
        diverged_branches=int(main["diverged"].sum()),
        fell_unpushed=int(main["fell_unpushed"].sum()),
        findings=read_findings(directory),
        engine=directory.run.settings["engine"],
        seed=directory.run.settings["seed"],
        seconds=seconds,
    )
    return result, columns


def compute_histogram_bins(survived: np.ndarray, branches: int) -> np.ndarray:
    """Return each snapshot's histogram bin, from 0 to 9."""
    return np.minimum(10 * survived // branches, 9)


def compute_probe_sectors(records: Records) -> np.ndarray:
    """Return each probe's index in `DIRECTIONS`."""
    sectors = len(DIRECTIONS)
    return np.round(records.probe_angle / (2 * np.pi) * sectors).astype(int) % sectors


def _compute_columns(
    records: Records, plan: Plan, command_names: list[str]
) -> dict[str, np.ndarray]:
    episode, delay, state = records.snapshots
    height, (low, high), params = records.height, plan.walking_height, state.domain_params
    looks_fine = (records.tilt <= plan.walking_tilt) & (height >= low) & (height <= high)
    fell_unpushed = ~state.is_up & (state.step <= state.pushes.step.min(axis=1))
    return {
        "episode": episode,
        "delay": delay,
        "score": records.score,
        "survived": records.survived.sum(axis=1),
        "branches": np.full(len(episode), records.outcome.shape[1]),
        "probes": _count_distinct_probes(records),
        "diverged": np.sum(records.outcome == Status.DIVERGED, axis=1),
        "doomed": records.doomed.astype(np.int8),
        "hidden_fragile": records.hidden_fragile.astype(np.int8),
        "looks_fine": looks_fine.astype(np.int8),
        "fell_unpushed": fell_unpushed.astype(np.int8),
        "tilt_deg": np.degrees(records.tilt),
        "height_m": height,
        "push_size": np.hypot(*state.pushes.vector_w[:, PUSH].T),
        **{f"command_{name}": state.command[:, index] for index, name in enumerate(command_names)},
        **{field: getattr(params, field) for field in RANGE_FIELDS if params is not None},
    }


def _count_distinct_probes(records: Records) -> np.ndarray:
    """Count each snapshot's distinct probes. With a tolerance, probes can repeat."""
    as_numbers = np.sort(np.ascontiguousarray(records.probe_w).view(np.int64)[..., 0], axis=1)
    return 1 + np.count_nonzero(np.diff(as_numbers, axis=1), axis=1)


def _count_by_sector(records: Records) -> np.ndarray:
    """Count each snapshot's surviving and total branches by direction, as (2, snapshots, 8)."""
    sector = compute_probe_sectors(records)
    tested = (sector[..., None] == np.arange(len(DIRECTIONS))) & ~records.doomed[:, None, None]
    return np.stack([tested & records.survived[..., None], tested]).sum(axis=2, dtype=np.int32)
