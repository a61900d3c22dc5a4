"""Audit snapshots as arrays shaped (episodes, delays), for rates clustered by episode."""

import shlex
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np
from jaxtyping import Bool, Float, Int

from recaudit.audit.summary import DIRECTIONS, compute_probe_sectors, load_result
from recaudit.policy.description import parse_description
from recaudit.policy.directory import DESCRIPTION
from recaudit.policy.term_config import CustomTerm
from recaudit.records.audit import UNDISTURBED, AuditFolder, Part, Records
from recaudit.stats import Rate
from recaudit.store.files import read_columns, read_toml
from recaudit.store.runs import Run

_RING_COUNT = 3
"""Number of probe size bins in the polar map."""
_COLUMN_TYPES: dict[str, type] = {
    **dict.fromkeys(("doomed", "hidden_fragile", "looks_fine"), bool),
    **dict.fromkeys(("snapshot", "survived"), int),
    **dict.fromkeys(("tilt_deg", "height_m", "push_size"), float),
}


@dataclass(frozen=True, kw_only=True)
class Scores:
    """The snapshots of one part of an audit."""

    part: Part
    snapshot: Int[np.ndarray, "episodes delays"]
    """Row index in `scores.csv`."""
    survived: Int[np.ndarray, "episodes delays"]
    doomed: Bool[np.ndarray, "episodes delays"]
    hidden_fragile: Bool[np.ndarray, "episodes delays"]
    looks_fine: Bool[np.ndarray, "episodes delays"]
    fallen: Bool[np.ndarray, "episodes delays"]
    """True if the robot fell before the snapshot."""
    step: Int[np.ndarray, "episodes delays"]
    tilt_deg: Float[np.ndarray, "episodes delays"]
    height_m: Float[np.ndarray, "episodes delays"]
    push_size: Float[np.ndarray, "episodes delays"]
    command: Float[np.ndarray, "episodes delays commands"]

    def compute_rate(self, flags: np.ndarray, mask: Any = True) -> Rate:
        """Return the rate of `flags` among the snapshots in `mask`, clustered by episode."""
        return _compute_clustered_rate(flags, 1, mask)

    def survival(self, mask: Any = True) -> Rate:
        """Return the branch survival rate of the snapshots in `mask`, clustered by episode."""
        return _compute_clustered_rate(self.survived, self.part.branches, mask)

    def select_rows(self, episodes: Any = slice(None), delays: Any = slice(None)) -> Scores:
        """Index every array by `episodes` and `delays`. `part` is not updated."""
        arrays = (field.name for field in fields(self) if field.name != "part")
        return replace(self, **{name: getattr(self, name)[episodes, delays] for name in arrays})


def _compute_clustered_rate(counts: np.ndarray, trial_count: int, mask: Any) -> Rate:
    mask = np.broadcast_to(mask, counts.shape)
    return Rate.from_clusters((counts * mask).sum(axis=1), trial_count * mask.sum(axis=1))


class AuditData:
    """A finished audit, read one chunk at a time. It does not load the robot or the network."""

    def __init__(self, run: Run) -> None:
        self.directory, self.result = AuditFolder(run), load_result(run)
        path = self.directory.policy_path / DESCRIPTION
        self.description = parse_description(read_toml(path), path)
        low, high = self.result.probe
        self.ring_edges = np.linspace(low, high, (_RING_COUNT if high > low else 1) + 1)
        parts = self.directory.plan.parts
        bounds = np.cumsum([0, *(part.episodes * len(part.delays) for part in parts)]).tolist()
        sampled = conditions.drawn if (conditions := self.directory.conditions) else []
        commands = [f"command_{name}" for name in self.description.commands.ranges]
        names = (*_COLUMN_TYPES, *commands, *sampled)
        columns = read_columns(run.path / "scores.csv", names, bounds[-1])
        pushed = np.array(parts[0].delays) != UNDISTURBED
        self.sampled_conditions = {
            name: columns[name][: bounds[1]].reshape(-1, len(pushed))[:, pushed] for name in sampled
        }
        """Each snapshot's value of the conditions that were given as ranges."""
        scores, cells = [], []
        for index, part in enumerate(parts):
            steps, fallen = [], []
            for records in self.directory.records(index):
                steps.append(records.snapshots.env_state.step)
                fallen.append(~records.snapshots.env_state.is_up)
                if index == 0:
                    cells.append(self._count_by_cell(records, part))
            rows, shape = slice(*bounds[index : index + 2]), (part.episodes, len(part.delays))
            arrays = {n: np.asarray(columns[n][rows], t) for n, t in _COLUMN_TYPES.items()}
            arrays |= {"step": np.concatenate(steps), "fallen": np.concatenate(fallen)}
            arrays["command"] = np.stack([columns[name][rows] for name in commands], axis=-1)
            arrays = {name: a.reshape(shape + a.shape[1:]) for name, a in arrays.items()}
            scores.append(Scores(part=part, **arrays))
        self.all_delays = scores[0]
        """Includes undisturbed snapshots, which serve only as the baseline of the timing figure."""
        delays = tuple(delay for delay in parts[0].delays if delay != UNDISTURBED)
        pushed_part = replace(parts[0], delays=delays)
        self.scores = replace(scores[0].select_rows(delays=pushed), part=pushed_part)
        self.training = scores[1] if len(scores) > 1 else None
        """One branch per snapshot, under other push sizes. Never pool it with `scores`."""
        survived, totals = np.concatenate(cells, axis=-1)
        self.by_probe = [
            list(map(Rate.from_clusters, *row, strict=True))
            for row in zip(survived, totals, strict=True)
        ]
        """Survival of the snapshots that are not doomed, indexed by direction and size bin."""

    def format_command(self, verb: str, *arguments: object, subdirectory: str = "") -> str:
        """Return a shell-quoted command on the audit directory, or on its `subdirectory`."""
        path = str(self.directory.path / subdirectory)
        words = ["recaudit", verb, f"./{path}" if path.startswith("-") else path, *arguments]
        for term in self.description.observation.terms:
            if isinstance(term, CustomTerm):
                words += ["--term", f"{term.name}=FILE.py:FUNCTION"]
        if record := getattr(self.description, "controller", None):
            words += ["--controller", f"FILE.py:{record.class_name}"]
        return shlex.join(map(str, words))

    def _count_by_cell(self, records: Records, part: Part) -> np.ndarray:
        """Return surviving and total branch counts, shaped (2, directions, rings, episodes)."""
        sectors, rings = len(DIRECTIONS), len(self.ring_edges) - 1
        sector = compute_probe_sectors(records)
        ring = np.digitize(np.linalg.norm(records.probe_w, axis=-1), self.ring_edges[1:-1])
        episode = records.snapshots.episode - records.snapshots.episode[0]
        shape = (sectors, rings, episode[-1] + 1)
        counted = ~records.doomed & (records.snapshots.delay != UNDISTURBED)
        cell = np.ravel_multi_index((sector, ring, episode[:, None]), shape)[counted]
        counts = [
            np.bincount(cells, minlength=np.prod(shape)).reshape(shape)
            for cells in (cell[records.survived[counted]], cell.ravel())
        ]
        return np.array(counts, np.min_scalar_type(part.branches * len(part.delays)))
