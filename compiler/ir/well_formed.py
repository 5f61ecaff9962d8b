"""Checks that a graph is still well formed after an edit."""

from collections.abc import Mapping
from typing import Any

from torch import fx, nn

from stagecut.compiler.errors import StagecutError, near_matches
from stagecut.compiler.ir.printing import excerpt


class BrokenNode(StagecutError):
    def __init__(self, node: fx.Node, problem: str) -> None:
        super().__init__(f"node {node.name} {problem}\n{excerpt(node)}")


def verify_structure(graph: fx.Graph, modules: Mapping[str, nn.Module], original: fx.Graph) -> None:
    """What must hold before shapes can be worked out."""
    defined: set[fx.Node] = set()
    for node in graph.nodes:
        for source in node.all_input_nodes:
            if source not in defined:
                raise BrokenNode(node, f"uses {source.name}, which is not defined before it.")
        if node.op == "call_module" and node.target not in modules:
            hint = near_matches(str(node.target), modules)
            raise BrokenNode(node, f"calls {node.target!r}, which is not a module of the model. {hint}")
        if node.op == "get_attr":
            path, _, name = str(node.target).rpartition(".")
            if path not in modules or not hasattr(modules[path], name):
                raise BrokenNode(node, f"reads {node.target!r}, which the model does not have.")
        defined.add(node)
    nodes = list(graph.nodes)
    if [node for node in nodes if node.op == "output"] != nodes[-1:]:
        raise StagecutError("the graph must end with its one output node.")
    if len(graph.find_nodes(op="placeholder")) != len(original.find_nodes(op="placeholder")):
        raise StagecutError("the graph must keep one placeholder for each tensor of the batch.")
    result: Any = nodes[-1].args[0]
    expected: Any = original.output_node().args[0]
    well_formed = isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], tuple | list)
    if not well_formed or (result[0] is None, len(result[1])) != (expected[0] is None, len(expected[1])):
        raise BrokenNode(nodes[-1], "must return (the loss, a tuple of the model's output tensors).")
