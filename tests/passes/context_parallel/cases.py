"""Pass lists and batches for the tests of `ContextParallel`."""

import torch

from stagecut.passes import BlockGrouping, ContextParallel, LeafFusion, StageAssignment
from tests.support.models import IGNORED, batch_for


def passes(degree=2, stages=1, before=(), after=(), blocks=None, leaves=(), **options):
    context = ContextParallel(degree, **options)
    return [LeafFusion(leaves), BlockGrouping(blocks), *before, context, *after, StageAssignment(stages)]


def packed(lengths, seed=0):
    """One row of several sequences, whose positions start again."""
    batch = batch_for("llama", rows=1, length=sum(lengths), seed=seed)
    positions = torch.cat([torch.arange(length) for length in lengths])[None]
    return {
        **batch,
        "position_ids": positions,
        "labels": batch["labels"].masked_fill(positions == 0, IGNORED),
    }


def notes(plan):
    return [note for note in plan.to_dict()["notes"] if note.startswith("ContextParallel")]
