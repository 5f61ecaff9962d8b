"""Questions about how values flow through a graph."""

import functools
import operator
from collections.abc import Hashable, Iterable, Iterator

from networkx.utils import UnionFind
from torch import fx

from stagecut.compiler.graph.nodes import Cost, Effects, TensorSpec, info, is_graph_call, specs
from stagecut.compiler.graph.primitives import rebuild, tensor_inputs, unused_inputs

#: A value without weights that costs less than this share of the forward pass is recomputed, not sent.
_CHEAP_SHARE = 0.1


class Flow:
    """What holds across a whole graph. It is not kept up to date when the graph changes."""

    def __init__(self, graph: fx.Graph) -> None:
        self._graph = graph
        #: The buffers and attributes of the model that the graph changes.
        self.changed_state = tuple(
            dict.fromkeys(name for node in graph.nodes for name in info(node).effects.state)
        )
        self._views: UnionFind = UnionFind()
        written = []
        for node in graph.nodes:
            effects = info(node).effects
            if effects.aliases or effects.writes:
                inputs = tensor_inputs(node)
                self._views.union(node, *(inputs[position] for position in effects.aliases))
                written += [(inputs[position], node) for position in effects.writes]
        self._last_writers = {self.memory_of(each): writer for each, writer in written}
        self._overwritten = {
            self.memory_of(each)
            for node in graph.nodes
            if info(node).effects.state or self.reads_changed_state(node)
            for each in (node, *(user for user in node.users if user.target is operator.getitem))
        }

    def reads_changed_state(self, node: fx.Node) -> bool:
        return any(name in self.changed_state for name in info(node).effects.reads)

    def may_be_overwritten(self, node: fx.Node) -> bool:
        """Whether it may be a view of a buffer that the next microbatch writes to."""
        memory, trains = self.memory_of(node), any(each.requires_grad for each in specs(node))
        return memory in self._of_branches or (memory in self._overwritten and not trains)

    @functools.cached_property
    def _of_branches(self) -> set[Hashable]:
        """The results of the user's calls that may return or write to a buffer where lowering did not see."""
        found: set[Hashable] = set()
        for node in self._graph.nodes:
            if (call := info(node).call) and call.line and call.script.branches_on_values(call.line):
                items = (each for each in node.users if each.target is operator.getitem)
                found.update(map(self.memory_of, (node, *items)))
        return found

    def memory_of(self, node: fx.Node) -> Hashable:
        """Equal for nodes that may be views of each other."""
        return self._views[node]

    def is_written(self, node: fx.Node) -> bool:
        """Whether anything writes in place to memory that the node may share."""
        return self.memory_of(node) in self._last_writers

    def changes_after(self, node: fx.Node, reader: fx.Node) -> bool:
        """Whether a node after the reader, or the next microbatch, may write to its memory."""
        writer = self._last_writers.get(self.memory_of(node))
        return (writer is not None and writer > reader) or self.may_be_overwritten(node)

    @functools.cached_property
    def rematerialised(self) -> set[fx.Node]:
        """Nodes that run in every piece that needs them: the batch, weights, masks, positions and so on."""
        budget = _CHEAP_SHARE * sum(info(node).cost.forward for node in self._graph.nodes)
        rematerialised: set[fx.Node] = set()
        cheap: set[fx.Node] = set()
        for node in self._graph.nodes:
            if node.op == "get_attr" or node.target in (rebuild, unused_inputs):
                rematerialised.add(node)
                if not is_weight(node) and not self.reads_changed_state(node):
                    cheap.add(node)
            elif not (self.is_written(node) or self.reads_changed_state(node)) and _is_cheap(
                node, cheap, budget
            ):
                rematerialised.add(node)
                cheap.add(node)
        return rematerialised


def _is_cheap(node: fx.Node, cheap: set[fx.Node], budget: float) -> bool:
    """Whether any piece can compute it from `cheap` values, with the same result and at little cost."""
    details = info(node)
    call, effects = details.call, details.effects
    return (
        node.op != "output"
        and not (effects.random or effects.state or effects.writes or details.block)
        and not (effects.axes or effects.kept)
        and not (call and (call.parameters or (call.opaque and not call.optional)))
        and not any(spec.requires_grad for spec in specs(node))
        and (details.cost.forward <= budget or bool(call and call.optional))
        and all(each in cheap for each in read_inputs(node))
        and all(
            each in cheap or not any(spec.dynamic for spec in specs(each)) for each in tensor_inputs(node)
        )
    )


def nested(nodes: Iterable[fx.Node]) -> Iterator[fx.Node]:
    """These nodes, and those in the bodies of the calls among them that always run as graphs."""
    for node in nodes:
        yield node
        if (call := info(node).call) and is_graph_call(node):
            yield from nested(call.body.nodes)


def read_inputs(node: fx.Node) -> list[fx.Node]:
    # A pass's wrapper is not traced, and may read anything.
    unread = () if info(node).overrides else info(node).effects.unread
    return [each for position, each in enumerate(tensor_inputs(node)) if position not in unread]


def is_weight(node: fx.Node) -> bool:
    return node.op == "get_attr" and info(node).weight


def own_parameters(node: fx.Node) -> tuple[str, ...]:
    """The parameters that must be present where the node runs."""
    call = info(node).call
    passed = [] if node.target in (rebuild, unused_inputs) else tensor_inputs(node)
    return (*(call.parameters if call else ()), *(str(each.target) for each in passed if is_weight(each)))


def needed_nodes(graph: fx.Graph, results: Iterable[fx.Node], rematerialised: set[fx.Node]) -> set[fx.Node]:
    """What must run to get the results. Modules run even if their results go unused, as in the model."""
    needed = set(results)
    for node in reversed(graph.nodes):
        effects = info(node).effects
        is_module = node.op == "call_module" and node not in rematerialised
        # A draw that goes unused still moves the generator on.
        if effects.writes or effects.state or effects.kept or is_module or effects.random:
            needed.add(node)
        if node in needed:
            needed.update(node.all_input_nodes)
    return needed


def used_items(node: fx.Node, needed: set[fx.Node]) -> set[int]:
    """Which items of a call's flat result are needed."""
    if isinstance(info(node).value, TensorSpec):
        return {0}
    return {user.args[1] for user in node.users if user in needed and user.target is operator.getitem}  # type: ignore[misc]


def summarise(body: fx.Graph) -> tuple[Effects, Cost, tuple[str, ...]]:
    """The effects, cost and parameters of a call with this body."""
    flow = Flow(body)
    *nodes, output = body.nodes
    placeholders = [node for node in nodes if node.op == "placeholder"]
    returned = set(map(flow.memory_of, output.all_input_nodes))
    hooked = {flow.memory_of(tensor_inputs(node)[at]) for node in nodes for at in info(node).effects.hooks}
    effects = Effects(
        writes=tuple(at for at, node in enumerate(placeholders) if flow.is_written(node)),
        aliases=tuple(at for at, node in enumerate(placeholders) if flow.memory_of(node) in returned),
        random=any(info(node).effects.random for node in nodes),
        state=flow.changed_state,
        reads=tuple(dict.fromkeys(name for node in nodes for name in info(node).effects.reads)),
        hooks=tuple(at for at, node in enumerate(placeholders) if flow.memory_of(node) in hooked),
        saves_state=any(info(node).effects.saves_state for node in nodes),
        axes=tuple(dict.fromkeys(name for node in nodes for name in info(node).effects.axes)),
        kept=any(info(node).effects.kept for node in nodes),
        mixes=any(info(node).effects.mixes for node in nodes),
    )
    parameters = tuple(dict.fromkeys(name for node in body.nodes for name in own_parameters(node)))
    return effects, sum((info(node).cost for node in nodes), Cost()), parameters
