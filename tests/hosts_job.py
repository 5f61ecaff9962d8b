"""The job that test_hosts.py starts under torchrun: hosts_job FOLDER STEPS TIMEOUT."""

import sys
from pathlib import Path

import torch
from safetensors.torch import save_file

import stagecut as sc
from tests.support.plain import Stack, rows

SAVED_AT, COMPARED_AT = 3, 6


def optimizer_for(parameters):
    """It has state to restore, and unlike Adam does not hide a wrong scale."""
    return torch.optim.SGD(parameters, lr=0.05, momentum=0.9)


def train(folder, steps, timeout):
    pipe = sc.Pipeline(sc.compile(Stack(), example=rows(2)), microbatches=2, device="cpu", timeout=timeout)
    optimizer = optimizer_for(pipe.parameters())
    checkpoint = folder / "checkpoint"
    first = pipe.load(checkpoint, optimizer) if checkpoint.exists() else 0
    for step in range(first + 1, steps + 1):
        pipe.train_step(rows(seed=step))
        optimizer.step()
        optimizer.zero_grad()
        if step == SAVED_AT:
            pipe.save(checkpoint, optimizer, extra=step)
        if step == COMPARED_AT:
            weights = pipe.full_state_dict()
            if pipe.rank == 0:
                save_file(weights, folder / f"from-step-{first}.safetensors")
            print(f"stage {pipe.stage} is past step {step}", flush=True)


if __name__ == "__main__":
    train(Path(sys.argv[1]), int(sys.argv[2]), float(sys.argv[3]))
