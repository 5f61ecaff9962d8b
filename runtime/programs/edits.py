"""Notices modules, parameters and hooks that are replaced, added or removed between steps."""

import operator
from collections.abc import Container, Hashable
from itertools import chain, compress, repeat
from typing import Any

import torch
from torch import nn

from stagecut.compiler.errors import StagecutError
from stagecut.compiler.graph.nodes import join_path
from stagecut.compiler.lowering.hooks import hooks_on
from stagecut.compiler.lowering.unobserved import users_global_hooks
from stagecut.compiler.model.skeleton import Skeleton
from stagecut.compiler.private.modules import (
    BUFFERS,
    CHILDREN,
    HOOK_TABLES,
    PARAMETERS,
    children_of,
    parameters_of,
)
from stagecut.compiler.private.tensors import HOOKS_OF
from stagecut.runtime.sharding.sharded_tensor import ShardedTensor, refuse_ties

_TABLES = operator.itemgetter(CHILDREN, PARAMETERS)
_BUFFERS = operator.itemgetter(BUFFERS)
_HOOKS = operator.itemgetter(*HOOK_TABLES)
_SHAPE = operator.attrgetter("shape")
_DTYPE = operator.attrgetter("dtype")
_TRAINING = operator.itemgetter("training")


class Edits:
    """Follows edits of modules without parameters. Others are refused, since weights cannot move."""

    def __init__(self, skeleton: Skeleton, cast: Container[str]) -> None:
        """`cast` names the weights that compute in bf16 whatever their own dtype is."""
        self._skeleton, self._cast = skeleton, cast
        self._accept()

    def _accept(self) -> None:
        self._skeleton.follow_weightless()
        self._modules = list(self._skeleton.modules.values())
        self._kinds = list(dict.fromkeys(type(each) for each in self._modules))
        self._weights = list(self._skeleton.model.parameters())
        self._ids, self._shapes = self._identities(), list(map(_SHAPE, self._weights))
        self._dtypes = list(map(_DTYPE, self._weights))
        self._is_sharded = any(isinstance(each, ShardedTensor) for each in self._weights)
        # It also keeps the objects alive, so that their ids mean them.
        self._before = {path: _members(module) for path, module in self._skeleton.modules.items()}

    def _identities(self) -> list[Any]:
        """It runs before every step, so its loops are all in C."""
        tables = list(filter(None, chain.from_iterable(map(_TABLES, map(vars, self._modules)))))
        members = chain.from_iterable(map(dict.values, tables))
        return [*map(type, self._modules), *chain.from_iterable(tables), *map(id, members)]

    def settings(self) -> Hashable:
        """Each module's mode, hooks and `forward`. A hook's number is unique."""
        attributes = list(map(vars, self._modules))
        hooks = chain.from_iterable(filter(None, chain.from_iterable(map(_HOOKS, attributes))))
        forwards = [*filter(None, map(dict.get, attributes, repeat("forward")))]
        forwards += [kind.forward for kind in self._kinds]
        hooked = compress(self._weights, map(any, map(HOOKS_OF, self._weights)))
        on_weights: list[Any] = [
            getattr(hook, "__code__", type(hook)) for each in hooked for hook in hooks_on(each)
        ]
        return (
            tuple(on_weights),
            bytes(map(bool, map(_TRAINING, attributes))),
            (*hooks, *users_global_hooks()),
            tuple(map(id, map(getattr, forwards, repeat("__code__"), map(type, forwards)))),
        )

    def _refuse_sharded_buffers(self) -> None:
        """One whose `data` was given a DTensor has no memory, and a read of it would end the process."""
        for table in filter(None, map(_BUFFERS, map(vars, self._modules))):
            for name, each in table.items():
                is_dense = type(each) is torch.Tensor and each.layout == torch.strided and not each.is_meta
                if is_dense and each.numel() and not each.data_ptr():
                    raise StagecutError(
                        f"The buffer {name} was given what follows from a sharded weight. Call "
                        "`.full_tensor()` on that first, on every replica."
                    )

    def follow(self) -> bool:
        """Says whether the model has changed."""
        if list(map(_SHAPE, self._weights)) != self._shapes:
            named = zip(self._skeleton.model.named_parameters(), self._shapes, strict=False)
            _refuse(next((name for (name, each), old in named if each.shape != old), "A weight"), "resized")
        if (dtypes := list(map(_DTYPE, self._weights))) != self._dtypes:
            for (name, each), old in zip(self._skeleton.model.named_parameters(), self._dtypes, strict=False):
                # Under bf16 a frozen weight gets its fp32 master when it begins to train.
                if each.dtype != old and not (name in self._cast and each.dtype == torch.float32):
                    _refuse(name, f"converted to {each.dtype}")
            self._dtypes = dtypes
        if self._is_sharded:
            self._refuse_sharded_buffers()
            refuse_ties(self._skeleton.model, self._weights)
        if self._identities() == self._ids:
            return False
        for path, before in self._before.items():
            now = _members(self._skeleton.modules[path])
            for name in before | now:
                old, new = before.get(name), now.get(name)
                if old is not new and (_has_weights(old) or _has_weights(new)):
                    verb = "added" if old is None else "removed" if new is None else "replaced"
                    _refuse(join_path(path, name), verb)
        self._accept()
        return True


def _refuse(name: str, verb: str) -> None:
    raise StagecutError(
        f"{name} was {verb} after the Pipeline took the model over, and weights cannot move now. Undo that, "
        "or make the edit before `compile`. To go on from here, load pipe.full_state_dict() into a new "
        "model, edit that, and compile it."
    )


def _members(module: nn.Module) -> dict[str, Any]:
    return {**children_of(module), **parameters_of(module)}


def _has_weights(member: Any) -> bool:
    if isinstance(member, nn.Module):
        return next(member.parameters(), None) is not None
    return member is not None
