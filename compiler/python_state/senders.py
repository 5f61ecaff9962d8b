"""Tells which calls send something out of the program, such as to a queue, a table or a logging service."""

import functools
import inspect
import types
from collections.abc import Callable
from typing import Any

from stagecut.compiler.python_state.authors import Authors, package_of
from stagecut.compiler.python_state.names import steps_of

#: They hand over their argument as it is, and read no tensor's value.
PUTS = ("put", "put_nowait")
_ALWAYS = (*PUTS, "writerow", "writerows")
#: These send if their caller drops the result.
_IF_DROPPED = (
    "write", "execute", "executemany", "track", "report", "set_postfix", "set_description",
    "post", "request", "urlopen", "send", "sendall", "sendto",
    "log", "log_metric", "log_metrics", "log_dict", "log_scalar", "log_text", "log_image", "report_scalar",
    "add_scalar", "add_scalars", "add_histogram", "add_text", "add_image", "add_images", "add_figure",
)  # fmt: skip
#: Functions that send something out of the program, whoever calls them.
SENDS = frozenset({"write", "writelines", "send", "sendall", *_ALWAYS})
_STANDARD = ("queue", "_queue", "csv", "_csv", "sqlite3", "multiprocessing", "urllib", "socket", "_socket")


def sending_methods(value: Any, authors: Authors) -> list[str]:
    """Those of a library's module or object."""
    is_module = isinstance(value, types.ModuleType)
    kinds = () if is_module else type(value).__mro__
    homes = [(vars(kind), kind.__module__) for kind in kinds] or [(vars(value), value.__name__)]
    return [
        name
        for space, home in homes
        if _may_send(home, authors)
        for name in space.keys() & {*_ALWAYS, *_IF_DROPPED}
        if callable(space[name]) and (is_module or inspect.getattr_static(type(value), name) is space[name])
    ]


def is_sending_function(value: Any, authors: Authors) -> bool:
    """For one that the code has imported by itself."""
    is_function = type(value) is types.FunctionType
    return is_function and value.__name__ in _IF_DROPPED and _may_send(value.__module__, authors)


def _may_send(module: str, authors: Authors) -> bool:
    if package_of(module) in _STANDARD or str(module).startswith("torch.utils.tensorboard"):
        return True
    return authors.is_third_party(module)


def is_sent(name: str, caller: types.FrameType, authors: Authors) -> bool:
    """Whether the user's code makes this call for its effect alone."""
    if not authors.is_own(caller.f_globals.get("__name__")):
        return False
    following = (each.opname for each in steps_of(caller.f_code) if each.offset > caller.f_lasti)
    return name in _ALWAYS or next(following, "") == "POP_TOP"


class AppendedFile:
    """What `open(path, "a")` gives while output is held."""

    def __init__(self, opening: Callable[[], Any], hold: Callable[[Callable[[], Any]], None]) -> None:
        self._opening, self._hold = opening, hold

    def write(self, data: Any) -> int:
        self._hold(functools.partial(self._append, data))
        return len(data)

    def writelines(self, lines: Any) -> None:
        for line in lines:
            self.write(line)

    def _append(self, data: Any) -> None:
        with self._opening() as file:
            file.write(data)

    def __getattr__(self, name: str) -> Any:
        with self._opening() as file:
            value = getattr(file, name)
            answer = value() if name in ("tell", "isatty") else None
        return (lambda: answer) if callable(value) else value

    def __enter__(self) -> "AppendedFile":
        return self

    def __exit__(self, *error: Any) -> None:
        """Each write opens and closes the file itself."""
