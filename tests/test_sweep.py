"""A slice of tools/sweep.py, and the kinds of model that it does not reach, on real ranks."""

import copy
import os
import random
import subprocess

import peft
import pytest
import torch
import transformers

import stagecut as sc
from stagecut.testing import example_batch, shrink_config, turn_off_dropout
from tests.support.layouts import Trial, passes_for
from tests.support.models import IGNORED, batch_for, tiny, tiny_config
from tests.support.oracle import assert_same, gradients
from tools import sweep


def commit():
    """Outside a checkout, where there is none, the slice is always the same."""
    try:
        return subprocess.check_output(["git", "rev-parse", "HEAD"], cwd=sweep.ROOT, text=True).strip()
    except (OSError, subprocess.CalledProcessError):
        return "no commit"


SEED = os.environ.get("STAGECUT_SWEEP_SEED") or commit()
VERSION, PUBLISHED = sweep.published(sweep.PAGE.read_text())
TRAINABLE = sorted(name for name, status in PUBLISHED.items() if status != sweep.UNTRAINABLE)


def test_the_published_table_keeps_the_promise():
    statuses = [PUBLISHED[name] for name in TRAINABLE]
    assert set(statuses) <= {sweep.MATCHES, sweep.REFUSED}
    assert statuses.count(sweep.MATCHES) >= 0.95 * len(statuses) > 0
    if transformers.__version__ == VERSION:
        assert set(PUBLISHED) == set(sweep.architectures())


@pytest.mark.parametrize("name", random.Random(SEED).sample(TRAINABLE, min(10, len(TRAINABLE))))
def test_a_slice_agrees_with_the_table(ranks, name):
    print(f"STAGECUT_SWEEP_SEED={SEED}")
    outcome = sweep.check(name, ranks=ranks)
    if transformers.__version__ != VERSION and outcome.status == sweep.UNTRAINABLE:
        pytest.skip(f"it does not train unsplit in this transformers: {outcome.detail[:200]}")
    assert outcome.status == PUBLISHED[name], outcome.detail


def test_the_sweep_catches_a_miscount(monkeypatch):
    monkeypatch.setattr("stagecut.adapter.conventions.TransformersConventions.study_loss", lambda *_: None)
    assert sweep.check("causal/bart").status == sweep.WRONG


def test_the_results_are_read_back_as_written():
    names = ["causal/gpt2", "image/vit", "image-text/blip-2", "image-text/kosmos-2.5", "experts/nllb-moe"]
    statuses = dict(zip(names, [*[sweep.MATCHES] * 3, sweep.UNTRAINABLE, sweep.REFUSED], strict=True))
    page = sweep.report({name: sweep.Outcome(status, "a | b") for name, status in statuses.items()})
    assert sweep.published(f"## Results\n\n{page}") == (transformers.__version__, statuses)
    assert "| image | 1 | 1 | 0 | 0 | 0 | 0 |" in page
    assert "| experts | 2 | 0 | 1 | 0 | 0 | 0 |" in page


def unshifted_decoder():
    return transformers.BartForCausalLM(tiny_config("bart"))


def prompt_tuned():
    """The prompt goes before the labels, so the shift drops none of them."""
    return peft.get_peft_model(
        tiny("llama"), peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    )


@pytest.mark.parametrize("example_has_labels", [True, False])
@pytest.mark.parametrize("build", [unshifted_decoder, prompt_tuned])
def test_uneven_microbatches_give_the_whole_batchs_gradient(build, example_has_labels):
    model, batch = build().train(), batch_for("llama", padded=True)
    batch["labels"][2:, 2:] = IGNORED
    whole = copy.deepcopy(model)
    whole(**batch).loss.backward()
    example = {key: value for key, value in batch.items() if example_has_labels or key != "labels"}
    pipe = sc.Pipeline(sc.compile(model, passes_for(2), example=example), microbatches=2)
    pipe.train_step(batch)
    assert_same(pipe.full_gradients(), gradients(whole))


def shrunken(kind, auto_class, **options):
    torch.manual_seed(0)
    model = auto_class.from_config(
        shrink_config(transformers.AutoConfig.for_model(kind, **options), layers=2)
    )
    turn_off_dropout(model)
    return model


def with_images():
    model = shrunken("llava", transformers.AutoModelForImageTextToText)
    vision = model.config.vision_config
    patches = (vision.image_size // vision.patch_size) ** 2

    def batch(seed):
        inputs = example_batch(model, rows=4, length=patches + 8, seed=seed, padded=True)
        inputs["input_ids"][:, seed : seed + patches] = model.config.image_token_id
        inputs["labels"][:, : seed + patches] = IGNORED
        return inputs | {"pixel_values": torch.randn(4, 3, vision.image_size, vision.image_size)}

    trial = Trial(model, passes_for(2), batch(0))
    for seed in (1, 2):
        trial.step(batch(seed))
    assert trial.reference.model.multi_modal_projector.linear_1.weight.grad.any()


def state_space_hybrid():
    model = shrunken("bamba", transformers.AutoModelForCausalLM, attn_layer_indices=[1])
    batch = example_batch(model, rows=4, length=8, padded=True)
    Trial(model, passes_for(2), batch).step(batch)


def lora(checkpointing):
    model = tiny("llama")
    if checkpointing:
        model.gradient_checkpointing_enable()
    torch.manual_seed(0)
    config = peft.LoraConfig(task_type="CAUSAL_LM", r=2, target_modules="all-linear", init_lora_weights=False)
    Trial(peft.get_peft_model(model, config), passes_for(2)).train(batch_for("llama", padded=True), steps=2)


def test_a_vision_language_model(ranks):
    ranks.run(2, with_images)


def test_a_state_space_hybrid(ranks):
    ranks.run(2, state_space_hybrid)


@pytest.mark.parametrize("checkpointing", [False, True])
def test_lora(ranks, checkpointing):
    ranks.run(2, lora, checkpointing)


def test_lora_on_fused_experts_changes_a_modules_class_while_it_runs():
    config = peft.LoraConfig(r=2, target_parameters=["mlp.experts.down_proj"], init_lora_weights=False)
    model = peft.get_peft_model(tiny("mixtral", num_hidden_layers=2), config)
    Trial(model, passes_for(2), batch_for("mixtral")).step(batch_for("mixtral"))
