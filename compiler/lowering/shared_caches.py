"""Finds the caches of tensors that several stages read, such as the table of a shared rotary embedding.

The call that fills one would do so on its own rank alone, and the ranks would then take different branches.
So it is rehearsed, and every rank fills the cache before the step.
"""

import functools
from collections import Counter

from stagecut.compiler.graph.nodes import is_under, join_path
from stagecut.compiler.lowering.readers import Readers
from stagecut.compiler.lowering.script import Line, Script
from stagecut.compiler.model.blocks import find_blocks
from stagecut.compiler.model.skeleton import Skeleton
from stagecut.compiler.python_state.ledger import Change


class SharedCaches:
    def __init__(self, script: Script, readers: Readers, skeleton: Skeleton) -> None:
        self._script, self._readers, self._skeleton = script, readers, skeleton

    def learn_from_buffers(self) -> None:
        """After one run, in which such a buffer has kept a call whole, or was the graph's to assign."""
        script = self._script
        constants = [(line, path, name) for line, path, name, role in script.assigned if role.pure]
        for place in (*script.resized, *constants):
            writer, path, name = place
            reaches = map(self._readers.reach, self._far_from(writer))
            is_shared = any(name in each.names and script.modules[path] in each.modules() for each in reaches)
            # The glue runs on every rank, and its graph can assign a buffer that keeps its shape.
            is_glues = self._is_glue(writer) and place not in script.resized
            if is_shared or (self._runs_on_any_stage(writer) and not is_glues):
                self._rehearse(writer, [join_path(path, name)], is_shared)

    def learn(self, writer: Line, change: Change) -> None:
        """Of a change that only the first of two runs has made."""
        is_shared = any(self._readers.may_read(each, change) for each in self._far_from(writer))
        if is_shared or (self._runs_on_any_stage(writer) and not self._is_glue(writer)):
            owner = self._readers.journal.owners.get(id(change.holder.value))
            paths = (path for path, each in self._script.modules.items() if each is owner)
            self._rehearse(writer, [join_path(path, change.key) for path in paths], is_shared)

    def _rehearse(self, writer: Line, names: list[str], is_shared: bool) -> None:
        """A call that cannot be opened may go on filling a cache that only it reads."""
        lessons = self._script.lessons
        paths = [line.path for line in writer.outward() if line.path]
        (lessons.rehearsed if is_shared else lessons.fillers).update(paths)
        lessons.unlike.update(paths)
        lessons.cached.update(names)

    def _runs_on_any_stage(self, writer: Line) -> bool:
        """As the glue does, and a module without weights between the blocks once its cache is full."""
        inside = [line for line in writer.outward() if not self._is_glue(line)]
        if not inside:
            return True
        return inside[-1].path not in self._blocks and not self._skeleton.parameters_under(inside[-1].path)

    def _far_from(self, writer: Line) -> list[Line]:
        """The calls that a cut may part from it."""
        block = [line for line in writer.outward() if not self._is_glue(line)][-1:]
        others = (each for each in self._script.calls() if not any(line.holds(each) for line in block))
        return [each for each in others if each.call.names and not each.holds(writer)] if block else []

    def _is_glue(self, line: Line) -> bool:
        return not line.path or any(each != line.path and is_under(each, line.path) for each in self._blocks)

    @functools.cached_property
    def _blocks(self) -> list[str]:
        return list(find_blocks(self._skeleton, (), Counter()))
