"""Takes out the reads that would gather a value for nothing."""

from collections.abc import Collection
from typing import Any

import torch
from torch import fx

from stagecut.compiler import IR, RuntimeDevice, info, specs, tensor_inputs
from stagecut.passes.division.steps import is_item, is_tensor


def drop_unread(ir: IR, values: Collection[fx.Node]) -> None:
    """Leaves these values only the readers that need their elements. A step's only result is its loss."""
    if ir.with_loss:
        output = ir.graph.output_node()
        returned: Any = output.args[0]
        loss, others = returned
        output.update_arg(
            0, (loss, tuple(None if each in values and each is not loss else each for each in others))
        )
    for node in reversed(list(ir.graph.nodes)[:-1]):
        details, inputs = info(node), tensor_inputs(node)
        if node in values and specs(node) and is_idle(node):
            ir.graph.erase_node(node)
            continue
        read = {
            each for at, each in enumerate(inputs) if at not in details.effects.unread or details.overrides
        }
        for source in dict.fromkeys(inputs) if specs(node) else ():
            if source not in read and source in values and source in node.all_input_nodes:
                _give_dummy(node, source)
    ir.refresh()


def is_idle(node: fx.Node) -> bool:
    """Whether nothing depends on the node's running."""
    details, effects = info(node), info(node).effects
    has_effect = effects.writes or effects.state or effects.kept or effects.hooks
    return not (node.users or details.call or has_effect or details.read_on_host or node.op == "output")


def _give_dummy(node: fx.Node, source: fx.Node) -> None:
    if not is_tensor(source) or info(source).weight or specs(source)[0].dynamic or is_item(node):
        return
    spec, graph = specs(source)[0], node.graph
    with graph.inserting_before(node):
        options: Any = {"dtype": spec.dtype, "device": "cpu" if spec.on_host else RuntimeDevice()}
        one = graph.call_function(torch.zeros, ((),), options)
        node.replace_input_with(source, graph.call_method("expand", (one, spec.shape)))
