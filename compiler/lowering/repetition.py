"""Finds state that the journal cannot see, such as that of a thread, a file or an object written in C.

If the user's code calls anything that could keep some, the model is lowered a second time. With all its
changes undone, and no clock or fresh seed read, it must then ask for the same numbers.
"""

from dataclasses import dataclass
from types import FrameType
from typing import Any

from stagecut.compiler.errors import Unsupported
from stagecut.compiler.lowering.doings import doings
from stagecut.compiler.lowering.script import Script
from stagecut.compiler.python_state.authors import package_of
from stagecut.compiler.python_state.journal import Journal

#: They keep no state, or none that the journal misses.
_KNOWN = {
    "stagecut", "torch", "numpy", "builtins", "math", "operator", "itertools", "functools", "collections",
    "contextlib", "dataclasses", "enum", "typing", "abc", "copy", "random", "logging", "warnings", "re",
    "time",
}  # fmt: skip
_NEVER_THE_SAME = ("time", "perf_counter", "monotonic", "process_time", "now", "urandom", "seed")


@dataclass
class Repetition:
    """Hears of the calls of one recording."""

    script: Script
    journal: Journal
    #: The first line that calls something which may keep state.
    doubt: str | None = None
    is_random: bool = False

    def called(self, caller: FrameType | None, module: Any) -> None:
        if self.doubt or not (caller and self.journal.is_users(caller.f_code)):
            return
        authors = self.script.authors
        if not (
            package_of(module).lstrip("_") in _KNOWN or authors.is_own(module) or authors.is_vouched(module)
        ):
            self.doubt = f"{package_of(module).lstrip('_')} ({caller.f_code.co_filename}:{caller.f_lineno})"

    def called_builtin(self, caller: FrameType, function: Any) -> None:
        is_address = function is id and self.journal.is_users(caller.f_code)
        self.is_random |= is_address or function.__name__.removesuffix("_ns") in _NEVER_THE_SAME
        self.called(caller, function.__module__ or type(function.__self__).__module__)

    def is_due(self) -> bool:
        """Whether this recording needs a second one. The same code needs it only once."""
        functions, repeated = {code for code, _ in self.script.functions}, self.script.lessons.repeated
        is_due = bool(self.doubt) and not self.is_random and not functions <= repeated
        repeated |= functions if is_due else set()
        return is_due

    def require_same(self, second: Script) -> None:
        theirs = doings(second)
        for key, (_, done) in doings(self.script).items():
            for ours, other in zip(done, theirs.get(key, (None, []))[1], strict=False):
                if ours[0] != other[0]:
                    break  # A cache may be full by now.
                if repr(ours) != repr(other):
                    raise Unsupported(
                        f"The model gives {ours[0][1]} other numbers on each call ({ours[0][0]}), from state "
                        f"that lowering cannot put back, perhaps through {self.doubt}. Keep that state in an "
                        "attribute, or get the numbers in the training loop and pass them in."
                    )
