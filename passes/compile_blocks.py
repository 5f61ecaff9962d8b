import contextlib
import functools
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch
from torch import fx

from stagecut.compiler import IR, Pass, Selector, StagecutError, as_selectors, near_matches
from stagecut.passes.compile_obstacles import obstacle
from stagecut.passes.idle_results import detached, idle_results, watch_detached
from stagecut.passes.private import backward_without_autocast, compiler_settings, custom_gradients_kept

#: Modes, masks, shapes and unlike blocks of one class each take a compilation.
_MAX_COMPILATIONS = 64


def _enter(idle: tuple[int, ...], call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    result = call(*args, **kwargs)
    return detached(result, idle) if idle else result


class Compiled:
    """A wrapper. The module is an argument, so all alike ones share what `torch.compile` makes."""

    def __init__(self, **options: Any) -> None:
        self._options = options
        self._by_class: dict[type, Callable[..., Any]] = {}

    def wrap(self, ir: IR, node: fx.Node, label: str) -> None:
        details = ir.info(node)
        if reason := obstacle(ir, node):
            return ir.note(f"{details.origin.path} goes without {label}, since {reason}.")
        compiled, idle = self._for_class(details.origin.module_class), idle_results(node, ir.with_loss)
        ir.wrap(node, functools.partial(compiled, idle, details.origin.path), label=label, compiles=True)

    def _for_class(self, kind: type) -> Callable[..., Any]:
        if kind not in self._by_class:
            # torch keeps and counts compilations on the code object, so each class gets its own.
            code = _enter.__code__.replace(co_name=f"enter_{kind.__name__}")
            function = torch.compile(types.FunctionType(code, _enter.__globals__), **self._options)
            settings, backward = compiler_settings(_MAX_COMPILATIONS), backward_without_autocast()
            mended = custom_gradients_kept if torch.__version__ < "2.13" else contextlib.nullcontext

            def compiled(idle: tuple[int, ...], path: str, /, *args: Any, **kwargs: Any) -> Any:
                with settings, backward, mended():
                    result = function(idle, *args, **kwargs)
                if idle:
                    watch_detached(result, idle, path)
                return result

            self._by_class[kind] = compiled
        return self._by_class[kind]


def chosen_calls(ir: IR, blocks: Sequence[Selector] | None) -> list[fx.Node]:
    """The blocks, or the calls that `blocks` names."""
    calls = ir.find(role="block") if blocks is None else ir.find(blocks)
    if not calls and not ir.pinned:
        raise StagecutError("no block runs on this microbatch. Name modules that do, with blocks=[...].")
    return calls


def compilable_calls(ir: IR, calls: list[fx.Node]) -> Iterator[fx.Node]:
    """The calls themselves, or the parts of those that `torch.compile` must not see whole.

    Experts exchange tokens between ranks, and side values are collected by hooks.
    """

    def is_plain(node: fx.Node) -> bool:
        details = ir.info(node)
        call = details.call
        if call is None or call.experts or details.is_replaced:
            return False
        if call.as_graph and not call.opaque:
            return all(map(is_plain, call.body.find_nodes(op="call_module")))
        return not call.side_outputs

    whole = [node for node in calls if is_plain(node)]
    paths = {str(node.target) for node in calls if not is_plain(node)}
    yield from whole
    if paths:
        ir.note(f"{ir.author} works on the parts of blocks that hold experts or leak values.")
        with ir.opened(sorted(paths)):
            for node in ir.graph.find_nodes(op="call_module"):
                if is_plain(node) and any(scope.target in paths for scope in ir.info(node).scopes):
                    yield node


@dataclass(frozen=True)
class CompileBlocks(Pass):
    """Runs each block through `torch.compile`. Alike blocks share one compilation, made on first use.

    `blocks` limits it to some classes or path globs. `backend`, `mode`, `dynamic` and `options` are torch's.
    """

    blocks: Sequence[Selector] | None = None
    backend: str | Callable[..., Any] = "inductor"
    mode: str | None = None
    dynamic: bool | None = None
    options: Mapping[str, Any] | None = None
    _compiled: Compiled = field(init=False, repr=False, compare=False)
    needs: ClassVar = ("groups",)
    gives: ClassVar = ("compiled",)
    precedes: ClassVar = ("compiled",)

    def __post_init__(self) -> None:
        if self.blocks is not None:
            object.__setattr__(self, "blocks", as_selectors("blocks", self.blocks))
        known = [] if callable(self.backend) else torch.compiler.list_backends(exclude_tags=())
        if known and self.backend not in known:
            hint = near_matches(str(self.backend), known)
            raise StagecutError(f"backend={self.backend!r} is not one of torch.compile's. {hint}")
        graphs = self.mode in ("reduce-overhead", "max-autotune") or self.backend == "cudagraphs"
        if graphs or (self.options or {}).get("triton.cudagraphs"):
            raise StagecutError(
                "CUDA graphs reuse their output memory, and a pipeline keeps several microbatches in flight. "
                "Use mode=None or 'max-autotune-no-cudagraphs'."
            )
        options = {name: getattr(self, name) for name in ("backend", "mode", "dynamic", "options")}
        object.__setattr__(self, "_compiled", Compiled(**options))

    def run(self, ir: IR) -> None:
        calls = chosen_calls(ir, self.blocks)
        for node in compilable_calls(ir, calls):
            self._compiled.wrap(ir, node, "torch.compile")
        ir.note(f"CompileBlocks: {len(calls)} block(s) run through torch.compile.")
