"""`recaudit audit`."""

import time
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, TypedDict, Unpack, overload

from pydantic import TypeAdapter

from recaudit.audit.config import AuditConfig
from recaudit.audit.planning import make_plan, make_rescoring_plan
from recaudit.audit.scoring import Scorer
from recaudit.audit.shards import Shard, ShardResult, get_process_shard, run_distributed, split_plan
from recaudit.audit.snapshots import take_snapshots
from recaudit.audit.summary import (
    FINDINGS,
    AuditResult,
    load_result,
    read_findings,
    summarize_audit,
)
from recaudit.engines.config import Compute
from recaudit.env.controller import InferenceActor
from recaudit.env.env import Env
from recaudit.env.parts import EnvParts
from recaudit.env.protocol import make_settings
from recaudit.errors import RecauditError
from recaudit.policy.commands import fix_commands
from recaudit.policy.directory import Policy, PolicyLike, load_policy
from recaudit.policy.term_identity import have_different_terms
from recaudit.progress import Progress, ignore_progress, make_partial_progress
from recaudit.records.audit import AuditFolder, Part
from recaudit.rollout.checkpointer import RolloutCheckpointer
from recaudit.rollout.runner import HostRunner
from recaudit.scenarios.inspection import collect_static_findings, require_passing
from recaudit.store.files import atomic_directory, write_json
from recaudit.store.runs import Run, begin_run, join_run, lock_shard_queue

_FIXED_BY_SNAPSHOTS = (
    "delays",
    "undisturbed",
    "push",
    "kind",
    "command",
    "command_values",
    "conditions",
)


class _Options(TypedDict, total=False):
    out: Path | str | None
    progress: Progress


class _AuditOptions(_Options, total=False):
    parts: EnvParts
    compute: Compute


class _RescoreOptions(_Options, total=False):
    policy: PolicyLike
    compute: Compute | None


@overload
def run_audit(
    policy: PolicyLike = ..., config: AuditConfig = ..., **options: Unpack[_AuditOptions]
) -> AuditResult: ...
@overload
def run_audit(
    policy: PolicyLike = ...,
    config: AuditConfig = ...,
    *,
    shard: tuple[int, int] | None,
    **options: Unpack[_AuditOptions],
) -> AuditResult | ShardResult: ...
def run_audit(
    policy: PolicyLike = None,
    config: AuditConfig = AuditConfig(),
    *,
    parts: EnvParts = EnvParts(),
    out: Path | str | None = None,
    compute: Compute = Compute(),
    progress: Progress = ignore_progress,
    shard: tuple[int, int] | None = None,
) -> AuditResult | ShardResult:
    """Score how well a pushed robot survives the next push.

    Once `jax.distributed` is initialised, every process must make the same call, with one `out`
    that they share. Each scores some of the chunks, and all return the same result.

    Args:
        policy: A policy or its directory. Default: the bundled walker.
        config: What to score.
        parts: Replacements for the commands, termination rule or disturbances. The walk test and
            the calibration run without them.
        out: The output directory. The same call resumes an unfinished one and returns the stored
            result of a finished one. Default: under `runs/`, named after the settings.
        compute: The engine.
        progress: Progress callback.
        shard: `(I, N)` scores only the chunks of job I of N, counted from 0, and gives a
            `ShardResult` while chunks of the others remain. It leaves `jax.distributed` unused,
            so `(0, 1)` lets one of its processes audit alone.

    Raises:
        RecauditError: For bad settings, a policy that fails `check`, or an `out` that
            was made with other settings.
    """
    return _Job(load_policy(policy), config, None, out, compute, progress, parts).run_audit(shard)


@overload
def rescore_audit(
    states: Path | str, changes: Mapping[str, Any] | None = ..., **options: Unpack[_RescoreOptions]
) -> AuditResult: ...
@overload
def rescore_audit(
    states: Path | str,
    changes: Mapping[str, Any] | None = ...,
    *,
    shard: tuple[int, int] | None,
    **options: Unpack[_RescoreOptions],
) -> AuditResult | ShardResult: ...
def rescore_audit(
    states: Path | str,
    changes: Mapping[str, Any] | None = None,
    *,
    policy: PolicyLike = None,
    out: Path | str | None = None,
    compute: Compute | None = None,
    progress: Progress = ignore_progress,
    shard: tuple[int, int] | None = None,
) -> AuditResult | ShardResult:
    """Score an earlier audit's snapshots again, with other probes, another seed or another engine.

    Args:
        states: The earlier audit's directory.
        changes: Fields of `AuditConfig` that differ from that audit's. Fewer `snapshots` takes
            its first ones.
        policy: Needed only to supply custom terms. It must be the policy of that audit.
        out: As in `run_audit`.
        compute: Default: that audit's engine.
        progress: As in `run_audit`.
        shard: As in `run_audit`.
    """
    source, changes = AuditFolder.open(states), dict(changes or {})
    source.require_default_parts()
    if "branches" in changes:
        changes.setdefault("tolerance", None)
    sizes = {"push": source.plan.push, "probe": source.plan.probe}
    earlier = TypeAdapter(AuditConfig).validate_python(source.run.settings | sizes)
    config = replace(replace(earlier, **changes), training_snapshots=0)
    fixed = [key for key in _FIXED_BY_SNAPSHOTS if getattr(config, key) != getattr(earlier, key)]
    if fixed:
        raise RecauditError(
            f"The snapshots in {states} have their own {' and '.join(fixed)}. Omit that setting."
        )
    if config.snapshots > earlier.snapshots or changes.get("training_snapshots"):
        raise RecauditError(
            f"{states} holds {earlier.snapshots:,} snapshots per delay. Request at most that "
            "many, and no training snapshots."
        )
    audited = source.policy if policy is None else load_policy(policy)
    if audited.fingerprint != source.policy.fingerprint:
        raise RecauditError(
            f"{states} is an audit of another policy than {audited.path}. Omit POLICY."
        )
    if have_different_terms(source.run.settings["policy"], audited.identity):
        raise RecauditError(
            f"{states} was audited with other custom term functions. Give the same --term, or "
            "audit the policy again without --states."
        )
    compute = compute or Compute(engine=source.run.settings["engine"])
    return _Job(audited, config, source, out, compute, progress).run_audit(shard)


@dataclass
class _Job:
    """One process's work on an audit: the plan, some or all of the chunks, and the summary."""

    policy: Policy
    config: AuditConfig
    source: AuditFolder | None
    out: Path | str | None
    compute: Compute
    progress: Progress
    parts: EnvParts = EnvParts()

    def __post_init__(self) -> None:
        self.started_at, policy = time.monotonic(), self.policy
        fix_commands(
            policy.description.commands.ranges, None, self.config.command_values
        )  # checks names
        self.compute = policy.resolve_compute(self.compute)
        self.settings = {
            "policy": policy.identity,
            **make_settings(self.config),
            "states": None if self.source is None else self.source.run.digest,
            "engine": self.compute.engine,
        }
        if self.parts != EnvParts():
            env = Env(policy, InferenceActor(policy.network), self.config.kind, self.parts)
            self.settings["parts"] = env.hash_parts()

    def run_audit(self, shard: tuple[int, int] | None) -> AuditResult | ShardResult:
        """Run as `shard`, as a `jax.distributed` process, or as the only process."""
        if shard is not None:
            return self._run_shard(Shard(*shard))
        if (process := get_process_shard()) is not None:

            def run_process() -> dict[str, Any] | None:
                result = self._run_shard(process)
                return result.to_json() if isinstance(result, AuditResult) else None

            summary = run_distributed(process, run_process, self.progress)
            return TypeAdapter(AuditResult).validate_python(summary)
        with begin_run(self.out, "audit", self.settings, self.policy.name) as run:
            if not run.finished:
                self._write_plan(run)
                self._score_chunks(AuditFolder(run), Shard(), run.get_scratch_directory())
            return self._finish_run(run)

    def _run_shard(self, shard: Shard) -> AuditResult | ShardResult:
        """Score the chunks of `shard`, and finish the audit if no others remain."""
        waiting = partial(self.progress, "Waiting for another shard to plan or finish the audit")
        with join_run(
            self.out,
            "audit",
            self.settings,
            self.policy.name,
            shard=shard.name,
            prepare=partial(self._write_plan, shard_count=shard.count),
            waiting=waiting,
        ) as run:
            if run.finished:
                return load_result(run)
            directory = AuditFolder(run)
            self._score_chunks(directory, shard, run.get_scratch_directory(shard.name))
            paths = [directory.chunk_path(numbers) for _, numbers in _list_chunks(directory)]
            with lock_shard_queue(run.path, waiting):
                missing = [index for index, path in enumerate(paths) if not path.is_file()]
                if not missing:
                    return self._finish_run(run)
            return ShardResult(
                path=run.path,
                shard=(shard.index, shard.count),
                chunks=len(paths),
                chunks_remaining=len(missing),
                waiting_for=tuple(sorted({index % shard.count for index in missing})),
                seconds=time.monotonic() - self.started_at,
            )

    def _make_runner(self, parts: EnvParts) -> HostRunner:
        self.progress("Compiling")
        return HostRunner.from_policy(self.policy, self.compute, self.config.kind, parts)

    def _write_plan(self, run: Run, shard_count: int = 1) -> None:
        """Store the plan, the findings and a copy of the policy, unless the plan exists."""
        directory, policy, config = AuditFolder(run), self.policy, self.config
        if directory.plan_path.is_file():
            return
        runner, findings = self._make_runner(EnvParts()), collect_static_findings(policy)
        if "parts" in self.settings:
            findings.append("Custom environment parts change the commands, falls or disturbances.")
        if self.source is None:
            findings += require_passing(policy, runner, config.command, config.command_values)
            plan = make_plan(policy, config, runner, self.progress, run)
        else:
            findings += read_findings(self.source)
            plan = make_rescoring_plan(self.source.plan, config, runner.width)
        if not directory.policy_path.is_dir():
            with atomic_directory(directory.policy_path) as copy:
                policy.save(copy)
        write_json(directory.path / FINDINGS, list(dict.fromkeys(findings)))
        directory.write_plan(split_plan(plan, shard_count))

    def _score_chunks(self, directory: AuditFolder, shard: Shard, scratch: Path) -> None:
        """Score and store the missing chunks of `shard`."""
        runner, checkpointer = self._make_runner(self.parts), RolloutCheckpointer(scratch)
        scorer = Scorer(runner, checkpointer, self.config, directory.plan)
        chunks = shard.select_chunks(_list_chunks(directory))
        sizes = [len(numbers) * len(part.delays) * part.branches for part, numbers in chunks]
        make_report = partial(make_partial_progress, self.progress, "Scoring branches")
        done, total = 0, sum(sizes)
        for (part, numbers), size in zip(chunks, sizes, strict=True):
            if not directory.chunk_path(numbers).is_file():
                checkpointer.report = make_report(done, 0, total)
                if self.source is None:
                    snapshots = take_snapshots(runner, checkpointer, self.config, part, numbers)
                else:
                    snapshots = self.source.episodes(numbers).snapshots
                checkpointer.report = make_report(done, size, total)
                directory.write_chunk(numbers, scorer.score_chunk(part, numbers, snapshots))
                checkpointer.clear()
            done += size
        checkpointer.clear()

    def _finish_run(self, run: Run) -> AuditResult:
        """Write the summary unless it exists, and return it."""
        if not run.finished:
            robot, seconds = self.policy.robot, time.monotonic() - self.started_at
            base = robot.model.body(robot.base).name
            result = summarize_audit(AuditFolder(run), self.policy.name, base, seconds)
            run.write_summary(result.to_json())
        return load_result(run)


def _list_chunks(directory: AuditFolder) -> list[tuple[Part, range]]:
    return [(part, numbers) for part in directory.plan.parts for numbers in part.chunks()]
