"""The IR as text."""

import os
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

from torch import fx

from stagecut.compiler.errors import printable
from stagecut.compiler.graph.nodes import has_info, info, specs
from stagecut.compiler.graph.primitives import unused_inputs
from stagecut.compiler.graph.scopes import body_of
from stagecut.compiler.model.placement import ExpertLayer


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
    marks += ["mirrored on the host"] if details.mirrored else []
    marks += ["recomputed"] if details.context.recompute and details.call else []
    return marks + ([] if details.pin is None else [f"pinned to stage {details.pin}"])


def _argument(value: Any) -> str:
    if isinstance(value, fx.Node):
        return value.name
    if isinstance(value, tuple | list):
        return f"({', '.join(map(_argument, value))})"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key!r}: {_argument(item)}" for key, item in value.items()) + "}"
    plain = isinstance(value, int | float | str | slice | None) or type(value).__module__.startswith(
        ("torch", "stagecut")
    )
    return repr(value) if plain or value is ... else f"<{type(value).__name__}>"


def expert_steps(node: fx.Node, experts: Mapping[str, ExpertLayer]) -> list[str]:
    """What the runtime does in place of the partitioned experts inside a call."""
    call = info(node).call if has_info(node) else None
    layers = [experts[path] for path in call.experts if path in experts] if call else []
    return [
        line
        for layer in layers
        if layer.degree > 1
        for line in (
            f"dispatch {layer.path}: all-to-all over {layer.degree} ranks",
            f"experts  {layer.path}: {layer.count // layer.degree} of {layer.count} on each rank",
            f"combine  {layer.path}: all-to-all back",
        )
    ]


def format_graph(nodes: Iterable[fx.Node], experts: Mapping[str, ExpertLayer]) -> str:
    lines = []
    for node in nodes:
        if node.target is not unused_inputs:
            lines += [format_node(node), *(f"    {step}" for step in expert_steps(node, experts))]
    return "\n".join(map(printable, lines))


def format_ir(graph: fx.Graph, experts: Mapping[str, ExpertLayer]) -> str:
    """The graph with its cuts, and with the inside of each call that runs as a graph."""
    lines, piece = [], None
    for node in graph.nodes:
        details = info(node) if has_info(node) else None
        if details and details.piece != piece:
            lines.append(f"# piece {(piece := details.piece)}")
        lines += format_graph([node], experts).splitlines()
        if details and details.call and details.call.as_graph and not details.call.opaque:
            lines += [f"    {line}" for line in format_ir(body_of(details.call), {}).splitlines()]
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
