"""Finds the integers that a call reads on the host, and has what they are computed from mirrored."""

import functools
from collections.abc import Callable

from torch import fx

from stagecut.compiler.execution.mirrored import FACTORIES, is_integer
from stagecut.compiler.graph.dataflow import read_inputs
from stagecut.compiler.graph.nodes import info, specs
from stagecut.compiler.graph.primitives import RuntimeDevice, tensor_inputs
from stagecut.compiler.ir.ir import IR

_Places = Callable[[fx.Graph, bool], list[int]]


def mirror_sources(ir: IR) -> None:
    """Marks the batch's tensors, and those made from shapes, that such a read follows from."""
    if ir.setting.device.type == "cpu":
        return

    @functools.cache
    def places(body: fx.Graph, as_graph: bool) -> list[int]:
        """Which of a call's inputs lead to a read."""
        behind = _behind_reads(body, as_graph, places)
        return [place for place, node in enumerate(body.find_nodes(op="placeholder")) if node in behind]

    behind = _behind_reads(ir.graph, True, places)
    for node in ir.graph.nodes:
        made = node.target in FACTORIES and isinstance(node.kwargs.get("device"), RuntimeDevice)
        info(node).mirrored = node in behind and (made or node.op == "placeholder")
    if names := [node.name for node in ir.graph.nodes if info(node).mirrored]:
        ir.note(f"Mirrored on the host, so that reads do not wait for the GPU: {', '.join(names)}.")


def _behind_reads(graph: fx.Graph, as_graph: bool, places: _Places) -> set[fx.Node]:
    # Where the graph runs in place of the code, guards have taken over that code's reads.
    pending = [node for node in graph.nodes if info(node).read_on_host and not as_graph]
    for node in graph.nodes:
        call = info(node).call
        if call and (read := places(call.body, as_graph and call.as_graph and not call.opaque)):
            pending += [each for place, each in enumerate(tensor_inputs(node)) if place in read]
    behind: set[fx.Node] = set()
    while pending:
        node = pending.pop()
        if node not in behind and any(is_integer(each.dtype) and not each.on_host for each in specs(node)):
            behind.add(node)
            pending += read_inputs(node)
    return behind
