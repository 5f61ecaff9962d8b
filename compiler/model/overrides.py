"""Gives modules the forwards that the IR's overrides describe, in a way that lowering can see through."""

import contextlib
import inspect
import types
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from torch import nn

from stagecut.compiler.graph.nodes import Override

#: The gradient of a smaller weight is left to autograd, which cannot put it off: below this, a layer's
#: 0.1 ms of Python costs more than the pass over memory that it saves.
MIN_DEFERRED_ELEMENTS = 1 << 17


def _split_backward(module: nn.Module, forward: Callable[..., Any], environment: Any) -> Callable[..., Any]:
    owner = environment.weight_gradients
    return forward if owner is None else owner.forward_of(module, forward)  # type: ignore[no-any-return]


#: A layer adds its weight's gradient in place, or leaves that to a zero-bubble schedule's W action.
SPLIT_BACKWARD = Override("split backward", "the runtime", _split_backward, holds_in_graph=True)


@dataclass
class _Installed:
    forward: Callable[..., Any]
    #: What the user had set on the instance.
    own: Callable[..., Any] | None

    def run(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.forward(*args, **kwargs)


def set_forward(module: nn.Module, forward: Callable[..., Any]) -> None:
    """The module keeps its class, hooks, parameter names and signature.

    It gets a method, since `torch.compile` tells alike modules apart by any object, and `deepcopy` would not
    follow a closure.
    """
    run: Any = types.FunctionType(_Installed.run.__code__, globals())
    first = inspect.Parameter("installed", inspect.Parameter.POSITIONAL_ONLY)
    with contextlib.suppress(ValueError):  # A builtin may have no signature.
        run.__signature__ = inspect.Signature([first, *inspect.signature(module.forward).parameters.values()])
    vars(module)["forward"] = types.MethodType(run, _Installed(forward, own_forward(module)))


@contextlib.contextmanager
def with_forward(module: nn.Module, forward: Callable[..., Any]) -> Iterator[None]:
    before = module.__dict__.get("forward")
    set_forward(module, forward)
    try:
        yield
    finally:
        if before is None:
            del vars(module)["forward"]
        else:
            vars(module)["forward"] = before


def install_overrides(environment: Any) -> None:
    for path, overrides in environment.overrides.items():
        module = environment.model.get_submodule(path)
        # Its class, or that one's `forward`, may be another later.
        forward = own = vars(module).get("forward") or types.MethodType(_forward_of_class, module)
        for each in overrides:
            forward = each.apply(module, forward, environment)
        if forward is not own:
            set_forward(module, forward)


def _forward_of_class(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    return type(module).forward(module, *args, **kwargs)


_forward_of_class.__name__ = "forward"  # A method is pickled by its name.


def is_overridden(module: nn.Module) -> bool:
    return own_forward(module) is not module.__dict__.get("forward")


def own_forward(module: nn.Module) -> Any:
    """The forward that the user set on this one instance, if any, beneath all overrides."""
    forward = module.__dict__.get("forward")
    holder = getattr(forward, "__self__", None)
    return holder.own if type(holder) is _Installed else forward
