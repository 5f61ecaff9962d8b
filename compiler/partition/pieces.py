"""Cuts an IR into the pieces that stages run, and lists what crosses between them."""

from dataclasses import dataclass, field
from typing import Any

from torch import fx

from stagecut.compiler.errors import StagecutError
from stagecut.compiler.graph.dataflow import Flow, is_weight, needed_nodes, nested, read_inputs
from stagecut.compiler.graph.nodes import TensorSpec, info, specs
from stagecut.compiler.graph.primitives import carried, keep, rebuild, tensor_inputs
from stagecut.compiler.ir.ir import IR
from stagecut.compiler.private.modules import has_forward_hooks
from stagecut.compiler.schedules import Link


@dataclass
class Piece:
    index: int
    #: What it runs, in order, with its own copy of each rematerialised node.
    nodes: list[fx.Node] = field(default_factory=list)
    #: The batch's tensors that it reads, by their position in the batch.
    batch: dict[int, fx.Node] = field(default_factory=dict)
    #: Values by the piece that they come from or go to.
    receives: dict[int, list[fx.Node]] = field(default_factory=dict)
    sends: dict[int, list[fx.Node]] = field(default_factory=dict)
    #: The loss or the model's output, in the last piece.
    results: list[fx.Node] = field(default_factory=list)
    #: Inputs that it must copy first, as when it writes to them in place.
    overwrites: set[fx.Node] = field(default_factory=set)
    #: What it sends that the next microbatch may write to, and so must be copied.
    copies: set[fx.Node] = field(default_factory=set)
    #: Nodes that depend on shapes and buffers alone, such as rotary tables, and so run once a step.
    invariant: set[fx.Node] = field(default_factory=set)

    @property
    def inputs(self) -> list[fx.Node]:
        """In the order that its interpreter takes them."""
        return [*self.batch.values(), *(node for nodes in self.receives.values() for node in nodes)]

    @property
    def outputs(self) -> list[fx.Node]:
        return [*(node for nodes in self.sends.values() for node in nodes), *self.results]


def spec_of(node: fx.Node) -> TensorSpec:
    return specs(node)[0]


def cut_into_pieces(ir: IR, with_loss: bool) -> list[Piece]:
    graph = ir.graph
    returned: Any = graph.output_node().args[0]
    loss, outputs = returned
    pieces = [Piece(index) for index in range(len(ir.piece_stages))]
    pieces[-1].results = [loss] if with_loss else list(outputs)
    flow = Flow(graph)
    pieces[-1].copies.update(filter(flow.may_be_overwritten, pieces[-1].results))
    rematerialised = flow.rematerialised
    needed = needed_nodes(graph, pieces[-1].results, rematerialised)
    order = {node: position for position, node in enumerate(graph.nodes)}
    positions = {node: position for position, node in enumerate(graph.find_nodes(op="placeholder"))}
    _place_carried(graph, flow)
    own: list[list[fx.Node]] = [[] for _ in pieces]
    for node in graph.nodes:
        if node in needed and node not in rematerialised:
            own[info(node).piece or 0].append(node)
    lent = {flow.memory_of(each) for node in graph.nodes if _may_keep(node) for each in tensor_inputs(node)}
    asks_for_leaves = any(line.call.names & {"is_leaf", "grad_fn"} for line in ir.lowered.script.calls())
    for piece in pieces:
        pending, used = own[piece.index] + piece.results, set()
        while pending:
            node = pending.pop()
            if node not in used:
                used.add(node)
                if node in rematerialised:
                    # It gets a dummy in place of a value of which it reads only the shape.
                    read = node.all_input_nodes if node.target is rebuild else read_inputs(node)
                    pending += [
                        each for each in node.all_input_nodes if each in rematerialised or each in read
                    ]
                elif (info(node).piece or 0) == piece.index:
                    pending += node.all_input_nodes
        for node in sorted(used, key=order.__getitem__):
            source = piece.index if node in rematerialised else info(node).piece or 0
            if source != piece.index:
                piece.receives.setdefault(source, []).append(node)
                pieces[source].sends.setdefault(piece.index, []).append(node)
                if flow.may_be_overwritten(node):
                    pieces[source].copies.add(node)
            elif node.op == "placeholder":
                piece.batch[positions[node]] = node
            else:
                piece.nodes.append(node)
                continue
            # What a piece receives would be a leaf of autograd.
            is_told_apart = (
                asks_for_leaves and spec_of(node).requires_grad and node.target != "requires_grad_"
            )
            if flow.is_written(node) or is_told_apart:
                piece.overwrites.add(node)
        for node in piece.nodes:
            varying = [each for each in node.all_input_nodes if each in used and each not in piece.invariant]
            if (
                flow.memory_of(node) not in lent
                and _may_run_once(ir, node, flow)
                and all(_dummy_serves(node, each, flow) for each in varying)
            ):
                piece.invariant.add(node)
    return pieces


def _place_carried(graph: fx.Graph, flow: Flow) -> None:
    """A carried value is read on the piece that has it, and later pieces get a copy."""
    for node in graph.nodes:
        for read in (each for each in nested([node]) if each.target is carried):
            home: Any = read.args[1]
            users = [info(each).piece or 0 for each in node.users] if read is node else []
            writers = [
                info(each).piece or 0
                for each in (graph.nodes if read is node and flow.is_written(node) else ())
                for place in info(each).effects.writes
                if flow.memory_of(tensor_inputs(each)[place]) == flow.memory_of(node)
            ]
            if read is node:
                info(node).piece = home
            if min(users, default=home) < home or {home} != {info(node).piece or 0, *writers}:
                raise StagecutError(
                    f"The model uses a tensor ({read.args[2]}) that an earlier forward call kept on the "
                    "other side of a cut. Keep it before or where it is used, or use one stage."
                )


def _may_keep(node: fx.Node) -> bool:
    """Whether the user's code may keep its inputs or write to them, where lowering does not see that."""
    if not ((call := info(node).call) and call.line and call.line.call.all_names):
        return node.target is keep
    return bool(call.line.call.names and call.line.call.in_backward) or call.script.may_branch(call.line)


def _dummy_serves(node: fx.Node, source: fx.Node, flow: Flow) -> bool:
    """Whether `node` reads only the shape of an activation, as a mask builder does of the embeddings."""
    if source in flow.rematerialised or source in read_inputs(node):
        return False
    return all(spec.memory_order is None for spec in specs(source))


def _may_run_once(ir: IR, node: fx.Node, flow: Flow) -> bool:
    if node not in flow.rematerialised or info(node).overrides:
        return False
    if node.op == "call_module":
        module = ir.modules[str(node.target)]
        return not has_forward_hooks(module)
    return not is_weight(node) and node.target is not rebuild and not flow.reads_changed_state(node)


def links_between(pieces: list[Piece]) -> tuple[Link, ...]:
    return tuple(
        Link(piece.index, target, any(spec_of(node).requires_grad for node in nodes))
        for piece in pieces
        for target, nodes in piece.sends.items()
    )
