"""Holding back Ctrl-C while something is half written."""

import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from resnetkit.core.signals import uninterrupted


@pytest.fixture(autouse=True)
def ctrl_c_interrupts():
    """A process that was started in the background ignores Ctrl-C."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)


def test_the_first_ctrl_c_waits_for_the_block_and_the_second_does_not():
    survived = []
    with pytest.raises(KeyboardInterrupt), uninterrupted():
        signal.raise_signal(signal.SIGINT)
        survived.append("one")
    with pytest.raises(KeyboardInterrupt), uninterrupted():
        signal.raise_signal(signal.SIGINT)
        signal.raise_signal(signal.SIGINT)
        survived.append("two")
    assert survived == ["one"]
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_a_callers_own_handler_stays_in_force():
    received = []
    signal.signal(signal.SIGINT, lambda number, frame: received.append(number))
    with uninterrupted():
        signal.raise_signal(signal.SIGINT)
        assert received == [signal.SIGINT]


def test_another_thread_changes_no_handler():
    def handler_inside_the_block():
        with uninterrupted():
            return signal.getsignal(signal.SIGINT)

    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(handler_inside_the_block).result() is signal.default_int_handler
