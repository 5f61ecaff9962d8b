"""Divides by tokens what tensor parallelism leaves whole: norms, residuals and the values between blocks."""

from collections.abc import Mapping

from torch import fx

from stagecut.compiler import specs
from stagecut.passes.division.propagation import Analysis, Needs
from stagecut.passes.division.states import SHARED, WHOLE, Split
from stagecut.passes.division.steps import Step, shape
from stagecut.passes.tensor_parallel.block import BlockDivision


def by_tokens(
    analysis: Analysis, steps: Mapping[fx.Node, Step], entering: Mapping[fx.Node, Split]
) -> dict[fx.Node, Step]:
    """New steps, for a graph that takes the inputs in `entering` divided, and returns those like them so."""
    tokens = analysis.follow(entering, lambda node: steps[node].made is WHOLE)
    by_shape = {shape(node): split for node, split in entering.items()}
    results = {node: by_shape[shape(node)] for node in analysis.results if shape(node) in by_shape}

    def decide(node: fx.Node, needs: Needs) -> Step | None:
        if steps[node].made is not WHOLE:
            return steps[node]
        if node in tokens:
            needs = [tokens[node]] * len(needs)
        elif SHARED in needs and node in analysis.activations:
            return None
        return analysis.as_needed(node, needs)

    return analysis.propagate(decide, results)


def tokens_of(block: BlockDivision, source: fx.Node, arriving: Split | None, ranks: int) -> Split | None:
    """How to divide an input that leads to the block's products and has the shape of one of its results.

    Any dimension would be right. The best is the one that the most operations leave alone.
    """
    analysis, sizes = block.analysis, shape(source)
    is_stream = specs(source)[0].dtype.is_floating_point and sizes in map(shape, analysis.results)
    if not is_stream or source in analysis.fixed or specs(source)[0].dynamic or specs(source)[0].on_host:
        return None
    read = {product.source for product in block.products.values()}
    scores = {}
    for dim in (dim for dim, size in enumerate(sizes[:-1]) if size >= ranks):
        split = Split.equal(dim, sizes[dim], ranks)
        reached = analysis.follow({source: split}, lambda node: block.steps[node].made in (WHOLE, SHARED))
        if not read.isdisjoint(reached):
            scores[split] = (split == arriving, len(reached), -split.sizes[0] / split.size)
    return max(scores, key=scores.__getitem__, default=None)
