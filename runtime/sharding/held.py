"""A parameter that this rank holds: the public shard, and the tensor that the modules compute with."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from stagecut.compiler.errors import StagecutError
from stagecut.compiler.private.tensors import (
    accumulator_hooks,
    adopt_part,
    distributed_like,
    foreach_copy_,
    gradient_hooks,
    group_of,
    post_accumulate_hooks,
    set_gradient_hooks,
    version_of,
)
from stagecut.runtime.sharding.host_copies import add_on_host, to_device
from stagecut.runtime.sharding.layout import LocalLayout
from stagecut.runtime.sharding.shard import Shard, local_part
from stagecut.runtime.sharding.slices import SlicedWeight
from stagecut.runtime.sharding.split import Split
from stagecut.runtime.sharding.weight_classes import add_class

#: A module's `_parameters` or `_buffers`, and a key of it.
Site = tuple[dict, str]


@dataclass(eq=False)
class Held:
    shard: Shard
    layout: LocalLayout
    #: What the modules hold during a step. Its gradient always has the public parameter's dtype.
    working: nn.Parameter
    sites: list[Site]
    #: What the model had before. It stays alive, so that its id means no other object.
    original: nn.Parameter
    #: The memory from which the modules get this rank's part, if that is not `local` itself.
    cast: torch.Tensor | None = None
    #: The local gradient that the running step builds, until it is published.
    total: torch.Tensor | None = None
    #: The earlier steps' gradient, if it must stay out of the sums of shared rows.
    earlier: torch.Tensor | None = None
    #: Whether `total` has more in it than the zeros that stand in for a missing gradient.
    produced: bool = False
    #: Of `working` and of `public`, when the step began.
    version: int = 0
    public_version: int = 0
    #: Whether the step before this one left it a gradient.
    published: bool = False
    #: Whether `original` had hooks on an accumulator that no step reaches.
    lost_hooks: bool = False
    #: If the modules compute with a public parameter that has a class of ours, the class that it had.
    plain_class: type | None = None

    @property
    def public(self) -> nn.Parameter:
        return self.shard.parameter

    @property
    def local(self) -> torch.Tensor:
        return local_part(self.public)

    @property
    def is_offloaded(self) -> bool:
        """Whether the public parameter and its gradient are on the host, and `cast` on the device."""
        return self.public.is_cpu and not self.working.is_cpu

    @property
    def on_device(self) -> torch.Tensor:
        """The values of `local` that the device has."""
        return self.cast if self.cast is not None and self.is_offloaded else self.local

    def zeros(self) -> torch.Tensor:
        """In place of a missing `total`."""
        return torch.zeros_like(self.local, device=self.working.device)

    @property
    def split(self) -> Split:
        assert self.layout.split is not None
        return self.layout.split

    @property
    def is_only_copy(self) -> bool:
        has_master = self.working.dtype != self.public.dtype or self.is_offloaded
        return self.layout.copies is None and self.layout.split is None and not has_master

    def install(self, parameter: nn.Parameter) -> None:
        for table, key in self.sites:
            table[key] = parameter

    def end_step(self) -> None:
        if self.plain_class is not None:
            add_class(self.public, SlicedWeight, self.plain_class)
        self.install(self.public)

    def add_master(self, dtypes: tuple[torch.dtype, torch.dtype], on_host: bool) -> None:
        """`dtypes` are the master's and the modules'. An optimizer may have `public`, so it stays."""
        public, local, (dtype, compute_dtype) = self.public, self.local, dtypes
        if self.working is public:
            # The caller may have given it fp32 data already.
            self.working = nn.Parameter(local.to(compute_dtype), public.requires_grad)
            self.cast = self.working.data
        elif self.cast is None:
            self.cast = local
        self.working.grad_dtype = dtype
        master = self.layout.distribute(local.to("cpu" if on_host else local.device, dtype))
        torch.Tensor.data.__set__(public, master)  # type: ignore[attr-defined]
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
            before, self.public_version = self.public_version, version_of(self.public)
            if self.layout.split is not None and (trained or before != self.public_version):
                # A gather leaves it as it is, and the model may key a cache by it.
                torch.autograd.graph.increment_version(self.working)
        elif self.plain_class is not None:
            self.public.__class__ = self.plain_class
        if train and trained:
            if is_apart or self.lost_hooks:
                self._share_hooks()
            self._start_gradient()
        self.version, self.published = version_of(self.working), False

    def _share_hooks(self) -> None:
        """Users put hooks on the public parameter, and autograd reaches only the working one."""
        hooks = gradient_hooks(self.public)
        if post_accumulate_hooks(self.public):
            self._refuse_hook("a post-accumulate hook")
        if self.lost_hooks or accumulator_hooks(self.public):
            self._refuse_hook("a hook on its accumulator")
        if hooks and any(map(group_of, hooks.values())):
            self._refuse_hook("a hook from register_multi_grad_hook")
        if gradient_hooks(self.working) is not hooks:
            set_gradient_hooks(self.working, hooks)

    def _refuse_hook(self, kind: str) -> None:
        raise StagecutError(
            f"{self.shard.info.name} has {kind}, which would never run: with sharding, bf16 or offload, its "
            "gradient is set only as a step ends. Do that work after train_step."
        )

    def _start_gradient(self) -> None:
        """The ranks that will be summed each start with a share of their gradient so far.

        So it counts once, and one that the loop has made from each replica's own batch is averaged.
        """
        if self.is_offloaded:  # The earlier steps' gradient stays on the host.
            self.produced, self.working.grad = False, None
            return
        old, self.public.grad = self.public.grad, None
        kept, copies = None if old is None else local_part(old), self.layout.copies
        self.earlier = kept if self.layout.shared else None
        if self.layout.shared:
            kept = None
        elif kept is not None and copies is not None:
            kept = kept / copies.size()
        self.produced = kept is not None
        if self.layout.split is None:
            self.working.grad = kept
        else:
            self.total = kept

    def adopt_stray_gradient(self) -> None:
        """The model may have the master in a list of its own, and so compute with that too."""
        if self.public.grad is not None and self.working is not self.public and not self.is_offloaded:
            stray, self.public.grad = local_part(self.public.grad), None
            if stray.shape != self.working.shape:
                raise StagecutError(
                    f"The model computed with a shard of {self.shard.info.name}, through a list or a closure "
                    "that was made after the Pipeline. Take the weight from its module in `forward`."
                )
            self.working.grad = stray if self.working.grad is None else self.working.grad + stray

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
        self.set_gradient(total)

    def set_gradient(self, total: torch.Tensor | None) -> None:
        if total is not None and isinstance(self.public, DTensor):
            total = distributed_like(total.to_dense(), self.public)
        elif total is not None and not total.is_sparse and total.stride() != self.public.stride():
            total = torch.empty_like(self.public).copy_(total)  # Fused optimizers need equal strides.
        self.public.grad, self.published = total, total is not None


def cast_masters(members: Iterable[Held]) -> None:
    """Passes the optimizer's values on, in one kernel."""
    if pairs := _casts(held for held in members if not held.is_offloaded):
        foreach_copy_([cast for cast, _ in pairs], [local for _, local in pairs])


def upload_masters(members: Iterable[Held]) -> None:
    """Passes on those that are on the host. It would take as long to find out whether they changed."""
    to_device(_casts(held for held in members if held.is_offloaded))


def _casts(members: Iterable[Held]) -> list[tuple[torch.Tensor, torch.Tensor]]:
    return [(held.cast, held.local) for held in members if held.cast is not None]


def publish_gradients(members: Iterable[Held]) -> None:
    """Turns each `total` into the public gradient. On the host it is added to that of the earlier steps."""
    pairs = []
    for held in members:
        if not held.is_offloaded:
            held.publish_gradient()
        elif held.total is not None:
            total, held.total = held.total, None
            earlier = None if held.public.grad is None else local_part(held.public.grad)
            if total.is_sparse and (earlier is None or earlier.is_sparse):
                held.set_gradient(total.cpu() if earlier is None else earlier + total.cpu())
            else:
                held.set_gradient(torch.zeros_like(held.local) if earlier is None else earlier.to_dense())
                assert held.public.grad is not None
                pairs.append((local_part(held.public.grad), total.to_dense()))
    add_on_host(pairs)
