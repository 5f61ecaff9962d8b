import inspect

import datasets
import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

from stagecut.adapter import private
from stagecut.adapter.conventions import conventions_for
from stagecut.compiler.private.dispatch import FakeTensorMode
from tests.support.flash import flash_kernels
from tests.support.models import batch_for, tiny, tiny_config
from tests.support.profiled import calls_of


def codes(functions):
    return [inspect.unwrap(each).__code__ for each in functions]


@pytest.mark.parametrize(
    ("name", "builders"),
    [
        ("llama", {"create_causal_mask"}),
        ("gemma3_text", {"create_causal_mask", "create_sliding_window_causal_mask"}),
        ("bert", {"create_bidirectional_mask"}),
    ],
)
def test_the_profile_hook_sees_each_mask_being_built(name, builders):
    model = tiny(name)
    watched = codes(conventions_for(model).mask_builders())
    assert builders <= set(calls_of(watched, lambda: model(**batch_for(name, padded=True))))


def test_every_watched_function_can_be_called_again_by_keyword():
    conventions = conventions_for(tiny("llama"))
    for function in (*conventions.mask_builders(), *conventions.attention_kernels()):
        kinds = {each.kind for each in inspect.signature(function).parameters.values()}
        assert not kinds & {inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.VAR_POSITIONAL}, function


def test_a_mask_builder_asks_whether_it_is_traced_and_the_hook_can_hide_the_tensor():
    model = tiny("llama")
    (check,) = conventions_for(model).tracing_checks()
    assert calls_of(codes([check]), lambda: model(**batch_for("llama", padded=True)))
    fake, answers = FakeTensorMode().from_tensor(torch.ones(1)), []

    def hide(frame):
        frame.f_locals[frame.f_code.co_varnames[0]] = None

    calls_of(codes([check]), lambda: answers.append(check(fake)), hide)
    assert [check(fake), *answers] == [True, False]


def test_the_profile_hook_sees_flash_attention_once_a_layer():
    model = tiny("llama")
    model.config._attn_implementation = "flash_attention_2"
    assert private.flash_attention() in conventions_for(model).attention_kernels()
    with flash_kernels():
        calls = calls_of(codes([private.flash_attention()]), lambda: model(**batch_for("llama")))
    assert len(calls) == model.config.num_hidden_layers


def test_a_module_is_initialised_again_once_it_forgets():
    model = tiny("llama")
    torch.nn.init.zeros_(model.lm_head.weight)
    model.initialize_weights()
    assert not model.lm_head.weight.any()
    private.forget_initialisation(model.lm_head)
    initialiser = codes([getattr(model, private.INITIALISER)])
    assert calls_of(initialiser, model.initialize_weights, lambda frame: frame.f_locals["module"]) == [
        model.lm_head
    ]
    assert model.lm_head.weight.any()


class Particular(transformers.LlamaForCausalLM):
    _keys_to_ignore_on_save = ("model.norm.weight",)
    _keys_to_ignore_on_load_missing = ("model.norm",)
    _keys_to_ignore_on_load_unexpected = ("old",)
    _keep_in_fp32_modules_strict = ("lm_head",)


def test_the_library_saves_and_loads_by_the_same_lists(tmp_path):
    model = Particular(tiny_config("llama", tie_word_embeddings=False))
    model.register_buffer("old", torch.ones(1))
    model.save_pretrained(tmp_path)
    assert model.state_dict().keys() - load_file(tmp_path / "model.safetensors") == {
        *private.unsaved_keys(model)
    }
    model, report = Particular.from_pretrained(tmp_path, dtype=torch.bfloat16, output_loading_info=True)
    assert [*report["missing_keys"], *report["unexpected_keys"]] == []
    assert "model.norm" in private.may_be_missing(model)
    assert "old" in private.may_be_unexpected(model)
    kept = {name.removesuffix(".weight") for name, each in model.named_parameters() if each.itemsize == 4}
    assert kept == {*private.always_fp32(model)} == {"lm_head"}


def test_an_added_adapter_shows():
    model = tiny("llama")
    assert not private.has_loaded_adapter(model)
    model.add_adapter(peft.LoraConfig(r=1))
    assert private.has_loaded_adapter(model)


def test_a_config_tells_its_classes_and_how_its_layers_differ():
    auto, config = transformers.AutoModelForCausalLM, tiny_config("llama")
    assert private.model_class(auto, config) is transformers.LlamaForCausalLM
    assert private.model_class_names(auto, "llama") == {"LlamaForCausalLM"}
    assert private.model_class_names(auto, "vit") == set()
    assert private.layer_overrides(vars(config)) == {}
    uneven = tiny_config("llama", per_layer_config={1: {"intermediate_size": 6}})
    assert private.layer_overrides(vars(uneven)) == {1: {"intermediate_size": 6}}


def test_a_built_model_tells_its_attention():
    assert private.attention_of(tiny("llama", attn_implementation="eager").config) == "eager"
    assert private.attention_of(tiny("llama").config) == "sdpa"


def test_a_fingerprint_follows_the_contents():
    first, same, other = (private.fingerprint_of(datasets.Dataset.from_dict({"a": [x]})) for x in (1, 1, 2))
    assert first == same != other


def test_a_change_of_mode_leaves_the_forwards_of_a_loaded_model(tmp_path):
    pytest.importorskip("kernels")
    tiny("llama", num_hidden_layers=1).save_pretrained(tmp_path)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert model.use_kernels
    private.keep_kernels(model)
    model.model.norm.forward = torch.tanh
    assert model.train().eval().model.norm.forward is torch.tanh
