"""The results of single calls that fake tensors cannot run."""

import contextlib
import operator
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from stagecut.compiler.errors import LoweringError
from stagecut.compiler.lowering.arguments import leaves
from stagecut.compiler.lowering.expressions import Expression, Guard, answer
from stagecut.compiler.lowering.observer import by_name, is_random, written_by
from stagecut.compiler.lowering.trace import Trace, real_tensors, source_line
from stagecut.compiler.private.dispatch import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    HigherOrderOperator,
    TorchDispatchMode,
)
from stagecut.compiler.private.tensors import storage_id
from stagecut.compiler.structure import flatten, tensors_in, unflatten
from stagecut.compiler.torch_calls import has_tag

_MAX_GUESSES = 20_000
#: Values decide their shapes, though fake tensors do not say so when they fail.
_SHAPED_BY_VALUES = ("tensor_split", "values", "indices", "col_indices", "row_indices")
_COPY_NUMBERS = ("tensor", "new_tensor", "as_tensor")


def run_without_values(
    trace: Trace,
    func: Any,
    layout: Any,
    inputs: list[torch.Tensor],
    expressions: list[Expression | None],
    error: Exception,
    may_hide_sizes: bool,
) -> tuple[Any, tuple[Guard | None, ...]]:
    """Runs one call that fake tensors cannot: on real values where known, on dummies otherwise.

    The fakes then get the same writes and views.
    With `may_hide_sizes`, nothing says whether values decide its shapes.
    """
    parts = [
        expression or dummy(tensor, tensor.dtype == torch.bool)
        for tensor, expression in zip(inputs, expressions, strict=True)
    ]
    values = list(map(trace.evaluate, parts))
    real, values, writes, draws = _tried(Expression(func, layout, tuple(parts)), values)
    name = getattr(func, "__name__", "")
    draws |= "dropout" in name  # A rate of zero draws nothing, and may not stay so.
    expression = Expression(func, layout, tuple(parts), writes=writes)
    guard = Guard(expression, answer(real))
    results, result_layout = flatten(real)
    if not (results or (writes and real is None)):
        if all(expressions) and not draws:
            trace.add_guard(guard)
            if isinstance(real, np.ndarray):
                real = real.copy()
                # For a buffer, a write then fails, and the module runs itself.
                real.flags.writeable = not inputs or storage_id(inputs[0]) not in trace.state_storages
                return real, ()
            return unflatten(result_layout, []), ()  # The code may edit a list that it is given.
        trace.frame.give_up(f"it reads a tensor's value ({source_line()})")
        trace.frame.guesses += 1
        if trace.frame.guesses > _MAX_GUESSES:
            raise LoweringError("it loops on a tensor's value")
        return real, ()
    differentiable = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in inputs)
    differentiable &= name not in _COPY_NUMBERS
    on_host = bool(inputs) and all(trace.spec(tensor).on_host for tensor in inputs)
    specs = [replace(trace.spec(tensor), on_host=on_host) for tensor in results]
    fakes = [
        _alias(expression, values, inputs, index, tensor)
        if _shared_with(tensor, values)
        else trace.fresh(spec, differentiable)
        for index, (tensor, spec) in enumerate(zip(results, specs, strict=True))
    ]
    # The statistics of a norm get no gradient, and are no result.
    new_values = [
        trace.fresh(inputs[at], differentiable and any(inputs[at] is each for each in fakes)) for at in writes
    ]
    for at, value in zip(writes, new_values, strict=True):
        inputs[at].copy_(value)
    trace.observer.observed.random |= draws
    result = unflatten(result_layout, fakes)
    keeps_shape = _selects(func, layout, inputs) or "dropout" in name or has_tag(name, torch.Tag.pointwise)
    reads_a_size = isinstance(error, DataDependentOutputException) and not keeps_shape
    is_by_values = reads_a_size or isinstance(error, DynamicOutputShapeException)
    if not (
        is_by_values
        or name in _SHAPED_BY_VALUES
        or (may_hide_sizes and _has_other_shapes(expression, inputs, guard))
    ):
        return result, ()
    selectors = [
        known for tensor, known in zip(inputs, expressions, strict=True) if not tensor.is_floating_point()
    ]
    # A mask that Python made is among the arguments, which the guard reads.
    has_mask = any(isinstance(each, bool | np.ndarray) for each in leaves(layout))
    is_known = all(selectors) if selectors or (has_mask and func is operator.getitem) else all(expressions)
    return result, (guard if is_known and not draws else None,)


def _selects(func: Any, layout: Any, inputs: list[torch.Tensor]) -> bool:
    """Whether it takes items by their numbers, as `table[pointer]` does. Any gives the same shape."""
    if func is not operator.getitem or any(each.dtype in (torch.bool, torch.uint8) for each in inputs[1:]):
        return False
    index = unflatten(layout, inputs)[0][1]
    return all(
        isinstance(each, torch.Tensor) or (not isinstance(each, np.ndarray | list) and not tensors_in(each))
        for each in (index if isinstance(index, tuple) else (index,))
    )


class _Effects(TorchDispatchMode):
    """Stops a call before it writes to one of these values, which may be the model's own."""

    supports_higher_order_operators = True

    def __init__(self, values: dict[int, torch.Tensor]) -> None:
        super().__init__()
        self._places = {storage_id(each): at for at, each in values.items()}
        self.draws = False
        self.written: int | None = None

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if isinstance(func, HigherOrderOperator):
            return func(*args, **(kwargs or {}))  # Its caller becomes a leaf.
        named = by_name(func, args, kwargs)
        for key in map(storage_id, written_by(func, named)):
            if key in self._places:
                self.written = self._places[key]
                raise InterruptedError
        self.draws |= is_random(func, named)
        return func(*args, **(kwargs or {}))


def _tried(
    call: Expression, values: list[torch.Tensor]
) -> tuple[Any, list[torch.Tensor], tuple[int, ...], bool]:
    """Its result, the arguments that it got, the places of those that it wrote to, and whether it drew."""
    values, writes = list(values), set[int]()
    with real_tensors():
        while True:
            effects = _Effects({at: each for at, each in enumerate(values) if at not in writes})
            try:
                with effects:
                    return call.compute(values), values, tuple(sorted(writes)), effects.draws
            except Exception:
                if (at := effects.written) is None:
                    raise
                writes.add(at)
                values[at] = values[at].clone()


def _shared_with(result: torch.Tensor, values: list[torch.Tensor]) -> list[int]:
    return [at for at, each in enumerate(values) if storage_id(each) == storage_id(result)]


def _alias(
    call: Expression, values: list[torch.Tensor], inputs: list[torch.Tensor], index: int, real: torch.Tensor
) -> torch.Tensor:
    """The fake for a result that is an argument, or a view of one, as `queue[pointer]` is."""
    source = inputs[at := _shared_with(real, values)[0]]
    if real is values[at]:
        return source
    with real_tensors():
        # The value may have other strides. No page of this memory is touched.
        like = torch.empty_strided(source.shape, source.stride(), dtype=source.dtype)
        view = tensors_in(call.compute([*values[:at], like, *values[at + 1 :]]))[index]
    if storage_id(view) != storage_id(like):
        return source.new_empty(view.shape).copy_(source.sum())
    return source.as_strided(view.shape, view.stride(), source.storage_offset() + view.storage_offset())


def _has_other_shapes(call: Expression, inputs: list[torch.Tensor], guard: Guard) -> bool:
    """On other values."""
    with real_tensors(), contextlib.suppress(Exception):
        values = [dummy(each, each.dtype != torch.bool).compute([]) for each in inputs]
        return not guard.accepts(answer(_tried(call, values)[0]))
    return False


def known_sizes(trace: Trace, expression: Expression) -> torch.Tensor:
    """A packed sequence's sizes follow from its lengths alone, and torch keeps them on the host."""
    expression.uses_batch = expression.parts[1].uses_batch
    real = trace.evaluate(expression)
    trace.add_guard(
        Guard(Expression(torch.Tensor.tolist, flatten(((real,), {}))[1], (expression,)), real.tolist())
    )
    sizes = trace.fresh(trace.spec(real), False)
    trace.set_expression(sizes, expression)
    return sizes


def flex_attention(trace: Trace, query: Any, key: Any, value: Any, *options: Any) -> tuple[torch.Tensor, ...]:
    """Its result and row statistics, without values. The operator itself runs only when compiled."""
    trace.frame.give_up(f"it calls flex_attention ({source_line()})")
    sources = flatten((query, key, value, options), closures=True)[0]
    trains = torch.is_grad_enabled() and any(each.requires_grad for each in sources)
    result = query.new_zeros((*query.shape[:-1], value.shape[-1]), requires_grad=trains)
    sums = query.new_zeros(query.shape[:-1], dtype=torch.float32, requires_grad=trains)
    return result.clone(), sums.clone(), sums.detach().clone()


def dummy(like: torch.Tensor, fill: int) -> Expression:
    shape, dtype = tuple(like.shape), like.dtype
    if (layout := like.layout) != torch.strided:
        return Expression.of(lambda: torch.empty(shape, dtype=dtype, layout=layout))
    return Expression.of(lambda: torch.full((), fill, dtype=dtype).expand(shape))
