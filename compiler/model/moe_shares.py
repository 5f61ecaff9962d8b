"""Proves from a module's body that it gives each expert an equal run of its input's rows.

A call with one tensor says nothing about which weights meet which rows. So each operation must be one
that keeps the rows apart and in order, or that multiplies the n-th run by the n-th matrix of a stack.
"""

import math
import operator
import re
from typing import Any

import torch
from torch import fx

from stagecut.compiler.graph.dataflow import is_weight
from stagecut.compiler.graph.nodes import info, specs
from stagecut.compiler.graph.primitives import tensor_inputs
from stagecut.compiler.torch_calls import has_tag

_RESHAPES = {"view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze"}
_CASTS = {"to", "type_as", "float", "bfloat16", "half", "contiguous", "clone"}
_SLICES = {"chunk", "split", "tensor_split", "narrow", "getitem"}
_POINTWISE = {"dropout", "rsub", "rdiv", "rtruediv", "rpow"}
_PRODUCTS = {"bmm", "matmul", "baddbmm", "einsum"}
_BATCHED_PRODUCT = re.compile(r"(\w)(\w)\w,\1\w\w->\1\2\w")


def takes_equal_shares(body: fx.Graph, count: int) -> bool:
    """Whether the body maps rows [count x n, width] or [count, n, width] to rows, each run by its expert."""
    ends = [*body.find_nodes(op="placeholder"), *body.output_node().all_input_nodes]
    shapes = [spec.shape for node in ends for spec in specs(node)]
    if len(shapes) != 2 or not body.find_nodes(op="get_attr"):
        return False
    size = math.prod(shapes[0][:-1])
    in_turn = all(shape[:-1] in ((size,), (count, size // count)) for shape in shapes)
    return in_turn and size % count == 0 and _keeps_rows(body, count, size)


def _keeps_rows(body: fx.Graph, count: int, size: int) -> bool:
    rows = set(body.find_nodes(op="placeholder"))
    for node in body.nodes:
        shapes = [spec.shape for spec in specs(node)]
        if node.op == "output":
            return rows.issuperset(node.all_input_nodes)
        if node in rows or rows.intersection(node.all_input_nodes):
            if any(math.prod(shape[:-1]) != size for shape in shapes):
                return False
            if node not in rows and not _is_row_wise(node, rows, count, size):
                return False
            rows.add(node)
        elif not (_keeps_stack(node) and all(shape[:1] == (count,) for shape in shapes)):
            return False
    return False


def _keeps_stack(node: fx.Node) -> bool:
    """Whether it is a stacked weight, or a view of one that still has the experts first."""
    name = _name(node)
    if name == "transpose":
        return not node.kwargs and all(dim in (1, 2, -1, -2) for dim in node.args[1:])
    is_slice = name == "getitem" and _has_only_slices(node)
    return is_weight(node) or is_slice or name in _CASTS | _RESHAPES or node.args[1:] == ("mT",)


def _is_row_wise(node: fx.Node, rows: set[fx.Node], count: int, size: int) -> bool:
    name, call, inputs = _name(node), info(node).call, tensor_inputs(node)
    if call:
        return (
            not (call.opaque or call.parameters)
            and rows.issuperset(inputs)
            and _keeps_rows(call.body, count, size)
        )
    if name in _RESHAPES | _CASTS or (name in _SLICES and len(inputs) == 1 and _has_only_slices(node)):
        return inputs[0] in rows
    stacks = [specs(each)[0].shape for each in inputs if each not in rows]
    by_expert = all(spec.shape[:-1] == (count, size // count) for spec in specs(node))
    if name in _PRODUCTS:
        equation = str(node.args[0]).replace(" ", "")
        is_batched = name != "einsum" or (len(inputs) == 2 and bool(_BATCHED_PRODUCT.fullmatch(equation)))
        in_order = len(inputs) > 1 and inputs[-2] in rows and inputs[-1] not in rows
        return (
            is_batched
            and in_order
            and by_expert
            and all(len(shape) == 3 for shape in stacks)
            and all(shape[1] == 1 for shape in stacks[:-1])
        )
    biases = all(by_expert and shape[:-1] == (count, 1) for shape in stacks)
    return biases and (name in _POINTWISE or has_tag(name, torch.Tag.pointwise))


def _has_only_slices(node: fx.Node) -> bool:
    """An index that holds a list may reorder what it selects."""
    index: Any = node.args[1] if node.target is operator.getitem else None
    return not any(
        isinstance(each, list | fx.Node) for each in (index if isinstance(index, tuple) else (index,))
    )


def _name(node: fx.Node) -> str:
    return str(getattr(node.target, "__name__", node.target)).strip("_")
