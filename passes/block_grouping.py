from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from stagecut.compiler import IR, Pass, Selector, StagecutError, ancestors, as_selectors


@dataclass(frozen=True)
class BlockGrouping(Pass):
    """Folds each repeated block into one node, so that no cut falls inside one.

    `blocks` names classes or path globs to use in place of the detected ones.
    """

    blocks: Sequence[Selector] | None = None
    gives: ClassVar = ("groups",)
    precedes: ClassVar = ("stages",)

    def __post_init__(self) -> None:
        if self.blocks is not None:
            object.__setattr__(self, "blocks", as_selectors("blocks", self.blocks))

    def run(self, ir: IR) -> None:
        blocks = set(ir.repeated_blocks()) if self.blocks is None else ir.select(self.blocks)
        around = ancestors(blocks) - blocks
        ir.open_where(lambda node: node.target in around)
        ir.fold(blocks)
        for node in ir.graph.find_nodes(op="call_module"):
            details = ir.info(node)
            if node.target in blocks:
                details.block = True
            elif node.target in around and self.blocks is not None:
                raise StagecutError(
                    f"blocks= selects modules inside {node.target or 'the model'}, which cannot be opened: "
                    f"{details.leaf or ir.why_closed(node)}. Select that module instead."
                )
