"""Finds the weights that cannot stay in fp32, since a call would refuse the values that they promote."""

import functools
from collections.abc import Callable, Collection, Sequence

import torch
from torch import fx

from stagecut.compiler.graph.dataflow import is_weight
from stagecut.compiler.graph.nodes import info, move_path, specs
from stagecut.compiler.graph.primitives import tensor_inputs
from stagecut.compiler.ir.patterns import operation_name
from stagecut.compiler.model.mixed_products import PRODUCTS
from stagecut.compiler.torch_calls import has_tag

#: Besides the pointwise ones, these take both dtypes.
_TAKE_BOTH = frozenset({
    "cat", "concat", "stack", "outer", "where", "to", "type_as", "copy", "expand_as", "view_as", "reshape_as",
    "rsub", "mse_loss", "l1_loss", "batch_norm",
})  # fmt: skip
_POINTWISE_BUT_STRICT = ("lerp", "prelu")


def obstructed(graph: fx.Graph, kept: Collection[str]) -> set[str]:
    """Those of the `kept` weights."""
    found: set[str] = set()

    def walk(
        body: fx.Graph, given: Sequence[set[str]], moved: Callable[[str], str], is_cast: bool
    ) -> set[str]:
        """Each fp32 value has the weights that made it so. `is_cast` says that mixed products work here."""
        causes = dict(zip(body.find_nodes(op="placeholder"), given, strict=False))
        for node in body.nodes:
            inputs = [causes.get(each, set()) for each in tensor_inputs(node)]
            result = set().union(*inputs)
            if node.op == "output":
                return result
            if is_weight(node):
                result = {moved(str(node.target))}.intersection(kept)
            elif call := info(node).call:
                path = moved(call.path)
                # Its inputs are no longer cast. A custom backward, or a checkpoint, multiplies by itself.
                own = {name for name in kept if name.rpartition(".")[0] == path and node.op == "call_module"}
                inner = functools.partial(move_path, old=call.body_path, new=path)
                is_plain = is_cast and not (call.opaque and node.op == "call_function")
                result = walk(call.body, [each | own for each in inputs], inner, is_plain)
            elif result and _is_mixed(node) and not _takes_both(node, is_cast):
                found.update(result)
            if node.op != "placeholder" and any(each.dtype == torch.float32 for each in specs(node)):
                causes[node] = result
        return set()

    walk(graph, [], str, is_cast=True)
    return found


def _is_mixed(node: fx.Node) -> bool:
    return {torch.bfloat16, torch.float32} <= {
        spec.dtype for each in tensor_inputs(node) for spec in specs(each)
    }


def _takes_both(node: fx.Node, is_cast: bool) -> bool:
    name = str(operation_name(node.target)).strip("_")
    if name in PRODUCTS:
        return is_cast and not info(node).context.recompute
    is_pointwise = has_tag(name, torch.Tag.pointwise) and name not in _POINTWISE_BUT_STRICT
    return is_pointwise or name in _TAKE_BOTH
