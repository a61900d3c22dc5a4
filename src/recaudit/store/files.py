"""Bounded reads and atomic writes. Nothing here unpickles."""

import csv
import io
import json
import os
import re
import shutil
import tomllib
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np

from recaudit.errors import RecauditError

PARTIAL = ".partial"
"""The suffix of a file or directory that is still being written."""
MAX_DEPTH = 100
"""Of nested arrays and tables in JSON and TOML."""
MAX_TEXT_BYTES = 64 * 2**20
"""Of a JSON, TOML or other text file."""

# tomllib takes quadratic time and memory in the number of parts of a dotted key.
_TOML_KEY_PART = r"""[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+"""
_LONG_TOML_KEY = re.compile(rf"(?:^|[\[{{,])(?:{_TOML_KEY_PART}\.){{{MAX_DEPTH}}}", re.MULTILINE)


def _make_partial_path(path: Path) -> Path:
    return path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}{PARTIAL}")


@contextmanager
def atomic_file(path: Path) -> Iterator[IO[bytes]]:
    """Yield a binary stream that reindices `path` once it is complete and synced."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = _make_partial_path(path)
    try:
        with partial.open("wb") as stream:
            yield stream
            stream.flush()
            os.fsync(stream.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


@contextmanager
def atomic_directory(path: Path) -> Iterator[Path]:
    """Yield a staging directory whose content appears at `path` once the block succeeds.

    A new `path` appears in one rename. An empty directory is kept, since it may be a working
    directory or a mount point, and receives each entry by a rename. Any other `path` is refused.
    """
    _require_empty(path)
    target = path.resolve()
    in_place = target.is_dir()
    partial = _make_partial_path(target / "staging" if in_place else target)
    partial.mkdir(parents=True)
    try:
        yield partial
        _require_empty(path)
        _move_entries(partial, target) if in_place else partial.replace(target)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _require_empty(path: Path) -> None:
    if path.exists() and (
        not path.is_dir() or any(entry.suffix != PARTIAL for entry in path.iterdir())
    ):
        raise RecauditError(f"{path} already exists. Give --out a new or empty directory.")


def _move_entries(source: Path, target: Path) -> None:
    """Move every entry of `source` into `target`, or none if one of the renames fails."""
    # A TOML file makes a directory a policy, so it goes last.
    entries = sorted(source.iterdir(), key=lambda entry: entry.suffix == ".toml")
    try:
        for entry in entries:
            entry.rename(target / entry.name)
    except BaseException:
        for entry in entries:
            if not entry.exists():
                (target / entry.name).rename(entry)
        raise


def write_bytes(path: Path, data: bytes) -> None:
    with atomic_file(path) as stream:
        stream.write(data)


def write_json(path: Path, value: Any) -> None:
    write_bytes(path, (json.dumps(value, indent=2, allow_nan=False) + "\n").encode())


def write_arrays(path: Path, arrays: Mapping[str, Any]) -> None:
    with atomic_file(path) as stream:
        np.savez(stream, allow_pickle=False, **arrays)


def write_csv(path: Path, columns: Mapping[str, Sequence[Any] | np.ndarray]) -> None:
    with atomic_file(path) as stream:
        text = io.TextIOWrapper(stream, encoding="utf-8", newline="")
        writer = csv.writer(text, lineterminator="\n")
        writer.writerow(columns)
        writer.writerows(zip(*columns.values(), strict=True))
        text.detach()


def read_bytes(path: Path, max_bytes: int | None = None) -> bytes:
    """Read `path`, and refuse it if it is larger than `max_bytes`."""
    try:
        with path.open("rb") as stream:
            data = stream.read(-1 if max_bytes is None else max_bytes + 1)
    except OSError as error:
        raise RecauditError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    if max_bytes is not None and len(data) > max_bytes:
        raise RecauditError(
            f"{path} exceeds the limit of {max_bytes / 2**20:g} MiB for this file type. Check the "
            "path, or remove the content that recaudit does not read."
        )
    return data


def read_text(path: Path) -> str:
    """Read a UTF-8 file, with or without a byte-order mark."""
    try:
        return read_bytes(path, MAX_TEXT_BYTES).decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise RecauditError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error


def read_json(path: Path, fix: str = "Restore it.") -> Any:
    """Parse a JSON file. `fix` ends the error message for an invalid one."""
    data = read_bytes(path, MAX_TEXT_BYTES)
    return _parse_document(json.loads, data, f"{path} is not valid JSON", fix)


def read_toml(path: Path) -> dict[str, Any]:
    return parse_toml(read_text(path), str(path))


def parse_toml(text: str, source: str) -> dict[str, Any]:
    """Parse TOML `text`. Error messages name `source`."""
    return _parse_document(_load_toml, text, f"{source} is not valid TOML", "Correct it.")


def _load_toml(text: str) -> dict[str, Any]:
    if _LONG_TOML_KEY.search(text):
        raise RecursionError
    return tomllib.loads(text)


def _parse_document[Data](parse: Callable[[Data], Any], data: Data, problem: str, fix: str) -> Any:
    try:
        document = parse(data)
        _check_depth(document)
    except RecursionError as error:
        raise RecauditError(
            f"{problem}: it is nested over {MAX_DEPTH} levels deep. {fix}"
        ) from error
    except ValueError as error:
        raise RecauditError(f"{problem}: {error}. {fix}") from error
    return document


def _check_depth(value: Any, depth: int = 1) -> None:
    if isinstance(value, dict | list):
        if depth > MAX_DEPTH:
            raise RecursionError
        for child in value.values() if isinstance(value, dict) else value:
            _check_depth(child, depth + 1)


def read_arrays(path: Path, fix: str = "Restore or remake it.") -> dict[str, np.ndarray]:
    """Read an `.npz` file. `fix` ends the error message for a damaged one."""
    data = read_bytes(path)
    try:
        with np.lib.npyio.NpzFile(io.BytesIO(data), allow_pickle=False) as archive:
            return {name: np.asarray(array) for name, array in archive.items()}
    except Exception as error:  # zipfile, zlib and NumPy's header parser share no error type
        raise RecauditError(
            f"{path} is not a complete .npz file of plain arrays ({error}). {fix}"
        ) from error


def read_columns(path: Path, needed: Iterable[str], rows: int) -> dict[str, np.ndarray]:
    """Read the `needed` columns of a numeric CSV file, which must have `rows` rows."""
    lines, names = read_text(path).splitlines(), list(needed)
    try:
        if len(lines) != rows + 1:
            raise ValueError(f"it should have {rows:,} rows")
        header = lines[0].split(",")
        if missing := [name for name in names if name not in header]:
            raise ValueError(f"it has no column '{missing[0]}'")
        indices = [header.index(name) for name in names]
        values = np.loadtxt(lines[1:], delimiter=",", usecols=indices, ndmin=2)
    except ValueError as error:
        raise RecauditError(
            f"{path} is damaged ({error}). Restore it, or repeat the run with a new --out."
        ) from error
    return dict(zip(names, values.T, strict=True))
