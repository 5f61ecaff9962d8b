"""Stops a call that gets a term of its gradient once a new branch gives it a backward of the user's own."""

from collections.abc import Callable, Collection
from typing import Any

from stagecut.compiler import StagecutError, flatten


def without_own_backward(
    name: str, names: Collection[str], call: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """`names` are those in its code, so that the runtime's own autograd functions do not count."""
    seen = {each.grad_fn for each in flatten((args, kwargs))[0]} | {None}
    result = call(*args, **kwargs)
    pending = [each.grad_fn for each in flatten(result)[0]]
    while pending:
        if (node := pending.pop()) in seen or node is None:
            continue
        seen.add(node)
        pending += [each for each, _ in node.next_functions]
        function = type(node).__name__.removesuffix("Backward")
        if function in names and hasattr(node, "apply"):
            raise StagecutError(
                f"{name} has begun to use the autograd function {function}, in a branch that lowering did "
                "not take, and ContextParallel gives each rank only a term of its gradient. Put that branch "
                "in a module of its own, which has no weights."
            )
    return result
