"""A model's weights and persistent buffers, under their original names."""

import warnings
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from stagecut.compiler.errors import StagecutError
from stagecut.compiler.model.placement import Placement
from stagecut.compiler.private.modules import non_persistent_of
from stagecut.runtime.checkpoint.codec import pack_sparse
from stagecut.runtime.checkpoint.parts import Part
from stagecut.runtime.job.mesh import Mesh
from stagecut.runtime.sharding.shard import Shard

_FAULTS_SHOWN = 3


@dataclass(frozen=True)
class TrainingState:
    """What one rank holds of a model in training."""

    model: nn.Module
    shards: Mapping[str, Shard]
    placement: Placement
    mesh: Mesh
    #: What the planner chose, as JSON. `read_choices` returns it.
    choices: dict[str, Any] = field(default_factory=dict)


def weight_key(name: str) -> str:
    return f"model/{name}"


def weights_to_write(state: TrainingState) -> list[Part]:
    shards = state.shards.items()
    return [part for name, shard in shards for part in Part.owned(weight_key(name), shard.parameter, shard)]


def buffers_to_write(state: TrainingState) -> dict[str, Part]:
    """This replica's copy of the buffers that count on this rank's stage."""
    mesh = state.mesh
    return {
        name: Part.shared(f"buffer/{name}", buffer if buffer.layout == torch.strided else pack_sparse(buffer))
        for name, buffer in _persistent_buffers(state).items()
        if state.placement.buffer_stages[name] in mesh.local_stages and mesh.rank % mesh.width == 0
    }


def describe_model(state: TrainingState, buffer_keys: Sequence[Mapping[str, str]]) -> dict[str, Any]:
    """`buffer_keys` has, for each rank, the keys of its `buffers_to_write`."""
    buffers = {}
    for name in dict(state.model.named_buffers()):
        path, _, key = name.rpartition(".")
        is_persistent = key not in non_persistent_of(state.model.get_submodule(path))
        if is_persistent and name not in state.placement.buffer_stages:
            warnings.warn(
                f"The checkpoint leaves out the buffer {name}, which forward made and a new model lacks. "
                "Make it in __init__, or register it with persistent=False if it is a cache.",
                stacklevel=2,
            )
    for name in _persistent_buffers(state):
        by_replica = [keys[name] for keys in buffer_keys if name in keys]
        buffers[name] = {"by_replica": by_replica, "default": by_replica[first_user(name, state)]}
    return {"shapes": _shapes(state), "buffers": buffers}


def parts_to_load(
    state: TrainingState, saved: dict[str, Any], same_replicas: bool, base: Collection[str]
) -> list[Part]:
    """Every buffer of this rank, and every weight but those of `base`. Refuses another model's checkpoint.

    A sparse buffer is stored packed, and cannot be read in place.
    """
    _require_same_shapes(saved["shapes"], _shapes(state))
    shards = [(name, shard) for name, shard in state.shards.items() if name not in base]
    parts = [part for name, shard in shards for part in Part.held(weight_key(name), shard.parameter, shard)]
    for name, buffer in _persistent_buffers(state).items():
        entry = saved["buffers"][name]
        key = entry["by_replica"][state.mesh.data_rank] if same_replicas else entry["default"]
        parts.append(Part.whole(key, buffer))
    return parts


def _persistent_buffers(state: TrainingState) -> dict[str, torch.Tensor]:
    buffers = {}
    for name in state.placement.buffer_stages:
        path, _, attribute = name.rpartition(".")
        module = state.model.get_submodule(path)
        buffer = getattr(module, attribute)
        if buffer is not None and attribute not in non_persistent_of(module):
            buffers[name] = buffer
    return buffers


def first_user(name: str, state: TrainingState) -> int:
    return 0 if state.mesh.alone else state.placement.first_replica_of(name)


def _shapes(state: TrainingState) -> dict[str, list[int]]:
    shapes = {f"parameter {name}": list(info.shape) for name, info in state.placement.parameters.items()}
    for name, buffer in _persistent_buffers(state).items():
        shapes[f"{'' if buffer.layout == torch.strided else 'sparse '}buffer {name}"] = list(buffer.shape)
    return shapes


def _require_same_shapes(saved: Mapping[str, list[int]], live: Mapping[str, list[int]]) -> None:
    faults = [f"{what} is in the checkpoint but not in the model" for what in saved if what not in live]
    for what, shape in live.items():
        if what not in saved:
            faults.append(f"{what} is in the model but not in the checkpoint")
        elif saved[what] != shape:
            faults.append(f"{what} was saved with shape {tuple(saved[what])} and has {tuple(shape)} here")
    if faults:
        more = f"; and {len(faults) - _FAULTS_SHOWN} more" if len(faults) > _FAULTS_SHOWN else ""
        raise StagecutError(
            f"The checkpoint is of another model: {'; '.join(faults[:_FAULTS_SHOWN])}{more}. "
            "Build the model as the saved run did."
        )
