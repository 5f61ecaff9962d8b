"""What a call's own Python could get at, also through helpers and branches that have not run yet."""

from collections.abc import Iterable
from typing import Any

from stagecut.compiler.lowering.arguments import leaves
from stagecut.compiler.lowering.script import Line, Script
from stagecut.compiler.python_state.journal import Journal
from stagecut.compiler.python_state.ledger import Change
from stagecut.compiler.python_state.names import ASSIGNS, names_changed, only_fills
from stagecut.compiler.structure import Given


class Reach:
    def __init__(self, script: Script, functions: Iterable[Any], roots: Iterable[Any]) -> None:
        """`functions` are pairs of code and globals."""
        self._journal = Journal(script.authors, script.lessons.rewritten, looks_ahead=True)
        for code, space in functions:
            self._journal.expect(code, space)
        for root in roots:
            self._journal.watch(root, "root")

    @classmethod
    def of(cls, line: Line, script: Script) -> "Reach":
        shared = line.call.original
        lines = [each for each in script.lines[shared.index : shared.end] if each.call] if shared else [line]
        given = [each.example if isinstance(each, Given) else each for each in leaves(line.arguments)]
        functions = [function for each in lines for function in each.call.functions.items()]
        return cls(script, functions, [line.call.callee, *given] if functions else [])

    @property
    def names(self) -> set[str]:
        return self._journal.named

    def sees(self, change: Change) -> bool:
        return bool(change.names & self._journal.named) and self._journal.watches(change.holder)

    def only_fills(self, change: Change, may_clear: bool) -> bool:
        """Whether it never looks into the container."""
        return self.only_fills_named(change.names, may_clear)

    def only_fills_named(self, names: set[str], may_clear: bool) -> bool:
        return all(only_fills(code, names, may_clear) for code, _ in self._journal.entered)

    def places(self, name: str) -> set[int]:
        return self._journal.places(name)

    def changes(self) -> set[str]:
        """The names that its code evidently assigns or writes into."""
        return {name for code, _ in self._journal.entered for name in names_changed(code)}

    def may_change(self) -> set[str]:
        """Also the containers that it may write into under another name."""
        return self.assigns() | self.changes() | (self.names & self._journal.containers())

    def assigns(self) -> set[str]:
        named = self._journal.named
        return named if "setattr" in named else {name[1:] for name in named if name.startswith(ASSIGNS)}
