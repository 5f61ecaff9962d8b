"""Gathers a split model on rank 0, one file's worth at a time, and writes it as safetensors."""

import json
import re
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from safetensors.torch import save_file

from stagecut.compiler.errors import StagecutError
from stagecut.runtime.mesh import Mesh
from stagecut.runtime.sharding.shard import Region
from stagecut.runtime.weights.files import INDEX_FILE, SINGLE_FILE

T = TypeVar("T")
Tensors = dict[str, torch.Tensor]
#: This rank's share of each tensor that it has to supply.
Parts = Mapping[str, tuple[Region, torch.Tensor]]

FILE_BYTES = 1 << 30
WEIGHT_FILES = re.compile(r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?")
_STAGING = ".stagecut-partial"


@dataclass(frozen=True)
class Format:
    """What a folder of weights looks like."""

    #: The model's names to save. The names of one group go in one file.
    groups: Sequence[Sequence[str]]
    #: Turns whole groups into the file's keys and tensors.
    encode: Callable[[Tensors], Tensors] = dict
    #: Writes whatever else belongs in the folder.
    describe: Callable[[Path], object] = lambda folder: None
    single_file: str = SINGLE_FILE
    #: The files of an earlier save that a loader would mix with this one's.
    stale: re.Pattern[str] = WEIGHT_FILES


def export(
    blanks: Mapping[str, torch.Tensor],
    parts: Parts,
    layout: Callable[[], Format],
    mesh: Mesh,
    folder: Path,
    file_bytes: int,
) -> None:
    """Collective. `blanks` has each tensor's whole shape and dtype. Only rank 0 touches the folder."""
    job = _Job(mesh, folder)
    staging = folder / _STAGING
    regions = job.gather({name: region for name, (region, _) in parts.items() if region.numel})
    try:
        with job.together():
            form = layout()
            files = _pack(form.groups, blanks, file_bytes)
            _check_cover([name for names in files for name in names], blanks, regions)
            if mesh.rank == 0:
                shutil.rmtree(staging, ignore_errors=True)
                staging.mkdir(parents=True)
                form.describe(staging)

        homes: dict[str, str] = {}
        size = 0
        for number, names in enumerate(files, 1):
            tensors = job.collect({name: blanks[name] for name in names}, parts, regions)
            with job.together():
                if mesh.rank == 0:
                    file = (
                        f"model-{number:05}-of-{len(files):05}.safetensors"
                        if len(files) > 1
                        else form.single_file
                    )
                    tensors = {key: tensor.contiguous() for key, tensor in form.encode(tensors).items()}
                    save_file(tensors, staging / file, metadata={"format": "pt"})
                    homes.update(dict.fromkeys(tensors, file))
                    size += sum(tensor.nbytes for tensor in tensors.values())
            del tensors

        with job.together():
            if mesh.rank == 0:
                if len(files) > 1:
                    index = {"metadata": {"total_size": size}, "weight_map": homes}
                    (staging / INDEX_FILE).write_text(json.dumps(index, indent=2, sort_keys=True) + "\n")
                _publish(staging, folder, form)
    finally:
        if mesh.rank == 0:
            shutil.rmtree(staging, ignore_errors=True)


class _Job:
    def __init__(self, mesh: Mesh, folder: Path) -> None:
        self._mesh, self._folder = mesh, folder

    def gather(self, value: T) -> list[T]:
        values: list[Any] = [value] * self._mesh.world_size
        if not self._mesh.alone:
            dist.all_gather_object(values, value, group=self._mesh.host_group)
        return values

    @contextmanager
    def together(self) -> Iterator[None]:
        """Runs code that does not communicate, and raises on every rank if it failed on any."""
        failure = None
        try:
            yield
        except Exception as error:
            failure = error
        for rank, report in enumerate(self.gather(failure and f"{type(failure).__name__}: {failure}")):
            if report:
                raise StagecutError(
                    f"Saving to {self._folder} failed on rank {rank}: {report}. Remove the cause, or save elsewhere."
                ) from failure

    def collect(self, blanks: Tensors, parts: Parts, regions: Sequence[Mapping[str, Region]]) -> Tensors:
        """Whole tensors on rank 0 and none elsewhere. All memory is taken before any rank waits for another."""
        rank, group = self._mesh.rank, self._mesh.host_group
        whole: Tensors = {}
        transfers: list[tuple[int, torch.Tensor, torch.Tensor]] = []
        with self.together():
            for name, blank in blanks.items():
                if rank == 0:
                    whole[name] = torch.empty_like(blank, device="cpu")
                for owner, region in (
                    (owner, held[name]) for owner, held in enumerate(regions) if name in held
                ):
                    if rank == owner == 0:
                        whole[name][region.slices].copy_(parts[name][1])
                    elif rank == 0:
                        place = whole[name][region.slices]
                        transfers.append((owner, place.contiguous(), place))
                    elif rank == owner:
                        data = parts[name][1].to("cpu", blank.dtype).contiguous()
                        transfers.append((0, data, data))
        for peer, data, place in transfers:
            (dist.recv if rank == 0 else dist.send)(data.reshape(-1).view(torch.uint8), peer, group=group)
            if data is not place:
                place.copy_(data)
        return whole


def _pack(groups: Sequence[Sequence[str]], blanks: Mapping[str, torch.Tensor], limit: int) -> list[list[str]]:
    files: list[list[str]] = [[]]
    used = 0
    for group in groups:
        size = sum(blanks[name].nbytes for name in group)
        if files[-1] and used + size > limit:
            files.append([])
            used = 0
        files[-1].extend(group)
        used += size
    return files


def _check_cover(
    names: Sequence[str], blanks: Mapping[str, torch.Tensor], regions: Sequence[Mapping[str, Region]]
) -> None:
    for name in names:
        supplied = sum(held[name].numel for held in regions if name in held)
        if supplied != blanks[name].numel():
            raise StagecutError(f"the ranks hold {supplied} of the {blanks[name].numel()} values of {name}")


def _publish(staging: Path, folder: Path, form: Format) -> None:
    """What a loader opens first goes first and comes last, so a kill never leaves a loadable mixture."""

    def is_entry(file: Path) -> bool:
        return file.name in (INDEX_FILE, form.single_file)

    for file in sorted(folder.iterdir(), key=is_entry, reverse=True):
        if form.stale.fullmatch(file.name):
            file.unlink()
    for file in sorted(staging.iterdir(), key=is_entry):
        file.replace(folder / file.name)
