"""Weights into a pipeline at start-up, and out of it as a folder that other tools load."""

import os
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch
from torch import nn

from stagecut.adapter.export import folder_formats
from stagecut.adapter.initialise import initialisation
from stagecut.adapter.weights import open_checkpoint, outermost_pretrained
from stagecut.adapter.weights_hub import is_hub_name, locate, resolve_commit
from stagecut.compiler.errors import StagecutError
from stagecut.compiler.model.placement import ParameterInfo, Placement
from stagecut.runtime.job.agreement import AgreedError, gather_objects, on_all_ranks
from stagecut.runtime.job.mesh import Mesh
from stagecut.runtime.sharding.regions import Region
from stagecut.runtime.sharding.shard import Shard
from stagecut.runtime.weights.export import FILE_BYTES, export
from stagecut.runtime.weights.files import WeightFiles
from stagecut.runtime.weights.meta_model import MetaModel
from stagecut.runtime.weights.original import Original, follow_moves
from stagecut.runtime.weights.source import Checkpoint, ModelSource, listing


def agreed_commit(weights: object, revision: str | None, mesh: Mesh) -> str | None:
    """Collective. Only rank 0 asks the hub, so a branch that moves meanwhile cannot split the job."""

    def resolve() -> str | None:
        if is_hub_name(weights):
            return resolve_commit(str(weights), revision) if mesh.rank == 0 else None
        if revision is not None:
            raise StagecutError(
                f"revision={revision!r} is for a model on the hub, but weights={weights!r} names none. "
                "Give a hub name, or drop revision=."
            )
        return None

    return gather_objects(on_all_ranks(resolve, mesh.host_group), mesh.host_group)[0]


def open_source(
    model: nn.Module,
    parameters: Mapping[str, ParameterInfo],
    *,
    weights: str | os.PathLike[str] | None,
    seed: int | None,
    original: Original | None = None,
    commit: str | None = None,
) -> ModelSource | None:
    """Where the model's first values come from; None if it has them all and no others were asked for.

    It does not communicate. With `original`, a weight that a pass moved is also found by its former name.
    """
    if seed is not None and (isinstance(seed, bool) or not isinstance(seed, int)):
        raise StagecutError(f"seed={seed!r} is not valid. Use a whole number.")
    if weights is not None and (not isinstance(weights, str | os.PathLike) or weights == ""):
        given = "an empty name" if isinstance(weights, str) else f"a {type(weights).__name__}"
        raise StagecutError(f"weights= got {given}. Give a folder, a .safetensors file or a hub name.")
    empty = [name for name, tensor in [*model.named_parameters(), *model.named_buffers()] if tensor.is_meta]
    if weights is None and not empty:
        return None
    if weights is None and seed is None:
        raise StagecutError(
            f"{len(empty)} of the model's tensors are on the meta device: {listing(empty, 3)}. "
            "Pass weights= with a folder or hub name to load them, or seed= to initialise them."
        )

    checkpoint = None
    if weights is not None:
        checkpoint = _open_checkpoint(model, original, WeightFiles(locate(weights, commit)))
    return ModelSource(model, parameters, checkpoint, initialisation, seed)


def _open_checkpoint(model: nn.Module, original: Original | None, files: WeightFiles) -> Checkpoint:
    checkpoint = open_checkpoint(model, files)
    if original and (moves := original.moves(model)):
        return follow_moves(checkpoint, open_checkpoint(original.model, files), moves)
    return checkpoint


def warn_if_unloadable(model: nn.Module, changed: Sequence[str], folder: object) -> None:
    """`changed` names the tensors that passes added, removed or reshaped."""
    if changed and outermost_pretrained(model):
        warnings.warn(
            f"from_pretrained builds the model without your passes, so it will not restore what they changed "
            f"from {folder}: {listing(changed, 3)}. To load those, compile with the same passes and use "
            "weights=, or pipe.save and pipe.load.",
            stacklevel=3,
        )


def save_pretrained(
    model: nn.Module,
    shards: Mapping[str, Shard],
    placement: Placement,
    mesh: Mesh,
    folder: str | os.PathLike[str],
    *,
    file_bytes: int = FILE_BYTES,
) -> None:
    """Collective: rank 0 gathers and writes one file at a time, and a failure is raised on every rank."""
    aliases: dict[str, Sequence[str]] = {name: info.aliases for name, info in placement.parameters.items()}
    metas = {
        name: torch.empty(info.shape, dtype=info.dtype, device="meta")
        for name, info in placement.parameters.items()
    }
    parts = {name: dict(shard.owned_views(shard.parameter)) for name, shard in shards.items()}
    sites = MetaModel(model).sites
    for name, buffer in model.named_buffers(remove_duplicate=False):
        if sites[name].persistent:
            if buffer.layout != torch.strided:
                raise AgreedError(
                    f"{name} is a sparse buffer, which safetensors cannot hold. Register it with "
                    "persistent=False, or use pipe.save."
                )
            aliases[name], metas[name] = (
                (name,),
                torch.empty(buffer.shape, dtype=buffer.dtype, device="meta"),
            )
            stage = placement.buffer_stages.get(name, 0)
            if mesh.rank == mesh.first_rank_of(stage, placement.first_replica_of(name)):
                parts[name] = {Region.whole(tuple(buffer.shape)): buffer.detach()}
    for subfolder, make_format in folder_formats(model, metas, aliases).items():
        export(metas, parts, make_format, mesh, Path(folder, subfolder).expanduser(), file_bytes)
    if placement.extra_state_stages and mesh.rank == 0:
        modules = listing([path or "the model" for path in placement.extra_state_stages], 3)
        warnings.warn(
            f"{folder} lacks what get_extra_state() returns for {modules}. pipe.save keeps that.",
            stacklevel=3,
        )
