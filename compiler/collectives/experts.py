"""The nodes that take tokens to the ranks of their experts and back."""

from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass
from typing import Any, Protocol

from torch import Tensor, nn

from stagecut.compiler.model.axes import Axis

#: One call of a layer, paused after each phase. It is sent the experts' forward, and last yields the result.
Phases = Generator[Any, Any, None]
SAME_EXPERT_CALLS = (
    "They must all call the same layers in the same order, with no tokens if need be. Give each replica's "
    "microbatches the same kinds of input, or use an expert degree of 1."
)


class Experts(Protocol):
    """A rank's side of the exchanges of a model's partitioned layers."""

    def forward_of(self, module: nn.Module, forward: Callable[..., Any]) -> Callable[..., Any]: ...

    def operation(self, function: Callable[..., Any], path: str) -> Callable[..., Any]: ...


@dataclass
class _InPlace:
    """The call of a process that holds all experts. In lock step it is run once for each rank."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]


def dispatch(axis: Axis, /, *args: Any, **kwargs: Any) -> Phases | _InPlace:
    """Takes the arguments of the experts' module. On real ranks `Experts.operation` runs instead."""
    return _InPlace(args, kwargs)


def local_experts(module: nn.Module, exchange: Phases | _InPlace) -> Iterator[Tensor]:
    if isinstance(exchange, _InPlace):
        return iter([module.forward(*exchange.args, **exchange.kwargs)])
    exchange.send(module.forward)
    return exchange


def combine(axis: Axis, results: Iterator[Tensor]) -> Tensor:
    return next(results)


def end_of_expert_calls(axis: Axis) -> None:
    """Follows code that calls experts as values decide. A replica that is still calling gets an error."""
