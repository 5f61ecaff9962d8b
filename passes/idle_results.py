"""The results of a call that get no gradient.

A compiled backward would take zeros for theirs. That gives a weight zeros in place of None, and NaN behind a
`log(0)`.
"""

import functools
import itertools
import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch import fx

from stagecut.compiler import StagecutError, flatten, info, specs, tensor_inputs


def idle_results(node: fx.Node, with_loss: bool, even_in_doubt: bool = False) -> tuple[int, ...]:
    """Their places among the tensors that it returns. A module that branches on values leaves a doubt."""
    if len(found := specs(node)) < 2 or any(user.target is not operator.getitem for user in node.users):
        return ()
    ends = node.graph.output_node()
    is_for_loss = with_loss and isinstance(results := ends.args[0], tuple) and isinstance(results[-1], tuple)
    wanted = {results[0]} if is_for_loss else set(ends.all_input_nodes)  # type: ignore[index]
    used = {user.args[1] for user in node.users if _gets_a_gradient(user, wanted, not even_in_doubt)}
    return tuple(place for place, spec in enumerate(found) if spec.requires_grad and place not in used)


def _gets_a_gradient(node: fx.Node, wanted: set[Any], in_doubt: bool) -> bool:
    pending, seen = [node], {node}
    while pending:
        if (source := pending.pop()) in wanted:
            return True
        for user in source.users.keys() - seen:
            call, effects = info(user).call, info(user).effects
            if effects.writes or effects.hooks or (call and call.opaque and in_doubt):
                return True
            if user.op != "output" and _passes_on(user, source, in_doubt):
                seen.add(user)
                pending.append(user)
    return False


def _passes_on(user: fx.Node, source: fx.Node, in_doubt: bool) -> bool:
    """Whether a gradient of the user's result goes on to that input."""
    call, inputs = info(user).call, tensor_inputs(user)
    if specs(user) and not trains(user):
        return False
    if call is None or info(user).is_replaced or source not in inputs:
        return True
    if call.opaque:
        return user.op != "call_module" or set(filter(trains, inputs)) == {source}
    results = set(call.body.output_node().all_input_nodes)
    pairs = zip(inputs, call.body.find_nodes(op="placeholder"), strict=True)
    return any(_gets_a_gradient(inner, results, in_doubt) for outer, inner in pairs if outer is source)


def trains(node: fx.Node) -> bool:
    return any(each.requires_grad for each in specs(node))


def detached(result: Any, places: tuple[int, ...]) -> Any:
    """It looks only into what `torch.compile` can follow, and leaves any other result as it is."""
    return _detached(result, places, itertools.count()) if _is_plain(result) else result


def watch_detached(result: Any, places: tuple[int, ...], path: str) -> None:
    """Outside the compiled code they need a gradient again, and refuse one."""
    tensors = flatten(result)[0] if torch.is_grad_enabled() else []
    for tensor in (each for place, each in enumerate(tensors) if place in places and not each.requires_grad):
        tensor.requires_grad_().register_hook(functools.partial(_refuse_gradient, path))


def _refuse_gradient(path: str, gradient: torch.Tensor | None) -> None:
    if gradient is not None:
        raise StagecutError(
            f"A result of {path} has begun to get a gradient, which it was compiled without. Use it in the "
            "loss from the start, with a factor of zero, or leave that block out with blocks=[...]."
        )


def _is_plain(value: Any) -> bool:
    if type(value) in (tuple, list, dict) or _is_named(value):
        return all(map(_is_plain, value.values() if type(value) is dict else value))
    return isinstance(value, torch.Tensor | int | float | str | None)


def _is_named(value: Any) -> bool:
    return isinstance(value, tuple) and hasattr(value, "_fields")


def _detached(value: Any, places: tuple[int, ...], count: Iterator[int]) -> Any:
    if type(value) is dict:
        return {key: _detached(each, places, count) for key, each in value.items()}
    if isinstance(value, tuple | list):
        items = [_detached(each, places, count) for each in value]
        return type(value)(*items) if _is_named(value) else type(value)(items)
    return value.detach() if isinstance(value, torch.Tensor) and next(count) in places else value
