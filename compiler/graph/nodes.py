"""What the IR knows about each fx node."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import torch
from torch import fx

from stagecut.compiler.errors import fix_for
from stagecut.compiler.graph.state_names import kind_of

_KEY = "stagecut"
#: The last part of a name in `Effects.state` that stands for Python objects which a module changes.
PYTHON_STATE = "<python>"
#: One reason in `NodeInfo.stays`.
CHANGES_UNCOUNTED = "changes through `.data` after a use"


@dataclass(frozen=True)
class TensorSpec:
    shape: tuple[int, ...]
    dtype: torch.dtype
    requires_grad: bool = False
    #: The real shape depends on tensor values, and `shape` is only an example of it.
    dynamic: bool = False
    #: Its dimensions from the largest stride to the smallest, if it is not contiguous. Views depend on it.
    memory_order: tuple[int, ...] | None = None
    #: It is in the host's memory, though the model runs on a GPU.
    on_host: bool = False
    layout: torch.layout = torch.strided

    def device_for(self, device: torch.device) -> torch.device:
        """Where it is on a rank that computes on `device`."""
        return torch.device("cpu") if self.on_host else device

    def from_memory_order(self, stored: torch.Tensor) -> torch.Tensor:
        order = self.memory_order
        return stored if order is None else stored.permute([order.index(dim) for dim in range(len(order))])

    @property
    def stored_shape(self) -> tuple[int, ...]:
        return tuple(self.shape[dim] for dim in self.memory_order or range(len(self.shape)))

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def __str__(self) -> str:
        text = f"{str(self.dtype).removeprefix('torch.')}[{', '.join(map(str, self.shape))}]"
        return f"{text} on the host" if self.on_host else text


@dataclass(frozen=True)
class Origin:
    """For a module call, the module called; for an operation, the module whose forward holds it."""

    path: str
    module_class: type
    source: str


@dataclass(frozen=True)
class Effects:
    """What a node does besides computing its result. Positions count as `tensor_inputs` lists them."""

    writes: tuple[int, ...] = ()
    #: Inputs whose memory the result may share.
    aliases: tuple[int, ...] = ()
    #: Inputs of which only shape, dtype and device matter.
    unread: tuple[int, ...] = ()
    random: bool = False
    #: Buffers and attributes of the model that it changes.
    state: tuple[str, ...] = ()
    #: Those that it reads.
    reads: tuple[str, ...] = ()
    #: Inputs that it puts a hook on, which must see the gradients from all of their uses.
    hooks: tuple[int, ...] = ()
    #: It saves a buffer for the backward pass which the next microbatch will overwrite.
    saves_state: bool = False
    #: The mesh axes whose ranks it communicates with.
    axes: tuple[str, ...] = ()
    #: It runs for its effect, whether or not anything uses its value.
    kept: bool = False
    #: It has a product of bf16 and fp32, whose operands are cast.
    mixes: bool = False

    @property
    def has_generator(self) -> bool:
        """Whether it draws from one other than torch's global ones."""
        return "generator" in map(kind_of, self.state)

    @property
    def named_state(self) -> list[str]:
        """`state` without the Python objects that a module changes."""
        return [name for name in self.state if not name.endswith(PYTHON_STATE)]


@dataclass(frozen=True)
class Context:
    grad: bool = True
    autocast: torch.dtype | None = None
    #: Its activations are dropped, and computed again in the backward pass.
    recompute: bool = False
    #: The values of torch's switches, if the forward pass has set any.
    switches: tuple[Any, ...] = ()

    @classmethod
    def current(cls, device_type: str, recompute: bool = False) -> "Context":
        casting = torch.amp.is_autocast_available(device_type) and torch.is_autocast_enabled(device_type)
        return cls(
            torch.is_grad_enabled(), torch.get_autocast_dtype(device_type) if casting else None, recompute
        )


@dataclass(frozen=True)
class Cost:
    """Work for one microbatch, in FLOPs; memory traffic counts as the FLOPs that take as long."""

    forward: float = 0.0
    input_grad: float = 0.0
    weight_grad: float = 0.0
    #: Activations kept for the backward pass.
    saved_bytes: float = 0.0
    #: Temporaries that its results do not show.
    working_bytes: float = 0.0
    #: The real FLOPs of its products and attention, forward and backward, whatever their rate.
    model_flops: float = 0.0

    @property
    def total(self) -> float:
        return self.forward + self.input_grad + self.weight_grad

    def __add__(self, other: "Cost") -> "Cost":
        return Cost(
            self.forward + other.forward,
            self.input_grad + other.input_grad,
            self.weight_grad + other.weight_grad,
            self.saved_bytes + other.saved_bytes,
            self.working_bytes + other.working_bytes,
            self.model_flops + other.model_flops,
        )

    def __mul__(self, factor: float) -> "Cost":
        return Cost(
            self.forward * factor,
            self.input_grad * factor,
            self.weight_grad * factor,
            self.saved_bytes * factor,
            self.working_bytes * factor,
            self.model_flops * factor,
        )


@dataclass(frozen=True)
class SideOutput:
    """Where to find a tensor that leaves a call without being returned."""

    kind: Literal["output", "attribute", "argument"]
    #: Which tensor of that output, attribute or argument list.
    index: int
    path: str = ""
    #: The number of the module's call, or the attribute's name.
    key: Any = None
    #: If a branch on values may move it: how often the module is called, or how many tensors there are.
    count: int | None = None


@dataclass(frozen=True)
class Call:
    """The inside of a module or function call.

    `body` has a placeholder for each of the node's `tensor_inputs`, and returns a tuple: the tensors
    of the result, then those that leave by the side. Alike calls share one body, whose paths start
    with `body_path`, so it is never edited.
    """

    path: str
    body: fx.Graph
    body_path: str
    returned: int
    #: One for each tensor that leaves by the side; None if only running `body` can produce it.
    side_outputs: tuple[SideOutput | None, ...] = ()
    #: The node's value is the tuple that `body` returns, not what the callee returns.
    flat: bool = False
    parameters: tuple[str, ...] = ()
    #: Paths of the MoE layers' experts inside.
    experts: tuple[str, ...] = ()
    #: Why `body` cannot stand in for the callee.
    opaque: str | None = None
    #: The callee cannot stand in for `body`: a pass changed it, or it takes values by the side.
    as_graph: bool = False
    #: The callee may return None on real inputs, as a mask builder does without padding.
    optional: bool = False
    #: Its line in the script of the lowering, and that script.
    line: Any = field(default=None, repr=False)
    script: Any = field(default=None, repr=False)

    @property
    def fix(self) -> str:
        """What the user can change so that it is not `opaque`."""
        return fix_for(self.opaque)


@dataclass(frozen=True, eq=False)
class Override:
    """A change in how one call runs, or every call of a module. `print(ir)` and the plan show it."""

    label: str
    author: str
    #: `apply(module, forward, environment)` returns what runs in place of `forward`.
    apply: Callable[[Any, Callable[..., Any], Any], Callable[..., Any]]
    #: It never calls `forward`, and takes other arguments.
    replaces: bool = False
    #: It only saves time, so a module that runs as its graph goes without it.
    optional: bool = False
    #: The module's graph does the same by itself.
    holds_in_graph: bool = False
    #: It hands `forward` to a compiler, which must see none of the checks that go around a call.
    compiles: bool = False
    #: What `ir.replace_node` was given.
    function: Callable[..., Any] | None = None


@dataclass(eq=False)
class Scope:
    """A call that was opened into the nodes around it, with what is needed to fold it back."""

    op: str
    target: Any
    #: The call's args and kwargs, with the position of each tensor in its place.
    arguments: Any
    info: "NodeInfo"


@dataclass
class NodeInfo:
    origin: Origin
    #: One spec for a tensor, several for a structure of tensors.
    value: TensorSpec | tuple[TensorSpec, ...] = ()
    effects: Effects = Effects()
    context: Context = Context()
    cost: Cost = Cost()
    call: Call | None = None
    #: It is a `get_attr` of a parameter.
    weight: bool = False
    #: The opened calls that it came from, outermost first.
    scopes: tuple[Scope, ...] = ()
    #: Why passes should leave this call whole.
    leaf: str | None = None
    block: bool = False
    piece: int | None = None
    #: The stage that a pass wants it on.
    pin: int | None = None
    #: What this call saves for the backward pass waits on the host.
    offloaded: bool = False
    #: Those of this call alone, innermost first.
    overrides: tuple[Override, ...] = ()
    #: The code that this graph records reads its value on the host.
    read_on_host: bool = False
    #: The host keeps a copy of its value, for a call that reads what follows from it.
    mirrored: bool = False
    #: The axes on which a pass has it draw other random numbers for each rank.
    divided: tuple[str, ...] = ()
    #: The axes on which its value differs between ranks. The verifier fills it in, after the last pass.
    varies: tuple[str, ...] = ()
    #: A pass gave it other shapes on other ranks, so it cannot cross between stages.
    uneven: bool = False
    #: Why a copy of its value would not do, so that it cannot cross between stages.
    stays: str | None = None
    #: A pass supplied `cost`, so tracing the node again leaves it.
    cost_given: bool = False
    #: Once it is traced by itself: the places of the inputs that it saves for the backward pass, with None
    #: for its result, and the bytes that it saves besides.
    saves: tuple[tuple[int | None, ...], float] | None = None
    #: What the node looked like when the rest was filled in.
    stamp: Any = field(default=None, repr=False)

    @property
    def is_replaced(self) -> bool:
        """Whether a pass's function runs in place of the module."""
        return any(each.replaces for each in self.overrides)

    @property
    def replacement(self) -> Callable[..., Any] | None:
        """The function that `ir.replace_node` put in the module's place."""
        return next((each.function for each in self.overrides if each.function), None)


def info(node: fx.Node) -> NodeInfo:
    result: NodeInfo = node.meta[_KEY]
    return result


def has_info(node: fx.Node) -> bool:
    return _KEY in node.meta


def set_info(node: fx.Node, value: NodeInfo) -> fx.Node:
    node.meta[_KEY] = value
    return node


def specs(node: fx.Node) -> tuple[TensorSpec, ...]:
    value = info(node).value
    return (value,) if isinstance(value, TensorSpec) else value


def is_graph_call(node: fx.Node) -> bool:
    """Whether the node always runs its body, and never the callee."""
    call = info(node).call
    return call is not None and call.as_graph and not call.opaque


def is_under(path: str, prefix: str) -> bool:
    return not prefix or path == prefix or path.startswith(prefix + ".")


def join_path(prefix: str, name: str) -> str:
    return f"{prefix}.{name}" if prefix and name else prefix or name


def move_path(path: str, old: str, new: str) -> str:
    return new + path[len(old) :] if old != new and is_under(path, old) else path


def moved_info(original: NodeInfo, old: str, new: str) -> NodeInfo:
    """A copy for the same node in an alike module at another path."""
    if old == new:
        return replace(original)

    def move(paths: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(move_path(path, old, new) for path in paths)

    origin, effects, call = original.origin, original.effects, original.call
    if effects.state or effects.reads:
        effects = replace(effects, state=move(effects.state), reads=move(effects.reads))
    if call:
        path = move_path(call.path, old, new)
        call = replace(call, path=path, parameters=move(call.parameters), experts=move(call.experts))
    origin = Origin(move_path(origin.path, old, new), origin.module_class, origin.source)
    return replace(original, origin=origin, effects=effects, call=call)
