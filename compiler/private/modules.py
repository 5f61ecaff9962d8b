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


def state_dict_code(module: nn.Module) -> list[Callable[..., Any]]:
    """The methods and hooks that `state_dict` and `load_state_dict` run for it."""
    tables = module._state_dict_hooks, module._load_state_dict_pre_hooks, module._load_state_dict_post_hooks
    hooks = [getattr(hook, "hook", hook) for table in tables for hook in table.values()]
    inner = module._save_to_state_dict, module._load_from_state_dict
    return [module.state_dict, module.load_state_dict, *inner, *hooks]


def base_call(module: nn.Module) -> Callable[..., Any]:
    """`nn.Module.__call__`, without what a subclass adds to it."""
    return module._wrapped_call_impl


def hooked_forward(module: nn.Module) -> Callable[..., Any]:
    """The forward with its hooks, even if a function under `CALL` has taken the call over."""
    return module._call_impl


def has_node_hooks(module: nn.Module) -> bool:
    """`register_backward_hook` puts them on the node of the module's last operation."""
    return bool(module._backward_hooks) and not module._is_full_backward_hook
