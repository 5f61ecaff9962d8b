import pytest
import torch
import torch.nn.functional as F

import stagecut as sc
from tests.support.layouts import Trial, passes_for
from tests.support.models import batch_for, tiny
from tests.support.oracle import assert_same, gradients
from tests.support.plain import WIDTH, Stack, rows


class Regression(Stack):
    """Its targets are far from zero, where bf16 has steps of 4, and its positions are an fp32 buffer."""

    def __init__(self):
        super().__init__()
        self.register_buffer("positions", torch.arange(WIDTH).sin())

    def forward(self, x, y):
        return F.mse_loss(self.head(self.run(self.embed(x) + self.positions)).float() + 1001, y)


def assert_near_fp32(trial, batch):
    trial.pipe.train_step(batch)
    output = trial.reference(**batch).loss if isinstance(batch, dict) else trial.reference(*batch)
    output.backward()
    expected = {name: each for name, each in gradients(trial.reference).items() if each is not None}
    actual = trial.pipe.full_gradients()
    error = torch.cat([(actual[name] - each).flatten() for name, each in expected.items()]).norm()
    assert 0 < error < 0.05 * torch.cat([each.flatten() for each in expected.values()]).norm()


def test_bf16_rounds_neither_targets_nor_buffers():
    x, y = rows()
    assert_near_fp32(Trial(Regression(), passes_for(3), (x, y), precision="bf16"), (x, y + 1001))


@pytest.mark.parametrize("name", ["gpt2", "t5", "bart", "whisper", "vit", "gpt_oss"])
def test_bf16_on_architectures(name):
    # With every expert chosen, rounding cannot send a token elsewhere.
    model = tiny(name, num_experts_per_tok=4) if name == "gpt_oss" else tiny(name)
    assert_near_fp32(Trial(model, passes_for(2), precision="bf16"), batch_for(name))


def test_labels_count_in_a_positional_batch_too():
    model, whole, batch = tiny("llama"), tiny("llama"), batch_for("llama", padded=True)
    batch["labels"][0] = -100
    positional = (batch["input_ids"], batch["attention_mask"], None, None, None, batch["labels"])
    pipe = sc.Pipeline(sc.compile(model, passes_for(2), example=positional), microbatches=4)
    pipe.train_step(positional)
    whole(**batch).loss.backward()
    assert_same(pipe.full_gradients(), gradients(whole))
