"""A disk cache for small results that are slow to compute, such as a calibration."""

import hashlib
import json
from collections.abc import Callable
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any

from recaudit.errors import RecauditError
from recaudit.store.files import read_json, write_json
from recaudit.store.paths import get_cache_directory
from recaudit.store.validation import validate_record

FORMAT = 1


def load_or_compute(
    shipped: Path,
    inputs: tuple[object, ...],
    compute: Callable[[], dict[str, Any]],
    copy: Path | None = None,
    *,
    schema: type = dict,
) -> dict[str, Any]:
    """Return the record for `inputs` from `shipped` or the cache, or `compute` and cache it.

    The record is also written to `copy`, from where a user can move it to `shipped`. One is ignored
    if it has other inputs or does not validate as `schema`. A cache entry is also ignored if it is
    damaged, or if another release of recaudit or MuJoCo computed it.
    """
    stamp = {"format": FORMAT, "key": hashlib.sha256(repr(inputs).encode()).hexdigest()[:16]}
    cached = get_cache_directory() / shipped.stem / f"{stamp['key']}.json"
    record = _read_record(shipped, stamp, schema)
    if record is None:
        record = _read_record(cached, stamp, schema) or {}
        if record.pop("checksum", None) != _compute_checksum(record):
            record = stamp | compute()
            with suppress(OSError):  # a read-only home costs time, not the result
                write_json(cached, record | {"checksum": _compute_checksum(record)})
    if copy is not None:
        write_json(copy, record)
    return record


def _read_record(path: Path, stamp: dict[str, Any], schema: type) -> dict[str, Any] | None:
    with suppress(RecauditError):
        record = read_json(path)
        validate_record(record, schema, path)
        if isinstance(record, dict) and stamp.items() < record.items():
            return record
    return None


def _compute_checksum(record: dict[str, Any]) -> str:
    content = json.dumps([record, version("recaudit"), version("mujoco")])
    return hashlib.sha256(content.encode()).hexdigest()[:16]
