"""Owns a rank's parameters, and turns the gradients of a step into the whole job's."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from stagecut.compiler.errors import require_choice
from stagecut.compiler.placement import Placement
from stagecut.runtime.mesh import Mesh
from stagecut.runtime.sharding import whole
from stagecut.runtime.sharding.bundle import Bundle, Spec, make_bundles, reduce_to_shards
from stagecut.runtime.sharding.collectives import any_rank, sum_in_place
from stagecut.runtime.sharding.fsdp import GatheredBundle, share_streams
from stagecut.runtime.sharding.layout import Layouts
from stagecut.runtime.sharding.shard import Shard, WeightSource
from stagecut.runtime.sharding.sweep import Sweep
from stagecut.runtime.sharding.takeover import Takeover
from stagecut.runtime.sharding.whole_weights import WholeWeights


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
        require_choice("zero", zero, (0, 1, 2, 3))
        require_choice("precision", precision, (None, "bf16"))
        self._model, self._placement, self._mesh = model, placement, mesh
        level = zero if mesh.replicas > 1 else 0
        #: Whether all replicas must run the same actions, since `call` or `backward` communicates.
        self.lockstep = level >= 2
        #: Whether a parameter has values only inside `call` and its backward.
        self.gathers = level == 3
        #: Whether a gradient may be added straight to `.grad` of what the modules hold, until `end_step`.
        self.direct_gradients = precision is None and not self.lockstep

        takeover = Takeover(model, placement, mesh, source, precision == "bf16", keep_fp32)
        layouts = Layouts(placement, mesh, level)
        specs = {name: Spec(layout, *takeover.dtypes(name)) for name, layout in layouts.held.items()}
        self._norm_dtype = torch.float32
        for name in placement.parameters:
            self._norm_dtype = torch.promote_types(self._norm_dtype, takeover.dtypes(name)[0].to_real())
        bundles = make_bundles(
            specs, placement.units, GatheredBundle if self.gathers else Bundle, mesh.device
        )
        owners = {name: bundle for bundle in bundles for name in bundle.specs}
        self._held = takeover.parameters(layouts, lambda name: owners[name].allocate(name))
        takeover.buffers()
        for bundle in bundles:
            bundle.members = [self._held[name] for name in bundle.specs]
        if self.gathers:
            share_streams(bundles)
        self._sweep = Sweep(placement.units, bundles) if self.lockstep else None
        self._whole_weights = WholeWeights(self._held, placement, mesh) if level in (1, 2) else None
        self.shards: dict[str, Shard] = {name: held.shard for name, held in self._held.items()}

    @torch.no_grad()
    def begin_step(self, train: bool) -> None:
        if self._sweep is not None:
            self._sweep.reset()
        if self._whole_weights is not None:
            self._whole_weights.refresh()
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
        """`function(*args, **kwargs)`, with the unit's parameters in place now and in its backward."""
        if self._sweep is None:
            return function(*args, **kwargs)
        return self._sweep.call(unit_name, function, args, kwargs)

    def backward(self, piece: int, last: bool) -> AbstractContextManager[None]:
        """Goes around the backward of one microbatch through one piece, even if there is nothing to do."""
        return nullcontext() if self._sweep is None else self._sweep.backward(piece)

    @torch.no_grad()
    def end_step(self, train: bool) -> None:
        if self._sweep is not None:
            self._sweep.release()
        if train:
            self._finish_gradients()
        for held in self._held.values():
            held.install(held.public)

    def _finish_gradients(self) -> None:
        trained = {name: held for name, held in self._held.items() if held.public.requires_grad}
        unreduced = {name for name, held in trained.items() if held.working.grad is not None}
        local = unreduced | {name for name, held in trained.items() if held.produced}
        names = list(self._placement.parameters)
        flags = any_rank(
            [name in each for each in (local, unreduced) for name in names], self._mesh.host_group
        )
        produced, waiting = flags[: len(names)], flags[len(names) :]
        due = [trained[name] for name, flag in zip(names, waiting, strict=True) if flag and name in trained]
        reduce_to_shards([held for held in due if held.layout.split is not None], self._mesh.groups)

        totals: dict[dist.ProcessGroup, list[torch.Tensor]] = defaultdict(list)
        for name, anywhere in zip(names, produced, strict=True):
            if (held := trained.get(name)) is None:
                continue
            if not anywhere:
                held.total = None
            elif held.layout.copies is None and held.layout.split is None and name in local:
                held.total, held.working.grad = held.working.grad, None
            else:
                if held.layout.split is None:
                    held.total = held.take_gradient()
                elif held.total is None:
                    held.total = torch.zeros_like(held.local)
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
        """Says that the shards were written to, so that whole copies are gathered again."""
        if self._whole_weights is not None:
            self._whole_weights.forget()

    def clip_grad_norm_(self, max_norm: float, norm_type: float = 2.0) -> torch.Tensor:
        """Returns the whole model's norm before clipping."""
        return whole.clip_gradients(
            self.shards, self._mesh, float(max_norm), float(norm_type), self._norm_dtype
        )

    def full_gradients(self) -> dict[str, torch.Tensor | None]:
        return whole.full_gradients(self._model, self._placement, self.shards, self._mesh)

    def full_state_dict(self) -> dict[str, Any]:
        return whole.full_state_dict(self._model, self._placement, self.shards, self._mesh)
