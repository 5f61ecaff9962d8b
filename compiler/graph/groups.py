"""Groups are what stages are made of, and a cut can fall only between two of them."""

from collections import Counter, defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, field

from torch import fx

from stagecut.compiler.graph.dataflow import Flow, own_parameters
from stagecut.compiler.graph.nodes import Cost, TensorSpec, info
from stagecut.compiler.graph.primitives import tensor_inputs, unused_inputs
from stagecut.compiler.graph.state_names import in_words


@dataclass
class Group:
    """A block, or anything else that reads weights, and the glue that follows it."""

    index: int
    nodes: list[fx.Node] = field(default_factory=list)
    anchor: fx.Node | None = None
    #: A module's path, or the name of a parameter that the glue reads.
    path: str = ""
    #: Which call of that path it is.
    occurrence: int = 0
    parameters: tuple[str, ...] = ()
    cost: Cost = field(default_factory=Cost)
    #: Why no piece can begin with it.
    no_cut: str | None = None
    pin: int | None = None

    @property
    def key(self) -> tuple[str, int]:
        return self.path, self.occurrence

    @property
    def is_block(self) -> bool:
        return self.anchor is not None and info(self.anchor).block

    @property
    def can_recompute(self) -> bool:
        """A second run of a block must not move a buffer again, or find its input overwritten."""
        if self.anchor is None or not self.is_block:
            return False
        details = info(self.anchor)
        return details.context.grad and not (details.effects.named_state or details.effects.writes)

    @property
    def is_recomputed(self) -> bool:
        return self.anchor is not None and info(self.anchor).context.recompute

    @property
    def is_offloaded(self) -> bool:
        return any(info(node).offloaded for node in self.nodes)

    @property
    def class_name(self) -> str:
        is_module = self.anchor is not None and self.anchor.op == "call_module"
        return info(self.anchor).origin.module_class.__name__ if self.anchor and is_module else "Parameter"

    @property
    def piece(self) -> int:
        return info(self.anchor or self.nodes[0]).piece or 0


def find_groups(graph: fx.Graph) -> list[Group]:
    groups = [Group(0)]
    seen: Counter[str] = Counter()
    for node in graph.nodes:
        details = info(node)
        parameters = () if node.op == "output" else own_parameters(node)
        if details.block or parameters:
            if groups[-1].anchor:
                groups.append(Group(len(groups)))
            group = groups[-1]
            group.anchor, group.parameters = node, tuple(dict.fromkeys(parameters))
            group.path = str(node.target) if node.op == "call_module" else parameters[0]
            group.occurrence = seen[group.path]
            seen[group.path] += 1
        groups[-1].nodes.append(node)
        groups[-1].cost += details.cost
        if details.pin is not None:
            groups[-1].pin = details.pin
    _forbid_cuts(graph, groups)
    return groups


def _forbid_cuts(graph: fx.Graph, groups: list[Group]) -> None:
    flow = Flow(graph)
    group_of = {node: group.index for group in groups for node in group.nodes}
    order = {node: position for position, node in enumerate(graph.nodes)}

    def forbid(first: fx.Node, last: fx.Node, reason: str) -> None:
        for group in groups[group_of[first] + 1 : group_of[last] + 1]:
            group.no_cut = group.no_cut or reason

    def last_user(node: fx.Node) -> fx.Node:
        users = [
            last_user(user) if user in flow.rematerialised else user
            for user in node.users
            if user.target is not unused_inputs
        ]
        return max(users, key=order.__getitem__, default=node)

    views: dict[Hashable, list[fx.Node]] = defaultdict(list)
    touching: dict[str, list[fx.Node]] = defaultdict(list)
    for node in graph.nodes:
        details = info(node)
        if (
            node not in flow.rematerialised
            and node.users
            and (not isinstance(details.value, TensorSpec) or details.value.dynamic)
        ):
            forbid(
                node,
                last_user(node),
                f"the shape of {node.name} ({details.origin.source}) depends on its values",
            )
        if details.uneven and node not in flow.rematerialised:
            forbid(node, last_user(node), f"the shape of {node.name} differs between ranks")
        if details.stays and node not in flow.rematerialised:
            forbid(node, last_user(node), f"{node.name} ({details.origin.source}) {details.stays}")
        inputs = tensor_inputs(node) if details.effects.writes or details.effects.hooks else []
        for position in details.effects.writes:
            aliases = views[flow.memory_of(inputs[position])]
            for view in (each for each in aliases if order[last_user(each)] > order[node]):
                reason = f"{node.name} ({details.origin.source}) writes to {view.name} in place"
                # One that crosses alone takes the memory along. Two would arrive apart.
                for other in (each for each in aliases if each is not view):
                    first, last = max(view, other, key=order.__getitem__), last_user(other)
                    forbid(first, min(last, node, key=order.__getitem__), reason)
                if inputs[position] is view or inputs[position] in flow.rematerialised:
                    forbid(view, node, reason)
        if flow.is_written(node) and node not in flow.rematerialised:
            views[flow.memory_of(node)].append(node)
        for position in details.effects.hooks:
            first = min(inputs[position].users, key=order.__getitem__)
            forbid(first, node, f"{node.name} ({details.origin.source}) hooks {inputs[position].name}")
        for name in details.effects.named_state:
            touching[name].append(node)
        weights = own_parameters(node) if flow.changed_state and node.op != "output" else ()
        for name in (*details.effects.reads, *weights):
            if name in flow.changed_state:
                touching[name] += node.users if node.op == "get_attr" else [node]
    for name, nodes in touching.items():
        if nodes:
            first, last = min(nodes, key=order.__getitem__), max(nodes, key=order.__getitem__)
            writer = next((each for each in nodes if name in info(each).effects.state), last)
            forbid(
                first, last, f"both sides use {in_words(name)}, which changes ({info(writer).origin.source})"
            )
