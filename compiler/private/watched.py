"""The functions of torch that the profile hook knows by their code, and the locals that it reads there."""

import inspect
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.utils.checkpoint import CheckpointFunction, checkpoint

FUNCTION_APPLY = torch.autograd.Function.apply.__func__.__code__  # type: ignore[attr-defined]
CHECKPOINT = inspect.unwrap(checkpoint).__code__
REENTRANT_CHECKPOINT = CheckpointFunction.forward.__code__
#: A reentrant checkpoint calls it directly.
ENTER_NO_GRAD = torch.no_grad.__enter__.__code__
_SAVE_INPUTS = ("_checkpoint_without_reentrant_generator", "_NoopSaveInputs.forward")
CONVERSIONS = tuple(
    getattr(nn.Module, name).__code__
    for name in ("to", "type", "float", "double", "half", "bfloat16", "cpu", "cuda")
)


def applied(frame: FrameType) -> tuple[Any, tuple[Any, ...], dict[str, Any]]:
    """The autograd function and its arguments, in a frame of `FUNCTION_APPLY`."""
    values = frame.f_locals
    return values["cls"], values["args"], values["kwargs"]


class CheckpointCall(NamedTuple):
    function: Any
    arguments: list[Any]
    preserves_draws: bool
    contexts: Any


def checkpoint_call(frame: FrameType) -> CheckpointCall:
    """In a frame of `CHECKPOINT`."""
    values = frame.f_locals
    options = values | values["kwargs"]
    arguments = [*values["args"], *values["kwargs"].values()]
    return CheckpointCall(
        values["function"], arguments, options.get("preserve_rng_state", True), values["context_fn"]
    )


def checkpointed_arguments(frame: FrameType) -> tuple[Any, ...]:
    """In a frame of `REENTRANT_CHECKPOINT`."""
    return frame.f_locals["args"]


def is_checkpoints_own(caller: FrameType) -> bool:
    """Whether a torch call only helps `checkpoint` to save its inputs, as a dummy tensor does in 2.11."""
    return caller.f_code.co_qualname in _SAVE_INPUTS and caller.f_globals["__name__"] == checkpoint.__module__


def converted_module(frame: FrameType) -> nn.Module:
    """In a frame of one of `CONVERSIONS`."""
    return frame.f_locals["self"]


CACHES_WEIGHTS = "caches parametrized weights"
_MAKES_ERRORS, _READS_MESSAGES = "turns warnings into errors", "reads back what its calls print or warn of"
#: What changes how the calls inside it behave, by module and function. A graph cannot hold these.
SCOPES = {
    ("torch.autograd.graph", "saved_tensors_hooks.__enter__"): "sets hooks on saved tensors",
    ("torch.autograd.graph", "register_multi_grad_hook"): "sets a hook on several gradients",
    ("torch.overrides", "TorchFunctionMode.__enter__"): "enters a torch function mode",
    ("torch.utils._python_dispatch", "TorchDispatchMode.__enter__"): "enters a dispatch mode",
    ("torch.utils.flop_counter", "FlopCounterMode.__enter__"): "counts its own FLOPs",
    ("torch.autograd.forward_ad", "dual_level.__enter__"): "differentiates in forward mode",
    ("torch._functorch.vmap", "vmap_impl"): "calls vmap",
    ("torch._functorch.eager_transforms", "jvp"): "calls a torch.func transform",
    ("torch._functorch.eager_transforms", "grad_increment_nesting"): "calls a torch.func transform",
    ("torch.nn.utils.parametrize", "cached"): CACHES_WEIGHTS,
    ("torch.nn.modules.module", "register_module_forward_hook"): "sets a hook on all modules",
    ("torch.nn.modules.module", "register_module_forward_pre_hook"): "sets a hook on all modules",
    ("warnings", "simplefilter"): _MAKES_ERRORS,
    ("warnings", "filterwarnings"): _MAKES_ERRORS,
    ("numpy._core._ufunc_config", "errstate.__init__"): _MAKES_ERRORS,
    ("warnings", "catch_warnings.__enter__"): _READS_MESSAGES,
    ("_py_warnings", "catch_warnings.__enter__"): _READS_MESSAGES,
    ("contextlib", "_RedirectStream.__enter__"): _READS_MESSAGES,
    ("os", "_Environ.__setitem__"): "sets an environment variable",
}
_SCOPE_NAMES = frozenset(name for _, name in SCOPES)


def scope_entered(frame: FrameType) -> str | None:
    name = frame.f_code.co_qualname
    what = SCOPES.get((frame.f_globals.get("__name__", ""), name)) if name in _SCOPE_NAMES else None
    if what is _MAKES_ERRORS:
        actions = {each for each in frame.f_locals.values() if isinstance(each, str)}
        return what if actions & {"error", "raise"} else None
    if what is _READS_MESSAGES:
        reads_text = frame.f_back is not None and "getvalue" in frame.f_back.f_code.co_names
        return what if getattr(frame.f_locals["self"], "_record", reads_text) else None
    return what
