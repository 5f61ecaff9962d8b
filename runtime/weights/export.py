"""Gathers a split model on rank 0, one file's worth at a time, and writes it as safetensors."""

import json
import re
import shutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import save_file

from stagecut.compiler.errors import StagecutError
from stagecut.runtime.job.file_steps import gather_results
from stagecut.runtime.job.host_messages import receive, send
from stagecut.runtime.job.hypercube import children, parent, subtree
from stagecut.runtime.job.mesh import Mesh
from stagecut.runtime.sharding.regions import Region
from stagecut.runtime.weights.files import SINGLE_FILE

Tensors = dict[str, torch.Tensor]
#: The boxes of each tensor that this rank has to supply.
Parts = Mapping[str, Mapping[Region, torch.Tensor]]
#: By rank, the regions of each tensor that it supplies.
Regions = Sequence[Mapping[str, Sequence[Region]]]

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

    @property
    def index_file(self) -> str:
        return f"{self.single_file}.index.json"


def export(
    metas: Tensors, parts: Parts, make_format: Callable[[], Format], mesh: Mesh, folder: Path, file_bytes: int
) -> None:
    """Collective. `metas` has each tensor's whole shape and dtype. Only rank 0 touches the folder."""
    everywhere = partial(gather_results, mesh, f"Saving to {folder} failed.")
    regions = everywhere(
        lambda: {name: [each for each in boxes if each.numel] for name, boxes in parts.items()}
    )
    writer = _Writer(folder, make_format) if mesh.rank == 0 else None
    try:
        files = everywhere(lambda: writer and writer.begin(metas, regions, file_bytes))[0] or []
        for number, names in enumerate(files, 1):
            gathering = _Gathering(mesh)
            everywhere(partial(gathering.prepare, {name: metas[name] for name in names}, parts, regions))
            gathering.exchange()
            everywhere(partial(writer.write, gathering.whole, number, len(files)) if writer else lambda: None)
        everywhere(writer.publish if writer else lambda: None)
    finally:
        if writer:
            shutil.rmtree(writer.staging, ignore_errors=True)


class _Gathering:
    """One file's tensors on their way to rank 0, up the hypercube's tree so that it needs few sockets.

    Memory is taken before any rank waits for another.
    """

    def __init__(self, mesh: Mesh) -> None:
        self._mesh = mesh
        self.whole: Tensors = {}
        #: What this rank has or passes on, each with the child that it comes from, or else this rank.
        self._pieces: list[tuple[int, torch.Tensor]] = []
        self._places: list[torch.Tensor] = []

    def prepare(self, metas: Tensors, parts: Parts, regions: Regions) -> None:
        rank, size = self._mesh.rank, self._mesh.world_size
        senders = {owner: child for child in children(rank, size) for owner in subtree(child, size)}
        for name, meta in metas.items():
            if rank == 0:
                self.whole[name] = torch.empty_like(meta, device="cpu")
            boxes = [(owner, each) for owner in subtree(rank, size) for each in regions[owner].get(name, ())]
            for owner, region in boxes:
                if owner == 0:
                    self.whole[name][region.slices].copy_(parts[name][region])
                    continue
                if rank == 0:
                    self._places.append(self.whole[name][region.slices])
                    data = self._places[-1].contiguous()
                elif owner == rank:
                    data = parts[name][region].to("cpu", meta.dtype).contiguous()
                else:
                    data = torch.empty(region.sizes, dtype=meta.dtype, device="cpu")
                self._pieces.append((senders.get(owner, rank), data))

    def exchange(self) -> None:
        rank, group = self._mesh.rank, self._mesh.host_group
        if group is None:
            return
        arrivals = [None if peer == rank else receive(data, peer, group) for peer, data in self._pieces]
        departures = []
        for index, ((_, data), arrival) in enumerate(zip(self._pieces, arrivals, strict=True)):
            if arrival is not None:
                arrival.wait()
            if rank:
                departures.append(send(data, parent(rank), group))
            elif data is not self._places[index]:
                self._places[index].copy_(data)
        for departure in departures:
            departure.wait()
        self._pieces.clear()
        self._places.clear()


class _Writer:
    """Fills a folder inside the target, so that a failed save leaves an earlier one as it was."""

    def __init__(self, folder: Path, make_format: Callable[[], Format]) -> None:
        self._folder, self._make_format = folder, make_format
        self.staging = folder / _STAGING
        self._homes: dict[str, str] = {}
        self._bytes = 0

    def begin(self, metas: Tensors, regions: Regions, file_bytes: int) -> list[list[str]]:
        """Returns the names that go in each file."""
        self._format = self._make_format()
        files = _pack(self._format.groups, metas, file_bytes)
        for name in (name for names in files for name in names):
            held = sum(region.numel for each in regions for region in each.get(name, ()))
            if held != metas[name].numel():
                raise StagecutError(f"The ranks hold {held} of the {metas[name].numel()} values of {name}.")
        shutil.rmtree(self.staging, ignore_errors=True)
        self.staging.mkdir(parents=True)
        self._format.describe(self.staging)
        return files

    def write(self, tensors: Tensors, number: int, count: int) -> None:
        file = self._format.single_file
        if count > 1:
            file = f"{Path(file).stem}-{number:05}-of-{count:05}.safetensors"
        encoded = {key: tensor.contiguous() for key, tensor in self._format.encode(tensors).items()}
        save_file(encoded, self.staging / file, metadata={"format": "pt"})
        self._homes.update(dict.fromkeys(encoded, file))
        self._bytes += sum(tensor.nbytes for tensor in encoded.values())
        if number == count > 1:
            index = {"metadata": {"total_size": self._bytes}, "weight_map": self._homes}
            (self.staging / self._format.index_file).write_text(
                json.dumps(index, indent=2, sort_keys=True) + "\n"
            )

    def publish(self) -> None:
        """What a loader opens first goes first and comes last, so a kill never leaves a loadable mixture."""

        def is_entry(file: Path) -> bool:
            return file.name in (self._format.index_file, self._format.single_file)

        for file in sorted(self._folder.iterdir(), key=is_entry, reverse=True):
            if self._format.stale.fullmatch(file.name):
                file.unlink()
        for file in sorted(self.staging.iterdir(), key=is_entry):
            file.replace(self._folder / file.name)


def _pack(groups: Sequence[Sequence[str]], metas: Mapping[str, torch.Tensor], limit: int) -> list[list[str]]:
    files: list[list[str]] = [[]]
    used = 0
    for group in groups:
        size = sum(metas[name].nbytes for name in group)
        if files[-1] and used + size > limit:
            files.append([])
            used = 0
        files[-1].extend(group)
        used += size
    return files
