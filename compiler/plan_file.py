"""Reads a plan that was written out, and tells which of its fields were edited since."""

import json
import os
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from stagecut.compiler.errors import StagecutError, near_matches

PLAN_VERSION = 1
#: The file in a checkpoint's folder that holds its plan, and points at its data.
CHECKPOINT_MANIFEST = "stagecut-checkpoint.json"
#: The options that a plan was made for. They come from the `Target`, never from the file.
JOB_FIELDS = ("world_size", "microbatches", "zero", "precision", "optimizer", "offload_optimizer", "device")
PLACING_FIELDS = ("groups.piece", "groups.stage", "stages.modules")
_EDITABLE = (*PLACING_FIELDS, "stages.pieces", "stages.recomputed", "schedule")
_MAX_FILE_BYTES = 64 << 20
#: The type of each field that is read, or of its items if it is a list in a list.
_REQUIRED = {"model": str, "schedule": str, "groups.path": str, "groups.piece": int, "stages.pieces": [int]}
_OPTIONAL = {
    "mesh": dict,
    "modes": [str],
    "groups.stage": int,
    "stages.modules": [str],
    "stages.recomputed": [str],
    "stages.offloaded": [str],
}


@dataclass(frozen=True, eq=False)
class SavedPlan:
    #: What to call it in a message.
    source: str
    #: Top-level values, and under names like "groups.stage" the list of every group's or stage's value.
    #: Empty for a checkpoint that recorded no choices.
    fields: Mapping[str, Any] = field(repr=False)
    edited: frozenset[str] = frozenset()
    #: A checkpoint's plan gives way to other options, where a file's refuses them.
    is_checkpoint: bool = False


def checksums(plan: Mapping[str, Any]) -> dict[str, str]:
    return {name: _checksum(value) for name, value in _fields(plan).items()}


def _fields(plan: Mapping[str, Any]) -> dict[str, Any]:
    fields = {name: value for name, value in plan.items() if name not in ("stages", "groups", "checksums")}
    for table in ("stages", "groups"):
        for key in dict.fromkeys(key for row in plan[table] for key in row):
            fields[f"{table}.{key}"] = [row.get(key) for row in plan[table]]
    return fields


def _checksum(value: Any) -> str:
    # Other programs write numbers in their own way, as in 1 for 1.0.
    plain = json.loads(
        json.dumps(value), parse_int=float, parse_float=lambda text: float(f"{float(text):.12g}")
    )
    return f"{zlib.crc32(json.dumps(plain, sort_keys=True).encode()):08x}"


def read_plan(plan: object) -> SavedPlan:
    if isinstance(plan, SavedPlan):
        return plan
    if isinstance(plan, Mapping):
        try:
            return _checked("the given plan", json.loads(json.dumps(dict(plan))))
        except (TypeError, ValueError) as error:
            raise _damaged("the given plan", str(error)) from error
    if not isinstance(plan, str | os.PathLike):
        raise StagecutError(
            f"plan= is a {type(plan).__name__}. Give what plan.to_dict() returns, the path of that as JSON, "
            "or a checkpoint's folder."
        )
    path = Path(plan)
    if not os.path.isdir(path):
        return _checked(str(path), _read_json(path))
    if not (path / CHECKPOINT_MANIFEST).is_file():
        raise StagecutError(f"plan= names the folder {path}, which holds no checkpoint. Give one that does.")
    source, manifest = f"the checkpoint in {path}", _read_json(path / CHECKPOINT_MANIFEST)
    if not isinstance(manifest, dict) or "choices" not in manifest:
        raise _damaged(source, "its manifest has no choices")
    fields = _checked(source, manifest["choices"]).fields if manifest["choices"] else {}
    return SavedPlan(source, fields, is_checkpoint=True)


def _read_json(path: Path) -> Any:
    try:
        with path.open("rb") as file:
            content = file.read(_MAX_FILE_BYTES + 1)
        if len(content) > _MAX_FILE_BYTES:
            raise _damaged(str(path), f"it is larger than {_MAX_FILE_BYTES >> 20} MiB")
        # Given bytes, json finds the encoding and drops a byte-order mark.
        return json.loads(content)
    except OSError as error:
        raise StagecutError(f"The plan {path} cannot be read: {error.strerror}. Check the path.") from error
    except (ValueError, RecursionError) as error:
        raise _damaged(str(path), f"it is not JSON ({error})") from error


def _damaged(source: str, fault: str) -> StagecutError:
    return StagecutError(f"Cannot use {source} as a plan: {fault}. Mend it, or write the plan out again.")


def _checked(source: str, plan: Any) -> SavedPlan:
    if not isinstance(plan, dict) or type(plan.get("version")) is not int or plan["version"] < 1:
        raise _damaged(source, 'it has no "version" number')
    if plan["version"] > PLAN_VERSION:
        raise StagecutError(
            f"Cannot use {source}: it has version {plan['version']}, and this stagecut reads plans up to "
            f"version {PLAN_VERSION}. Upgrade stagecut."
        )
    for table in ("stages", "groups"):
        if not plan.get(table) or not _is_a(plan[table], [dict]):
            raise _damaged(source, f'"{table}" is not a list of objects')
    fields = _fields(plan)
    for name, kind in (_REQUIRED | _OPTIONAL).items():
        if name in fields or name in _REQUIRED:
            values = fields.get(name, [None]) if "." in name else [fields.get(name)]
            for row, value in enumerate(values):
                if not _is_a(value, kind):
                    raise _damaged(source, f"{name.replace('.', f'[{row}].')} is {json.dumps(value)}")
    written = plan.get("checksums")
    if written is None:
        return SavedPlan(source, fields, frozenset(fields).intersection(_EDITABLE))
    if not isinstance(written, dict):
        raise _damaged(source, '"checksums" is not an object')
    edited = [name for name, value in fields.items() if written.get(name) != _checksum(value)]
    for name in edited:
        if name not in written:
            hint = near_matches(name, written, 2)[:-1]
            raise _damaged(source, f"{name} has lost its checksum, or is not a field of a plan. {hint}")
        if name not in (*_EDITABLE, *JOB_FIELDS):
            raise StagecutError(
                f"In {source}, {name} was edited, but it only reports. Undo that. The fields that can be "
                f"edited are {', '.join(_EDITABLE)}."
            )
    return SavedPlan(source, fields, frozenset(edited))


def _is_a(value: Any, kind: Any) -> bool:
    if isinstance(kind, list):
        return type(value) is list and all(type(each) is kind[0] for each in value)
    return type(value) is kind
