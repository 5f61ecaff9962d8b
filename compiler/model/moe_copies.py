"""Copies of a layer's experts with random weights, which are small however large the real ones are."""

import copy
import functools
import itertools
import math
import types
from collections import OrderedDict, defaultdict, deque
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from stagecut.compiler.model.moe import COUNTS_CHOICES, COUNTS_EXPERTS
from stagecut.compiler.model.moe_settings import TORCH_TABLES, is_record
from stagecut.compiler.model.overrides import own_forward
from stagecut.compiler.private.modules import CALL, buffers_of, children_of, parameters_of

#: No width is twice or three times another by chance.
_UNITS = (2, 3, 5, 7, 11, 13)
_DEPTH = 3


class Shapes:
    """Those of the undivided weights. Dimension 0 of the `stacked` ones has `count` equal runs."""

    def __init__(
        self, whole: Mapping[str, tuple[int, ...]], stacked: Collection[str] = (), count: int = 1
    ) -> None:
        self.whole, self.stacked, self.count = dict(whole), frozenset(stacked), count

    @property
    def elements(self) -> int:
        return sum(map(math.prod, self.whole.values()))

    @property
    def widths(self) -> set[int]:
        return {size for name in self.whole for size in self._of_one(name)}

    def narrower(self, unit: int) -> dict[int, int]:
        """A multiple of `unit` for each large width. That of a gate and its values stays twice theirs."""
        found: dict[int, int] = {}
        units = itertools.cycle(_UNITS)
        for width in sorted(each for each in self.widths if each > _UNITS[0] * unit):
            parts = [new * (width // old) for old, new in found.items() if width in (2 * old, 3 * old)]
            found[width] = width if width == self.count else min(width, (parts or [unit * next(units)])[0])
        return found

    def narrowed(self, name: str, widths: Mapping[int, int]) -> list[int]:
        sizes = [widths.get(size, size) for size in self._of_one(name)]
        return [sizes[0] * self.count, *sizes[1:]] if name in self.stacked else sizes

    def _of_one(self, name: str) -> tuple[int, ...]:
        shape = self.whole[name]
        return (shape[0] // self.count, *shape[1:]) if name in self.stacked else shape


class SmallCopies:
    """All share `weights`. Each has attributes and buffers of its own, and no hooks or overrides."""

    def __init__(
        self,
        module: nn.Module,
        shapes: Shapes,
        widths: Mapping[int, int],
        device: torch.device,
        dtype: torch.dtype,
    ) -> None:
        self._module, self._stacked, self.widths = module, shapes.stacked, widths
        self.device, self.dtype = device, dtype
        self.weights: dict[str, Tensor] = {}
        for name in shapes.whole:
            sizes = shapes.narrowed(name, widths)
            drawn = torch.randn(sizes, dtype=torch.float32)
            drawn = drawn / math.sqrt(sizes[-1]) if len(sizes) > 1 else 1 + drawn / 4
            self.weights[name] = drawn.to(device, dtype).requires_grad_()

    def make(self, rank: int = 0, degree: int = 1) -> nn.Module:
        """With that rank's part of the stacked weights."""
        made: dict[int, Any] = {id(each): object.__new__(type(each)) for each in self._module.modules()}
        for name, weight in self._module.named_parameters():
            value = self.weights[name]
            made[id(weight)] = value.chunk(degree)[rank] if name in self._stacked else value
        for old in self._module.modules():
            new = made[id(old)]
            nn.Module.__init__(new)
            own = {name: each for name, each in vars(old).items() if name not in TORCH_TABLES}
            if own.pop("forward", None) and (forward := own_forward(old)):
                own["forward"] = forward
            vars(new).update(self._attributes(own, made, _DEPTH))
            for table in (parameters_of, buffers_of, children_of):
                table(new).update(self._attributes(table(old), made, _DEPTH))
            # Hooks for all modules would hear of its calls.
            vars(new)[CALL] = functools.partial(_forward, new)
        return made[id(self._module)]  # type: ignore[no-any-return]

    def _attributes(self, old: Mapping[str, Any], made: dict[int, Any], depth: int) -> dict[str, Any]:
        return {
            name: each if type(each) is int and _is_a_count(name) else self._copy(each, made, depth)
            for name, each in old.items()
        }

    def _copy(self, value: Any, made: dict[int, Any], depth: int) -> Any:
        if id(value) in made:
            return made[id(value)]
        kind = type(value)
        if kind is int:
            return self.widths.get(value, value)
        if isinstance(value, Tensor):
            return made.setdefault(id(value), self._tensor(value))
        if not depth:
            return value
        inner = functools.partial(self._copy, made=made, depth=depth - 1)
        if kind in (list, tuple, set, torch.Size):
            return kind(map(inner, value))
        if kind is deque:
            return deque(map(inner, value), value.maxlen)
        if kind is types.MethodType and id(value.__self__) in made:
            return types.MethodType(value.__func__, made[id(value.__self__)])
        if kind is functools.partial:
            keywords = self._attributes(value.keywords, made, depth - 1)
            return functools.partial(inner(value.func), *map(inner, value.args), **keywords)
        if kind in (dict, defaultdict, OrderedDict):
            (new := copy.copy(value)).update({key: inner(each) for key, each in value.items()})
            return new
        if is_record(value):
            made[id(value)] = new = copy.copy(value)
            vars(new).update(self._attributes(vars(value), made, depth - 1))
            return new
        return value

    def _tensor(self, value: Tensor) -> Tensor:
        corner = value.detach()[tuple(slice(self.widths.get(size, size)) for size in value.shape)]
        dtype = self.dtype if value.is_floating_point() and self.device.type == "cpu" else value.dtype
        if value.is_meta:
            return torch.ones(corner.shape, dtype=dtype, device=self.device)
        return corner.to(value.device if value.is_cpu else self.device, dtype, copy=True)


def _is_a_count(name: str) -> bool:
    return bool(COUNTS_EXPERTS.search(name) or COUNTS_CHOICES.search(name))


def _forward(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    return module.forward(*args, **kwargs)
