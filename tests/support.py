"""Ways to run the command line, and to make variants of the bundled walker."""

import contextlib
import io
import json
import shutil
import sys
from typing import NamedTuple
from unittest import mock

from recaudit.cli.main import main
from recaudit.store.paths import get_bundled_path

COMMAND = (sys.executable, "-m", "recaudit")


class Outcome(NamedTuple):
    code: int
    stdout: str
    stderr: str

    @property
    def json(self):
        return json.loads(self.stdout)


def cli(*arguments):
    """Run the command line in this process, which saves importing JAX again."""
    stdout, stderr = io.StringIO(), io.StringIO()
    with (
        mock.patch.object(sys, "argv", ["recaudit", *map(str, arguments)]),
        contextlib.redirect_stdout(stdout),
        contextlib.redirect_stderr(stderr),
    ):
        try:
            main()
        except SystemExit as stop:
            return Outcome(stop.code or 0, stdout.getvalue(), stderr.getvalue())
    return Outcome(0, stdout.getvalue(), stderr.getvalue())


def edited_copy(directory, file, old, new, source="walker"):
    """A copy of a bundled policy with some text replaced in one of its files."""
    shutil.copytree(get_bundled_path(source), directory)
    text = (directory / file).read_text()
    assert old in text
    (directory / file).write_text(text.replace(old, new))
    return directory
