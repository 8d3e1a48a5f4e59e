"""What differs between operating systems: file names, links, signals and the shell."""

import contextlib
import os
import shlex
import signal
import sys
import tempfile
from pathlib import Path

import pytest
from helpers import python

IS_WINDOWS = sys.platform == "win32"
KILLED = 1 if IS_WINDOWS else -9  # the status of a process after `Popen.kill`
TERMINATE = signal.SIGBREAK if IS_WINDOWS else signal.SIGTERM  # asks a process to end

# A shell's background jobs ignore SIGINT, so this sets Python's usual handler again. Windows can
# only signal a whole console, so there a thread raises the signal that `send_signal` writes down.
STOPPABLE = """
import os, pathlib, signal, sys, threading, time
def raise_requested_signal(request):
    while not request.exists():
        time.sleep(0.005)
    signal.raise_signal(int(request.read_text()))
if sys.platform == "win32":
    request = pathlib.Path("signal").absolute()
    threading.Thread(target=raise_requested_signal, args=[request], daemon=True).start()
signal.signal(signal.SIGINT, signal.default_int_handler)
from resnetkit.cli import main
main()
"""


def stoppable(*arguments, **environment):
    """Start the command in a new process, which `send_signal` can reach."""
    return python("-c", STOPPABLE, *arguments, **environment)


def send_signal(process, number):
    """Send a signal to the one process that runs `STOPPABLE` in the current folder."""
    if IS_WINDOWS:
        Path("signal.partial").write_text(str(int(number)))
        Path("signal.partial").rename("signal")
    else:
        process.send_signal(number)


def shell_words(line):
    """Split a line into arguments, as this system's shell does."""
    if IS_WINDOWS:
        line = line.replace("\\", "\\\\").replace("'", "\\'")  # neither is special there
    return shlex.split(line)


def file_system_takes(name):
    """Return whether a file can have exactly this name."""
    with tempfile.TemporaryDirectory() as folder:
        with contextlib.suppress(OSError):
            Path(folder, name).touch()
        return os.listdir(folder) == [name]  # noqa: PTH208


def _makes_links():
    with tempfile.TemporaryDirectory() as folder:
        link = Path(folder, "link")
        with contextlib.suppress(OSError):
            link.symlink_to(folder)
        return link.is_symlink()


def _needs_device(path):
    # Wine shows Linux's /dev, but only on one of its drives.
    return pytest.mark.skipif(IS_WINDOWS or not Path(path).exists(), reason=f"needs {path}")


needs_dev_full = _needs_device("/dev/full")
needs_dev_fd = _needs_device("/dev/fd")
MAKES_LINKS = _makes_links()
needs_links = pytest.mark.skipif(
    not MAKES_LINKS, reason="needs symbolic links, which Wine lacks and Windows restricts"
)
needs_any_bytes_in_names = pytest.mark.skipif(
    not file_system_takes("\udce9"), reason="this file system takes only Unicode names"
)
