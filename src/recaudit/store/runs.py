"""Run directories. Each records its settings, so the same command resumes or reprints it."""

import hashlib
import json
import re
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

import filelock

from recaudit.errors import RecauditError
from recaudit.store.files import PARTIAL, read_json, write_json
from recaudit.store.validation import (
    RECOMPUTE_FIX,
    RESTART_FIX,
    Manifest,
    StoredSettings,
    validate_record,
)

FORMAT = 1
MANIFEST = "run.json"
SUMMARY = "summary.json"
SCRATCH = "scratch"
_SHARDS = "shards"
"""Holds a lock and a scratch directory per shard until the run is finished."""
_LOCK = ".lock"
_QUEUE_LOCK = ".turn"
"""Shards queue for this lock, so one that finds `_LOCK` held knows that no shard holds it."""


def check_format(found: Any, supported: int, path: Path) -> None:
    """Raise unless the format version `found` in `path` is `supported`."""
    if type(found) is not int:
        raise RecauditError(
            f"{path} has format {found!r}, which is not an integer. Set format to {supported}."
        )
    if found != supported:
        raise RecauditError(
            f"{path} has format {found}, and this release reads format {supported}. "
            "Upgrade recaudit."
        )


@dataclass(frozen=True)
class Run:
    """The output directory of one stage. It is finished once it has a summary."""

    path: Path
    kind: str
    settings: dict[str, Any]

    @property
    def finished(self) -> bool:
        return (self.path / SUMMARY).is_file()

    @property
    def digest(self) -> str:
        """A hash of the settings, by which later runs name this one as their input."""
        return _hash_settings(self.settings)

    def read_summary(self) -> dict[str, Any]:
        """Return the stored summary as JSON values."""
        path = self.path / SUMMARY
        return validate_record(read_json(path, RECOMPUTE_FIX), dict[str, Any], path, RECOMPUTE_FIX)

    def read_result[Result](self, kind: type[Result]) -> Result:
        """Return the summary as the dataclass `kind`, with the directory's current `path`."""
        summary = self.read_summary() | {"path": self.path}
        return validate_record(summary, kind, self.path / SUMMARY, RECOMPUTE_FIX)

    def write_summary(self, summary: Mapping[str, Any]) -> None:
        """Write `summary` without its `path`. Call it last: it marks the run as finished."""
        write_json(
            self.path / SUMMARY, {key: value for key, value in summary.items() if key != "path"}
        )

    def get_scratch_directory(self, shard: str | None = None) -> Path:
        """Return the checkpoint directory of `shard`, or of the run's only writer."""
        return self.path / SCRATCH if shard is None else self.path / _SHARDS / shard


def open_run(path: Path, kind: str | None = None, *, finished: bool = True) -> Run:
    """Open a run directory. Raise if it has another `kind`, or must be `finished` and is not."""
    what = f"{'an' if kind and kind[0] in 'aeiou' else 'a'} {kind or 'run'}"
    if not (path / MANIFEST).is_file():
        problem = f"it has no {MANIFEST}" if path.exists() else "it does not exist"
        raise RecauditError(
            f"{path} is not {what} directory: {problem}. Give the directory that the command printed."
        )
    manifest = read_json(path / MANIFEST, RESTART_FIX)
    if not isinstance(manifest, dict) or not {"format", "kind", "settings"} <= manifest.keys():
        raise RecauditError(
            f"{path} is not {what} directory: recaudit did not write its {MANIFEST}, or the file is "
            f"damaged. {RESTART_FIX}"
        )
    check_format(manifest["format"], FORMAT, path / MANIFEST)
    validate_record(manifest, Manifest, path / MANIFEST)
    settings = StoredSettings(manifest["settings"])
    settings.path = path / MANIFEST
    run = Run(path, manifest["kind"], settings)
    if kind not in (None, run.kind):
        raise RecauditError(
            f"{path} is not {what} directory: it holds a {run.kind} run. Give another."
        )
    if finished and not run.finished:
        raise RecauditError(f"{path} is unfinished. Repeat the command that started it.")
    return run


@contextmanager
def begin_run(
    out: Path | str | None, kind: str, settings: Mapping[str, Any], label: str
) -> Iterator[Run]:
    """Create or resume the run with these `settings`, and lock it against other writers.

    Without `out`, the directory is under `runs/` and named after `label` and a hash of `settings`.
    """
    path, settings = _resolve_run(out, kind, settings, label)
    if _is_used(path) and (run := _reopen_run(path, kind, settings)).finished:
        yield run
        return
    with _lock_run(path, 0):
        if writing := _list_active_shards(path):
            raise RecauditError(
                f"Shards are writing to {path} ({len(writing):,}, such as {writing[0]}). "
                "Wait for them to end, or choose another --out."
            )
        _remove_partials(path)
        with _initialize_run(path, kind, settings) as run:
            yield run
        if run.finished:
            shutil.rmtree(path / _SHARDS, ignore_errors=True)


@contextmanager
def join_run(
    out: Path | str | None,
    kind: str,
    settings: Mapping[str, Any],
    label: str,
    *,
    shard: str,
    prepare: Callable[[Run], None],
    waiting: Callable[[], None],
) -> Iterator[Run]:
    """Open a run as one of several shards that write different files into its directory.

    Each shard calls `prepare` with exclusive access, and `waiting` while another has it. Inside the
    `with` block, the run is locked against `begin_run` and against a shard of the same name.
    Nothing is deleted until the last shard leaves a finished run.
    """
    path, settings = _resolve_run(out, kind, settings, label)
    if _is_used(path) and (run := _reopen_run(path, kind, settings)).finished:
        yield run
        return
    shard_lock = filelock.FileLock(path / _SHARDS / f"{shard}{_LOCK}")
    try:
        # `begin_run` holds the lock for a moment even when it is refused.
        with (
            lock_shard_queue(path, waiting),
            _lock_run(path, 1.0),
            _initialize_run(path, kind, settings) as run,
        ):
            if not run.finished:
                prepare(run)
            (path / _SHARDS).mkdir(exist_ok=True)
            try:
                shard_lock.acquire(blocking=False)
            except filelock.Timeout as error:
                raise RecauditError(
                    f"Shard {shard} is already writing to {path}. Give each job its own index."
                ) from error
        yield run
        with lock_shard_queue(path, waiting):
            shard_lock.release()
            if run.finished and not _list_active_shards(path):
                for directory in (_SHARDS, SCRATCH):
                    shutil.rmtree(path / directory, ignore_errors=True)
                _remove_partials(path)
    finally:
        shard_lock.release()


@contextmanager
def lock_shard_queue(path: Path, waiting: Callable[[], None]) -> Iterator[None]:
    """Hold the lock that serializes shards, and call `waiting` every 0.5 s until it is free."""
    path.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(path / _QUEUE_LOCK)
    while True:
        try:
            held = lock.acquire(timeout=0.5)
            break
        except filelock.Timeout:
            waiting()
    with held:
        yield


@contextmanager
def _lock_run(path: Path, timeout_s: float) -> Iterator[None]:
    path.mkdir(parents=True, exist_ok=True)
    try:
        lock = filelock.FileLock(path / _LOCK).acquire(timeout=timeout_s)
    except filelock.Timeout as error:
        raise RecauditError(
            f"Another process is writing to {path}. Wait for it, or choose another --out."
        ) from error
    with lock:
        yield


@contextmanager
def _initialize_run(path: Path, kind: str, settings: Mapping[str, Any]) -> Iterator[Run]:
    """Yield the run in the locked directory `path`, writing its manifest if it is new."""
    if not _is_used(path):
        versions = {name: version(name) for name in ("recaudit", "mujoco", "jax", "numpy")}
        manifest = {"format": FORMAT, "kind": kind, "settings": settings, "versions": versions}
        write_json(path / MANIFEST, manifest)
    try:
        yield _reopen_run(path, kind, settings)
    except RecauditError:
        if {entry.name for entry in path.iterdir()} <= {MANIFEST, _LOCK, _QUEUE_LOCK}:
            # Refused before any work: leave the directory free for the corrected command.
            (path / MANIFEST).unlink()
        raise


def _list_active_shards(path: Path) -> list[str]:
    """List the shards that hold their locks. The OS releases the lock of a killed process."""
    active = []
    for lock in sorted((path / _SHARDS).glob(f"*{_LOCK}")):
        try:
            with filelock.FileLock(lock).acquire(blocking=False):
                pass
        except filelock.Timeout:
            active.append(lock.stem)
    return active


def _remove_partials(path: Path) -> None:
    for leftover in list(path.rglob(f".*{PARTIAL}")):
        shutil.rmtree(leftover) if leftover.is_dir() else leftover.unlink(missing_ok=True)


def _hash_settings(settings: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()[:8]


def _resolve_run(
    out: Path | str | None, kind: str, settings: Mapping[str, Any], label: str
) -> tuple[Path, dict[str, Any]]:
    """Return the run's path, and `settings` as they read back from JSON."""
    stored = json.loads(json.dumps(settings))
    slug = re.sub(r"[^A-Za-z0-9_]+", "-", label).strip("-")[:40]
    return Path(f"runs/{kind}-{slug}-{_hash_settings(stored)}" if out is None else out), stored


def _is_used(path: Path) -> bool:
    if not path.is_dir():
        return path.exists()
    return any(
        entry.name not in (_LOCK, _QUEUE_LOCK) and entry.suffix != PARTIAL
        for entry in path.iterdir()
    )


def _reopen_run(path: Path, kind: str, settings: Mapping[str, Any]) -> Run:
    if not (path / MANIFEST).is_file():
        raise RecauditError(
            f"{path} exists and is not a run directory. Choose a new or empty --out."
        )
    run = open_run(path, kind, finished=False)
    changes = [
        f"{key} is {stored} there and {requested} here"
        for key in {**settings, **run.settings}
        for stored, requested in [(run.settings.get(key), settings.get(key))]
        # A setting that only one side records is off on the other.
        if (stored != requested if key in settings and key in run.settings else stored or requested)
    ]
    if changes:
        raise RecauditError(
            f"{path} was made with other settings: {'; '.join(changes)}. "
            "Repeat its settings, or choose another --out."
        )
    return run
