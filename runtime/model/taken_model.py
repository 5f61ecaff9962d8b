"""What a Pipeline does to the user's model object: its mark, its modes, and the calls that it refuses."""

import contextlib
import functools
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from torch import nn
from torch.distributed.tensor import DTensor

from stagecut.compiler.errors import StagecutError
from stagecut.compiler.lowering.script import Script
from stagecut.compiler.model.overrides import set_forward
from stagecut.compiler.private.modules import children_of
from stagecut.runtime.sharding.regions import Selection
from stagecut.runtime.sharding.shard import Shard

_TAKEN = "_taken_by_pipeline"
_FIXES = {
    "forward": "Call pipe(batch) for its output, or pipe.eval_step(batch) for its loss.",
    "generate": "Call pipe.generate(...) on every rank.",
    "save_pretrained": "Call pipe.save_pretrained(folder), or the trainer's save_model, on every rank.",
    "merge_and_unload": "Save the adapter, load it with peft, and merge that copy.",
}


def refuse_if_taken(model: nn.Module) -> None:
    if any(_TAKEN in vars(module) for module in model.modules()):
        raise StagecutError(
            "A Pipeline has taken this model over and may have freed weights that other ranks hold. "
            "Use that Pipeline, or build the model again."
        )


def mark_taken(model: nn.Module) -> None:
    vars(model)[_TAKEN] = True


def begin_in_train_mode(model: nn.Module, script: Script) -> None:
    """Spares what is in eval mode on purpose, in a module in train mode.

    A library's model that gets gradients may only be as `from_pretrained` left it.
    """
    calls = [line for line in script.calls() if line.kind == "module" and line.modes]
    without_gradients = {script.modules[line.target] for line in calls if not line.modes[0]}
    without_gradients -= {script.modules[line.target] for line in calls if line.modes[0]}

    def is_as_loaded(part: nn.Module) -> bool:
        is_librarys = any(script.authors.is_vouched(each.__module__) for each in type(part).__mro__)
        trains = part not in without_gradients and any(each.requires_grad for each in part.parameters())
        return is_librarys and trains and bool(children_of(part))

    spared = [
        (each, each.training)
        for parent in model.modules()
        if parent.training
        for part in parent.children()
        if not (part.training or is_as_loaded(part))
        for each in part.modules()
    ]
    if not all(each.training for each in model.modules()):
        model.train()
        _set_modes(spared)


@contextlib.contextmanager
def in_eval_mode(model: nn.Module) -> Iterator[None]:
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        yield
    finally:
        if any(training for _, training in modes):
            model.train()
        _set_modes(modes)


def _set_modes(modes: Sequence[tuple[nn.Module, bool]]) -> None:
    """Parents come first. A module's own `train` may do more, such as take an adapter out of its weight."""
    for module, training in modes:
        if module.training != training:
            module.train(training)
            module.training = training


class DirectCalls:
    """Refuses the model's methods that need all of its weights, on a rank that lacks some."""

    def __init__(self, model: nn.Module, shards: Mapping[str, Shard], offload: bool) -> None:
        self.in_step = False
        parts = {
            each.parameter
            for each in shards.values()
            if offload or each.held != Selection.whole(each.info.shape) or isinstance(each.parameter, DTensor)
        }
        if _is_whole(model, parts):
            return
        set_forward(model, functools.partial(self._forward, model.forward))
        for module in model.modules():
            for name in ("generate", "save_pretrained", "merge_and_unload"):
                if (method := getattr(type(module), name, None)) and not _is_whole(module, parts):
                    # Bound, so that lowering binds it to its own copy of the module.
                    vars(module)[name] = types.MethodType(self._guarded(method, name), module)

    @contextlib.contextmanager
    def allowed(self) -> Iterator[None]:
        """Goes around a step, which brings each weight to where it is used."""
        self.in_step = True
        try:
            yield
        finally:
            self.in_step = False

    def _forward(self, inner: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self._refuse("forward")
        return inner(*args, **kwargs)

    def _guarded(self, method: Callable[..., Any], name: str) -> Callable[..., Any]:
        @functools.wraps(method)
        def guarded(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            self._refuse(name)
            # With the method in this closure, lowering would take all its code for the forward pass's.
            return getattr(type(module), name)(module, *args, **kwargs)

        return guarded

    def _refuse(self, name: str) -> None:
        if not self.in_step:
            raise StagecutError(
                f"The model's own {name} needs all of its weights, but a Pipeline has taken it over and this "
                f"rank holds only a part of them on its device. {_FIXES[name]}"
            )


def _is_whole(module: nn.Module, parts: set[nn.Parameter]) -> bool:
    return not any(each.is_meta or each in parts for each in module.parameters())
