"""Open files as state."""

import contextlib
import io
from collections.abc import Collection
from typing import Any

from stagecut.compiler.python_state.holders import Holder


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
