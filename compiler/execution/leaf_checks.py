"""Checks that a leaf with branches on values or state tells its caller no more than it did in lowering."""

import enum
import operator
import os
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx, nn

from stagecut.compiler.errors import StagecutError
from stagecut.compiler.graph.dataflow import Flow
from stagecut.compiler.graph.nodes import TensorSpec, info, specs
from stagecut.compiler.graph.primitives import tensor_inputs
from stagecut.compiler.lowering.argument_edits import are_as_expected, places_in
from stagecut.compiler.lowering.far_places import FarPlace
from stagecut.compiler.lowering.script import Role
from stagecut.compiler.lowering.side_places import SidePlaces
from stagecut.compiler.private.dispatch import FakeTensor
from stagecut.compiler.private.tensors import gradient_hooks, storage_id, version_of
from stagecut.compiler.python_state.contents import GENERATORS
from stagecut.compiler.python_state.fingerprints import fingerprint
from stagecut.compiler.python_state.names import ASSIGNS
from stagecut.compiler.structure import GIVEN, LASTING, Branch, Slot, flatten, tensors_in

ASK_FOR_DTYPE = {"dtype", "element_size", "itemsize", "is_floating_point", "is_complex", "type"}
#: What a leaf may set for the whole process, with the names that set or read it.
_SETTINGS: tuple[tuple[set[str], Callable[[], Any]], ...] = (
    ({"environ", "getenv"}, lambda: dict(os.environ)),
    ({"set_grad_enabled", "is_grad_enabled"}, torch.is_grad_enabled),
    ({"set_autocast_enabled"}, lambda: (torch.is_autocast_enabled("cpu"), torch.is_autocast_enabled("cuda"))),
)


def telling_nothing_new(
    node: fx.Node, line: Any, caller: set[str], reached: set[str], callee: Callable[..., Any]
) -> Callable[..., Any]:
    """The caller's Python has run by the time that the callee does.

    `line` is the node's in the script. `caller` has the names in the code around it, and `reached` those that
    the callee's code can use.
    """
    old = line.call.old_objects
    # What the caller may ask a result for.
    tags = {name for name in caller if ASSIGNS + name in line.call.all_names}
    # Every later call depends on the grad mode.
    needed = caller | ({"set_grad_enabled"} & line.call.all_names if line.parent else set())
    settings = [read for names, read in _SETTINGS if names & needed and names & reached]
    # Other calls may have a copy of these, as of the batch or a mask.
    shared = [
        place
        for place, each in enumerate(tensor_inputs(node))
        if _has_other_users(each)
        and not specs(each)[0].requires_grad
        and place not in info(node).effects.writes
    ]
    parted = parted_arguments(node)
    by_value = line.call.guesses and "data" in line.call.all_names
    # Anything else that it returns has made its caller a leaf, or is rehearsed.
    compares_values = bool(line.call.opaque)
    expected = _outline(line.result, compares_values)
    dtypes = [role.dtype for role in line.results] if caller & ASK_FOR_DTYPE else []

    edits = line.call.edits
    compares_places = bool(line.parent and (edits or not line.call.changes_arguments))

    def state_of(places: dict[Any, Any]) -> Any:
        """Of the tensors and objects that its arguments began with."""
        tensors = [each for each in places.values() if isinstance(each, torch.Tensor)]
        versions: list[float] = [
            version_of(each) for at, each in enumerate(tensors) if at in shared and not each.is_inference()
        ]
        # A write through `.data` leaves the version as it is.
        versions += [tensors[at].sum().nan_to_num().item() for at in shared if at < len(tensors) and by_value]
        others = (each for each in places.values() if not isinstance(each, torch.Tensor))
        objects = [fingerprint(each, is_old, by_tensors=True) for each in others if not edits]
        hooks = [len(gradient_hooks(each) or ()) for at, each in enumerate(tensors) if at in parted]
        return (
            [each.shape for each in tensors],
            objects,
            versions,
            hooks if "register_hook" in line.call.all_names else None,
        )

    def is_old(value: Any) -> bool:
        return (
            id(value) in old
            or id(value) in GIVEN.get().get(LASTING, ())
            or isinstance(value, (nn.Module, *GENERATORS))
        )

    def run(*args: Any, **kwargs: Any) -> Any:
        places = places_in((args, kwargs)) if compares_places else {}
        before = state_of(places)
        process = [read() for read in settings]
        result = callee(*args, **kwargs)
        if process != [read() for read in settings]:
            what = "changed a setting of the process"
        elif tags and any(not tags.isdisjoint(vars(each)) for each in tensors_in(result)):
            what = "set an attribute on its result"
        elif state_of(places) != before or (places and not are_as_expected(edits, places, (args, kwargs))):
            what = "changed one of its arguments"
        elif _outline((found := flatten(result))[1], compares_values) != expected:
            what = "returned other Python values"
        elif any(each.dtype != dtype for each, dtype in zip(found[0], dtypes, strict=False)):
            what = "returned another dtype"
        elif not train_as_expected(line.results, found[0]):
            what = "changed whether its result needs a gradient"
        else:
            return result
        raise StagecutError(
            f"{line.site[2]} {what} in a branch that lowering did not take, after its caller ran. Return "
            f"tensors that say the same, or make its caller ({line.site[1]}) a leaf, with "
            "LeafFusion(leaves=[...])."
        )

    return run


def train_as_expected(roles: Sequence[Role], tensors: Sequence[torch.Tensor | None]) -> bool:
    """Those of which the caller has asked whether they need a gradient."""
    pairs = zip(roles, tensors, strict=False) if torch.is_grad_enabled() else ()
    return all(
        each is None or each.requires_grad == role.requires_grad for role, each in pairs if role.is_asked
    )


def parted_arguments(node: fx.Node) -> list[int]:
    """The places of those on which a hook would see only a part of the gradient."""
    return [
        place
        for place, each in enumerate(tensor_inputs(node))
        if place not in info(node).effects.hooks and info(each).piece != info(node).piece
        if len({info(user).piece for user in each.users}) > 1
    ]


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


def with_the_same_twins(line: Any, returned: int, callee: Callable[..., Any]) -> Callable[..., Any]:
    """The graph has one value for a tensor that was in two places of the result."""
    roles = line.results[:returned]
    twins = [(roles.index(role), place) for place, role in enumerate(roles) if roles.index(role) < place]

    def run(*args: Any, **kwargs: Any) -> Any:
        found = tensors_in(result := callee(*args, **kwargs))
        if len(found) == returned and any(found[one] is not found[other] for one, other in twins):
            raise StagecutError(
                f"{line.site[2]} returned one tensor twice when it was lowered, and two in a branch that "
                f"lowering did not take ({line.site[1]}). Return a `.clone()` in the second place."
            )
        return result

    return run if twins else callee


def sharing_no_memory(node: fx.Node, line: Any, callee: Callable[..., Any]) -> Callable[..., Any]:
    """Where a cut would part a result from an argument whose memory it had, and one of them changes."""
    results, details = [node, *(each for each in node.users if each.target is operator.getitem)], info(node)
    parted = {
        place: each
        for place, each in enumerate(tensor_inputs(node))
        if place not in details.effects.aliases and any(user > node for user in each.users)
        if len({info(user).piece for value in (each, *results) for user in value.users if user >= node}) > 1
    }
    flow = Flow(node.graph) if parted else None
    places = [at for at, each in parted.items() if flow and any(map(flow.is_written, (each, *results)))]

    def run(*args: Any, **kwargs: Any) -> Any:
        result, given = callee(*args, **kwargs), tensors_in((args, kwargs))
        if {storage_id(given[at]) for at in places} & set(map(storage_id, tensors_in(result))):
            raise StagecutError(
                f"{line.target} returned its own argument in a branch that lowering did not take, and its "
                f"caller ({line.site[1]}) writes to one of the two beyond a cut. Return a `.clone()`."
            )
        return result

    return run if places else callee


def in_the_same_memory(
    node: fx.Node, line: Any, returned: int, callee: Callable[..., Any]
) -> Callable[..., Any]:
    """Where results cross a cut, each in memory of its own and as compiled, and are then written to."""
    results = [node, *(each for each in node.users if each.target is operator.getitem)]
    crosses = any(info(user).piece != info(node).piece for each in results for user in each.users)
    if not (crosses and any(map(Flow(node.graph).is_written, results))):
        return callee
    expected = line.call.memories, [each.memory_order is None for each in specs(node)[:returned]]

    def run(*args: Any, **kwargs: Any) -> Any:
        tensors = tensors_in(result := callee(*args, **kwargs))
        if (len(set(map(storage_id, tensors))), [each.is_contiguous() for each in tensors]) != expected:
            raise StagecutError(
                f"{line.target} laid its results out in memory otherwise than in lowering, and its caller "
                f"({line.site[1]}) writes to one beyond a cut. Return a `.contiguous().clone()` of each."
            )
        return result

    return run


def leaving_the_same(
    line: Any, places: SidePlaces, module: nn.Module, callee: Callable[..., Any]
) -> Callable[..., Any]:
    def run(*args: Any, **kwargs: Any) -> Any:
        given = tensors_in((args, kwargs))
        before = places.contents(module)
        result = callee(*args, **kwargs)
        if not places.have_the_same_contents(module, before):
            raise StagecutError(
                f"{line.target} left other tensors, keys or Python values than in lowering, and its caller "
                f"({line.site[1]}) has run by then. Leave only tensors for it, under the same keys."
            )
        if not places.are_the_same(module, given, (args, kwargs), result):
            raise StagecutError(
                f"{line.target} left other tensors for its caller ({line.site[1]}) in a branch that lowering "
                "did not take. Return them, or leave a `.clone()` under the same keys in every branch."
            )
        return result

    return run


def require_same_far_places(line: Any, places: Sequence[FarPlace], outputs: Sequence[Any]) -> None:
    """An output that nothing uses is None. A container that only lowering had still holds its fakes."""
    for place in places:
        found, taken = place.tensor(), outputs[place.output]
        if taken is not None and found is not taken and not isinstance(found, FakeTensor):
            raise StagecutError(
                f"{line.target} left another tensor in {min(place.names)} in a branch that lowering did not "
                f"take, so its caller ({line.site[1]}) would get the wrong one. Return it, or leave a "
                "`.clone()` in an attribute of the module."
            )


def _has_other_users(node: fx.Node) -> bool:
    """Of it, or of what it is a view of."""
    sources = (tensor_inputs(node)[place] for place in info(node).effects.aliases)
    return len(node.users) > 1 or (
        not info(node).call
        and any(_has_other_users(each) for each in sources if isinstance(info(each).value, TensorSpec))
    )


def _outline(layout: Any, values: bool) -> Any:
    if isinstance(layout, Branch):
        parts = (*layout.items, *(each for _, each in layout.attributes))
        return layout.kind.__name__, layout.keys, [_outline(each, values) for each in parts]
    if values and isinstance(layout, int | float | str | enum.Enum):
        return repr(layout)
    name = getattr(layout, "__name__", None) if values and callable(layout) else None
    return layout is None, type(layout) is Slot, name
