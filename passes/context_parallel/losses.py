"""Sums and means over the tokens, of which each rank makes one term."""

import math
from collections.abc import Sequence
from dataclasses import replace

from torch import Tensor, fx

from stagecut.compiler import all_reduce, info, specs
from stagecut.passes.context_parallel.rules import TokenRules, is_class_loss
from stagecut.passes.division.classes import label_weights
from stagecut.passes.division.indices import places, without
from stagecut.passes.division.states import PARTIAL, SHARED, Split, State
from stagecut.passes.division.steps import Editor, Step, argument, is_tensor, shape, torch_name
from stagecut.passes.fused_loss.chunked_loss import ChunkedLoss


def over_tokens(rules: TokenRules, node: fx.Node, source: fx.Node, split: Split) -> Step | None:
    if not is_tensor(node) or any(specs(each)[0].dynamic for each in (node, *node.all_input_nodes)):
        return None
    if isinstance(loss := info(node).replacement, ChunkedLoss):
        has_rows = source is node.args[0] and split.dim == 0 and node.graph is rules.ir.graph
        return _fused_loss(rules, node, loss, split) if has_rows else None
    if is_class_loss(node) and source is argument(node, 0, "input") and not shape(node):
        return _class_loss(node, split)
    if torch_name(node) not in ("sum", "mean"):
        return None
    if argument(node, 1, "dim") is not None:
        return rules.summed(node, source, split)
    terms = math.prod(shape(source))

    def edit(editor: Editor) -> None:
        editor.become("div", editor.call("sum", *node.args, **node.kwargs), terms)

    return Step(PARTIAL, {source: split.owned().complete()}, edit if torch_name(node) == "mean" else None)


def _class_loss(node: fx.Node, split: Split) -> Step | None:
    source, target = argument(node, 0, "input"), argument(node, 1, "target")
    is_deprecated = argument(node, 3, "size_average") is not None or argument(node, 5, "reduce") is not None
    if is_deprecated or split.dim == 1 or len(shape(source)) < 2:
        return None
    own = split.along(max(0, split.dim - 1))
    wants: dict[fx.Node, State] = dict.fromkeys(node.all_input_nodes, SHARED)

    def edit(editor: Editor) -> None:
        ignored = argument(node, 4, "ignore_index", -100)
        labels = _counted_once(editor, argument(node, 1, "target"), own, ignored)
        editor.set(1, "target", labels)
        if argument(node, 6, "reduction", "mean") == "mean":
            editor.set(6, "reduction", "sum")
            divisor = _divisor(editor, labels, ignored, argument(node, 2, "weight"))
            editor.become("div", editor.call(node.target, *node.args, **node.kwargs), divisor)

    return Step(PARTIAL, wants | {source: split, target: own}, edit)


def _fused_loss(rules: TokenRules, node: fx.Node, loss: ChunkedLoss, split: Split) -> Step:
    share, cost = split.sizes[0] / split.size, info(node).cost
    saved = cost.saved_bytes * share
    if loss.chunks > 1:  # It keeps the weight's gradient, which is as large for any number of rows.
        saved = cost.saved_bytes - specs(node.all_input_nodes[0])[0].nbytes * (1 - share)
    chunks = max(min(loss.chunks, 2), math.ceil(loss.chunks * share))

    def sum_instead() -> None:
        summed = replace(loss, reduction="sum", chunks=chunks)
        term = rules.ir.replace_node(node, str(node.target), summed, *node.args)
        working = cost.working_bytes * share * loss.chunks / chunks
        rules.ir.set_cost(term, **vars(replace(cost * share, saved_bytes=saved, working_bytes=working)))

    def edit(editor: Editor) -> None:
        labels = _counted_once(editor, node.all_input_nodes[1], split, loss.ignore_index)
        node.update_arg(1, labels)
        rules.last_edits.append(sum_instead)
        if loss.reduction == "mean":
            after, readers = Editor(node.next, editor.axis), set(node.users)
            mean = after.call("div", node, _divisor(after, labels, loss.ignore_index, None))
            node.replace_all_uses_with(mean, readers.__contains__)

    return Step(PARTIAL, dict.fromkeys(node.all_input_nodes, split), edit)


def _counted_once(editor: Editor, labels: fx.Node, split: Split, ignored: int) -> fx.Node:
    """A token that several ranks have counts on the first."""
    if not split.overlaps:
        return labels
    pairs = zip(split.spread().parts, split.spread().owned().parts, strict=True)
    repeated = editor.each(places(without(part, own), part) for part, own in pairs)
    return editor.call(ignore, labels, split.dim, repeated, ignored)


def ignore(labels: Tensor, dim: int, ranges: Sequence[range], ignored: int) -> Tensor:
    labels = labels.clone()
    for each in ranges:
        labels.narrow(dim, each.start, len(each)).fill_(ignored)
    return labels


def _divisor(editor: Editor, labels: fx.Node, ignored: int, weight: fx.Node | None) -> fx.Node:
    """That of a mean over all ranks. It is 1 if no label counts, so that no gradient is NaN."""
    own = editor.call("sum", editor.call(label_weights, labels, ignored, weight))
    total = editor.call(all_reduce, own, editor.axis)
    return editor.call("masked_fill", total, editor.call("eq", total, 0), 1)
