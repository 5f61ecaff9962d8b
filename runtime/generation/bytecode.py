"""Reads from a function's bytecode how it uses a tensor or a module."""

import dis
import functools
import itertools
from collections.abc import Iterator
from types import CodeType

from stagecut.compiler.python_state.names import steps_of, variable_at, variables_in


def _after_loads(code: CodeType, name: str) -> Iterator[dis.Instruction]:
    pairs = itertools.pairwise(steps_of(code))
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
    """As in `table[0] = x`, `table += x` and `table.add_(x)`, also under another name.

    Its first argument is taken for `self`.
    """
    steps, names = steps_of(code), _arguments_and_aliases(code)
    for step in steps:
        name = step.argval if isinstance(step.argval, str) and "CONST" not in step.opname else ""
        is_in_place = step.argrepr.endswith("=") if step.opname == "BINARY_OP" else name.endswith("_")
        if (is_in_place or step.opname == "STORE_SUBSCR") and variable_at(step, steps) in names:
            return True
    return False


def _arguments_and_aliases(code: CodeType) -> set[str]:
    """An alias is assigned from an expression that begins with one and has no arithmetic, as `table[0]`."""
    names = set(code.co_varnames[1 : code.co_argcount + code.co_kwonlyargcount])
    is_alias: bool | None = None
    for before, step in itertools.pairwise(steps_of(code)):
        if before.opname.startswith(("STORE", "POP")) and not step.opname.startswith(("STORE", "UNPACK")):
            is_alias = None
        if step.opname == "STORE_FAST":
            names.update([step.argval] if is_alias else ())
        elif step.opname.startswith("LOAD") and is_alias is None:
            is_alias = any(each in names for each in variables_in(step)[:1])
        elif step.opname == "BINARY_OP":
            is_alias = False
    return names
