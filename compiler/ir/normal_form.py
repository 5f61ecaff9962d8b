"""Spells a flat graph's operations so that each input is read, and each write shows in a result."""

import operator
from typing import Any

import torch
from torch import fx

from stagecut.compiler.graph.nodes import TensorSpec, info, specs
from stagecut.compiler.graph.primitives import RuntimeDevice, set_item
from stagecut.compiler.ir.patterns import operation_name

_FACTORIES: dict[str, Any] = {
    "zeros": torch.zeros,
    "ones": torch.ones,
    "empty": torch.empty,
    "full": torch.full,
}
_SHAPED_AS = {"view_as": "view", "reshape_as": "reshape", "expand_as": "expand"}


def normalise(graph: fx.Graph) -> None:
    order = {node: at for at, node in enumerate(graph.nodes)}
    for node in list(graph.nodes):
        name = operation_name(node.target) if node.op in ("call_function", "call_method") else None
        if not isinstance(name, str) or info(node).call or not isinstance(info(node).value, TensorSpec):
            continue
        involved = [spec for each in (node, *node.all_input_nodes) for spec in specs(each)]
        if node.args and not any(spec.dynamic or spec.on_host for spec in involved):
            _write_out_shape(node, name)
            if name == "copy_":
                _as_set_item(node, order)


def _write_out_shape(node: fx.Node, name: str) -> None:
    """Writes out the shape or dtype that the node takes from another tensor."""
    spec, first = specs(node)[0], node.args[0]
    kind = name.removeprefix("new_").removesuffix("_like")
    if name == "type_as" or (
        name == "to" and len(node.args) == len(node.all_input_nodes) == 2 and not node.kwargs
    ):
        node.op, node.target, node.args, node.kwargs = "call_method", "to", (first, spec.dtype), {}
    elif name in _SHAPED_AS:
        node.target, node.args, node.kwargs = _SHAPED_AS[name], (first, spec.shape), {}
    elif kind in _FACTORIES and kind != name and len(node.all_input_nodes) == 1 and not spec.requires_grad:
        # What is made from integers may be mirrored on the host with them.
        if not specs(node.all_input_nodes[0])[0].dtype.is_floating_point:
            return
        fill = [node.kwargs.get("fill_value", node.args[-1])] if kind == "full" else []
        node.op, node.target, node.args = "call_function", _FACTORIES[kind], (spec.shape, *fill)
        node.kwargs = {"dtype": spec.dtype, "device": RuntimeDevice()}  # type: ignore[dict-item]


def _as_set_item(node: fx.Node, order: dict[fx.Node, int]) -> None:
    """`buffer[index].copy_(value)`, after which the buffer's readers read this node."""
    view: Any = node.args[0]
    if node.users or len(node.args) != 2 or view.target is not operator.getitem or len(view.users) > 1:
        return
    buffer, index = view.args
    if (
        info(view).effects.aliases
        and isinstance(info(buffer).value, TensorSpec)
        and len(view.all_input_nodes) == 1
    ):
        node.op, node.target, node.args, node.kwargs = (
            "call_function",
            set_item,
            (buffer, index, node.args[1]),
            {},
        )
        info(node).value = info(buffer).value
        node.graph.erase_node(view)
        buffer.replace_all_uses_with(node, lambda user: order[user] > order[node])
