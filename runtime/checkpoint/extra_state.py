"""What modules return from `get_extra_state()`. It counts only on the ranks that run the module."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from stagecut.compiler.errors import StagecutError
from stagecut.runtime.checkpoint.codec import pack
from stagecut.runtime.checkpoint.model import TrainingState, first_user
from stagecut.runtime.checkpoint.parts import Part


def extra_states_to_write(state: TrainingState) -> dict[str, Part]:
    parts = {}
    for path, stages in state.placement.extra_state_stages.items():
        if not set(stages).isdisjoint(state.mesh.local_stages):
            value = state.model.get_submodule(path).get_extra_state()
            try:
                parts[path] = Part.shared("extra_state", pack(value, _name(path)))
            except StagecutError as error:
                warnings.warn(f"A module's extra state is not saved. {error}", stacklevel=2)
    return parts


def describe_extra_states(state: TrainingState, keys: Sequence[Mapping[str, str]]) -> dict[str, Any]:
    """`keys` has, for each rank, those of its `extra_states_to_write`."""
    return {
        path: {"by_rank": [own.get(path) for own in keys], "default": first_user(path, state)}
        for path in state.placement.extra_state_stages
        if any(path in own for own in keys)
    }


def extra_states_to_load(
    state: TrainingState, index: dict[str, Any], same_replicas: bool, same_ranks: bool
) -> dict[str, str]:
    """The key of each module's value for this rank: its own, or else the first of its replica."""
    mesh, keys = state.mesh, {}
    for path, saved in index.get("extra_states", {}).items():
        if path not in state.placement.extra_state_stages:
            raise StagecutError(
                f"The checkpoint is of another model: it has {_name(path)}, which the model does not take. "
                "Build the model as the saved run did."
            )
        replica = mesh.data_rank if same_replicas else saved["default"]
        found = [
            key
            for rank, key in enumerate(saved["by_rank"])
            if key and rank // index["width"] % index["replicas"] == replica
        ]
        if len(set(found)) > 1 and not same_ranks and mesh.rank == 0:
            warnings.warn(
                f"{_name(path)} differed between the ranks that ran the module, and the layout has changed. "
                "Each rank gets the first one's.",
                stacklevel=2,
            )
        if found:
            keys[path] = (same_ranks and same_replicas and saved["by_rank"][mesh.rank]) or found[0]
    return keys


def _name(path: str) -> str:
    return f"{path or 'model'}.get_extra_state()"
