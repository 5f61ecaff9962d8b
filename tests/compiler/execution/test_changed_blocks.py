"""A block that runs as its graph keeps all that its own forward has."""

from unittest import mock

import pytest
import torch

import stagecut as sc
from stagecut.compiler.execution import codegen
from stagecut.runtime.backward.weight_gradients import PendingProducts
from tests.support.flash import flash_model
from tests.support.layouts import Trial
from tests.support.models import batch_for, tiny
from tests.support.oracle import assert_same
from tests.support.plain import Block, Stack, rows
from tests.support.rewriting import rewriting_passes


@pytest.mark.parametrize(
    ("name", "sizes", "large_layers"),
    [
        ("llama", {"intermediate_size": 8192, "num_hidden_layers": 2}, 6),
        ("gpt2", {"n_inner": 8192, "n_layer": 2}, 4),
    ],
)
def test_the_backward_is_still_split_and_kernels_are_still_swapped(name, sizes, large_layers):
    batch = batch_for(name)
    trial = Trial(tiny(name, **sizes), rewriting_passes(), batch, schedule="zb1p")
    with (
        mock.patch.object(PendingProducts, "add", autospec=True, side_effect=PendingProducts.add) as put_off,
        mock.patch("torch.nn.functional.gelu", side_effect=torch.nn.functional.gelu) as gelu,
    ):
        trial.step(batch)
    assert put_off.call_count == 2 * large_layers
    assert gelu.call_count == (4 if name == "gpt2" else 0)
    assert f"override: split backward (from the runtime): {large_layers} " in str(trial.pipe.plan)


class Widening(Stack):
    def run(self, x):
        return super().run(x.float())

    def forward(self, x, y):
        return (self.head(self.run(self.embed(x))) - y).square().mean()


def test_inputs_are_still_cast_to_bf16():
    results = []
    for passes in (rewriting_passes(), None):
        pipe = sc.Pipeline(sc.compile(Widening(), passes, example=rows(2)), microbatches=2, precision="bf16")
        pipe.train_step(rows())
        results.append(pipe.full_gradients())
        assert "override: inputs cast to bf16 (from precision): 6 Linear, 4 LayerNorm" in str(pipe.plan)
    assert_same(*results)


def test_flash_attention_still_takes_any_padding():
    with flash_model("llama", num_hidden_layers=2) as model:
        trial = Trial(model, rewriting_passes(), batch_for("llama", padded=True))
        for batch in (batch_for("llama", padded=True), batch_for("llama")):
            trial.step(batch)
    assert "flash_attention" in str(trial.pipe._engine._compilation.ir)


def test_alike_blocks_share_their_source():
    def sources(depth):
        pipe = sc.Pipeline(sc.compile(Stack(depth), rewriting_passes(), example=rows(2)), microbatches=2)
        with mock.patch.object(codegen, "_compiled", side_effect=codegen._compiled) as compiled:
            pipe.train_step(rows())
        return {call.args[0] for call in compiled.call_args_list}

    assert len(sources(8)) == len(sources(4))


def test_an_error_names_the_operation_and_the_block():
    class Picky(Block):
        def forward(self, x):
            return super().forward(x).gather(1, x.long())

    pipe = sc.Pipeline(sc.compile(Stack(2, Picky), rewriting_passes(), example=rows(2)), microbatches=2)
    with pytest.raises(RuntimeError, match="out of bounds") as caught:
        pipe.train_step(tuple(100 * each for each in rows()))
    inner, outer = caught.value.__notes__[:2]
    assert inner.startswith("While running gather of blocks.0 ")
    assert outer.startswith("While running blocks_0_call")
