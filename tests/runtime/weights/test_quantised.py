"""QLoRA: an adapter on a base that bitsandbytes has packed into 4 bits."""

import bitsandbytes
import peft
import pytest
import torch
import transformers

import stagecut as sc
from stagecut.passes import BlockGrouping, LeafFusion, StageAssignment, TensorParallel
from tests.runtime.checkpoint.test_base import stored_weights
from tests.support.models import batch_for, tiny
from tests.support.oracle import assert_same, gradients, reference_step, split

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = tmp_path_factory.mktemp("base")
    tiny("llama", num_hidden_layers=2, hidden_size=64, intermediate_size=64).save_pretrained(folder)
    return folder


def quantised(base, kind="nf4", storage=torch.uint8):
    config = transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type=kind, bnb_4bit_quant_storage=storage
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(
        base, quantization_config=config, device_map="cpu"
    )
    torch.manual_seed(0)
    # At peft's scale of 4, a random adapter's gradients in fp32 are a tolerance away from those in fp64.
    adapter = peft.LoraConfig(r=2, lora_alpha=1, target_modules="all-linear", init_lora_weights=False)
    return peft.get_peft_model(model, adapter).train()


def pipeline(model, stages=1, tensor=1, **options):
    divided = [TensorParallel(tensor)] * (tensor > 1)
    passes = [LeafFusion(), BlockGrouping(), *divided, StageAssignment(stages=stages, chunks=1)]
    program = sc.compile(model, passes, example=batch_for("llama", rows=2), target=sc.Target())
    return sc.Pipeline(program, microbatches=2, **options)


@torch.compiler.set_stance("force_eager")  # bitsandbytes would compile its CPU code.
def train_and_resume(base, folder, layout):
    plain, batch = quantised(base), batch_for("llama")
    reference_step(plain, split(batch, 2))
    pipe = pipeline(quantised(base), **layout)
    pipe.train_step(batch)
    assert_same(pipe.full_gradients(), gradients(plain))
    if layout.get("zero"):
        with pytest.raises(sc.StagecutError, match="bitsandbytes cannot step"):
            bitsandbytes.optim.AdamW8bit(pipe.parameters()).step()
    torch.optim.SGD([each for each in pipe.parameters() if each.requires_grad], lr=0.1).step()
    pipe.save(folder)
    assert all("lora_" in name for name in stored_weights(folder))
    again = pipeline(quantised(base), zero=1)
    again.load(folder)
    torch.testing.assert_close(again.train_step(batch), pipe.train_step(batch))

    pipe.save_pretrained(folder / "adapter")
    plain.load_adapter(folder / "adapter", "default", is_trainable=True)
    torch.testing.assert_close(reference_step(plain.train(), split(batch, 2)), pipe.train_step(batch))


@pytest.mark.parametrize("layout", [{"stages": 2}, {"zero": 3}, {"tensor": 2}], ids=str)
def test_qlora_has_the_plain_gradients_resumes_and_exports(ranks, base, tmp_path, layout):
    ranks.run(2, train_and_resume, base, tmp_path, layout)


@torch.compiler.set_stance("force_eager")
def test_bf16_does_not_round_packed_bits_and_another_quantisation_is_another_base(base, tmp_path):
    batch = batch_for("llama")
    pipes = [
        pipeline(quantised(base, storage=each), precision="bf16") for each in (torch.uint8, torch.float32)
    ]
    for pipe in pipes:
        pipe.train_step(batch)
    assert_same(pipes[1].full_gradients(), pipes[0].full_gradients())
    pipes[0].save(tmp_path)
    with pytest.raises(sc.StagecutError, match="another base model"):
        pipeline(quantised(base, "fp4")).load(tmp_path)
