from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from torch import fx

from stagecut.compiler import IR, Pass, Selector, ancestors, as_selectors, has_hooks


@dataclass(frozen=True)
class LeafFusion(Pass):
    """Opens the model down to its leaves: calls that run the module's own forward and are never cut.

    By default those are the parts of each block (norm, attention, MLP), and elsewhere the modules
    that call no others. `leaves` adds classes or path globs that stay whole.
    """

    leaves: Sequence[Selector] = ()
    gives: ClassVar = ("leaves",)
    precedes: ClassVar = ("groups", "stages")

    def __post_init__(self) -> None:
        object.__setattr__(self, "leaves", as_selectors("leaves", self.leaves))

    def run(self, ir: IR) -> None:
        chosen = ir.select(self.leaves)
        ir.leaves.update(dict.fromkeys(chosen, "LeafFusion(leaves=) keeps it whole"))
        blocks = set(ir.repeated_blocks())
        around_blocks = ancestors(blocks)
        routing = {layer.caller for layer in ir.experts.values()}

        def should_open(node: fx.Node) -> bool:
            details = ir.info(node)
            if node.target in chosen:
                details.leaf = ir.leaves[str(node.target)]
                return False
            if node.target in blocks or node.target in around_blocks:
                return True
            module = ir.modules[str(node.target)]
            in_block = any(scope.target in blocks for scope in details.scopes)
            # A hook may have effects that no graph shows.
            if in_block or node.target in routing or has_hooks(module):
                return False
            return details.call is not None and bool(details.call.body.find_nodes(op="call_module"))

        ir.fold(chosen)
        ir.open_where(should_open)
