"""Partition an audit's chunks among independent jobs or `jax.distributed` processes.

JAX is imported inside functions, because the CLI parses `--shard` before it loads JAX.
"""

import itertools
import json
import os
import re
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from recaudit.errors import RecauditError, check_count
from recaudit.gate import Gate
from recaudit.progress import Progress

if TYPE_CHECKING:
    from recaudit.records.audit import Part, Plan

MAX_SHARDS = 100_000
_POLL_S = 0.2
_call_ids = itertools.count()
"""Every process runs the same audits in the same order, so the ids agree."""


@dataclass(frozen=True)
class Shard:
    """One of `count` jobs. `index` counts from 0, as a Slurm array and `jax.process_index` do."""

    index: int = 0
    count: int = 1

    def __post_init__(self) -> None:
        check_count("The number of shards", self.count, 1, MAX_SHARDS)
        if self.index not in range(self.count) or isinstance(self.index, float):
            raise RecauditError(
                f"There is no shard {self}: shards count from 0. Give 0/{self.count} to "
                f"{self.count - 1}/{self.count}, in Slurm with --array=0-{self.count - 1}."
            )

    def __str__(self) -> str:
        return f"{self.index}/{self.count}"

    @classmethod
    def parse(cls, text: str) -> Shard:
        """Parse `I/N`."""
        if not (match := re.fullmatch(r"(-?\d{1,18})/(-?\d{1,18})", text)):
            raise RecauditError(
                f"--shard must be I/N, such as 0/4 for the first of 4, not '{text}'."
            )
        return cls(int(match[1]), int(match[2]))

    @property
    def name(self) -> str:
        """The shard as a file name."""
        return f"{self.index}-of-{self.count}"

    def select_chunks[Item](self, chunks: list[Item]) -> list[Item]:
        """Return this shard's chunks. Round-robin gives each shard some of every part."""
        return chunks[self.index :: self.count]


@dataclass(frozen=True, kw_only=True)
class ShardResult:
    """The result of a shard that finished while chunks of other shards remain."""

    path: Path
    shard: tuple[int, int]
    """Its index and the number of shards."""
    chunks: int
    """Of the whole audit."""
    chunks_remaining: int
    waiting_for: tuple[int, ...]
    """The shards of the remaining chunks. They may be running, pending or terminated."""
    seconds: float

    def against_floor(self, floor: float) -> Gate:
        """Return a failed gate, because a partial audit establishes no bound."""
        return Gate(
            False,
            f"the audit is unfinished, so nothing below {floor:g} is ruled out. "
            "Run the command without --shard once every shard has ended.",
        )

    def to_json(self) -> dict[str, Any]:
        """Return the summary that `--json` prints."""
        return {"finished": False} | asdict(self) | {"path": str(self.path)}


def split_plan(plan: Plan, shards: int) -> Plan:
    """Return `plan` with a chunk for every shard, if episodes suffice. Scores are unaffected."""

    def split_part(part: Part) -> Part:
        rounds = -(-len(part.chunks()) // shards)
        even = replace(part, chunk_episodes=-(-part.episodes // (rounds * shards)))
        if len(even.chunks()) >= shards:
            return even
        return replace(part, chunk_episodes=max(1, part.episodes // shards))

    return replace(plan, parts=tuple(map(split_part, plan.parts)))


def connect_distributed(process: Shard | None = None) -> None:
    """Start `jax.distributed` as `process`, or else as the process that the launcher names."""
    import jax

    address = os.environ.get("JAX_COORDINATOR_ADDRESS", "")
    port = re.fullmatch(r".+:(\d{1,5})", address)
    if (address or process is not None) and not (port and 0 < int(port[1]) < 2**16):
        raise RecauditError(
            f"--distributed needs a coordinator, and JAX_COORDINATOR_ADDRESS is '{address}'. "
            "Set it in every process to HOST:PORT: the host of process 0 and a free port there."
        )
    # That service intercepts SIGTERM, which would leave a cancelled job running.
    jax.config.update("jax_enable_preemption_service", False)
    # No array passes between processes, so they need no further ports open.
    jax.config.update("jax_cpu_collectives_implementation", None)
    try:
        if process is None:
            jax.distributed.initialize()
        else:
            jax.distributed.initialize(
                address, process.count, process.index, cluster_detection_method="deactivate"
            )
    except ValueError as error:
        raise RecauditError(
            f"--distributed cannot tell which process this is ({error}) Launch it with srun or "
            "mpirun, or give each process --shard I/N and set JAX_COORDINATOR_ADDRESS=HOST:PORT."
        ) from error
    except RuntimeError as error:
        raise RecauditError(
            f"jax.distributed did not start: {error} Check that every process is running and can "
            "reach the coordinator."
        ) from error


def get_process_shard() -> Shard | None:
    """Return this process's shard in `jax.distributed`, or None if it is the only process."""
    import jax

    if not jax.distributed.is_initialized() or jax.process_count() == 1:
        return None
    return Shard(jax.process_index(), jax.process_count())


def run_distributed(
    process: Shard, run_shard: Callable[[], dict[str, Any] | None], progress: Progress
) -> dict[str, Any]:
    """Call `run_shard`, wait for all processes, and return the summary from the one that has it.

    `run_shard` returns None while chunks remain. If it raises in one process, all raise.
    """
    # The public barriers are device collectives, which time out when one process ends long after
    # another. The coordinator's key-value store has no such limit, and no public name.
    from jax._src.distributed import global_state

    store: Any = global_state.client
    prefix = f"recaudit/{next(_call_ids)}/"

    def post_report(**report: Any) -> None:
        store.key_value_set(f"{prefix}{process.index}", json.dumps(report))

    def gather_reports() -> list[dict[str, Any]]:
        while len(posted := store.key_value_dir_get(prefix)) < process.count:
            progress("Waiting for the other processes")
            time.sleep(_POLL_S)
        return [json.loads(report) for _, report in sorted(posted)]

    try:
        summary = run_shard()
    except BaseException as error:
        post_report(error=f"Process {process.index} stopped: {str(error) or type(error).__name__}")
        if isinstance(error, Exception):
            gather_reports()  # JAX would abort the others soon after this process left
        raise
    post_report(summary=summary)
    reports = gather_reports()
    if errors := [report["error"] for report in reports if "error" in report]:
        raise RecauditError(f"{errors[0]} Run the same command again to resume.")
    if summaries := [report["summary"] for report in reports if report["summary"]]:
        return summaries[0]
    raise RecauditError(
        "Every process has ended, and none sees all the chunks. Give them the same settings, "
        "and one --out on a file system that they share."
    )
