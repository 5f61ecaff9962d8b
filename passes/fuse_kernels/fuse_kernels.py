from collections.abc import Iterator
from dataclasses import dataclass

from torch import fx

from stagecut.compiler import IR, Pass, operation_name
from stagecut.passes.fuse_kernels.gelu import GELU
from stagecut.passes.fuse_kernels.rms_norm import RMS_NORM
from stagecut.passes.fuse_kernels.swap import Swap


@dataclass(frozen=True)
class FuseKernels(Pass):
    """Swaps in torch's kernel where a module spells one out. The results differ by rounding alone."""

    def run(self, ir: IR) -> None:
        if ir.pinned:
            return
        calls = list(_calls(ir, ir.graph, set()))
        for swap in (GELU, RMS_NORM):
            if ir.target.device in swap.devices:
                _swap(ir, swap, calls)


def _swap(ir: IR, swap: Swap, calls: list[fx.Node]) -> None:
    kinds = {ir.info(node).origin.module_class for node in calls if _spells_out(ir, node, swap)}
    inlined = {kind for node in calls for kind in _inlined_with(ir, node, swap.mark)} - kinds
    for path, module in ir.modules.items():
        if type(module) in kinds | inlined and (apply := swap.fit(module)):
            if type(module) in kinds:
                ir.override(path, swap.label, apply, optional=True)
            else:
                ir.note(f"FuseKernels must come earlier to swap {type(module).__name__}: a pass opened it.")


def _calls(ir: IR, graph: fx.Graph, seen: set[fx.Graph]) -> Iterator[fx.Node]:
    """One of each set of alike module calls, at any depth."""
    for node in graph.find_nodes(op="call_module"):
        call = ir.info(node).call
        if call and call.body not in seen:
            seen.add(call.body)
            yield node
            yield from _calls(ir, call.body, seen)


def _spells_out(ir: IR, node: fx.Node, swap: Swap) -> bool:
    """Whether the call is the kernel's kind of arithmetic, and does nothing else."""
    details = ir.info(node)
    call = details.call
    if call is None or call.opaque or call.flat or details.effects.state or details.effects.writes:
        return False
    names = {operation_name(each.target) for each in call.body.nodes if each.op.startswith("call")}
    return swap.mark in names and names <= swap.operations


def _inlined_with(ir: IR, node: fx.Node, mark: str) -> Iterator[type]:
    call = ir.info(node).call
    for each in call.body.nodes if call and call.as_graph else ():
        if operation_name(each.target) == mark:
            yield ir.info(each).origin.module_class
