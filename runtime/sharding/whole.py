"""Questions about the whole model, answered alike on every rank."""

import copy
import functools
import math
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from stagecut.compiler.errors import StagecutError
from stagecut.compiler.graph.nodes import join_path
from stagecut.compiler.model.placement import Placement
from stagecut.compiler.private.modules import buffers_of, non_persistent_of
from stagecut.compiler.private.tensors import foreach_mul_, foreach_norm, sparse_values
from stagecut.compiler.structure import map_tensors
from stagecut.runtime.job.agreement import any_rank, gather_objects
from stagecut.runtime.job.mesh import Mesh
from stagecut.runtime.sharding.collectives import as_bytes, sum_in_place
from stagecut.runtime.sharding.shard import Shard, local_part
from stagecut.runtime.sharding.takeover import agreed_buffer

_NORM_ROW = 4096


@torch.no_grad()
def clip_gradients(
    shards: Mapping[str, Shard], mesh: Mesh, max_norm: float, norm_type: float, dtype: torch.dtype
) -> torch.Tensor:
    if not norm_type > 0 or not max_norm >= 0:
        raise StagecutError(
            f"Cannot clip to max_norm={max_norm} with norm_type={norm_type}. "
            "Use a max_norm of at least 0, and a norm_type above 0 or inf."
        )
    gradients, counted = [], []
    for shard in shards.values():
        if shard.parameter.grad is not None and shard.held.numel:
            gradient = local_part(shard.parameter.grad)
            gradients.append(sparse_values(gradient) if gradient.is_sparse else gradient)
            if shard.owned == shard.held:
                counted.append(gradient.coalesce().values() if gradient.is_sparse else gradient)
            elif shard.owned is not None:
                counted += [view for _, view in shard.owned_views(gradient.to_dense())]
    norms = [torch.zeros((), dtype=dtype, device=mesh.device)]
    real = [torch.abs(each) if each.is_complex() else each for each in counted if each.numel()]
    if on_device := [each for each in real if not each.is_cpu]:
        norms += foreach_norm(on_device, norm_type, dtype=dtype)
    if on_host := [_norm_on_host(each, norm_type, dtype) for each in real if each.is_cpu]:
        norms += torch.stack(on_host).to(mesh.device).unbind()
    norm = torch.linalg.vector_norm(torch.stack(norms), norm_type)
    if mesh.world_group is not None:
        # One slot per rank: unlike a MAX reduction this keeps a NaN, and no power can overflow.
        by_rank = norm.new_zeros(mesh.world_size)
        by_rank[mesh.rank] = norm
        dist.all_reduce(by_rank, group=mesh.world_group)
        norm = torch.linalg.vector_norm(by_rank, norm_type)
    if gradients and max_norm != math.inf:
        factor = torch.clamp(max_norm / (norm + 1e-6), max=1.0)
        for device in {each.device for each in gradients}:
            foreach_mul_([each for each in gradients if each.device == device], factor.to(device))
    return norm


def _norm_on_host(tensor: torch.Tensor, norm_type: float, dtype: torch.dtype) -> torch.Tensor:
    """The CPU's kernel adds terms one by one, and would lose a large tensor's. So it gets short rows."""
    norm = functools.partial(torch.linalg.vector_norm, ord=norm_type, dtype=dtype)
    while tensor.numel() > _NORM_ROW:
        flat, length = tensor.reshape(-1), tensor.numel() // _NORM_ROW * _NORM_ROW
        tensor = torch.cat([norm(flat[:length].view(-1, _NORM_ROW), dim=1), flat[length:].to(dtype)])
    return norm(tensor)


def _assemble(
    model: nn.Module,
    placement: Placement,
    parts: Mapping[str, torch.Tensor | None],
    shards: Mapping[str, Shard],
    mesh: Mesh,
) -> dict[str, torch.Tensor]:
    wholes = {}
    for name, part in parts.items():
        shape, dtype = placement.parameters[name].shape, model.get_parameter(name).dtype
        wholes[name] = torch.zeros(shape, dtype=dtype, device=mesh.device)
        for region, view in () if part is None else shards[name].owned_views(local_part(part).to_dense()):
            wholes[name][region.slices] = view
    if mesh.world_group is not None:
        # Each byte is zero on all ranks but one, so the sum is exact for any dtype.
        sum_in_place([as_bytes(whole) for whole in wholes.values()], mesh.world_group)
    return wholes


def full_gradients(
    model: nn.Module, placement: Placement, shards: Mapping[str, Shard], mesh: Mesh
) -> dict[str, torch.Tensor | None]:
    local = {name: shards[name].parameter.grad if name in shards else None for name in placement.parameters}
    present = any_rank([gradient is not None for gradient in local.values()], mesh.host_group)
    parts = {name: local[name] for name, found in zip(local, present, strict=True) if found}
    wholes = _assemble(model, placement, parts, shards, mesh)
    return {name: wholes.get(name) for name in local}


def full_state_dict(
    model: nn.Module, placement: Placement, shards: Mapping[str, Shard], mesh: Mesh
) -> dict[str, Any]:
    parts = {name: shards[name].parameter if name in shards else None for name in placement.parameters}
    wholes = {
        id(model.get_parameter(n)): whole
        for n, whole in _assemble(model, placement, parts, shards, mesh).items()
    }
    with torch.no_grad():
        state = model.state_dict(keep_vars=True)
    # By name, since `forward` may have made two of them one tensor on its own rank.
    for path, module in model.named_modules():
        for key, buffer in buffers_of(module).items():
            if buffer is not None and key not in non_persistent_of(module):
                name = join_path(path, key)
                wholes[id(buffer)] = agreed_buffer(
                    name, buffer, placement, mesh, placement.first_replica_of(name)
                )
    for path, stages in placement.extra_state_stages.items():
        if not mesh.alone and (key := join_path(path, "_extra_state")) in state:
            source = mesh.first_rank_of(stages[0], placement.first_replica_of(path))
            own = map_tensors(lambda each: each.detach().cpu(), state[key]) if mesh.rank == source else None
            state[key] = gather_objects(own, mesh.host_group)[source]
    return {
        key: wholes[id(value)] if id(value) in wholes else copy.deepcopy(value)
        for key, value in state.items()
    }
