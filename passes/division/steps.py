"""How one node is computed on the ranks of an axis, and the means to edit it so."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import fx

from stagecut.compiler import Axis, PerRank, info, operation_name, specs
from stagecut.passes.division.states import WHOLE, Split, State
from stagecut.passes.division.taking import zeros_unless


@dataclass(frozen=True)
class Editor:
    """Edits a node whose arguments are already in the states that its step wants."""

    node: fx.Node
    axis: Axis

    def each(self, values: Iterable[Any]) -> Any:
        """A constant with one value for each rank."""
        values = tuple(values)
        return values[0] if all(each == values[0] for each in values) else PerRank(self.axis, values)

    def shape(self, split: Split) -> Any:
        return self.each(split.shapes(shape(self.node)))

    def call(self, target: Any, *args: Any, **kwargs: Any) -> fx.Node:
        """Adds a call before the node. A string names a method."""
        with self.node.graph.inserting_before(self.node):
            return self.node.graph.create_node(_kind(target), target, args, kwargs)

    def on_first_rank(self, value: Any) -> fx.Node:
        """The value there, and zeros on the other ranks."""
        return self.call(zeros_unless, value, self.each(not rank for rank in range(self.axis.size)))

    def become(self, target: Any, *args: Any, **kwargs: Any) -> None:
        self.node.op, self.node.target = _kind(target), target
        self.node.args, self.node.kwargs = args, kwargs

    def set(self, position: int, name: str, value: Any) -> None:
        if position < len(self.node.args):
            self.node.update_arg(position, value)
        else:
            self.node.update_kwarg(name, value)


@dataclass(frozen=True)
class Step:
    #: The state of the result, or of each result if there are several.
    made: State | tuple[State, ...]
    #: The state in which it takes each input.
    wants: Mapping[fx.Node, State]
    #: Changes the node's constants, such as shapes, to those of a rank.
    edit: Callable[[Editor], None] | None = None
    #: The state of each weight that a module reads by itself, if it is not whole.
    weights: Mapping[str, State] = field(default_factory=dict)

    @classmethod
    def undivided(cls, node: fx.Node, state: State = WHOLE) -> "Step":
        return cls(state, dict.fromkeys(node.all_input_nodes, state))

    def item(self, index: int) -> State:
        return self.made[index] if isinstance(self.made, tuple) else self.made


def _kind(target: Any) -> str:
    return "call_method" if isinstance(target, str) else "call_function"


def shape(node: fx.Node) -> tuple[int, ...]:
    return specs(node)[0].shape


def is_tensor(node: fx.Node) -> bool:
    return not isinstance(info(node).value, tuple)


def is_item(node: fx.Node) -> bool:
    """Whether it picks one of the results of another node."""
    return torch_name(node) == "getitem" and not is_tensor(node.all_input_nodes[0])


def torch_name(node: fx.Node) -> str | None:
    """The name of one of torch's own operations, the same for a function, a method and an operator."""
    if node.op not in ("call_function", "call_method") or info(node).call:
        return None
    name = "getattr" if node.target is getattr else operation_name(node.target)
    if not isinstance(name, str):
        return None
    if info(node).effects.writes and str(getattr(node.target, "__name__", node.target)).startswith("__i"):
        return str(operation_name(name[1:]))
    return name.removesuffix("_")


def argument(node: fx.Node, position: int, name: str, default: Any = None) -> Any:
    if position < len(node.args):
        return node.args[position]
    # torch also takes numpy's word for a dimension.
    return node.kwargs.get(name, node.kwargs.get("axis", default) if name == "dim" else default)


def draws(node: fx.Node) -> bool:
    """Lowering does not see the draws inside an attention kernel."""
    if torch_name(node) == "scaled_dot_product_attention":
        return bool(argument(node, 4, "dropout_p"))
    return bool(info(node).effects.random or node.kwargs.get("dropout"))
