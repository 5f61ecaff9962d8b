"""State that forward leaves for the backward pass and for other stages, on the device."""

import torch

import stagecut as sc
from stagecut.passes import BlockGrouping, LeafFusion, StageAssignment
from tests.support.oracle import assert_same, gradients, reference_step, split
from tests.support.plain import Block, Stack, rows


class Scaled(Block):
    def __init__(self):
        super().__init__()
        self.register_buffer("scale", torch.ones(()))

    def forward(self, x):
        self.scale.lerp_((result := super().forward(x)).detach().std(), 0.5)
        result.register_hook(lambda gradient: gradient / self.scale)
        return result


def step_with_running_scales():
    model, reference = Stack(block=Scaled), Stack(block=Scaled).cuda()
    program = sc.compile(model, [LeafFusion(), BlockGrouping(), StageAssignment(2)], example=rows(2))
    pipe = sc.Pipeline(program, microbatches=2, schedule="1f1b")
    pipe.train_step(rows())
    reference_step(reference, split(tuple(each.cuda() for each in rows()), 2))
    assert_same(pipe.full_gradients(), gradients(reference))
    assert_same(dict(model.named_buffers()), dict(reference.named_buffers()))


def test_hooks_see_their_own_microbatch_and_every_stage_gets_the_buffers(gpus):
    gpus.run(2, step_with_running_scales)
