"""Stops a leaf from using a gradient of which it has only a part, because of a cut or of ZeRO."""

from collections.abc import Collection, Iterable, Iterator
from typing import Any

import torch
from torch import nn
from torch.autograd.graph import get_gradient_edge
from torch.overrides import TorchFunctionMode

from stagecut.compiler.errors import StagecutError
from stagecut.compiler.private.tensors import next_node_number, node_number
from stagecut.compiler.structure import tensors_in

#: Code that names none of these needs no watching.
USES_GRADIENTS = frozenset({"grad", "retain_grad", "zero_grad", "clip_grad_norm_", "clip_grad_value_"})
_RECEIVED = "_stagecut_received"


def mark_as_received(tensor: torch.Tensor) -> None:
    """Autograd knows nothing of what came before the cut."""
    vars(tensor)[_RECEIVED] = True


class _Watch(TorchFunctionMode):
    def __init__(self, line: Any, parted: list[torch.Tensor], gathers: bool) -> None:
        super().__init__()
        self._line, self._parted = line, parted
        #: ZeRO-3 would not gather the weights of earlier calls for the gradient of their gradient.
        self._first_node = next_node_number() if gathers else 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__self__", None) is torch.Tensor.grad and isinstance(args[0], nn.Parameter):
            self._refuse(
                "read a weight's gradient",
                "a stage or ZeRO fills in another order than the plain model. Read it in the training loop",
            )
        elif func is torch.Tensor.retain_grad and any(args[0] is each for each in self._parted):
            self._refuse(
                "retain the gradient of an argument",
                "code on both sides of a cut adds to. Retain it from the first call on",
            )
        elif func is torch.autograd.grad and self._leaves_the_piece(*map(tensors_in, args[:2])):
            self._refuse(
                "take a gradient with autograd.grad",
                "would end at a cut, or pass weights that ZeRO-3 has freed. Compute that term from the "
                "start, with a factor of zero",
            )
        return func(*args, **(kwargs or {}))

    def _leaves_the_piece(self, outputs: list[torch.Tensor], inputs: list[torch.Tensor]) -> bool:
        """An input that is older than the call or the piece may have led to another value that is."""
        nodes = list(_between(outputs, inputs))
        if any(each.grad_fn and self._is_old(each.grad_fn) for each in inputs) and any(
            map(self._is_old, nodes)
        ):
            return True
        leaves = (vars(node.variable) for node in nodes if hasattr(node, "variable"))
        return any(_RECEIVED in vars(each) for each in inputs) and any(_RECEIVED in each for each in leaves)

    def _is_old(self, node: Any) -> bool:
        return node_number(node) < self._first_node

    def _refuse(self, what: str, why: str) -> None:
        line = self._line
        raise StagecutError(
            f"{line.site[2]} has begun to {what} ({line.call.where(USES_GRADIENTS)}), which {why}."
        )


def without_partial_gradients(
    line: Any, parted: Collection[int], gathers: bool, callee: Any, /, *args: Any, **kwargs: Any
) -> Any:
    """`parted` has the places of the arguments that other pieces use too."""
    with _Watch(
        line, [each for place, each in enumerate(tensors_in((args, kwargs))) if place in parted], gathers
    ):
        return callee(*args, **kwargs)


def _between(outputs: list[torch.Tensor], inputs: list[torch.Tensor]) -> Iterator[Any]:
    """The nodes that the outputs lead to, short of the inputs."""
    pending, seen = _nodes(outputs), set(_nodes(inputs))
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            yield node
            pending += [each for each, _ in node.next_functions]


def _nodes(tensors: Iterable[torch.Tensor]) -> list[Any]:
    return [get_gradient_edge(each).node for each in tensors if each.requires_grad]
