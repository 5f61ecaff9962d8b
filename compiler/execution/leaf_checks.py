"""Checks that a leaf with branches on values or state tells its caller no more than it did in lowering."""

from collections.abc import Callable
from typing import Any

from torch import fx

from stagecut.compiler.errors import StagecutError
from stagecut.compiler.graph.nodes import info, specs
from stagecut.compiler.graph.primitives import tensor_inputs
from stagecut.compiler.private.tensors import version_of
from stagecut.compiler.python_state.parts import attributes_of
from stagecut.compiler.structure import Branch, Slot, flatten, layout_key, tensors_in


def telling_nothing_new(node: fx.Node, line: Any, callee: Callable[..., Any]) -> Callable[..., Any]:
    """`line` is the node's in the script. The caller's Python has run by the time that the callee does."""
    objects = [each for each in line.call.local_objects if hasattr(each, "__dict__")]
    # Other calls may have a copy of these, as of the batch or a mask.
    shared = [
        place
        for place, each in enumerate(tensor_inputs(node))
        if len(each.users) > 1 and not specs(each)[0].requires_grad and place not in info(node).effects.writes
    ]
    by_value = line.call.guesses and "data" in line.call.all_names
    # Anything else that it returns has made its caller a leaf, or is rehearsed.
    compares_values = bool(line.call.opaque)
    expected = _outline(line.result, compares_values)
    dtypes = (
        [role.dtype for role in line.results] if line.parent and "dtype" in line.parent.call.names else []
    )

    def state_of(arguments: Any) -> Any:
        tensors, layout = flatten(arguments)
        versions: list[float] = [
            version_of(each) for at, each in enumerate(tensors) if at in shared and not each.is_inference()
        ]
        # A write through `.data` leaves the version as it is.
        versions += [tensors[at].sum().nan_to_num().item() for at in shared if at < len(tensors) and by_value]
        return layout_key(layout), [list(map(id, attributes_of(each))) for each in objects], versions

    def run(*args: Any, **kwargs: Any) -> Any:
        before = None if line.call.changes_arguments or not line.parent else state_of((args, kwargs))
        result = callee(*args, **kwargs)
        if before and state_of((args, kwargs)) != before:
            what = "changed one of its arguments"
        elif _outline((found := flatten(result))[1], compares_values) != expected:
            what = "returned other Python values"
        elif any(each.dtype != dtype for each, dtype in zip(found[0], dtypes, strict=False)):
            what = "returned another dtype"
        else:
            return result
        raise StagecutError(
            f"{line.site[2]} {what} in a branch that lowering did not take, after its caller ran. Return "
            f"tensors that say the same, or make its caller ({line.site[1]}) a leaf, with "
            "LeafFusion(leaves=[...])."
        )

    return run


def handing_back_the_same(line: Any, callee: Callable[..., Any]) -> Callable[..., Any]:
    """For a caller that asks with `is` whether a result is one of the arguments."""
    expected = [any(role is each for each in line.inputs) for role in line.results]

    def run(*args: Any, **kwargs: Any) -> Any:
        given = set(map(id, tensors_in((args, kwargs))))
        result = callee(*args, **kwargs)
        if any((id(each) in given) != was for each, was in zip(tensors_in(result), expected, strict=False)):
            raise StagecutError(
                f"{line.target} returned its own argument on some calls only, and its caller "
                f"({line.site[1]}) compares tensors with `is`. Make that a leaf, with "
                "LeafFusion(leaves=[...])."
            )
        return result

    return run


def _outline(layout: Any, values: bool) -> Any:
    if isinstance(layout, Branch):
        parts = (*layout.items, *(each for _, each in layout.attributes))
        return layout.keys, [_outline(each, values) for each in parts]
    return (
        layout is None,
        type(layout) is Slot,
        values and isinstance(layout, int | float | str) and repr(layout),
    )
