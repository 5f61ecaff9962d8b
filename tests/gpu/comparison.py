"""Trains a pipeline and the untouched model side by side on the GPU, in fp32 or in bf16."""

import copy

import torch

import stagecut as sc
from tests.support.models import batch_for
from tests.support.muon import Unsharded, hidden_matrices
from tests.support.oracle import assert_same, gradients, reference_step, split

MICROBATCHES = 2
_BF16_STEP = torch.finfo(torch.bfloat16).eps


def pipeline(model, passes, **options):
    program = sc.compile(copy.deepcopy(model), passes, target=sc.Target())
    return sc.Pipeline(program, microbatches=MICROBATCHES, **options)


class Comparison:
    """Both optimizers get the pipeline's gradients, so each step is compared from equal weights."""

    #: So large that a step on the last step's weights is far off.
    rate, length = 0.01, 8

    def __init__(self, model, passes, muon=False, **options):
        self._model, self._muon, self._steps = model, muon, 0
        self.reference = copy.deepcopy(model).cuda()
        matrices = hidden_matrices(model) if muon else []
        stacked = [name for name in matrices if model.get_parameter(name).dim() == 3]
        self._whole_optimizer = Unsharded(self.reference, matrices, stacked, lr=self.rate)
        self.lay_out(passes, **options)

    def lay_out(self, passes, precision=None, **options):
        """Starts a new pipeline from the model's first weights."""
        pipe = self.pipe = pipeline(self._model, passes, precision=precision, **options)
        self._is_bf16 = precision == "bf16"
        home = torch.device("cpu") if options.get("offload_optimizer") else self.reference.device
        assert {each.device for each in pipe.parameters()} == {home}
        if self._muon:
            self.optimizer = sc.Muon(pipe, lr=self.rate)
        else:
            self.optimizer = torch.optim.AdamW(pipe.parameters(), lr=self.rate, weight_decay=0.1, fused=True)

    def train(self, steps):
        for _ in range(steps):
            self._update(self._step())
        return self

    def _step(self):
        """Checks the loss and every gradient. Steps take turns with and without padding."""
        pipe, name = self.pipe, self._model.config.model_type
        self._steps += 1
        batches = [
            batch_for(name, length=self.length, seed=10 * self._steps + replica, padded=self._steps % 2 == 1)
            for replica in range(pipe.data_size)
        ]
        loss, actual = pipe.train_step(batches[pipe.data_rank]), pipe.full_gradients()
        on_gpu = ({key: value.cuda() for key, value in batch.items()} for batch in batches)
        microbatches = [each for batch in on_gpu for each in split(batch, MICROBATCHES)]
        self.reference.zero_grad()
        expected = reference_step(self.reference, microbatches)
        torch.testing.assert_close(loss, expected, rtol=_BF16_STEP if self._is_bf16 else 1e-4, atol=1e-6)
        if self._is_bf16:
            self.check_bf16(actual, bf16_gradients(self.reference, microbatches), gradients(self.reference))
        else:
            assert_same(actual, gradients(self.reference))
        return actual

    def check_bf16(self, actual, plain, exact):
        assert_as_close(actual, plain, exact)

    def _update(self, whole_gradients):
        """Checks the gradient's norm and every weight."""
        norm = torch.nn.utils.get_total_norm([each for each in whole_gradients.values() if each is not None])
        torch.testing.assert_close(self.pipe.clip_grad_norm_(torch.inf), norm, rtol=1e-4, atol=0)
        self._whole_optimizer.step(whole_gradients)
        self.optimizer.step()
        self.optimizer.zero_grad()
        weights, expected = self.pipe.full_state_dict(), dict(self.reference.named_parameters())
        assert_same({name: weights[name] for name in expected}, expected)
        self.reference.load_state_dict(weights)


def bf16_gradients(model, microbatches):
    """Those of the model with bf16 weights, summed over the microbatches in fp32."""
    narrow = copy.deepcopy(model)
    for parameter in narrow.parameters():
        parameter.grad, parameter.data = None, parameter.data.bfloat16()
        parameter.grad_dtype = torch.float32
    reference_step(narrow, microbatches)
    return gradients(narrow)


def assert_as_close(actual, plain, exact):
    """Each tensor is no further from `plain` than bf16 has put that from `exact`, and one rounding."""
    assert actual.keys() == exact.keys()
    for name, truth in exact.items():
        assert actual[name].dtype == torch.float32, name
        error, allowed = (actual[name] - plain[name]).norm(), (plain[name] - truth).norm()
        assert error <= allowed + _BF16_STEP * truth.norm(), f"{name} is off by {error / truth.norm():.1%}"
