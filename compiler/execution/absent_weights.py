"""Stops a `loss=` from using a weight, since ZeRO-3 gathers none for it or for its backward pass."""

from collections.abc import Callable
from typing import Any

from torch import nn
from torch.overrides import TorchFunctionMode

from stagecut.compiler.errors import StagecutError
from stagecut.compiler.model.former_weights import current
from stagecut.compiler.structure import tensors_in


class _Refusing(TorchFunctionMode):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self._model = model

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for tensor in tensors_in((args, kwargs)) if getattr(func, "__name__", "") != "__get__" else ():
            held = self._model.named_parameters() if isinstance(tensor, nn.Parameter) else ()
            if name := next((name for name, each in held if each is current(tensor)), None):
                raise StagecutError(
                    f"loss= has begun to read {name}, which ZeRO-3 does not gather for it. Compute that term "
                    "from the start, with a factor of zero, and read no tensor's value in loss=."
                )
        return func(*args, **(kwargs or {}))


def without_weights(model: nn.Module, loss: Callable[..., Any], /, *args: Any) -> Any:
    """A rehearsal cannot see what a loss function does after it has read a value."""
    with _Refusing(model):
        return loss(*args)
