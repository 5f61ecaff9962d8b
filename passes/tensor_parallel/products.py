"""Finds a block's products with weights, and those among them that are row-parallel."""

import math
from dataclasses import dataclass

from torch import fx

from stagecut.compiler import specs
from stagecut.passes.division.propagation import Analysis
from stagecut.passes.division.states import Split
from stagecut.passes.division.steps import is_item, is_tensor, shape, torch_name

CASTS = frozenset({"to", "type", "float", "half", "bfloat16", "double", "contiguous", "clone"})
#: Matrix kernels are fastest on widths that are multiples of this.
_ALIGNMENT = 64


@dataclass(frozen=True)
class Product:
    """An activation times a weight."""

    source: fx.Node
    #: The dimension of `source` that it sums over, and the dimension of the result that the weight gives.
    summed: int
    dim: int
    inputs: int
    outputs: int


def find_products(analysis: Analysis) -> dict[fx.Node, Product]:
    products = {}
    for node in analysis.nodes:
        labels = analysis.rules.labels(node) if node in analysis.weighted and is_tensor(node) else None
        factors = {
            each: own for each, own in labels.inputs.items() if any(isinstance(x, str) for x in own)
        } if labels and node not in analysis.fixed else {}  # fmt: skip
        sources = [each for each in factors if each in analysis.activations]
        weights = [each for each in factors if each in analysis.weighted and each not in analysis.activations]
        if (len(factors), len(sources), len(weights)) != (2, 1, 1):
            continue
        source, theirs, own = sources[0], factors[sources[0]], factors[weights[0]]
        summed = [at for at, each in enumerate(theirs) if isinstance(each, str) and each in own]
        given = [each for each in own if isinstance(each, int) and each not in theirs]
        if summed and given:
            products[node] = Product(
                source, summed[0], given[0], shape(source)[summed[0]], shape(node)[given[0]]
            )
    return products


def find_rows(analysis: Analysis, products: dict[fx.Node, Product], ranks: int) -> dict[fx.Node, Split]:
    """The products that end a branch of the block, each with the parts of its input.

    The trunk is what reaches the block's results without passing a product. A product that reads the trunk
    itself, such as a gate, ends no branch.
    """
    trunk = upstream(analysis, analysis.results, products, through_mixing=True)
    rows = {}
    for node in (each for each in analysis.nodes if each in trunk and each in products):
        last = products[node]
        inner = last.source
        while torch_name(inner) in CASTS:
            inner = inner.all_input_nodes[0]
        if inner in products and last.inputs < min(last.outputs, products[inner].inputs):
            node, last = inner, products[inner]  # A low-rank pair, whose first reads the branch.
        branch = upstream(analysis, [last.source], products, through_mixing=False)
        elements = math.prod(shape(last.source))
        is_gate = any(
            specs(each)[0].dtype.is_floating_point and math.prod(shape(each)) == elements
            for each in branch & trunk
            if is_tensor(each)
        )
        if last.source in analysis.weighted and not is_gate and last.inputs >= ranks:
            rows[node] = parts_of(last.summed, last.inputs, ranks, unit_of(analysis, products, last, ranks))
    return rows


def parts_of(dim: int, size: int, ranks: int, unit: int = 1) -> Split:
    if size // unit < ranks:
        unit = 1
    if unit == 1 and size % ranks and size >= 16 * _ALIGNMENT * ranks:
        unit = math.gcd(size, _ALIGNMENT)
    return Split.even(dim, size, ranks, unit)


def upstream(
    analysis: Analysis, starts: list[fx.Node], products: dict[fx.Node, Product], through_mixing: bool
) -> set[fx.Node]:
    found = set(starts)
    for node in reversed(analysis.nodes):
        if node in found and node not in products and (through_mixing or not _mixes(analysis, node)):
            found.update(each for each in node.all_input_nodes if each in analysis.activations)
    return found


def _mixes(analysis: Analysis, node: fx.Node) -> bool:
    name = torch_name(node)
    return name is None or name in ("scaled_dot_product_attention", "matmul", "bmm", "einsum", "softmax")


def unit_of(analysis: Analysis, products: dict[fx.Node, Product], row: Product, ranks: int) -> int:
    """How many of the product's inputs belong together, as a head's do. The first brings the rest along."""
    first = Split.of(row.summed, row.inputs, [[range(1)]] * ranks)
    needs = {row.source: first}
    for node in reversed(analysis.nodes):
        if node not in needs or node in products or not is_tensor(node) or is_item(node):
            continue
        step = analysis.rules.step(node, [needs[node]])
        if step and isinstance(step.made, Split) and step.made.size == row.inputs and step.made.sizes[0] > 1:
            return step.made.sizes[0] if row.inputs % step.made.sizes[0] == 0 else 1
        for source, want in step.wants.items() if step else ():
            if isinstance(want, Split) and source in analysis.activations:
                needs.setdefault(source, want)
    return 1
