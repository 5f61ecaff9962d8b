"""Values that follow from the batch alone, and the guards that keep a branch on them honest.

When the glue reads such a value, lowering computes it from the real microbatch and notes the answer.
The program is then used only for microbatches that give the same answer.
"""

import contextlib
import functools
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from stagecut.compiler.structure import Branch, flatten, map_tensors, tensors_in, unflatten


def _precision() -> tuple[torch.dtype, torch.dtype | None]:
    """The default dtype, and that of the host's autocast."""
    return torch.get_default_dtype(), torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled(
        "cpu"
    ) else None


@contextlib.contextmanager
def _in_precision(default: torch.dtype, autocast: torch.dtype | None) -> Iterator[None]:
    before = torch.get_default_dtype()
    torch.set_default_dtype(default)
    try:
        with torch.autocast("cpu", autocast, enabled=autocast is not None):
            yield
    finally:
        torch.set_default_dtype(before)


@dataclass(eq=False)
class Expression:
    """`function` of the tensors that `parts` give, or with no function, the batch's tensor `index`."""

    function: Callable[..., Any] | None
    #: The layout of (args, kwargs).
    layout: Any = None
    parts: tuple["Expression", ...] = ()
    #: Which of the resulting tensors; None for the whole result.
    index: int | None = None
    writes: tuple[int, ...] = ()
    uses_batch: bool = False
    #: Whether it may give another value for a batch of the same shapes.
    may_change: bool = False
    #: The buffers and tensor attributes that it reads.
    state: frozenset[str] = frozenset()
    #: It reads a tensor from outside the model, which only a rehearsal confirms. No guard may use it.
    is_late: bool = False
    #: That of its call, which may be another than where its value is read.
    precision: tuple[torch.dtype, torch.dtype | None] = field(default_factory=_precision)

    def __post_init__(self) -> None:
        self.is_late |= any(each.is_late for each in self.parts)
        self.state = self.state.union(*(each.state for each in self.parts))
        self.may_change |= (
            self.uses_batch or _has_array(self.layout) or any(each.may_change for each in self.parts)
        )

    @functools.cached_property
    def _host_layout(self) -> Any:
        return _on_host(self.layout)

    @classmethod
    def of(cls, function: Callable[[], torch.Tensor], varies: bool = False) -> "Expression":
        return cls(function, flatten(((), {}))[1], may_change=varies)

    def evaluate(self, batch: Sequence[torch.Tensor], known: dict["Expression", Any]) -> Any:
        pending = [self]
        while pending:
            expression = pending[-1]
            missing = [part for part in expression.parts if part not in known]
            if missing:
                pending += missing
            elif pending.pop() not in known:
                known[expression] = expression._value(batch, [known[part] for part in expression.parts])
        return known[self]

    def follows_from(self, sources: Collection["Expression | None"]) -> bool:
        """Whether its value is decided by theirs, with no other tensor of the batch or the model."""
        pending, seen = [self], set(sources)
        while pending:
            if (expression := pending.pop()) not in seen and expression.may_change:
                if not expression.parts:
                    return False
                seen.add(expression)
                pending += expression.parts
        return True

    def _value(self, batch: Sequence[torch.Tensor], parts: list[torch.Tensor]) -> Any:
        if self.function is None:
            return batch[self.index or 0].cpu()
        parts = [part.clone() if position in self.writes else part for position, part in enumerate(parts)]
        return self.compute(parts)

    def compute(self, parts: list[torch.Tensor]) -> Any:
        """On these values, which it may write to."""
        assert self.function is not None
        args, kwargs = unflatten(self._host_layout, parts)
        with contextlib.nullcontext() if self.precision == _precision() else _in_precision(*self.precision):
            result = self.function(*args, **kwargs)
        if not all(each.is_cpu for each in tensors_in(result)):
            result = map_tensors(torch.Tensor.cpu, result)
        return result if self.index is None else tensors_in(result)[self.index]


def _has_array(layout: Any) -> bool:
    return (
        any(map(_has_array, layout.items)) if isinstance(layout, Branch) else isinstance(layout, np.ndarray)
    )


def _on_host(layout: Any) -> Any:
    if isinstance(layout, Branch) and layout.is_builtin:
        return Branch(layout.kind, layout.keys, tuple(map(_on_host, layout.items)))
    names_gpu = isinstance(layout, str) and re.fullmatch(r"cuda(:\d+)?", layout)
    return torch.device("cpu") if names_gpu or isinstance(layout, torch.device) else layout


def answer(result: Any) -> Any:
    """What the model's code can learn from a result without reading a tensor."""
    if tensors := tensors_in(result):
        return [tuple(tensor.shape) for tensor in tensors]
    return result.tolist() if isinstance(result, np.ndarray) else result


@dataclass(eq=False)
class Guard:
    expression: Expression
    expected: Any

    def accepts(self, found: Any) -> bool:
        # Floats are compared as text, since -0.0 equals 0.0 and NaN equals nothing.
        return repr(found) == self._floats if self._floats else bool(found == self.expected)

    @functools.cached_property
    def _floats(self) -> str | None:
        first = self.expected
        while isinstance(first, list) and first:
            first = first[0]
        return repr(self.expected) if isinstance(first, float) else None


def guards_hold(guards: Sequence[Guard], batch: Sequence[torch.Tensor]) -> bool:
    known: dict[Expression, Any] = {}
    return all(guard.accepts(answer(guard.expression.evaluate(batch, known))) for guard in guards)
