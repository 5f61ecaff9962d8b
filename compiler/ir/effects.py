"""Nodes that a pass adds for what they do, and not for a value."""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import torch
from torch import fx
from torch.utils.module_tracker import ModuleTracker

from stagecut.compiler.errors import StagecutError
from stagecut.compiler.structure import map_tensors

_MUTED = ContextVar("muted", default=False)


@contextlib.contextmanager
def effects_muted() -> Iterator[None]:
    token = _MUTED.set(True)
    try:
        yield
    finally:
        _MUTED.reset(token)


@fx.node.has_side_effect
def effect(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
    # A recomputed call runs again in the backward pass.
    if not (_MUTED.get() or ModuleTracker().is_bw):
        args, kwargs = map_tensors(torch.Tensor.detach, (args, kwargs))
        function(*args, **kwargs)


def keep_for_effect(node: fx.Node) -> None:
    if node.op != "call_function" or node.users:
        raise StagecutError(
            f"node {node.name} cannot be kept for its effect. Pass a new node from graph.call_function, "
            "whose result nothing uses."
        )
    if node.target is not effect:
        node.target, node.args = effect, (node.target, *node.args)  # type: ignore[arg-type]
