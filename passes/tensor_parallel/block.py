"""Divides one block: its row products by their inputs, and all that leads to them as they need it."""

from collections.abc import Mapping

from torch import fx

from stagecut.passes.division.propagation import Analysis, Needs, wishes
from stagecut.passes.division.states import SHARED, WHOLE, Split
from stagecut.passes.division.steps import Step, draws, is_tensor
from stagecut.passes.tensor_parallel.products import find_products, find_rows, parts_of
from stagecut.passes.tensor_parallel.sums import cheapest_gradient_sums, merged_sums


class BlockDivision:
    def __init__(self, analysis: Analysis, ranks: int, experts: Mapping[fx.Node, Step]) -> None:
        self.analysis, self._ranks = analysis, ranks
        self.products = find_products(analysis)
        rows = find_rows(analysis, self.products, ranks)
        self._chosen = merged_sums(analysis, self.products, [*rows, *experts]) | dict(experts)
        for node, split in rows.items():
            if step := analysis.rules.summed(node, self.products[node].source, split):
                self._chosen[node] = step
        #: The operations that are computed whole for want of a rule, though a rank needs only a part.
        self.without_rule: list[fx.Node] = []
        while True:
            self.without_rule.clear()
            self.steps = analysis.propagate(self._decide)
            if not (found := self._inner_sums(self.steps)):
                break
            self._chosen |= found
        cheapest_gradient_sums(analysis, self.steps)

    def _decide(self, node: fx.Node, needs: Needs) -> Step | None:
        if node in self._chosen:
            return self._chosen[node]
        product, is_part = self.products.get(node), any(isinstance(need, Split) for need in needs)
        if (
            product
            and not is_part
            and 2 * product.outputs >= product.inputs
            and product.outputs >= self._ranks
        ):
            # Its result is gathered. For a narrow one, such as a router, that would cost more than it saves.
            needs = [parts_of(product.dim, product.outputs, self._ranks)]
        step = self.analysis.as_needed(node, needs)
        if step and draws(node) and any(isinstance(need, Split) and need.overlaps for need in needs):
            # Ranks that share an index must draw the same for it.
            step = Step.undivided(node, SHARED)
        if step is None and is_part and node in self.analysis.weighted:
            self.without_rule.append(node)
        return step

    def _inner_sums(self, steps: Mapping[fx.Node, Step]) -> dict[fx.Node, Step]:
        """Steps for sums over a dimension that other readers need divided, as in a norm over all heads."""
        analysis, wished = self.analysis, {}
        for node in analysis.nodes:
            splits = [each for each in wishes(node, steps) if isinstance(each, Split)]
            if (
                splits
                and steps[node].made in (WHOLE, SHARED)
                and node in analysis.weighted & analysis.activations
            ):
                wished[node] = splits[0]
        wished = analysis.follow(wished, lambda node: steps[node].made in (WHOLE, SHARED))
        found = {}
        for node in analysis.nodes[:-1]:
            if node in self._chosen or node in analysis.fixed or not is_tensor(node):
                continue
            is_gathered = node in self.products and not any(isinstance(w, Split) for w in wishes(node, steps))
            if not is_gathered and steps[node].made not in (WHOLE, SHARED):
                continue
            for source in (each for each in node.all_input_nodes if each in wished):
                if step := analysis.rules.summed(node, source, wished[source]):
                    found[node] = step
        return found
