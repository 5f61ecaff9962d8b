from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar

from stagecut.compiler import IR, Axis, Pass, StagecutError, require_count
from stagecut.passes.context_parallel.model import ModelDivision
from stagecut.passes.context_parallel.rules import TokenRules
from stagecut.passes.division.kernels import KernelRule, require_rules


@dataclass(frozen=True)
class ContextParallel(Pass):
    """Divides the tokens of every row over `degree` ranks, from the embedding to the loss.

    Where tokens mix, as in attention, a rank has all of them for its own heads or channels. `rules` has a
    `KernelRule` for kernels of your own: autograd functions, custom operators or module classes.
    """

    degree: int
    rules: Mapping[Any, KernelRule] = field(default_factory=dict, hash=False)
    needs: ClassVar = ("groups",)
    gives: ClassVar = ("context",)
    precedes: ClassVar = ("context", "stages", "compiled")
    follows: ClassVar = ("tensor", "experts", "fused loss")

    def __post_init__(self) -> None:
        require_count("degree", self.degree)
        require_rules(self.rules)

    @property
    def mesh_axes(self) -> tuple[Axis, ...]:
        return (Axis("context", self.degree),)

    def run(self, ir: IR) -> None:
        if self.degree == 1:
            return
        division = ModelDivision(ir, TokenRules(self.rules, ir), ir.add_axis("context", self.degree))
        notes = division.notes()
        if not ir.pinned and not division.divides_a_block():
            # What keeps a block closed is the cause, if there is any such thing.
            closed = [line for line in notes if "cannot be opened" in line]
            cause = " ".join(closed) or "No block that can be opened takes several tokens."
            first = "Change what keeps it closed" if closed else "Give an example with longer rows"
            raise StagecutError(
                f"degree={self.degree} divides nothing. {cause} {first}, put ContextParallel before passes "
                "that wrap the blocks, name other blocks with BlockGrouping(blocks=[...]), or remove it. "
                f"{' '.join(line for line in notes if line not in closed)}".strip()
            )
        for line in notes:
            ir.note(f"ContextParallel: {line}")
        division.apply()
