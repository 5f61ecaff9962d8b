"""Refuses a step that relies on a shape which differs between the ranks of another axis."""

from typing import Any

from torch import fx

from stagecut.compiler import (
    IR,
    PerRank,
    StagecutError,
    all_gather,
    all_reduce,
    info,
    reduce_scatter,
    scatter,
)
from stagecut.passes.context_parallel.graph import GraphDivision
from stagecut.passes.context_parallel.rules import uneven_shapes
from stagecut.passes.context_parallel.tokens import is_within
from stagecut.passes.division.indices import count
from stagecut.passes.division.moves import CUTS, MOVES
from stagecut.passes.division.states import Split
from stagecut.passes.division.steps import argument, torch_name
from stagecut.passes.division.taking import take


def refuse_uneven(division: GraphDivision, ir: IR) -> None:
    """The graph has the shapes of that axis's first rank. A step by tokens that names none is still right."""
    uneven: set[fx.Node] = set()
    tokens = division.tokens
    for node in division.analysis.nodes[:-1]:
        step, sources = division.steps[node], uneven.intersection(node.all_input_nodes)
        if torch_name(node) == "embedding" and _has_whole_rows(table := argument(node, 1, "weight"), ir):
            sources.discard(table)
        if not sources and not _starts_uneven(node, ir):
            continue
        if info(node).uneven or not (node.target in (all_reduce, all_gather) or info(node).call):
            uneven.add(node)
        name, states = torch_name(node), [step.item(0), *map(step.wants.get, sources)]
        names_shapes = step.edit and (name in MOVES or name in CUTS)
        if isinstance(step.made, Split) and uneven_shapes(node, step.made.dim):
            names_shapes = False
        is_local = step is tokens.steps.get(node) and all(
            not isinstance(step.wants.get(each), Split)
            or (each in tokens.splits and is_within(step.wants[each], tokens.splits[each]))
            for each in sources
        )
        is_item = not step.wants and node.all_input_nodes
        if not is_item and (names_shapes or not is_local) and any(isinstance(each, Split) for each in states):
            raise StagecutError(
                f"{info(node).origin.path} is divided unevenly by TensorParallel, so its tokens cannot be "
                "divided too. Use a tensor degree that divides its heads and hidden units."
            )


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
