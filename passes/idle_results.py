"""The results of a call that get no gradient.

A compiled backward would take zeros for theirs. That gives a weight zeros in place of None, and NaN behind a
`log(0)`.
"""

import itertools
import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch import fx

from stagecut.compiler import info, specs


def idle_results(node: fx.Node) -> tuple[int, ...]:
    """Their places among the tensors that it returns."""
    if len(found := specs(node)) < 2 or any(user.target is not operator.getitem for user in node.users):
        return ()
    used = {user.args[1] for user in node.users if _may_get_a_gradient(user)}
    return tuple(place for place, spec in enumerate(found) if spec.requires_grad and place not in used)


def _may_get_a_gradient(node: fx.Node) -> bool:
    pending, seen = [node], {node}
    while pending:
        for user in pending.pop().users.keys() - seen:
            seen.add(user)
            call, effects = info(user).call, info(user).effects
            if user.op == "output" or effects.writes or effects.hooks or (call and call.opaque):
                return True
            if not specs(user) or any(each.requires_grad for each in specs(user)):
                pending.append(user)
    return False


def detached(result: Any, places: tuple[int, ...]) -> Any:
    """It looks only into what `torch.compile` can follow, and leaves any other result as it is."""
    return _detached(result, places, itertools.count()) if _is_plain(result) else result


def _is_plain(value: Any) -> bool:
    if type(value) in (tuple, list, dict):
        return all(map(_is_plain, value.values() if type(value) is dict else value))
    return isinstance(value, torch.Tensor | int | float | str | None)


def _detached(value: Any, places: tuple[int, ...], count: Iterator[int]) -> Any:
    if type(value) is dict:
        return {key: _detached(each, places, count) for key, each in value.items()}
    if type(value) in (tuple, list):
        return type(value)([_detached(each, places, count) for each in value])
    return value.detach() if isinstance(value, torch.Tensor) and next(count) in places else value
