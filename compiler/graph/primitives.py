"""The few operations and constants that the IR adds to torch's own."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from stagecut.compiler.errors import StagecutError
from stagecut.compiler.graph.nodes import has_info, info
from stagecut.compiler.private.modules import buffers_of
from stagecut.compiler.structure import unflatten

#: The keyword under which a call lists tensors that it reads without being passed them.
SIDE_INPUTS = "side inputs"
_PENDING, _CARRY = "_stagecut_pending", "_stagecut_carry"


@dataclass(frozen=True)
class RuntimeDevice:
    """Stands for the device of whichever rank runs the node."""

    def __repr__(self) -> str:
        return "device"


@dataclass(frozen=True, eq=False)
class Boxed:
    """Hides a constant from fx, which would look inside it."""

    value: Any

    def __repr__(self) -> str:
        return f"<{getattr(self.value, 'kind', type(self.value)).__name__}>"


@dataclass
class Carry:
    """Marks a kept tensor that a later forward call reads. All ranks have the mark, and one has the value."""

    #: The module whose Python keeps it, and whether the plain model would have it contiguous.
    path: str
    is_dense: bool
    #: The piece that computes it.
    piece: int = 0


def constant(tensor: Boxed) -> Any:
    return unflatten(tensor.value, ())


def rebuild(layout: Boxed, *tensors: torch.Tensor) -> Any:
    """An object that holds tensors, such as a dataclass, made anew for a call."""
    return unflatten(layout.value, tensors)


def set_item(tensor: torch.Tensor, index: Any, value: Any) -> torch.Tensor:
    tensor[index] = value
    return tensor


def deep_copy(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().clone().requires_grad_(tensor.requires_grad)


def add_hook(tensor: torch.Tensor, hook: Any) -> torch.Tensor:
    tensor.register_hook(hook)
    return tensor


def expect(condition: torch.Tensor, truth: bool, source: str) -> None:
    """An `assert` of the model's, or an `if` that only raises an error."""
    if bool(condition) != truth:
        raise StagecutError(f"The model's own check of its values has failed ({source}).")


def set_buffer(name: str, tensor: torch.Tensor, *, model: Any = None) -> None:
    """`module.buffer = tensor`. The interpreter passes the model."""
    if model is not None:
        path, _, attribute = name.rpartition(".")
        buffers_of(model.get_submodule(path))[attribute] = tensor


def keep(stand_in: torch.Tensor | None, tensor: torch.Tensor) -> None:
    """Turns a stand-in that the model's Python has kept into the value that it stood for."""
    if stand_in is not None and is_pending(stand_in):
        # A later call may write to a carried value before this one's backward pass has read it.
        carry, value = carry_of(stand_in), tensor.detach()
        torch.utils.swap_tensors(stand_in, _dense_copy(value) if carry else value)
        set_carry(stand_in, carry)


def _dense_copy(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.clone(memory_format=torch.contiguous_format if tensor.layout == torch.strided else None)


def carried(tensor: Boxed, piece: int, source: str) -> torch.Tensor:
    """What an earlier forward call has kept on this piece."""
    value: torch.Tensor = constant(tensor)
    if is_pending(value):
        raise StagecutError(
            f"The model reads a tensor that it kept ({source}), but the step that should have computed it on "
            f"piece {piece} did not finish. Give it its first value again, on every rank."
        )
    return value


def carry_of(tensor: torch.Tensor | None) -> Carry | None:
    return None if tensor is None else vars(tensor).get(_CARRY)


def set_carry(tensor: torch.Tensor, carry: Carry | None) -> None:
    if carry:
        vars(tensor)[_CARRY] = carry
    else:
        vars(tensor).pop(_CARRY, None)


def mark_pending(stand_in: torch.Tensor) -> None:
    vars(stand_in)[_PENDING] = True


def is_pending(tensor: torch.Tensor) -> bool:
    """Whether it is a stand-in whose value has not come yet, or comes on another rank."""
    return _PENDING in vars(tensor)


def unused_inputs(*tensors: torch.Tensor) -> None:
    """Holds the arguments that an opened call ignores, so that it can be folded again. Never runs."""


def tensor_inputs(node: fx.Node) -> list[fx.Node]:
    """The nodes in its arguments, one entry for each place, looking through `rebuild`."""
    found: list[fx.Node] = []

    def visit(argument: fx.Node) -> fx.Node:
        found.extend(tensor_inputs(argument) if argument.target is rebuild else [argument])
        return argument

    fx.map_arg((node.args, node.kwargs), visit)
    return found


def comparable(argument: Any) -> Any:
    """A constant argument in a form that `==` compares strictly and safely."""
    plain = isinstance(argument, int | float | str | torch.dtype | RuntimeDevice | None)
    return (type(argument), argument) if plain else id(argument)


def stamp(node: fx.Node) -> Any:
    """Changes when an edit may have changed the node's result."""

    def describe(argument: Any) -> Any:
        if isinstance(argument, fx.Node):
            return info(argument).value if has_info(argument) else None
        return comparable(argument)

    return node.op, node.target, fx.node.map_aggregate((node.args, node.kwargs), describe)
