"""Finds what a call exchanges with its surroundings other than arguments and results."""

import functools
import gc
import sys
import types
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

from stagecut.compiler.graph.nodes import SideOutput
from stagecut.compiler.lowering.frames import Frame
from stagecut.compiler.lowering.trace import Trace
from stagecut.compiler.private.dispatch import FakeTensor
from stagecut.compiler.private.modules import CHILDREN, PARAMETERS
from stagecut.compiler.private.tensors import base_of
from stagecut.compiler.structure import Branch, tensors_in


def survivors(frame: Frame, results: Sequence[torch.Tensor], state: dict[int, str]) -> list[torch.Tensor]:
    """Tensors made in the call, not returned, that something still holds."""
    accounted = {id(tensor) for tensor in (*frame.inputs, *frame.side_inputs, *results)}
    accounted |= {id(base_of(tensor)) for tensor in results}

    def alive() -> list[torch.Tensor]:
        tensors = (tracked.tensor() for tracked in frame.values)
        return [
            each
            for each in tensors
            if each is not None and id(each) not in accounted and id(each) not in state
        ]

    if not alive():
        return []
    # Cycles may hold dead tensors. They are all young, as nothing else collects during a trace.
    gc.collect(0)
    found = alive()
    return [each for each in found if not _only_autograd_holds(each, found)]


def _only_autograd_holds(tensor: torch.Tensor, ours: list[torch.Tensor]) -> bool:
    """As after `x.requires_grad_()`. No code can then ask for its `grad`."""
    # The search goes through the whole heap, and a real run leaves a made-up leaf for each weight.
    if not (isinstance(tensor, FakeTensor) and tensor.requires_grad and tensor.is_leaf):
        return False
    return all(each is ours or isinstance(each, types.FrameType) for each in gc.get_referrers(tensor))


def held_elsewhere(result: Any, inputs: Sequence[torch.Tensor]) -> bool:
    """Whether the call also stored a result somewhere, which skipping an alike call would not do."""
    probe = [object()]
    tensors = [*tensors_in(result), probe[0]]
    del result
    # Each place in the result is one reference, and one more in the list above.
    *others, baseline = [
        sys.getrefcount(each) - 2 * sum(each is other for other in tensors) for each in tensors
    ]
    given = set(map(id, inputs))
    return any(
        count > baseline and id(each) not in given for count, each in zip(others, tensors, strict=False)
    )


def side_output_finder(
    trace: Trace, arguments: Any, calls: Sequence[str], first: int
) -> Callable[[torch.Tensor], SideOutput | None]:
    """How to get a tensor when the module runs its own forward. `calls[first]` is that call."""
    # Searched once, since a quantised model has a survivor for each layer.
    frame = trace.frame
    may_branch = frame.may_branch
    in_attributes = functools.cache(lambda: _held_in_attributes(trace, calls[first], frame))

    def find(tensor: torch.Tensor) -> SideOutput | None:
        # A branch may call a child any number of times, and an attribute has the last result.
        if may_branch and (held := in_attributes().get(id(tensor))):
            return held
        for number, index in trace.tracked(tensor).returned_by:
            if number > first:
                earlier = calls[first + 1 : number].count(calls[number])
                count = calls[first + 1 :].count(calls[number]) if may_branch else None
                return SideOutput("output", index, calls[number], earlier, count)
        for index, each in enumerate(given := tensors_in(arguments)):
            if each is tensor:
                return SideOutput("argument", index, count=len(given) if may_branch else None)
        return in_attributes().get(id(tensor))

    return find


def _held_in_attributes(trace: Trace, module: str, frame: Frame) -> dict[int, SideOutput]:
    """By the tensor's id, its first place in or below the module."""
    found: dict[int, SideOutput] = {}
    for path in trace.fake_model.skeleton.subtree(module):
        for name, value in vars(trace.fake_model.modules[path]).items():
            is_filled = isinstance(value, list | tuple | dict) and value
            if (is_filled or isinstance(value, torch.Tensor)) and name not in (CHILDREN, PARAMETERS):
                held_there = tensors_in(value)
                is_counted = frame.may_branch
                made = sum(frame in trace.tracked(each).nodes for each in held_there) if is_counted else None
                for index, held in enumerate(held_there):
                    # Counted from the end, since a list may grow with every call.
                    found.setdefault(
                        id(held), SideOutput("attribute", index - len(held_there), path, name, made)
                    )
    return found


def holds_traced_objects(value: Any, depth: int = 0) -> bool:
    """Whether a layout holds a module or a closure over tensors, which exist only during this trace."""
    if isinstance(value, nn.Module | torch.Tensor):
        return True
    inside: Sequence[Any] = ()
    if isinstance(value, Branch):
        inside = [*value.items, *(item for _, item in value.attributes), value.default_factory]
        depth -= 1
    elif isinstance(value, types.MethodType):
        inside = [value.__self__]
    elif isinstance(value, functools.partial):
        inside = [value.func, *value.args, *value.keywords.values()]
    elif isinstance(value, types.FunctionType):
        inside = [cell.cell_contents for cell in value.__closure__ or () if "empty" not in repr(cell)]
    elif isinstance(value, list | tuple):
        inside = value
    return depth < 6 and any(holds_traced_objects(item, depth + 1) for item in inside)
