"""ZeRO level 3: FSDP2 keeps a bundle's shards, gathers them and reduce-scatters their gradients.

FSDP2 wraps a holder of ours and never the user's modules, whose classes and hooks stay as they were.
The holder has each parameter as one padded row per rank, which suits any uneven split. It is told when
to gather and reduce, since FSDP2's own hooks fire differently on ranks that use different parameters.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, UnshardHandle, fully_shard, share_comm_ctx

from stagecut.compiler.errors import StagecutError
from stagecut.runtime.products import prefer_huge_pages
from stagecut.runtime.sharding.bundle import Bundle, Spec
from stagecut.runtime.sharding.collectives import gather_rows, sum_rows
from stagecut.runtime.sharding.layout import device_mesh_of
from stagecut.runtime.sharding.shard import local_part


class _Holder(nn.Module):
    def __init__(self, specs: Sequence[Spec]) -> None:
        super().__init__()
        for index, spec in enumerate(specs):
            rows = torch.empty(spec.split.row_shape, dtype=spec.dtype, device="meta")
            trainable = rows.is_floating_point() or rows.is_complex()
            self.register_parameter(f"rows{index}", nn.Parameter(rows, trainable))

    def forward(self, device: torch.device) -> torch.Tensor:
        """A handle on FSDP2's backward: each backward through it reduces the gradients that are set."""
        return torch.zeros((), device=device, requires_grad=True).clone()


class _HostTransfer:
    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        return prefer_huge_pages(torch.empty(*size, dtype=dtype, device=device))


class _HostAllGather(_HostTransfer):
    def __call__(
        self,
        output_tensor: torch.Tensor,
        input_tensor: torch.Tensor,
        group: dist.ProcessGroup,
        async_op: bool,
    ) -> dist.Work | None:
        # The input is already this rank's row of the output.
        work = gather_rows(output_tensor.view(group.size(), -1), group)
        if async_op:
            return work
        work.wait()
        return None


class _HostReduceScatter(_HostTransfer):
    def __call__(
        self, output_tensor: torch.Tensor, input_tensor: torch.Tensor, group: dist.ProcessGroup, op: Any
    ) -> None:
        sum_rows(input_tensor.view(group.size(), -1), output_tensor, group)


class GatheredBundle(Bundle):
    """Parameters whose whole values have memory only between `gather` and `release`."""

    def __init__(self, specs: dict[str, Spec], units: frozenset[str], device: torch.device) -> None:
        super().__init__(specs, units, device)
        first = next(iter(specs.values()))
        holder: Any = _Holder(list(specs.values()))
        casts = first.compute_dtype != first.dtype
        policy = MixedPrecisionPolicy(first.compute_dtype, first.dtype) if casts else MixedPrecisionPolicy()
        device_mesh = device_mesh_of({"shard": self.group}, device)
        try:
            fully_shard(holder, mesh=device_mesh, reshard_after_forward=False, mp_policy=policy)
        except RuntimeError as error:
            if first.dtype.is_floating_point or first.dtype.is_complex:
                raise
            raise StagecutError(
                f"FSDP2 of torch {torch.__version__} cannot shard {next(iter(specs))}, a parameter of "
                f"{first.dtype}. Make it a buffer, use zero=2, or upgrade to torch 2.13."
            ) from error
        holder.set_gradient_divide_factor(1.0)
        holder.set_force_sum_reduction_for_comms(True)
        holder.set_reshard_after_backward(False)
        holder.set_unshard_in_backward(False)
        if device.type == "cpu":
            holder.set_custom_all_gather(_HostAllGather())
            holder.set_custom_reduce_scatter(_HostReduceScatter())
        self.holder = holder
        self._sharded: dict[str, nn.Parameter] = {}
        self._unsharded: list[nn.Parameter] = []
        self._trigger: torch.Tensor | None = None
        self._arriving: UnshardHandle | None = None
        self._gathered = self._reducing = False

    def allocate(self, name: str) -> tuple[torch.Tensor, torch.Tensor]:
        if not self._sharded:
            self.holder.to_empty(device=self.device)
            self._sharded = dict(zip(self.specs, self.holder.parameters(), strict=True))
        spec, row = self.specs[name], local_part(self._sharded[name])[0]
        local = spec.split.piece_in(row)
        row[local.numel() :] = 0
        whole = torch.empty(spec.split.shape, dtype=spec.compute_dtype, device=self.device)
        whole.untyped_storage().resize_(0)
        return local, whole

    def request(self) -> None:
        if not self._gathered and self._arriving is None:
            self.settle()  # Later it would make FSDP2 discard the transfer.
            self._arriving = self.holder.unshard(async_op=True)

    @torch.inference_mode(False)
    def gather(self) -> None:
        if self._gathered:
            return
        self.request()
        assert self._arriving is not None
        self._arriving.wait()
        self._arriving, self._gathered = None, True
        if self._trigger is None:
            self._connect()
        for held, rows in zip(self.members, self._unsharded, strict=True):
            if not held.split.rows_hold_whole:
                held.working.untyped_storage().resize_(held.working.nbytes)
                held.split.from_rows(rows.data, prefer_huge_pages(held.working.data))
        if not any(held.split.rows_hold_whole for held in self.members):
            self.holder.reshard()

    def _connect(self) -> None:
        """FSDP2 frees and refills the same storage from now on, so views of it stay valid."""
        self._unsharded = list(self.holder.parameters())
        for held, rows in zip(self.members, self._unsharded, strict=True):
            if rows.dtype != held.public.dtype:
                rows.grad_dtype = held.public.dtype
            if held.split.rows_hold_whole:
                held.working.data = rows.data.view(-1)[: held.working.numel()].view(held.split.shape)
        with torch.enable_grad():
            self._trigger = self.holder(self.device)
        self._run_backward(wait=True)

    def _run_backward(self, wait: bool) -> None:
        assert self._trigger is not None
        self.holder.set_is_last_backward(wait)
        self._trigger.backward(retain_graph=True)

    def release(self) -> None:
        if self._arriving is not None:
            self.gather()
        if self._gathered:
            self._gathered = False
            self.holder.reshard()
            for held in self.members:
                held.working.untyped_storage().resize_(0)

    def reduce(self) -> None:
        for held, rows in zip(self.members, self._unsharded, strict=True):
            if held.working.requires_grad:
                rows.grad = held.split.to_rows(held.take_gradient())
                self._reducing = True
        if self._reducing:
            self._run_backward(wait=False)

    def settle(self, keep: bool = True) -> None:
        if not self._reducing:
            return
        self._reducing = False
        self._run_backward(wait=True)
        for held, sharded in zip(self.members, self._sharded.values(), strict=True):
            gradient, sharded.grad = sharded.grad, None
            if gradient is not None and keep:
                held.add_to_total(held.split.piece_in(local_part(gradient)[0]))


def share_streams(bundles: Sequence[Bundle]) -> None:
    """Each holder is an FSDP2 root, and would otherwise get CUDA streams and memory pools of its own."""
    share_comm_ctx([bundle.holder for bundle in bundles if isinstance(bundle, GatheredBundle)])
