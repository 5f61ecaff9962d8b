"""Holds back what the model's Python prints, logs or sends, since a run may be undone."""

import builtins
import contextlib
import copy
import functools
import io
import logging
import os
import pathlib
import shutil
import sys
import threading
from collections.abc import Callable, Collection, Iterable
from pathlib import Path
from typing import Any

import numpy as np

from stagecut.compiler.python_state.authors import Authors, package_of
from stagecut.compiler.python_state.deputies import Deputy, Shadow
from stagecut.compiler.python_state.files import Backups
from stagecut.compiler.python_state.holders import ABSENT
from stagecut.compiler.python_state.senders import (
    PUTS,
    AppendedFile,
    is_sending_function,
    is_sent,
    sending_methods,
)
from stagecut.compiler.structure import tensors_in

#: The built-in functions that it shadows in the user's modules.
SHADOWED = ("print", "open", "next", "getattr", "setattr")
_MOVES = ("replace", "rename", "remove", "unlink", "move", "copy", "copyfile")


class HeldOutput:
    """Shadows built-in functions in the user's modules, and methods of what they send to, in this thread."""

    def __init__(self, on_tensor: Callable[[str], None] = lambda _: None, only_text: bool = False) -> None:
        """`on_tensor` hears of a call that would read a tensor. With `only_text`, what is sent is dropped."""
        self._on_tensor, self._only_text = on_tensor, only_text
        #: Calling them in order lets the output go.
        self.held: list[Callable[[], Any]] = []
        #: Each table and key, with what was there and what is there now.
        self._shadowed: list[tuple[Any, str, Any, Any]] = []
        self._dropped = 0
        self._created: list[Path] = []
        self.backups = Backups()
        self._senders: dict[int, Any] = {}
        self._thread = threading.get_ident()

    @property
    def count(self) -> int:
        """Of the outputs so far, held or dropped."""
        return len(self.held) + self._dropped

    def hold_builtins(self, space: dict[str, Any], names: Collection[str], others: dict[str, Any]) -> None:
        """Each of the `others` serves for the built-in function of its name, and is given that first."""
        for name, holding in {"print": self._print, "open": self._open, **others}.items():
            if name in names and name not in space:
                self._shadow(space, name, getattr(builtins, name), holding)

    def hold(self, value: Any, authors: Authors, places: Iterable[tuple[Any, str]] = ()) -> None:
        """`places` are the tables and keys under which the code finds it."""
        if value is logging:
            value = logging.root
        if (value is pathlib or value is Path or issubclass(type(value), Path)) and id(
            io
        ) not in self._senders:
            self._senders[id(io)] = io
            self._shadow(vars(io), "open", io.open, self._open)  # It is what `Path.open` calls.
        if id(value) in self._senders or isinstance(value, type | Deputy):
            return
        self._senders[id(value)] = value
        if value is os or value is shutil:
            for name in vars(value).keys() & _MOVES if self._only_text else ():
                self._shadow(vars(value), name, getattr(value, name), functools.partial(self._move, authors))
        elif issubclass(type(value), logging.Logger):
            self._shadow(vars(value), "callHandlers", value.callHandlers, self._log)
        elif issubclass(type(value), io.TextIOBase | io.BufferedWriter | io.FileIO):
            self._shadow(vars(value), "write", value.write, self._write)
            if not issubclass(type(value), io.TextIOBase):
                self._shadow(vars(value), "fileno", value.fileno, _descriptor)
        elif is_sending_function(value, authors):
            for table, key in places:
                self._shadow(table, key, value, functools.partial(self._send, value.__name__, authors))
        elif methods := sending_methods(value, authors):
            target = value if hasattr(value, "__dict__") else Deputy(value)
            for name in methods:
                holding = functools.partial(self._send, name, authors)
                self._shadow(vars(target), name, getattr(value, name), holding)
            for table, key in places if target is not value else ():
                self._replace(table, key, target)

    def close(self) -> None:
        while self._shadowed:
            table, key, old, new = self._shadowed.pop()
            if table.get(key) is new and old is ABSENT:
                del table[key]
            elif table.get(key) is new:
                table[key] = old
        self.backups.restore()

    def remove_created(self) -> None:
        """For a run that is thrown away."""
        while self._created:
            with contextlib.suppress(OSError):
                if not (path := self._created.pop()).stat().st_size:
                    path.unlink()

    def release(self) -> None:
        while self.held:
            self.held.pop(0)()

    def _replace(self, table: Any, key: str, value: Any) -> None:
        self._shadowed.append((table, key, table.get(key, ABSENT), value))
        table[key] = value

    def _shadow(self, table: dict[str, Any], name: str, real: Any, holding: Any) -> None:
        def shadow(*args: Any, **kwargs: Any) -> Any:
            is_ours = threading.get_ident() == self._thread and self._shadowed
            return holding(real, *args, **kwargs) if is_ours else real(*args, **kwargs)

        self._replace(table, name, Shadow(table.get(name, ABSENT), shadow))

    def _print(self, real: Any, *values: Any, file: Any = None, flush: bool = False, **options: Any) -> None:
        real(*values, file=(text := io.StringIO()), **options)
        if isinstance(file, AppendedFile):
            file.write(text.getvalue())
        else:
            file = file or sys.stdout  # It may be redirected for a while.
            printing = functools.partial(real, text.getvalue(), end="", file=file, flush=flush)
            self.held.append(lambda: getattr(file, "closed", False) or printing())

    def _open(self, real: Any, /, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        opening = functools.partial(real, file, mode, *args, **kwargs)
        if self._only_text and not set(mode).isdisjoint("wx+"):
            self.backups.add(file)
        if "a" not in mode or "+" in mode:
            return opening()
        if isinstance(file, str | os.PathLike) and not os.path.lexists(file):
            opening().close()  # The next call may ask whether the file is new, to write a header.
            self._created.append(Path(file).absolute())
        return AppendedFile(opening, self._hold_sent)

    def _move(self, authors: Authors, real: Any, /, *args: Any, **kwargs: Any) -> Any:
        for file in args[:2] if authors.is_own(sys._getframe(3).f_globals.get("__name__")) else ():
            self.backups.add(file)
        return real(*args, **kwargs)

    def _send(self, name: str, authors: Authors, real: Any, /, *args: Any, **kwargs: Any) -> Any:
        caller = sys._getframe(3)
        if not is_sent(name, caller, authors):
            return real(*args, **kwargs)
        if name not in PUTS and tensors_in((args, kwargs)):
            self._on_tensor(f"it hands a tensor to {name} ({caller.f_code.co_filename}:{caller.f_lineno})")
        # The code may fill the same dict again before this is sent.
        if name not in PUTS:
            args = tuple(copy.copy(each) if type(each) in (dict, list, np.ndarray) else each for each in args)
        return self._hold_sent(functools.partial(real, *args, **kwargs))

    def _hold_sent(self, sending: Callable[[], Any]) -> None:
        if self._only_text:
            self._dropped += 1
        else:
            self.held.append(sending)

    def _log(self, real: Any, record: logging.LogRecord) -> None:
        with contextlib.suppress(TypeError, ValueError):  # The handlers report a wrong format.
            record.msg, record.args = record.getMessage(), None
        self.held.append(functools.partial(real, record))

    def _write(self, real: Any, text: Any) -> int:
        if not isinstance(text, str):
            self._hold_sent(functools.partial(_write_if_open, real, data := bytes(text)))
            return len(data)
        self.held.append(functools.partial(_write_if_open, real, text))
        return len(text)


def _descriptor(real: Any) -> int:
    """numpy would write straight to it, past what is held. Without one it calls `write`."""
    if package_of(sys._getframe(3).f_globals.get("__name__")) == "numpy":
        raise io.UnsupportedOperation("fileno")
    return int(real())


def _write_if_open(write: Any, text: str | bytes) -> None:
    if not write.__self__.closed:
        write(text)
