"""What a `__torch_function__` can tell about the call that it is handed."""

import functools
import sys
import traceback
from typing import Any

import torch

from stagecut.compiler.python_state.authors import package_of

_OPERATORS = "add sub mul div truediv floordiv mod pow and or xor lshift rshift"
_IN_PLACE = frozenset({"__setitem__", *(f"__i{each}__" for each in _OPERATORS.split())})


def is_in_place(name: str) -> bool:
    """Whether the torch function of that name writes to its first argument."""
    return name in _IN_PLACE or (name.endswith("_") and not name.endswith("__"))


@functools.cache
def has_tag(name: str, tag: torch.Tag) -> bool:
    """Whether any form of the operator of that name has it."""
    packet: Any = None if name.startswith("_") else getattr(torch.ops.aten, name.removesuffix("_"), None)
    overloads = [getattr(packet, each) for each in packet.overloads()] if callable(packet) else []
    return any(tag in each.tags for each in overloads)


def use_of(func: Any) -> str:
    """The name of a torch function, or of the attribute that it gets or sets."""
    name: str = getattr(func, "__name__", "")
    if name not in ("__get__", "__set__"):
        return name
    attribute: str = func.__self__.__name__
    return "requires_grad_" if (name, attribute) == ("__set__", "requires_grad") else attribute


def users_line() -> str:
    for frame, number in traceback.walk_stack(sys._getframe()):
        package = package_of(frame.f_globals.get("__name__"))
        if package not in ("torch", "stagecut") and package not in sys.stdlib_module_names:
            return f"{frame.f_code.co_filename}:{number}"
    return "a library's code"


def is_users_call() -> bool:
    """Or else the runtime itself has made it. A mode or a class of ours may only have passed it on."""
    for frame, _ in traceback.walk_stack(sys._getframe(1)):
        package = package_of(frame.f_globals.get("__name__"))
        if package != "torch" and frame.f_code.co_name != "__torch_function__":
            return package != "stagecut"
    return False
