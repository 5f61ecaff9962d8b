"""The model as it was before passes replaced its modules, which is what pretrained weights describe."""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import nn

from stagecut.compiler.graph.nodes import join_path
from stagecut.compiler.private.modules import buffers_of, non_persistent_of, parameters_of
from stagecut.runtime.weights.meta_model import MetaModel
from stagecut.runtime.weights.source import Checkpoint


class Move(NamedTuple):
    """A tensor's names before and after the passes. A tied one has several."""

    before: list[str]
    after: list[str]


class Original:
    def __init__(self, model: nn.Module) -> None:
        #: A copy without weights.
        self.model = MetaModel(model).root
        self._tensors = _saved_tensors(model)

    def moves(self, changed: nn.Module) -> list[Move]:
        """The tensors that both models have under different names, as when a layer is wrapped."""
        moves = {id(tensor): Move([], []) for tensor in self._tensors.values()}
        for name, tensor in self._tensors.items():
            moves[id(tensor)].before.append(name)
        for name, tensor in _saved_tensors(changed).items():
            if id(tensor) in moves:
                moves[id(tensor)].after.append(name)
        return [move for move in moves.values() if move.after and move.after != move.before]

    def differences(self, changed: nn.Module) -> list[str]:
        """The names that only one of the two models has, or that differ in shape."""
        before = {name: tensor.shape for name, tensor in self._tensors.items()}
        after = {name: tensor.shape for name, tensor in _saved_tensors(changed).items()}
        return [name for name in after | before if before.get(name) != after.get(name)]


def follow_moves(current: Checkpoint, former: Checkpoint, moves: list[Move]) -> Checkpoint:
    """`current` and `former` are the same files, as the changed and the original model see them."""
    if all(any(name in current.tensors for name in move.after) for move in moves):
        return current  # The changed model wrote them.
    # A new tensor that took a moved one's name must not get its values too.
    vacated = {name for move in moves for name in move.before if name in former.tensors}
    tensors = {name: each for name, each in current.tensors.items() if name not in vacated}
    broken = dict(current.broken)
    for move in moves:
        copies = [former.tensors[name] for name in move.before if name in former.tensors]
        tensors.update(zip(move.after, copies, strict=False))
        if move.before[0] in former.broken:
            broken[move.after[0]] = former.broken[move.before[0]]
    return replace(current, tensors=tensors, broken=broken)


def _saved_tensors(model: nn.Module) -> dict[str, torch.Tensor]:
    return {
        join_path(path, key): tensor
        for path, module in model.named_modules(remove_duplicate=False)
        for key, tensor in (*parameters_of(module).items(), *buffers_of(module).items())
        if tensor is not None and key not in non_persistent_of(module)
    }
