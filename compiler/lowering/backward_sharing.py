"""Finds the Python state that the backward pass hands to later code, which no recording shows."""

import itertools

from stagecut.compiler.errors import Reason
from stagecut.compiler.lowering.reach import Reach
from stagecut.compiler.lowering.script import UNSHARE, Lessons, Script
from stagecut.compiler.python_state.names import ASSIGNS


def learn_from_backward(script: Script, lessons: Lessons) -> None:
    """What a hook assigns in one microbatch's backward pass, the next one's forward must see."""
    assigned = Reach.of_backward(script.in_backward, script).assigns()
    for line in script.calls():
        read = {name for name in assigned & line.call.names if ASSIGNS + name not in line.call.names}
        held = vars(script.modules[line.target]).keys() & read if line.kind == "module" else ()
        if held and not line.call.opaque:
            reason = f"it reads {min(held)}, which the backward pass sets ({line.call.where(held)})"
            lessons.whole.setdefault(line.target, Reason.of(reason, UNSHARE))


def learn_from_hooks(script: Script, lessons: Lessons) -> None:
    """Hooks that hand each other something in the backward pass must run on one rank."""
    kinds = {
        (line, getattr(code.function, "__code__", type(code.function))): code
        for line in script.calls()
        for code in line.call.in_backward
        if line.call.names and not line.call.original
    }
    if len({code for _, code in kinds}) < 2:
        return
    reaches = {key: Reach.of_backward([code], script) for key, code in kinds.items()}
    for ((writer, code), writing), ((reader, other), reading) in itertools.permutations(reaches.items(), 2):
        for name in sorted(writing.changes() & reading.names) if code is not other else ():
            is_read = reading.depends_on({name}) and not reading.only_fills_named({name}, may_clear=True)
            if is_read and not writing.places(name).isdisjoint(reading.places(name)):
                around = next((each for each in writer.outward() if each.holds(reader)), writer)
                cause = f"its hooks share {name} in the backward pass ({writing.where({name})})"
                lessons.whole.setdefault(around.path, Reason.of(cause, "Give each hook state of its own."))
