"""Turns SIGTERM and Ctrl-C into a request that the loop answers between steps."""

import signal
import threading
import time
from collections.abc import Callable
from typing import Any, Self

# Tools such as `timeout` signal a process and then its group, which is still one request.
_SAME_REQUEST_SECONDS = 1.0


class StopRequest:
    """`signal` is the first one's number, or 0. A second Ctrl-C interrupts at once."""

    def __init__(self, on_request: Callable[[], None] = lambda: None) -> None:
        self.signal = 0
        self._on_request, self._time = on_request, 0.0
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGTERM, signal.SIGINT):
                if signal.getsignal(number) is not signal.SIG_IGN:
                    self._previous[number] = signal.signal(number, self._handle)
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _handle(self, number: int, frame: object) -> None:
        if not self.signal:
            self.signal, self._time = number, time.monotonic()
            self._on_request()
        elif number == signal.SIGINT and time.monotonic() - self._time > _SAME_REQUEST_SECONDS:
            raise KeyboardInterrupt
