"""Tells when two module calls are alike, so that only the first needs to be traced."""

import types
from collections import OrderedDict, defaultdict
from collections.abc import Hashable
from typing import Any

import numpy as np
import torch
from torch import nn

from stagecut.compiler.graph.nodes import move_path
from stagecut.compiler.lowering.fake_model import FakeModel
from stagecut.compiler.lowering.unobserved import users_global_hooks
from stagecut.compiler.private.modules import BUFFERS, CALL, CHILDREN, HOOK_TABLES, NON_PERSISTENT, PARAMETERS
from stagecut.compiler.python_state.walk import TORCH_KEEPS
from stagecut.compiler.structure import parts_of, tensors_in

_REGISTRIES = {CHILDREN, PARAMETERS, BUFFERS, CALL, NON_PERSISTENT}
#: Tags on weights that are not the user's, and differ with the rank that holds or loaded them.
_BOOKKEEPING = ("_stagecut", "_is_param", "_is_hf_")
_PLAIN_TAGS = (int, float, str, np.generic, np.ndarray, types.SimpleNamespace, types.MethodType)


class Likeness:
    def __init__(self, fake_model: FakeModel) -> None:
        self._fake_model = fake_model
        self._paths = {id(module): path for path, module in fake_model.modules.items()}
        self._untagged = set(vars(fake_model.fake((), torch.float32)))
        self._own_keys: dict[str, int] = {}
        self._numbers: dict[Hashable, int] = {}

    def key(self, path: str) -> Hashable | None:
        """Equal for modules that behave alike; None if hooks may have effects outside the call."""
        if users_global_hooks():
            return None
        fake_model, parts = self._fake_model, []
        for each in fake_model.skeleton.subtree(path):
            state = vars(fake_model.modules[each])
            if any(state[hooks] for hooks in HOOK_TABLES):
                return None
            parts.append((move_path(each, path, "@"), self._own_key(each)))
        return tuple(parts), tuple(
            move_path(name, path, "@") for name in fake_model.skeleton.parameters_under(path)
        )

    def forget(self, path: str) -> None:
        self._own_keys.pop(path, None)

    def _own_key(self, path: str) -> int:
        if path not in self._own_keys:
            module = self._fake_model.modules[path]
            state = vars(module)
            own = [item for item in state.items() if item[0] not in _REGISTRIES]
            settings = [(name, each) for name, each in own if name not in TORCH_KEEPS or _is_set(each)]
            items = [*settings, *state[PARAMETERS].items(), *state[BUFFERS].items()]
            key = (
                type(module),
                tuple(state[CHILDREN]),
                *((name, self._value(each, path)) for name, each in items),
            )
            self._own_keys[path] = self._numbers.setdefault(key, len(self._numbers))
        return self._own_keys[path]

    def _is_users(self, tag: Any) -> bool:
        if isinstance(tag, list | tuple | dict):
            return not tensors_in(tag)
        return isinstance(tag, _PLAIN_TAGS) or self._fake_model.skeleton.authors.is_own(type(tag).__module__)

    def _value(self, value: Any, path: str, around: frozenset[int] = frozenset()) -> Any:
        """`around` has the ids of the containers that it is in, which it may lead back to."""
        if isinstance(value, int | float | str | np.number | None):
            return type(value), value
        if isinstance(value, torch.Tensor) and id(value) in self._fake_model.names:
            tied_outside = not self._fake_model.names[id(value)].startswith(path + ".")
            tags = tuple(
                (name, self._value(each, path))
                for name, each in vars(value).items()
                if name not in self._untagged and not name.startswith(_BOOKKEEPING)
                # A library's objects, such as a quantiser's state, differ for every weight.
                if self._is_users(each)
            )
            return (
                value.shape,
                value.dtype,
                value.device,
                value.requires_grad,
                tied_outside and id(value),
                tags,
            )
        if isinstance(value, list | tuple | dict) and id(value) not in around:
            keys, items, attributes = parts_of(value)
            factory = value.default_factory if isinstance(value, defaultdict) else None
            parts = (*items, *(each for _, each in attributes), factory)
            return (
                type(value),
                tuple((type(each), each) for each in keys or ()),
                tuple(dict(attributes)),
                tuple(self._value(each, path, around | {id(value)}) for each in parts),
            )
        if isinstance(value, types.MethodType) and self._paths.get(id(value.__self__)) == path:
            return value.__func__
        if isinstance(value, nn.Module) and id(value) not in self._paths and not value.state_dict():
            # A function wrapped as an unregistered module, perhaps in a class made for each instance.
            settings = {name: each for name, each in vars(value).items() if _is_set(each)}
            return self._value(type(value).forward, path), self._value(settings, path)
        if isinstance(value, types.FunctionType):
            cells = [cell.cell_contents for cell in value.__closure__ or () if "empty" not in repr(cell)]
            return (
                value.__code__,
                tuple(map(id, (*cells, *(value.__defaults__ or ())))),
                id(value.__kwdefaults__),
                tuple(map(id, vars(value).values())),
            )
        return id(value)


def _is_set(value: Any) -> bool:
    return type(value) not in (dict, OrderedDict, set) or bool(value)
