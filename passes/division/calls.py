"""Divided graphs for the calls of a model, and the values that pass between those calls."""

from collections.abc import Iterator, Mapping
from typing import Any

from torch import fx

from stagecut.compiler import IR, Axis, StagecutError, info, tensor_inputs
from stagecut.passes.division.conversions import Converter
from stagecut.passes.division.propagation import Analysis, wishes
from stagecut.passes.division.rewriting import rewrite
from stagecut.passes.division.states import WHOLE, Split, State, join
from stagecut.passes.division.steps import Editor, Step, draws, is_item, is_tensor
from stagecut.passes.division.weights import store


class DividedCall:
    """The steps for what the module at `path` does. Calls that are alike share one."""

    def __init__(
        self, path: str, analysis: Analysis, steps: dict[fx.Node, Step], entering: Mapping[fx.Node, State]
    ) -> None:
        self.path, self.analysis, self.steps, self.entering = path, analysis, steps, dict(entering)
        graph = analysis.graph
        self.inputs = [entering.get(each, WHOLE) for each in graph.find_nodes(op="placeholder")]
        returned: Any = graph.output_node().args[0]
        self._results = [steps[graph.output_node()].wants.get(each, WHOLE) for each in returned]
        self._weights = [node for node in graph.find_nodes(op="get_attr") if info(node).weight]
        self._reads = [(str(node.target), join(wishes(node, steps))) for node in self._weights]
        self._by_modules = [
            (name, steps[node].weights.get(name, WHOLE))
            for node in graph.nodes
            for name in _read_inside(node)
        ]

    def results(self, call: fx.Node) -> dict[fx.Node, State]:
        if is_tensor(call):
            return {call: self._results[0]}
        return {item: self._results[item.args[1]] for item in call.users if is_item(item)}  # type: ignore[index]

    def reads(self, call: fx.Node) -> list[tuple[str, State]]:
        """The weights of one of the calls, each with the state that the graph wants it in."""
        prefix = f"{self.path}."
        return [
            (f"{call.target}.{name.removeprefix(prefix)}" if name.startswith(prefix) else name, state)
            for name, state in self._reads + self._by_modules
        ]

    def rewrite(self, stored: Mapping[str, State], axis: Axis, ir: IR) -> None:
        for name, state in self._by_modules:
            _require_stored_as(name, state, stored)
        given = self.entering | {node: stored.get(str(node.target), WHOLE) for node in self._weights}
        divided = [node for node, step in self.steps.items() if isinstance(step.made, Split)]
        kernels = [node for node in divided if info(node).call and draws(node)]
        rewrite(self.analysis, self.steps, given, axis)
        for node in kernels:
            ir.divide_random(node, axis)


def _require_stored_as(name: str, state: State, stored: Mapping[str, State]) -> None:
    """A module that runs its own forward takes its weights as they are stored."""
    if stored.get(name, WHOLE) != state:
        raise StagecutError(
            f"one reader of {name} needs it whole and another divided, and one of them cannot be opened. "
            "Give an example that runs both, or keep the module that holds it whole with "
            "LeafFusion(leaves=[...])."
        )


def _read_inside(node: fx.Node) -> tuple[str, ...]:
    call = info(node).call
    return call.parameters if call else ()


def _read_whole(ir: IR, calls: Mapping[fx.Node, DividedCall]) -> Iterator[str]:
    for node in (each for each in ir.graph.nodes if each not in calls):
        yield from [str(node.target)] if info(node).weight else _read_inside(node)


def weight_reads(ir: IR, calls: Mapping[fx.Node, DividedCall]) -> Iterator[tuple[str, State]]:
    for node, divided in calls.items():
        yield from divided.reads(node)
    yield from ((name, WHOLE) for name in _read_whole(ir, calls))


def apply(ir: IR, calls: Mapping[fx.Node, DividedCall], stored: Mapping[str, State], axis: Axis) -> None:
    """A value stays divided between calls if all of its readers take it so. Otherwise it is gathered."""
    for name in _read_whole(ir, calls):
        _require_stored_as(name, WHOLE, stored)
    store(ir, axis, stored)
    for divided in dict.fromkeys(calls.values()):
        divided.rewrite(stored, axis, ir)
    held: dict[fx.Node, State] = {}

    def takes(user: fx.Node, value: fx.Node, state: State) -> bool:
        if user not in calls:
            return False
        pairs = zip(tensor_inputs(user), calls[user].inputs, strict=True)
        return all(want == state for each, want in pairs if each is value)

    def convert(value: fx.Node, want: State, before: fx.Node) -> fx.Node:
        if held.get(value, WHOLE) == want:
            return value
        spec: Any = ir.info(value).value
        return Converter(Editor(before, axis), spec.requires_grad).convert(
            value, held.get(value, WHOLE), want
        )

    for node, divided in calls.items():
        inputs = [convert(*pair, node) for pair in zip(tensor_inputs(node), divided.inputs, strict=True)]
        results = {value: state for value, state in divided.results(node).items() if state is not WHOLE}
        ir.replace_inside(node, divided.analysis.graph, inputs)
        held |= results
        for value, state in results.items():
            readers = set(value.users)
            if not all(takes(user, value, state) for user in readers):
                value.replace_all_uses_with(convert(value, WHOLE, value.next), readers.__contains__)
