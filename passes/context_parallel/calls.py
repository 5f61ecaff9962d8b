"""Divides what one call does."""

from collections.abc import Sequence
from typing import Any

from torch import fx

from stagecut.compiler import Axis, info, tensor_inputs
from stagecut.passes.context_parallel.graph import GraphDivision
from stagecut.passes.context_parallel.rules import TokenRules
from stagecut.passes.context_parallel.tokens import Tokens
from stagecut.passes.division.propagation import Analysis, Needs
from stagecut.passes.division.rewriting import rewrite
from stagecut.passes.division.states import SHARED, WHOLE, Split, State, join
from stagecut.passes.division.steps import Editor, Step, draws, is_tensor, shape


class CallDivision:
    """For a call whose inputs are `entering` by tokens, or else that makes the parts that are `needed`.

    Calls that are alike share one.
    """

    def __init__(
        self,
        analysis: Analysis,
        rules: TokenRules,
        axis: Axis,
        entering: Sequence[Split | None],
        needed: Needs = (),
    ) -> None:
        self._analysis, self._ir, self._axis, self._is_rewritten = analysis, rules.ir, axis, False
        inputs, output = analysis.graph.find_nodes(op="placeholder"), analysis.nodes[-1]
        returned: Any = output.args[0]
        tokens = Tokens(
            analysis, rules, {at: split for at, split in zip(inputs, entering, strict=True) if split}
        )
        tokens.walk()
        results: dict[fx.Node, State] = {each: tokens.splits.get(each, SHARED) for each in analysis.results}
        for result in analysis.results if needed else ():
            results[result] = join(
                need for need, at in zip(needed, returned, strict=True) if need and at is result
            )
        self.division = division = GraphDivision(tokens, axis.size, results)
        self._given: dict[fx.Node, State] = dict.fromkeys(analysis.graph.find_nodes(op="get_attr"), SHARED)
        for each in inputs:
            wanted = division.wanted(each) if needed and each not in analysis.fixed else SHARED
            self._given[each] = tokens.splits.get(each) or (wanted if isinstance(wanted, Split) else SHARED)
        division.settle(self._given)
        for result, state in results.items():
            if not isinstance(state, Split):
                results[result] = WHOLE if division.held(result) is WHOLE else SHARED
        self._inputs = [self._given[each] for each in inputs]
        self._results = tuple(results.get(each, SHARED) for each in returned)

    def step(self, call: fx.Node) -> Step | None:
        """None if the call is passed one value twice, and wants it in two states."""
        inputs = tensor_inputs(call)
        wants: dict[fx.Node, State] = {}
        for source, state in zip(inputs, self._inputs, strict=True):
            if wants.setdefault(source, state) != state:
                return None
        local = [
            state.shapes(shape(each))[0] if isinstance(state, Split) else shape(each)
            for each, state in zip(inputs, self._inputs, strict=True)
        ]

        def edit(editor: Editor) -> None:
            self._rewrite()
            # The body takes its shapes from the inputs, which an edit before them may have outdated.
            pairs = zip(tensor_inputs(call), local, strict=True)
            if any(self._ir.info(each).value.shape != sizes for each, sizes in pairs):  # type: ignore[union-attr]
                self._ir.refresh(until=call.prev)
            self._ir.replace_inside(call, self._analysis.graph)

        return Step(self._results[0] if is_tensor(call) else self._results, wants, edit)

    def _rewrite(self) -> None:
        if not self._is_rewritten:
            self._is_rewritten = True
            apply_steps(self.division, self._given, self._axis)


def apply_steps(division: GraphDivision, given: dict[fx.Node, State], axis: Axis) -> None:
    for node, step in division.steps.items():
        if isinstance(step.made, Split) and info(node).call and info(node).call.opaque and draws(node):  # type: ignore[union-attr]
            division.tokens.rules.ir.divide_random(node, axis)
    rewrite(division.analysis, division.steps, given, axis)
