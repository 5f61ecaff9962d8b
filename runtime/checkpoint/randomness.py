"""The state of a rank's global random generators."""

import hashlib
import random
from typing import Any

import numpy as np
import torch

from stagecut.compiler.rng import python_rng_state, set_python_rng_state
from stagecut.runtime.checkpoint.codec import bytes_of
from stagecut.runtime.job.mesh import Mesh


def capture_generators(mesh: Mesh) -> dict[str, Any]:
    states = {"torch": torch.get_rng_state(), **python_rng_state()}
    if mesh.device.type == "cuda":
        states["cuda"] = torch.cuda.get_rng_state(mesh.device)
    return states


def restore_generators(states: dict[str, Any], mesh: Mesh) -> None:
    torch.set_rng_state(states["torch"])
    set_python_rng_state(states)
    if mesh.device.type == "cuda" and "cuda" in states:
        torch.cuda.set_rng_state(states["cuda"], mesh.device)
    else:
        _seed_gpu(_derived_seed(states, mesh), mesh)


def derive_generators(states: dict[str, Any], mesh: Mesh) -> None:
    """Gives each replica streams of its own. Its stages share them, so that they draw the same data."""
    seed = _derived_seed(states, mesh)
    torch.default_generator.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed)
    _seed_gpu(seed, mesh)


def _derived_seed(states: dict[str, Any], mesh: Mesh) -> int:
    digest = hashlib.sha256(repr(states["python"]).encode())
    digest.update(repr(states["numpy"]).encode())
    for name in ("torch", "cuda"):
        if name in states:
            digest.update(bytes_of(states[name]))
    # torch's CPU generator and numpy's use 32 bits of a seed; adding the rank cannot collide in those.
    return (int.from_bytes(digest.digest()[:4]) + mesh.data_rank) % 2**32


def _seed_gpu(seed: int, mesh: Mesh) -> None:
    if mesh.device.type == "cuda":
        with torch.cuda.device(mesh.device):
            torch.cuda.manual_seed(seed)
