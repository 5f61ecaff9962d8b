"""Follows divided tokens forwards through a graph."""

from collections.abc import Mapping

from torch import fx

from stagecut.compiler import specs
from stagecut.passes.context_parallel.losses import over_tokens
from stagecut.passes.context_parallel.rules import TokenRules
from stagecut.passes.context_parallel.uneven import find_uneven
from stagecut.passes.division.propagation import Analysis
from stagecut.passes.division.states import Split, State
from stagecut.passes.division.steps import Step, is_item, is_tensor, shape
from stagecut.passes.tensor_parallel.products import find_products, upstream


class Tokens:
    """The nodes that a rank can compute from its own tokens, each with its step.

    The other nodes that follow from tokens are *mixed*: attention, a convolution or a scan lies before them.
    The next product with a weight is computed by tokens again.
    """

    def __init__(self, analysis: Analysis, rules: TokenRules, entering: Mapping[fx.Node, Split]) -> None:
        self.analysis, self.rules = analysis, rules
        rules.uneven |= find_uneven(analysis.nodes, rules.ir)
        self.products = find_products(analysis)
        #: What reaches the results without passing a product: the residual stream.
        self.trunk = upstream(analysis, analysis.results, self.products, through_mixing=True)
        self.steps: dict[fx.Node, Step] = {}
        self.splits: dict[fx.Node, Split] = {}
        self.mixed: set[fx.Node] = set()
        #: For each divided value, the last products before it.
        self.origins: dict[fx.Node, set[fx.Node]] = {}
        self._by_shape: dict[tuple[int, ...], Split] = {}
        for node, split in entering.items():
            self.add(node, Step(split, {}))

    def add(self, node: fx.Node, step: Step) -> None:
        self.steps[node] = step
        sources = [self.origins[each] for each in node.all_input_nodes if each in self.origins]
        self.origins[node] = set().union(*sources) if sources and node not in self.products else {node}
        values = {node: step.item(0)} if is_tensor(node) else {
            item: step.item(item.args[1]) for item in node.users if is_item(item)  # type: ignore[arg-type]
        }  # fmt: skip
        for value, state in values.items():
            if isinstance(state, Split):
                self.splits[value], self.origins[value] = state, self.origins[node]
                if state.dim < len(shape(value)) - 1:
                    self._by_shape.setdefault(shape(value)[:-1], state)

    def walk(self) -> "Tokens":
        for node in self.analysis.nodes[:-1]:
            self.visit(node)
        for node in (each for each in self.products if each in self.splits):
            self._exchange_earlier(node)
        return self

    def _exchange_earlier(self, product: fx.Node) -> None:
        """Computes a gate or a norm before the product by tokens too, if that still takes one exchange."""
        found: list[tuple[fx.Node, Step]] = []
        exchanged, readers, best = self.mixed.intersection(product.all_input_nodes), {product}, 0
        rows, split = shape(product)[:-1], self.splits[product]
        if any(self.steps[product].wants[each] != split for each in exchanged):
            return
        for node in reversed(self.analysis.nodes if exchanged else ()):
            if node not in exchanged:
                continue
            is_private = is_tensor(node) and self.can_divide(node) and readers.issuperset(node.users)
            step = self.rules.step(node, [split]) if is_private else None
            sources = [each for each in node.all_input_nodes if each in self.mixed or each in self.splits]
            if not step or step.made != split or any(step.wants.get(each) != split for each in sources):
                break
            found.append((node, step))
            readers.add(node)
            exchanged = exchanged - {node} | self.mixed.intersection(sources)
            if [shape(each)[:-1] for each in exchanged] == [rows]:
                best = len(found)
        for node, step in reversed(found[:best]):
            self.mixed.remove(node)
            self.add(node, step)

    def visit(self, node: fx.Node) -> None:
        if node in self.steps or node in self.splits:
            return
        sources = [each for each in node.all_input_nodes if each in self.splits or each in self.mixed]
        if sources and self.can_divide(node) and (step := self._step(node, sources)):
            self.add(node, step)
        elif sources:
            self.mixed.add(node)

    def can_divide(self, node: fx.Node) -> bool:
        fixed = self.analysis.fixed
        if node in fixed or not specs(node) or is_item(node):
            return False
        return is_tensor(node) or all(is_item(user) and user not in fixed for user in node.users)

    def is_wide(self, node: fx.Node) -> bool:
        """Whether it is divided, and at least as large as the first value that is."""
        return node in self.splits and specs(node)[0].nbytes >= specs(next(iter(self.splits)))[0].nbytes

    def like(self, node: fx.Node) -> Split | None:
        """The tokens of a mixed value, if it has the rows of one that is divided. Any choice is right."""
        is_plain = is_tensor(node) and not specs(node)[0].dynamic
        return self._by_shape.get(shape(node)[:-1]) if is_plain else None

    def _step(self, node: fx.Node, sources: list[fx.Node]) -> Step | None:
        if not all(map(is_tensor, sources)):
            return None
        for source in (each for each in sources if each in self.splits):
            split = self.splits[source]
            # The residual stream stays divided, whatever is added to it.
            served = [source] if node in self.trunk and source in self.trunk else sources
            for candidate in self.rules.candidates(node, source, split):
                step = self.rules.step(node, [candidate] * len(specs(node)))
                if step and step.item(0) == candidate and self._serves(step, served):
                    return step
            if (step := over_tokens(self.rules, node, source, split)) and self._serves(step, [source]):
                return step
        rows = self.like(node) if node in self.products else None
        return self.rules.step(node, [rows]) if rows and rows.dim != self.products[node].dim else None

    def _serves(self, step: Step, sources: list[fx.Node]) -> bool:
        """Whether each rank has what the step wants of these."""
        return all(
            each in self.splits and is_within(step.wants.get(each), self.splits[each]) for each in sources
        )


def is_within(state: State | None, split: Split) -> bool:
    return isinstance(state, Split) and split.includes(state)


def find_tokens(analysis: Analysis, rules: TokenRules, stream: fx.Node, ranks: int) -> Split | None:
    """Tokens lie along the dimension of a block's input that its products leave alone, and that it mixes.

    Rows are never mixed. Dividing any dimension is right, so the longest one breaks a tie.
    """
    scores = {}
    for dim, size in enumerate(shape(stream)[:-1]):
        if size > 1:
            tokens = Tokens(analysis, rules, {stream: (split := Split.equal(dim, size, ranks))}).walk()
            divides = any(node in tokens.splits for node in tokens.products)
            scores[split] = divides, bool(tokens.mixed), size
    return max(scores, key=scores.__getitem__, default=None)
