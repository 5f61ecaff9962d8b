"""The nodes that take tokens to the ranks of their experts and back."""

from collections.abc import Callable, Generator
from typing import Any, Protocol

from torch import Tensor, nn

from stagecut.compiler.model.axes import Axis

#: One call of a layer, paused after each phase. It is sent the experts' forward, and last yields the result.
Exchange = Generator[Any, Any, None]
SAME_EXPERT_CALLS = (
    "They must all call the same layers in the same order, with no tokens if need be. Give each replica's "
    "microbatches the same kinds of input, or use an expert degree of 1."
)


class Experts(Protocol):
    """A rank's side of the exchanges of a model's partitioned layers."""

    def forward_of(self, module: nn.Module, forward: Callable[..., Any]) -> Callable[..., Any]: ...

    def operation(self, function: Callable[..., Any], path: str) -> Callable[..., Any]: ...


def dispatch(axis: Axis, /, *args: Any, **kwargs: Any) -> Exchange:
    """Takes the arguments of the experts' module. Where one process holds all experts, nothing moves."""

    def in_place() -> Exchange:
        forward = yield
        result = forward(*args, **kwargs)
        yield
        yield result

    next(exchange := in_place())
    return exchange


def local_experts(module: nn.Module, exchange: Exchange) -> Exchange:
    exchange.send(module.forward)
    return exchange


def combine(axis: Axis, exchange: Exchange) -> Tensor:
    return next(exchange)  # type: ignore[no-any-return]


def end_of_expert_calls(axis: Axis) -> None:
    """Follows code that calls experts as values decide. A replica that is still calling gets an error."""
