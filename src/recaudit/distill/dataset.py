"""Read audits into a dataset, and split it into training and held-out episodes."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from recaudit.arrays import concatenate_batches, select_rows
from recaudit.distill.config import MAX_SNAPSHOTS
from recaudit.env.protocol import DELAY_STEPS
from recaudit.env.state import EnvState
from recaudit.errors import RecauditError
from recaudit.records.audit import AuditFolder

REFERENCE_BRANCHES = 50
_HELD_OUT_FRACTION = 0.2


class Rows(NamedTuple):
    """One row per snapshot."""

    env_state: EnvState
    episode: Int[np.ndarray, " rows"]
    """Episode ID. It is equal across audits only if they sampled the same episode."""
    delay: Int[np.ndarray, " rows"]
    score: Float[np.ndarray, " rows"]
    branches: Int[np.ndarray, " rows"]
    doomed: Bool[np.ndarray, " rows"]


class Branches(NamedTuple):
    """One row per branch."""

    snapshot: Int[np.ndarray, " branches"]
    probe_w: Float[np.ndarray, "branches 2"]
    survived: Bool[np.ndarray, " branches"]
    steps: Int[np.ndarray, " branches"]


def check_compatible(audits: Sequence[AuditFolder]) -> None:
    """Raise if the scores of `audits` are not comparable, or exceed `MAX_SNAPSHOTS` in number."""
    first = audits[0]
    for other in audits[1:]:
        for name, found, expected in (
            ("probe sizes", other.plan.probe, first.plan.probe),
            ("push kind", other.kind, first.kind),
            ("horizon_s", other.run.settings["horizon_s"], first.run.settings["horizon_s"]),
        ):
            if found != expected:
                raise RecauditError(
                    f"{other.path} has {name} {found}, but {first.path} has {expected}, so their "
                    "scores are not comparable. Distill from audits with equal settings."
                )
    total = sum(part.episodes * len(part.delays) for audit in audits for part in audit.plan.parts)
    if total > MAX_SNAPSHOTS:
        raise RecauditError(
            f"The audits have {total:,} snapshots; the limit is {MAX_SNAPSHOTS:,}. Give fewer audits."
        )


def read_dataset(audits: Sequence[AuditFolder]) -> tuple[Rows, Branches]:
    rows, branches, row_count = [], [], 0
    for audit in audits:
        for records in audit.records():
            episode, delay, env_state = records.snapshots
            episode, score = (
                (audit.plan.episode_seed << 30) + episode,
                records.score.astype(np.float32),
            )
            counts = np.full(len(delay), records.outcome.shape[1])
            rows.append(
                Rows(env_state.without_pushes(), episode, delay, score, counts, records.doomed)
            )
            snapshot = row_count + np.repeat(np.arange(len(delay)), counts)
            probe_w, steps = records.probe_w.reshape(-1, 2), records.steps.ravel()
            branches.append(Branches(snapshot, probe_w, records.survived.ravel(), steps))
            row_count += len(delay)
    return concatenate_batches(rows), concatenate_batches(branches)


def split_dataset(rows: Rows, seed: int) -> tuple[Bool[np.ndarray, " rows"], Rows]:
    """Return the training mask and the held-out rows. No episode is in both.

    The held-out rows are those at the default delay with 50 or more branches, or the nearest
    available. If their episodes are over half of the data, only a fifth of those is held out.
    """
    detailed = rows.branches >= min(REFERENCE_BRANCHES, rows.branches.max())
    distance = np.abs(rows.delay - DELAY_STEPS)
    reference = detailed & (distance == distance[detailed].min())
    episodes = np.unique(rows.episode[reference])
    if np.isin(rows.episode, episodes).mean() > 0.5:
        count = int(np.ceil(_HELD_OUT_FRACTION * len(episodes)))
        episodes = np.random.default_rng(seed).choice(episodes, count, replace=False)
    held_out = np.isin(rows.episode, episodes)
    # At delay 0 the push is not yet applied, so the observation cannot predict the score.
    train = ~held_out & (rows.delay != 0)
    if train.sum() < 8:
        raise RecauditError(
            f"{train.sum()} training snapshots; expected at least 8. Run `recaudit audit --training-set`."
        )
    return train, select_rows(rows, held_out & reference)
