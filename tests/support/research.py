"""Trains a model with Python state beside a second build of it, which stagecut never sees."""

import random
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import torch
import torch.nn.functional as F

import stagecut as sc
from stagecut.passes import BlockGrouping, LeafFusion, StageAssignment
from tests.support.oracle import assert_same, gradients, reference_step, split
from tests.support.plain import Block, Stack, rows


@dataclass
class Case:
    """What a case's function returns. Each call builds classes, closures and caches of its own."""

    model: torch.nn.Module
    loss: Callable | None = None
    #: Runs before each step, with its number.
    edit: Callable = lambda step: None
    #: Python state that must end as the untouched model leaves it, on the last stage.
    state: Callable = lambda: None
    passes: list = field(default_factory=list)
    batch: Callable = lambda step: rows(seed=step)
    #: The most lowerings that all steps together may need.
    lowerings: int = 2


def net(run=None, block=None, forward=None, **attributes):
    """`Stack` with other glue, or with `block(self, x, result)` applied in each block."""
    methods = {"forward": lambda self, x: block(self, x, Block.forward(self, x))} if block else {}
    glue = {name: each for name, each in (("run", run), ("forward", forward)) if each}
    model = type("Net", (Stack,), glue)(block=type("Layer", (Block,), methods))
    for name, value in attributes.items():
        setattr(model, name, value)
    return model


def prediction(self, x, y):
    return self.head(self.run(self.embed(x)))


def error(output, microbatch):
    return F.mse_loss(output, microbatch[1])


def compiled(case, stages, lowered=None):
    count = [lambda ir: lowered.append(1) if ir.pinned else None] if lowered is not None else []
    passes = [LeafFusion(), *count, BlockGrouping(), *case.passes, StageAssignment(stages)]
    example = split(case.batch(0), 2)[0]
    return sc.compile(case.model, passes, example=example, loss=case.loss, target=sc.Target())


def seed(step):
    random.seed(step)
    np.random.seed(step)
    torch.manual_seed(step)


def matches(build, stages, steps=4, replicas=1, **options):
    """Every loss, gradient, weight and buffer, and at the end the Python state. Replicas get one batch."""
    ours, reference, lowered = build(), build(), []
    pipe = sc.Pipeline(compiled(ours, stages, lowered), microbatches=2, **options)
    for step in range(steps):
        ours.edit(step)
        seed(step)
        loss = pipe.train_step(ours.batch(step))
        reference.edit(step)
        seed(step)
        microbatches = replicas * split(reference.batch(step), 2)
        expected = reference_step(reference.model, microbatches, loss=reference.loss)
        assert type(loss) is torch.Tensor
        torch.testing.assert_close(loss, expected, rtol=1e-4, atol=1e-6)
        assert_same(pipe.full_gradients(), gradients(reference.model))
        for parameters in (pipe.parameters(), reference.model.parameters()):
            optimizer = torch.optim.SGD(parameters, lr=0.05)
            optimizer.step()
            optimizer.zero_grad()
        assert_same(pipe.full_state_dict(), reference.model.state_dict())
    if pipe.stage == stages - 1 or not torch.distributed.is_initialized():
        torch.testing.assert_close(ours.state(), reference.state(), rtol=1e-4, atol=1e-6)
    assert len(lowered) <= ours.lowerings, f"lowered {len(lowered)} times"
