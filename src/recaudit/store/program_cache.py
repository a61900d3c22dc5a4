"""JAX's cache of compiled programs, with a checksum on each entry.

JAX's own file cache writes in place, never replaces an entry and verifies none. XLA can crash on
a damaged entry, in that command and in every later one.
"""

import hashlib
from contextlib import suppress
from pathlib import Path

from recaudit.store.files import write_bytes

_CHECKSUM_BYTES = hashlib.sha256().digest_size


class ProgramCache:
    """JAX's `CacheInterface`. A damaged entry is a cache miss, and is then overwritten."""

    def __init__(self, directory: Path) -> None:
        self._path = directory
        with suppress(OSError):  # XLA stores its autotuning results in a subdirectory
            directory.mkdir(parents=True, exist_ok=True)

    def get(self, key: str) -> bytes | None:
        """Return the program stored under `key`, or None if it is missing or damaged."""
        try:
            data = (self._path / key).read_bytes()
        except OSError:
            return None
        checksum, program = data[:_CHECKSUM_BYTES], data[_CHECKSUM_BYTES:]
        return program if hashlib.sha256(program).digest() == checksum else None

    def put(self, key: str, value: bytes) -> None:
        """Store the program `value` under `key`, unless the directory is not writable."""
        with suppress(OSError):
            write_bytes(self._path / key, hashlib.sha256(value).digest() + value)


def enable_program_cache(directory: Path) -> None:
    """Cache compiled programs in `directory`, unless JAX already has a cache directory."""
    import jax
    from jax._src import compilation_cache  # JAX has no public way to supply a `CacheInterface`

    if not jax.config.jax_compilation_cache_dir:
        jax.config.update("jax_compilation_cache_dir", str(directory))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
        compilation_cache.get_file_cache = lambda path: (ProgramCache(Path(path)), path)  # type: ignore[assignment, return-value]
