"""Notices when the user's code changes how the calls after it behave, in a way that no graph can hold."""

from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from torch import overrides
from torch.autograd.graph import Node, saved_tensors_hooks
from torch.overrides import TorchFunctionMode

from stagecut.compiler.lowering.trace import source_line
from stagecut.compiler.private.dispatch import TorchDispatchMode
from stagecut.compiler.private.watched import scope_entered
from stagecut.compiler.python_state.authors import Authors

#: What lies between the user's line and the scope. Another library opens one for ends of its own.
_ON_THE_WAY = ("torch._functorch", "torch.autograd", "contextlib", "collections.abc", "unittest.mock")
_ASK_FOR_OVERRIDES = (
    overrides.has_torch_function,
    overrides.has_torch_function_unary,
    overrides.has_torch_function_variadic,
)
_GENERATOR_METHODS = dict.fromkeys(("manual_seed", "seed", "set_state", "set_offset"), "sets")
_GENERATOR_METHODS |= dict.fromkeys(("get_state", "clone_state", "get_offset"), "reads")


def scope_of(frame: FrameType, authors: Authors) -> str | None:
    """Why the module in progress must run itself, if the function that is about to run opens a scope."""
    if not (what := scope_entered(frame)):
        return None
    subject = frame.f_locals.get("self")
    has_author = isinstance(subject, TorchFunctionMode | TorchDispatchMode | saved_tensors_hooks)
    has_author = has_author and type(subject) is not saved_tensors_hooks
    subject = getattr(subject, "pack_hook", subject)
    # torch's own modes and hooks, such as those of `checkpoint` and `save_on_cpu`, change no value.
    if has_author and not authors.is_own(getattr(subject, "__module__", "__main__")):
        return None
    caller = frame.f_back
    while caller and not authors.is_own(name := caller.f_globals.get("__name__")):
        if not str(name).startswith(_ON_THE_WAY):
            return None
        caller = caller.f_back
    return f"it {what} ({caller.f_code.co_filename}:{caller.f_lineno})" if caller else None


def effect_of_built_in(
    frame: Any, function: Any, authors: Authors, is_in_use: Callable[[Any], bool]
) -> str | None:
    """The same, for a built-in method that the frame calls.

    A graph draws later than the Python runs, so only a new generator's state can be used apart from it.
    """
    owner = getattr(function, "__self__", None)
    if type(owner) is torch.Generator:
        what = _GENERATOR_METHODS.get(function.__name__)
        is_default = owner is torch.default_generator or owner in torch.cuda.default_generators
        if not (what and (is_default or is_in_use(owner))):
            return None
        while frame.f_globals.get("__name__") in ("torch.random", "torch.cuda.random"):
            frame = frame.f_back
        # `checkpoint` reads the state for itself.
        if what == "sets" or authors.is_own(frame.f_globals.get("__name__")):
            return f"it {what} the state of a generator that is in use ({source_line()})"
    if (
        function in _ASK_FOR_OVERRIDES
        and authors.is_own(frame.f_globals.get("__name__"))
        and "handle_torch_function" not in frame.f_code.co_names
    ):
        return f"it asks for torch function overrides, and lowering has one ({source_line()})"
    is_hook = isinstance(owner, Node) and function.__name__ in ("register_hook", "register_prehook")
    if is_hook and authors.is_own(frame.f_globals.get("__name__")):
        return f"it sets a hook on a grad_fn ({source_line()})"
    return None
