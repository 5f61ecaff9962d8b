"""Stops a branch that lowering did not take from using a weight that ZeRO-3 has not gathered for it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from stagecut.compiler.errors import StagecutError
from stagecut.compiler.lowering.reach import Reach
from stagecut.compiler.private.tensors import has_values
from stagecut.compiler.structure import tensors_in


class _Refusing(TorchFunctionMode):
    def __init__(self, model: nn.Module, is_refused: Callable[[nn.Parameter], bool], message: str) -> None:
        """`message` has a `{}` for the weight's name."""
        super().__init__()
        self._model, self._is_refused, self._message = model, is_refused, message

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for tensor in tensors_in((args, kwargs)) if getattr(func, "__name__", "") != "__get__" else ():
            is_refused = isinstance(tensor, nn.Parameter) and self._is_refused(tensor)
            held = self._model.named_parameters() if is_refused else ()
            if name := next((name for name, each in held if each is tensor), None):
                raise StagecutError(self._message.replace("{}", name))
        return func(*args, **(kwargs or {}))


def without_weights(model: nn.Module, loss: Callable[..., Any], /, *args: Any) -> Any:
    """A rehearsal cannot see what a loss function does after it has read a value."""
    message = (
        "loss= has begun to read {}, which ZeRO-3 does not gather for it. Compute that term from the start, "
        "with a factor of zero, and read no tensor's value in loss=."
    )
    with _Refusing(model, lambda weight: True, message):
        return loss(*args)


def reaches_other_weights(line: Any, script: Any) -> bool:
    """Whether a call's code can get at a parameter that is not its own."""
    own = set(map(id, script.modules[line.target].parameters())) if line.kind == "module" else ()
    return any(id(each) not in own for each in Reach.of_all([line], script).weights())


def with_present_weights(model: nn.Module, line: Any, callee: Any, /, *args: Any, **kwargs: Any) -> Any:
    message = (
        f"{line.site[2]} has begun to read {{}}, which ZeRO-3 does not gather for it ({line.call.source}). "
        "Compute that term from the start, with a factor of zero."
    )
    with _Refusing(model, _is_absent, message):
        return callee(*args, **kwargs)


def _is_absent(weight: nn.Parameter) -> bool:
    is_plain = type(weight) is nn.Parameter and weight.layout == torch.strided
    return is_plain and not has_values(weight)
