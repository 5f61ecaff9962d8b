"""Reads from a function's bytecode how it uses a tensor or a module."""

import dis
import functools
import itertools
from collections.abc import Iterator
from types import CodeType


def _after_loads(code: CodeType, name: str) -> Iterator[dis.Instruction]:
    pairs = itertools.pairwise(dis.get_instructions(code))
    return (after for step, after in pairs if step.argval == name and not step.opname.startswith("STORE"))


def only_resets(code: CodeType, name: str) -> bool:
    """As in `block.keys.zero_()`, for which no rank needs the old values."""
    return all(each.argval in ("zero_", "fill_") for each in _after_loads(code, name))


def may_call(code: CodeType, name: str) -> bool:
    """Whether it does more with that attribute than to go on to another."""
    loads = _after_loads(code, name) if name in code.co_names else ()
    return any(each.opname not in ("LOAD_ATTR", "LOAD_METHOD", "STORE_ATTR") for each in loads)


@functools.lru_cache(maxsize=4096)
def writes_to_an_argument(code: CodeType) -> bool:
    """As in `table[0] = x`, `table += x` and `table.add_(x)`. Its first argument is taken for `self`."""
    names, starts = set(code.co_varnames[1 : code.co_argcount + code.co_kwonlyargcount]), set()
    for step in dis.get_instructions(code):
        start = step.positions and (step.positions.lineno, step.positions.col_offset)
        name = step.argval if isinstance(step.argval, str) else ""
        if step.opname.startswith("LOAD_FAST") and name in names:
            starts.add(start)
        is_in_place = step.argrepr.endswith("=") if step.opname == "BINARY_OP" else name.endswith("_")
        if start in starts and (is_in_place or step.opname in ("STORE_SUBSCR", "STORE_SLICE")):
            return True
    return False
