"""Owns a rank's parameters, and turns the gradients of a step into the whole job's."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import nn

from stagecut.compiler.errors import StagecutError, require_choice
from stagecut.compiler.execution.uncounted_writes import was_written
from stagecut.compiler.model.layouts import Zero
from stagecut.compiler.model.placement import Placement, Unit
from stagecut.compiler.private.dispatch import no_subclass_torch_function
from stagecut.compiler.private.tensors import version_of
from stagecut.compiler.schedules import Action
from stagecut.runtime.job.agreement import any_rank
from stagecut.runtime.job.mesh import Mesh
from stagecut.runtime.sharding import whole
from stagecut.runtime.sharding.bucket import GatheredBucket, Spec, WholeBucket, group_specs
from stagecut.runtime.sharding.collectives import sum_in_place
from stagecut.runtime.sharding.early_sums import EarlySums
from stagecut.runtime.sharding.frozen_writes import FrozenWrites
from stagecut.runtime.sharding.held import Held, cast_masters, publish_gradients, upload_masters
from stagecut.runtime.sharding.layout import LocalLayouts
from stagecut.runtime.sharding.local_clipping import ListWatch
from stagecut.runtime.sharding.shard import Shard, WeightSource
from stagecut.runtime.sharding.sums import sum_shared_rows
from stagecut.runtime.sharding.sweep import AddProducts, Sweep
from stagecut.runtime.sharding.takeover import Takeover
from stagecut.runtime.sharding.whole_weights import WholeWeights


@contextmanager
def _as_plain_tensors() -> Iterator[None]:
    """The public parameters' class would cost a call of Python for each of their attributes."""
    with no_subclass_torch_function():
        yield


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
        offload: bool = False,
        source: WeightSource | None = None,
        deferred: frozenset[str] = frozenset(),
    ) -> None:
        """`deferred` are the weights whose gradients a split backward puts off.

        With `offload`, the public parameters that train are on the host.
        """
        require_choice("zero", zero, (0, 1, 2, 3))
        self._model, self._placement, self._mesh, self._offload = model, placement, mesh, offload
        #: If it divides gradients, `call` and `backward` communicate, so all replicas run the same actions.
        self.divides = divides = Zero.of(zero, mesh.zero_ranks)

        takeover = Takeover(model, placement, mesh, source, offload)
        layouts = LocalLayouts(placement, mesh, divides, offload)
        specs = {
            name: Spec(
                layout.split,
                *takeover.dtypes(name),
                name in takeover.trained,
                name in deferred,
                name in takeover.on_host,
            )
            for name, layout in layouts.held.items()
            if layout.split is not None
        }
        dtypes = {name: takeover.dtypes(name)[0] for name in placement.parameters}
        is_double = any(dtype.to_real() == torch.float64 for dtype in dtypes.values())
        self._norm_dtype = torch.float64 if is_double else torch.float32
        #: Under bf16 or offload, the weights that have been frozen from the start.
        self.without_master = [
            name for name in dtypes if name not in takeover.trained and (offload or self._is_rounded(name))
        ]
        kind = GatheredBucket if divides.weights else WholeBucket
        self._buckets = buckets = [kind(*each, mesh.device) for each in group_specs(specs, placement.units)]
        owners = {name: bucket for bucket in buckets for name in bucket.specs}
        self._held = takeover.parameters(layouts, lambda name: owners[name].allocate(name))
        takeover.buffers()
        for bucket in buckets:
            bucket.members = [self._held[name] for name in bucket.specs]
        self._summed_before_w = {
            held.working
            for bucket in buckets
            if divides.gradients and not bucket.deferred
            for held in bucket.members
        }
        self._sweep = Sweep(placement.units, buckets) if divides.gradients else None
        sums_once = mesh.zero_ranks > 1 and not divides.gradients
        self._early = EarlySums(self._held, buckets, placement, mesh) if sums_once else None
        self._watcher = self._sweep or self._early
        self._whole_weights = WholeWeights(buckets, placement, mesh) if divides.keeps_whole_weights else None
        self._has_copies = mesh.replicas * mesh.width > 1 or any(
            len(stages) > 1 for stages in placement.holders.values()
        )
        self._training = False
        self._changing: set[str] = set()
        self.shards: dict[str, Shard] = {name: held.shard for name, held in self._held.items()}
        self._frozen_writes = self._watch_frozen()
        self._clipping = ListWatch(model, self._held)

    def _watch_frozen(self) -> FrozenWrites:
        names = filter(self._is_rounded, self.without_master)
        return FrozenWrites([self._held[name] for name in names if name in self._held])

    def _is_rounded(self, name: str) -> bool:
        """Whether it has less precision for as long as it is frozen."""
        layout = self._placement.layouts[name]
        return bool(layout.cast) and layout.master_dtype(False) == torch.bfloat16

    def lacks_masters(self) -> bool:
        """Whether a weight of this rank was taken over frozen and changes now. Ask once a step."""
        self._changing |= {held.shard.info.name for held in self._frozen_writes.updated()}
        members = (self._held[name] for name in self.without_master if name in self._held)
        self._changing |= {held.shard.info.name for held in members if held.public.requires_grad}
        return bool(self._changing)

    def add_masters(self, trained_before: Collection[str] = ()) -> None:
        """Collective. Gives a master to each weight that `lacks_masters` found on any rank."""
        names, changing, self._changing = self.without_master, self._changing, set()
        flags = any_rank([name in changing for name in names], self._mesh.host_group)
        wanted = {name for name, flag in zip(names, flags, strict=True) if flag or name in trained_before}
        self.without_master = [name for name in names if name not in wanted]
        for name in wanted:
            layout = self._placement.layouts[name]
            if name in self._held:
                self._held[name].add_master((layout.master_dtype(True), layout.compute_dtype), self._offload)
            else:
                absent = self._model.get_parameter(name)
                absent.data = absent.data.to(layout.master_dtype(True))
        if wanted:
            self.weights_changed()

    @torch.no_grad()
    @_as_plain_tensors()
    def begin_step(self, train: bool, as_planned: bool = True) -> None:
        """`as_planned` says that each unit of the step reads only what the placement lists for it."""
        self._training = train
        self._clipping.end()
        if self._sweep is not None:
            self._sweep.release()
        for bucket in self._buckets:
            bucket.sum.begin(train)
        if self._early is not None:
            self._early.begin(train)
        if self._whole_weights is not None:
            self._whole_weights.drain()
        upload_masters(self._held.values())
        if self._whole_weights is not None:
            self._whole_weights.begin(as_planned)
        cast_masters(held for held in self._held.values() if held.layout.split is None)
        for held in self._held.values():
            held.begin_step(train)

    def expect_users_code(self, is_on: bool) -> None:
        """It may use a weight at any time, so that one which is not gathered must refuse."""
        for bucket in self._buckets:
            if isinstance(bucket, GatheredBucket):
                bucket.guard(is_on)

    def follow(self, route: Sequence[Unit]) -> None:
        """The calls that forward passes will make from now on. Each may skip some."""
        if self._sweep is not None:
            self._sweep.follow(route)

    def forward(self, piece: int) -> AbstractContextManager[None]:
        """Goes around the forward of one microbatch through one piece."""
        return nullcontext() if self._sweep is None else self._sweep.forward(piece)

    def expect(self, action: Action | None) -> None:
        """Names the forward or backward after the one that starts now, so that its weights come early."""
        if self._sweep is not None:
            self._sweep.expect(action)

    def begin_forward(self, last: bool) -> None:
        """`last` says that this forward's backward will complete the piece's gradients."""
        if self._early is not None:
            self._early.in_last_forward = last

    def call(
        self, unit_name: str, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Any:
        """`function(*args, **kwargs)`, with the unit's parameters in place now and in its backward."""
        if self._whole_weights is not None:
            self._whole_weights.wait_for(unit_name)
        if self._watcher is None:
            return function(*args, **kwargs)
        return self._watcher.call(unit_name, function, args, kwargs)

    def backward(self, piece: int, last: bool, split: bool = False) -> AbstractContextManager[None]:
        """Goes around the backward of one microbatch through one piece, even if there is nothing to do.

        `last` says that it completes the piece's gradients, and `split` that `weight_gradients` follows.
        """
        if self._whole_weights is not None:
            self._whole_weights.wait_for(None)  # All replicas must start their gathers before any sum.
        return nullcontext() if self._watcher is None else self._watcher.backward(piece, last, split)

    def can_defer(self, weight: torch.Tensor, operands: Sequence[torch.Tensor]) -> bool:
        """Whether the product that gives this weight's gradient may wait for `weight_gradients`."""
        if self._sweep is None:
            return True
        return weight not in self._summed_before_w and not any(map(self._sweep.is_freed_later, operands))

    def weight_gradients(self, piece: int, last: bool, add_products: AddProducts) -> None:
        """Asks for the gradients that a backward put off, as each is due to be summed. It may leave some."""
        if self._watcher is not None:
            self._watcher.weight_gradients(piece, last, add_products)

    @torch.no_grad()
    @_as_plain_tensors()
    def end_step(self, train: bool) -> None:
        for name, held in self._held.items():
            is_written = was_written(held.working) or version_of(held.working) != held.version
            if is_written and not held.is_only_copy:
                raise StagecutError(
                    f"The model wrote to its parameter {name} during a step, but only to this rank's copy of "
                    "it. Make that change between steps, or use one replica and no bf16, and keep a tied "
                    "weight on one stage."
                )
        if self._sweep is not None:
            self._sweep.release()
        if self._whole_weights is not None:
            self._whole_weights.finish()
        if train:
            self._finish_gradients()
        self._training = False
        for held in self._held.values():
            held.end_step()
        self._clipping.begin()

    def _finish_gradients(self) -> None:
        if self._early is not None:
            self._early.finish()
        trained = [held for held in self._held.values() if held.public.requires_grad]
        for held in trained:
            held.adopt_stray_gradient()
        produced, unreduced = self._agree(trained)
        if self._early is not None:
            self._early.wait_in_future(unreduced)
        late = set(unreduced)
        for bucket in self._buckets:
            if not late.isdisjoint(bucket.members):
                bucket.sum.start()
            bucket.sum.finish()

        parts: dict[Held, torch.Tensor] = {}
        for held in unreduced:
            if held.layout.split is None:
                parts[held] = held.take_gradient(dense=held.layout.copies is not None)
        for held in produced:
            if held.layout.split is not None:
                parts[held] = held.zeros() if held.total is None else held.total
                held.total = None
        # The order in which groups were made is the same on all ranks, so none waits in a cycle.
        for group in self._mesh.groups:
            sum_in_place([part for held, part in parts.items() if held.layout.copies is group], group)
        for held, part in parts.items():
            held.add_to_total(part)
        for held in set(trained).difference(produced):
            held.total = None
        sum_shared_rows(produced, self._mesh)
        publish_gradients(trained)

    def _agree(self, trained: list[Held]) -> tuple[list[Held], list[Held]]:
        """Those that any rank has a gradient for, and those of which any rank has yet to reduce a part."""
        by_name = {held.shard.info.name: held for held in trained}
        everyone = [by_name.get(name) for name in self._placement.parameters]
        reduced = [held is not None and held.produced for held in everyone]
        waiting = [held is not None and held.working.grad is not None for held in everyone]
        flags = any_rank(reduced + waiting, self._mesh.host_group if self._has_copies else None)
        votes = list(zip(everyone, flags, flags[len(everyone) :], strict=False))
        return (
            [held for held, done, due in votes if held is not None and (done or due)],
            [held for held, _, due in votes if held is not None and due],
        )

    def abort_step(self) -> None:
        """A failed training step drops every gradient, since its part cannot be told from the rest."""
        self.expect_users_code(False)
        for held in self._held.values():
            if self._training:
                held.total = held.earlier = held.working.grad = held.public.grad = None
            held.end_step()
        self._training = False

    def weights_changed(self) -> None:
        """Says that the shards were written to, so that whole copies are gathered again."""
        torch.autograd.graph.increment_version([held.public for held in self._held.values()])
        self._frozen_writes = self._watch_frozen()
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
