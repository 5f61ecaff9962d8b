"""The node for a user's hook that only observes. It runs the hook where its module runs as a graph."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from stagecut.compiler.errors import StagecutError
from stagecut.compiler.private.tensors import version_of
from stagecut.compiler.structure import flatten, layout_key


class HookCall:
    def __init__(self, path: str, module: nn.Module, hook: Callable[..., Any]) -> None:
        self.path, self.module, self.hook = path, module, hook
        self.__name__ = "hook"

    def __call__(self, *arguments: Any) -> None:
        before = self._state(arguments)
        if self.hook(self.module, *arguments) is not None or self._state(arguments) != before:
            raise StagecutError(
                f"A hook on {self.path or 'the model'} has begun to change values, but it only observed when "
                "the model was lowered. Have it return its result on every call, changed or not."
            )

    def _state(self, arguments: Any) -> Any:
        if torch.compiler.is_compiling():
            return None
        tensors, layout = flatten(arguments)
        return [(id(each), version_of(each)) for each in tensors], layout_key(layout), self.module.training
