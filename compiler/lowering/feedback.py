"""Finds state that rehearsed code reads, and that code which no recording shows may write.

Such code is the backward pass, and the branches that a leaf or `loss=` takes on real values. It runs in the
middle of a step, when the rehearsals of all microbatches are over.
"""

import functools

from stagecut.compiler.errors import Reason
from stagecut.compiler.lowering.reach import Reach
from stagecut.compiler.lowering.script import Lessons, Line, Script
from stagecut.compiler.python_state.names import ASSIGNS

IN_THE_LOOP = (
    "Have that code write to a place of its own, and copy from there in the training loop. pipe.gather gives "
    "every rank the value of the one that ran it."
)


def learn_from_feedback(script: Script, lessons: Lessons) -> None:
    """Keeps the model whole where that is sure or costs no cut. The rest is checked after each step."""
    if script.calls()[0].call.opaque:
        return
    own = [line for line in script.calls() if line.call.names]
    readers = [line for line in own if not line.is_in_leaf]
    reach = functools.cache(lambda line: Reach.of(line, script))
    writers: list[tuple[Line | None, Reach]] = [(None, Reach.of_backward(script.in_backward, script))]
    writers += [(line, reach(line)) for line in own if readers and line.is_in_leaf and not line.call.original]
    for writer, writing in writers:
        if writer and script.may_branch(writer):
            _learn_from_patches(writer, writing, script, lessons)
        seen = script.written if writer else set()
        evident = (writing.may_change() if writer else writing.changes()) - seen
        for reader in readers:
            for name in sorted(evident & reader.call.names):
                if ASSIGNS + name in reader.call.names and name in writing.assigns():
                    continue
                if reach(reader).only_fills_named({name}, may_clear=True):
                    continue
                if writing.places(name).isdisjoint(reach(reader).places(name)):
                    continue
                if writer is None or not lessons.opens_state:
                    lessons.closed_state |= writer is not None
                    author = f"{writer.site[2]} may change" if writer else "the backward pass changes"
                    reason = Reason.of(
                        f"it reads {name}, which {author} ({reader.call.where({name})})", IN_THE_LOOP
                    )
                    lessons.whole.setdefault("", reason)


def _learn_from_patches(writer: Line, writing: Reach, script: Script, lessons: Lessons) -> None:
    """No journal shows that a module has another `forward`, since lowering sets that itself."""
    own = set(script.modules[writer.path].modules()) if writer.kind == "module" else set()
    if ASSIGNS + "forward" in writing.names and not writing.modules() <= own:
        cause = f"{writer.site[2]} may replace another module's forward ({writing.where({'forward'})})"
        lessons.whole.setdefault("", Reason.of(cause, "Do that in the training loop."))
