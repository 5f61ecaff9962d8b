"""Finds a few operations, written as a Python function, in a graph."""

from collections.abc import Callable
from typing import Any

from torch import fx

from stagecut.compiler.errors import StagecutError
from stagecut.compiler.graph.nodes import info
from stagecut.compiler.graph.primitives import unused_inputs
from stagecut.compiler.private.dispatch import is_operator

_Bound = dict[fx.Node, Any]
_SYNONYMS = {"truediv": "div", "true_divide": "div", "multiply": "mul", "subtract": "sub", "concat": "cat"}
_REFLECTED = {f"__r{name}__" for name in ("add", "mul", "sub", "div", "truediv", "pow", "matmul")}
_COMMUTATIVE = ("add", "mul")


def operation_name(operation: Any) -> Any:
    """One name for `torch.mul`, `operator.mul` and the method. Any other function stands for itself."""
    if not isinstance(operation, str):
        home = getattr(operation, "__module__", None) or "torch"
        if home.partition(".")[0] not in ("torch", "_operator") or is_operator(operation):
            return operation
        if getattr(operation, "__name__", "apply") == "apply":
            return operation
        operation = operation.__name__
    name = operation[3:-2] if operation in _REFLECTED else operation.removeprefix("__").removesuffix("__")
    return _SYNONYMS.get(name, name)


def replace_pattern(graph: fx.Graph, pattern: Callable[..., Any], replacement: Callable[..., Any]) -> int:
    try:
        wanted = fx.Tracer().trace(pattern)
    except Exception as error:
        raise StagecutError(
            f"the pattern cannot be traced: {error}. Write it as plain torch calls on its arguments."
        ) from error
    inputs, last = wanted.find_nodes(op="placeholder"), wanted.output_node().args[0]
    if not isinstance(last, fx.Node) or last in inputs or not all(each.users for each in inputs):
        raise StagecutError("the pattern must use all its arguments, and return one tensor that it computes.")
    count = 0
    for node in list(graph.nodes):
        bound = _match(last, node, {})
        if bound is None:
            continue
        members = {bound[each] for each in bound if each not in inputs}
        if _can_move_to(node, members) and not any(_is_in(bound[each], members) for each in inputs):
            _replace(node, members, replacement, tuple(bound[each] for each in inputs))
            count += 1
    return count


def _is_in(value: Any, nodes: set[fx.Node]) -> bool:
    return isinstance(value, fx.Node) and value in nodes


def _arguments(node: fx.Node) -> Any:
    swapped = node.target in _REFLECTED or (node.op, node.target) == ("call_method", "where")
    return (node.args[1], node.args[0], *node.args[2:]) if swapped else node.args


def _match(wanted: Any, found: Any, bound: _Bound) -> _Bound | None:
    """`bound` with the pattern's nodes in `wanted` paired, or None if they cannot be."""
    if isinstance(wanted, tuple | list):
        if not isinstance(found, tuple | list) or len(found) != len(wanted):
            return None
        grown: _Bound | None = bound
        for pair in zip(wanted, found, strict=True):
            grown = None if grown is None else _match(*pair, grown)
        return grown
    if not isinstance(wanted, fx.Node):
        return bound if not isinstance(found, fx.Node) and wanted == found else None
    if wanted in bound:
        return bound if bound[wanted] == found else None
    bound = {**bound, wanted: found}
    if wanted.op == "placeholder":
        return bound
    if not isinstance(found, fx.Node) or found.op not in ("call_function", "call_method"):
        return None
    name = operation_name(wanted.target)
    if name != operation_name(found.target) or wanted.kwargs.keys() != found.kwargs.keys():
        return None
    named = [found.kwargs[key] for key in wanted.kwargs]
    expected, args = (_arguments(wanted), list(wanted.kwargs.values())), _arguments(found)
    commutes = name in _COMMUTATIVE and not named
    return _match(expected, (args, named), bound) or (
        _match(expected, (args[::-1], named), bound) if commutes else None
    )


def _can_move_to(last: fx.Node, members: set[fx.Node]) -> bool:
    """Whether one call at the last member's place would compute the same."""
    readers = {user for node in members - {last} for user in node.users if user.target is not unused_inputs}
    if not readers <= members or any(info(node).context != info(last).context for node in members):
        return False
    node, pending = last, set(members)
    while pending:
        if node not in members and (info(node).effects.writes or info(node).effects.state):
            return False
        pending.discard(node)
        node = node.prev
    return True


def _replace(last: fx.Node, members: set[fx.Node], function: Callable[..., Any], args: Any) -> None:
    # Reusing the node keeps its origin, and its place in the calls that were opened.
    last.op, last.target, last.args, last.kwargs = "call_function", function, args, {}
    for node in sorted(members - {last}, reverse=True):
        for marker in list(node.users):
            marker.args = tuple(each for each in marker.args if each is not node)
        node.graph.erase_node(node)
