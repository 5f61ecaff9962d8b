"""The step by which one node makes a state that is needed."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import fx

from stagecut.compiler import IR, all_reduce, info, replicate, set_item, specs
from stagecut.passes.division.indices import coarsened, joined
from stagecut.passes.division.kernels import (
    BUILT_IN,
    KernelRule,
    is_spelled_out_activation,
    kernel_name,
    kernel_of,
)
from stagecut.passes.division.labels import Labels, is_depthwise, labels_of
from stagecut.passes.division.moves import CUTS, MOVES, RESHAPES, cut, reshaped
from stagecut.passes.division.states import PARTIAL, SHARED, Split, State, join
from stagecut.passes.division.steps import Editor, Step, argument, is_tensor, shape, torch_name
from stagecut.passes.division.taking import take


class Rules:
    """Those of torch's operations, and of the kernels in `declared`. A method gives None if there is none."""

    def __init__(self, declared: Mapping[Any, KernelRule]) -> None:
        self._declared = BUILT_IN | {kernel_name(kernel): rule for kernel, rule in declared.items()}
        #: The names of the declared kernels that no graph has called so far.
        self.unused = [kernel_name(kernel) for kernel in declared]
        self._activations: set[fx.Node] = set()
        self._labels: dict[fx.Node, Labels | None] = {}

    def flattened(self, ir: IR, node: fx.Node) -> fx.Graph:
        """The call's graph. Kernels with a rule stay calls, and so do activations that a pass might fuse."""

        def is_kernel(each: fx.Node) -> bool:
            call = info(each).call
            if call is None or call.parameters:
                return False
            if each.op == "call_module" and is_spelled_out_activation(each, ir.modules[call.path]):
                self._activations.add(each)
            return each in self._activations or kernel_name(kernel_of(each)) in self._declared

        graph = ir.flattened(node, is_kernel)
        called = {kernel_name(kernel_of(each)) for each in graph.nodes}
        self.unused = [name for name in self.unused if name not in called]
        return graph

    def labels(self, node: fx.Node) -> Labels | None:
        if node not in self._labels:
            self._labels[node] = self._find_labels(node) if _can_vary(node) else None
        return self._labels[node]

    def _find_labels(self, node: fx.Node) -> Labels | None:
        rule, call = self._declared.get(kernel_name(kernel_of(node))), info(node).call
        if node in self._activations:
            rule = KernelRule({0: "..."}, "...")
        if rule is None:
            return labels_of(node)
        return None if call and call.parameters else rule.labels(node)

    def step(self, node: fx.Node, needs: Sequence[State | None]) -> Step | None:
        """Makes at least the part that is needed of each result, which is a `Split` or `SHARED`."""
        name, need = torch_name(node), join(each for each in needs if each is not None)
        if not _can_vary(node):
            return None
        if name in CUTS and (step := cut(node, needs)):
            return step
        need = need.occupied().plain() if isinstance(need, Split) else need
        if not isinstance(need, Split):
            # Unlike a backward that the user wrote, torch's own are sure to be linear in the gradient.
            is_known = name or node.target is set_item or self.labels(node)
            return Step.undivided(node, SHARED) if is_known else None
        if name in MOVES and node.args and (step := MOVES[name](node, need)):
            return step
        labels = self.labels(node)
        if labels and any(need.dim in own for own in labels.inputs.values()):
            return _by_labels(node, labels, need)
        return _wide_norm(node, need) if name in ("layer_norm", "rms_norm") else None

    def summed(self, node: fx.Node, source: fx.Node, split: Split) -> Step | None:
        """Makes one term on each rank, from its part of a dimension of `source` that the node sums over."""
        labels = self.labels(node)
        label = labels.inputs[source][split.dim] if labels and source in labels.inputs else None
        if labels is None or not isinstance(label, str) or not is_tensor(node):
            return None
        split = split.owned().complete()
        if 0 in split.sizes and _is_convolution(node):
            return None  # With no input channels, torch gives no output channels, and not zeros.
        wants: dict[fx.Node, State] = {
            each: split.along(own.index(label))
            if label in own and shape(each)[own.index(label)] == split.size
            else SHARED
            for each, own in labels.inputs.items()
        }
        before, terms = (node.args, node.kwargs), math.prod(shape(source)) // max(1, math.prod(shape(node)))
        is_mean = torch_name(node) == "mean"

        def edit(editor: Editor) -> None:
            if is_mean:
                editor.become("div", editor.call("sum", *node.args, **node.kwargs), terms)
            elif labels.bias is not None:
                keys: list[Any] = [*range(len(before[0])), *before[1]]
                key = keys[[*before[0], *before[1].values()].index(labels.bias)]
                bias = node.args[key] if isinstance(key, int) else node.kwargs[key]
                once = editor.on_first_rank(bias)
                (node.update_arg if isinstance(key, int) else node.update_kwarg)(key, once)

        return Step(PARTIAL, wants, edit)

    def follow(self, node: fx.Node, source: fx.Node, split: Split) -> Split | None:
        """The part of the result that a rank can compute from just this part of `source`."""
        if not specs(node) or not is_tensor(source):
            return None
        if torch_name(node) in RESHAPES:
            found = reshaped(split, shape(source), shape(node))
            candidates = [found[1]] if found else []
        else:
            sizes = enumerate(shape(node))
            candidates = [split.along(dim) for dim, size in sizes if size == split.size]
        for candidate in candidates:
            step = self.step(node, [candidate] * len(specs(node)))
            wanted = step.wants.get(source) if step and step.item(0) == candidate else None
            if isinstance(wanted, Split) and wanted.includes(split) and split.includes(wanted):
                return candidate
        return None


def _can_vary(node: fx.Node) -> bool:
    details = info(node)
    if node.op in ("placeholder", "get_attr", "output") or details.effects.state or details.effects.hooks:
        return False
    return not any(spec.dynamic for each in (node, *node.all_input_nodes) for spec in specs(each))


def _is_convolution(node: fx.Node) -> bool:
    return (torch_name(node) or "").startswith("conv")


def _by_labels(node: fx.Node, labels: Labels, need: Split) -> Step | None:
    wants: dict[fx.Node, State] = {}
    regrouped = {}
    for source, own in labels.inputs.items():
        dim = own.index(need.dim) if need.dim in own else None
        if dim is None or shape(source)[dim] == 1:
            wants[source] = SHARED
        elif shape(source)[dim] == need.size:
            wants[source] = need.along(dim)
        elif need.size % shape(source)[dim] == 0:
            wants[source], copies = _groups(need, dim, shape(source)[dim])
            if copies:
                regrouped[source] = dim, copies
        else:
            return None
    given = _arguments(node)
    depthwise = _is_convolution(node) and need.dim == 1 and is_depthwise(node)

    def edit(editor: Editor) -> None:
        if depthwise:
            editor.set(6, "groups", editor.each(need.sizes))
        for source, local in dict(zip(given, _arguments(node), strict=True)).items():
            if source in regrouped:
                dim, copies = regrouped[source]
                node.replace_input_with(local, editor.call(take, local, dim, editor.each(copies)))

    return Step(need, wants, edit)


def _arguments(node: fx.Node) -> list[fx.Node]:
    found: list[Any] = []
    fx.map_arg((node.args, node.kwargs), found.append)  # type: ignore[arg-type]
    return found


def _groups(need: Split, dim: int, count: int) -> tuple[State, list[tuple[range, ...]] | None]:
    """The key heads for each rank's query heads. Kernels take equal groups, so some may be repeated."""
    width, parts = need.size // count, need.spread().parts
    copies, is_regular = [], True
    for part in parts:
        members = list(Counter(index // width for each in part for index in each).values())
        unit = math.gcd(*members)
        copies.append(
            joined(range(at, at + 1) for at, size in enumerate(members) for _ in range(size // unit))
        )
        is_regular &= len(set(members)) <= 1
    wanted = Split.of(dim, count, (coarsened(part, width) for part in parts))
    return wanted.plain(), None if is_regular else copies


def _wide_norm(node: fx.Node, need: Split) -> Step | None:
    """A norm over the divided dimension. The ranks sum their statistics."""
    normalized, centres = argument(node, 1, "normalized_shape"), torch_name(node) == "layer_norm"
    is_partition = not need.overlaps and sum(need.sizes) == need.size
    if not node.args or not is_partition or not (isinstance(normalized, int) or len(normalized) == 1):
        return None
    dtype = specs(node)[0].dtype
    working = torch.promote_types(dtype, torch.float32)
    eps = argument(node, 4, "eps", 1e-5) if centres else argument(node, 3, "eps")

    def edit(editor: Editor) -> None:
        def mean(value: fx.Node) -> fx.Node:
            total = editor.call(all_reduce, editor.call("sum", value, -1, keepdim=True), editor.axis)
            return editor.call("div", editor.call(replicate, total, editor.axis), need.size)

        value = editor.call("to", node.args[0], working)
        value = editor.call("sub", value, mean(value)) if centres else value
        spread = editor.call(
            "add", mean(editor.call("square", value)), torch.finfo(working).eps if eps is None else eps
        )
        value = editor.call("mul", value, editor.call("rsqrt", spread))
        if (weight := argument(node, 2, "weight")) is not None:
            value = editor.call("mul", value, weight)
        if centres and (bias := argument(node, 3, "bias")) is not None:
            value = editor.call("add", value, bias)
        editor.become("to", value, dtype)

    wants = {each: replace(need, dim=len(shape(each)) - 1) for each in node.all_input_nodes}
    return Step(need, wants, edit)
