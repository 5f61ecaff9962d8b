"""Classes for weights that have no values here, since torch would compute with them all the same.

An update from a meta tensor does nothing, and a read of freed memory ends the process.
"""

from typing import Any

import torch
from torch import nn

from stagecut.compiler.errors import StagecutError
from stagecut.compiler.private.dispatch import no_subclass_torch_function
from stagecut.compiler.private.tensors import VERSION, tree_map_only
from stagecut.compiler.structure import tensors_in
from stagecut.compiler.torch_calls import has_tag, is_in_place, use_of, users_line
from stagecut.runtime.sharding.local_clipping import being_clipped, refuse_clipping

#: Tags with a weight's name, and with the device that it would have on this rank.
NAME, DEVICE = "_stagecut_name", "_stagecut_device"
SIZES = frozenset({"shape", "size", "numel", "nelement", "__len__", "nbytes", "stride", "storage_offset"})
#: What needs no values of a tensor.
WITHOUT_VALUES = SIZES | {
    "dim", "ndim", "ndimension", "dtype", "element_size", "itemsize", "device", "get_device", "layout",
    "requires_grad", "is_floating_point", "is_complex", "is_cpu", "is_cuda", "is_meta", "is_sparse",
    "is_quantized", "is_nested", "is_leaf", "is_inference", "is_contiguous", "is_same_size", "grad_fn",
    "__hash__", "_has_compatible_shallow_copy_type", VERSION,
}  # fmt: skip
#: These need none of their second argument.
_SHAPED_BY = ("view_as", "expand_as", "reshape_as")
#: The attributes of a tensor that are views of it.
_VIEWS = frozenset({"data", "T", "mT", "H", "mH", "real", "imag"})


class _FromAbsent(torch.Tensor):
    """A meta tensor that follows from another rank's weight. It may be written to, but not read."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with no_subclass_torch_function():
            use, kwargs = use_of(func), kwargs or {}
            if use in WITHOUT_VALUES or (use in _SHAPED_BY and not args[0].is_meta):
                return func(*args, **kwargs)
            if use == "grad" and args[0].requires_grad and _has_gradients(being_clipped()):
                refuse_clipping(vars(args[0])[NAME])
            is_write = is_in_place(func.__name__) or func.__name__ == "__set__"
            for operands in _operands(use, args, kwargs):
                absent = [each for each in operands if isinstance(each, _FromAbsent)]
                is_mixed = any(each.ndim and not each.is_meta for each in operands[1:])
                if absent and (not operands[0].is_meta or (is_mixed and not is_write)):
                    raise StagecutError(
                        f"{use} is given {vars(absent[0]).get(NAME, 'a weight')} ({users_line()}), which "
                        "another rank has. If it is a partitioned expert's, use it only in that expert's "
                        "forward. Otherwise loop over pipe.named_parameters(), keep both tensors on one "
                        "stage, or take its value from pipe.full_state_dict()."
                    )
            if is_write and (has_tag(use, torch.Tag.nondeterministic_seeded) or hasattr(nn.init, use)):
                _draw_as_its_holder(func, args, kwargs)
            result = func(*args, **kwargs)
            source = next(each for each in tensors_in((args, kwargs)) if isinstance(each, _FromAbsent))
            return tree_map_only(torch.Tensor, lambda each: _derived(each, source), result)

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        copied = memo[id(self)] = self._plain()
        copied.__class__ = type(self)
        return copied

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._plain().__reduce_ex__(protocol)

    def _plain(self) -> torch.Tensor:
        plain = torch.empty(self.shape, dtype=self.dtype, device="meta", requires_grad=self.requires_grad)
        plain = nn.Parameter(plain, self.requires_grad) if isinstance(self, nn.Parameter) else plain
        vars(plain).update(vars(self))
        return plain


def _has_gradients(weights: Any) -> bool:
    return isinstance(weights, list) and any(each.grad is not None for each in weights)


def _draw_as_its_holder(func: Any, args: Any, kwargs: Any) -> None:
    """Or else this rank's generator would fall behind, and a tied weight get other values in each copy."""

    def filler(tensor: torch.Tensor) -> torch.Tensor:
        return torch.empty(tensor.shape, dtype=tensor.dtype, device=vars(tensor)[DEVICE])

    if len(tensors := tensors_in((args, kwargs))) == 1 and DEVICE in vars(tensors[0]):
        args, kwargs = tree_map_only(torch.Tensor, filler, (args, kwargs))
        func(*args, **kwargs)


def _operands(use: str, args: Any, kwargs: Any) -> list[list[torch.Tensor]]:
    """The tensors that meet. A `_foreach` function is a call for each place in its lists."""
    if use.startswith("_foreach"):
        lists = (each for each in args if isinstance(each, list | tuple))
        return [tensors_in(each) for each in zip(*lists, strict=False)]
    return [tensors_in((args, kwargs))]


def _derived(tensor: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
    if type(tensor) is torch.Tensor and tensor.is_meta:
        tensor.__class__ = _FromAbsent
        vars(tensor).update((tag, vars(source)[tag]) for tag in (NAME, DEVICE) if tag in vars(source))
    return tensor


class Absent(_FromAbsent, nn.Parameter):
    """A weight of another rank."""


class Released(nn.Parameter):
    """A weight that ZeRO-3 has not gathered at the moment. The runtime still sums its gradient."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        use = use_of(func)
        is_attribute = getattr(func, "__name__", "") in ("__get__", "__set__") and use not in _VIEWS
        is_alike = use.startswith("new_") or use.endswith("_like")
        if not (is_attribute or is_alike or use in WITHOUT_VALUES or use in ("backward", "register_hook")):
            weight = next(each for each in tensors_in((args, kwargs)) if isinstance(each, Released))
            raise StagecutError(
                f"A hook, a backward or a branch that lowering did not take uses {vars(weight)[NAME]} "
                f"({users_line()}) while ZeRO-3 has not gathered it. Read it in `forward` from the start and "
                "hand on a `.clone()`, or use ZeRO-2."
            )
        with no_subclass_torch_function():
            return func(*args, **(kwargs or {}))
