"""Turns a step's seconds into tokens per second and model FLOP utilisation."""

import math
from collections import Counter

import torch

from stagecut.compiler.graph.nodes import info, specs
from stagecut.compiler.ir.ir import IR
from stagecut.compiler.model.axes import MeshShape


def tokens_in(ir: IR) -> int:
    """Those of a microbatch: its `input_ids`, else its first integers in rows and columns, else its rows."""
    inputs = {node.name: specs(node)[0] for node in ir.lowered.graph.find_nodes(op="placeholder")}
    if "input_ids" in inputs:
        return math.prod(inputs["input_ids"].shape)
    shapes = [each.shape for each in inputs.values() if not each.dtype.is_floating_point]
    rows = next((each.shape[0] for each in inputs.values() if each.shape), 1)
    return next((math.prod(shape) for shape in shapes if len(shape) == 2), rows)


def throughput(ir: IR, mesh: MeshShape, microbatches: int, seconds: float) -> dict[str, float]:
    """Utilisation counts the untouched model's products once, against the peak for its weights' dtype."""
    rate = microbatches * mesh.replicas / seconds
    flops = sum(info(node).cost.model_flops for node in ir.lowered.graph.nodes)
    sizes: Counter[torch.dtype] = Counter({torch.float32: 0})
    for layout in ir.layouts.values():
        sizes[layout.compute_dtype] += math.prod(layout.shape)
    peak = ir.machine.peak_for(sizes.most_common(1)[0][0]) * mesh.stages * mesh.ranks_per_stage
    return {"tokens_per_second": rate * tokens_in(ir), "mfu": rate * flops / peak}
