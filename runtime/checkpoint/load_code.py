"""The model's own code for loading a state dict, which a read of shards would pass over."""

import contextlib
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from stagecut.compiler.private.modules import (
    buffers_of,
    load_hooks,
    load_own_tensors,
    no_missing_keys,
    non_persistent_of,
)
from stagecut.compiler.python_state.authors import home_of
from stagecut.runtime.sharding.shard import local_part

#: Their code only converts older files.
_LIBRARIES = ("torch", "transformers", "peft")


@torch.no_grad()
def run_load_code(model: nn.Module) -> None:
    """After a load. It may set a flag, or compute a buffer from the loaded ones."""
    if _is_users(model.load_state_dict):
        _warn(f"{type(model).__name__}.load_state_dict does not run")
    for path, module in model.named_modules():
        if any(map(_is_users, [load_own_tensors(module), *load_hooks(module)[0]])):
            with _warning_of_failure(path), _loaded_tensors_kept(module):
                prefix = f"{path}." * bool(path)
                tensors = dict([*module.named_parameters(path), *module.named_buffers(path)])
                state = {name: each.detach() for name, each in tensors.items()}
                load_own_tensors(module)(state, prefix, {}, False, [], [], [])
    for path, module in reversed(list(model.named_modules())):
        for hook in filter(_is_users, load_hooks(module)[1]):
            with _warning_of_failure(path):
                hook(module, no_missing_keys())


@contextlib.contextmanager
def _loaded_tensors_kept(module: nn.Module) -> Iterator[None]:
    """The code may convert them, but a checkpoint has them as the model computes with them."""
    buffers = {
        part: {name: each for name, each in buffers_of(part).items() if name not in non_persistent_of(part)}
        for part in module.modules()
    }
    tensors = [*module.parameters(), *(each for own in buffers.values() for each in own.values())]
    # The device may have no room for a second model.
    before = [
        (each, local_part(each).to("cpu", copy=True))
        for each in tensors
        if each is not None and not each.is_meta
    ]
    try:
        yield
    finally:
        for part, own in buffers.items():
            buffers_of(part).update(own)
        for tensor, values in before:
            local_part(tensor).copy_(values)


@contextlib.contextmanager
def _warning_of_failure(path: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        _warn(f"the code that {path or 'the model'} has for a load failed with {error!r}")


def _warn(what: str) -> None:
    warnings.warn(
        f"The weights are loaded, but {what}. Do what else it would have done, or move that to "
        "set_extra_state or a hook from register_load_state_dict_post_hook.",
        stacklevel=1,
    )


def _is_users(code: Any) -> bool:
    return home_of(code) not in _LIBRARIES
