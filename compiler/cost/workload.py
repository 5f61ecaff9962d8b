"""What an IR asks of one rank for one microbatch, whatever its cuts, replicas and ZeRO level."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from torch import fx
from torch.nn import functional

from stagecut.compiler.collectives.traffic import Message, by_caller, exchanges_in, messages_in
from stagecut.compiler.graph.dataflow import Flow
from stagecut.compiler.graph.groups import Group
from stagecut.compiler.graph.nodes import info, specs
from stagecut.compiler.graph.primitives import rebuild, tensor_inputs
from stagecut.compiler.ir.cutting import RECOMPUTED
from stagecut.compiler.ir.ir import IR
from stagecut.compiler.model.axes import EXPERT, Axis, size_of
from stagecut.compiler.model.overrides import SPLIT_BACKWARD
from stagecut.compiler.model.placement import ExpertLayer

#: The entry of `IR.decisions` that has a `Seconds` for each group, if they were measured.
MEASURED = "measured seconds"
#: What a call is taken to make whose inside is not known, such as a layer's experts.
_OPAQUE_OPERATIONS = 20


class Seconds(NamedTuple):
    forward: float
    #: All of the backward that cannot be put off.
    input_grad: float
    weight_grad: float


class Load(NamedTuple):
    """One group's. Alike groups have equal ones."""

    #: Of its kernels. `repeated` is the part of `input_grad` that runs the forward again.
    seconds: Seconds
    repeated: float
    #: The torch calls that the host makes in each of those three.
    operations: Seconds
    #: Autograd makes a gradient of a weight's size for each microbatch, and then adds it, unless a layer adds
    #: its own in place. These are the bytes of all that it makes, and of the largest.
    gradients: float
    largest_gradient: float
    #: Each collective, and how often it runs.
    messages: tuple[tuple[Message, int], ...]
    #: The part of `seconds` that is in experts whose tokens travel, and how many of them a layer has.
    routed: Seconds
    experts: int
    #: Bytes, as in `Work`.
    saved: int
    deferred: int
    transient: int
    droppable: int
    #: The part of `saved` that waits on the host.
    offloaded: int = 0

    def offloading(self) -> "Load":
        return self._replace(offloaded=self.saved)

    def recomputed(self) -> "Load":
        def repeating(parts: Seconds) -> Seconds:
            return parts._replace(input_grad=parts.input_grad + parts.forward)

        again = [(each._replace(backward=True), count) for each, count in self.messages if not each.backward]
        return self._replace(
            seconds=repeating(self.seconds),
            repeated=self.repeated + self.seconds.forward,
            operations=repeating(self.operations),
            routed=repeating(self.routed),
            messages=(*self.messages, *again),
            saved=self.saved - self.droppable,
            transient=self.transient + self.droppable,
            droppable=0,
            offloaded=max(0, self.offloaded - self.droppable),
        )


class Weight(NamedTuple):
    """A parameter, as one rank has it before ZeRO."""

    elements: float
    #: The bytes of an element that the modules compute with, and of one that the optimizer updates.
    working_size: int
    master_size: int
    trained: bool
    zero_axes: tuple[str, ...]
    can_split: bool
    is_expert: bool
    #: The added axes whose ranks sum some of its gradient.
    shared_on: tuple[str, ...]
    #: The shorter side of a block's matrix, and zero for anything else.
    matrix_side: int


class Value(NamedTuple):
    """A tensor that one group makes and later ones read."""

    source: int
    readers: frozenset[int]
    nbytes: int
    differentiable: bool


@dataclass(frozen=True)
class Workload:
    axes: tuple[Axis, ...]
    loads: list[Load]
    values: list[Value]
    #: For each group, all the weights that it reads, and those that it alone holds.
    read: list[tuple[Weight, ...]]
    own: list[tuple[Weight, ...]]
    #: The groups that read each weight which several do.
    shared: list[tuple[list[int], Weight]]

    @classmethod
    def of(cls, ir: IR, groups: list[Group]) -> "Workload":
        weights, readers = {name: _weight(ir, name) for name in ir.layouts}, _readers(ir, groups)
        own: list[list[Weight]] = [[] for _ in groups]
        for name, (first, *others) in readers.items():
            own[first] += [] if others else [weights[name]]
        survey, layers = _Survey(ir), exchanged(ir)
        return cls(
            ir.axes,
            [_load(ir, group, survey.of_nodes(group.nodes), layers) for group in groups],
            list(_values_between(ir, groups)),
            [tuple(weights[name] for name in group.parameters) for group in groups],
            list(map(tuple, own)),
            [(each, weights[name]) for name, each in readers.items() if len(each) > 1],
        )

    def scaled(self, factor: float) -> "Workload":
        """Roughly, with that many times the rows. Products are taken to keep their rate."""

        def scale(load: Load) -> Load:
            sizes: dict[str, Any] = {name: int(getattr(load, name) * factor) for name in Load._fields[-5:]}
            return load._replace(
                seconds=Seconds(*(each * factor for each in load.seconds)),
                routed=Seconds(*(each * factor for each in load.routed)),
                repeated=load.repeated * factor,
                messages=tuple(
                    (each._replace(nbytes=int(each.nbytes * factor)), count) for each, count in load.messages
                ),
                **sizes,
            )

        loads = {load: scale(load) for load in set(self.loads)}
        values = [each._replace(nbytes=int(each.nbytes * factor)) for each in self.values]
        return replace(self, loads=[loads[each] for each in self.loads], values=values)

    def with_experts(self, ir: IR, groups: list[Group], degree: int) -> "Workload":
        """Roughly, at another expert degree than that of the IR which it is of."""
        factor = size_of(self.axes, EXPERT) / degree
        layers = by_caller(replace(each, degree=degree) for each in ir.experts.values())

        def divided(weight: Weight) -> Weight:
            return weight._replace(elements=weight.elements * factor) if weight.is_expert else weight

        def sending(load: Load, group: Group) -> Load:
            if not any(each.axis.name == EXPERT for each, _ in load.messages):
                return load
            trained = [each for each in self.read[group.index] if each.trained]
            old, new = (
                [1e-9, *(each.elements for each in some)] for some in (trained, map(divided, trained))
            )
            return load._replace(
                messages=_counted(messages_in(group.nodes, layers)),
                gradients=load.gradients * sum(new) / sum(old),
                largest_gradient=load.largest_gradient * max(new) / max(old),
            )

        loads = {
            load: sending(load, group) for load, group in dict(zip(self.loads, groups, strict=True)).items()
        }
        return Workload(
            tuple(Axis(EXPERT, degree) if axis.name == EXPERT else axis for axis in self.axes),
            [loads[each] for each in self.loads],
            self.values,
            [tuple(map(divided, each)) for each in self.read],
            [tuple(map(divided, each)) for each in self.own],
            [(readers, divided(weight)) for readers, weight in self.shared],
        )


class _Inside(NamedTuple):
    """What the totals in a node's `Cost` do not say."""

    deferred_flops: float = 0.0
    deferred_bytes: int = 0
    deferred_elements: int = 0
    deferred_operations: int = 0
    repeated_flops: float = 0.0
    dropped_bytes: float = 0.0
    offloaded_bytes: float = 0.0
    operations: int = 0
    backward_operations: int = 0
    largest_result: int = 0


def _load(ir: IR, group: Group, inside: _Inside, layers: dict[str, ExpertLayer]) -> Load:
    machine, skeleton, cost = ir.machine, ir.setting.skeleton, group.cost
    names = [name for name in group.parameters if skeleton.is_trainable(name)]
    trained = [int(held_elements(ir, name) * skeleton.parameters[name].dtype.itemsize) for name in names]
    by_autograd = max(0.0, 1 - inside.deferred_elements / max(1, ir.size_of(names))) * sum(trained)
    backward = cost.input_grad + cost.weight_grad - inside.deferred_flops + inside.repeated_flops
    seconds = Seconds(
        cost.forward / machine.flops,
        max(0.0, backward) / machine.flops,
        inside.deferred_flops / machine.flops,
    )
    repeated = inside.repeated_flops / machine.flops
    operations = Seconds(inside.operations, inside.backward_operations, inside.deferred_operations)
    if measured := ir.decisions.get(MEASURED):
        seconds, operations = measured[group.index], Seconds(0, 0, 0)
        repeated = seconds.forward * group.is_recomputed
        if group.is_recomputed and group.key in ir.decisions.get(RECOMPUTED, ()):
            seconds = seconds._replace(input_grad=seconds.input_grad + seconds.forward)
    transient = 2 * inside.largest_result + cost.working_bytes
    can_drop = group.anchor and group.can_recompute and not group.is_recomputed
    droppable = _droppable(group.anchor) - inside.dropped_bytes if group.anchor and can_drop else 0
    return Load(
        seconds,
        repeated,
        operations,
        0.0 if measured else by_autograd,
        min(max(trained, default=0), by_autograd),
        _counted(messages_in(group.nodes, layers)),
        *_routed(ir, group, layers),
        saved=int(cost.saved_bytes - inside.dropped_bytes),
        deferred=inside.deferred_bytes,
        transient=int(transient + inside.dropped_bytes),
        droppable=max(0, int(droppable)),
        offloaded=int(inside.offloaded_bytes) * (machine.device == "cuda"),
    )


def _routed(ir: IR, group: Group, layers: dict[str, ExpertLayer]) -> tuple[Seconds, int]:
    forward, backward, count = 0.0, 0.0, 0
    for node, layer, is_recomputed in exchanges_in(group.nodes, layers):
        cost, count = info(node).cost, layer.count
        forward += cost.forward
        backward += cost.input_grad + cost.weight_grad + cost.forward * is_recomputed
    return Seconds(forward / ir.machine.flops, backward / ir.machine.flops, 0.0), count


def _counted(messages: Iterable[Message]) -> tuple[tuple[Message, int], ...]:
    return tuple(Counter(messages).items())


def _weight(ir: IR, name: str) -> Weight:
    layout, trained = ir.layouts[name], ir.setting.skeleton.is_trainable(name)
    shared_on = [*layout.summed, *(each.axis for each in layout.shardings if each.overlaps)]
    is_block_matrix = len(layout.shape) > 1 and any(part.isdecimal() for part in name.split("."))
    return Weight(
        held_elements(ir, name),
        layout.compute_dtype.itemsize,
        layout.master_dtype(trained).itemsize,
        trained,
        layout.zero_axes,
        layout.zero_dim is not None,
        layout.is_expert,
        tuple(axis.name for axis in shared_on),
        min(layout.shape[-2:]) if is_block_matrix else 0,
    )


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
        inside = self._on_device(node)
        if info(node).offloaded:
            return inside._replace(offloaded_bytes=info(node).cost.saved_bytes - inside.dropped_bytes)
        return inside

    def _on_device(self, node: fx.Node) -> _Inside:
        details = info(node)
        call, cost = details.call, details.cost
        if node.op in ("placeholder", "get_attr", "output"):
            return _Inside()
        results = _bytes_of([node])
        # A view of a weight is as large as the weight, and takes no memory.
        inside = _Inside(
            operations=1, backward_operations=results > 0, largest_result=results if cost.forward else 0
        )
        if details.is_replaced:
            return inside
        if call is None:
            # A layer that runs as its graph, as in a divided block.
            read = [str(each.target) for each in node.all_input_nodes if info(each).weight]
            is_split = any(self._splits(name.rpartition(".")[0]) for name in read)
            is_product = cost.weight_grad or node.target is functional.embedding
            return self._deferring(node, inside, read) if is_split and is_product else inside
        if node.op == "call_module" and self._splits(call.path):
            inside = self._deferring(node, inside, call.parameters)
        else:
            if call.body not in self._bodies:
                self._bodies[call.body] = self.of_nodes(call.body.nodes)
            body, least = self._bodies[call.body], _OPAQUE_OPERATIONS * bool(call.opaque)
            inside = body._replace(
                operations=max(body.operations, least),
                backward_operations=max(body.backward_operations, least * (results > 0)),
                largest_result=max(body.largest_result, inside.largest_result),
            )
        if details.context.recompute and details.context.grad:
            return inside._replace(
                repeated_flops=cost.forward,
                dropped_bytes=_droppable(node),
                backward_operations=inside.backward_operations + inside.operations,
            )
        return inside

    def _splits(self, path: str) -> bool:
        return SPLIT_BACKWARD in self._ir.overrides.get(path, ())

    def _deferring(self, node: fx.Node, inside: _Inside, weights: Sequence[str]) -> _Inside:
        if not (info(node).context.grad and any(map(self._ir.setting.skeleton.is_trainable, weights))):
            return inside
        return inside._replace(
            deferred_flops=info(node).cost.weight_grad,
            deferred_bytes=_bytes_of(each for each in (node, *tensor_inputs(node)) if not info(each).weight),
            deferred_elements=self._ir.size_of(weights),
            deferred_operations=1,
        )


def _readers(ir: IR, groups: list[Group]) -> dict[str, list[int]]:
    """The groups that hold each parameter. One that nothing reads goes with the one declared before it."""
    found: dict[str, list[int]] = defaultdict(list)
    for group in groups:
        for name in group.parameters:
            found[name].append(group.index)
    readers, previous = {}, [0]
    for name in ir.setting.skeleton.parameters:
        previous = readers[name] = found.get(name) or previous[:1]
    return readers


def _values_between(ir: IR, groups: list[Group]) -> Iterator[Value]:
    rematerialised = Flow(ir.graph).rematerialised
    group_of = {node: group.index for group in groups for node in group.nodes}

    def readers(node: fx.Node) -> Iterator[int]:
        for user in node.users:
            if user.target is rebuild:
                yield from readers(user)
            elif user not in rematerialised and user.op != "output":
                yield group_of[user]

    for node, source in group_of.items():
        if node not in rematerialised and (later := frozenset(readers(node)) - {source}):
            tensors = specs(node)
            nbytes = sum(spec.nbytes for spec in tensors)
            yield Value(source, later, nbytes, any(spec.requires_grad for spec in tensors))
