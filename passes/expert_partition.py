from dataclasses import dataclass
from typing import ClassVar

from stagecut.compiler import IR, Pass, StagecutError, require_count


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
        for layer in ir.experts.values():
            if layer.count % self.degree:
                fitting = ", ".join(
                    str(each) for each in range(1, layer.count + 1) if layer.count % each == 0
                )
                raise StagecutError(
                    f"degree={self.degree} does not divide the {layer.count} experts of {layer.path}. "
                    f"Use one of: {fitting}."
                )
        ir.partition_experts(self.degree)
