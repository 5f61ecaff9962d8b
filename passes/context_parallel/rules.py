"""The rules that dividing tokens adds: for routed experts, losses, and what another axis has inserted."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import fx

from stagecut.compiler import (
    IR,
    PerRank,
    TokenTrials,
    all_gather,
    all_reduce,
    info,
    reduce_scatter,
    replicate,
    scatter,
    specs,
)
from stagecut.passes.context_parallel.late_backward import without_own_backward
from stagecut.passes.division.indices import within
from stagecut.passes.division.kernels import KernelRule, kernel_name, kernel_of
from stagecut.passes.division.labels import Label, Labels, labelled
from stagecut.passes.division.moves import CUTS, MOVES, RESHAPES, reshaped
from stagecut.passes.division.rules import Rules
from stagecut.passes.division.states import Split, State
from stagecut.passes.division.steps import Editor, Step, argument, is_tensor, shape, torch_name
from stagecut.passes.division.taking import take
from stagecut.passes.fused_loss.chunked_statistics import ChunkedStatistics

_DEALS = (scatter, reduce_scatter)
#: Code that names one of these may give a tensor a backward of its own.
_STEERS = frozenset({"apply", "register_hook", "register_prehook"})


class TokenRules(Rules):
    def __init__(self, declared: Mapping[Any, KernelRule], ir: IR) -> None:
        super().__init__(declared)
        self.ir, self._trials = ir, TokenTrials(ir.modules, ir.layouts)
        #: Those that infer the whole graph, and so must wait for all the others.
        self.last_edits: list[Callable[[], None]] = []
        #: The nodes whose shapes differ on another axis. They are divided by tokens or not at all.
        self.uneven: set[fx.Node] = set()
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
            return self._is_routed(node) and self._experts(node).needs_whole_gradient()
        owner = getattr(node.target, "__self__", None)
        if isinstance(owner, type) and issubclass(owner, torch.autograd.Function):
            return True
        if hasattr(node.target, "overloads") or hasattr(node.target, "overloadpacket"):
            return not kernel_name(node.target).startswith("aten.")
        return details.call is not None and any(map(self.has_own_backward, details.call.body.nodes))

    def may_get_own_backward(self, node: fx.Node) -> bool:
        """In a branch that lowering did not take."""
        call = info(node).call
        if (
            not call
            or call.experts
            or self.is_declared(node)
            or not any(each.requires_grad for each in specs(node))
        ):
            return False
        if call.opaque:
            return not _STEERS.isdisjoint(self.ir.names_in_reach(node))
        return any(map(self.may_get_own_backward, call.body.nodes))

    def watch_backward(self, node: fx.Node) -> None:
        names = self.ir.names_in_reach(node) - {each.rpartition(".")[2] for each in self._declared}
        watch = partial(without_own_backward, info(node).origin.module_class.__name__, names)
        self.ir.wrap(node, watch, label="on a term of its gradient")

    def _find_labels(self, node: fx.Node) -> Labels | None:
        dims: list[Label] = list(range(len(shape(node)))) if specs(node) else []
        if node.target in (all_reduce, replicate):
            return labelled(node, [(node.args[0], dims)])
        if node.target in (*_DEALS, all_gather, take):
            dims[moved_dim(node)] = None
            return labelled(node, [(node.args[0], dims)])
        if self._is_routed(node) and not self._experts(node).mixes_tokens():
            return labelled(node, [(each, [*dims[:-1], None]) for each in node.all_input_nodes])
        if isinstance(info(node).replacement, ChunkedStatistics):
            return labelled(node, [(node.args[0], [0, None]), (node.args[1], [0])])
        if dims and is_class_loss(node):
            source, target = argument(node, 0, "input"), argument(node, 1, "target")
            return labelled(node, [(source, [0, None, *dims[1:]]), (target, dims)])
        return super()._find_labels(node)

    def _experts(self, node: fx.Node) -> Any:
        return self._trials.of(node, self.ir.experts[str(node.target)])

    def _shrink_experts(self, node: fx.Node, made: Split, trials: Any) -> None:
        _shrink(node, made)
        # Partitioned experts are checked where they run.
        if self.ir.experts[str(node.target)].degree == 1:
            info(node).overrides += (trials.guard(self.ir.author),)

    def _is_routed(self, node: fx.Node) -> bool:
        """Whether it calls experts with tokens and each token's choices."""
        layer = self.ir.experts.get(str(node.target)) if node.op == "call_module" else None
        if layer is None or layer.kind not in ("fused", "routed") or not is_tensor(node):
            return False
        return all(is_tensor(each) and shape(each)[:-1] == shape(node)[:-1] for each in node.all_input_nodes)

    def step(self, node: fx.Node, needs: Sequence[State | None]) -> Step | None:
        need = needs[0]
        if node.target in (*_DEALS, all_gather) and isinstance(need, Split) and need.dim == moved_dim(node):
            return _across_axes(node, need)
        step = super().step(node, needs)
        if step and node in self.uneven and _names_shapes(node, step):
            return None
        if step is None or not isinstance(made := step.made, Split):
            return step
        if self._is_routed(node):
            trials = self._experts(node)  # By the time of the edit, its inputs are divided.
            return replace(step, edit=lambda _: self._shrink_experts(node, made, trials))
        if info(node).is_replaced:
            return replace(step, edit=lambda _: _shrink(node, made))
        if theirs := uneven_shapes(node, made.dim):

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


def _names_shapes(node: fx.Node, step: Step) -> bool:
    """Whether its edit writes one shape for all the ranks of another axis."""
    is_by_rank = isinstance(step.made, Split) and uneven_shapes(node, step.made.dim)
    return bool(step.edit) and torch_name(node) in (*MOVES, *CUTS) and not is_by_rank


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


def is_class_loss(node: fx.Node) -> bool:
    target = argument(node, 1, "target") if torch_name(node) in ("cross_entropy", "nll_loss") else None
    return isinstance(target, fx.Node) and not specs(target)[0].dtype.is_floating_point
