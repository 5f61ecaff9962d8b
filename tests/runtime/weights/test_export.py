"""`save_pretrained` from shards, against transformers' own."""

import json
from datetime import timedelta
from unittest import mock

import pytest
import torch
import transformers
from safetensors.torch import load_file
from torch import nn

from stagecut.compiler.errors import StagecutError
from stagecut.compiler.model.placement import Placement
from stagecut.runtime.job.mesh import Mesh
from stagecut.runtime.sharding.regions import Region, Selection
from stagecut.runtime.sharding.shard import Shard
from stagecut.runtime.weights import export
from stagecut.runtime.weights.stored import with_span
from stagecut.weights import save_pretrained
from tests.runtime.weights.test_weights import (
    assert_same,
    filled,
    infos,
    on_meta,
    scrambled,
    small_net,
    tensors_of,
)
from tests.support.models import DENSE, MOE, batch_for, tiny

FILE_BYTES = 20_000


def save(model, folder, stages=1, file_bytes=FILE_BYTES, spoil=lambda shards: None):
    """Deals parameters out to stages and cuts each over the replicas, by rows or by columns."""
    mesh = Mesh(stages, 1, torch.device("cpu"), timedelta(seconds=60))
    parameters, shards = infos(model), {}
    for number, (name, info) in enumerate(parameters.items()):
        dim = number // stages % len(info.shape)
        start, stop = (
            info.shape[dim] * each // mesh.replicas for each in (mesh.data_rank, mesh.data_rank + 1)
        )
        region = with_span(Region.whole(info.shape), dim, start, stop - start)
        primary = number % stages in mesh.local_stages
        data = model.get_parameter(name).detach()[region.slices]
        held = Selection.of(region)
        shards[name] = Shard(
            info, nn.Parameter(data.clone() if primary else data + 1), held, held if primary else None
        )
    buffer_stages = dict.fromkeys(dict(model.named_buffers()), stages - 1)
    if mesh.rank != mesh.first_rank_of(stages - 1):
        for buffer in model.buffers():
            buffer.fill_(7)
    spoil(shards)
    placement = Placement(stages, tuple(range(stages)), parameters, {}, buffer_stages, (), ())
    save_pretrained(model, shards, placement, mesh, folder, file_bytes=file_bytes)


def contents(folder):
    return {key: each for file in folder.glob("*.safetensors") for key, each in load_file(file).items()}


def assert_is_saved(model, name, folder):
    reloaded, report = type(model).from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    theirs = folder.with_name(f"{folder.name}-by-transformers")
    model.save_pretrained(theirs)
    assert_same(contents(folder), contents(theirs))
    for file in theirs.glob("*.json"):
        assert json.loads((folder / file.name).read_text()) == json.loads(file.read_text())
    assert_same(reloaded(**batch_for(name)).logits, model.eval()(**batch_for(name)).logits)


@pytest.mark.parametrize("name", DENSE + MOE)
def test_the_folder_is_the_one_transformers_writes(name, tmp_path):
    model = scrambled(tiny(name))
    save(model, tmp_path / name)
    assert_is_saved(model, name, tmp_path / name)
    sizes = [
        sum(each.nbytes for each in load_file(file).values()) for file in tmp_path.glob(f"{name}/model-*")
    ]
    assert len(sizes) > 1
    assert max(sizes) <= FILE_BYTES


SPLIT = ["gpt2", "deepseek_v3"]


def save_on_ranks(folder):
    for name in SPLIT:
        save(scrambled(tiny(name)), folder / name, stages=2)
    save(trained_net(), folder / "plain", stages=2)


def trained_net():
    torch.manual_seed(0)
    net = nn.Sequential(*small_net(), nn.Linear(2, 1))
    net(torch.randn(4, 3))
    return net


def test_shards_and_buffers_are_gathered_from_their_owners(ranks, tmp_path):
    ranks.run(4, save_on_ranks, tmp_path)
    for name in SPLIT:
        assert_is_saved(scrambled(tiny(name)), name, tmp_path / name)
    assert_same(contents(tmp_path / "plain"), dict(trained_net().state_dict()))
    assert_same(filled(trained_net().to("meta"), tmp_path / "plain"), tensors_of(trained_net()))


def test_weights_that_are_published_fused_stay_in_one_file(tmp_path):
    config = transformers.NomicBertConfig(
        vocab_size=64, hidden_size=16, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2
    )
    model = scrambled(transformers.NomicBertForMaskedLM(config))
    save(model, tmp_path / "saved", file_bytes=1)
    assert any("Wqkv" in key for key in contents(tmp_path / "saved"))
    assert_is_saved(model, "bert", tmp_path / "saved")
    assert_same(filled(on_meta(type(model), config), tmp_path / "saved"), tensors_of(model))


def test_a_tie_that_the_config_does_not_know_is_saved_under_both_names(tmp_path):
    model = tiny("llama")
    model.lm_head.weight = model.model.embed_tokens.weight
    save(model, tmp_path)
    assert_same(type(model).from_pretrained(tmp_path).lm_head.weight, model.lm_head.weight)


@pytest.mark.parametrize(("first", "second"), [(FILE_BYTES, 10**9), (10**9, FILE_BYTES), (5000, FILE_BYTES)])
def test_an_earlier_save_is_replaced_and_other_files_stay(first, second, tmp_path):
    save(tiny("llama"), tmp_path / "used", file_bytes=first)
    (tmp_path / "used/tokenizer.json").write_text("{}")
    (tmp_path / "used/adapter_config.json").write_text("{}")
    for folder in ("used", "fresh"):
        save(scrambled(tiny("llama")), tmp_path / folder, file_bytes=second)
    used, fresh = (
        {file.name: file.read_bytes() for file in (tmp_path / each).iterdir()} for each in ("used", "fresh")
    )
    assert used == {**fresh, "tokenizer.json": b"{}"}


def fail_to_save(folder):
    def lose_data(shards):
        if torch.distributed.get_rank() == 1:
            shard = shards["lm_head.weight"]
            shards["lm_head.weight"] = Shard(shard.info, shard.parameter.to("meta"), shard.held, shard.held)

    with pytest.raises(StagecutError, match="On rank 1"):
        save(scrambled(tiny("llama")), folder, spoil=lose_data)
    with pytest.raises(StagecutError, match=r"0 of the 1024 values of lm_head\.weight"):
        save(scrambled(tiny("llama")), folder, spoil=lambda shards: shards.pop("lm_head.weight"))
    disk = mock.patch.object(export, "save_file", side_effect=[None, OSError("No space left")])
    with disk, pytest.raises(StagecutError, match="On rank 0: No space left"):
        save(scrambled(tiny("llama")), folder)
    with pytest.raises(StagecutError, match="Not a directory"):
        save(tiny("llama"), folder / "config.json")


def test_a_failure_reaches_every_rank_and_leaves_the_earlier_save(ranks, tmp_path):
    save(tiny("llama"), tmp_path)
    before = {file.name: file.read_bytes() for file in tmp_path.iterdir()}
    ranks.run(2, fail_to_save, tmp_path)
    assert {file.name: file.read_bytes() for file in tmp_path.iterdir()} == before


@pytest.mark.parametrize("is_tied", [False, True])
def test_an_adapter_keeps_embeddings_that_were_resized(tmp_path, is_tied):
    peft = pytest.importorskip("peft")
    tiny("llama", tie_word_embeddings=is_tied).save_pretrained(tmp_path / "base")

    def resized():
        model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base")
        model.resize_token_embeddings(model.config.vocab_size + 3, mean_resizing=False)
        return model

    model = peft.get_peft_model(
        resized(), peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
    )
    with pytest.warns(UserWarning, match="has been resized"):
        save(model, tmp_path / "ours")
    with pytest.warns(UserWarning, match="has been resized"):
        model.save_pretrained(tmp_path / "theirs")
    assert_same(*(load_file(tmp_path / name / "adapter_model.safetensors") for name in ("ours", "theirs")))
    reloaded = peft.PeftModel.from_pretrained(resized(), tmp_path / "ours")
    assert_same(reloaded(**batch_for("llama")).logits, model(**batch_for("llama")).logits)


def test_diffusers_loads_its_model_from_one_file_or_several(tmp_path):
    diffusers = pytest.importorskip("diffusers")
    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"], "block_out_channels": [8]}
    for file_bytes in (10**9, 5000, 10**9):
        model = diffusers.UNet2DModel(**blocks, layers_per_block=1, norm_num_groups=2)
        save(model, tmp_path, file_bytes=file_bytes)
        assert (len(list(tmp_path.iterdir())) > 2) == (file_bytes == 5000)
        assert_same(diffusers.UNet2DModel.from_pretrained(tmp_path).state_dict(), model.state_dict())


def test_a_peft_model_saves_its_adapter(tmp_path):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(
        r=2, target_modules=["q_proj"], modules_to_save=["lm_head"], init_lora_weights=False
    )
    model = peft.get_peft_model(tiny("llama"), config)
    scrambled(model.base_model.model.lm_head.modules_to_save)
    save(model, tmp_path, file_bytes=1)
    assert sorted(file.name for file in tmp_path.iterdir()) == [
        "adapter_config.json",
        "adapter_model.safetensors",
    ]
    reloaded = peft.PeftModel.from_pretrained(tiny("llama"), tmp_path)
    assert_same(reloaded(**batch_for("llama")).logits, model(**batch_for("llama")).logits)


def test_several_adapters_lie_where_peft_puts_them(tmp_path):
    """TRL's DPO and GRPO add one named "ref" to a model that comes with its own."""
    peft = pytest.importorskip("peft")
    model = peft.get_peft_model(tiny("llama"), peft.LoraConfig(r=2, init_lora_weights=False))
    model.add_adapter("ref", peft.LoraConfig(r=1, init_lora_weights=False))
    save(model, tmp_path / "ours")
    model.save_pretrained(tmp_path / "theirs")
    for adapter, rank in {"": 2, "ref": 1}.items():
        folders = [tmp_path / name / adapter for name in ("ours", "theirs")]
        assert_same(*(load_file(each / "adapter_model.safetensors") for each in folders))
        ours, theirs = map(peft.LoraConfig.from_pretrained, folders)
        assert (ours.r, ours.auto_mapping) == (rank, theirs.auto_mapping)
