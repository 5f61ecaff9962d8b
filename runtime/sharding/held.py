"""A parameter that this rank holds: the public shard, and the tensor that the modules compute with."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from stagecut.compiler.errors import StagecutError
from stagecut.compiler.private.tensors import (
    adopt_part,
    distributed_like,
    foreach_copy_,
    gradient_hooks,
    post_accumulate_hooks,
    set_gradient_hooks,
    version_of,
)
from stagecut.runtime.sharding.layout import LocalLayout
from stagecut.runtime.sharding.shard import Shard, local_part
from stagecut.runtime.sharding.split import Split

#: A module's `_parameters` or `_buffers`, and a key of it.
Site = tuple[dict, str]


@dataclass(eq=False)
class Held:
    shard: Shard
    layout: LocalLayout
    #: What the modules hold during a step. Its gradient always has the public parameter's dtype.
    working: nn.Parameter
    sites: list[Site]
    #: The memory from which the modules get this rank's part, if that is not `local` itself.
    cast: torch.Tensor | None = None
    #: The local gradient that the running step builds, until it is published.
    total: torch.Tensor | None = None
    #: The earlier steps' gradient, if it must stay out of the sums of shared rows.
    earlier: torch.Tensor | None = None
    #: Whether `total` has more in it than the zeros that stand in for a missing gradient.
    produced: bool = False
    #: Of `working`, when the step began.
    version: int = 0
    #: Whether the step before this one left it a gradient.
    published: bool = False

    @property
    def public(self) -> nn.Parameter:
        return self.shard.parameter

    @property
    def local(self) -> torch.Tensor:
        return local_part(self.public)

    @property
    def split(self) -> Split:
        assert self.layout.split is not None
        return self.layout.split

    @property
    def is_only_copy(self) -> bool:
        layout = self.layout
        return layout.copies is None and layout.split is None and self.working.dtype == self.public.dtype

    def install(self, parameter: nn.Parameter) -> None:
        for table, key in self.sites:
            table[key] = parameter

    def add_master(self) -> None:
        """Makes the public parameter fp32. It stays the same object, since an optimizer may have it."""
        public, local = self.public, self.local
        if self.working is public:
            # The caller may have given it fp32 data already.
            self.working = nn.Parameter(local.bfloat16(), public.requires_grad)
            self.cast = self.working.data
        elif self.cast is None:
            self.cast = local
        self.working.grad_dtype = torch.float32
        master = self.layout.distribute(local.float())
        public.data = master
        if isinstance(master, DTensor):
            assert isinstance(public, DTensor)
            adopt_part(public, master)

    def begin_step(self, train: bool) -> None:
        trained, is_apart = self.public.requires_grad, self.working is not self.public
        if is_apart:
            self.working.requires_grad = trained
            # The model may read and set tags on its weights.
            self.working.__dict__ = self.public.__dict__
            self.install(self.working)
        if train and trained:
            if is_apart:
                self._share_hooks()
            self._start_gradient()
        self.version, self.published = version_of(self.working), False

    def _share_hooks(self) -> None:
        """Users put hooks on the public parameter, and autograd reaches only the working one."""
        if post_accumulate_hooks(self.public):
            raise StagecutError(
                f"{self.shard.info.name} has a post-accumulate hook, which would never run: with sharding or "
                "bf16, its gradient is set only at the end of a step. Do that work after train_step."
            )
        if gradient_hooks(self.working) is not gradient_hooks(self.public):
            set_gradient_hooks(self.working, gradient_hooks(self.public))

    def _start_gradient(self) -> None:
        """Leaves the earlier steps' gradient on one of the ranks that will be summed, so it counts once."""
        old, self.public.grad = self.public.grad, None
        kept, copies = None if old is None else local_part(old), self.layout.copies
        self.earlier = kept if self.layout.shared else None
        if self.layout.shared or (copies is not None and copies.rank()):
            kept = None
        self.produced = kept is not None
        if self.layout.split is None:
            self.working.grad = kept
        else:
            self.total = kept

    def take_gradient(self, dense: bool = True) -> torch.Tensor:
        """The working tensor's gradient, or zeros if there is none. Transfers need it `dense`."""
        gradient, self.working.grad = self.working.grad, None
        if gradient is None:
            return torch.zeros(self.working.shape, dtype=self.public.dtype, device=self.working.device)
        self.produced = True
        return gradient.to_dense().contiguous() if dense else gradient

    def add_to_total(self, gradient: torch.Tensor) -> None:
        self.total = gradient if self.total is None else self.total.add_(gradient)

    def publish_gradient(self) -> None:
        if self.earlier is not None:
            self.add_to_total(self.earlier)
        total, self.total, self.earlier = self.total, None, None
        if total is not None and isinstance(self.public, DTensor):
            total = distributed_like(total.to_dense(), self.public)
        elif total is not None and not total.is_sparse and total.stride() != self.public.stride():
            total = torch.empty_like(self.public).copy_(total)  # Fused optimizers need equal strides.
        self.public.grad, self.published = total, total is not None


def cast_masters(members: Iterable[Held]) -> None:
    """Passes the optimizer's values on, in one kernel."""
    if pairs := [(held.cast, held.local) for held in members if held.cast is not None]:
        foreach_copy_([cast for cast, _ in pairs], [local for _, local in pairs])
