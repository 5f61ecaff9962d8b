"""What the model's Python asked of torch while it was lowered, and what it was answered.

The Python between blocks does not run as part of the graph. Before a step it is *rehearsed* against this
script, which shows whether the graph still does what the Python would.
"""

import functools
import operator
import types
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import torch
from torch import nn

from stagecut.compiler.graph.primitives import Carry
from stagecut.compiler.graph.state_names import kind_of, outside_name
from stagecut.compiler.graph.switches import switches
from stagecut.compiler.lowering.expressions import Guard
from stagecut.compiler.model.objective import LOSS
from stagecut.compiler.python_state.authors import Authors
from stagecut.compiler.python_state.journal import Journal
from stagecut.compiler.python_state.ledger import Change
from stagecut.compiler.python_state.names import where_used
from stagecut.compiler.python_state.output import HeldOutput
from stagecut.compiler.structure import Given

#: Where a call is made: the path of the module around it, the line of source, and what is called.
Site = tuple[str, str, str]
#: The target of the line for the user's loss function, and of the last line, which holds the result.
RESULT = "the result"
#: Ways out, for what keeps a module whole.
UNSHARE = "Change that state in the training loop, or read no tensor's value in the code that shares it."
USE_RECOMPUTE = "Use the Recompute pass in place of checkpoint."


class BackwardCode(NamedTuple):
    """A function that runs in the backward pass, and the objects that it will be handed."""

    function: Any
    handed: Sequence[Any] = ()


class Unchanged(NamedTuple):
    """A container that a call has kept, and that must stay as it is for the rest of the forward pass."""

    #: Among the containers of the call's result, or else of its arguments.
    place: int
    in_result: bool
    #: Whether that holds even if the call runs as a graph.
    is_fixed: bool


class Collective(NamedTuple):
    """One that the model calls itself, or its question for the size of a group."""

    name: str
    source: str
    ranks: tuple[int, ...]
    #: Whether its result changes if two ranks have the same batch, as a sum does.
    counts_ranks: bool = False


@dataclass
class Lessons:
    """What one lowering or rehearsal found out for all later lowerings."""

    #: Calls whose Python arguments have changed, and how often. Those become inputs of the graph.
    varying: Counter[Site] = field(default_factory=Counter)
    #: Calls whose results the Python keeps.
    kept: set[Site] = field(default_factory=set)
    #: Those of them that a later forward call reads.
    carried: set[Site] = field(default_factory=set)
    #: Modules that must run their own forward, with the reason.
    whole: dict[str, str] = field(default_factory=dict)
    #: Modules that share Python state with code around them, so that both must be rehearsed.
    rehearsed: set[str] = field(default_factory=set)
    #: Buffers and attributes that rehearsals fill with constants on every rank. No graph changes them.
    cached: set[str] = field(default_factory=set)
    #: Modules between the blocks that fill a cache of their own. They are rehearsed if they can be opened.
    fillers: set[str] = field(default_factory=set)
    #: Modules whose attributes change, so that they cannot share another's recording.
    unlike: set[str] = field(default_factory=set)
    #: Buffers that forward both branches on and writes to, so that no guard can know them.
    changing: set[str] = field(default_factory=set)
    #: Lasting tensors that one program of a step changed and another only read. A read counts as a write.
    contested: set[str] = field(default_factory=set)
    #: Weights whose `requires_grad` forward changes, so that another microbatch may find either value.
    switched: set[str] = field(default_factory=set)
    #: The sites of each run that was repeated, and did not read what it had kept. Other shapes would not.
    studied: set[frozenset[Site]] = field(default_factory=set)
    #: The user's functions that have been shown to do the same in two lowerings.
    repeated: set[types.CodeType] = field(default_factory=set)
    #: The large containers that the Python writes into, by id.
    rewritten: dict[int, Any] = field(default_factory=dict)
    #: The forward hooks that do more than observe.
    traced_hooks: set[Any] = field(default_factory=set)
    #: Whether code that changes Python state, or draws from such a generator, may be opened.
    opens_state: bool = False
    #: Whether any such code was kept whole.
    closed_state: bool = False
    #: Whether leaves draw from one generator, so that no cut can fall between them.
    ties_leaves: bool = False
    #: Whether the Python has given other values in two runs from the same state.
    unpredictable: bool = False
    #: How often the loss function took another way, though it runs itself.
    loss_changes: int = 0
    #: Whether rehearsing it would do what cannot be undone.
    skips_loss: bool = False
    #: Whether what a block reads has been edited, so that rehearsals go into the user's blocks.
    follows_blocks: bool = False
    #: The libraries' modules that have been edited, so that rehearsals go into them.
    followed: set[str] = field(default_factory=set)
    #: The modules whose code asks whether two tensors are one object.
    comparing: set[str] = field(default_factory=set)
    #: Whether the glue has begun to set hooks on modules after its first call.
    hooks_late: bool = False
    #: Modules that may branch, and have left one tensor as argument, result and attribute.
    handing_back: set[str] = field(default_factory=set)
    #: Leaves from libraries that change their attributes. On other stages those are as good as made up.
    stale_elsewhere: set[str] = field(default_factory=set)
    #: Under bf16, the weights that the model converts to fp32.
    exact: set[str] = field(default_factory=set)
    #: How often a block that they go into then took another way, though it runs itself.
    block_changes: int = 0

    def contest(self, names: set[str]) -> None:
        self.contested |= names
        self.changing |= names
        self.unlike |= {name.rpartition(".")[0] for name in names}

    def size(self) -> tuple[int, int]:
        """Counts what outdates the programs made so far, and what only improves the next one."""
        outdating = len(self.whole) + len(self.rehearsed) + len(self.changing) + len(self.rewritten)
        outdating += len(self.comparing) + len(self.switched) + len(self.handing_back)
        outdating += len(self.cached) + len(self.fillers)
        return outdating, self.varying.total() + len(self.kept) + len(self.unlike) + len(self.traced_hooks)


@dataclass(eq=False, slots=True)
class Role:
    """One tensor of the run."""

    shape: torch.Size
    dtype: torch.dtype
    #: Its device, if that is not the model's.
    device: torch.device | None
    requires_grad: bool
    is_sparse: bool = False
    #: For a parameter, buffer or tensor attribute, its name.
    name: str | None = None
    #: A real tensor that the Python had from elsewhere, and the input that stands for it if it varies.
    outside: torch.Tensor | None = None
    given: Given | None = None
    #: If that is one which an earlier call has kept, where.
    carry: Carry | None = None
    #: It depends on no weight, batch or draw, so a rehearsal can compute it.
    pure: bool = False
    #: The code asked whether it is a fake tensor, and was told so.
    seems_fake: bool = False
    #: The code asked whether it needs a gradient, or whether a tensor does for which it decides that.
    is_asked: bool = False
    #: The calls with varying arguments that it was computed from.
    varies_with: tuple["Line", ...] = ()


@dataclass(eq=False, slots=True)
class Line:
    """One call. The lines of a module or function call are those that follow it, up to `end`."""

    kind: Literal["torch", "module", "function", "hook"]
    target: Any
    site: Site
    #: The layout of (args, kwargs), with a `Given` for each value that may vary.
    arguments: Any
    inputs: tuple[Role, ...]
    #: Whether gradients and autocast are on, or None where lowering changed that.
    modes: Any
    parent: "Line | None"
    index: int
    end: int = 0
    result: Any = None
    results: tuple[Role, ...] = ()
    error: Exception | None = None
    #: Whether any argument is a `Given`. If `specialised`, Python saw a value that follows from it.
    varies: bool = False
    specialised: bool = False
    #: The tensors that the Python keeps. The graph fills the stand-in that each `Given` holds.
    kept: tuple[tuple[Role, Given], ...] = ()
    #: Its result was made up.
    guessed: bool = False
    #: Those that make sure of that result.
    guards: Sequence[Guard] = ()
    call: "CallFacts" = None  # type: ignore[assignment]

    def outward(self) -> Iterator["Line"]:
        line: Line | None = self
        while line:
            yield line
            line = line.parent

    def holds(self, other: "Line") -> bool:
        return self.index <= other.index < self.end

    @property
    def is_in_leaf(self) -> bool:
        """Whether this call, or one around it, cannot be opened."""
        return any(each.call.opaque for each in self.outward())

    @property
    def path(self) -> str:
        return self.target if self.kind == "module" else self.site[0]


@dataclass(eq=False)
class CallFacts:
    """What is known of the Python inside a module or function call, leaving out the calls that it makes."""

    #: The names that the user's own code used.
    names: set[str] = field(default_factory=set)
    #: Those of the calls inside too.
    all_names: set[str] = field(default_factory=set)
    changes: list[Change] = field(default_factory=list)
    #: The attributes among those, each as its object's id and its name.
    assigns: set[tuple[int, str]] = field(default_factory=set)
    changes_arguments: bool = False
    #: If the user's code does so, its `ArgumentEdits`.
    edits: Any = None
    unchanged: list[Unchanged] = field(default_factory=list)
    #: The buffers and tensor attributes whose values it reads under a guard.
    guarded: set[str] = field(default_factory=set)
    #: It, or a call inside, takes a cross-entropy whose targets the host counts.
    counts_targets: bool = False
    #: What it, or a call inside, asks of a tensor that a copy would answer otherwise.
    minds: set[str] = field(default_factory=set)
    #: It turns a tensor that has no values into text.
    shows_tensor: bool = False
    #: The hooks and custom functions that it leaves for the backward pass.
    in_backward: list[BackwardCode] = field(default_factory=list)
    #: It runs kernels that no torch function stands for, as TorchScript does.
    runs_kernels: bool = False
    #: It calls torch's `checkpoint`, so some of its code runs again in the backward pass.
    checkpoints: bool = False
    #: If it may take another branch, the lasting objects that its arguments lead to, by id.
    old_objects: dict[int, Any] = field(default_factory=dict)
    #: What changed, also in the calls inside, while it was in torch's `checkpoint`.
    checkpointed: list[Change] = field(default_factory=list)
    #: It changes Python state that is more than a log, so that a second run would not do the same.
    depends_on_state: bool = False
    #: The module or function, the user's code that ran with its globals, and where the first of that begins.
    callee: Any = None
    functions: dict[types.CodeType, dict[str, Any]] = field(default_factory=dict)
    source: str = ""
    opaque: bool = False
    #: It went on with a made-up value, so it may change other things on real ones.
    guesses: bool = False
    #: Why no error of its own reaches the `try` around it.
    uncaught: str | None = None
    #: It may leave something for its caller other than its result.
    leaks: bool = False
    #: Its caller got other tensors than it returned.
    replaced: bool = False
    #: If it may take another branch, the `SidePlaces` in which it has left tensors.
    places: Any = None
    #: And each `FarPlace`.
    far_places: Sequence[Any] = ()
    #: How many storages its results have between them.
    memories: int = 0
    #: It left no node in the graph.
    absent: bool = False
    #: The alike call whose recording it shares.
    original: Line | None = None
    #: Whether it runs its own Python at run time, and whether a rehearsal goes into it.
    runs_itself: bool = False
    entered: bool = False
    #: What goes around it when it runs itself.
    around: Sequence[Callable[[], AbstractContextManager[Any]]] = ()

    def where(self, names: Collection[str]) -> str:
        """The line of the user's code that assigns one of these names, or else uses one."""
        return where_used(self.functions, names) or self.source


@dataclass(eq=False)
class Script:
    modules: dict[str, nn.Module]
    authors: Authors
    device: torch.device
    in_bf16: bool
    lessons: Lessons
    lines: list[Line] = field(default_factory=list)
    batch: tuple[Role, ...] = ()
    #: Functions of torch that neither take nor return a tensor.
    plain: set[Any] = field(default_factory=set)
    #: The user's functions that ran, with their globals.
    functions: list[tuple[types.CodeType, dict[str, Any]]] = field(default_factory=list)
    #: The names of the Python state that it was seen to change.
    written: set[str] = field(default_factory=set)
    #: The names of the containers that it can reach.
    containers: set[str] = field(default_factory=set)
    #: Whether it writes to a numpy array, which each microbatch then needs a copy of.
    writes_arrays: bool = False
    #: The hooks and custom functions that will run in the backward pass.
    in_backward: list[BackwardCode] = field(default_factory=list)
    #: Those that are hooks on tensors, by the input of the graph that each is.
    tensor_hooks: dict[Given, BackwardCode] = field(default_factory=dict)
    #: The weights that it writes to or sets a hook on, with the line.
    written_weights: dict[str, str] = field(default_factory=dict)
    #: Those whose memory or identity it needs beyond the call that has them, with what it does and a fix.
    held_weights: dict[str, str] = field(default_factory=dict)
    #: Those that it needs at the start of their storage, with the line.
    addressed_weights: dict[str, str] = field(default_factory=dict)
    #: For each lasting tensor other than a weight, all that shared its memory.
    aliases: dict[str, list[str]] = field(default_factory=dict)
    #: Those of the layers that round an input to bf16 though autocast is off, by the path of their caller.
    exempt_weights: dict[str, set[str]] = field(default_factory=dict)
    #: Those of all that the model's own `forward` calls with autocast off.
    without_autocast: set[str] = field(default_factory=set)
    #: The names of the model's parameters.
    weights: frozenset[str] = frozenset()
    #: The other lasting tensors that get a gradient, with a line that uses each.
    trained_tensors: dict[str, str] = field(default_factory=dict)
    #: The lasting generators that the graph or a leaf draws from, by their names in `Effects`.
    generators: dict[str, Any] = field(default_factory=dict)
    #: The tensors that began as constants, and were then written to.
    filled: set[Role] = field(default_factory=set)
    #: The tensors that it keeps, and that a later call may read.
    carriable: dict[Role, Carry] = field(default_factory=dict)
    #: The buffers and tensor attributes that it reads after it has put another tensor in their place.
    replaced: set[str] = field(default_factory=set)
    #: Whether it uses a reentrant checkpoint, which has a backward pass of its own.
    reenters: bool = False
    #: Each assignment of a buffer: the call that makes it, the module's path, the name and the value.
    assigned: list[tuple[Line, str, str, Role]] = field(default_factory=list)
    #: The same for a constant that takes the place of None or of another shape, without the value.
    resized: list[tuple[Line, str, str]] = field(default_factory=list)
    #: The buffers that it fills as caches, each as its module and its name.
    caches: set[tuple[nn.Module, str]] = field(default_factory=set)
    #: The places in the batch of the tensors that it would treat otherwise if they had gaps, with a line.
    must_be_dense: dict[int, str] = field(default_factory=dict)
    #: How often each call itself calls `checkpoint`.
    checkpoint_calls: Counter[Line | None] = field(default_factory=Counter)
    #: The scopes that it was seen to open.
    scopes: set[str] = field(default_factory=set)
    #: The collectives that the model calls itself, in order.
    collectives: dict[Collective, None] = field(default_factory=dict)
    #: The attributes that only calls which run themselves were seen to set, as in `CallFacts.assigns`.
    of_leaves: set[tuple[int, str]] = field(default_factory=set)
    #: The modules that it adds hooks to, or takes hooks from.
    hooked: set[nn.Module] = field(default_factory=set)
    with_loss: bool = True
    #: Modules that it converts to the dtype and device that they have.
    converted: set[nn.Module] = field(default_factory=set)
    #: For each module, the hooks that only observe, by their table and key.
    hooks: dict[str, dict[Any, Any]] = field(default_factory=dict)
    #: The modules whose calls a rehearsal meets.
    cued: set[str] = field(default_factory=set)
    #: Those whose `forward` it may run.
    exposed: list[nn.Module] = field(default_factory=list)

    def calls(self) -> list[Line]:
        return [line for line in self.lines if line.call]

    def calls_in(self, lines: Iterable[Line]) -> Iterator[Line]:
        """These calls and those inside them, also where they share an alike call's recording."""
        for line in lines:
            for each in self.lines[line.index : line.end]:
                if each.call:
                    yield each
                    yield from self.calls_in([each.call.original] if each.call.original else [])

    def names_outside(self, line: Line) -> set[str]:
        """Those in the code around a call, and in `loss=`. The script must be complete."""
        others = [*list(line.outward())[1:], *self._losses]
        return {name for each in others for name in each.call.names}

    @functools.cached_property
    def _losses(self) -> list[Line]:
        return [line for line in self.calls() if line.target == LOSS]

    def branches_on_values(self, line: Line) -> bool:
        """In the user's own code."""
        return bool(line.call.all_names) and any(
            each.call.guesses and each.call.names for each in self.calls_in([line])
        )

    def may_branch(self, line: Line) -> bool:
        """Whether values, or its own state, may take this call where lowering did not go."""
        return any(each.call.guesses or each.call.depends_on_state for each in self.calls_in([line]))

    def finder(self, name: str) -> Callable[[], Any] | None:
        """For a lasting tensor that the graph has by this name."""
        if kind_of(name):
            outside = (role.outside for line in self.lines for role in line.inputs)
            found = [each for each in outside if name == outside_name(each)]
            return functools.partial(operator.getitem, found, 0) if found else None
        path, _, attribute = name.rpartition(".")
        return (
            functools.partial(getattr, self.modules[path], attribute, None) if path in self.modules else None
        )

    @property
    def reads_output(self) -> bool:
        """Whether the user's code gets the model's output, and not only its loss."""
        return not self.with_loss or any(line.target == LOSS for line in self.calls())

    def journal(self, *roots: Any, deep: bool = False, output: HeldOutput | None = None) -> Journal:
        """Watches what the same functions can reach from these objects."""
        journal = Journal(self.authors, self.lessons.rewritten, output)
        for code, space in self.functions:
            journal.expect(code, space)
        for root in roots:
            journal.watch(root, deep=deep)
        return journal


def modes(device: torch.device) -> tuple[Any, ...]:
    casting = torch.is_autocast_enabled(device.type)
    return torch.is_grad_enabled(), casting and torch.get_autocast_dtype(device.type), switches()
