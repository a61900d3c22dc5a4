"""Start and call the child processes that run a user's controller."""

import os
import socket
import subprocess
import sys
import weakref
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from recaudit.errors import RecauditError

# Not multiprocessing.Process: it would import the caller's main script again in each child.
_BOOTSTRAP = (
    "import sys; from multiprocessing.connection import Connection; "
    "from recaudit.engines.controller_worker import serve_requests; "
    "serve_requests(Connection(int(sys.argv[1])))"
)
_SINGLE_THREADED = dict.fromkeys(
    ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1"
)


@dataclass(frozen=True)
class ControllerSource:
    """A class in a Python file."""

    path: Path
    class_name: str

    @classmethod
    def from_text(cls, text: str) -> ControllerSource:
        """Parse `FILE.py:CLASS`."""
        file, _, class_name = text.rpartition(":")
        if not file.endswith(".py") or not class_name.isidentifier():
            raise RecauditError(f"--controller is '{text}'; expected FILE.py:CLASS.")
        if not Path(file).is_file():
            raise RecauditError(f"The controller file {file} does not exist. Check the path.")
        return cls(Path(file), class_name)

    def __str__(self) -> str:
        return f"{self.path}:{self.class_name}"


class ControllerProcess:
    """One `ControllerWorker` in a child process, which ends when this object is collected."""

    def __init__(self, source: ControllerSource) -> None:
        self._source = source
        own_end, child_end = socket.socketpair()
        with child_end:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", _BOOTSTRAP, str(child_end.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=2,  # the controller's prints must not corrupt --json
                pass_fds=[child_end.fileno()],
                env=_SINGLE_THREADED | os.environ,
            )
        self._connection = Connection(own_end.detach())
        self.is_usable = True
        """False after an interrupted call, whose reply would answer the next one."""
        weakref.finalize(self, _stop_process, self._process)

    def call_worker(self, method: str, *arguments: Any, **keywords: Any) -> Any:
        """Call a method of the `ControllerWorker`, and return its result or raise its error."""
        self.is_usable = False
        try:
            self._connection.send((method, arguments, keywords))
            result = self._connection.recv()
            self.is_usable = True
        except EOFError, ConnectionError:
            raise RecauditError(
                f"The process of the controller {self._source} ended with exit status "
                f"{self._process.wait()}. Any output of it is above. Correct the controller."
            ) from None
        if isinstance(result, RecauditError):
            raise result
        return result


def _stop_process(process: subprocess.Popen[bytes]) -> None:
    process.kill()
    process.wait()
