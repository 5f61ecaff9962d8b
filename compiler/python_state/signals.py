"""Keeps the handlers of signals from running in the middle of the model's Python."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from types import FrameType

#: An alarm, like Ctrl-C, is there to end what hangs.
_DEFERRED = tuple(each for each in signal.valid_signals() if each != getattr(signal, "SIGALRM", None))


@contextlib.contextmanager
def signals_deferred() -> Iterator[None]:
    """A handler would find the fake model, and what it set would be undone."""
    is_main = threading.current_thread() is threading.main_thread()
    found = {each: signal.getsignal(each) for each in _DEFERRED if is_main}
    handlers = {
        number: each
        for number, each in found.items()
        if callable(each) and each is not signal.default_int_handler
    }
    arrived: list[int] = []

    def defer(number: int, frame: FrameType | None) -> None:
        arrived.append(number)

    try:
        for number in handlers:
            signal.signal(number, defer)
        yield
    finally:
        for number, handler in handlers.items():
            if signal.getsignal(number) is defer:
                signal.signal(number, handler)
        for each in arrived:
            signal.raise_signal(each)


def handles_signal(frame: FrameType) -> bool:
    """A handler is given the frame that it interrupts."""
    values = list(frame.f_locals.values())
    values += [item for each in values if type(each) is tuple for item in each[-1:]]
    return any(each is frame.f_back for each in values)
