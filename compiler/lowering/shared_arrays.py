"""Tensors and numpy arrays on the same memory. No graph has a write that goes from one to the other."""

import traceback
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch

from stagecut.compiler.errors import Reason
from stagecut.compiler.lowering.arguments import is_array
from stagecut.compiler.lowering.frames import Frame
from stagecut.compiler.lowering.script import Line
from stagecut.compiler.lowering.trace import Trace
from stagecut.compiler.private.tensors import storage_id
from stagecut.compiler.python_state.contents import Array
from stagecut.compiler.python_state.journal import Journal
from stagecut.compiler.python_state.names import where_used


class _Loan(NamedTuple):
    """A tensor's memory that the code has as an array."""

    #: It keeps the storage's id from being used again.
    storage: Any
    array: np.ndarray
    first_bytes: bytes
    frame: Frame
    line: Line


class SharedArrays:
    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        self._lent: dict[int, _Loan] = {}
        #: Each storage that an array has lent, with the address.
        self._borrowed: dict[int, tuple[Any, int]] = {}

    def note_writes(self, tensors: list[torch.Tensor]) -> None:
        """Through arrays, before these tensors are used or as the call that was given them ends."""
        for key in map(storage_id, tensors) if self._lent else ():
            if (loan := self._lent.get(key)) and loan.array.tobytes() != loan.first_bytes:
                self._give_up(loan.frame, loan.line)
                self._trace.frame.written.add(key)
                self._trace.writes[key] += 1

    def after(
        self, line: Line, name: str, args: Any, inputs: list[torch.Tensor], result: Any, written: set[int]
    ) -> None:
        """Hears of each torch call, with the storages that it has written to."""
        trace = self._trace
        for loan in (self._lent[key] for key in written & self._lent.keys()):
            self._give_up(loan.frame, loan.line)
        if name in ("numpy", "__array__") and type(result) is np.ndarray:
            loan = _Loan(inputs[0].untyped_storage(), result, result.tobytes(), trace.frame, line)
            self._lent[storage_id(inputs[0])] = loan
        for tensor, role in zip(inputs, line.inputs, strict=False):
            if role.outside is not None and is_array(role.outside):
                address = role.outside.untyped_storage().data_ptr()
                self._borrowed[storage_id(tensor)] = tensor.untyped_storage(), address
        if name in ("as_tensor", "asarray") and args and isinstance(args[0], np.ndarray):
            self._borrowed[storage_id(result)] = result.untyped_storage(), args[0].ctypes.data
        for key in written & self._borrowed.keys():
            if _has_array_at(self._borrowed[key][1], trace.scribe.journal):
                self._give_up(trace.frame, line)

    def _give_up(self, lender: Frame, line: Line) -> None:
        for frame in (lender, self._trace.frame):
            frame.give_up(f"it writes to memory that a tensor shares with an array ({line.site[1]})")


def _has_array_at(address: int, journal: Journal) -> bool:
    """In a variable of the user's code that is running."""
    frames = (frame for frame, _ in traceback.walk_stack(None) if journal.is_users(frame.f_code))
    values = (each for frame in frames for each in frame.f_locals.values())
    return any(isinstance(each, np.ndarray) and each.ctypes.data == address for each in values)


def forbid_shared_arrays(trace: Trace, written: set[str]) -> None:
    """Python would read a numpy view of a lasting tensor before the step writes to it."""
    extents = [trace.fake_model.extents[name] for name in written & trace.fake_model.extents.keys()]
    for holder in trace.scribe.journal.holders().values() if extents else ():
        if isinstance(holder, Array) and any(_overlaps(holder.value, each) for each in extents):
            where = where_used(dict(trace.scribe.journal.entered), holder.names)
            cause = (
                f"it reads a tensor that it writes to through {min(holder.names, default='numpy')} ({where})"
            )
            if where:
                trace.scribe.lessons.whole.setdefault("", Reason.of(cause, "Read the tensor itself."))


def forbid_written_arrays(trace: Trace) -> None:
    """No microbatch gets a copy of a buffer or attribute on the memory of an array that Python changes."""
    script, extents = trace.scribe.script, trace.fake_model.extents
    for writer in script.calls():
        for change in (each for each in writer.call.changes if isinstance(each.holder, Array)):
            names = {name for name, each in extents.items() if _overlaps(change.holder.value, each)}
            for reader in (line for line in script.lines if any(role.name in names for role in line.inputs)):
                around = next((each.path for each in writer.outward() if each.holds(reader)), "")
                cause = f"it writes to {min(names)} through an array ({writer.call.where(change.names)})"
                script.lessons.whole.setdefault(around, Reason.of(cause, "Write to the tensor itself."))


def _overlaps(array: np.ndarray, extent: range) -> bool:
    start = array.ctypes.data
    return start < extent.stop and extent.start < start + array.nbytes


def share_memory(one: torch.Tensor, other: torch.Tensor) -> bool:
    """Whether they have an element in common, which two sets of columns of one table do not."""
    is_strided = one.layout == other.layout == torch.strided
    return is_strided and one.device == other.device and np.shares_memory(_addresses(one), _addresses(other))


def _addresses(tensor: torch.Tensor) -> np.ndarray:
    """An array over that memory, on any device. Nothing may read it."""
    size = tensor.element_size()
    layout = {"shape": tuple(tensor.shape), "strides": tuple(size * each for each in tensor.stride())}
    interface = {"data": (tensor.data_ptr(), True), "typestr": f"|V{size}", "version": 3, **layout}
    return np.asarray(SimpleNamespace(__array_interface__=interface)) if tensor.numel() else np.empty(0)
