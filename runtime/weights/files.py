"""Finds the safetensors files of a checkpoint and reads regions from them."""

import json
import math
import re
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from stagecut.compiler.errors import StagecutError
from stagecut.runtime.sharding.regions import Region
from stagecut.runtime.weights.stored import Stored, with_span

SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
PICKLE_FIX = (
    "stagecut reads only safetensors, since loading a pickle can run code. If you trust the files, "
    "load them once yourself and save them again as safetensors."
)

_PICKLE_SUFFIXES = (".bin", ".pt", ".pth", ".ckpt")
_NUMBERED_FILE = re.compile(r"model-\d+-of-\d+\.safetensors")
_ELEMENTS_PER_READ = 1 << 21
_OPEN_FILES = 2
_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "C64": torch.complex64,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "BOOL": torch.bool,
}


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise StagecutError(f"{path} cannot be read: {error}. Copy or download it again.") from error
    if not isinstance(content, dict):
        raise StagecutError(f"{path} does not hold a JSON object. Copy or download it again.")
    return content


def indexed_files(index: Path) -> list[str]:
    """The names of the files that an index lists, all of them beside it."""
    files = read_json(index).get("weight_map")
    if not isinstance(files, dict) or not all(isinstance(name, str) for name in files.values()):
        raise StagecutError(f"{index} has no weight_map of file names. Copy or download it again.")
    names = sorted(set(files.values()))
    for name in names:
        if Path(name).is_absolute() or ".." in Path(name).parts:
            raise StagecutError(f"{index} lists {name!r}, which is outside its folder. Move that file in.")
    return names


def find_files(path: Path) -> list[Path]:
    """The files of the checkpoint at a path, chosen in `from_pretrained`'s order."""
    if not path.exists():
        raise StagecutError(f"weights={str(path)!r} does not exist. Give a folder, a file or a hub name.")
    if path.is_file():
        if path.suffix in _PICKLE_SUFFIXES:
            raise StagecutError(f"{path} is a pickle. {PICKLE_FIX}")
        return [path]
    if (path / SINGLE_FILE).exists():
        return [path / SINGLE_FILE]
    if (path / INDEX_FILE).exists():
        return [path / name for name in indexed_files(path / INDEX_FILE)]
    if files := sorted(path.glob("*.safetensors")):
        if any(_NUMBERED_FILE.fullmatch(file.name) for file in files):
            raise StagecutError(
                f"{path} has numbered weight files but no {INDEX_FILE}, so it was not written to the end. "
                "Save, copy or download it again."
            )
        return files
    if pickles := sorted(each.name for each in path.iterdir() if each.suffix in _PICKLE_SUFFIXES):
        raise StagecutError(f"{path} has only pickled weights ({pickles[0]}). {PICKLE_FIX}")
    raise StagecutError(f"{path} has no .safetensors file. Give the folder that `save_pretrained` wrote.")


class WeightFiles:
    """A checkpoint's tensors by key. Opening reads only headers; data is mapped, a few rows at a time."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.tensors: dict[str, Stored] = {}
        self._open: dict[Path, Any] = {}
        homes: dict[str, Path] = {}
        for file in find_files(path):
            handle = self._handle(file)
            for key in handle.keys():  # noqa: SIM118 (the handle is not iterable)
                if homes.setdefault(key, file) != file:
                    raise StagecutError(
                        f"{key} is in both {homes[key]} and {file}. Keep one checkpoint in a folder, "
                        "or give the path of one file."
                    )
                header = handle.get_slice(key)
                # Bytes and narrower floats all count as bytes: none fills a floating-point weight.
                dtype = _DTYPES.get(header.get_dtype(), torch.uint8)
                read = partial(self._read, file, key)
                self.tensors[key] = Stored(tuple(header.get_shape()), dtype, (key,), read)

    def close(self) -> None:
        self._open.clear()

    def _handle(self, file: Path) -> Any:
        handle = self._open.pop(file, None)
        if handle is None:
            try:
                handle = safe_open(file, framework="pt")
            except (OSError, SafetensorError) as error:
                raise StagecutError(
                    f"{file} is not a readable safetensors file: {error}. Copy or download it again."
                ) from error
        self._open[file] = handle
        if len(self._open) > _OPEN_FILES:
            del self._open[next(iter(self._open))]
        return handle

    def _read(self, file: Path, key: str, region: Region, out: torch.Tensor) -> None:
        handle = self._handle(file)
        if not region.sizes:
            out.copy_(handle.get_tensor(key))
            return
        data = handle.get_slice(key)
        step = max(1, _ELEMENTS_PER_READ // math.prod(region.sizes[1:]))
        for start in range(0, region.sizes[0], step):
            rows = min(step, region.sizes[0] - start)
            out[start : start + rows].copy_(
                data[with_span(region, 0, region.offsets[0] + start, rows).slices]
            )
