"""Ctrl-C, held back while something is half written."""

import contextlib
import signal
import threading
from collections.abc import Iterator


@contextlib.contextmanager
def uninterrupted() -> Iterator[None]:
    """A signal that would raise KeyboardInterrupt does so when the block ends. A second one does not wait."""
    held: list[int] = []

    def hold(number: int, frame: object) -> None:
        if held:
            raise KeyboardInterrupt
        held.append(number)

    with contextlib.ExitStack() as stack:
        for number in (
            (signal.SIGINT, signal.SIGTERM)
            if threading.current_thread() is threading.main_thread()
            else ()
        ):
            if signal.getsignal(number) is signal.default_int_handler:
                stack.callback(signal.signal, number, signal.default_int_handler)
                signal.signal(number, hold)
        yield
    if held:
        raise KeyboardInterrupt
