"""Reads from a function's bytecode which names it uses, and how."""

import dis
import functools
from collections.abc import Collection
from types import CodeType, FrameType

#: Before a name, it says that the code may assign it. Alone, that the code may set an item.
ASSIGNS = "="
_STORES = ("STORE_ATTR", "STORE_GLOBAL", "STORE_DEREF", "STORE_SUBSCR")
_ADDS_ITEMS = ("append", "extend", "insert", "update", "setdefault")
_CHANGES = (*_ADDS_ITEMS, "appendleft", "pop", "popleft", "clear", "remove", "__setitem__")
_FILLS = ("append", "extend", "add", "update", "__setitem__")


@functools.lru_cache(maxsize=4096)
def names_used(code: CodeType) -> frozenset[str]:
    texts = [each for each in code.co_consts if isinstance(each, str) and each.isidentifier()]
    stores = [each for each in dis.get_instructions(code) if each.opname in _STORES]
    assigned = [ASSIGNS + (each.argval if isinstance(each.argval, str) else "") for each in stores]
    assigned += [ASSIGNS for name in code.co_names if name in _ADDS_ITEMS]
    return frozenset((*code.co_names, *code.co_freevars, *texts, *assigned, code.co_name))


@functools.lru_cache(maxsize=4096)
def names_changed(code: CodeType) -> frozenset[str]:
    """Those that it assigns or writes into, as in `a.b = 1`, `b[0] = 1`, `b.pop()` and `b.mul_(2)`."""
    steps, found = _steps(code), {name[1:] for name in names_used(code) if name.startswith(ASSIGNS)}
    last: dict[tuple[int, int], str] = {}
    for step in steps:
        is_change = _is_method(step) and (step.argval in _CHANGES or step.argval.endswith("_"))
        if is_change or step.opname in ("STORE_SUBSCR", "DELETE_SUBSCR"):
            found.add(last.get(_start(step), ""))
        elif _is_load(step) and "CONST" not in step.opname:
            last[_start(step)] = "" if "FAST" in step.opname else step.argval
    return frozenset(found - {""})


def only_fills(code: CodeType, names: Collection[str], may_clear: bool) -> bool:
    """Whether it never looks into the containers of these names, as in `log[key].append(value)`."""
    methods = (*_FILLS, *["clear"] * may_clear)
    steps = _steps(code)
    for place, step in enumerate(steps):
        if _is_load(step) and step.argval in names:
            # The rest of the expression that it begins.
            rest = [each for each in steps[place + 1 :] if _start(each) == _start(step)]
            kinds = [each.opname for each in rest]
            is_a_function = bool(kinds) and "CALL" in kinds[0]
            stores = "STORE_SUBSCR" in kinds and "COPY" not in kinds
            if not (
                is_a_function or stores or any(_is_load(each) and each.argval in methods for each in rest)
            ):
                return False
    return True


def first_argument(frame: FrameType) -> list[str]:
    """In the call that the frame is making, as `["self", "batches"]` in `next(self.batches)`."""
    steps = _steps(frame.f_code)
    *before, call = (each for each in steps if each.offset <= frame.f_lasti)
    inside = [each for each in before if _is_load(each) and _start(each) > _start(call)]
    first = min(map(_start, inside), default=None)
    return [each.argval for each in inside if _start(each) == first]


@functools.lru_cache(maxsize=256)
def _steps(code: CodeType) -> list[dis.Instruction]:
    return [each for each in dis.get_instructions(code) if each.opname not in ("PUSH_NULL", "EXTENDED_ARG")]


def _is_load(step: dis.Instruction) -> bool:
    return step.opname.startswith("LOAD") and step.opname != "LOAD_CLOSURE" and isinstance(step.argval, str)


def _is_method(step: dis.Instruction) -> bool:
    return step.opname == "LOAD_METHOD" or (step.opname == "LOAD_ATTR" and "NULL" in step.argrepr)


def _start(step: dis.Instruction) -> tuple[int, int]:
    where = step.positions
    return (where.lineno or 0, where.col_offset or 0) if where else (0, 0)
