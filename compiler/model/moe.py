"""Recognises MoE layers by their structure."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import fx, nn

from stagecut.compiler.graph.nodes import info, is_under, join_path, specs
from stagecut.compiler.model.placement import ExpertKind, ExpertLayer
from stagecut.compiler.private.modules import buffers_of, children_of, parameters_of

_LISTS = (nn.ModuleList, nn.ModuleDict)
_Weights = Iterable[nn.Parameter]
#: The names of attributes that hold the number of experts, and the number that one token chooses.
COUNTS_EXPERTS = re.compile(r"experts$|(^|_)(n|num)_expert$|experts?_(count|num)$", re.IGNORECASE)
COUNTS_CHOICES = re.compile(r"top_?k|^_?k$|per_tok|(active|selected)_experts$", re.IGNORECASE)


def expert_candidates(
    modules: Mapping[str, nn.Module], names: Mapping[int, str]
) -> dict[str, list[ExpertLayer]]:
    """What may be experts, by the path of the module that would use them. Lowering confirms each."""
    found: dict[str, list[ExpertLayer]] = {}

    def add(path: str, kind: ExpertKind, count: int, caller: str, weights: _Weights, *members: str) -> None:
        parameters = tuple(names[id(weight)] for weight in weights)
        found.setdefault(caller, []).append(ExpertLayer(path, kind, count, caller, parameters, members))

    for path, module in modules.items():
        parent = path.rpartition(".")[0]
        if stacked := _stacked_weights(module):
            add(path, "fused", len(stacked[0]), path, stacked)
            add(path, "grouped", len(stacked[0]), path, stacked)
        elif count := _joined_count(module):
            add(path, "fused", count, path, module.parameters())
        elif isinstance(module, nn.Embedding) and path and _is_expert_table(module, modules[parent]):
            add(path, "embedded", module.num_embeddings, path, module.parameters())
        elif isinstance(module, _LISTS) and path:
            members = [join_path(path, name) for name in _alike_members(module)]
            if not members or not all(member in modules for member in members) or parent not in modules:
                continue
            weights, count = list(module.parameters()), len(members)
            if type(module).forward is not nn.Module.forward:
                add(path, "routed", count, path, weights, *members)
                add(path, "looped", count, path, weights, *members)
                continue
            if len(list(modules[parent].parameters())) == len(weights):
                add(parent, "routed", count, parent, weights, *members)
            add(path, "looped", count, parent, weights, *members)
    return found


def whole_numbers(module: nn.Module) -> dict[str, int]:
    return {name: value for name, value in vars(module).items() if type(value) is int}


def _stated_counts(module: nn.Module) -> set[int]:
    numbers = whole_numbers(module).items()
    return {
        value
        for name, value in numbers
        if value > 1 and COUNTS_EXPERTS.search(name) and not COUNTS_CHOICES.search(name)
    }


def _stacked_weights(module: nn.Module) -> list[nn.Parameter]:
    """Its weights of shape [experts, ...]. A child may have more, and weights that all experts share."""
    own = [weight for weight in parameters_of(module).values() if weight is not None]
    if not any(weight.ndim == 3 for weight in own) or len({weight.shape[:1] for weight in own}) > 1:
        return []
    count, stacked = len(own[0]), list(own)
    is_also_a_width = any(count in weight.shape[1:] for weight in own)
    for child in list(module.modules())[1:]:
        weights = list(child.parameters(recurse=False))
        per_expert = [weight for weight in weights if weight.shape[:1] == (count,)]
        unclear = isinstance(child, nn.Linear) or (is_also_a_width and any(w.ndim == 1 for w in per_expert))
        # A layer with buffers, such as BatchNorm, may mix the tokens that it is given.
        if (per_expert and unclear) or (weights and buffers_of(child)):
            return []
        stacked += per_expert
    return stacked if count > 1 else []


def _joined_count(module: nn.Module) -> int:
    """The number of experts, if each weight is their matrices one below the other: [experts x width, ...]."""
    counts = _stated_counts(module)
    if len(counts) != 1 or any(isinstance(each, nn.Linear | nn.Embedding) for each in module.modules()):
        return 0
    count, shapes = counts.pop(), {weight.shape for weight in module.parameters()}
    if len(shapes) != 1 or len(shape := shapes.pop()) != 2 or shape[0] == shape[1]:
        return 0
    return count if any(shape[0] == count * width for width in whole_numbers(module).values()) else 0


def _is_expert_table(table: nn.Embedding, parent: nn.Module) -> bool:
    is_plain = table.padding_idx is table.max_norm is None and not (table.sparse or table.scale_grad_by_freq)
    return type(table) is nn.Embedding and is_plain and table.num_embeddings in _stated_counts(parent)


def _alike_members(container: nn.Module) -> list[str]:
    """The names of its members, if they are alike. Dropout that follows them is no member."""
    members = dict(container.named_children())
    if len(members) != len(children_of(container)):
        return []
    while members and isinstance(next(reversed(members.values())), nn.Dropout):
        members.popitem()
    forms = {(type(each), *(weight.shape for weight in each.parameters())) for each in members.values()}
    return list(members) if len(members) > 1 and len(forms) == 1 and len(forms.pop()) > 1 else []


def is_row_counts(layer: ExpertLayer, value: Any) -> bool:
    """Whether an argument can say how many rows each expert gets."""
    if isinstance(value, torch.Tensor):
        return value.shape == (layer.count,) and value.dtype in (torch.int32, torch.int64)
    return isinstance(value, list | tuple) and [*map(type, value)] == [int] * layer.count


def routed_rows(layer: ExpertLayer, tensors: Sequence[torch.Tensor]) -> int:
    """The token-expert pairs in a call with (tokens, indices, weights), or 0 for any other call."""
    if len(tensors) != 3 or not tensors[0].is_floating_point() or tensors[0].ndim < 2:
        return 0
    indices, weights = sorted(tensors[1:], key=torch.is_floating_point)
    if indices.is_floating_point() or not weights.is_floating_point():
        return 0
    fits = indices.shape in (weights.shape, (*weights.shape, layer.count))
    return weights.numel() if fits and weights.ndim == 2 else 0


def router_parameters(layer: ExpertLayer, modules: Mapping[str, nn.Module]) -> list[str]:
    """The nearest weights beside the experts that give one score for each of them."""
    if layer.kind == "embedded":
        return []  # Tables are for so many experts that no weight scores each one.
    around = layer.path
    for _ in range(2):
        around = around.rpartition(".")[0]
        found = []
        for path, module in _beside(modules.get(around), around, layer.path):
            own = dict(module.named_parameters(path, recurse=False))
            axes = (
                (0,) if isinstance(module, nn.Linear) else () if isinstance(module, nn.Embedding) else (0, 1)
            )
            if any(
                each.ndim == 2 and each.shape[axis] == layer.count for each in own.values() for axis in axes
            ):
                found += [name for name, each in own.items() if layer.count in each.shape]
        if found or not around or len(list(modules[around].parameters())) > len(layer.parameters):
            return found
    return []


def _beside(module: nn.Module | None, path: str, experts: str, depth: int = 2) -> list[tuple[str, nn.Module]]:
    if module is None or is_under(path, experts) or depth < 0:
        return []
    children = [(join_path(path, name), child) for name, child in module.named_children()]
    return [(path, module)] + [
        each for name, child in children for each in _beside(child, name, experts, depth - 1)
    ]


def called_side_by_side(layer: ExpertLayer, body: fx.Graph) -> bool:
    """Whether no member's output feeds another member, as it would in a stack of layers."""
    downstream: set[fx.Node] = set()
    for node in body.nodes:
        fed = any(source in downstream for source in node.all_input_nodes)
        is_member = node.op == "call_module" and node.target in layer.members
        if fed and is_member:
            return False
        if fed or is_member:
            downstream.add(node)
    return True


def experts_per_token(body: fx.Graph) -> int:
    for node in body.nodes:
        call = info(node).call
        if getattr(node.target, "__name__", node.target) == "topk":
            return specs(node)[0].shape[-1]
        if call and (inside := experts_per_token(call.body)) > 1:
            return inside
    return 1
