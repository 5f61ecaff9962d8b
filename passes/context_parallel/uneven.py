"""Finds the nodes whose shapes differ between the ranks of another axis, as with an odd number of heads."""

from collections.abc import Iterable
from typing import Any

from torch import fx

from stagecut.compiler import IR, PerRank, all_gather, all_reduce, info, reduce_scatter, scatter
from stagecut.passes.division.indices import count
from stagecut.passes.division.moves import CUTS, MOVES
from stagecut.passes.division.steps import argument, torch_name
from stagecut.passes.division.taking import take


def find_uneven(nodes: Iterable[fx.Node], ir: IR) -> set[fx.Node]:
    """Those that make or read such a value. The graph has the shapes of that axis's first rank alone."""
    values: set[fx.Node] = set()
    found = set()
    for node in nodes:
        sources, starts = values.intersection(node.all_input_nodes), _starts_uneven(node, ir)
        if torch_name(node) == "embedding" and _has_whole_rows(table := argument(node, 1, "weight"), ir):
            sources.discard(table)
        if sources or starts:
            found.add(node)
            if starts or not (node.target in (all_reduce, all_gather, reduce_scatter) or info(node).call):
                values.add(node)
    return found


def _has_whole_rows(table: fx.Node, ir: IR) -> bool:
    """A look-up in it has one shape, however many rows a rank holds."""
    return info(table).weight and all(each.dim == 0 for each in ir.layout(str(table.target)).sliced)


def _starts_uneven(node: fx.Node, ir: IR) -> bool:
    if info(node).uneven:
        return True
    if info(node).weight:
        return any(len(set(map(count, each.ranges))) > 1 for each in ir.layout(str(node.target)).sliced)
    if node.target is take:
        ranges = node.args[2]
        return isinstance(ranges, PerRank) and len(set(map(count, ranges.values))) > 1
    if node.target in (scatter, reduce_scatter):
        return len(set(argument(node, 3, "sizes") or ())) > 1
    constants: list[Any] = []
    fx.node.map_aggregate((node.args, node.kwargs), constants.append)
    is_move = torch_name(node) in MOVES or torch_name(node) in CUTS
    return is_move and any(isinstance(each, PerRank) for each in constants)
