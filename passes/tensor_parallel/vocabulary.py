"""Divides the vocabulary: the rows of the embedding, the classes of the head, and the loss over them."""

import itertools
import os
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

from torch import fx
from torch.nn import functional

from stagecut.compiler import IR, Axis, StagecutError, all_gather, info, scatter, short_bytes, specs
from stagecut.passes.division.propagation import Analysis, Needs, wishes
from stagecut.passes.division.rewriting import rewrite
from stagecut.passes.division.rules import Rules
from stagecut.passes.division.states import SHARED, WHOLE, Split, State, join
from stagecut.passes.division.steps import Editor, Step, argument, is_tensor, shape, torch_name
from stagecut.passes.division.taking import take
from stagecut.passes.division.unread import drop_unread, is_idle
from stagecut.passes.division.weights import store
from stagecut.passes.fused_loss.chunked_loss import ChunkedLoss
from stagecut.passes.fused_loss.fused_loss import holds_cross_entropy
from stagecut.passes.tensor_parallel.products import find_products, parts_of
from stagecut.passes.tensor_parallel.vocabulary_steps import divide_fused, lookup_step, loss_step, table_of

_DECISION = "vocabulary"


def divide_vocabulary(ir: IR, rules: Rules, axis: Axis, divided: Collection[fx.Node]) -> list[str]:
    """Leaves the calls that are `divided` already as they are. Returns lines for the plan."""
    ir.refresh()
    pinned = ir.pinned.decisions[_DECISION] if ir.pinned else None
    ends = {name for name, each in ir.parameters().items() if each.role in ("embedding", "head")}
    opened = _open(ir, ends | set(pinned or ()), divided)
    first = _Division(ir, rules, axis, ends if pinned is None else set(pinned))
    drop_unread(ir, first.touched())
    division = _Division(ir, rules, axis, first.weights)
    # A weight that another reader needs whole stays whole, which may leave one more reader undivided.
    while pinned is None and not division.weights <= division.storage().keys():
        division = _Division(ir, rules, axis, division.weights & division.storage().keys())
    stored = ir.decisions[_DECISION] = division.storage() if pinned is None else pinned
    notes = division.notes(stored) + _left_whole(ir, first.weights, ends, stored)
    division.apply(stored)
    ir.fold(opened)
    return notes


def _open(ir: IR, weights: set[str], divided: Collection[fx.Node]) -> list[Any]:
    """Opens the readers of these weights, losses, and modules such as dropout. Returns what to fold."""
    pending, opened = list(ir.graph.nodes), []
    while pending:
        node = pending.pop()
        details = info(node)
        if not details.call or details.block or details.leaf or node in divided or ir.why_closed(node):
            continue
        if details.call.parameters:
            is_wanted = not weights.isdisjoint(details.call.parameters)
        else:
            shapes = [[spec.shape for spec in specs(each)] for each in (node, *node.all_input_nodes)]
            keeps_shape = node.op == "call_module" and shapes[1:] == shapes[:1] and not details.call.optional
            is_wanted = keeps_shape or holds_cross_entropy(ir, node)
        if is_wanted:
            opened.append(node.target)
            pending += ir.open(node)
    return opened


class _Division:
    """The steps that follow if the embeddings and heads among `weights` are divided."""

    def __init__(self, ir: IR, rules: Rules, axis: Axis, weights: set[str]) -> None:
        self._ir, self._rules, self._axis = ir, rules, axis
        self._analysis = analysis = Analysis(ir.graph, rules)
        self._lookups, self._heads, self._fused = _find_ends(ir, analysis, weights, axis.size)
        #: The matrices that it would divide.
        self.weights = {*self._lookups.values(), *(name for name, _ in (self._heads | self._fused).values())}
        self._logits = analysis.follow(
            {node: split for node, (_, split) in self._heads.items()}, lambda node: not info(node).call
        )
        # With sequence parallelism, what lies between the embedding and the blocks, or those and the head.
        self._embedded = self._reached(
            self._lookups, lambda node: torch_name(node) and not _is_mine(node, axis)
        )
        self._scatters = [
            node
            for node in analysis.nodes
            if node.target is scatter and _is_mine(node, axis) and node.args[0] in self._embedded
        ]
        gathers = [node for node in analysis.nodes if node.target is all_gather and _is_mine(node, axis)]
        self._gathered = self._reached(
            gathers, lambda node: len(node.all_input_nodes) == 1 and (torch_name(node) or node.target is take)
        )
        self._written = analysis.fixed & self._lookups.keys()
        analysis.fixed -= self._written
        self._steps = analysis.propagate(self._decide)

    def _reached(self, starts: Iterable[fx.Node], enters: Callable[[fx.Node], Any]) -> set[fx.Node]:
        found = set(starts)
        for node in self._analysis.nodes:
            if not found.isdisjoint(node.all_input_nodes) and enters(node):
                found.add(node)
        return found

    def touched(self) -> set[fx.Node]:
        """The values that a rank may have only a part of."""
        return {*self._logits, *(self._embedded if self._scatters else ())}

    def _parts(self, name: str) -> Split:
        return parts_of(0, self._ir.layout(name).shape[0], self._axis.size)

    def _decide(self, node: fx.Node, needs: Needs) -> Step | None:
        is_part = is_tensor(node) and isinstance(needs[0], Split)
        if node in self._lookups:
            return lookup_step(node, self._parts(self._lookups[node]), node in self._written or not is_part)
        if node in self._fused:
            rows, labels = node.all_input_nodes
            weights = dict.fromkeys(_parameters(node), self._fused[node][1])
            return Step(WHOLE, {rows: SHARED, labels: WHOLE}, weights=weights)
        if node in self._logits and is_tensor(node):
            return self._rules.step(node, [self._logits[node]])
        if node.target is functional.cross_entropy and (
            classes := self._logits.get(argument(node, 0, "input"))
        ):
            return loss_step(node, classes)
        if node in self._scatters:
            return _scatter_step(node)
        if node in self._gathered and list(needs) == [SHARED]:
            if node.target is all_gather:
                return Step(SHARED, {}, lambda editor: editor.set(4, "partial_gradient", True))
            return Step.undivided(node, SHARED)
        if not specs(node) and is_idle(node):
            return Step(WHOLE, {})
        if is_part and node in self._analysis.weighted and not info(node).call:
            return self._rules.step(node, needs)
        return None

    def _reads(self) -> Iterable[tuple[str, State]]:
        for node in self._analysis.nodes:
            if info(node).weight:
                yield from ((str(node.target), wish) for wish in wishes(node, self._steps))
            yield from ((name, self._steps[node].weights.get(name, WHOLE)) for name in _parameters(node))

    def storage(self) -> dict[str, State]:
        """The weights of which all readers take this rank's part of the vocabulary: biases too."""
        ends = [
            *map(self._parts, self._lookups.values()),
            *(split for _, split in (self._heads | self._fused).values()),
        ]
        reads = sorted(self._reads(), key=lambda read: read[0])
        states = {
            name: join(state for _, state in own)
            for name, own in itertools.groupby(reads, lambda read: read[0])
        }
        shares = {split.parts for split in ends}
        return {
            name: state
            for name, state in states.items()
            if isinstance(state, Split) and state.parts in shares
        }

    def apply(self, stored: Mapping[str, State]) -> None:
        nodes, steps = self._analysis.nodes, self._steps
        for node in nodes:
            for name in _parameters(node):
                if steps[node].weights.get(name, WHOLE) != stored.get(name, WHOLE):
                    raise StagecutError(
                        f"{name} was placed for another batch, and {info(node).origin.path} now cannot "
                        "read it so. Keep the module that holds it whole, with LeafFusion(leaves=[...])."
                    )
        given = {node: stored.get(str(node.target), WHOLE) for node in nodes if info(node).weight}
        parts = {
            node
            for node in nodes
            if (given.get(node, WHOLE) if node.op in ("get_attr", "placeholder") else steps[node].made)
            is not WHOLE
        }
        changed = {
            node: step
            for node, step in steps.items()
            if node in parts
            or step.edit
            or any(want is not WHOLE or each in parts for each, want in step.wants.items())
        }
        for node, step in changed.items():
            info(node).uneven = isinstance(step.made, Split) and len(set(step.made.sizes)) > 1
        store(self._ir, self._axis, stored)
        rewrite(self._analysis, changed, given, self._axis)
        for node, (_, classes) in self._fused.items():
            divide_fused(self._ir, node, classes, self._axis)

    def notes(self, stored: Mapping[str, State]) -> list[str]:
        lines = [f"the vocabulary is divided in {', '.join(stored)}."] if stored else []
        for node, split in self._logits.items():
            readers = [each for each in node.users if self._steps[each].wants.get(node) in (WHOLE, SHARED)]
            if readers and specs(node):
                whole = specs(node)[0].nbytes
                lines.append(
                    f"{_describe(readers[0])} needs the logits whole, so each rank gathers and holds "
                    f"{short_bytes(whole)} a microbatch, in place of "
                    f"{short_bytes(whole * split.sizes[0] // split.size)}."
                )
        return lines


def _find_ends(
    ir: IR, analysis: Analysis, weights: set[str], ranks: int
) -> tuple[dict[fx.Node, str], dict[fx.Node, tuple[str, Split]], dict[fx.Node, tuple[str, Split]]]:
    """The look-ups of tokens, the heads' products and the fused losses, with their weights and classes.

    Positions, token types and a classifier's few labels are not worth a collective.
    """
    tables = {
        node: (str(table.target), shape(table)[0])
        for node in analysis.nodes
        if (table := table_of(node))
        and table.target in weights
        and argument(node, 0, "input") in analysis.activations
    }
    sizes = {rows for _, rows in tables.values()}
    heads, fused = {}, {}
    for node, product in find_products(analysis).items():
        sources = (_weight_behind(each) for each in node.all_input_nodes if each is not product.source)
        name = next((each for each in sources if each in weights), None)
        if (
            name
            and product.outputs >= ranks
            and (product.outputs in sizes or product.outputs > product.inputs)
        ):
            heads[node] = name, parts_of(product.dim, product.outputs, ranks)
    for node in (each for each in analysis.nodes if isinstance(info(each).replacement, ChunkedLoss)):
        name = next(
            (each for each in _parameters(node) if each in weights and len(ir.layout(each).shape) == 2), None
        )
        outputs, inputs = ir.layout(name).shape if name else (0, 0)
        if name and outputs >= ranks and (outputs in sizes or outputs > inputs or ir.pinned):
            fused[node] = name, parts_of(0, outputs, ranks)
    wanted = sizes & {split.size for _, split in (heads | fused).values()} or {max(sizes, default=0)}
    lookups = {
        node: name for node, (name, rows) in tables.items() if rows >= ranks and (rows in wanted or ir.pinned)
    }
    return lookups, heads, fused


def _weight_behind(node: fx.Node) -> str | None:
    """The weight that the node is, or is a cast or a transpose of."""
    while len(node.all_input_nodes) == 1 and not info(node).call:
        node = node.all_input_nodes[0]
    return str(node.target) if info(node).weight else None


def _parameters(node: fx.Node) -> tuple[str, ...]:
    call = info(node).call
    return call.parameters if call else ()


def _is_mine(node: fx.Node, axis: Axis) -> bool:
    return node.target in (scatter, all_gather) and argument(node, 1, "axis") == axis


def _scatter_step(node: fx.Node) -> Step:
    """It gives way to whatever makes its part with the least exchange."""
    source, dim = node.all_input_nodes[0], argument(node, 2, "dim")
    edges = itertools.pairwise(itertools.accumulate(argument(node, 3, "sizes"), initial=0))
    tokens = Split.of(dim, shape(source)[dim], ([range(*pair)] for pair in edges))

    def edit(editor: Editor) -> None:
        node.replace_all_uses_with(node.all_input_nodes[0])
        node.graph.erase_node(node)

    return Step(WHOLE, {source: tokens}, edit)


def _describe(node: fx.Node) -> str:
    if node.op == "output":
        return "the model's output"
    while not specs(node) and node.users:  # An object that holds the logits.
        node = next(iter(node.users))
    name = torch_name(node) or getattr(node.target, "__name__", type(node.target).__name__)
    return (
        f"{node.target if node.op == 'call_module' else name} ({os.path.basename(info(node).origin.source)})"
    )


def _left_whole(ir: IR, wanted: set[str], ends: set[str], stored: Mapping[str, State]) -> list[str]:
    reasons = dict.fromkeys(sorted(wanted - stored.keys()), "another reader needs all of it")
    for node in ir.graph.nodes:
        if not info(node).block and not info(node).replacement and info(node).call:
            reason = info(node).leaf or ir.why_closed(node)
            reasons |= {
                name: f"{info(node).origin.path} cannot be opened, as {reason}"
                for name in _parameters(node)
                if reason and name in ends
            }
    return [f"each rank holds {name} whole: {reason}." for name, reason in reasons.items()]
