"""Records `module.buffer = tensor` as a node."""

import functools
import operator
import weakref
from typing import Any

import torch

from stagecut.compiler.errors import Reason
from stagecut.compiler.graph.nodes import Effects, NodeInfo, join_path
from stagecut.compiler.graph.primitives import set_buffer
from stagecut.compiler.lowering.script import Line
from stagecut.compiler.lowering.trace import Trace, source_line
from stagecut.compiler.private.dispatch import FakeTensor
from stagecut.compiler.private.modules import buffers_of
from stagecut.compiler.private.tensors import storage_id
from stagecut.compiler.python_state.names import where_used


class BufferAssignments:
    def __init__(self, trace: Trace) -> None:
        self.trace, self.fake_model = trace, trace.fake_model
        #: The buffers that the graph assigns, and the storages that count as a buffer's since then.
        self._assigned: set[str] = set()
        self._adopted: dict[int, torch.UntypedStorage] = {}
        #: The constants that have taken the place of None or of another shape, with their ages then.
        self._resized: dict[tuple[Line, str, str], tuple[Any, tuple[int, int]]] = {}

    def restart(self) -> None:
        self._resized.clear()
        while self._adopted:
            del self.trace.state_storages[self._adopted.popitem()[0]]
        for full in self._assigned:
            path, _, name = full.rpartition(".")
            dict.__setitem__(buffers_of(self.fake_model.modules[path]), name, self.fake_model.state[full])

    def record(self, path: str, name: str, value: Any) -> None:
        """The graph does the same, if the buffer keeps its shape. Only a module itself can do more."""
        trace, full = self.trace, join_path(path, name)
        if trace.running_for_real or trace.scribe.current is None:
            return
        with trace.paused():
            old = self.fake_model.state.get(full)
            trace.scribe.script.written.add(name)
            if trace.scribe.fills_cache(full, value):
                trace.scribe.script.caches.add((self.fake_model.modules[path], name))
                trace.forbid_reuse()
                return
            if not isinstance(value, FakeTensor) or old is None or trace.spec(old) != trace.spec(value):
                if isinstance(value, FakeTensor) and trace.scribe.role(value).pure:
                    self._resized[trace.scribe.current, path, name] = weakref.ref(value), trace.age(value)
                what = "changes the shape or dtype of" if isinstance(value, FakeTensor) else "replaces"
                what = "adds" if old is None else what
                trace.frame.give_up(f"it {what} the buffer {full} ({source_line()})")
                return
            if full in self._assigned and value is old and trace.frame not in trace.tracked(old).nodes:
                # The graph would read the buffer by its name, and so find what was put there meanwhile.
                trace.frame.give_up(f"it puts the buffer {full} back ({source_line()})")
            trace.forbid_reuse()
            self._assigned.add(full)
            trace.written_names.append(full)
            trace.scribe.script.assigned.append((trace.scribe.current, path, name, trace.scribe.role(value)))
            # Later writes to the value are writes to the buffer.
            if (key := storage_id(value)) not in trace.state_storages and value.layout == torch.strided:
                trace.state_storages[key], self._adopted[key] = full, value.untyped_storage()
            details = NodeInfo(trace.origin(), (), Effects(state=(full,)), trace.context())
            trace.emit("call_function", set_buffer, (full, trace.node_for(value)), {}, details)

    def _buffer(self, full: str) -> Any:
        path, _, name = full.rpartition(".")
        return buffers_of(self.fake_model.modules[path])[name]

    def learn(self) -> None:
        """A graph and a rehearsal know a buffer by its name, and not by who else holds the tensor."""
        trace, fake_model, script = self.trace, self.fake_model, self.trace.scribe.script
        # One that is then written to or replaced is a running value, and no cache.
        for place, (reference, age) in self._resized.items():
            if (kept := reference()) is not None and trace.age(kept) == age:
                script.resized.append(place)
        for full in sorted(self._assigned):
            name, value, old = full.rpartition(".")[2], self._buffer(full), fake_model.state[full]
            key = storage_id(value) if isinstance(value, torch.Tensor) else None
            other = trace.state_storages.get(key or 0, full)
            is_swapped = other in self._assigned and storage_id(self._buffer(other)) != key
            if other != full and key in trace.written_state and not is_swapped:
                cause = f"it makes {full} and {other} one tensor, and writes to that"
                where = where_used(dict(script.functions), {name})
                script.lessons.whole.setdefault("", Reason.of(f"{cause} ({where})", "Assign a `.clone()`."))
            for line in script.calls():
                for change in (
                    each for each in line.call.changes if each.holds(functools.partial(operator.is_, old))
                ):
                    where = line.call.where(change.names)
                    cause = f"it keeps the buffer {full}, which it then replaces ({where})"
                    script.lessons.whole.setdefault(line.path, Reason.of(cause, "Keep a `.clone()`."))
