"""Shows each backward pass the state that its own forward pass left, as in the plain model.

A stage may run later microbatches' forward passes first. What those change is taken back for the length of
the backward pass, if a hook, a custom function or a recomputation can read it.
"""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from stagecut.compiler.errors import StagecutError
from stagecut.compiler.lowering.arguments import same_value
from stagecut.compiler.lowering.reach import Reach
from stagecut.compiler.private.tensors import gradient_hooks, has_values, version_of
from stagecut.compiler.python_state.holders import ABSENT, Attributes
from stagecut.compiler.python_state.ledger import Change, differences
from stagecut.compiler.python_state.timeline import edits_in
from stagecut.compiler.schedules import Action, Kind
from stagecut.compiler.structure import tensors_in


@dataclass
class Kept:
    """What one piece's forward pass may change, and its backward pass may read."""

    #: Of the user's code that runs in the backward pass.
    readers: list[Reach] = field(default_factory=list)
    #: Finds each lasting tensor that it writes to, by name.
    tensors: dict[str, Callable[[], Any]] = field(default_factory=dict)
    #: Whether the backward pass runs forward code again, which sets its tensors anew.
    recomputes: bool = False
    #: Finds each other weight that a branch may set a hook on.
    hooked: list[Callable[[], Any]] = field(default_factory=list)
    #: The names of the caches that it puts tensors in. A later call may write to those, as to a workspace.
    caches: set[str] = field(default_factory=set)

    def lasting_tensors(self) -> dict[str, Any]:
        found = {name: find() for name, find in self.tensors.items()}
        for name, shown, find in (each for reach in self.readers if self.caches for each in reach.tensors()):
            if shown in self.caches and has_values(tensor := find()) and version_of(tensor):
                found.setdefault(name, tensor)
        return {name: each for name, each in found.items() if has_values(each)}


class _TensorState(NamedTuple):
    tensor: torch.Tensor
    values: torch.Tensor
    trains: bool
    hooks: dict[int, Any]

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "_TensorState":
        return cls(tensor, tensor.detach().clone(), tensor.requires_grad, dict(gradient_hooks(tensor) or ()))

    def restore(self) -> None:
        # Through `data`, since autograd would refuse a saved tensor whose version has moved on.
        self.tensor.data.copy_(self.values)
        if self.tensor.requires_grad != self.trains:
            self.tensor.requires_grad_(self.trains)


@dataclass
class _Left:
    """For one forward pass, the states that later ones have replaced. Each change comes with a name."""

    changes: dict[Any, tuple[Change, str]] = field(default_factory=dict)
    tensors: dict[str, _TensorState] = field(default_factory=dict)
    hooks: list[tuple[torch.Tensor, dict[int, Any]]] = field(default_factory=list)


class Leftovers:
    """Of one step."""

    def __init__(self, programs: Iterable[Mapping[int, Kept]]) -> None:
        self._kept: dict[int, Kept] = defaultdict(Kept)
        for piece, kept in (each for program in programs for each in program.items()):
            self._kept[piece].readers += kept.readers
            self._kept[piece].tensors |= kept.tensors
            self._kept[piece].recomputes |= kept.recomputes
            self._kept[piece].hooked += kept.hooked
            self._kept[piece].caches |= kept.caches
        #: By piece and microbatch, those whose backward pass is still to come.
        self._waiting: dict[int, dict[int, _Left]] = defaultdict(dict)
        #: What a backward pass may have changed while it saw an earlier state, and whether it did.
        self._conflicts: list[tuple[str, Any]] = []

    def around(self, action: Action) -> contextlib.AbstractContextManager[None]:
        if action.piece not in self._kept:
            return contextlib.nullcontext()
        return self._forward(action) if action.kind is Kind.FORWARD else self._backward(action)

    @contextlib.contextmanager
    def _forward(self, action: Action) -> Iterator[None]:
        kept, waiting = self._kept[action.piece], self._waiting[action.piece]
        readers = kept.readers if waiting else []
        if len(waiting) == 1 and (made := [each for reach in readers for each in reach.first_changes()]):
            for reach in readers:
                reach.follow(made)
        before = [{each: each.read() for each in reach.holders(True).values()} for reach in readers]
        if fresh := [each for each in waiting.values() if not each.tensors]:
            tensors = {name: _TensorState.of(each) for name, each in kept.lasting_tensors().items()}
            for left in fresh:
                left.tensors = tensors
        for left in (each for each in waiting.values() if not each.hooks):
            weights = (find() for find in kept.hooked)
            left.hooks = [(each, dict(gradient_hooks(each) or ())) for each in weights]
        yield
        for reach, states in zip(readers, before, strict=True):
            for change in differences(states):
                for edit in (each for each in edits_in([change]) if _may_read(reach, each, change.names)):
                    for left in waiting.values():
                        left.changes.setdefault(edit.place, (edit, min(change.names, default="an object")))
        waiting[action.microbatch] = _Left()

    @contextlib.contextmanager
    def _backward(self, action: Action) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if left := self._waiting[action.piece].pop(action.microbatch, None):
                for change, name in left.changes.values():
                    stack.enter_context(self._taken_back(change, name, self._kept[action.piece].recomputes))
                for name, state in left.tensors.items():
                    stack.enter_context(self._holding(name, state))
                    stack.enter_context(_with_hooks(state.tensor, state.hooks))
                for weight, hooks in left.hooks:
                    stack.enter_context(_with_hooks(weight, hooks))
            yield

    @contextlib.contextmanager
    def _taken_back(self, change: Change, name: str, recomputes: bool) -> Iterator[None]:
        holder, keys = change.holder, (change.key,)
        latest = holder.read()
        change.undo()
        try:
            yield
            if not holder.has(change.old, change.key):
                self._conflicts.append((name, not _is_replaced(change, recomputes)))
        finally:
            holder.write(latest, keys)

    @contextlib.contextmanager
    def _holding(self, name: str, state: _TensorState) -> Iterator[None]:
        tensor, values, latest = state.tensor, state.values, _TensorState.of(state.tensor)
        fits = tensor.shape == values.shape
        (state if fits else state._replace(values=latest.values)).restore()
        try:
            yield
            self._conflicts.append((name, fits and ((tensor != values) & (values == values)).any()))
        finally:
            latest.restore()

    def verify(self) -> None:
        """After the step."""
        on_host = [each for each in self._conflicts if getattr(each[1], "is_cpu", True)]
        on_gpu = [each for each in self._conflicts if not getattr(each[1], "is_cpu", True)]
        # One wait for all.
        suspects = on_gpu if on_gpu and torch.stack([flag for _, flag in on_gpu]).any() else []
        if name := next((name for name, has_changed in (*on_host, *suspects) if has_changed), None):
            raise StagecutError(
                f"Both the forward and the backward pass change {name}, and this stage runs several forward "
                "passes before a backward pass, so the step's gradients are dropped. Keep such a value in "
                "the hook's closure or on the function's `ctx`. In place of torch's checkpoint, use the "
                "Recompute pass."
            )


def _may_read(reach: Reach, edit: Change, names: set[str]) -> bool:
    """A list that it only adds to, or a number that it only counts in, may be a log of both passes."""
    if not isinstance(edit.holder, Attributes):
        return reach.depends_on(names)
    is_named_number = edit.key in reach.names and isinstance(edit.new[edit.key], int | float)
    return not is_named_number or reach.depends_on({edit.key}, in_messages=True)


def _is_replaced(change: Change, recomputes: bool) -> bool:
    """Whether the backward pass only dropped the value or made it anew, which no forward pass sees."""
    if not isinstance(change.holder, Attributes):
        return False
    now = change.holder.read().get(change.key, ABSENT)
    is_dropped = now is ABSENT or now is None
    return is_dropped or (recomputes and bool(tensors_in(now))) or same_value(now, change.old[change.key])


@contextlib.contextmanager
def _with_hooks(tensor: torch.Tensor, hooks: dict[int, Any]) -> Iterator[None]:
    """What the backward pass itself adds or removes stays so."""
    table = gradient_hooks(tensor)
    if table is None or table.keys() == hooks.keys():
        yield
        return
    latest = dict(table)
    table.clear()
    table.update(hooks)
    try:
        yield
    finally:
        removed = hooks.keys() - table.keys()
        latest |= {key: each for key, each in table.items() if key not in hooks}
        table.clear()
        table.update({key: each for key, each in latest.items() if key not in removed})
