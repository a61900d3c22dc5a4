"""The records of an audit, and the directory that stores them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int
from pydantic import Field, TypeAdapter

from recaudit.arrays import concatenate_batches, select_rows
from recaudit.engines.base import PhysicsState
from recaudit.env.conditions import Conditions
from recaudit.env.posture import SteadyStateBounds
from recaudit.env.protocol import FRAGILE_BELOW, PushKind, Sizes
from recaudit.env.randomization import DomainParams
from recaudit.env.state import EnvState, Pushes, Status
from recaudit.errors import RecauditError
from recaudit.policy.directory import Policy, load_policy
from recaudit.policy.term_identity import strip_nonce
from recaudit.store.files import read_arrays, read_json, write_arrays, write_json
from recaudit.store.keys import flatten_tree, unflatten_tree, use_stored_keys
from recaudit.store.runs import MANIFEST, Run, open_run
from recaudit.store.validation import RECOMPUTE_FIX, RESTART_FIX, make_damage_error, validate_record

UNDISTURBED = -1
"""The delay of a snapshot that was taken without a push."""

type _Count = Annotated[int, Field(ge=1, le=10**9)]


class Snapshots(NamedTuple):
    """States to be scored, ordered by episode and then by delay."""

    episode: Int[np.ndarray, " snapshots"]
    delay: Int[np.ndarray, " snapshots"]
    env_state: EnvState


class Records(NamedTuple):
    """Scored snapshots, with every branch's probe and outcome."""

    snapshots: Snapshots
    doomed: Bool[np.ndarray, " snapshots"]
    tilt: Float[np.ndarray, " snapshots"]
    """Of the base, rad."""
    height: Float[np.ndarray, " snapshots"]
    heading: Float[np.ndarray, " snapshots"]
    """The base's yaw in the world frame, rad."""
    probe_w: Float[np.ndarray, "snapshots branches 2"]
    outcome: Int[np.ndarray, "snapshots branches"]
    """A `Status`."""
    steps: Int[np.ndarray, "snapshots branches"]
    """From the snapshot to the fall, or to the horizon."""
    merged: Bool[np.ndarray, "snapshots branches"]
    """Whether the branch was stopped in steady state, and has the outcome of its merge partner."""

    @property
    def survived(self) -> Bool[np.ndarray, "snapshots branches"]:
        return self.outcome == Status.UP

    @property
    def score(self) -> Float[np.ndarray, " snapshots"]:
        """Recoverability: the fraction of branches that did not fall."""
        return self.survived.mean(axis=1)

    @property
    def hidden_fragile(self) -> Bool[np.ndarray, " snapshots"]:
        return ~self.doomed & (self.score < FRAGILE_BELOW)

    @property
    def probe_angle(self) -> Float[np.ndarray, "snapshots branches"]:
        """The direction of each probe, anticlockwise from the robot's heading, in [0, 2 pi)."""
        angle_w = np.arctan2(self.probe_w[..., 1], self.probe_w[..., 0])
        return (angle_w - self.heading[:, None]) % (2 * np.pi)


def _make_template(conditioned: bool, has_sensors: bool) -> Records:
    def fill_record(kind: Any, **parts: Any) -> Any:
        return kind(**{**dict.fromkeys(kind._fields, 0), **parts})

    domain_params = fill_record(DomainParams) if conditioned else None
    env_state = fill_record(
        EnvState,
        physics=fill_record(PhysicsState, sensordata=0 if has_sensors else None),
        pushes=fill_record(Pushes),
        domain_params=domain_params,
    )
    return fill_record(Records, snapshots=fill_record(Snapshots, env_state=env_state))


@use_stored_keys
@dataclass(frozen=True, kw_only=True)
class Part:
    """A range of identically sampled episodes. An audit has one, and a training set two."""

    first_episode: Annotated[int, Field(ge=0)]
    episodes: _Count
    delays: Annotated[tuple[int, ...], Field(min_length=1)]
    branches: _Count
    push: Sizes
    chunk_episodes: _Count
    unsettled: bool = False
    """Whether half of the episodes are pushed just after a change of command."""

    @property
    def teaches(self) -> bool:
        """Whether this is the part of a training set that only trains the monitor."""
        return self.first_episode > 0

    def is_unsettled(self, numbers: range) -> Bool[np.ndarray, " episodes"]:
        """Return a mask of the episode `numbers` that are pushed just after a change of command."""
        return self.unsettled & (np.array(numbers) % 2 == 1)

    def chunks(self) -> list[range]:
        """Return the episode numbers of each chunk."""
        stop = self.first_episode + self.episodes
        starts = range(self.first_episode, stop, self.chunk_episodes)
        return [range(start, min(start + self.chunk_episodes, stop)) for start in starts]


@use_stored_keys
@dataclass(frozen=True, kw_only=True)
class Plan:
    """The sizes, chunks and bounds that an audit fixes before its first chunk."""

    parts: Annotated[tuple[Part, ...], Field(min_length=1)]
    episode_seed: int
    """The seed of the snapshots. Rescoring with another seed does not change it."""
    probe: Sizes
    calibrated: tuple[str, ...]
    """Which of `push` and `probe` came from calibration."""
    walking_tilt: float
    """The largest tilt of undisturbed walking, rad."""
    walking_height: tuple[float, float]
    steady_state: SteadyStateBounds | None = None
    """Without it, no branch is merged."""

    @property
    def push(self) -> Sizes:
        return self.parts[0].push


class AuditFolder:
    """The files of one audit."""

    def __init__(self, run: Run) -> None:
        self.run, self.path = run, run.path
        self.plan_path, self.policy_path = run.path / "plan.json", run.path / "policy"

    @classmethod
    def open(cls, path: Path | str) -> AuditFolder:
        """Open a finished audit."""
        return cls(open_run(Path(path), "audit"))

    @cached_property
    def policy(self) -> Policy:
        """The stored copy of the audited policy."""
        return load_policy(self.policy_path)

    @property
    def kind(self) -> PushKind:
        return PushKind(**self.run.settings["kind"])

    @property
    def conditions(self) -> Conditions | None:
        stored = self.run.settings.get("conditions")
        return validate_record(stored, Conditions, self.path / MANIFEST) if stored else None

    @cached_property
    def plan(self) -> Plan:
        return validate_record(read_json(self.plan_path, RESTART_FIX), Plan, self.plan_path)

    def require_default_parts(self) -> None:
        """Raise if the audit ran with custom `EnvParts`, which no directory can store."""
        if self.run.settings.get("parts"):
            raise RecauditError(
                f"{self.path} was audited with custom environment parts, so its branches cannot be "
                "simulated again without them. Call run_audit with the same parts and a new out."
            )

    def write_plan(self, plan: Plan) -> None:
        write_json(self.plan_path, TypeAdapter(Plan).dump_python(plan, mode="json"))

    def chunk_path(self, episodes: range) -> Path:
        return self.path / "chunks" / f"{episodes.start:09d}.npz"

    def write_chunk(self, episodes: range, records: Records) -> None:
        write_arrays(self.chunk_path(episodes), flatten_tree(records))

    def read_chunk(self, episodes: range) -> Records:
        path = self.chunk_path(episodes)
        if not path.exists():
            raise RecauditError(
                f"Cannot read {path}: it is missing. Delete the summary.json of each run that "
                "contained it, then repeat the command that wrote it."
            )
        arrays = read_arrays(path, RECOMPUTE_FIX)
        try:
            arrays.setdefault("merged", np.zeros(arrays["outcome"].shape, bool))
            has_sensors = any(key.endswith(".sensordata") for key in arrays)
            template = _make_template(self.conditions is not None, has_sensors)
            records = unflatten_tree(template, arrays)
        except KeyError as error:
            raise make_damage_error(path, f"it has no array {error}", RECOMPUTE_FIX) from error
        for name, array in arrays.items():
            if array.dtype.kind not in "biuf" or array.shape[:1] != records.doomed.shape:
                cause = f"array '{name}' has type {array.dtype} and shape {array.shape}"
                raise make_damage_error(path, cause, RECOMPUTE_FIX)
        if not np.isin(records.snapshots.episode, episodes).all():
            cause = f"it holds episodes outside {episodes}, which {self.plan_path.name} gives it"
            raise make_damage_error(path, cause)
        return records

    def records(self, part: int | None = None) -> Iterator[Records]:
        """Yield each chunk of `part`, or of all parts. Chunks of one part can be concatenated."""
        for each in self.plan.parts if part is None else self.plan.parts[part : part + 1]:
            yield from map(self.read_chunk, each.chunks())

    def episodes(self, requested: range) -> Records:
        """Return the records of the `requested` episodes, which must lie in one part."""
        chunks = [chunk for part in self.plan.parts for chunk in part.chunks()]
        chunks = [c for c in chunks if c.start < requested.stop and requested.start < c.stop]
        found = concatenate_batches([self.read_chunk(chunk) for chunk in chunks])
        episode = found.snapshots.episode
        return select_rows(found, (episode >= requested.start) & (episode < requested.stop))


def open_audits(paths: Sequence[Path | str]) -> list[AuditFolder]:
    """Open finished audits of one network policy to learn from, without duplicates."""
    audits = list({audit.run.digest: audit for audit in map(AuditFolder.open, paths)}.values())
    if not audits:
        raise RecauditError("Give at least one audit directory.")
    identity = strip_nonce(audits[0].run.settings["policy"])
    for other in audits[1:]:
        if strip_nonce(other.run.settings["policy"]) != identity:
            raise RecauditError(
                f"{other.path} is an audit of another policy than {audits[0].path}. Give audits of one policy."
            )
    audits[0].policy.require_network()
    return audits
