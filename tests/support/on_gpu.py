"""Compares a pipeline on CUDA with the untouched model after `model.to("cuda")`."""

import copy

import torch

import stagecut as sc
from stagecut.testing import count_step
from tests.support.layouts import passes_for
from tests.support.oracle import assert_same, gradients, reference_step


class GpuTrial:
    def __init__(self, model, example, passes=None, reference=None):
        self.reference = reference or copy.deepcopy(model)
        program = sc.compile(model, passes or passes_for(2), example=example)
        self.pipe = sc.Pipeline(program)
        self.reference.to(self.pipe.device)

    def step(self, *microbatches):
        """Checks every gradient of one step, and returns the step's counts."""
        self.pipe.zero_grad()
        self.reference.zero_grad()
        counts = count_step(self.pipe, sc.Microbatches(microbatches))
        reference_step(self.reference, [self._moved(each) for each in microbatches])
        assert_same(self.pipe.full_gradients(), gradients(self.reference))
        return counts

    def _moved(self, value):
        if isinstance(value, dict):
            return {key: self._moved(item) for key, item in value.items()}
        if isinstance(value, tuple):
            return tuple(map(self._moved, value))
        return value.to(self.pipe.device) if torch.is_tensor(value) else value
