"""Finds the nodes that a pass asks for."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, Protocol

from torch import fx, nn

from stagecut.compiler.errors import StagecutError, require_choice
from stagecut.compiler.graph.dataflow import own_parameters
from stagecut.compiler.graph.nodes import info, is_under
from stagecut.compiler.ir.patterns import operation_name
from stagecut.compiler.ir.pinned import Pinned
from stagecut.compiler.ir.selectors import Selector, as_selectors
from stagecut.compiler.ir.substitutions import Substitutions
from stagecut.compiler.model.placement import ParameterInfo

ROLES = ("block", "embedding", "head", "router", "expert", "loss")


class Searchable(Protocol):
    """The part of the IR that a query reads."""

    graph: fx.Graph
    pinned: Pinned | None
    substitutions: Substitutions

    @property
    def modules(self) -> Mapping[str, nn.Module]: ...
    def select(self, selectors: Iterable[Selector]) -> set[str]: ...
    def repeated_blocks(self) -> list[str]: ...
    def parameters(self) -> dict[str, ParameterInfo]: ...


def find(ir: Searchable, selector: Any, role: str | None) -> list[fx.Node]:
    nodes = [node for node in ir.graph.nodes if node.op not in ("placeholder", "output")]
    if callable(selector) and not isinstance(selector, type | nn.Module):
        name = operation_name(selector)
        nodes = [
            node
            for node in nodes
            if node.op in ("call_function", "call_method") and operation_name(node.target) == name
        ]
    elif selector is not None:
        paths = ir.select(as_selectors("selector", selector))
        nodes = [node for node in nodes if node.op == "call_module" and node.target in paths]
        if not nodes:
            _explain_absence(ir, paths)
    if role is None:
        return nodes
    require_choice("role", role, ROLES)
    if role == "block":
        return _blocks(ir, nodes)
    if role == "loss":
        result: Any = ir.graph.output_node().args[0]
        return [node for node in nodes if node is result[0]]
    return list(filter(_reads_weights_of(ir, role), nodes))


def _blocks(ir: Searchable, nodes: list[fx.Node]) -> list[fx.Node]:
    if any(info(node).block for node in ir.graph.nodes):
        return [node for node in nodes if info(node).block]
    paths = set(ir.repeated_blocks())
    if any(scope.target in paths for node in nodes for scope in info(node).scopes):
        raise StagecutError(
            "the blocks are open, so no node is a block. Put this pass after BlockGrouping()."
        )
    found = [node for node in nodes if node.op == "call_module" and node.target in paths]
    if not found:
        _explain_absence(ir, paths)
    return found


def _reads_weights_of(ir: Searchable, role: str) -> Callable[[fx.Node], bool]:
    parameters = ir.parameters()

    def role_in(node: fx.Node, name: str) -> str:
        if node.op == "call_module" and len(parameters[name].aliases) > 1:
            # A tied weight is the head wherever a layer that is no embedding holds it.
            holders = {alias.rpartition(".")[0] for alias in parameters[name].aliases}
            if node.target in holders and parameters[name].role == "embedding":
                looks_up = isinstance(ir.modules[str(node.target)], nn.Embedding | nn.EmbeddingBag)
                return "embedding" if looks_up else "head"
        return parameters[name].role

    return lambda node: any(role_in(node, name) == role for name in own_parameters(node))


def _explain_absence(ir: Searchable, paths: set[str]) -> None:
    """A module that runs, but is not a node at this point, must not look like one that does not run."""
    if ir.pinned or not paths.isdisjoint(ir.substitutions.replaced()):
        return
    for node in ir.graph.nodes:
        if opened := next((each.target for each in info(node).scopes if each.target in paths), None):
            raise StagecutError(
                f"{opened} is open, so it is not one node. Call ir.fold([...]) first, or move this pass."
            )
        inner = (path for path in sorted(paths) if is_under(path, str(node.target)))
        if node.op == "call_module" and (hidden := next(inner, None)):
            if (call := info(node).call) and call.opaque:
                raise StagecutError(
                    f"{hidden} is inside {node.target or 'the model'}, which is one leaf because "
                    f"{call.opaque}. {call.fix}"
                )
            raise StagecutError(
                f"{hidden} is inside the node of {node.target or 'the model'}. Look for it within "
                f"`with ir.opened({node.target!r}):`."
            )
