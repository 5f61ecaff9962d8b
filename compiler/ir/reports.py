"""Nodes that hand a value to `pipe.metrics`."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar

import torch
from torch import fx, nn

from stagecut.compiler.graph.nodes import Effects, NodeInfo, info
from stagecut.compiler.graph.scopes import add_node
from stagecut.compiler.ir.effects import effect

#: Takes a name, a value, and whether the step's figure is the values' sum and not their weighted mean.
Collector = Callable[[str, torch.Tensor, bool], None]
#: Gets the model and the step's metrics.
AfterStep = Callable[[nn.Module, Mapping[str, torch.Tensor]], None]
_COLLECTOR: ContextVar[Collector | None] = ContextVar("collector", default=None)


@contextlib.contextmanager
def reporting_to(collector: Collector) -> Iterator[None]:
    token = _COLLECTOR.set(collector)
    try:
        yield
    finally:
        _COLLECTOR.reset(token)


def report(name: str, value: torch.Tensor, summed: bool = False) -> None:
    if (collector := _COLLECTOR.get()) is not None:
        collector(name, value, summed)


def add_last_report(graph: fx.Graph, name: str, value: fx.Node) -> None:
    """Without inference, so that a model with no pass is not traced again."""
    last = info(graph.output_node())
    details = NodeInfo(last.origin, (), Effects(kept=True), last.context)
    with graph.inserting_before(graph.output_node()):
        add_node(graph, "call_function", effect, (report, name, value), {}, details)
