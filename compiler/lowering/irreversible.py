"""Refuses code that depends on state which lowering changes and cannot put back."""

from stagecut.compiler.errors import Unsupported
from stagecut.compiler.lowering.script import Line, Script
from stagecut.compiler.python_state.iterators import FORGETFUL
from stagecut.compiler.python_state.names import calls_method, depends_on, where_used

_STATISTICS = {"hits", "misses", "currsize"}


def refuse_irreversible(script: Script) -> None:
    """After a run."""
    moved = (
        f"the {'set' if type(change.holder.value) is set else 'iterator'} "
        f"`{min(change.names, default='')}` ({line.call.where(change.names)})"
        for line in script.calls()
        for change in line.call.changes
        # Nothing puts back the place in a set at which `pop` goes on.
        if not change.holder.reversible
        or (type(change.holder.value) in FORGETFUL and not change.new)
        or (type(change.holder.value) is set and _pops(line, change.names))
    )
    if source := next(moved, None):
        refuse_taking(source)
    for code, _ in script.functions:
        if "cache_info" in code.co_names and depends_on(code, _STATISTICS):
            raise Unsupported(
                f"The model computes with a cache's statistics ({where_used([code], _STATISTICS)}), which "
                "lowering changes. Count in an attribute, or read them in the training loop."
            )


def refuse_taking(source: str) -> None:
    raise Unsupported(
        f"The model takes items from {source}, and lowering cannot put them back. "
        "Count with a number, index a list, or take the item in the training loop and pass it in."
    )


def _pops(line: Line, names: set[str]) -> bool:
    return any(calls_method(code, names, "pop") for code in line.call.functions)
