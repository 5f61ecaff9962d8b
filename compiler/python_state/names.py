"""Reads from a function's bytecode which names it uses, and how."""

import dis
import functools
import itertools
import re
from collections.abc import Collection, Iterable
from types import CodeType, FrameType

#: Before a name, it says that the code may assign it. Alone, that the code may set an item.
ASSIGNS = "="
_STORES = ("STORE_ATTR", "STORE_GLOBAL", "STORE_DEREF", "STORE_SUBSCR")
_ADDS_ITEMS = ("append", "extend", "insert", "update", "setdefault")
_CHANGES = (*_ADDS_ITEMS, "appendleft", "pop", "popleft", "clear", "remove", "__setitem__")
_SAYS = ("print", "warn", "warning", "warning_once", "debug", "info", "error", "log", "write", "add_scalar")
_RETURN_NOTHING = (
    "append",
    "extend",
    "update",
    "__setitem__",
    "setattr",
    "print",
    "debug",
    "info",
    "add_scalar",
)
_IDLE = ("PUSH_NULL", "EXTENDED_ARG", "NOT_TAKEN")
_OLD_NAMES = {"STORE_SLICE": "STORE_SUBSCR", "BINARY_SLICE": "BINARY_SUBSCR", "LOAD_SMALL_INT": "LOAD_CONST"}
_ACTS = frozenset({"register_hook", "retain_grad", "random"})
_LEGACY_CLASS = re.compile("(Float|Double|Half|BFloat16|Long|Int|Short|Char|Byte|Bool)Tensor")
_FORMAT_FIELD = re.compile(r"\{\w*\.([\w.]+)")
_PARTS = ("split", "rsplit", "partition", "rpartition")
_FILLS = ("append", "extend", "add", "update", "__setitem__")


@functools.lru_cache(maxsize=4096)
def names_used(code: CodeType) -> frozenset[str]:
    constants = [item for each in code.co_consts for item in (each if type(each) is tuple else (each,))]
    strings = [each for each in constants if type(each) is str]
    paths = strings + [field for each in strings for field in _FORMAT_FIELD.findall(each)]
    texts = [each for path in paths for each in path.split(".") if each.isidentifier()]
    stores = [each for each in steps_of(code) if each.opname in _STORES]
    assigned = [ASSIGNS + (each.argval if isinstance(each.argval, str) else "") for each in stores]
    assigned += [ASSIGNS for name in code.co_names if name in _ADDS_ITEMS]
    return frozenset((*code.co_names, *code.co_freevars, *texts, *assigned, code.co_name))


@functools.lru_cache(maxsize=4096)
def names_changed(code: CodeType) -> frozenset[str]:
    """Those that it assigns or writes into, as in `a.b = 1`, `b[0] = 1`, `b.pop()` and `b.mul_(2)`."""
    steps, found = steps_of(code), {name[1:] for name in names_used(code) if name.startswith(ASSIGNS)}
    last: dict[tuple[int, int], str] = {}
    for step in steps:
        is_change = _is_method(step) and (step.argval in _CHANGES or step.argval.endswith("_"))
        if is_change or step.opname in ("STORE_SUBSCR", "DELETE_SUBSCR"):
            found.add(last.get(_start(step), ""))
        elif _is_load(step) and "CONST" not in step.opname:
            last[_start(step)] = "" if "FAST" in step.opname else step.argval
    return frozenset(found - {""})


def fills_an_argument(code: CodeType) -> bool:
    """Whether it adds to a container that it was handed, as in `terms.append(term)`."""
    arguments = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    return any(
        "FAST" in before.opname
        and before.argval in arguments
        and _is_method(step)
        and step.argval in _ADDS_ITEMS
        for before, step in itertools.pairwise(steps_of(code))
    )


def counts_items(code: CodeType, names: Collection[str]) -> bool:
    """Whether it takes the `len` of something with one of these names."""
    steps = steps_of(code)
    starts = {
        _start(after) for step, after in itertools.pairwise(steps) if _is_load(step) and step.argval == "len"
    }
    return any(_is_load(each) and each.argval in names and _start(each) in starts for each in steps)


def calls_method(code: CodeType, names: Collection[str], method: str) -> bool:
    """Of an object with one of these names."""
    pairs = itertools.pairwise(steps_of(code))
    return any(_is_load(one) and one.argval in names and other.argval == method for one, other in pairs)


def returns_something(code: CodeType) -> bool:
    """Other than None."""
    results = (
        step if step.opname == "RETURN_CONST" else before
        for before, step in itertools.pairwise(steps_of(code))
        if step.opname in ("RETURN_VALUE", "RETURN_CONST")
    )
    return not all("CONST" in each.opname and each.argval is None for each in results)


def branches(code: CodeType) -> bool:
    return any("JUMP" in each.opname for each in steps_of(code))


def acts(code: CodeType) -> bool:
    """Whether it may write to a tensor or to an argument, set a hook or draw."""
    steps, arguments = steps_of(code), code.co_varnames[: code.co_argcount]
    # A variable that begins as a constant or a new container has nothing of the caller's.
    own = {"self"} | {
        store.argval
        for before, store in itertools.pairwise(steps)
        if store.opname == "STORE_FAST" and before.opname.startswith(("BUILD", "LOAD_CONST"))
        if store.argval not in arguments
    }
    for step in steps:
        is_given = (subject := variable_at(step, steps)) is not None and subject not in own
        is_in_place = step.opname == "BINARY_OP" and step.argrepr.endswith("=")
        if is_given and (is_in_place or step.opname in ("STORE_SUBSCR", "DELETE_SUBSCR")):
            return True
        if _is_method(step) and step.argval in _CHANGES and is_given and subject in arguments:
            return True
        if _is_method(step) and step.argval.endswith("_") and not step.argval.endswith("__"):
            return True
    return ASSIGNS + "data" in names_used(code) or not _ACTS.isdisjoint(code.co_names)


def variable_at(step: dis.Instruction, steps: list[dis.Instruction]) -> str | None:
    """The local variable that its expression begins with, if any."""
    loads = (each for each in steps if each.opname.startswith("LOAD") and each.offset <= step.offset)
    line = [each for each in loads if _start(each)[0] == _start(step)[0]]
    if first := next((each for each in line if _start(each) == _start(step)), None):
        return next(iter(variables_in(first)), None) if "FAST" in first.opname else None
    # From Python 3.13 on two loads may be fused, and the second has no position.
    return next((each.argval[1] for each in line if len(variables_in(each)) == 2), None)


def only_fills(code: CodeType, names: Collection[str], may_clear: bool) -> bool:
    """Whether it never looks into the containers of these names, as in `log[key].append(value)`."""
    methods = (*_FILLS, *["clear"] * may_clear)
    steps = steps_of(code)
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


def only_looks_up(code: CodeType, names: Collection[str]) -> bool:
    """Whether it uses the dicts of these names only by a key that it has, as in `table[name]`."""
    steps = steps_of(code)
    for place, step in enumerate(steps):
        if _is_load(step) and step.argval in names:
            after = steps[place + 1]
            by_method = _is_method(after) and after.argval in ("get", "setdefault", "pop")
            by_index = any("SUBSCR" in each.opname and _start(each) == _start(step) for each in steps[place:])
            is_constant = "CONST" in steps[place + 1 + by_method].opname
            key = itertools.takewhile(lambda each: not re.search("SUBSCR|CALL", each.opname), steps[place:])
            is_neighbours = any(each.opname == "BINARY_OP" for each in key)
            if after.opname != "CONTAINS_OP" and (
                is_constant or is_neighbours or not (by_method or by_index)
            ):
                return False
    return True


def keys_used(code: CodeType, names: Collection[str]) -> set[tuple[str, ...]]:
    """How its keys for the dicts of these names begin, as `("self", "name")` in `table.get(self.name)`."""
    steps, found = steps_of(code), set()
    for place, (step, after) in enumerate(itertools.pairwise(steps)):
        if _is_load(step) and step.argval in names and after.opname != "CONTAINS_OP":
            first = steps[place + 1 + _is_method(after)]
            found.add(
                tuple(each.argval for each in steps if _is_load(each) and _start(each) == _start(first))
            )
    return found - {()}


def may_merge_keys(code: CodeType) -> bool:
    """Whether it may turn two names or numbers into one, as `index % 2` and `name.split(".")[0]` do."""
    return any(
        each.argrepr in ("%", "//")
        or each.opname == "BUILD_SLICE"
        or (_is_method(each) and each.argval in _PARTS)
        for each in steps_of(code)
    )


def depends_on(code: CodeType, names: Collection[str], in_messages: bool = False) -> bool:
    """Whether their values may reach anything but themselves, as in a tally. By default a message is none."""
    if not any(name in names for name in (*code.co_varnames, *code.co_cellvars, *names_used(code))):
        return False
    steps = steps_of(code)
    for place, step in enumerate(steps):
        if not (_is_load(step) and step.argval in names):
            continue
        end = next((each for each in steps[place:] if _ends_statement(each) or _computes(each, steps)), step)
        # An assignment may have more targets, as in `table[key] = value = ...`.
        later = (each for each in steps[place:] if each.opname.startswith("STORE"))
        decided = [end, *(each for each in later if _start(end) < _start(each) < _start(step))]
        if "JUMP" in end.opname:
            decided = [each for each in steps if end.offset < each.offset < end.argval]
            if not any(each.opname == "POP_TOP" for each in decided):
                return True
        for each in decided:
            if in_messages and each.opname == "POP_TOP":
                return True
            continues = each.opname == "JUMP_BACKWARD" and each.argval < end.offset
            skips = continues or each.opname == "JUMP_FORWARD"
            if _computes(each, steps) or skips or _hands_on(each, code, step, names):
                return True
    return False


def _hands_on(end: dis.Instruction, code: CodeType, load: dis.Instruction, names: Collection[str]) -> bool:
    """Whether it ends a statement that changes something other than what was loaded, and is no message."""
    steps = steps_of(code)
    has_same_name = (end.opname, load.opname, end.argval) == ("STORE_ATTR", "LOAD_ATTR", load.argval)
    if has_same_name and _owner(end, steps) != _owner(load, steps):
        return True
    if end.opname in ("STORE_ATTR", "STORE_GLOBAL", "STORE_DEREF"):
        return end.argval not in names
    if end.opname not in ("STORE_SUBSCR", "POP_TOP"):
        return False
    # What is called or indexed begins where the statement does.
    subject = [each for each in steps if _is_load(each) and _start(each) == _start(end)]
    is_local = len(subject) == 2 and "FAST" in subject[0].opname
    is_append = end.opname == "POP_TOP" and len(subject) > 1 and subject[-1].argval == "append"
    if is_append and not is_local and all(each.argval not in names for each in subject):
        # It is a log only if this code never looks into it.
        return not only_fills(code, {subject[-2].argval}, may_clear=True)
    says = () if end.opname != "POP_TOP" else _SAYS if is_local else (*_SAYS, "append")
    return not any(each.argval in names or each.argval in says for each in subject)


def owners_of(code: CodeType, names: Collection[str]) -> set[tuple[str, ...]]:
    """The ways by which it gets at attributes of these names, as `("self",)` and `("self", "previous")`."""
    steps = steps_of(code)
    uses = (each for each in steps if each.opname.endswith("_ATTR") and each.argval in names)
    return {tuple(_owner(each, steps)) for each in uses}


def _owner(step: dis.Instruction, steps: list[dis.Instruction]) -> list[str]:
    """The names before an attribute, as `["self", "stats"]` in `self.stats.count`."""
    chain = (each.argval for each in steps if _is_load(each) and _start(each) == _start(step))
    return list(itertools.takewhile(lambda name: name != step.argval, chain))


def _has_branch_inside(step: dis.Instruction, steps: list[dis.Instruction]) -> bool:
    where = step.positions
    end = (where.end_lineno or 0, where.end_col_offset or 0) if where else (0, 0)
    return any("JUMP" in each.opname and _start(step) < _start(each) < end for each in steps)


def _ends_statement(step: dis.Instruction) -> bool:
    return step.opname == "POP_TOP" or step.opname.startswith(("STORE", "POP_JUMP"))


def _computes(step: dis.Instruction, steps: list[dis.Instruction]) -> bool:
    if step.opname.startswith("RETURN"):
        # The compiler copies a function's last statement into the branch before it, and from Python 3.12
        # on also the end of that statement into each branch inside it.
        copies = [each for each in steps if each.opname == step.opname and each.positions == step.positions]
        return len(copies) == 1 or _has_branch_inside(step, steps)
    return step.opname.startswith("STORE_FAST") or (_is_method(step) and step.argval.endswith("_"))


@functools.lru_cache(maxsize=4096)
def compared_by_identity(code: CodeType) -> tuple[tuple[str, ...], ...]:
    """The variables in each `a is b` and `f(a) is b`."""
    steps, found = steps_of(code), []
    for place, step in enumerate(steps):
        if step.opname == "IS_OP":
            left, right = (variables_in(each) for each in steps[place - 2 : place])
            if len(right) == 2 or (right and (left or steps[place - 2].opname.startswith("CALL"))):
                found.append((*left[-1:], *right)[-2:])
    return tuple(found)


def asks_identity(code: CodeType) -> bool:
    """With `id`, or with `is` against anything but a constant."""
    pairs = itertools.pairwise(steps_of(code))
    return "id" in code.co_names or any(
        step.opname == "IS_OP" and "CONST" not in right.opname for right, step in pairs
    )


@functools.lru_cache(maxsize=4096)
def may_compare_results(code: CodeType) -> bool:
    """Whether it may tell a tensor from a view of it, other than by comparing two variables with `is`."""
    for left, right, step in zip(steps := steps_of(code), steps[1:], steps[2:], strict=False):
        is_plain = "CONST" in right.opname or "GLOBAL" in right.opname
        if step.opname == "IS_OP" and not (is_plain or len(variables_in(left) + variables_in(right)) > 1):
            return True
    return "detach_" in code.co_names or {"isinstance", "Parameter"} <= set(code.co_names)


@functools.lru_cache(maxsize=4096)
def asked_for_class(code: CodeType) -> tuple[str | None, ...]:
    """The variable in each `type(x) is torch.Tensor` and the like, or None for another expression.

    A tensor without values gives another answer.
    """
    steps, found = steps_of(code), []
    for place, (step, after) in enumerate(itertools.pairwise(steps)):
        name = step.argval if _is_load(step) else ""
        is_exact = name in ("Tensor", "Parameter") and after.opname in ("IS_OP", "COMPARE_OP")
        is_argument = after.opname == "BUILD_TUPLE" or ("CALL" in after.opname and after.arg == 2)
        if is_exact or (is_argument and _LEGACY_CLASS.fullmatch(name)):
            asks = [at for at in range(place) if steps[at].argval in ("type", "isinstance")]
            subject = steps[asks[-1] + 1 :][:2] if asks else []
            is_variable = bool(subject) and variables_in(subject[0]) and "ATTR" not in subject[1].opname
            found.append(
                variables_in(subject[0])[0] if is_variable and "CONST" not in subject[1].opname else None
            )
    return tuple(found)


def variables_in(step: dis.Instruction) -> tuple[str, ...]:
    """Those that it loads. From Python 3.13 on, one instruction may load two."""
    if not step.opname.startswith(("LOAD_FAST", "LOAD_DEREF")):
        return ()
    return step.argval if isinstance(step.argval, tuple) else (step.argval,)


def catches(code: CodeType) -> bool:
    """Whether it has an `except` or a `suppress`."""
    kinds = [each.opname for each in steps_of(code)]
    has_except = "CHECK_EXC_MATCH" in kinds or ("PUSH_EXC_INFO", "POP_TOP") in itertools.pairwise(kinds)
    return has_except or "suppress" in code.co_names


def is_in_try(frame: FrameType) -> bool:
    """Whether one of those may catch what the function is calling."""
    covered = dis.Bytecode(frame.f_code).exception_entries  # type: ignore[attr-defined]
    return catches(frame.f_code) and any(each.start <= frame.f_lasti < each.end for each in covered)


def is_returning(frame: FrameType) -> bool:
    """As a function ends. Otherwise it raises."""
    return dis.opname[frame.f_code.co_code[frame.f_lasti]].startswith("RETURN")


def truth_that_passes(frame: FrameType) -> bool | None:
    """If the frame is testing a condition as `assert` does, the value with which it raises no error."""
    steps = steps_of(frame.f_code)
    ahead = [each for each in steps if each.offset >= frame.f_lasti]
    jump, *rest = ahead[1:] if ahead[0].opname in ("TO_BOOL", "COMPARE_OP") else ahead
    if not (jump.opname.startswith("POP_JUMP") and jump.opname.endswith(("TRUE", "FALSE"))):
        return None
    jumps_if = jump.opname.endswith("TRUE")
    for truth, branch in ((jumps_if, rest), (not jumps_if, [at for at in steps if at.offset >= jump.argval])):
        ends = (
            at for at in branch if _ends_statement(at) or at.opname.startswith(("RAISE", "RETURN", "JUMP"))
        )
        if next(ends, jump).opname == "RAISE_VARARGS":
            return truth
    return None


def where_used(functions: Iterable[CodeType], names: Collection[str]) -> str | None:
    """The line that assigns one of these names, or else uses one."""
    uses = [
        (not each.opname.startswith("STORE"), f"{code.co_filename}:{_start(each)[0]}")
        for code in functions
        for each in steps_of(code)
        if _start(each)[0] and isinstance(each.argval, str) and each.argval in names
    ]
    return min(uses, key=lambda use: use[0])[1] if uses else None


def first_argument(frame: FrameType) -> list[str]:
    """In the call that the frame is making, as `["self", "batches"]` in `next(self.batches)`."""
    steps = steps_of(frame.f_code)
    *before, call = (each for each in steps if each.offset <= frame.f_lasti)
    inside = [each for each in before if _is_load(each) and _start(each) > _start(call)]
    first = min(map(_start, inside), default=None)
    return [each.argval for each in inside if _start(each) == first]


@functools.lru_cache(maxsize=4096)
def steps_of(code: CodeType) -> list[dis.Instruction]:
    """Its instructions, named alike in every version of Python."""
    steps = [_as_in_3_11(each, code) for each in dis.get_instructions(code) if each.opname not in _IDLE]
    steps = [
        part
        for each, after in zip(steps, steps[1:] + steps[-1:], strict=True)
        for part in _unfused(each, after)
    ]
    if code.co_name == "<lambda>" and steps[-1].opname == "RETURN_VALUE" and "CALL" in steps[-2].opname:
        # What `lambda x: log.append(x)` returns says nothing, so it counts as a statement.
        called = [each.argval for each in steps if _is_load(each) and _start(each) == _start(steps[-2])]
        if called and called[-1] in _RETURN_NOTHING:
            steps[-1] = steps[-1]._replace(opname="POP_TOP", positions=steps[-2].positions)
    return steps


def _unfused(step: dis.Instruction, after: dis.Instruction) -> list[dis.Instruction]:
    """From Python 3.13 on a store may be fused with the next step, whose position is lost."""
    if not step.opname.startswith("STORE_FAST_"):
        return [step]
    second = step._replace(opname=step.opname.removeprefix("STORE_FAST_"), argval=step.argval[1])
    is_owner = second.opname == "LOAD_FAST" and after.opname == "LOAD_ATTR"
    first = step._replace(opname="STORE_FAST", argval=step.argval[0])
    return [first, second._replace(positions=after.positions) if is_owner else second]


def _as_in_3_11(step: dis.Instruction, code: CodeType) -> dis.Instruction:
    """Later Pythons have other names for some steps."""
    if step.opname.startswith("LOAD_FAST") and step.argval in (*code.co_cellvars, *code.co_freevars):
        return step._replace(opname="LOAD_CLOSURE")
    is_index = (step.opname, step.argrepr) == ("BINARY_OP", "[]")
    return step._replace(opname="BINARY_SUBSCR" if is_index else _OLD_NAMES.get(step.opname, step.opname))


def _is_load(step: dis.Instruction) -> bool:
    return step.opname.startswith("LOAD") and step.opname != "LOAD_CLOSURE" and isinstance(step.argval, str)


def _is_method(step: dis.Instruction) -> bool:
    return step.opname == "LOAD_METHOD" or (step.opname == "LOAD_ATTR" and "NULL" in step.argrepr)


def _start(step: dis.Instruction) -> tuple[int, int]:
    where = step.positions
    return (where.lineno or 0, where.col_offset or 0) if where else (0, 0)
