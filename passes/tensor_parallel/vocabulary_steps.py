"""The steps for an embedding, and for a cross-entropy, of which each rank has some of the vocabulary."""

from typing import Any

import torch
from torch import fx
from torch.nn import functional

from stagecut.compiler import IR, Axis, all_gather, all_reduce, info, specs
from stagecut.passes.division.classes import (
    STATISTICS,
    class_statistics,
    is_foreign,
    label_weights,
    own_indices,
    precise,
    token_losses,
)
from stagecut.passes.division.states import PARTIAL, WHOLE, Split, State
from stagecut.passes.division.steps import Editor, Step, argument, shape
from stagecut.passes.fused_loss.chunked_loss import ChunkedLoss
from stagecut.passes.fused_loss.chunked_statistics import ChunkedStatistics
from stagecut.passes.fused_loss.fused_loss import options_of


def _starts(editor: Editor, split: Split) -> Any:
    return editor.each(part[0].start for part in split.parts)


def table_of(node: fx.Node) -> fx.Node | None:
    """The weight of a look-up that treats each row by itself."""
    if node.target is not functional.embedding or specs(node)[0].dynamic:
        return None
    is_plain = argument(node, 3, "max_norm") is None and not argument(node, 5, "scale_grad_by_freq")
    table: fx.Node = argument(node, 1, "weight")
    return table if is_plain and not argument(node, 6, "sparse") and info(table).weight else None


def lookup_step(node: fx.Node, rows: Split, summed: bool) -> Step:
    """Each rank looks up its own rows, and has zeros for the other tokens."""
    padding = argument(node, 2, "padding_idx")
    padding = None if padding is None else padding % rows.size

    def edit(editor: Editor) -> None:
        indices, own = argument(node, 0, "input"), (_starts(editor, rows), editor.each(rows.sizes))
        places = editor.call(own_indices, indices, *own, rows.size)
        paddings = editor.each(part.index(padding) if padding in part else None for (part,) in rows.parts)  # type: ignore[arg-type]
        found = editor.call(functional.embedding, places, argument(node, 1, "weight"), paddings)
        foreign = editor.call("unsqueeze", editor.call(is_foreign, indices, *own), -1)
        if summed:
            editor.become(all_reduce, editor.call("masked_fill", found, foreign, 0), editor.axis)
        else:
            editor.become("masked_fill", found, foreign, 0)

    wants: dict[fx.Node, State] = {argument(node, 0, "input"): WHOLE, argument(node, 1, "weight"): rows}
    return Step(WHOLE if summed else PARTIAL, wants, edit)


def loss_step(node: fx.Node, classes: Split) -> Step | None:
    """For a cross-entropy whose input is divided so."""
    options, dtype = options_of(node), specs(node)[0].dtype
    logits = options["input"]
    is_deprecated = options["size_average"] is not None or options["reduce"] is not None
    if is_deprecated or specs(options["target"])[0].dtype.is_floating_point:
        return None
    if classes.dim != 1 or classes.repeats > 1 or any(len(part) != 1 for part in classes.parts):
        return None
    is_last = len(shape(logits)) == 2

    def edit(editor: Editor) -> None:
        now = options_of(node)
        scores = now["input"] if is_last else editor.call("movedim", now["input"], 1, -1)
        labels, ignored, weight, smoothing = (
            now[key] for key in ("target", "ignore_index", "weight", "label_smoothing")
        )
        weights = bool(smoothing) and (True if weight is None else weight)
        start = _starts(editor, classes)
        statistics = editor.call(class_statistics, scores, labels, start, classes.size, ignored, weights)
        loss = _reduced(
            editor, statistics, labels, classes.size, ignored, now["reduction"], weight, smoothing
        )
        editor.become("to", loss, dtype, copy=True)

    wants: dict[fx.Node, State] = dict.fromkeys(node.all_input_nodes, WHOLE)
    return Step(WHOLE, wants | {logits: classes}, edit)


def divide_fused(ir: IR, node: fx.Node, classes: Split, axis: Axis) -> None:
    """Turns the node of `FusedLoss` into that of this rank's classes, and the loss that follows from it."""
    loss, (rows, labels), before = info(node).replacement, node.all_input_nodes, specs(node)[0]
    assert isinstance(loss, ChunkedLoss)
    path, cost, readers = (
        str(node.target),
        info(node).cost * (classes.sizes[0] / classes.size),
        set(node.users),
    )
    start = _starts(Editor(node, axis), classes)
    node = ir.replace_node(node, path, ChunkedStatistics(loss, classes.size), rows, labels, start)
    info(node).value = type(before)((*shape(labels), STATISTICS), precise(loss.dtype), before.requires_grad)
    ir.set_cost(node, **vars(cost))
    if loss.chunks > 1:
        products = 1 + specs(rows)[0].requires_grad + ir.modules[path].get_parameter("weight").requires_grad
        kept = specs(rows)[0].nbytes + specs(node)[0].nbytes
        ir.set_cost(
            node, forward=cost.total / products, input_grad=cost.total * (products > 1), saved_bytes=kept
        )
    editor = Editor(node.next, axis)
    result = editor.call(
        "to", _reduced(editor, node, labels, classes.size, loss.ignore_index, loss.reduction), loss.dtype
    )
    node.replace_all_uses_with(result, readers.__contains__)


def _reduced(
    editor: Editor,
    statistics: fx.Node,
    labels: fx.Node,
    classes: int,
    ignored: int,
    reduction: str,
    weight: fx.Node | None = None,
    smoothing: float = 0.0,
) -> fx.Node:
    everyones = editor.call(all_gather, statistics, editor.axis, -1)
    losses = editor.call(token_losses, everyones, labels, classes, ignored, weight, smoothing)
    if reduction == "none":
        return losses
    total = editor.call("sum", losses)
    if reduction == "sum":
        return total
    return editor.call(
        torch.div, total, editor.call("sum", editor.call(label_weights, labels, ignored, weight))
    )
