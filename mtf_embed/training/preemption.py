"""Lets training save before Ctrl-C or a preemption's SIGTERM takes effect."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from typing import Any, Self


class PreemptionHandler:
    """A signal that comes inside `defer_signals` is delivered when this context exits.

    At any other time, and the second time, it takes effect at once.
    """

    def __init__(self) -> None:
        self.pending: int | None = None
        self._is_deferring = False
        self._handlers: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            for number in signal.SIGINT, signal.SIGTERM:
                if signal.getsignal(number) not in (signal.SIG_IGN, None):
                    self._handlers[number] = signal.signal(number, self._handle_signal)
        return self

    def __exit__(self, error_type: Any, *_: Any) -> None:
        self._restore_handlers()
        if self.pending and not error_type:
            signal.raise_signal(self.pending)

    @contextlib.contextmanager
    def defer_signals(self) -> Iterator[None]:
        self._is_deferring = True
        try:
            yield
        finally:
            self._is_deferring = False

    def _handle_signal(self, number: int, frame: Any) -> None:
        self._restore_handlers()
        if self._is_deferring:
            self.pending = number
        else:
            signal.raise_signal(number)

    def _restore_handlers(self) -> None:
        while self._handlers:
            signal.signal(*self._handlers.popitem())
