"""`torch.autograd.grad` inside a forward pass, as in a gradient penalty."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from stagecut.compiler.graph.nodes import specs
from stagecut.compiler.lowering.frames import Frame
from stagecut.compiler.lowering.trace import Trace
from stagecut.compiler.structure import tensors_in


def gradients_in_forward(
    trace: Trace, source: str, outputs: Any, inputs: Any, *rest: Any, **options: Any
) -> tuple[torch.Tensor, ...]:
    """Results of the right shapes. All that lies between `inputs` and `outputs` must run as one call."""
    ends, starts = tensors_in(outputs), tensors_in(inputs)
    reason = f"it calls autograd.grad ({source})"
    trace.frame.give_up(reason)
    trace.frame.guesses += 1
    for tensor in tensors_in((ends, starts, rest, options)):
        trace.node_for(tensor)
    if _comes_from_outside(trace, ends, starts):
        for frame in trace.frames():
            if frame.parent is None:
                trace.scribe.lessons.whole.setdefault("", reason)
                break
            frame.give_up(reason)
            if all(_belongs_to(trace, each, frame) for each in starts):
                break
    rows = tensors_in(options.get("grad_outputs"))[0].shape[:1] if options.get("is_grads_batched") else ()
    results = tuple(
        trace.fresh(each.expand(*rows, *each.shape).contiguous(), bool(options.get("create_graph")))
        for each in starts
    )
    for tensor in results:
        trace.bind(tensor, trace.node_for(starts[0]))
    return results


def _comes_from_outside(trace: Trace, ends: Sequence[torch.Tensor], starts: Sequence[torch.Tensor]) -> bool:
    """Whether a gradient may pass through an argument of this call on its way."""
    pending = list(map(trace.node_for, ends))
    seen: set[fx.Node] = set(map(trace.node_for, starts))
    while pending:
        if (node := pending.pop()) not in seen:
            seen.add(node)
            if node.op == "placeholder" and specs(node)[0].requires_grad:
                return True
            pending += node.all_input_nodes
    return False


def _belongs_to(trace: Trace, tensor: torch.Tensor, frame: Frame) -> bool:
    if name := trace.fake_model.names.get(id(tensor)):
        return name in trace.fake_model.skeleton.parameters_under(frame.origin.path)
    node = trace.tracked(tensor).nodes.get(frame)
    return node is not None and node.op != "placeholder"
