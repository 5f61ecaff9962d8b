"""Checks that a leaf with branches on values or state tells its caller no more than it did in lowering."""

from collections.abc import Callable
from typing import Any

from torch import fx

from stagecut.compiler.errors import StagecutError
from stagecut.compiler.graph.nodes import info, specs
from stagecut.compiler.graph.primitives import tensor_inputs
from stagecut.compiler.private.tensors import version_of
from stagecut.compiler.python_state.parts import attributes_of
from stagecut.compiler.structure import Branch, Slot, flatten, layout_key


def telling_nothing_new(node: fx.Node, line: Any, callee: Callable[..., Any]) -> Callable[..., Any]:
    """`line` is the node's in the script. The caller's Python has run by the time that the callee does."""
    objects = [each for each in line.call.local_objects if hasattr(each, "__dict__")]
    # Other calls may have a copy of these, as of the batch or a mask.
    shared = [
        place
        for place, each in enumerate(tensor_inputs(node))
        if len(each.users) > 1 and not specs(each)[0].requires_grad and place not in info(node).effects.writes
    ]
    expected = _outline(line.result)

    def state_of(arguments: Any) -> Any:
        tensors, layout = flatten(arguments)
        versions = [
            version_of(each) for at, each in enumerate(tensors) if at in shared and not each.is_inference()
        ]
        return layout_key(layout), [list(map(id, attributes_of(each))) for each in objects], versions

    def run(*args: Any, **kwargs: Any) -> Any:
        before = None if line.call.changes_arguments else state_of((args, kwargs))
        result = callee(*args, **kwargs)
        if before and state_of((args, kwargs)) != before:
            what = "changed one of its arguments"
        elif _outline(flatten(result)[1]) != expected:
            what = "returned other kinds of value"
        else:
            return result
        raise StagecutError(
            f"{line.target} {what} in a branch that lowering did not take, after its caller ran. Return "
            f"tensors that say the same, or make its caller ({line.site[1]}) a leaf, with "
            "LeafFusion(leaves=[...])."
        )

    return run


def _outline(layout: Any) -> Any:
    if isinstance(layout, Branch):
        return layout.keys, [*map(_outline, layout.items)], [_outline(each) for _, each in layout.attributes]
    return layout is None, type(layout) is Slot
