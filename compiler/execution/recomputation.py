"""Runs a call without keeping its activations, so that nobody can tell that it runs twice."""

import contextlib
import functools
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

import torch
from torch import fx, nn
from torch.utils.checkpoint import checkpoint

from stagecut.compiler.execution.replay import Replay
from stagecut.compiler.graph.dataflow import Flow
from stagecut.compiler.graph.nodes import info
from stagecut.compiler.graph.primitives import tensor_inputs
from stagecut.compiler.graph.state_names import kind_of, outside_name
from stagecut.compiler.lowering.arguments import leaves
from stagecut.compiler.lowering.reach import Reach
from stagecut.compiler.lowering.scribe import OUTPUTS
from stagecut.compiler.private.modules import buffers_of, parameters_of
from stagecut.compiler.private.tensors import weight_hooks
from stagecut.compiler.python_state.names import catches
from stagecut.compiler.rng import python_rng_state, set_python_rng_state
from stagecut.compiler.structure import GIVEN, flatten, unflatten

_ABSENT = object()
_SET_HOOKS = frozenset({"register_hook", "register_post_accumulate_grad_hook"})
#: Where a module keeps a buffer or attribute: the table, and the key in it.
_Site = tuple[dict[str, Any], str]


def recomputed(
    function: Callable[..., Any], node: fx.Node, flow: Flow, model: nn.Module, changing: Collection[str]
) -> Callable[..., Any]:
    """`changing` names the state that any node of the piece writes to."""
    effects, call = info(node).effects, info(node).call
    assert call is not None
    changed_later = [at for at, each in enumerate(tensor_inputs(node)) if flow.changes_after(each, node)]
    inside = call.script.lines[call.line.index : call.line.end] if call.line else []
    watches = bool(inside) and (
        effects.has_generator or any(each.call and each.call.changes for each in inside)
    )
    # A branch on values may change what lowering did not see it change.
    recorded = list(call.script.calls_in([call.line])) if call.line else []
    branches = any(each.call.names and (each.call.guesses or each.guessed) for each in recorded)
    watches = watches or branches or (bool(inside) and call.line.call.depends_on_state)
    reach = Reach.of_all(inside[:1], call.script)
    replays = "next" in reach.names or not OUTPUTS.isdisjoint(reach.names)
    watches = watches or replays
    names = [*effects.state, *(name for name in effects.reads if name in changing and not kind_of(name))]
    names += [name for name, _ in model.get_submodule(call.path).named_buffers(call.path)] if branches else ()
    # An edit may switch running statistics on, and a library's layer inside a block is not lowered again.
    for path, module in model.get_submodule(call.path).named_modules(prefix=call.path) if inside else ():
        names += (
            [name for name, _ in module.named_buffers(path)] if hasattr(module, "track_running_stats") else ()
        )
    sites = [site for name in dict.fromkeys(names) if (site := _site(model, name))]
    #: What it writes to other than buffers and attributes: weights, and tensors outside the model.
    weights = [name for name in effects.state if not _site(model, name)]
    outside = {outside_name(role.outside): role.outside for line in inside for role in line.inputs}
    outside = {name: each for name, each in outside.items() if name in (*effects.state, *changing)}
    for name, _, find in reach.tensors() if branches else ():
        if kind_of(name) and type(find()) is torch.Tensor and not find().requires_grad:
            outside[name] = find()
    modules = list(model.get_submodule(call.path).modules()) if watches else []
    may_hook_weights = not _SET_HOOKS.isdisjoint(reach.names)
    # torch ends the second run early with an error, which TorchScript or an `except` would not let through.
    is_scripted = any(each.call.runs_kernels for each in recorded)
    stops_early = not (is_scripted or any(catches(code) for each in recorded for code in each.call.functions))
    # The rest of the call may take back a write through `.data`, and so change what it has saved.
    stops_early = stops_early and not (effects.state and "data" in reach.names)
    if is_scripted:
        function = functools.partial(_unoptimised, function)

    def run(*args: Any, **kwargs: Any) -> Any:
        tensors, layout = flatten((args, kwargs))
        state, generators = [_copy(table.get(key, _ABSENT)) for table, key in sites], python_rng_state()
        written = [*map(model.get_parameter, weights), *outside.values()]
        contents = [(each, each.detach().clone()) for each in written]
        first_call, given = [(args, kwargs)], GIVEN.get()
        journal = call.script.journal(*modules, args, kwargs) if watches else None
        python = journal.snapshot() if journal else {}
        replay = Replay(call.script, [*modules, *leaves(layout)], journal) if journal and replays else None

        def attempt(*kept: torch.Tensor) -> Any:
            if first_call:
                args, kwargs = first_call.pop()
                return function(*args, **kwargs)
            # The first call may have filled the lists and dicts that it was given.
            args, kwargs = unflatten(layout, _with_copies(kept, effects.writes))
            with contextlib.ExitStack() as stack:
                stack.callback(GIVEN.reset, GIVEN.set(given))
                if journal:
                    stack.callback(journal.restore, journal.snapshot())
                    journal.restore(python)
                for tensor, before in contents:
                    stack.callback(setattr, tensor, "data", tensor.data)
                    tensor.data = before.clone()
                stack.enter_context(_as_before(sites, state, generators))
                if may_hook_weights:
                    stack.enter_context(_without_new_hooks(list(model.parameters())))
                if replay:
                    stack.enter_context(replay.again())
                return function(*args, **kwargs)

        inputs = _with_copies(tensors, [*effects.writes, *changed_later])
        return checkpoint(attempt, *inputs, use_reentrant=False, early_stop=stops_early)

    return run


def _with_copies(tensors: Iterable[torch.Tensor], places: Collection[int]) -> list[torch.Tensor]:
    return [each.clone() if place in places else each for place, each in enumerate(tensors)]


def _unoptimised(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """TorchScript may rewrite a function between two calls, and then saves other tensors."""
    with torch.jit.optimized_execution(False):
        return function(*args, **kwargs)


@contextlib.contextmanager
def _as_before(sites: list[_Site], state: list[Any], generators: Any) -> Iterator[None]:
    """The second run changes copies of the state that the first one saw."""
    present, present_generators = [table.get(key, _ABSENT) for table, key in sites], python_rng_state()
    with contextlib.ExitStack() as stack:
        stack.callback(_restore, sites, present, present_generators)
        _restore(sites, copies := list(map(_copy, state)), generators)
        for own, copy in zip(present, copies, strict=True):
            # The call may get at it in another way too, as through a list.
            if all(type(each) is torch.Tensor and not each.requires_grad for each in (own, copy)):
                stack.callback(setattr, own, "data", own.data)
                own.data = copy
        yield


@contextlib.contextmanager
def _without_new_hooks(weights: list[nn.Parameter]) -> Iterator[None]:
    """The first run has set them already."""
    before = weight_hooks(weights)
    try:
        yield
    finally:
        for number, table in weight_hooks(weights).items():
            if number not in before:
                del table[number]


def _restore(sites: list[_Site], values: list[Any], generators: Any) -> None:
    for (table, key), value in zip(sites, values, strict=True):
        if value is _ABSENT:
            table.pop(key, None)
        else:
            table[key] = value
    set_python_rng_state(generators)


def _site(model: nn.Module, name: str) -> _Site | None:
    path, _, key = name.rpartition(".")
    module = model.get_submodule(path)
    if key in parameters_of(module):
        return None
    return (buffers_of(module) if key in buffers_of(module) else vars(module)), key


def _copy(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.detach().clone().requires_grad_(value.requires_grad)
    return value
