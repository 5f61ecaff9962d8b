"""Puts the token exchange around one layer's experts."""

from collections.abc import Callable, Iterator
from typing import Any

from torch import nn

from stagecut.compiler.model.overrides import ForwardOverride
from stagecut.compiler.model.placement import ExpertLayer
from stagecut.runtime.experts.alternatives import Alternatives
from stagecut.runtime.experts.dispatch import TokenExchange
from stagecut.runtime.experts.grouped import GroupExchange
from stagecut.runtime.experts.local import LocalExperts
from stagecut.runtime.experts.rounds import Rounds
from stagecut.runtime.job.mesh import Mesh


def distribute_experts(model: nn.Module, layer: ExpertLayer, mesh: Mesh) -> None:
    """Makes the layer use the experts of the whole expert group. It reads only this rank's weights.

    The ranks of the group must run the layer equally often, and all or none of them its backward.
    """
    assert mesh.expert_group is not None, "experts are distributed only at an expert degree above 1"
    rounds = _shared_rounds(model) or Rounds(mesh.expert_group, mesh.device)
    caller = model.get_submodule(layer.caller)
    if layer.kind != "looped":
        local = LocalExperts(model, layer, mesh.expert_rank)
        exchange = TokenExchange if layer.kind in ("fused", "routed") else GroupExchange
        ForwardOverride(caller, exchange(layer, local, rounds))
        if layer.chooser is not None:
            _alternatives_of(model.get_submodule(layer.chooser), rounds, mesh).add(caller)
        return
    share = layer.count // layer.degree
    for index, path in enumerate(layer.members):
        rounds.add_member(model.get_submodule(path), path, owner=index // share)
    if rounds not in _replacements(caller):
        ForwardOverride(caller, rounds)


def _alternatives_of(chooser: nn.Module, rounds: Rounds, mesh: Mesh) -> Alternatives:
    found = next((each for each in _replacements(chooser) if isinstance(each, Alternatives)), None)
    if found is None:
        found = Alternatives(rounds, mesh.device)
        ForwardOverride(chooser, found)
    return found


def _shared_rounds(model: nn.Module) -> Rounds | None:
    """All layers of a model talk on one group, so they share the state of that talk."""
    for module in model.modules():
        for replacement in _replacements(module):
            if isinstance(replacement, Rounds):
                return replacement
            if isinstance(replacement, TokenExchange | GroupExchange):
                return replacement.rounds
    return None


def _replacements(module: nn.Module) -> Iterator[Callable[..., Any]]:
    forward = module.__dict__.get("forward")
    while isinstance(forward, ForwardOverride):
        yield forward.replacement
        forward = forward.shadowed
