"""The tables in which a module keeps its parts and hooks. Each function gives the table itself, no copy."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

Hooks = dict[int, Callable[..., Any]]

#: Keys of `vars(module)`.
PARAMETERS, BUFFERS, CHILDREN = "_parameters", "_buffers", "_modules"
NON_PERSISTENT = "_non_persistent_buffers_set"
FORWARD_HOOKS, FORWARD_PRE_HOOKS = "_forward_hooks", "_forward_pre_hooks"
HOOK_TABLES = (FORWARD_HOOKS, FORWARD_PRE_HOOKS, "_backward_hooks", "_backward_pre_hooks")
#: Which of those hooks get keywords, and which also run after an error.
HOOK_OPTIONS = (
    "_forward_hooks_with_kwargs",
    "_forward_pre_hooks_with_kwargs",
    "_forward_hooks_always_called",
)
#: A function under this key takes over each call of the module, before its hooks.
CALL = "_compiled_call_impl"
#: One under this key takes over `to`, `float` and the like, and gets the function that converts a tensor.
CONVERT = "_apply"
#: The child in which the result of `torch.compile(module)` holds the module.
COMPILED_CHILD = "_orig_mod"
#: The base of all dropout layers.
Dropout = nn.modules.dropout._DropoutNd


def parameters_of(module: nn.Module) -> dict[str, Any]:
    return module._parameters


def buffers_of(module: nn.Module) -> dict[str, Tensor | None]:
    return module._buffers


def children_of(module: nn.Module) -> dict[str, nn.Module | None]:
    return module._modules


def non_persistent_of(module: nn.Module) -> set[str]:
    """The buffers that a state dict leaves out."""
    return module._non_persistent_buffers_set


def forward_hooks(module: nn.Module) -> Hooks:
    return module._forward_hooks


def forward_pre_hooks(module: nn.Module) -> Hooks:
    return module._forward_pre_hooks


def backward_hooks(module: nn.Module) -> list[Callable[..., Any]]:
    """A new list, with the pre-hooks too."""
    return [*module._backward_hooks.values(), *module._backward_pre_hooks.values()]


def has_forward_hooks(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)


def has_hooks(module: nn.Module) -> bool:
    """Whether a hook runs before or after the module's forward or backward."""
    return has_forward_hooks(module) or bool(backward_hooks(module))


def global_forward_hooks() -> tuple[Hooks, Hooks]:
    """Those that run before every module, and those that run after."""
    return nn.modules.module._global_forward_pre_hooks, nn.modules.module._global_forward_hooks


def global_backward_hooks() -> list[Callable[..., Any]]:
    """A new list, with the pre-hooks too."""
    tables = nn.modules.module._global_backward_pre_hooks, nn.modules.module._global_backward_hooks
    return [hook for table in tables for hook in table.values()]


def load_own_tensors(module: nn.Module) -> Callable[..., None]:
    """What `load_state_dict` calls for each module. It runs the module's pre-hooks."""
    return module._load_from_state_dict


def load_hooks(module: nn.Module) -> tuple[list[Any], list[Any]]:
    """Those that run before the module is loaded, and those that run after."""
    before = [getattr(each, "hook", each) for each in module._load_state_dict_pre_hooks.values()]
    return before, list(module._load_state_dict_post_hooks.values())


def no_missing_keys() -> Any:
    """The second argument of the latter."""
    return nn.modules.module._IncompatibleKeys([], [])


def base_call(module: nn.Module) -> Callable[..., Any]:
    """`nn.Module.__call__`, without what a subclass adds to it."""
    return module._wrapped_call_impl


def hooked_forward(module: nn.Module) -> Callable[..., Any]:
    """The forward with its hooks, even if a function under `CALL` has taken the call over."""
    return module._call_impl


def has_node_hooks(module: nn.Module) -> bool:
    """`register_backward_hook` puts them on the node of the module's last operation."""
    return bool(module._backward_hooks) and not module._is_full_backward_hook
