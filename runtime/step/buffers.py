"""Gives every stage the buffers that another one has written to, as a step ends.

The training loop may read them on any rank, and a later step may use them on another stage.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping

import torch
from torch import nn

from stagecut.compiler.errors import StagecutError
from stagecut.runtime.job.mesh import Mesh
from stagecut.runtime.sharding.collectives import broadcast


def writers_of(programs: Iterable[Mapping[str, int]]) -> dict[str, int]:
    """The stage that writes to each buffer in any of a step's programs."""
    writers: dict[str, int] = {}
    for name, stage in (each for program in programs for each in program.items()):
        if writers.setdefault(name, stage) != stage:
            raise StagecutError(
                f"This step's microbatches write to {name} on different stages. Give each place in the model "
                "a buffer of its own, or use one stage."
            )
    return writers


def share_buffers(model: nn.Module, writers: Mapping[str, int], mesh: Mesh) -> None:
    """Collective in a pipeline. It sends one message for each stage and dtype."""
    groups: dict[tuple[int, torch.dtype], list[torch.Tensor]] = defaultdict(list)
    for name, stage in sorted(writers.items()) if mesh.pipeline_group else ():
        if (buffer := model.get_buffer(name)).layout == torch.strided:
            groups[stage, buffer.dtype].append(buffer)
    for (stage, _), buffers in groups.items():
        flat = torch.cat([each.detach().flatten().to(mesh.device) for each in buffers])
        broadcast(flat, mesh.rank_of(stage), mesh.pipeline_group)
        parts = flat.split([each.numel() for each in buffers]) if stage != mesh.stage else ()
        for buffer, part in zip(buffers, parts, strict=False):
            if buffer.is_contiguous():
                buffer.data.copy_(part.view_as(buffer))
            else:
                buffer.data = part.view_as(buffer).to(buffer.device, copy=True)
