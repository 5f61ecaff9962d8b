"""Counts the tokens that each expert gets, and steers routers that have a bias by those counts."""

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor, fx, nn

from stagecut.compiler import IR, Pass, StagecutError, is_under, specs, tensor_inputs

_PREFIX = "expert_load/"
#: The inputs that hold tokens, each with the place of its mask. A decoder may make its own from the labels.
_STREAMS = {
    "input_ids": 1,
    "inputs_embeds": 1,
    "decoder_input_ids": 2,
    "decoder_inputs_embeds": 2,
    "labels": 2,
}
_MASKS = ("", "attention_mask", "decoder_attention_mask")


@dataclass(frozen=True)
class ExpertLoad(Pass):
    """Reports how often each expert was chosen in a step, as `pipe.metrics["expert_load/PATH"]`.

    Padding is left out where the batch has a mask for the layer's tokens. With `bias_rate`, each training
    step then raises the router's bias by that much for the experts with less than the mean load, and lowers
    it for those with more.
    """

    bias_rate: float = 0.0
    gives: ClassVar = ("load",)
    precedes: ClassVar = ("load", "experts", "tensor", "context", "compiled", "stages")

    def __post_init__(self) -> None:
        rate = self.bias_rate
        if isinstance(rate, bool) or not isinstance(rate, int | float) or not 0 <= rate < math.inf:
            raise StagecutError(f"bias_rate={rate!r} is not valid. Use a small number, such as 0.001.")

    def run(self, ir: IR) -> None:
        if not ir.experts:
            if ir.pinned:
                return
            raise StagecutError("the model has no MoE layer. Remove ExpertLoad.")
        with ir.opened(sorted({path.rpartition(".")[0] for path in ir.experts} - {""})):
            calls = [node for node in ir.graph.find_nodes(op="call_module") if node.target in ir.experts]
            masks = _masks(ir.graph)
            counted = {str(node.target) for node in calls if _count(ir, node, masks[node])}
        if missed := [path for path in ir.experts if path not in counted]:
            raise StagecutError(
                f"it cannot see which experts of {missed[0]} are chosen. It needs a call of them with "
                "expert indices or counts, in a block that can be opened. Remove ExpertLoad."
            )
        ir.note(f"ExpertLoad: pipe.metrics has the load of {len(counted)} MoE layer(s).")
        if self.bias_rate:
            biases = {path: _bias_of(ir, path) for path in ir.experts}
            ir.after_step(functools.partial(_balance, biases, self.bias_rate))
            ir.note(
                f"ExpertLoad: each training step moves {len(biases)} router bias(es), such as "
                f"{next(iter(biases.values()))}, by {self.bias_rate:g}."
            )


def _masks(graph: fx.Graph) -> dict[fx.Node, fx.Node | None]:
    """For each node, the batch's mask for the tokens that it comes from: a decoder's, or else the text's."""
    inputs = {node.target: node for node in graph.find_nodes(op="placeholder")}
    streams: dict[fx.Node, int] = {}
    for node in graph.nodes:
        own = _STREAMS.get(node.target, 0) if node.op == "placeholder" else 0
        streams[node] = max([own, *(streams[each] for each in node.all_input_nodes)])
    return {node: inputs.get(_MASKS[stream]) for node, stream in streams.items()}


def _fits(mask: fx.Node, shape: tuple[int, ...]) -> bool:
    """Whether a tensor of this shape starts with the mask's rows and positions, perhaps flattened."""
    (spec,) = specs(mask)
    is_usual = len(spec.shape) == 2 and not spec.dtype.is_floating_point
    return is_usual and (shape[:2] == tuple(spec.shape) or shape[0] == math.prod(spec.shape))


def _count(ir: IR, call: fx.Node, mask: fx.Node | None) -> bool:
    layer = ir.experts[str(call.target)]
    integers = [each for each in tensor_inputs(call) if not specs(each)[0].dtype.is_floating_point]
    if len(integers) != 1 or layer.kind == "looped":
        return False
    load, floats = integers[0], [each for each in tensor_inputs(call) if each not in integers]
    shape = tuple(specs(load)[0].shape)
    is_one_hot = bool(floats) and len(shape) > max(2, len(specs(floats[-1])[0].shape))
    has_tokens = is_one_hot or layer.kind != "grouped"
    if mask and not (has_tokens and _fits(mask, shape)):
        ir.note(f"ExpertLoad: the load of {layer.path} includes padding, as {mask.target} does not fit it.")
        mask = None
    with ir.graph.inserting_before(call):
        if is_one_hot:
            load = ir.graph.call_function(count_one_hot, (load, mask))
        elif has_tokens:
            load = ir.graph.call_function(count_choices, (load, layer.count, mask))
        ir.report(_PREFIX + layer.path, load, summed=True)
    return True


def count_choices(indices: Tensor, experts: int, mask: Tensor | None) -> Tensor:
    """The index `experts` marks a dropped token. `bincount` would wait for the GPU."""
    choices = _without_padding(indices.long(), mask, experts).flatten()
    return choices.new_zeros(experts + 1).scatter_add(0, choices, torch.ones_like(choices))[:experts]


def count_one_hot(chosen: Tensor, mask: Tensor | None) -> Tensor:
    return (_without_padding(chosen, mask, 0) != 0).reshape(-1, chosen.size(-1)).sum(0)


def _without_padding(values: Tensor, mask: Tensor | None, filler: int) -> Tensor:
    if mask is None:
        return values
    return values.reshape(mask.numel(), -1).masked_fill(mask.reshape(-1, 1) == 0, filler)


def _bias_of(ir: IR, path: str) -> str:
    """The one buffer beside the experts that is called a bias, and has a number for each of them."""
    parent, count = path.rpartition(".")[0], ir.experts[path].count
    found = {
        name: buffer
        for name, buffer in ir.modules[parent].named_buffers(parent)
        if "bias" in name.rpartition(".")[2] and buffer.numel() == count and not is_under(name, path)
    }
    if len(found) != 1:
        raise StagecutError(
            f"bias_rate= needs one buffer beside {path} with 'bias' in its name and {count} elements, and "
            f"there are {len(found)}. Leave it out, and balance this model with its auxiliary loss."
        )
    ((name, buffer),) = found.items()
    if buffer.dtype not in (torch.float32, torch.float64):
        raise StagecutError(
            f"{name} is {buffer.dtype}, which would round its small steps away. Build the model in fp32 and "
            "pass precision='bf16', or make that buffer fp32."
        )
    return name


def _balance(biases: Mapping[str, str], rate: float, model: nn.Module, metrics: Mapping[str, Tensor]) -> None:
    for path, name in biases.items():
        if (load := metrics.get(_PREFIX + path)) is not None:
            bias = model.get_buffer(name)
            bias.add_((load.sum() - len(load) * load).sign().view_as(bias), alpha=rate)
