"""The rules that dividing tokens adds: for routed experts, losses, and what another axis has inserted."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import fx

from stagecut.compiler import (
    IR,
    PerRank,
    all_gather,
    all_reduce,
    info,
    reduce_scatter,
    replicate,
    scatter,
    specs,
)
from stagecut.passes.division.indices import within
from stagecut.passes.division.kernels import KernelRule, kernel_name, kernel_of
from stagecut.passes.division.labels import Label, Labels, labelled
from stagecut.passes.division.moves import RESHAPES, reshaped
from stagecut.passes.division.rules import Rules
from stagecut.passes.division.states import PARTIAL, SHARED, Split, State
from stagecut.passes.division.steps import Editor, Step, argument, is_tensor, shape, torch_name
from stagecut.passes.division.taking import take

_DEALS = (scatter, reduce_scatter)
_LOSSES = ("cross_entropy", "nll_loss")


class TokenRules(Rules):
    def __init__(self, declared: Mapping[Any, KernelRule], ir: IR) -> None:
        super().__init__(declared)
        self.ir = ir
        self.trainable = {name for name, each in ir.modules[""].named_parameters() if each.requires_grad}

    def is_declared(self, node: fx.Node) -> bool:
        return kernel_name(kernel_of(node)) in self._declared

    def has_own_backward(self, node: fx.Node) -> bool:
        """Whether it may do anything with its gradient, so that the terms of that cannot be summed later."""
        details = info(node)
        if details.effects.hooks:
            return True
        if not any(spec.requires_grad for spec in specs(node)) or self.is_declared(node):
            return False
        if node.op == "call_module" and node.target in self.ir.experts:
            return False
        owner = getattr(node.target, "__self__", None)
        if isinstance(owner, type) and issubclass(owner, torch.autograd.Function):
            return True
        if hasattr(node.target, "overloads") or hasattr(node.target, "overloadpacket"):
            return not kernel_name(node.target).startswith("aten.")
        return details.call is not None and any(map(self.has_own_backward, details.call.body.nodes))

    def _find_labels(self, node: fx.Node) -> Labels | None:
        dims: list[Label] = list(range(len(shape(node)))) if specs(node) else []
        if node.target in (all_reduce, replicate):
            return labelled(node, [(node.args[0], dims)])
        if node.target in (*_DEALS, all_gather, take):
            dims[moved_dim(node)] = None
            return labelled(node, [(node.args[0], dims)])
        if self._is_routed(node):
            return labelled(node, [(each, [*dims[:-1], None]) for each in node.all_input_nodes])
        if torch_name(node) in _LOSSES and dims and _has_class_indices(node):
            source, target = argument(node, 0, "input"), argument(node, 1, "target")
            return labelled(node, [(source, [0, None, *dims[1:]]), (target, dims)])
        return super()._find_labels(node)

    def _is_routed(self, node: fx.Node) -> bool:
        """Experts that are called with tokens, and each token's choices, treat every token by itself."""
        layer = self.ir.experts.get(str(node.target)) if node.op == "call_module" else None
        if layer is None or layer.kind not in ("fused", "routed") or not is_tensor(node):
            return False
        return all(is_tensor(each) and shape(each)[:-1] == shape(node)[:-1] for each in node.all_input_nodes)

    def step(self, node: fx.Node, needs: Sequence[State | None]) -> Step | None:
        need = needs[0]
        if node.target in (*_DEALS, all_gather) and isinstance(need, Split) and need.dim == moved_dim(node):
            return _across_axes(node, need)
        step = super().step(node, needs)
        if step and isinstance(step.made, Split) and self._is_routed(node):
            return replace(step, edit=lambda _, made=step.made: _shrink(node, made))  # type: ignore[misc]
        if step and isinstance(made := step.made, Split) and (theirs := uneven_shapes(node, made.dim)):

            def edit(editor: Editor) -> None:
                shapes = [editor.each(made.shapes(each)) for each in theirs.values]
                editor.become("reshape", node.args[0], PerRank(theirs.axis, shapes))

            return replace(step, edit=edit)
        return step

    def candidates(self, node: fx.Node, source: fx.Node, split: Split) -> list[Split]:
        """Where the indices of `source` may be in the result."""
        sizes = shape(node)
        if torch_name(node) in RESHAPES:
            found = reshaped(split, shape(source), sizes)
            return [found[1]] if found else []
        if node.target in (*_DEALS, all_gather) and split.dim == moved_dim(node):
            return [replace(split, size=sizes[split.dim])] if sizes[split.dim] % split.period == 0 else []
        same = [split.along(dim) for dim, size in enumerate(sizes) if size == split.size]
        if torch_name(node) != "getitem" or len(sizes) != len(shape(source)):
            return same
        # A slice, such as the one that shifts the logits against the labels.
        index = node.args[1] if isinstance(node.args[1], tuple) else (node.args[1],)
        slices = [each for each in index if isinstance(each, slice) and type(each.start or 0) is int]
        length, parts = sizes[split.dim], split.spread().parts
        starts = [(each.start or 0) % split.size for each in slices] if length < split.size else []
        return same + [
            Split.of(split.dim, length, (within(part, range(start, start + length)) for part in parts))
            for start in dict.fromkeys(starts)
        ]

    def over_tokens(self, node: fx.Node, source: fx.Node, split: Split) -> Step | None:
        """A sum or a mean over the tokens, of which each rank makes one term."""
        name = torch_name(node)
        if not is_tensor(node) or any(specs(each)[0].dynamic for each in (node, *node.all_input_nodes)):
            return None
        if name in _LOSSES and source is argument(node, 0, "input") and not shape(node):
            return _class_loss(node, split)
        if name not in ("sum", "mean"):
            return None
        if argument(node, 1, "dim", node.kwargs.get("axis")) is not None:
            return self.summed(node, source, split)
        terms = math.prod(shape(source))

        def edit(editor: Editor) -> None:
            editor.become("div", editor.call("sum", *node.args, **node.kwargs), terms)

        return Step(PARTIAL, {source: split.owned().complete()}, edit if name == "mean" else None)


def moved_dim(node: fx.Node) -> int:
    """The dimension that a `take`, or a collective that cuts or joins, changes."""
    return int(argument(node, 1 if node.target is take else 2, "dim") % len(shape(node)))


def uneven_shapes(node: fx.Node, dim: int) -> PerRank | None:
    """Those of a reshape on the ranks of another axis, if they differ only after this dimension."""
    shapes = node.args[-1] if torch_name(node) == "reshape" else None
    if isinstance(shapes, PerRank) and {tuple(each[: dim + 1]) for each in shapes.values} == {
        shape(node)[: dim + 1]
    }:
        return shapes
    return None


def _across_axes(node: fx.Node, need: Split) -> Step | None:
    """Another axis cuts or joins the tokens too. Each of its equal parts is divided as all the others are."""
    source, axis = node.all_input_nodes[0], argument(node, 1, "axis")
    part, whole = sorted((shape(source)[need.dim], need.size))
    if part * axis.size != whole or len(set(argument(node, 3, "sizes") or [part])) > 1:
        return None
    if part % need.period or len(set(need.sizes)) > 1:
        return None
    wanted = replace(need, size=shape(source)[need.dim])
    return Step(need, {source: wanted}, lambda editor: editor.set(3, "sizes", None))


def _shrink(node: fx.Node, made: Split) -> None:
    """A pass may have given the call its shape and cost, and then nothing infers them again."""
    details, share = info(node), made.sizes[0] / made.size
    details.value = replace(specs(node)[0], shape=made.shapes(shape(node))[0])
    details.cost = details.cost * share


def _has_class_indices(node: fx.Node) -> bool:
    target = argument(node, 1, "target")
    return isinstance(target, fx.Node) and not specs(target)[0].dtype.is_floating_point


def _class_loss(node: fx.Node, split: Split) -> Step | None:
    source, target, weight = (
        argument(node, at, name) for at, name in enumerate(("input", "target", "weight"))
    )
    is_deprecated = argument(node, 3, "size_average") is not None or argument(node, 5, "reduce") is not None
    if is_deprecated or not _has_class_indices(node) or split.dim == 1 or len(shape(source)) < 2:
        return None
    split = split.owned().complete()
    wants: dict[fx.Node, State] = dict.fromkeys(node.all_input_nodes, SHARED)
    wants |= {source: split, target: split.along(max(0, split.dim - 1))}
    if argument(node, 6, "reduction", "mean") != "mean":
        return Step(PARTIAL, wants)

    def edit(editor: Editor) -> None:
        editor.set(6, "reduction", "sum")
        labels, ignored = argument(node, 1, "target"), argument(node, 4, "ignore_index", -100)
        count = targets(editor, labels, ignored, argument(node, 2, "weight") if weight else None)
        editor.become("div", editor.call(node.target, *node.args, **node.kwargs), count)

    return Step(PARTIAL, wants, edit)


def targets(editor: Editor, labels: fx.Node, ignored: int, weight: fx.Node | None = None) -> fx.Node:
    """What a mean loss divides by, over all ranks. It is 1 if no label counts, so that no gradient is NaN."""
    counted = editor.call("ne", labels, ignored)
    if weight is not None:
        counted = editor.call(
            "mul", editor.call(torch.take, weight, editor.call("mul", labels, counted)), counted
        )
    total = editor.call(all_reduce, editor.call("sum", counted), editor.axis)
    return editor.call("masked_fill", total, editor.call("eq", total, 0), 1)
