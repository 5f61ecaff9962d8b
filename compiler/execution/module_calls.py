"""Runs a call node as the module or function that it names, and collects what leaves by the side."""

import contextlib
import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import fx, nn

from stagecut.compiler.errors import StagecutError
from stagecut.compiler.execution.environment import Environment
from stagecut.compiler.execution.leaf_checks import (
    ASK_FOR_DTYPE,
    handing_back_the_same,
    in_the_same_memory,
    leaving_the_same,
    parted_arguments,
    require_same_far_places,
    sharing_no_memory,
    telling_nothing_new,
    train_as_expected,
    with_the_same_twins,
)
from stagecut.compiler.execution.partial_gradients import USES_GRADIENTS, without_partial_gradients
from stagecut.compiler.execution.uncounted_writes import may_write_uncounted, noting_writes
from stagecut.compiler.graph.nodes import Call, SideOutput, TensorSpec, info, specs
from stagecut.compiler.lowering.dynamic_shapes import SIZE_READS
from stagecut.compiler.lowering.fallbacks import refusing_errors
from stagecut.compiler.lowering.reach import Reach
from stagecut.compiler.model.layouts import Zero
from stagecut.compiler.model.objective import LOSS
from stagecut.compiler.private.modules import base_call
from stagecut.compiler.structure import tensors_in

_ASK_FOR_SIZE = {"len", *SIZE_READS}


def call_leaf(
    environment: Environment, node: fx.Node, items: set[int], nested: bool, zero: Zero
) -> Callable[..., Any]:
    """`items` are the parts of a flat result that someone uses; other side values come back as None.

    If `nested`, the node is in the body of another call. `zero` says what is sharded.
    """
    model, call, expected = environment.model, info(node).call, specs(node)
    assert call is not None
    # What a subclass's own __call__ does around this was recorded in the caller.
    callee: Any = (
        base_call(model.get_submodule(str(node.target))) if node.op == "call_module" else node.target
    )
    compiles = any(each.compiles for each in info(node).overrides)
    callee = overridden(callee, node, environment) if compiles else callee
    line = call.line if node.op == "call_module" else None
    if (
        line
        and line.parent
        and any(each.path in call.script.lessons.comparing for each in line.parent.outward())
    ):
        callee = handing_back_the_same(line, callee)
    has_code = bool(call.line and call.line.call.all_names)
    reach = Reach.of_all([call.line], call.script) if call.line and has_code else None
    branches = bool(call.line and has_code and call.script.may_branch(call.line))
    if branches:
        callee = with_the_same_twins(call.line, call.returned, callee)
    line = line if line and (call.opaque or line.call.depends_on_state or branches) else None
    # A container between them, such as `Sequential`, hands everything on.
    outside = call.script.names_outside(line) if line and line.parent else set()
    if line and reach and (outside or call.script.reads_output):
        callee = telling_nothing_new(node, line, outside, reach.names, callee)
    if line and has_code:
        callee = in_the_same_memory(node, line, call.returned, sharing_no_memory(node, line, callee))
    side_outputs = [
        side_output if call.returned + index in items else None
        for index, side_output in enumerate(call.side_outputs)
    ]
    # The others only fill what the Python has kept.
    named = [bool(each and (each.kind != "attribute" or each.key in outside)) for each in side_outputs]
    if line and line.parent and line.call.places:
        used = {str(each.key) for each in side_outputs if each and each.kind == "attribute"}
        if places := line.call.places.read_by(outside, used):
            callee = leaving_the_same(line, places, model.get_submodule(line.target), callee)
    if call.line and reach and (node.op == "call_module" or call.line.target == LOSS):
        names = reach.names if line or call.opaque else call.line.call.all_names
        is_cut = nested or any(info(each).piece for each in node.graph.nodes)
        if names & USES_GRADIENTS and (is_cut or zero.optimizer):
            callee = functools.partial(
                without_partial_gradients, call.line, parted_arguments(node), zero.weights, callee
            )
    if reach and branches and may_write_uncounted(reach):
        foreseen = call.script.weights.intersection(info(node).effects.state)
        callee = functools.partial(noting_writes, model, foreseen, callee)
    if line and line.call.uncaught:
        callee = refusing_errors(callee, line.call.uncaught)
    callee = callee if compiles else overridden(callee, node, environment)
    # No rehearsal may have seen what an edit does to the user's own block.
    is_unsure = bool(call.opaque or (has_code and node.op == "call_module"))
    far = [each for each in line.call.far_places if each.names & outside] if line else []
    if call.optional or not (call.flat or is_unsure):
        return callee  # type: ignore[no-any-return]
    watched = [each.path for each in side_outputs if each and each.kind == "output"]
    counted = [each for each in side_outputs if each and each.count is not None]
    # The IR has the shapes of index 0, and other ranks may have smaller ones.
    has_fixed_shapes = is_unsure and not info(node).varies
    reads_sizes = bool(counted and line and (outside & _ASK_FOR_SIZE or _is_measured(line, call)))
    dtypes = [each.dtype for each in expected[call.returned :]] if counted and outside & ASK_FOR_DTYPE else []

    def run(*args: Any, **kwargs: Any) -> Any:
        seen: dict[str, list[Any]] = {path: [] for path in watched}
        before = [{id(tensor): tensor for tensor in _stored(model, each)} for each in counted]
        given = tensors_in((args, kwargs)) if far else []
        result = _watching(model, seen, callee, args, kwargs) if seen else callee(*args, **kwargs)
        tensors = _tensors_of(result)
        if len(tensors) != call.returned or (has_fixed_shapes and not _fit(tensors, expected)):
            raise _other_shapes(node, "returned", tensors, expected[: call.returned])
        for each, old in zip(counted, before, strict=True):
            if (count := _count(each, model, old, seen, (args, kwargs))) != each.count:
                place = each.key if each.kind == "attribute" else "its arguments"
                what = f"call(s) of {each.path}" if each.kind == "output" else f"tensor(s) in {place}"
                raise StagecutError(
                    f"{call.path} took a branch that lowering did not, with {count} {what} in place of "
                    f"{each.count}, so its caller ({info(node).origin.source}) would get the wrong ones. "
                    "Return a tensor in every branch, or make its caller a leaf with LeafFusion(leaves=...)."
                )
        left: list[Any] = [each and _read(each, model, seen, (args, kwargs)) for each in side_outputs]
        if far:
            require_same_far_places(line, far, (*tensors, *left, *given))
        if not call.flat:
            return result
        sized = [each if is_named else None for each, is_named in zip(left, named, strict=True)]
        if reads_sizes and has_fixed_shapes and not _fit(sized, expected[call.returned :]):
            raise _other_shapes(node, "left", left, expected[call.returned :])
        is_cast = any(
            each is not None and each.dtype != was for each, was in zip(sized, dtypes, strict=False)
        )
        if is_cast or (line and not train_as_expected(line.results[call.returned :], left)):
            raise StagecutError(
                f"{call.path} left a tensor with another dtype or need for a gradient, after its caller "
                f"({info(node).origin.source}) asked. Make that a leaf, with LeafFusion(leaves=[...])."
            )
        return (*tensors, *left)

    return run


def _is_measured(line: Any, call: Call) -> bool:
    """Whether later code reads the size of what it leaves, as a loop over a tensor does without a word."""
    left = set(line.results[call.returned :])
    later = (each for each in call.script.lines[line.end :] if each.site[2] in SIZE_READS)
    return any(not left.isdisjoint(each.inputs) for each in later)


def _fit(tensors: list[Any], expected: Sequence[TensorSpec]) -> bool:
    pairs = zip(tensors, expected, strict=False)
    return all(each is None or each.shape == spec.shape or spec.dynamic for each, spec in pairs)


def _other_shapes(
    node: fx.Node, verb: str, tensors: list[Any], expected: Sequence[TensorSpec]
) -> StagecutError:
    line = (call := info(node).call) and call.line
    name = line.site[2] if line and line.kind == "function" else info(node).origin.path or "The model"
    return StagecutError(
        f"{name} {verb} tensors of shapes {[tuple(each.shape) for each in tensors if each is not None]}, "
        f"but was compiled for {[spec.shape for spec in expected]}. Its result depends on values that "
        f"change: return the same each time, or make its caller ({info(node).origin.source}) a leaf, with "
        "LeafFusion(leaves=[...])."
    )


def overridden(function: Callable[..., Any], node: fx.Node, environment: Environment) -> Callable[..., Any]:
    for each in info(node).overrides:
        function = each.apply(environment.model.get_submodule(info(node).origin.path), function, environment)
    return function


def _tensors_of(result: Any) -> list[torch.Tensor]:
    """`torch.compile` can follow the usual cases, and `tensors_in` would break its graph."""
    parts = [each for each in result if each is not None] if type(result) is tuple else [result]
    return parts if all(isinstance(each, torch.Tensor) for each in parts) else tensors_in(result)


def _watching(model: nn.Module, seen: dict[str, list[Any]], callee: Any, args: Any, kwargs: Any) -> Any:
    with contextlib.ExitStack() as hooks:
        for path, outputs in seen.items():
            hooks.enter_context(model.get_submodule(path).register_forward_hook(_appender(outputs)))
        return callee(*args, **kwargs)


def _appender(outputs: list[Any]) -> Callable[..., None]:
    return lambda module, args, output: outputs.append(output)


def _count(
    side_output: SideOutput,
    model: nn.Module,
    old: Collection[int],
    seen: dict[str, list[Any]],
    arguments: Any,
) -> int | None:
    """After a call. `old` has the ids of the tensors that the attribute had before it."""
    if side_output.kind != "attribute":
        return len(seen[side_output.path] if side_output.kind == "output" else tensors_in(arguments))
    stored = _stored(model, side_output)
    # The caller reads an attribute that the call left alone as the plain model does.
    return sum(id(each) not in old for each in stored) or (side_output.count if stored else 0)


def _stored(model: nn.Module, side_output: SideOutput) -> list[torch.Tensor]:
    is_attribute = side_output.kind == "attribute"
    return (
        tensors_in(vars(model.get_submodule(side_output.path)).get(side_output.key)) if is_attribute else []
    )


def _read(side_output: SideOutput, model: nn.Module, seen: dict[str, list[Any]], arguments: Any) -> Any:
    if side_output.kind == "output":
        holder = seen[side_output.path][side_output.key]
    else:
        holder = (
            arguments
            if side_output.kind == "argument"
            else vars(model.get_submodule(side_output.path))[side_output.key]
        )
    return tensors_in(holder)[side_output.index]
