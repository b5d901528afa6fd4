"""Runs `tvmcast serve` on a free port of loopback, in a process that cannot import PyTorch."""

import contextlib
import os
import subprocess
import sys

_MAIN = """import sys
sys.modules["torch"] = None
from tvmcast.cli.commands import main
sys.exit(main())
"""


@contextlib.contextmanager
def served(path, *flags, **variables):
    """Gives the process and its URL. The server must have logged nothing else by the end."""
    command = [sys.executable, "-c", _MAIN, "serve", str(path), "--port", "0", *flags]
    with subprocess.Popen(
        command, stderr=subprocess.PIPE, text=True, env=os.environ | variables
    ) as process:
        try:
            line = process.stderr.readline()
            assert line.startswith("serving"), line + process.stderr.read()
            yield process, line.split()[-1]
        finally:
            process.terminate()
        assert process.stderr.read() == ""
