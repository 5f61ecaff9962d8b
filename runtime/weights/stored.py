"""Tensors that stay on disk until a region of them is asked for, however they are rearranged."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from stagecut.compiler.torch_calls import is_in_place
from stagecut.runtime.sharding.regions import Region

Reader = Callable[[Region, torch.Tensor], None]
Conversion = Callable[[dict[str, torch.Tensor]], dict[str, torch.Tensor]]


@dataclass(frozen=True)
class Stored:
    shape: tuple[int, ...]
    dtype: torch.dtype
    #: The checkpoint's own names for what this tensor is made from.
    keys: tuple[str, ...]
    #: Writes a region, which is not empty, into a tensor of its size.
    read: Reader

    def load(self, rows: int | None = None) -> torch.Tensor:
        """The whole tensor, or its first rows."""
        shape = self.shape
        if rows is not None and shape:
            shape = (min(rows, shape[0]), *shape[1:])
        out = torch.empty(shape, dtype=self.dtype, device="cpu")
        if math.prod(shape):
            self.read(Region.whole(shape), out)
        return out


def convert(conversion: Conversion, inputs: Mapping[str, Stored]) -> dict[str, Stored]:
    """The results of a function of tensors, without reading any.

    A result that is only stacked, joined, split or transposed reads just the bytes under a region.
    Any other runs the function on its whole inputs each time that it is read.
    """
    metas = {key: torch.empty(each.shape, dtype=each.dtype, device="meta") for key, each in inputs.items()}
    tracer = _Tracer()
    for key, meta in metas.items():
        tracer.remember(meta, inputs[key].read)
    with tracer:
        results = conversion(dict(metas))

    def computed(name: str) -> Reader:
        def read(region: Region, out: torch.Tensor) -> None:
            out.copy_(conversion({key: each.load() for key, each in inputs.items()})[name][region.slices])

        return read

    keys = tuple(key for each in inputs.values() for key in each.keys)
    return {
        name: Stored(tuple(result.shape), result.dtype, keys, tracer.reader(result) or computed(name))
        for name, result in results.items()
    }


class _Tracer(TorchFunctionMode):
    """Follows meta tensors through the calls that only move values about."""

    def __init__(self) -> None:
        super().__init__()
        # The tensor is kept so that its id is not reused.
        self._readers: dict[int, tuple[torch.Tensor, Reader]] = {}

    def remember(self, tensor: torch.Tensor, read: Reader) -> None:
        self._readers[id(tensor)] = (tensor, read)

    def reader(self, tensor: object) -> Reader | None:
        return self._readers[id(tensor)][1] if id(tensor) in self._readers else None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        name = getattr(func, "__name__", "")

        def option(position: int, keyword: str) -> int:
            return args[position] if len(args) > position else kwargs.get(keyword, 0)

        if is_in_place(name) or "out" in kwargs:
            self._readers.clear()
        elif args and name in ("stack", "cat"):
            parts = [read for part in args[0] if (read := self.reader(part))]
            dim = option(1, "dim") % result.dim()
            if len(parts) == len(args[0]) and name == "stack":
                self.remember(result, _stacked(parts, dim))
            elif len(parts) == len(args[0]):
                self.remember(result, _joined(parts, [part.shape[dim] for part in args[0]], dim))
        elif args and (read := self.reader(args[0])):
            if name == "contiguous":
                self.remember(result, read)
            elif name == "transpose":
                self.remember(result, _transposed(read, option(1, "dim0"), option(2, "dim1")))
            elif name in ("chunk", "split"):
                dim, start = option(2, "dim"), 0
                for part in result:
                    self.remember(part, _shifted(read, dim, start))
                    start += part.shape[dim]
        return result


def with_span(region: Region, dim: int, start: int, size: int) -> Region:
    """The same box but for one dimension."""
    offsets, sizes = list(region.offsets), list(region.sizes)
    offsets[dim], sizes[dim] = start, size
    return Region(tuple(offsets), tuple(sizes))


def _stacked(parts: Sequence[Reader], dim: int) -> Reader:
    def read(region: Region, out: torch.Tensor) -> None:
        offsets, sizes = list(region.offsets), list(region.sizes)
        first, count = offsets.pop(dim), sizes.pop(dim)
        for index in range(count):
            parts[first + index](Region(tuple(offsets), tuple(sizes)), out.select(dim, index))

    return read


def _joined(parts: Sequence[Reader], lengths: Sequence[int], dim: int) -> Reader:
    def read(region: Region, out: torch.Tensor) -> None:
        first, position = region.offsets[dim], 0
        for part, length in zip(parts, lengths, strict=True):
            start = max(first, position)
            size = min(first + region.sizes[dim], position + length) - start
            if size > 0:
                part(with_span(region, dim, start - position, size), out.narrow(dim, start - first, size))
            position += length

    return read


def _transposed(source: Reader, one: int, other: int) -> Reader:
    def read(region: Region, out: torch.Tensor) -> None:
        swapped = with_span(region, one, region.offsets[other], region.sizes[other])
        swapped = with_span(swapped, other, region.offsets[one], region.sizes[one])
        source(swapped, out.transpose(one, other))

    return read


def _shifted(source: Reader, dim: int, start: int) -> Reader:
    def read(region: Region, out: torch.Tensor) -> None:
        source(with_span(region, dim, region.offsets[dim] + start, region.sizes[dim]), out)

    return read
