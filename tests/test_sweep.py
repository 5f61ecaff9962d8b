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
from tools.sweep_check import MATCHES, MODES, REFUSED, STAGES, UNTRAINABLE, WRONG, Outcome, check
from tools.sweep_models import EXPERTS, architectures
from tools.sweep_results import MOST_KEPT, ROOT, Check, checks_of, publish, published


def commit():
    """Outside a checkout, where there is none, the slice is always the same."""
    try:
        return subprocess.check_output(["git", "rev-parse", "HEAD"], cwd=ROOT, text=True).strip()
    except (OSError, subprocess.CalledProcessError):
        return "no commit"


SEED = os.environ.get("STAGECUT_SWEEP_SEED") or commit()
VERSION, PUBLISHED = published()
TRAINABLE = sorted(each for each, outcome in PUBLISHED.items() if outcome.status != UNTRAINABLE)


def sample(count, layouts):
    checks = [each for each in TRAINABLE if each.layout in layouts]
    return random.Random(SEED).sample(checks, min(count, len(checks)))


@pytest.mark.parametrize("layout", [STAGES, EXPERTS, *MODES])
def test_the_published_table_keeps_the_promise(layout):
    statuses = [PUBLISHED[each].status for each in TRAINABLE if each.layout == layout]
    assert set(statuses) <= {MATCHES, REFUSED}
    assert statuses.count(MATCHES) >= 0.95 * len(statuses) > 0


def test_every_architecture_is_in_the_table():
    if transformers.__version__ != VERSION:
        pytest.skip(f"the table is for transformers {VERSION}")
    assert {each.architecture for each in PUBLISHED} == set(architectures())


def test_most_causal_architectures_are_really_divided():
    kept = [PUBLISHED[each].kept for each in TRAINABLE if (each.layout, each.task) == ("tensor", "causal")]
    assert sum((each or 1) <= MOST_KEPT for each in kept) >= 0.9 * len(kept) > 0


@pytest.mark.parametrize(("name", "layout"), sample(7, [STAGES, EXPERTS]) + sample(3, MODES))
def test_a_slice_agrees_with_the_table(ranks, name, layout):
    print(f"STAGECUT_SWEEP_SEED={SEED}")
    outcome, expected = check(name, [layout], ranks)[layout], PUBLISHED[name, layout]
    if transformers.__version__ != VERSION and outcome.status == UNTRAINABLE:
        pytest.skip(f"it does not train unsplit in this transformers: {outcome.detail[:200]}")
    assert outcome.status in (MATCHES, expected.status), outcome.detail


def test_a_rehearsal_that_stops_leaves_no_module_half_changed(ranks):
    """On short rows this encoder switches the attention of its layers, one after another."""
    assert check("seq2seq/bigbird_pegasus", ["tensor"], ranks)["tensor"].status == MATCHES


def test_a_caller_stays_whole_if_only_a_rehearsal_sees_it_change_what_it_hands_over(ranks):
    """This encoder's layers fill one cache, and some of them must run themselves."""
    assert check("experts/diffusion_gemma", [EXPERTS], ranks)[EXPERTS].status == MATCHES


def test_the_sweep_catches_a_miscount(monkeypatch):
    monkeypatch.setattr("stagecut.adapter.conventions.TransformersConventions.study_loss", lambda *_: None)
    assert check("causal/bart", [STAGES])[STAGES].status == WRONG


def test_the_results_are_read_back_as_written_and_counted(tmp_path):
    results = {
        Check("causal/gpt2", STAGES): Outcome(MATCHES),
        Check("causal/gpt2", "tensor"): Outcome(MATCHES, kept=0.51),
        Check("causal/rwkv", STAGES): Outcome(MATCHES),
        Check("causal/rwkv", "tensor"): Outcome(MATCHES, kept=0.7),
        Check("causal/rwkv", "sequence"): Outcome(REFUSED, 'a, "b"'),
        Check("image/dinat", STAGES): Outcome(UNTRAINABLE),
    }
    page = tmp_path / "models.md"
    page.write_text("# Models\n\n## Results\n\nOld\n")
    names = ("causal/gpt2", "causal/rwkv", "image/dinat")
    publish([each for name in names for each in checks_of(name, results)], results, page)
    assert published(page) == (transformers.__version__, results)
    assert "| stages | image | 0 | 0 | 0 | 0 | 1 | 0 |" in page.read_text()
    assert "| sequence | all | 0 | 1 | 0 | 0 | 0 | 1 |" in page.read_text()
    assert "Of the 2 causal architectures that ran under `tensor`, 1 match" in page.read_text()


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
