"""The last resort for a module that fake tensors cannot run: real tensors with made-up values."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import nn

from stagecut.compiler.lowering.observer import by_name, written_by
from stagecut.compiler.lowering.shortcuts import tensors_among
from stagecut.compiler.lowering.trace import Trace, real_tensors
from stagecut.compiler.private.dispatch import FakeTensor, TorchDispatchMode, no_saved_tensors_hooks
from stagecut.compiler.private.modules import buffers_of, hooked_forward, parameters_of
from stagecut.compiler.private.tensors import storage_id
from stagecut.compiler.structure import map_tensors


class _WritesUndone(TorchDispatchMode):
    """Afterwards the tensors that it did not see made are as before, such as a global running mean."""

    def __init__(self) -> None:
        super().__init__()
        self._made: set[int] = set()
        self._before: list[tuple[torch.Tensor, torch.Tensor]] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for tensor in written_by(func, by_name(func, args, kwargs)):
            if storage_id(tensor) not in self._made:
                self._before.append((tensor.data, tensor.detach().clone()))
        result = func(*args, **(kwargs or {}))
        given = set(map(storage_id, tensors_among((*args, *(kwargs or {}).values()))))
        self._made.update(set(map(storage_id, tensors_among([result]))) - given)
        return result

    def undo(self) -> None:
        for tensor, before in reversed(self._before):
            tensor.copy_(before)


@contextmanager
def writes_undone() -> Iterator[None]:
    try:
        with (writes := _WritesUndone()):
            yield
    finally:
        writes.undo()


def run_for_real(trace: Trace, module: nn.Module, args: Any, kwargs: Any) -> Any:
    """Learns the shapes of its results. Calls inside are still recorded, for what leaves by the side."""

    stands_for: list[tuple[torch.Tensor, torch.Tensor]] = []

    def made_up(fake: torch.Tensor) -> torch.Tensor:
        if not isinstance(fake, FakeTensor):
            return fake
        real = values_for(fake, fake.device)
        if fake.requires_grad and not real.requires_grad:
            with torch.enable_grad():
                real = real.requires_grad_().clone()  # A leaf would refuse writes.
        stands_for.append((real, fake))
        trace.attributes.stands_for(real, fake)
        trace.set_expression(real, trace.expression(fake))  # So that its targets can be counted.
        return real

    def values_for(fake: torch.Tensor, device: torch.device) -> torch.Tensor:
        if expression := trace.expression(fake):
            return trace.evaluate(expression).to(device, copy=True)  # type: ignore[no-any-return]
        if not fake.is_floating_point():
            trace.frame.made_up_indices = True
            return torch.full(fake.shape, fake.dtype == torch.bool, dtype=fake.dtype, device=device)
        values = torch.rand(fake.shape, dtype=fake.dtype, device=device).mul_(0.1)
        return nn.Parameter(values, fake.requires_grad) if isinstance(fake, nn.Parameter) else values

    swapped = []
    with trace.paused(), real_tensors():
        for each in module.modules():
            holders: list[dict[str, Any]] = [parameters_of(each), buffers_of(each), vars(each)]
            for holder in holders:
                for name, value in list(holder.items()):
                    if isinstance(value, FakeTensor):
                        swapped.append((holder, name, value, real := made_up(value)))
                        dict.__setitem__(holder, name, real)
        args, kwargs = map_tensors(made_up, (args, kwargs))
        trains = any(value.requires_grad for value in [*trace.frame.inputs, *(each[2] for each in swapped)])
    trace.running_for_real, writes = True, _WritesUndone()
    try:
        # The transforms that differentiate refuse to run under the hooks that count saved tensors.
        transforms = "torch.func" in str(trace.frame.opaque)
        with (
            real_tensors(),
            writes,
            trace.observer,
            no_saved_tensors_hooks() if transforms else nullcontext(),
        ):
            result = hooked_forward(module)(*args, **kwargs)
    finally:
        trace.running_for_real = False
        with trace.paused(), real_tensors():
            writes.undo()
        replaced = [fake for holder, name, fake, real in swapped if holder.get(name) is not real]
        for holder, name, value, _ in swapped:
            dict.__setitem__(holder, name, value)

    def faked(real: torch.Tensor) -> torch.Tensor:
        # A result that is the memory of a buffer changes with it.
        for stand_in, state in (each for each in stands_for if id(each[1]) in trace.fake_model.names):
            if storage_id(stand_in) == storage_id(real) and state.layout == torch.strided:
                whole = state if real.requires_grad else state.detach()
                fake = whole.as_strided(real.shape, real.stride(), real.storage_offset())
                break
        else:
            fake = trace.fresh(real, trains and trace.frame.context.grad)
        trace.bind(fake, trace.node_for(real))
        return fake

    with trace.paused():
        written = trace.frame.written
        written |= {~storage_id(fake) for real, fake in stands_for if ~storage_id(real) in written}
        changed = [fake for real, fake in stands_for if storage_id(real) in written]
        for fake in changed + [each for each in replaced if id(each) in trace.fake_model.names]:
            trace.note_write(fake, trace.frame.origin.source)
        return map_tensors(faked, result)
