"""A pass that changes no result, and makes every block and every layer in it run as its graph."""

import torch
import torch.nn.functional as F

from stagecut.passes import BlockGrouping, FuseKernels, LeafFusion, StageAssignment


def touch_products(ir):
    with ir.opened([f"{path}.*" for path in ir.repeated_blocks()]):
        for node in [*ir.find(F.linear), *ir.find(torch.addmm)]:
            with ir.graph.inserting_before(node):
                at = 0 if node.target is F.linear else 1
                node.update_arg(at, ir.graph.call_method("contiguous", (node.args[at],)))


def rewriting_passes(*later, stages=2):
    return [LeafFusion(), BlockGrouping(), FuseKernels(), touch_products, *later, StageAssignment(stages)]
