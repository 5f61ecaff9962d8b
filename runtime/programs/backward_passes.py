"""Finds the user's code that runs in each piece's backward pass, and the state that it may read."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain
from types import CodeType
from typing import Any

import torch
from torch import fx

from stagecut.compiler.errors import StagecutError
from stagecut.compiler.execution.partial_gradients import USES_GRADIENTS
from stagecut.compiler.graph.dataflow import nested, own_parameters
from stagecut.compiler.graph.nodes import info
from stagecut.compiler.graph.primitives import add_hook
from stagecut.compiler.lowering.hooks import hooks_on
from stagecut.compiler.lowering.reach import Reach
from stagecut.compiler.lowering.script import BackwardCode, Line, Script
from stagecut.compiler.model.axes import Axis
from stagecut.compiler.model.layouts import ParameterLayout
from stagecut.compiler.partition.pieces import Piece
from stagecut.compiler.private.dispatch import FakeTensor, no_subclass_torch_function, python_behind
from stagecut.compiler.private.modules import global_backward_hooks, has_node_hooks, parameters_of
from stagecut.compiler.private.tensors import accumulator_hooks, group_of
from stagecut.compiler.python_state.names import ASSIGNS, acts, names_changed
from stagecut.runtime.programs.leftovers import Kept
from stagecut.runtime.programs.partial_hooks import refuse_if_partial
from stagecut.runtime.programs.party import Party

#: A write through these leaves a tensor's version as it is.
UNCOUNTED = frozenset({"data", "numpy"})
_FREEZES = {"requires_grad_", ASSIGNS + "requires_grad"}
#: With these, forward code may see a layer's node or saved tensors, or change a weight before its backward.
_SEES_NODES = {"register_prehook", "saved_tensors_hooks", "queue_callback", ASSIGNS + "data", *_FREEZES}
#: With these, forward code may leave any part of itself for the backward pass, also in an unseen branch.
_LEAVE_CODE = frozenset(
    {"apply", "register_hook", "register_prehook", "register_multi_grad_hook", "saved_tensors_hooks"}
)


class BackwardPasses:
    def __init__(
        self, script: Script, pieces: list[Piece], lines: Mapping[int, list[Line]], zero: int
    ) -> None:
        """`lines` has each piece's calls that run themselves."""
        self._script, self._lines, self._zero = script, lines, zero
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
        self._parted |= {name: "pieces" for name, users in self.users.items() if len(users) > 1}
        places = (name.rpartition(".") for name in self.users)
        self._places = [(parameters_of(script.modules[path]), key) for path, _, key in places]
        self._hooks: dict[str, list[Any]] | None = None
        self._hooks_accumulators = False
        #: The weights whose hooks may get a part of the gradient.
        self._checked: set[str] = set()

    def has_changed(self) -> bool:
        """Whether the hooks on weights are other than at the last call."""
        weights = zip(self.users, (table.get(key) for table, key in self._places), strict=True)
        with no_subclass_torch_function():
            found = {
                name: (hooks_on(each), accumulator_hooks(each)) for name, each in weights if each is not None
            }
        hooks = {name: own + others for name, (own, others) in found.items() if own or others}
        self._hooks_accumulators = any(others for _, others in found.values())
        before, self._hooks = self._hooks, hooks
        if hooks != before:
            self._checked.clear()
        return hooks != before

    def refuse_parted_hooks(self, layouts: Mapping[str, ParameterLayout], axes: Iterable[Axis]) -> None:
        groups: dict[int, set[int]] = {}
        for name, hooks in (self._hooks or {}).items():
            for group in filter(None, map(group_of, hooks)):
                if groups.setdefault(group, self.users[name]) != self.users[name]:
                    raise StagecutError(
                        f"A hook from register_multi_grad_hook waits for {name} and for a weight of another "
                        "piece, and no backward pass has both. Do that work after train_step."
                    )
            if name in layouts and name not in self._checked:
                weight = self._script.modules[""].get_parameter(name)
                refuse_if_partial(name, weight, layouts[name], axes, self._script)
                self._checked.add(name)
        for name in (self._hooks or {}).keys() & self._parted:
            raise StagecutError(
                f"{name} has a hook and is used in several {self._parted[name]}, so the hook would get other "
                "parts of its gradient than in the plain model. Do the same to `.grad` after train_step."
            )

    def reach(self, piece: Piece) -> Reach:
        script = self._script
        code = [each for line in script.calls_in(self._lines[piece.index]) for each in line.call.in_backward]
        code += [script.tensor_hooks[each] for each in _hooks_in(piece.nodes) if each in script.tensor_hooks]
        code += [
            BackwardCode(each) for node in nested(piece.nodes) for each in chain(*python_behind(node.target))
        ]
        code += [
            BackwardCode(hook)
            for name, hooks in (self._hooks or {}).items()
            if piece.index in self.users[name]
            for hook in hooks
        ]
        modules = [script.modules[each.target] for each in self._lines[piece.index] if each.kind == "module"]
        code += [
            BackwardCode(hook, [each for module in modules for each in module.modules()])
            for hook in global_backward_hooks()
        ]
        return Reach.of_backward(code, script)

    def handed_to(self, piece: Piece) -> set[str]:
        """The last part of the name of each lasting tensor that a custom function is given."""
        functions = (
            each for each in self._script.calls_in(self._lines[piece.index]) if each.kind == "function"
        )
        return {role.name.rpartition(".")[2] for each in functions for role in each.inputs if role.name}

    def kept(self, piece: Piece, forward: Reach, backward: Reach) -> Kept | None:
        script = self._script
        calls = [each.call for each in script.calls_in(self._lines[piece.index])]
        checkpoints = any(each.checkpoints or "checkpoint" in each.names for each in calls)
        may_rerun = checkpoints or any(not _LEAVE_CODE.isdisjoint(each.names) for each in calls)
        changes = (each for call in calls if backward.has_code for each in call.changes)
        caches = {
            name for each in changes if each.holds(lambda _: True) for name in each.names
        } - backward.changes()
        readers = [each for each in (backward, *[forward] * (may_rerun or bool(caches))) if each.has_code]
        written = {name for node in piece.nodes for name in info(node).effects.named_state}
        # Autograd keeps a copy of a buffer that it saves, if the version shows that it is written to.
        if not readers and UNCOUNTED.isdisjoint(script.calls()[0].call.all_names):
            written &= self.users.keys()
        written.update(self.writable_weights(piece, through_data=True))
        # ZeRO-3 has a weight only during its calls, and refuses a model that is seen to write to one.
        found = {name: script.finder(name) for name in written if self._zero < 3 or name not in self.users}
        tensors = {name: find for name, find in found.items() if find}
        if any((each.guesses or each.depends_on_state) and _writes_data(each.functions) for each in calls):
            tensors |= {name: find for name, _, find in forward.tensors() if type(find()) is torch.Tensor}
        may_hook = any("register_hook" in each.names for each in calls)
        hooked = set(self.writable_weights(piece)) - written if may_hook else set()
        weights = [find for find in map(script.finder, hooked) if find]
        return Kept(readers, tensors, checkpoints, weights, caches) if readers or tensors or weights else None

    def needs_autograd(self, reaches: Mapping[Party, Reach]) -> bool:
        """Whether the user's code could tell that a layer's backward is split, or is put off."""
        script = self._script
        if (
            self._hooks_accumulators
            or script.scopes
            or (script.in_backward and any(map(has_node_hooks, script.modules.values())))
        ):
            return True
        return any(
            reach.names & (USES_GRADIENTS | UNCOUNTED if party.is_backward else _SEES_NODES)
            or reach.names >= {"grad_fn", "register_hook"}
            for party, reach in reaches.items()
        )

    def names_of(self, weights: Iterable[Any]) -> set[str]:
        """Of those that some piece uses."""
        wanted = set(map(id, weights))
        found = zip(self.users, self._places, strict=True)
        return {name for name, (table, key) in found if id(table.get(key)) in wanted}

    def foreign_weights(self, piece: int, reach: Reach, recurse: bool = False) -> set[str]:
        """Those of other pieces that the code can get at."""
        weights = list(reach.weights(recurse)) if reach.has_code else []
        # A closure from lowering has the fake model's, and that of a step may have any.
        is_any = recurse and any(isinstance(each, FakeTensor) for each in weights)
        names = self.users if is_any else self.names_of(weights)
        return {name for name in names if piece not in self.users[name]}

    def steppable_weights(self, piece: int, reach: Reach) -> set[str]:
        """Those that the code of its backward pass may write to, as an optimizer in a hook does."""
        if not ("step" in reach.names or any(map(acts, reach.functions))):
            return set()
        hooked = {name for name in self._hooks or () if piece in self.users[name]}
        return hooked | self.names_of(reach.weights())

    def writable_weights(self, piece: Piece, through_data: bool = False) -> Iterator[str]:
        """Those of the user's leaves with branches that lowering did not take."""
        for node in piece.nodes:
            line = (call := info(node).call) and call.line
            for each in self._script.calls_in([line]) if call and line else ():
                writes = not through_data or _writes_data(each.call.functions)
                writes = writes or not _FREEZES.isdisjoint(each.call.names)
                if (each.call.guesses or each.call.depends_on_state) and each.call.names and writes:
                    prefix = each.path and f"{each.path}."
                    yield from (name for name in own_parameters(node) if name.startswith(prefix))


def _writes_data(functions: Iterable[CodeType]) -> bool:
    return any("data" in names_changed(code) for code in functions)


def _hooks_in(nodes: Iterable[fx.Node]) -> Iterator[Any]:
    for node in nodes:
        if node.target is add_hook:
            yield node.args[1]
        elif (call := info(node).call) and call.script and call.script.tensor_hooks:
            yield from _hooks_in(call.body.nodes)
