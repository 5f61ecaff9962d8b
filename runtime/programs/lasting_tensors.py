"""Gives every stage the buffers and tensor attributes that another one has written to, as a step ends.

The training loop may read them on any rank, and a later step may use them on another stage.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import nn

from stagecut.compiler.errors import StagecutError
from stagecut.compiler.graph.nodes import join_path
from stagecut.compiler.graph.primitives import set_carry
from stagecut.compiler.graph.state_names import outside_name
from stagecut.compiler.private.modules import BUFFERS, buffers_of, non_persistent_of
from stagecut.compiler.private.tensors import has_values, version_of
from stagecut.runtime.job.agreement import combine
from stagecut.runtime.job.mesh import Mesh
from stagecut.runtime.sharding.collectives import broadcast

#: A longer list or dict is a log.
_SMALL = 64
#: A module's path, its attribute, and the key in that if it is a list or a dict.
Place = tuple[str, str, int | str | None]


class _Write(NamedTuple):
    place: Place
    shape: torch.Size
    dtype: torch.dtype
    #: It is another tensor than before the step, or a buffer that is None now.
    is_new: bool = False
    is_gone: bool = False
    #: None for what is no buffer.
    is_persistent: bool | None = None


def tensors_of(modules: Mapping[str, nn.Module]) -> dict[Place, torch.Tensor]:
    """Those with values, other than parameters."""
    found: dict[Place, Any] = {}
    for path, module in modules.items():
        found |= {(path, key, None): each for key, each in buffers_of(module).items()}
        for key, value in vars(module).items():
            if type(value) is torch.Tensor:
                found[path, key, None] = value
            elif type(value) in (list, dict) and 0 < len(value) <= _SMALL and key != BUFFERS:
                items = value.items() if type(value) is dict else enumerate(value)
                found |= {(path, key, at): each for at, each in items if isinstance(at, int | str)}
    return {place: each for place, each in found.items() if _is_plain(each)}


def _is_plain(value: Any) -> bool:
    return has_values(value) and not isinstance(value, nn.Parameter)


class WrittenTensors:
    """Make it before a step, on all ranks or on none."""

    def __init__(
        self,
        modules: Mapping[str, nn.Module],
        mesh: Mesh,
        lasting: Mapping[Place, torch.Size],
        foreseen: Collection[str],
        by_value: Collection[str],
        outside: Iterable[torch.Tensor],
    ) -> None:
        """`lasting` has the shapes of those that the model began with.

        No version may show the writes to the `foreseen` ones, or to the attributes in `by_value`. `outside`
        has the other tensors that the graph writes to.
        """
        self._modules, self._mesh, self._lasting, self._foreseen = modules, mesh, lasting, foreseen
        self._before = tensors_of(modules)
        known = set(map(id, self._before.values()))
        others = {id(each): each for each in outside if id(each) not in known and _is_plain(each)}
        self._outside: dict[Place, torch.Tensor] = {
            ("", "a tensor outside the model", place): each for place, each in enumerate(others.values())
        }
        self._before |= self._outside
        self._versions = {place: version_of(each) for place, each in self._before.items()}
        self._copies = {place: each.clone() for place, each in self._before.items() if place[1] in by_value}

    def _writes(self) -> Iterator[tuple[_Write, torch.Tensor]]:
        now = tensors_of(self._modules) | self._outside
        for place, tensor in now.items():
            (path, key, item), is_new = place, tensor is not self._before.get(place)
            module = self._modules[path]
            is_buffer = key in buffers_of(module)
            # Any other that is set anew has an activation, which stays on its stage.
            if is_new and not (
                is_buffer or (self._lasting.get(place) == tensor.shape and type(item) is not int)
            ):
                continue
            if is_new or self._is_written(place, tensor):
                is_persistent = key not in non_persistent_of(module) if is_buffer else None
                yield _Write(place, tensor.shape, tensor.dtype, is_new, False, is_persistent), tensor
        for place in self._before.keys() - now.keys():
            if buffers_of(self._modules[place[0]]).get(place[1], self) is None:
                empty = self._before[place].new_empty(0)
                yield _Write(place, empty.shape, empty.dtype, is_gone=True), empty

    def _is_written(self, place: Place, tensor: torch.Tensor) -> bool:
        names = join_path(*place[:2]), outside_name(tensor)
        if version_of(tensor) != self._versions[place] or any(each in self._foreseen for each in names):
            return True
        old = self._copies.get(place)
        return old is not None and not (old.shape == tensor.shape and torch.allclose(old, tensor, 0, 0, True))

    def share(self) -> None:
        """Collective. After the lists of names, it sends one message for each stage and dtype."""
        mesh, own = self._mesh, dict(self._writes())
        for write, tensor in own.items():
            if write.is_new:
                set_carry(tensor, None)  # Every stage gets it, so it is an attribute like any other.
        # Between hosts, so that nobody waits for a GPU. Replicas mostly have the same list.
        lists = combine({tuple(own): frozenset({mesh.rank})} if own else {}, _merged, mesh.host_group)
        by_rank = {rank: writes for writes, ranks in lists.items() for rank in ranks}
        by_stage = [by_rank.get(mesh.rank_of(stage), ()) for stage in range(mesh.stages)]
        groups: dict[tuple[int, torch.dtype], list[_Write]] = defaultdict(list)
        writers: dict[Place, int] = {}
        for stage, write in ((stage, each) for stage, writes in enumerate(by_stage) for each in writes):
            groups[stage, write.dtype].append(write)
            is_assigned = write.is_new and write.is_persistent is None  # The last stage's then stays.
            if writers.setdefault(write.place, stage) != stage and not is_assigned:
                first, name = writers[write.place], join_path(*write.place[:2])
                raise StagecutError(
                    f"Stages {first} and {stage} have each written to their own copy of {name}. Give "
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
        (path, key, item), old = write.place, self._before.get(write.place)
        module = self._modules[path]
        if write.is_gone:
            buffers_of(module)[key] = None
        elif write.is_new and write.is_persistent is None:
            table: Any = vars(module) if item is None else vars(module)[key]
            table[key if item is None else item] = values.to(
                values.device if old is None else old.device, copy=True
            )
        elif write.is_new:
            buffers_of(module)[key] = values.clone()
            non_persistent_of(module).update(() if write.is_persistent else (key,))
        elif old is not None and (old.shape, old.dtype) == (write.shape, write.dtype) and old.is_contiguous():
            old.data.copy_(values)
        elif old is not None:
            old.data = values.to(old.device, copy=True)


def _merged(ours: dict[Any, frozenset[int]], theirs: dict[Any, frozenset[int]]) -> dict[Any, frozenset[int]]:
    return ours | {key: ranks | ours.get(key, frozenset()) for key, ranks in theirs.items()}
