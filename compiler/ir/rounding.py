"""Finds the weights that need fp32, since under bf16 more than a result would be rounded.

Up to the first matrix product a value is exact, as it is under autocast. Rounding it there, or a weight that
it is made from, is harmless unless an operation magnifies the error, as the sine of a time step does.
"""

import functools
import math
import re
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import fx

from stagecut.compiler.errors import LoweringError
from stagecut.compiler.graph.dataflow import is_weight
from stagecut.compiler.graph.nodes import info, move_path, specs
from stagecut.compiler.graph.primitives import tensor_inputs
from stagecut.compiler.ir.patterns import operation_name
from stagecut.compiler.ir.promotion import obstructed
from stagecut.compiler.lowering.lower import Lowered, Setting, lower
from stagecut.compiler.lowering.script import Script
from stagecut.compiler.model.mixed_products import PRODUCTS
from stagecut.compiler.model.skeleton import Skeleton

_MAGNIFY = frozenset({
    "sin", "cos", "tan", "polar", "cumprod", "mod", "remainder", "fmod", "frac", "matrix_exp",
    "linalg_matrix_exp", "linalg_householder_product", "linalg_solve", "linalg_inv",
})  # fmt: skip
#: These magnify an input's error, as of raw data with a large offset. Weights have no such offset.
_MAGNIFY_INPUTS = frozenset({
    "sub", "rsub", "diff", "var", "std", "var_mean", "std_mean", "layer_norm", "group_norm", "instance_norm",
    "exp", "floor", "ceil", "round", "trunc",
})  # fmt: skip
_LOOKUPS = frozenset({"embedding", "embedding_bag"})
_LARGEST_HARMLESS_POWER = 4
_NUMBER = re.compile(r"\b\d+\b")


class _Value(NamedTuple):
    #: Whether no product has rounded it. If so, the weights that it is made from, and those for whose sake
    #: an input of it was cast.
    is_exact: bool = False
    weights: frozenset[str] = frozenset()
    casts: frozenset[str] = frozenset()
    #: The model has just converted it from bf16 to fp32.
    is_widened: bool = False


def lower_with_precision(setting: Setting, example: Any) -> tuple[Lowered, Setting, set[str]]:
    """Lowers until it finds no more weights to keep in fp32. Also gives those."""
    first, lessons = setting.dtypes, setting.lessons
    rounded = {name for name, dtype in first.items() if dtype == torch.bfloat16}
    wanted: set[str] = set()
    barred: set[str] = set()
    while True:
        converted = _in_every_block(lessons.exact, rounded)
        kept, known = (wanted - barred) | converted, (len(wanted), len(barred), len(converted))
        setting = replace(setting, dtypes={**first, **dict.fromkeys(kept, torch.float32)})
        try:
            lowered = lower(setting, example)
        except LoweringError:
            if _in_every_block(lessons.exact, rounded) == converted:
                if kept == converted:
                    raise
                barred |= wanted
            continue
        if kept - converted:
            barred |= obstructed(lowered.graph, kept - converted)
        if rounded:
            wanted |= _in_every_block(_exempt(lowered.script, setting.skeleton), rounded)
            wanted |= rounded & _Roundings(setting.skeleton).search(lowered.graph)
        if known == (len(wanted), len(barred), len(_in_every_block(lessons.exact, rounded))):
            break
    if barred:
        warnings.warn(
            f"{min(barred)} computes in bf16, though the model magnifies its rounding or that of its "
            "module's input. In fp32 its results would reach a call that takes only one dtype. Cast them "
            "back there, as with `.to(x.dtype)`.",
            stacklevel=1,
        )
    return lowered, setting, kept


def has_mixed_products(graph: fx.Graph) -> bool:
    return any(info(node).effects.mixes for node in graph.nodes)


def _exempt(script: Script, skeleton: Skeleton) -> set[str]:
    """An `autocast(enabled=False)` around most of the model is only a setting that is not in use."""
    is_unused = 2 * skeleton.size_of(script.without_autocast) > skeleton.size_of(set(skeleton.parameters))
    return {name for path, names in script.exempt_weights.items() if path or not is_unused for name in names}


def _in_every_block(seen: set[str], names: set[str]) -> set[str]:
    """Those of the names that are one of `seen` but for the first number. Alike blocks are traced once."""
    forms = {_NUMBER.sub("", name, 1) for name in seen}
    return {name for name in names if _NUMBER.sub("", name, 1) in forms} if forms else set()


class _Roundings:
    def __init__(self, skeleton: Skeleton) -> None:
        self._skeleton = skeleton
        self._found: set[str] = set()

    def search(self, graph: fx.Graph) -> set[str]:
        """A library that is vouched for says itself what needs fp32."""
        authors = self._skeleton.authors
        homes = [each.kind.__module__ for each in self._skeleton.entries.values()]
        if not authors.is_vouched(homes[0]) or any(map(authors.is_own, homes)):
            self._walk(graph, [_Value(True)] * len(graph.find_nodes(op="placeholder")), str)
        return self._found

    def _walk(self, graph: fx.Graph, given: Sequence[_Value], moved: Callable[[str], str]) -> _Value:
        """`given` is for the placeholders. Alike calls share a body, whose paths are `moved`."""
        values = dict(zip(graph.find_nodes(op="placeholder"), given, strict=False))
        *nodes, output = graph.nodes
        for node in (each for each in nodes if each.op != "placeholder"):
            if is_weight(node):
                name = moved(str(node.target))
                is_rounded = self._skeleton.parameters[name].dtype != torch.bfloat16
                values[node] = _Value(True, frozenset([name] * is_rounded))
            elif call := info(node).call:
                inner = functools.partial(move_path, old=call.body_path, new=moved(call.path))
                result = self._walk(call.body, [values[each] for each in tensor_inputs(node)], inner)
                values[node] = _Value() if call.opaque and call.parameters else result
            else:
                inputs = [values[each] for each in _float_inputs(node)]
                values[node] = self._after(node, inputs, moved(info(node).origin.path))
        return _joined([values[each] for each in _float_inputs(output)])

    def _after(self, node: fx.Node, inputs: list[_Value], path: str) -> _Value:
        name, entry = str(operation_name(node.target)).rstrip("_"), self._skeleton.entries.get(path)
        if entry is None or self._skeleton.authors.is_vouched(entry.kind.__module__):
            return _Value()
        value = _joined(inputs)
        change = [spec.dtype for each in (*_float_inputs(node)[:1], node) for spec in specs(each)]
        if name == "bfloat16" and change == [torch.float32, torch.bfloat16]:
            own = frozenset(filter(None, entry.parameters.values()))
            self._found |= own if inputs[0].is_widened else set()
            return value._replace(casts=value.casts | own) if value.is_exact else value
        if name in ("float", "to") and change == [torch.bfloat16, torch.float32]:
            return value._replace(is_widened=True)
        if _magnifies(name, node.args):
            self._found |= value.weights | value.casts
        elif name in _MAGNIFY_INPUTS or change[-1:] in ([torch.long], [torch.int]):
            self._found |= value.casts
        is_lookup = name in _LOOKUPS or (name == "getitem" and len(tensor_inputs(node)) > 1)
        return _Value() if is_lookup or (name in PRODUCTS and not _is_outer(node)) else value


def _magnifies(name: str, args: Any) -> bool:
    is_small = (isinstance(each, int | float) and abs(each) <= _LARGEST_HARMLESS_POWER for each in args[1:])
    return name in _MAGNIFY or (name == "pow" and not all(is_small))


def _joined(values: list[_Value]) -> _Value:
    if not all(each.is_exact for each in values):
        return _Value()
    weights, casts = (each.weights for each in values), (each.casts for each in values)
    return _Value(True, frozenset().union(*weights), frozenset().union(*casts))


def _float_inputs(node: fx.Node) -> list[fx.Node]:
    return [
        each
        for each in tensor_inputs(node)
        if any(spec.dtype.is_floating_point or spec.dtype.is_complex for spec in specs(each))
    ]


def _is_outer(node: fx.Node) -> bool:
    """Whether a product sums nothing, as that of positions and frequencies."""
    result, *operands = (
        math.prod(spec.shape) for each in (node, *_float_inputs(node)) for spec in specs(each)
    )
    return result == math.prod(operands)
