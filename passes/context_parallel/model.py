"""Divides the model's own graph, in which each call is one node."""

import os
from collections import defaultdict
from collections.abc import Hashable
from typing import Any

from torch import fx

from stagecut.compiler import IR, Axis, ancestors, info, specs, tensor_inputs
from stagecut.passes.context_parallel.calls import CallDivision, apply_steps
from stagecut.passes.context_parallel.graph import GraphDivision, by_rule
from stagecut.passes.context_parallel.rules import TokenRules
from stagecut.passes.context_parallel.tokens import Tokens, find_tokens
from stagecut.passes.division.kernels import kernel_name, kernel_of
from stagecut.passes.division.propagation import Analysis, Needs
from stagecut.passes.division.states import SHARED, WHOLE, Split, State
from stagecut.passes.division.steps import Step, is_tensor, shape, torch_name
from stagecut.passes.division.unread import drop_unread


class ModelDivision:
    """Tokens are divided from each block's input forwards, and what leads there makes only what is needed.

    What follows from the batch alone, such as positions, masks and labels, is made whole and then sliced.
    """

    def __init__(self, ir: IR, rules: TokenRules, axis: Axis) -> None:
        self._ir, self._rules, self._axis = ir, rules, axis
        self._known: dict[Hashable, CallDivision] = {}
        self.calls: dict[fx.Node, CallDivision] = {}
        drop_unread(ir, Analysis(ir.graph, rules).weighted)
        self._analysis = analysis = Analysis(ir.graph, rules)
        self._tokens = tokens = Tokens(analysis, rules, {})
        for node in analysis.nodes[:-1]:
            if self._can_open(node) and (step := self._by_tokens(node)):
                tokens.add(node, step)
            else:
                tokens.visit(node)
        returned: Any = ir.graph.output_node().args[0]
        results = dict.fromkeys([returned[0]] if ir.with_loss else analysis.results, WHOLE)
        self._division = GraphDivision(tokens, axis.size, results, self._as_needed)
        self._given: dict[fx.Node, State] = dict.fromkeys(ir.graph.find_nodes(op="get_attr"), SHARED)
        self._division.settle(self._given)

    def _can_open(self, node: fx.Node) -> bool:
        details, inputs = info(node), tensor_inputs(node)
        if not details.call or details.leaf or self._ir.why_closed(node) or self._rules.is_declared(node):
            return False
        return self._tokens.can_divide(node) and all(map(is_tensor, inputs)) and not details.effects.writes

    def _by_tokens(self, node: fx.Node) -> Step | None:
        tokens, inputs = self._tokens, tensor_inputs(node)
        entering = [tokens.splits.get(each) for each in inputs]
        stream = _stream(node)
        if stream is not None and not entering[stream] and inputs[stream] in tokens.mixed:
            entering[stream] = tokens.like(inputs[stream])
        if stream is not None and not entering[stream] and info(node).block:
            analysis = Analysis(self._rules.flattened(self._ir, node), self._rules)
            source = analysis.graph.find_nodes(op="placeholder")[stream]
            if source not in analysis.fixed:
                entering[stream] = find_tokens(analysis, self._rules, source, self._axis.size)
        if stream is not None:
            entering = [
                entering[stream] if each is inputs[stream] else own
                for each, own in zip(inputs, entering, strict=True)
            ]
        return self._divide(node, tuple(entering), ()) if any(entering) else None

    def _as_needed(self, node: fx.Node, needs: Needs) -> Step | None:
        if not info(node).call and not node.users and not specs(node):
            effects = info(node).effects
            return None if effects.state or effects.kept or effects.writes else Step(SHARED, {})
        if node not in self._analysis.weighted:
            return None
        is_part = any(isinstance(need, Split) for need in needs) and WHOLE not in needs
        if not self._can_open(node):
            return by_rule(self._rules, node, needs)
        if not is_part and not self._rules.has_own_backward(node):
            return None
        needs = tuple(SHARED if need is WHOLE else need for need in needs)
        return self._divide(node, (None,) * len(tensor_inputs(node)), needs)

    def _divide(self, node: fx.Node, entering: tuple[Split | None, ...], needs: Needs) -> Step | None:
        key = (
            self._ir.likeness(node),
            tuple(info(each).value for each in tensor_inputs(node)),
            entering,
            needs,
        )
        if key not in self._known:
            analysis = Analysis(self._rules.flattened(self._ir, node), self._rules)
            self._known[key] = CallDivision(analysis, self._rules, self._axis, entering, needs)
        if step := self._known[key].step(node):
            self.calls[node] = self._known[key]
            # As a graph it takes tensors, and none of the objects that held them.
            node.args, node.kwargs = tuple(tensor_inputs(node)), {}
        return step

    def apply(self) -> None:
        for node, step in self._division.steps.items():
            if isinstance(made := step.made, Split) and len(set(made.sizes)) > 1:
                info(node).uneven = True
        apply_steps(self._division, self._given, self._axis)
        for edit in self._rules.last_edits:
            edit()

    def divides_a_block(self) -> bool:
        return any(info(node).block for node in self._tokens.steps)

    def notes(self) -> list[str]:
        """What every rank computes whole, and its share of the work."""
        costs: dict[str, float] = defaultdict(float)
        divisions = [self._division, *(each.division for each in self.calls.values())]
        around = ancestors(self._ir.repeated_blocks())
        calls = self._ir.graph.find_nodes(op="call_module")
        blocks = [
            each for each in calls if (info(each).block or each.target in around) and each not in self.calls
        ]
        for node in dict.fromkeys(blocks) | dict.fromkeys(self._division.without_rule):
            costs[self._describe(node)] += info(node).cost.total
        for node in (node for division in divisions[1:] for node in division.without_rule):
            costs[self._describe(node)] += info(node).cost.total
        total = sum(info(node).cost.total for node in self._analysis.nodes) or 1.0
        return [
            f"{text}, so each rank computes it whole: {cost / total:.1%} of the work."
            for text, cost in costs.items()
        ]

    def _describe(self, node: fx.Node) -> str:
        if node in self._rules.uneven:
            return "what TensorParallel divides unevenly, such as heads, is not divided again"
        name = torch_name(node) or kernel_name(kernel_of(node)).rpartition(".")[2]
        reason = info(node).leaf or self._ir.why_closed(node) if node.op == "call_module" else None
        if reason:
            return f"{name} cannot be opened ({reason})"
        if info(node).block:
            return f"{name} has no tokens to divide"
        return f"{name} ({os.path.basename(info(node).origin.source)}) has no rule"


def _stream(node: fx.Node) -> int | None:
    """The place of the input that the call passes on: the first that is shaped like a result, if any is."""
    places = [
        (at, specs(each)[0])
        for at, each in enumerate(tensor_inputs(node))
        if specs(each)[0].dtype.is_floating_point and len(shape(each)) > 1
    ]
    places = [(at, spec) for at, spec in places if not spec.dynamic and not spec.on_host]
    alike = (at for at, spec in places if spec.shape in (each.shape for each in specs(node)))
    return next(alike, places[0][0] if places else None)
