"""Trains a model in some layout and compares it with an untouched copy."""

import copy

import torch

import stagecut as sc
from stagecut.passes import BlockGrouping, ExpertPartition, LeafFusion, StageAssignment
from tests.support.oracle import assert_same, gradients, reference_step, split


def passes_for(stages, degree=None, leaves=(), blocks=None, extra=(), **assignment):
    experts = [ExpertPartition(degree)] if degree else []
    return [
        LeafFusion(leaves),
        *extra,
        BlockGrouping(blocks),
        *experts,
        StageAssignment(stages, **assignment),
    ]


class Trial:
    """A pipeline and its oracle. Options are compile's, then Pipeline's."""

    def __init__(self, model, passes, example=None, loss=None, loss_keys=(), microbatches=2, **options):
        self.model, self.reference = model, copy.deepcopy(model).train()
        self.loss, self.loss_keys, self.microbatches = loss, loss_keys, microbatches
        # Planning for one process is quicker, and Pipeline plans again for the real job.
        program = sc.compile(
            model, passes, example=example, loss=loss, loss_keys=loss_keys, target=sc.Target()
        )
        self.pipe = sc.Pipeline(program, microbatches=microbatches, **options)

    def step(self, *batches):
        """One step with a batch for each replica. Checks the loss and every gradient."""
        assert len(batches) == self.pipe.data_size
        loss = self.pipe.train_step(batches[self.pipe.data_rank])
        parts = [
            part
            for batch in batches
            for part in (batch if isinstance(batch, sc.Microbatches) else split(batch, self.microbatches))
        ]
        expected = reference_step(self.reference, parts, loss=self.loss, loss_keys=self.loss_keys)
        assert_same(self.pipe.full_gradients(), gradients(self.reference))
        torch.testing.assert_close(loss.cpu(), torch.as_tensor(expected), rtol=1e-4, atol=1e-6)

    def descend(self):
        """A plain SGD step on both. Checks every weight."""
        for parameters in (self.pipe.parameters(), self.reference.parameters()):
            optimizer = torch.optim.SGD(parameters, lr=0.1)
            optimizer.step()
            optimizer.zero_grad()
        weights = self.pipe.full_state_dict()
        expected = dict(self.reference.named_parameters())
        assert_same({name: weights[name] for name in expected}, expected)

    def train(self, *batches, steps=3):
        for _ in range(steps):
            self.step(*batches)
            self.descend()
        return self
