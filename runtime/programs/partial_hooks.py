"""Refuses a hook that would change a part of a weight's gradient otherwise than it does the whole one.

It is tried on made-up gradients, and leaves no trace of that.
"""

import contextlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from stagecut.compiler.errors import StagecutError
from stagecut.compiler.lowering.reach import Reach
from stagecut.compiler.lowering.real_run import writes_undone
from stagecut.compiler.lowering.script import BackwardCode, Script
from stagecut.compiler.model.axes import CONTEXT, Axis
from stagecut.compiler.model.layouts import ParameterLayout
from stagecut.compiler.private.tensors import gradient_hooks
from stagecut.compiler.python_state.authors import home_of
from stagecut.compiler.python_state.journal import Journal
from stagecut.compiler.python_state.names import acts, returns_something
from stagecut.compiler.python_state.output import HeldOutput
from stagecut.compiler.rng import forked_torch_rng

#: A threshold shows only at some sizes.
_SCALES = (1e-6, 1.0, 1e4)
_Hook = Callable[[Tensor], Tensor]


class _Declined(Exception):
    """A hook may refuse a gradient of that size, or have a tensor of the slice's shape and so know of it."""


def refuse_if_partial(
    name: str, weight: Tensor, layout: ParameterLayout, axes: Iterable[Axis], script: Script
) -> None:
    """A hook that only looks may see a part."""
    is_term = layout.summed or any(axis.name == CONTEXT and axis.size > 1 for axis in axes)
    dims = [each.dim for each in layout.shardings]
    for hook in (gradient_hooks(weight) or {}).values() if is_term or dims or layout.is_expert else ():
        code = Reach.of_backward([BackwardCode(hook)], script).functions
        is_torchs = home_of(hook) == "torch"
        if not (any(returns_something(each) or acts(each) for each in code) if code else is_torchs):
            continue
        where = f"{code[0].co_filename}:{code[0].co_firstlineno}" if code else repr(hook)
        tried = _without_trace(hook, script)
        if (is_term or layout.is_expert) and not _holds(_is_linear, tried, weight):
            part = "gets that of all replicas at once" if layout.is_expert else "has only a term of it"
            _refuse(f"A hook on {name} ({where}) is not linear in its gradient, and this rank {part}.")
        if not all(_holds(_is_local, tried, weight, dim) for dim in dims):
            _refuse(
                f"A hook on {name} ({where}) indexes or reduces its gradient, and this rank has only a slice."
            )


def _holds(test: Callable[..., bool], hook: _Hook, weight: Tensor, *args: Any) -> bool:
    """For made-up gradients of each size."""
    generator = torch.Generator().manual_seed(0)
    values = torch.randn(weight.shape, generator=generator, device="cpu").to(weight.device)
    for scale in _SCALES:
        with contextlib.suppress(_Declined):
            if not test(hook, values * scale, *args):
                return False
    return True


def _refuse(cause: str) -> None:
    raise StagecutError(f"{cause} Do that to `.grad` after train_step, or use pipe.clip_grad_norm_.")


def _without_trace(hook: Any, script: Script) -> _Hook:
    def tried(gradient: Tensor) -> Tensor:
        with contextlib.closing(output := HeldOutput()), forked_torch_rng(gradient.device, 0):
            journal = Journal(script.authors, script.lessons.rewritten, output, looks_ahead=True)
            journal.watch(hook, "root")
            try:
                with writes_undone():
                    return _result(hook, gradient.clone())
            finally:
                journal.undo()

    return tried


def _result(hook: Any, gradient: Tensor) -> Tensor:
    try:
        result = hook(gradient)
    except Exception as error:
        raise _Declined from error
    if result is not None and result.shape != gradient.shape:
        raise _Declined
    return gradient if result is None else result


def _is_linear(hook: _Hook, gradient: Tensor) -> bool:
    other = gradient.flatten().flip(0).view_as(gradient) / 2
    return _are_close([hook(gradient), -hook(-other)], hook(gradient + other))


def _is_local(hook: _Hook, gradient: Tensor, dim: int) -> bool:
    """Whether the later rows get the same by themselves."""
    start = (rows := gradient.shape[dim]) // 2
    gradient.narrow(dim, 0, start).mul_(4).add_(gradient.std())
    whole, part = hook(gradient), hook(gradient.narrow(dim, start, rows - start))
    return _are_close([part], whole.narrow(dim, start, rows - start))


def _are_close(terms: Sequence[Tensor], total: Tensor) -> bool:
    """Within what bf16 rounds away."""
    error = torch.stack([*terms, -total]).float().sum(0)
    return bool(error.norm() <= 0.02 * total.float().norm())
