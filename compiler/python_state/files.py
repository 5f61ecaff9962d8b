"""Files as state."""

import contextlib
import io
import os
from collections.abc import Collection
from pathlib import Path
from typing import Any

from stagecut.compiler.python_state.holders import Holder

_LARGEST_BACKUP = 1 << 28


class _Offset(Holder):
    def read(self) -> Any:
        # A text file that a loop has read from cannot tell.
        with contextlib.suppress(OSError, ValueError):
            return self.value.tell()
        return None

    def write(self, state: Any, keys: Collection[Any]) -> None:
        if state is not None and not self.value.closed:
            self.value.seek(state)


class _InMemory(Holder):
    def read(self) -> Any:
        return None if self.value.closed else (self.value.getvalue(), self.value.tell())

    def write(self, state: Any, keys: Collection[Any]) -> None:
        if state is not None and not self.value.closed:
            self.value.seek(0)
            self.value.truncate(self.value.write(state[0]))
            self.value.seek(state[1])


def file_holder(file: Any) -> Holder | None:
    """For one that the code may read from. What it writes to a text file is held back instead."""
    if type(file) is io.BytesIO:
        return _InMemory(file)
    with contextlib.suppress(OSError, ValueError):
        is_read = file.tell() < len(file.getvalue()) if type(file) is io.StringIO else not file.writable()
        return _Offset(file) if is_read and file.seekable() else None
    return None


class Backups:
    """Puts back the files that lowering has written made-up numbers to."""

    def __init__(self) -> None:
        self._before: dict[Path, bytes | None] = {}

    def add(self, file: Any) -> None:
        """Call it before the file is opened for writing."""
        if (
            not isinstance(file, str | os.PathLike)
            or (path := Path(os.fsdecode(file)).absolute()) in self._before
        ):
            return
        with contextlib.suppress(OSError):
            if not os.path.lexists(path):
                self._before[path] = None
            elif path.is_file() and path.stat().st_size <= _LARGEST_BACKUP:
                self._before[path] = path.read_bytes()

    def restore(self) -> None:
        while self._before:
            path, data = self._before.popitem()
            with contextlib.suppress(OSError):
                path.unlink() if data is None else path.write_bytes(data)
