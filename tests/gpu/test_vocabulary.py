"""A divided vocabulary in bf16, on CUDA with NCCL."""

import copy

import torch

import stagecut as sc
from stagecut.passes import BlockGrouping, FusedLoss, LeafFusion, StageAssignment, TensorParallel
from stagecut.testing import count_step
from tests.support.models import batch_for, tiny


def bf16_errors_and_syncs():
    model, batch = tiny("llama", num_hidden_layers=1, vocab_size=67), batch_for("llama")
    reference = copy.deepcopy(model)
    reference(**batch).loss.backward()

    def run(leaves, *more):
        passes = [
            LeafFusion(leaves),
            BlockGrouping(),
            TensorParallel(2, sequence=True),
            *more,
            StageAssignment(1),
        ]
        program = sc.compile(copy.deepcopy(model), passes, example=batch)
        pipe = sc.Pipeline(program, microbatches=1, precision="bf16")
        pipe.train_step(batch)
        found = pipe.full_gradients()
        errors = [
            float((found[name].cpu() - each.grad).norm() / each.grad.norm())
            for name, each in reference.named_parameters()
        ]
        return max(errors), count_step(pipe, batch).syncs

    return run([torch.nn.Embedding, "lm_head"]), run([]), run([], FusedLoss(5))


def test_it_is_as_exact_as_a_whole_one_and_adds_no_host_sync(gpus):
    for (whole_error, whole_syncs), *divided in gpus.run(2, bf16_errors_and_syncs):
        for error, syncs in divided:
            assert error < 2 * whole_error < 0.1
            assert syncs <= whole_syncs
