"""Time commands from start to exit, optionally with a separate cache directory."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path
from typing import Any, NamedTuple


class TimedOutput(NamedTuple):
    seconds: float
    stdout: str

    @property
    def json(self) -> Any:
        return json.loads(self.stdout)


def time_python(*arguments: object, cache: Path | None = None) -> TimedOutput:
    """Time a Python subprocess with `arguments`. Exit if its return code is nonzero."""
    environment = os.environ | ({} if cache is None else {"RECAUDIT_CACHE": str(cache)})
    start_time = time.perf_counter()
    command = [sys.executable, *map(str, arguments)]
    process = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    if process.returncode:
        raise SystemExit(f"{' '.join(command)} failed:\n{process.stderr}")
    return TimedOutput(time.perf_counter() - start_time, process.stdout)


def time_cli(*arguments: object, cache: Path | None = None) -> TimedOutput:
    """Time the recaudit CLI with `arguments`."""
    return time_python("-m", "recaudit", *arguments, cache=cache)
