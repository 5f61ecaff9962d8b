"""What the ranks of an axis send each other for one microbatch."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from torch import fx

from stagecut.compiler.collectives.experts import end_of_expert_calls
from stagecut.compiler.collectives.moves import collective_of, is_collective
from stagecut.compiler.graph.nodes import info, move_path, specs
from stagecut.compiler.graph.primitives import tensor_inputs
from stagecut.compiler.model.axes import EXPERT, Axis
from stagecut.compiler.model.moe import experts_per_token
from stagecut.compiler.model.placement import ExpertLayer


class Message(NamedTuple):
    """One collective of the backend, and the bytes that a rank sends in it."""

    axis: Axis
    transfer: str
    nbytes: int
    backward: bool


def messages_of(node: fx.Node) -> Iterator[Message]:
    """Those of a collective node whose value is known."""
    collective, (given,), (result,) = collective_of(node, {}), specs(node.all_input_nodes[0]), specs(node)
    axis, (forward, backward) = collective.axis, collective.moves(given.shape, 0)
    for move, spec, is_backward in [
        (forward, given, False),
        *[(backward, result, True)] * result.requires_grad,
    ]:
        if move.transfer and axis.size > 1:
            nbytes = move.elements_sent(spec.shape, axis.size) * spec.dtype.itemsize
            yield Message(axis, move.transfer, int(nbytes), is_backward)


def _exchange_messages(node: fx.Node, layer: ExpertLayer) -> Iterator[Message]:
    """For a router that favours no expert."""
    call, inputs = info(node).call, [spec for each in tensor_inputs(node) for spec in specs(each)]
    assert call is not None
    share, rounds, sent = 1 - 1 / layer.degree, 1, inputs[:1]
    if layer.kind in ("fused", "routed"):
        # A token goes once to each other rank on which it chose any expert.
        choices = next(spec for spec in reversed(inputs) if spec.dtype.is_floating_point).shape[-1]
        share, sent = (layer.degree - 1) * (1 - share**choices), inputs
    elif layer.kind == "looped":
        share, rounds = share * experts_per_token(call.body), layer.count
    axis, moved = Axis(EXPERT, layer.degree), [*sent, *specs(node)[:1]]
    for _ in range(rounds):
        yield Message(axis, "all-to-all", 0, False)  # The sizes.
        for spec in moved:
            for backward in (False, True)[: 1 + spec.requires_grad]:
                yield Message(axis, "all-to-all", int(spec.nbytes * share / rounds), backward)


def by_caller(layers: Iterable[ExpertLayer]) -> dict[str, ExpertLayer]:
    return {layer.caller: layer for layer in layers if layer.degree > 1}


class _Site(NamedTuple):
    """A node that communicates, at any depth."""

    node: fx.Node
    path: str
    layer: ExpertLayer | None
    recomputed: bool
    #: Code around it decides by values whether it runs.
    uncertain: bool


def _sites(
    nodes: Iterable[fx.Node], layers: Mapping[str, ExpertLayer], old: str, new: str
) -> Iterator[_Site]:
    for node in nodes:
        details = info(node)
        call, recomputed = details.call, details.context.recompute and details.context.grad
        if not (details.effects.axes or (layers and call and call.experts)):
            continue
        path = move_path(details.origin.path, old, new)
        if call is None:
            if is_collective(node) or node.target is end_of_expert_calls:
                yield _Site(node, path, None, False, False)
        elif node.op == "call_module" and path in layers:
            yield _Site(node, path, layers[path], recomputed, layers[path].chooser is not None)
        else:
            for each in _sites(call.body.nodes, layers, call.body_path, move_path(call.path, old, new)):
                yield each._replace(
                    recomputed=each.recomputed or recomputed, uncertain=each.uncertain or bool(call.opaque)
                )


def messages_in(nodes: Iterable[fx.Node], layers: Mapping[str, ExpertLayer]) -> Iterator[Message]:
    """Those of the nodes and of the calls among them. A recomputed call sends its own again."""
    for node, _, layer, recomputed, _ in _sites(nodes, layers, "", ""):
        if layer or is_collective(node):
            for message in _exchange_messages(node, layer) if layer else messages_of(node):
                yield message
                if recomputed and not message.backward:
                    yield message._replace(backward=True)


def exchanges_in(
    nodes: Iterable[fx.Node], layers: Mapping[str, ExpertLayer]
) -> list[tuple[fx.Node, ExpertLayer, bool]]:
    """The calls of experts whose tokens travel, and whether each is recomputed."""
    return [(each.node, each.layer, each.recomputed) for each in _sites(nodes, layers, "", "") if each.layer]


def order_by_axis(nodes: Iterable[fx.Node], layers: Mapping[str, ExpertLayer]) -> dict[str, list[str]]:
    """What every rank of each axis must do alike, in words. Replicas' tokens may differ in number."""
    orders = defaultdict(list)
    for node, path, layer, recomputed, uncertain in _sites(nodes, layers, "", ""):
        if is_collective(node):
            name, given = getattr(node.target, "__name__", ""), specs(node.all_input_nodes[0])[0]
            marks = ", recomputed" * recomputed + ", with no gradient" * (not specs(node)[0].requires_grad)
            orders[info(node).effects.axes[0]].append(
                f"{name} of {given} to {specs(node)[0]} in {path or 'the model'}{marks}"
            )
        elif not uncertain:
            orders[EXPERT].append(f"the MoE layer {path!r}" if layer else f"the MoE layers of {path!r}")
    return dict(orders)


def totals(messages: Iterable[Message]) -> list[dict[str, Any]]:
    """As rows of a plan, one for each axis and kind of transfer."""
    rows: dict[tuple[str, str], dict[str, Any]] = {}
    for axis, transfer, nbytes, backward in messages:
        empty = {"axis": axis.name, "kind": transfer, "forward": 0, "backward": 0, "bytes": 0}
        row = rows.setdefault((axis.name, transfer), empty)
        row["backward" if backward else "forward"] += 1
        row["bytes"] += nbytes
    return list(rows.values())
