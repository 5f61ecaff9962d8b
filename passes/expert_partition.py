import itertools
from collections import defaultdict
from dataclasses import dataclass, replace
from typing import ClassVar

from torch import fx

from stagecut.compiler import IR, Pass, StagecutError, require_count
from stagecut.compiler.graph.dataflow import is_weight, read_inputs
from stagecut.compiler.graph.nodes import move_path


@dataclass(frozen=True)
class ExpertPartition(Pass):
    """Divides each MoE layer's experts over `degree` data replicas.

    The experts' call becomes dispatch, local experts and combine, wherever it is, inside a leaf too.
    """

    degree: int
    gives: ClassVar = ("experts",)
    precedes: ClassVar = ("experts", "stages")

    def __post_init__(self) -> None:
        require_count("degree", self.degree)

    def run(self, ir: IR) -> None:
        if not ir.experts and not ir.pinned:
            raise StagecutError(
                "the model has no MoE layer. Experts are recognised as a module with stacked 3-D weights "
                "that is called with (tokens, expert indices, routing weights) or with each expert's rows in "
                "turn, or as a list of alike modules beside a router with one output for each. Remove "
                "ExpertPartition, or give the experts such a form."
            )
        _note_alternatives(ir)
        for layer in ir.experts.values():
            if layer.count % self.degree:
                fitting = ", ".join(
                    str(each) for each in range(1, layer.count + 1) if layer.count % each == 0
                )
                raise StagecutError(
                    f"degree={self.degree} does not divide the {layer.count} experts of {layer.path}. "
                    f"Use one of: {fitting}."
                )
        if self.degree > 1:
            _refuse_outside_reads(ir)
        # The code that loops over a list of experts must run as itself to exchange tokens.
        ir.fold(layer.caller for layer in ir.experts.values())
        for path in list(ir.experts):
            ir.partition_experts(path, self.degree)


def _note_alternatives(ir: IR) -> None:
    """Finds each part of a block that has several fused layers of one class. The example may skip some."""
    blocks, candidates = set(ir.repeated_blocks()), ir.setting.skeleton.expert_candidates
    fused = [layer for layer in ir.experts.values() if layer.kind == "fused"]
    classes = {type(ir.modules[layer.path]) for layer in fused}
    by_part = defaultdict(list)
    for layer in itertools.chain.from_iterable(candidates.values()):
        kind, names = type(ir.modules[layer.path]), layer.path.split(".")
        depth = next((at for at in range(len(names)) if ".".join(names[:at]) in blocks), None)
        if layer.kind == "fused" and kind in classes and depth is not None:
            by_part[".".join(names[: depth + 1]), kind].append(layer)
    for (part, _), layers in by_part.items():
        if len(layers) > 1 and any(layer.path in ir.experts for layer in layers):
            ir.experts.update({layer.path: replace(layer, chooser=part) for layer in layers})


def _refuse_outside_reads(ir: IR) -> None:
    """Other code would see only this rank's part of a stacked weight."""
    stacks = {
        name: layer.path for layer in ir.experts.values() if not layer.members for name in layer.parameters
    }

    inside = {layer.path for layer in ir.experts.values() if not layer.members}

    def visit(graph: fx.Graph, old: str, new: str) -> None:
        for node in graph.nodes:
            call = ir.info(node).call
            if call and (path := move_path(call.path, old, new)) not in inside:
                visit(call.body, call.body_path, path)
            for weight in filter(is_weight, read_inputs(node) if node.op != "output" else ()):
                if (name := move_path(str(weight.target), old, new)) in stacks:
                    raise StagecutError(
                        f"{name} is read outside {stacks[name]} ({ir.info(node).origin.source}), where a "
                        "rank would see only its own experts. Remove that use, or ExpertPartition. For a "
                        "penalty on the weights' size, use the optimizer's weight_decay."
                    )

    visit(ir.lowered.graph, "", "")
