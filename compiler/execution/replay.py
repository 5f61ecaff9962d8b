"""What no journal can put back for a call's second run: what it sends, and the items that it takes."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from stagecut.compiler.lowering.script import Script
from stagecut.compiler.python_state.iterators import Lookahead, copy_of
from stagecut.compiler.python_state.journal import Journal
from stagecut.compiler.python_state.names import names_used
from stagecut.compiler.python_state.output import HeldOutput


class Replay:
    """Make it before the first run. `roots` are the call's modules and arguments."""

    def __init__(self, script: Script, roots: Sequence[Any], journal: Journal) -> None:
        self._script, self._roots = script, roots
        found = (each.value for each in journal.holders().values() if isinstance(each, Lookahead))
        self._iterators = {id(each): copy_of(each) for each in found}

    @contextlib.contextmanager
    def again(self) -> Iterator[None]:
        iterators = {key: copy_of(each) for key, each in self._iterators.items()}

        def take(real: Any, iterator: Any, *default: Any) -> Any:
            return real(iterators.get(id(iterator), iterator), *default)

        # It is never released, so all that it holds is dropped.
        with contextlib.closing(output := HeldOutput()):
            for code, space in self._script.functions:
                output.hold_builtins(space, names_used(code), {"next": take})
            self._script.journal(*self._roots, output=output)
            yield
