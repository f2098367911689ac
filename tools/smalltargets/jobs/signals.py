"""SIGINT and SIGTERM as a request to stop, so that finished work is written first."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NoReturn

stop_requested = threading.Event()


class Interrupted(KeyboardInterrupt):
    def __init__(self, signal_number: int = signal.SIGINT) -> None:
        self.signal_number = signal_number


def raise_interrupted(signal_number: int) -> NoReturn:
    raise Interrupted(signal_number)


@contextmanager
def handle_signals(handler: Callable[[int], None]) -> Iterator[None]:
    """Install `handler` for the block. Only the main thread can, so elsewhere this does nothing."""
    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    previous = {number: signal.signal(number, lambda number, _: handler(number)) for number in numbers}
    try:
        yield
    finally:
        for number, previous_handler in previous.items():
            signal.signal(number, previous_handler or signal.SIG_DFL)


@contextmanager
def defer_signals() -> Iterator[None]:
    """The first signal sets `stop_requested`, and is raised after the block unless the block clears that event.

    A second signal is raised at once.
    """
    received: list[int] = []

    def request_stop(signal_number: int) -> None:
        if stop_requested.is_set():
            raise_interrupted(signal_number)
        received.append(signal_number)
        stop_requested.set()

    try:
        with handle_signals(request_stop):
            yield
        if stop_requested.is_set():
            raise Interrupted(*received[-1:])
    finally:
        if threading.current_thread() is threading.main_thread():
            stop_requested.clear()
