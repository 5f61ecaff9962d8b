import copy
import random
from unittest import mock

import pytest
import torch
from datasets import Dataset

import stagecut as sc
from stagecut.compiler.program import Compilation
from stagecut.passes import BlockGrouping, ContextParallel, LeafFusion, StageAssignment, TensorParallel
from tests.support.language import letter_tokenizer
from tests.support.layouts import passes_for
from tests.support.oracle import assert_same, gradients
from tests.trainer.jobs import ARGUMENTS, assert_same_outcome, causal, counted_runs, launched, outcome

STAGES = {"passes": passes_for(2), "microbatches": 2}
TENSOR = {"passes": [LeafFusion(), BlockGrouping(), TensorParallel(2), StageAssignment(1)], "zero": 3}
CONTEXT = {"passes": [LeafFusion(), BlockGrouping(), ContextParallel(2), StageAssignment(1)], "zero": 1}


def texts(count, *columns):
    draw = random.Random(0)
    words = lambda: "".join(draw.choices("abcdefgh", k=draw.randint(1, 3)))  # noqa: E731
    return Dataset.from_list([{column: words() for column in columns} for _ in range(count)])


def build(name, folder, options, arguments, model=None, **keywords):
    import trl

    kind = getattr(trl, f"{name}Trainer")
    args = getattr(trl, f"{name}Config")(folder, **ARGUMENTS | {"pad_to_multiple_of": 8} | arguments)
    keywords |= {"args": args, "processing_class": letter_tokenizer(), **(options or {})}
    return (sc.pipelined(kind) if options else kind)(model or causal(), **keywords)


def lora():
    from peft import LoraConfig

    return LoraConfig(r=2, target_modules=["q_proj", "down_proj"], init_lora_weights=False)


@launched()
def sft_job(folder, options, arguments):
    data = texts(64, "prompt", "completion")
    model = causal(tie_word_embeddings=True)
    trainer = build("SFT", folder, options, arguments, model, train_dataset=data, eval_dataset=data.take(8))
    trainer.train()
    trainer.evaluate()
    return outcome(trainer)


def test_sft_on_two_replicas_is_the_plain_trainers(ranks, tmp_path):
    expected = ranks.run(2, sft_job, tmp_path, None, {})[0]
    for options in (STAGES, CONTEXT):
        assert_same_outcome(ranks.run(4, sft_job, tmp_path, options, {}), expected)


def test_packed_rows_are_split_between_their_sequences(tmp_path):
    arguments = {"packing": True, "max_length": 8, "loss_type": "dft", "max_steps": 1}
    assert_same_outcome([sft_job(tmp_path, STAGES, arguments)], sft_job(tmp_path, None, arguments))


@launched()
def test_sft_soon_takes_one_run_a_batch(tmp_path):
    trainer = build(
        "SFT",
        tmp_path,
        STAGES,
        {"max_steps": 4, "neftune_noise_alpha": 5.0},
        train_dataset=texts(64, "prompt", "completion"),
    )
    with counted_runs(trainer) as runs:
        trainer.train()
    assert runs[-5:] == [True] * 5
    assert runs.count(True) == 8


@launched()
def dpo_job(folder, options, with_lora, **arguments):
    keywords = {"peft_config": lora()} if with_lora else {"ref_model": causal()}
    trainer = build(
        "DPO",
        folder,
        options,
        {"beta": 2.0, "gradient_accumulation_steps": 1} | arguments,
        train_dataset=texts(32, "prompt", "chosen", "rejected"),
        **keywords,
    )
    trainer.train()
    if options and not with_lora and torch.distributed.is_initialized():
        assert any(each.is_meta for each in trainer.ref_model.parameters())
    return outcome(trainer)


@pytest.mark.parametrize(
    ("with_lora", "options"), [(False, STAGES), (True, TENSOR)], ids=["reference", "lora"]
)
def test_dpo_on_two_replicas_is_the_plain_trainers(ranks, tmp_path, with_lora, options):
    expected = ranks.run(2, dpo_job, tmp_path, None, with_lora)[0]
    assert_same_outcome(ranks.run(4, dpo_job, tmp_path, options, with_lora), expected)


@pytest.mark.parametrize("microbatches", [1, 2, 4])
@launched()
def test_pairs_that_microbatches_split_have_the_whole_batchs_gradients(tmp_path, microbatches):
    """Four pairs are stacked as chosen then rejected. `aot` also sorts the pairs, and `sft` pools tokens."""
    data, reference = texts(4, "prompt", "chosen", "rejected"), causal()
    with torch.no_grad():
        reference.lm_head.weight.mul_(3)

    def stepped(options):
        arguments = {"loss_type": ["sigmoid", "aot", "sft"], "precompute_ref_log_probs": microbatches == 4}
        trainer = build(
            "DPO", tmp_path, options, arguments, ref_model=copy.deepcopy(reference), train_dataset=data
        )
        trainer.current_gradient_accumulation_steps = 1
        batch = trainer.data_collator(list(trainer.train_dataset))
        assert len(batch["input_ids"]) == 8
        trainer.training_step(trainer.model, batch)
        return trainer

    ours = stepped(STAGES | {"microbatches": microbatches})
    assert_same(ours.pipeline.full_gradients(), gradients(stepped(None).model))


@launched()
def test_switching_the_adapter_off_and_on_lowers_nothing_again(tmp_path):
    data = texts(1, "prompt", "chosen", "rejected").repeat(4)
    trainer = build("DPO", tmp_path, STAGES, {"max_steps": 2}, train_dataset=data, peft_config=lora())
    trainer.train()
    with mock.patch.object(Compilation, "variant", side_effect=AssertionError):
        trainer.train()


def vowels(completions, **_):
    return [sum(map(each.count, "aeiou")) / 4 for each in completions]


@launched()
def grpo_job(folder, options, arguments, **keywords):
    arguments = {"max_completion_length": 4, "pad_to_multiple_of": 4, "num_generations": 8} | arguments
    model = causal(vocab_size=33)
    data = texts(32, "prompt")
    trainer = build(
        "GRPO", folder, options, arguments, model, reward_funcs=vowels, train_dataset=data, **keywords
    )
    trainer.train()
    return outcome(trainer)


def test_grpo_raises_a_reward_with_its_own_samples(ranks, tmp_path):
    """A prompt's eight samples lie on both replicas."""
    arguments = {"max_steps": 12, "gradient_accumulation_steps": 1, "adam_epsilon": 1e-8}
    (_, logs), *others = ranks.run(4, grpo_job, tmp_path, STAGES, arguments)
    rewards = [line["reward"] for line in logs if "reward" in line]
    assert sum(rewards[-3:]) / 3 > sum(rewards[:3]) / 3 + 0.2, rewards
    assert all(each == logs for _, each in others)


def test_grpo_with_a_penalty_and_reused_samples_is_the_plain_trainers(tmp_path):
    arguments = {"beta": 0.1, "num_iterations": 2, "loss_type": "bnpo"}
    expected = grpo_job(tmp_path, None, arguments, peft_config=lora())
    assert_same_outcome([grpo_job(tmp_path, STAGES, arguments, peft_config=lora())], expected)
