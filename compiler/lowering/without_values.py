"""The results of single calls that fake tensors cannot run."""

import operator
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from stagecut.compiler.errors import LoweringError
from stagecut.compiler.lowering.arguments import leaves
from stagecut.compiler.lowering.expressions import Expression, Guard, answer
from stagecut.compiler.lowering.trace import Trace, source_line
from stagecut.compiler.private.dispatch import (
    DataDependentOutputException,
    DynamicOutputShapeException,
)
from stagecut.compiler.private.tensors import storage_id
from stagecut.compiler.structure import flatten, unflatten

_MAX_GUESSES = 20_000
#: Values decide their shapes, though fake tensors do not say so when they fail.
_SHAPED_BY_VALUES = ("tensor_split", "values", "indices", "col_indices", "row_indices")


def run_without_values(
    trace: Trace,
    func: Any,
    layout: Any,
    inputs: list[torch.Tensor],
    expressions: list[Expression | None],
    error: Exception,
) -> tuple[Any, tuple[Guard | None, ...]]:
    """Runs one call that fake tensors cannot: on real values where known, on dummies otherwise."""
    parts = [
        expression or dummy(tensor, tensor.dtype == torch.bool)
        for tensor, expression in zip(inputs, expressions, strict=True)
    ]
    writes = tuple(
        at for at, each in enumerate(inputs) if storage_id(each) in trace.observer.observed.written
    )
    expression = Expression(func, layout, tuple(parts), writes=writes)
    real = trace.evaluate(expression)
    guard = Guard(expression, answer(real))
    results, result_layout = flatten(real)
    if not results:
        if all(expressions):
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
    on_host = bool(inputs) and all(trace.spec(tensor).on_host for tensor in inputs)
    specs = [replace(trace.spec(tensor), on_host=on_host) for tensor in results]
    result = unflatten(result_layout, [trace.fresh(spec, differentiable) for spec in specs])
    is_by_values = isinstance(error, DynamicOutputShapeException | DataDependentOutputException)
    if not (is_by_values or getattr(func, "__name__", "") in _SHAPED_BY_VALUES):
        return result, ()
    selectors = [
        known for tensor, known in zip(inputs, expressions, strict=True) if not tensor.is_floating_point()
    ]
    # A mask that Python made is among the arguments, which the guard reads.
    has_mask = any(isinstance(each, bool | np.ndarray) for each in leaves(layout))
    is_known = all(selectors) if selectors or (has_mask and func is operator.getitem) else all(expressions)
    return result, (guard if is_known else None,)


def known_sizes(trace: Trace, expression: Expression) -> torch.Tensor:
    """A packed sequence's sizes follow from its lengths alone, and torch keeps them on the host."""
    trace, expression.uses_batch = trace, expression.parts[1].uses_batch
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
