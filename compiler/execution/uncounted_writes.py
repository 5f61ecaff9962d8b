"""Notes the writes to weights that go through `.data`, and so leave a weight's version as it is."""

from collections.abc import Callable, Collection, Container
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from stagecut.compiler.lowering.reach import Reach
from stagecut.compiler.private.tensors import version_of
from stagecut.compiler.python_state.names import acts

_WRITTEN = "_stagecut_written"


class DataWatch(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        #: Each weight with a `.data` that was taken of it, or with None if that was assigned.
        self.taken: list[tuple[nn.Parameter, torch.Tensor | None]] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if getattr(func, "__self__", None) is torch.Tensor.data and isinstance(args[0], nn.Parameter):
            self.taken.append((args[0], result))
        return result

    def mark_written(self, foreseen: Container[int] = ()) -> None:
        """Other than the weights with these ids."""
        for weight, data in self.taken:
            if (data is None or version_of(data)) and id(weight) not in foreseen:
                vars(weight)[_WRITTEN] = True


def may_write_uncounted(reach: Reach) -> bool:
    """Whether it has a function that both takes `.data` and writes to something."""
    return any("data" in code.co_names and acts(code) for code in reach.functions)


def noting_writes(
    model: nn.Module, foreseen: Collection[str], callee: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """Lowering has dealt with the writes to the `foreseen` weights."""
    with DataWatch() as watch:
        result = callee(*args, **kwargs)
    if watch.taken:
        watch.mark_written({id(model.get_parameter(name)) for name in foreseen})
    return result


def was_written(weight: torch.Tensor) -> bool:
    """Since the last call."""
    return bool(vars(weight).pop(_WRITTEN, False))
