"""Owns a rank's parameters, and turns the gradients of a step into the whole job's."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from stagecut.compiler.errors import require_choice
from stagecut.compiler.placement import Placement
from stagecut.runtime.mesh import Mesh
from stagecut.runtime.sharding import whole
from stagecut.runtime.sharding.collectives import any_rank, sum_in_place
from stagecut.runtime.sharding.layout import Layouts
from stagecut.runtime.sharding.shard import Shard, WeightSource
from stagecut.runtime.sharding.takeover import Takeover


class ParameterStore:
    """Takes a model over. All ranks build it together, and call its methods in the same order.

    Between steps the modules hold the public parameters, and during a step plain tensors to compute with.
    """

    def __init__(
        self,
        model: nn.Module,
        placement: Placement,
        mesh: Mesh,
        *,
        zero: int = 0,
        precision: str | None = None,
        source: WeightSource | None = None,
        keep_fp32: frozenset[str] = frozenset(),
    ) -> None:
        require_choice("zero", zero, (0,))
        require_choice("precision", precision, (None, "bf16"))
        self._model, self._placement, self._mesh = model, placement, mesh
        takeover = Takeover(model, placement, mesh, source, precision == "bf16", keep_fp32)
        layouts = Layouts(placement, mesh, zero)
        self._held = takeover.parameters(layouts, None)
        takeover.buffers()
        self.shards: dict[str, Shard] = {name: held.shard for name, held in self._held.items()}
        self.lockstep = False
        self.gathers = False
        self.direct_gradients = precision is None

    @torch.no_grad()
    def begin_step(self, train: bool) -> None:
        for held in self._held.values():
            if held.working is not held.public:
                held.working.requires_grad_(held.public.requires_grad)
                held.install(held.working)
                if held.layout.split is None and held.working.dtype != held.public.dtype:
                    held.working.copy_(held.local)
            if train and held.public.requires_grad:
                held.start_gradient()

    def call(
        self, unit_name: str, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Any:
        return function(*args, **kwargs)

    @contextmanager
    def backward(self, piece: int, last: bool) -> Iterator[None]:
        yield

    @torch.no_grad()
    def end_step(self, train: bool) -> None:
        if train:
            self._sum_copies()
        for held in self._held.values():
            held.install(held.public)

    def _sum_copies(self) -> None:
        trained = {name: held for name, held in self._held.items() if held.public.requires_grad}
        local = {name for name, held in trained.items() if held.produced or held.working.grad is not None}
        names = list(self._placement.parameters)
        produced = any_rank([name in local for name in names], self._mesh.host_group)
        totals: dict[dist.ProcessGroup, list[torch.Tensor]] = defaultdict(list)
        for name, anywhere in zip(names, produced, strict=True):
            if (held := trained.get(name)) is None:
                continue
            if not anywhere:
                held.total = None
            elif held.layout.copies is None and held.layout.split is None and name in local:
                held.total, held.working.grad = held.working.grad, None
            else:
                held.total = held.take_gradient() if held.total is None else held.total
                if held.layout.copies is not None:
                    totals[held.layout.copies].append(held.total)
        # The order in which groups were made is the same on all ranks, so none waits in a cycle.
        for group in sorted(totals, key=self._mesh.groups.index):
            sum_in_place(totals[group], group)
        for held in trained.values():
            held.publish_gradient()

    def abort_step(self) -> None:
        """Drops every gradient, since the failed step's part cannot be told from the rest."""
        for held in self._held.values():
            held.total = held.working.grad = held.public.grad = None
            held.install(held.public)

    def weights_changed(self) -> None:
        pass

    def clip_grad_norm_(self, max_norm: float, norm_type: float = 2.0) -> torch.Tensor:
        wide = any(info.dtype in (torch.float64, torch.complex128) for info in self._placement.parameters.values())
        dtype = torch.float64 if wide else torch.float32
        return whole.clip_gradients(self.shards, self._mesh, float(max_norm), float(norm_type), dtype)

    def full_gradients(self) -> dict[str, torch.Tensor | None]:
        return whole.full_gradients(self._model, self._placement, self.shards, self._mesh)

    def full_state_dict(self) -> dict[str, Any]:
        return whole.full_state_dict(self._model, self._placement, self.shards, self._mesh)
