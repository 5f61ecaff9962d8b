"""Finds where bf16 would do more than round a result: which weights need fp32, and which modules autocast.

Up to the first matrix product a value is exact, as it is under autocast. Rounding it there, or a weight that
it is made from, is harmless unless an operation magnifies the error, as the sine of a time step does.
"""

import math
import re
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import torch
from torch import fx

from stagecut.compiler.errors import LoweringError
from stagecut.compiler.graph.dataflow import is_weight
from stagecut.compiler.graph.nodes import info, move_path, specs
from stagecut.compiler.graph.primitives import tensor_inputs
from stagecut.compiler.ir.patterns import operation_name
from stagecut.compiler.lowering.lower import Lowered, Setting, lower
from stagecut.compiler.model.precision import PRODUCTS, VECTOR_PRODUCTS, is_mixed
from stagecut.compiler.model.skeleton import Skeleton

_MAGNIFY = frozenset({
    "sin", "cos", "tan", "polar", "exp", "exp2", "expm1", "cumprod", "mod", "remainder", "fmod", "floor",
    "ceil", "round", "trunc", "frac", "matrix_exp",
})  # fmt: skip
#: These magnify an input's error, as of raw data with a large offset. Weights have no such offset.
_MAGNIFY_INPUTS = frozenset({
    "sub", "rsub", "diff", "var", "std", "var_mean", "std_mean", "layer_norm", "group_norm", "instance_norm",
})  # fmt: skip
_LOOKUPS = frozenset({"embedding", "embedding_bag"})
_LARGEST_HARMLESS_POWER = 4
_NUMBER = re.compile(r"\b\d+\b")

#: The weights that cause the roundings behind an exact value: those that it reads, and those for whose
#: sake an input was cast. None for a value that a product has rounded anyway.
_Causes = tuple[frozenset[str], frozenset[str]] | None


def lower_with_precision(setting: Setting, example: Any) -> tuple[Lowered, Setting, set[str]]:
    """Lowers until it finds no more weights to keep in fp32 or modules to autocast. Also gives the former."""
    lessons, skeleton = setting.lessons, setting.skeleton
    kept: set[str] = set()
    while True:
        rounded = {name for name, dtype in setting.dtypes.items() if dtype == torch.bfloat16}
        found = _Roundings(skeleton)
        try:
            lowered = lower(setting, example)
        except LoweringError:
            if not _in_every_block(lessons.exact, rounded):
                raise
        else:
            if rounded or kept:
                found.search(lowered.graph)
        if exact := (found.exact & rounded) | _in_every_block(lessons.exact, rounded):
            # A product may be mixed only for lack of these, so those wait.
            kept |= exact
            setting = replace(setting, dtypes={**setting.dtypes, **dict.fromkeys(exact, torch.float32)})
        elif found.mixing <= lessons.mixing:
            return lowered, setting, kept
        else:
            lessons.mixing |= found.mixing


def _in_every_block(seen: set[str], names: set[str]) -> set[str]:
    """Those of the names that differ from one of `seen` only in a number. Alike blocks are traced once."""
    forms = {_NUMBER.sub("", name) for name in seen}
    return {name for name in names if _NUMBER.sub("", name) in forms} if forms else set()


class _Roundings:
    def __init__(self, skeleton: Skeleton) -> None:
        self._skeleton = skeleton
        #: The weights that must stay in fp32.
        self.exact: set[str] = set()
        #: The modules with a product of bf16 and fp32, which fails without autocast.
        self.mixing: set[str] = set()

    def search(self, graph: fx.Graph) -> None:
        """A library that is vouched for says itself what needs fp32."""
        authors = self._skeleton.authors
        homes = [each.kind.__module__ for each in self._skeleton.entries.values()]
        if not authors.is_vouched(homes[0]) or any(map(authors.is_own, homes)):
            self._walk(graph, None, lambda path: path)

    def _walk(self, graph: fx.Graph, given: Iterable[_Causes] | None, moved: Callable[[str], str]) -> _Causes:
        """`given` is for the placeholders. Alike calls share a body, whose paths are `moved`."""
        placeholders = graph.find_nodes(op="placeholder")
        exact: _Causes = frozenset(), frozenset()
        found = dict(zip(placeholders, given or [exact] * len(placeholders), strict=False))
        for node in graph.nodes:
            inputs = [each for each in tensor_inputs(node) if _is_float(each)]
            causes = [found.get(each) for each in inputs]
            if node.op == "output":
                return _joined(causes)
            if is_weight(node):
                name = moved(str(node.target))
                is_rounded = self._skeleton.parameters[name].dtype != torch.bfloat16
                found[node] = frozenset([name] * is_rounded), frozenset()
            elif call := info(node).call:
                outer, inner = moved(call.path), call.body_path
                result = self._walk(
                    call.body,
                    [found.get(each) for each in tensor_inputs(node)],
                    lambda path: move_path(path, inner, outer),  # noqa: B023
                )
                found[node] = None if call.opaque and call.parameters else result
            elif node not in found:
                found[node] = self._after(node, inputs, _joined(causes), moved(info(node).origin.path))
        return None

    def _after(self, node: fx.Node, inputs: list[fx.Node], causes: _Causes, path: str) -> _Causes:
        name, entry = str(operation_name(node.target)).rstrip("_"), self._skeleton.entries.get(path)
        dtypes = [spec.dtype for each in inputs for spec in specs(each)]
        if entry is None or self._skeleton.authors.is_vouched(entry.kind.__module__):
            return None
        mixes = is_mixed(name, dtypes) and info(node).context.autocast is None
        if mixes and (causes is None or name not in VECTOR_PRODUCTS):
            self.mixing.add(path.partition(".parametrizations.")[0])
        if causes is None:
            return None
        weights, casts = causes
        if _magnifies(name, node.args) or (mixes and name in VECTOR_PRODUCTS):
            self.exact |= weights | casts
        elif name in _MAGNIFY_INPUTS or any(each.dtype in (torch.long, torch.int) for each in specs(node)):
            self.exact |= casts
        elif name == "bfloat16" and dtypes != [torch.bfloat16]:
            return weights, casts | {each for each in entry.parameters.values() if each}
        is_lookup = name in _LOOKUPS or (name == "getitem" and len(tensor_inputs(node)) > 1)
        return None if is_lookup or (name in PRODUCTS and not _is_outer(node, inputs)) else causes


def _magnifies(name: str, args: Any) -> bool:
    if name == "pow":
        return not all(
            isinstance(each, int | float) and abs(each) <= _LARGEST_HARMLESS_POWER for each in args[1:]
        )
    return name in _MAGNIFY or (name.startswith("linalg_") and "norm" not in name)


def _joined(causes: list[_Causes]) -> _Causes:
    if None in causes:
        return None
    weights, casts = ([each[at] for each in causes if each] for at in (0, 1))
    return frozenset().union(*weights), frozenset().union(*casts)


def _is_float(node: fx.Node) -> bool:
    return any(spec.dtype.is_floating_point or spec.dtype.is_complex for spec in specs(node))


def _is_outer(node: fx.Node, inputs: list[fx.Node]) -> bool:
    """Whether a product sums nothing, as that of positions and frequencies."""
    sizes = [[math.prod(spec.shape) for spec in specs(each)] for each in (node, *inputs)]
    return sum(sizes[0]) == math.prod(map(sum, sizes[1:]))
