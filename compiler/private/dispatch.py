"""Fake tensors, and the modes through which torch lets Python see its calls and kernels."""

import contextlib
import inspect
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch._library.custom_ops import OPDEFS
from torch._ops import HigherOrderOperator, OpOverload, OpOverloadPacket
from torch._subclasses.fake_tensor import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    FakeTensor,
    FakeTensorMode,
    in_kernel_invocation_manager,
    unset_fake_temporarily,
)
from torch.autograd import forward_ad
from torch.distributed.distributed_c10d import ProcessGroup, ReduceOp, _resolve_process_group
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

__all__ = [
    "DataDependentOutputException",
    "DynamicOutputShapeException",
    "FakeTensor",
    "FakeTensorMode",
    "HigherOrderOperator",
    "OpOverload",
    "OpOverloadPacket",
    "TorchDispatchMode",
    "in_kernel_invocation_manager",
    "unset_fake_temporarily",
]

#: The logger on which fake tensors report a kernel that fails.
FAKE_TENSOR_LOGGER = FakeTensor.__module__
#: The class that has the methods of a tensor which are written in C++.
TensorBase = torch._C.TensorBase

#: Contexts that turn off `__torch_function__` (of all, or only of subclasses) and `__torch_dispatch__`.
no_torch_function = torch._C.DisableTorchFunction
no_subclass_torch_function = torch._C.DisableTorchFunctionSubclass
no_torch_dispatch = torch._C._DisableTorchDispatch
#: One that sets the dispatch modes aside, and leaves subclasses alone.
no_dispatch_modes = _disable_current_modes
is_torch_function_enabled = torch._C._is_torch_function_enabled
count_dispatch_modes = torch._C._len_torch_dispatch_stack
#: Unlike the method of that name, it makes the class's `__torch_dispatch__` count.
as_subclass: Any = torch.Tensor._make_subclass
#: Whether the tensor belongs to a `torch.func` transform that is running.
is_transformed = torch._C._functorch.is_functorch_wrapped_tensor
#: Unlike `torch.set_grad_enabled`, it runs no Python, so the profile hook may call it.
set_grad_enabled = torch._C._set_grad_enabled
#: `torch.compiler.disable`, but it imports the compiler only when called.
uncompiled: Any = torch._disable_dynamo


def is_transforming() -> bool:
    """Whether a `torch.func` transform or forward-mode differentiation is running."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def is_operator(function: Any) -> bool:
    """Whether it is one overload of an operator, such as `aten.add.Tensor`."""
    return hasattr(function, "_schema")


def python_behind(operator: Any) -> tuple[list[Any], list[Any]]:
    """The kernels and the backward of an operator that `torch.library.custom_op` has defined."""
    name = getattr(operator, "_name", None) or getattr(operator, "_qualified_op_name", None)
    if not (found := OPDEFS.get(str(name))):
        return [], []
    wrappers = map(inspect.unwrap, found._backend_fns.values())
    kernels = [inspect.getclosurevars(each).nonlocals.get("fn") for each in wrappers]
    return [*filter(None, (*kernels, found._setup_context_fn))], [*filter(None, [found._backward_fn])]


def schema_of(operator: Any) -> torch.FunctionSchema:
    return operator._schema


def mark_as_parameter(fake: torch.Tensor) -> None:
    """Makes `isinstance(fake, nn.Parameter)` true."""
    fake._is_param = True  # type: ignore[attr-defined]


def keep_from_compiler(subclass: type) -> None:
    """`torch.compile` then ends its graph wherever a tensor of this class is used."""
    torch._dynamo.config.nontraceable_tensor_subclasses.add(subclass)


@contextlib.contextmanager
def no_saved_tensors_hooks() -> Iterator[None]:
    """Sets the innermost pair aside."""
    autograd = torch._C._autograd
    hooks = autograd._top_saved_tensors_default_hooks(True)
    autograd._pop_saved_tensors_default_hooks()
    try:
        yield
    finally:
        autograd._push_saved_tensors_default_hooks(*hooks)


#: Whether torch picks deterministic kernels, and only warns where it has none.
DETERMINISM_GETTERS = (
    torch._C._get_deterministic_algorithms,
    torch._C._get_deterministic_algorithms_warn_only,
)
DETERMINISM_SETTERS = (
    lambda mode: torch._C._set_deterministic_algorithms(mode, warn_only=DETERMINISM_GETTERS[1]()),
    lambda warns: torch._C._set_deterministic_algorithms(DETERMINISM_GETTERS[0](), warn_only=warns),
)

#: Whether each attention kernel is on: flash, efficient, cuDNN, math. The public getters take twice as long.
SDP_GETTERS = (
    torch._C._get_flash_sdp_enabled,
    torch._C._get_mem_efficient_sdp_enabled,
    torch._C._get_cudnn_sdp_enabled,
    torch._C._get_math_sdp_enabled,
)


def group_of_collective(arguments: Mapping[str, Any]) -> ProcessGroup | None:
    """From an operator's arguments by name. A functional collective has only the group's name."""
    if "process_group" in arguments:
        return ProcessGroup.unbox(arguments["process_group"])
    group = arguments.get("group_name")
    return _resolve_process_group(group) if isinstance(group, str) else group  # type: ignore[arg-type]


def reduction_of(arguments: Mapping[str, Any]) -> str | None:
    """Of a collective, such as "sum"."""
    given: str | Any = arguments.get("reduce_op")
    return given if given is None or isinstance(given, str) else ReduceOp.RedOpType(given.op()).name.lower()
