"""The IR's record of overrides: changes in how a module runs, by its path or for one call."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

from torch import fx, nn

from stagecut.compiler.errors import StagecutError
from stagecut.compiler.graph.hook_calls import HookCall
from stagecut.compiler.graph.nodes import (
    Call,
    NodeInfo,
    Origin,
    Override,
    TensorSpec,
    has_info,
    info,
    is_graph_call,
    is_under,
    move_path,
    set_info,
)
from stagecut.compiler.graph.scopes import add_node
from stagecut.compiler.lowering.lower import Setting
from stagecut.compiler.model.blocks import count_calls
from stagecut.compiler.model.overrides import MIN_DEFERRED_ELEMENTS, SPLIT_BACKWARD
from stagecut.compiler.model.precision import BF16_INPUTS
from stagecut.compiler.model.skeleton import Skeleton


class Overrides(dict[str, tuple[Override, ...]]):
    """Each module's overrides, innermost first. A Pipeline installs them once, so reruns keep the first's."""

    @classmethod
    def built_in(cls, setting: Setting) -> "Overrides":
        overrides, skeleton = cls(), setting.skeleton
        layers = (nn.Linear, nn.Embedding, *setting.objective.conventions.transposed_linears())
        for path, entry in skeleton.entries.items():
            name = entry.parameters.get("weight") if issubclass(entry.kind, layers) else None
            # A frozen one too, since it may train later.
            if name and math.prod(skeleton.parameters[name].shape) >= MIN_DEFERRED_ELEMENTS:
                overrides.add(path, SPLIT_BACKWARD)
            # The model itself takes the batch as it is.
            if setting.dtypes and path and entry.parameters:
                overrides.add(path, BF16_INPUTS)
        return overrides

    def add(self, path: str, override: Override) -> None:
        """One that only saves time may skip the forward that it is given, so it goes inside the others."""

        def depth(each: Override) -> tuple[bool, ...]:
            return each is BF16_INPUTS, each is not SPLIT_BACKWARD, not each.optional

        self[path] = tuple(sorted((*self.get(path, ()), override), key=depth))

    def discard(self, path: str, override: Override) -> None:
        if left := tuple(each for each in self.pop(path, ()) if each is not override):
            self[path] = left

    def split_weights(self, skeleton: Skeleton) -> set[str]:
        """The trained weights of the layers whose backward is split."""
        layers = [skeleton.entries[path] for path, overrides in self.items() if SPLIT_BACKWARD in overrides]
        return {
            name for layer in layers if (name := layer.parameters["weight"]) and skeleton.is_trainable(name)
        }

    def needing_forward(self, path: Any) -> list[Override]:
        """Those without which the module's graph would compute something else."""
        found = self.get(path, ()) if isinstance(path, str) else ()
        return [each for each in found if not (each.optional or each.holds_in_graph)]

    def settle(self, graph: fx.Graph, lowered: fx.Graph, skeleton: Skeleton) -> list[str]:
        """After the passes: drops or refuses the overrides of forwards that do not run, and returns notes."""
        notes = []
        paths = {path for path, own in self.items() if not all(each.holds_in_graph for each in own)}
        for path in sorted(_bypassed(paths, graph, lowered, skeleton) if paths else ()):
            if needed := self.needing_forward(path):
                raise StagecutError(
                    f"{needed[0].author} overrides the forward of {path or 'the model'}, which does not "
                    "run: the module is open, or runs as its graph. Keep it whole with "
                    "LeafFusion(leaves=[...]), or change its call with ir.wrap."
                )
            for override in self[path]:
                if override.optional:
                    self.discard(path, override)
                    kind = skeleton.entries[path].kind.__name__
                    notes.append(f"A {kind} that a pass has changed goes without {override.label}.")
        return notes

    def describe(self, graph: fx.Graph, skeleton: Skeleton) -> list[dict[str, Any]]:
        """These and the graph's own, as rows of a plan."""
        found = [(path, each) for path in skeleton.entries for each in self.get(path, ())]
        found += [(path, each) for path, node in _calls(graph) for each in info(node).overrides]
        rows: dict[tuple[str, str], dict[str, str]] = {}
        for path, each in found:
            rows.setdefault((each.label, each.author), {})[path] = skeleton.entries[path].kind.__name__
        return [{"label": label, "author": author, "modules": row} for (label, author), row in rows.items()]


def _calls(graph: fx.Graph, old: str = "", new: str = "") -> Iterator[tuple[str, fx.Node]]:
    """The nodes that run, also inside changed calls, each with its module's path."""
    for node in filter(has_info, graph.nodes):
        yield move_path(info(node).origin.path, old, new), node
        if (call := info(node).call) and is_graph_call(node):
            yield from _calls(call.body, call.body_path, move_path(call.path, old, new))


def _bypassed(paths: set[str], graph: fx.Graph, lowered: fx.Graph, skeleton: Skeleton) -> set[str]:
    """Those of the modules that the model calls, but whose forward the graph leaves out somewhere."""
    entered: set[str] = set()
    skipped: set[str] = set()
    for path, node in _calls(graph):
        skipped.update(scope.target for scope in info(node).scopes if scope.op == "call_module")
        if node.op == "call_module" and (info(node).is_replaced or is_graph_call(node)):
            skipped.add(path)
        elif node.op == "call_module":
            entered.update(skeleton.subtree(path))
    missing = paths - entered
    return paths & skipped | (missing and missing & count_calls(lowered).keys())


def is_rewritten(graph: fx.Graph, path: str) -> bool:
    """Whether the module's own forward would miss a pass's work. Experts are exchanged there too."""
    calls = [call for node in filter(is_graph_call, graph.nodes) if (call := info(node).call)]
    inside = (each for call in calls for each in _calls(call.body, call.body_path, call.path))
    if any(is_under(at, path) and info(node).origin.source.startswith("pass ") for at, node in inside):
        return True
    found = (info(node).call for at, node in _calls(graph) if at == path and is_graph_call(node))
    return any(call and not call.experts for call in found)


def refuse_hooks_on_parts(graph: fx.Graph) -> None:
    """A hook that observes is owed the values of the untouched model, and not one rank's part of them."""

    @functools.cache
    def has_hook(body: fx.Graph) -> bool:
        return any(map(fires, body.nodes))

    def fires(node: fx.Node) -> bool:
        call = info(node).call
        return isinstance(node.target, HookCall) or (call is not None and has_hook(call.body))

    for path, node in _calls(graph):
        if info(node).varies and not is_graph_call(node) and fires(node):
            raise StagecutError(
                f"A hook in {path or 'the model'} would see only one rank's part of a value that is divided "
                f"on {info(node).varies[0]}. Remove it, or put it on a module around that one, whose "
                "arguments and result are whole."
            )


def wrapping(wrapper: Callable[..., Any], author: str, label: str | None) -> Override:
    label = label or f"wrapped by {_name(wrapper)}"
    return Override(label, author, lambda module, call, environment: functools.partial(wrapper, call))


def replace_node(
    node: fx.Node, skeleton: Skeleton, path: str, function: Callable[..., Any], args: Any, author: str
) -> fx.Node:
    old = info(node)
    if not isinstance(old.value, TensorSpec) or node.op in ("placeholder", "output"):
        raise StagecutError(f"node {node.name} does not compute one tensor, so it cannot be replaced.")
    origin, body = Origin(path, skeleton.entries[path].kind, old.origin.source), fx.Graph()
    set_info(body.output(()), NodeInfo(origin))
    reason = "a pass runs a function in its place"
    call = Call(path, body, path, 1, parameters=skeleton.parameters_under(path), opaque=reason)
    override = Override(
        f"run by {_name(function)}",
        author,
        lambda module, call, environment: functools.partial(function, module),
        replaces=True,
        function=function,
    )
    details = NodeInfo(
        origin,
        old.value,
        context=old.context,
        cost=old.cost,
        call=call,
        scopes=old.scopes,
        block=old.block,
        piece=old.piece,
        pin=old.pin,
        offloaded=old.offloaded,
        overrides=(override,),
    )
    with node.graph.inserting_before(node):
        added = add_node(node.graph, "call_module", path, args, {}, details)
    node.replace_all_uses_with(added)
    node.graph.erase_node(node)
    return added


def _name(function: Any) -> str:
    return str(getattr(function, "__name__", type(function).__name__))
