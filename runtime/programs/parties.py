"""Checks that a step's parts have not talked to each other through state in a way that no recording showed.

A *party* is the code of one piece that runs itself, or that of the backward pass. Parties run on other ranks
or in another order than in the plain model, so what one changes another must not depend on. Lowering has
made sure of that for the branches that it took. This finds the others, by what a step has really changed.
"""

import functools
import operator
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any

import torch

from stagecut.compiler.errors import StagecutError
from stagecut.compiler.graph.nodes import info
from stagecut.compiler.ir.ir import IR
from stagecut.compiler.lowering.reach import Reach
from stagecut.compiler.lowering.script import Line
from stagecut.compiler.partition.pieces import Piece
from stagecut.compiler.private.tensors import version_of
from stagecut.compiler.python_state.contents import Cache, Draws, as_table
from stagecut.compiler.python_state.holders import Attributes, Holder
from stagecut.compiler.python_state.ledger import Change, differences
from stagecut.compiler.python_state.names import where_used
from stagecut.compiler.schedules import Action, Exchange, Kind

#: A party is a piece's number, the backward pass, or what reads a tensor once for the whole step.
_BACKWARD, _EARLY = -1, -2
#: A write through these leaves a tensor's version as it is.
_UNCOUNTED = frozenset({"data", "numpy"})
_FIX = "Give each block state of its own, or make that change in the training loop."


class _Tensor(Holder):
    """A buffer or another lasting tensor. `value` finds it."""

    def __init__(self, find: Callable[[], Any], name: str, by_value: bool) -> None:
        super().__init__(find)
        self.names, self._by_value = {name}, by_value

    def read(self) -> Any:
        tensor = self.value()
        is_plain = type(tensor) is torch.Tensor and not tensor.is_inference() and not tensor.is_meta
        return (
            tensor,
            is_plain and version_of(tensor),
            tensor.clone() if is_plain and self._by_value else None,
        )

    def changed(self, old: Any, new: Any) -> Collection[Any]:
        is_same = old[0] is new[0] and old[1] == new[1]
        is_same = is_same and (old[2] is None or torch.allclose(old[2], new[2], 0, 0, equal_nan=True))
        return () if is_same else (None,)


class Parties:
    def __init__(self, ir: IR, pieces: list[Piece], lines: Mapping[int, list[Line]]) -> None:
        """`lines` has each piece's calls that run themselves."""
        self._script, self._pieces, self._lines = ir.lowered.script, pieces, lines
        self._by_themselves = {line for each in lines.values() for line in each}
        self._foreseen = {name for node in ir.graph.nodes for name in info(node).effects.state}
        #: What more than one party can reach, with those parties.
        self._shared: dict[Holder, set[int]] = {}
        self._reaches: dict[int, Reach] | None = None
        self._before: dict[Holder, Any] = {}

    def can_reach(self, change: Change) -> bool:
        return any(each.watches(change.holder) for each in (self._reaches or {}).values())

    def begin(self) -> None:
        """Before a step."""
        if self._reaches is None or any(map(_leads_elsewhere, differences(self._before))):
            self._survey()
        self._before = {holder: holder.read() for holder in self._shared}

    def verify(self, in_turns: Callable[[int], bool]) -> None:
        """After it. `in_turns` is `runs_in_turns` for that step."""
        for change in differences(self._before):
            parties = self._shared[change.holder]
            if not isinstance(change.holder, _Tensor):
                if change.names <= self._script.written or _only_caches(change):
                    continue
                parties = {each for each in parties if change.names & self._reach(each).names}
                if not any(self._reach(each).depends_on(change.names) for each in parties - {_BACKWARD}):
                    continue
            if len(parties - {_BACKWARD} if any(map(in_turns, parties)) else parties) > 1:
                self._refuse(change, parties)

    def _reach(self, party: int) -> Reach:
        assert self._reaches is not None
        return self._reaches[party]

    def _refuse(self, change: Change, parties: set[int]) -> None:
        names = {name.rpartition(".")[2] for name in change.names}
        lines = [self._reach(each).where(names) for each in parties - {_EARLY}]
        where = next(filter(None, lines), "") or where_used(dict(self._script.functions), names)
        other = "the code between blocks" if _EARLY in parties else "code of another stage or pass"
        raise StagecutError(
            f"The step changed {min(change.names)} in code that lowering did not see run ({where}), and "
            f"{other} depends on it, so the step's gradients are dropped. {_FIX}"
        )

    def _survey(self) -> None:
        script = self._script
        self._reaches = {piece: Reach.of_all(lines, script) for piece, lines in self._lines.items()}
        # A hook that only observes is a node of the graph, and counts with the backward pass.
        hooks = [
            line.call.callee
            for line in script.calls()
            if line.kind == "hook" and self._by_themselves.isdisjoint(line.outward())
        ]
        self._reaches[_BACKWARD] = Reach(script, (), [*script.in_backward, *hooks])
        guessing = {
            piece
            for piece, lines in self._lines.items()
            for line in (each.call.original or each for each in lines)
            if any(each.call and each.call.guesses for each in script.lines[line.index : line.end])
        }
        found: dict[Any, tuple[Holder, set[int]]] = {}
        for party, reach in self._reaches.items():
            for key, holder in reach.holders().items():
                # Lowering has seen every draw but those in a branch on real values.
                if not isinstance(holder, Cache if party in guessing else Cache | Draws):
                    first, parties = found.setdefault(key, (holder, set()))
                    first.names |= holder.names
                    parties.add(party)
        self._shared = {holder: parties for holder, parties in found.values() if len(parties) > 1}
        self._shared |= {holder: parties for holder, parties in self._tensors() if len(parties) > 1}

    def _tensors(self) -> Iterator[tuple[Holder, set[int]]]:
        """Those that the graph does not write to, and that the user's code could."""
        assert self._reaches is not None
        reached: dict[str, tuple[Callable[[], Any], str]] = {}
        writers: dict[str, set[int]] = defaultdict(set)
        for party, reach in self._reaches.items():
            for name, shown, find in reach.tensors():
                reached[name] = find, shown
                writers[name].add(party)
        readers = self._readers()
        for name in readers.keys() - reached.keys() if self._script.in_backward else ():
            # The backward pass may have been handed any of them.
            path, _, attribute = name.rpartition(".")
            if path in self._script.modules:
                reached[name] = functools.partial(getattr, self._script.modules[path], attribute, None), name
                writers[name].add(_BACKWARD)
        for name in reached.keys() - self._foreseen:
            by_value = any(not _UNCOUNTED.isdisjoint(self._reach(each).names) for each in writers[name])
            yield _Tensor(*reached[name], by_value), writers[name] | readers.get(name, set())

    def _readers(self) -> dict[str, set[int]]:
        readers: dict[str, set[int]] = defaultdict(set)
        for line in self._script.calls():
            for name in line.call.guarded if self._by_themselves.isdisjoint(line.outward()) else ():
                readers[name].add(_EARLY)
        for piece in self._pieces:
            for node in piece.nodes:
                users = node.users if node.op == "get_attr" else (node,)
                for name in info(node).effects.reads:
                    readers[name].add(piece.index if piece.invariant.isdisjoint(users) else _EARLY)
        return readers


def runs_in_turns(steps: Iterable[Action | Exchange], piece: int) -> bool:
    """Whether the piece ran here, and each of its backward passes before its next forward pass."""
    kinds = [each.kind for each in steps if isinstance(each, Action) and each.piece == piece]
    forward = [each is Kind.FORWARD for each in kinds if each is not Kind.WEIGHT_GRAD]
    return bool(forward) and not any(map(operator.and_, forward, forward[1:]))


def _leads_elsewhere(change: Change) -> bool:
    """Whether an edit between steps has put an object in reach that the survey has not met."""
    gained = change.holder.gained(change.old, change.new, change.key)
    is_named = isinstance(change.holder, Attributes)
    return is_named and not all(isinstance(each, int | float | str | torch.Tensor | None) for each in gained)


def _only_caches(change: Change) -> bool:
    """Whether a dict has only gained entries for sizes or the like. Any rank can fill those."""
    if not isinstance(change.holder.value, dict) or not isinstance(change.old, list):
        return False
    old, new = as_table(change.old), as_table(change.new)
    return all(old[key] is each if key in old else not isinstance(key, str) for key, each in new.items())
