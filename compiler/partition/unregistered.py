"""Refuses tensors that act as weights without being parameters, where the layout would not keep them so."""

from collections import defaultdict

from stagecut.compiler.errors import StagecutError
from stagecut.compiler.graph.nodes import info, specs
from stagecut.compiler.ir.ir import IR
from stagecut.compiler.partition.pieces import Piece


def refuse_parted_views(ir: IR) -> None:
    """A tensor such as `weight.detach()` follows the weight only while that keeps its memory."""
    skeleton = ir.setting.skeleton
    for line in ir.lowered.script.lines:
        for tensor in (role.outside for role in line.inputs if role.outside is not None):
            if (name := skeleton.weight_parted_from(tensor)) and skeleton.is_trainable(name):
                raise StagecutError(
                    f"The model holds a view of {name} ({line.site[1]}), which this layout, device or "
                    "precision cannot keep on the same memory. Take the view from the parameter in `forward`."
                )


def refuse_parted_gradients(ir: IR, pieces: list[Piece], is_replicated: bool) -> None:
    """Only the gradients of parameters are summed over ranks."""
    trained = ir.lowered.script.trained_tensors
    stages: dict[str, set[int]] = defaultdict(set)
    for piece in pieces if trained else ():
        for node in piece.nodes:
            for name in trained.keys() & info(node).effects.reads:
                if any(each.requires_grad for each in specs(node)):
                    stages[name].add(ir.piece_stages[piece.index])
    for name, users in stages.items():
        if len(users) > 1 or is_replicated:
            raise StagecutError(
                f"A tensor that is no parameter requires a gradient ({trained[name]}), and each of several "
                "ranks would get a part of it. Make it an nn.Parameter of the model."
            )
