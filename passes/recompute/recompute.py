from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import ClassVar

from torch import fx

from stagecut.compiler import IR, Pass, Selector, as_selectors, require_choice
from stagecut.passes.compile_blocks import Compiled, chosen_calls, compilable_calls
from stagecut.passes.recompute import min_cut


@dataclass(frozen=True)
class Recompute(Pass):
    """Drops the activations of each block, and computes them again in the backward pass.

    `blocks` limits it to some classes or path globs. With `selective`, the results of matrix products
    and random draws are kept, and a min-cut chooses what else to keep.
    """

    blocks: Sequence[Selector] | None = None
    selective: bool = False
    _compiled: Compiled = field(init=False, repr=False, compare=False)
    needs: ClassVar = ("groups",)
    precedes: ClassVar = ("stages", "compiled")

    def __post_init__(self) -> None:
        require_choice("selective", self.selective, (False, True))
        if self.blocks is not None:
            object.__setattr__(self, "blocks", as_selectors("blocks", self.blocks))
        object.__setattr__(self, "_compiled", Compiled(backend=min_cut.backend))
        object.__setattr__(self, "gives", ("compiled",) if self.selective else ())

    def run(self, ir: IR) -> None:
        calls = [node for node in chosen_calls(ir, self.blocks) if ir.info(node).context.grad]
        if not self.selective:
            for node in calls:
                ir.recompute(node)
            ir.note(f"Recompute: {len(calls)} block(s) run again in the backward pass.")
            return
        estimates: dict[int, tuple[int, int] | None] = {}
        for node in compilable_calls(ir, calls):
            self._compiled.wrap(ir, node, "selective recomputation")
            if not ir.pinned:
                _update_cost(ir, node, estimates)
        ir.note(f"Recompute: {len(calls)} block(s) keep only what a min-cut chooses.")


def _update_cost(ir: IR, node: fx.Node, estimates: dict[int, tuple[int, int] | None]) -> None:
    call, cost = ir.info(node).call, ir.info(node).cost
    if call is None or not cost.saved_bytes:
        return
    key = id(call.body)  # Alike calls share their body.
    if key not in estimates:
        try:
            estimates[key] = min_cut.estimate(*ir.weightless(node))
        except Exception as error:
            estimates[key] = None
            kind = ir.info(node).origin.module_class.__name__
            ir.note(
                f"Recompute could not estimate what {kind} keeps ({type(error).__name__}), and counts all."
            )
    if sizes := estimates[key]:
        extra = ir.machine.elementwise(sizes[1])
        ir.set_cost(node, saved_bytes=sizes[0], input_grad=cost.input_grad + extra)
