"""The locations of the bundled models and the cache."""

import os
from pathlib import Path

import platformdirs


def get_bundled_path(name: str) -> Path:
    """Return the path of a file or directory of the bundled humanoid, such as `walker`."""
    package = Path(__file__).resolve().parents[1]
    # A wheel holds the models inside the package; a checkout holds them beside src/.
    root = package if (package / "models").is_dir() else package.parents[1]
    return root / "models" / "humanoid" / name


def get_cache_directory() -> Path:
    """Return the directory of calibrations and compiled programs. It is safe to delete."""
    return Path(os.environ.get("RECAUDIT_CACHE") or platformdirs.user_cache_dir("recaudit"))
