"""Finds the user's code that runs in each piece's backward pass, and the state that it may read."""

import functools
import operator
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from torch import fx

from stagecut.compiler.errors import StagecutError
from stagecut.compiler.graph.dataflow import own_parameters
from stagecut.compiler.graph.nodes import info
from stagecut.compiler.graph.primitives import add_hook
from stagecut.compiler.lowering.reach import Reach
from stagecut.compiler.lowering.script import Line, Script
from stagecut.compiler.partition.pieces import Piece
from stagecut.compiler.private.modules import parameters_of
from stagecut.compiler.private.tensors import gradient_hooks
from stagecut.runtime.programs.leftovers import Kept

#: A write through these leaves a tensor's version as it is.
UNCOUNTED = frozenset({"data", "numpy"})
#: With these, a branch that lowering did not take may leave code for the backward pass.
_LEAVE_CODE = frozenset({"register_hook", "checkpoint", "apply"})


class BackwardPasses:
    def __init__(self, script: Script, pieces: list[Piece], lines: Mapping[int, list[Line]]) -> None:
        """`lines` has each piece's calls that run themselves."""
        self._script, self._lines = script, lines
        #: The pieces that use each parameter.
        self.users: dict[str, set[int]] = defaultdict(set)
        reentered: Counter[str] = Counter()
        for piece in pieces:
            for node in piece.nodes:
                for name in set(own_parameters(node)):
                    self.users[name].add(piece.index)
                    reentered[name] += script.reenters and info(node).context.recompute
        #: Why a hook on a parameter would get other gradients than in the plain model.
        self._parted = {name: "reentrant checkpoints" for name, count in reentered.items() if count > 1}
        self._parted |= {name: "stages" for name, users in self.users.items() if len(users) > 1}
        places = (name.rpartition(".") for name in self.users)
        self._places = [(parameters_of(script.modules[path]), key) for path, _, key in places]
        self._hooks: dict[str, list[Any]] | None = None

    def has_changed(self) -> bool:
        """Whether the hooks on weights are other than at the last call."""
        found = (
            gradient_hooks(weight) if (weight := table.get(key)) is not None else None
            for table, key in self._places
        )
        hooks = {name: list(each.values()) for name, each in zip(self.users, found, strict=True) if each}
        for name in hooks.keys() & self._parted:
            raise StagecutError(
                f"{name} has a hook and is used in several {self._parted[name]}, so the hook would get other "
                "parts of its gradient than in the plain model. Do the same to `.grad` after train_step."
            )
        before, self._hooks = self._hooks, hooks
        return hooks != before

    def reach(self, piece: Piece) -> Reach:
        script = self._script
        code = [each for line in calls_in(self._lines[piece.index], script) for each in line.call.in_backward]
        code += [script.tensor_hooks[each] for each in _hooks_in(piece.nodes) if each in script.tensor_hooks]
        code += [
            [hook]
            for name, hooks in (self._hooks or {}).items()
            if piece.index in self.users[name]
            for hook in hooks
        ]
        return Reach.of_backward(code, script)

    def written_by(self, piece: Piece) -> list[str]:
        """The lasting tensors that its backward pass evidently writes to."""
        if not self._script.in_backward:
            return []
        reach = self.reach(piece)
        return [name for name, shown, _ in reach.tensors() if shown.rpartition(".")[2] in reach.changes()]

    def kept(self, piece: Piece, forward: Reach, backward: Reach) -> Kept | None:
        script = self._script
        recomputes = any(
            each.call.checkpoints or (each.call.guesses and not _LEAVE_CODE.isdisjoint(each.call.names))
            for each in calls_in(self._lines[piece.index], script)
        )
        readers = [each for each in (backward, *[forward] * recomputes) if each.has_code]
        written = {name for node in piece.nodes for name in info(node).effects.named_state}
        # Autograd keeps a copy of a buffer that it saves, if the version shows that it is written to.
        if not readers and UNCOUNTED.isdisjoint(script.calls()[0].call.all_names):
            written &= self.users.keys()
        found = {name: finder(script, name) for name in (*written, *self.writable_weights(piece, UNCOUNTED))}
        tensors = {name: find for name, find in found.items() if find}
        return Kept(readers, tensors) if readers or tensors else None

    def writable_weights(self, piece: Piece, ways: frozenset[str] | None = None) -> Iterator[str]:
        """Those of the user's leaves with branches that lowering did not take, which name any of `ways`."""
        for node in piece.nodes:
            line = (call := info(node).call) and call.line
            for each in calls_in([line], self._script) if call and line else ():
                if each.call.guesses and each.call.names & (ways or each.call.names):
                    prefix = each.path and f"{each.path}."
                    yield from (name for name in own_parameters(node) if name.startswith(prefix))


def calls_in(lines: Iterable[Line], script: Script) -> Iterator[Line]:
    """These calls and those inside them, also where they share an alike call's recording."""
    for line in lines:
        for each in script.lines[line.index : line.end]:
            if each.call:
                yield each
                yield from calls_in([each.call.original] if each.call.original else [], script)


def finder(script: Script, name: str) -> Callable[[], Any] | None:
    """For a tensor that the graph has by this name."""
    if name.startswith("<"):
        outside = (role.outside for line in script.lines for role in line.inputs)
        found = [each for each in outside if name == f"<tensor {id(each)}>"]
        return functools.partial(operator.getitem, found, 0) if found else None
    path, _, attribute = name.rpartition(".")
    return (
        functools.partial(getattr, script.modules[path], attribute, None) if path in script.modules else None
    )


def _hooks_in(nodes: Iterable[fx.Node]) -> Iterator[Any]:
    for node in nodes:
        if node.target is add_hook:
            yield node.args[1]
        elif (call := info(node).call) and call.script and call.script.tensor_hooks:
            yield from _hooks_in(call.body.nodes)
