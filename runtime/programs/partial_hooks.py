"""Refuses a hook that would change a weight's gradient otherwise than it does the whole one."""

from collections.abc import Iterable
from types import CodeType

import torch

from stagecut.compiler.errors import StagecutError
from stagecut.compiler.model.axes import CONTEXT, Axis
from stagecut.compiler.model.layouts import ParameterLayout
from stagecut.compiler.python_state.names import ASSIGNS, acts, names_used, returns_something

_REDUCTIONS = {"norm", "vector_norm", "normalize", "sum", "mean", "std", "max", "amax", "svd"}
#: What gives the same if it is done to each term of a sum, or does nothing to values.
_LINEAR = frozenset({
    "mul", "div", "neg", "where", "masked_fill", "zero", "fill", "index_fill", "index_put", "to", "type_as",
    "float", "double", "half", "bfloat16", "cuda", "cpu", "clone", "detach", "contiguous", "view", "reshape",
    "unsqueeze", "expand", "expand_as", "t", "transpose", "tril", "triu", "matmul", "mm", "sum", "mean",
    "size", "dim", "numel",
})  # fmt: skip


def refuse_if_partial(name: str, code: list[CodeType], layout: ParameterLayout, axes: Iterable[Axis]) -> None:
    """`code` is that of the weight's hooks. One that only looks may see a part."""
    if not any(returns_something(each) or acts(each) for each in code):
        return
    names = {name for each in code for name in each.co_names}
    where = f"{code[0].co_filename}:{code[0].co_firstlineno}"
    fix = "Do that to `.grad` after train_step. pipe.clip_grad_norm_ clips the whole gradients."
    if layout.shardings and (names & _REDUCTIONS or any(ASSIGNS in names_used(each) for each in code)):
        raise StagecutError(
            f"A hook on {name} indexes or reduces its gradient ({where}), of which this rank has only a "
            f"slice. {fix}"
        )
    methods = (each for each in names if callable(getattr(torch.Tensor, each, None)))
    others = sorted(each for each in methods if each.rstrip("_") not in _LINEAR)
    is_term = layout.summed or any(axis.name == CONTEXT and axis.size > 1 for axis in axes)
    if others and (is_term or layout.is_expert):
        what = "gets from all replicas together" if layout.is_expert else "has only a term of"
        raise StagecutError(
            f"A hook on {name} uses {others[0]} ({where}) on a gradient that this rank {what}. {fix}"
        )
