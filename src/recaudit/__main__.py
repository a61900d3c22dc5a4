"""The entry point of `recaudit` and `python -m recaudit`. It handles Ctrl-C from the first import."""

import _thread
import signal
import sys
import time
from types import FrameType

_IMPORT_TIMEOUT_S = 5.0
"""How long an interrupt waits for an import to end."""


class _InterruptHandler:
    """Raises KeyboardInterrupt where it can propagate.

    Inside an import, an extension module turns it into ImportError or aborts. Inside a finalizer
    or a garbage collector callback, Python prints and discards it. Both cases are retried.
    """

    def __init__(self) -> None:
        self.interrupt_time: float | None = None

    def handle_signal(self, _signal_number: int, frame: FrameType | None) -> None:
        self.interrupt_time = self.interrupt_time or time.monotonic()
        while frame is not None and "importlib._bootstrap" not in frame.f_code.co_filename:
            frame = frame.f_back
        if frame is None or time.monotonic() - self.interrupt_time > _IMPORT_TIMEOUT_S:
            raise KeyboardInterrupt
        _thread.start_new_thread(_resend_interrupt, ())

    def handle_unraisable(self, unraisable: sys.UnraisableHookArgs) -> None:
        if unraisable.exc_type is KeyboardInterrupt:
            _thread.start_new_thread(_resend_interrupt, ())
        else:
            sys.__unraisablehook__(unraisable)


def _resend_interrupt() -> None:
    time.sleep(0.01)
    _thread.interrupt_main()


def main() -> None:
    """Run the command line. After Ctrl-C, the exit code is 130 whatever else was raised."""
    handler = _InterruptHandler()
    try:
        if signal.getsignal(signal.SIGINT) is not signal.SIG_IGN:  # as in a background job
            signal.signal(signal.SIGINT, handler.handle_signal)
        sys.unraisablehook = handler.handle_unraisable
        from recaudit.cli.main import main as run_command

        run_command()
    except Exception as error:  # `run_command` reports its own errors, so an import failed
        if handler.interrupt_time is None:
            print(f"Error: recaudit cannot start: {error!r}. Reinstall it.", file=sys.stderr)
        sys.exit(3)
    finally:
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # exit handlers would print a traceback
        if handler.interrupt_time is not None:
            sys.exit(130)


if __name__ == "__main__":
    main()
