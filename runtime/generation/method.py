"""Finds the model's `generate`, which may be patched at any time, also with a call of the pipeline's."""

import contextlib
import functools
import inspect
import sys
import traceback
from collections.abc import Iterator
from typing import Any

from torch import nn

from stagecut.compiler.python_state.authors import Authors, package_of


def functions_in(callee: Any) -> Iterator[Any]:
    """The Python function that a call of it enters, and those that this one says it wraps."""
    while isinstance(callee, functools.partial):
        callee = callee.func
    callee = getattr(callee, "__func__", callee)
    if inspect.isfunction(callee):
        yield callee
    elif callable(callee) and inspect.isfunction(type(callee).__call__):
        yield type(callee).__call__
    if inner := getattr(callee, "__dict__", {}).get("__wrapped__"):
        yield from functions_in(inner)


def module_name_of(function: Any) -> Any:
    """`__module__` may be that of the function that it wraps."""
    return function.__globals__.get("__name__")


def of_class(model: nn.Module) -> Any:
    """The `generate` that it would have if the instance had none. Wrappers pass on what they lack."""
    found = inspect.getattr_static(type(model), "generate", None)
    if found is None:
        with contextlib.suppress(AttributeError):
            return model.__getattr__("generate")
    return found.__get__(model, type(model)) if hasattr(found, "__get__") else found


class GenerateMethod:
    def __init__(self, model: nn.Module, authors: Authors) -> None:
        self._model, self._authors = model, authors
        self._first, self._on_instance = getattr(model, "generate", None), vars(model).get("generate")

    def find(self) -> Any:
        """The latest one that does not just lead here: a trainer's does, as does a patch that is running."""
        model = self._model
        running = {frame.f_code for frame, _ in traceback.walk_stack(sys._getframe())}

        def leads_here(function: Any) -> bool:
            is_running = function.__code__ in running and self._authors.is_own(module_name_of(function))
            return is_running or package_of(module_name_of(function)) == "stagecut"

        for method in (getattr(model, "generate", None), self._on_instance, of_class(model)):
            if method is not None and not any(map(leads_here, functions_in(method))):
                return method
        return self._first
