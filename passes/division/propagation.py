"""Asks, from a graph's last node to its first, what each rank needs of every value."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence

from torch import fx

from stagecut.compiler import Flow, info, specs, tensor_inputs
from stagecut.passes.division.moves import RESHAPES
from stagecut.passes.division.rules import Rules
from stagecut.passes.division.states import WHOLE, Split, State, join
from stagecut.passes.division.steps import Step, is_item, is_tensor, torch_name

#: One for each result of a node. None stands for a result that nothing reads.
Needs = Sequence[State | None]
#: Whether these copy their input or give a view of it depends on its shape and strides.
_MAY_COPY = RESHAPES | {"contiguous", "repeat_interleave"}


class Analysis:
    """What holds for a flat graph, however it is divided."""

    def __init__(self, graph: fx.Graph, rules: Rules) -> None:
        self.graph, self.rules = graph, rules
        self.nodes: list[fx.Node] = list(graph.nodes)
        self.results: list[fx.Node] = self.nodes[-1].all_input_nodes
        #: What follows from the graph's inputs, and what follows from weights.
        self.activations = self._downstream(node for node in self.nodes if node.op == "placeholder")
        self.weighted = self._downstream(
            node
            for node in self.nodes
            if info(node).weight or ((call := info(node).call) and call.parameters)
        )
        flow = Flow(graph)
        #: Values that must stay whole: a write or a hook has to reach all users, or their strides count.
        self.fixed = self._find_fixed(flow) | self._find_strided()
        #: The copies that a later write relies on, and that might be views on a rank.
        self.copies = self._find_copies(flow)

    def _downstream(self, sources: Iterable[fx.Node]) -> set[fx.Node]:
        found = set(sources)
        for node in self.nodes:
            if not found.isdisjoint(node.all_input_nodes):
                found.add(node)
        return found

    def _find_fixed(self, flow: Flow) -> set[fx.Node]:
        """A write is like any other operation if only its own result shows it."""
        order = {node: at for at, node in enumerate(self.nodes)}
        read_until: dict[Hashable, int] = defaultdict(int)
        unsafe = set()
        for node in self.nodes:
            effects, inputs = info(node).effects, tensor_inputs(node)
            for memory in (flow.memory_of(inputs[at]) for at in effects.writes):
                is_plain = effects.writes == (0,) and not info(node).call and is_tensor(node) and node.args
                # Under no_grad the gradient passes a write by, which it could not do for a rank's own copy.
                is_unrecorded = not info(node).context.grad and _requires_grad(inputs[0])
                if not is_plain or is_unrecorded or read_until[memory] > order[node]:
                    unsafe.add(memory)
            unsafe.update(flow.memory_of(inputs[at]) for at in effects.hooks)
            last = max(map(order.__getitem__, node.users), default=0)
            last = len(order) if node.op in ("placeholder", "get_attr") else last
            read_until[flow.memory_of(node)] = max(read_until[flow.memory_of(node)], last)
        return {
            node
            for node in self.nodes
            if flow.memory_of(node) in unsafe
            or any(flow.memory_of(tensor_inputs(node)[at]) in unsafe for at in info(node).effects.writes)
        }

    def _find_strided(self) -> set[fx.Node]:
        """`as_strided` names its input's strides, which follow from all that came since the last product."""
        found: set[fx.Node] = set()
        for node in reversed(self.nodes):
            name = torch_name(node) or ""
            if name.startswith("as_strided") or (node in found and name not in ("linear", "addmm")):
                found.update(node.all_input_nodes)
        return found

    def _find_copies(self, flow: Flow) -> set[fx.Node]:
        written_later: set[Hashable] = set()
        found = set()
        for node in reversed(self.nodes):
            effects, inputs = info(node).effects, tensor_inputs(node)
            written_later.update(flow.memory_of(inputs[at]) for at in effects.writes)
            is_copy = torch_name(node) in _MAY_COPY and not effects.aliases
            if is_copy and (flow.memory_of(inputs[0]) in written_later or node in self.fixed):
                found.add(node)
        return found

    def propagate(
        self, decide: Callable[[fx.Node, Needs], Step | None], results: Mapping[fx.Node, State] | None = None
    ) -> dict[fx.Node, Step]:
        """A step for each node. One that `decide` has none for is computed whole.

        The graph returns whole values, except for those in `results`. An input or a weight gets the
        state that would serve all of its readers.
        """
        steps: dict[fx.Node, Step] = {}
        for node in reversed(self.nodes):
            if node.op == "output":
                steps[node] = Step(WHOLE, dict.fromkeys(self.results, WHOLE) | dict(results or {}))
            elif (node in self.fixed or self._is_kept_together(node)) and not is_item(node):
                steps[node] = Step.undivided(node)
            elif node.op in ("placeholder", "get_attr"):
                steps[node] = Step(join(wishes(node, steps)), {})
            elif not is_item(node):
                steps[node] = decide(node, self._needs(node, steps)) or Step.undivided(node)
            for item in filter(is_item, node.users):
                steps[item] = Step(steps[node].item(item.args[1]), {})  # type: ignore[arg-type]
        return steps

    def _is_kept_together(self, node: fx.Node) -> bool:
        """Whether it has no one tensor as its result, nor several that can be converted one by one."""
        apart = node.users and all(is_item(user) and user not in self.fixed for user in node.users)
        return not (is_tensor(node) or apart)

    def _needs(self, node: fx.Node, steps: Mapping[fx.Node, Step]) -> Needs:
        if is_tensor(node):
            return [join(wishes(node, steps))]
        asked: list[list[State]] = [[] for _ in specs(node)]
        for item in node.users:
            asked[item.args[1]] += wishes(item, steps)  # type: ignore[index]
        return [join(each) if each else None for each in asked]

    def as_needed(self, node: fx.Node, needs: Needs) -> Step | None:
        """Computes only what the node's readers need."""
        return None if WHOLE in needs or not any(needs) else self.rules.step(node, needs)

    def follow(
        self, known: Mapping[fx.Node, Split], enters: Callable[[fx.Node], bool] = lambda node: True
    ) -> dict[fx.Node, Split]:
        """These splits, and those that follow from them with no exchange, through the nodes it enters."""
        found = dict(known)
        for node in self.nodes[:-1]:
            if node in found or node in self.fixed or not enters(node):
                continue
            for source in (each for each in node.all_input_nodes if each in found):
                if (
                    split := found[source]
                    if is_item(node)
                    else self.rules.follow(node, source, found[source])
                ):
                    found[node] = split
                    break
        return found


def _requires_grad(node: fx.Node) -> bool:
    return any(spec.requires_grad for spec in specs(node))


def wishes(node: fx.Node, steps: Mapping[fx.Node, Step]) -> list[State]:
    """The states in which the node's readers take it."""
    return [steps[user].wants[node] for user in node.users if user in steps and node in steps[user].wants]
