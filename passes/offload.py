from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from stagecut.compiler import IR, Pass, Selector, as_selectors
from stagecut.passes.compile_blocks import chosen_calls


@dataclass(frozen=True)
class Offload(Pass):
    """Keeps each block's activations in pinned host memory, and fetches them ahead of its backward pass.

    `blocks` limits it to some classes or path globs. Of a recomputed block, only the input is moved.
    """

    blocks: Sequence[Selector] | None = None
    needs: ClassVar = ("groups",)
    precedes: ClassVar = ("stages",)
    # Those put other nodes in the place of some calls.
    follows: ClassVar = ("fused loss", "experts", "tensor", "context")

    def __post_init__(self) -> None:
        if self.blocks is not None:
            object.__setattr__(self, "blocks", as_selectors("blocks", self.blocks))

    def run(self, ir: IR) -> None:
        calls = [node for node in chosen_calls(ir, self.blocks) if ir.info(node).context.grad]
        for node in calls:
            ir.offload(node)
        if ir.target.device == "cpu":
            ir.note("Offload moves nothing on a CPU, whose memory is the host's.")
        else:
            ir.note(f"Offload: {len(calls)} block(s) keep their activations on the host.")
