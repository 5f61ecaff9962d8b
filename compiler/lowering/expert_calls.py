"""Confirms MoE layers from how they are called, and counts only the experts that a token visits."""

from collections.abc import Sequence
from typing import Any

import torch

from stagecut.compiler.graph.nodes import Cost, info, specs
from stagecut.compiler.lowering.frames import Frame
from stagecut.compiler.lowering.trace import Trace, real_tensors
from stagecut.compiler.model.moe import called_side_by_side, experts_per_token, is_row_counts, routed_rows
from stagecut.compiler.model.moe_shares import takes_equal_shares
from stagecut.compiler.model.placement import ExpertLayer
from stagecut.compiler.model.skeleton import Skeleton
from stagecut.compiler.structure import flatten, unflatten


def routed_call(
    skeleton: Skeleton, path: str, inputs: Sequence[torch.Tensor]
) -> tuple[ExpertLayer, int] | None:
    for layer in skeleton.expert_candidates.get(path, ()):
        if layer.kind in ("fused", "routed") and (rows := routed_rows(layer, inputs)):
            return layer, rows
    return None


def routed_cost(trace: Trace, layer: ExpertLayer, rows: int, frame: Frame) -> Cost:
    weights = [trace.fake_model.state[name] for name in layer.parameters]
    tokens = frame.inputs[0]
    per_expert = sum(weight.numel() for weight in weights) / layer.count
    flops, width = 2.0 * rows * per_expert, max(1, tokens.shape[-1])
    dtype, hidden = frame.context.autocast or weights[0].dtype, per_expert / width
    # The layer's matrices count as one, and every expert's rows are in one kernel.
    products = trace.observer.machine.matmul(rows / layer.count, width, hidden, dtype, layer.count)
    # Each row keeps its input, its output and about one value for each hidden unit of each matrix. Sorting,
    # activating and weighting the rows writes as much.
    saved = rows * (2 * width + 4 / 3 * hidden) * tokens.element_size()
    traffic = trace.observer.machine.elementwise(saved)
    if not frame.context.grad:
        return Cost(products + traffic, model_flops=flops)
    trains = any(weight.requires_grad for weight in weights)
    backward = products + 1.5 * traffic, products * trains
    return Cost(products + traffic, *backward, saved, model_flops=flops * (2 + trains))


def with_even_counts(trace: Trace, frame: Frame, args: Any, kwargs: Any) -> tuple[Any, Any]:
    """For a run on made-up values: a tensor of each expert's rows must add up to the rows that there are."""
    for layer in trace.fake_model.skeleton.expert_candidates.get(frame.origin.path, ()):
        if layer.kind == "grouped" and len(frame.inputs) == 2 and is_row_counts(layer, frame.inputs[1]):
            rows, counts = frame.inputs
            with trace.paused(), real_tensors():
                even = (len(rows) + torch.arange(layer.count, dtype=counts.dtype)) // layer.count
            return unflatten(flatten((args, kwargs))[1], [rows, even])  # type: ignore[no-any-return]
    return args, kwargs


def confirm_grouped(trace: Trace, frame: Frame, arguments: Sequence[Any]) -> ExpertLayer | None:
    """The layer, if this finished call gave it rows that are each for one expert."""
    skeleton, rows = trace.fake_model.skeleton, arguments[0] if arguments else None
    for layer in (
        skeleton.expert_candidates.get(frame.origin.path, ()) if isinstance(rows, torch.Tensor) else ()
    ):
        if layer.kind == "embedded":
            # Indices that are known without the weights were not chosen by a router.
            fits = len(arguments) == 1 and trace.expression(frame.inputs[0]) is None
        elif layer.kind != "grouped":
            fits = False
        elif len(arguments) == 2:
            fits = frame.inputs[0].ndim == 2 and is_row_counts(layer, arguments[1])
        else:
            is_plain = len(arguments) == 1 and bool(skeleton.routers[layer.path]) and not frame.opaque
            fits = is_plain and takes_equal_shares(frame.graph, layer.count)
        if fits:
            return layer
    return None


def confirm_looped(trace: Trace, frame: Frame, cost: Cost) -> tuple[ExpertLayer | None, Cost]:
    for layer in trace.fake_model.skeleton.expert_candidates.get(frame.origin.path, ()):
        if layer.kind != "looped" or not frame.inputs:
            continue
        members = [node for node in frame.graph.find_nodes(op="call_module") if node.target in layer.members]
        # Code that writes results back over its tokens looks like a stack, so the name may decide.
        named = "expert" in layer.path.rpartition(".")[2].lower()
        is_told = named and not all(tensor.is_floating_point() for tensor in frame.inputs)
        if not (trace.fake_model.skeleton.routers[layer.path] or is_told):
            continue
        if not (members or frame.opaque) or not (named or called_side_by_side(layer, frame.graph)):
            continue
        if frame.opaque or any(spec.dynamic for node in members for spec in specs(node)):
            tokens = frame.inputs[0].numel() // max(1, frame.inputs[0].shape[-1])
            guessed = sum((info(node).cost for node in members), Cost())
            cost += guessed * -1 + routed_cost(trace, layer, tokens * experts_per_token(frame.graph), frame)
        return layer, cost
    return None, cost
