"""Divides one block: its row products by their inputs, and all that leads to them as they need it."""

from collections.abc import Mapping

from torch import fx

from stagecut.passes.division.propagation import Analysis, Needs, wishes
from stagecut.passes.division.states import SHARED, WHOLE, Split, State
from stagecut.passes.division.steps import Step, draws
from stagecut.passes.tensor_parallel.products import Product, find_products, find_rows, parts_of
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
        #: The products that are divided though their readers need all of them.
        self._gathered: set[fx.Node] = set()
        while True:
            self.without_rule.clear()
            self._gathered.clear()
            self.steps = analysis.propagate(self._decide)
            if not (found := self._inner_sums(self.steps)):
                break
            self._chosen |= found
        cheapest_gradient_sums(analysis, self.steps)

    def _decide(self, node: fx.Node, needs: Needs) -> Step | None:
        if node in self._chosen:
            return self._chosen[node]
        product, is_part = self.products.get(node), any(isinstance(need, Split) for need in needs)
        if product and not is_part and self._is_worth_gathering(product, needs[0]):
            self._gathered.add(node)
            needs = [parts_of(product.dim, product.outputs, self._ranks)]
        step = self.analysis.as_needed(node, needs)
        if step and draws(node) and isinstance(made := step.item(0), Split) and made.overlaps:
            # Ranks that share an index must draw the same for it.
            step = Step.undivided(node, SHARED)
        if step is None and is_part and node in self.analysis.weighted:
            self.without_rule.append(node)
        return step

    def _is_worth_gathering(self, product: Product, need: State | None) -> bool:
        """A narrow product, such as a router's or that of a key head which all ranks use, is not."""
        least = product.inputs + 1 if need is SHARED else product.inputs / 2
        return product.outputs >= max(least, self._ranks)

    def _inner_sums(self, steps: Mapping[fx.Node, Step]) -> dict[fx.Node, Step]:
        """Steps for sums over a dimension that other readers need divided, as in a norm over all heads."""
        analysis, wished = self.analysis, {}
        undivided = self._gathered | {node for node, step in steps.items() if step.made in (WHOLE, SHARED)}
        for node in analysis.nodes:
            splits = [each for each in wishes(node, steps) if isinstance(each, Split)]
            if splits and node in undivided and node in analysis.weighted and node in analysis.activations:
                wished[node] = splits[0]
        wished = analysis.follow(wished, undivided.__contains__)
        found = {}
        for node in analysis.nodes:
            if node in undivided and node not in self._chosen and node not in analysis.fixed:
                for source in (each for each in node.all_input_nodes if each in wished):
                    if step := analysis.rules.summed(node, source, wished[source]):
                        found[node] = step
        return found
