"""State that belongs with parameters and modules: `per_parameter=` and `get_extra_state()`."""

from pathlib import Path

import peft
import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import stagecut as sc
from stagecut.passes import BlockGrouping, LeafFusion, StageAssignment, TensorParallel
from stagecut.runtime.sharding.shard import local_part
from tests.runtime.checkpoint.test_checkpoint import assert_identical, pipeline, rows, shallow, small_pipeline

VERSION_2 = Path(__file__).with_name("checkpoint_v2")


class Counted(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.calls = nn.Linear(2, 2), 0

    def forward(self, x):
        return self.linear(x).tanh()

    def get_extra_state(self):
        return {"calls": self.calls}

    def set_extra_state(self, state):
        self.calls = state["calls"]


class Chain(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(Counted() for _ in range(2))
        for number, parameter in enumerate(self.parameters(), 1):
            parameter.data = torch.arange(parameter.numel()).view_as(parameter) / 7 - number / 3

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return x.square().mean()


def chain(model=None, **layout):
    return pipeline(model or Chain(), example=(rows()[0][:4],), **layout)


def calls(pipe):
    return [each.calls for each in pipe._model.modules() if isinstance(each, Counted)]


def move_extra_state(folder):
    pipe = chain(stages=2)
    for number, block in enumerate(pipe._model.blocks):
        block.calls = 10 + number if number == pipe.stage else "stale"
    whole = pipe.full_state_dict()
    assert [whole[f"blocks.{number}._extra_state"]["calls"] for number in range(2)] == [10, 11]
    pipe.save(folder / "stages")
    replicas = chain(zero=3)
    replicas.load(folder / "stages")
    assert calls(replicas) == [10, 11]
    replicas._model.blocks[1].calls = pipe.rank
    replicas.save(folder / "replicas")
    pipe.load(folder / "replicas")
    assert calls(pipe) == [10, 0]
    replicas._model.blocks[1].calls = None
    replicas.load(folder / "replicas")
    assert calls(replicas) == [10, pipe.rank]


def test_extra_state_comes_from_the_stage_and_replica_that_ran_the_module(ranks, tmp_path):
    ranks.run(2, move_extra_state, tmp_path)


def test_extra_state_that_cannot_be_stored_is_named(tmp_path):
    pipe = chain()
    pipe._model.blocks[1].calls = object()
    with pytest.warns(UserWarning, match=r"not saved. blocks.1.get_extra_state\(\)\['calls'\] is a object"):
        pipe.save(tmp_path)


def test_an_export_says_that_it_lacks_extra_state(tmp_path):
    with pytest.warns(UserWarning, match=r"lacks what get_extra_state\(\) returns for blocks.0"):
        chain().save_pretrained(tmp_path)


def export_buffers_of_experts(folder):
    model = shallow("switch_transformers")
    for path, module in model.named_modules():
        if path.rpartition(".")[2].startswith("expert_"):
            module.register_buffer("seen", torch.zeros(1))
    pipe = pipeline(model, degree=2)
    held, buffers = dict(pipe.named_parameters()), dict(model.named_buffers())
    for name, buffer in buffers.items():
        weight = held.get(name.replace("seen", "wi.weight"))
        buffer.fill_(weight is not None and local_part(weight).numel() > 0)
    assert {each.item() for each in buffers.values()} == {0, 1}
    pipe.save_pretrained(folder)
    for whole in (pipe.full_state_dict(), load_file(folder / "model.safetensors")):
        assert [whole[name].item() for name in buffers] == [1] * len(buffers)


@pytest.mark.slow
def test_an_experts_buffer_comes_from_a_replica_that_runs_it(ranks, tmp_path):
    ranks.run(2, export_buffers_of_experts, tmp_path)


def move_an_average(folder):
    def build(*passes, stages=1, **options):
        passes = [LeafFusion(), BlockGrouping(), *passes, StageAssignment(stages=stages, chunks=1)]
        return sc.Pipeline(sc.compile(shallow("gpt2"), passes), **options)

    pipes = [build(TensorParallel(degree=2)), build(zero=3), build(stages=2)]
    for saving, loading in zip(pipes, [*pipes[1:], pipes[0]], strict=True):
        average = {name: each.detach().double() * 3 for name, each in saving.named_parameters()}
        saving.save(folder, per_parameter={"ema": average}, wait=False).result()
        average = {
            name: torch.full_like(each.detach().double(), 7) for name, each in loading.named_parameters()
        }
        loading.load(folder, per_parameter={"ema": average})
        for name, each in loading.named_parameters():
            assert_identical(local_part(average[name]), local_part(each).double() * 3)

    replicas = small_pipeline()
    with pytest.raises(sc.StagecutError, match=r"Only some ranks .* per_parameter/ema/gain"):
        replicas.save(folder, per_parameter={"ema": {"gain": torch.ones(())} if replicas.rank else {}})


@pytest.mark.slow
def test_a_moving_average_follows_its_parameters_into_any_layout(ranks, tmp_path):
    ranks.run(2, move_an_average, tmp_path)


def test_tensors_that_do_not_follow_the_parameters_are_refused(tmp_path):
    pipe, gain = small_pipeline(), {"gain": torch.ones(())}
    pipe.save(tmp_path, per_parameter={"ema": gain})
    for call, given, match in [
        (pipe.save, gain, "dict of dicts"),
        (pipe.save, {"ema": {"other": torch.ones(())}}, "no parameter of this rank"),
        (pipe.save, {"ema": {"gain": torch.ones(2)}}, r"holds the shape \(\)"),
        (pipe.load, {"swa": gain}, "has gain and the checkpoint does not"),
        (pipe.load, {"ema": {}}, "The checkpoint has gain"),
    ]:
        with pytest.raises(sc.StagecutError, match=match):
            call(tmp_path, per_parameter=given)
    pipe.load(tmp_path)


def adapted_chain(**layout):
    return chain(
        peft.inject_adapter_in_model(peft.LoraConfig(r=1, target_modules=["linear"]), Chain()), **layout
    )


def test_the_second_format_still_loads():
    """Saved by 2 ranks at zero=3, without the base and with the values below. Never write it again."""
    pipe, name = adapted_chain(), "blocks.1.linear.lora_B.default.weight"
    average = {name: torch.zeros(2, 1)}
    assert pipe.load(VERSION_2, per_parameter={"ema": average}) == {"step": 2}
    assert_identical(pipe.full_state_dict()[name], torch.tensor([[1.0], [2.0]]))
    assert_identical(average[name], torch.tensor([[-1.0], [-2.0]]))
    assert calls(pipe) == [3, 4]
    pipe._model.blocks[0].linear.base_layer.bias.data[1] = 0
    with pytest.raises(sc.StagecutError, match="another base model: 1 of the base's 4"):
        pipe.load(VERSION_2)
