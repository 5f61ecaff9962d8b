"""Recognises MoE layers by their structure."""

from collections.abc import Mapping, Sequence

import torch
from torch import fx, nn

from stagecut.compiler.nodes import is_under, join_path
from stagecut.compiler.placement import ExpertLayer

_LISTS = (nn.ModuleList, nn.ModuleDict)


def expert_candidates(
    modules: Mapping[str, nn.Module], names: Mapping[int, str]
) -> dict[str, list[ExpertLayer]]:
    """What may be experts, by the path of the module that would use them. Lowering confirms each."""
    found: dict[str, list[ExpertLayer]] = {}

    def add(path: str, kind: str, count: int, caller: str, members: tuple[str, ...] = ()) -> None:
        parameters = tuple(names[id(parameter)] for parameter in modules[path].parameters())
        layer = ExpertLayer(path, kind, count, caller, parameters, members)  # type: ignore[arg-type]
        found.setdefault(caller, []).append(layer)

    for path, module in modules.items():
        if count := _stacked_count(module):
            add(path, "fused", count, path)
        elif isinstance(module, _LISTS) and path and _members_alike(module):
            members = tuple(join_path(path, name) for name in module._modules)
            parent = path.rpartition(".")[0]
            if not all(member in modules for member in members) or parent not in modules:
                continue
            if type(module).forward is not nn.Module.forward:
                add(path, "routed", len(members), path, members)
                add(path, "looped", len(members), path, members)
                continue
            if len(list(modules[parent].parameters())) == len(list(module.parameters())):
                add(parent, "routed", len(members), parent, members)
            add(path, "looped", len(members), parent, members)
    return found


def _stacked_count(module: nn.Module) -> int:
    own = [parameter for parameter in module._parameters.values() if parameter is not None]
    if not any(parameter.ndim == 3 for parameter in own) or len(own) != len(list(module.parameters())):
        return 0
    counts = {parameter.shape[0] if parameter.ndim else 0 for parameter in own}
    return counts.pop() if len(counts) == 1 and min(counts) > 1 else 0


def _members_alike(container: nn.Module) -> bool:
    members = list(container.children())
    if len(members) < 2 or len(members) != len(container._modules):
        return False
    shapes = [parameter.shape for parameter in members[0].parameters()]
    return bool(shapes) and all(
        type(member) is type(members[0]) and [each.shape for each in member.parameters()] == shapes
        for member in members[1:]
    )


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
