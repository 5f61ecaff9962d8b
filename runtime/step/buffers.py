"""Gives every stage the buffers and tensor attributes that another one has written to, as a step ends.

The training loop may read them on any rank, and a later step may use them on another stage.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn

from stagecut.compiler.errors import StagecutError
from stagecut.compiler.graph.nodes import join_path
from stagecut.compiler.private.modules import buffers_of, non_persistent_of
from stagecut.compiler.private.tensors import version_of
from stagecut.runtime.job.mesh import Mesh
from stagecut.runtime.sharding.collectives import broadcast


class _Write(NamedTuple):
    path: str
    key: str
    shape: torch.Size
    dtype: torch.dtype
    #: It is another tensor than before the step.
    is_new: bool
    is_persistent: bool


class WrittenTensors:
    """Make it before a step, on all ranks of a pipeline or on none."""

    def __init__(self, modules: Mapping[str, nn.Module], mesh: Mesh, foreseen: Collection[str]) -> None:
        """This stage writes to the `foreseen` ones, though their versions may not show it."""
        self._modules, self._mesh, self._foreseen = modules, mesh, foreseen
        self._before = {(path, key): (each, version_of(each)) for path, key, each in self._tensors()}

    def _tensors(self) -> Iterator[tuple[str, str, torch.Tensor]]:
        for path, module in self._modules.items():
            for key, each in (*buffers_of(module).items(), *vars(module).items()):
                if type(each) is torch.Tensor and each.layout == torch.strided and not each.is_meta:
                    yield path, key, each

    def _writes(self) -> Iterator[tuple[_Write, torch.Tensor]]:
        for path, key, tensor in self._tensors():
            old, version = self._before.get((path, key), (None, 0))
            module, is_new = self._modules[path], tensor is not old
            # An attribute that is set anew has an activation, which stays on its stage.
            if is_new and key not in buffers_of(module):
                continue
            if is_new or version_of(tensor) != version or join_path(path, key) in self._foreseen:
                is_persistent = key not in non_persistent_of(module)
                yield _Write(path, key, tensor.shape, tensor.dtype, is_new, is_persistent), tensor

    def share(self) -> None:
        """Collective. After the lists of names, it sends one message for each stage and dtype."""
        mesh, own = self._mesh, dict(self._writes())
        by_stage: list[Any] = [None] * mesh.stages
        dist.all_gather_object(by_stage, list(own), group=mesh.pipeline_group)
        groups: dict[tuple[int, torch.dtype], list[_Write]] = defaultdict(list)
        writers: dict[str, int] = {}
        for stage, write in ((stage, each) for stage, writes in enumerate(by_stage) for each in writes):
            groups[stage, write.dtype].append(write)
            if writers.setdefault(name := join_path(write.path, write.key), stage) != stage:
                raise StagecutError(
                    f"Stages {writers[name]} and {stage} have each written to their own copy of {name}. Give "
                    "each place in the model a tensor of its own, or use one stage."
                )
        for (stage, dtype), writes in groups.items():
            sizes = [each.shape.numel() for each in writes]
            if stage == mesh.stage:
                flat = torch.cat([own[each].detach().flatten().to(mesh.device) for each in writes])
            else:
                flat = torch.empty(sum(sizes), dtype=dtype, device=mesh.device)
            broadcast(flat, mesh.rank_of(stage), mesh.pipeline_group)
            for write, part in zip(writes, flat.split(sizes), strict=True) if stage != mesh.stage else ():
                self._take(write, part.view(write.shape))

    def _take(self, write: _Write, values: torch.Tensor) -> None:
        module = self._modules[write.path]
        old, _ = self._before.get((write.path, write.key), (None, 0))
        if write.is_new:
            buffers_of(module)[write.key] = values.clone()
            non_persistent_of(module).update(() if write.is_persistent else (write.key,))
        elif old is not None and (old.shape, old.dtype) == (write.shape, write.dtype) and old.is_contiguous():
            old.data.copy_(values)
        elif old is not None:
            old.data = values.to(old.device, copy=True)
