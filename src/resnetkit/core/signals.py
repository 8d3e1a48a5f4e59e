"""Holding back Ctrl-C and SIGTERM while something is half done."""

import contextlib
import signal
import sys
import threading
from collections.abc import Callable, Iterable, Iterator

# These ask a process to end. Windows never sends SIGTERM, and its Ctrl-Break serves that purpose.
TERMINATING_SIGNALS = [signal.SIGTERM]
if sys.platform == "win32":
    TERMINATING_SIGNALS.append(signal.SIGBREAK)
STOP_SIGNALS = (signal.SIGINT, *TERMINATING_SIGNALS)


@contextlib.contextmanager
def handling(
    handler: Callable[[int, object], None], signals: Iterable[signal.Signals] = STOP_SIGNALS
) -> Iterator[None]:
    """Send `signals` to `handler` during a block. Outside the main thread this does nothing."""
    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for number in signals:
                previous = signal.signal(number, handler)  # None if it was set outside Python
                stack.callback(signal.signal, number, previous or signal.SIG_DFL)
        yield


@contextlib.contextmanager
def uninterrupted() -> Iterator[None]:
    """Delay a KeyboardInterrupt until the block ends. A second signal does not wait."""
    interrupted = False

    def postpone(number: int, frame: object) -> None:
        nonlocal interrupted
        if interrupted:
            raise KeyboardInterrupt
        interrupted = True

    interrupting = [
        number for number in STOP_SIGNALS if signal.getsignal(number) is signal.default_int_handler
    ]
    with handling(postpone, interrupting):
        yield
    if interrupted:
        raise KeyboardInterrupt
