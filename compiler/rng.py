"""Saves and restores the state of the global random generators."""

import contextlib
import random
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

#: What any code may draw from.
GLOBAL_GENERATORS = {"random": random.random.__self__, "numpy": np.random.rand.__self__}  # type: ignore[attr-defined]


def python_rng_state() -> dict[str, Any]:
    """That of `random` and of numpy, which torch's own tools leave out. Checkpoints hold it in this form."""
    return {"python": random.getstate(), "numpy": np.random.get_state(legacy=False)}


def set_python_rng_state(state: Mapping[str, Any]) -> None:
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])


def torch_rng_state(device: torch.device) -> list[bytes]:
    """That of the CPU's generator, and of the GPU's if `device` is one."""
    states = [torch.get_rng_state(), *([torch.cuda.get_rng_state(device)] if device.type == "cuda" else [])]
    return [each.numpy().tobytes() for each in states]


def set_torch_rng_state(states: list[bytes], device: torch.device) -> None:
    on_cpu, *on_gpu = (torch.frombuffer(bytearray(each), dtype=torch.uint8) for each in states)
    torch.set_rng_state(on_cpu)
    for state in on_gpu:
        torch.cuda.set_rng_state(state, device)


@contextlib.contextmanager
def forked_torch_rng(device: torch.device | None = None, seed: int | None = None) -> Iterator[None]:
    """Afterwards torch's generators for the CPU and for `device` are as before. Within, `seed` sets them."""
    # A plan can be made for a GPU that this host does not have.
    gpus = [device] if device and device.type == "cuda" and torch.cuda.is_available() else []
    with torch.random.fork_rng(devices=gpus):
        if seed is not None:
            torch.default_generator.manual_seed(seed)
            for gpu in gpus:
                with torch.cuda.device(gpu):
                    torch.cuda.manual_seed(seed)
        yield


@contextlib.contextmanager
def forked_rng(device: torch.device | None = None, seed: int | None = None) -> Iterator[None]:
    """`forked_torch_rng` that also puts back the generators of `random` and numpy."""
    before = python_rng_state()
    try:
        with forked_torch_rng(device, seed):
            yield
    finally:
        set_python_rng_state(before)
