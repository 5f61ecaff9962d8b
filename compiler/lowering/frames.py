"""What a trace knows about each call in progress, and about each tensor."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import fx

from stagecut.compiler.graph.nodes import Context, Origin
from stagecut.compiler.lowering.expressions import Expression, Guard
from stagecut.compiler.lowering.script import Role
from stagecut.compiler.lowering.views import View


def _autocast_depth() -> int:
    torch.autocast_increment_nesting()
    return int(torch.autocast_decrement_nesting())


@dataclass(eq=False)
class Frame:
    """A module or function call that is being recorded."""

    origin: Origin
    parent: "Frame | None"
    context: Context
    graph: fx.Graph = field(default_factory=fx.Graph)
    inputs: list[torch.Tensor] = field(default_factory=list)
    side_inputs: list[torch.Tensor] = field(default_factory=list)
    values: list["Tracked"] = field(default_factory=list)
    #: Storages that it wrote to, and the complements of those that it put a hook on.
    written: set[int] = field(default_factory=set)
    opaque: str | None = None
    #: How often a tensor's value was made up so that the code could go on.
    guesses: int = 0
    #: Its own Python changes a number or the like, and so may take another branch on a later call.
    has_state: bool = False
    #: The user's code in a call that it makes does one of the two.
    branches_inside: bool = False
    #: Nodes of which Python code learned more than the shape, which leaves no node of its own.
    inspected: set[fx.Node] = field(default_factory=set)
    #: Whether an alike call may share this recording.
    reusable: bool = True
    #: What it and the calls inside have learnt of tensors' values.
    guards: list[Guard] = field(default_factory=list)
    builds_mask: bool = False
    #: A mask builder that saw no values took the way that is always right. The real one may return None.
    may_differ: bool = False
    #: It runs as itself and its results' shapes are fixed, so what it reads needs no guard.
    unguarded: bool = False
    #: It ran for real on whole numbers that were made up.
    made_up_indices: bool = False
    #: It, or a call inside, has asked for a tensor's address.
    takes_address: bool = False
    last_placeholder: fx.Node | None = None
    #: How many `torch.autocast` blocks it is in, on or off.
    autocast_depth: int = field(default_factory=_autocast_depth)

    @property
    def may_branch(self) -> bool:
        """Whether values, or its own state, may take the call where lowering did not go."""
        return bool(self.guesses or self.has_state or self.branches_inside)

    @property
    def has_switched_autocast_off(self) -> bool:
        """Whether its code is in an `autocast(enabled=False)` of its own at the moment."""
        is_on = any(map(torch.is_autocast_enabled, ("cpu", "cuda")))
        return _autocast_depth() > self.autocast_depth and not is_on

    def give_up(self, reason: str) -> None:
        self.opaque = self.opaque or reason

    def release(self) -> None:
        """Lets go of its tensors, which would otherwise seem to leave the caller by the side."""
        self.inputs, self.side_inputs = [], []


@dataclass(eq=False)
class Tracked:
    #: A weak reference.
    tensor: Callable[[], torch.Tensor | None]
    nodes: dict[Frame, fx.Node] = field(default_factory=dict)
    #: An expression, and the counts of writes to the tensor for which it holds.
    expression: tuple[Expression, tuple[int, int]] | None = None
    #: Where it lies in a memory that has an expression.
    view: View | None = None
    #: For a shape that depends on values: the guards that would fix it, with None where none can.
    dynamic: tuple[Guard | None, ...] = ()
    #: The calls that returned it: (number in the trace, position in the result).
    returned_by: list[tuple[int, int]] = field(default_factory=list)
    #: Why it cannot be had outside the call that made it.
    unreachable: str | None = None
    #: Why it lacks a write that it has in the plain model.
    stale: str | None = None
    #: It requires a gradient only because a branch on values might give it one.
    may_not_train: bool = False
    #: Its age when the user's code last used it, and that call.
    last_seen: tuple[tuple[int, int], Frame] | None = None
    role: Role | None = None
