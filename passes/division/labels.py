"""For each of torch's operations, which dimensions of its inputs run along which of its result."""

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from stagecut.compiler import set_item, specs
from stagecut.passes.division.steps import argument, is_tensor, shape, torch_name
from stagecut.passes.division.subscripts import index_entries, indexed_dims

#: A dimension of the result; a name for one that is summed over; or None for one that is needed whole.
Label = int | str | None
_Pairs = Iterable[tuple[Any, Sequence[Label]]]


@dataclass(frozen=True)
class Labels:
    """Index i along a dimension of the result needs only index i of the dimensions that have its number.

    An input may be smaller there: it is broadcast, or each of its indices serves a group, as key heads do.
    """

    inputs: dict[fx.Node, tuple[Label, ...]]
    #: The input that is added after the sum.
    bias: Any = None


def labelled(node: fx.Node, pairs: _Pairs, bias: Any = None) -> Labels | None:
    """Labels count from the last dimension, as in broadcasting. An input without any is needed whole."""
    found: dict[fx.Node, tuple[Label, ...]] = {}
    if not all(map(is_tensor, node.all_input_nodes)):
        return None
    for source, labels in pairs:
        if isinstance(source, fx.Node):
            ndim = len(shape(source))
            own = (*[None] * ndim, *labels)[len(labels) :]
            if found.setdefault(source, own) != own:
                return None
    whole = {source: (None,) * len(shape(source)) for source in node.all_input_nodes}
    return Labels(whole | found, bias)


def labels_of(node: fx.Node) -> Labels | None:
    name = "set_item" if node.target is set_item else torch_name(node)
    if name is None or not specs(node) or not node.args:
        return None
    if rule := _RULES.get(name):
        return rule(node)
    return _pointwise(node) if is_pointwise(name) else None


_UNTAGGED = """
    to float double half bfloat16 bool long int type contiguous clone detach copy dropout alpha_dropout
    silu gelu relu relu6 elu selu celu leaky_relu mish softplus softsign hardtanh hardswish hardsigmoid
    log_sigmoid logsigmoid threshold masked_fill where invert and or xor floordiv floor_divide mod
    zeros_like ones_like empty_like full_like rand_like randn_like fill zero special_expit
"""
_POINTWISE = frozenset(_UNTAGGED.split())


@functools.cache
def is_pointwise(name: str) -> bool:
    if name in _POINTWISE:
        return True
    packet: Any = getattr(torch.ops.aten, name, None) if name else None
    overloads = [getattr(packet, each) for each in packet.overloads()] if hasattr(packet, "overloads") else []
    return any(torch.Tag.pointwise in each.tags for each in overloads)


def _dims(node: fx.Node) -> list[Label]:
    return list(range(len(shape(node))))


def _except(node: fx.Node, dims: Iterable[int]) -> list[Label]:
    ndim = len(shape(node))
    whole = {dim % ndim for dim in dims} if ndim else set()
    return [None if dim in whole else dim for dim in range(ndim)]


def _pointwise(node: fx.Node) -> Labels | None:
    for source in filter(is_tensor, node.all_input_nodes):
        pairs = zip(shape(source)[::-1], shape(node)[::-1], strict=False)
        if len(shape(source)) > len(shape(node)) or any(size not in (1, full) for size, full in pairs):
            return None
    return labelled(node, [(source, _dims(node)) for source in node.all_input_nodes])


def _along(position: int, default: int | None = None) -> Callable[[fx.Node], Labels | None]:
    """It mixes its inputs along the dimensions that one argument gives, and keeps the others."""

    def rule(node: fx.Node) -> Labels | None:
        dim = argument(node, position, "dim", node.kwargs.get("dims", default))
        dims = dim if isinstance(dim, list | tuple) else [dim]
        dims = [*dims, *node.args[2:]] if node.target == "flip" else dims
        ndims = {len(spec.shape) for each in (node, *node.all_input_nodes) for spec in specs(each)}
        if not dims or not all(isinstance(each, int) for each in dims) or len(ndims) > 1:
            return None
        return labelled(node, [(source, _except(node, dims)) for source in node.all_input_nodes])

    return rule


def _gather(node: fx.Node) -> Labels | None:
    """Unlike broadcasting, it lets the other dimensions of its inputs differ in size."""
    found = _along(1)(node)
    pairs = [zip(shape(each), own, strict=True) for each, own in found.inputs.items()] if found else []
    fits = all(label is None or size == shape(node)[int(label)] for each in pairs for size, label in each)
    return found if fits else None


def _matrices(node: fx.Node) -> Labels | None:
    return labelled(node, [(source, _except(node, (-1, -2))) for source in node.all_input_nodes])


def _reduction(position: int, sums: bool = False) -> Callable[[fx.Node], Labels | None]:
    def rule(node: fx.Node) -> Labels | None:
        dim, source = argument(node, position, "dim"), node.args[0]
        if isinstance(dim, fx.Node) or "other" in node.kwargs:  # max and min of two tensors
            return _pointwise(node)
        dims = dim if isinstance(dim, list | tuple) else [dim]
        if not isinstance(source, fx.Node) or not dims or not all(type(each) is int for each in dims):
            return None
        ndim = len(shape(source))
        kept = [each for each in range(ndim) if each not in dims and each - ndim not in dims]
        places = kept if len(shape(node)) < ndim else list(range(ndim))
        summed = [str(each) if sums else None for each in range(ndim)]
        return labelled(
            node, [(source, [places.index(at) if at in kept else summed[at] for at in range(ndim)])]
        )

    return rule


def _norm(node: fx.Node) -> Labels | None:
    normalized = argument(node, 1, "normalized_shape")
    width = 1 if isinstance(normalized, int) else len(normalized)
    return labelled(node, [(node.args[0], _except(node, range(-width, 0)))])


def _pad(node: fx.Node) -> Labels | None:
    padded = [-1 - place // 2 for place, amount in enumerate(argument(node, 1, "pad")) if amount]
    return labelled(node, [(node.args[0], _except(node, padded))])


def _linear(node: fx.Node) -> Labels | None:
    weight, bias, (*rows, last) = argument(node, 1, "weight"), argument(node, 2, "bias"), _dims(node) or [0]
    if len(shape(weight)) != 2:
        return None
    return labelled(node, [(node.args[0], [*rows, "k"]), (weight, [last, "k"]), (bias, _dims(node))], bias)


def _product(node: fx.Node, left: Any, right: Any, bias: Any = None) -> Labels | None:
    if not all(isinstance(each, fx.Node) and len(shape(each)) >= 2 for each in (left, right)):
        return None
    *batch, row, column = _dims(node)
    pairs = [(left, [*batch, row, "k"]), (right, [*batch, "k", column]), (bias, _dims(node))]
    return labelled(node, pairs, bias)


def _matmul(node: fx.Node) -> Labels | None:
    left, right = node.args[0], argument(node, 1, "other", node.kwargs.get("mat2"))
    return _product(node, right, left) if node.target == "__rmatmul__" else _product(node, left, right)


def _added_product(first: str, second: str) -> Callable[[fx.Node], Labels | None]:
    return lambda node: _product(node, argument(node, 1, first), argument(node, 2, second), node.args[0])


def _einsum(node: fx.Node) -> Labels | None:
    equation, *operands = node.args
    if not isinstance(equation, str) or "->" not in equation:
        return None
    if isinstance(operands[0], list | tuple):
        operands = list(operands[0])
    terms, result = equation.replace(" ", "").split("->")

    def letters(term: str, source: Any) -> list[str]:
        before, dots, after = term.partition("...")
        hidden = len(shape(source)) - len(before + after) if dots else 0
        return [*before, *map(str, range(hidden, 0, -1)), *after]

    produced, pairs = letters(result, node), []
    for term, source in zip(terms.split(","), operands, strict=True):
        own = letters(term, source)
        if len(set(own)) < len(own):
            return None
        pairs.append((source, [produced.index(each) if each in produced else each for each in own]))
    return labelled(node, pairs)


def is_depthwise(node: fx.Node) -> bool:
    groups = argument(node, 6, "groups", 1)
    return bool(1 < groups == shape(node)[1] == shape(node.all_input_nodes[0])[1])


def _convolution(node: fx.Node) -> Labels | None:
    source, weight, bias = node.args[0], argument(node, 1, "weight"), argument(node, 2, "bias")
    if len(shape(node)) != len(shape(weight)):
        return None
    space: list[Label] = [None] * (len(shape(node)) - 2)
    if is_depthwise(node):
        return labelled(node, [(source, [0, 1, *space]), (weight, [1, None, *space]), (bias, [1])])
    if argument(node, 6, "groups", 1) > 1:
        return labelled(node, [(source, [0, None, *space])])
    return labelled(node, [(source, [0, "k", *space]), (weight, [1, "k", *space]), (bias, [1])], bias)


def _embedding(node: fx.Node) -> Labels | None:
    if node.target is torch.embedding:  # It takes the weight first.
        return None
    if argument(node, 3, "max_norm") is not None or argument(node, 5, "scale_grad_by_freq"):
        return None
    *rows, last = _dims(node)
    return labelled(node, [(node.args[0], rows), (argument(node, 1, "weight"), [None, last])])


def _permutation(node: fx.Node) -> Labels | None:
    name, order = torch_name(node), list(range(len(shape(node))))
    given: list[Any] = [*node.args[1:], *node.kwargs.values()]
    if name == "permute":
        order = list(given[0] if isinstance(given[0], list | tuple) else given)
    elif name == "t" or given == ["T"]:
        order.reverse()
    elif name == "getattr" and given != ["mT"]:
        return None
    elif name in ("movedim", "moveaxis"):
        source, destination = argument(node, 1, "source"), argument(node, 2, "destination")
        if not isinstance(source, int):
            return None
        order.insert(destination % len(order), order.pop(source))
    elif order:
        first, second = (-1, -2) if name == "getattr" else given
        order[first], order[second] = order[second], order[first]
    order = [dim % len(order) for dim in order]
    return labelled(node, [(node.args[0], [order.index(dim) for dim in range(len(order))])])


def _stack(node: fx.Node) -> Labels | None:
    sources: Any = node.args[0]
    kept = _dims(node)
    del kept[argument(node, 1, "dim", 0)]
    return labelled(node, [(source, kept) for source in sources])


def _without_dim(node: fx.Node) -> Labels | None:
    source: Any = node.args[0]
    kept = _dims(node)
    kept.insert(argument(node, 1, "dim", 0) % len(shape(source)), None)
    return labelled(node, [(source, kept)])


def _getitem(node: fx.Node) -> Labels | None:
    source: Any = node.args[0]
    if (entries := index_entries(node.args[1], len(shape(source)))) is None:
        return None
    dims = [(each, own) for each, own in indexed_dims(entries) if each is not None]
    kept = [own[0] if each == slice(None) else None for each, own in dims]
    return labelled(node, [(source, kept), *dims])


def _set_item(node: fx.Node) -> Labels | None:
    target, index, value = node.args
    if (entries := index_entries(index, len(shape(node)))) is None:
        return None
    kept: list[Label] = []
    written: list[Label] = []
    for each, own in indexed_dims(entries):
        label = len(kept) if each == slice(None) else None
        written += [label] * len(own)
        kept += [label] * (each is not None)
    return labelled(node, [(target, kept), (value, written)])


def _named(names: str, rule: Callable[[fx.Node], Labels | None]) -> dict[str, Any]:
    return dict.fromkeys(names.split(), rule)


_RULES: dict[str, Callable[[fx.Node], Labels | None]] = {
    **_named("softmax log_softmax cumsum cumprod logcumsumexp cummax flip", _along(1)),
    **_named("sort argsort glu", _along(1, -1)),
    **_named("gather scatter scatter_add", _gather),
    **_named("sum mean", _reduction(1, sums=True)),
    **_named("max min amax amin argmax argmin logsumexp prod var std any all", _reduction(1)),
    **_named("norm linalg_norm linalg_vector_norm", _reduction(2)),
    **_named("tril triu linalg_solve_triangular scaled_dot_product_attention", _matrices),
    **_named("layer_norm rms_norm", _norm),
    **_named("matmul mm bmm", _matmul),
    **_named("conv1d conv2d conv3d", _convolution),
    **_named("transpose swapaxes swapdims permute movedim moveaxis t getattr", _permutation),
    **_named("select unbind", _without_dim),
    "view_as_complex": lambda node: labelled(node, [(node.args[0], [*_dims(node), None])]),
    "view_as_real": lambda node: labelled(node, [(node.args[0], _dims(node)[:-1])]),
    "topk": _along(2, -1),
    "normalize": _along(2, 1),
    "roll": _along(2),
    "pad": _pad,
    "linear": _linear,
    "addmm": _added_product("mat1", "mat2"),
    "baddbmm": _added_product("batch1", "batch2"),
    "einsum": _einsum,
    "embedding": _embedding,
    "stack": _stack,
    "getitem": _getitem,
    "set_item": _set_item,
}
