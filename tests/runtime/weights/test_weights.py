"""Filling a model from a checkpoint, against `from_pretrained`."""

import json
import warnings

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file
from torch import nn

from stagecut.compiler.errors import StagecutError
from stagecut.compiler.model.placement import ParameterInfo
from stagecut.runtime.sharding.regions import Region, Selection
from stagecut.runtime.weights.files import WeightFiles
from stagecut.runtime.weights.stored import Stored, convert
from stagecut.weights import open_source
from tests.support.models import DENSE, MOE, tiny, tiny_config


def infos(model):
    paths = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        paths.setdefault(parameter, []).append(name)
    return {
        names[0]: ParameterInfo(names[0], tuple(each.shape), each.dtype, "matrix", tuple(names))
        for each, names in paths.items()
    }


def on_meta(build, *args, **kwargs):
    with torch.device("meta"):
        return build(*args, **kwargs)


def scrambled(model):
    """No two tensors alike, so that a swap of two norms or biases shows."""
    generator = torch.Generator().manual_seed(1)
    for tensor in model.state_dict().values():
        if tensor.is_floating_point():
            tensor.add_(torch.randn(tensor.shape, generator=generator), alpha=0.05)
    return model


def source_for(model, weights=None, seed=None):
    return open_source(model, infos(model), weights=weights, seed=seed)


def read(source, info, region=None):
    region = region or Region.whole(info.shape)
    out = torch.full(region.sizes, torch.nan, dtype=info.dtype)
    source.read_into(info.name, Selection.of(region), out)
    return out


def filled(model, weights=None, seed=None):
    """Every parameter and buffer, as the source gives them."""
    source = source_for(model, weights, seed)
    values = {name: read(source, info) for name, info in infos(model).items()}
    values.update({name: source.buffer(name) for name, _ in model.named_buffers()})
    source.close()
    return values


def tensors_of(model):
    return {name: each.detach() for name, each in [*model.named_parameters(), *model.named_buffers()]}


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def edit(folder, change):
    tensors = {key: each.clone() for key, each in load_file(folder / "model.safetensors").items()}
    change(tensors)
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})


def middle(shape):
    return Region(tuple(size // 3 for size in shape), tuple(max(1, size // 2) for size in shape))


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("name", DENSE + MOE)
def test_a_folder_gives_what_from_pretrained_gives(name, tmp_path):
    original = scrambled(tiny(name))
    original.save_pretrained(tmp_path, max_shard_size="20KB")
    expected = tensors_of(type(original).from_pretrained(tmp_path))
    model = on_meta(tiny, name)
    assert_same(filled(model, tmp_path), expected)
    source = source_for(model, tmp_path)
    for info in infos(model).values():
        assert_same(read(source, info, middle(info.shape)), expected[info.name][middle(info.shape).slices])


@pytest.mark.download
@pytest.mark.parametrize(
    ("name", "auto"),
    [("distilbert/distilgpt2", "AutoModelForCausalLM"), ("google-t5/t5-small", "AutoModelForSeq2SeqLM")],
)
def test_a_hub_name_gives_what_from_pretrained_gives(name, auto):
    try:
        expected = getattr(transformers, auto).from_pretrained(name)
    except OSError:
        pytest.skip("the hub cannot be reached")
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        actual = filled(on_meta(type(expected), expected.config), name)
    assert all(torch.equal(actual[key], value) for key, value in tensors_of(expected).items())


def test_one_experts_region_reads_only_that_experts_bytes(tmp_path, monkeypatch):
    tiny("mixtral").save_pretrained(tmp_path)
    reads, real_read = [], WeightFiles._read

    def spy(self, file, key, region, out):
        reads.append((key, region))
        real_read(self, file, key, region, out)

    monkeypatch.setattr(WeightFiles, "_read", spy)
    model = on_meta(tiny, "mixtral")
    info = infos(model)["model.layers.1.mlp.experts.gate_up_proj"]
    read(source_for(model, tmp_path), info, Region((2, 40, 0), (1, 8, 16)))
    assert reads == [("model.layers.1.block_sparse_moe.experts.2.w3.weight", Region((8, 0), (8, 16)))]


@given(st.data())
def test_any_region_of_any_conversion_is_that_part_of_the_result(data):
    sources = {key: torch.arange(24.0).view(4, 6) + 100 * number for number, key in enumerate("abcd")}
    dims = [data.draw(st.integers(-3, 2)) for _ in range(5)]

    def conversion(tensors):
        pairs = [torch.stack([tensors[key] for key in keys], dim=dims[0]) for keys in ("ab", "cd")]
        joined = torch.cat(pairs, dims[1]).transpose(dims[2], dims[3]).contiguous()
        return {"moved": torch.chunk(joined, 2, dim=dims[4])[1], "computed": joined.flip(0) * 2}

    stored = {
        key: Stored((4, 6), torch.float32, (key,), lambda region, out, t=t: out.copy_(t[region.slices]))
        for key, t in sources.items()
    }
    for name, result in convert(conversion, stored).items():
        offsets = [data.draw(st.integers(0, size - 1)) for size in result.shape]
        sizes = [data.draw(st.integers(1, size - at)) for size, at in zip(result.shape, offsets, strict=True)]
        region, out = Region(tuple(offsets), tuple(sizes)), torch.empty(sizes)
        result.read(region, out)
        assert_same(out, conversion(sources)[name][region.slices])


def test_another_dtype_one_file_and_many_experts(tmp_path):
    original = tiny("qwen3_moe", num_experts=12, num_hidden_layers=1).bfloat16()
    original.save_pretrained(tmp_path)
    model = on_meta(tiny, "qwen3_moe", num_experts=12, num_hidden_layers=1)
    expected = type(original).from_pretrained(tmp_path, dtype=torch.float32)
    assert_same(filled(model, tmp_path / "model.safetensors"), tensors_of(expected))


def test_legacy_names_and_the_base_model_prefix(tmp_path):
    original = scrambled(tiny("bert"))
    original.save_pretrained(tmp_path)

    def to_legacy(tensors):
        for key in [key for key in tensors if "LayerNorm" in key]:
            tensors[key.replace(".weight", ".gamma").replace(".bias", ".beta")] = tensors.pop(key)

    edit(tmp_path, to_legacy)
    base = on_meta(transformers.BertModel, original.config, add_pooling_layer=False)
    with pytest.warns(UserWarning, match="does not use: cls.predictions"):
        assert_same(filled(base, tmp_path), tensors_of(original.bert))


def test_a_new_head_needs_a_seed_and_is_reported(tmp_path):
    base = tiny("llama").model
    base.save_pretrained(tmp_path)
    model = on_meta(tiny, "llama", initializer_range=0.5)
    with pytest.raises(StagecutError, match=r"(?s)1 missing.*seed=.*lm_head\.weight"):
        source_for(model, tmp_path)
    with pytest.warns(UserWarning, match=r"initialiser made: lm_head\.weight\."):
        values = filled(model, tmp_path, seed=0)
    assert values.pop("lm_head.weight").std().item() == pytest.approx(0.5, rel=0.1)
    assert_same(values, {f"model.{name}": each for name, each in tensors_of(base).items()})


def test_every_missing_and_misshapen_weight_is_named_at_once(tmp_path):
    tiny("mixtral").save_pretrained(tmp_path)

    def damage(tensors):
        del tensors["model.norm.weight"]
        del tensors["model.layers.0.block_sparse_moe.experts.1.w1.weight"]
        del tensors["model.layers.2.block_sparse_moe.experts.3.w2.weight"]
        tensors["lm_head.weight"] = torch.zeros(60, 16)

    edit(tmp_path, damage)
    with pytest.raises(StagecutError) as refusal:
        source_for(on_meta(tiny, "mixtral"), tmp_path)
    for expected in (
        "model.norm.weight",
        "model.layers.0.mlp.experts.gate_up_proj (its 7 parts",
        "model.layers.2.mlp.experts.down_proj ([3, 16, 32] in the checkpoint, [4, 16, 32] in the model)",
        "lm_head.weight ([60, 16] in the checkpoint, [64, 16] in the model)",
    ):
        assert expected in str(refusal.value)


def test_a_tied_weight_comes_from_either_name_unless_they_differ(tmp_path):
    original = tiny("gpt2")
    original.save_pretrained(tmp_path)
    edit(tmp_path, lambda each: each.update({"lm_head.weight": each.pop("transformer.wte.weight")}))
    assert_same(filled(on_meta(tiny, "gpt2"), tmp_path), tensors_of(original))
    edit(tmp_path, lambda each: each.update({"transformer.wte.weight": each["lm_head.weight"] + 1}))
    with pytest.raises(StagecutError, match="tied in the model but different"):
        source_for(on_meta(tiny, "gpt2"), tmp_path)


def small_net():
    return nn.Sequential(nn.Linear(3, 5), nn.BatchNorm1d(5), nn.Linear(5, 2))


def test_a_plain_module_loads_by_state_dict_names(tmp_path):
    original = small_net()
    original(torch.randn(4, 3))
    save_file(original.state_dict(), tmp_path / "net.safetensors")
    assert_same(filled(on_meta(small_net), tmp_path), tensors_of(original))
    assert_same(filled(small_net(), tmp_path), tensors_of(original))


def test_absent_statistics_start_afresh_and_real_tensors_keep_their_values(tmp_path):
    original = small_net()
    save_file(dict(original[:2].named_parameters()), tmp_path / "net.safetensors")
    model = on_meta(small_net)
    model[2] = original[2]
    with pytest.warns(UserWarning, match="lacks") as caught:
        assert_same(filled(model, tmp_path), tensors_of(original))
    assert "initialiser made: 1.running_mean" in str(caught[0].message)
    assert "in memory: 2.weight, 2.bias" in str(caught[1].message)


def test_a_model_inside_a_wrapper_loads_its_own_folder(tmp_path):
    original = tiny("mixtral")
    original.save_pretrained(tmp_path)
    wrapper = nn.ModuleDict({"inner": on_meta(tiny, "mixtral")})
    assert_same(filled(wrapper, tmp_path), tensors_of(nn.ModuleDict({"inner": original})))


def test_lora_on_a_meta_model_starts_as_the_base_model(tmp_path):
    peft = pytest.importorskip("peft")
    original = tiny("llama")
    original.save_pretrained(tmp_path)
    config = peft.LoraConfig(r=2, target_modules=["q_proj"], modules_to_save=["lm_head"])
    model = peft.get_peft_model(on_meta(tiny, "llama"), config)
    with pytest.warns(UserWarning, match="lora_A"):
        values = filled(model, tmp_path, seed=0)
    layer = "base_model.model.model.layers.1.self_attn.q_proj"
    assert_same(values[f"{layer}.base_layer.weight"], original.model.layers[1].self_attn.q_proj.weight)
    assert_same(values["base_model.model.lm_head.modules_to_save.default.weight"], original.lm_head.weight)
    assert values[f"{layer}.lora_A.default.weight"].all()
    assert not values[f"{layer}.lora_B.default.weight"].any()


def test_the_source_outlives_the_models_own_tensors(tmp_path):
    original = tiny("llama")
    original.save_pretrained(tmp_path)
    model = on_meta(tiny, "llama")
    source, expected = source_for(model, tmp_path), tensors_of(original)
    del model.model
    assert_same(source.buffer("model.rotary_emb.inv_freq"), expected["model.rotary_emb.inv_freq"])


def write(path, content):
    path.write_text(content if isinstance(content, str) else json.dumps(content))


def renamed(name):
    return lambda folder: (folder / "model.safetensors").rename(folder / name)


def index_of(file):
    def change(folder):
        (folder / "model.safetensors").unlink()
        write(folder / "model.safetensors.index.json", {"weight_map": {"lm_head.weight": file}})

    return change


def truncated(folder):
    (folder / "model.safetensors").write_bytes((folder / "model.safetensors").read_bytes()[:-9])


def stored_as(dtype):
    return lambda folder: edit(
        folder, lambda each: each.update({"lm_head.weight": torch.ones(64, 16).to(dtype)})
    )


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (renamed("model-00001-of-00002.safetensors"), "not written to the end"),
        (renamed("pytorch_model.bin"), "only pickled weights.*save them again as safetensors"),
        (lambda folder: (folder / "model.safetensors").unlink(), "no .safetensors file"),
        (truncated, "not a readable safetensors file"),
        (index_of("gone.safetensors"), "gone.safetensors is not a readable"),
        (index_of("../other.safetensors"), "outside its folder"),
        (index_of(3), "no weight_map"),
        (lambda folder: write(folder / "config.json", "{"), "config.json cannot be read"),
        (lambda folder: write(folder / "config.json", {"quantization_config": {"bits": 4}}), "quantised"),
        (stored_as(torch.int8), "1 quantised"),
        (stored_as(torch.float8_e4m3fn), "1 quantised"),
        (lambda folder: save_file({"x": torch.ones(1)}, folder / "model.safetensors"), "No tensor in"),
    ],
)
def test_a_bad_folder_is_refused_with_its_cause(damage, message, tmp_path):
    tiny("llama", num_hidden_layers=1).save_pretrained(tmp_path)
    damage(tmp_path)
    model = on_meta(transformers.LlamaForCausalLM, tiny_config("llama", num_hidden_layers=1))
    with pytest.raises(StagecutError, match=message):
        source_for(model, tmp_path)


def test_options(tmp_path):
    assert source_for(small_net()) is None
    assert source_for(small_net(), seed=3) is None
    partly = small_net()
    partly[2].to("meta")
    with pytest.raises(StagecutError, match=r"2 of the model's tensors.*2\.weight.*weights=.*seed="):
        source_for(partly)
    with pytest.raises(StagecutError, match="does not exist"):
        source_for(partly, tmp_path / "absent")
    with pytest.raises(StagecutError, match="got a dict"):
        source_for(partly, {})
    with pytest.raises(StagecutError, match="whole number"):
        source_for(partly, seed=0.5)
