"""Keeps the training loop from editing a weight as if this rank's slice were all of it.

Each tensor that follows from a slice has a `Part`. Any call may read it. What a call has mixed across the
sliced dimension, or picked from it by position, may not be written to a weight or a gradient.
"""

import copy
import sys
import traceback
import warnings
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from stagecut.compiler.errors import StagecutError
from stagecut.compiler.private.dispatch import no_subclass_torch_function
from stagecut.compiler.private.tensors import allow_foreach
from stagecut.compiler.torch_calls import has_tag, is_in_place, use_of, users_line
from stagecut.runtime.sharding.kinds_of_calls import NUMBERS, VIEWS, gives_a_view, is_elementwise
from stagecut.runtime.sharding.local_clipping import being_clipped, refuse_clipping
from stagecut.runtime.sharding.valueless import WITHOUT_VALUES

#: Under this name a tensor has its `Part`.
PART = "_stagecut_part"
_ALIASES = ("data", "detach")
_COPIES = frozenset({
    *_ALIASES, "clone", "contiguous", "to", "type", "type_as", "cpu", "cuda", "pin_memory", "float", "double",
    "half", "bfloat16", "bool", "int", "long",
})  # fmt: skip
_INSTEAD = "Make the edit before `compile`, or keep the layer whole with LeafFusion(leaves=)."
_UNRELATED = WITHOUT_VALUES | {"requires_grad_", "detach_", "share_memory_", "backward"}


class Part(NamedTuple):
    weight: str
    #: The sliced dimensions, counted from the end, so that they stay the same in broadcasting.
    dims: frozenset[int]
    #: Whether it is the memory of a weight or of its gradient.
    is_stored: bool = False
    #: The call that took the slice for the whole, if one did.
    mistake: str | None = None


class Slice(Tensor):
    """A tensor with a `Part`, unless it is a DTensor, whose own class follows it."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not all(each is Tensor or issubclass(each, Slice) for each in types):
            return NotImplemented
        use, kwargs = use_of(func), kwargs or {}
        with no_subclass_torch_function():
            if use in _UNRELATED or torch.compiler.is_compiling():
                return func(*args, **kwargs)
            return followed(use, func, args, kwargs, lambda: func(*args, **kwargs))

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        copied = memo[id(self)] = copy.deepcopy(self._plain(), memo)
        copied.__class__ = type(self)
        vars(copied).update({PART: vars(self)[PART]} if PART in vars(self) else {})
        return copied  # type: ignore[no-any-return]

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A file gets a class that `torch.load` knows."""
        return self._plain().__reduce_ex__(protocol)

    def _plain(self) -> Any:
        with no_subclass_torch_function():
            plain = self.detach().requires_grad_(self.requires_grad)
            plain = nn.Parameter(plain, self.requires_grad) if isinstance(self, nn.Parameter) else plain
        vars(plain).update((name, each) for name, each in vars(self).items() if name != PART)
        return plain


class SlicedWeight(Slice, nn.Parameter):
    """The class of such a weight between steps."""


def mark(tensor: Tensor, part: Part | None) -> None:
    if part is None:
        vars(tensor).pop(PART, None)
        return
    vars(tensor)[PART] = part
    if type(tensor) is Tensor:
        tensor.__class__ = Slice


def part_of(value: Any) -> Part | None:
    return vars(value).get(PART) if isinstance(value, Tensor) else None


def followed(use: str, func: Any, args: Any, kwargs: Any, run: Callable[[], Any]) -> Any:
    """`run()`, which makes that call. Its results get their parts."""
    if use.startswith("_fused"):
        return run()
    if use.startswith("_foreach_"):
        return _followed_in_lists(use.removeprefix("_foreach_"), args, run)
    operands = _tensors((*args, *kwargs.values()))
    if not any(PART in vars(each) for each in operands):
        return run()
    if str(getattr(func, "__module__", "")).startswith("torch.distributed"):
        # Code that exchanges its results knows that it has slices.
        for each in operands:
            mark(each, part if (part := part_of(each)) and not part.mistake else None)
        return run()
    if use in NUMBERS:
        _warn_of_a_number(args[0])
        return run()
    if getattr(func, "__name__", "") == "__set__":
        assign(*args)
        return run()
    if use == "grad":
        if (gradient := run()) is not None and (part := part_of(args[0])):
            mark(gradient, part)
            if being_clipped() is not None:  # Before it has scaled any other gradient.
                refuse_clipping(f"the part of {part.weight}")
        return gradient
    part = _after(use, args, kwargs, operands)
    # The functions of `nn.init` pass what they fill by its name.
    is_write = is_in_place(use) or kwargs.get("inplace")
    written = operands[:1] if is_write else _tensors([kwargs.get("out")])
    for each in written:
        _write(each, part)
    result = run()
    is_view = use in VIEWS or use in _ALIASES or (use == "__getitem__" and gives_a_view(args[1]))
    is_stored = is_view and (source := part_of(operands[0])) is not None and source.is_stored
    for each in () if written else _tensors([result]):
        if part and not part.mistake and use != "__getitem__" and not _has_same_lengths(each, operands, part):
            part = _joined(use, operands, keeps_apart=False)  # `max` also has a form that is pointwise.
        if not any(each is operand for operand in operands):
            mark(each, part and part._replace(is_stored=is_stored))
    return result


def assign(tensor: Tensor, value: Any) -> None:
    """Before its `data` or its `grad` is set."""
    if (part := part_of(tensor)) and part.is_stored and value is not None and value.shape != tensor.shape:
        raise StagecutError(
            f"This rank has a slice of {part.weight} of shape {tuple(tensor.shape)}, and {users_line()} "
            f"assigns it one of {tuple(value.shape)}. {_INSTEAD}"
        )
    _write(tensor, _joined("an assignment", [tensor, value], keeps_apart=True))


def _followed_in_lists(use: str, args: Any, run: Callable[[], Any]) -> Any:
    """A `_foreach` function is a call for each place in its lists."""
    keeps_apart, scalars = is_elementwise(use), [each for each in args if isinstance(each, Tensor)]
    lists = [each for each in args if isinstance(each, list | tuple)]
    parts = [_joined(use, [*each, *scalars], keeps_apart) for each in zip(*lists, strict=False)]
    for each, part in zip(lists[0], parts, strict=False) if is_in_place(use) else ():
        _write(each, part)
    results = run()
    for each, part in () if is_in_place(use) else zip(results, parts, strict=False):
        mark(each, part and part._replace(is_stored=False))
    return results


def _tensors(values: Iterable[Any]) -> list[Tensor]:
    items = (item for each in values for item in (each if isinstance(each, list | tuple) else (each,)))
    return [each for each in items if isinstance(each, Tensor)]


def _joined(use: str, operands: list[Any], keeps_apart: bool) -> Part | None:
    parts = [part for each in operands if (part := part_of(each)) is not None]
    if not parts:
        return None
    if mistaken := next((each for each in parts if each.mistake), None):
        return mistaken
    if keeps_apart and all(each.dims == parts[0].dims for each in parts):
        return parts[0]
    return parts[0]._replace(mistake=f"{use.strip('_')} ({users_line()})")


def _after(use: str, args: Any, kwargs: Any, operands: list[Tensor]) -> Part | None:
    first, part = operands[0], part_of(operands[0])
    is_draw = has_tag(use, torch.Tag.nondeterministic_seeded) or "rand" in use
    if use.startswith("new_") and not is_draw:
        return None
    if use in ("to", "type_as"):
        return part
    if is_draw or part is None:
        return _joined(use, operands, not is_draw and is_elementwise(use))
    if use in ("__getitem__", "__setitem__"):
        return _after_index(use, first, part, *args[1:])
    along = kwargs.get("dim") if kwargs.get("keepdim") or use == "normalize" else None
    is_along_others = isinstance(along, int) and part.dims.isdisjoint([along, along - first.ndim])
    keeps_apart = is_elementwise(use) or use in _COPIES or use.endswith("_like") or is_along_others
    return _joined(use, operands, keeps_apart)


def _after_index(use: str, tensor: Tensor, part: Part, index: Any, value: Any = None) -> Part | None:
    if isinstance(index, Tensor) and (index.dtype, index.shape) == (torch.bool, tensor.shape):
        is_fill = use == "__setitem__" and not getattr(value, "ndim", 0)
        return _joined("indexing", [tensor, index, value], is_fill)
    items = list(index) if isinstance(index, tuple) else [index]
    if not gives_a_view(index) or None in items or part.mistake:
        return _joined("indexing", [tensor, *items, value], keeps_apart=False)
    place = items.index(...) if ... in items else len(items)
    given = [each for each in items if each is not ...]
    items = [*given[:place], *[slice(None)] * (tensor.ndim - len(given)), *given[place:]]
    if any(items[dim] != slice(None) for dim in part.dims):
        return _joined("indexing", [tensor, value], keeps_apart=False)
    dims = frozenset(dim + sum(isinstance(each, int) for each in items[dim:]) for dim in part.dims)
    if (other := part_of(value)) and (other.mistake or other.dims != dims):
        return _joined("indexing", [value], keeps_apart=False)
    return part if use == "__setitem__" else part._replace(dims=dims)


def _has_same_lengths(result: Tensor, operands: list[Tensor], part: Part) -> bool:
    source = next(each for each in operands if part_of(each))
    return all(result.shape[dim:][:1] == source.shape[dim:][:1] and -dim <= result.ndim for dim in part.dims)


def _write(target: Tensor, part: Part | None) -> None:
    own = part_of(target)
    is_stored = isinstance(target, nn.Parameter) or (own is not None and own.is_stored)
    if part is None:
        return
    if not is_stored:
        mark(target, part._replace(is_stored=False))
    elif part.mistake and not _is_in_an_optimizer():
        raise StagecutError(
            f"This rank has only a slice of {part.weight}, but {part.mistake} takes it for the whole, and "
            f"{users_line()} edits a weight or a gradient with the result. {_INSTEAD} To clip, use "
            "pipe.clip_grad_norm_."
        )


def _warn_of_a_number(tensor: Tensor) -> None:
    part = part_of(tensor)
    if part and part.mistake and tensor.is_floating_point() and not _is_in_an_optimizer():
        warnings.warn(
            f"The number from {part.mistake} is that of this rank's slice of a weight or a gradient, not of "
            "the whole. Use pipe.clip_grad_norm_, pipe.full_gradients or pipe.full_state_dict.",
            stacklevel=1,
        )


def _is_in_an_optimizer() -> bool:
    """It has been checked as a whole, and may flatten its weights or round them at random."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    return any(isinstance(each.f_locals.get("self"), torch.optim.Optimizer) for each in frames)


allow_foreach(Slice)
allow_foreach(SlicedWeight)
