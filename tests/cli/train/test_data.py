"""What `stagecut train` makes of the data, from the rows to the exported folder."""

import json
import re
import shutil
import sys

import peft
import pytest
import torch
import transformers

from stagecut import StagecutError
from stagecut.cli.data.rows import Example, packed
from stagecut.cli.main import main
from stagecut.cli.train.folder import RunFolder
from stagecut.cli.train.model import load_trainee
from stagecut.cli.train.packing import require_records_apart
from stagecut.cli.training import TrainOptions, train
from tests.cli.data.test_chats import A, Q, template
from tests.cli.data.test_tokens import cache  # noqa: F401
from tests.cli.train.test_train import assert_identical, plain_training, train_here
from tests.support.flash import flash_kernels, flash_package
from tests.support.language import byte_tokenizer, loss_on_all_pairs, released_run, save_model, save_pairs
from tests.support.models import tiny_config

SMALL = {"vocab_size": 64, "hidden_size": 16, "num_hidden_layers": 2, "eos_token_id": 1, "bos_token_id": 1}


@pytest.fixture
def settings(tmp_path):
    def make(config=None, output="out", **more):
        if not (tmp_path / "model").exists():
            save_model(tmp_path / "model", config or llama())
        usual = {"data": save_pairs(tmp_path / "pairs.jsonl"), "steps": 3, "batch_size": 4, "lr": 1e-2}
        return TrainOptions(model=tmp_path / "model", output=tmp_path / output, **usual | more)

    return make


def llama(**more):
    return tiny_config("llama", **{"vocab_size": 64, "num_hidden_layers": 2, "initializer_range": 0.3} | more)


def test_packed_records_train_as_they_do_one_by_one(settings):
    more = {"warmup": 1, "decay": "constant", "weight_decay": 0.5, "in_process": True}
    options = settings(pack=True, max_length=64, steps=None, epochs=3, batch_size=2, **more)
    result = train(options, stages=2, microbatches=2)
    model = transformers.AutoModelForCausalLM.from_pretrained(options.model)
    losses, final = plain_training(model, [1e-2] * 3)
    assert list(result.losses.values()) == pytest.approx(losses, rel=1e-4)
    tuned = transformers.AutoModelForCausalLM.from_pretrained(options.output)
    assert loss_on_all_pairs(tuned).item() == pytest.approx(final, rel=1e-4)


def test_flash_attention_gets_each_packed_microbatch_as_one_row(settings):
    options = settings(pack=True, max_length=8, attention="flash_attention_2")
    examples = [
        Example(ids, ids) for ids in torch.randint(2, 64, (7, 4), generator=torch.manual_seed(0)).tolist()
    ]
    model = transformers.AutoModelForCausalLM.from_pretrained(options.model)
    ids = torch.tensor([each.input_ids for each in examples])
    expected = model(input_ids=ids, labels=ids).loss
    with flash_package():
        batch = load_trainee(options, None).collator.batch(list(packed(examples, 8)), microbatches=2)
    model.config._attn_implementation = "flash_attention_2"
    with flash_kernels():
        rows = [{key: value[at : at + 1] for key, value in batch.inputs.items()} for at in range(2)]
        losses = [model(**row, use_cache=False, num_items_in_batch=batch.targets).loss for row in rows]
    torch.testing.assert_close(sum(losses), expected)


@pytest.mark.parametrize(
    "config",
    [
        transformers.MambaConfig(**SMALL),
        transformers.BloomConfig(**SMALL, n_head=2),
        transformers.Lfm2Config(**SMALL, num_attention_heads=2, num_key_value_heads=2, full_attn_idxs=[1]),
    ],
    ids=lambda config: config.model_type,
)
def test_a_model_that_cannot_keep_records_apart_refuses_to_pack(settings, config):
    with pytest.raises(StagecutError, match=r"cannot keep the records of a packed row apart.*Drop --pack"):
        train(settings(config, pack=True))


def test_packing_is_refused_if_flash_attention_would_not_follow_the_records(settings):
    sizes = {"intermediate_size": 8, "intermediate_size_mlp": 8, "num_local_experts": 2, "head_dim": 8}
    config = transformers.Llama4TextConfig(**SMALL, **sizes, attention_chunk_size=16, pad_token_id=0)
    assert load_trainee(settings(config, pack=True, max_length=16), None).collator.encoder.pack
    with pytest.raises(StagecutError, match="its flash attention is not told where they begin"):
        require_records_apart(settings(), config, "causal", None, is_flash=True, length=16)


def test_a_packed_run_of_format_1_resumes_as_it_began(tmp_path, capsys):
    options = TrainOptions(**released_run(tmp_path), pack=True)
    file = tmp_path / "out" / "stagecut-run.json"
    run = json.loads(file.read_text())
    run["fixed"] |= {"--pack": True, "the checksum of the tokenised data": "025cb63a9a67a033"}
    file.write_text(json.dumps(run))
    # What stagecut 0.1.0 gave for the same folder.
    assert train(options, stages=2).losses == pytest.approx({3: 4.027253150939941, 4: 3.991056442260742})
    assert "the records of a row attend to earlier ones" in capsys.readouterr().out
    assert RunFolder(options.output).read().version == 1


def test_the_tuned_model_stops_where_its_turns_end(settings, tmp_path):
    (tmp_path / "chats.jsonl").write_text(json.dumps({"messages": [Q, A]}))
    tokenizer = byte_tokenizer(template(end=""))
    config = llama(vocab_size=len(tokenizer), eos_token_id=0, initializer_range=0.02)
    options = settings(config, data=tmp_path / "chats.jsonl", steps=20, batch_size=1, save_every=0)
    tokenizer.save_pretrained(options.model)
    # transformers loads a temperature without sampling, but would not save it.
    (tmp_path / "model" / "generation_config.json").write_text('{"eos_token_id": 0, "temperature": 0.5}')
    train(options)
    model = transformers.AutoModelForCausalLM.from_pretrained(options.output)
    prompt = tokenizer.apply_chat_template([Q], add_generation_prompt=True, return_tensors="pt")
    assert tokenizer.decode(model.generate(**prompt, max_new_tokens=9)[0]) == "<user>q<assistant>a<user>"
    assert model.generation_config.temperature == 0.5


def test_a_multimodal_model_keeps_its_processor(tmp_path):
    tokenizer, folder = byte_tokenizer(), tmp_path / "model"
    tokenizer.add_special_tokens({"extra_special_tokens": ["<image>"]})
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    vision = transformers.CLIPVisionConfig(**sizes, image_size=8, patch_size=4)
    config = transformers.LlavaConfig(
        vision_config=vision,
        text_config=llama(vocab_size=len(tokenizer)),
        image_token_index=len(tokenizer) - 1,
    )
    transformers.LlavaForConditionalGeneration(config).save_pretrained(folder)
    images = transformers.CLIPImageProcessor(size={"shortest_edge": 7})
    transformers.LlavaProcessor(images, tokenizer, patch_size=4).save_pretrained(folder)
    text = template("{% for part in m.content %}{{ part.text }}{% endfor %}")
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": text}))
    (folder / "LICENSE").write_text("terms")
    (tmp_path / "chats.jsonl").write_text(json.dumps({"messages": [Q, A]}))
    train(
        TrainOptions(
            model=folder, data=tmp_path / "chats.jsonl", output=tmp_path / "out", steps=1, batch_size=1
        )
    )
    processor = transformers.AutoProcessor.from_pretrained(tmp_path / "out")
    assert (processor.chat_template, processor.patch_size) == (text, 4)
    assert processor.image_processor.size["shortest_edge"] == 7
    assert (tmp_path / "out" / "LICENSE").read_text() == "terms"


@pytest.mark.parametrize(
    ("config", "targets", "adapted", "idle"),
    [
        (transformers.MambaConfig(**SMALL), (), "in_proj", ["backbone.layers.*.mixer.dt_proj"] * 2),
        (
            tiny_config("mixtral", vocab_size=64, num_hidden_layers=2),
            ("gate_up_proj", "down_proj"),
            "experts",
            [],
        ),
    ],
    ids=["mamba", "fused experts"],
)
def test_lora_trains_and_loads_in_peft(settings, tmp_path, capsys, config, targets, adapted, idle):
    more = {"eval_data": tmp_path / "pairs.jsonl", "in_process": True, "pad_multiple": 16}
    options = settings(config, lora_rank=2, lora_targets=targets, **more)
    result = train(options, stages=2)
    assert re.findall(r"got no gradient in step(?: 1|s 1 to 3): (\S+)\. ", capsys.readouterr().out) == idle
    assert result.eval_losses[3] < result.eval_losses[0] - 1e-4
    model = peft.AutoPeftModelForCausalLM.from_pretrained(options.output)
    assert loss_on_all_pairs(model).item() == pytest.approx(result.eval_losses[3], rel=1e-5)
    learnt = {name: bool(each.any()) for name, each in model.named_parameters() if "lora_B" in name}
    assert {is_learnt for name, is_learnt in learnt.items() if adapted in name} == {True}


def flip_a_bit(folder):
    file = next(folder.glob("*/rank-0.bin"))
    content = file.read_bytes()
    file.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))


def test_a_run_resumes_from_the_checkpoint_before_damaged_ones(settings, capsys):
    more = {"save_every": 1, "keep_checkpoints": 4, "decay": "constant", "warmup": 0}
    whole, broken = settings(output="whole", steps=5, **more), settings(steps=5, **more)
    train(whole)
    train(settings(steps=4, **more))
    folder = RunFolder(broken.output)
    shutil.rmtree(folder.checkpoint(4))
    (folder.checkpoint(3) / "stagecut-checkpoint.json").write_text("")
    flip_a_bit(folder.checkpoint(2))
    assert list(train(broken).losses) == [2, 3, 4, 5]
    printed = capsys.readouterr().out
    for said in ("step-4 is missing", "is not a valid manifest", "its checksum.\nResuming after step 1"):
        assert said in printed
    assert_identical(broken, whole)
    (folder.checkpoint(5) / "stagecut-checkpoint.json").write_text('{"version": 1000}')
    with pytest.raises(StagecutError, match="Upgrade stagecut"):
        train(settings(steps=6, **more))
    shutil.rmtree(folder.path / "checkpoints")
    with pytest.raises(StagecutError, match="no whole checkpoint left"):
        train(settings(steps=6, **more))


def test_a_streamed_mixture_resumes_exactly_in_another_layout(settings, tmp_path, ranks, cache, monkeypatch):  # noqa: F811
    (tmp_path / "words.txt").write_text("\n".join("abcdefg"[at:] for at in range(6)))
    data = [tmp_path / "pairs.jsonl", tmp_path / "words.txt"]
    more = {"data": data, "data_weights": [3, 1], "stream": True, "decay": "constant", "warmup": 0}
    more |= {"eval_data": data[0], "save_every": 1}
    ranks.run(2, train_here, settings(steps=3, **more), {"replicas": 2}, cache)
    # Only the second rank reads these bytes, and both must pass over the checkpoint.
    flip_a_bit(RunFolder(tmp_path / "out").checkpoint(3))
    resumed = ranks.run(2, train_here, settings(steps=4, **more), {"replicas": 2}, cache)[0].losses
    monkeypatch.setitem(sys.modules, "datasets", None)
    resumed |= train(settings(steps=6, **more)).losses
    expected = train(settings(output="whole", steps=6, **more)).losses
    assert resumed == pytest.approx({step: expected[step] for step in range(3, 7)}, rel=1e-4)


def test_preview_shows_the_first_rows_and_writes_nothing(settings, tmp_path, capsys):
    (tmp_path / "a.csv").write_text("id,prompt,completion\n1,ab ,cd\n2,e:,f\n")
    (tmp_path / "b.txt").write_text("xyz")
    model = settings().model
    before = set(tmp_path.iterdir())
    flags = ["--data", tmp_path / "a.csv", tmp_path / "b.txt", "--data-weights", 3, 1, "--pack", "--preview"]
    assert main(["train", model, *map(str, flags), "--steps", "1", "--batch-size", "4"]) == 0
    printed = capsys.readouterr().out
    assert "(prompt + completion; not read: id): 1 rows, 10 tokens; 75.0% of the rows, 3 epoch(s)" in printed
    assert printed.count("10 tokens, 5 learnt\nab [[cd$]]\n--- next record in this row\ne:[[f$]]\n") == 3
    assert printed.count("x[[yz$]]") == 1
    assert set(tmp_path.iterdir()) == before
