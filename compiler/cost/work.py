"""What each group costs for one microbatch, in seconds and bytes, as the runtime runs it."""

import math
from collections.abc import Iterable
from typing import NamedTuple

from torch import fx

from stagecut.compiler.collectives.traffic import by_caller, messages_in
from stagecut.compiler.graph.groups import Group
from stagecut.compiler.graph.nodes import info, specs
from stagecut.compiler.graph.primitives import tensor_inputs
from stagecut.compiler.hardware.machines import MACHINES
from stagecut.compiler.ir.cutting import RECOMPUTED
from stagecut.compiler.ir.ir import IR
from stagecut.compiler.model.overrides import SPLIT_BACKWARD
from stagecut.compiler.model.placement import ExpertLayer

#: The entry of `IR.decisions` that has a `Seconds` for each group, if they were measured.
MEASURED = "measured seconds"


class Seconds(NamedTuple):
    forward: float
    #: All of the backward that cannot be put off.
    input_grad: float
    weight_grad: float


class Work(NamedTuple):
    forward: float
    input_grad: float
    weight_grad: float
    #: Bytes held until the backward, from then until the weight gradients, and only while it runs.
    saved: int
    deferred: int
    transient: int
    #: What recomputing it would take off `saved`. Zero if it may not be recomputed, or already is.
    droppable: int

    @property
    def seconds(self) -> float:
        return self.forward + self.input_grad + self.weight_grad

    def recomputed(self) -> "Work":
        return self._replace(
            input_grad=self.input_grad + self.forward,
            saved=self.saved - self.droppable,
            transient=self.transient + self.droppable,
            droppable=0,
        )


class _Inside(NamedTuple):
    """What the totals in a node's `Cost` do not say."""

    deferred_flops: float = 0.0
    deferred_bytes: int = 0
    deferred_elements: int = 0
    repeated_flops: float = 0.0
    dropped_bytes: float = 0.0
    largest_result: int = 0


def work_of(ir: IR, groups: list[Group]) -> list[Work]:
    machine, survey = MACHINES[ir.target.device], _Survey(ir)
    skeleton, measured = ir.setting.skeleton, ir.decisions.get(MEASURED)
    work, layers = [], exchanged(ir)
    for group in groups:
        cost, inside = group.cost, survey.of_nodes(group.nodes)
        trained = [
            int(held_elements(ir, name) * skeleton.parameters[name].dtype.itemsize)
            for name in group.parameters
            if skeleton.is_trainable(name)
        ]
        # Autograd makes a gradient of the weight's size for each microbatch, and then adds it.
        elements = ir.size_of(name for name in group.parameters if skeleton.is_trainable(name))
        by_autograd = max(0.0, 1 - inside.deferred_elements / max(1, elements))
        backward = cost.input_grad + cost.weight_grad - inside.deferred_flops + inside.repeated_flops
        seconds = Seconds(
            cost.forward / machine.flops,
            max(0.0, backward) / machine.flops + 3 * by_autograd * sum(trained) / machine.memory_bytes,
            inside.deferred_flops / machine.flops,
        )
        if measured:
            seconds = measured[group.index]
            if group.is_recomputed and group.key in ir.decisions.get(RECOMPUTED, ()):
                seconds = seconds._replace(input_grad=seconds.input_grad + seconds.forward)
        for message in messages_in(group.nodes, layers):
            part = "input_grad" if message.backward else "forward"
            seconds = seconds._replace(**{part: getattr(seconds, part) + message.seconds(machine)})
        transient = 2 * inside.largest_result + min(max(trained, default=0), by_autograd * sum(trained))
        can_drop = group.anchor and group.can_recompute and not group.is_recomputed
        droppable = _droppable(group.anchor) - inside.dropped_bytes if group.anchor and can_drop else 0
        work.append(
            Work(
                *seconds,
                saved=int(cost.saved_bytes - inside.dropped_bytes),
                deferred=inside.deferred_bytes,
                transient=int(transient + inside.dropped_bytes),
                droppable=max(0, int(droppable)),
            )
        )
    return work


def held_elements(ir: IR, name: str) -> float:
    """How much of a parameter a rank computes with. One process holds all of it."""
    layout = ir.layouts[name]
    return layout.held if ir.target.world_size > 1 else math.prod(layout.shape)


def exchanged(ir: IR) -> dict[str, ExpertLayer]:
    """The layers whose tokens travel, by their caller. One process holds all experts."""
    return by_caller(ir.experts.values() if ir.target.world_size > 1 else ())


def _bytes_of(nodes: Iterable[fx.Node]) -> int:
    return sum(spec.nbytes for node in nodes for spec in specs(node) if spec.requires_grad)


def _droppable(node: fx.Node) -> int:
    return max(0, int(info(node).cost.saved_bytes) - _bytes_of(set(tensor_inputs(node))))


class _Survey:
    def __init__(self, ir: IR) -> None:
        self._ir = ir
        self._bodies: dict[fx.Graph, _Inside] = {}

    def of_nodes(self, nodes: Iterable[fx.Node]) -> _Inside:
        *sums, sizes = zip(_Inside(), *map(self._of_node, nodes), strict=True)
        return _Inside._make([*map(sum, sums), max(sizes)])

    def _of_node(self, node: fx.Node) -> _Inside:
        details = info(node)
        call, cost = details.call, details.cost
        if node.op in ("placeholder", "get_attr", "output"):
            return _Inside()
        # A view of a weight is as large as the weight, and takes no memory.
        inside = _Inside(largest_result=_bytes_of([node]) if cost.forward else 0)
        if call is None or details.is_replaced:
            return inside
        if node.op == "call_module" and SPLIT_BACKWARD in self._ir.overrides.get(call.path, ()):
            if details.context.grad and any(map(self._ir.setting.skeleton.is_trainable, call.parameters)):
                inside = inside._replace(
                    deferred_flops=cost.weight_grad,
                    deferred_bytes=_bytes_of([node, *tensor_inputs(node)]),
                    deferred_elements=self._ir.size_of(call.parameters),
                )
        else:
            if call.body not in self._bodies:
                self._bodies[call.body] = self.of_nodes(call.body.nodes)
            body = self._bodies[call.body]
            inside = body._replace(largest_result=max(body.largest_result, inside.largest_result))
        if details.context.recompute and details.context.grad:
            return inside._replace(repeated_flops=cost.forward, dropped_bytes=_droppable(node))
        return inside
