"""Writes the script while the fake model runs."""

import functools
import types
import weakref
from collections import Counter, defaultdict
from collections.abc import Callable, Container, Iterator, Sequence
from typing import Any, Protocol

import torch
from torch import fx

from stagecut.compiler.errors import Reason
from stagecut.compiler.graph.nodes import PYTHON_STATE, Context, Effects, NodeInfo, Origin, info, join_path
from stagecut.compiler.graph.primitives import carry_of, keep
from stagecut.compiler.graph.state_names import unnamed
from stagecut.compiler.lowering.arguments import leaves, may_vary, with_givens
from stagecut.compiler.lowering.fake_model import FakeModel
from stagecut.compiler.lowering.frames import Frame, Tracked
from stagecut.compiler.lowering.irreversible import refuse_taking
from stagecut.compiler.lowering.kept_containers import KeptContainers
from stagecut.compiler.lowering.local_objects import LocalObjects
from stagecut.compiler.lowering.reach import Reach
from stagecut.compiler.lowering.script import BackwardCode, CallFacts, Lessons, Line, Role, Script, modes
from stagecut.compiler.model.former_weights import current
from stagecut.compiler.model.objective import LOSS
from stagecut.compiler.private.dispatch import FakeTensor
from stagecut.compiler.private.tensors import storage_id
from stagecut.compiler.python_state.contents import Cache, Draws
from stagecut.compiler.python_state.holders import LibraryAttribute
from stagecut.compiler.python_state.ledger import Change
from stagecut.compiler.python_state.names import (
    asked_for_class,
    compared_by_identity,
    first_argument,
    may_compare_results,
    names_used,
)
from stagecut.compiler.python_state.output import HeldOutput
from stagecut.compiler.python_state.senders import SENDS
from stagecut.compiler.python_state.thorough import ThoroughJournal
from stagecut.compiler.structure import Given, flatten, tensors_in

#: A leaf's shapes may depend on a whole number or a text, so that is an input only if it keeps changing.
_OFTEN = 3
_STORES = {*SENDS, "execute"}
_SAYS = {"print", "debug", "info", "warning"}
#: Code that names one of these may print, log or send.
OUTPUTS = frozenset({*_STORES, *_SAYS})
#: They would not show the output that is held back.
_READ_BACK = {"tell", "seek", "getvalue", "getsize", "st_size", "qsize", "fetchone", "fetchall"}
_BUFFERS, _OF_BUFFERS = {"StringIO", "BytesIO"}, {"seek", "getvalue"}
#: A leaf that runs apart from the glue has none of the glue's frames above it.
_OF_CALLERS = {"_getframe", "f_back", "stack", "getouterframes", "walk_stack"}
_VARIABLES = {"f_locals", "getargvalues"}


class Tracing(Protocol):
    """The part of a trace that its scribe uses."""

    fake_model: FakeModel
    frame: Frame
    whole: dict[str, str]
    hides_modes: bool
    writes: Counter[int]

    def frames(self) -> Iterator[Frame]: ...
    def forbid_reuse(self) -> None: ...
    def tracked(self, tensor: torch.Tensor) -> Tracked: ...
    def views_of(self, tensor: torch.Tensor) -> list[Tracked]: ...
    def is_outside(self, tensor: torch.Tensor) -> bool: ...
    def origin(self) -> Origin: ...

    def own_line(self) -> str: ...
    def context(self) -> Context: ...
    def node_for(self, tensor: torch.Tensor) -> fx.Node: ...
    def emit(self, op: str, target: Any, args: Any, kwargs: Any, details: NodeInfo) -> fx.Node: ...


class Scribe:
    def __init__(self, trace: Tracing, lessons: Lessons) -> None:
        self._trace, self.lessons = trace, lessons
        self.output = HeldOutput(lambda reason: trace.frame.give_up(reason), only_text=True)
        self.journal = ThoroughJournal(trace.fake_model.skeleton.authors, lessons.rewritten, self.output)
        #: Changes that are taken back as each call ends.
        self.forgotten: list[Change] = []
        self.restart()

    def restart(self) -> None:
        fake_model = self._trace.fake_model
        skeleton = fake_model.skeleton
        self.script = Script(
            skeleton.modules, skeleton.authors, fake_model.device, fake_model.in_bf16, self.lessons
        )
        self.script.weights = frozenset(skeleton.parameters)
        self.output.held.clear()
        self.local_objects, self.containers = LocalObjects(self.journal), KeptContainers(self.journal)
        self.script.functions = self.journal.entered
        #: For a call that has turned a tensor into text: its frame, the line, and the output until then.
        self._shown: dict[Line, tuple[Frame, str, int]] = {}
        #: Each `keep` node's frame and tensor, and how often that had been written to.
        self._keeps: dict[fx.Node, tuple[Frame, weakref.ref[torch.Tensor], int]] = {}
        #: For a call that has changed Python state, the trace's `writes` as it ended.
        self.writes_by: dict[Line, Counter[int]] = {}
        #: What to run as each call ends, and the sets that collect the user's functions as they run.
        self.on_leaving: dict[Line, list[Callable[[], None]]] = defaultdict(list)
        self.listeners: list[set[types.CodeType]] = []
        #: The module that has entered `parametrize.cached`, and why it may have to stay whole.
        self.caching: tuple[str, str] | None = None
        #: The module or function call in progress.
        self.current: Line | None = None

    def entering(self, frame: types.FrameType) -> None:
        """A Python function is about to run."""
        names = self.journal.enter(frame)
        if names and (line := self.current):
            if not line.call.names:
                line.call.source = f"{frame.f_code.co_filename}:{frame.f_lineno}"
                for each in line.outward():
                    self.journal.watch(self.script.modules[each.path])
            line.call.names |= names
            line.call.functions[frame.f_code] = frame.f_globals
            if self.script.authors.is_own(frame.f_globals.get("__name__")):
                self._entering_own(frame, line)

    def _entering_own(self, frame: types.FrameType, line: Line) -> None:
        for functions in self.listeners:
            functions.add(frame.f_code)
        if may_compare_results(frame.f_code):
            self.lessons.comparing.add(line.path)
        self._note_class_tests(frame)
        names, kinds = frame.f_code.co_names, self._trace.fake_model.skeleton.weight_classes
        if kinds and "isinstance" in names and not kinds.isdisjoint(names_used(frame.f_code)):
            cause = f"it asks for a weight's class ({line.call.where(kinds)})"
            self._trace.frame.give_up(Reason.of(cause, "Set an attribute on such weights, and ask for that."))
        if not _OF_CALLERS.isdisjoint(names) and not _VARIABLES.isdisjoint(names):
            cause = f"code in it reads its callers' variables ({line.call.where(_VARIABLES)})"
            self.lessons.whole.setdefault("", Reason.of(cause, "Pass those values as arguments."))

    def _note_class_tests(self, frame: types.FrameType) -> None:
        """As it begins and as it ends, since the variable may have a tensor at only one of the two."""
        code = frame.f_code
        if any(
            each is None or isinstance(frame.f_locals.get(each), torch.Tensor)
            for each in asked_for_class(code)
        ):
            cause = f"it asks for a tensor's exact class ({code.co_filename}:{code.co_firstlineno})"
            self._trace.frame.give_up(
                Reason.of(cause, "Ask with isinstance(x, torch.Tensor), or for x.dtype.")
            )
            self._trace.frame.guesses += 1

    def returning(self, frame: types.FrameType, result: Any) -> None:
        """A Python function is about to return."""
        self.journal.returned(frame, result)
        if self.current and self.journal.is_users(frame.f_code):
            self._note_class_tests(frame)
            for names in compared_by_identity(frame.f_code):
                if all(isinstance(frame.f_locals.get(each), torch.Tensor) for each in names):
                    self.lessons.comparing.add(self.current.path)

    def identifying(self, frame: types.FrameType | None) -> None:
        """The frame takes an object's id or a tensor's hash."""
        if self.current and frame and self.script.authors.is_own(frame.f_globals.get("__name__")):
            self.lessons.comparing.add(self.current.path)

    def showing(self, tensor: torch.Tensor, is_scripted: bool) -> None:
        """The code turns a tensor into text. If that text goes anywhere, the call must run itself."""
        role, line = self.role(tensor), self.current
        is_real_in_rehearsals = (role.name or role.outside is not None) and not (is_scripted or role.carry)
        if line and line.call.names and not is_real_in_rehearsals:
            line.call.shows_tensor = True
            self._shown.setdefault(line, (self._trace.frame, self._trace.own_line(), self.output.count))

    def leave_for_backward(self, code: BackwardCode) -> None:
        self.script.in_backward.append(code)
        if self.current:
            self.current.call.in_backward.append(code)
            self.containers.note(self.current, [code.function])

    def calling_operator(self, kernels: list[Any], backward: list[Any]) -> None:
        """As little is seen of its kernels as of a backward pass. One may run now, for its result's shape."""
        if self.current:
            self.current.call.in_backward += map(BackwardCode, backward)
        for kernel in kernels:
            self.leave_for_backward(code := BackwardCode(kernel))
            if isinstance(kernel, types.FunctionType) and not self.journal.is_users(kernel.__code__):
                for each in Reach.of_backward([code], self.script).with_globals:
                    self.journal.expect(*each)
                self.journal.watch(kernel)

    def taking(self, frame: types.FrameType, queue: Any = None) -> None:
        """The frame calls `next`, or takes an item from this queue."""
        if not self.script.authors.is_own(frame.f_globals.get("__name__")):
            return
        if queue is not None:
            name = "a queue" if self.journal.knows(queue) else None
        else:
            names = first_argument(frame)
            found = (each for each in names if self.journal.is_one_way(each, frame.f_locals.get(each)))
            name = next((f"the iterator `{each}`" for each in found), None)
        if name:
            refuse_taking(f"{name} ({frame.f_code.co_filename}:{frame.f_lineno})")

    def sending(self) -> None:
        """Something leaves the program. A rehearsal of the loss would come this far, and send it again."""
        in_loss = self.current and any(each.target == LOSS for each in self.current.outward())
        if in_loss and not any(each.guesses for each in self._trace.frames()):
            self.lessons.skips_loss = True

    def role(self, tensor: torch.Tensor, varies: bool = False) -> Role:
        trace, tensor = self._trace, current(tensor)
        tracked = trace.tracked(tensor)
        if tracked.role is None:
            role = tracked.role = self._new_role(tensor)
            role.name = trace.fake_model.names.get(id(trace.fake_model.counterparts.get(id(tensor), tensor)))
            if role.name:
                role.pure = role.name not in trace.fake_model.skeleton.parameters
            elif trace.is_outside(tensor):
                role.carry = carry_of(tensor)
                role.outside, role.pure = tensor, not (tensor.requires_grad or role.carry)
                role.given = Given(tensor) if varies or role.carry else None
        return tracked.role

    def _new_role(self, tensor: torch.Tensor) -> Role:
        is_elsewhere = isinstance(tensor, FakeTensor) and tensor.device.type != self.script.device.type
        device = tensor.device if is_elsewhere else None
        return Role(tensor.shape, tensor.dtype, device, tensor.requires_grad, tensor.is_sparse)

    def line(
        self, kind: Any, target: Any, name: str, source: str, layout: Any, inputs: Sequence[torch.Tensor]
    ) -> Line:
        trace, lines = self._trace, self.script.lines
        site = (trace.frame.origin.path, source, name)
        count, arguments = self.lessons.varying[site], layout
        if count or name == "add_hook":
            arguments = with_givens(layout, functools.partial(self._may_vary, kind, target, name, count))
        fresh = [trace.tracked(each).role is None for each in inputs] if count else []
        roles = tuple(self.role(each, bool(count)) for each in inputs)
        known = None if trace.hides_modes else modes(trace.fake_model.device)
        line = Line(kind, target, site, arguments, roles, known, self.current, len(lines), len(lines) + 1)
        line.varies = arguments is not layout or any(
            is_new and role.given for is_new, role in zip(fresh, roles, strict=False)
        )
        # The arguments of these functions are not compared, so what they compute with must stay as it is.
        line.specialised = (
            any(frame.builds_mask or frame.unguarded for frame in trace.frames()) if count else False
        )
        if line.varies or site in self.lessons.kept:
            trace.forbid_reuse()
        # A hook keeps its variables in the plain model too.
        if self.current and self.current.call.names and kind != "hook" and name != "add_hook":
            self.local_objects.note_arguments(line, layout)
        lines.append(line)
        return line

    def _may_vary(self, kind: str, target: Any, name: str, count: int, value: Any) -> bool:
        if kind == "torch":
            return may_vary(name, value)
        is_leaf = kind == "function" or target in self._trace.whole
        return may_vary(None, value) and not (is_leaf and isinstance(value, int | str) and count < _OFTEN)

    def answer(self, line: Line, result: Any, pure: bool | None = None) -> list[torch.Tensor]:
        tensors, line.result = flatten(result)
        line.results = tuple(self._result_role(each) for each in tensors)
        if pure is not None:
            own = [line] * (line.varies and line.site[2] != "add_hook")  # A hook changes no value.
            sources = (*(each for role in line.inputs for each in role.varies_with), *own)
            for role in line.results:
                role.pure, role.varies_with = pure, tuple(dict.fromkeys(sources))
        return tensors

    def _result_role(self, tensor: torch.Tensor) -> Role:
        tracked = self._trace.tracked(tensor)
        if tracked.role is None and id(tensor) not in self._trace.fake_model.names:
            tracked.role = self._new_role(tensor)
        return self.role(tensor)

    def specialise(self, line: Line) -> None:
        """Python has seen a value that follows from this call's arguments."""
        for each in (line, *(each for role in line.inputs for each in role.varies_with)):
            each.specialised = True

    def keep_results(self, line: Line, tensors: Sequence[torch.Tensor]) -> None:
        trace = self._trace
        for node, (frame, reference, writes) in list(self._keeps.items()):
            # It must come after the last write, which may be on a later stage.
            if frame is trace.frame and (tensor := reference()) is not None and self._writes(tensor) > writes:
                del self._keeps[node]
                self._emit_keep(node.args[0], tensor, info(node))
                node.graph.erase_node(node)
        if line.site in self.lessons.kept:
            # The base of a view that a leaf leaves lives on too, where no code can get at it.
            self.keep(line, [each for each in tensors if not trace.tracked(each).unreachable])

    def keep(self, line: Line, tensors: Sequence[torch.Tensor]) -> None:
        """Has the graph hand these values to the Python objects that hold their stand-ins."""
        trace = self._trace
        for tensor in tensors:
            given = Given(None)
            line.kept += ((self.role(tensor), given),)
            name = join_path(trace.frame.origin.path, unnamed("kept", f"{line.index} {len(line.kept)}"))
            details = NodeInfo(trace.origin(), (), Effects(state=(name,)), trace.context())
            self._emit_keep(given, tensor, details)

    def _emit_keep(self, given: Any, tensor: torch.Tensor, details: NodeInfo) -> None:
        trace = self._trace
        node = trace.emit("call_function", keep, (given, trace.node_for(tensor)), {}, details)
        self._keeps[node] = trace.frame, weakref.ref(tensor), self._writes(tensor)

    def _writes(self, tensor: torch.Tensor) -> int:
        return self._trace.writes[storage_id(tensor)]

    def enter(self, line: Line, callee: Any) -> None:
        self.note_changes()
        line.call, self.current = CallFacts(callee=callee, source=line.site[1]), line

    def leave(self, line: Line) -> None:
        line.end, self.current = len(self.script.lines), line.parent
        # What it writes to a text buffer of its own is not held back.
        asked = line.call.names & (_READ_BACK - _OF_BUFFERS if line.call.names & _BUFFERS else _READ_BACK)
        if line.call.names & _STORES and asked and line.kind == "module":
            cause = f"it reads back what it sends ({line.call.where(asked)})"
            self._trace.frame.give_up(
                Reason.of(cause, "Append to a list, and send that from the training loop.")
            )
        if line.call.changes:
            self.writes_by[line] = self._trace.writes.copy()
        for check in self.on_leaving.pop(line, ()):
            check()
        if line in self._shown:
            frame, source, count = self._shown.pop(line)
            if any(map(_stores_text, line.call.changes)) or self.output.count > count:
                frame.give_up(f"it prints a tensor ({source})")
        for code in line.call.functions:
            line.call.names.update(self.script.authors.computed.get(code, ()))
        line.call.all_names |= line.call.names
        if line.parent:
            line.parent.call.all_names |= line.call.all_names
        if line.call.changes and self.forgotten:
            self.forget({each.place for each in line.call.changes})

    def forget(self, places: Container[Any] | None = None) -> None:
        for change in reversed(self.forgotten):
            if places is None or change.place in places:
                change.undo()
        self.journal.take()

    def note_changes(self) -> None:
        """Puts what Python has changed since the last look on the account of the call in progress."""
        # The graph itself assigns buffers.
        changes = [each for each in self.journal.take() if not self.journal.is_buffer(each)]
        if not changes or not self.current:
            return
        self.current.call.changes += changes
        self.current.call.assigns.update(
            self.journal.place_of(each) for each in changes if type(each.key) is str
        )
        self._trace.forbid_reuse()
        for change in changes:
            if (module := self.journal.hooked(change)) is not None:
                self.script.hooked.add(module)
            if isinstance(change.holder, LibraryAttribute):
                where = self.current.call.where(change.names)
                self._trace.frame.give_up(f"it replaces a library's {change.key} ({where})")
        if not self.lessons.opens_state and any(isinstance(each.holder, Draws) for each in changes):
            self.lessons.closed_state = True
            self._trace.frame.give_up(f"it draws random numbers outside torch ({self.current.call.source})")

    def may_send(self, line: Line) -> bool:
        """Whether the call may print, log or send. Its code tells, since often only one rank does."""
        return bool(line.call.names) and not Reach.of(line, self.script).names.isdisjoint(OUTPUTS)

    def fills_cache(self, name: str, value: Any) -> bool:
        """Whether rehearsals put this value in the buffer or attribute of that name."""
        if name not in self.lessons.cached or any(each.opaque for each in self._trace.frames()):
            return False
        if not all(self.role(each).pure for each in tensors_in(value)):
            return False
        # It may be a cache for another call's sake. A rehearsal must come by each call that fills it.
        paths = {each.origin.path for each in self._trace.frames()} - {""}
        self.lessons.fillers |= paths - self.lessons.rehearsed
        self.lessons.unlike |= paths
        return True

    def python_state(self, line: Line, runs_itself: bool) -> list[str]:
        """Names for the Python state that a call changes. Each rank has its own copy of a generator."""
        changes_state = any(not isinstance(each.holder, Cache) for each in line.call.changes)
        inside = self.script.lines[line.index :] if runs_itself else ()
        changed = [change.holder for each in inside if each.call for change in each.call.changes]
        generators = [self.generator_name(each.value) for each in changed if isinstance(each, Draws)]
        return [join_path(line.path, PYTHON_STATE)] * changes_state + generators

    def generator_name(self, generator: Any) -> str:
        name = unnamed("generator", id(generator))
        if self.journal.knows(generator):
            self.script.generators[name] = generator
        return name


def _stores_text(change: Change) -> bool:
    gained = change.holder.gained(change.old, change.new, change.key)
    return any(isinstance(each, str) and "FakeTensor" in each for each in leaves(flatten(gained)[1]))


def holds_fakes(change: Change) -> bool:
    return change.holds(lambda tensor: isinstance(tensor, FakeTensor))


def is_state(change: Change) -> bool:
    """Whether later calls may depend on it, as they do not on a log, a cache or a kept tensor."""
    return not (change.is_log or isinstance(change.holder, Cache) or holds_fakes(change))
