"""Python values as JSON and back, with their types kept and no pickle."""

import base64
import json
import math
from collections import Counter, OrderedDict
from typing import Any

import numpy as np
import torch
from torch.distributed.tensor import DTensor

from stagecut.compiler.errors import StagecutError
from stagecut.runtime.sharding.collectives import flat_bytes

_SEQUENCES: dict[str, Any] = {kind.__name__: kind for kind in (tuple, set, frozenset, torch.Size)}
_MAPPINGS: dict[str, Any] = {kind.__name__: kind for kind in (dict, OrderedDict, Counter)}
DTYPES = {str(dtype): dtype for dtype in vars(torch).values() if isinstance(dtype, torch.dtype)}


def bytes_of(tensor: torch.Tensor) -> memoryview:
    return flat_bytes(tensor.detach().cpu()).numpy().data


def encode(value: Any, where: str) -> Any:
    """Plain JSON, in which every object is `{type: content}`. `where` names the value in errors."""
    kind = type(value)
    if value is None or kind in (bool, int, str):
        return value
    if kind is float:
        return value if math.isfinite(value) else {"float": str(value)}
    if kind is bytes:
        return {"bytes": _to_text(value)}
    if kind is list or kind in _SEQUENCES.values():
        items = [encode(item, f"{where}[{index}]") for index, item in enumerate(value)]
        return items if kind is list else {kind.__name__: items}
    if kind in _MAPPINGS.values():
        pairs = [[encode(key, where), encode(item, f"{where}[{key!r}]")] for key, item in value.items()]
        return {kind.__name__: pairs}
    if isinstance(value, torch.Tensor) and not isinstance(value, DTensor) and value.layout == torch.strided:
        return {"tensor": [str(value.dtype), list(value.shape), _to_text(bytes_of(value))]}
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufc":
        tag = "array" if isinstance(value, np.ndarray) else "number"
        return {tag: [value.dtype.str, list(value.shape), _to_text(value.tobytes())]}
    raise StagecutError(
        f"{where} is a {kind.__name__}, which a checkpoint cannot hold. Use numbers, strings, bytes, None, "
        "dense unsharded tensors, numeric arrays, and lists, tuples, sets and dicts of those. "
        "For an object, pass its state_dict()."
    )


def decode(encoded: Any) -> Any:
    if isinstance(encoded, list):
        return [decode(item) for item in encoded]
    if not isinstance(encoded, dict):
        return encoded
    ((tag, content),) = encoded.items()
    if tag in _SEQUENCES:
        return _SEQUENCES[tag](decode(content))
    if tag in _MAPPINGS:
        return _MAPPINGS[tag](dict(decode(content)))
    if tag == "float":
        return float(content)
    if tag == "bytes":
        return base64.b64decode(content)
    dtype, shape, text = content
    data = bytearray(base64.b64decode(text))
    if tag == "tensor":
        if not data:
            return torch.empty(shape, dtype=DTYPES[dtype])
        return torch.frombuffer(data, dtype=DTYPES[dtype]).view(shape).clone()
    array = np.frombuffer(data, dtype=dtype).reshape(shape)
    return array if tag == "array" else array[()]


def pack(value: Any, where: str) -> torch.Tensor:
    """The value as a tensor of bytes, to be stored like any other tensor."""
    return torch.frombuffer(bytearray(json.dumps(encode(value, where)).encode()), dtype=torch.uint8)


def unpack(packed: torch.Tensor) -> Any:
    return decode(json.loads(bytes(bytes_of(packed))))


def pack_sparse(tensor: torch.Tensor) -> torch.Tensor:
    entries = tensor.detach().to_sparse_coo().coalesce()
    return pack((entries.indices(), entries.values()), "a sparse buffer")


def unpack_sparse(packed: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    indices, values = unpack(packed)
    entries = torch.sparse_coo_tensor(indices, values, like.shape, check_invariants=True, is_coalesced=True)
    in_blocks = like.layout in (torch.sparse_bsr, torch.sparse_bsc)
    blocks = like.values().shape[1:3] if in_blocks else None
    return entries.to(like.device, like.dtype).to_sparse(layout=like.layout, blocksize=blocks)


def _to_text(data: bytes | memoryview) -> str:
    return base64.b64encode(data).decode()
