"""Gives each part's owner its weights whole, in the dtype that the modules compute with."""

import math
import operator
from collections.abc import Sequence

import torch
from torch import nn

from stagecut.compiler.errors import StagecutError
from stagecut.compiler.model.axes import DATA
from stagecut.compiler.model.placement import Placement
from stagecut.runtime.generation.parts import Part
from stagecut.runtime.generation.users_code import UsersCode
from stagecut.runtime.job.agreement import any_rank, combine
from stagecut.runtime.job.mesh import Mesh
from stagecut.runtime.sharding.collectives import as_bytes, flat_bytes, sum_in_place
from stagecut.runtime.sharding.store import ParameterStore

Weights = dict[str, torch.Tensor]
#: Of a GPU's free memory. The rest is for the cache and the activations.
_WEIGHTS_SHARE = 0.5


def room_for_weights(device: torch.device) -> float:
    if device.type != "cuda":
        return math.inf
    unused = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return _WEIGHTS_SHARE * (torch.cuda.mem_get_info(device)[0] + unused)


def _checksum(weight: torch.Tensor) -> torch.Tensor:
    """The sums of the bits in each row and column. A copy would double the memory."""
    kind = {1: torch.int8, 2: torch.int16}.get(weight.element_size(), torch.int32)
    bits = flat_bytes(weight).view(kind)
    rows = bits.view(len(weight) if weight.ndim and weight.numel() else 1, bits.numel() and -1)
    return torch.cat([rows.sum(0, dtype=torch.int32), rows.sum(1, dtype=torch.int32)])


class PartWeights:
    """Lasts for one `generate`, and all ranks build it together, while the store is in a step.

    What ZeRO-3, the experts or a pass divided is gathered once, as far as there is room. The other parts are
    *streamed*: gathered for each call, for which every replica is needed.
    """

    def __init__(
        self,
        model: nn.Module,
        parts: Sequence[Part],
        own_place: int,
        placement: Placement,
        mesh: Mesh,
        store: ParameterStore,
        code: UsersCode,
    ) -> None:
        self._parts, self._place, self._placement, self._mesh = parts, own_place, placement, mesh
        self._shards = store.shards
        self._stage_group = mesh.spanning((DATA, *mesh.added_axes))
        self._divided = {
            name
            for name, layout in placement.layouts.items()
            if layout.shardings or layout.owner or (store.divides.weights and layout.zero_dim is not None)
        }
        #: The attributes that the model may have set on them, and may read.
        self._tags = {name: vars(model.get_parameter(name)) for name in self._divided}
        own = [part for part in parts if part.owner == own_place]
        self._kept: Weights = {
            name: model.get_parameter(name)
            for part in own
            for name in part.parameters
            if name not in self._divided
        }
        #: Only the user's code writes to weights.
        self._writers = code.everything() if self._divided else []
        self._checksums: dict[str, torch.Tensor] = {}
        self._streamed = self._without_room(own)
        for part in parts:
            if part not in self._streamed:
                self._kept |= self._gather(part)

    @property
    def streams(self) -> bool:
        return bool(self._streamed)

    def _without_room(self, own: list[Part]) -> dict[Part, int]:
        room, too_large = room_for_weights(self._mesh.device), set()
        for part in own:
            layouts = [self._placement.layouts[name] for name in part.parameters if name in self._divided]
            room -= sum(math.prod(each.shape) * each.compute_dtype.itemsize for each in layouts)
            if layouts and room < 0:
                too_large.add(part)
        flags = any_rank([part in too_large for part in self._parts], self._mesh.host_group)
        return {part: number for number, part in enumerate(self._parts) if flags[number]}

    def of(self, part: Part) -> Weights:
        """All ranks of a pipeline ask together. Only the owner gets any."""
        gathered = self._serve(part)[1] if part in self._streamed else {}
        if part.owner != self._place:
            return {}
        return {name: self._kept[name] if name in self._kept else gathered[name] for name in part.parameters}

    def keep(self, part: Part, name: str) -> torch.Tensor | None:
        """As `of`, for a weight that the glue has from now on, and may write to."""
        if (weight := self.of(part).get(name)) is not None:
            self._kept[name] = weight
        return weight

    def release(self, part: Part, weights: Weights) -> None:
        """After the owner's call."""
        if part in self._streamed:
            self._require_unchanged({name: each for name, each in weights.items() if name not in self._kept})

    def finish(self) -> None:
        self._require_unchanged(self._kept)

    def _require_unchanged(self, weights: Weights) -> None:
        """A write that has been taken back, as for sampling with averaged weights, is not lost."""
        for name in sorted(weights.keys() & self._checksums.keys()):
            if not _checksum(weights[name]).equal(self._checksums[name]):
                key = name.rpartition(".")[2]
                writer = max(self._writers, key=lambda each: (key in each.changes, key in each.journal.named))
                raise StagecutError(
                    f"The model wrote to its parameter {name} in generate ({writer.where({key})}), but "
                    "only to a gathered copy of it. Keep what changes in a buffer, or put the old values "
                    "back before generate returns."
                )

    def kept(self, name: str) -> torch.Tensor | None:
        return self._kept.get(name)

    def serve_until_all_finish(self) -> None:
        while self._streamed and self._serve(None)[0]:
            pass

    def _serve(self, wanted: Part | None) -> tuple[bool, Weights]:
        """Gathers what any replica asks for. Returns whether one did, and this one's weights."""
        own = set() if wanted is None else {self._streamed[wanted]}
        asked = combine(own, operator.or_, self._mesh.host_group)
        weights: Weights = {}
        for number in sorted(asked):
            gathered = self._gather(self._parts[number])
            weights = gathered if number in own else weights
        return bool(asked), weights

    def _gather(self, part: Part) -> Weights:
        mesh, holders = self._mesh, self._placement.holders
        names = [name for name in part.parameters if name in self._divided]
        # Only the first stage that has a tied weight answers for it.
        spans_stages = any(len(holders[name]) > 1 for name in names)
        if not (spans_stages or part.owner // mesh.width == mesh.stage):
            return {}
        wholes: Weights = {}
        for name in names:
            layout, shard = self._placement.layouts[name], self._shards.get(name)
            wholes[name] = whole = torch.zeros(layout.shape, dtype=layout.compute_dtype, device=mesh.device)
            for region, view in shard.owned_views(shard.parameter) if shard else ():
                whole[region.slices] = view
        if group := mesh.world_group if spans_stages else self._stage_group:
            sum_in_place([as_bytes(whole) for whole in wholes.values()], group)
        if part.owner != self._place:
            return {}
        for name in names:
            wholes[name] = nn.Parameter(wholes[name], requires_grad=False)
            vars(wholes[name]).update(self._tags[name])
            if self._writers:
                self._checksums[name] = _checksum(wholes[name])
        return wholes
