"""What torch keeps about a tensor and its autograd nodes, and kernels over lists of tensors."""

import operator
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import Node, get_gradient_edge
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor
from torch.optim.optimizer import _foreach_supported_types
from torch.utils._pytree import tree_leaves, tree_map_only

__all__ = ["tree_leaves", "tree_map_only"]

foreach_copy_, foreach_mul_ = torch._foreach_copy_, torch._foreach_mul_
foreach_norm = torch._foreach_norm
#: The attributes that `version_of` and `base_of` read.
VERSION, BASE = "_version", "_base"
#: Gives `gradient_hooks` and `post_accumulate_hooks` without a call of Python.
HOOKS_OF = operator.attrgetter("_backward_hooks", "_post_accumulate_grad_hooks")


def mesh_of_one_process(device_type: str, names: tuple[str, ...]) -> DeviceMesh:
    """Its dimensions have size 1. It starts no process group."""
    ranks = torch.zeros([1] * len(names), dtype=torch.int, device="cpu")
    return DeviceMesh(device_type, ranks, mesh_dim_names=names, _init_backend=False, _rank=0)


def version_of(tensor: Tensor) -> int:
    """How often it, or a view of it, was written to. Inference tensors do not count that."""
    return 0 if tensor.is_inference() else tensor._version


def has_values(tensor: Any) -> bool:
    """Whether it is a dense tensor of torch's own classes, with memory that ZeRO-3 has not freed."""
    is_plain = type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    return is_plain and not tensor.is_meta and (not tensor.numel() or tensor.untyped_storage().size() > 0)


def base_of(tensor: Tensor) -> Tensor | None:
    """The tensor that it is a view of."""
    return tensor._base


def storage_id(tensor: Tensor) -> int:
    """Equal for tensors that share memory, also if they are fake or on the meta device."""
    return tensor.untyped_storage()._cdata if torch._C._has_storage(tensor) else id(tensor)


def sparse_values(tensor: Tensor) -> Tensor:
    """Unlike `values()`, it needs no coalescing."""
    return tensor._values()


def gradient_hooks(tensor: Tensor) -> Any:
    """The table that `register_hook` adds to, or None."""
    return tensor._backward_hooks


def set_gradient_hooks(tensor: Tensor, hooks: Any) -> None:
    tensor._backward_hooks = hooks


def post_accumulate_hooks(tensor: Tensor) -> Any:
    return tensor._post_accumulate_grad_hooks


def set_post_accumulate_hooks(tensor: Tensor, hooks: Any) -> None:
    tensor._post_accumulate_grad_hooks = hooks


def weight_hooks(weights: Iterable[Tensor]) -> dict[int, Any]:
    """The table that has each of their hooks, by the hook's number."""
    with torch._C.DisableTorchFunctionSubclass():
        return {number: table for each in weights for table in HOOKS_OF(each) for number in table or ()}


def accumulator_hooks(weight: Tensor) -> list[Any]:
    """Those on the node that adds to its `.grad`. Finding that node is slow, but it counts as a holder."""
    if weight._use_count() == 1 or not weight.requires_grad:  # type: ignore[attr-defined]
        return []
    with torch.enable_grad():
        node = get_gradient_edge(weight).node
    with node.register_prehook(id) as before, node.register_hook(id) as after:
        tables = (each.hooks_dict_ref() or {} for each in (before, after))
        return [hook for table in tables for hook in table.values() if hook is not id]


def group_of(hook: Any) -> int | None:
    """Equal for the hooks that one call of `register_multi_grad_hook` has set. None for any other."""
    if getattr(hook, "__globals__", None) is not vars(torch.autograd.graph):
        return None
    return id(dict(zip(hook.__code__.co_freevars, hook.__closure__, strict=True))["fn"])


def is_marked_as_parameter(tensor: Tensor) -> bool:
    """`nn.Parameter` keeps a tensor's subclass, and only marks it."""
    return bool(vars(tensor).get("_is_param"))


def next_node_number() -> int:
    """Autograd numbers a thread's nodes as it makes them."""
    return torch.autograd._get_sequence_nr()


def node_number(node: Node) -> int:
    return node._sequence_nr()


def will_execute(node: Node) -> bool:
    """Whether the running backward reaches it. RuntimeError for an input of `torch.autograd.grad`."""
    return torch._C._will_engine_execute_node(node)  # type: ignore[attr-defined]


def local_of(distributed: Any) -> Tensor:
    """A DTensor's own part. `to_local()` would give a new view, through autograd."""
    return distributed._local_tensor


def set_local(distributed: Any, local: Tensor) -> None:
    distributed._local_tensor = local


def distributed_like(local: Tensor, other: Any) -> Any:
    """A DTensor that is laid out as `other` is. `from_local` takes several times as long."""
    return DTensor(local, other._spec, requires_grad=False)


def adopt_part(distributed: Any, other: Any) -> None:
    """Assigning to a DTensor's `data` leaves its own part and its dtype's record as they were."""
    distributed._local_tensor, distributed._spec = other._local_tensor, other._spec


def allow_foreach(subclass: type) -> None:
    """Optimizers choose their foreach kernels only for the classes in this list, which DTensor joins too."""
    _foreach_supported_types.append(subclass)  # type: ignore[arg-type]


def run_backward(roots: Any, grad_tensors: Any, **options: Any) -> None:
    """`torch.autograd.backward` sets the torch function modes aside. Here hooks run within them."""
    torch.autograd.graph._engine_run_backward(
        tuple(roots), tuple(grad_tensors), False, False, (), allow_unreachable=True, accumulate_grad=True
    )


def after_backward(function: Callable[[], None]) -> None:
    """Within a backward pass. The function runs as that ends, before `backward` returns."""
    torch.autograd.Variable._execution_engine.queue_callback(function)
