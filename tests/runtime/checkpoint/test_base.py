"""An adapter's checkpoint, which leaves out the base."""

import itertools
from types import SimpleNamespace
from unittest import mock

import peft
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

import stagecut as sc
from stagecut.adapter.peft_base import base_weights
from stagecut.passes import BlockGrouping, LeafFusion, StageAssignment, TensorParallel
from stagecut.runtime.checkpoint import fingerprints
from stagecut.runtime.checkpoint.folder import read_index, read_manifest
from stagecut.runtime.sharding.regions import Region, Selection
from stagecut.runtime.sharding.shard import Shard, local_part
from tests.runtime.checkpoint.test_checkpoint import assert_identical, pipeline, shallow, train, whole_state
from tests.runtime.checkpoint.test_failures import refused_unchanged
from tests.support.models import batch_for, tiny_config

UP = "base_model.model.model.layers.1.mlp.up_proj.weight"


def adapted(edit=lambda model: None, stages=1, tensor=1, **options):
    model = peft.get_peft_model(shallow("llama"), peft.LoraConfig(r=2, init_lora_weights=False))
    with torch.no_grad():
        edit(model)
    divided = [TensorParallel(degree=tensor)] * (tensor > 1)
    passes = [LeafFusion(), BlockGrouping(), *divided, StageAssignment(stages=stages, chunks=1)]
    pipe = sc.Pipeline(sc.compile(model, passes), microbatches=2, **options)
    return pipe, torch.optim.AdamW([each for each in pipe.parameters() if each.requires_grad])


def stored_weights(folder):
    keys = read_index(read_manifest(folder))["tensors"]
    return {key.removeprefix("model/") for key in keys if key.startswith("model/")}


def swap_two_rows(model):
    weight = model.get_parameter(UP)
    weight[[0, -1]] = weight[[-1, 0]]


def resume_elsewhere(folder):
    pipe, optimizer = adapted(zero=3)
    train(pipe, optimizer, batch_for("llama"))
    pipe.save(folder, optimizer, wait=False).result()
    assert stored_weights(folder) == {name for name in pipe.parameter_info() if "lora_" in name}
    saved = whole_state(pipe, optimizer)
    for layout in ({"stages": 2}, {"tensor": 2}):
        other = adapted(**layout)
        other[0].load(folder, other[1])
        assert_identical(whole_state(*other), saved)
    other = adapted(swap_two_rows, stages=2)
    with refused_unchanged(*other, f"another base model: 1 of .*{UP}"):
        other[0].load(folder, other[1])

    if pipe.rank == 1:
        local_part(dict(pipe.named_parameters())[UP]).data[0, 0] += 1e-6
    pipe.save(folder)
    assert {name for name in stored_weights(folder) if "lora_" not in name} == {UP}
    other[0].load(folder)
    assert_identical(other[0].full_state_dict(), pipe.full_state_dict())


@pytest.mark.slow
def test_only_the_adapter_and_changed_weights_are_saved_and_any_layout_knows_the_base(ranks, tmp_path):
    ranks.run(2, resume_elsewhere, tmp_path)


def test_a_run_goes_back_to_before_a_weight_of_the_base_first_moved(tmp_path):
    pipe, _ = adapted(lambda model: model.get_parameter(UP).requires_grad_())
    before = pipe.full_state_dict()
    pipe.save(tmp_path)
    pipe._model.get_parameter(UP).data += 1
    pipe.load(tmp_path)
    assert_identical(pipe.full_state_dict(), before)


def test_rounding_to_bf16_keeps_a_base_the_same_and_a_smaller_change_does_not(tmp_path):
    pipes = [adapted(precision=precision)[0] for precision in (None, "bf16")]
    for saving, loading in itertools.permutations(pipes):
        saving.save(tmp_path)
        assert UP not in stored_weights(tmp_path)
        loading.load(tmp_path)
    pipes[0].save(tmp_path)
    pipes[0]._model.get_parameter("base_model.model.model.norm.weight").data[0] += 1e-6
    with pytest.raises(sc.StagecutError, match="another base model"):
        pipes[0].load(tmp_path)


@pytest.mark.slow
def test_a_checkpoint_with_the_base_loads_over_another_which_is_then_saved(tmp_path):
    pipe, other = adapted()[0], adapted(swap_two_rows)[0]
    pipe.save(tmp_path, base=True)
    other.load(tmp_path)
    assert_identical(other.full_state_dict(), pipe.full_state_dict())
    other.save(tmp_path)
    assert UP in stored_weights(tmp_path)


def test_what_no_file_holds_is_not_of_the_base(tmp_path):
    def kept(model, **options):
        model = peft.get_peft_model(model, peft.LoraConfig(r=2, **options)).requires_grad_(False)
        named = dict(model.named_parameters())
        names = named.keys() - base_weights(model, named)
        return {name.removeprefix("base_model.model.") for name in names if "lora_" not in name}

    shallow("llama", tie_word_embeddings=False).save_pretrained(tmp_path)
    load = transformers.AutoModelForCausalLM.from_pretrained
    assert kept(load(tmp_path)) == set()
    assert "model.norm.weight" in kept(load(tmp_path), init_lora_weights="pissa")
    resized = load(tmp_path)
    resized.resize_token_embeddings(resized.config.vocab_size + 1, mean_resizing=False)
    assert kept(resized) == {"model.embed_tokens.weight", "lm_head.weight"}
    classifier = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path)
    assert "score.original_module.weight" in kept(classifier, task_type="SEQ_CLS")


def test_a_run_resumes_though_from_pretrained_draws_a_frozen_weight_anew(tmp_path):
    def classifier(seed):
        torch.manual_seed(seed)
        model = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path / "base")
        model = peft.get_peft_model(model, peft.LoraConfig(r=2, task_type="SEQ_CLS"))
        example = {"input_ids": torch.ones(1, 2, dtype=torch.long), "labels": torch.tensor([1])}
        return pipeline(model, example=example)

    transformers.BertForMaskedLM(tiny_config("bert", num_hidden_layers=1)).save_pretrained(tmp_path / "base")
    pipe, other = classifier(0), classifier(1)
    pipe.save(tmp_path)
    assert not [name for name in stored_weights(tmp_path) if ".bert.e" in name and "lora_" not in name]
    other.load(tmp_path)
    assert_identical(other.full_state_dict(), pipe.full_state_dict())


def fingerprint(tensor, box=None):
    held = Selection.of(box) if box else Selection.whole(tensor.shape)
    shard = Shard(SimpleNamespace(), held.take(tensor), held, held)
    return fingerprints.total(fingerprints.own_fingerprints(["w"], {"w": shard}).values())


def glance(tensor):
    held = Selection.whole(tensor.shape)
    return fingerprints.own_glances(["w"], {"w": Shard(SimpleNamespace(), tensor, held, held)})


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_glance_sees_moved_rows_moved_columns_and_any_one_sign(dtype):
    weight = torch.arange(1, 65).view(4, 16).to(dtype)
    signs = (1 - 2 * torch.eye(64, dtype=dtype)).view(64, 4, 16)
    edits = [weight.roll(1, 0), weight.roll(8, 1), -weight, *(weight * signs)]
    assert glance(weight) not in map(glance, edits)


@given(
    st.lists(st.integers(2, 5), min_size=1, max_size=3),
    st.sampled_from([torch.float32, torch.bfloat16, torch.float16, torch.uint8]),
    st.data(),
)
def test_a_fingerprint_follows_values_and_places_and_not_the_division(shape, dtype, data):
    tensor = torch.arange(torch.Size(shape).numel()).view(shape).to(dtype)
    whole, dim = fingerprint(tensor), data.draw(st.integers(0, len(shape) - 1))
    cut, zeros = data.draw(st.integers(0, shape[dim])), [0] * len(shape)
    boxes = [
        Region((*zeros[:dim], start, *zeros[dim + 1 :]), (*shape[:dim], size, *shape[dim + 1 :]))
        for start, size in [(0, cut), (cut, shape[dim] - cut)]
    ]
    with mock.patch.object(fingerprints, "_MOST_ELEMENTS", 7):
        assert fingerprints.total(fingerprint(tensor, box) for box in boxes) == whole
    assert fingerprint(tensor.roll(1, dim)) != whole
    assert glance(tensor.roll(1, dim)) != glance(tensor) == glance(tensor.clone())
    tensor.view(-1)[data.draw(st.integers(0, tensor.numel() - 1))] += 1
    assert fingerprint(tensor) != whole
