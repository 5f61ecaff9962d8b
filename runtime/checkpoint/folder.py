"""A checkpoint's folder: a manifest that points at one finished data folder.

A save fills a new data folder and then replaces the manifest, which is the only step that changes
what a load sees.
"""

import contextlib
import errno
import hashlib
import json
import os
import re
import uuid
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from stagecut.compiler.errors import StagecutError
from stagecut.compiler.plan_file import CHECKPOINT_MANIFEST

VERSION = 2
INDEX = "index.json"
_NEXT_MANIFEST = "next-manifest.json"
_DATA_FOLDER = re.compile(r"stagecut-[0-9a-f]{32}")
_DATA_FILE = re.compile(rf"rank-\d+\.bin|{re.escape(INDEX)}|{re.escape(_NEXT_MANIFEST)}")


@dataclass(frozen=True)
class Manifest:
    data: Path
    index_checksum: str
    choices: dict[str, Any]


class DamagedCheckpoint(StagecutError):
    #: The file, and what is wrong with it.
    damage: str


def damaged(path: Path, fault: str) -> DamagedCheckpoint:
    damage = f"{path} {fault}"
    error = DamagedCheckpoint(f"The checkpoint is damaged: {damage}. Restore it or load an earlier one.")
    error.damage = damage
    return error


def rank_file(data: Path, rank: int) -> Path:
    return data / f"rank-{rank:d}.bin"


def read_choices(folder: str | os.PathLike[str]) -> dict[str, Any]:
    """What the planner had chosen for the run that saved the checkpoint. Does not communicate."""
    return read_manifest(Path(folder)).choices


def read_manifest(folder: Path) -> Manifest:
    path = folder / CHECKPOINT_MANIFEST
    if not path.is_file():
        raise StagecutError(
            f"{folder} holds no checkpoint: {path.name} is missing. Pass a folder that save() has written."
        )
    try:
        fields = json.loads(path.read_bytes())
        if fields["version"] > VERSION:
            raise StagecutError(
                f"The checkpoint in {folder} has format version {fields['version']}, and this stagecut "
                f"reads up to version {VERSION}. Upgrade stagecut."
            )
        if fields.pop("checksum") != _checksum(fields) or not _DATA_FOLDER.fullmatch(fields["data"]):
            raise damaged(path, "does not match its checksum")
        return Manifest(folder / fields["data"], fields["index_checksum"], fields["choices"])
    except (ValueError, KeyError, TypeError) as error:
        raise damaged(path, "is not a valid manifest") from error


def read_index(manifest: Manifest) -> dict[str, Any]:
    path = manifest.data / INDEX
    if not path.is_file():
        raise damaged(path, "is missing")
    content = path.read_bytes()
    if hashlib.sha256(content).hexdigest() != manifest.index_checksum:
        raise damaged(path, "does not match its checksum")
    return json.loads(content)


def new_data_folder(folder: Path) -> str:
    folder.mkdir(parents=True, exist_ok=True)
    remove_unused(folder)
    name = f"stagecut-{uuid.uuid4().hex}"
    (folder / name).mkdir()
    return name


def commit(data: Path, index: dict[str, Any], choices: dict[str, Any]) -> None:
    """Makes a data folder, whose rank files are on disk, its parent's checkpoint."""
    content = json.dumps(index, separators=(",", ":")).encode()
    fields = {
        "version": VERSION,
        "data": data.name,
        "index_checksum": hashlib.sha256(content).hexdigest(),
        # As a reader will see them, so that both compute one checksum.
        "choices": json.loads(json.dumps(choices)),
    }
    _write_durably(data / INDEX, content)
    manifest = json.dumps({**fields, "checksum": _checksum(fields)}, indent=2) + "\n"
    _write_durably(data / _NEXT_MANIFEST, manifest.encode())
    _sync_folder(data)
    _sync_folder(data.parent)
    os.replace(data / _NEXT_MANIFEST, data.parent / CHECKPOINT_MANIFEST)
    _sync_folder(data.parent)


def remove_unused(folder: Path) -> None:
    """Deletes what earlier and unfinished saves wrote. Whatever cannot be deleted only takes space."""
    try:
        current = read_manifest(folder).data if (folder / CHECKPOINT_MANIFEST).exists() else None
        candidates = [path for path in folder.iterdir() if _DATA_FOLDER.fullmatch(path.name)]
    except (StagecutError, OSError):
        return
    for data in candidates:
        if data == current or data.is_symlink():
            continue
        with contextlib.suppress(OSError):
            for path in data.iterdir():
                if _DATA_FILE.fullmatch(path.name):
                    path.unlink()
            data.rmdir()


def _checksum(fields: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(fields, sort_keys=True).encode()).hexdigest()


def _write_durably(path: Path, content: bytes) -> None:
    with path.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())


def _sync_folder(folder: Path) -> None:
    if os.name != "posix":
        return
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        # Some network and FUSE file systems cannot sync a folder.
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):
            raise
    finally:
        os.close(descriptor)
