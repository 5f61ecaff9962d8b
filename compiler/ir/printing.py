"""The IR as text."""

import os
from collections import Counter
from collections.abc import Iterable, Mapping
from types import FunctionType
from typing import Any

from torch import fx

from stagecut.compiler.errors import printable
from stagecut.compiler.graph.nodes import has_info, info, is_graph_call, specs
from stagecut.compiler.graph.primitives import unused_inputs
from stagecut.compiler.graph.scopes import body_of
from stagecut.compiler.model.axes import Axis


def format_node(node: fx.Node) -> str:
    callee = (
        node.target if isinstance(node.target, str) else getattr(node.target, "__name__", repr(node.target))
    )
    arguments = [*map(_argument, node.args)]
    arguments += [f"{name}={_argument(value)}" for name, value in node.kwargs.items() if value is not None]
    text = {"placeholder": "input", "get_attr": f"self.{callee}"}.get(node.op)
    text = text or f"{callee or 'model'}({', '.join(arguments)})"
    if node.op == "output":
        return f"return {', '.join(arguments)}"
    if not has_info(node):
        return f"{node.name} = {text}"
    origin = info(node).origin
    kind = f"{origin.module_class.__name__}, " if node.op == "call_module" else ""
    remarks = ", ".join([f"{kind}{os.path.basename(origin.source)}", *_marks(node)])
    return f"{node.name}: {', '.join(map(str, specs(node)))} = {text}  # {remarks}"


def _marks(node: fx.Node) -> list[str]:
    """What passes did to the node."""
    details = info(node)
    marks = [each.label for each in details.overrides]
    marks += [f"varies on {' and '.join(details.varies)}"] if details.varies else []
    marks += ["mirrored on the host"] if details.mirrored else []
    marks += ["recomputed"] if details.context.recompute and details.call else []
    marks += ["offloaded"] if details.offloaded else []
    return marks + ([] if details.pin is None else [f"pinned to stage {details.pin}"])


def _argument(value: Any) -> str:
    if isinstance(value, fx.Node):
        return value.name
    if isinstance(value, tuple | list):
        return f"({', '.join(map(_argument, value))})"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key!r}: {_argument(item)}" for key, item in value.items()) + "}"
    if isinstance(value, Axis | FunctionType):
        return str(getattr(value, "__name__", value))
    plain = isinstance(value, int | float | str | slice | None) or type(value).__module__.startswith(
        ("torch", "stagecut")
    )
    return repr(value) if plain or value is ... else f"<{type(value).__name__}>"


def format_nodes(nodes: Iterable[fx.Node]) -> list[str]:
    """With the inside of each call that runs as a graph."""
    lines = []
    for node in nodes:
        if node.target is not unused_inputs:
            lines += printable(format_node(node)).splitlines()
        if has_info(node) and (call := info(node).call) and is_graph_call(node):
            lines += [f"    {line}" for line in format_nodes(body_of(call).nodes)]
    return lines


def format_ir(graph: fx.Graph) -> str:
    """The graph with its cuts."""
    lines, piece = [], None
    for node in graph.nodes:
        if has_info(node) and info(node).piece != piece:
            lines.append(f"# piece {(piece := info(node).piece)}")
        lines += format_nodes([node])
    return "\n".join(lines)


def format_override(row: Mapping[str, Any]) -> str:
    """A row of `Overrides.describe`. A few modules are named, and more are counted by class."""
    modules = row["modules"]
    counts = [f"{count} {kind}" for kind, count in Counter(modules.values()).items()]
    where = [path or "the model" for path in modules] if len(modules) <= 2 else counts
    return f"override: {row['label']} (from {row['author']}): {', '.join(where)}"


def excerpt(node: fx.Node, around: int = 2) -> str:
    """The node among its neighbours, for an error message."""
    nodes = list(node.graph.nodes)
    position = nodes.index(node)
    shown = nodes[max(0, position - around) : position + around + 1]
    return "\n".join(f"{'>' if each is node else ' '} {printable(format_node(each))}" for each in shown)
