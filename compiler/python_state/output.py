"""Holds back what the model's Python prints or logs, since a run that is undone must leave no text."""

import contextlib
import functools
import io
import logging
import threading
from collections.abc import Callable
from typing import Any

#: Functions that send something out of the program, whoever calls them.
SENDS = frozenset({"write", "writelines", "writerow", "writerows", "put", "put_nowait", "send", "sendall"})


class HeldOutput:
    """Shadows `print` in the user's modules, and a method of their text files and loggers, in this thread."""

    def __init__(self) -> None:
        #: Calling them in order lets the output go.
        self.held: list[Callable[[], Any]] = []
        self._shadowed: list[tuple[dict[str, Any], str]] = []
        self._thread = threading.get_ident()

    def hold_print(self, space: dict[str, Any]) -> None:
        self._shadow(space, "print", print, self._print)

    def hold(self, value: Any) -> None:
        if value is logging:
            value = logging.root
        if issubclass(type(value), logging.Logger):
            self._shadow(vars(value), "callHandlers", value.callHandlers, self._log)
        elif issubclass(type(value), io.TextIOBase):
            self._shadow(vars(value), "write", value.write, self._write)

    def close(self) -> None:
        while self._shadowed:
            table, name = self._shadowed.pop()
            del table[name]

    def release(self) -> None:
        while self.held:
            self.held.pop(0)()

    def _shadow(self, table: dict[str, Any], name: str, real: Any, holding: Any) -> None:
        def shadow(*args: Any, **kwargs: Any) -> Any:
            is_ours = threading.get_ident() == self._thread and self._shadowed
            return holding(real, *args, **kwargs) if is_ours else real(*args, **kwargs)

        if name not in table:
            table[name] = shadow
            self._shadowed.append((table, name))

    def _print(self, real: Any, *values: Any, file: Any = None, flush: bool = False, **options: Any) -> None:
        real(*values, file=(text := io.StringIO()), **options)
        self.held.append(functools.partial(real, text.getvalue(), end="", file=file, flush=flush))

    def _log(self, real: Any, record: logging.LogRecord) -> None:
        with contextlib.suppress(TypeError, ValueError):  # The handlers report a wrong format.
            record.msg, record.args = record.getMessage(), None
        self.held.append(functools.partial(real, record))

    def _write(self, real: Any, text: str) -> int:
        self.held.append(functools.partial(_write_if_open, real, text))
        return len(text)


def _write_if_open(write: Any, text: str) -> None:
    if not write.__self__.closed:
        write(text)
