"""The state of one run of the fake model: a graph for each call in progress, and the node of each tensor."""

import contextlib
import copy
import functools
import operator
import os
import sys
import weakref
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import fx

from stagecut.compiler.errors import LoweringError, Unsupported
from stagecut.compiler.graph.nodes import (
    Context,
    Effects,
    NodeInfo,
    Origin,
    TensorSpec,
    info,
    set_info,
)
from stagecut.compiler.graph.primitives import (
    Boxed,
    RuntimeDevice,
    carry_of,
    constant,
    is_pending,
    rebuild,
)
from stagecut.compiler.graph.state_names import kind_of, outside_name
from stagecut.compiler.graph.switches import switches
from stagecut.compiler.hardware.machines import Machine
from stagecut.compiler.lowering.attributes import AttributeUses
from stagecut.compiler.lowering.carried import CarriedTensors
from stagecut.compiler.lowering.expressions import Expression, Guard
from stagecut.compiler.lowering.fake_model import FakeModel
from stagecut.compiler.lowering.frames import Frame, Tracked
from stagecut.compiler.lowering.observer import KernelObserver
from stagecut.compiler.lowering.scribe import Scribe
from stagecut.compiler.lowering.script import Lessons, Role
from stagecut.compiler.lowering.targets import Targets
from stagecut.compiler.model.former_weights import current
from stagecut.compiler.private.dispatch import (
    FakeTensor,
    is_transformed,
    no_dispatch_modes,
    unset_fake_temporarily,
)
from stagecut.compiler.private.modules import buffers_of
from stagecut.compiler.private.tensors import storage_id, version_of
from stagecut.compiler.python_state import profiling
from stagecut.compiler.python_state.profiling import unwatched
from stagecut.compiler.structure import Branch, Slot, assemble, map_tensors, renumbered, tensors_in

_TORCH = os.path.dirname(torch.__file__) + os.sep
_TORCH_LAYERS = os.path.join(_TORCH, "nn", "modules")
_PLUMBING = (
    os.path.dirname(__file__),
    os.path.dirname(profiling.__file__),
    os.path.join(_TORCH_LAYERS, "module.py"),
    contextlib.__file__,
    copy.__file__,
)


class Trace:
    def __init__(
        self,
        fake_model: FakeModel,
        batch: Sequence[torch.Tensor],
        priced_for: Machine,
        whole: Mapping[str, str],
        lessons: Lessons,
    ) -> None:
        self.fake_model, self.batch = fake_model, batch
        #: The modules that must stay opaque, with the reason.
        self.whole = {**lessons.whole, **whole}
        self.state_storages = {storage_id(tensor): name for name, tensor in fake_model.state.items()}
        weights = {key for key, name in self.state_storages.items() if name in fake_model.skeleton.parameters}
        self.observer = KernelObserver(weights, priced_for)
        self.attributes = AttributeUses(fake_model)
        self.recompute_depth = 0
        #: One that was raised inside the model's frames, where an `except` may catch it.
        self.refusal: Unsupported | None = None
        self.running_for_real = False
        self.known: dict[Expression, Any] = {}
        self._tracked: dict[int, Tracked] = {}
        #: By storage, how many calls have written to it.
        self.writes: Counter[int] = Counter()
        #: The lasting tensors that it has written to or assigned, in order.
        self.written_names: list[str] = []
        #: The tensors outside the model that decide the targets.
        self.tables: set[str] = set()
        #: Whether gradients are on where they would be off in a rehearsal.
        self.hides_modes = False
        self._switches = switches()
        self.scribe = Scribe(self, lessons)
        self.carried = CarriedTensors(self, self.scribe, self.state_storages)
        self.restart()

    def restart(self) -> None:
        self.scribe.restart()
        #: The storages of the buffers and other lasting tensors that this run has written to.
        self.written_state = {key for key, name in self.state_storages.items() if self._is_contested(name)}
        self.frame = Frame(
            Origin("", type(self.fake_model.skeleton.model), "the batch"), None, self.context()
        )
        self.guards: list[Guard] = []
        #: Of each cross-entropy that takes them from the batch.
        self.targets: list[Targets] = []

    def _is_contested(self, name: str) -> bool:
        return not self.scribe.lessons.contested.isdisjoint(self.fake_model.names_of_memory(name))

    def context(self) -> Context:
        context = Context.current(self.fake_model.device.type, self.recompute_depth > 0)
        now, frame = switches(), vars(self).get("frame")
        if now != self._switches or (frame and frame.context.switches):
            return replace(context, switches=now)
        return context

    paused = staticmethod(unwatched)

    def frames(self) -> Iterator[Frame]:
        frame: Frame | None = self.frame
        while frame:
            yield frame
            frame = frame.parent

    def forbid_reuse(self) -> None:
        for frame in self.frames():
            frame.reusable = False

    def note_inspected(self, tensors: Sequence[torch.Tensor]) -> None:
        self.frame.inspected.update(
            filter(None, (self.tracked(each).nodes.get(self.frame) for each in tensors))
        )

    @property
    def unguarded(self) -> bool:
        return any(frame.unguarded for frame in self.frames())

    def add_guard(self, guard: Guard) -> None:
        if self.unguarded:
            return
        if guard not in self.guards and guard.expression.may_change:
            self.guards.append(guard)
        if self.scribe.current:
            self.scribe.current.call.guarded |= guard.expression.state
        for frame in self.frames():
            frame.guards.append(guard)

    def fix_shapes(self, guard: Guard) -> None:
        """Adds the guard on a value-dependent shape. All shapes that it alone decides are then static."""
        self.add_guard(guard)
        for tracked in (each for frame in self.frames() for each in frame.values if guard in each.dynamic):
            tracked.dynamic = tuple(each for each in tracked.dynamic if each is not guard)
            for details in () if tracked.dynamic else map(info, tracked.nodes.values()):
                if isinstance(details.value, TensorSpec):
                    details.value = replace(details.value, dynamic=False)

    def evaluate(self, expression: Expression) -> Any:
        with real_tensors():
            return expression.evaluate(self.batch, self.known)

    def tracked(self, tensor: torch.Tensor) -> Tracked:
        found = self._tracked.get(id(tensor))
        if found is None or found.tensor() is not tensor:
            found = self._tracked[id(tensor)] = Tracked(weakref.ref(tensor))
        return found

    def views_of(self, tensor: torch.Tensor) -> list[Tracked]:
        """All living tensors that share its memory, and itself."""
        storage, found = storage_id(tensor), ((each, each.tensor()) for each in self._tracked.values())
        return [each for each, other in found if other is not None and storage_id(other) == storage]

    def note_error(self, error: BaseException) -> None:
        """As it goes from lowering's code into the model's."""
        self.refusal = self.refusal or (error if isinstance(error, Unsupported) else None)

    def is_outside(self, tensor: torch.Tensor) -> bool:
        """Whether it is a real tensor from elsewhere than the model's state or the batch."""
        return not (self.running_for_real or isinstance(tensor, FakeTensor) or is_transformed(tensor))

    def safe(self, tensor: torch.Tensor) -> torch.Tensor:
        """A fake in place of a real tensor, since torch would write to the real one."""
        fake_model, tensor = self.fake_model, current(tensor)
        if self.running_for_real or type(tensor) is FakeTensor:
            return tensor
        if id(tensor) not in fake_model.counterparts:
            if not self.is_outside(tensor) or tensor.requires_grad or tensor.is_mkldnn or tensor.is_nested:
                return tensor
            with real_tensors():
                if has_no_value := is_pending(tensor) or carry_of(tensor):
                    if not carry_of(tensor):
                        self.carried.keep_whole()
                    fake = fake_model.fake(tensor.shape, tensor.dtype)
                else:
                    fake = fake_model.fake_mode.from_tensor(tensor, static_shapes=True)
            self.tracked(fake).role = self.scribe.role(tensor)
            self.state_storages.setdefault(storage_id(fake), name := outside_name(tensor))
            fake_model.names_of_memory(name, tensor)
            if self._is_contested(name):
                self.written_state.add(storage_id(fake))
            fake_model.counterparts[id(tensor)] = fake
            if name not in self.scribe.lessons.changing and not has_no_value:
                value = functools.partial(_host_value, self.scribe.role(tensor))
                self.set_expression(fake, late := Expression.of(value, varies=True))
                late.is_late, late.state = True, frozenset({name})
        return fake_model.counterparts[id(tensor)]  # type: ignore[no-any-return]

    def fake_if_carried(self, value: Any) -> Any:
        """It is real on one rank and a stand-in on the others. A list must stay the same object."""
        if isinstance(value, torch.Tensor | tuple) and any(map(carry_of, tensors_in(value))):
            return map_tensors(lambda each: self.safe(each) if carry_of(each) else each, value)
        return current(value)

    def expire(self) -> None:
        """A fake tensor that something still holds must never pass for a result."""
        sources = {
            key: info(next(iter(each.nodes.values()))).origin.source
            for key, each in self._tracked.items()
            if each.nodes and each.tensor() is not None
        }

        def refuse(func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            made = next((sources[id(each)] for each in tensors_in(args) if id(each) in sources), "forward")
            raise LoweringError(
                f"{func} was given a tensor without values. The model made it while it was lowered ({made}), "
                "and a library kept it. Clear that cache after `compile`, or keep the tensor in a buffer."
            )

        vars(self.fake_model.fake_mode)["dispatch"] = refuse
        for each in self._tracked.values():
            if each.role and each.role.carry:
                each.tensor = lambda: None  # torch gives no value to a stand-in that has a weak reference.

    def expression(self, tensor: torch.Tensor, late: bool = False) -> Expression | None:
        """With `late`, also one that can be evaluated only after the rehearsal."""
        tracked = self.tracked(tensor)
        if not (held := tracked.expression):
            return None
        found: Expression | None = held[0]
        if held[1] != (age := self.age(tensor)):
            found = tracked.view.value(age[1]) if tracked.view and held[1][1] != age[1] else None
        return found if found and (late or not found.is_late) else None

    def set_expression(self, tensor: torch.Tensor, expression: Expression | None) -> None:
        tracked = self.tracked(tensor)
        tracked.expression = (expression, self.age(tensor)) if expression else None
        tracked.view = None

    def age(self, tensor: torch.Tensor) -> tuple[int, int]:
        """A write through `.data` leaves the version as it is."""
        return version_of(tensor), self.writes[storage_id(tensor)]

    def note_write(self, tensor: torch.Tensor, source: str) -> None:
        """One that the call in progress makes, though no kernel has written to this fake."""
        key, script = storage_id(tensor), self.scribe.script
        self.frame.written.add(key)
        self.writes[key] += 1
        if name := self.state_storages.get(key):
            self.written_state.add(key)
            self.written_names.append(name)
            if name in script.weights:
                script.written_weights.setdefault(name, source)
            return
        for role in filter(None, (each.role for each in self.views_of(tensor))):
            if role.pure:
                role.pure = False
                script.filled.add(role)

    def note_unseen_writes(self, tensor: torch.Tensor) -> None:
        """Before a use. Only this thread's calls are recorded."""
        if stale := self.tracked(tensor).stale:
            raise Unsupported(stale)
        if seen := self.tracked(tensor).last_seen:
            (version, writes), frame = seen
            if self.age(tensor)[0] != version and self.age(tensor)[1] == writes:
                frame.give_up(f"another thread writes to one of its tensors ({self.own_line()})")

    @property
    def keeps_identity(self) -> bool:
        """Whether a call that hands back its input must be seen to, since the code may ask with `is`."""
        comparing = self.scribe.lessons.comparing
        return bool(comparing) and any(frame.origin.path in comparing for frame in self.frames())

    def spec(self, tensor: torch.Tensor) -> TensorSpec:
        dynamic = bool(self.tracked(tensor).dynamic)
        order = None
        if tensor.layout == torch.strided and not tensor.is_contiguous():
            strides = tensor.stride()
            order = tuple(sorted(range(tensor.ndim), key=lambda dim: -(strides[dim] or sys.maxsize)))
        on_host = self.fake_model.device.type != "cpu" and tensor.is_cpu
        shape, layout = tuple(tensor.shape), tensor.layout
        return TensorSpec(shape, tensor.dtype, tensor.requires_grad, dynamic, order, on_host, layout)

    def origin(self) -> Origin:
        return Origin(self.frame.origin.path, self.frame.origin.module_class, source_line())

    def emit(self, op: str, target: Any, args: Any, kwargs: Any, details: NodeInfo) -> fx.Node:
        name = (target or "model") if isinstance(target, str) else getattr(target, "__name__", "call")
        return set_info(self.frame.graph.create_node(op, target, args, kwargs, name=name), details)

    def bind(self, tensor: torch.Tensor, node: fx.Node) -> None:
        tracked = self.tracked(tensor)
        if self.frame not in tracked.nodes:
            self.frame.values.append(tracked)
        tracked.nodes[self.frame] = node

    def bind_results(self, node: fx.Node, tensors: Sequence[torch.Tensor]) -> None:
        details = info(node)
        if isinstance(details.value, TensorSpec):
            self.bind(tensors[0], node)
            return
        are_views = details.effects.aliases or len(set(map(storage_id, tensors))) < len(set(map(id, tensors)))
        shared = Effects(aliases=(0,) if are_views else ())
        for index, (tensor, spec) in enumerate(zip(tensors, details.value, strict=True)):
            item = NodeInfo(details.origin, spec, shared, details.context)
            self.bind(tensor, self.emit("call_function", operator.getitem, (node, index), {}, item))

    def add_placeholder(self, tensor: torch.Tensor, name: str = "input") -> fx.Node:
        frame = self.frame
        graph, last = frame.graph, frame.last_placeholder
        with graph.inserting_after(last) if last else graph.inserting_before(None):
            node = self.emit("placeholder", name, (), {}, NodeInfo(frame.origin, self.spec(tensor)))
        frame.last_placeholder = node
        if frame not in self.tracked(tensor).nodes:
            self.bind(tensor, node)
        return node

    def node_for(self, tensor: torch.Tensor) -> fx.Node:
        frame, tracked = self.frame, self.tracked(tensor := current(tensor))
        if frame in tracked.nodes:
            if tracked.unreachable:
                frame.give_up(tracked.unreachable)
            return tracked.nodes[frame]
        if any(outer in tracked.nodes for outer in self.frames()) and id(tensor) not in self.fake_model.names:
            frame.side_inputs.append(tensor)
            return self.add_placeholder(tensor)
        details = NodeInfo(self.origin(), self.spec(tensor), context=frame.context)
        if name := self.fake_model.names.get(id(tensor)):
            details.weight = name in self.fake_model.skeleton.parameters
            details.effects = Effects() if details.weight else self._reading(name, tensor)
            node = self.emit("get_attr", name, (), {}, details)
            if not details.weight:
                self._read_before_replaced(name, tensor, node)
        else:
            role = self.scribe.role(tensor)
            if role.outside is not None:
                details.effects = self._reading(outside_name(role.outside), role.outside)
            if role.carry:
                self.bind(tensor, node := self.carried.read(tensor, role, details))
                return node
            # A pure one is from a cache, which the first of two runs has filled.
            if isinstance(tensor, FakeTensor) and not role.pure and role.outside is None:
                self.carried.read_in_second_run(role)
            elif tensor.requires_grad and torch.is_grad_enabled():
                frame.give_up(f"it trains a tensor that is not one of its parameters ({self.own_line()})")
            value = role.given or (tensor if role.outside is None else role.outside)
            node = self.emit("call_function", constant, (Boxed(value),), {}, details)
        self.bind(tensor, node)
        return node

    def _read_before_replaced(self, name: str, tensor: torch.Tensor, node: fx.Node) -> None:
        """The code may have taken the tensor from its module before another was put there."""
        path, _, attribute = name.rpartition(".")
        module = self.fake_model.modules[path]
        if getattr(module, attribute, None) is tensor:
            return
        self.scribe.script.replaced.add(name)
        writers = (each for each in self.frame.graph.nodes if name in info(each).effects.state)
        if first := next((each for each in writers if each is not node), None):
            first.prepend(node)
        elif attribute in buffers_of(module):
            self.frame.give_up(f"it uses the buffer {name} after its caller replaced it ({self.own_line()})")

    def _reading(self, name: str, tensor: torch.Tensor) -> Effects:
        if tensor.requires_grad and tensor.is_leaf and torch.is_grad_enabled():
            self.scribe.script.trained_tensors.setdefault(name, self.own_line())
        names = self.fake_model.names_of_memory(name, tensor if kind_of(name) else None)
        return Effects(reads=names, state=names if self._is_contested(name) else ())

    def own_line(self) -> str:
        """The user's innermost line in this call, if there is one."""
        line, frame = self.scribe.current, sys._getframe()
        while line and frame.f_back and frame.f_code not in line.call.functions:
            frame = frame.f_back
        return f"{frame.f_code.co_filename}:{frame.f_lineno}" if line and frame.f_back else source_line()

    def argument(self, layout: Any, tensors: Sequence[torch.Tensor], keeps_sizes: bool = True) -> Any:
        """The fx form of a flattened value. fx itself would turn a `torch.Size` into a tuple."""
        if isinstance(layout, Slot):
            return self.node_for(tensors[layout.index])
        if isinstance(layout, torch.device) and layout.type == self.fake_model.device.type:
            return RuntimeDevice()
        if not (isinstance(layout, Branch) or (keeps_sizes and type(layout) is torch.Size)):
            return layout
        if isinstance(layout, Branch) and layout.is_builtin:
            return assemble(layout, [self.argument(item, tensors, keeps_sizes) for item in layout.items])
        places: list[int] = []
        args = (Boxed(renumbered(layout, places)), *(self.node_for(tensors[place]) for place in places))
        return self.emit("call_function", rebuild, args, {}, NodeInfo(self.origin(), context=self.context()))

    def fresh(self, like: torch.Tensor | TensorSpec, requires_grad: bool) -> torch.Tensor:
        """A fake result with the shape, dtype and device of `like`."""
        spec = like if isinstance(like, TensorSpec) else self.spec(like)
        with real_tensors():
            tensor = self.fake_model.fake(
                spec.stored_shape, spec.dtype, on_host=spec.on_host, layout=spec.layout
            )
        tensor = spec.from_memory_order(tensor)
        # A leaf that requires grad would refuse in-place writes, which a real result allows.
        if requires_grad and (tensor.is_floating_point() or tensor.is_complex()):
            with torch.enable_grad():
                tensor = tensor.requires_grad_().clone()
            self.observer.take()
        return tensor

    def effects(
        self, inputs: Sequence[torch.Tensor], results: Sequence[torch.Tensor], written: set[int]
    ) -> Effects:
        storages = [storage_id(tensor) for tensor in inputs]
        shared = set(map(storage_id, results))
        names = [self.state_storages[key] for key in written if key in self.state_storages]
        return Effects(
            writes=tuple(position for position, key in enumerate(storages) if key in written),
            aliases=tuple(position for position, key in enumerate(storages) if key in shared),
            hooks=tuple(position for position, key in enumerate(storages) if ~key in written),
            state=tuple(sorted(each for name in names for each in self.fake_model.aliases.get(name, [name]))),
        )


def _host_value(role: Role) -> Any:
    return (role.given.value if role.given else role.outside).cpu()  # type: ignore[union-attr]


@contextlib.contextmanager
def real_tensors() -> Iterator[None]:
    with unset_fake_temporarily(), no_dispatch_modes():
        yield


def source_line() -> str:
    """The innermost line of the model's own code on the stack."""
    frame: Any = sys._getframe(1)
    while frame.f_back:
        file = frame.f_code.co_filename
        in_torch = file.startswith(_TORCH) and not file.startswith(_TORCH_LAYERS)
        if not in_torch and not file.startswith(_PLUMBING):
            break
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"
