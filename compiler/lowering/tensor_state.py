"""Reads and writes of tensors that the nodes of a graph do not show."""

import operator
from collections.abc import Iterable
from typing import Any

import torch
from torch import fx
from torch.utils.hooks import RemovableHandle

from stagecut.compiler.errors import Reason
from stagecut.compiler.graph.nodes import CHANGES_UNCOUNTED, info, specs
from stagecut.compiler.graph.state_names import kind_of, outside_name
from stagecut.compiler.lowering.frames import Tracked
from stagecut.compiler.lowering.reach import Reach
from stagecut.compiler.lowering.script import Line, Role, Script
from stagecut.compiler.lowering.trace import Trace
from stagecut.compiler.model.objective import LOSS
from stagecut.compiler.private.tensors import BASE, VERSION, storage_id
from stagecut.compiler.python_state.names import acts
from stagecut.compiler.structure import tensors_in

_LATE_HOOK = "register_post_accumulate_grad_hook"
#: No node stands for what they do, and a fake tensor does not answer as the real one would.
_OUTSIDE_THE_GRAPH = (_LATE_HOOK, "untyped_storage", "storage", VERSION)
_ASK_A_NODE = {"__name__", "__class__", "name", "next_functions", "type"}
#: Why no cut may fall just before a call.
GAPS, HISTORY = "is a slice whose gaps in memory count", "has a grad_fn that the code looks into"
_MEMORY = "is asked whose memory it has"
_ASK_FOR_TRAINING = ("requires_grad", "grad_fn", "is_leaf")
_MAY_COPY = ("contiguous", "reshape", "reshape_as", "flatten", "ravel")


class TensorState:
    """Hears of each torch call of one recording."""

    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        #: The storages of the weights that autocast has cast, and whether they were written to since.
        self._cast: dict[int, bool] = {}
        #: The storages of used activations that the code has taken the `.data` of.
        self._unversioned: dict[int, Any] = {}
        #: The batch's tensors that a call has viewed and would have copied if they had gaps, with their ages.
        self._reshaped: dict[Tracked, tuple[int, int]] = {}
        #: Each storage of a slice or of a copy that only its gaps caused, with such slices.
        self._copied: dict[int, tuple[Any, list[Tracked]]] = {}

    def before(self, line: Line, name: str, inputs: list[torch.Tensor]) -> None:
        trace = self._trace
        for tensor in inputs if not trace.running_for_real else ():
            self._check_use(line, tensor)
        # Code that goes on to make it contiguous computes the same either way.
        own = line.parent.call.names if line.parent and name == "is_contiguous" else ()
        if name in own and "contiguous" not in own and line.inputs[0] in (batch := trace.scribe.script.batch):
            trace.scribe.script.must_be_dense.setdefault(batch.index(line.inputs[0]), line.site[1])
        is_buffer = name in own and line.inputs[0].name and not isinstance(inputs[0], torch.nn.Parameter)
        if is_buffer and "contiguous" not in own:
            trace.frame.give_up(f"it asks how {line.inputs[0].name} lies in memory ({line.site[1]})")
        if name in _OUTSIDE_THE_GRAPH and line.parent and name in line.parent.call.names:
            trace.frame.give_up(f"it uses a tensor's {name} ({line.site[1]})")
        if name == "storage_offset" and line.inputs[0] in trace.scribe.script.batch:
            trace.frame.give_up(f"it asks where in memory a tensor of the batch begins ({line.site[1]})")
        is_asked = name in _ASK_FOR_TRAINING and line.parent and name in line.parent.call.names
        if is_asked and name == "grad_fn" and line.parent and line.parent.call.names & _ASK_A_NODE:
            trace.frame.give_up(f"it looks into a grad_fn ({line.site[1]})")
            line.parent.call.minds.add(HISTORY)
        if name in (BASE, "is_set_to") and line.parent and name in line.parent.call.names:
            line.parent.call.minds.add(_MEMORY)
        if name == "stride" and line.parent and name in line.parent.call.names:
            line.parent.call.minds.add(GAPS)
        if is_asked:
            _note_asked(line.inputs[0], trace.scribe.script.lines)
        if is_asked and trace.tracked(inputs[0]).may_not_train:
            trace.frame.give_up(f"it reads {name}, which a branch on values decides ({line.site[1]})")
        if name == "add_hook" and line.inputs[0].name and line.parent and "remove" in line.parent.call.names:
            # The next microbatch's rehearsal would remove it before this one's backward pass.
            trace.frame.give_up(f"it sets and removes hooks on {line.inputs[0].name} ({line.site[1]})")
        if name in ("numpy", "__array__"):
            note_held_weight(trace, inputs[0], f"takes an array of it ({line.site[1]})")
        if name == "as_strided" and _has_fixed_offset(line) and (weight := _weight_of(trace, inputs[0])):
            trace.scribe.script.addressed_weights.setdefault(weight, line.site[1])
        if name in ("setattr", "add_hook", _LATE_HOOK):
            self._writes(line, {storage_id(inputs[0])})
            trace.frame.written |= {storage_id(inputs[0])} & trace.state_storages.keys()
        if (
            name == "grad"
            and len(inputs) == 1
            and line.inputs[0].name in trace.fake_model.skeleton.parameters
        ):
            cause = f"it reads a weight's gradient, which the backward pass changes ({line.site[1]})"
            reason = Reason.of(cause, "Read it in the training loop.")
            if any(each.kind == "hook" or each.target == LOSS for each in line.outward()):
                trace.frame.give_up(reason)
            else:
                trace.scribe.lessons.whole.setdefault("", reason)

    def after(
        self, line: Line, name: str, inputs: list[torch.Tensor], result: Any, written: set[int]
    ) -> None:
        self._writes(line, written)
        if (
            torch.is_autocast_enabled(self._trace.fake_model.device.type)
            and torch.is_autocast_cache_enabled()
        ):
            self._note_casts(line, inputs, result, written)
        if name in _MAY_COPY and inputs and isinstance(result, torch.Tensor):
            self._note_copy(inputs[0], result)
            if self._trace.scribe.role(inputs[0]) in self._trace.scribe.script.batch:
                self._reshaped.setdefault(self._trace.tracked(inputs[0]), self._trace.age(inputs[0]))
        for each in (*inputs, *tensors_in(result)) if line.parent and line.parent.call.names else ():
            self._trace.tracked(each).last_seen = self._trace.age(each), self._trace.frame
        for key in written & self._copied.keys():
            _keep_from_cuts(self._copied[key][1], "is a slice with a copy that changes")
        if name in ("as_strided", BASE) and (
            has_gaps(inputs[0]) or inputs[0].nbytes < inputs[0].untyped_storage().nbytes()
        ):
            _keep_from_cuts(self._trace.views_of(inputs[0]), GAPS)
        is_activation = (
            name == "data"
            and inputs[0].requires_grad
            and storage_id(result) not in self._trace.state_storages
        )
        if is_activation and result.layout == torch.strided and self._is_used(inputs[0]):
            self._unversioned[storage_id(result)] = result.untyped_storage()
        for tensor in inputs if written & self._unversioned.keys() else ():
            if storage_id(tensor) in written & self._unversioned.keys():
                _keep_from_cuts(self._trace.views_of(tensor), CHANGES_UNCOUNTED)
        trained = [self._trace.tracked(each).may_not_train for each in inputs if each.requires_grad]
        for each in tensors_in(result) if trained and all(trained) else ():
            self._trace.tracked(each).may_not_train = True

    def note_new_data(self, line: Line, tensor: torch.Tensor) -> None:
        """`tensor.data = ...`. A call that has saved the tensor finds the new values in its backward pass."""
        trace = self._trace
        trace.note_write(tensor, line.site[1])
        nodes = (node for frame, node in trace.tracked(tensor).nodes.items() if frame is not trace.frame)
        if any(map(_may_be_saved, nodes)):
            _keep_from_cuts([trace.tracked(tensor)], CHANGES_UNCOUNTED)

    def note_deep_copy(self, tensor: torch.Tensor, memo: dict[int, Any]) -> None:
        """A graph copies each tensor by itself, where `deepcopy` keeps views together."""
        copied = (each for each in memo.get(id(memo), ()) if isinstance(each, torch.Tensor))
        if storage_id(tensor) in map(storage_id, copied):
            self._trace.frame.give_up(f"it deep-copies tensors that share memory ({self._trace.own_line()})")

    def _note_casts(self, line: Line, inputs: list[torch.Tensor], result: Any, written: set[int]) -> None:
        """Autocast casts a weight once in its region, and a graph enters a new region for each call."""
        for key in written & self._cast.keys():
            self._cast[key] = True
            # Its module's next call must be traced, to be seen here.
            self._trace.scribe.lessons.unlike.add(self._trace.state_storages.get(key, "").rpartition(".")[0])
        dtypes = {each.dtype for each in tensors_in(result)}
        for weight in (
            each for each in inputs if each.requires_grad and each.is_leaf and dtypes - {each.dtype}
        ):
            if self._cast.setdefault(storage_id(weight), False):
                for frame in self._trace.frames():
                    if frame.parent and not frame.context.autocast:
                        frame.give_up(
                            f"it uses a weight that it has written to under autocast ({line.site[1]})"
                        )
                        break

    def _check_use(self, line: Line, tensor: torch.Tensor) -> None:
        trace = self._trace
        tracked = trace.tracked(tensor)
        if tracked in self._reshaped and self._reshaped[tracked] != trace.age(tensor) and tracked.role:
            script = trace.scribe.script
            script.must_be_dense.setdefault(script.batch.index(tracked.role), line.site[1])
        trace.note_unseen_writes(tensor)

    def _is_used(self, tensor: torch.Tensor) -> bool:
        node = self._trace.tracked(tensor).nodes.get(self._trace.frame)
        return bool(node and node.users)

    def _note_copy(self, source: torch.Tensor, result: torch.Tensor) -> None:
        if has_gaps(source) and storage_id(result) != storage_id(source):
            views = self._trace.views_of(source)
            slices = [each for each in views if (view := each.tensor()) is not None and has_gaps(view)]
            for each in (source, result):
                self._copied.setdefault(storage_id(each), (each.untyped_storage(), []))[1].extend(slices)

    def note_filling(self, inputs: list[torch.Tensor], writes: tuple[int, ...], is_pure: bool) -> None:
        """A constant is none, in any of its views, once it gets values that a rehearsal would not compute."""
        trace = self._trace
        for tensor in (inputs[place] for place in writes):
            role = trace.scribe.role(tensor)
            if role.pure and not (role.name or role.outside is not None):
                views = trace.views_of(tensor)
                # A rehearsal may skip a call that writes to its argument.
                if not is_pure or any(set(each.nodes) - {trace.frame} for each in views):
                    for each in filter(None, (each.role for each in views)):
                        each.pure = False
                        trace.scribe.script.filled.add(each)

    def _writes(self, line: Line, storages: set[int]) -> None:
        trace = self._trace
        for key in storages:
            if (name := trace.state_storages.get(key)) in trace.fake_model.skeleton.parameters:
                trace.scribe.script.written_weights.setdefault(str(name), line.site[1])


def _may_be_saved(node: fx.Node) -> bool:
    """Also by the call that returned it, whose recording may be an alike one's."""
    if any(spec.requires_grad for user in node.users if user.op != "output" for spec in specs(user)):
        return True
    parts: Any = node.args if node.target is operator.getitem else (node, 0)
    call, place = info(parts[0]).call, parts[1]
    if call is None or (parts[0] is not node and not call.flat):
        return False
    results: Any = call.body.output_node().args[0]
    return place >= len(results) or _may_be_saved(results[place])


def note_held_weight(trace: Trace, tensor: torch.Tensor, what: str) -> None:
    """If the tensor has a weight's memory, which ZeRO-3 frees."""
    if name := _weight_of(trace, tensor):
        trace.scribe.script.held_weights.setdefault(name, f"{what}. Use a `.clone()` of it")


def _weight_of(trace: Trace, tensor: torch.Tensor) -> str | None:
    name = trace.state_storages.get(storage_id(tensor))
    return name if name in trace.fake_model.skeleton.parameters else None


def _has_fixed_offset(line: Line) -> bool:
    """Of an `as_strided`. A block may ask the real weight for its own offset."""
    args, kwargs = line.arguments.items
    has_offset = len(args.items) > 3 or "storage_offset" in (kwargs.keys or ())
    return has_offset and not (line.path and line.parent and "storage_offset" in line.parent.call.names)


def note_handles(trace: Trace, values: Iterable[Any]) -> None:
    """Code that runs on one rank is given these. A handle would remove only that rank's hook."""
    if any(type(each) is RemovableHandle and not trace.scribe.journal.knows(each) for each in values):
        trace.frame.give_up(f"it hands a hook's handle to code that runs later ({trace.own_line()})")


def keep_what_it_minds(trace: Trace, line: Line, arguments: list[torch.Tensor]) -> None:
    """As a call ends. A tensor crosses a cut without its gaps, and without its `grad_fn`."""
    minds = line.call.minds | (line.call.original or line).call.minds
    if line.parent:
        line.parent.call.minds |= minds
    for reason in sorted(minds):
        _keep_from_cuts(
            [trace.tracked(each) for each in arguments if reason != GAPS or has_gaps(each)], reason
        )


def _keep_from_cuts(tensors: list[Tracked], reason: str) -> None:
    for node in (node for each in tensors for node in each.nodes.values()):
        info(node).stays = reason


def has_gaps(tensor: torch.Tensor) -> bool:
    """As a slice has, or an expanded tensor. One that is only permuted has none."""
    if tensor.layout != torch.strided or tensor.is_contiguous():
        return False
    steps = sorted((step, size) for step, size in zip(tensor.stride(), tensor.shape, strict=True) if size > 1)
    return [step for step, _ in steps] != [1, *(step * size for step, size in steps[:-1])]


def forbid_early_reads(script: Script, written: set[str]) -> None:
    """A rehearsal may not compute what follows from a tensor that changes during the step."""
    tainted, written = set(script.filled), written | _in_reach_of_backward(script) | _in_reach_of_loss(script)
    for line in script.lines if written or tainted else ():
        names = {role: role.name or outside_name(role.outside) for role in line.inputs}
        tainted.update(role for role, name in names.items() if name in written)
        if line.kind == "torch" and not tainted.isdisjoint(line.inputs):
            tainted.update(role for role in line.results if role.pure)
    for role in tainted:
        role.pure = False


def _in_reach_of_backward(script: Script) -> set[str]:
    """The lasting tensors that a hook or a custom function of the user's can write to."""
    if not script.in_backward or not (reach := Reach.of_backward(script.in_backward, script)).has_code:
        return set()
    functions = (line for line in script.calls() if line.kind == "function" and line.target != LOSS)
    handed = (role for line in functions for role in line.inputs if role.name or role.outside is not None)
    return _writable(reach) | {each.name or outside_name(each.outside) for each in handed}


def _in_reach_of_loss(script: Script) -> set[str]:
    """The same for a branch on values in `loss=` or `metrics=`."""
    lines = [line for line in script.calls() if line.target == LOSS and line.call.guesses]
    return _writable(Reach.of_all(lines, script)) if lines else set()


def _writable(reach: Reach) -> set[str]:
    may_write = any(map(acts, reach.functions)) or bool(reach.changes())
    return {name for name, *_ in reach.tensors() if may_write or kind_of(name)}


def _note_asked(role: Role, lines: list[Line]) -> None:
    """The answer must hold whichever branch a leaf takes in a step."""
    role.is_asked, deciding = True, {role}
    for line in reversed(lines):
        if line.kind == "torch" and not deciding.isdisjoint(line.results):
            deciding -= set(line.results)
            deciding |= {each for each in line.inputs if each.requires_grad == role.requires_grad}
            # One input with a gradient is enough to give the result one.
            for each in deciding if len(deciding) == 1 or not role.requires_grad else ():
                each.is_asked = True
